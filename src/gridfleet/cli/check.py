"""`gridfleet check`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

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
)
from gridfleet.analysis.sample_coverage import coverage
from gridfleet.cli import options
from gridfleet.cli.coverage import coverage_parts
from gridfleet.cli.output import print_json, show, table
from gridfleet.common.formatting import long_duration
from gridfleet.common.units import SECOND
from gridfleet.scenario.plugins import Plugin

Parts = Iterator[Table | Text | str]


@click.command()
@click.argument("scenario", required=False)
@click.option("--seed", type=click.IntRange(0, 10**15), metavar="N", help="Its seed.")
@click.option("--until", type=options.duration, help="Stop at this simulated time, such as 30d.")
@click.option("--set", "changes", multiple=True, metavar="KEY=VALUE", help="Change a scenario key.")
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
    """Validate a scenario without running it, do its timer arithmetic, and weigh its load.

    SCENARIO is a bundled name or a file; demo by default. Exits 2 if it is not valid, and
    otherwise 0, whatever the warnings.
    """
    loaded = options.NewRun(scenario, seed, until, changes, db=None, force=False).load(plugins)
    timers = check_timers(loaded.scenario, loaded.samples)
    covered = coverage(loaded.scenario, loaded.samples)
    notes = [*timers.notes, *loaded.notices]
    if as_json:
        samples = [asdict(each) for each in covered]
        print_json({"scenario": loaded.name, **asdict(timers), "samples": samples, "notes": notes})
    else:
        show(*_parts(loaded.name, timers), *coverage_parts(covered), *_notes(notes))


def _parts(name: str, timers: CheckResult) -> Parts:
    count = len(timers.warnings)
    verdict = f"Valid, with {count or 'no'} warning{'s' * (count != 1)}"
    yield Text.assemble((verdict, "bold yellow" if count else "bold green"), f": {name}")
    if count:
        yield from ("", _list("!", [warning.message for warning in timers.warnings], "yellow"))
    before = Period(0, None, None, None)
    for period in timers.periods:
        when = f", with the settings at {_time(period.start)}" * (len(timers.periods) > 1)
        yield from _news(before, period, when)
        before = period
    if timers.outages:
        yield from _section("This scenario's outages", _outages(timers.outages))


def _news(before: Period, period: Period, when: str) -> Parts:
    """The parts of a period that are not as they were."""
    if (transfer := period.transfer) and transfer != before.transfer:
        timelines = _timelines(transfer.timelines, with_latest=True)
        yield from _section(f"Transfers, from creation{when}", timelines)
        yield from ("", _links(transfer.links))
        if transfer.post_job:
            yield from ("", _post_job(transfer.post_job, transfer.links))
        yield from ("", Text("Assuming:", "dim"), _list("-", transfer.assumptions, "dim"))
    if (node := period.node) and node != before.node:
        yield from _section(f"Nodes, if their jobs took no time{when}", _timelines(node.timelines))
    if (publication := period.publication) and publication != before.publication:
        timelines = _timelines(publication.timelines)
        yield from _section(f"Publication, from the first attempt{when}", timelines)
        yield from ("", f"DBS outage survived: {_survived(publication.outage_survived)}.")


def _notes(notes: Sequence[str]) -> Parts:
    if notes:
        yield ""
        yield from (Text.assemble(("Note: ", "yellow"), note) for note in notes)


def _section(title: str, body: Table) -> Parts:
    yield from ("", Text(title, "bold underline"), body)


def _list(mark: str, lines: Sequence[str], style: str) -> Table:
    """A table, so that a line that wraps keeps its indent."""
    result = table("", "")
    for line in lines:
        result.add_row(mark, line, style=style)
    return result


def _timelines(timelines: Sequence[Timeline], *, with_latest: bool = False) -> Table:
    headers = ["error", "attempt", "cooloff before", "earliest start", "latest start"]
    width = len(headers) - (not with_latest)
    result = table(*headers[:width], right=range(1, width))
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
        more = f" and {len(each.links) - 1:,} more" * (len(each.links) > 1)
        result.add_row(
            f"{each.links[0]}{more}{' (jobs)' * each.of_jobs}",
            _time(each.copy) + " (p99.9)" * (not each.copy_is_bounded),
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


def _outages(outages: Sequence[OutageVerdict]) -> Table:
    result = table("fault", "meets", "lasts", "bound", "survived", right=[2, 3])
    for each in outages:
        if not each.within_bound:
            verdict = Text("not surely", "bold red")
        elif each.risks:
            verdict = Text(f"yes, barring {', '.join(each.risks)}", "yellow")
        else:
            verdict = Text("surely", "green")
        times = _time(each.duration), _survived(each.longest_survived)
        result.add_row(each.fault, f"{each.entity}s", *times, verdict)
    return result


def _survived(length: Seconds) -> str:
    return "any" if length is None else _time(length) if length else "none"


def _range(low: Seconds, high: Seconds) -> str:
    return _time(low) if low == high else f"{_time(low)} to {_time(high)}"


def _time(value: Seconds) -> str:
    return "no limit" if value is None else long_duration(round(value * SECOND), exact=True)
