"""The DiracX status service: each job's status, and the log of reports behind it."""

import json
from collections import Counter
from collections.abc import Sequence
from sqlite3 import Row
from typing import NamedTuple

from gridfleet.common.bus import Signal
from gridfleet.common.chance import child_key
from gridfleet.common.states import REPORT, Report, among
from gridfleet.common.store.transaction import IDS, Transaction
from gridfleet.common.units import NEVER
from gridfleet.daemons.grid.service import Service
from gridfleet.daemons.world.faults import REPORTS, Outages

HEARD = (Report.RUNNING, Report.COMPLETING, Report.STALLED)
"""The statuses in which a job is expected to send heartbeats."""

INBOX_READ = Signal("diracx/delivered")

RESCHEDULED = "Job Rescheduled"

VERDICT = 1_000_000_000
"""The step of a report that ends a run from outside. Whatever the wrapper says after it is late."""

_TO_RUNNING: tuple[Report, ...] = (Report.RECEIVED, Report.WAITING, Report.MATCHED, Report.RUNNING)

# ?1 to ?8 are the fields of a Line; then come the due time, now and the actor.
_INSERT = """
    INSERT INTO report (id, attempt, step, state, reason, application, due, created, since, actor)
    VALUES (?1, ?2, ?4, ?5, ?6, ?7, ?9, ?10, ?10, ?11)
"""
_UPDATE = """
    UPDATE report
    SET attempt = ?2, step = ?4, state = ?5, reason = ?6, application = coalesce(?7, application),
        due = ?9, since = ?10, actor = ?11
    WHERE id = ?1
"""
_RECORD_IGNORED = """
    INSERT INTO event (time, subject, attempt, source, target, actor, reason)
    VALUES (:now, :job, :attempt, :state, :state, :actor, :minor)
"""
_LOG = "INSERT OR IGNORE INTO diracx_log VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"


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


class _Status(NamedTuple):
    state: Report
    attempt: int
    step: int


class Diracx(Service):
    name = "diracx"
    listens = (Signal("diracx/scheduled"),)
    NEXT_EVENT = "SELECT min(due) FROM diracx_inbox"

    async def report(self, lines: Sequence[Line]) -> None:
        """Take reports. One dated in the future, or sent in an outage, arrives later."""
        if lines:
            async with self.call("report") as tx:
                await self.receive(tx, lines)

    async def receive(self, tx: Transaction, lines: Sequence[Line]) -> None:
        outages = self._outages()
        reachable = outages.finish(tx.now, 0) == tx.now
        arrived, later = [], []
        for line, at in await self._in_transit(tx, lines):
            if reachable and at <= tx.now:
                arrived.append(line)
            else:
                later.append({"due": outages.finish(max(at, tx.now), 0), "line": json.dumps(line)})
        if later:  # a resend of what is already on its way changes nothing
            query = f"SELECT due, line FROM diracx_inbox WHERE due IN {IDS}"
            queued = set(map(tuple, await tx.rows(query, ids=[each["due"] for each in later])))
            later = [each for each in later if (each["due"], each["line"]) not in queued]
        if await tx.insert("diracx_inbox", later):
            self.reschedule(tx)
        await self._apply(tx, arrived)

    async def accept(self, tx: Transaction, lines: Sequence[Line]) -> None:
        """Take reports that did not come over the simulated network, so meet no fault."""
        await self._apply(tx, lines)

    async def hear(self, tx: Transaction, job: int, *, watched: bool) -> None:
        """An external job gave a sign of life. Without a due time, no stall timer sees it."""
        timed = HEARD if watched else (*HEARD, Report.RESCHEDULED)
        await tx.execute(
            f"UPDATE report SET due = :due WHERE id = :job AND state IN {among(timed)}",
            job=job,
            due=tx.now if watched else None,
        )

    async def _in_transit(self, tx: Transaction, lines: Sequence[Line]) -> list[tuple[Line, int]]:
        """Each copy of a report that will arrive, and when."""
        faults = [fault for fault in self.world.faults if fault.target == REPORTS]
        if not faults:
            return [(line, line.at) for line in lines]
        query = f"""SELECT id, key FROM job  -- only to key the draws
                    WHERE id IN {IDS} AND id NOT IN (SELECT job FROM external_job)"""
        keys = dict(map(tuple, await tx.rows(query, ids=[line.job for line in lines])))
        copies = []
        for line in lines:
            if line.job not in keys:  # nothing would make up for an external job's lost kill
                copies.append((line, line.at))
                continue
            luck = self.world.luck(child_key(keys[line.job], line.step), line.attempt)
            sent = max(line.at, tx.now)
            fault = next((fault for fault in faults if fault.strikes(sent, luck)), None)
            copies += [(line, sent + delay) for delay in (fault.deliveries(luck) if fault else [0])]
        return copies

    async def advance(self, tx: Transaction) -> None:
        due = await tx.rows("SELECT line FROM diracx_inbox WHERE due <= :now ORDER BY due, id")
        if due:
            tx.announce(INBOX_READ, await tx.execute("DELETE FROM diracx_inbox WHERE due <= :now"))
            lines = [Line(*json.loads(text)) for (text,) in due]
            await self._apply(tx, [line._replace(status=Report(line.status)) for line in lines])

    async def silent(self, duration: int) -> list[Row]:
        """The jobs not heard from for `duration`. In an outage, nobody can tell."""
        async with self.call("silent") as tx:
            if self._outages().finish(tx.now, 0) > tx.now:
                return []
            return await tx.rows(
                f"""SELECT id, attempt, state, step, reason AS minor, due AS heard FROM report
                    WHERE state IN {among(HEARD)} AND due <= :now - :duration""",
                duration=duration,
            )

    async def presume_running(self, jobs: Sequence[Row]) -> int:
        """Bring to Running the runs that are in a slot, though their first reports were lost.

        Each job has an `id`, an `attempt` and the time `since` which it is known to have run.
        Returns when to try again, should there be an outage.
        """
        async with self.call("presume_running") as tx:
            if (back := self._outages().finish(tx.now, 0)) > tx.now:
                return back
            known, lines = await self._statuses(tx, [job["id"] for job in jobs]), []
            for job, attempt, since in jobs:
                status, step, missing = known.get(job), 0, _TO_RUNNING
                if status and status.attempt >= attempt:
                    if status.attempt > attempt or status.state not in missing:
                        continue
                    step, missing = status.step, missing[missing.index(status.state) + 1 :]
                lines += [
                    Line(job, attempt, since, step, each, "Reports missing", None, "Heartbeat")
                    for each in missing
                ]
            await self._apply(tx, lines)
        return NEVER

    async def open_jobs(self) -> list[Row]:
        """The jobs whose status is not final, and for which no report is on its way."""
        async with self.call("open_jobs") as tx:
            return await tx.rows(
                f"""SELECT id, attempt, state FROM report
                    WHERE state IN {among(REPORT.live)} AND due IS NOT NULL
                      AND id NOT IN (SELECT json_extract(line, '$[0]') FROM diracx_inbox)"""
            )

    async def next_silence(self, duration: int) -> int:
        """The first time at which `silent` can have anything to say."""
        earliest = await self.session.next_due(*HEARD) + duration
        return self._outages().finish(max(earliest, self.session.now), 0)

    async def judge(self, lines: Sequence[Line], heard: dict[tuple[int, int], int]) -> None:
        """Take the stalled job agent's reports, and the time each (job, run) was last heard."""
        async with self.call("judge") as tx:
            await self._apply(tx, lines)
            await tx.execute_many(
                f"""UPDATE report SET due = ?1
                    WHERE id = ?2 AND attempt = ?3 AND state IN {among(HEARD)} AND due != ?1""",
                [(time, *run) for run, time in heard.items()],
            )
            await tx.execute_many(  # a due time marks a failure that submitd has yet to hear of
                f"""UPDATE report SET due = ?
                    WHERE id = ? AND attempt = ? AND state = {Report.FAILED}""",
                [
                    (tx.now, line.job, line.attempt)
                    for line in lines
                    if line.status is Report.FAILED
                ],
            )

    async def given_up(self) -> list[Row]:
        """The jobs that were failed for their silence, until they are acknowledged."""
        async with self.call("given_up") as tx:
            return await tx.rows(
                f"""SELECT id AS job, attempt, reason FROM report
                    WHERE state = {Report.FAILED} AND due IS NOT NULL"""
            )

    async def acknowledge(self, jobs: Sequence[Row]) -> None:
        async with self.call("acknowledge") as tx:
            await tx.execute_many(
                f"""UPDATE report SET due = NULL
                    WHERE id = ? AND attempt = ? AND state = {Report.FAILED}""",
                [(job["job"], job["attempt"]) for job in jobs],
            )

    async def log(self, job: int) -> list[Row]:
        async with self.call("log") as tx:
            return await tx.rows("SELECT * FROM diracx_log WHERE job = :job", job=job)

    def _outages(self) -> Outages:
        """Senders keep what they cannot deliver, so any outage only delays."""
        return Outages(self.own_faults(), all_hang=True)

    async def _statuses(self, tx: Transaction, jobs: list[int]) -> dict[int, _Status]:
        query = f"SELECT id, state, attempt, step FROM report WHERE id IN {IDS}"
        rows = await tx.rows(query, ids=jobs)
        return {job: _Status(Report(state), attempt, step) for job, state, attempt, step in rows}

    async def _apply(self, tx: Transaction, lines: Sequence[Line]) -> None:
        if not lines:
            return
        known = await self._statuses(tx, list({line.job for line in lines}))
        first: list[Line] = []
        fresh: list[Line] = []
        for line in lines:
            status = known.get(line.job)
            if status and line.step == VERDICT and status[1:] == (line.attempt, VERDICT):
                continue  # a run is ended from outside only once
            if status and line.attempt > status.attempt and line.status is not Report.RECEIVED:
                fresh.append(_opening(line))  # the run ended before submitd had told of it
                status = known[line.job] = _Status(Report.RECEIVED, line.attempt, 0)
            ignored = status and _objection(status, line)
            if (
                status
                and line.attempt < status.attempt
                and not self.world.safeguards.check_report_run
            ):
                ignored = None
            if status and (ignored or (line.attempt, line.step) == status[1:]):
                # Only these can be resends, and only the log knows.
                await self._write(tx, first, fresh)
                if not await tx.execute_many(_LOG, [(*line, ignored)]):
                    continue
            if status and ignored:
                about = {"job": line.job, "attempt": line.attempt, "minor": line.minor}
                await tx.execute(_RECORD_IGNORED, state=status.state, actor=tx.actor, **about)
            else:
                (fresh if status else first).append(line)
                known[line.job] = _Status(line.status, line.attempt, line.step)
        await self._write(tx, first, fresh)

    async def _write(self, tx: Transaction, first: list[Line], fresh: list[Line]) -> None:
        """Store the accepted lines, and empty the lists. A job's first line makes its record."""
        for statement, lines in ((_INSERT, first), (_UPDATE, fresh)):
            await tx.execute_many(statement, [(*x, _due(x), tx.now, tx.actor) for x in lines])
            await tx.execute_many(_LOG, [(*line, None) for line in lines])
            for status, count in Counter(line.status for line in lines).items():
                tx.announce(status, count)
            lines.clear()


def verdict(withdrawal: Row) -> Line:
    """The line that ends a run which CRS has withdrawn."""
    job, attempt, at, status, reason = withdrawal[:5]
    return Line(job, attempt, at, VERDICT, Report(status), reason, None, "submitd")


def _opening(line: Line) -> Line:
    """Every new run of a job begins as Received."""
    return line._replace(step=0, status=Report.RECEIVED, minor=RESCHEDULED, application="Unknown")


def _objection(status: _Status, line: Line) -> str | None:
    if (line.attempt, line.step) < (status.attempt, status.step):
        return "late"
    legal = line.status in (status.state, *REPORT.targets(status.state))
    return None if legal or line.attempt > status.attempt else "illegal"


def _due(line: Line) -> int | None:
    if line.status in HEARD:
        return line.at
    return None if line.status in REPORT.settled else NEVER
