"""Real processes are killed, locked out and starved of space, and the run still comes out right."""

import json
import random
import resource
import signal
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from support import query, quick_slice, soak, value
from support.commands import ask, run, run_in_subprocess
from support.fleets import ASO, STAGE_OUT, Live, live_scenario, wait_for

from gridfleet.common.errors import RunFailed
from gridfleet.common.logs import Logging
from gridfleet.common.mqtt import Broker
from gridfleet.common.store import schema
from gridfleet.common.store.connection import InlineConnection
from gridfleet.run import subprocesses as child_module
from gridfleet.run.database import open_run
from gridfleet.run.subprocesses import Child

STREAM = STAGE_OUT.replace("count = 40", 'rate = "30/h"\nfor = "8h"')


def assert_same_outcome(summary, expected):
    assert summary["finished"]
    assert summary["states"] == expected.states
    assert summary["attempts"] == expected.summary.attempts
    assert summary["transitions"] == expected.summary.transitions
    run("verify", "--db", summary["db"])


def resumed_soak():
    return json.loads(run_in_subprocess("soak", "--resume", "--db", "a.db", "--json").stdout)


def progress(db="a.db"):
    return value(db, "SELECT coalesce(max(id), 0) FROM move")


@pytest.mark.campaign
async def test_sigkill_of_daemons_the_broker_and_the_whole_fleet_loses_nothing():
    expected, draw = await soak(STREAM), random.Random(1)

    def until_a_random_moment(fleet):
        goal = min(progress() + draw.randrange(1, 20), expected.summary.transitions)
        fleet.wait_for(lambda: progress() >= goal, "progress")
        time.sleep(draw.uniform(0, 0.1))

    options = "--db", "a.db", "--json", "--log-format", "json"
    with Live("up", live_scenario(STREAM), *options, "--keep-running", "--speed", 900) as fleet:
        fleet.says("fleet is up")
        victims = ["broker", "grid", *ASO]
        for name in draw.sample(victims, len(victims)):
            until_a_random_moment(fleet)
            fleet.children()[name].kill()
        restarts = "SELECT sum(restarts) FROM component"
        fleet.wait_for(lambda: value("a.db", restarts) == len(victims), "the restarts")
        until_a_random_moment(fleet)
        everyone = fleet.children().values()
        fleet.send(signal.SIGKILL)
        for process in everyone:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        fleet.process.wait()
        wait_for(lambda: not fleet.survivors(), "the kills")
    events = [json.loads(line) for line in fleet.log.splitlines()]
    deaths = [each["event"] for each in events if each.get("status") == -signal.SIGKILL]
    assert sorted(deaths) == sorted(f"{name} died" for name in victims)
    assert not [each for each in events if each["level"] in ("error", "critical")]

    stopped = value("a.db", "SELECT seen FROM clock")
    with Live("up", "--resume", *options, "--speed", 14400) as fleet:
        fleet.says("fleet is up")
        assert value("a.db", "SELECT anchor FROM clock") == stopped
        summary = fleet.summary()
    assert summary["metrics"]["daemon.restarts"] == len(victims)
    assert_same_outcome(summary, expected)


@pytest.mark.campaign
async def test_a_fleet_sits_out_a_locked_database_and_ignores_junk_on_its_topics():
    expected = await soak(STAGE_OUT)
    with Live("up", live_scenario(STAGE_OUT), "--db", "a.db", "--json", "--keep-running") as fleet:
        fleet.says("fleet is up")
        with closing(sqlite3.connect("a.db", timeout=60)) as intruder:
            intruder.execute("BEGIN IMMEDIATE")
            fleet.says("the database is locked")
            rests_at = value("a.db", "SELECT seen FROM clock") / 1000
            assert ask("status", "--db", "a.db")["simulated_seconds"] == rests_at
        fleet.says("the database is free again")

        with open_run(Path("a.db")) as run_db:
            broker, run = Broker.parse(run_db.clock_state.broker), run_db.run_id
        async with broker.client() as client:
            for topic in ("transfer/NEW", "transfer/RETRY", "transfer/DONE", "no/such", "é/"):
                for junk in (b"", b"\xff\xfe\x00", b'{"count": -1, "time": "x"}', b"[" * 100_000):
                    await client.publish(f"gridfleet/{run}/{topic}", junk, qos=1, timeout=60)

        fleet.wait_for(lambda: progress() >= expected.summary.transitions, "the end")
        fleet.wait_for(lambda: ask("status", "--db", "a.db")["finished"], "the end")
        fleet.send(signal.SIGINT)
        summary = fleet.summary()
    assert summary["metrics"]["daemon.restarts"] == 0
    assert_same_outcome(summary, expected)


@pytest.mark.parametrize("mode", quick_slice(["soak", "up"]))
@pytest.mark.campaign
async def test_a_run_that_is_out_of_space_says_so_and_can_be_resumed(mode):
    text = STREAM.replace("speed = 3600", "speed = 14400")
    expected = await soak(text)
    run("init", live_scenario(text), "--db", "a.db")
    limit = {"GRIDFLEET_MAX_DB_SIZE": f"{Path('a.db').stat().st_size + 40_000}B"}
    with Live(mode, "--resume", "--db", "a.db", env=limit) as live:
        live.wait_for(lambda: live.children() is None or "out of space" in live.log, "the message")
        live.ends(1)
    assert "Traceback" not in live.log
    assert "gridfleet: " in live.log.splitlines()[-1]
    assert "a.db: out of space" in live.log.splitlines()[-1]
    assert query("a.db", "PRAGMA integrity_check") == [("ok",)]
    assert progress() < expected.summary.transitions

    summary = resumed_soak()
    assert_same_outcome(summary, expected)
    if mode == "soak":  # so the clock did not run on over what was lost
        assert summary["digest"] == expected.summary.digest


@pytest.mark.campaign
async def test_a_soak_whose_commit_fails_resumes_to_the_same_history():
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    run("init", live_scenario(STREAM), "--db", "a.db")
    failure = run_in_subprocess(
        "soak", "--resume", "--db", "a.db", status=1, preexec_fn=small_disk
    ).stderr
    assert failure.startswith("gridfleet: a.db: ")
    assert "--resume" in failure
    summary = resumed_soak()
    assert summary["digest"] == (await soak(STREAM)).summary.digest


async def test_a_soak_writes_nothing_more_once_sqlite_has_dropped_its_unflushed_work():
    """Or it would store a clock that is ahead of its data, as if every daemon had been down."""
    with closing(schema.connect(None)) as db:
        db.executescript("CREATE TABLE t (x); PRAGMA max_page_count = 4;")
        connection = InlineConnection(db)

        async def write(size):
            async with connection.transaction():
                await connection.execute("INSERT INTO t VALUES (zeroblob(?))", [size])

        await write(1)
        for size in (100_000, 1):
            with pytest.raises(sqlite3.OperationalError, match="full"):
                await write(size)
        assert db.execute("SELECT count(*) FROM t").fetchone()[0] == 0


async def test_a_child_that_keeps_crashing_waits_twice_as_long_each_time_and_then_ends_the_run(
    monkeypatch, capsys
):
    Path("doomed.py").write_text("print('no such table')\nraise SystemExit(1)")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    monkeypatch.setattr(child_module, "FIRST_BACKOFF", 0.01)
    Logging(json=True).install()
    restarted = []
    try:
        with pytest.raises(RunFailed, match="reporter crashed 5 times in a row: no such table"):
            await Child("reporter", "doomed", []).keep_alive(restarted.append)
    finally:
        Logging().install()
    pauses = [json.loads(line)["restart_in"] for line in capsys.readouterr().err.splitlines()]
    assert pauses == [0.01, 0.02, 0.04, 0.08]
    assert restarted == ["reporter"] * 4
