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
from gridfleet.analysis.finish import End, end_of
from gridfleet.analysis.progress import Progress, progress
from gridfleet.analysis.record import Record
from gridfleet.analysis.summary import summarise
from gridfleet.common.states import State
from gridfleet.run.database import open_record
from gridfleet.web.pages import charts

PIPELINE = ("request", "element", "node", "job", "transfer", "publication")


class Moment(NamedTuple):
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
    def of(cls, record: Record) -> "Moment":
        db, dial = record.db, record.dial
        return cls(
            *(record.meta("identity"), dial.now(), history.length(db)),
            *(dial.changes, dial.owned, end_of(record)),
        )


@dataclass(frozen=True)
class Result:
    moment: Moment
    value: Any = None
    error: str | None = None


class Counts(NamedTuple):
    states: dict[str, Counter[State]]
    work: list[Progress]

    def named(self, part: str) -> list[Progress]:
        return [each for each in self.work if part.casefold() in each.name.casefold()]


def _counts(record: Record) -> Counts:
    states = {entity: health.state_counts(record.db, entity) for entity in PIPELINE}
    return Counts(states, progress(record.db))


STUDIES: dict[str, Callable[[Record], object]] = {
    "counts": _counts,
    "diagnosis": why.diagnose,
    "charts": charts.draw,
    "summary": summarise,
}
SLOW = ("charts", "summary")
"""These take too long for one transaction on a file that daemons write."""


def study(database: Path, name: str) -> Result:
    with open_record(database) as record:
        if name in SLOW:
            with snapshot(record) as copy:
                return Result(Moment.of(copy), STUDIES[name](copy))
        record.db.execute("BEGIN")
        return Result(Moment.of(record), STUDIES[name](record))


@contextmanager
def snapshot(record: Record) -> Iterator[Record]:
    """A copy whose clock stands still. While a reader stays, SQLite cannot empty the WAL."""
    with closing(sqlite3.connect("", isolation_level=None)) as copy:  # a file that has no name
        copy.row_factory = sqlite3.Row
        record.db.backup(copy)
        frozen = Record(copy, record.path)
        copy.execute("UPDATE clock SET seen = ?, speed = 0", [frozen.dial.now()])
        yield frozen
