"""The load that a scenario's work puts on slots, tape drives and links, as steady flows."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple, Self

from gridfleet.common.distributions import Distribution
from gridfleet.common.states import JOB, NODE, TRANSFER, Job, Node, Request, Transfer
from gridfleet.common.units import HORIZON, SECOND, parse_rate
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.grid import GridSettings
from gridfleet.settings.samples import Measured, Samples
from gridfleet.settings.sites import link_name
from gridfleet.settings.work import Input, JobWork, StorageType, TaskSpec, Work

_SHARES = [(n + 0.5) / 200 for n in range(200)]
"""The quantiles that stand for a distribution."""


class Flow(NamedTuple):
    """Items that arrive evenly from `start` to `end`, or all at once if those are equal."""

    start: float
    end: float
    items: float
    size: float
    """Of each item: the time that it holds a slot, or a file's bytes."""
    awaited: bool = False
    """PostJob waits for these files."""

    def arrived(self, since: float, until: float) -> float:
        if self.start == self.end:
            return self.items if since <= self.start <= until else 0
        overlap = max(0, min(until, self.end) - max(since, self.start))
        return self.items * overlap / (self.end - self.start)


class Demand(NamedTuple):
    """The jobs of one entry of the scenario, and the sites at which they may run."""

    flow: Flow
    sites: frozenset[str]
    quickest: float
    """The time in a slot that all but a twentieth of them exceed."""


class SlotTimes(NamedTuple):
    """How long some jobs hold their slots."""

    mean: float
    quickest: float
    spread: float
    """From the first quartile to the third."""
    in_time: float
    """The share that no limit on their time cuts off."""

    @classmethod
    def of(cls, runtimes: Sequence[float], grid: GridSettings) -> Self:
        wrapper, count = grid.wrapper, len(runtimes)
        overhead = fmean(quantiles(wrapper.import_time)) + fmean(quantiles(wrapper.export_time))
        limit = min(wrapper.wall_limit, grid.condor.running_timeout)
        times = [overhead + min(time, limit) for time in runtimes]
        spread = times[count * 3 // 4] - times[count // 4]
        return cls(fmean(times), times[count // 20], spread, bisect_right(runtimes, limit) / count)


class Jobs(NamedTuple):
    """What each arrival of one entry of the scenario runs."""

    work: JobWork
    each: int
    times: SlotTimes
    inputs: Sequence[Input] = ()
    outputs: int = 0
    output_size: float = 0
    destination: str = ""
    release_time: int = 0
    """From an arrival to the release of its last job."""


@lru_cache(maxsize=256)
def _quantiles(written: str) -> list[float]:
    return list(map(Distribution.model_validate_json(written).quantile, _SHARES))


def quantiles(source: Distribution | Measured) -> list[float]:
    if isinstance(source, Distribution):
        return _quantiles(source.model_dump_json())
    durations = sorted(source.durations)
    return [durations[int(share * len(durations))] for share in _SHARES]


def backlogs(flows: Iterable[Flow], slots: int) -> dict[float, float]:
    """At each time that a flow starts or ends, how long the slots need for all that they have."""
    bursts: defaultdict[float, float] = defaultdict(float)
    rate_changes: defaultdict[float, float] = defaultdict(float)
    for flow in flows:
        work = flow.items * flow.size / slots
        if flow.start == flow.end:
            bursts[flow.start] += work
        else:
            rate_changes[flow.start] += work / (flow.end - flow.start)
            rate_changes[flow.end] -= work / (flow.end - flow.start)
    found, backlog, rate, last = {}, 0.0, 0.0, 0.0
    for time in sorted({*bursts, *rate_changes}):
        backlog = found[time] = max(0, backlog + (rate - 1) * (time - last)) + bursts[time]
        rate, last = rate + rate_changes[time], time
    return found


class Load:
    def __init__(self, scenario: Scenario, job_samples: Samples | None) -> None:
        self._scenario = scenario
        measured = {site: job_samples.at(site) for site in scenario.farm} if job_samples else {}
        self._measured = {site: each for site, each in measured.items() if each}
        self._measured_times = {
            site: SlotTimes.of(quantiles(each), scenario.grid)
            for site, each in self._measured.items()
        }
        self._failure_rates = {site.name: site.failure_rate for site in scenario.sites}
        self._jobs = [(jobs, self._shares(jobs.work)) for jobs in _jobs(scenario)]

    def jobs(self) -> Iterator[Demand]:
        for jobs, sites in self._jobs:
            if sites:
                times = [self._times(jobs, site) for site in sites]
                mean = fmean([each.mean for each in times], list(sites.values()))
                flow = self._arrivals(jobs.work, jobs.each, mean)
                yield Demand(flow, frozenset(sites), min(each.quickest for each in times))

    def streams_of_recalls(self) -> Iterator[Flow]:
        """A file that jobs share is read once, so it is no stream."""
        hpss = self._scenario.grid.hpss
        for jobs, _ in self._jobs:
            for file in jobs.inputs:
                if jobs.work.rate and file.type is StorageType.HPSS and not file.path:
                    time = fmean(quantiles(hpss.mount)) + file.size * SECOND / hpss.read_rate
                    yield self._arrivals(jobs.work, jobs.each, time)

    def files(self) -> dict[str, list[Flow]]:
        """By link, the first attempts of its transfers."""
        found = defaultdict(list)
        for spec in self._scenario.transfers:
            if Transfer.labelled(spec.state) in TRANSFER.live:
                link = link_name(str(spec.source), str(spec.destination))
                found[link].append(self._arrivals(spec, 1, spec.size))
        for task in filter(_has_run, self._scenario.tasks):
            if (sites := self._sites(task)) and task.transfer_state in (None, "NEW", "ACQUIRED"):
                files = self._arrivals(task, task.jobs * task.outputs_per_job, task.output_size)
                found[link_name(sites[0], str(task.destination))].append(
                    files._replace(awaited=True)
                )
        for site in self._scenario.farm:
            for jobs, outputs in self._stage_out(site):
                found[link_name(site, jobs.destination)].append(outputs)
        return found

    def _stage_out(self, site: str) -> Iterator[tuple[Jobs, Flow]]:
        """The files that a site's jobs make, if it runs them in order of arrival."""
        slots, here = self._scenario.farm[site], []
        for jobs, sites in self._jobs:
            if site in sites:
                each = jobs.each * sites[site]
                flow = self._arrivals(jobs.work, each, self._times(jobs, site).mean)
                here.append((jobs, each, flow))
        backlog = backlogs((flow for _, _, flow in here), slots)
        for jobs, each, flow in reversed(here):
            # `together` start at once. The first ends at `first`, and the last at `last`.
            together = min(each if jobs.work.rate else flow.items, flow.items, slots)
            last = flow.end + backlog[flow.end]
            if flow.start == flow.end:  # it is behind the earlier entries, and ahead of the later
                backlog[flow.start] -= flow.items * flow.size / slots
            elif backlog[flow.end]:
                last += flow.size
            elif flow.items:  # the last arrival comes one interval before its stream ends
                interval = (flow.end - flow.start) * each / flow.items
                last += flow.size * (1 + (each - together) / slots) - interval
            first = flow.start + max(0, backlog[flow.start]) + flow.size
            if jobs.release_time:
                together, last = 0, max(last, first + flow.end - flow.start + jobs.release_time)
            _, _, spread, in_time = self._times(jobs, site)
            files = jobs.outputs * in_time * (1 - self._failure_rate(jobs.work, site))
            for start, end, count in (
                (max(0, first - spread), first + spread, together),
                (first, max(first, last) + spread, flow.items - together),
            ):
                if count * files > 0:
                    yield jobs, Flow(start, end, count * files, jobs.output_size, awaited=True)

    def _arrivals(self, work: Work, each: float, size: float) -> Flow:
        if work.rate is None:
            return Flow(work.at, work.at, each * (1 if work.count is None else work.count), size)
        rate, lasts = parse_rate(work.rate), work.lasts
        if lasts is None:
            open_ended = work.count is None and self._scenario.until
            lasts = max(0, (open_ended or HORIZON) - work.at)
        count = math.ceil(lasts * rate)
        if work.count is not None:
            count = min(count, work.count)
        return Flow(work.at, work.at + float(count / rate), each * count, size)

    def _sites(self, work: JobWork) -> list[str]:
        return self._scenario.eligible(work.site_whitelist, work.site_blacklist)

    def _shares(self, work: JobWork) -> dict[str, float]:
        """The share of its jobs that each site gets, in proportion to its slots."""
        slots = {site: self._scenario.farm[site] for site in self._sites(work)}
        total = sum(slots.values())
        return {site: count / total for site, count in slots.items()}

    def _times(self, jobs: Jobs, site: str) -> SlotTimes:
        return self._measured_times.get(site, jobs.times)

    def _failure_rate(self, work: JobWork, site: str) -> float:
        for rate in (work.failure_rate, self._failure_rates[site]):
            if rate is not None:
                return rate
        if measured := self._measured.get(site):
            return len(measured.failures) / len(measured.durations)
        return self._scenario.grid.condor.failure_rate


def _has_run(task: TaskSpec) -> bool:
    return Node.labelled(task.state) in (Node.DEFERRED, Node.TRANSFERRING)


def _jobs(scenario: Scenario) -> Iterator[Jobs]:
    """Of a request, those of its first task: the others depend on how these end."""
    for request in scenario.requests:
        if request.resubmits or Request.labelled(request.state) > Request.RUNNING_CLOSED:
            continue
        portions = scenario.plan(request).portions()
        if events := [job.events for portion in portions for job in portion.slices]:
            mean = fmean(events)
            runtimes = [time * mean for time in quantiles(request.time_per_event)]
            size = request.size_per_event * request.filter_efficiency * mean
            times = SlotTimes.of(runtimes, scenario.grid)
            yield Jobs(request, len(events), times, (), 1, size, str(request.destination))
    for task in scenario.tasks:
        if Node.labelled(task.state) in NODE.live and not _has_run(task):
            yield Jobs(
                *(
                    task,
                    task.jobs,
                    SlotTimes.of(quantiles(task.runtime), scenario.grid),
                    task.inputs,
                ),
                *(task.outputs_per_job, task.output_size, str(task.destination)),
                release_time=task.jobs * task.release_every,
            )
    for spec in scenario.jobs:
        if spec.submit and not spec.external and Job.labelled(spec.state) in JOB.live:
            yield Jobs(spec, 1, SlotTimes.of(quantiles(spec.runtime), scenario.grid), spec.inputs)
