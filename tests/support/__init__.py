"""What the tests share: soaking a scenario, and running the command line."""

import json
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import gridfleet
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.store import schema
from gridfleet.run.database import fill

ROOT = Path(__file__).resolve().parents[2]
MINUTE, HOUR, DAY = 60, 3600, 86400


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


async def soak(source, overrides=None, db=None):
    async with gridfleet.load(scenario(source), overrides=overrides, db=db) as fleet:
        return Run(await fleet.soak(), await fleet.history())


async def in_memory(loaded):
    """The record of a loaded scenario, with nothing run."""
    db = schema.connect(None)
    await fill(db, loaded)
    return RunDatabase(db, None)


def command(*arguments):
    return [sys.executable, "-m", "gridfleet", *map(str, arguments)]


def cli(*arguments, status=0, **options):
    """Run gridfleet in a process of its own. No outcome but a crash may show a traceback."""
    done = subprocess.run(
        command(*arguments), capture_output=True, text=True, timeout=120, check=False, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert status == 1 or "Traceback" not in done.stderr, done.stderr
    return done


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)
