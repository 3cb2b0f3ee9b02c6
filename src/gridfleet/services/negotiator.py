"""Condor's matchmaking: slots go to idle jobs, at the exact times that they come free."""

import heapq
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from sqlite3 import Row

from gridfleet.common.phases import Phase
from gridfleet.common.rng import KeyedRng
from gridfleet.common.store.transaction import Transaction
from gridfleet.common.units import NEVER
from gridfleet.services.hpss import Hpss
from gridfleet.services.job_run import Ad, Interruption, RunTimeline, WorkerNode, read_ad
from gridfleet.services.sampling import draw_job
from gridfleet.settings.calendars import Outages
from gridfleet.settings.faults import SiteResource
from gridfleet.settings.grid import host_of
from gridfleet.settings.shared import SharedSettings

_PAGE = 64
_IDLE_JOBS = f"""
    SELECT id, attempt, key, events, staged, queued FROM condor_run
    WHERE phase = {Phase.QUEUED} AND cluster = :cluster AND id > :after ORDER BY id LIMIT {_PAGE}
"""
_START = f"""
    UPDATE condor_run
    SET phase = {Phase.ACTIVE}, site = ?, started = ?, news = ?, imported = ?, executed = ?,
        ends = ?, ending = ?, detail = ?, exit_code = ?, failover = ?, cut = ?, lost = ?,
        silent_from = ?, silent_until = ?
    WHERE id = ?
"""
_END = f"UPDATE condor_run SET phase = {Phase.ENDED} WHERE phase = {Phase.ACTIVE} AND ends <= :now"
_EXPIRE = f"""
    UPDATE condor_run
    SET phase = {Phase.ENDED}, cut = '{Interruption.IDLE_TOO_LONG}',
        ends = ?1, lost = ?1, exit_code = ?2
    WHERE id = ?3
"""


HOLDERS = f"""
    SELECT lane FROM rucio_replica WHERE dataset = :dataset AND block = :block AND deleted IS NULL
    GROUP BY lane HAVING min(phase = {Phase.ENDED} AND ends <= :time) ORDER BY lane
"""
"""The sites at which a block had arrived by a time."""


def worker_nodes(scenario: SharedSettings) -> dict[str, WorkerNode]:
    """By site."""
    grid, workers = scenario.grid, {}
    for site in scenario.sites:
        calendars = scenario.site_calendars(site.name, SiteResource.COMPUTE)
        calendars += scenario.service_calendars("condor")
        rate = grid.condor.failure_rate if site.failure_rate is None else site.failure_rate
        closures = Outages(scenario.closures(site.name), all_hang=True)
        workers[site.name] = WorkerNode(grid, rate, Outages(calendars), closures)
    return workers


async def worker_for(
    tx: Transaction,
    scenario: SharedSettings,
    worker: WorkerNode,
    site: str,
    ad: Ad,
    rng: KeyedRng,
    time: int,
) -> WorkerNode:
    """A site's worker node for one job run, with its sample and the replicas of its input."""
    if scenario.grid.condor.samples and ad.payload.sampled:
        worker = replace(worker, sample=await draw_job(tx, scenario, site, ad.payload, rng))
    if ad.reads is None:
        return worker
    dataset, fallback = ad.reads.dataset, [ad.reads.site or site]
    holders = [
        [name for (name,) in await tx.rows(HOLDERS, dataset=dataset, block=block, time=time)]
        for block in ad.reads.blocks
    ]
    replicas = [
        [_outages(scenario, name) for name in sites or fallback] for sites in holders or [[]]
    ]
    return replace(worker, replicas=replicas)


def _outages(scenario: SharedSettings, site: str) -> Outages:
    return scenario.storage_outages.get(host_of(site)) or Outages([])


async def start_runs(tx: Transaction, runs: list[tuple[int, str, RunTimeline]]) -> None:
    await tx.execute_many(
        _START,
        [
            (
                *(site, t.started, t.started, t.imported, t.executed, t.ends),
                *(t.ending, t.detail, t.exit_code, t.failover, t.cut, t.ends if t.cut else None),
                *(t.silent_from, t.silent_until, run),
            )
            for run, site, t in runs
        ],
    )


@dataclass
class _Cluster:
    id: int
    ad: Ad
    idle: int
    page: deque[Row] = field(default_factory=deque)

    async def load_page(self, tx: Transaction, after: int) -> None:
        if self.idle and not self.page:
            self.page.extend(await tx.rows(_IDLE_JOBS, cluster=self.id, after=after))

    async def pop(self, tx: Transaction) -> Row:
        """Take its oldest idle job."""
        job = self.page.popleft()
        self.idle -= 1
        await self.load_page(tx, job["id"])
        return job


class Negotiation:
    """Matches jobs to slots up to now: those of higher priority first, and then the oldest."""

    def __init__(
        self,
        tx: Transaction,
        scenario: SharedSettings,
        workers: Mapping[str, WorkerNode],
        hpss: Hpss,
    ) -> None:
        self._tx = tx
        self._scenario = scenario
        self._workers = workers
        self._hpss = hpss
        self._events: list[tuple[int, str, int]] = []
        """(time, site, slots freed)"""
        self._free = dict(scenario.farm)
        self._reopens: dict[str, int] = {}
        self._clusters: list[_Cluster] = []
        self._started: list[tuple[int, str, RunTimeline]] = []
        self._expired: list[tuple[int, int, int]] = []
        """(time, exit code, run)"""

    async def run(self, ended: list[Row], *, new_jobs: bool) -> None:
        """Free the slots of the `ended` runs; if there are `new_jobs`, offer all free slots now."""
        tx = self._tx
        before = {}
        for site, busy, reopens in await tx.rows("SELECT * FROM condor_site ORDER BY name"):
            before[site] = (busy, reopens)
            self._free[site] -= busy
            if reopens is not None and reopens <= tx.now:
                self._events.append((reopens, site, 0))
            elif reopens is not None:
                self._reopens[site] = reopens
        self._events += [(run["ends"], run["site"], 1) for run in ended]
        if new_jobs:
            self._events += [(tx.now, site, 0) for site, free in self._free.items() if free]
        heapq.heapify(self._events)
        for id_, ad, idle in await tx.rows(
            "SELECT * FROM condor_cluster WHERE idle > 0 ORDER BY id"
        ):
            self._clusters.append(_Cluster(id_, read_ad(ad), idle))

        while self._events:
            time, sites = self._events[0][0], set()
            while self._events and self._events[0][0] == time:
                _, site, slots = heapq.heappop(self._events)
                self._free[site] += slots
                sites.add(site)
            await self._expire(time)
            await self._match(time, {site for site in sites if self._is_open(site, time)})
        await self._expire(tx.now)
        await self._save(before)

    async def _expire(self, time: int) -> None:
        """Remove the jobs that have been idle for too long by this time."""
        condor = self._scenario.grid.condor
        if condor.idle_timeout >= NEVER:
            return
        for cluster in self._clusters:
            await cluster.load_page(self._tx, 0)
            while cluster.idle and (end := cluster.page[0]["queued"] + condor.idle_timeout) <= time:
                job = await cluster.pop(self._tx)
                self._expired.append((end, condor.idle_exit_code, job["id"]))

    def _is_open(self, site: str, time: int) -> bool:
        """A site that hangs or is draining takes no job until it reopens."""
        reopens = self._workers[site].next_start(time)
        if reopens > self._tx.now:
            self._reopens[site] = reopens
        elif reopens > time:
            heapq.heappush(self._events, (reopens, site, 0))
        return reopens == time and self._free[site] > 0

    async def _match(self, time: int, sites: set[str]) -> None:
        queue, free = [], self._free
        for cluster in self._clusters:
            if cluster.idle and not sites.isdisjoint(cluster.ad.site_set):
                await cluster.load_page(self._tx, 0)
                allowed = sorted(sites & cluster.ad.site_set)
                queue.append((-cluster.ad.priority, cluster.page[0]["id"], cluster, allowed))
        heapq.heapify(queue)
        while queue and sites:
            priority, _, cluster, allowed = heapq.heappop(queue)
            free_slots = {site: slots for site in allowed if (slots := free[site])}
            if not free_slots:
                continue
            job = await cluster.pop(self._tx)
            if cluster.idle:
                heapq.heappush(queue, (priority, cluster.page[0]["id"], cluster, allowed))
            site = await self._start(job, cluster.ad, free_slots, time)
            if not free[site]:
                sites.remove(site)

    async def _start(self, job: Row, ad: Ad, free_slots: dict[str, int], time: int) -> str:
        rng = self._scenario.rng(job["key"], job["attempt"])
        site = rng.pick("site", free_slots) if len(free_slots) > 1 else next(iter(free_slots))
        missed = await self._hpss.missing(self._tx, job["staged"], time) if job["staged"] else []
        worker = self._workers[site]
        worker = await worker_for(self._tx, self._scenario, worker, site, ad, rng, time)
        timeline = worker.run(ad, job["events"], rng, time, missed)
        self._started.append((job["id"], site, timeline))
        self._free[site] -= 1
        if timeline.ends <= self._tx.now:
            heapq.heappush(self._events, (timeline.ends, site, 1))
        return site

    async def _save(self, before: dict[str, tuple[int, int | None]]) -> None:
        tx = self._tx
        await start_runs(tx, self._started)
        await tx.execute_many(_EXPIRE, self._expired)
        await tx.execute(_END)
        if not any(cluster.idle for cluster in self._clusters):
            self._reopens.clear()
        sites = {
            site: (slots - self._free[site], self._reopens.get(site))
            for site, slots in self._scenario.farm.items()
        }
        await tx.execute_many(
            "INSERT OR REPLACE INTO condor_site VALUES (?, ?, ?)",
            [(site, *now) for site, now in sites.items() if now != before.get(site, (0, None))],
        )
        if self._started or self._expired:
            await tx.execute_many(
                "UPDATE condor_cluster SET idle = ? WHERE id = ?",
                [(cluster.idle, cluster.id) for cluster in self._clusters],
            )
