"""No commit is lost to a second connection, an old format, a moved file or a full disk."""

import lzma
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from support import ROOT, scenario, soak
from support.commands import ask, init, run

import gridfleet
from gridfleet.common.clock import StoredClock
from gridfleet.common.errors import RunFailed
from gridfleet.common.store.migrations import open_database

DB = Path("t.db")
ONE_JOB = 'tasks = [{ jobs = 1, runtime = "5m" }]'
STREAM = 'transfers = [{ rate = "60/h", for = "12h" }]\ngrid.fts.failure_rate = 0.2'


@pytest.fixture
def old_file():
    """A connection to t.db, which is of format 1."""
    DB.write_bytes(lzma.decompress((ROOT / "tests/formats/run-1.db.xz").read_bytes()))
    with closing(sqlite3.connect(DB, isolation_level=None)) as db:
        db.execute("PRAGMA writable_schema = ON")  # an old SQLite cannot parse its triggers
        yield db


def test_opening_a_database_again_loses_no_commit_of_the_first_connection():
    """Closing any descriptor of a file drops all the locks that the process has on it."""

    def count_in_another_process():
        program = """
import sqlite3
db = sqlite3.connect("t.db")
print(*db.execute("SELECT count(*) FROM meta WHERE name = 'added'").fetchone())
db.close()
"""
        return int(subprocess.check_output([sys.executable, "-c", program]))

    init()
    with closing(open_database(DB, write=True)) as writer:
        open_database(DB).close()
        assert count_in_another_process() == 0  # if it seems to be the last, it deletes the WAL
        writer.execute("INSERT INTO meta VALUES ('added', '')")
        assert count_in_another_process() == 1


def test_a_database_that_an_old_fleet_runs_can_be_read_but_not_replaced(old_file):
    old_file.execute("UPDATE clock SET pid = ?, lease = ?", [os.getpid(), time.time() + 600])
    assert "cannot replace" in run("init", "demo", "--force", status=2).stderr
    assert ask("status")["end"] == "running"


def test_threads_that_read_an_old_file_at_once_share_one_copy(old_file):
    def file_read(_):
        with closing(open_database(DB)) as db:
            return db.execute("PRAGMA database_list").fetchone()["file"]

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(file_read, range(40)))) == 1


def test_a_reader_of_an_old_file_sees_new_commits_through_a_link(old_file):
    Path("link.db").symlink_to(DB)
    for seen in (1, 2):
        old_file.execute("UPDATE clock SET seen = ?", [seen])
        with closing(open_database(Path("link.db"))) as db:
            assert db.execute("SELECT seen FROM clock").fetchone()[0] == seen


def test_no_room_for_the_copy_of_an_old_file_is_not_blamed_on_the_file(old_file, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", "missing")
        assert "TMPDIR" in run("status", status=1).stderr


@pytest.mark.parametrize("step", [("advance", "1h"), ("cycle", "asynch_transfer")])
async def test_a_step_on_a_database_that_was_renamed_is_kept(step):
    async with gridfleet.load(scenario("transfers = [{}]"), db="x.db") as fleet:
        Path("x.db").rename("t.db")
        with pytest.raises(RunFailed, match="moved or deleted"):
            await getattr(fleet, step[0])(step[1])
        made = fleet.now, len(await fleet.history())
    with closing(sqlite3.connect("t.db")) as db:
        kept = "SELECT seen / 1000, (SELECT count(*) FROM history) FROM clock"
        assert db.execute(kept).fetchone() == made != (0, 1)


async def test_a_soak_whose_last_commit_fails_frees_the_clock_and_keeps_its_history(monkeypatch):
    whole = await soak(ONE_JOB)
    async with gridfleet.load(scenario(ONE_JOB)) as fleet:
        with monkeypatch.context() as patch, pytest.raises(sqlite3.OperationalError):
            patch.setattr(StoredClock, "release", failing_once(StoredClock.release))
            await fleet.soak()
        await fleet.soak()
        assert await fleet.history() == whole.history


def failing_once(method):
    errors = [sqlite3.OperationalError("database or disk is full")]

    async def call(*arguments):
        if errors:
            raise errors.pop()
        await method(*arguments)

    return call


def test_a_soak_that_fills_the_disk_carries_on_to_the_same_digest(monkeypatch):
    Path("s.toml").write_text(STREAM)
    whole = ask("soak", "s.toml")["digest"]
    full_size = Path("t.db").stat().st_size
    run("init", "s.toml", "--force")
    first_size = Path("t.db").stat().st_size
    monkeypatch.setattr("gridfleet.run.soak._PROGRESS_EVERY", 0)
    monkeypatch.setattr("gridfleet.run.soak._COMMIT_EVERY", 0)
    monkeypatch.setattr("gridfleet.run.soak._WORK_PER_COMMIT", 0)
    for quarters in (1, 2, 3):
        with monkeypatch.context() as patch:
            limit = first_size + (full_size - first_size) * quarters // 4
            patch.setenv("GRIDFLEET_MAX_DB_SIZE", f"{limit}B")
            assert "out of space" in run("soak", "--resume", status=1).stderr
        assert ask("status")["transitions"] > 100 * quarters
    assert ask("soak", "--resume")["digest"] == whole
