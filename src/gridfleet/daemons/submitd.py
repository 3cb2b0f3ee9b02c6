"""submitd: takes jobs from their queues to Condor, and keeps CRS in step with what Condor does."""

from collections import defaultdict
from functools import partial
from sqlite3 import Row
from typing import Annotated, NamedTuple

from pydantic import Field

from gridfleet.common.settings import Positive, Weight, setting
from gridfleet.common.states import JOB, InputFile, Job, Report
from gridfleet.common.store.transaction import Transaction, ids
from gridfleet.common.units import NEVER, SECOND
from gridfleet.core import external_jobs, jobs, staging, tasks
from gridfleet.core.daemon import Daemon, DaemonSettings
from gridfleet.core.queue_shares import HEAD_OF_QUEUE, JobTally
from gridfleet.services import condor, hpss
from gridfleet.services.condor import JobRun, JobSubmission
from gridfleet.services.diracx import withdrawal_entry
from gridfleet.services.job_run import Interruption
from gridfleet.services.service import CallFailed
from gridfleet.services.status_log import LogEntry

# A job's next run waits until its last one is out of Condor.
_DUE = """
    SELECT id, attempt, since, task, name, key, node, pool, events, avoid FROM job
    WHERE state = {} AND due <= :now AND NOT EXISTS (SELECT 1 FROM withdrawal WHERE job = job.id)
    ORDER BY due, id
"""
_TO_QUEUE = f"""
    SELECT id, state FROM job WHERE state IN ({Job.CREATED}, {Job.RETRY}) AND due <= :now
    ORDER BY state, due, id
"""
_WITHDRAWALS = """
    SELECT w.*, json_extract(task.profile, '$.local') AS local
    FROM withdrawal w CROSS JOIN job ON job.id = w.job CROSS JOIN task ON task.id = job.task
    ORDER BY w.job, w.attempt
"""
_LOSSES = {
    Interruption.HELD: (Job.HELD, "held by Condor"),
    Interruption.VANISHED: (Job.ERROR, "Condor (10): the job vanished"),
    Interruption.OUTAGE: (Job.ERROR, "Condor (10): outage at {site}"),
    Interruption.IDLE_TOO_LONG: (Job.ERROR, "Condor (10): idle for too long, exit code {code}"),
    Interruption.RAN_TOO_LONG: (Job.ERROR, "Condor (10): ran for too long, exit code {code}"),
}

Percentage = Annotated[Weight, Field(gt=0, le=100)]


class JobEnd(NamedTuple):
    state: Job
    reason: str
    exit_code: int | None = None


class SubmitdSettings(DaemonSettings):
    q_empty: Percentage = setting(80, "Idle and staging jobs on an empty farm, in % of its slots.")
    q_full: Percentage = setting(4, "Idle and staging jobs on a full farm, in % of its slots.")
    max_stage_requests: Positive = setting(3, "A file whose requests are all lost is an `ERROR`.")


class Submitd(Daemon[SubmitdSettings]):
    """Queue shares, queue scaling, tape staging and submission; reconciles CRS with Condor."""

    name = "submitd"
    owns = {
        Job.CREATED: "queue it",
        Job.QUEUED: "admit it",
        Job.STAGING: "ask HPSS for its input, or hear the answer",
        Job.SUBMITTED: "hand it to Condor",
        Job.RETRY: "queue it again",
        Report.RECEIVED: "report that it waits",
        Report.RESCHEDULED: "report its next run",
    }
    listens = (
        *(state for state in Job if state not in (Job.RUNNING, Job.EXPORTING)),
        *(InputFile.UNKNOWN, Report.FAILED, hpss.PROGRESS, condor.LOST),
    )
    steps = (
        *("condor.losses", "diracx.given_up", "reconcile", "condor.acknowledge_losses"),
        *("diracx.acknowledge", "request again", "hpss.news", "staged", "hpss.acknowledge"),
        *("condor.remove", "diracx.report", "withdrawn", "queue", "read queued", "record queued"),
        *("admit", "hpss.stage", "requested"),
        *("read submitted", "condor.submit", "record submitted"),
    )

    async def cycle(self) -> int:
        await self._reconcile()
        await self._follow_staging()
        withdrawn = await self._withdraw()
        await self.batch("queue", Job, _TO_QUEUE, _queue)
        await self._hand_over(Job.QUEUED)
        async with self.transaction("admit") as tx:
            await tx.batch(JOB, await self._admissible(tx), staging.begin)
            await _remove_finished(tx)
        await self._request_staging()
        await self._hand_over(Job.SUBMITTED)
        return await self.next_due(Job.RETRY) if withdrawn else self.current_time() + SECOND

    async def _reconcile(self) -> None:
        """End the jobs whose runs Condor has lost, or DIRAC has given up on."""
        lost, silent = await self.grid.condor.losses(), await self.grid.diracx.given_up()
        ends = {_run(job): JobEnd(Job.ERROR, job["reason"]) for job in silent}
        ends |= {_run(run): loss(run["cut"], run["site"], run["exit_code"]) for run in lost}
        if ends:
            job_ids = [job for job, _ in ends]
            await self.batch("reconcile", Job, jobs.BY_ID, partial(_end, ends), ids=job_ids)
            await self.grid.condor.acknowledge_losses(list(map(_run, lost)))
            await self.grid.diracx.acknowledge(silent)

    async def _request_staging(self) -> None:
        if files := await self.read(jobs.STAGE_REQUESTS):
            await self.grid.hpss.stage(files)
            async with self.transaction("requested") as tx:
                await staging.mark_requested(tx, files)

    async def _follow_staging(self) -> None:
        again = partial(staging.request_again, self.settings.max_stage_requests)
        await self.batch("request again", InputFile, staging.LOST, again)
        if results := await self.grid.hpss.news():
            record, files = partial(staging.record, results), [each.file for each in results]
            await self.batch("staged", InputFile, staging.AWAITED, record, ids=files)
            await self.grid.hpss.acknowledge(results)

    async def _withdraw(self) -> bool:
        """End in DIRAC and in Condor the runs that CRS has ended. False if Condor failed."""
        if withdrawals := await self.read(_WITHDRAWALS):
            await self.grid.diracx.report(
                [withdrawal_entry(w) for w in withdrawals if not w["local"]]
            )
            runs = list(map(_run, withdrawals))
            try:
                await self.grid.condor.remove(runs)
            except CallFailed:
                return False
            async with self.transaction("withdrawn") as tx:
                await tx.execute_many("DELETE FROM withdrawal WHERE job = ? AND attempt = ?", runs)
        return True

    async def _hand_over(self, state: Job) -> None:
        """Tell DIRAC of the jobs that have entered a state, and give Condor the SUBMITTED ones."""
        runs: list[JobRun] = []
        entries: list[LogEntry] = []
        submissions: list[JobSubmission] = []

        async def prepare(tx: Transaction, due: list[Row]) -> None:
            task_of = await tasks.of(tx, due)
            if external := [job["id"] for job in due if task_of[job["task"]].profile.external]:
                await external_jobs.hand_out(tx, self.grid.diracx, external)
                due = [job for job in due if not task_of[job["task"]].profile.external]
            reported = [job for job in due if not task_of[job["task"]].profile.local]
            if state is Job.SUBMITTED:
                submissions.extend(await jobs.submissions(tx, self.scenario, due))
            entries.extend(jobs.first_report(job, state) for job in reported)
            runs.extend((job["id"], job["attempt"]) for job in due)

        step = state.label.lower()
        if not await self.batch(f"read {step}", Job, _DUE.format(state), prepare):
            return
        await self.grid.diracx.report(entries)
        if submissions:
            await self.grid.condor.submit(submissions)
        async with self.transaction(f"record {step}") as tx:
            await tx.execute_many(
                f"""UPDATE job SET due = {NEVER}
                    WHERE id = ? AND attempt = ? AND state = {state} AND error IS NULL""",
                runs,
            )

    async def _admissible(self, tx: Transaction) -> list[Row]:
        """The queued jobs that may go on."""
        scaling = self.settings.q_empty, self.settings.q_full
        tally, admitted = JobTally(await tx.rows(JobTally.QUERY), self.scenario, *scaling), []
        for pool in tally.backlog:
            sites = await tasks.sites_of(tx, pool)
            for queue, count in tally.places(pool, sites).items():
                admitted += await tx.rows(HEAD_OF_QUEUE, pool=pool, queue=queue, count=count)
        return admitted


def loss(cut: Interruption, site: str | None, exit_code: int | None) -> JobEnd:
    """What becomes of a job whose run Condor has cut short."""
    state, reason = _LOSSES[cut]
    return JobEnd(state, reason.format(site=site, code=exit_code), exit_code)


def _run(row: Row) -> JobRun:
    return row["job"], row["attempt"]


async def _queue(tx: Transaction, due: list[Row]) -> None:
    again = [job["id"] for job in due if job["state"] == Job.RETRY]
    await tx.move(Job.CREATED, Job.QUEUED, ids(due))
    await tx.move(Job.RETRY, Job.QUEUED, again, next_attempt=True, site=None, exit_code=None)
    await jobs.rewind_files(tx, again)


async def _remove_finished(tx: Transaction) -> None:
    """The wrapper leaves a due time on a finished job that is to be removed."""
    await tx.execute(
        f"UPDATE job SET removed = 1, due = NULL WHERE state = {Job.DONE} AND due <= :now"
    )


async def _end(ends: dict[JobRun, JobEnd], tx: Transaction, rows: list[Row]) -> None:
    ended = defaultdict(list)
    for job in rows:
        if job["state"] in jobs.IN_CONDOR and (end := ends.get((job["id"], job["attempt"]))):
            ended[end.state, end.exit_code].append((job, end.reason))
    for (state, exit_code), jobs_and_reasons in ended.items():
        await jobs.abandon(tx, state, jobs_and_reasons, exit_code)
