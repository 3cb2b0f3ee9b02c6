"""What a scenario's work asks of links, slots and tape drives: its routes and mean flows."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple, Self

from gridfleet.common.distributions import Distribution
from gridfleet.common.states import JOB, NODE, TRANSFER, Job, Node, Request, Transfer
from gridfleet.common.units import HORIZON, NEVER, SECOND, next_multiple, parse_rate
from gridfleet.core.requests import UNFINISHED
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.workload import count_arrivals, has_work, transfer_ends
from gridfleet.settings.faults import Fault, FaultKind
from gridfleet.settings.grid import FtsSettings, GridSettings, bottleneck, link_name
from gridfleet.settings.samples import Measured, Sampled, Samples
from gridfleet.settings.work import (
    Input,
    JobSpec,
    JobWork,
    RequestSpec,
    StorageType,
    TaskSpec,
    TraceableWork,
    TracePlace,
    TransferSpec,
    Work,
)

_SHARES = [(n + 0.5) / 200 for n in range(200)]
"""The quantiles by which a distribution is approximated."""
QUANTILE = 0.999
"""Used as the longest draw of a distribution that has no upper limit."""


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
    """The 5th percentile of their time in a slot."""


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


class _JobBatch(NamedTuple):
    """The jobs that each arrival of one entry of the scenario runs."""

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
        for spec in filter(_runs_here, self._scenario.jobs):
            for place in spec.traced_places if (eligible := self._sites(spec)) else ():
                runtimes = quantiles(spec.runtime) if place.mean is None else [place.mean]
                time = SlotTimes.of(runtimes, self._scenario.grid)
                own = frozenset(place.sites).intersection(eligible) or frozenset(eligible)
                yield Demand(_traced_flow(spec, place, time.mean), own, time.quickest)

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
            if Transfer.labelled(spec.state) not in TRANSFER.live:
                continue
            for place in spec.traced_places:
                size = spec.size if place.mean is None else place.mean
                found[link_name(*spec.ends_of(place))].append(_traced_flow(spec, place, size))
            if not spec.trace:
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

    def _stage_out(self, site: str) -> Iterator[tuple[_JobBatch, Flow]]:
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
        count = count_arrivals(self._scenario, work)
        if work.rate is None:
            return Flow(work.at, work.at, each * count, size)
        rate = parse_rate(work.rate)
        if work.lasts is None and work.count is not None:  # it ends with the run, at the latest
            count = min(count, math.ceil(max(0, HORIZON - work.at) * rate))
        return Flow(work.at, work.at + float(count / rate), each * count, size)

    def _sites(self, work: JobWork) -> list[str]:
        return self._scenario.eligible(work.site_whitelist, work.site_blacklist)

    def _shares(self, work: JobWork) -> dict[str, float]:
        """The share of its jobs that each site gets, in proportion to its slots."""
        slots = {site: self._scenario.farm[site] for site in self._sites(work)}
        total = sum(slots.values())
        return {site: count / total for site, count in slots.items()}

    def _times(self, jobs: _JobBatch, site: str) -> SlotTimes:
        return self._measured_times.get(site, jobs.times)

    def _failure_rate(self, work: JobWork, site: str) -> float:
        for rate in (work.failure_rate, self._failure_rates[site]):
            if rate is not None:
                return rate
        if measured := self._measured.get(site):
            return measured.failure_share
        return self._scenario.grid.condor.failure_rate


def _traced_flow(spec: TraceableWork, place: TracePlace, size: float) -> Flow:
    """As if the rows came evenly. A `count` takes the same share of every place's."""
    share = (spec.count or 0) / sum(each.rows for each in spec.traced_places)
    start = spec.at + place.first
    return Flow(start, start + (place.last - place.first) * share, place.rows * share, size)


def _runs_here(spec: JobSpec) -> bool:
    return spec.submit and not spec.external and Job.labelled(spec.state) in JOB.live


def _has_run(task: TaskSpec) -> bool:
    return Node.labelled(task.state) in (Node.DEFERRED, Node.TRANSFERRING)


def _jobs(scenario: Scenario) -> Iterator[_JobBatch]:
    """Only a request's first task counts, since the others depend on how it ends."""
    for request in scenario.requests:
        if request.resubmits or Request.labelled(request.state) not in UNFINISHED:
            continue
        elements = scenario.plan(request).element_work()
        if events := [job.events for element in elements for job in element.slices]:
            mean = fmean(events)
            runtimes = [time * mean for time in quantiles(request.time_per_event)]
            size = request.size_per_event * request.filter_efficiency * mean
            times = SlotTimes.of(runtimes, scenario.grid)
            yield _JobBatch(request, len(events), times, (), 1, size, str(request.destination))
    for task in scenario.tasks:
        if Node.labelled(task.state) in NODE.live and not _has_run(task):
            yield _JobBatch(
                task,
                task.jobs,
                SlotTimes.of(quantiles(task.runtime), scenario.grid),
                task.inputs,
                task.outputs_per_job,
                task.output_size,
                str(task.destination),
                release_time=task.jobs * task.release_every,
            )
    for spec in scenario.jobs:
        if _runs_here(spec) and not spec.trace:
            yield _JobBatch(
                spec, 1, SlotTimes.of(quantiles(spec.runtime), scenario.grid), spec.inputs
            )


class Route(NamedTuple):
    """A link, as either the outputs of jobs or the other transfers use it."""

    source: str
    destination: str
    of_jobs: bool
    copy: int
    """The longest that one attempt takes; if not `bounded`, its QUANTILE."""
    bounded: bool
    fails: bool
    """Copies fail at random, without any fault."""
    crowded: bool
    """More files can take the link than it has slots."""
    sharers: int = 1
    """The most copies that can share its bandwidth. `copy` is its time among so many."""

    @property
    def link(self) -> str:
        return link_name(self.source, self.destination)

    def meets(self, outage: Fault) -> bool:
        everywhere = outage.kind is FaultKind.OUTAGE and outage.target == "fts"
        return everywhere or outage.hits_link(self.source, self.destination)


class _Traffic(NamedTuple):
    ends: tuple[str, str]
    of_jobs: bool
    size: int
    files: int
    """The largest file, and the most files. NEVER if not known."""
    batch: Hashable = None
    """The same for each of the links that one set of files may take."""


def routes(scenario: Scenario, samples: Iterable[Samples]) -> list[Route]:
    measured = next((each for each in samples if each.service is Sampled.FTS), None)
    sizes: dict[tuple[tuple[str, str], bool], int] = {}
    files: Counter[tuple[str, str]] = Counter()
    traffic = [*(_traffic(scenario) if has_work(scenario) else _likely_traffic(scenario, measured))]
    sharers = _sharers(scenario, traffic)
    for flow in traffic:
        key = flow.ends, flow.of_jobs
        sizes[key] = max(flow.size, sizes.get(key, 0))
        files[flow.ends] += flow.files
    flows = (_Traffic(ends, of_jobs, size, files[ends]) for (ends, of_jobs), size in sizes.items())
    return [
        _route(scenario, flow, measured.at(link_name(*flow.ends)) if measured else None, sharers)
        for flow in flows
    ]


def _sharers(scenario: Scenario, traffic: Iterable[_Traffic]) -> dict[int, int]:
    """By bottleneck, the most copies that can move at once: no more than its files or its slots."""
    by_link: defaultdict[int, Counter[tuple[str, str]]] = defaultdict(Counter)
    by_batch: defaultdict[int, dict[Hashable, int]] = defaultdict(dict)
    for flow in traffic:
        if (place := bottleneck(scenario.links, *flow.ends)) is not None:
            by_link[place][flow.ends] += flow.files
            by_batch[place][flow.batch] = flow.files
    return {
        place: min(
            sum(min(files, scenario.link(*ends).slots_per_link) for ends, files in links.items()),
            sum(by_batch[place].values()),
        )
        for place, links in by_link.items()
    }


def link_with_samples(
    scenario: Scenario, ends: Sequence[str], samples: Measured | None
) -> tuple[FtsSettings, Distribution | Measured]:
    """A link's settings and durations. Samples come after `[[links]]`, and before `grid.fts`."""
    link, own = scenario.link(*ends), scenario.overrides(*ends)
    if not samples:
        return link, link.duration
    measured = {
        "throughput": NEVER,
        "failure_rate": samples.failure_share,
        "errors": Counter(samples.failures) or link.errors,
    }
    return link.replace(**measured | own), own.get("duration", samples)


def _route(
    scenario: Scenario, flow: _Traffic, samples: Measured | None, sharers: dict[int, int]
) -> Route:
    link, duration = link_with_samples(scenario, flow.ends, samples)
    copy, bounded = _longest(duration)
    moving, among = _time_to_move(flow.size, link.throughput), 1
    if (place := bottleneck(scenario.links, *flow.ends)) is not None:
        among = max(sharers[place], 1)
        bandwidth = scenario.links[place].bandwidth or NEVER
        # Rounded up, since it ends at the next whole millisecond.
        shared = next_multiple(flow.size * among * SECOND, bandwidth) // bandwidth
        moving = NEVER if flow.size >= NEVER else max(moving, shared)
    copy = min(copy + moving, NEVER)
    outages = (fault for fault in scenario.faults if fault.delay and fault.hits_link(*flow.ends))
    copy = max([copy, *(fault.delay or 0 for fault in outages)])
    crowded = flow.files > link.slots_per_link
    return Route(*flow.ends, flow.of_jobs, copy, bounded, link.failure_rate > 0, crowded, among)


def _time_to_move(size: int, per_second: int) -> int:
    if per_second >= NEVER:
        return 0
    return NEVER if size >= NEVER else size * SECOND // per_second


def _longest(duration: Distribution | Measured) -> tuple[int, bool]:
    if isinstance(duration, Measured):
        return max(duration.durations), True
    if duration.longest < NEVER:
        return duration.longest, True
    return min(next_multiple(int(duration.quantile(QUANTILE)) + 1, SECOND), HORIZON), False


def _traffic(scenario: Scenario) -> Iterator[_Traffic]:
    for number, (entry, pairs) in enumerate(transfer_ends(scenario)):
        arrivals = entry.count if entry.count is not None else NEVER if entry.rate else 1
        match entry:
            case TransferSpec() if entry.trace:
                for place in entry.traced_places:
                    size = entry.size if place.largest is None else place.largest
                    yield _Traffic(entry.ends_of(place), False, size, place.rows, (number, place))
                continue
            case TransferSpec():
                size, files = entry.size, arrivals
            case TaskSpec():
                size, files = entry.output_size, arrivals * entry.jobs * entry.outputs_per_job
            case RequestSpec():
                size, files = _largest_output(scenario, entry), NEVER
        for ends in pairs:
            yield _Traffic(ends, not isinstance(entry, TransferSpec), size, files, number)


def _likely_traffic(scenario: Scenario, measured: Samples | None) -> Iterator[_Traffic]:
    """A scenario with no work, such as a preset, is checked for a task that would extend it."""
    named = (link_name(link.source, link.destination) for link in scenario.links)
    for link in ("*->*", *named, *(measured.places if measured else ())):
        source, _, destination = link.partition("->")
        yield _Traffic((source, destination), True, TaskSpec().output_size, NEVER)


def _largest_output(scenario: Scenario, request: RequestSpec) -> int:
    """NEVER where the jobs are not known until others have run."""
    rates = [rate for link in scenario.links for rate in (link.throughput, link.bandwidth)]
    if all((each or NEVER) >= NEVER for each in (scenario.grid.fts.throughput, *rates)):
        return 0  # sizes do not matter, and splitting is slow
    if request.chain or request.resubmits:
        return NEVER
    jobs = (job for portion in scenario.plan(request).element_work() for job in portion.slices)
    events = max((job.events for job in jobs), default=0)
    return round(request.size_per_event * request.filter_efficiency * events)
