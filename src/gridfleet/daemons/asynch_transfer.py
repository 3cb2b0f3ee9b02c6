"""AsynchTransfer: hands new transfers to FTS."""

from collections import defaultdict
from sqlite3 import Row

from gridfleet.common.settings import Duration, Positive, setting
from gridfleet.common.states import Transfer
from gridfleet.common.store.transaction import IDS, Transaction, ids
from gridfleet.common.units import NEVER
from gridfleet.core import transfers
from gridfleet.core.daemon import Daemon, DaemonSettings, every
from gridfleet.core.eligibility import HAS_A_WRITER

_COOLING_OFF = f"""
    SELECT id FROM transfer WHERE state = {Transfer.RETRY} AND due IS NOT NULL ORDER BY due, id
"""

_NEW = f"""
    SELECT t.id, t.attempt, t.file, t.source, t.destination, task.user
    FROM transfer t CROSS JOIN task ON task.id = t.task
    WHERE t.state = {Transfer.NEW} AND t.due <= :now AND NOT {HAS_A_WRITER}
    ORDER BY t.due, t.id
"""


class AsynchTransferSettings(DaemonSettings):
    interval: Duration = every("5m")
    files_per_job: Positive = setting(100, "The most files in one FTS job.")
    pick_up_retry: bool = setting(False, "Take `RETRY` transfers too, which defeats the cooloff.")


class AsynchTransfer(Daemon[AsynchTransferSettings]):
    """Acquires `NEW` transfers, makes FTS jobs per user and link, and fills the input dropbox."""

    name = "asynch_transfer"
    owns = {Transfer.NEW: "acquire it"}
    listens = (Transfer.NEW, Transfer.RETRY, transfers.FILE_FREED)
    steps = ("acquire", "fts.submit", "submitted")
    unsafe_steps = ("pick up", "batch anew")

    async def cycle(self) -> int:
        if self.settings.pick_up_retry:
            await self.batch("pick up", Transfer, _COOLING_OFF, _pick_up)
        await self.batch("acquire", Transfer, _NEW, self._acquire)
        if not self.scenario.safeguards.stable_fts_keys:
            async with self.transaction("batch anew") as tx:
                await _renew_keys(tx)
        if files := await self.read(transfers.UNSUBMITTED):
            await self.grid.fts.submit(files)
            async with self.transaction("submitted") as tx:
                statement = f"UPDATE dropbox_input SET submitted = :now WHERE id IN {IDS}"
                count = await tx.execute(f"{statement} AND +submitted IS NULL", ids=ids(files))
                tx.announce(transfers.HANDED_OVER, count)
        return NEVER

    async def _acquire(self, tx: Transaction, new: list[Row]) -> None:
        groups = defaultdict(list)
        for transfer in new:
            groups[transfer["user"], transfer["source"], transfer["destination"]].append(transfer)
        limit = self.settings.files_per_job
        fts_jobs = [
            files[i : i + limit] for files in groups.values() for i in range(0, len(files), limit)
        ]
        await tx.move(Transfer.NEW, Transfer.ACQUIRED, ids(new))
        await transfers.hand_over(tx, fts_jobs)


async def _pick_up(tx: Transaction, cooling_off: list[Row]) -> None:
    await tx.move(Transfer.RETRY, Transfer.NEW, ids(cooling_off), next_attempt=True)


async def _renew_keys(tx: Transaction) -> None:
    """Forget the keys under which files may already have reached FTS."""
    files = await tx.rows(transfers.UNSUBMITTED)
    await tx.execute(f"DELETE FROM dropbox_input WHERE id IN {IDS}", ids=ids(files))
    await transfers.hand_over(tx, [[{**dict(file), "id": file["transfer"]}] for file in files])
