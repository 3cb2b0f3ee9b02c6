"""Condor in the fast engine: free slots go to idle jobs. See services/negotiator.py."""

from collections import deque
from heapq import heappop, heappush

from gridfleet.common.phases import Phase
from gridfleet.common.units import NEVER
from gridfleet.fast.rows import JobRun
from gridfleet.fast.state import RunState
from gridfleet.services.job_run import Interruption

QUEUED, ACTIVE, ENDED = Phase.QUEUED, Phase.ACTIVE, Phase.ENDED


class _IdleRuns:
    """The idle runs that have the same priority and site pool, oldest first."""

    def __init__(self, priority: int, sites: tuple[str, ...]) -> None:
        self.priority = priority
        self.sites = sites
        self.site_set = frozenset(sites)
        self.idle: deque[JobRun] = deque()


class FastCondor:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._settings = run.scenario.grid.condor
        self._expires = self._settings.idle_timeout < NEVER
        self._can_close = {site for site in run.scenario.farm if run.draws.scenario.closures(site)}
        self._free = dict(run.scenario.farm)
        self._clusters: dict[tuple[int, tuple[str, ...]], _IdleRuns] = {}
        self._waiting: list[_IdleRuns] = []
        """Those that have idle runs."""
        self._reopens: dict[str, int] = {}
        self.events: list[tuple[int, int, str, JobRun | None]] = []
        """A heap of the times at which a run leaves its site or, with no run, a site reopens."""
        self.started: list[JobRun] = []
        self.ended: list[JobRun] = []
        """These two are for the wrapper to take."""
        self.expired: list[JobRun] = []
        """For submitd to take."""

    def submit(self, runs: list[JobRun], now: int) -> None:
        """Condor must have been advanced to now."""
        for run in runs:
            ad = run.job.node.task.ad
            kind = ad.priority, ad.sites
            if (cluster := self._clusters.get(kind)) is None:
                cluster = self._clusters[kind] = _IdleRuns(*kind)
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
                if run and run.phase is ACTIVE:
                    run.phase = ENDED
                    free[site] += 1
                    self.ended.append(run)
                if free[site]:
                    sites.add(site)
            if self._waiting:
                if self._expires:
                    self._expire(time)
                self._match(time, sites)
        if self._waiting and self._expires:
            self._expire(now)

    def next_expiry(self) -> int:
        if not self._expires or not self._waiting:
            return NEVER
        return min(each.idle[0].queued for each in self._waiting) + self._settings.idle_timeout

    def _expire(self, time: int) -> None:
        timeout = self._settings.idle_timeout
        for cluster in [each for each in self._waiting if each.idle[0].queued + timeout <= time]:
            while cluster.idle and cluster.idle[0].queued + timeout <= time:
                run = self._take(cluster, 0)
                run.phase, run.ends = ENDED, run.queued + timeout
                run.cut = Interruption.IDLE_TOO_LONG
                run.exit_code = self._settings.idle_exit_code
                self.expired.append(run)

    def _match(self, time: int, sites: set[str]) -> None:
        """Fill these sites' free slots. Runs of higher priority go first, and then the oldest."""
        free = self._free
        if self._can_close:
            sites -= {s for s in sites & self._can_close if not self._is_open(s, time)}
        queue = [(-each.priority, each.idle[0].id, 0, each) for each in self._waiting]
        queue.sort()
        while queue and sites:
            priority, _, place, cluster = heappop(queue)
            if sites.isdisjoint(cluster.site_set):
                continue
            run = cluster.idle[place]
            if site := self._choose(run, cluster, sites):
                self._start(self._take(cluster, place), site, time)
                if not free[site]:
                    sites.remove(site)
            else:
                place += 1
            if sites and place < len(cluster.idle):
                heappush(queue, (priority, cluster.idle[place].id, place, cluster))

    def _choose(self, run: JobRun, cluster: _IdleRuns, sites: set[str]) -> str | None:
        if len(sites) == 1:
            (site,) = sites
            return None if site == run.avoid else site
        free, avoid = self._free, run.avoid
        slots = {site: free[site] for site in cluster.sites if site in sites and site != avoid}
        if len(slots) > 1:
            return self._run.scenario.rng(run.job.key, run.attempt).pick("site", slots)
        return next(iter(slots), None)

    def _is_open(self, site: str, time: int) -> bool:
        reopens = self._run.draws.sites[site].next_start(time)
        if time < reopens < NEVER and self._reopens.get(site) != reopens:
            self._reopens[site] = reopens
            heappush(self.events, (reopens, -1, site, None))
        return reopens == time

    def _take(self, cluster: _IdleRuns, place: int) -> JobRun:
        run = cluster.idle[place]
        del cluster.idle[place]
        if not cluster.idle:
            self._waiting.remove(cluster)
        return run

    def _start(self, run: JobRun, site: str, time: int) -> None:
        job, worker = run.job, self._run.draws.sites[site]
        timeline = worker.run(job.node.task.ad, job.key, run.attempt, time, run.forced_exit_code)
        run.timeline = timeline
        run.phase, run.site, run.started = ACTIVE, site, time
        run.ends = timeline.ends - timeline.started + time
        run.cut, run.exit_code = timeline.cut, timeline.exit_code
        self._free[site] -= 1
        self.started.append(run)
        if run.ends < NEVER:
            heappush(self.events, (run.ends, run.id, site, run))
