"""Operations on transfers and their publications."""

from collections.abc import Callable, Sequence
from sqlite3 import Row

from gridfleet.common.bus import Signal
from gridfleet.common.rng import child_key
from gridfleet.common.states import TRANSFER, Node, Publication, State, Transfer
from gridfleet.common.store.transaction import IDS, Columns, Transaction, change, ids
from gridfleet.core import tasks
from gridfleet.settings.shared import SharedSettings

HANDED_OVER = Signal("dropbox/input")
RESULTS = Signal("dropbox/output")
FILE_FREED = Signal("dropbox/freed")
OUTPUT_ENDED = Signal("node/output-ended")

FILE_TIMEOUT = "file_timeout"
"""ASO's error code for a copy that fts_monitor gave up on. It is the whole of the error."""

PERMANENT_ERRORS = (
    "permission denied",
    "disk quota exceeded",
    "operation not permitted",
    "mkdir() fail",
    "open/create error",
    "mkdir: cannot create directory",
    "does not have enough space",
)
"""The errors that ASO's Reporter and CRAB's PostJob both hold to be permanent."""

UNSUBMITTED = """
    SELECT d.id, d.fts_job AS job, d.transfer, d.attempt, d.file,
           t.name, t.key, t.source, t.destination, t.size
    FROM dropbox_input d CROSS JOIN transfer t ON t.id = d.transfer
    WHERE d.reported = 0 AND d.submitted IS NULL
    ORDER BY d.id
"""
"""The files that are meant for FTS and may not have reached it, as FTS takes them."""

_OUTPUTS = f"""
    SELECT job.id, job.name, job.key, job.task, job.site, job.events, node.key AS node_key
    FROM job CROSS JOIN node ON node.id = job.node WHERE job.id IN {IDS}
    ORDER BY job.id
"""
# A result for an earlier attempt, or for a transfer that was killed, changes nothing.
_RESULTS = f"""
    SELECT {{columns}}, o.failure
    FROM dropbox_output o CROSS JOIN transfer t ON t.id = o.transfer AND t.attempt = o.attempt
    WHERE t.state = {Transfer.ACQUIRED} AND t.error IS NULL
    ORDER BY o.transfer, o.attempt
"""

_WAKE_NODES = f"""
    UPDATE node SET due = min(due, :now)
    WHERE +state = {Node.TRANSFERRING} AND id IN (
        SELECT job.node FROM transfer CROSS JOIN job ON job.id = transfer.job
        WHERE transfer.id IN {IDS})
"""
_PUBLISHABLE = f"""
    SELECT transfer.id, transfer.task FROM transfer CROSS JOIN task ON task.id = transfer.task
    WHERE task.publish AND +transfer.state = {Transfer.DONE}
"""


async def inject(
    tx: Transaction, jobs: list[int], state: Transfer = Transfer.NEW, reason: str | None = None
) -> list[int]:
    """Make a transfer of each output of these finished jobs. Bare jobs make none."""
    finished = await tx.rows(_OUTPUTS, ids=jobs) if jobs else []
    if not finished:
        return []
    task_of = await tasks.of(tx, finished)
    rows = []
    for job in finished:
        task = task_of[job["task"]]
        rows += [
            {
                "name": f"{job['name']}/out{number}",
                "key": child_key(job["key"], number),
                "file": child_key(job["node_key"], -number),
                "task": task.id,
                "job": job["id"],
                "source": job["site"],
                "destination": task.destination,
                "size": min(round(task.profile.output_size * job["events"]), 10**18),
            }
            for number in range(1, task.profile.outputs + 1)
        ]
    return await tx.create(state, rows, reason=reason)


async def hand_over(tx: Transaction, fts_jobs: Sequence[Sequence[Row | Columns]]) -> None:
    """Record the intent to submit these transfers, grouped as FTS jobs."""
    await tx.execute_many(
        "INSERT INTO dropbox_input (transfer, attempt, file, fts_job) VALUES (?, ?, ?, ?)",
        [
            (file["id"], file["attempt"], file["file"], f"{files[0]['id']}.{files[0]['attempt']}")
            for files in fts_jobs
            for file in files
        ],
    )


async def take_results(tx: Transaction, columns: str = "t.*") -> list[Row]:
    """Empty the output dropbox. Each row is an `ACQUIRED` transfer `t`, with its `failure`."""
    results = await tx.rows(_RESULTS.format(columns=columns))
    await tx.execute("DELETE FROM dropbox_output WHERE transfer > 0")
    return results


async def succeed(tx: Transaction, transfers: list[Row]) -> None:
    await tx.move(Transfer.ACQUIRED, Transfer.DONE, ids(transfers))
    await _wake_nodes(tx, transfers)
    bare = [transfer["id"] for transfer in transfers if transfer["job"] is None]
    await offer_for_publication(tx, bare, by="id")


async def retry_or_fail(
    tx: Transaction,
    scenario: SharedSettings,
    failures: Sequence[tuple[Row, str]],
    recoverable: Callable[[str], bool],
) -> None:
    """A transfer cools off if its error is recoverable and it has attempts left. Else it fails."""
    if not failures:
        return
    policy, retries, failed = scenario.retry.transfer, [], []
    for transfer, error in failures:
        rng = scenario.rng(transfer["key"], transfer["attempt"])
        if recoverable(error) and (wait := policy.wait(rng, error)) is not None:
            retries.append(change(transfer, reason=error, due=tx.now + wait))
        else:
            failed.append((transfer, error))
    await tx.move_each(Transfer.ACQUIRED, Transfer.RETRY, retries)
    changes = [change(transfer, reason=error) for transfer, error in failed]
    await tx.move_each(Transfer.ACQUIRED, Transfer.FAILED, changes)
    await _wake_nodes(tx, [transfer for transfer, _ in failed])


async def kill(
    tx: Transaction, jobs: list[int], reason: str, states: tuple[State, ...] = TRANSFER.live
) -> None:
    """Kill these jobs' unfinished transfers. fts_monitor cancels those that FTS holds."""
    if await tx.move(states, Transfer.KILLED, jobs, by="job", reason=reason):
        await tx.execute(
            f"""UPDATE dropbox_input SET reported = 1, cancel = 1 WHERE file IN (
                    SELECT file FROM transfer WHERE job IN {IDS} AND state = {Transfer.KILLED})""",
            ids=jobs,
        )


async def offer_for_publication(
    tx: Transaction,
    which: list[int],
    *,
    by: str,
    state: Publication = Publication.NEW,
    attempt: int = 1,
    reason: str | None = None,
) -> list[int]:
    """Files that have arrived and have their metadata are ready for DBS."""
    query = f"{_PUBLISHABLE} AND transfer.{by} IN {IDS} ORDER BY transfer.{by}, transfer.id"
    ready = await tx.rows(query, ids=which) if which else []
    return await tx.create(
        state, [{"id": id_, "task": task} for id_, task in ready], attempt=attempt, reason=reason
    )


async def _wake_nodes(tx: Transaction, transfers: list[Row]) -> None:
    if of_jobs := [transfer["id"] for transfer in transfers if transfer["job"] is not None]:
        tx.announce(OUTPUT_ENDED, await tx.execute(_WAKE_NODES, ids=of_jobs))
