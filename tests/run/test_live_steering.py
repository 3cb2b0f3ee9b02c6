"""Steering a fleet while it runs, and resuming it as it was."""

import asyncio
import shlex
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from support import HOUR, PATIENCE, value
from support.commands import ask, init, run
from support.fleets import Live, live_scenario, running, until, wait_for

from gridfleet.common.live_timer import LiveTimer
from gridfleet.common.store.connection import ThreadedConnection
from gridfleet.common.units import DAY, NEVER
from gridfleet.run.monitors import SilenceMonitor

PARKED = """
transfers = [
  { name = "parked", state = "RETRY", source = "A", destination = "C", publish = false },
  { name = "moving", source = "A", destination = "B", publish = false },
]
grid.fts.duration = "1h"
retry.transfer.cooloff = "1m"
[daemons.fts_monitor]
timeout = "never"
"""


def test_silence_and_the_return_from_it_are_each_told_once():
    monitor = SilenceMonitor()
    beats_and_times = [(100, 114), (100, 116), (100, 130), (140, 141), (140, 142)]
    news = [monitor.check("reporter", beat, 0, wall) for beat, wall in beats_and_times]
    assert [each is not None for each in news] == [False, True, False, True, False]
    assert news[1].startswith("reporter hangs: it has sent no heartbeat for 16 s")
    assert news[3] == "reporter is back, after 40 s of silence"


def test_time_for_which_the_clock_rested_does_not_count_as_silence():
    assert SilenceMonitor().check("reporter", beat=100, watched_since=190, wall=200) is None


def test_a_resumed_soak_says_that_it_runs_the_daemons_that_were_left_out():
    init(PARKED)
    run("soak", "--resume", "--without", "retry_manager", status=4)
    assert "runs retry_manager again" in run("soak", "--resume").stderr


@pytest.mark.campaign
async def test_the_clock_goes_on_from_where_it_was_and_sleepers_follow_its_new_speed():
    async with (
        running(None, speed=1, text=PARKED, daemons=[]) as run_db,
        ThreadedConnection.open(Path("a.db")) as connection,
    ):
        paused, delayed = (
            LiveTimer(name, 0, connection, polling=False, until=NEVER) for name in "ab"
        )
        await delayed.wait(0)
        delayed.wake_in(DAY)
        delayed.wake = lambda: None  # no safety poll
        sleepers = asyncio.gather(paused.pause(DAY), delayed.wait(NEVER))
        await until(lambda: run_db.clock_state.now() > 500)
        assert not sleepers.done()

        before = run_db.clock_state
        await asyncio.to_thread(run, "set", "speed=1e6", db="a.db")
        after = run_db.clock_state
        shown = before.anchor + (after.anchor_wall - before.anchor_wall) * 1000
        assert after.speed == 1e6
        assert 500 < after.anchor <= shown + 1
        async with asyncio.timeout(PATIENCE):  # a day of wall time at the old speed
            assert await sleepers == [True, True]
        assert run_db.clock_state.now() >= DAY


@pytest.mark.campaign
def test_a_fleet_is_steered_while_it_runs_and_resumes_as_it_was_stopped():
    db = "it's a $run.db"
    scenario = live_scenario(
        PARKED, ["asynch_transfer", "fts_monitor", "reporter", "retry_manager"]
    )
    options = "--db", db, "--speed", 1, "--without", "retry_manager", "--fail-fast"
    with Live("up", scenario, *options) as fleet:
        fleet.says("1 ACQUIRED")
        run("outage", "start", "A->B", "--effect", "hang", db=db)
        run("set", "speed=3600", db=db)
        fleet.says("an outage of A->B (fault manual-1) was started by hand")
        fleet.wait_for(lambda: value(db, "SELECT seen FROM clock") > 2 * HOUR * 1000, "two hours")

        reporter = fleet.children()["reporter"]
        while not stop_outside_a_transaction(reporter, db):
            reporter.resume()
        fleet.says("reporter hangs")
        reporter.resume()
        fleet.says("reporter is back")
        fleet.send(signal.SIGINT)
        fleet.ends(4)
    assert "A->B is out until it is ended by hand" in fleet.output
    program, *resume = shlex.split(fleet.log.splitlines()[-1])
    whole = str(Path(db).resolve())
    assert (program, resume) == ("gridfleet", ["up", "--resume", "--db", whole, "--fail-fast"])

    with Live(*resume, "--json") as fleet:
        fleet.says("fleet is up, at speed 3600")
        assert "keeping from before: --speed 3600, --without retry_manager" in fleet.log
        ended = ask("outage", "end", "A->B", db=db)["simulated_seconds"]
        done = "SELECT time FROM history WHERE to_state = 'DONE'"
        assert fleet.wait_for(lambda: value(db, done), "the copy") > ended + HOUR / 2
        fleet.send(signal.SIGINT)
        assert fleet.summary(4)["states"]["transfer"] == {"RETRY": 1, "DONE": 1}

    with Live(*resume, "--json", "--without", "none") as fleet:
        summary = fleet.summary()
    assert (summary["states"]["transfer"], summary["violations"]) == ({"DONE": 2}, [])
    assert "to resume" not in fleet.log


def stop_outside_a_transaction(process, db):
    """Whether it was: a process that stops with the write lock holds up the whole fleet."""
    process.suspend()
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED, "the signal to take effect")
    with closing(sqlite3.connect(db, timeout=2)) as connection:
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return False
    return True
