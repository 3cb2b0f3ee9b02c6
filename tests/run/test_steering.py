"""Outages and failure rates that a person changes in a stopped run."""

import re
import sqlite3
from contextlib import closing

import pytest
from support import HOUR, MINUTE, quick_slice, scenario
from support.commands import DB, ask, contents, init, refusal, run, scenario_file

# At 12m30s, jobs are queued, importing and running, and every service has work in flight.
BUSY = """
sites = [{ name = "A", slots = 3 }, { name = "B", slots = 2 }]
datasets = [{ name = "/in/put/RAW", files = 4, sites = ["A"] }]
requests = [{ input_dataset = "/in/put/RAW", site_whitelist = ["B"], destination = "A" }]
jobs = [
  { name = "old", state = "RUNNING", age = "5m", runtime = "30m" },
  { name = "disk", count = 6, runtime = "2m", inputs = [{ type = "LOCAL" }] },
  { name = "tape", count = 2, runtime = "2m", inputs = [{ type = "HPSS" }] },
]
transfers = [
  { name = "small", source = "A", destination = "B", size = "1MB" },
  { name = "large", count = 2, source = "A", destination = "B", size = "1GB" },
  { name = "back", source = "B", destination = "A" },
  { name = "block", state = "DONE", at = "15m" },
]
links = [{ source = "A", destination = "B", bandwidth = "1MB" }]
grid.fts.duration = "20m"
grid.hpss.mount = "20m"
grid.rucio.duration = "1h"
grid.wrapper.import_time = "7m"
retry.transfer.cooloff = "10m"
daemons = { dbs_publisher.max_wait = "0s", ms_rule_cleaner.archive_delay = "1m" }
"""
START, END = 750, 2730
"""Seconds, between the cycles of the daemons."""

OUTAGES = [
    {"target": "A", "effect": "hang", "affects": ["storage", "compute"]},
    {"target": "A"},
    {"target": "B", "affects": ["compute"]},
    {"target": "*->B", "error": "no route"},
    *({"target": each} for each in ("fts", "condor", "hpss", "dbs", "rucio", "diracx")),
    *({"target": each, "effect": "hang"} for each in ("fts", "condor", "hpss", "dbs")),
]
ONE_COPY = 'transfers = [{ name = "file", source = "A", destination = "B", publish = false }]\n'


def soak_to(seconds):
    run("soak", "--resume", "--until", f"{seconds}s", status=4)


def finish(db=DB):
    summary = ask("soak", "--resume", "--db", db)
    assert summary["violations"] == []
    return summary["digest"], summary["metrics"]


def busy_with(db, *faults):
    run("init", scenario_file(scenario(BUSY) | {"faults": list(faults)}), "--db", db)


def flags(outage):
    yield outage["target"]
    for key in sorted(outage.keys() - {"target"}):
        for value in outage[key] if key == "affects" else [outage[key]]:
            yield from (f"--{key}", value)


def minutes(entity, state):
    rows = ask("history", entity)
    return [row["time"] / MINUTE for row in rows if row["to_state"] == state]


@pytest.mark.parametrize("outage", quick_slice(OUTAGES), ids=lambda each: " ".join(flags(each)))
def test_an_outage_by_hand_gives_the_history_of_a_scheduled_one(outage):
    busy_with("scheduled.db", outage | {"at": f"{START}s", "duration": f"{END - START}s"})
    busy_with("undisturbed.db")
    busy_with(DB)
    soak_to(START)
    run("outage", "start", *flags(outage))
    soak_to(END)
    run("outage", "end", outage["target"])
    assert finish() == finish("scheduled.db") != finish("undisturbed.db")


def test_an_outage_comes_after_all_that_happened_in_its_instant():
    """The job of 10m has its slot already, where a scheduled outage would have kept it out."""
    init('jobs = [{ at = "10m", runtime = "5m" }]')
    soak_to(10 * MINUTE)
    run("outage", "start", "condor", "--effect", "hang", "--for", "1h")
    finish()
    assert minutes("job", "IMPORTING") == [10]
    assert minutes("job", "DONE") == [10 + 60 + 1 + 5 + 1]


def test_ending_a_scheduled_outage_leaves_its_other_sites_and_its_later_windows():
    init("""
    transfers = [
      { name = "a", source = "X", destination = "T2_A", publish = false },
      { name = "b", source = "X", destination = "T2_B", publish = false },
      { name = "later", source = "X", destination = "T2_A", publish = false, at = "5h" },
    ]
    faults = [{ target = "T2_*", effect = "hang", at = "0s", duration = "2h", every = "5h" }]
    daemons.fts_monitor.timeout = "never"
    """)
    soak_to(HOUR)
    assert ask("outage", "end", "t2_a")["ended"] == {"fault": ["T2_A"]}
    assert "next begins at 5h; out now: T2_B (fault fault)" in refusal("outage", "end", "T2_A")
    finish()
    assert minutes("transfer", "DONE") == [60 + 10, 120 + 10, 7 * 60 + 10]


def test_an_outage_that_is_ended_can_start_again_in_the_same_instant():
    init(ONE_COPY)
    run("outage", "start", "A", "--effect", "hang")
    run("outage", "end", "manual-1")
    run("outage", "start", "A", "--effect", "hang", "--for", "1h")
    finish()
    assert minutes("transfer", "DONE") == [60 + 10]


def test_the_summary_and_why_know_an_outage_that_has_no_end_yet():
    init(ONE_COPY + 'daemons.fts_monitor.timeout = "never"')
    soak_to(5 * MINUTE)
    run("outage", "start", "b", "--effect", "hang")
    stuck = ask("soak", "--resume", status=4)
    assert (stuck["end"], stuck["violations"]) == ("stuck", [])
    assert stuck["notices"][-2:] == [
        "At 5m, an outage of B (fault manual-1) was started by hand, and has no end yet.",
        "It was steered by hand, so its scenario and seed alone do not reproduce it.",
    ]
    why = run("why").stdout
    assert "B is out until it is ended by hand" in why
    assert "gridfleet outage end manual-1" in why

    soak_to(HOUR)
    run("outage", "end", "manual-1")
    assert "no end yet" not in run("status").stdout
    finish()
    assert minutes("transfer", "DONE") == [60 + 5]


def test_ending_an_outage_names_those_that_still_hold_and_why_names_none_that_is_to_come():
    init(ONE_COPY + 'faults = [{ name = "later", target = "B", at = "9h", duration = "1h" }]')
    for target in ("*", "B"):
        run("outage", "start", target, "--effect", "hang")
    assert run("outage", "end", "B").stdout.endswith("still out: * (fault manual-1)\n")
    soak_to(HOUR)
    assert "everything is out until it is ended by hand (fault manual-1)" in run("why").stdout


def test_the_checker_holds_a_copy_to_an_outage_by_hand_for_as_long_as_it_lasted():
    init(ONE_COPY)
    run("outage", "start", "B")
    soak_to(HOUR)
    run("outage", "end", "B")
    finish()  # its second attempt succeeds, after the end
    with closing(sqlite3.connect(DB)) as db, db:
        db.execute("DELETE FROM setting_change WHERE key = 'outage.end'")
    (violation,) = ask("verify", status=3)["violations"]
    assert "in spite of the window of fault manual-1" in violation["message"]


TWO_OF_EACH = {
    "transfer": 'transfers = [{ publish = false }, { publish = false, at = "30m" }]\n'
    'links = [{ name = "All-Links" }]\nretry.transfer.max_attempts = 1',
    "job": 'jobs = [{ runtime = "10m" }, { runtime = "10m", at = "30m" }]\n'
    'sites = [{ name = "A" }]',
    "tape": 'jobs = [{ inputs = [{ type = "HPSS" }] },'
    '{ inputs = [{ type = "HPSS" }], at = "30m" }]',
    "publication": 'transfers = [{ state = "DONE" }, { state = "DONE", at = "30m" }]\n'
    'retry.publication.max_attempts = 1\ndaemons.dbs_publisher.max_wait = "0s"',
}


@pytest.mark.parametrize(
    ("key", "work", "ends"),
    [
        ("grid.fts.failure_rate", "transfer", {"DONE": 1, "FAILED": 1}),
        ("links.all-links.failure_rate", "transfer", {"DONE": 1, "FAILED": 1}),
        ("grid.condor.failure_rate", "job", {"DONE": 1, "ERROR": 1}),
        ("sites.A.failure_rate", "job", {"DONE": 1, "ERROR": 1}),
        ("grid.hpss.failure_rate", "tape", {"DONE": 1, "ERROR": 1}),
        ("grid.dbs.failure_rate", "publication", {"PUBLISHED": 1, "FAILED": 1}),
    ],
)
def test_a_failure_rate_holds_for_attempts_that_start_later(key, work, ends):
    init(TWO_OF_EACH[work])
    soak_to(2 * MINUTE)
    run("set", f"{key}=100%")
    run("outage", "start", "rucio", "--for", "1m")  # work in flight is worked out again
    summary = ask("soak", "--resume")
    assert summary["states"]["job" if work == "tape" else work] == ends
    assert summary["violations"] == []


def test_set_names_the_rates_that_win_over_the_one_that_it_changed():
    init(ONE_COPY + 'links = [{ name = "flaky", destination = "B", failure_rate = 0.5 }]')
    assert "links.flaky.failure_rate" in run("set", "grid.fts.failure_rate=0").stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("outage start C", "target: unknown site 'C'"),
        ("outage start reporter", "reporter is a daemon"),
        ("outage start fts --affects compute", "affects: has no effect"),
        ("outage start rucio --effect fail", "effect: has no effect"),
        ("outage start A --for soon", "duration: .*soon"),
        ("outage start A --for 0s", "longer than zero"),
        ("outage end A", "'A' has no outage of its own at 0s; out now: nothing"),
        ("set speed=0", "speed: must be greater than 0"),
        ("set speed=60 grid.fts.failure_rate=2", "grid.fts.failure_rate: "),
        ("set sites.C.failure_rate=1", "no such entry"),
        ("set faults.a.duration=1h", "`gridfleet outage` starts and ends"),
    ],
)
def test_what_cannot_be_steered_is_refused_and_changes_nothing(command, message):
    init(ONE_COPY)
    run("set", "speed=10")
    before = contents()
    assert re.search(message, refusal(*command.split()))
    assert contents() == before
