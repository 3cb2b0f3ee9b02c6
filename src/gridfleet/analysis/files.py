"""The metrics of files and of the load on FTS. They are computed from plain rows, in milliseconds.

A file is an output that is owed to a destination, whatever transfers and reruns it takes. A run's
files are the rows of the view `files`, which common/store/files.sql defines.
"""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import StrEnum, auto
from functools import cache
from itertools import chain
from typing import NamedTuple

from gridfleet.analysis.statistics import statistic
from gridfleet.common.units import HOUR, SECOND
from gridfleet.scenario.expectations import Filters, Metric
from gridfleet.settings.grid import DISK

_FILES = f"""
    SELECT task, request, user, source, destination, outcome,
           CAST(round(made * {SECOND}) AS INTEGER), CAST(round(arrived * {SECOND}) AS INTEGER)
    FROM files
"""
# A copy that was cancelled before it reached FTS has a row there, but no transfer.
_SUBMISSIONS = """
    SELECT task.name, request.name, task.user, f.source, f.destination, f.queued
    FROM fts_file f CROSS JOIN transfer t ON t.id = f.transfer CROSS JOIN task ON task.id = t.task
    LEFT JOIN request ON request.id = task.request
"""


class FileOutcome(StrEnum):
    ARRIVED = auto()
    FAILED = auto()
    KILLED = auto()
    UNFINISHED = auto()


class Labels(NamedTuple):
    """What a metric's filters select by."""

    task: str
    request: str | None
    user: str
    source: str | None
    """None for a file that has had no transfer."""
    destination: str

    def match(self, filters: Filters) -> bool:
        return all(matches(getattr(self, key), value) for key, value in filters)


def matches(label: str | None, value: str) -> bool:
    """A filter also matches ids that begin with its value and "/", and a _Disk endpoint."""
    return label in (value, value + DISK) or (label or "").startswith(f"{value}/")


OwedFile = tuple[Labels, FileOutcome, int | None, int | None]
"""The last two are when it first existed, and when it arrived."""


Submissions = tuple[Labels, Iterable[int]]
"""The times at which copies were handed to FTS."""


class FileMetrics:
    def __init__(self, files: Iterable[OwedFile], others: "FileMetrics | None" = None) -> None:
        """The files of `others` count too."""
        self._others = others
        self.outcomes = cache(self._count)
        self.latency = cache(self._sorted_latencies)
        self._outcomes = Counter[tuple[Labels, FileOutcome]]()
        self._latencies: defaultdict[Labels, list[int]] = defaultdict(list)
        for labels, outcome, made, arrived in files:
            if made is not None and arrived is not None:
                self._latencies[labels].append(arrived - made)
            else:
                self._outcomes[labels, outcome] += 1
        for labels, latencies in self._latencies.items():
            self._outcomes[labels, FileOutcome.ARRIVED] += len(latencies)

    def value(self, metric: Metric) -> float | None:
        if metric.what == "latency":
            return statistic(metric.how, self.latency(metric.filters))
        outcomes = self.outcomes(metric.filters)
        owed = outcomes.total()
        if metric.what in ("count", "measured"):
            return owed
        if not owed and (metric.filters or metric.how == "share"):
            return None  # otherwise "== 0" would pass when the filter matches nothing
        if metric.what == "lost":
            count = owed - outcomes[FileOutcome.ARRIVED]
        else:
            count = outcomes[FileOutcome.UNFINISHED]
        return count / owed if metric.how == "share" else count

    def _count(self, filters: Filters = ()) -> Counter[FileOutcome]:
        counts = Counter[FileOutcome](self._others.outcomes(filters) if self._others else ())
        for (labels, outcome), count in self._outcomes.items():
            if labels.match(filters):
                counts[outcome] += count
        return counts

    def _sorted_latencies(self, filters: Filters = ()) -> list[float]:
        """In seconds."""
        in_seconds = cache(lambda time: time / SECOND)  # equal values share an object: it is faster
        own = list(map(in_seconds, _selected(self._latencies, filters)))
        return sorted(self._others.latency(filters) + own) if self._others else own


class FtsMetrics:
    def __init__(
        self, submissions: Iterable[Submissions], others: "FtsMetrics | None" = None
    ) -> None:
        self._others = others
        self.count: Callable[[Filters], int] = cache(self._count)
        self.times = cache(self._sorted_times)
        self._times: defaultdict[Labels, list[int]] = defaultdict(list)
        for labels, times in submissions:
            self._times[labels] += times

    def value(self, metric: Metric) -> float | None:
        count = self.count(metric.filters)
        if metric.filters and not count:
            return None
        return peak(self.times(metric.filters)) if metric.how == "peak" else count

    def _count(self, filters: Filters) -> int:
        own = sum(len(times) for labels, times in self._times.items() if labels.match(filters))
        return own + self._others.count(filters) if self._others else own

    def _sorted_times(self, filters: Filters) -> list[int]:
        own = _selected(self._times, filters)
        return sorted(self._others.times(filters) + own) if self._others else own


def peak(times: Sequence[int]) -> int:
    """The most of these sorted times that lie within one hour, wherever that hour begins."""
    most = 0
    for last, time in enumerate(times):
        if time - times[last - most] < HOUR:  # it and the `most` before it lie within an hour
            most += 1
    return most


def _selected(times: dict[Labels, list[int]], filters: Filters) -> list[int]:
    selected = (each for labels, each in times.items() if labels.match(filters))
    return sorted(chain.from_iterable(selected))


def read_files(db: sqlite3.Connection) -> Iterator[OwedFile]:
    outcomes = {each.value: each for each in FileOutcome}
    for *labels, outcome, made, arrived in db.execute(_FILES):
        yield Labels._make(labels), outcomes[outcome], made, arrived


def read_submissions(db: sqlite3.Connection) -> Iterator[Submissions]:
    for *labels, time in db.execute(_SUBMISSIONS):
        yield Labels._make(labels), [time]
