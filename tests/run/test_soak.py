"""A soak is exactly repeatable, and ends when it should."""

import json
import os
import signal
import sqlite3
import statistics
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
from support import DAY, HOUR, quick_slice, soak
from support.commands import argv, ask, run, run_in_subprocess

import gridfleet
from gridfleet.common import virtual_clock
from gridfleet.common.errors import RunFailed
from gridfleet.daemons import DAEMONS


@pytest.mark.parametrize("name", quick_slice(["late-report", "demo"]))
def test_one_seed_gives_one_digest_across_processes_and_hash_seeds(name):
    def digest(hash_seed, *arguments):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        done = run_in_subprocess("soak", name, *arguments, "--json", env=environment)
        return json.loads(done.stdout)["digest"]

    assert (first := digest("1")) == digest("2") == digest("3", "--set", "bus.enabled=false")
    assert digest("1", "--seed", 2) != first


@pytest.mark.parametrize("intervals", [["0s"], ["7m", "90s", "0s", "11m"], ["3m", "2m", "10m"]])
@pytest.mark.mostly_campaign
async def test_history_does_not_depend_on_the_bus_whatever_the_intervals(intervals):
    work = {
        "requests": [{"events": 3000, "events_per_job": 500, "time_per_event": "2s"}],
        "transfers": [{"rate": "9/h", "for": "3h", "arrivals": "poisson"}],
        "grid": {"fts": {"failure_rate": 0.3}, "condor": {"failure_rate": 0.2}},
        "daemons": {n: {"interval": intervals[i % len(intervals)]} for i, n in enumerate(DAEMONS)},
    }
    work["daemons"]["ms_rule_cleaner"]["archive_delay"] = "10m"
    woken, polled = await soak(work), await soak(work, {"bus.enabled": False})
    assert woken.summary.finished
    assert woken.history == polled.history
    assert woken.summary.simulated_seconds == polled.summary.simulated_seconds


@pytest.mark.campaign
async def test_a_soak_in_two_parts_has_the_history_of_a_whole_one():
    async with gridfleet.load("demo") as fleet:
        first = await fleet.soak(until="150m30s")
        second = await fleet.soak()
    assert (first.end, first.exit_status, first.simulated_seconds) == ("limit", 4, 9030)
    assert second.digest == (await soak("demo")).summary.digest


def test_a_run_in_which_nothing_more_can_happen_ends_at_once_and_says_what_is_left(tmp_path):
    (tmp_path / "s.toml").write_text('until = "3000d"\n[[transfers]]\nname = "t"\ncount = 2')
    summary = ask("soak", "s.toml", "--without", "reporter", status=4, db=None)
    assert (summary["end"], summary["simulated_seconds"]) == ("stuck", 600)
    ((cause, counts),) = [(group["cause"], group["counts"]) for group in summary["why"]]
    assert (cause["verdict"], cause["daemon"], counts) == ("orphaned", "reporter", {"transfer": 2})
    assert "2 transfers: reporter was left out of the run" in run("status", db=None).stdout


@pytest.mark.campaign
def test_ctrl_c_ends_a_soak_with_its_summary_and_a_database_that_can_be_resumed(tmp_path):
    arguments = argv("soak", "retry-soak", "--db", "x.db", "--log-level", "info")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        out, _ = process.communicate(timeout=60)
    assert b"stopped" in out and process.returncode in (3, 4)
    stopped = ask("status", "--db", "x.db")["simulated_seconds"]
    later = f"{stopped + DAY}s"
    resumed = ask("soak", "--resume", "--db", "x.db", "--until", later, status=(3, 4))
    assert (resumed["end"], resumed["violations"]) == ("limit", [])


async def test_an_even_stream_is_evenly_spaced_and_ends_when_it_says():
    run = await soak({"transfers": [{"name": "s", "at": "1h", "rate": "4/h", "for": "1h"}]})
    assert [(row.id, row.time) for row in run.rows("transfer", to="NEW")] == [
        (f"s/{n + 1}", HOUR + n * 900) for n in range(4)
    ]


async def test_a_poisson_stream_has_exponential_gaps():
    stream = {"rate": "1/h", "count": 900, "arrivals": "poisson", "state": "FAILED"}
    times = (await soak({"transfers": [stream]})).times("transfer")
    gaps = [b - a for a, b in pairwise(times)]
    assert statistics.mean(gaps) == pytest.approx(HOUR, rel=4 / 30)
    assert statistics.stdev(gaps) == pytest.approx(HOUR, rel=6 / 30)


POISON = """
    CREATE TRIGGER poison BEFORE UPDATE OF state ON transfer WHEN new.name = 't/2'
    BEGIN SELECT RAISE(ABORT, 'bad row'); END
"""


async def test_a_bad_row_is_set_aside_and_the_rest_of_its_batch_goes_on(tmp_path):
    async with gridfleet.load({"transfers": [{"name": "t", "count": 3}]}, db="x.db") as fleet:
        sqlite3.connect("x.db").execute(POISON)
        summary, bad = await fleet.soak(), await fleet.get("transfer", "t/2")
    assert summary.states["transfer"] == {"NEW": 1, "DONE": 2}
    assert (bad.error.partition(" (")[0], summary.exit_status) == ("IntegrityError: bad row", 4)


async def test_a_single_cycle_lets_a_bad_rows_error_through_and_changes_nothing(tmp_path):
    async with gridfleet.load({"transfers": [{"name": "t", "count": 3}]}, db="x.db") as fleet:
        sqlite3.connect("x.db").execute(POISON)
        with pytest.raises(sqlite3.IntegrityError, match="bad row"):
            await fleet.cycle("asynch_transfer")
        assert len(await fleet.history()) == 3


async def test_any_sqlite_client_can_read_the_history_and_the_scenario(tmp_path):
    run = await soak({"seed": 7, "tasks": [{"jobs": 2}]}, db="x.db")
    db = sqlite3.connect("x.db")
    cursor = db.execute("SELECT * FROM history")
    assert [column[0] for column in cursor.description] == [
        *("time", "entity", "id", "attempt", "from_state", "to_state", "actor", "reason")
    ]
    assert cursor.fetchall() == run.history
    assert db.execute("SELECT value FROM meta WHERE name = 'seed'").fetchall() == [("7",)]


async def test_jobs_that_start_running_get_their_slots_before_those_that_start_idle():
    jobs = [{"name": "idle", "state": "SUBMITTED"}, {"name": "busy", "state": "RUNNING"}]
    run = await soak({"sites": [{"name": "S", "slots": 1}], "jobs": jobs})
    assert run.times("job", "idle", "IMPORTING") == run.times("job", "busy", "DONE")


async def test_transfers_that_arrive_acquired_wait_their_turn_on_a_full_link():
    stream = {"rate": "1/7m", "count": 4, "state": "ACQUIRED"}
    run = await soak({"transfers": [stream]}, {"grid.fts.slots_per_link": 1})
    assert run.times("transfer", to="DONE") == [600, 1200, 1800, 2400]


async def test_a_loop_that_takes_no_time_ends_the_soak_with_its_cause(monkeypatch):
    monkeypatch.setattr(virtual_clock, "MAX_TURNS_PER_INSTANT", 500)
    daemons = ("asynch_transfer", "fts_monitor", "reporter", "retry_manager")
    work = {
        "transfers": [{"name": "t"}],
        "faults": [{}],
        "retry": {"transfer": {"cooloff": "0s", "max_attempts": "unlimited"}},
        "daemons": {name: {"interval": "0s"} for name in daemons},
    }
    with pytest.raises(RunFailed, match="time stands still"):
        await soak(work)


async def test_a_job_is_found_by_its_number_and_an_id_needs_its_entity():
    async with gridfleet.load({"jobs": [{"name": "j", "count": 2}]}) as fleet:
        assert (await fleet.get("job", 2)).id == "j/2"
        with pytest.raises(gridfleet.BadInput, match="what kind of entity"):
            await fleet.history(id="j/2")


def test_work_left_by_a_daemon_that_was_left_out_is_no_violation():
    Path("s.toml").write_text("[[transfers]]")
    assert ask("soak", "s.toml", "--without", "reporter", status=4)["violations"] == []
