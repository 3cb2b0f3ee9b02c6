"""FTSMonitor: follows the files in the input dropbox, and writes results to the output dropbox."""

from sqlite3 import Row

from gridfleet.common.settings import Timeout, setting
from gridfleet.common.states import Transfer
from gridfleet.common.store.transaction import IDS, Transaction, ids
from gridfleet.common.units import NEVER
from gridfleet.daemons.base import Daemon, DaemonSettings
from gridfleet.daemons.grid.fts import FILE_ENDED
from gridfleet.daemons.model.transfers import FILE_FREED, FILE_TIMEOUT, HANDED_OVER, RESULTS

_REPORT = "INSERT OR IGNORE INTO dropbox_output VALUES (?, ?, ?)"
_OVERDUE = "SELECT * FROM dropbox_input WHERE reported = 0 AND submitted <= :now - :timeout"
_OLDEST = "SELECT min(submitted) FROM dropbox_input WHERE reported = 0"
_TO_CANCEL = "SELECT id FROM dropbox_input WHERE cancel = 1"


class FtsMonitorSettings(DaemonSettings):
    timeout: Timeout = setting("6h", "From submission; unfinished files fail with `file_timeout`.")
    cancel_on_timeout: bool = setting(True, "Cancel those files in FTS. The real monitor does not.")


class FtsMonitor(Daemon[FtsMonitorSettings]):
    """Follows FTS jobs, times them out, and fills the output dropbox."""

    name = "fts_monitor"
    listens = (FILE_ENDED, HANDED_OVER, Transfer.KILLED)

    async def cycle(self) -> int:
        fts = self.grid.fts
        results = await fts.results()
        async with self.session.transaction("report") as tx:
            await _report(tx, results)
            await self._time_out(tx)
        if results:
            await fts.acknowledge(ids(results))
        if unwanted := await self.session.read(_TO_CANCEL):
            await fts.cancel(ids(unwanted))
        ((oldest,),) = await self.session.read(_OLDEST)
        return NEVER if oldest is None else min(oldest + self.settings.timeout, NEVER)

    async def _time_out(self, tx: Transaction) -> None:
        if overdue := await tx.rows(_OVERDUE, timeout=self.settings.timeout):
            reports = [(file["transfer"], file["attempt"], FILE_TIMEOUT) for file in overdue]
            tx.announce(RESULTS, await tx.execute_many(_REPORT, reports))
            await tx.execute(
                f"UPDATE dropbox_input SET reported = 1, cancel = :cancel WHERE id IN {IDS}",
                cancel=self.settings.cancel_on_timeout,
                ids=ids(overdue),
            )


async def _report(tx: Transaction, results: list[Row]) -> None:
    if not results:
        return
    failures = {result["id"]: result["failure"] for result in results}
    ended = await tx.rows(
        f"SELECT id, transfer, attempt, reported FROM dropbox_input WHERE id IN {IDS}",
        ids=list(failures),
    )
    reports = [(f["transfer"], f["attempt"], failures[f["id"]]) for f in ended if not f["reported"]]
    await tx.execute(f"DELETE FROM dropbox_input WHERE id IN {IDS}", ids=ids(ended))
    tx.announce(RESULTS, await tx.execute_many(_REPORT, reports))
    tx.announce(FILE_FREED, len(ended) - len(reports))
