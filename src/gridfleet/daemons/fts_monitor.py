"""FTSMonitor: follows the files in the input dropbox, and writes results to the output dropbox."""

from sqlite3 import Row

from gridfleet.common.settings import Timeout, setting
from gridfleet.common.states import Transfer
from gridfleet.common.store.transaction import IDS, Transaction, ids
from gridfleet.common.units import NEVER
from gridfleet.core.daemon import Daemon, DaemonSettings
from gridfleet.core.transfers import FILE_FREED, FILE_TIMEOUT, HANDED_OVER, RESULTS
from gridfleet.services.fts import FILE_ENDED

_REPORT = "INSERT OR IGNORE INTO dropbox_output VALUES (?, ?, ?)"
_REPORT_ENDED = """
    INSERT OR IGNORE INTO dropbox_output
    SELECT transfer, attempt, ?2 FROM dropbox_input WHERE id = ?1 AND reported = 0
"""
_FORGET = "DELETE FROM dropbox_input WHERE id = ?"
_OLD = """
    SELECT * FROM dropbox_input WHERE reported = 0 AND submitted <= :now - :age
    ORDER BY submitted, id
"""
_OLDEST = "SELECT min(submitted) FROM dropbox_input WHERE reported = 0"
_NEXT_OLD = f"{_OLDEST} AND submitted > :now - :age"
_TO_CANCEL = "SELECT id FROM dropbox_input WHERE cancel = 1 ORDER BY id"


class FtsMonitorSettings(DaemonSettings):
    timeout: Timeout = setting("6h", "From submission; unfinished files fail with `file_timeout`.")
    timeout_restarts: bool = setting(
        False, "`timeout` begins again whenever a file of the same FTS job starts or ends."
    )
    job_timeout: Timeout = setting(
        "never",
        "Files fail with `file_timeout` once their FTS job is queued, or active, this long.",
    )
    cancel_on_timeout: bool = setting(True, "Cancel timed-out files in FTS. ASO itself does not.")

    @property
    def earliest_timeout(self) -> int:
        """No file times out sooner than this after its submission."""
        return min(self.timeout, self.job_timeout)

    @property
    def latest_timeout(self) -> int:
        """No file times out later than this after its submission."""
        restarted = min(self.earliest_timeout + self.job_timeout, NEVER)
        return restarted if self.timeout_restarts else min(restarted, self.timeout)

    def deadline(self, submitted: int, first_start: int | None, last_change: int | None) -> int:
        """When the files of an FTS job time out, unless something happens in it before."""
        since = max(submitted, last_change or 0) if self.timeout_restarts else submitted
        return min(since + self.timeout, max(submitted, first_start or 0) + self.job_timeout)


class FtsMonitor(Daemon[FtsMonitorSettings]):
    """Follows FTS jobs, times them out, and fills the output dropbox."""

    name = "fts_monitor"
    listens = (FILE_ENDED, HANDED_OVER, Transfer.KILLED)
    steps = ("fts.results", "report", "fts.acknowledge", "fts.cancel")

    async def cycle(self) -> int:
        fts = self.grid.fts
        results = await fts.results()
        async with self.transaction("report") as tx:
            await _report(tx, results)
            due = await self._time_out(tx)
        if results:
            await fts.acknowledge(ids(results))
        if unwanted := await self.read(_TO_CANCEL):
            await fts.cancel(ids(unwanted))
        return due

    async def _time_out(self, tx: Transaction) -> int:
        """Give up on the files that are overdue, and say when the next may be."""
        age = self.settings.earliest_timeout
        if (oldest := await tx.value(_OLDEST)) is None:
            return NEVER
        if oldest + age > tx.now:
            return min(int(oldest) + age, NEVER)
        old = await tx.rows(_OLD, age=age)
        one_per_job = {file["fts_job"]: file for file in old}
        deadlines = {job: await self._deadline(tx, file) for job, file in one_per_job.items()}
        if overdue := [file for file in old if deadlines[file["fts_job"]] <= tx.now]:
            reports = [(file["transfer"], file["attempt"], FILE_TIMEOUT) for file in overdue]
            tx.announce(RESULTS, await tx.execute_many(_REPORT, reports))
            await tx.execute(
                f"UPDATE dropbox_input SET reported = 1, cancel = :cancel WHERE id IN {IDS}",
                cancel=self.settings.cancel_on_timeout,
                ids=ids(overdue),
            )
        coming = [deadline for deadline in deadlines.values() if deadline > tx.now]
        if (submitted := await tx.value(_NEXT_OLD, age=age)) is not None:
            coming.append(submitted + age)
        return min([NEVER, *coming])

    async def _deadline(self, tx: Transaction, file: Row) -> int:
        settings, submitted = self.settings, int(file["submitted"])
        if settings.earliest_timeout == settings.latest_timeout:
            return submitted + settings.earliest_timeout
        activity = await self.grid.fts.activity(tx, file["fts_job"], file["id"])
        return settings.deadline(submitted, *activity)


async def _report(tx: Transaction, results: list[Row]) -> None:
    if not results:
        return
    reported = await tx.execute_many(_REPORT_ENDED, results)
    ended = await tx.execute_many(_FORGET, [(id_,) for id_, _ in results])
    tx.announce(RESULTS, reported)
    tx.announce(FILE_FREED, ended - reported)
