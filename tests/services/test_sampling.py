"""A soak replays users' own measurements."""

import json
import math
import pickle
import random
import re
import shlex
from pathlib import Path

import pytest
from support import ROOT, query, scenario, soak
from support.commands import run

import gridfleet
from gridfleet.scenario.loader import load_scenario

OWN_REPORTER = ROOT / "examples" / "error_classes.py"

COPIES = "SELECT (ends - started) / 1000.0, failure FROM fts_file WHERE lane = ?"
RUNS = """
    SELECT (coalesce(executed, ends) - imported) / 1000.0, exit_code FROM condor_run WHERE site = ?
"""
ONE_LINK = """
    grid.fts = { samples = "s.csv", duration = "7s", throughput = "1MB", failure_rate = 1 }
    retry.transfer.max_attempts = 1
    transfers = [{ count = 30, source = "A", destination = "B", size = "10MB", publish = false }]
"""


def write(header, rows):
    Path("s.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))


def transfers(*rows):
    write("source,destination,duration,error", rows)


def measurements(count, failure, success):
    """A fifth fail, and do so sooner than most succeed."""
    draw = random.Random(1)
    failed = [(draw.randrange(1, 60), failure) for _ in range(count // 5)]
    return failed + [(round(draw.lognormvariate(6, 0.5)), success) for _ in range(count * 4 // 5)]


def assert_drawn_from(drawn, measured):
    """Whole rows, with the failure share and each quantile within four standard errors."""

    def near(count, share):
        return abs(count / len(drawn) - share) < 4 * math.sqrt(share * (1 - share) / len(drawn))

    assert set(drawn) <= set(measured)
    assert near(sum(bool(failure) for _, failure in drawn), 0.2)
    durations = sorted(duration for duration, _ in measured)
    for share in (0.1, 0.25, 0.5, 0.75, 0.95):
        quantile = durations[int(share * len(durations))]
        assert near(sum(duration < quantile for duration, _ in drawn), share)


def printed_by(line):
    return run(*shlex.split(line)[1:], db=None).stdout


async def test_a_soak_reproduces_the_failure_share_and_quantiles_of_each_link():
    measured = measurements(1000, "connection reset", None)
    transfers(*(("a", "b", time, error or "") for time, error in measured), ("B", "A", 1, ""))
    sizes = {"transfers.1.count": 1500, "grid.fts.slots_per_link": 1500}
    run = await soak(ONE_LINK, sizes, db="t.db")
    assert_drawn_from(query("t.db", COPIES, "A->B"), measured)
    assert run.metrics["transfer.FAILED.share"] == pytest.approx(0.2, abs=0.04)
    assert set(run.reasons("transfer", "FAILED")) == {"connection reset"}


async def test_a_soak_reproduces_the_failure_share_and_quantiles_of_each_site():
    measured = measurements(1000, 8028, 0)
    write("site,runtime,exit_code", [("A", *row) for row in measured])
    text = """
        grid.condor.samples = "s.csv"
        sites = [{ name = "A", slots = 1000 }, { name = "B" }]
        jobs = [{ count = 600, site_whitelist = "A" }, { runtime = "5m", site_whitelist = "B" }]
    """
    run = await soak(text, db="t.db")
    assert_drawn_from(query("t.db", RUNS, "A"), measured)
    assert query("t.db", RUNS, "B") == [(300, 0)]
    assert "No samples for B." in run.summary.notices[-1]


@pytest.mark.parametrize(
    ("link", "expected"),
    [
        ({"slots_per_link": 100}, {(100, None), (5, "bad")}),
        ({"duration": "20s"}, {(20, None), (20, "bad")}),
        ({"throughput": "5MB"}, {(102, None), (7, "bad")}),
        ({"failure_rate": 0}, {(100, None)}),
        ({"failure_rate": 1}, {(5, "bad")}),
        ({"errors": {"worse": 1}}, {(100, None), (5, "worse")}),
    ],
)
async def test_links_override_samples_key_by_key_and_samples_override_defaults(link, expected):
    transfers(("A", "B", 100, ""), ("A", "B", 5, "bad"))
    await soak(ONE_LINK, {"links": [link]}, db="t.db")
    assert set(query("t.db", COPIES, "A->B")) == expected


async def test_a_link_without_samples_keeps_the_defaults_and_the_run_says_so():
    transfers(("B", "A", 100, ""))
    run = await soak(ONE_LINK, {"grid.fts.errors": {"default": 1}}, db="t.db")
    assert set(query("t.db", COPIES, "A->B")) == {(7 + 10, "default")}
    assert re.search("No row is for a link .* No samples for A->B", run.summary.notices[-1])


async def test_a_site_or_work_overrides_the_outcome_and_cleanups_keep_their_time():
    write("site,runtime,exit_code", [(s, *row) for s in "AB" for row in ((100, 0), (5, 8028))])
    text = """
        grid.condor.samples = "s.csv"
        sites = [{ name = "A", failure_rate = 0 }, { name = "B" }]
        jobs = [{ count = 9, site_whitelist = "B", failure_rate = 1, exit_codes = { 7 = 1 } }]
        requests = [{ events = 9, events_per_job = 1, site_whitelist = "A", cleanup_time = "33s" }]
    """
    await soak(text, db="t.db")
    assert set(query("t.db", RUNS, "A")) == {(100, 0), (33, 0)}
    assert set(query("t.db", RUNS, "B")) == {(5, 7)}


async def test_a_database_runs_without_the_file():
    transfers(*(("A", "B", time, "") for time in range(100, 200)))
    expected = (await soak(ONE_LINK)).summary.digest
    async with gridfleet.load(scenario(ONE_LINK), db="t.db") as fleet:
        Path("s.csv").unlink()
        assert (await fleet.soak()).digest == expected
    assert all(100 <= time < 200 for time, _ in query("t.db", COPIES, "A->B"))


def test_samples_at_hand_stand_in_for_their_file():
    transfers(("A", "B", 100, ""))
    first = load_scenario(scenario(ONE_LINK))
    Path("s.csv").unlink()
    sent = pickle.loads(pickle.dumps(first.samples))
    assert load_scenario(scenario(ONE_LINK), samples=sent) == first


def test_check_lists_places_without_samples_and_classifies_each_error():
    errors = ["", "timed out", "timed out", "Permission denied", "connection refused", "busy"]
    transfers(*(("A", "D", 10 * n, error) for n, error in enumerate(errors, 1)), ("X", "D", 1, ""))
    Path("j.csv").write_text("site,runtime,exit_code\nB,1,8021\nB,1,50664\nB,1,222\n")
    Path("s.toml").write_text("""
        grid = { fts.samples = "s.csv", condor.samples = "j.csv" }
        sites = [{ name = "A" }, { name = "B" }, { name = "D", slots = 0 }]
        links = [{ source = "A", duration = "1m" }]
        tasks = [{ destination = "D" }]
        retry.transfer.overrides = [{ error = "busy", max_attempts = "unlimited" }]
    """)
    fts, condor = json.loads(printed_by("gridfleet check s.toml --json"))["samples"]
    assert (fts["unsampled"], fts["unused"], condor["unsampled"]) == (["B->D"], ["x->d"], ["A"])
    assert [list(each.values()) for each in fts["sampled"]] == [
        ["A->D", 6, 5 / 6, 30, 60, ["duration"]]
    ]
    assert {tuple(each.values()) for each in fts["errors"] + condor["errors"]} == {
        ("timed out", 2, "recoverable", 3, True),
        ("Permission denied", 1, "permanent", 1, False),
        ("connection refused", 1, "recoverable", 3, False),
        ("busy", 1, "recoverable", None, True),
        (8021, 1, "recoverable", 3, None),
        (50664, 1, "permanent", 1, None),
        (222, 1, "rescheduled", 4, None),
    }
    plugged = printed_by(f"gridfleet check s.toml --json --plugin {shlex.quote(str(OWN_REPORTER))}")
    assert {each["verdict"] for each in json.loads(plugged)["samples"][0]["errors"]} == {"unknown"}
