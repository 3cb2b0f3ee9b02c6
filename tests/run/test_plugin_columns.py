"""The columns that the plugin guide lists exist, and are all that the examples need."""

import re
import runpy
import sqlite3
from contextlib import closing

import pytest
from support import ROOT

from gridfleet.common.store import schema
from gridfleet.core.daemon import Daemon
from gridfleet.plugin import NEVER

GUIDE = (ROOT / "docs/guides/plugins.md").read_text(encoding="utf-8")
ENTITIES = ("request", "node", "job", "transfer", "publication")
SOURCES = {
    path.name: path.read_text(encoding="utf-8") for path in ROOT.glob("examples/[!t]*.py")
} | {name: code for code, name in re.findall(r"```python\n(# (\S+).*?)```", GUIDE, re.DOTALL)}


def listed_columns():
    section = GUIDE.partition("## What a plugin may query")[2]
    rows = re.findall(r"^\| (all five|`\w+`) \| (.*?) \|", section, re.MULTILINE)
    return {
        (table, column)
        for tables, columns in rows
        for table in (ENTITIES if tables == "all five" else [tables.strip("`")])
        for column in re.findall(r"`(\w+)`", columns)
    }


@pytest.fixture
def db():
    with closing(schema.connect(None)) as db:
        schema.create_tables(db)
        yield db


def test_the_listed_columns_exist_and_none_that_was_promised_is_dropped(db):
    common = ("id", "state", "attempt", "since", "due", "reason", "error")
    promised = {(table, column) for table in ENTITIES for column in common}
    promised |= {("transfer", column) for column in ("name", "source", "destination", "size")}
    assert promised <= listed_columns()
    for table, column in listed_columns():
        db.execute(f"SELECT {column} FROM {table}")


def test_the_examples_use_only_the_listed_columns(db, tmp_path):
    read, written = set(), set()

    def note(action, table, column, _, trigger):
        if action in (sqlite3.SQLITE_READ, sqlite3.SQLITE_UPDATE) and column and not trigger:
            (read if action == sqlite3.SQLITE_READ else written).add((table, column))
        return sqlite3.SQLITE_OK

    db.set_authorizer(note)
    for name, code in SOURCES.items():
        (tmp_path / name).write_text(code, encoding="utf-8")
        for value in runpy.run_path(str(tmp_path / name)).values():
            if isinstance(value, str) and value.lstrip().startswith(("SELECT", "UPDATE")):
                db.execute(value, dict.fromkeys(re.findall(r":(\w+)", value), NEVER))
        # `take_results` adds `failure` to a transfer's columns.
        read |= {("transfer", key) for key in re.findall(r'\w\["(?!failure")(\w+)"\]', code)}
    assert {("transfer", "destination"), ("transfer", "due")} <= read <= listed_columns()
    assert written == {("transfer", "due")}


def test_the_guide_lists_every_call_that_a_daemon_has():
    calls = [name for name, value in vars(Daemon).items() if callable(value)]
    public = [name for name in calls if not name.startswith("_") and name != "settings_type"]
    assert "batch" in public
    assert [name for name in public if f"self.{name}(" not in GUIDE] == []
