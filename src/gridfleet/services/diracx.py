"""The DiracX status service: how reports reach it, and what it tells of silent jobs."""

import json
from collections.abc import Sequence
from sqlite3 import Row

from gridfleet.common.bus import Signal
from gridfleet.common.rng import child_key
from gridfleet.common.states import REPORT, Job, Report, among
from gridfleet.common.store.transaction import IDS, Transaction
from gridfleet.common.units import NEVER
from gridfleet.services import status_log
from gridfleet.services.service import Service
from gridfleet.services.status_log import (
    HEARD,
    VERDICT,
    LogEntry,
    Status,
    StatusBatch,
    bursts_of,
    lines_of,
)
from gridfleet.settings.faults import REPORTS, Fault, Outages

INBOX_READ = Signal("diracx/delivered")

_TO_RUNNING: tuple[Report, ...] = (Report.RECEIVED, Report.WAITING, Report.MATCHED, Report.RUNNING)

# The queue can be far longer than the farm is wide. So a queued job's status loses its due time,
# which keeps it out of `open_jobs`, until the job's next report is sent.
_PARK = f"""
    UPDATE report SET due = NULL
    WHERE state = {Report.RECEIVED} AND due IS NOT NULL
      AND (SELECT state FROM job WHERE id = report.id) = {Job.QUEUED}
"""
_UNPARK = f"""
    UPDATE report SET due = {NEVER} WHERE id IN {IDS} AND +state = {Report.RECEIVED} AND due IS NULL
"""


class Diracx(Service):
    name = "diracx"
    listens = (Signal("diracx/scheduled"),)
    NEXT_EVENT = "SELECT min(due) FROM diracx_inbox"

    async def report(self, lines: Sequence[LogEntry]) -> None:
        """Take reports. One dated in the future, or sent in an outage, arrives later."""
        if lines:
            async with self.call("report") as tx:
                await self.receive(tx, lines)

    async def report_bursts(self, bursts: Sequence[StatusBatch]) -> None:
        """The same as to report their lines."""
        if bursts:
            async with self.call("report") as tx:
                early = any(max(burst.times.values()) > tx.now for burst in bursts)
                if early or self._faults_in_transit() or self._is_out(tx.now):
                    await self.receive(tx, lines_of(bursts))
                else:
                    await self._take(tx, bursts)

    async def receive(self, tx: Transaction, lines: Sequence[LogEntry]) -> None:
        outages, reachable = self._outages(), not self._is_out(tx.now)
        arrived, later = [], []
        for line, at in await self._in_transit(tx, lines):
            if reachable and at <= tx.now:
                arrived.append(line)
            else:
                later.append({"due": outages.finish(max(at, tx.now), 0), "line": json.dumps(line)})
        if later:  # a resend of what is already on its way changes nothing
            query = f"SELECT due, line FROM diracx_inbox WHERE due IN {IDS} ORDER BY due, id"
            queued = set(map(tuple, await tx.rows(query, ids=[each["due"] for each in later])))
            later = [each for each in later if (each["due"], each["line"]) not in queued]
        if await tx.insert("diracx_inbox", later):
            self.reschedule(tx)
        if self._faults_in_transit():  # else each report arrives, and sets the due time itself
            await tx.execute(_UNPARK, ids=[line.job for line in lines])
        await self.accept(tx, arrived)

    async def accept(self, tx: Transaction, lines: Sequence[LogEntry]) -> None:
        """Take reports that are past the simulated network and its faults, or never met it."""
        await self._take(tx, bursts_of(lines))

    async def hear(self, tx: Transaction, job: int, *, watched: bool) -> None:
        """An external job gave a sign of life. Without a due time, no stall timer sees it."""
        timed = HEARD if watched else (*HEARD, Report.RESCHEDULED)
        await tx.execute(
            f"UPDATE report SET due = :due WHERE id = :job AND state IN {among(timed)}",
            job=job,
            due=tx.now if watched else None,
        )

    async def _in_transit(
        self, tx: Transaction, lines: Sequence[LogEntry]
    ) -> list[tuple[LogEntry, int]]:
        """Each copy of a report that will arrive, and when."""
        if not (faults := self._faults_in_transit()):
            return [(line, line.at) for line in lines]
        query = f"""SELECT id, key FROM job  -- only to key the draws
                    WHERE id IN {IDS} AND id NOT IN (SELECT job FROM external_job) ORDER BY id"""
        keys = dict(map(tuple, await tx.rows(query, ids=[line.job for line in lines])))
        copies = []
        for line in lines:
            if line.job not in keys:  # nothing would make up for an external job's lost kill
                copies.append((line, line.at))
                continue
            rng = self.scenario.rng(child_key(keys[line.job], line.step), line.attempt)
            sent = max(line.at, tx.now)
            fault = next((fault for fault in faults if fault.strikes(sent, rng)), None)
            copies += [(line, sent + delay) for delay in (fault.deliveries(rng) if fault else [0])]
        return copies

    async def advance(self, tx: Transaction) -> None:
        due = await tx.rows("SELECT line FROM diracx_inbox WHERE due <= :now ORDER BY due, id")
        if due:
            tx.announce(INBOX_READ, await tx.execute("DELETE FROM diracx_inbox WHERE due <= :now"))
            lines = [LogEntry(*json.loads(text)) for (text,) in due]
            await self.accept(tx, [line._replace(status=Report(line.status)) for line in lines])

    async def silent(self, duration: int) -> list[Row]:
        """The jobs not heard from for `duration`. In an outage, nobody can tell."""
        async with self.call("silent") as tx:
            if self._is_out(tx.now):
                return []
            return await tx.rows(
                f"""SELECT id, attempt, state, step, reason AS minor, due AS heard FROM report
                    WHERE state IN {among(HEARD)} AND due <= :now - :duration
                    ORDER BY state, due, id""",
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
            runs = {job: (attempt, since) for job, attempt, since in jobs}
            known: dict[int, Status] = {}
            for each, theirs in await status_log.statuses(tx, list(runs)):
                known |= dict.fromkeys(theirs, each)
            lines = []
            for job, (attempt, since) in runs.items():
                status, step, missing = known.get(job), 0, _TO_RUNNING
                if status and status.attempt >= attempt:
                    if status.attempt > attempt or status.state not in missing[:-1]:
                        continue
                    step, missing = status.step, missing[missing.index(status.state) + 1 :]
                lines += [
                    LogEntry(job, attempt, since, step, each, "Reports missing", None, "Heartbeat")
                    for each in missing
                ]
            await self.accept(tx, lines)
        return NEVER

    async def open_jobs(self) -> list[Row]:
        """The jobs past the queue whose status is not final, and has no report on its way."""
        async with self.call("open_jobs") as tx:
            await tx.execute(_PARK)
            return await tx.rows(
                f"""SELECT id, attempt, state FROM report
                    WHERE state IN {among(REPORT.live)} AND due IS NOT NULL
                      AND id NOT IN (SELECT json_extract(line, '$[0]') FROM diracx_inbox)
                    ORDER BY state, due, id"""
            )

    async def next_silence(self, duration: int) -> int:
        """The first time at which `silent` can have anything to say."""
        earliest = await self.session.next_due(*HEARD) + duration
        return self._outages().finish(max(earliest, self.session.now), 0)

    async def judge(self, lines: Sequence[LogEntry], heard: dict[tuple[int, int], int]) -> None:
        """Take the stalled job agent's reports, and the time each (job, run) was last heard."""
        async with self.call("judge") as tx:
            await self.accept(tx, lines)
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
                    WHERE state = {Report.FAILED} AND due IS NOT NULL ORDER BY due, id"""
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

    def _is_out(self, now: int) -> bool:
        return self._outages().finish(now, 0) > now

    def _faults_in_transit(self) -> list[Fault]:
        return [fault for fault in self.scenario.faults if fault.target == REPORTS]

    async def _take(self, tx: Transaction, bursts: Sequence[StatusBatch]) -> None:
        await status_log.take(tx, bursts, check_run=self.scenario.safeguards.check_report_run)


def verdict(withdrawal: Row) -> LogEntry:
    """The line that ends a run which CRS has withdrawn."""
    job, attempt, at, status, reason = withdrawal[:5]
    return LogEntry(job, attempt, at, VERDICT, Report(status), reason, None, "submitd")
