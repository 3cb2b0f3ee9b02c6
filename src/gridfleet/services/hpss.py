"""HPSS: recalls files from tape, through a few drives, into a cache of finite size."""

from collections.abc import Sequence
from enum import Enum, auto
from sqlite3 import Row
from typing import NamedTuple

from gridfleet.common.bus import Signal
from gridfleet.common.phases import Phase
from gridfleet.common.store.transaction import IDS, Transaction, ids
from gridfleet.common.units import SECOND
from gridfleet.services.slot_queue import SlotQueues
from gridfleet.settings.calendars import Outages
from gridfleet.settings.faults import WorkOutcome

PROGRESS = Signal("hpss/progress")

_LANE = "drives"
_CACHED = f"phase = {Phase.ENDED} AND failure IS NULL AND evicted IS NULL"

_UNREAD = """
    SELECT q.file, q.attempt, r.phase, r.failure
    FROM hpss_request q INDEXED BY hpss_request_unread
    LEFT JOIN hpss_recall r ON r.id = q.recall
    WHERE q.unread = 1
    ORDER BY q.file, q.attempt
"""


class StageProgress(Enum):
    LOST = auto()
    READING = auto()
    CACHED = auto()
    FAILED = auto()


class StageResult(NamedTuple):
    file: int
    attempt: int
    progress: StageProgress
    failure: str | None


class Hpss(SlotQueues):
    name = "hpss"
    table = "hpss_recall"
    ended_columns = f"{SlotQueues.ended_columns}, size"
    listens = (Signal("hpss/scheduled"),)

    async def stage(self, files: Sequence[Row]) -> None:
        """Ask for files, by `id`, `attempt`, `key`, `size` and the asking job's `job_key`."""
        async with self.call("stage") as tx:
            await self.enqueue(tx, files)

    async def enqueue(self, tx: Transaction, files: Sequence[Row]) -> None:
        await self.advance(tx)  # arriving work comes here directly, not through `call`
        for file in files:
            request = {"file": file["id"], "attempt": file["attempt"]}
            known = "SELECT 1 FROM hpss_request WHERE file = :file AND attempt = :attempt"
            if await tx.value(known, **request):
                continue
            rng = self.scenario.rng(file["key"] ^ file["job_key"], file["attempt"])
            recall, phase = None, Phase.ENDED
            if not rng.happens("hpss loss", self.scenario.grid.hpss.loss_rate):
                recall, phase = await self._recall(tx, file)
            unread = phase != Phase.QUEUED
            await tx.insert("hpss_request", [{**request, "recall": recall, "unread": unread}])
            tx.announce(PROGRESS, unread)
        await self.admit(tx, [_LANE])

    async def news(self) -> list[StageResult]:
        """The progress of each request that has changed since it was last acknowledged."""
        async with self.call("news") as tx:
            return await self._unread(tx)

    async def acknowledge(self, news: Sequence[StageResult]) -> None:
        async with self.call("acknowledge") as tx:
            still_true = set(news).intersection(await self._unread(tx))
            await tx.execute_many(
                "UPDATE hpss_request SET unread = 0 WHERE file = ? AND attempt = ?",
                [(item.file, item.attempt) for item in still_true],
            )

    async def missing(self, tx: Transaction, requests: str, at: int) -> list[int]:
        """Of a JSON list of [file, attempt], the files that were evicted by the time `at`."""
        evicted = await tx.rows(
            """SELECT q.file FROM json_each(:requests) wanted
               CROSS JOIN hpss_request q
                   ON q.file = json_extract(wanted.value, '$[0]')
                  AND q.attempt = json_extract(wanted.value, '$[1]')
               CROSS JOIN hpss_recall r ON r.id = q.recall
               WHERE r.evicted <= :at ORDER BY wanted.key""",
            requests=requests,
            at=at,
        )
        return ids(evicted, "file")

    def slots(self, lane: str) -> int:
        return self.scenario.grid.hpss.drives

    def serve(self, item: Row, start: int) -> WorkOutcome:
        hpss = self.scenario.grid.hpss
        rng = self.scenario.rng(item["key"], item["attempt"])
        duration = hpss.mount.draw(rng, "hpss mount") + item["size"] * SECOND // hpss.read_rate
        outages = Outages(self.scenario.service_calendars(self.name))
        end, failure = outages.outcome(start, duration)
        if not failure and item["size"] > hpss.cache:
            failure = "the file is larger than the cache"
        elif not failure and rng.happens("hpss failure", hpss.failure_rate):
            failure = "tape read error"
        return WorkOutcome(end, failure)

    async def started(self, tx: Transaction, items: list[int]) -> None:
        statement = f"UPDATE hpss_request SET unread = 1 WHERE recall IN {IDS}"
        tx.announce(PROGRESS, await tx.execute(statement, ids=items))

    async def ended(self, tx: Transaction, items: list[Row]) -> None:
        await self.started(tx, ids(items))
        used = await tx.value("SELECT used FROM hpss_cache")
        for item in items:
            used += 0 if item["failure"] else item["size"]
            while used > self.scenario.grid.hpss.cache:
                (oldest,) = await tx.rows(
                    f"SELECT id, size FROM hpss_recall WHERE {_CACHED} ORDER BY ends, id LIMIT 1"
                )
                evict = "UPDATE hpss_recall SET evicted = :at WHERE id = :id"
                await tx.execute(evict, at=item["ends"], id=oldest["id"])
                used -= oldest["size"]
        await tx.execute("UPDATE hpss_cache SET used = :used", used=used)

    async def _recall(self, tx: Transaction, file: Row) -> tuple[int, Phase]:
        """The recall that serves a file, and its phase. Requests for one file are merged."""
        latest = "SELECT * FROM hpss_recall WHERE key = :key ORDER BY id DESC LIMIT 1"
        attempt = 1
        for last in await tx.rows(latest, key=file["key"]):
            if last["phase"] < Phase.ENDED or (not last["failure"] and last["evicted"] is None):
                return last["id"], Phase(last["phase"])
            attempt = last["attempt"] + 1
        place = {"lane": _LANE, "phase": Phase.QUEUED, "queued": tx.now, "attempt": attempt}
        await tx.insert(self.table, [{"key": file["key"], "size": file["size"], **place}])
        return await tx.value("SELECT max(id) FROM hpss_recall"), Phase.QUEUED

    async def _unread(self, tx: Transaction) -> list[StageResult]:
        news = []
        for file, attempt, phase, failure in await tx.rows(_UNREAD):
            if phase is None:
                news.append(StageResult(file, attempt, StageProgress.LOST, None))
            elif phase == Phase.ACTIVE:
                news.append(StageResult(file, attempt, StageProgress.READING, None))
            else:
                progress = StageProgress.FAILED if failure else StageProgress.CACHED
                news.append(StageResult(file, attempt, progress, failure))
        return news
