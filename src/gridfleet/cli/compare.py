"""`gridfleet compare`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click
from rich.table import Table
from rich.text import Text

from gridfleet.analysis.compare import (
    Comparison,
    MetricChange,
    OutcomeChange,
    SettingDifference,
    compare_runs,
)
from gridfleet.cli import options
from gridfleet.cli.output import (
    Parts,
    print_json,
    section,
    show,
    state_style,
    table,
)
from gridfleet.common.formatting import in_points, number, percent, seconds
from gridfleet.run.database import open_run
from gridfleet.scenario.expectations import Dimension, Metric

_EXAMPLES_SHOWN = 3


@click.command()
@click.argument("a", metavar="A.db", type=options.PATH)
@click.argument("b", metavar="B.db", type=options.PATH)
@options.json_output
def compare(a: Path, b: Path, as_json: bool) -> None:
    """Show the settings, the metrics and the outcomes that differ between two runs.

    Changes are from A to B, and either run may be live. The exit status is 0 whether or not they
    differ.
    """
    with open_run(a) as first, open_run(b) as second:
        comparison = compare_runs(first, second)
    if as_json:
        print_json(asdict(comparison))
    else:
        show(*_parts(comparison))


def _parts(comparison: Comparison) -> Parts:
    for label, run in (("A", comparison.a), ("B", comparison.b)):
        end = "finished" if run.finished else "unfinished"
        about = f"{run.scenario}, seed {run.seed}, {end} at {seconds(run.simulated_seconds)}"
        yield Text.assemble((label, "bold"), f"  {run.db}: {about}")
    if comparison.warnings:
        yield ""
    for warning in comparison.warnings:
        yield Text.assemble(("Warning: ", "bold yellow"), warning.message)
    yield from _files_lost(comparison.metrics)
    sections = (
        ("Settings", _settings(comparison.settings), "None differs."),
        ("Metrics that changed", _metrics(comparison.metrics), "None."),
        ("Outcomes that changed", _outcomes(comparison.outcomes), "None."),
    )
    for title, body, otherwise in sections:
        yield from section(title, body if body.row_count else otherwise)


def _files_lost(metrics: Sequence[MetricChange]) -> Parts:
    """Shown even if it has not changed, since two runs may both lose everything."""
    by_name = {each.metric: each for each in metrics}
    owed, lost = by_name["file.count"], by_name["file.lost"]
    if owed.a or owed.b:
        result = table("", "")
        for label, count, total in (("A", lost.a, owed.a), ("B", lost.b, owed.b)):
            share = f" ({percent((count or 0) / total)})" if total else ""
            result.add_row(label, f"{count:,} of {total:,}{share}")
        yield from section("Files lost", result)


def _settings(settings: Sequence[SettingDifference]) -> Table:
    result = table("", "A", "B")
    for each in settings:
        result.add_row(each.key, _setting(each.a), _setting(each.b))
    return result


def _setting(value: object) -> str:
    if isinstance(value, dict):
        given = (f"{k} = {_setting(v)}" for k, v in value.items() if v is not None and v != [])
        return f"{{ {', '.join(given)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_setting, value))}]"
    if value is None:
        return "-"
    return value if value and isinstance(value, str) else json.dumps(value)


def _metrics(metrics: Sequence[MetricChange]) -> Table:
    result = table("", "A", "B", "change", "", right=range(1, 5))
    for each in (each for each in metrics if each.a != each.b):
        dimension = Metric.parse(each.metric).dimension
        change = relative = ""
        if each.change:
            sign, size = "+" if each.change > 0 else "-", abs(each.change)
            change = sign + in_points(_value(size, dimension))
            if each.a and dimension is not Dimension.SHARE:
                relative = sign + percent(size / each.a)
        values = _value(each.a, dimension), _value(each.b, dimension)
        result.add_row(each.metric, *values, change, relative)
    return result


def _value(value: float | None, dimension: Dimension) -> str:
    if dimension is Dimension.TIME:
        return seconds(value)
    return percent(value) if dimension is Dimension.SHARE else number(value, digits=4)


def _outcomes(outcomes: Sequence[OutcomeChange]) -> Table:
    result = table("", "A", "B", "count", "such as", right=[3])
    for each in outcomes:
        states = (
            Text(state, state_style(each.entity, state)) if state else Text("absent", "dim")
            for state in (each.a, each.b)
        )
        examples = ", ".join(each.examples[:_EXAMPLES_SHOWN])
        result.add_row(each.entity, *states, f"{each.count:,}", examples)
    return result
