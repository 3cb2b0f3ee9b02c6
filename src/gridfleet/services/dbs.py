"""DBS: the catalogue in which output is published, block by block."""

from collections.abc import Mapping, Sequence
from sqlite3 import Row

from gridfleet.common.store.transaction import IDS, Transaction, ids
from gridfleet.services.service import Service
from gridfleet.settings.calendars import Outages
from gridfleet.settings.faults import TargetEntity

_PRESENT = "the block already exists"


class Unavailable(Exception):
    """The service hangs: the call has not happened, and can be made again at `until`."""

    def __init__(self, until: int) -> None:
        self.until = until


class Dbs(Service):
    name = "dbs"

    async def insert(self, blocks: Mapping[str, Sequence[Row]]) -> dict[str, str | None]:
        """Insert blocks of files (`id`, `key`, `attempt`, `file`); say why each failed, if it did.

        A file that is already in DBS counts as published. A block fails if there has been an
        outage at any time after its files' `since`. So a repeat of the call gives the same answer,
        and cannot publish what the publisher has already recorded as failed.
        """
        settings = self.scenario.grid.dbs
        outages = Outages(self.scenario.service_calendars(self.name))
        accept_present = self.scenario.safeguards.accept_already_published
        failures: dict[str, str | None] = {}
        async with self.call("insert") as tx:
            resumes = outages.finish(tx.now, 0)
            if resumes > tx.now:
                raise Unavailable(resumes)
            for block, files in blocks.items():
                present = await tx.value(
                    f"SELECT count(*) FROM dbs_file WHERE file IN {IDS}", ids=ids(files, "file")
                )
                first = min(files, key=lambda file: file["key"])
                rng = self.scenario.rng(first["key"], first["attempt"])
                outage = outages.failure(first["since"], tx.now + 1)
                failure = outage.failure if outage else None
                if not failure and rng.happens("dbs failure", settings.failure_rate):
                    failure = rng.pick("dbs error", settings.errors)
                if present == len(files):
                    failure = None if accept_present else _PRESENT
                failures[block] = failure
                if not failure:
                    await self.record(tx, block, files)
        return failures

    def has_metadata(self, file: Row, now: int) -> bool:
        """Whether DBS can be told about a file, which is given by `name` and `file`."""
        return not self.scenario.poison(TargetEntity.PUBLICATION, file["name"], file["file"], now)

    async def record(self, tx: Transaction, block: str, files: Sequence[Row]) -> None:
        rows = [
            {"file": f["file"], "transfer": f["id"], "block": block, "at": tx.now} for f in files
        ]
        await tx.insert("dbs_file", rows, if_new=True)
