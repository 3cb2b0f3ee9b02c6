"""A sweep's results file: SQLite, with a row for each run, committed as it arrives."""

import json
import shlex
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, fields
from importlib.metadata import version
from pathlib import Path

from gridfleet.common.errors import BadInput
from gridfleet.common.store.formats import SWEEP_APPLICATION_ID, Format, application_of
from gridfleet.common.store.schema import explaining
from gridfleet.run.database import PRIVATE, RUNS, reserve
from gridfleet.sweep.aggregate import RunResult, Sweep, tabulate
from gridfleet.sweep.plan import Axis, Setting, SweepPlan

_TABLES = """
    BEGIN IMMEDIATE;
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


SWEEP = Format(SWEEP_APPLICATION_ID, lambda db: db.executescript(_TABLES))


def is_sweep(path: Path) -> bool:
    return application_of(path) == SWEEP_APPLICATION_ID


def read(path: Path) -> Sweep:
    """The sweep that was last asked of this file, as far as it has come."""
    with opened(path) as results:
        return results.tabulate(results.plan)


def create(path: Path | None, name: str) -> Path:
    """Make a results file, unless `path` is one. Without a path, it is a new file under runs/."""
    try:
        (path.parent if path else RUNS).mkdir(parents=True, exist_ok=True)
        path = path or reserve(f"sweep-{name}")
        if is_sweep(path):
            return path
        if path.exists() and (not path.is_file() or path.stat().st_size):
            raise BadInput(f"{path}: exists, and is not the results of a sweep; name another file")
        path.touch(PRIVATE)
    except OSError as error:
        raise BadInput(f"{path or RUNS}: cannot be written: {error.strerror}") from None
    with explaining(path), closing(sqlite3.connect(path)) as db:
        SWEEP.create(db)
    return path


@contextmanager
def opened(path: Path, *, write: bool = False) -> Iterator["Results"]:
    if not is_sweep(path):
        raise BadInput(
            f"{path}: {'not the results of a sweep' if path.exists() else 'no such file'}"
        )
    with explaining(path), closing(SWEEP.open(path, write=write)) as db:
        db.isolation_level = "IMMEDIATE"
        yield Results(db, path)


class Results:
    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db = db
        self.path = path

    @property
    def plan(self) -> SweepPlan:
        stored = json.loads(self._meta("plan"))
        return SweepPlan(
            name=stored["name"],
            scenario=stored["scenario"],
            changes=tuple(stored["changes"]),
            plugins=tuple(stored["plugins"]),
            axes=tuple(Axis(each["key"], tuple(each["values"])) for each in stored["axes"]),
            by=tuple(stored["by"]),
            seeds=range(*stored["seeds"]),
            metrics=tuple(stored["metrics"]),
        )

    def begin(self, plan: SweepPlan, fingerprints: Sequence[str], *, afresh: bool) -> None:
        """Store a plan. Runs that are here count toward it, so they must be of its scenarios."""
        stored = asdict(plan) | {"seeds": [plan.seeds.start, plan.seeds.stop]}
        with self._db:
            if afresh:
                for table in ("run", "setting", "meta"):
                    self._db.execute(f"DELETE FROM {table}")
            elif self._db.execute("SELECT 1 FROM run").fetchone():
                self._require_same(plan, fingerprints)
            rows = zip(map(_key, plan.settings), fingerprints, strict=True)
            self._db.executemany("REPLACE INTO setting VALUES (?, ?)", rows)
            meta = {"plan": json.dumps(stored), "version": version("gridfleet")}
            self._db.executemany("REPLACE INTO meta VALUES (?, ?)", meta.items())

    def _require_same(self, plan: SweepPlan, fingerprints: Sequence[str]) -> None:
        old = self.plan
        used = "SELECT * FROM setting WHERE setting IN (SELECT setting FROM run)"
        known = dict(self._db.execute(used))
        pairs = zip(map(_key, plan.settings), fingerprints, strict=True)
        if (maker := self._meta("version")) != version("gridfleet"):
            why = f"its runs were made by gridfleet {maker}"
        elif _subject(old) != _subject(plan):
            why = f"it holds a sweep of {_subject(old)}"
        elif any(known.get(setting, new) != new for setting, new in pairs):
            why = (
                f"the scenario, a file that it names, or a plugin is not as it was for its runs "
                f"({shlex.join(old.arguments)})"
            )
        else:
            return
        raise BadInput(f"{self.path}: {why}; name another file, or add --force to start afresh")

    def tabulate(self, plan: SweepPlan) -> Sweep:
        names, runs = [each.name for each in fields(RunResult)], defaultdict(list)
        rows = self._db.execute(f"SELECT setting, {', '.join(names)} FROM run ORDER BY seed")
        for setting, *values in rows:
            row = dict(zip(names, values, strict=True))
            runs[setting].append(
                RunResult(**row | {name: json.loads(row[name]) for name in _IN_JSON})
            )
        return tabulate(plan, lambda setting: runs[_key(setting)])

    def add(self, setting: Setting, run: RunResult, command: str) -> None:
        row = asdict(run) | {"setting": _key(setting), "command": command}
        row |= {name: json.dumps(row[name]) for name in _IN_JSON}
        with self._db:
            self._db.execute(
                f"REPLACE INTO run ({', '.join(row)}) VALUES (:{', :'.join(row)})", row
            )

    def _meta(self, name: str) -> str:
        for (value,) in self._db.execute("SELECT value FROM meta WHERE name = ?", [name]):
            return str(value)
        raise BadInput(f"{self.path}: its sweep has not begun; run the sweep's command again")


def _subject(plan: SweepPlan) -> str:
    return f"{plan.name} over {', '.join(sorted(axis.key for axis in plan.axes)) or 'seeds'}"


def _key(setting: Setting) -> str:
    return json.dumps(setting, sort_keys=True)
