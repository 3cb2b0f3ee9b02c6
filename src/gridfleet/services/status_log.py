"""The status service's log of reports, and the statuses and history that follow from it.

A wrapper says several things at once, and most wrappers say the same. So reports are taken and
stored as bursts, and a burst costs the same few statements however many jobs send it.
"""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from gridfleet.common.rng import key_of
from gridfleet.common.states import REPORT, Report
from gridfleet.common.store.transaction import IDS, Transaction
from gridfleet.common.units import NEVER

HEARD = (Report.RUNNING, Report.COMPLETING, Report.STALLED)
"""The statuses in which a job is expected to send heartbeats."""

RESCHEDULED = "Job Rescheduled"

VERDICT = 1_000_000_000
"""The step of a report that ends a run from outside. Whatever the wrapper says after it is late."""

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
    """Of the first note."""
    notes: tuple[StatusFields, ...]
    times: dict[int, int]
    """By job."""

    def of(self, jobs: list[int]) -> "StatusBatch":
        """That of some of its jobs."""
        if len(jobs) == len(self.times):
            return self
        return self._replace(times={job: self.times[job] for job in jobs})

    def lines(self, jobs: Iterable[int]) -> Iterator[LogEntry]:
        for job in jobs:
            for step, note in enumerate(self.notes, start=self.step):
                yield LogEntry(job, self.attempt, self.times[job], step, *note)


class Status(NamedTuple):
    state: Report
    attempt: int
    step: int


def lines_of(bursts: Iterable[StatusBatch]) -> list[LogEntry]:
    return [line for burst in bursts for line in burst.lines(burst.times)]


def bursts_of(lines: Iterable[LogEntry]) -> list[StatusBatch]:
    """Like lines together, with each job's in their order."""
    turns: dict[int, int] = {}
    alike: dict[tuple[Any, ...], dict[int, int]] = {}
    for line in lines:
        turn = turns[line.job] = turns.get(line.job, 0) + 1
        alike.setdefault((turn, line.attempt, line.step, line[4:]), {})[line.job] = line.at
    return [
        StatusBatch(attempt, step, (StatusFields(*note),), times)
        for (_, attempt, step, note), times in sorted(alike.items(), key=lambda each: each[0][0])
    ]


async def statuses(tx: Transaction, jobs: list[int]) -> list[tuple[Status, list[int]]]:
    """Those of the jobs that are known, by their status."""
    return [
        (Status(Report(state), attempt, step), sorted(json.loads(ids)))
        for state, attempt, step, ids in await tx.rows(_STATUSES, ids=jobs)
    ]


async def take(tx: Transaction, bursts: Iterable[StatusBatch], *, check_run: bool) -> None:
    """Without `check_run`, a report of an earlier run counts as if it were of this one."""
    for burst in bursts:
        known = await statuses(tx, list(burst.times))
        for status, jobs in known:
            in_turn = status.attempt == burst.attempt and status.step < burst.step
            if in_turn and _may_follow(status.state, burst.notes[0].status):
                await _accept(tx, status.state, burst.of(jobs))
                continue
            for job in jobs:
                latest = status
                for line in burst.lines([job]):
                    latest = await _examine(tx, latest, line, check_run)
        if sum(len(jobs) for _, jobs in known) < len(burst.times):
            new = set(burst.times).difference(*(jobs for _, jobs in known))
            await _accept(tx, None, burst.of(sorted(new)))


async def _examine(tx: Transaction, status: Status, line: LogEntry, check_run: bool) -> Status:
    """Take a report that may be late, illegal, resent, or the first of a new run."""
    if line.step == VERDICT and status[1:] == (line.attempt, VERDICT):
        return status  # a run is ended from outside only once
    if line.attempt > status.attempt and line.status is not Report.RECEIVED:
        # The run ended before submitd had told of it.
        await _accept(tx, status.state, *bursts_of([_opening(line)]))
        status = Status(Report.RECEIVED, line.attempt, 0)
    ignored = _objection(status, line) if check_run or line.attempt >= status.attempt else None
    may_be_resent = ignored or (line.attempt, line.step) == status[1:]
    if may_be_resent and await tx.value(_IS_LOGGED, **line._asdict()):
        return status
    (burst,) = bursts_of([line])
    if ignored:
        await _log(tx, burst, ignored)
        await tx.record(status.state, status.state, line.attempt, line.minor, [line.job])
        return status
    await _accept(tx, status.state, burst)
    return Status(line.status, line.attempt, line.step)


async def _accept(tx: Transaction, source: Report | None, burst: StatusBatch) -> None:
    attempt, step, notes, times = burst
    senders, application = list(times), None
    for note in notes:
        await tx.record(source, note.status, attempt, note.minor, senders)
        source = note.status
        application = application if note.application is None else note.application
    await _log(tx, burst)
    last = notes[-1]
    await tx.execute(
        _SET_STATUS,
        times=times,
        attempt=attempt,
        step=step + len(notes) - 1,
        state=last.status.value,
        minor=last.minor,
        application=application,
        heard=last.status in HEARD,
        due=None if last.status in REPORT.settled else NEVER,
        actor=tx.actor,
    )


async def _log(tx: Transaction, burst: StatusBatch, ignored: str | None = None) -> None:
    attempt, step, notes, times = burst
    wording, rows = _wording(notes)
    await tx.execute_many("INSERT OR IGNORE INTO diracx_note VALUES (?, ?, ?, ?, ?, ?)", rows)
    await tx.execute(
        _LOG, times=times, attempt=attempt, step=step, wording=wording, ignored=ignored
    )


@lru_cache(maxsize=1024)
def _wording(notes: tuple[StatusFields, ...]) -> tuple[int, list[tuple[Any, ...]]]:
    """The key of these notes, and their rows."""
    words = [(note.status.value, *note[1:]) for note in notes]
    key = key_of(ascii(words))
    return key, [(key, place, *each) for place, each in enumerate(words)]


def _may_follow(state: Report, status: Report) -> bool:
    return status is state or status in REPORT.targets(state)


def _opening(line: LogEntry) -> LogEntry:
    """Every new run of a job begins as Received."""
    return line._replace(step=0, status=Report.RECEIVED, minor=RESCHEDULED, application="Unknown")


def _objection(status: Status, line: LogEntry) -> str | None:
    if (line.attempt, line.step) < (status.attempt, status.step):
        return "late"
    legal = line.attempt > status.attempt or _may_follow(status.state, line.status)
    return None if legal else "illegal"
