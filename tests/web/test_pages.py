"""The served pages: what they count, where they lead, and what they leave alone."""

import multiprocessing
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

import httpx
import pytest
from support import servers
from support.commands import ask, contents, init, run, scenario_file
from support.fleets import wait_for
from support.html import MARKUP, REQUEST, Page, visitor

from gridfleet.web.pages import analyses, routes

TASK = """
[[sites]]
name = "T2_A"
slots = 3
[[sites]]
name = "T2_B"
slots = 3
[[tasks]]
name = "skim"
jobs = 1
runtime = "1h"
destination = "T2_A"
[grid.condor]
failure_rate = 1
exit_codes = { 8028 = 1 }
"""


def timeline(entity, id):
    return "timeline?" + urlencode({"entity": entity, "id": id})


def test_each_state_counts_in_its_wmstats_column_and_leads_to_its_rows():
    columns = {
        "tasks": {"UNSUBMITTED": "queued", "COOLOFF": "cool off", "TRANSFERRING": "post-job"},
        "jobs": {"SUBMITTED": "pending", "RUNNING": "running", "ERROR": "failure"},
        "transfers": {"RETRY": "cool off", "DONE": "success", "KILLED": "canceled"},
    }
    init(
        "".join(
            f'[[{kind}]]\nname = "{kind}-{state}"\nstate = "{state}"\n'
            f"{'jobs' if kind == 'tasks' else 'count'} = 2\n"
            for kind, states in columns.items()
            for state in states
        )
    )
    get = visitor()
    page = get("requests")
    for kind, states in columns.items():
        for state, column in states.items():
            counted = {k: n for k, n in page.row(f"{kind}-{state}").items() if n.isdigit()}
            assert {k: n for k, n in counted.items() if n != "0"} == {column: "2"}
    cells = [link for link in page.links if "column=" in link]
    assert [len(get(link).rows) for link in cells] == [1 + 2] * 9


def test_a_running_node_counts_where_its_job_is():
    text = '[[sites]]\nslots = 2\n[[requests]]\nname = "mc"\nevents = 9\nevents_per_job = 1\n'
    run(
        "soak", scenario_file(text + 'time_per_event = "10h"'), "--force", "--until", "5h", status=4
    )
    row, jobs = visitor()("").row("mc"), ask("status")["states"]["job"]
    assert (row["status"], row["running"]) == ("running-closed", "2")
    assert (int(row["pending"]), int(row["queued"])) == (jobs["SUBMITTED"], 7 - jobs["SUBMITTED"])


def test_a_jobs_timeline_has_every_attempt_of_its_node():
    run("soak", scenario_file(TASK), "--force")
    get = visitor()
    page = get(timeline("job", "skim/1.2"))
    shown = [(row[1], row[2], row[4]) for row in page.rows[1:]]
    assert shown == [(row["entity"], row["id"], row["to_state"]) for row in ask("history")]
    first, second, third = (row[6] for row in page.rows if row[1::3][:2] == ["job", "ERROR"])
    assert first == third != second  # each attempt avoids the site of the one before
    assert len(page.traces("timeline")["COOLOFF"]["x"]) == 2
    assert get("find?id=2").text("subject").startswith("job skim/1.2")


def test_every_link_leads_to_a_page_and_no_name_becomes_markup():
    run("soak", scenario_file(MARKUP), "--force")
    get, before = visitor(), contents()
    waiting, seen = [""], {}
    while waiting:
        page = get(address := waiting.pop())
        assert not page.tags & {"img"}, address
        for link in page.links:
            kind = link.partition("&id=")[0].partition("&state=")[0]  # one of each is enough
            if seen.setdefault(kind, link) is link and "retried" not in link:
                waiting.append(link)
    assert {"why", "timeline?entity=publication", "timeline?entity=element"} <= seen.keys()
    assert get("").row(REQUEST)["success"] == "4"  # two jobs, log collection and cleanup
    assert (
        get("find?" + urlencode({"id": REQUEST})).text("subject").startswith(f"request {REQUEST}")
    )
    assert contents() == before


def test_long_lists_come_in_pages(monkeypatch):
    monkeypatch.setattr(routes, "PAGE_SIZE", 2)
    init('[[tasks]]\nname = "t"\ncount = 3\njobs = 1')
    get = visitor()
    for address in ("requests", "list?entity=node"):
        first = get(address)
        second = get(first.links[-1])
        assert [row[0][:3] for row in first.rows[1:] + second.rows[1:]] == ["t/1", "t/2", "t/3"]


def test_a_wrong_address_gets_a_page_that_says_why():
    init(TASK)
    client = servers.client()
    for address, status, words in [
        (timeline("node", "skim/7"), 404, "did you mean"),
        (timeline("nod", "x"), 404, "unknown entity"),
        ("list?entity=job&state=HAPPY", 404, "is not a state"),
        (f"list?entity=job&after={10**30}", 400, "must be a whole number from 0"),
        ("list?entity=job&request=zzz", 400, "In the address, request must be a whole number"),
        ("list?entity=job&retried=zzz", 400, "must be true or false"),
        ("list?entity=job&column=zzz", 400, "must be 'queued', 'pending'"),
        (f"find?id={'z' * 2001}", 400, "must be at most 2,000 characters long"),
        ("list?request=zzz", 400, "The address needs a value for entity."),
        ("static/app.py", 404, "no file"),
    ]:
        reply = client.get(f"/{address}")
        assert (reply.status_code, words in Page(reply.text).text(None)) == (status, True), address


@pytest.mark.parametrize("path", [route.path for route in routes.router.routes])
@pytest.mark.mostly_campaign
def test_no_unknown_repeated_or_colliding_parameter_breaks_a_page(path, monkeypatch):
    monkeypatch.setattr(routes, "PAGE_SIZE", 1)
    run("soak", scenario_file(TASK), "--until", "1h", status=4)
    client = servers.client()
    enough = [("entity", "node"), ("id", "skim/1"), ("key", "k"), ("page", "p")]
    declared = {
        each.name for route in routes.router.routes for each in route.dependant.query_params
    }
    of_the_code = {"self", "template", "status", "served", "http_request", "database", "parameters"}
    for name in sorted({"", "unknown", "site", *declared, *of_the_code}):
        for values in (["1"], ["\0²<b>"], ["", "9" * 30]):
            query = [*enough, *((name, value) for value in values)]
            reply = client.get(path.format(name="pages.css"), params=query)
            assert reply.status_code in (200, 400, 404), query
            assert reply.is_success or "<h1>" in reply.text, query


def test_a_page_does_not_wait_for_an_analysis_and_dates_an_old_one(monkeypatch):
    run("soak", scenario_file(TASK), "--force", "--until", "1h", status=4)
    go, draw, client = threading.Event(), analyses.ANALYSES["charts"], servers.client()

    def slowly(run_db):
        assert go.wait(100)
        return draw(run_db)

    def attempts():
        return Page(client.get("/charts").text).text("attempts")

    monkeypatch.setitem(analyses.ANALYSES, "charts", slowly)
    monkeypatch.setattr(analyses, "PAGE_WAIT", 0.01)
    assert "Reading the run" in attempts()
    go.set()
    wait_for(lambda: "max1" in attempts(), "the first figures")
    go.clear()
    run("soak", "--resume")
    assert "as of 0d 01:00:00" in attempts()
    go.set()
    wait_for(lambda: "max3" in attempts() and "as of" not in attempts(), "the new figures")


def test_a_slow_analysis_holds_no_transaction_on_the_file(monkeypatch):
    init(TASK)

    def write_meanwhile(run_db):
        with closing(sqlite3.connect("t.db", isolation_level=None, timeout=0)) as db:
            db.execute("UPDATE clock SET seen = 5")
            return db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[
                0
            ], run_db.clock_state.now()

    for name in analyses.SLOW:
        monkeypatch.setitem(analyses.ANALYSES, name, write_meanwhile)
    assert analyses.analyse(Path("t.db"), "summary").value == (0, 0)


@pytest.mark.campaign
def test_a_large_run_is_analysed_in_another_process(monkeypatch):
    run("soak", scenario_file(TASK), "--force")
    monkeypatch.setattr(analyses, "SMALL_RUN", 0)
    monkeypatch.setitem(analyses.ANALYSES, "charts", lambda _: pytest.fail("it ran in the server"))
    assert visitor()("charts").figures["attempts-node"]["data"][0]["y"] == [0, 0, 1]


def test_a_server_that_stops_ends_the_analysis_in_progress(monkeypatch):
    init(TASK)
    monkeypatch.setattr(analyses, "SMALL_RUN", -1)
    monkeypatch.setattr(analyses, "analyse", servers.endless_analysis)
    with servers.serving() as url:
        assert "Reading the run" in httpx.get(f"{url}/charts", timeout=100).text
        wait_for(Path("began").exists, "the analysis to begin")
        assert multiprocessing.active_children()
    wait_for(lambda: not multiprocessing.active_children(), "the worker to end")


def test_a_run_that_could_not_be_checked_is_not_called_good(monkeypatch):
    run("soak", scenario_file(TASK), "--force")
    monkeypatch.setitem(analyses.ANALYSES, "summary", lambda _: 1 / 0)
    verdict = visitor()("").text("verdict")
    assert verdict.startswith("Finished, not yet checked")
    assert "Not checked: division by zero" in verdict


def test_a_replaced_database_shows_nothing_of_the_old_one():
    run("soak", scenario_file(TASK), "--force")
    get = visitor()
    assert "skim" in get("").text("requests")
    run("soak", scenario_file(TASK.replace("skim", "other")), "--force")
    assert "skim" not in get("").text("requests")


def test_a_live_fleet_shows_which_daemons_beat():
    init(TASK)
    with closing(sqlite3.connect("t.db")) as db, db:
        db.execute("UPDATE clock SET pid = 1, mode = 'up', lease = ?", [time.time() + 1000])
        beats = [("dagman", time.time() + 1000, 0), ("submitd", 1, 0), ("agent", 1e12, 2)]
        db.executemany("INSERT INTO component (name, beat, restarts) VALUES (?, ?, ?)", beats)
    page = visitor()("")
    assert page.text("verdict").startswith("Running")
    for words in ("dagmancycles 0", "submitdsilent", "agentrestarts 2", "reporternot started"):
        assert words in page.text("daemons")
