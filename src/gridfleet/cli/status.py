"""`gridfleet status`, and the summary that `soak` and `up` print too."""

import sys
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NoReturn

import click
from rich.table import Table
from rich.text import Text

from gridfleet.analysis.summary import PERCENTILES, RETRIED, SPREAD, TIMED, Summary, summarise
from gridfleet.analysis.verdict import End
from gridfleet.cli import options
from gridfleet.cli.output import (
    Parts,
    notes,
    print_json,
    section,
    show,
    states_table,
    table,
)
from gridfleet.cli.verify import invariant_parts
from gridfleet.cli.why import cause_parts
from gridfleet.common.formatting import counted, number, percent, seconds
from gridfleet.common.states import MACHINES
from gridfleet.run.database import open_run
from gridfleet.scenario.expectations import Dimension, Expectation
from gridfleet.sweep.aggregate import show_value

_VERDICTS = {
    End.FINISHED: ("Finished", "bold green"),
    End.STUCK: ("Unfinished: nothing more can happen", "bold red"),
    End.LIMIT: ("Unfinished: cut off by its limit", "bold yellow"),
    End.STOPPED: ("Unfinished: stopped", "bold yellow"),
    End.RUNNING: ("Running", "bold cyan"),
}
_ATTEMPTS_SHOWN = 8
_CAUSES_SHOWN = 8
_REASONS_SHOWN = 3


@click.command()
@options.db_to_read
@options.json_output
def status(db: Path, as_json: bool) -> None:
    """Summarise a database, live or stopped."""
    with open_run(db) as run_db:
        summary = summarise(run_db)
    print_summary(summary, as_json)


def print_and_exit(summary: Summary, as_json: bool) -> NoReturn:
    print_summary(summary, as_json)
    sys.exit(summary.exit_status)


def print_summary(summary: Summary, as_json: bool) -> None:
    if as_json:
        print_json(summary.as_dict())
    else:
        show(*_parts(summary))


def _parts(summary: Summary) -> Parts:
    verdict, style = _VERDICTS[End(summary.end)]
    if failed := dict.fromkeys(each["invariant"] for each in summary.violations):
        verdict, style = f"Violated {', '.join(failed)}. {verdict}", "bold red"
    yield Text.assemble(
        (verdict, style),
        f". {summary.scenario}, seed {summary.seed}: {seconds(summary.simulated_seconds)} "
        f"simulated, {counted(summary.transitions, 'transition')}",
    )
    goals = dict.fromkeys(MACHINES[each].success.label for each in TIMED if summary.states[each])
    sections = {
        "Files": _files(summary),
        "Outcomes": states_table(summary.states),
        "Failures, by final reason": _failures(summary),
        "Attempts": _attempts(summary),
        "Cooloff": _cooloffs(summary),
        f"Latency, from creation to {' or '.join(goals)}": _latencies(summary),
        "Cost": _cost(summary),
        f"Measured beside simulated{', in a what-if' if summary.what_if else ''}": _measured(
            summary
        ),
        "Expectations": _expectations(summary),
    }
    for title, body in sections.items():
        if body.row_count:
            yield from section(title, body)
    yield ""
    yield from invariant_parts(summary.invariants, summary.violations)
    if summary.why:
        title = "Needs an operator" if summary.finished else "Why it has not finished"
        yield from section(title, *cause_parts(summary.why, _CAUSES_SHOWN))
    yield from notes(summary.notices)
    yield ""
    yield Text(f"database {summary.db}, digest {summary.digest}", "dim")


def _files(summary: Summary) -> Table:
    result, metrics = table("", ""), summary.metrics
    if not (owed := metrics["file.count"]):
        return result
    lost = f"{metrics['file.lost']:,} of {owed:,} ({percent(metrics['file.lost.share'])})"
    if unfinished := metrics["file.unfinished"]:
        lost += f", counting {unfinished:,} still unfinished"
    result.add_row("lost", Text(lost, "red" if metrics["file.lost"] != unfinished else ""))
    if metrics["file.latency.max"] is not None:
        times = (f"{how} {seconds(metrics[f'file.latency.{how}'])}" for how in PERCENTILES)
        result.add_row("latency", ", ".join(times))
    copies, most = metrics["fts.submissions"], metrics["fts.submissions.peak"]
    result.add_row("FTS submissions", f"{copies:,}, at most {most:,} in an hour")
    return result


def _failures(summary: Summary) -> Table:
    result = table("", "", "", right=[1])
    for entity, group in groupby(summary.failures, itemgetter("entity")):
        reasons = list(group)
        for place, each in enumerate(reasons[:_REASONS_SHOWN]):
            result.add_row("" if place else entity, f"{each['count']:,}", each["reason"])
        if rest := sum(each["count"] for each in reasons[_REASONS_SHOWN:]):
            result.add_row("", f"{rest:,}", "for rarer reasons, which are in --json", style="dim")
    return result


def _attempts(summary: Summary) -> Table:
    result = table("", "mean", "max", "how many took each number", right=[1, 2])
    for entity in RETRIED:
        if counts := list(summary.attempts[entity].items()):
            shown = [f"{attempt}: {count:,}" for attempt, count in counts[:_ATTEMPTS_SHOWN]]
            if rest := sum(count for _, count in counts[_ATTEMPTS_SHOWN:]):
                shown.append(f"more: {rest:,}")
            mean = summary.metrics[f"{entity}.attempts.mean"]
            result.add_row(entity, f"{mean:.3f}", counts[-1][0], "   ".join(shown))
    return result


def _cooloffs(summary: Summary) -> Table:
    result = table("", "", "waits", *SPREAD, right=range(2, 6))
    for entity, cooloff in summary.cooloffs.items():
        if count := cooloff["count"]:
            result.add_row(
                entity, "waited", f"{count:,}", *map(seconds, cooloff["waited"].values())
            )
            result.add_row("", "configured", "", *map(seconds, cooloff["configured"].values()))
    return result


def _latencies(summary: Summary) -> Table:
    result = table("", *PERCENTILES, "did not succeed", right=range(1, 6))
    for entity in TIMED:
        if summary.states[entity]:
            times = (seconds(summary.metrics[f"{entity}.latency.{how}"]) for how in PERCENTILES)
            failed = percent(summary.metrics[f"{entity}.unsuccessful.share"])
            result.add_row(entity, *times, failed)
    return result


def _cost(summary: Summary) -> Table:
    result, metrics = table("", ""), summary.metrics
    if used := metrics["job.core_hours"]:
        wasted = metrics["job.wasted_core_hours"] or 0
        share = percent(wasted / used)
        result.add_row("core-hours", f"{used:,.1f} used, {wasted:,.1f} wasted ({share})")
    if (use := metrics["job.slot_use"]) is not None:
        result.add_row("slots", f"{percent(use)} in use, from the first job to the last")
    if metrics["job.wait.max"] is not None:
        waits = (f"{how} {seconds(metrics[f'job.wait.{how}'])}" for how in ("mean", *PERCENTILES))
        result.add_row("wait for a slot", ", ".join(waits))
    if mean := metrics["input_file.recalls.mean"]:
        most = metrics["input_file.recalls.max"]
        result.add_row("tape recalls", f"{mean:,.2f} per file, at most {most:,.0f}")
    if restarts := metrics["daemon.restarts"]:
        result.add_row("restarts", f"{restarts:g} of daemons that died")
    return result


def _measured(summary: Summary) -> Table:
    result = table("", "measured", "simulated", right=[1, 2])
    for each in summary.measured:
        values = (show_value(each["metric"], each[key]) for key in ("measured", "simulated"))
        result.add_row(each["metric"], *values)
    return result


def _expectations(summary: Summary) -> Table:
    result = table("", "", "")
    for each in summary.expectations:
        value, dimension = each["value"], Expectation.parse(each["expect"]).metric.dimension
        if value is None:
            shown = "nothing to measure"
        elif dimension is Dimension.NUMBER:
            shown = number(value, digits=10)
        else:
            shown = seconds(value) if dimension is Dimension.TIME else percent(value)
        mark = Text("✓", "green") if each["ok"] else Text("✗", "bold red")
        result.add_row(mark, each["expect"], shown)
    return result
