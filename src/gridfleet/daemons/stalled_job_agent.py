"""StalledJobAgent: finds the jobs that went silent."""

from sqlite3 import Row

from gridfleet.common.settings import Duration, Timeout, setting
from gridfleet.common.states import JOB, REPORT, Job, Report, among
from gridfleet.common.store.transaction import IDS
from gridfleet.common.units import NEVER, SECOND
from gridfleet.core.daemon import Daemon, DaemonSettings, every
from gridfleet.core.jobs import IN_A_SLOT
from gridfleet.services.diracx import INBOX_READ
from gridfleet.services.status_log import FINAL_STEP, LogEntry

SOURCE = "StalledJobAgent"

_WATCHED = f"""
    FROM job CROSS JOIN task ON task.id = job.task
    WHERE job.state IN {among(IN_A_SLOT)} AND job.due IS NOT NULL
      AND NOT json_extract(task.profile, '$.local') AND NOT json_extract(task.profile, '$.external')
"""
_LONG_RUNNING = f"""
    SELECT job.id, attempt, since {_WATCHED} AND since <= :now - :wait
    ORDER BY job.state, job.due, job.id
"""
_NEXT_LONG_RUNNING = f"SELECT min(since) + :wait {_WATCHED} AND since > :looked - :wait"
# A job that was reset is already on the number of its next run.
_ENDED = f"""
    SELECT id, iif(state = {Job.CREATED}, attempt - 1, attempt), since + :wait AS due FROM job
    WHERE id IN {IDS} AND +state IN {among((*JOB.settled, Job.CREATED))}
      AND (due IS NULL OR state = {Job.DONE})
    ORDER BY id
"""


class StalledJobAgentSettings(DaemonSettings):
    interval: Duration = every("1h")
    stalled_after: Timeout = setting("4500s", "Silence after which a job is `Stalled`.")
    failed_after: Duration = setting("11700s", "Silence after which a stalled job is `Failed`.")


class StalledJobAgent(Daemon[StalledJobAgentSettings]):
    """Marks silent jobs `Stalled` and then `Failed`, or `Running` if they are heard again."""

    name = "stalled_job_agent"
    owns = {Report.STALLED: "fail it for its silence"}
    listens = (*REPORT.live, *JOB.settled, *IN_A_SLOT, Job.CREATED, INBOX_READ)
    steps = (
        *("diracx.presume_running", "diracx.silent", "condor.heartbeats", "diracx.judge"),
        "diracx.open_jobs",
    )

    async def cycle(self) -> int:
        diracx, stalled_after = self.grid.diracx, self.settings.stalled_after
        next_look = await self._start_unreported()
        if silent := await diracx.silent(stalled_after):
            runs = [(job["id"], job["attempt"]) for job in silent]
            beats = await self.grid.condor.heartbeats(runs)
            heard = {
                run: max(job["heard"], beats.get(run, job["heard"]))
                for run, job in zip(runs, silent, strict=True)
            }
            entries = map(self._new_status, silent, heard.values())
            await diracx.judge([entry for entry in entries if entry], heard)
        # A stalled job stays due, since its heartbeats can come back at any time.
        due = min(next_look, await self._end_unreported(), await diracx.next_silence(stalled_after))
        return max(due, self.current_time() + SECOND)

    async def _start_unreported(self) -> int:
        """Mark as Running the job runs whose first reports were lost, so that they can stall."""
        wait = self.settings.stalled_after
        if wait >= NEVER:
            return NEVER
        running = await self.read(_LONG_RUNNING, wait=wait)
        ((due,),) = await self.read(_NEXT_LONG_RUNNING, wait=wait, looked=self.current_time())
        again = await self.grid.diracx.presume_running(running) if running else NEVER
        return min(again, NEVER if due is None else due)

    async def _end_unreported(self) -> int:
        """End in DIRAC the jobs that ended long ago in CRS, and whose last reports were lost."""
        status = {job["id"]: Report(job["state"]) for job in await self.grid.diracx.open_jobs()}
        ended = await self.read(_ENDED, ids=list(status), wait=self.settings.failed_after)
        now, entries = self.current_time(), []
        for job, attempt, _ in (row for row in ended if row["due"] <= now):
            can_fail = Report.FAILED in REPORT.targets(status[job])
            final = Report.FAILED if can_fail else Report.KILLED
            entries.append(
                LogEntry(job, attempt, now, FINAL_STEP, final, "No final report", None, SOURCE)
            )
        if entries:
            await self.grid.diracx.judge(entries, {})
        return min((row["due"] for row in ended if row["due"] > now), default=NEVER)

    def _new_status(self, job: Row, heard: int) -> LogEntry | None:
        now, settings = self.current_time(), self.settings
        stalled = job["state"] == Report.STALLED
        step, minor, source = job["step"], job["minor"], SOURCE
        if stalled and now - heard < settings.stalled_after:
            status, source = Report.RUNNING, "Heartbeat"
        elif stalled and now - heard >= settings.failed_after:
            status, step = Report.FAILED, FINAL_STEP
            minor = f"Stalling for more than {settings.failed_after // SECOND} sec"
        elif not stalled and now - heard >= settings.stalled_after:
            status = Report.STALLED
        else:
            return None
        return LogEntry(job["id"], job["attempt"], now, step, status, minor, None, source)
