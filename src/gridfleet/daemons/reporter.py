"""Reporter: turns the results in the output dropbox into the transfers' states."""

from sqlite3 import Row

from gridfleet.common.retry import mentions
from gridfleet.common.settings import Names, setting
from gridfleet.common.states import TRANSFER, Transfer
from gridfleet.common.store.transaction import Transaction
from gridfleet.common.units import NEVER
from gridfleet.core import transfers
from gridfleet.core.daemon import Daemon, DaemonSettings
from gridfleet.services.fts import EXPIRED


class ReporterSettings(DaemonSettings):
    permanent_errors: Names = setting(
        [EXPIRED, *transfers.PERMANENT_ERRORS], "An error with one of these phrases is not retried."
    )
    retry_timeouts: bool = setting(False, "Retry after `file_timeout`, as the real Reporter does.")

    def forbids_retry(self, error: str) -> str | None:
        """The key by which this error is not retried, if there is one."""
        if error == transfers.FILE_TIMEOUT:
            return None if self.retry_timeouts else "retry_timeouts"
        return "permanent_errors" if mentions(error, self.permanent_errors) else None

    def recoverable(self, error: str) -> bool:
        return self.forbids_retry(error) is None


class Reporter(Daemon[ReporterSettings]):
    """Dropbox results to `DONE`, `RETRY` or `FAILED`."""

    name = "reporter"
    owns = {Transfer.ACQUIRED: "read its result"}
    listens = (transfers.RESULTS,)
    steps = ("report",)

    async def cycle(self) -> int:
        async with self.transaction("report") as tx:
            results = await transfers.take_results(tx, "t.id, t.attempt, t.key, t.job")
            await tx.batch(TRANSFER, results, self._report)
        return NEVER

    async def _report(self, tx: Transaction, results: list[Row]) -> None:
        await transfers.succeed(tx, [row for row in results if row["failure"] is None])
        failures = [(row, row["failure"]) for row in results if row["failure"] is not None]
        await transfers.retry_or_fail(tx, self.scenario, failures, self.settings.recoverable)
