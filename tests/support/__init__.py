"""What most tests need: soaking a scenario, and reading its database."""

import sqlite3
import tomllib
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

import gridfleet
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.store import schema
from gridfleet.run.database import fill

ROOT = Path(__file__).resolve().parents[2]
MINUTE, HOUR, DAY = 60, 3600, 86400
PATIENCE = 120
"""Wall seconds to wait for another process. Only a failing test waits so long."""

also_polled = True
"""Whether `soak_jobs` and `soak_requests` soak again without the bus. See `polled_in_campaign`."""


class Run:
    """A finished soak. Times are simulated seconds."""

    def __init__(self, summary, history):
        self.summary = summary
        self.history = history
        self.states = summary.states
        self.metrics = summary.metrics

    def rows(self, entity, id=None, to=None):
        return [
            row
            for row in self.history
            if row.entity == entity and id in (None, row.id) and to in (None, row.to_state)
        ]

    def path(self, entity, id):
        return [row.to_state for row in self.rows(entity, id)]

    def times(self, entity, id=None, to=None):
        return [row.time for row in self.rows(entity, id, to)]

    def reasons(self, entity, to):
        return Counter(row.reason for row in self.rows(entity, to=to))


def scenario(source):
    """TOML text becomes a dict; a name, a path or a dict stays as it is."""
    return tomllib.loads(source) if isinstance(source, str) and "=" in source else source


async def soak(source, overrides=None, db=None, plugins=()):
    options = {"overrides": overrides, "db": db, "plugins": plugins}
    async with gridfleet.load(scenario(source), **options) as fleet:
        return Run(await fleet.soak(), await fleet.history())


async def in_memory(loaded):
    """The database of a loaded scenario, with nothing run."""
    db = schema.connect(None)
    await fill(db, loaded)
    return RunDatabase(db, None)


def query(db, sql, *parameters):
    with closing(sqlite3.connect(f"file:{db}?mode=rw", uri=True, timeout=PATIENCE)) as connection:
        return connection.execute(sql, parameters).fetchall()


def value(db, sql, *parameters):
    rows = query(db, sql, *parameters)
    return rows[0][0] if rows else None


def quick_slice(cases, count=1):
    """Parameters of a test, of which all but the first `count` are left to the campaign."""
    cases = list(cases)
    rest = (pytest.param(case, marks=pytest.mark.campaign) for case in cases[count:])
    return [*cases[:count], *rest]
