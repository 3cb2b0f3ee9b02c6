"""A sweep's results file: SQLite, with a row for each run, committed as it arrives."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, fields
from pathlib import Path

from gridfleet.common.errors import BadInput
from gridfleet.common.store.schema import explaining
from gridfleet.sweep.cells import Sweep, tabulate
from gridfleet.sweep.plan import Axis, Plan, Setting
from gridfleet.sweep.runs import Run

APPLICATION_ID = b"GrSw"
FORMAT = 1

_TABLES = f"""
    BEGIN IMMEDIATE;
    PRAGMA application_id = {int.from_bytes(APPLICATION_ID)};
    PRAGMA user_version = {FORMAT};
    CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE setting (setting TEXT PRIMARY KEY, fingerprint TEXT NOT NULL);
    CREATE TABLE run (
        setting TEXT NOT NULL REFERENCES setting, seed INTEGER NOT NULL,
        exit_status INTEGER NOT NULL, end TEXT, digest TEXT,
        metrics TEXT NOT NULL, expectations TEXT NOT NULL, violations TEXT NOT NULL,
        notices TEXT NOT NULL, error TEXT, command TEXT NOT NULL,
        PRIMARY KEY (setting, seed));
"""
_IN_JSON = ("metrics", "expectations", "violations", "notices")


def is_sweep(path: Path) -> bool:
    """By its header, so that a file of any other kind is left untouched."""
    try:
        with path.open("rb") as file:
            header = file.read(72)
    except OSError:
        return False
    return header.startswith(b"SQLite format 3\0") and header[68:] == APPLICATION_ID


def read(path: Path) -> Sweep:
    """The sweep that was last asked of this file, as far as it has come."""
    with opened(path) as results:
        return results.tabulate(results.plan)


@contextmanager
def opened(path: Path) -> Iterator["Results"]:
    if not is_sweep(path):
        raise BadInput(f"{path}: not the results of a sweep")
    with explaining(path), closing(sqlite3.connect(path)) as db:
        ((found,),) = db.execute("PRAGMA user_version")
        if found != FORMAT:
            raise BadInput(
                f"{path}: written by a newer gridfleet (format {found}; this one reads {FORMAT}); "
                "upgrade gridfleet to open it"
            )
        yield Results(db)


class Results:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    @property
    def plan(self) -> Plan:
        stored = json.loads(self._meta("plan"))
        return Plan(
            name=stored["name"],
            arguments=tuple(stored["arguments"]),
            axes=tuple(Axis(each["key"], tuple(each["values"])) for each in stored["axes"]),
            by=tuple(stored["by"]),
            seeds=range(*stored["seeds"]),
            metrics=tuple(stored["metrics"]),
        )

    def tabulate(self, plan: Plan) -> Sweep:
        names, runs = [each.name for each in fields(Run)], defaultdict(list)
        rows = self._db.execute(f"SELECT setting, {', '.join(names)} FROM run ORDER BY seed")
        for setting, *values in rows:
            row = dict(zip(names, values, strict=True))
            runs[setting].append(Run(**row | {name: json.loads(row[name]) for name in _IN_JSON}))
        return tabulate(plan, lambda setting: runs[_key(setting)])

    def add(self, setting: Setting, run: Run, command: str) -> None:
        row = asdict(run) | {"setting": _key(setting), "command": command}
        row |= {name: json.dumps(row[name]) for name in _IN_JSON}
        with self._db:
            self._db.execute(
                f"REPLACE INTO run ({', '.join(row)}) VALUES (:{', :'.join(row)})", row
            )

    def _meta(self, name: str) -> str:
        ((value,),) = self._db.execute("SELECT value FROM meta WHERE name = ?", [name])
        return str(value)


def _key(setting: Setting) -> str:
    return json.dumps(setting, sort_keys=True)
