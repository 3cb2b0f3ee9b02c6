"""A run's history and its verdict do not depend on how it was run, or on who reads it."""

import signal
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest
from support import HOUR, MINUTE, scenario, soak
from support.commands import argv, ask, run

import gridfleet
from gridfleet.common.errors import RunFailed
from gridfleet.web.pages import render_report

ONE_JOB = 'tasks = [{ jobs = 1, runtime = "5m" }]'
LATE_MESSAGES = """
    transfers = [{}]
    faults = [{ kind = "delay", target = "messages", delay = "3h" }]
"""
PAUSED = """
    transfers = [{ name = "t", count = 2 }]
    grid.fts.failure_rate = 1
    faults = [
      { kind = "pause", target = "fts_monitor", point = "report", at = "10m", delay = "2h" },
      { kind = "pause", target = "fts_monitor", point = "fts.acknowledge", delay = "1h" },
    ]
    actions = [{ at = "1h", set = { "daemons.fts_monitor.timeout" = "20m" } }]
"""
STREAM = 'transfers = [{ rate = "60/h", for = "5d" }]\ngrid.fts.failure_rate = 0.2'


async def in_parts(source, *stops):
    async with gridfleet.load(scenario(source)) as fleet:
        for stop in stops:
            assert (await fleet.soak(until=stop)).end == "limit"
        return await fleet.soak(), await fleet.history()


@pytest.mark.parametrize(
    ("source", "stops"),
    [
        (ONE_JOB, ["20m"]),
        (ONE_JOB, [f"{n}m" for n in range(30)]),
        (f"{ONE_JOB}\nbus.enabled = false", [f"{n}m" for n in range(30)]),
        (LATE_MESSAGES, ["31m7s"]),
        (PAUSED, ["30m", "90m", "150m", "170m"]),
    ],
)
@pytest.mark.mostly_campaign
async def test_a_soak_in_parts_has_the_history_of_a_whole_one(source, stops):
    whole = await soak(source)
    summary, history = await in_parts(source, *stops)
    assert history == whole.history
    assert summary == whole.summary


async def test_a_pause_lasts_its_time_though_the_soak_stops_in_it():
    _, history = await in_parts(PAUSED, "30m")
    failed = next(row for row in history if row.from_state == "ACQUIRED")
    assert failed.time == 10 * MINUTE + 2 * HOUR


def test_a_soak_that_was_cut_off_at_time_0_goes_on_to_the_end():
    Path("s.toml").write_text(ONE_JOB)
    run("soak", "s.toml", "--until", "0", status=4)
    assert ask("soak", "--resume")["digest"] == ask("soak", "s.toml", db="whole.db")["digest"]


def test_stopping_before_the_scenarios_until_takes_no_work_from_its_stream():
    Path("s.toml").write_text('until = "10h"\ntransfers = [{ rate = "2/h" }]')
    run("soak", "s.toml", "--until", "2h", status=4)
    resumed = ask("soak", "--resume", status=4)
    assert resumed["states"]["transfer"] == {"DONE": 20}
    assert resumed["digest"] == ask("soak", "s.toml", db="whole.db", status=4)["digest"]
    longer = ask("soak", "s.toml", "--until", "15h", db="longer.db", status=4)
    assert longer["states"]["transfer"] == {"DONE": 30}


def test_work_that_is_submitted_to_a_stopped_soak_wakes_its_daemons():
    Path("s.toml").write_text('transfers = [{ at = "9d" }]')
    Path("j.jdf").write_text("[main]\nnum_inputs = 0\nnum_outputs = 0\n[exec-0]\nexec = x\n")
    run("soak", "s.toml", "--until", "1h", status=4)
    run("job", "create", "j.jdf")
    run("job", "submit", "j")
    assert ask("soak", "--resume", "--until", "1d", status=4)["states"]["job"] == {"DONE": 1}


def start_soak(db):
    """Returns once it has committed some of its work.

    It cannot finish meanwhile: its log is many times the size of a pipe, and is read slowly.
    """
    Path("s.toml").write_text(STREAM)
    command = argv("soak", "s.toml", "--db", db, "--log-level", "info")
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    while process.stderr.read1(4096):
        time.sleep(0.1)
        if Path(db).exists() and Path(db).stat().st_size:
            with closing(sqlite3.connect(db)) as reader:
                if reader.execute("SELECT seen FROM clock").fetchone()[0]:
                    break
    return process


@pytest.mark.campaign
def test_a_soak_that_is_interrupted_killed_or_renamed_carries_on_to_the_same_digest():
    with start_soak("x.db") as process:
        process.send_signal(signal.SIGKILL)
    assert ask("status", "--db", "x.db")["end"] == "stopped"
    resume = argv("soak", "--resume", "--db", "x.db", "--log-level", "info")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    with subprocess.Popen(resume, **pipes) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        out, _ = process.communicate(timeout=60)
    assert "stopped" in out and process.returncode == 4

    with subprocess.Popen(resume, **pipes) as process:
        process.stderr.readline()
        Path("x.db").rename("y.db")
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (1, "")
    assert "x.db: was moved or deleted during the run" in err

    whole = ask("soak", "s.toml", "--db", "whole.db")
    assert ask("soak", "--resume", "--db", "y.db")["digest"] == whole["digest"]


async def test_a_database_that_was_deleted_is_not_called_finished():
    async with gridfleet.load(scenario(ONE_JOB), db="x.db") as fleet:
        Path("x.db").unlink()
        with pytest.raises(RunFailed, match="moved or deleted"):
            await fleet.soak()


@pytest.mark.campaign
def test_a_live_fleet_stops_when_its_database_is_moved():
    Path("s.toml").write_text(f"{STREAM}\nbus.enabled = false")
    launch = argv("up", "s.toml", "--db", "x.db", "--log-level", "info")
    with subprocess.Popen(launch, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if b"transfer/ACQUIRED" in line)
        Path("x.db").rename("y.db")
        out, err = process.communicate(timeout=60)
    assert process.returncode == 1 and b"Finished" not in out
    assert b"x.db: was moved or deleted during the run" in err
    assert "ACQUIRED" in {row["to_state"] for row in ask("history", "transfer", "--db", "y.db")}


@pytest.mark.parametrize(
    ("arguments", "status", "end", "violated"),
    [
        (["poison-rows", "--set", "safeguards.drop_bad_rows=false"], 3, "stuck", ["all-work-ends"]),
        (["s.toml", "--without", "dagman"], 4, "stuck", []),
        (["s.toml", "--until", "20m"], 4, "limit", []),
        (["s.toml"], 0, "finished", []),
    ],
)
def test_every_reader_gives_the_verdict_that_the_run_gave(arguments, status, end, violated):
    Path("s.toml").write_text(ONE_JOB)
    summary = ask("soak", *arguments, status=status)
    assert summary["end"] == end
    assert list({each["invariant"] for each in summary["violations"]}) == violated
    assert ask("status") == summary
    verified = ask("verify", status=3 if violated else 0)
    for key in ("end", "invariants", "violations"):
        assert verified[key] == summary[key]
    page, checked = render_report(Path("t.db")), len(summary["invariants"])
    held = f"{checked - 1} of {checked}" if violated else f"All {checked}"
    assert f"{held} invariants held" in page


def test_a_stuck_run_that_was_changed_has_not_ended():
    run("soak", "poison-rows", "--set", "safeguards.drop_bad_rows=false", status=3)
    run("set", "daemons.dbs_publisher.files_per_block=1000")
    assert ask("verify")["end"] == "stopped"
