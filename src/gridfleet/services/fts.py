"""FTS: copies files between sites, with a limited number in flight on each link."""

from collections.abc import Sequence
from functools import cached_property
from sqlite3 import Row

from gridfleet.common.bus import Signal
from gridfleet.common.phases import Phase
from gridfleet.common.store.transaction import IDS, Transaction, as_dicts, ids
from gridfleet.common.units import NEVER
from gridfleet.services.fts_link import NO_RECEIPT, Copy, FtsLink
from gridfleet.services.fts_sharing import Sharing
from gridfleet.services.sampling import draw_transfer
from gridfleet.services.slot_queue import OPEN, SlotQueues
from gridfleet.settings.faults import TargetEntity, WorkOutcome
from gridfleet.settings.grid import link_name
from gridfleet.settings.shared import SharedSettings

FILE_ENDED = Signal("fts/ended")

EXPIRED = "canceled because it stayed in the queue for too long"
CANCELED = "canceled by the client"
EXISTS = "the destination file exists, and overwriting is off"

_RESULTS = f"SELECT id, failure FROM fts_file WHERE phase = {Phase.ENDED} ORDER BY id"
_ACKNOWLEDGE = f"UPDATE fts_file SET phase = {Phase.ACKNOWLEDGED} WHERE id = ?"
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


def poison_error(scenario: SharedSettings, name: str, file: int, now: int) -> str | None:
    """The error of a copy that is handed over now, if a fault has poisoned its transfer."""
    poison = scenario.poison(TargetEntity.TRANSFER, name, file, now)
    return (poison.error or "checksum mismatch") if poison else None


class Fts(SlotQueues):
    name = "fts"
    table = "fts_file"
    served_columns = """
        id, lane, queued, ends, failure, key, attempt, size, sampled, doom, head_start, through
    """
    listens = (Signal("fts/scheduled"),)

    async def submit(self, files: Sequence[Row]) -> None:
        """Queue files. Each has an `id` of the caller's choosing, and is taken once only."""
        async with self.call("submit") as tx:
            await self.enqueue(tx, files)

    async def enqueue(self, tx: Transaction, files: Sequence[Row], head_start: int = 0) -> None:
        scenario, rows = self.scenario, as_dicts(files)
        overwrite, samples = scenario.safeguards.overwrite, scenario.grid.fts.samples
        for file in rows:
            lane = file["lane"] = link_name(file["source"], file["destination"])
            timeout = self._link(lane).settings.queue_timeout
            file["ends"] = None if timeout == NEVER else tx.now + max(timeout, 1)
            file["failure"] = None if timeout == NEVER else EXPIRED
            file["doom"] = poison_error(scenario, file.pop("name"), file["file"], tx.now)
            if not overwrite and await tx.value(_AT_DESTINATION, file=file["file"]):
                file["doom"] = EXISTS
            if samples:
                file["sampled"], error = await draw_transfer(tx, scenario, file) or (None, None)
                file["doom"] = file["doom"] or error
        queued = {"phase": int(Phase.QUEUED), "queued": tx.now, "head_start": head_start}
        await tx.insert(self.table, rows, if_new=True, **queued)
        await self.admit(tx, [row["lane"] for row in rows])

    async def adopt_ended(
        self, tx: Transaction, files: Sequence[Row], failure: str | None, *, acknowledged: bool
    ) -> None:
        """Record copies that have just ended in this way, for work that starts with a result."""
        rows = [dict(file, lane=link_name(file["source"], file["destination"])) for file in files]
        for row in rows:
            del row["name"]
        times = {"queued": tx.now, "started": tx.now, "ends": tx.now}
        phase = Phase.ACKNOWLEDGED if acknowledged else Phase.ENDED
        await tx.insert(self.table, rows, if_new=False, phase=phase, failure=failure, **times)
        tx.announce(FILE_ENDED, len(rows))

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
            return await tx.rows(_RESULTS)

    async def acknowledge(self, files: list[int]) -> None:
        async with self.call("acknowledge", advance=False) as tx:
            await tx.execute_many(_ACKNOWLEDGE, [(id_,) for id_ in files])

    async def activity(self, tx: Transaction, job: str, file: int) -> Row:
        """When the job that has this file first started one, and when one last changed state."""
        await self.advance(tx)
        (row,) = await tx.rows(ACTIVITY.format(job=":job", file=":file"), job=job, file=file)
        return row

    def slots(self, lane: str) -> int:
        return self._link(lane).settings.slots_per_link

    def serve(self, item: Row, start: int) -> WorkOutcome:
        link, copy = self._link(item["lane"]), self._copy(item, start)
        if link.bottleneck is None:
            return link.outcome(copy)
        through = item["through"]
        return link.cut_off(copy) if through is None else link.outcome(copy, through)

    def use(self, scenario: SharedSettings) -> None:
        super().use(scenario)
        self._links.clear()

    async def replan(self, tx: Transaction, started: range) -> None:
        await super().replan(tx, started)
        if self._sharing:
            await self._sharing.replan(tx)

    async def advance(self, tx: Transaction) -> None:
        if not self._sharing:
            await self.advance_to(tx, tx.now)
            return
        # Each event may move the ends of other copies, so they are taken one time after another.
        while (time := await self.next_event(tx)) <= tx.now:
            await self._sharing.step(tx, time)
            await self.advance_to(tx, time)

    async def next_event(self, tx: Transaction) -> int:
        end = await super().next_event(tx)
        return min(end, await self._sharing.next_step(tx)) if self._sharing else end

    async def started(self, tx: Transaction, items: list[int]) -> None:
        if self._sharing:
            await self._sharing.start(tx, items)

    async def ended(self, tx: Transaction, items: list[Row]) -> None:
        if self._sharing:
            await self._sharing.end(tx, ids(items))
        if misreported := [item["id"] for item in items if item["failure"] == NO_RECEIPT]:
            await tx.execute(f"UPDATE fts_file SET stray = 1 WHERE id IN {IDS}", ids=misreported)
        tx.announce(FILE_ENDED, len(items))

    def _copy(self, file: Row, start: int) -> Copy:
        return self._link(file["lane"]).plan(
            self.scenario.rng(file["key"], file["attempt"]),
            start,
            file["size"],
            sampled=file["sampled"],
            doom=file["doom"],
            head_start=file["head_start"],
        )

    def _link(self, lane: str) -> FtsLink:
        if lane not in self._links:
            self._links[lane] = FtsLink(self.scenario, *lane.split("->"))
        return self._links[lane]

    @cached_property
    def _links(self) -> dict[str, FtsLink]:
        return {}

    @cached_property
    def _sharing(self) -> Sharing | None:
        shares = any(link.limits_bandwidth for link in self.scenario.links)
        return Sharing(self._link, self._copy) if shares else None
