"""Gives the rows that were set aside back to their daemons, once the cause may have been mended."""

from gridfleet.common.phases import Phase
from gridfleet.common.states import MACHINES, Job, Node, Transfer
from gridfleet.common.store.transaction import Transaction
from gridfleet.core.transfers import FILE_TIMEOUT
from gridfleet.services.fts import CANCELED

_SET_ASIDE = "(SELECT subject FROM set_aside WHERE entity = '{}')"

# What the grid reported of a row while it was set aside has been dropped, and is reported again.
_REPEAT_RESULTS = f"""
    INSERT OR IGNORE INTO dropbox_output
    SELECT t.id, t.attempt, iif(f.phase < {Phase.ENDED} OR f.failure = '{CANCELED}',
                                '{FILE_TIMEOUT}', f.failure)
    FROM fts_file f CROSS JOIN transfer t ON t.id = f.transfer AND t.attempt = f.attempt
    WHERE t.id IN {_SET_ASIDE.format("transfer")} AND t.state = {Transfer.ACQUIRED}
      AND NOT EXISTS (SELECT 1 FROM dropbox_input
                      WHERE file = t.file AND transfer = t.id AND NOT reported)
    ORDER BY f.id
"""
_REPEAT_PROGRESS = f"""
    UPDATE condor_run
    SET (relayed, news, lost) = (
        SELECT CASE state WHEN {Job.SUBMITTED} THEN 0 WHEN {Job.IMPORTING} THEN 1
                          WHEN {Job.RUNNING} THEN 2 ELSE 3 END,
               CASE state WHEN {Job.SUBMITTED} THEN started
                          WHEN {Job.IMPORTING} THEN coalesce(imported, ends)
                          WHEN {Job.RUNNING} THEN coalesce(executed, ends) ELSE ends END,
               iif(cut IS NULL, NULL, ends)
        FROM job WHERE job.id = condor_run.job)
    WHERE (job, attempt) IN (
        SELECT id, attempt FROM job WHERE id IN {_SET_ASIDE.format("job")}
        AND state IN ({Job.SUBMITTED}, {Job.IMPORTING}, {Job.RUNNING}, {Job.EXPORTING}))
"""
_WAKE_NODES = f"""
    UPDATE node SET due = min(due, :now)
    WHERE id IN {_SET_ASIDE.format("node")} AND state IN ({Node.RUNNING}, {Node.TRANSFERRING})
"""
_RESTORE = """
    UPDATE {0} SET error = NULL,
        due = (SELECT due FROM set_aside WHERE entity = '{0}' AND subject = {0}.id)
    WHERE id IN (SELECT subject FROM set_aside WHERE entity = '{0}')
"""


async def try_again(tx: Transaction) -> int:
    """Counts the rows. One that still fails is set aside again."""
    if not await tx.value("SELECT 1 FROM set_aside LIMIT 1"):
        return 0
    for statement in (*map(_RESTORE.format, MACHINES), _REPEAT_RESULTS, _REPEAT_PROGRESS):
        await tx.execute(statement)
    await tx.execute(_WAKE_NODES)
    return await tx.execute("DELETE FROM set_aside")
