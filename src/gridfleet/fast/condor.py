"""Condor in the fast engine: free slots go to idle jobs. See services/negotiator.py."""

from collections import deque
from heapq import heappop, heappush

from gridfleet.common.phases import Phase
from gridfleet.common.units import NEVER
from gridfleet.fast.rows import JobRun
from gridfleet.fast.state import RunState
from gridfleet.services.job_run import Interruption

QUEUED, ACTIVE, ENDED = Phase.QUEUED, Phase.ACTIVE, Phase.ENDED


class _Cluster:
    """The idle runs that have the same priority and sites, oldest first."""

    def __init__(self, priority: int, sites: tuple[str, ...]) -> None:
        self.priority = priority
        self.sites = sites
        self.site_set = frozenset(sites)
        self.idle: deque[JobRun] = deque()


class Condor:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._settings = run.scenario.grid.condor
        self._free = dict(run.scenario.farm)
        self._clusters: dict[tuple[int, tuple[str, ...]], _Cluster] = {}
        self._waiting: list[_Cluster] = []
        """Those that have idle runs."""
        self._reopens: dict[str, int] = {}
        self.events: list[tuple[int, int, str, JobRun | None]] = []
        """A heap of the times at which a run leaves its site or, with no run, a site reopens."""
        self.started: list[JobRun] = []
        self.ended: list[JobRun] = []
        """These two are for the wrapper to take."""
        self.expired: list[JobRun] = []
        """For submitd to take."""

    def submit(self, runs: list[tuple[JobRun, tuple[str, ...]]], now: int) -> None:
        """Each run comes with its sites. Condor must have been advanced to now."""
        for run, sites in runs:
            kind = run.job.node.task.ad.priority, sites
            if (cluster := self._clusters.get(kind)) is None:
                cluster = self._clusters[kind] = _Cluster(*kind)
            if not cluster.idle:
                self._waiting.append(cluster)
            cluster.idle.append(run)
        self._match(now, {site for site, free in self._free.items() if free})
        self.advance(now)

    def remove(self, runs: list[JobRun], now: int) -> None:
        for run in runs:
            if run.phase is not ENDED:
                run.ends, run.cut = now, Interruption.REMOVED
                if run.site:
                    heappush(self.events, (now, run.id, run.site, run))
                else:
                    run.phase = ENDED
        for cluster in self._waiting:
            cluster.idle = deque(run for run in cluster.idle if run.phase is QUEUED)
        self._waiting = [cluster for cluster in self._waiting if cluster.idle]
        self.advance(now)

    def advance(self, now: int) -> None:
        events, free = self.events, self._free
        while events and (time := events[0][0]) <= now:
            sites = set()
            while events and events[0][0] == time:
                _, _, site, run = heappop(events)
                sites.add(site)
                if run and run.phase is ACTIVE:
                    run.phase = ENDED
                    free[site] += 1
                    self.ended.append(run)
            if self._waiting:
                self._expire(time)
                self._match(time, sites)
        if self._waiting:
            self._expire(now)

    def next_expiry(self) -> int:
        if (timeout := self._settings.idle_timeout) >= NEVER:
            return NEVER
        return min((each.idle[0].queued + timeout for each in self._waiting), default=NEVER)

    def _expire(self, time: int) -> None:
        if (timeout := self._settings.idle_timeout) >= NEVER:
            return
        for cluster in [each for each in self._waiting if each.idle[0].queued + timeout <= time]:
            while cluster.idle and cluster.idle[0].queued + timeout <= time:
                run = self._take(cluster)
                run.phase, run.ends = ENDED, run.queued + timeout
                run.cut = Interruption.IDLE_TOO_LONG
                run.exit_code = self._settings.idle_exit_code
                self.expired.append(run)

    def _match(self, time: int, offered: set[str]) -> None:
        """Those of higher priority go first, and then the oldest."""
        free = self._free
        sites = {site for site in offered if free[site] and self._is_open(site, time)}
        queue = [
            (-cluster.priority, cluster.idle[0].id, cluster)
            for cluster in self._waiting
            if not sites.isdisjoint(cluster.site_set)
        ]
        queue.sort()
        while queue and sites:
            priority, _, cluster = heappop(queue)
            allowed = cluster.sites if len(sites) > 1 else sites & cluster.site_set
            if not (free_slots := {site: free[site] for site in allowed if site in sites}):
                continue
            site = self._start(self._take(cluster), free_slots, time)
            if cluster.idle:
                heappush(queue, (priority, cluster.idle[0].id, cluster))
            if not free[site]:
                sites.remove(site)

    def _is_open(self, site: str, time: int) -> bool:
        reopens = self._run.draws.sites[site].next_start(time)
        if time < reopens < NEVER and self._reopens.get(site) != reopens:
            self._reopens[site] = reopens
            heappush(self.events, (reopens, -1, site, None))
        return reopens == time

    def _take(self, cluster: _Cluster) -> JobRun:
        run = cluster.idle.popleft()
        if not cluster.idle:
            self._waiting.remove(cluster)
        return run

    def _start(self, run: JobRun, free_slots: dict[str, int], time: int) -> str:
        job = run.job
        rng = self._run.scenario.rng(job.key, run.attempt)
        site = rng.pick("site", free_slots) if len(free_slots) > 1 else next(iter(free_slots))
        worker = self._run.draws.sites[site]
        timeline = run.timeline = worker.run(job.node.task.ad, rng, time, run.forced_exit_code)
        run.phase, run.site, run.started = ACTIVE, site, time
        run.ends = timeline.ends - timeline.started + time
        run.cut, run.exit_code = timeline.cut, timeline.exit_code
        self._free[site] -= 1
        self.started.append(run)
        if run.ends < NEVER:
            heappush(self.events, (run.ends, run.id, site, run))
        return site
