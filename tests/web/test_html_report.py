"""`gridfleet report`: its figures are the run's, and its file is written with care."""

import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from support.commands import ask, init, run, scenario_file
from support.html import Page

from gridfleet.common.formatting import percent

# The first attempts fail at once in the outage, and the second ones come after it.
OUTAGE = """
expect = "transfer.FAILED == 0"
[[transfers]]
name = "load"
count = 5
destination = "T2_A"
publish = false
[[faults]]
name = "storage"
target = "T2_A"
duration = "1h"
[retry.transfer]
cooloff = "3h"
"""
FARM = """
[[sites]]
name = "T2_Good"
slots = 6
[[sites]]
name = "T2_Bad"
slots = 2
failure_rate = 1
[[tasks]]
name = "skim"
jobs = 20
runtime = { lognormal = { median = "1h", sigma = 0.5 } }
destination = "T2_Good"
"""


def report():
    run("report", "-o", "r.html", "--force")
    html = Path("r.html").read_text()
    return Page(html[: html.index("<footer")])


def at(trace, x):
    return [y for time, y in zip(trace["x"], trace["y"], strict=True) if time <= x][-1]


def test_a_report_shows_the_outage_and_the_retries_that_it_caused():
    run("soak", scenario_file(OUTAGE), "--force")
    page = report()
    assert next(iter(page.sections)) == "verdict"
    assert page.text("verdict").startswith("Finished, as expected")
    shade, *_ = page.figures["transfer-under-way"]["layout"]["shapes"]
    assert (shade["type"], shade["x0"], shade["x1"]) == ("rect", 0, 1)
    assert at(page.traces("transfer-under-way")["RETRY"], 2) == 5
    done = page.traces("transfer-ended")["DONE: 5"]
    assert (at(done, 3), done["y"][-1]) == (0, 5)
    assert page.figures["attempts-transfer"]["data"][0]["y"] == [0, 5]
    assert "waits5min3h" in page.text("cooloff")
    assert page.row("outage of T2_A")["times"] == "5"
    assert page.row("retry.transfer.cooloff") | {"meaning": ""} == {
        "key": "retry.transfer.cooloff",
        "value": "3h",
        "default": "2h",
        "meaning": "",
    }


@pytest.mark.parametrize(
    ("arguments", "status", "verdict"),
    [
        (["--set", "retry.transfer.max_attempts=1"], 3, "Finished, and missed 1 of 1 expectation"),
        (["--until", "2h"], 4, "Unfinished"),
    ],
)
def test_the_verdict_is_the_one_that_the_soak_gave(arguments, status, verdict):
    run("soak", scenario_file(OUTAGE), "--force", *arguments, status=status)
    page = report()
    assert page.text("verdict").startswith(verdict)
    assert ("why" in page.sections) == (status == 4)


def test_a_violation_comes_before_all_else():
    run("soak", scenario_file(OUTAGE), "--force")
    with closing(sqlite3.connect("t.db")) as db, db:
        db.execute("DELETE FROM fts_file")
    assert report().text("verdict").startswith("Violated done-means-there")


def test_curves_and_sites_agree_with_the_history_and_the_metrics():
    run(
        "soak",
        scenario_file(FARM),
        "--force",
        "--until",
        "5h",
        "--set",
        'expect="job[site=T2_Bad].slot_use > 0"',
        status=4,
    )
    page, rows = report(), ask("history", "job")
    ended = {trace["meta"]: trace for trace in page.figures["job-ended"]["data"]}
    for hour in (0, 0.5, 1, 2.5, 5):
        states = {row["id"]: row["to_state"] for row in rows if row["time"] <= hour * 3600}
        expected = Counter(state for state in states.values() if state in ("DONE", "ERROR"))
        assert +Counter({state: at(each, hour) for state, each in ended.items()}) == expected
    slots = page.traces("slots")
    assert [max(slots[name]["y"]) for name in ("T2_Good", "T2_Bad", "all slots")] == [6, 2, 8]
    assert page.row("T2_Bad")["in use"] == percent(
        ask("status")["metrics"]["job[site=T2_Bad].slot_use"]
    )
    assert page.row("T2_Good")["failed"] == "0%"
    failed = page.figures["failed-job"]
    assert failed["layout"]["yaxis"]["ticktext"] == ["T2_Bad"]
    errors = sum(row["to_state"] == "ERROR" for row in rows)
    assert sum(trace["x"][0] for trace in failed["data"]) == errors > 0


def test_a_database_without_work_has_a_report():
    init()
    assert report().text("verdict").startswith("No work yet")


def test_nothing_is_overwritten_unasked_and_the_database_never():
    init()
    Path("r.html").write_text("mine")
    assert "add --force" in run("report", "-o", "r.html", status=2).stderr
    assert "is the database" in run("report", "-o", "t.db", "--force", status=2).stderr
    assert "is not a file" in run("report", "-o", ".", "--force", status=2).stderr
    assert "cannot be written" in run("report", "-o", "r.html/r.html", status=2).stderr
    assert Path("r.html").read_text() == "mine"
    assert ask("status")["finished"]
