"""What a seed decides under every retry policy: the work that arrives, and each attempt's draws.

Draws are keyed, so they do not depend on the policy. They are made when a run first needs them,
and the process keeps them for the next run on the same seed.
"""

import gc
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, TypeVar

from gridfleet.analysis.files import Labels
from gridfleet.common.rng import child_key, key_of
from gridfleet.common.units import NEVER, next_multiple
from gridfleet.core.arrivals import arrival_times
from gridfleet.core.jobs import bound_to_fail, reads_site_storage
from gridfleet.core.tasks import Profile
from gridfleet.run.components import interval, time_limit
from gridfleet.scenario.loader import Loaded
from gridfleet.services.fts_link import Copy, FtsLink
from gridfleet.services.job_run import Ad, Reads, RunTimeline
from gridfleet.services.negotiator import worker_nodes
from gridfleet.services.sampling import job_draw, transfer_draw, with_overrides
from gridfleet.settings.calendars import Calendar, Outages
from gridfleet.settings.faults import FaultKind, SiteResource
from gridfleet.settings.grid import link_name
from gridfleet.settings.shared import SharedSettings
from gridfleet.settings.traces import trace_of
from gridfleet.settings.work import TaskSpec, TransferSpec

T = TypeVar("T")

AttemptKeys = tuple[int, tuple[int, ...]]
"""Of an attempt of a node: its job's key, and those of its transfers."""

MOST_KEPT = 500_000
"""The jobs and transfers whose draws a process keeps, unless one run has more."""


class _Faultless:
    """Tells quickly whether some faults leave a stretch of time alone."""

    def __init__(self, calendars: Sequence[Calendar]) -> None:
        self._calendars = calendars
        self._start = self._end = 0

    def between(self, start: int, end: int) -> bool:
        if not self._start <= start < self._end:
            windows = [window.start for each in self._calendars if (window := each.next(start))]
            self._start, self._end = start, min(windows, default=NEVER)
        return end < self._end


class LinkDraws:
    """The copies between two sites."""

    def __init__(self, draws: "Draws", source: str, destination: str) -> None:
        scenario = self._scenario = draws.scenario
        self.rules = FtsLink(scenario, source, destination)
        self.slots = self.rules.settings.slots_per_link
        self.queue_timeout = self.rules.settings.queue_timeout
        self._ends = source, destination
        self._samples = draws.samples
        self._faultless = _Faultless(scenario.link_calendars("fts", source, destination))
        self._depends_on_start = scenario.faults_of(FaultKind.SLOW_LINK, FaultKind.FALSE_FAILURE)
        self._copies: defaultdict[int, dict[int, Copy]] = defaultdict(dict)
        self._times: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self._failures: defaultdict[int, dict[int, str]] = defaultdict(dict)
        """By attempt and key. Without a bottleneck, the last two are all that is kept of a copy."""

    def outcome(
        self, key: int, attempt: int, size: int, start: int, doom: str | None
    ) -> tuple[int, str | None]:
        """When and how a copy ends, if it shares no bandwidth."""
        if doom or self._depends_on_start:
            return self.rules.outcome(self._draw(key, attempt, size, start, doom))
        if (time := self._times[attempt].get(key)) is None:
            copy = self._draw(key, attempt, size, start, None)
            time = self._times[attempt][key] = copy.least
            if copy.failure:
                self._failures[attempt][key] = copy.failure
        failure = self._failures[attempt].get(key)
        if self._faultless.between(start, start + time):
            return start + time, failure
        return self.rules.outcome(Copy(start, time, time, size, failure))

    def plan(self, key: int, attempt: int, size: int, start: int, doom: str | None) -> Copy:
        if doom or self._depends_on_start:
            return self._draw(key, attempt, size, start, doom)
        if copy := self._copies[attempt].get(key):
            return Copy(start, *copy[1:])
        copy = self._copies[attempt][key] = self._draw(key, attempt, size, start, None)
        return copy

    def _draw(self, key: int, attempt: int, size: int, start: int, doom: str | None) -> Copy:
        scenario = self._scenario
        rng = scenario.rng(key, attempt)
        if scenario.grid.fts.samples and (
            sample := transfer_draw(scenario, rng, *self._ends).among(self._samples)
        ):
            duration, error = with_overrides(sample, scenario.overrides(*self._ends), rng, size)
            return self.rules.plan(rng, start, size, sampled=duration, doom=doom or error)
        return self.rules.plan(rng, start, size, doom=doom)


class SiteDraws:
    """The job runs at one site."""

    def __init__(self, draws: "Draws", name: str) -> None:
        scenario = self._scenario = draws.scenario
        self._name = name
        self._samples = draws.samples
        self._worker = draws.workers[name]
        self.next_start = self._worker.next_start
        self._undisturbed = replace(self._worker, outages=Outages([]))
        compute = scenario.site_calendars(name, SiteResource.COMPUTE)
        compute += scenario.service_calendars("condor")
        self._faultless = _Faultless(compute)
        storage = scenario.site_calendars(name, SiteResource.STORAGE)
        self._faultless_with_storage = _Faultless(compute + storage)
        self._has_faults = bool(compute or storage)
        self._replicas = [[Outages(storage)]]
        alike = name if scenario.grid.condor.samples else self._worker.failure_rate
        self._timelines = draws.timelines[alike]

    def run(
        self, ad: Ad, key: int, attempt: int, start: int, forced_exit_code: int | None
    ) -> RunTimeline:
        """A run that meets no fault is the same whenever it starts, so it is drawn for time 0."""
        if forced_exit_code:
            ad = ad.replace(payload=bound_to_fail(ad.payload, forced_exit_code))
        else:
            timelines = self._timelines[attempt]
            if (timeline := timelines.get(key)) is None:
                timeline = timelines[key] = self._draw(ad, key, attempt, 0, faults=False)
            if not self._has_faults:
                return timeline
            faultless = self._faultless_with_storage if ad.reads else self._faultless
            if faultless.between(start, start + timeline.ends):
                return timeline
        return self._draw(ad, key, attempt, start, faults=True)

    def _draw(self, ad: Ad, key: int, attempt: int, start: int, *, faults: bool) -> RunTimeline:
        rng = self._scenario.rng(key, attempt)
        worker = self._worker if faults else self._undisturbed
        if self._scenario.grid.condor.samples:
            draw = job_draw(self._scenario, self._name, ad.payload, rng)
            worker = replace(worker, sample=draw.among(self._samples))
        if faults and ad.reads:
            worker = replace(worker, replicas=self._replicas)
        return worker.run(ad, 1, rng, start, [])


class TaskRoute:
    """What the transfers of one task between two sites have in common."""

    def __init__(self, spec: TaskSpec | TransferSpec, labels: Labels, link: LinkDraws) -> None:
        self.spec = spec
        self.labels = labels
        self.link = link
        self.size = spec.output_size if isinstance(spec, TaskSpec) else spec.size
        self.group = labels.user, labels.source, labels.destination
        """Transfers with the same go into the same FTS jobs."""


@dataclass(eq=False)
class TaskDraws:
    draws: "Draws"
    spec: TaskSpec
    name: str
    ad: Ad
    _routes: dict[str, TaskRoute] = field(default_factory=dict)

    def __post_init__(self) -> None:
        spec, key = self.spec, key_of(f"task {self.name}")
        assert spec.destination
        self.labels = Labels(self.name, None, spec.user, None, spec.destination)
        self.sites, self.priority, self.queue = self.ad.site_set, spec.priority, spec.queue
        self.cluster = self.priority, self.sites
        """Condor takes the idle jobs that have the same in their order."""
        self.node_keys = [child_key(key, number) for number in range(1, spec.jobs + 1)]
        self.first_keys = [self._keys(node, 1) for node in self.node_keys]
        self.later_keys = cache(self._keys)

    def _keys(self, node: int, attempt: int) -> AttemptKeys:
        job, outputs = child_key(node, attempt), range(1, self.spec.outputs_per_job + 1)
        return job, tuple([child_key(job, n) for n in outputs])

    def route(self, site: str) -> TaskRoute:
        if site not in self._routes:
            self._routes[site] = self.draws.route(self.spec, self.labels._replace(source=site))
        return self._routes[site]


class BareTransfer(NamedTuple):
    time: int
    key: int
    route: TaskRoute
    size: int
    number: int


class DrawnWork(NamedTuple):
    """In the order in which it is created."""

    tasks: Sequence[tuple[int, TaskDraws, Sequence[int]]]
    """Each with its time, and the numbers of its nodes."""
    transfers: list[BareTransfer]


class Draws:
    """Of one seed. It reads nothing of the scenario that `_identity` leaves out."""

    def __init__(self, loaded: Loaded) -> None:
        scenario = loaded.scenario
        self.scenario: SharedSettings = scenario
        self.samples = loaded.samples
        self.workers = worker_nodes(scenario) if scenario.tasks else {}
        self.timelines: defaultdict[object, defaultdict[int, dict[int, RunTimeline]]]
        self.timelines = defaultdict(lambda: defaultdict(dict))
        """By what sets a site's runs apart from another's, then by attempt and key."""
        self.first_tries: object = None
        """See first_tries.py."""
        self.more_arrives = False
        """After the time limit."""
        self._traces = loaded.traces
        self._links: dict[str, LinkDraws] = {}
        self.routes: list[TaskRoute] = []
        self._tick, self._until = interval(scenario, "arrivals"), time_limit(scenario, None, 0)
        self.ads = [self._ad(spec) for spec in scenario.tasks]
        tasks = self._in_order(map(self._tasks, scenario.tasks, self.ads))
        transfers = self._in_order(map(self._transfers, scenario.transfers))
        self.work = DrawnWork(
            [(time, task, range(1, task.spec.jobs + 1)) for time, task in tasks],
            [BareTransfer(time, *rest) for time, rest in transfers],
        )
        nodes = sum(t.spec.jobs * (1 + t.spec.outputs_per_job) for _, t, _ in self.work.tasks)
        self.size = 100 + nodes + len(self.work.transfers)

    @cached_property
    def sites(self) -> dict[str, SiteDraws]:
        return {name: SiteDraws(self, name) for name in self.scenario.farm if self.workers}

    def route(self, spec: TaskSpec | TransferSpec, labels: Labels) -> TaskRoute:
        assert labels.source
        if (name := link_name(labels.source, labels.destination)) not in self._links:
            self._links[name] = LinkDraws(self, *name.split("->"))
        self.routes.append(TaskRoute(spec, labels, self._links[name]))
        return self.routes[-1]

    def _ad(self, spec: TaskSpec) -> Ad:
        scenario = self.scenario
        return Ad(
            payload=Profile.of(spec, spec.runtime, spec.cores).payload,
            sites=tuple(scenario.eligible(spec.site_whitelist, spec.site_blacklist)),
            priority=spec.priority,
            has_output=spec.outputs_per_job > 0,
            reads=Reads() if scenario.storage_outages and reads_site_storage(spec.inputs) else None,
        )

    def _tasks(self, spec: TaskSpec, ad: Ad) -> Iterator[tuple[int, TaskDraws]]:
        for number, time in enumerate(arrival_times(self.scenario, spec, 0, spec.at), start=1):
            yield time, TaskDraws(self, spec, spec.id_of(number), ad)

    def _transfers(
        self, spec: TransferSpec
    ) -> Iterator[tuple[int, tuple[int, TaskRoute, int, int]]]:
        scenario, key = self.scenario, key_of(f"transfer {spec.name}")
        assert spec.source and spec.destination
        rows: Iterable[tuple[int, str, str, int]]
        if spec.trace:
            rows = trace_of(spec, self._traces).transfers(spec, scenario.sites)
        else:
            times = arrival_times(scenario, spec, 0, spec.at)
            rows = ((time, spec.source, spec.destination, spec.size) for time in times)
        routes: dict[tuple[str, str], TaskRoute] = {}
        for number, (time, source, destination, size) in enumerate(rows, start=1):
            if (route := routes.get((source, destination))) is None:
                labels = Labels(spec.name, None, spec.user, source, destination)
                route = routes[source, destination] = self.route(spec, labels)
            yield time, (child_key(key, number), route, size, number)

    def _in_order(self, entries: Iterable[Iterator[tuple[int, T]]]) -> Iterator[tuple[int, T]]:
        """The items of all entries as they are created, each at the tick after its arrival.

        Within a tick, the entry whose item came first has all of its items created first.
        """
        found = []
        for entry in entries:
            for tick, group in groupby(entry, lambda each: next_multiple(each[0], self._tick)):
                if tick > self._until:
                    self.more_arrives = True
                    break
                first = NEVER
                for time, item in group:
                    first = min(first, time)
                    found.append((first, tick, item))
        found.sort(key=itemgetter(0))
        return ((tick, item) for _, tick, item in found)


_kept: OrderedDict[object, Draws] = OrderedDict()


def draws_of(loaded: Loaded) -> Draws:
    """From the last run on this seed, if the process still has them."""
    identity = _identity(loaded)
    if (draws := _kept.pop(identity, None)) is None:
        _make_room(0)
        draws = Draws(loaded)
    _make_room(draws.size)
    _kept[identity] = draws
    return draws


def _make_room(needed: int) -> None:
    """Forget the seeds that were used longest ago."""
    size, forgotten = needed + sum(each.size for each in _kept.values()), 0
    while _kept and size - forgotten > MOST_KEPT:
        forgotten += _kept.popitem(last=False)[1].size
    if forgotten + needed > MOST_KEPT / 4:
        gc.collect()  # old rows refer to each other, and the collector is off during a run


def _identity(loaded: Loaded) -> object:
    """Samples and traces are in it by their hashes."""
    scenario = loaded.scenario
    policy = {"retry", "daemons", "safeguards", "expect"}
    return scenario.model_dump_json(exclude=policy), interval(scenario, "arrivals")
