"""What a client of DiracX does to jobs: report on them, send heartbeats, and reschedule them.

Outside reports bear wall-clock times, which mean nothing on the simulated clock. So they are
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
from gridfleet.services.diracx import Diracx, verdict
from gridfleet.services.status_log import VERDICT, LogEntry

FORCE = "(force)"
"""The source of the lines for the statuses that a forced report skipped."""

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
    said: StatusUpdate
    status: Report
    """The job's, afterwards."""
    late: bool = False
    illegal: bool = False
    through: tuple[Report, ...] = ()
    """The statuses that a forced report skipped. History has legal moves only."""


def judge(
    status: Report, watermark: float, reports: Sequence[StatusUpdate]
) -> Iterator[StatusDecision]:
    """Raises BadInput for a move that DiracX would make and gridfleet cannot."""
    for said in sorted(reports, key=lambda said: said.stamp):
        if said.stamp < watermark:
            yield StatusDecision(said, status, late=True)
            continue
        if status is Report.STALLED:
            status = Report.RUNNING  # since it speaks
        ruling = _rule(status, said)
        status = ruling.status
        yield ruling


def _rule(status: Report, said: StatusUpdate) -> StatusDecision:
    if said.status in _UNMODELLED:
        if said.forced or status in _UNMODELLED[said.status]:
            raise BadInput(f"gridfleet has no status {said.status}")
        return StatusDecision(said, status, illegal=True)
    target = Report.labelled(said.status) if said.status else status
    if target is status or _is_legal(status, target):
        return StatusDecision(said, target)
    if said.forced:
        return StatusDecision(said, target, through=_between(status, target))
    return StatusDecision(said, status, illegal=True)


def _is_legal(source: Report, target: Report) -> bool:
    """DIRAC's own table lacks one move that the simulated wrapper makes."""
    ours_alone = (source, target) == (Report.COMPLETING, Report.RESCHEDULED)
    return target in REPORT.targets(source) and not ours_alone


def _between(source: Report, target: Report) -> tuple[Report, ...]:
    ways = deque[tuple[Report, ...]]([(source,)])
    while ways:
        way = ways.popleft()
        if target in REPORT.targets(way[-1]):
            return way[1:]
        ways += [(*way, Report(step)) for step in REPORT.targets(way[-1]) if step not in way]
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
            return await self._kill(job, max(reports, key=lambda said: said.stamp))
        query = f"SELECT stamp, content FROM external_report WHERE job = :job AND stamp IN {IDS}"
        rows = await self._tx.rows(query, job=job["id"], ids=[said.stamp for said in reports])
        known, watermark = set(map(tuple, rows)), _watermark(job)
        news = [said for said in reports if (said.stamp, said.content) not in known]
        rulings = list(judge(Report(job["status"]), watermark, news))
        await self._enter(job, rulings, from_client=True)
        written = self._summarise(job, rulings, reports)
        if rulings:
            applied = [each.said.stamp for each in rulings if not each.late]
            times = {"watermark": max(applied, default=None), **written._asdict()}
            await self._tx.execute(_TIMES, job=job["id"], **times)
        return written

    async def heartbeat(self, job: Row) -> None:
        if job["status"] in (Report.MATCHED, Report.STALLED) and not _is_over(job):
            said = StatusUpdate(self.wall, Report.RUNNING.label, None, None, "Heartbeat")
            await self._enter(job, [StatusDecision(said, Report.RUNNING)], from_client=False)
            await self._set(job, updated=self.wall, started=job["started"] or self.wall)
        await self._diracx.hear(self._tx, job["id"], watched=job["watched"])
        await self._set(job, heard=self.wall)

    async def kill_orders(self, numbers: Sequence[int]) -> list[int]:
        """The jobs whose wrappers are to kill their payloads. Each is told once."""
        doomed = [
            job
            for job in (await self.find(numbers)).values()
            if (job["status"] == Report.KILLED or job["state"] == Job.KILLED)
            and job["killed"] != job["run"]
        ]
        await self._tx.execute_many(
            "UPDATE external_job SET killed = ? WHERE job = ?",
            [(job["run"], job["id"]) for job in doomed],
        )
        return ids(doomed)

    async def reschedule(self, job: Row, limit: int, *, reset: bool) -> int | None:
        """Returns the job's new count of reschedules; None if it had none left, and is failed."""
        if job["error"] or job["state"] == Job.DONE:
            raise BadInput(f"gridfleet cannot run again a job that is {job['error'] or 'Done'}")
        count = 0 if reset else job["reschedules"] + 1
        if count > limit:
            if job["external"] and not _is_over(job):
                why = "Maximum of reschedulings reached"
                said = StatusUpdate(
                    self.wall, Report.FAILED.label, why, "Unknown", "Unknown", forced=True
                )
                rulings = list(judge(Report(job["status"]), -math.inf, [said]))
                await self._enter(job, rulings, from_client=False)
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

    async def _kill(self, job: Row, said: StatusUpdate) -> UpdatedFields:
        if said.status != Report.KILLED.label:
            raise BadInput(_NOT_EXTERNAL)
        if job["state"] != Job.KILLED:
            await jobs.kill(self._tx, job)
        await self._tell_withdrawals(job)
        (killed,) = await self._tx.rows(_JOBS, ids=[job["id"]])
        return UpdatedFields(Report(killed["status"]), killed["minor"])

    async def _resubmit(self, job: Row) -> None:
        tx, query = self._tx, "SELECT * FROM job WHERE id = :id"
        await jobs.reset(tx, job)
        await jobs.submit(tx, *await tx.rows(query, id=job["id"]))
        await self._tell_withdrawals(job)
        (queued,) = await tx.rows(query, id=job["id"])
        await self._diracx.accept(tx, [jobs.first_report(queued, Job.QUEUED)])

    async def _tell_withdrawals(self, job: Row) -> None:
        """A client expects to read what it wrote. When submitd says the same, it is a resend."""
        rows = await self._tx.rows(
            "SELECT * FROM withdrawal WHERE job = :job ORDER BY attempt", job=job["id"]
        )
        await self._diracx.accept(self._tx, list(map(verdict, rows)))

    async def _enter(
        self, job: Row, rulings: Sequence[StatusDecision], *, from_client: bool
    ) -> None:
        """Put rulings into the log, and let the job follow them."""
        tx, lines, origins = self._tx, [], []
        run, step, minor = job["run"], max(job["step"], _FIRST_STEP - 1), job["minor"]
        query = "SELECT min(0, coalesce(min(step), 0)) FROM external_report WHERE job = :job"
        late_step = await tx.value(query, job=job["id"]) if any(r.late for r in rulings) else 0
        for said, status, late, illegal, through in rulings:
            if late:
                late_step -= 1
                told = REPORT.find(said.status or "") or status
                line = LogEntry(
                    *(job["id"], job["run"], tx.now, late_step, Report(told)),
                    *(said.minor or job["minor"], said.application, said.source),
                )
                lines.append(line)
            else:
                minor, source = said.minor or minor, said.source + "(SM)" * illegal
                for each in (*through, status):
                    # CRS has ended a job that failed, so what goes on from there is a new run.
                    if job["state"] == Job.ERROR and each in (Report.RECEIVED, Report.WAITING):
                        run = job["run"] + 1
                    step += 1
                    line = LogEntry(job["id"], run, tx.now, step, each, minor, None, FORCE)
                    lines.append(line)
                line = lines[-1] = line._replace(
                    application=said.application or None, source=source
                )
            origin = {"attempt": line.attempt, "step": line.step, "status": line.status}
            content = said.content if from_client else None
            origins.append(origin | {"job": job["id"], "stamp": said.stamp, "content": content})
        await self._diracx.accept(tx, lines)
        await tx.insert("external_report", origins)
        if accepted := [line for line in lines if line.step > 0]:
            await self._diracx.hear(tx, job["id"], watched=job["watched"])
            await external_jobs.follow(tx, job, accepted)

    def _summarise(
        self, job: Row, rulings: Sequence[StatusDecision], reports: Sequence[StatusUpdate]
    ) -> UpdatedFields:
        """A resend is answered as it was the first time, as far as that is still true."""
        news = [each.said for each in rulings]
        status = rulings[-1].status if rulings else Report(job["status"])
        newest = sorted(reports, key=lambda said: said.stamp, reverse=True)
        timely = [said for said in newest if said.stamp >= _watermark(job)]
        beats = [s.stamp for s in news if s.source.startswith("Job") or s.source == "Heartbeat"]
        starts = [said.stamp for said in news if said.status == Report.RUNNING.label]
        ends = [said.stamp for said in news if said.status in _FINAL]
        return UpdatedFields(
            status if timely else None,
            next((said.minor for said in timely if said.minor), None),
            next((said.application for said in timely if said.application), None),
            heard=max(beats, default=None),
            started=min(starts, default=None) if job["started"] is None else None,
            ended=min(ends, default=None) if job["ended"] is None else None,
            updated=self.wall if any(not each.late for each in rulings) else None,
        )

    async def _set(self, job: Row, **columns: int | None) -> None:
        assignments = ", ".join(f"{name} = :{name}" for name in columns)
        statement = f"UPDATE external_job SET {assignments} WHERE job = :job"
        await self._tx.execute(statement, job=job["id"], **columns)


def _is_over(job: Row) -> bool:
    """The fleet has ended this run, or moved on from it, whatever its wrapper has yet to say."""
    ended = job["step"] >= VERDICT or job["run"] != job["attempt"] or job["error"]
    return bool(ended or job["state"] == Job.KILLED)


def _watermark(job: Row) -> float:
    if _is_over(job):
        return math.inf
    return -math.inf if job["watermark"] is None else int(job["watermark"])
