"""Traces: work whose items have their own times, sizes and runtimes, and how a run stores them."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from gridfleet.settings.grid import DISK, Site
from gridfleet.settings.work import JobSpec, TraceSummary, TransferSpec


class TracedTransfer(NamedTuple):
    time: int
    source: str
    destination: str
    size: int


class TracedJob(NamedTuple):
    """Where a value is None, the entry's keys apply, as they do to a job that has no trace."""

    time: int
    site: str | None
    cores: int
    runtime: int | None
    exit_code: int | None

    def sites(self, eligible: list[str]) -> list[str]:
        """Its own site, unless the entry may not run there."""
        return [self.site] if self.site and self.site in eligible else eligible


@dataclass(frozen=True)
class Trace:
    """What one file holds, in order of time."""

    path: str
    headings: Mapping[str, str]
    """The entry's `columns`."""
    cells: Mapping[str, Sequence[Any]]
    """By the keys of `columns`. None stands for an empty cell, or a column that is not there."""
    summary: TraceSummary
    remarks: tuple[str, ...]
    """What the reader left out, or had to assume."""

    def transfers(self, spec: TransferSpec, sites: Iterable[Site]) -> Iterator[TracedTransfer]:
        """The entry's arrivals. The n-th, from 1, is `spec.id_of(n)`."""
        names = _spellings(sites)
        for time, source, destination, size in self._rows(spec):
            yield TracedTransfer(
                spec.at + time,
                names[str(source or spec.source).lower()],
                names[str(destination or spec.destination).lower()],
                spec.size if size is None else size,
            )

    def jobs(self, spec: JobSpec, sites: Iterable[Site]) -> Iterator[TracedJob]:
        """The entry's arrivals. The n-th, from 1, is `spec.id_of(n)`."""
        names = _spellings(sites)
        for time, site, cores, runtime, exit_code in self._rows(spec):
            yield TracedJob(
                spec.at + time,
                site and names[site.lower()],
                cores or spec.cores,
                runtime,
                exit_code if spec.failure_rate is None else None,
            )

    def _rows(self, spec: TransferSpec | JobSpec) -> Iterator[tuple[Any, ...]]:
        return islice(zip(*self.cells.values(), strict=True), spec.count)


def trace_of(spec: TransferSpec | JobSpec, traces: Iterable[Trace]) -> Trace:
    assert spec.trace_summary
    return next(trace for trace in traces if trace.summary.hash == spec.trace_summary.hash)


def _spellings(sites: Iterable[Site]) -> dict[str, str]:
    """Each site and endpoint as it is declared, by its name in lower case."""
    declared = [site.name for site in sites]
    return {name.lower(): name for name in (*(each + DISK for each in declared), *declared)}


def store_traces(
    db: sqlite3.Connection,
    entries: Iterable[TransferSpec | JobSpec],
    traces: Sequence[Trace],
    sites: Sequence[Site],
) -> None:
    db.execute("SAVEPOINT traces")
    for spec in (entry for entry in entries if entry.trace):
        trace = trace_of(spec, traces)
        rows: Iterable[tuple[object, ...]]
        if isinstance(spec, TransferSpec):
            into, rows = "trace_transfer VALUES (?, ?, ?, ?, ?, ?)", trace.transfers(spec, sites)
        else:
            into, rows = "trace_job VALUES (?, ?, ?, ?, ?, ?, ?, NULL)", trace.jobs(spec, sites)
        numbered = ((spec.name, number, *row) for number, row in enumerate(rows, start=1))
        db.executemany(f"INSERT INTO {into}", numbered)
    db.execute("RELEASE traces")
