"""A file of every released format still opens, whole. The files in formats/ are never remade.

run-N is `soak demo --until 100m`, run-1-stuck is
`soak poison-rows --set safeguards.drop_bad_rows=false`, and sweep-1 is
`sweep new-or-retry --vary retry.transfer.cooloff=2h,1h --seeds 2`.
"""

import lzma
import multiprocessing
import os
import re
import signal
import sqlite3
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT
from support.commands import ask, init, run

from gridfleet.common.errors import RunFailed
from gridfleet.common.states import Node
from gridfleet.common.store import schema
from gridfleet.common.store.migrations import RUN
from gridfleet.sweep import results

FORMATS = ROOT / "tests" / "formats"
RENAMED = {"member": "component"}
DB = Path("t.db")
READERS = (["status"], ["history"], ["why"], ["verify"], ["request", "list"], ["job", "list"])


def restore(name):
    DB.write_bytes(lzma.decompress((FORMATS / f"{name}.db.xz").read_bytes()))


def query(statement):
    """On a file of any format, even one whose triggers this SQLite cannot parse."""
    with closing(sqlite3.connect(DB, isolation_level=None)) as db:
        db.execute("PRAGMA writable_schema = ON")
        return db.execute(statement).fetchall()


def layout():
    """A migration adds a column in other words than a new table has it."""
    objects = query("SELECT name, type, sql FROM sqlite_schema WHERE sql IS NOT NULL")
    return query("SELECT * FROM state"), {
        name: (query(f"PRAGMA table_xinfo({name})"), re.findall(r"CASE .*? END", words))
        if kind == "table"
        else words
        for name, kind, sql in objects
        for words in [" ".join(re.sub(r"--.*", "", sql).split())]
    }


def rows():
    tables = query("SELECT name FROM sqlite_schema WHERE type = 'table'")
    columns = {name: [row[1] for row in query(f"PRAGMA table_info({name})")] for (name,) in tables}
    return {
        (table, column): query(f'SELECT "{column}" FROM {table} NOT INDEXED')
        for table, names in columns.items()
        for column in names
        if table != "meta"
    }


@pytest.mark.parametrize("number", range(1, RUN.number + 1))
@pytest.mark.mostly_campaign
def test_every_format_is_migrated_to_that_of_a_new_database_and_keeps_its_rows(number):
    init()
    present = layout()
    restore(f"run-{number}")
    before = rows()
    RUN.open(DB, write=True).close()
    assert layout() == present, "add a migration, and a file of the new format in formats/"
    after = rows()
    for (table, column), values in before.items():
        assert after[RENAMED.get(table, table), column][: len(values)] == values, (table, column)
    assert query("PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("number", range(1, RUN.number + 1))
@pytest.mark.mostly_campaign
def test_a_run_keeps_its_history_and_carries_on(number):
    restore(f"run-{number}")
    before = query("SELECT * FROM history")
    assert len(before) > 5000
    summary = ask("soak", "--resume")
    assert (summary["states"]["request"], summary["violations"]) == ({"normal-archived": 3}, [])
    after = query("SELECT * FROM history")
    assert after[: len(before)] == before
    assert after[len(before)][0] > 100 * 60  # nobody has a second turn at the last instant


def test_the_errors_of_retried_nodes_are_recovered_from_the_reasons_of_format_1():
    restore("run-1")
    expected = {
        "exit 1: exit code 8021": ("exit code 8021", 8021),
        "exit 1: its job was held: exit code 71306": ("its job was held: exit code 71306", 71306),
        "exit 1: transfer failed: exit code 70": ("transfer failed: exit code 70", None),
    }
    query(f"UPDATE move SET reason = NULL WHERE target = {Node.COOLOFF}")
    for attempt, reason in enumerate(expected, start=1):
        query(f"""INSERT INTO move SELECT max(id) + 1, 0, {attempt}, {Node.RUNNING}, {Node.COOLOFF},
                  1, 1, '{reason}', '[999999]' FROM move""")
    RUN.open(DB, write=True).close()
    found = query("SELECT error, exit_code FROM event_error WHERE subject = 999999 ORDER BY id")
    assert found == list(expected.values())


def test_a_run_that_was_stuck_in_format_1_is_judged_as_one():
    restore("run-1-stuck")
    found = ask("verify", status=3)
    assert (found["end"], found["violations"][0]["invariant"]) == ("stuck", "all-work-ends")


def test_readers_leave_an_old_file_as_it_is():
    restore("run-1")
    before = DB.read_bytes()
    for command in READERS:
        run(*command)
    run("report", "-o", "out/r.html")
    assert [path.read_bytes() for path in Path().glob("t.db*")] == [before]


def _read_without_rights(folder):
    os.chdir(folder)
    if os.geteuid() == 0:
        os.setuid(65534)
    for command in READERS:
        run(*command)
    run("compare", DB, DB, db=None)
    assert "must both be writable" in run("soak", "--resume", status=2).stderr


@pytest.mark.parametrize("number", range(1, RUN.number + 1))
@pytest.mark.mostly_campaign
def test_readers_work_on_a_file_and_in_a_folder_that_are_read_only(number, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.chdir(folder)
        restore(f"run-{number}")
        for command in (*READERS, ["soak", "--help"]):  # imports them, while that is allowed
            run(*command)
        run("compare", DB, DB, db=None)
        DB.chmod(0o444)
        Path(folder).chmod(0o555)
        os.utime(DB)  # so that no copy of it is reused
        assert _exit_code(_read_without_rights, folder) == 0
        assert [path.name for path in Path().iterdir()] == ["t.db"]


def _exit_code(function, *arguments):
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join()
    return child.exitcode


def _write_much(db):
    db.execute("PRAGMA cache_size = 1")  # so that it reaches the disk before the commit
    db.execute("CREATE TABLE added AS SELECT zeroblob(5000000) AS filler")


def _die(db):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(("name", "kind"), [("run-1", RUN), ("sweep-1", results.SWEEP)])
@pytest.mark.mostly_campaign
def test_a_migration_that_is_killed_or_fills_the_disk_changes_nothing(name, kind, monkeypatch):
    restore(name)
    before = rows(), query("SELECT * FROM sqlite_schema"), query("PRAGMA user_version")
    later = replace(kind, migrations=(*kind.migrations, _write_much))
    fatal = replace(later, migrations=(*later.migrations, _die))
    assert _exit_code(lambda: fatal.open(DB, write=True)) == -signal.SIGKILL
    with monkeypatch.context() as patch, pytest.raises(RunFailed, match="out of space"):
        patch.setenv("GRIDFLEET_MAX_DB_SIZE", "4MB")
        later.open(DB, write=True)
    assert (rows(), query("SELECT * FROM sqlite_schema"), query("PRAGMA user_version")) == before
    later.open(DB, write=True).close()
    assert query("SELECT count(*), user_version FROM added, pragma_user_version") == [
        (1, kind.number + 1)
    ]


def test_a_database_is_not_migrated_under_a_fleet_that_runs_it():
    restore("run-1")
    query(f"UPDATE clock SET pid = {os.getpid()}, lease = {time.time() + 600}, mode = 'up'")
    assert "cannot migrate" in run("set", "retry.transfer.cooloff=1h", status=2).stderr
    assert query("PRAGMA user_version") == [(1,)]


def test_an_old_sqlite_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 26, 0))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.26.0")
    with pytest.raises(RunFailed, match=r"has SQLite 3\.26\.0, and gridfleet needs 3\.34"):
        schema.connect(None)


@pytest.mark.parametrize("number", range(1, results.SWEEP.number + 1))
def test_a_sweep_keeps_its_runs(number):
    restore(f"sweep-{number}")
    sweep = ask("sweep", "--resume")
    assert [each["verdict"] for each in sweep["settings"]] == ["meets", "misses"]
    assert len(sweep["runs"]) == 4
