"""Staging input from HPSS: a job takes no slot until its tape input is in the cache."""

from sqlite3 import Row

from gridfleet.common.states import InputFile, Job
from gridfleet.common.store.transaction import IDS, Transaction, change, ids
from gridfleet.core import jobs
from gridfleet.services.hpss import StageProgress, StageResult

LOST = f"""
    SELECT * FROM input_file WHERE state = {InputFile.UNKNOWN} AND due <= :now ORDER BY due, id
"""
AWAITED = f"""
    SELECT * FROM input_file
    WHERE id IN {IDS} AND +state IN ({InputFile.REQUESTED}, {InputFile.STAGING}) AND error IS NULL
    ORDER BY id
"""
_ALL_READY = f"""NOT EXISTS (
    SELECT 1 FROM input_file f WHERE f.job = job.id AND f.tape AND f.state != {InputFile.READY})
"""


async def begin(tx: Transaction, queued: list[Row]) -> None:
    """Send jobs on from the queue: to STAGING if they read from tape, else to SUBMITTED."""
    admitted = ids(queued)
    await tx.move(Job.QUEUED, Job.SUBMITTED, admitted, where=_ALL_READY)
    if await tx.move(Job.QUEUED, Job.STAGING, admitted):
        await tx.move(InputFile.NULL, InputFile.REQUESTED, admitted, by="job", where="tape")


async def mark_requested(tx: Transaction, files: list[Row]) -> None:
    await tx.execute_many(
        f"""UPDATE input_file SET due = NULL
            WHERE id = ? AND attempt = ? AND state = {InputFile.REQUESTED}""",
        [(file["id"], file["attempt"]) for file in files],
    )


async def record(results: list[StageResult], tx: Transaction, files: list[Row]) -> None:
    """Move files, and then their jobs, as far as HPSS has come with them."""
    known = {(item.file, item.attempt): item for item in results}
    moved = [(file, item) for file in files if (item := known.get((file["id"], file["attempt"])))]

    def having(*progress: StageProgress) -> list[Row]:
        return [file for file, item in moved if item.progress in progress]

    lost = [change(f, losses=f["losses"] + 1, due=tx.now) for f in having(StageProgress.LOST)]
    await tx.move_each(InputFile.REQUESTED, InputFile.UNKNOWN, lost)
    read = having(StageProgress.READING, StageProgress.CACHED, StageProgress.FAILED)
    await tx.move(InputFile.REQUESTED, InputFile.STAGING, ids(read))
    await tx.move(InputFile.STAGING, InputFile.READY, ids(having(StageProgress.CACHED)))
    await _give_up(tx, [(file, item.failure) for file, item in moved if item.failure])
    await tx.move(
        Job.STAGING, Job.SUBMITTED, ids(having(StageProgress.CACHED), "job"), where=_ALL_READY
    )


async def request_again(max_requests: int, tx: Transaction, lost: list[Row]) -> None:
    exhausted = [file for file in lost if file["losses"] >= max_requests]
    await _give_up(tx, [(file, "HPSS lost every request") for file in exhausted])
    await tx.move(InputFile.UNKNOWN, InputFile.REQUESTED, ids(lost), next_attempt=True)


async def _give_up(tx: Transaction, failures: list[tuple[Row, str]]) -> None:
    if not failures:
        return
    changes = [change(file, reason=why) for file, why in failures]
    await tx.move_each((InputFile.STAGING, InputFile.UNKNOWN), InputFile.ERROR, changes)
    reasons = {file["job"]: f"pre-staging (20): {why}" for file, why in failures}
    rows = await tx.rows(f"SELECT * FROM job WHERE id IN {IDS} ORDER BY id", ids=list(reasons))
    await jobs.abandon(tx, Job.ERROR, [(job, reasons[job["id"]]) for job in rows])
