"""Which engine a sweep runs on, and what it says of that."""

import csv
import io
import json
import shlex

import pytest
from support.commands import refusal, run, scenario_file
from support.sweeps import COOLOFF, sweep, swept

# As in support.sweeps, the file gets through if two cooloffs are longer than the outage.
COVERED = """
expect = ["file.lost == 0"]
transfers = [{ destination = "T2_US_MIT" }]
faults = [{ target = "T2_US_MIT", duration = "8h" }]
grid.fts.duration = { uniform = { min = "5m", max = "55m" } }
"""
PLAN = "s.toml", "--vary", f"{COOLOFF}=2h,5h", "--seeds", 2, "--jobs", 1, "--db", "r.db"


@pytest.fixture(autouse=True)
def covered():
    scenario_file(COVERED)


def test_the_fast_engine_runs_where_it_can_and_never_shows_invariants_as_held():
    shown = " ".join(sweep(*PLAN).stdout.split())
    assert "The fast engine runs it, since it covers" in shown
    assert "check no invariants" in shown
    runs = swept("--resume", "--db", "r.db")["runs"]
    assert [(each["engine"], each["violations"]) for each in runs] == [("fast", None)] * 4
    assert [each["metrics"]["file.lost"] for each in runs] == [1, 1, 0, 0]
    row = list(csv.DictReader(io.StringIO(sweep("--resume", "--db", "r.db", "--csv").stdout)))[-1]
    assert (row["engine"], row["violations"]) == ("fast", "not checked")
    replay = json.loads(run(*shlex.split(row["command"])[1:], "--json", db=None).stdout)
    assert str(replay["metrics"]["file.latency.p95"]) == row["file.latency.p95"]


def test_the_daemons_redo_the_fast_runs_when_asked_and_give_the_same_answer():
    fast = swept(*PLAN)
    checked = swept("--resume", "--db", "r.db", "--engine", "daemons", "--jobs", 1)
    assert [(each["engine"], each["violations"]) for each in checked["runs"]] == [
        ("daemons", [])
    ] * 4
    assert checked["settings"] == fast["settings"]


def test_the_daemons_run_what_is_not_covered_and_the_sweep_says_why():
    result = sweep("s.toml", "--seeds", 1, "--metric", "run.duration", "--json", status=3)
    assert json.loads(result.stdout)["runs"][0]["engine"] == "daemons"
    assert "does not cover the metric run.duration" in result.stderr


def test_a_forced_fast_engine_refuses_if_any_setting_is_not_covered():
    arguments = "s.toml", "--vary", "daemons.reporter.interval=1m,0s", "--engine", "fast"
    assert "daemons.reporter.interval" in refusal("sweep", *arguments, db=None)
