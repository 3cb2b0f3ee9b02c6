"""`gridfleet check`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

import click
from rich.table import Table
from rich.text import Text

from gridfleet.analysis.check import check_timers
from gridfleet.analysis.check.results import (
    Attempt,
    CheckResult,
    LinkBounds,
    OutageVerdict,
    Period,
    PostJobBounds,
    Seconds,
    Timeline,
    windows_within,
)
from gridfleet.analysis.sample_coverage import Coverage, coverage
from gridfleet.cli import options
from gridfleet.cli.output import Parts, notes, print_json, section, show, table
from gridfleet.common.formatting import (
    counted,
    listed,
    long_duration,
    percent,
    plural,
    seconds,
)
from gridfleet.common.units import SECOND
from gridfleet.scenario.plugins import Plugin
from gridfleet.settings.samples import Sampled

_MOST_SHOWN = 40
_UNUSED_SHOWN = 5
_UNIT_NAMES = {"1ms": "milliseconds", "1s": "seconds", "1m": "minutes", "1h": "hours", "1d": "days"}


@click.command()
@options.scenario
@options.plugins
@options.json_output
def check(
    scenario: str | None,
    seed: int | None,
    until: int | None,
    changes: tuple[str, ...],
    plugins: tuple[Plugin, ...],
    as_json: bool,
) -> None:
    """Validate a scenario without running it, work out what its timers allow, and estimate its
    load.

    SCENARIO is a bundled name or a file, and the default is `demo`. The exit status is 2 if it is
    not valid, and otherwise 0, whatever the warnings.
    """
    loaded = options.NewRun(scenario, seed, until, changes, db=None, force=False).load(plugins)
    timers = check_timers(loaded.scenario, loaded.samples)
    covered = coverage(loaded.scenario, loaded.samples)
    remarks = [*timers.notes, *loaded.notices]
    if as_json:
        samples = [asdict(each) for each in covered]
        print_json(
            {"scenario": loaded.name, **asdict(timers), "samples": samples, "notes": remarks}
        )
    else:
        show(*_parts(loaded.name, timers), *_samples(covered), *notes(remarks))


def _parts(name: str, timers: CheckResult) -> Parts:
    count = len(timers.warnings)
    verdict = f"Valid, with {counted(count, 'warning')}" if count else "Valid, with no warnings"
    yield Text.assemble((verdict, "bold yellow" if count else "bold green"), f": {name}")
    if count:
        yield from ("", _bullets("!", [warning.message for warning in timers.warnings], "yellow"))
    before = Period(0, None, None, None)
    for period in timers.periods:
        when = f", with the settings at {_time(period.start)}" if len(timers.periods) > 1 else ""
        yield from _period_changes(before, period, when)
        before = period
    if timers.outages:
        yield from section("This scenario's outages", _outages(timers.outages))


def _period_changes(before: Period, period: Period, when: str) -> Parts:
    """The parts of a period that differ from the period before it."""
    if (transfer := period.transfer) and transfer != before.transfer:
        timelines = _timelines(transfer.timelines, with_latest=True)
        yield from section(f"Transfers, from creation{when}", timelines)
        yield from ("", _links(transfer.links))
        if transfer.post_job:
            yield from ("", _post_job(transfer.post_job, transfer.links), _files(transfer.links))
        yield from ("", Text("Assuming:", "dim"), _bullets("-", transfer.assumptions, "dim"))
    if (node := period.node) and node != before.node:
        yield from section(f"Nodes, if their jobs took no time{when}", _timelines(node.timelines))
    if (publication := period.publication) and publication != before.publication:
        timelines = _timelines(publication.timelines)
        yield from section(f"Publication, from the first attempt{when}", timelines)
        yield from ("", f"DBS outage survived: {_survived(publication.outage_survived)}.")


def _bullets(mark: str, lines: Sequence[str], style: str) -> Table:
    """A table, so that a line that wraps keeps its indent."""
    result = table("", "")
    for line in lines:
        result.add_row(mark, line, style=style)
    return result


def _timelines(timelines: Sequence[Timeline], *, with_latest: bool = False) -> Table:
    headers = ["error", "attempt", "cooloff before", "earliest start"]
    if with_latest:
        headers.append("latest start")
    width = len(headers)
    result = table(*headers, right=range(1, width))
    for timeline in timelines:
        label = repr(timeline.error) if timeline.error else "other" if timelines[1:] else "any"
        last = 0
        for each in timeline.attempts:
            if each.attempt > last + 1:
                result.add_row("", "...")
            times = _cooloff(each), _time(each.earliest), _time(each.latest)
            result.add_row(*("" if last else label, str(each.attempt), *times)[:width])
            last = each.attempt
        if timeline.max_attempts != last:
            result.add_row("", f"... {timeline.max_attempts or 'unlimited'}")
    return result


def _cooloff(attempt: Attempt) -> str:
    return _range(attempt.shortest_wait, attempt.longest_wait) if attempt.attempt > 1 else ""


def _links(links: Sequence[LinkBounds]) -> Table:
    """Headers take two lines, so that the table fits a narrow terminal."""
    headers = (
        *("longest\ncopy", "worst\nstage-out", "stalled\nstage-out"),
        *("outage\nsurvived", "hang\nsurvived"),
    )
    result = table("links", *headers, right=range(1, 6))
    for each in links:
        more = f" and {len(each.links) - 1:,} more" if len(each.links) > 1 else ""
        result.add_row(
            f"{each.links[0]}{more}{' (jobs)' if each.of_jobs else ''}",
            _time(each.copy) if each.copy_is_bounded else f"{_time(each.copy)} (p99.9)",
            *map(_time, (each.stage_out, each.stage_out_stalled)),
            *map(_survived, (each.outage_survived, each.hang_survived)),
        )
    return result


def _post_job(bounds: PostJobBounds, links: Sequence[LinkBounds]) -> str:
    if (limit := bounds.earliest_kill) is None:
        return "PostJob waits for ever."
    slowest = next(each for each in links if each.of_jobs)
    worst, stalled = (
        f"leaves {_time(limit - time)}" if time is not None and time < limit else "does not fit"
        for time in (slowest.stage_out, slowest.stage_out_stalled)
    )
    return (
        f"PostJob gives up after {_range(limit, bounds.latest_kill)}. "
        f"The worst stage-out {worst}, and a stalled one {stalled}."
    )


def _files(links: Sequence[LinkBounds]) -> Text:
    bounds = [
        (each.file_outage_survived, each.file_hang_survived) for each in links if each.of_jobs
    ]
    outage, hang = (
        _survived(min((time for time in times if time is not None), default=None))
        for times in zip(*bounds, strict=True)
    )
    return Text(
        f"With its node's reruns, a job's file survives: outage {outage}, hang {hang}.", "bold"
    )


def _outages(outages: Sequence[OutageVerdict]) -> Table:
    result = table("fault", "meets", "lasts", "bound", "survived", right=[2, 3])
    for each in outages:
        if not each.within_bound and each.share_survived is not None:
            verdict = Text(windows_within(each), "bold red")
        elif not each.within_bound:
            verdict = Text("not surely", "bold red")
        elif each.risks:
            verdict = Text(f"yes, barring {', '.join(each.risks)}", "yellow")
        else:
            verdict = Text("surely", "green")
        lasts = _time(each.duration)
        if each.share_survived is not None:
            lasts = "varies" if each.duration is None else f"up to {lasts}"
        times = lasts, _survived(each.longest_survived)
        result.add_row(each.fault, plural(each.entity), *times, verdict)
    return result


def _survived(length: Seconds) -> str:
    return "any" if length is None else _time(length) if length else "none"


def _range(low: Seconds, high: Seconds) -> str:
    return _time(low) if low == high else f"{_time(low)} to {_time(high)}"


def _time(value: Seconds) -> str:
    return "no limit" if value is None else long_duration(round(value * SECOND), exact=True)


def _samples(found: Iterable[Coverage]) -> Parts:
    for each in found:
        kind = "link" if each.service is Sampled.FTS else "site"
        yield from section(f"Samples: {Path(each.file).name}, {counted(each.rows, 'row')}")
        unit = _UNIT_NAMES.get(each.unit, f"units of {each.unit}")
        yield Text(f"Durations with no unit of their own are read as {unit}.")
        for rows in each.left_out:
            yield Text.assemble(("Left out ", "yellow"), f"are {rows}.")
        if each.sampled:
            yield _sampled_places(each, kind)
        if each.unsampled:
            names = listed(each.unsampled, _MOST_SHOWN)
            yield Text.assemble((f"{kind.title()}s with no samples: ", "yellow"), names)
        if each.unused:
            yield Text(
                f"In the file, but no work uses them: {listed(each.unused, _UNUSED_SHOWN)}", "dim"
            )
        if each.errors:
            yield from ("", _sampled_errors(each))
        hidden = max(len(each.sampled), len(each.unsampled), len(each.errors)) > _MOST_SHOWN
        if hidden:
            yield Text("--json lists them all.", "dim")


def _sampled_places(samples: Coverage, kind: str) -> Table:
    overridden = "overridden" if any(place.overridden for place in samples.sampled) else ""
    result = table(kind, "rows", "failed", "p50", "p95", overridden, right=range(1, 5))
    for place in samples.sampled[:_MOST_SHOWN]:
        figures = percent(place.failure_share), seconds(place.p50), seconds(place.p95)
        result.add_row(place.name, f"{place.rows:,}", *figures, ", ".join(place.overridden))
    if (more := len(samples.sampled) - _MOST_SHOWN) > 0:
        result.add_row(f"and {more:,} more")
    return result


def _sampled_errors(samples: Coverage) -> Table:
    """The commonest of each verdict, so that a rare permanent error is not lost among the rest."""
    fts = samples.service is Sampled.FTS
    last = ("then its node", "error") if fts else ("", "exit code")
    result = table("rows", "verdict", "attempts", *last, right=[0, 2])
    seen, left_out = Counter[str](), Counter[str]()
    for each in samples.errors:
        seen[each.verdict] += 1
        if seen[each.verdict] > _MOST_SHOWN:
            left_out[each.verdict] += each.rows
            continue
        result.add_row(
            f"{each.rows:,}",
            Text(each.verdict, "red" if each.verdict == "permanent" else ""),
            "" if each.verdict == "unknown" else str(each.attempts or "unlimited"),
            {True: "is retried", False: "fails", None: ""}[each.node_retried],
            str(each.error),
        )
    for verdict, rows in left_out.items():
        result.add_row(f"{rows:,}", verdict, "", "", f"and {seen[verdict] - _MOST_SHOWN:,} more")
    return result
