"""A bad database gets a clear message, and no file is harmed or left half made."""

import json
import resource
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import value
from support.commands import ask, refusal, run, run_in_subprocess

import gridfleet
from gridfleet.common.store import schema
from gridfleet.common.store.migrations import RUN

OPENERS = (
    ("status",),
    ("history",),
    ("daemon", "reporter", "--once"),
    ("daemon", "reporter"),
    ("up", "--resume"),
    ("soak", "--resume"),
)
DB = Path("a.db")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def execute(statement, *parameters):
    with closing(sqlite3.connect(DB, isolation_level=None)) as db:
        db.execute(statement, parameters)


def from_a_later_version():
    stored = json.loads(value(DB, "SELECT value FROM meta WHERE name = 'scenario'"))
    execute("UPDATE meta SET value = ? WHERE name = 'scenario'", json.dumps(stored | {"moon": 1}))


def of_another_program():
    DB.unlink()
    execute("CREATE TABLE accounts (name)")


@pytest.fixture
async def _made():
    async with gridfleet.load("demo", db=DB):
        pass


@pytest.mark.usefixtures("_made")
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (DB.unlink, "no such database"),
        (lambda: DB.write_bytes(b""), "not a gridfleet database"),
        (lambda: DB.write_text("seed = 1\n" * 100), "not a gridfleet database"),
        (of_another_program, "not a gridfleet database"),
        (lambda: DB.write_bytes(DB.read_bytes()[:20_000]), "is damaged"),
        (lambda: execute(f"PRAGMA user_version = {RUN.number + 1}"), "written by a newer"),
        (from_a_later_version, "cannot read moon"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_and_left_as_it_is(spoil, message):
    spoil()
    before = files()
    for command in OPENERS:
        said = refusal(*command, "--db", DB)
        assert said.startswith("gridfleet: a.db: ")
        assert message in said
    assert files() == before


@pytest.mark.usefixtures("_made")
def test_nothing_is_overwritten_without_force():
    before = files()
    for command in ("init", "soak", "up"):
        assert "a.db: exists; add --force" in refusal(command, "--db", DB)
    assert "sead" in refusal("init", "--db", DB, "--force", "--set", "sead=2")
    assert files() == before
    assert ask("init", "--db", DB, "--force", "--seed", 7)["seed"] == 7
    assert list(files()) == [DB]


@pytest.mark.parametrize("make", [lambda: DB.write_text("seed = 2"), of_another_program])
def test_force_replaces_nothing_but_a_gridfleet_database(make):
    DB.touch()
    make()
    before = files()
    for command in ("init", "soak", "up"):
        assert "a.db: is not a gridfleet database" in refusal(command, "--db", DB, "--force")
    assert files() == before


@pytest.mark.usefixtures("_made")
@pytest.mark.campaign
def test_force_keeps_the_old_file_if_the_disk_fills_as_the_new_one_is_closed():
    """The samples reach the file at once, and the transfers only when its journal is emptied."""
    rows = "".join(f"A,B,{n},\n" for n in range(1, 350_000))
    Path("m.csv").write_text(f"source,destination,duration,error\n{rows}")
    Path("s.toml").write_text(
        'grid.fts.samples = "m.csv"\nsites = [{name = "A"}, {name = "B"}]\n'
        'transfers = [{source = "A", destination = "B", count = 5000}]'
    )
    run("init", "s.toml", "--db", "whole.db")
    limit, before = Path("whole.db").stat().st_size - 4096, files()

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    done = run_in_subprocess(
        "init", "s.toml", "--db", DB, "--force", status=1, preexec_fn=fill_the_disk
    )
    assert "no database was made" in done.stderr
    assert files() == before


def test_readers_take_the_latest_run_and_writers_must_name_one():
    assert "no database under runs/" in refusal("status", db=None)
    for seed in (1, 2):
        run("init", "--seed", seed, db=None)
    assert ask("status", db=None)["seed"] == 2
    assert "--db" in refusal("daemon", "reporter", "--once", db=None)
    assert "--resume needs --db" in refusal("up", "--resume", db=None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--without", "reportr"], "did you mean 'reporter'"),
        (["--broker", "http://127.0.0.1:80"], "mqtt://HOST:PORT"),
        (["--speed", "0"], "--speed"),
        (["--wall-limit", "5"], "has no unit"),
        (["missing.toml"], "missing.toml"),
        (["--db", "."], "is not a file"),
        (["--db", "x" * 300], "cannot be written"),
    ],
)
def test_a_refused_launch_makes_no_database(arguments, message):
    assert message in refusal("up", *arguments, db=None)
    assert not files()


@pytest.mark.parametrize(
    ("limit", "status", "message"),
    [("20kB", 1, "no database was made"), ("20", 2, "GRIDFLEET_MAX_DB_SIZE: '20' has no unit")],
)
def test_a_database_that_does_not_fit_is_not_left_half_made(monkeypatch, limit, status, message):
    monkeypatch.setenv("GRIDFLEET_MAX_DB_SIZE", limit)
    assert message in refusal("init", "--db", DB, status=status)
    assert not files()


@pytest.mark.usefixtures("_made")
def test_a_database_that_stays_locked_stops_a_soak_with_a_message(monkeypatch):
    monkeypatch.setattr(schema, "BUSY_TIMEOUT", 0.05)
    with closing(sqlite3.connect(DB)) as intruder:
        intruder.execute("BEGIN IMMEDIATE")
        said = refusal("soak", "--resume", "--db", DB, status=1)
    assert "a.db: locked by another program" in said
