"""The status service's log of reports, and the statuses and history that follow from it.

A wrapper says several things at once, and most wrappers say the same. So reports are taken and
stored as bursts, and a burst costs five statements however many jobs send it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from gridfleet.common.chance import key_of
from gridfleet.common.states import REPORT, Report
from gridfleet.common.store.transaction import IDS, Transaction
from gridfleet.common.units import NEVER

HEARD = (Report.RUNNING, Report.COMPLETING, Report.STALLED)
"""The statuses in which a job is expected to send heartbeats."""

RESCHEDULED = "Job Rescheduled"

VERDICT = 1_000_000_000
"""The step of a report that ends a run from outside. Whatever the wrapper says after it is late."""

_SENDERS = "json_each(:times) sender"
_OUT_OF_TURN = f"""
    SELECT id, state, attempt, step FROM report
    WHERE id IN {IDS} AND NOT (attempt = :attempt AND step < :step AND ({{}}))
"""
_IS_LOGGED = """
    SELECT 1 FROM diracx_log
    WHERE (job, attempt, at, step, status) = (:job, :attempt, :at, :step, :status)
"""
_LOG = f"""
    INSERT OR IGNORE INTO diracx_burst
    SELECT sender.key, :attempt, sender.value, :step, :wording, :ignored FROM {_SENDERS}
"""
_EVENT = "INSERT OR FAIL INTO event (time, subject, attempt, source, target, actor, reason)"
_RECORD = f"""
    {_EVENT}
    SELECT :now, sender.key, :attempt, coalesce(previous, report.state), status, :actor, minor
    FROM {_SENDERS} LEFT JOIN report ON report.id = sender.key
    CROSS JOIN diracx_note ON wording = :wording
"""
_RECORD_IGNORED = f"{_EVENT} VALUES (:now, :job, :attempt, :state, :state, :actor, :minor)"
_SET_STATUS = f"""
    INSERT OR FAIL INTO report
        (id, attempt, step, state, reason, application, due, created, since, actor)
    SELECT sender.key, :attempt, :step, :state, :minor, :application,
           iif(:heard, sender.value, :due), :now, :now, :actor
    FROM {_SENDERS} WHERE TRUE
    ON CONFLICT DO UPDATE
    SET attempt = :attempt, step = :step, state = :state, reason = :minor, due = excluded.due,
        application = coalesce(:application, application), since = :now, actor = :actor
"""


class Line(NamedTuple):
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


class Note(NamedTuple):
    """What a report says."""

    status: Report
    minor: str
    application: str | None
    source: str


class Burst(NamedTuple):
    """Reports that each of some jobs makes at one moment. Each is legal after the one before."""

    attempt: int
    step: int
    """Of the first note."""
    notes: tuple[Note, ...]
    times: dict[int, int]
    """By job."""

    def lines(self, jobs: Iterable[int]) -> Iterator[Line]:
        for job in jobs:
            for step, note in enumerate(self.notes, start=self.step):
                yield Line(job, self.attempt, self.times[job], step, *note)


class Status(NamedTuple):
    state: Report
    attempt: int
    step: int


def lines_of(bursts: Iterable[Burst]) -> list[Line]:
    return [line for burst in bursts for line in burst.lines(burst.times)]


def bursts_of(lines: Iterable[Line]) -> list[Burst]:
    """Like lines together, with each job's in their order."""
    turns: dict[int, int] = {}
    alike: dict[tuple[Any, ...], dict[int, int]] = {}
    for line in lines:
        turn = turns[line.job] = turns.get(line.job, 0) + 1
        alike.setdefault((turn, line.attempt, line.step, line[4:]), {})[line.job] = line.at
    return [
        Burst(attempt, step, (Note(*note),), times)
        for (_, attempt, step, note), times in sorted(alike.items(), key=lambda each: each[0][0])
    ]


async def statuses(tx: Transaction, jobs: list[int]) -> dict[int, Status]:
    rows = await tx.rows(f"SELECT id, state, attempt, step FROM report WHERE id IN {IDS}", ids=jobs)
    return {job: Status(Report(state), attempt, step) for job, state, attempt, step in rows}


async def take(tx: Transaction, bursts: Iterable[Burst], *, check_run: bool) -> None:
    """Without `check_run`, a report of an earlier run counts as if it were of this one."""
    for burst in bursts:
        query = _out_of_turn(burst.notes[0].status)
        rows = await tx.rows(query, ids=list(burst.times), attempt=burst.attempt, step=burst.step)
        in_turn = burst.times.copy() if rows else burst.times
        for job, state, attempt, step in rows:
            del in_turn[job]
            status = Status(Report(state), attempt, step)
            for line in burst.lines([job]):
                status = await _examine(tx, status, line, check_run)
        if in_turn:
            await _accept(tx, burst._replace(times=in_turn))


@lru_cache
def _out_of_turn(status: Report) -> str:
    before = [state for state in Report if status in (state, *REPORT.targets(state))]
    return _OUT_OF_TURN.format(" OR ".join(f"state = {state}" for state in before))


async def _examine(tx: Transaction, status: Status, line: Line, check_run: bool) -> Status:
    """Take a report that may be late, illegal, resent, or the first of a new run."""
    if line.step == VERDICT and status[1:] == (line.attempt, VERDICT):
        return status  # a run is ended from outside only once
    if line.attempt > status.attempt and line.status is not Report.RECEIVED:
        await _accept(tx, *bursts_of([_opening(line)]))  # it ended before submitd had told of it
        status = Status(Report.RECEIVED, line.attempt, 0)
    ignored = _objection(status, line) if check_run or line.attempt >= status.attempt else None
    may_be_resent = ignored or (line.attempt, line.step) == status[1:]
    if may_be_resent and await tx.value(_IS_LOGGED, **line._asdict()):
        return status
    (burst,) = bursts_of([line])
    if ignored:
        await _log(tx, burst, ignored)
        await tx.execute(_RECORD_IGNORED, state=status.state, actor=tx.actor, **line._asdict())
        return status
    await _accept(tx, burst)
    return Status(line.status, line.attempt, line.step)


async def _accept(tx: Transaction, burst: Burst) -> None:
    wording, last = await _log(tx, burst), burst.notes[-1]
    said = [note.application for note in burst.notes if note.application is not None]
    senders = {"times": burst.times, "attempt": burst.attempt, "actor": tx.actor}
    await tx.execute(_RECORD, wording=wording, **senders)
    await tx.execute(
        _SET_STATUS,
        step=burst.step + len(burst.notes) - 1,
        state=last.status.value,
        minor=last.minor,
        application=said[-1] if said else None,
        heard=last.status in HEARD,
        due=None if last.status in REPORT.settled else NEVER,
        **senders,
    )
    for status, count in Counter(note.status for note in burst.notes).items():
        tx.announce(status, count * len(burst.times))


async def _log(tx: Transaction, burst: Burst, ignored: str | None = None) -> int:
    """Returns the key of the burst's wording."""
    wording, notes = _wording(burst.notes)
    await tx.execute_many("INSERT OR IGNORE INTO diracx_note VALUES (?, ?, ?, ?, ?, ?, ?)", notes)
    attempt, step, _, times = burst
    await tx.execute(
        _LOG, times=times, attempt=attempt, step=step, wording=wording, ignored=ignored
    )
    return wording


@lru_cache(maxsize=1024)
def _wording(notes: tuple[Note, ...]) -> tuple[int, list[tuple[Any, ...]]]:
    """The key of these notes, and their rows."""
    words = [(note.status.value, *note[1:]) for note in notes]
    key, previous = key_of(ascii(words)), [None, *(each[0] for each in words)]
    return key, [(key, place, previous[place], *each) for place, each in enumerate(words)]


def _opening(line: Line) -> Line:
    """Every new run of a job begins as Received."""
    return line._replace(step=0, status=Report.RECEIVED, minor=RESCHEDULED, application="Unknown")


def _objection(status: Status, line: Line) -> str | None:
    if (line.attempt, line.step) < (status.attempt, status.step):
        return "late"
    legal = line.status in (status.state, *REPORT.targets(status.state))
    return None if legal or line.attempt > status.attempt else "illegal"
