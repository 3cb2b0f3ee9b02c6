"""What a client of DiracX does to jobs: report on them, send heartbeats, and reschedule them.

Outside reports carry wall-clock times, which mean nothing on the simulated clock. So they are
ordered among themselves by those times, and enter the log at the simulated time at which they came.
"""

import json
import math
from collections import deque
from collections.abc import Iterator, Sequence
from sqlite3 import Row
from typing import NamedTuple

from gridfleet.common.errors import BadInput
from gridfleet.common.states import REPORT, Job, Report
from gridfleet.common.store.transaction import IDS, Transaction, ids
from gridfleet.core import external_jobs, jobs
from gridfleet.services.diracx import Diracx, withdrawal_entry
from gridfleet.services.status_log import FINAL_STEP, LogEntry

FORCE = "(force)"
"""The source of the log entries for the statuses that a forced report skipped."""

_FIRST_STEP = 10
_FINAL = tuple(status.label for status in (*REPORT.settled, Report.COMPLETED))
_NOT_EXTERNAL = "the fleet's own wrapper runs this job; from outside it can only be Killed"

_JOBS = f"""
    SELECT job.*, r.state AS status, r.attempt AS run, r.step, r.reason AS minor, r.application,
           e.job IS NOT NULL AS external, e.watched, e.killed, e.watermark, e.started, e.ended
    FROM report r CROSS JOIN job ON job.id = r.id LEFT JOIN external_job e ON e.job = r.id
    WHERE r.id IN {IDS}
    ORDER BY r.id
"""
_TIMES = """
    UPDATE external_job
    SET watermark = coalesce(:watermark, watermark), heard = coalesce(:heard, heard),
        started = coalesce(:started, started), ended = coalesce(:ended, ended),
        updated = coalesce(:updated, updated)
    WHERE job = :job
"""


_UNMODELLED = {
    "Submitting": (),
    "Checking": (Report.RECEIVED,),
    "Staging": (Report.RECEIVED,),
    "Deleted": (Report.RECEIVED, Report.WAITING, Report.RESCHEDULED, *REPORT.settled),
}
"""DiracX's other statuses, each with those from which it is legal."""

STATUSES = (*(status.label for status in Report), *_UNMODELLED)


class StatusUpdate(NamedTuple):
    """A report as it came from outside. What it leaves out keeps its value."""

    stamp: int
    """The sender's wall clock, in microseconds since 1970."""
    status: str | None
    minor: str | None
    application: str | None
    source: str
    forced: bool = False

    @property
    def content(self) -> str:
        return json.dumps(self[1:])


class StatusDecision(NamedTuple):
    update: StatusUpdate
    status: Report
    """The job's, afterwards."""
    late: bool = False
    illegal: bool = False
    through: tuple[Report, ...] = ()
    """The statuses that a forced report skipped. History has legal moves only."""


def decide_all(
    status: Report, watermark: float, reports: Sequence[StatusUpdate]
) -> Iterator[StatusDecision]:
    """Apply DiracX's rules. Raises BadInput for a move that DiracX makes and gridfleet cannot."""
    for update in sorted(reports, key=lambda update: update.stamp):
        if update.stamp < watermark:
            yield StatusDecision(update, status, late=True)
            continue
        if status is Report.STALLED:
            status = Report.RUNNING  # any report shows that it is alive
        decision = _decide(status, update)
        status = decision.status
        yield decision


def _decide(status: Report, update: StatusUpdate) -> StatusDecision:
    if update.status in _UNMODELLED:
        if update.forced or status in _UNMODELLED[update.status]:
            raise BadInput(f"gridfleet has no status {update.status}")
        return StatusDecision(update, status, illegal=True)
    target = Report.labelled(update.status) if update.status else status
    if target is status or _is_legal(status, target):
        return StatusDecision(update, target)
    if update.forced:
        return StatusDecision(update, target, through=_between(status, target))
    return StatusDecision(update, status, illegal=True)


def _is_legal(source: Report, target: Report) -> bool:
    """DIRAC's own table lacks one move that the simulated wrapper makes."""
    simulated_only = (source, target) == (Report.COMPLETING, Report.RESCHEDULED)
    return target in REPORT.targets(source) and not simulated_only


def _between(source: Report, target: Report) -> tuple[Report, ...]:
    paths = deque[tuple[Report, ...]]([(source,)])
    while paths:
        path = paths.popleft()
        if target in REPORT.targets(path[-1]):
            return path[1:]
        paths += [(*path, Report(step)) for step in REPORT.targets(path[-1]) if step not in path]
    raise BadInput(f"gridfleet cannot force a job from {source.label} to {target.label}")


class UpdatedFields(NamedTuple):
    """What a batch of reports wrote; None for what it left alone."""

    status: Report | None = None
    minor: str | None = None
    application: str | None = None
    heard: int | None = None
    started: int | None = None
    ended: int | None = None
    updated: int | None = None


class JobStatusApi:
    """Serves one transaction. A method that raises BadInput has changed nothing."""

    def __init__(self, tx: Transaction, diracx: Diracx, wall: int) -> None:
        """`wall` is the server's wall clock, in microseconds since 1970."""
        self._tx = tx
        self._diracx = diracx
        self.wall = wall

    async def find(self, numbers: Sequence[int]) -> dict[int, Row]:
        """Those of the jobs that DIRAC has heard of, as the other methods take them."""
        await external_jobs.catch_up(self._tx, self._diracx)
        return {job["id"]: job for job in await self._tx.rows(_JOBS, ids=list(numbers))}

    async def set_status(self, job: Row, reports: Sequence[StatusUpdate]) -> UpdatedFields:
        if not reports:
            return UpdatedFields()
        if not job["external"]:
            return await self._kill(job, max(reports, key=lambda update: update.stamp))
        query = f"SELECT stamp, content FROM external_report WHERE job = :job AND stamp IN {IDS}"
        rows = await self._tx.rows(query, job=job["id"], ids=[update.stamp for update in reports])
        known, watermark = set(map(tuple, rows)), _watermark(job)
        unseen = [update for update in reports if (update.stamp, update.content) not in known]
        decisions = list(decide_all(Report(job["status"]), watermark, unseen))
        await self._record(job, decisions, from_client=True)
        written = self._summarise(job, decisions, reports)
        if decisions:
            applied = [each.update.stamp for each in decisions if not each.late]
            times = {"watermark": max(applied, default=None), **written._asdict()}
            await self._tx.execute(_TIMES, job=job["id"], **times)
        return written

    async def heartbeat(self, job: Row) -> None:
        if job["status"] in (Report.MATCHED, Report.STALLED) and not _is_over(job):
            update = StatusUpdate(self.wall, Report.RUNNING.label, None, None, "Heartbeat")
            await self._record(job, [StatusDecision(update, Report.RUNNING)], from_client=False)
            await self._set(job, updated=self.wall, started=job["started"] or self.wall)
        await self._diracx.hear(self._tx, job["id"], watched=job["watched"])
        await self._set(job, heard=self.wall)

    async def kill_orders(self, numbers: Sequence[int]) -> list[int]:
        """The jobs whose wrappers are to kill their payloads. Each is told once."""
        killed = [
            job
            for job in (await self.find(numbers)).values()
            if (job["status"] == Report.KILLED or job["state"] == Job.KILLED)
            and job["killed"] != job["run"]
        ]
        await self._tx.execute_many(
            "UPDATE external_job SET killed = ? WHERE job = ?",
            [(job["run"], job["id"]) for job in killed],
        )
        return ids(killed)

    async def reschedule(self, job: Row, limit: int, *, reset: bool) -> int | None:
        """Returns the job's new count of reschedules; None if it had none left, and is failed."""
        if job["error"] or job["state"] == Job.DONE:
            raise BadInput(f"gridfleet cannot run again a job that is {job['error'] or 'Done'}")
        count = 0 if reset else job["reschedules"] + 1
        if count > limit:
            if job["external"] and not _is_over(job):
                why = "Maximum of reschedulings reached"
                update = StatusUpdate(
                    self.wall, Report.FAILED.label, why, "Unknown", "Unknown", forced=True
                )
                decisions = list(decide_all(Report(job["status"]), -math.inf, [update]))
                await self._record(job, decisions, from_client=False)
                await self._set(job, updated=self.wall, ended=job["ended"] or self.wall)
            return None
        if job["external"]:
            await external_jobs.run_again(self._tx, self._diracx, job, reset=reset)
            await self._set(job, updated=self.wall, rescheduled=self.wall)
        else:
            await self._resubmit(job)
        statement = "UPDATE job SET reschedules = :count WHERE id = :id"
        await self._tx.execute(statement, count=count, id=job["id"])
        return int(count)

    async def _kill(self, job: Row, update: StatusUpdate) -> UpdatedFields:
        if update.status != Report.KILLED.label:
            raise BadInput(_NOT_EXTERNAL)
        if job["state"] != Job.KILLED:
            await jobs.kill(self._tx, job)
        await self._report_withdrawals(job)
        (killed,) = await self._tx.rows(_JOBS, ids=[job["id"]])
        return UpdatedFields(Report(killed["status"]), killed["minor"])

    async def _resubmit(self, job: Row) -> None:
        tx, query = self._tx, "SELECT * FROM job WHERE id = :id"
        await jobs.reset(tx, job)
        await jobs.submit(tx, *await tx.rows(query, id=job["id"]))
        await self._report_withdrawals(job)
        (queued,) = await tx.rows(query, id=job["id"])
        await self._diracx.accept(tx, [jobs.first_report(queued, Job.QUEUED)])

    async def _report_withdrawals(self, job: Row) -> None:
        """Report now, so that the client reads what it wrote. submitd's report is then a resend."""
        rows = await self._tx.rows(
            "SELECT * FROM withdrawal WHERE job = :job ORDER BY attempt", job=job["id"]
        )
        await self._diracx.accept(self._tx, list(map(withdrawal_entry, rows)))

    async def _record(
        self, job: Row, decisions: Sequence[StatusDecision], *, from_client: bool
    ) -> None:
        """Write decisions to the log, and move the job as they say."""
        tx, entries, origins = self._tx, [], []
        run, step, minor = job["run"], max(job["step"], _FIRST_STEP - 1), job["minor"]
        query = "SELECT min(0, coalesce(min(step), 0)) FROM external_report WHERE job = :job"
        late_step = await tx.value(query, job=job["id"]) if any(r.late for r in decisions) else 0
        for update, status, late, illegal, through in decisions:
            if late:
                late_step -= 1
                reported = REPORT.find(update.status or "") or status
                entry = LogEntry(
                    *(job["id"], job["run"], tx.now, late_step, Report(reported)),
                    *(update.minor or job["minor"], update.application, update.source),
                )
                entries.append(entry)
            else:
                minor, source = update.minor or minor, update.source
                if illegal:
                    source += "(SM)"  # as DiracX marks what its state machine refused
                for each in (*through, status):
                    # CRS has ended a job that failed, so what goes on from there is a new run.
                    if job["state"] == Job.ERROR and each in (Report.RECEIVED, Report.WAITING):
                        run = job["run"] + 1
                    step += 1
                    entry = LogEntry(job["id"], run, tx.now, step, each, minor, None, FORCE)
                    entries.append(entry)
                entry = entries[-1] = entry._replace(
                    application=update.application or None, source=source
                )
            origin = {"attempt": entry.attempt, "step": entry.step, "status": entry.status}
            content = update.content if from_client else None
            origins.append(origin | {"job": job["id"], "stamp": update.stamp, "content": content})
        await self._diracx.accept(tx, entries)
        await tx.insert("external_report", origins)
        if accepted := [entry for entry in entries if entry.step > 0]:
            await self._diracx.hear(tx, job["id"], watched=job["watched"])
            await external_jobs.follow(tx, job, accepted)

    def _summarise(
        self, job: Row, decisions: Sequence[StatusDecision], reports: Sequence[StatusUpdate]
    ) -> UpdatedFields:
        """A resend is answered as it was the first time, as far as that is still true."""
        unseen = [each.update for each in decisions]
        status = decisions[-1].status if decisions else Report(job["status"])
        newest = sorted(reports, key=lambda update: update.stamp, reverse=True)
        timely = [update for update in newest if update.stamp >= _watermark(job)]
        beats = [s.stamp for s in unseen if s.source.startswith("Job") or s.source == "Heartbeat"]
        starts = [update.stamp for update in unseen if update.status == Report.RUNNING.label]
        ends = [update.stamp for update in unseen if update.status in _FINAL]
        return UpdatedFields(
            status if timely else None,
            next((update.minor for update in timely if update.minor), None),
            next((update.application for update in timely if update.application), None),
            heard=max(beats, default=None),
            started=min(starts, default=None) if job["started"] is None else None,
            ended=min(ends, default=None) if job["ended"] is None else None,
            updated=self.wall if any(not each.late for each in decisions) else None,
        )

    async def _set(self, job: Row, **columns: int | None) -> None:
        assignments = ", ".join(f"{name} = :{name}" for name in columns)
        statement = f"UPDATE external_job SET {assignments} WHERE job = :job"
        await self._tx.execute(statement, job=job["id"], **columns)


def _is_over(job: Row) -> bool:
    """The fleet has ended this run, or moved on from it, whatever its wrapper reports later."""
    ended = job["step"] >= FINAL_STEP or job["run"] != job["attempt"] or job["error"]
    return bool(ended or job["state"] == Job.KILLED)


def _watermark(job: Row) -> float:
    """A report with an earlier stamp than this is late."""
    if _is_over(job):
        return math.inf
    return -math.inf if job["watermark"] is None else int(job["watermark"])
