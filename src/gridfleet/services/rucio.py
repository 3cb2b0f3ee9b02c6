"""Rucio: rules keep blocks at sites, and copy the files that are not there yet."""

from collections import defaultdict
from collections.abc import Sequence
from sqlite3 import Row
from typing import Any, NamedTuple

from gridfleet.common.bus import Signal
from gridfleet.common.phases import Phase
from gridfleet.common.rng import child_key, key_of
from gridfleet.common.store.transaction import IDS, Transaction
from gridfleet.services.slot_queue import OPEN, SlotQueues
from gridfleet.settings.calendars import Outages
from gridfleet.settings.faults import FaultKind, WorkOutcome
from gridfleet.settings.grid import host_of
from gridfleet.settings.work import Dataset

COPIED = Signal("rucio/copied")

_ELSEWHERE = "elsewhere"
_LOST = "the file has no replica left"

_COMPLETION = f"""
    SELECT avg(r.phase = {Phase.ENDED} AND r.failure IS NULL)
    FROM rucio_rule u
    CROSS JOIN rucio_lock l ON l.rule = u.name
    CROSS JOIN rucio_replica r ON r.dataset = u.dataset AND r.block = l.block AND r.lane = l.site
    WHERE u.name = :rule AND r.deleted IS NULL
"""
_HOLDERS = f"""
    SELECT block, lane AS site, min(phase = {Phase.ENDED} AND failure IS NULL) AS complete
    FROM rucio_replica WHERE dataset = :dataset AND deleted IS NULL
    GROUP BY block, lane ORDER BY block, lane
"""
_DELETE_UNLOCKED = f"""
    UPDATE rucio_replica
    SET deleted = :now,
        ends = iif({OPEN}, :now, ends),
        failure = iif({OPEN}, 'its rule was released', failure)
    WHERE dataset = :dataset AND deleted IS NULL AND source IS NOT NULL AND NOT EXISTS (
        SELECT 1 FROM rucio_rule u CROSS JOIN rucio_lock l ON l.rule = u.name
        WHERE u.dataset = :dataset AND u.released IS NULL
          AND l.block = rucio_replica.block AND l.site = rucio_replica.lane)
"""


class ReplicationRule(NamedTuple):
    name: str
    request: str
    dataset: Dataset
    candidates: list[str]
    copies: int
    together: bool
    """All blocks go to the same sites."""


class Rucio(SlotQueues):
    name = "rucio"
    table = "rucio_replica"
    listens = (Signal("rucio/scheduled"),)

    async def add_rules(self, rules: Sequence[ReplicationRule]) -> None:
        async with self.call("add_rules") as tx:
            for rule in rules:
                await self.place(tx, rule)

    async def place(
        self, tx: Transaction, rule: ReplicationRule, *, in_place: bool = False, share: float = 0
    ) -> None:
        """Lock every block at its sites.

        `in_place` is for a request that starts past staging. For one that starts in it, this
        `share` of the files has arrived.
        """
        dataset = rule.dataset
        arrived = dataset.files if in_place else round(share * dataset.files)
        row = {"name": rule.name, "request": rule.request, "dataset": dataset.name}
        if not await tx.insert("rucio_rule", [{**row, "created": tx.now}], if_new=True):
            return
        holders = defaultdict(set)
        for block, site, _ in await tx.rows(_HOLDERS, dataset=dataset.name):
            holders[block].add(site)
        origins = sorted({host_of(site) for site in dataset.sites})
        locks, replicas = [], []
        for block in range(dataset.blocks):
            for site in set(origins) - holders[block]:
                replicas += _replicas(tx, dataset, block, site, None, dataset.files)
            held = holders[block].union(origins)
            for site in self._choose(rule, block, held):
                locks.append({"rule": rule.name, "block": block, "site": site})
                if site not in held:
                    source = origins[block % len(origins)] if origins else _ELSEWHERE
                    replicas += _replicas(tx, dataset, block, site, source, arrived)
        self._mark_lost(replicas, dataset, -1 if in_place else tx.now)
        await tx.insert("rucio_lock", locks)
        await tx.insert(self.table, sorted(replicas, key=lambda r: (r["block"], r["lane"])))
        if arrived:
            tx.announce(COPIED, len(replicas))  # other requests may be waiting for these blocks
        await self.admit(tx, rule.candidates)

    async def hold_output(self, requests: list[str]) -> None:
        """Give each request the rule that keeps its transient output."""
        async with self.call("hold_output") as tx:
            rules = [{"name": f"{r} output", "request": r, "created": tx.now} for r in requests]
            await tx.insert("rucio_rule", rules, if_new=True)

    async def completion(self, rules: list[str]) -> dict[str, float]:
        """The share of each rule's files that are in place. A rule with no files is complete."""
        async with self.call("completion") as tx:
            shares = {rule: await tx.value(_COMPLETION, rule=rule) for rule in rules}
        return {rule: 1 if share is None else share for rule, share in shares.items()}

    async def locations(self, datasets: set[str]) -> dict[tuple[str, int], set[str]]:
        """By dataset and block, the sites that hold all of the block's files."""
        found = defaultdict(set)
        async with self.call("locations") as tx:
            for dataset in datasets:
                for block, site, complete in await tx.rows(_HOLDERS, dataset=dataset):
                    if complete:
                        found[dataset, block].add(site)
        return found

    async def release(self, outputs: list[str], inputs: list[str]) -> None:
        """Release some requests' output rules and others' input rules. Unlocked copies go."""
        release = (
            f"UPDATE rucio_rule SET released = :now WHERE +released IS NULL AND request IN {IDS}"
        )
        async with self.call("release") as tx:
            await tx.execute(f"{release} AND dataset IS NULL", ids=outputs)
            await tx.execute(f"{release} AND dataset IS NOT NULL", ids=inputs)
            datasets = f"SELECT DISTINCT dataset FROM rucio_rule WHERE request IN {IDS} ORDER BY 1"
            for (dataset,) in await tx.rows(datasets, ids=inputs):
                await tx.execute(_DELETE_UNLOCKED, dataset=dataset)
            await self.advance(tx)
            self.reschedule(tx)

    def slots(self, lane: str) -> int:
        return self.scenario.grid.rucio.slots_per_site

    def serve(self, item: Row, start: int) -> WorkOutcome:
        rng = self.scenario.rng(item["key"] ^ key_of(item["lane"]), 1)
        calendars = self.scenario.link_calendars(self.name, item["source"], item["lane"])
        outages = Outages(calendars, all_hang=True)
        end = outages.finish(start, self.scenario.grid.rucio.duration.draw(rng, "rucio duration"))
        if item["lost"] is not None and item["lost"] <= end:
            return WorkOutcome(max(start, item["lost"]), _LOST)
        return WorkOutcome(end, None)

    async def ended(self, tx: Transaction, items: list[Row]) -> None:
        tx.announce(COPIED, len(items))

    def _mark_lost(self, replicas: list[dict[str, Any]], dataset: Dataset, by: int) -> None:
        """Note when each file is lost. One that was lost by the time `by` has no replica at all."""
        faults = self.scenario.faults_of(FaultKind.LOST_FILE)
        times = sorted({fault.at or 0 for fault in faults}, reverse=True)
        lost = {
            n: t for t in times for n in self.scenario.lost_files(dataset.name, dataset.files, t)
        }
        for replica in replicas:
            time = replica["lost"] = lost.get(replica["number"])
            gone = replica["phase"] == Phase.ENDED and time is not None and time <= by
            replica["failure"] = _LOST if gone else None

    def _choose(self, rule: ReplicationRule, block: int, held: set[str]) -> list[str]:
        """Sites that have the block come first; among equals a keyed draw decides."""
        key = key_of(rule.dataset.name)
        rng = self.scenario.rng(key if rule.together else child_key(key, block), 1)
        if rule.together:
            held = {host_of(site) for site in rule.dataset.sites}
        ranked = sorted(rule.candidates, key=lambda site: (site not in held, rng.uniform(site)))
        return ranked[: rule.copies]


def _replicas(
    tx: Transaction, dataset: Dataset, block: int, site: str, source: str | None, arrived: int
) -> list[dict[str, Any]]:
    """Those of the files with numbers below `arrived` are there, and the others are queued."""
    place = {"dataset": dataset.name, "block": block, "lane": site, "source": source}
    there = {**place, "phase": Phase.ENDED, "queued": tx.now, "ends": tx.now}
    queued = {**there, "phase": Phase.QUEUED, "ends": None}
    return [
        {**(there if n < arrived else queued), "number": n, "key": dataset.file_key(n)}
        for n in dataset.block(block)
    ]
