"""What the pages need to know of a whole run. Each study reads it all, so none runs in a request.

`python -m gridfleet.web.pages.worker` does the slow ones in a process of their own.
"""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gridfleet.analysis import health, history, why
from gridfleet.analysis.progress import Progress, progress
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.summary import summarise
from gridfleet.analysis.verdict import End, end_of
from gridfleet.common.states import PIPELINE, State
from gridfleet.run.database import open_run
from gridfleet.web.pages import charts


class RunVersion(NamedTuple):
    """Where a run stands. While this is equal, so is every study."""

    identity: str
    now: int
    transitions: int
    changes: int
    live: bool
    end: End

    @property
    def finished(self) -> bool:
        return self.end is End.FINISHED

    @classmethod
    def of(cls, run_db: RunDatabase) -> "RunVersion":
        db, clock_state = run_db.db, run_db.clock_state
        return cls(
            *(run_db.meta("identity"), clock_state.now(), history.length(db)),
            *(clock_state.changes, clock_state.owned, end_of(run_db)),
        )


@dataclass(frozen=True)
class Result:
    moment: RunVersion
    value: Any = None
    error: str | None = None


class Counts(NamedTuple):
    states: dict[str, Counter[State]]
    work: list[Progress]

    def named(self, part: str) -> list[Progress]:
        return [each for each in self.work if part.casefold() in each.name.casefold()]


def _counts(run_db: RunDatabase) -> Counts:
    states = {entity: health.state_counts(run_db.db, entity) for entity in PIPELINE}
    return Counts(states, progress(run_db.db))


STUDIES: dict[str, Callable[[RunDatabase], object]] = {
    "counts": _counts,
    "diagnosis": why.diagnose,
    "charts": charts.draw,
    "summary": summarise,
}
SLOW = ("charts", "summary")
"""These take too long for one transaction on a file that daemons write."""


def study(database: Path, name: str) -> Result:
    with open_run(database) as run_db:
        if name in SLOW:
            with snapshot(run_db) as copy:
                return Result(RunVersion.of(copy), STUDIES[name](copy))
        run_db.db.execute("BEGIN")
        return Result(RunVersion.of(run_db), STUDIES[name](run_db))


@contextmanager
def snapshot(run_db: RunDatabase) -> Iterator[RunDatabase]:
    """A copy whose clock stands still. While a reader stays, SQLite cannot empty the WAL."""
    with closing(sqlite3.connect("", isolation_level=None)) as copy:  # a file that has no name
        copy.row_factory = sqlite3.Row
        run_db.db.backup(copy)
        frozen = RunDatabase(copy, run_db.path)
        copy.execute("UPDATE clock SET seen = ?, speed = 0", [frozen.clock_state.now()])
        yield frozen
