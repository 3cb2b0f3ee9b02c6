"""`init`, `daemon`, `status` and `history`: one daemon against a test database."""

import csv
import json
import signal
import sqlite3
from contextlib import closing

import pytest
from support import HOUR, MINUTE, value
from support.commands import ask, init, refusal, run, run_in_subprocess, scenario_file
from support.fleets import Live

COOLING = """
[[transfers]]
name = "old"
state = "RETRY"
age = "30m"
destination = "T2_US_MIT"
"""
ONCE = "daemon", "retry_manager", "--db", "t.db", "--once"


def test_once_releases_a_transfer_exactly_when_its_cooloff_is_over(monkeypatch):
    made = ask("init", scenario_file(COOLING))
    assert (made["simulated_seconds"], made["states"]["transfer"]) == (0, {"RETRY": 1})

    # Of the two hours' cooloff, 30 minutes have passed.
    early = run(*ONCE, "--advance", "89m59s")
    assert early.stdout == "retry_manager cycled at 0d 01:29:59: no transitions\n"
    (change,) = ask(*ONCE, "--advance", "1s")["changes"]
    assert (change["id"], change["to_state"], change["attempt"]) == ("old", "NEW", 2)
    assert change["time"] == 90 * MINUTE

    monkeypatch.setenv("GRIDFLEET_DB", "t.db")
    acquired = run("daemon", "asynch_transfer", "--once", db=None)
    assert "old  #2  NEW -> ACQUIRED  (asynch_transfer" in acquired.stdout
    assert "ACQUIRED 1" in run("status").stdout
    rows = ask("history", "transfer", "old")
    assert [row["to_state"] for row in rows] == ["RETRY", "NEW", "ACQUIRED"]


def test_once_lets_an_error_through_and_sets_nothing_aside():
    init(COOLING)
    with closing(sqlite3.connect("t.db")) as db:
        db.execute(
            "CREATE TRIGGER bug BEFORE UPDATE OF state ON transfer "
            "BEGIN SELECT RAISE(ABORT, 'planted'); END"
        )
    failure = run_in_subprocess(*ONCE, "--advance", "2h", status=1).stderr
    assert "Traceback" in failure
    assert "planted" in failure
    assert value("t.db", "SELECT count(error) FROM transfer") == 0


def test_a_lone_daemon_runs_the_clock_until_ctrl_c():
    init(COOLING)
    with Live(*ONCE[:-1], "--speed", 7200, "--log-format", "json") as daemon:
        daemon.says("transfer/NEW")
        message = refusal(*ONCE, "--advance", "1h")
        assert f"running under `gridfleet daemon` (pid {daemon.process.pid})" in message
        daemon.send(signal.SIGINT)
        daemon.ends()
    (line,) = (each for each in map(json.loads, daemon.log.splitlines()) if "transfer/NEW" in each)
    assert line["daemon"] == "retry_manager"
    assert line["sim_time"] >= 90 * MINUTE

    stopped = value("t.db", "SELECT seen FROM clock") / 1000
    assert ask(*ONCE, "--advance", "1h")["simulated_seconds"] == pytest.approx(stopped + HOUR)


def test_a_lone_daemon_ends_at_the_until_of_its_scenario():
    init(f'until = "89m"\n{COOLING}')
    run(*ONCE[:-1], "--speed", 1e5)
    assert value("t.db", "SELECT seen FROM clock") == 89 * MINUTE * 1000
    assert value("t.db", "SELECT count(*) FROM history WHERE to_state = 'NEW'") == 0


def test_csv_keeps_a_formula_as_text():
    init(COOLING.replace('"old"', '"=1+1"'))
    (row,) = csv.DictReader(run("history", "transfer", "--csv").stdout.splitlines())
    assert (row["id"], row["to_state"]) == ("'=1+1", "RETRY")
    assert value("t.db", "SELECT id FROM history") == "=1+1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["retry_manger", "--once"], "did you mean 'retry_manager'"),
        (["retry_manager", "--once", "--advance", "2"], "has no unit"),
        (["retry_manager", "--once", "--speed", "2"], "leave out --once"),
        (["retry_manager", "--advance", "2h", "--speed", "nan"], "--speed"),
        (["retry_manager", "--advance", "2h", "--json"], "--json needs --once"),
    ],
)
def test_a_refused_command_leaves_the_clock_alone(arguments, message):
    init(COOLING)
    assert message in refusal("daemon", *arguments)
    assert value("t.db", "SELECT seen FROM clock") == 0


def test_a_cycle_that_only_fills_a_dropbox_says_so():
    run("init", "--set", "transfers=[{state='ACQUIRED'}]")
    done = run("daemon", "fts_monitor", "--once", "--advance", "5h")
    assert done.stdout.endswith("no transitions; results put in the output dropbox: 1\n")
