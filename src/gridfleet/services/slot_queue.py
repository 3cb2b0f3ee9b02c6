"""Services whose items queue, in order of arrival, for a fixed number of slots.

Each queue is a lane: an FTS link, Rucio's copies into one site, or the tape drives.
"""

import heapq
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from sqlite3 import Row
from typing import ClassVar

from gridfleet.common.phases import Phase
from gridfleet.common.store.transaction import Transaction
from gridfleet.services.service import Service
from gridfleet.settings.faults import WorkOutcome

OPEN = f"phase < {Phase.ENDED}"
"""Queued or active. A query uses the partial indexes only if it has exactly these words.

SQLite searches by this range even if the phase is also given with `=`, and reads the whole queue.
So a phase is picked by a second bound, or by the index's own order.
"""


class SlotQueues(Service):
    table: ClassVar[str]
    ended_columns: ClassVar[str] = "id, lane, phase, ends, failure"
    """What is read of the items that end."""
    served_columns: ClassVar[str] = "*"
    """What is read of the items that get a slot."""
    _ENDING: ClassVar[str]
    """The items that end by `time`. `awaited` says that others queue in their lane."""
    _END: ClassVar[str]
    _LOAD: ClassVar[str]
    """How many of a lane's items are active, and how many queue, counted up to `slots`."""
    _QUEUE: ClassVar[str]
    _START: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.NEXT_EVENT = f"SELECT min(ends) FROM {cls.table} WHERE {OPEN}"
        cls._ENDING = f"""
            SELECT {cls.ended_columns},
                   (SELECT min(phase) FROM {cls.table} WHERE {OPEN} AND lane = item.lane)
                   = {Phase.QUEUED} AS awaited
            FROM {cls.table} item INDEXED BY {cls.table}_ends
            WHERE {OPEN} AND ends <= :time ORDER BY ends, id
        """
        cls._END = f"UPDATE {cls.table} SET phase = {Phase.ENDED} WHERE id = ?"
        in_lane = f"FROM {cls.table} WHERE {OPEN} AND lane = :lane"
        cls._LOAD = f"""
            SELECT (SELECT count(*) {in_lane} AND phase > {Phase.QUEUED}) AS active,
                   (SELECT count(*) FROM (
                        SELECT 1 {in_lane} AND phase = {Phase.QUEUED} LIMIT :slots)) AS queued
        """
        cls._QUEUE = f"""
            SELECT {cls.served_columns} {in_lane} AND +phase = {Phase.QUEUED}
            ORDER BY phase, id LIMIT :count
        """
        cls._START = f"""
            UPDATE {cls.table} SET phase = {Phase.ACTIVE}, started = ?, ends = ?, failure = ?
            WHERE id = ?
        """

    @abstractmethod
    def slots(self, lane: str) -> int: ...

    @abstractmethod
    def serve(self, item: Row, start: int) -> WorkOutcome:
        """When and how an item ends that gets its slot at `start`."""

    async def started(self, tx: Transaction, items: list[int]) -> None:
        """These items have been given a slot."""

    @abstractmethod
    async def ended(self, tx: Transaction, items: list[Row]) -> None:
        """These items have ended, in this order."""

    async def advance(self, tx: Transaction) -> None:
        await self.advance_to(tx, tx.now)

    async def advance_to(self, tx: Transaction, time: int) -> None:
        items = await tx.rows(self._ENDING, time=time)
        if not items:
            return
        freed = defaultdict(list)
        for item in items:
            if item["awaited"] and item["phase"] == Phase.ACTIVE:
                freed[item["lane"]].append(item["ends"])
        if any([await self._fill(tx, lane, times, time) for lane, times in freed.items()]):
            items = await tx.rows(self._ENDING, time=time)
        await tx.execute_many(self._END, [(item["id"],) for item in items])
        await self.ended(tx, items)

    async def admit(self, tx: Transaction, lanes: Iterable[str]) -> None:
        """Start newly queued items on the slots that are free."""
        for lane in sorted(set(lanes)):
            slots = self.slots(lane)
            ((active, queued),) = await tx.rows(self._LOAD, lane=lane, slots=slots)
            # If an item ends at once, `advance` gives its slot to the next one.
            await self._fill(tx, lane, [tx.now] * min(slots - active, queued), reuse_until=-1)
        await self.advance(tx)
        self.reschedule(tx)

    async def replan(self, tx: Transaction, started: range) -> None:
        """Work out again how the active items end that got their slots at these times."""
        items = await tx.rows(
            f"""SELECT * FROM {self.table} WHERE {OPEN} AND started >= :first AND started < :last
                ORDER BY id""",
            first=started.start,
            last=started.stop,
        )
        changes = []
        for item in items:
            end, failure = self.serve(item, item["started"])
            if (end, failure) != (item["ends"], item["failure"]):
                changes.append((max(end, tx.now), failure, item["id"]))
        statement = f"UPDATE {self.table} SET ends = ?, failure = ? WHERE id = ?"
        await tx.execute_many(statement, changes)

    async def _fill(self, tx: Transaction, lane: str, free: list[int], reuse_until: int) -> int:
        """Give out slots that came free at the sorted times `free`, and again as items end."""
        taken = 0
        while free and (queue := await tx.rows(self._QUEUE, lane=lane, count=len(free))):
            starts, expired = [], []
            for item in queue:
                if item["ends"] is not None and item["ends"] <= free[0]:
                    expired.append((None, item["ends"], item["failure"], item["id"]))
                    continue
                start = max(heapq.heappop(free), item["queued"])
                end, failure = self.serve(item, start)
                starts.append((start, end, failure, item["id"]))
                if end <= reuse_until:
                    heapq.heappush(free, end)
            taken += await tx.execute_many(self._START, starts + expired)
            await self.started(tx, [start[-1] for start in starts])
        return taken
