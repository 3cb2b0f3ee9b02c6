"""The DiracX status service: how status reports reach it, and which jobs have gone silent."""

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
    FINAL_STEP,
    SENDS_HEARTBEATS,
    CurrentStatus,
    LogEntry,
    StatusBatch,
    batches_of,
    entries_of,
)
from gridfleet.settings.calendars import Calendar, Outages, striking
from gridfleet.settings.faults import REPORTS
from gridfleet.settings.shared import SharedSettings

INBOX_READ = Signal("diracx/delivered")

_TO_RUNNING: tuple[Report, ...] = (Report.RECEIVED, Report.WAITING, Report.MATCHED, Report.RUNNING)

# There can be far more queued jobs than slots. To keep them out of `open_jobs`, a queued job's
# status has no due time until its next report is sent.
_CLEAR_DUE = f"""
    UPDATE report SET due = NULL
    WHERE state = {Report.RECEIVED} AND due IS NOT NULL
      AND (SELECT state FROM job WHERE id = report.id) = {Job.QUEUED}
"""
_RESTORE_DUE = f"""
    UPDATE report SET due = {NEVER} WHERE id IN {IDS} AND +state = {Report.RECEIVED} AND due IS NULL
"""


class Diracx(Service):
    name = "diracx"
    listens = (Signal("diracx/scheduled"),)
    NEXT_EVENT = "SELECT min(due) FROM diracx_inbox"

    async def report(self, entries: Sequence[LogEntry]) -> None:
        """Take reports. One dated in the future, or sent in an outage, arrives later."""
        if entries:
            async with self.call("report") as tx:
                await self.receive(tx, entries)

    async def report_batches(self, batches: Sequence[StatusBatch]) -> None:
        """As `report`, but faster for the many jobs that report the same."""
        if batches:
            async with self.call("report") as tx:
                early = any(max(batch.times.values()) > tx.now for batch in batches)
                if early or self._faults_in_transit() or self._is_out(tx.now):
                    await self.receive(tx, entries_of(batches))
                else:
                    await self._take(tx, batches)

    async def receive(self, tx: Transaction, entries: Sequence[LogEntry]) -> None:
        outages, reachable = self._outages(), not self._is_out(tx.now)
        arrived, later = [], []
        for entry, at in await self._in_transit(tx, entries):
            if reachable and at <= tx.now:
                arrived.append(entry)
            else:
                later.append({"due": outages.finish(max(at, tx.now), 0), "line": json.dumps(entry)})
        if later:  # a resend of what is already on its way changes nothing
            query = f"SELECT due, line FROM diracx_inbox WHERE due IN {IDS} ORDER BY due, id"
            queued = set(map(tuple, await tx.rows(query, ids=[each["due"] for each in later])))
            later = [each for each in later if (each["due"], each["line"]) not in queued]
        if await tx.insert("diracx_inbox", later):
            self.reschedule(tx)
        if self._faults_in_transit():  # else each report arrives, and sets the due time itself
            await tx.execute(_RESTORE_DUE, ids=[entry.job for entry in entries])
        await self.accept(tx, arrived)

    async def accept(self, tx: Transaction, entries: Sequence[LogEntry]) -> None:
        """Take reports at once, without the simulated network and its faults."""
        await self._take(tx, batches_of(entries))

    async def hear(self, tx: Transaction, job: int, *, watched: bool) -> None:
        """Note that an external job is alive. Unless it is `watched`, it can never stall."""
        timed = SENDS_HEARTBEATS if watched else (*SENDS_HEARTBEATS, Report.RESCHEDULED)
        await tx.execute(
            f"UPDATE report SET due = :due WHERE id = :job AND state IN {among(timed)}",
            job=job,
            due=tx.now if watched else None,
        )

    async def _in_transit(
        self, tx: Transaction, entries: Sequence[LogEntry]
    ) -> list[tuple[LogEntry, int]]:
        """Each copy of a report that will arrive, and when."""
        if not (faults := self._faults_in_transit()):
            return [(entry, entry.at) for entry in entries]
        query = f"""SELECT id, key FROM job  -- for the keyed random numbers
                    WHERE id IN {IDS} AND id NOT IN (SELECT job FROM external_job) ORDER BY id"""
        keys = dict(map(tuple, await tx.rows(query, ids=[entry.job for entry in entries])))
        copies = []
        for entry in entries:
            if entry.job not in keys:  # an external job: a lost kill would never be sent again
                copies.append((entry, entry.at))
                continue
            rng = self.scenario.rng(child_key(keys[entry.job], entry.step), entry.attempt)
            sent = max(entry.at, tx.now)
            fault = next(iter(striking(faults, sent, rng)), None)
            copies += [(entry, sent + delay) for delay in (fault.deliveries(rng) if fault else [0])]
        return copies

    async def advance(self, tx: Transaction) -> None:
        due = await tx.rows("SELECT line FROM diracx_inbox WHERE due <= :now ORDER BY due, id")
        if due:
            tx.announce(INBOX_READ, await tx.execute("DELETE FROM diracx_inbox WHERE due <= :now"))
            entries = [LogEntry(*json.loads(text)) for (text,) in due]
            await self.accept(
                tx, [entry._replace(status=Report(entry.status)) for entry in entries]
            )

    async def replan(self, tx: Transaction, before: SharedSettings) -> None:
        """Hold or release the reports on their way, now that the outages are not as `before`."""
        earlier = Outages(before.service_calendars(self.name), all_hang=True)
        held_until, outages, dues = earlier.finish(tx.now, 0), self._outages(), []
        query = "SELECT id, due, line FROM diracx_inbox WHERE due > :now ORDER BY due, id"
        for id_, due, line in await tx.rows(query):
            if due == held_until:
                due = max(LogEntry(*json.loads(line)).at, tx.now)
            dues.append((outages.finish(due, 0), id_))
        await tx.execute_many("UPDATE diracx_inbox SET due = ? WHERE id = ?", dues)

    async def silent(self, duration: int) -> list[Row]:
        """The jobs not heard from for `duration`. None during an outage."""
        async with self.call("silent") as tx:
            if self._is_out(tx.now):
                return []
            return await tx.rows(
                f"""SELECT id, attempt, state, step, reason AS minor, due AS heard FROM report
                    WHERE state IN {among(SENDS_HEARTBEATS)} AND due <= :now - :duration
                    ORDER BY state, due, id""",
                duration=duration,
            )

    async def presume_running(self, jobs: Sequence[Row]) -> int:
        """Bring to Running the runs that are in a slot, though their first reports were lost.

        Each job has an `id`, an `attempt` and the time `since` which it is known to have run.
        Returns when to try again, should there be an outage.
        """
        async with self.call("presume_running") as tx:
            if (resumes := self._outages().finish(tx.now, 0)) > tx.now:
                return resumes
            runs = {job: (attempt, since) for job, attempt, since in jobs}
            known: dict[int, CurrentStatus] = {}
            for each, its_jobs in await status_log.statuses(tx, list(runs)):
                known |= dict.fromkeys(its_jobs, each)
            entries = []
            for job, (attempt, since) in runs.items():
                status, step, missing = known.get(job), 0, _TO_RUNNING
                if status and status.attempt >= attempt:
                    if status.attempt > attempt or status.state not in missing[:-1]:
                        continue
                    step, missing = status.step, missing[missing.index(status.state) + 1 :]
                entries += [
                    LogEntry(job, attempt, since, step, each, "Reports missing", None, "Heartbeat")
                    for each in missing
                ]
            await self.accept(tx, entries)
        return NEVER

    async def open_jobs(self) -> list[Row]:
        """The jobs past the queue whose status is not final, and has no report on its way."""
        async with self.call("open_jobs") as tx:
            await tx.execute(_CLEAR_DUE)
            return await tx.rows(
                f"""SELECT id, attempt, state FROM report
                    WHERE state IN {among(REPORT.live)} AND due IS NOT NULL
                      AND id NOT IN (SELECT json_extract(line, '$[0]') FROM diracx_inbox)
                    ORDER BY state, due, id"""
            )

    async def next_silence(self, duration: int) -> int:
        """The first time at which `silent` can find a job."""
        earliest = await self.session.next_due(*SENDS_HEARTBEATS) + duration
        return self._outages().finish(max(earliest, self.session.now), 0)

    async def judge(self, entries: Sequence[LogEntry], heard: dict[tuple[int, int], int]) -> None:
        """Take the stalled job agent's reports, and the time each (job, run) was last heard."""
        failed = [(entry.job, entry.attempt) for entry in entries if entry.status is Report.FAILED]
        async with self.call("judge") as tx:
            await self.accept(tx, entries)
            await tx.execute_many(
                f"""UPDATE report SET due = ?1
                    WHERE id = ?2 AND attempt = ?3 AND state IN {among(SENDS_HEARTBEATS)}
                      AND due != ?1""",
                [(time, *run) for run, time in heard.items()],
            )
            await tx.execute_many(  # a due time marks a failure that submitd has yet to acknowledge
                f"""UPDATE report SET due = ?
                    WHERE id = ? AND attempt = ? AND state = {Report.FAILED}""",
                [(tx.now, *run) for run in failed],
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

    def _outages(self) -> Outages:
        """Senders keep what they cannot deliver, so any outage only delays."""
        return Outages(self.scenario.service_calendars(self.name), all_hang=True)

    def _is_out(self, now: int) -> bool:
        return self._outages().finish(now, 0) > now

    def _faults_in_transit(self) -> list[Calendar]:
        return [each for each in self.scenario.calendars if each.fault.target == REPORTS]

    async def _take(self, tx: Transaction, batches: Sequence[StatusBatch]) -> None:
        await status_log.take(tx, batches, check_run=self.scenario.safeguards.check_report_run)


def withdrawal_entry(withdrawal: Row) -> LogEntry:
    """The report that ends a job run which CRS has withdrawn."""
    job, attempt, at, status, reason = withdrawal[:5]
    return LogEntry(job, attempt, at, FINAL_STEP, Report(status), reason, None, "submitd")
