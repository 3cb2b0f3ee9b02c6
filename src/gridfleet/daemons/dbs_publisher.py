"""DBSPublisher: publishes each task's files in blocks."""

from collections import defaultdict
from functools import partial
from sqlite3 import Row

from gridfleet.common.settings import Duration, Positive, setting
from gridfleet.common.states import NODE, PUBLICATION, TRANSFER, Publication, Request
from gridfleet.common.store.transaction import IDS, Transaction, change, ids
from gridfleet.common.units import NEVER
from gridfleet.core.daemon import Daemon, DaemonSettings, every
from gridfleet.core.eligibility import OLDEST_READY_FILES, READY_DATASETS, TASK_HAS_ENDED
from gridfleet.services.dbs import Unavailable

_COOLED_OFF = f"""
    SELECT id FROM publication WHERE state = {Publication.RETRY} AND due <= :now ORDER BY due, id
"""
_ACQUIRED = f"""
    SELECT p.id, p.attempt, p.task, p.block, p.since, t.key, t.file
    FROM publication p CROSS JOIN transfer t ON t.id = p.id
    WHERE p.state = {Publication.ACQUIRED} AND p.due <= :now
    ORDER BY p.due, p.id
"""


class PublisherSettings(DaemonSettings):
    interval: Duration = every("10m")
    files_per_block: Positive = setting(100, "A dataset with this many ready files publishes them.")
    max_wait: Duration = setting(
        "6h", "A dataset publishes this long after its last publication, or its first ready file."
    )
    flush_when_task_ends: bool = setting(
        False, "A dataset publishes as soon as its task has ended."
    )
    flush_first_files: bool = setting(False, "A dataset's first ready files are published at once.")

    def publishable(self, dataset: Row, now: int, *, flush: bool) -> int:
        """How many of a dataset's ready files are to be published now."""
        ready: int = dataset["ready"]
        first = self.flush_first_files and dataset["published"] is None
        if flush or first or dataset["since"] + self.max_wait <= now:
            return ready
        return ready - ready % self.files_per_block


class DbsPublisher(Daemon[PublisherSettings]):
    """Publishes blocks, by size or by age."""

    name = "dbs_publisher"
    owns = {
        Publication.NEW: "put it in a block",
        Publication.ACQUIRED: "send its block to DBS",
        Publication.RETRY: "release it",
    }
    listens = (
        *(Publication.NEW, Publication.ACQUIRED, Publication.RETRY),
        *(*NODE.settled, *TRANSFER.settled),
        *(Request.COMPLETED, Request.ABORTED, Request.FORCE_COMPLETE, Request.FAILED),
    )
    steps = ("release", "acquire", "dbs.insert", "record")

    async def cycle(self) -> int:
        await self.batch("release", Publication, _COOLED_OFF, _release)
        async with self.transaction("acquire") as tx:
            looked, datasets = tx.now, await tx.rows(READY_DATASETS)
            for dataset in datasets:
                await tx.batch(PUBLICATION, await self._publishable(tx, dataset), self._acquire)
        acquired = await self.read(_ACQUIRED)
        due = await self._publish(acquired)
        if acquired or tx.changed:
            datasets = await self.read(READY_DATASETS)
        flushes = (each["since"] + self.settings.max_wait for each in datasets)
        coming = min((time for time in flushes if time > looked), default=NEVER)
        return min(due, coming, await self.next_due(Publication.RETRY))

    async def _publishable(self, tx: Transaction, dataset: Row) -> list[Row]:
        settings, task = self.settings, dataset["task"]
        flush = settings.flush_when_task_ends and await tx.value(TASK_HAS_ENDED, task=task)
        count = settings.publishable(dataset, tx.now, flush=flush)
        return await tx.rows(OLDEST_READY_FILES, task=task, count=count) if count else []

    async def _acquire(self, tx: Transaction, ready_files: list[Row]) -> None:
        size, dbs = self.settings.files_per_block, self.grid.dbs
        bad = {file["id"] for file in ready_files if not dbs.has_metadata(file, tx.now)}
        if self.scenario.safeguards.drop_bad_rows:
            await tx.move(Publication.NEW, Publication.FAILED, [*bad], reason="it has no metadata")
        else:
            ready_files = ready_files[:size]
        files = [file for file in ready_files if file["id"] not in bad]
        for start in range(0, len(files), size):
            block = f"{files[start]['id']}.{files[start]['attempt']}"
            in_block = ids(files[start : start + size])
            await tx.move(Publication.NEW, Publication.ACQUIRED, in_block, block=block)

    async def _publish(self, acquired: list[Row]) -> int:
        """Insert the acquired blocks. Returns when to try again, should DBS hang."""
        blocks = defaultdict(list)
        for file in acquired:
            blocks[file["block"]].append(file)
        if blocks:
            try:
                failures = await self.grid.dbs.insert(blocks)
            except Unavailable as dbs:
                return dbs.until
            await self.batch("record", Publication, _ACQUIRED, partial(self._record, failures))
        return NEVER

    async def _record(
        self, failures: dict[str, str | None], tx: Transaction, files: list[Row]
    ) -> None:
        published, retries, failed = [], [], []
        for file in (file for file in files if file["block"] in failures):
            if (failure := failures[file["block"]]) is None:
                published.append(file)
                continue
            rng = self.scenario.rng(file["key"], file["attempt"])
            if (wait := self.scenario.retry.publication.wait(rng, failure)) is None:
                failed.append(change(file, reason=failure))
            else:
                retries.append(change(file, reason=failure, due=tx.now + wait))
        await tx.move(Publication.ACQUIRED, Publication.PUBLISHED, ids(published))
        await tx.move_each(Publication.ACQUIRED, Publication.RETRY, retries)
        await tx.move_each(Publication.ACQUIRED, Publication.FAILED, failed)
        statement = f"UPDATE task SET published = :now WHERE id IN {IDS}"
        await tx.execute(statement, ids=list(set(ids(published, "task"))))


async def _release(tx: Transaction, cooled_off: list[Row]) -> None:
    await tx.move(Publication.RETRY, Publication.NEW, ids(cooled_off), next_attempt=True)
