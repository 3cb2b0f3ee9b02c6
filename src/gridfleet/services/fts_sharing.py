"""Keeps the bottlenecks of `bandwidth.py`, and the progress of their copies, in FTS's tables."""

from collections.abc import Callable
from sqlite3 import Row

from gridfleet.common.store.transaction import IDS, Transaction
from gridfleet.common.units import NEVER
from gridfleet.services.bandwidth import Bottleneck, CopyProgress
from gridfleet.services.fts_link import Copy, FtsLink

_NEXT_STEP = f"""
    SELECT min(coalesce((SELECT min(wake) FROM fts_progress), {NEVER}),
               coalesce((SELECT min(due) FROM fts_bottleneck), {NEVER}))
"""
_BOTTLENECK = "SELECT since, served, copies FROM fts_bottleneck WHERE id = :id"
_LOWEST_MARK = "SELECT min(mark) FROM fts_progress WHERE bottleneck = :id AND mark IS NOT NULL"
_REACHED = "SELECT id, since, served, copies FROM fts_bottleneck WHERE due <= :time ORDER BY id"
_COPIES = "SELECT * FROM fts_progress p CROSS JOIN fts_file USING (id)"
_WAKING = f"{_COPIES} WHERE wake <= :time ORDER BY wake, p.id"
_THROUGH = f"""
    {_COPIES} WHERE bottleneck = :id AND mark <= :served AND +wake > :time ORDER BY mark, p.id
"""


class Sharing:
    def __init__(
        self, link_of: Callable[[str], FtsLink], copy_of: Callable[[Row, int], Copy]
    ) -> None:
        self._link_of = link_of
        self._copy_of = copy_of

    async def next_step(self, tx: Transaction) -> int:
        return int(await tx.value(_NEXT_STEP))

    async def start(self, tx: Transaction, started: list[int]) -> None:
        """These files, all of one link, have been given slots."""
        files = await tx.rows(f"SELECT * FROM fts_file WHERE id IN {IDS} ORDER BY id", ids=started)
        if not files or (link := self._link_of(files[0]["lane"])).bottleneck is None:
            return
        rows = []
        for file in files:
            copy = self._copy_of(file, file["started"])
            if file["started"] > file["queued"]:  # it spent any head start in the queue
                copy = copy._replace(duration=0)
            rows.append((file["id"], link.bottleneck, link.work(copy, len(files)), copy.start))
        await tx.execute_many("INSERT INTO fts_progress VALUES (?, ?, ?, NULL, ?)", rows)

    async def step(self, tx: Transaction, time: int) -> None:
        """Step the copies that are due at this time. None may be due earlier."""
        files, bottlenecks = await tx.rows(_WAKING, time=time), {}
        for id_, *state in await tx.rows(_REACHED, time=time):
            bottlenecks[id_] = Bottleneck(*state)
            served = bottlenecks[id_].served_by(time)
            files += await tx.rows(_THROUGH, id=id_, served=served, time=time)
        going, through = [], []
        for file in files:
            link, bottleneck = self._link_of(file["lane"]), await _load(tx, file, bottlenecks)
            if progress := bottleneck.step(_progress(file), time, link.outages):
                going.append((*progress, file["id"]))
            else:
                outcome = link.outcome(self._copy_of(file, file["started"]), time)
                through.append((*outcome, time, file["id"]))
        await tx.execute_many(
            "UPDATE fts_progress SET work = ?, mark = ?, wake = ? WHERE id = ?", going
        )
        await tx.execute_many(
            "UPDATE fts_file SET ends = ?, failure = ?, through = ? WHERE id = ?", through
        )
        await _save(tx, bottlenecks, gone=[id_ for *_, id_ in through])

    async def replan(self, tx: Transaction) -> None:
        """Work out again when each copy next stops or starts taking a share."""
        wakes = []
        for file in await tx.rows(f"{_COPIES} WHERE wake > :now ORDER BY p.id"):
            outages = self._link_of(file["lane"]).outages
            if file["mark"] is None:
                wake = outages.finish(tx.now, 0)
            else:
                hang = outages.next_hang(tx.now)
                wake = max(hang.start, tx.now) if hang else NEVER
            wakes.append((wake, file["id"]))
        await tx.execute_many("UPDATE fts_progress SET wake = ? WHERE id = ?", wakes)

    async def end(self, tx: Transaction, files: list[int]) -> None:
        """These files have ended. Those that were cut off or cancelled give up their shares."""
        bottlenecks: dict[int, Bottleneck] = {}
        unfinished = await tx.rows(f"{_COPIES} WHERE p.id IN {IDS} ORDER BY p.id", ids=files)
        for file in unfinished:
            (await _load(tx, file, bottlenecks)).leave(_progress(file), file["ends"])
        await _save(tx, bottlenecks, gone=[file["id"] for file in unfinished])


def _progress(file: Row) -> CopyProgress:
    return CopyProgress(file["work"], file["mark"], file["wake"])


async def _load(tx: Transaction, file: Row, loaded: dict[int, Bottleneck]) -> Bottleneck:
    if (id_ := file["bottleneck"]) not in loaded:
        stored = await tx.rows(_BOTTLENECK, id=id_)
        loaded[id_] = Bottleneck(*stored[0]) if stored else Bottleneck()
    return loaded[id_]


async def _save(tx: Transaction, bottlenecks: dict[int, Bottleneck], gone: list[int]) -> None:
    await tx.execute_many("DELETE FROM fts_progress WHERE id = ?", [(id_,) for id_ in gone])
    rows = []
    for id_, each in bottlenecks.items():
        due = each.reaches(await tx.value(_LOWEST_MARK, id=id_)) if each.copies else NEVER
        rows.append((id_, each.since, each.served, each.copies, due))
    await tx.execute_many("REPLACE INTO fts_bottleneck VALUES (?, ?, ?, ?, ?)", rows)
