"""The plots of a run, each with the text and numbers that go beside it."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gridfleet.analysis import timeseries
from gridfleet.analysis.failures import FailureCount, failures
from gridfleet.analysis.metrics import Metrics, Population
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.statistics import statistic
from gridfleet.analysis.summary import RETRIED, TIMED
from gridfleet.common.formatting import percent
from gridfleet.common.states import MACHINES
from gridfleet.common.units import NEVER, SECOND, show_duration
from gridfleet.scenario.expectations import Metric
from gridfleet.settings.faults import AT_POINTS, FaultKind
from gridfleet.web.pages import colours, plots
from gridfleet.web.pages.plots import Figure, Line, Mark

_MOST_ATTEMPTS = 10
_MOST_SITES = 12
_MOST_STRIKES = 50
_CONDITIONS = (
    FaultKind.OUTAGE,
    FaultKind.STORAGE_FULL,
    FaultKind.DRAIN,
    FaultKind.SLOW_LINK,
    FaultKind.DOWN,
)


class StateCharts(NamedTuple):
    entity: str
    step: int
    under_way: Figure
    ended: Figure


class SpreadChart(NamedTuple):
    entity: str
    figure: Figure | None
    facts: dict[str, str]


class SiteUse(NamedTuple):
    name: str
    colour: str
    slots: int
    use: float | None
    runs: int
    failed: int


class FailureReason(NamedTuple):
    text: str
    colour: str
    times: int
    example: str


class FailureChart(NamedTuple):
    entity: str
    figure: Figure
    reasons: list[FailureReason]


@dataclass(frozen=True)
class Charts:
    states: list[StateCharts]
    latency: list[SpreadChart]
    cooloff: list[SpreadChart]
    attempts: list[SpreadChart]
    slots: Figure | None
    sites: list[SiteUse]
    failures: list[FailureChart]


def draw(run_db: RunDatabase) -> Charts:
    db, now, farm = run_db.db, run_db.clock_state.now(), run_db.scenario.farm
    metrics, shaded, failed = Metrics(db, now, run_db.scenario), marks(run_db), failures(db)
    present = [entity for entity in TIMED if metrics.of(entity).states]
    retried = [metrics.of(entity) for entity in RETRIED if entity in present]
    sites = list(_sites(run_db, now, metrics, failed["job"]))
    return Charts(
        states=list(_states(db, present, now, shaded)),
        latency=[*_file_latency(metrics), *(_latency(metrics.of(entity)) for entity in present)],
        cooloff=[_cooloff(each) for each in retried if each.cooloff],
        attempts=[_attempts(each) for each in retried if each.attempts],
        slots=_slots(timeseries.slots(db, now), sites, sum(farm.values()), shaded)
        if sites
        else None,
        sites=sites,
        failures=[_failures(entity, found) for entity, found in failed.items() if found],
    )


def marks(run_db: RunDatabase) -> list[Mark]:
    """Faults, and changes of settings.

    An endless fault that strikes single entities gets only a line, as it would shade everything.
    """
    found, now = [], run_db.clock_state.now()
    declared = {fault.name: fault for fault in run_db.scenario.faults}
    for calendar in run_db.scenario.calendars:
        fault = calendar.fault
        if fault.kind in AT_POINTS:
            continue
        named_alone = fault.target == declared[fault.name].target
        label = fault.name if named_alone else f"{fault.target}: {fault.name}"
        found += [
            Mark(label, start, end if fault.kind in _CONDITIONS or end < NEVER else None)
            for start, end in calendar.between(0, now)
        ]
    found += [Mark(*strike) for strike in timeseries.first_strikes(run_db.db, _MOST_STRIKES)]
    return found + [Mark(change.key, change.at, None, colours.BLUE) for change in run_db.changes]


def _states(
    db: sqlite3.Connection, entities: list[str], now: int, shaded: list[Mark]
) -> Iterator[StateCharts]:
    ends = {entity: timeseries.active_until(db, MACHINES[entity], now) for entity in entities}
    # A request waits days to be archived, which would squeeze the other plots into a corner.
    shared = max((end for entity, end in ends.items() if entity != "request"), default=0)
    for entity in entities:
        machine = MACHINES[entity]
        found = timeseries.states(db, machine, ends[entity] if entity == "request" else shared)
        under_way, ended = (
            [Line(s.label, colours.of_state(s), found.counts[s]) for s in each if s in found.counts]
            for each in (machine.live, machine.settled)
        )
        yield StateCharts(
            entity,
            found.step,
            plots.over_time(found.times, under_way, shaded),
            plots.over_time(found.times, ended, shaded, stacked=False),
        )


def _times(seconds: list[float], *statistics: str) -> dict[str, str]:
    found = {name: statistic(name, seconds) for name in statistics}
    return {name: show_duration(each * SECOND) for name, each in found.items() if each is not None}


def _latency(population: Population) -> SpreadChart:
    seconds = population.latency
    facts = _times(seconds, "p50", "p95", "max")
    facts["did not succeed"] = percent(population.value("unsuccessful", "share"))
    figure = plots.histogram(seconds, colours.BLUE) if seconds else None
    return SpreadChart(population.machine.entity, figure, facts)


def _file_latency(metrics: Metrics) -> Iterator[SpreadChart]:
    if (lost := metrics.value(Metric.parse("file.lost.share"))) is not None:
        seconds = metrics.files.latency()
        facts = _times(seconds, "p50", "p95", "max") | {"did not arrive": percent(lost)}
        figure = plots.histogram(seconds, colours.BLUE) if seconds else None
        yield SpreadChart("file", figure, facts)


def _cooloff(population: Population) -> SpreadChart:
    seconds = population.cooloff
    facts = {"waits": f"{len(seconds):,}"} | _times(seconds, "min", "median", "max")
    return SpreadChart(population.machine.entity, plots.histogram(seconds, colours.AMBER), facts)


def _attempts(population: Population) -> SpreadChart:
    attempts = population.attempts
    found = Counter(min(attempt, _MOST_ATTEMPTS) for attempt in attempts)
    counts = {
        f"{n}{'+' if n == _MOST_ATTEMPTS < attempts[-1] else ''}": found[n]
        for n in range(1, max(found) + 1)
    }
    facts = {"mean": f"{sum(attempts) / len(attempts):.3f}", "max": f"{attempts[-1]:,}"}
    return SpreadChart(population.machine.entity, plots.bars(counts, colours.VIOLET), facts)


def _sites(
    run_db: RunDatabase, now: int, metrics: Metrics, failed: list[FailureCount]
) -> Iterator[SiteUse]:
    """The busiest first. A site's use is worked out from `job.slot_use`, to save a query each."""
    farm, rows = run_db.scenario.farm, timeseries.slot_time_by_site(run_db.db, now)
    use, all_time = metrics.of("job").slot_use(), sum(time for _, _, time in rows)
    failures_at: Counter[str] = Counter()
    for failure in failed:
        failures_at[failure.site] += failure.times
    for rank, (name, runs, time) in enumerate(rows):
        colour = colours.SERIES[rank] if rank < len(colours.SERIES) else colours.GREY
        share = use and use * (time / all_time) * sum(farm.values()) / farm[name]
        yield SiteUse(name, colour, farm[name], share, runs, failures_at[name])


def _slots(
    busy: timeseries.TimeSeries[str], sites: list[SiteUse], slots: int, shaded: list[Mark]
) -> Figure:
    named, rest = sites[: len(colours.SERIES)], sites[len(colours.SERIES) :]
    idle = [0] * len(busy.times)
    lines = [Line(site.name, site.colour, busy.counts.get(site.name, idle)) for site in named]
    if rest:
        others = zip(*(busy.counts.get(site.name, idle) for site in rest), strict=True)
        lines.append(Line(f"{len(rest)} more", colours.GREY, list(map(sum, others))))
    return plots.over_time(busy.times, lines, shaded, ceiling=slots)


def _failures(entity: str, found: list[FailureCount]) -> FailureChart:
    by_site, by_reason, examples = Counter[str](), Counter[str](), dict[str, str]()
    for site, reason, times, example in found:
        by_site[site] += times
        by_reason[reason] += times
        examples.setdefault(reason, example)
    rows = _group_rare(by_site, _MOST_SITES, "sites")
    parts = _group_rare(by_reason, len(colours.SERIES), "reasons")
    cells: Counter[tuple[str, str]] = Counter()
    for site, reason, times, _ in found:
        cells[rows[site], parts[reason]] += times
    sites = list(dict.fromkeys(rows.values()))
    colour_of = dict(
        zip(dict.fromkeys(parts.values()), (*colours.SERIES, colours.GREY), strict=False)
    )
    lines = [Line(part, c, [cells[site, part] for site in sites]) for part, c in colour_of.items()]
    reasons = [
        FailureReason(reason, colour_of[parts[reason]], times, examples[reason])
        for reason, times in by_reason.most_common()
    ]
    return FailureChart(entity, plots.stacked_rows(sites, lines), reasons)


def _group_rare(counts: Counter[str], most: int, what: str) -> dict[str, str]:
    """Maps names, the commonest first, to labels. Those after the first `most` share one label."""
    rest = f"{len(counts) - most} more {what}"
    return {
        name: name if rank < most or len(counts) == most + 1 else rest
        for rank, (name, _) in enumerate(counts.most_common())
    }
