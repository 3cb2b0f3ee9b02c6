"""The states in CRS of a job that an outside wrapper runs.

Such a job skips the queues, never enters Condor and takes no slot. It waits in SUBMITTED, and
`Matched`, and from then on follows its status in DIRAC.
"""

from collections.abc import Sequence
from sqlite3 import Connection, Row

from gridfleet.common.states import JOB, InputFile, Job, OutputFile, Report
from gridfleet.common.store.transaction import IDS, Transaction, change, ids
from gridfleet.common.units import NEVER
from gridfleet.core import jobs, tasks
from gridfleet.services.diracx import Diracx, withdrawal_entry
from gridfleet.services.status_log import LogEntry

_MATCHER = "Matcher"

_QUEUED = f"""
    SELECT id FROM job WHERE state = {Job.QUEUED} AND due < {NEVER}
      AND EXISTS (SELECT 1 FROM external_job WHERE job = job.id)
    ORDER BY due, id
"""
_WITHDRAWN = """
    SELECT * FROM withdrawal w WHERE EXISTS (SELECT 1 FROM external_job WHERE job = w.job)
    ORDER BY job, attempt
"""

AWAITED = """
    SELECT EXISTS (
        SELECT 1 FROM external_job e CROSS JOIN job ON job.id = e.job WHERE job.due IS NOT NULL
    ) OR EXISTS (SELECT 1 FROM diracx_outbox WHERE NOT sent)
"""
"""Whether the run waits for an outside wrapper or an outside DiracX, and so is not stuck."""

_PAST_THE_PAYLOAD = (Report.COMPLETING, Report.COMPLETED, Report.DONE)


async def register(tx: Transaction, made: list[int], *, watched: bool) -> None:
    await tx.insert("external_job", [{"job": job, "watched": watched} for job in made])


async def hand_out(tx: Transaction, diracx: Diracx, job_ids: list[int]) -> None:
    """Bring new or queued jobs to where a wrapper can take them."""
    await _await_wrapper(tx, job_ids)
    entries = []
    for job in await tx.rows(f"SELECT * FROM job WHERE id IN {IDS} ORDER BY id", ids=job_ids):
        run = job["id"], job["attempt"], tx.now
        entries += [
            jobs.first_report(job, Job.QUEUED),
            LogEntry(*run, 1, Report.WAITING, "Pilot Agent Submission", None, _MATCHER),
            LogEntry(*run, 2, Report.MATCHED, "Assigned", None, _MATCHER),
        ]
    await diracx.accept(tx, entries)


def need_catching_up(db: Connection) -> bool:
    """Whether `catch_up` has anything to do."""
    return bool(db.execute(f"SELECT EXISTS ({_QUEUED}) OR EXISTS ({_WITHDRAWN})").fetchone()[0])


async def catch_up(tx: Transaction, diracx: Diracx) -> None:
    """Do for these jobs what submitd has not done yet. There may be no fleet to do it."""
    withdrawn = await tx.rows(_WITHDRAWN)
    await diracx.accept(tx, list(map(withdrawal_entry, withdrawn)))
    await tx.execute_many(
        "DELETE FROM withdrawal WHERE job = ? AND attempt = ?", [row[:2] for row in withdrawn]
    )
    if queued := await tx.rows(_QUEUED):
        await hand_out(tx, diracx, ids(queued))


async def follow(tx: Transaction, job: Row, accepted: Sequence[LogEntry]) -> None:
    """Move a job as far as these reports say. Only the last can end it: `Failed` is revocable."""
    statuses, last = {entry.status for entry in accepted}, accepted[-1]
    if last.attempt > job["attempt"]:
        job = await _reopen(tx, job)
        await _await_wrapper(tx, [job["id"]])
    exporting = not statuses.isdisjoint(_PAST_THE_PAYLOAD)
    if exporting or Report.RUNNING in statuses:
        await _start(tx, job)
    if exporting and await tx.move(Job.RUNNING, Job.EXPORTING, [job["id"]]):
        await tx.move(OutputFile.NULL, OutputFile.FOUND, [job["id"]], by="job")
        await tx.move(OutputFile.FOUND, OutputFile.EXPORTING, [job["id"]], by="job")
    if last.status is Report.DONE:
        removable = (await tasks.of(tx, [job]))[job["task"]].profile.auto_remove
        await tx.move(OutputFile.EXPORTING, OutputFile.DONE, [job["id"]], by="job")
        done = change(job, exit_code=0, removed=removable)
        await jobs.end(tx, (Job.EXPORTING,), Job.DONE, [done])
    elif last.status in (Report.FAILED, Report.KILLED):
        target = Job.ERROR if last.status is Report.FAILED else Job.KILLED
        await jobs.end(tx, jobs.IN_CONDOR, target, [change(job, reason=last.minor)])


async def run_again(tx: Transaction, diracx: Diracx, job: Row, *, reset: bool) -> None:
    """Start a job's next run at once: unlike DIRAC, DiracX has no delay before it."""
    why = change(job, reason="rescheduled from outside")
    if reset or job["state"] in JOB.settled:
        await jobs.end(tx, jobs.IN_CONDOR, Job.HELD, [why])
        await _reopen(tx, job)
    elif job["state"] != Job.CREATED:
        await tx.move(Job.SUBMITTED, Job.IMPORTING, [job["id"]])
        await jobs.end(tx, jobs.IN_A_SLOT, Job.RETRY, [why])
        await tx.move(Job.RETRY, Job.QUEUED, [job["id"]], next_attempt=True)
        await jobs.rewind_files(tx, [job["id"]])
    await hand_out(tx, diracx, [job["id"]])


async def _reopen(tx: Transaction, job: Row) -> Row:
    query = "SELECT * FROM job WHERE id = :id"
    (stopped,) = await tx.rows(query, id=job["id"])
    if stopped["state"] != Job.CREATED:
        await jobs.reset(tx, stopped)
    return (await tx.rows(query, id=job["id"]))[0]


async def _await_wrapper(tx: Transaction, job_ids: list[int]) -> None:
    await tx.move(Job.CREATED, Job.QUEUED, job_ids)
    await tx.move(Job.QUEUED, Job.SUBMITTED, job_ids, due=NEVER, reason="awaits an outside wrapper")


async def _start(tx: Transaction, job: Row) -> None:
    if await tx.move(Job.SUBMITTED, Job.IMPORTING, [job["id"]]):
        await tx.move(InputFile.NULL, InputFile.IMPORTING, [job["id"]], by="job")
        await tx.move(InputFile.IMPORTING, InputFile.DONE, [job["id"]], by="job")
        await tx.move(Job.IMPORTING, Job.RUNNING, [job["id"]])
