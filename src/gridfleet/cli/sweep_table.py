"""A sweep for people: a table for each condition, what went wrong, and the verdict."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import click
from rich.table import Table
from rich.text import Text

from gridfleet.cli.output import console, show, table
from gridfleet.sweep.aggregate import Cell, Change, Difference, SettingVerdict, Sweep
from gridfleet.sweep.intervals import Estimate
from gridfleet.sweep.measures import in_points, show_value
from gridfleet.sweep.plan import SweepPlan, spell
from gridfleet.sweep.runs import Run

Part = Table | Text | str

_MARKS = {
    SettingVerdict.MEETS: Text("✓", "green"),
    SettingVerdict.RAN: Text(" "),
    SettingVerdict.INCOMPLETE: Text("…", "yellow"),
    SettingVerdict.UNFINISHED: Text("✗", "yellow"),
}
_FAILED = Text("✗", "red")
_GAP = 2


def print_sweep(sweep: Sweep, path: Path) -> None:
    plan = sweep.plan
    runs, total = sum(len(cell.runs) for cell in sweep.cells), len(sweep.cells) * len(plan.seeds)
    size = f"{_count(len(sweep.cells), 'setting')} on {_count(len(plan.seeds), 'seed')}"
    parts: list[Part] = [Text(f"{plan.name}: {size}", "bold")]
    parts.append(f"{runs:,} of {_count(total, 'run')} in {path}")
    if len(plan.seeds) > 1:
        parts.append("Means with 95% intervals. Differences are taken seed by seed.")
    else:
        parts.append("One seed gives no interval, so any difference may be noise.")
    for number, group in enumerate(sweep.groups):
        parts += _group(plan, group, 1 + number * len(group))
    show(*parts, "", *_remarks(sweep, _troubles), *_remarks(sweep, lambda run: run.notices))
    _print_replay(sweep)
    show("", *_verdict(sweep))


def _group(plan: SweepPlan, cells: list[Cell], first: int) -> Iterator[Part]:
    """The metrics go into as many tables as the terminal's width calls for."""
    if plan.by:
        yield from ("", Text(spell({key: cells[0].setting[key] for key in plan.by}), "bold cyan"))
    keys = [axis.key for axis in plan.axes if axis.key not in plan.by]
    names = [key.rpartition(".")[2] for key in keys]
    headers = ["", *(names if len(set(names)) == len(names) else keys)]
    labels = [
        [Text.assemble(_MARKS.get(cell.verdict, _FAILED), f" {number}")]
        + [Text(cell.setting[key]) for key in keys]
        for number, cell in enumerate(cells, first)
    ]
    labels += [
        [Text(f"  {number} - {first}", "dim"), *label[1:]]
        for number, label in enumerate(labels[1:], first + 1)
    ]
    columns = {
        _heading(name): [_mean(name, cell.metrics[name], len(cell.runs)) for cell in cells]
        + [_difference(name, cell.differences[name]) for cell in cells[1:]]
        for name in plan.metrics
    }
    taken = sum(map(_width, headers, zip(*labels, strict=True)))
    for shown in _fitted(columns, console().width + _GAP - taken):
        rows = table(*headers, *shown)
        for place, label in enumerate(labels):
            if place == len(cells):
                rows.add_row()
            rows.add_row(*label, *(columns[heading][place] for heading in shown))
        yield from ("", rows)


def _heading(name: str) -> str:
    subject, dot, what = name.rpartition("].") if "]" in name else name.partition(".")
    return f"{subject}{dot[:-1]}\n{what}"


def _width(heading: str, cells: Iterable[Text]) -> int:
    return _GAP + max(*map(len, heading.split("\n")), *map(len, cells))


def _fitted(columns: dict[str, list[Text]], room: int) -> Iterator[list[str]]:
    shown: list[str] = []
    for heading in columns:
        if shown and sum(_width(each, columns[each]) for each in (*shown, heading)) > room:
            yield shown
            shown = []
        shown.append(heading)
    yield shown


def _mean(name: str, found: Estimate, runs: int) -> Text:
    fewer = f" ({_count(found.seeds, 'seed')})" if 0 < found.seeds < runs else ""
    return Text(_with_interval(name, found) + fewer)


def _difference(name: str, found: Difference) -> Text:
    if found.change is Change.SAME:
        return Text("same", "dim")
    text = "+" * ((found.mean or 0) > 0) + in_points(_with_interval(name, found))
    return Text(f"{text}, within noise", "dim") if found.change is Change.NOISE else Text(text)


def _with_interval(name: str, found: Estimate) -> str:
    mean = show_value(name, found.mean)
    if found.mean is None or found.low is None or found.high is None:
        return mean
    if math.isclose(margin := found.high - found.mean, found.mean - found.low, rel_tol=1e-3):
        return f"{mean} ± {show_value(name, float(f'{margin:.2g}'))}"
    return f"{mean} ({show_value(name, found.low)} to {show_value(name, found.high)})"


def _remarks(sweep: Sweep, about: Callable[[Run], Iterable[str]]) -> Iterator[str]:
    """Each once, with the rows that it holds for."""
    rows: dict[str, dict[int, int]] = defaultdict(dict)
    for number, cell in enumerate(sweep.cells, 1):
        seeds = Counter(remark for run in cell.runs for remark in dict.fromkeys(about(run)))
        for remark, count in seeds.items():
            rows[remark][number] = count
    for remark, counts in rows.items():
        runs = {number: len(sweep.cells[number - 1].runs) for number in counts}
        if counts == runs:
            yield f"{_rows([*counts], len(sweep.cells))}: {remark}"
        else:
            where = [f"{row} ({count} of {runs[row]} seeds)" for row, count in counts.items()]
            yield f"{_rows(where)}: {remark}"


def _troubles(run: Run) -> Iterator[str]:
    if run.error:
        yield f"crashed with {run.error}"
    for invariant in run.violations:
        yield f"broke the invariant {invariant}; such runs are left out of the means"
    yield from (f"missed {text}" for text, met in run.expectations.items() if not met)
    if run.unfinished:
        yield f"left work {'stuck' if run.end == 'stuck' else 'at the time limit'}"


def _rows(where: Sequence[object], total: int = 0) -> str:
    if 1 < total == len(where):
        return "Every row"
    return f"Row{'s' * (len(where) > 1)} {', '.join(map(str, where))}"


def _print_replay(sweep: Sweep) -> None:
    """The command of the run that most needs a look. Exports have those of all."""
    runs = [(n, cell, run) for n, cell in enumerate(sweep.cells, 1) for run in cell.runs]
    if runs:
        number, cell, run = min(
            runs, key=lambda each: (not each[2].error, each[2].trusted, not each[2].exit_status)
        )
        show(f"To replay row {number} on seed {run.seed} (--csv has every run's command):")
        click.echo(f"  {sweep.plan.command(cell.setting, run.seed)}")  # unwrapped, to be pasted


def _verdict(sweep: Sweep) -> Iterator[Text]:
    cells, plan = sweep.cells, sweep.plan
    good = [number for number, cell in enumerate(cells, 1) if cell.verdict is SettingVerdict.MEETS]
    if not sweep.finished:
        yield Text("The sweep is not finished.", "bold yellow")
    if good:
        verb = "meet" if 1 < len(good) < len(cells) else "meets"
        yield Text(
            f"✓ {_rows(good, len(cells))} {verb} the expectations on every seed.", "bold green"
        )
    elif not any(run.expectations for cell in cells for run in cell.runs):
        if any(run.digest for cell in cells for run in cell.runs):
            yield Text("The scenario has no `expect`, so no setting is marked as good.")
    elif not any(cell.verdict is SettingVerdict.INCOMPLETE for cell in cells):
        yield Text("✗ No setting meets the expectations on every seed.", "bold red")
    if good and sweep.finished and 0 < len(plan.by) < len(plan.axes):
        robust = [
            spell({key: value for key, value in alike[0].setting.items() if key not in plan.by})
            for alike in zip(*sweep.groups, strict=True)
            if all(cell.verdict is SettingVerdict.MEETS for cell in alike)
        ]
        yield Text(f"For every {' and '.join(plan.by)}:{'' if robust else ' none does.'}", "bold")
        yield from (Text(f"  {policy}") for policy in robust)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
