"""The status service's log of reports, and the statuses and history that follow from it.

A wrapper sends several reports at once, and most wrappers send the same ones. So reports are taken
and stored in batches, and a batch costs the same few statements however many jobs send it.
"""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from gridfleet.common.rng import key_of
from gridfleet.common.states import REPORT, Report
from gridfleet.common.store.transaction import IDS, Transaction
from gridfleet.common.units import NEVER

SENDS_HEARTBEATS = (Report.RUNNING, Report.COMPLETING, Report.STALLED)
"""The statuses in which a job is expected to send heartbeats."""

RESCHEDULED = "Job Rescheduled"

FINAL_STEP = 1_000_000_000
"""The step of a report that ends a run from outside. Any later report of that run is late."""

_SENDERS = "json_each(:times) sender"
_STATUSES = f"""
    SELECT state, attempt, step, json_group_array(id) FROM report WHERE id IN {IDS}
    GROUP BY +state, attempt, step ORDER BY +state, attempt, step
"""
_IS_LOGGED = """
    SELECT 1 FROM diracx_log
    WHERE (job, attempt, at, step, status) = (:job, :attempt, :at, :step, :status)
"""
_LOG = f"""
    INSERT OR IGNORE INTO diracx_burst
    SELECT sender.key, :attempt, sender.value, :step, :wording, :ignored FROM {_SENDERS}
"""
_SET_STATUS = f"""
    INSERT OR FAIL INTO report
        (id, attempt, step, state, reason, application, due, created, since, actor)
    SELECT sender.key, :attempt, :step, :state, :minor, :application,
           iif(:heard, sender.value, :due), :now, :now, :actor
    FROM {_SENDERS} WHERE TRUE
    ON CONFLICT (id) DO UPDATE
    SET attempt = :attempt, step = :step, state = :state, reason = :minor, due = excluded.due,
        application = coalesce(:application, application), since = :now, actor = :actor
"""


class LogEntry(NamedTuple):
    """One report. Its first five fields identify it, so a resent one changes nothing."""

    job: int
    attempt: int
    at: int
    step: int
    """Orders the reports of one run."""
    status: Report
    minor: str
    application: str | None
    source: str


class StatusFields(NamedTuple):
    """What a report says."""

    status: Report
    minor: str
    application: str | None
    source: str


class StatusBatch(NamedTuple):
    """Reports that each of some jobs makes at one moment. Each is legal after the one before."""

    attempt: int
    step: int
    """Of the first report."""
    reports: tuple[StatusFields, ...]
    times: dict[int, int]
    """By job."""

    def of(self, jobs: list[int]) -> "StatusBatch":
        """The same batch for only some of its jobs."""
        if len(jobs) == len(self.times):
            return self
        return self._replace(times={job: self.times[job] for job in jobs})

    def entries(self, jobs: Iterable[int]) -> Iterator[LogEntry]:
        for job in jobs:
            for step, report in enumerate(self.reports, start=self.step):
                yield LogEntry(job, self.attempt, self.times[job], step, *report)


class CurrentStatus(NamedTuple):
    state: Report
    attempt: int
    step: int


def entries_of(batches: Iterable[StatusBatch]) -> list[LogEntry]:
    return [entry for batch in batches for entry in batch.entries(batch.times)]


def batches_of(entries: Iterable[LogEntry]) -> list[StatusBatch]:
    """Group equal reports of different jobs, and keep each job's in their order."""
    counts: dict[int, int] = {}
    groups: dict[tuple[Any, ...], dict[int, int]] = {}
    for entry in entries:
        position = counts[entry.job] = counts.get(entry.job, 0) + 1
        groups.setdefault((position, entry.attempt, entry.step, entry[4:]), {})[entry.job] = (
            entry.at
        )
    return [
        StatusBatch(attempt, step, (StatusFields(*report),), times)
        for (_, attempt, step, report), times in sorted(groups.items(), key=lambda each: each[0][0])
    ]


async def statuses(tx: Transaction, jobs: list[int]) -> list[tuple[CurrentStatus, list[int]]]:
    """Those of the jobs that are known, by their status."""
    return [
        (CurrentStatus(Report(state), attempt, step), sorted(json.loads(ids)))
        for state, attempt, step, ids in await tx.rows(_STATUSES, ids=jobs)
    ]


async def take(tx: Transaction, batches: Iterable[StatusBatch], *, check_run: bool) -> None:
    """Without `check_run`, a report of an earlier run counts as if it were of this one."""
    for batch in batches:
        known = await statuses(tx, list(batch.times))
        for status, jobs in known:
            in_order = status.attempt == batch.attempt and status.step < batch.step
            if in_order and _may_follow(status.state, batch.reports[0].status):
                await _accept(tx, status.state, batch.of(jobs))
                continue
            for job in jobs:
                latest = status
                for entry in batch.entries([job]):
                    latest = await _take_one(tx, latest, entry, check_run)
        if sum(len(jobs) for _, jobs in known) < len(batch.times):
            new = set(batch.times).difference(*(jobs for _, jobs in known))
            await _accept(tx, None, batch.of(sorted(new)))


async def _take_one(
    tx: Transaction, status: CurrentStatus, entry: LogEntry, check_run: bool
) -> CurrentStatus:
    """Take a report that may be late, illegal, resent, or the first of a new run."""
    if entry.step == FINAL_STEP and status[1:] == (entry.attempt, FINAL_STEP):
        return status  # a run is ended from outside only once
    if entry.attempt > status.attempt and entry.status is not Report.RECEIVED:
        # The run ended before submitd had reported its start.
        await _accept(tx, status.state, *batches_of([_received(entry)]))
        status = CurrentStatus(Report.RECEIVED, entry.attempt, 0)
    ignored = _why_ignored(status, entry) if check_run or entry.attempt >= status.attempt else None
    may_be_resent = ignored or (entry.attempt, entry.step) == status[1:]
    if may_be_resent and await tx.value(_IS_LOGGED, **entry._asdict()):
        return status
    (batch,) = batches_of([entry])
    if ignored:
        await _log(tx, batch, ignored)
        await tx.record(status.state, status.state, entry.attempt, entry.minor, [entry.job])
        return status
    await _accept(tx, status.state, batch)
    return CurrentStatus(entry.status, entry.attempt, entry.step)


async def _accept(tx: Transaction, source: Report | None, batch: StatusBatch) -> None:
    attempt, step, reports, times = batch
    senders, application = list(times), None
    for report in reports:
        await tx.record(source, report.status, attempt, report.minor, senders)
        source = report.status
        application = application if report.application is None else report.application
    await _log(tx, batch)
    last = reports[-1]
    await tx.execute(
        _SET_STATUS,
        times=times,
        attempt=attempt,
        step=step + len(reports) - 1,
        state=last.status.value,
        minor=last.minor,
        application=application,
        heard=last.status in SENDS_HEARTBEATS,
        due=None if last.status in REPORT.settled else NEVER,
        actor=tx.actor,
    )


async def _log(tx: Transaction, batch: StatusBatch, ignored: str | None = None) -> None:
    attempt, step, reports, times = batch
    wording, rows = _wording(reports)
    await tx.execute_many("INSERT OR IGNORE INTO diracx_note VALUES (?, ?, ?, ?, ?, ?)", rows)
    await tx.execute(
        _LOG, times=times, attempt=attempt, step=step, wording=wording, ignored=ignored
    )


@lru_cache(maxsize=1024)
def _wording(reports: tuple[StatusFields, ...]) -> tuple[int, list[tuple[Any, ...]]]:
    """The key under which `diracx_note` stores these reports, and their rows there."""
    fields = [(report.status.value, *report[1:]) for report in reports]
    key = key_of(ascii(fields))
    return key, [(key, place, *each) for place, each in enumerate(fields)]


def _may_follow(state: Report, status: Report) -> bool:
    return status is state or status in REPORT.targets(state)


def _received(entry: LogEntry) -> LogEntry:
    """Every new run of a job begins as Received."""
    return entry._replace(step=0, status=Report.RECEIVED, minor=RESCHEDULED, application="Unknown")


def _why_ignored(status: CurrentStatus, entry: LogEntry) -> str | None:
    if (entry.attempt, entry.step) < (status.attempt, status.step):
        return "late"
    legal = entry.attempt > status.attempt or _may_follow(status.state, entry.status)
    return None if legal else "illegal"
