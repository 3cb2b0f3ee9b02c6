"""Counts the outages that seeds hold, of those faults whose times are drawn by chance.

Such outages are the independent events behind an interval: the files of one outage share its fate.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from gridfleet.common.units import HORIZON, SECOND, parse_rate
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.workload import unused_sites
from gridfleet.settings.faults import Fault
from gridfleet.settings.work import KINDS, TraceableWork, Work
from gridfleet.sweep.aggregate import RunResult

ENOUGH = 100
ENOUGH_OF_EACH = 10
"""So that frequent short outages cannot stand in for rare long ones."""


def drawn_faults(scenario: Scenario) -> list[Fault]:
    """The faults that differ from seed to seed."""
    return [
        fault
        for fault in scenario.faults
        if not fault.windows
        and any(each and each.fixed is None for each in (fault.every, fault.duration))
    ]


def latency_metrics(scenario: Scenario) -> list[str]:
    """What `OutageCount` needs of a run: how long the work usually takes once it has arrived."""
    entities = {
        "node": scenario.tasks or scenario.requests,
        "job": scenario.jobs,
        "transfer": scenario.transfers,
    }
    names = [f"{entity}.latency.median" for entity, work in entities.items() if work]
    return names if drawn_faults(scenario) else []


class OutageCount:
    """Counts those that hold while there is work, and not at a site that no work uses."""

    def __init__(self, scenario: Scenario, run: RunResult) -> None:
        self._scenario = scenario
        work: list[Work] = [entry for kind in KINDS for entry in getattr(scenario, kind)]
        latency = max((run.metrics.get(n) or 0 for n in latency_metrics(scenario)), default=0)
        last = max((_last_arrival(each) for each in work), default=0) + round(latency * SECOND)
        self._start = min((each.at for each in work), default=0)
        self._end = min(last, scenario.until or HORIZON)
        self._unused = unused_sites(scenario)
        self._faults = {
            fault.name
            for fault in drawn_faults(scenario)
            if not self._unused.issuperset(fault.targets([site.name for site in scenario.sites]))
        }
        self._by_seed: dict[int, Counter[str]] = {}

    def on(self, seeds: Iterable[int]) -> dict[str, int]:
        """By fault. It is empty if no fault is drawn."""
        total: Counter[str] = Counter()
        for seed in seeds if self._faults else ():
            if seed not in self._by_seed:
                self._by_seed[seed] = Counter(self._windows(seed))
            total.update(self._by_seed[seed])
        return {name: total[name] for name in sorted(self._faults)}

    def _windows(self, seed: int) -> Iterator[str]:
        for calendar in self._scenario.replace(seed=seed).calendars:
            fault = calendar.fault
            if fault.name in self._faults and fault.target not in self._unused:
                yield from (fault.name for _ in calendar.between(self._start, self._end))


def shortfall(seen: dict[str, int]) -> float:
    """How many times as many outages it would take to decide. Up to 1, there are enough."""
    if not seen:
        return 0
    # Where none was seen, one more seed might have had one.
    return max(ENOUGH / max(sum(seen.values()), 1), ENOUGH_OF_EACH / max(min(seen.values()), 1))


def _last_arrival(work: Work) -> int:
    """For Poisson arrivals, its mean."""
    if isinstance(work, TraceableWork) and work.traced_places:
        return work.at + max(place.last for place in work.traced_places)
    if work.rate is None:
        return work.at
    spans = [HORIZON if work.lasts is None else work.lasts]
    if work.count is not None:
        spans.append(int(max(work.count - 1, 0) / parse_rate(work.rate)))
    return work.at + min(spans)
