"""Reporter: turns the results in the output dropbox into the transfers' states."""

from sqlite3 import Row

from gridfleet.common.retry import mentions
from gridfleet.common.settings import Names, setting
from gridfleet.common.states import TRANSFER, Transfer
from gridfleet.common.store.transaction import Transaction, change
from gridfleet.common.units import NEVER
from gridfleet.core import transfers
from gridfleet.core.daemon import Daemon, DaemonSettings
from gridfleet.services.fts import EXPIRED

# A result for an earlier attempt, or for a transfer that was killed, changes nothing.
_RESULTS = f"""
    SELECT {{columns}}, o.failure
    FROM dropbox_output o CROSS JOIN transfer t ON t.id = o.transfer AND t.attempt = o.attempt
    WHERE t.state = {Transfer.ACQUIRED} AND t.error IS NULL
    ORDER BY o.transfer, o.attempt
"""


class ReporterSettings(DaemonSettings):
    permanent_errors: Names = setting(
        [EXPIRED, *transfers.PERMANENT_ERRORS], "An error with one of these phrases is not retried."
    )
    retry_timeouts: bool = setting(False, "Retry after `file_timeout`, as the real Reporter does.")

    def recoverable(self, failure: str) -> bool:
        if failure == transfers.FILE_TIMEOUT:
            return self.retry_timeouts
        return not mentions(failure, self.permanent_errors)


class Reporter(Daemon[ReporterSettings]):
    """Dropbox results to `DONE`, `RETRY` or `FAILED`."""

    name = "reporter"
    owns = {Transfer.ACQUIRED: "read its result"}
    listens = (transfers.RESULTS,)
    steps = ("report",)

    async def cycle(self) -> int:
        async with self.session.transaction("report") as tx:
            results = await take_results(tx, "t.id, t.attempt, t.key, t.job")
            await tx.batch(TRANSFER, results, self._report)
        return NEVER

    async def _report(self, tx: Transaction, results: list[Row]) -> None:
        done, retries, failed = [], [], []
        for result in results:
            failure = result["failure"]
            if failure is None:
                done.append(result)
                continue
            wait = self.scenario.retry.transfer.wait(
                self.scenario.rng(result["key"], result["attempt"]), failure
            )
            if wait is None or not self.settings.recoverable(failure):
                failed.append((result, failure))
            else:
                retries.append(change(result, reason=failure, due=tx.now + wait))
        await transfers.succeed(tx, done)
        await tx.move_each(Transfer.ACQUIRED, Transfer.RETRY, retries)
        await transfers.fail(tx, failed)


async def take_results(tx: Transaction, columns: str) -> list[Row]:
    """Empty the output dropbox. Each row has these columns of its transfer `t`, and `failure`."""
    results = await tx.rows(_RESULTS.format(columns=columns))
    await tx.execute("DELETE FROM dropbox_output WHERE transfer > 0")
    return results
