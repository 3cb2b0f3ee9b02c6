"""`init`, `daemon`, `status` and `history`: one daemon against a test database."""

import csv
import json
import signal
import sqlite3
from contextlib import closing
from os import environ
from pathlib import Path

import pytest
from support import HOUR, MINUTE, cli, cli_json, scenario
from support.fleets import Live, refused, value

import gridfleet

COOLING = """
[[transfers]]
name = "old"
state = "RETRY"
age = "30m"
destination = "T2_US_MIT"
"""
ONCE = "daemon", "retry_manager", "--db", "a.db", "--once"


async def make(text=COOLING):
    async with gridfleet.load(scenario(text), db="a.db"):
        pass


def test_once_releases_a_transfer_exactly_when_its_cooloff_is_over():
    Path("cooling.toml").write_text(COOLING)
    made = cli_json("init", "cooling.toml", "--db", "a.db")
    assert (made["simulated_seconds"], made["states"]["transfer"]) == (0, {"RETRY": 1})

    # Of the two hours' cooloff, 30 minutes have passed.
    early = cli(*ONCE, "--advance", "89m59s")
    assert early.stdout == "retry_manager cycled at 0d 01:29:59: no transitions\n"
    (change,) = cli_json(*ONCE, "--advance", "1s")["changes"]
    assert (change["id"], change["to_state"], change["attempt"]) == ("old", "NEW", 2)
    assert change["time"] == 90 * MINUTE

    acquired = cli("daemon", "asynch_transfer", "--once", env=environ | {"GRIDFLEET_DB": "a.db"})
    assert "old  #2  NEW -> ACQUIRED  (asynch_transfer" in acquired.stdout
    assert "ACQUIRED 1" in cli("status", "--db", "a.db").stdout
    rows = cli_json("history", "transfer", "old", "--db", "a.db")
    assert [row["to_state"] for row in rows] == ["RETRY", "NEW", "ACQUIRED"]


async def test_once_lets_an_error_through_and_sets_nothing_aside():
    await make()
    with closing(sqlite3.connect("a.db")) as db:
        db.execute(
            "CREATE TRIGGER bug BEFORE UPDATE OF state ON transfer "
            "BEGIN SELECT RAISE(ABORT, 'planted'); END"
        )
    failure = cli(*ONCE, "--advance", "2h", status=1).stderr
    assert "Traceback" in failure
    assert "planted" in failure
    assert value("a.db", "SELECT count(error) FROM transfer") == 0


async def test_a_lone_daemon_runs_the_clock_until_ctrl_c():
    await make()
    with Live(*ONCE[:-1], "--speed", 7200, "--log-format", "json") as daemon:
        daemon.says("transfer/NEW")
        refusal = cli(*ONCE, "--advance", "1h", status=2).stderr
        assert f"running under `gridfleet daemon` (pid {daemon.process.pid})" in refusal
        daemon.send(signal.SIGINT)
        daemon.ends()
    (line,) = (each for each in map(json.loads, daemon.log.splitlines()) if "transfer/NEW" in each)
    assert line["daemon"] == "retry_manager"
    assert line["sim_time"] >= 90 * MINUTE

    stopped = value("a.db", "SELECT seen FROM clock") / 1000
    assert cli_json(*ONCE, "--advance", "1h")["simulated_seconds"] == pytest.approx(stopped + HOUR)


async def test_a_lone_daemon_ends_at_the_until_of_its_scenario():
    await make(f'until = "89m"\n{COOLING}')
    cli(*ONCE[:-1], "--speed", 1e5)
    assert value("a.db", "SELECT seen FROM clock") == 89 * MINUTE * 1000
    assert value("a.db", "SELECT count(*) FROM history WHERE to_state = 'NEW'") == 0


async def test_csv_keeps_a_formula_as_text():
    await make(COOLING.replace('"old"', '"=1+1"'))
    (row,) = csv.DictReader(cli("history", "transfer", "--csv", "--db", "a.db").stdout.splitlines())
    assert (row["id"], row["to_state"]) == ("'=1+1", "RETRY")
    assert value("a.db", "SELECT id FROM history") == "=1+1"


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
async def test_a_refused_command_leaves_the_clock_alone(arguments, message):
    await make()
    assert message in refused("daemon", *arguments, "--db", "a.db")
    assert value("a.db", "SELECT seen FROM clock") == 0


def test_a_cycle_that_only_fills_a_dropbox_says_so():
    cli("init", "--set", "transfers=[{state='ACQUIRED'}]", "--db", "d.db")
    done = cli("daemon", "fts_monitor", "--db", "d.db", "--once", "--advance", "5h")
    assert done.stdout.endswith("no transitions; results put in the output dropbox: 1\n")
