"""The links that a scenario's transfers can take, and how long a copy on each can last."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gridfleet.common.distributions import Distribution
from gridfleet.common.units import HORIZON, NEVER, SECOND, next_multiple
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.faults import Fault, FaultKind
from gridfleet.settings.grid import FtsSettings
from gridfleet.settings.samples import Measured, Sampled, Samples
from gridfleet.settings.sites import link_name
from gridfleet.settings.work import RequestSpec, TaskSpec, Work

QUANTILE = 0.999
"""Stands in for the longest draw of a distribution that has none."""


class Route(NamedTuple):
    source: str
    destination: str
    of_jobs: bool
    copy: int
    bounded: bool
    fails: bool
    """At random, with no fault."""
    crowded: bool
    """More files can take the link than it has slots."""

    @property
    def link(self) -> str:
        return link_name(self.source, self.destination)

    def meets(self, outage: Fault) -> bool:
        everywhere = outage.kind is FaultKind.OUTAGE and outage.target == "fts"
        return everywhere or outage.hits_link(self.source, self.destination)


class _Flow(NamedTuple):
    ends: tuple[str, str]
    of_jobs: bool
    size: int
    files: int
    """The largest file, and the most files. NEVER if not known."""


def has_work(scenario: Scenario) -> bool:
    return any((scenario.requests, scenario.tasks, scenario.jobs, scenario.transfers))


def links(scenario: Scenario) -> list[str]:
    """Those that its work can take."""
    return sorted({link_name(*flow.ends) for flow in _flows(scenario)})


def routes(scenario: Scenario, samples: Iterable[Samples]) -> list[Route]:
    measured = next((each for each in samples if each.service is Sampled.FTS), None)
    sizes: dict[tuple[tuple[str, str], bool], int] = {}
    files: Counter[tuple[str, str]] = Counter()
    for flow in _flows(scenario) if has_work(scenario) else _likely_flows(scenario, measured):
        key = flow.ends, flow.of_jobs
        sizes[key] = max(flow.size, sizes.get(key, 0))
        files[flow.ends] += flow.files
    flows = (_Flow(ends, of_jobs, size, files[ends]) for (ends, of_jobs), size in sizes.items())
    return [
        _route(scenario, flow, measured.at(link_name(*flow.ends)) if measured else None)
        for flow in flows
    ]


def replayed(
    scenario: Scenario, ends: Sequence[str], samples: Measured | None
) -> tuple[FtsSettings, Distribution | Measured]:
    """A link's settings and durations. Samples come after `[[links]]`, and before `grid.fts`."""
    link, own = scenario.link(*ends), scenario.overrides(*ends)
    if not samples:
        return link, link.duration
    measured = {
        "throughput": NEVER,
        "failure_rate": len(samples.failures) / len(samples.durations),
        "errors": Counter(samples.failures) or link.errors,
    }
    return link.replace(**measured | own), own.get("duration", samples)


def _route(scenario: Scenario, flow: _Flow, samples: Measured | None) -> Route:
    link, duration = replayed(scenario, flow.ends, samples)
    (copy, bounded), throughput = _longest(duration), link.throughput
    if throughput < NEVER:
        copy = NEVER if flow.size >= NEVER else min(copy + flow.size * SECOND // throughput, NEVER)
    crowded = flow.files > link.slots_per_link
    return Route(*flow.ends, flow.of_jobs, copy, bounded, link.failure_rate > 0, crowded)


def _longest(duration: Distribution | Measured) -> tuple[int, bool]:
    if isinstance(duration, Measured):
        return max(duration.durations), True
    if duration.uniform:
        return duration.uniform.max, True
    if (longest := duration.quantile(QUANTILE)) == duration.median:
        return round(longest), True
    return min(next_multiple(int(longest) + 1, SECOND), HORIZON), False


def _flows(scenario: Scenario) -> Iterator[_Flow]:
    for spec in scenario.transfers:
        yield _Flow((str(spec.source), str(spec.destination)), False, spec.size, _arrivals(spec))
    for task in scenario.tasks:
        if files := _arrivals(task) * task.jobs * task.outputs_per_job:
            for site in scenario.eligible(task.site_whitelist, task.site_blacklist):
                yield _Flow((site, str(task.destination)), True, task.output_size, files)
    moved = any({"site_whitelist", "site_blacklist"} & a.edits.keys() for a in scenario.actions)
    inherited = {each.destination for each in scenario.requests if each.destination}
    for request in scenario.requests:
        size = _largest_output(scenario, request)
        lists = request.site_whitelist, request.site_blacklist
        for site in scenario.farm if moved or request.resubmits else scenario.eligible(*lists):
            for destination in [request.destination] if request.destination else sorted(inherited):
                yield _Flow((site, destination), True, size, NEVER)


def _likely_flows(scenario: Scenario, measured: Samples | None) -> Iterator[_Flow]:
    """A scenario with no work, such as a preset, is checked for a task that would extend it."""
    named = (link_name(link.source, link.destination) for link in scenario.links)
    for link in ("*->*", *named, *(measured.places if measured else ())):
        source, _, destination = link.partition("->")
        yield _Flow((source, destination), True, TaskSpec().output_size, NEVER)


def _arrivals(work: Work) -> int:
    return work.count if work.count is not None else NEVER if work.rate else 1


def _largest_output(scenario: Scenario, request: RequestSpec) -> int:
    """NEVER where the jobs are not known until others have run."""
    throughputs = scenario.grid.fts.throughput, *(link.throughput for link in scenario.links)
    if all((each or NEVER) >= NEVER for each in throughputs):
        return 0  # sizes do not matter, and splitting is slow
    if request.chain or request.resubmits:
        return NEVER
    jobs = (job for portion in scenario.plan(request).portions() for job in portion.slices)
    events = max((job.events for job in jobs), default=0)
    return round(request.size_per_event * request.filter_efficiency * events)
