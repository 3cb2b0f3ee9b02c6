"""The plots of a run, each with the text and numbers that go beside it."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gridfleet.analysis import timeseries
from gridfleet.analysis.exposure import Exposure
from gridfleet.analysis.failures import FailureCount, failures
from gridfleet.analysis.metrics import Metrics, Population
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.statistics import statistic
from gridfleet.analysis.summary import RETRIED, TIMED
from gridfleet.analysis.timeline import WorkTimeline
from gridfleet.common.formatting import counted, percent, plural
from gridfleet.common.units import SECOND, show_duration
from gridfleet.scenario.expectations import Metric
from gridfleet.settings.calendars import Calendar, Window
from gridfleet.settings.faults import AT_POINTS, FaultKind, SiteResource
from gridfleet.web.pages import colours, plots, time_plots
from gridfleet.web.pages.plots import Figure, Line
from gridfleet.web.pages.time_plots import Mark, TimeAxis

_MOST_ATTEMPTS = 10
_MOST_SITES = 12
_FAILURES = {
    "job": ("Failed runs of jobs", "runs", "site"),
    "node": ("Nodes that failed for good", "nodes", "last site"),
    "transfer": ("Failed attempts of transfers", "attempts", "destination"),
    "publication": ("Failed attempts to publish", "attempts", "service"),
}
"""By entity: the title, what is counted, and what the rows are."""


class StateCharts(NamedTuple):
    entity: str
    under_way: Figure | None
    ended: Figure | None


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
    db, now, scenario = run_db.db, run_db.clock_state.now(), run_db.in_force()
    metrics, failed = Metrics(db, now, scenario), failures(db)
    calendars = [each for each in scenario.calendars if each.fault.kind not in AT_POINTS]
    marks = _marks(run_db, {each: each.between(0, now) for each in calendars}, lambda _: True)
    present = [metrics.of(entity) for entity in TIMED if metrics.of(entity).states]
    retried = [each for each in present if each.machine.entity in RETRIED]
    sites = list(_sites(run_db, now, metrics, failed["job"]))
    return Charts(
        states=list(_states(db, present, now, marks)),
        latency=[*_file_latency(metrics), *map(_latency, present)],
        cooloff=[_cooloff(each) for each in retried if each.cooloff],
        attempts=[_attempts(each) for each in retried if each.attempts],
        slots=_slots(timeseries.slots(db, now), sites, sum(scenario.farm.values()), marks),
        sites=sites,
        failures=[_failures(entity, found) for entity, found in failed.items() if found],
    )


def timeline(run_db: RunDatabase, work: WorkTimeline, now: int) -> list[Figure]:
    """With the faults that bear on this work, and no others."""
    subject, exposure = work.subject, Exposure(run_db, work, now)
    drawn = [part for part in work.parts if not part.entity.endswith("_file") or part is subject]
    title = f"Timeline of {subject.entity.replace('_', ' ')} {subject.id}"
    marks = _marks(run_db, exposure.windows(), exposure.depends_on)
    return time_plots.timeline(title, drawn, marks, now)


def _marks(
    run_db: RunDatabase,
    windows: Mapping[Calendar, Iterable[Window]],
    shows_daemon: Callable[[str], bool],
) -> list[Mark]:
    """Those windows of faults, the strikes on daemons, and the changes of settings."""
    marks = []
    for calendar, each in windows.items():
        fault = calendar.fault
        details = [] if fault.target == "*" else [fault.target]
        details += [] if fault.kind is FaultKind.OUTAGE else [fault.kind]
        details += ["compute"] if fault.affects == (SiteResource.COMPUTE,) else []
        label = _fault_label(fault.name, *details)
        marks += [Mark(label, start, end, fault.name) for start, end in each]
    marks += [
        Mark(_fault_label(name, daemon), start, end or start, name)
        for name, daemon, start, end in timeseries.strikes(run_db.db)
        if shows_daemon(daemon)
    ]
    return marks + [
        Mark(f"set {change.key}", change.at, change.at, change.key, colours.BLUE)
        for change in run_db.changes
        if not change.key.startswith("outage.")  # which is among the faults
    ]


def _fault_label(name: str, *details: str) -> str:
    added = ", ".join(each for each in details if each not in name)
    return f"fault {name} ({added})" if added else f"fault {name}"


def _states(
    db: sqlite3.Connection, present: list[Population], now: int, marks: list[Mark]
) -> Iterator[StateCharts]:
    ends = {each.machine.entity: timeseries.active_until(db, each.machine, now) for each in present}
    # A request waits days to be archived, which would squeeze the other plots into a corner.
    of_requests = ends.pop("request", 0)
    shared = max(ends.values(), default=0) or of_requests or now
    axes = {end: TimeAxis(0, end, marks) for end in {shared, of_requests or shared}}
    for each in present:
        end = of_requests or shared if each.machine.entity == "request" else shared
        yield StateCharts(
            each.machine.entity,
            _under_way(db, each, axes[end], end),
            _ended(db, each, axes[end], end),
        )


def _under_way(db: sqlite3.Connection, work: Population, axis: TimeAxis, end: int) -> Figure | None:
    live, name = work.machine.live, plural(work.machine.entity)
    found = timeseries.states(db, live, end)
    shown = [state for state in live if any(found.means.get(state, ()))]
    if not shown:
        return None
    lines = [Line(state.label, colours.of_state(state), found.means[state]) for state in shown]
    title = f"{name.capitalize()} under way"
    return time_plots.averages(title, axis, found.times, lines, found.peaks, of=name)


def _ended(db: sqlite3.Connection, work: Population, axis: TimeAxis, end: int) -> Figure | None:
    settled, name = work.machine.settled, plural(work.machine.entity)
    found = timeseries.states(db, settled, end)
    shown = [state for state in settled if any(found.counts.get(state, ()))]
    if not shown:
        return None
    lines = [Line(state.label, colours.of_state(state), found.counts[state]) for state in shown]
    later = sum(work.states[state] for state in settled) - sum(line.counts[-1] for line in lines)
    note = f"{later:,} more arrived later, in a final state" if later else ""
    title = f"{name.capitalize()} that have ended"
    return time_plots.totals(title, axis, found.times, lines, of=name, note=note)


def _times(seconds: Sequence[float], *statistics: str) -> dict[str, str]:
    found = {name: statistic(name, seconds) for name in statistics}
    return {name: show_duration(each * SECOND) for name, each in found.items() if each is not None}


def _latency(population: Population) -> SpreadChart:
    share = population.value("unsuccessful", "share")
    return _time_taken(population.machine.entity, population.latency, "did not succeed", share)


def _file_latency(metrics: Metrics) -> Iterator[SpreadChart]:
    if (lost := metrics.value(Metric.parse("file.lost.share"))) is not None:
        yield _time_taken("file", metrics.files.latency(), "did not arrive", lost)


def _time_taken(
    entity: str, seconds: Sequence[float], failed: str, share: float | None
) -> SpreadChart:
    facts = _times(seconds, "p50", "p95", "max") | {failed: percent(share)}
    if not seconds:
        return SpreadChart(entity, None, facts)
    name, note = plural(entity), counted(len(seconds), entity)
    note += f"; it leaves out the {percent(share)} that {failed}" if share else ""
    title = f"Latency of {name}"
    figure = plots.histogram(title, seconds, colours.BLUE, x="latency", of=name, note=note)
    return SpreadChart(entity, figure, facts)


def _cooloff(population: Population) -> SpreadChart:
    seconds, entity = population.cooloff, population.machine.entity
    facts = {"waits": f"{len(seconds):,}"} | _times(seconds, "min", "median", "max")
    title = f"Cooloffs of {plural(entity)}"
    figure = plots.histogram(title, seconds, colours.AMBER, x="wait", of="waits")
    return SpreadChart(entity, figure, facts)


def _attempts(population: Population) -> SpreadChart:
    attempts = population.attempts
    found = Counter(min(attempt, _MOST_ATTEMPTS) for attempt in attempts)
    counts = {
        f"{n}{'+' if n == _MOST_ATTEMPTS < attempts[-1] else ''}": found[n]
        for n in range(1, max(found) + 1)
    }
    facts = {"mean": f"{sum(attempts) / len(attempts):.3f}", "max": f"{attempts[-1]:,}"}
    name = plural(population.machine.entity)
    figure = plots.bars(f"Attempts of {name}", counts, colours.VIOLET, x="attempts made", of=name)
    return SpreadChart(population.machine.entity, figure, facts)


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
    busy: timeseries.TimeSeries[str], sites: list[SiteUse], slots: int, marks: list[Mark]
) -> Figure | None:
    if not any(busy.peaks):
        return None
    named, rest = sites[: len(colours.SERIES)], sites[len(colours.SERIES) :]
    lines = [Line(site.name, site.colour, busy.means[site.name]) for site in named]
    if rest:
        others = zip(*(busy.means[site.name] for site in rest), strict=True)
        lines.append(Line(f"{len(rest)} more", colours.GREY, list(map(sum, others))))
    axis = TimeAxis(0, busy.times[-1], marks)
    ceiling = Line("all slots", colours.GREY, [slots] * len(busy.peaks))
    title = "Slots in use, by site"
    return time_plots.averages(
        title, axis, busy.times, lines, busy.peaks, of="slots", ceiling=ceiling
    )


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
    title, what, place = _FAILURES[entity]
    title = f"{title}, by {place} and reason"
    figure = plots.stacked_rows(title, sites, lines, x=f"{what} (number)", y=place)
    return FailureChart(entity, figure, reasons)


def _group_rare(counts: Counter[str], most: int, what: str) -> dict[str, str]:
    """Maps names, the commonest first, to labels. Those after the first `most` share one label."""
    rest = f"{len(counts) - most} more {what}"
    return {
        name: name if rank < most or len(counts) == most + 1 else rest
        for rank, (name, _) in enumerate(counts.most_common())
    }
