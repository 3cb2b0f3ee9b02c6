"""FTS: copies files between sites, with a limited number in flight on each link."""

from collections.abc import Sequence
from functools import cached_property
from sqlite3 import Row
from typing import NamedTuple

from gridfleet.common.bus import Signal
from gridfleet.common.phases import Phase
from gridfleet.common.store.transaction import IDS, Transaction
from gridfleet.common.units import NEVER, SECOND
from gridfleet.services.sampling import draw_transfer
from gridfleet.services.slot_queue import OPEN, SlotQueues
from gridfleet.settings.calendars import Calendar, Outages, striking
from gridfleet.settings.faults import FaultKind, TargetEntity, WorkOutcome
from gridfleet.settings.grid import FtsSettings, link_name

FILE_ENDED = Signal("fts/ended")

EXPIRED = "canceled because it stayed in the queue for too long"
CANCELED = "canceled by the client"
EXISTS = "the destination file exists, and overwriting is off"

_NO_RECEIPT = "timed out waiting for the destination's receipt"
_AT_DESTINATION = f"""
    SELECT 1 FROM fts_file
    WHERE file = :file AND phase >= {Phase.ENDED} AND (stray OR failure IS NULL)
"""

ACTIVITY = f"""
    SELECT min(started) AS first_start,
           max(iif(phase >= {Phase.ENDED}, ends, started)) AS last_change
    FROM fts_file WHERE job = {{job}} AND id BETWEEN
        coalesce((SELECT max(id) FROM fts_file WHERE id < {{file}} AND job != {{job}}), 0) AND
        coalesce((SELECT min(id) FROM fts_file WHERE id > {{file}} AND job != {{job}}), {NEVER})
"""
"""When the FTS job of a file began, and last changed. Its files have consecutive ids."""


class _Link(NamedTuple):
    settings: FtsSettings
    outages: Outages
    other_faults: list[Calendar]
    """Those that slow it down, or make it report false failures."""


class Fts(SlotQueues):
    name = "fts"
    table = "fts_file"
    listens = (Signal("fts/scheduled"),)

    async def submit(self, files: Sequence[Row]) -> None:
        """Queue files. Each has an `id` of the caller's choosing, and is taken once only."""
        async with self.call("submit") as tx:
            await self.enqueue(tx, files)

    async def enqueue(self, tx: Transaction, files: Sequence[Row], head_start: int = 0) -> None:
        rows = []
        for file in map(dict, files):
            lane = link_name(file["source"], file["destination"])
            timeout = self._link(lane).settings.queue_timeout
            expiry = None if timeout == NEVER else tx.now + max(timeout, 1)
            poison = self.scenario.poison(
                TargetEntity.TRANSFER, file.pop("name"), file["file"], tx.now
            )
            file |= {"lane": lane, "phase": Phase.QUEUED, "queued": tx.now, "ends": expiry}
            file["head_start"] = head_start
            file["failure"] = None if expiry is None else EXPIRED
            file["doom"] = poison and (poison.error or "checksum mismatch")
            if not self.scenario.safeguards.overwrite and await tx.value(
                _AT_DESTINATION, file=file["file"]
            ):
                file["doom"] = EXISTS
            if self.scenario.grid.fts.samples:
                sample = await draw_transfer(tx, self.scenario, file)
                file["sampled"], error = sample or (None, None)
                file["doom"] = file["doom"] or error
            rows.append(file)
        await tx.insert(self.table, rows, if_new=True)
        await self.admit(tx, (row["lane"] for row in rows))

    async def cancel(self, files: list[int]) -> None:
        """End files now. One that has not arrived yet is ended too, so that it never starts."""
        async with self.call("cancel") as tx:
            await tx.execute(
                f"""INSERT OR IGNORE INTO fts_file (id, lane, phase, queued)
                    SELECT value, '', {Phase.QUEUED}, :now FROM json_each(:ids)""",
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
            return await tx.rows(
                f"SELECT id, failure FROM fts_file WHERE phase = {Phase.ENDED} ORDER BY id"
            )

    async def acknowledge(self, files: list[int]) -> None:
        async with self.call("acknowledge") as tx:
            await tx.execute(
                f"UPDATE fts_file SET phase = {Phase.ACKNOWLEDGED} WHERE id IN {IDS}", ids=files
            )

    async def activity(self, tx: Transaction, job: str, file: int) -> Row:
        """When the job that has this file first started one, and when one last changed state."""
        await self.advance(tx)
        (row,) = await tx.rows(ACTIVITY.format(job=":job", file=":file"), job=job, file=file)
        return row

    def slots(self, lane: str) -> int:
        return self._link(lane).settings.slots_per_link

    def serve(self, item: Row, start: int) -> WorkOutcome:
        link, outages, other_faults = self._link(item["lane"])
        rng = self.scenario.rng(item["key"], item["attempt"])
        active = striking(other_faults, start, rng)
        if link.samples and item["sampled"] is not None:
            duration, failure_rate = item["sampled"], 0.0  # `doom` holds the sample's error
        else:
            duration, failure_rate = link.duration.draw(rng, "fts duration"), link.failure_rate
            duration += item["size"] * SECOND // link.throughput
        for fault in active:
            if fault.kind is FaultKind.SLOW_LINK:
                duration = round(duration * (fault.factor or 10))
        end, failure = outages.outcome(start, max(0, duration - item["head_start"]))
        failure = failure or item["doom"]
        if not failure and rng.happens("fts failure", failure_rate):
            failure = rng.pick("fts error", link.errors)
        if not failure and any(fault.kind is FaultKind.FALSE_FAILURE for fault in active):
            failure = _NO_RECEIPT
        return WorkOutcome(end, failure)

    async def ended(self, tx: Transaction, items: list[Row]) -> None:
        if misreported := [item["id"] for item in items if item["failure"] == _NO_RECEIPT]:
            await tx.execute(f"UPDATE fts_file SET stray = 1 WHERE id IN {IDS}", ids=misreported)
        tx.announce(FILE_ENDED, len(items))

    def _link(self, lane: str) -> _Link:
        if lane not in self._links:
            scenario, ends = self.scenario, lane.split("->")
            other_faults = scenario.calendars_of(FaultKind.SLOW_LINK, FaultKind.FALSE_FAILURE)
            self._links[lane] = _Link(
                scenario.link(*ends),
                Outages(scenario.link_calendars(self.name, *ends)),
                [each for each in other_faults if each.fault.on(*ends)],
            )
        return self._links[lane]

    @cached_property
    def _links(self) -> dict[str, _Link]:
        return {}
