"""Condor in the fast engine: free slots go to idle jobs. See services/negotiator.py."""

from collections import defaultdict, deque

from gridfleet.common.units import NEVER
from gridfleet.fast.rows import JobRow
from gridfleet.fast.state import Events, RunState
from gridfleet.services.job_run import Interruption


class FastCondor:
    def __init__(self, run: RunState) -> None:
        self._scenario = scenario = run.scenario
        self._sites = run.draws.sites
        self._idle_timeout = scenario.grid.condor.idle_timeout
        self._can_close = {site for site in scenario.farm if run.draws.scenario.closures(site)}
        self._free = dict(sorted(scenario.farm.items()))
        self._idle: defaultdict[tuple[int, frozenset[str]], deque[JobRow]] = defaultdict(deque)
        """Oldest first, by `TaskDraws.cluster`. None is empty."""
        self._reopens: dict[str, int] = {}
        self.events = Events[JobRow | str]()
        """When a job leaves its slot, or a site reopens."""
        self.started: list[JobRow] = []
        self.ended: list[JobRow] = []
        """These two are for the wrapper to take."""
        self.expired: list[JobRow] = []
        """For submitd to take."""

    def submit(self, jobs: list[JobRow], now: int) -> None:
        """Condor must have been advanced to now."""
        for job in jobs:
            job.queued = now
            self._idle[job.task.cluster].append(job)
        self._match(now, {site: slots for site, slots in self._free.items() if slots})
        self.advance(now)

    def remove(self, jobs: list[JobRow], now: int) -> None:
        for job in jobs:
            if job.ends > now:
                job.ends, job.cut = now, Interruption.REMOVED
                if job.slot:
                    self.events.add(now, job)
        left = [job for idle in self._idle.values() for job in idle if not job.cut]
        self._idle.clear()
        for job in left:
            self._idle[job.task.cluster].append(job)
        self.advance(now)

    def advance(self, now: int) -> None:
        following, free, offered = self.events.current, self._free, dict[str, int]()
        for time, event in self.events.take(now):
            if isinstance(event, str):
                if free[event]:
                    offered[event] = free[event]
            elif event.ends == time and (site := event.slot):  # unless it was removed
                offered[site] = free[site] = free[site] + 1
                self.ended.append(event)
            if following and following[0][0] == time:
                continue  # the slots of one instant are offered together
            if self._idle:
                if self._idle_timeout < NEVER:
                    self._expire(time)
                self._match(time, dict(sorted(offered.items())) if len(offered) > 1 else offered)
            offered.clear()
        if self._idle_timeout < NEVER:
            self._expire(now)

    def next_expiry(self) -> int:
        if self._idle_timeout >= NEVER or not self._idle:
            return NEVER
        return min(idle[0].queued for idle in self._idle.values()) + self._idle_timeout

    def _expire(self, time: int) -> None:
        for cluster, idle in list(self._idle.items()):
            while idle and idle[0].queued + self._idle_timeout <= time:
                job = idle.popleft()
                job.ends, job.cut = job.queued + self._idle_timeout, Interruption.IDLE_TOO_LONG
                self.expired.append(job)
            if not idle:
                del self._idle[cluster]

    def _match(self, time: int, offered: dict[str, int]) -> None:
        """Fill these free slots, whose sites are in the order of their names."""
        if self._can_close:
            offered = {site: slots for site, slots in offered.items() if self._is_open(site, time)}
        while offered and (job := self._take_first(offered)):
            if len(offered) == 1:
                (site,) = offered
            else:
                site = self._choose(job, offered)
            offered[site] = self._free[site] = offered[site] - 1
            if not offered[site]:
                del offered[site]
            timeline = job.timeline = self._sites[site].run(
                job.task.ad, job.key, job.attempt, time, job.forced_exit_code
            )
            job.slot, job.started, job.cut = site, time, timeline.cut
            job.ends = timeline.ends - timeline.started + time
            self.started.append(job)
            self.events.add(job.ends, job)

    def _take_first(self, offered: dict[str, int]) -> JobRow | None:
        """Of the idle jobs that may run in one of these slots."""
        first = None
        for (_, sites), idle in self._idle.items():
            if sites.isdisjoint(offered):
                continue
            for job in idle:
                if job.avoid not in offered or len(sites.intersection(offered)) > 1:
                    if first is None or _rank(job) < _rank(first):
                        first, cluster = job, idle
                    break
        if first:
            cluster.remove(first)
            if not cluster:
                del self._idle[first.task.cluster]
        return first

    def _choose(self, job: JobRow, offered: dict[str, int]) -> str:
        sites, avoid = job.task.sites, job.avoid
        if avoid or len(sites) < len(self._free):
            offered = {site: n for site, n in offered.items() if site in sites and site != avoid}
        return self._scenario.rng(job.key, job.attempt).pick("site", offered)

    def _is_open(self, site: str, time: int) -> bool:
        reopens = self._sites[site].next_start(time) if site in self._can_close else time
        if time < reopens != self._reopens.get(site):
            self._reopens[site] = reopens
            self.events.add(reopens, site)
        return reopens == time


def _rank(job: JobRow) -> tuple[int, int, int]:
    """Higher priority goes first, and then the oldest."""
    return -job.task.ad.priority, job.queued, job.id
