"""The analyses of a whole run that pages show, and the server's cache of them.

Each reads the whole run, so none is done while a request waits.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import structlog

from gridfleet.analysis import health, history, why
from gridfleet.analysis.progress import Progress, progress
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.summary import summarise
from gridfleet.analysis.verdict import End, end_of
from gridfleet.common.states import PIPELINE, State
from gridfleet.run.database import open_run
from gridfleet.run.subprocesses import process_pool
from gridfleet.web.pages import charts

PAGE_WAIT = 0.4
"""Wall seconds that a page waits for fresh results, before it shows older ones."""
SMALL_RUN = 50_000
"""Up to this many transitions, an analysis takes less time than a process needs to start."""
_PAUSE_FACTOR = 4
"""While a run is live, an analysis pauses this many times as long as it took."""


class RunVersion(NamedTuple):
    """How far a run has come. While this stays the same, so does every analysis."""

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
class AnalysisResult:
    version: RunVersion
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


ANALYSES: dict[str, Callable[[RunDatabase], object]] = {
    "counts": _counts,
    "diagnosis": why.diagnose,
    "charts": charts.draw,
    "summary": summarise,
}
SLOW = ("charts", "summary")
"""These read a copy, as they take too long for a transaction on a file that daemons write."""


def analyse(database: Path, name: str) -> AnalysisResult:
    with open_run(database) as run_db:
        if name in SLOW:
            with run_db.snapshot() as copy:
                return AnalysisResult(RunVersion.of(copy), ANALYSES[name](copy))
        with run_db.read_transaction():
            return AnalysisResult(RunVersion.of(run_db), ANALYSES[name](run_db))


class AnalysisCache:
    """Keeps the latest result of each analysis, and refreshes it in the background."""

    def __init__(self, database: Path) -> None:
        self._closed: Future[Any] = Future()
        self._entries = {name: _CacheEntry(database, name, self._closed) for name in ANALYSES}

    def fetch(self, version: RunVersion, names: Iterable[str]) -> dict[str, AnalysisResult | None]:
        """Each is None until its first result has come."""
        entries = {name: self._entries[name] for name in names}
        for entry in entries.values():
            entry.refresh(version)
        deadline = time.monotonic() + PAGE_WAIT
        return {name: entry.latest(version, deadline) for name, entry in entries.items()}

    def close(self) -> None:
        """Kills the worker processes. Otherwise Python would wait for them when it exits."""
        self._closed.set_result(None)


class _CacheEntry:
    def __init__(self, database: Path, name: str, closed: Future[Any]) -> None:
        self._database = database
        self._name = name
        self._closed = closed
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._result: AnalysisResult | None = None
        self._began = self._took = 0.0

    def refresh(self, version: RunVersion) -> None:
        with self._lock:
            pause_ends = self._began + (1 + _PAUSE_FACTOR) * self._took
            pausing = version.live and time.monotonic() < pause_ends
            current = self._result and self._result.version == version
            if self._idle.is_set() and not current and not pausing:
                self._idle.clear()
                self._began = time.monotonic()
                threading.Thread(target=self._work, args=[version], daemon=True).start()

    def latest(self, version: RunVersion, deadline: float) -> AnalysisResult | None:
        if self._took < PAGE_WAIT:  # one that took longer last time would not be ready anyway
            self._idle.wait(min(deadline, self._began + 2 * PAGE_WAIT) - time.monotonic())
        result = self._result
        return result if result and result.version.identity == version.identity else None

    def _work(self, version: RunVersion) -> None:
        try:
            # A long analysis in this thread would hold the GIL. Counting is all SQL, and does not.
            if version.transitions <= SMALL_RUN or self._name == "counts":
                self._result = analyse(self._database, self._name)
            else:
                self._result = self._analyse_in_a_process()
        except Exception as error:
            structlog.get_logger().exception("an analysis failed", analysis=self._name)
            self._result = AnalysisResult(version, error=str(error) or type(error).__name__)
        finally:
            self._took = time.monotonic() - self._began
            self._idle.set()

    def _analyse_in_a_process(self) -> AnalysisResult | None:
        """The process ends with the analysis, and so gives its memory back."""
        with process_pool(1) as pool:
            pool.submit(os.nice, 10)  # the daemons come first
            result = pool.submit(analyse, self._database, self._name)
            wait([result, self._closed], return_when=FIRST_COMPLETED)
            return result.result() if result.done() else None
