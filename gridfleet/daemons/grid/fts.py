"""FTS: copies files over links of finite width."""

from collections.abc import Sequence
from functools import cached_property
from sqlite3 import Row

from gridfleet.common.bus import Signal
from gridfleet.common.store.transaction import IDS, Transaction
from gridfleet.common.units import NEVER, SECOND
from gridfleet.daemons.grid.lanes import ACKNOWLEDGED, ENDED, OPEN, QUEUED, Lanes
from gridfleet.daemons.world.services import FtsSettings
from gridfleet.daemons.world.sites import Outages, Passage, link_name

FILE_ENDED = Signal("fts/ended")

EXPIRED = "canceled because it stayed in the queue for too long"
CANCELED = "canceled by the client"


class Fts(Lanes):
    name = "fts"
    table = "fts_file"
    listens = (Signal("fts/scheduled"),)

    async def submit(self, files: Sequence[Row]) -> None:
        """Queue files. Each has an `id` of the caller's choosing, and is taken once only."""
        async with self.call("submit") as tx:
            await self.enqueue(tx, files)

    async def enqueue(self, tx: Transaction, files: Sequence[Row]) -> None:
        rows = []
        for file in files:
            lane = link_name(file["source"], file["destination"])
            timeout = self._link(lane)[0].queue_timeout
            expiry = None if timeout == NEVER else tx.now + timeout
            place = {"lane": lane, "phase": QUEUED, "queued": tx.now, "ends": expiry}
            rows.append({**dict(file), **place, "failure": None if expiry is None else EXPIRED})
        await tx.insert(self.table, rows, if_new=True)
        await self.admit(tx, (row["lane"] for row in rows))

    async def cancel(self, files: list[int]) -> None:
        """End files now. One that has not arrived yet is ended too, so that it never starts."""
        async with self.call("cancel") as tx:
            await tx.execute(
                f"""INSERT OR IGNORE INTO fts_file (id, lane, phase, queued)
                    SELECT value, '', {QUEUED}, :now FROM json_each(:ids)""",
                ids=files,
            )
            await tx.execute(
                f"UPDATE fts_file SET ends = :now, failure = :why WHERE id IN {IDS} AND +{OPEN}",
                ids=files,
                why=CANCELED,
            )
            await self.advance(tx)
            self.reschedule(tx)

    async def results(self) -> list[Row]:
        """The `id` and `failure` of each file that has ended, until it is acknowledged."""
        async with self.call("results") as tx:
            return await tx.rows(f"SELECT id, failure FROM fts_file WHERE phase = {ENDED}")

    async def acknowledge(self, files: list[int]) -> None:
        async with self.call("acknowledge") as tx:
            await tx.execute(
                f"UPDATE fts_file SET phase = {ACKNOWLEDGED} WHERE id IN {IDS}", ids=files
            )

    def slots(self, lane: str) -> int:
        return self._link(lane)[0].slots_per_link

    def serve(self, item: Row, start: int) -> Passage:
        link, outages = self._link(item["lane"])
        luck = self.world.luck(item["key"], item["attempt"])
        duration = link.duration.draw(luck, "fts duration")
        end, failure = outages.passage(start, duration + item["size"] * SECOND // link.throughput)
        if not failure and luck.happens("fts failure", link.failure_rate):
            failure = luck.pick("fts error", link.errors)
        return Passage(end, failure)

    async def ended(self, tx: Transaction, items: list[Row]) -> None:
        tx.announce(FILE_ENDED, len(items))

    def _link(self, lane: str) -> tuple[FtsSettings, Outages]:
        if lane not in self._links:
            ends = lane.split("->")
            faults = [fault for fault in self.world.faults if fault.hits_link(*ends)]
            self._links[lane] = self.world.link(*ends), Outages(faults + self.own_faults())
        return self._links[lane]

    @cached_property
    def _links(self) -> dict[str, tuple[FtsSettings, Outages]]:
        return {}
