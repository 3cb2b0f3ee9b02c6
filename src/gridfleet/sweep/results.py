"""A sweep's results file: SQLite, with a row for each run, committed as it arrives.

A tuning keeps its runs in the same tables.
"""

import json
import shlex
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, fields
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from gridfleet.common.errors import BadInput
from gridfleet.common.store.formats import SWEEP_APPLICATION_ID, Format, application_of
from gridfleet.common.store.schema import explaining
from gridfleet.run.database import PRIVATE, RUNS, reserve
from gridfleet.sweep.aggregate import RunResult, Sweep, tabulate
from gridfleet.sweep.plan import Axis, Setting, SweepPlan, spell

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


def create(path: Path | None, name: str, command: str = "sweep") -> Path:
    """Make a results file, unless `path` is one. Without a path, it is a new file under runs/."""
    try:
        (path.parent if path else RUNS).mkdir(parents=True, exist_ok=True)
        path = path or reserve(f"{command}-{name}")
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
def connected(path: Path, *, write: bool = False) -> Iterator[sqlite3.Connection]:
    if not is_sweep(path):
        raise BadInput(
            f"{path}: {'not the results of a sweep' if path.exists() else 'no such file'}"
        )
    with explaining(path), closing(SWEEP.open(path, write=write)) as db:
        db.isolation_level = "IMMEDIATE"
        yield db


@contextmanager
def opened(path: Path, *, write: bool = False) -> Iterator["SweepStore"]:
    with connected(path, write=write) as db:
        yield SweepStore(db, path)


class StoredRuns(ABC):
    """The runs of a results file. A subclass keeps what its command was asked."""

    COMMAND: str

    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db = db
        self.path = path

    @property
    def command(self) -> str:
        """The command whose results these are."""
        is_tuning = self._db.execute("SELECT 1 FROM meta WHERE name = 'tune'").fetchone()
        is_empty = not self._db.execute("SELECT 1 FROM meta").fetchone()
        return "tune" if is_tuning else self.COMMAND if is_empty else "sweep"

    def runs_of(self, setting: Setting) -> list[RunResult]:
        names = [each.name for each in fields(RunResult)]
        query = f"SELECT {', '.join(names)} FROM run WHERE setting = ? ORDER BY seed"
        rows = (dict(zip(names, r, strict=True)) for r in self._db.execute(query, [_key(setting)]))
        return [RunResult(**r | {name: json.loads(r[name]) for name in _IN_JSON}) for r in rows]

    def add(self, setting: Setting, run: RunResult, command: str) -> None:
        self.add_all([(setting, run, command)])

    def add_all(self, runs: Iterable[tuple[Setting, RunResult, str]]) -> None:
        with self._db:
            for setting, run, command in runs:
                row = asdict(run) | {"setting": _key(setting), "command": command}
                row |= {name: json.dumps(row[name]) for name in _IN_JSON}
                self._db.execute(
                    f"REPLACE INTO run ({', '.join(row)}) VALUES (:{', :'.join(row)})", row
                )

    def _begin(
        self, fingerprints: Sequence[tuple[Setting, str]], meta: dict[str, str], *, afresh: bool
    ) -> None:
        """Runs that are here count toward what is asked, so they must be of its scenarios."""
        with self._db:
            if afresh or not self._has_runs():
                for table in ("run", "setting", "meta"):
                    self._db.execute(f"DELETE FROM {table}")
            else:
                self._require_same(fingerprints)
            self._set_fingerprints(fingerprints)
            self._set_meta(meta | {"version": version("gridfleet")})

    def _has_runs(self) -> bool:
        return bool(self._db.execute("SELECT 1 FROM run").fetchone())

    def _require_same(self, fingerprints: Sequence[tuple[Setting, str]]) -> None:
        if self.command != self.COMMAND:
            self._refuse(f"it holds the results of `gridfleet {self.command}`")
        if (maker := self._meta("version")) != version("gridfleet"):
            self._refuse(f"its runs were made by gridfleet {maker}")
        if change := self.change(fingerprints):
            self._refuse(change)

    def change(self, fingerprints: Sequence[tuple[Setting, str]]) -> str | None:
        """What has changed since the runs were made. Another version's runs cannot be compared."""
        used = "SELECT * FROM setting WHERE setting IN (SELECT setting FROM run)"
        known = dict(self._db.execute(used))
        changed = [each for each, new in fingerprints if known.get(_key(each), new) != new]
        if not changed or self._meta("version") != version("gridfleet"):
            return None
        which = f" with {spell(changed[0])}" if len(changed) < len(known) and changed[0] else ""
        return (
            f"the scenario, a file that it names, or a plugin is not as it was for its runs "
            f"({shlex.join(self._arguments())}{which})"
        )

    @abstractmethod
    def _arguments(self) -> Sequence[str]:
        """Those of `gridfleet soak` that its runs share."""

    def _refuse(self, why: str) -> NoReturn:
        raise BadInput(f"{self.path}: {why}; name another file, or add --force to start afresh")

    def _set_fingerprints(self, fingerprints: Sequence[tuple[Setting, str]]) -> None:
        rows = ((_key(setting), fingerprint) for setting, fingerprint in fingerprints)
        self._db.executemany("REPLACE INTO setting VALUES (?, ?)", rows)

    def _set_meta(self, meta: dict[str, str]) -> None:
        self._db.executemany("REPLACE INTO meta VALUES (?, ?)", meta.items())

    def _meta(self, name: str) -> str:
        for (value,) in self._db.execute("SELECT value FROM meta WHERE name = ?", [name]):
            return str(value)
        if self.command != self.COMMAND:
            self._refuse(f"it holds the results of `gridfleet {self.command}`")
        raise BadInput(f"{self.path}: its sweep has not begun; run its command again")


class SweepStore(StoredRuns):
    COMMAND = "sweep"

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
            directory=stored.get("directory"),
        )

    def begin(self, plan: SweepPlan, fingerprints: Sequence[str], *, afresh: bool) -> None:
        if not afresh and self._has_runs() and _subject(self.plan) != _subject(plan):
            self._refuse(f"it holds a sweep of {_subject(self.plan)}")
        stored = asdict(plan) | {"seeds": [plan.seeds.start, plan.seeds.stop]}
        pairs = list(zip(plan.settings, fingerprints, strict=True))
        self._begin(pairs, {"plan": json.dumps(stored)}, afresh=afresh)

    def tabulate(self, plan: SweepPlan) -> Sweep:
        return tabulate(plan, self.runs_of)

    def _arguments(self) -> Sequence[str]:
        return self.plan.arguments


def _subject(plan: SweepPlan) -> str:
    return f"{plan.name} over {', '.join(sorted(axis.key for axis in plan.axes)) or 'seeds'}"


def _key(setting: Setting) -> str:
    return json.dumps(setting, sort_keys=True)
