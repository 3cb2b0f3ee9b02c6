"""`gridfleet sweep`."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import click
from rich.text import Text

from gridfleet.analysis.verdict import Tone
from gridfleet.cli import batch, options
from gridfleet.cli.output import (
    STYLES,
    Part,
    Parts,
    console,
    print_csv,
    print_json,
    show,
    table,
)
from gridfleet.common.formatting import counted
from gridfleet.common.units import spell_duration
from gridfleet.scenario.loader import Loaded
from gridfleet.scenario.plugins import Plugin
from gridfleet.sweep import aggregate, results
from gridfleet.sweep.aggregate import (
    Cell,
    Change,
    Difference,
    Engine,
    SettingVerdict,
    Sweep,
    severity,
    show_difference,
    show_estimate,
)
from gridfleet.sweep.answer import SweepAnswer, answer
from gridfleet.sweep.plan import (
    MAX_RUNS,
    SEEDS,
    Setting,
    SweepArguments,
    SweepPlan,
    prepare,
    read_axis,
    spell,
)
from gridfleet.sweep.runner import open_sweep

_MARKS = {
    SettingVerdict.MEETS: Text("✓", "green"),
    SettingVerdict.RAN: Text(" "),
    SettingVerdict.INCOMPLETE: Text("…", "yellow"),
    SettingVerdict.UNFINISHED: Text("✗", "yellow"),
}
_FAILED = Text("✗", "red")
_GAP = 2


@click.command()
@click.argument("scenario", required=False)
@click.option("--vary", multiple=True, metavar="KEY=A,B", help="Try each value of a scenario key.")
@click.option("--by", multiple=True, metavar="KEY", help="Compare within each value of this key.")
@click.option(
    "--seeds", type=click.IntRange(1, MAX_RUNS), metavar="N", help=f"How many; else {SEEDS}."
)
@click.option(
    "--seed", type=click.IntRange(0, 10**14), metavar="S", help="The first; else the scenario's."
)
@click.option("--until", type=options.duration, help="Stop each run at this simulated time.")
@options.changes
@click.option("--metric", "metrics", multiple=True, metavar="NAME", help="Show this metric.")
@options.plugins
@batch.engine
@batch.jobs
@batch.scheduler
@batch.results_file
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with a row for each run.")
@options.json_output
@options.asynchronous
async def sweep(
    scenario: str | None,
    vary: tuple[str, ...],
    by: tuple[str, ...],
    seeds: int | None,
    seed: int | None,
    until: int | None,
    changes: tuple[str, ...],
    metrics: tuple[str, ...],
    plugins: tuple[Plugin, ...],
    engine: Engine | None,
    jobs: int | None,
    scheduler: str | None,
    db: Path | None,
    resume: bool,
    force: bool,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Soak every combination of some settings on several seeds, and compare them.

    Each setting is compared with the first, seed by seed, and the best is named. Exits 3 if none
    meets the scenario's expectations on every seed and under every condition.

    \b
    gridfleet sweep retry-soak --vary retry.transfer.cooloff=2h,5h --seeds 5
    gridfleet sweep retry-soak --vary extends=aso-2015,crab-today
    """
    if as_csv and as_json:
        raise click.UsageError("choose --csv or --json")
    if until is not None:
        changes = (*changes, f"until={spell_duration(until)}")
    arguments = SweepArguments(
        scenario, changes, tuple(map(read_axis, vary)), by, seed, seeds, metrics
    )
    if resume:
        db = options.db_to_resume(db)
        stored = results.read(db)
        to_check = engine is Engine.DAEMONS and stored.fast_runs
        if arguments == SweepArguments() and not (
            stored.outstanding or force or to_check or plugins
        ):
            _print(stored, db, as_csv, as_json)
            _say_if_outdated(stored.plan, db)
            sys.exit(stored.exit_status)
        batch.require_plugins(db, stored.plan.plugins, plugins)
        arguments = arguments.continuing(stored.plan)
    with options.suggesting_import(scenario):
        plan, scenarios = prepare(arguments, plugins)
    async with open_sweep(
        plan, scenarios, engine=engine, jobs=jobs, scheduler=scheduler, db=db, force=force
    ) as runner:
        if as_csv or as_json:  # the table has it
            click.echo(runner.choice.why, err=True)
        await batch.run_resumably(
            "sweep", runner, plan.plugins, engine=engine, jobs=jobs, scheduler=scheduler
        )
        found = runner.results.tabulate(plan)
    _print(found, runner.path, as_csv, as_json, runner.choice.why)
    sys.exit(found.exit_status)


def _say_if_outdated(plan: SweepPlan, db: Path) -> None:
    def load() -> Iterable[tuple[Setting, Loaded]]:
        _, scenarios = prepare(SweepArguments().continuing(plan), ())
        return zip(plan.settings, scenarios, strict=True)

    with results.opened(db) as store:
        if change := batch.change_since(store, plan, load):
            advice = "So these results and their commands are outdated; --force sweeps anew."
            click.echo(f"! {db}: {change}. {advice}", err=True)


def _print(found: Sweep, db: Path, as_csv: bool, as_json: bool, why: str | None = None) -> None:
    if as_json:
        print_json(aggregate.as_json(found, db) | {"answer": answer(found).as_json()})
    elif as_csv:
        header, *rows = aggregate.as_csv_rows(found)
        print_csv(map(str, header), rows)
    else:
        print_sweep(found, db, why)


def print_sweep(sweep: Sweep, path: Path, why: str | None = None) -> None:
    """A table for each condition, what went wrong, and the verdict. `why` tells of the engine."""
    plan, found = sweep.plan, answer(sweep)
    runs, total = sum(len(cell.runs) for cell in sweep.cells), len(sweep.cells) * len(plan.seeds)
    size = f"{counted(len(sweep.cells), 'setting')} on {counted(len(plan.seeds), 'seed')}"
    parts: list[Part] = [Text(f"{plan.name}: {size}", "bold")]
    parts.append(f"{runs:,} of {counted(total, 'run')} in {path}")
    parts += [why] if why else []
    if sweep.fast_runs:
        parts.append("Fast runs check no invariants, and leave out publication.")
    if len(plan.seeds) > 1:
        parts.append("Means with 95% intervals. Differences are taken seed by seed.")
    for number, group in enumerate(sweep.groups):
        parts += _group(sweep, found, group, 1 + number * len(group))
    show(*parts, "", *found.remarks)
    _print_replay(sweep)
    warnings = (Text(f"! {warning}", STYLES[Tone.WARN]) for warning in found.warnings)
    show("", Text(found.headline, STYLES[found.tone]), *found.findings, *warnings)


def _group(sweep: Sweep, found: SweepAnswer, cells: list[Cell], first: int) -> Parts:
    """The metrics go into as many tables as the terminal's width calls for."""
    plan = sweep.plan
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
        _heading(name): [_mean(name, cell, found.mark(cell, name)) for cell in cells]
        + [_difference(name, cell.differences[name]) for cell in cells[1:]]
        for name in plan.metrics
    }
    taken = sum(map(_width, headers, zip(*labels, strict=True)))
    for shown in _split_to_fit(columns, console().width + _GAP - taken):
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


def _split_to_fit(columns: dict[str, list[Text]], room: int) -> Iterator[list[str]]:
    shown: list[str] = []
    for heading in columns:
        if shown and sum(_width(each, columns[each]) for each in (*shown, heading)) > room:
            yield shown
            shown = []
        shown.append(heading)
    yield shown


def _mean(name: str, cell: Cell, mark: str) -> Text:
    found = cell.metrics[name]
    text = show_estimate(name, found, cell.expectations)
    if 0 < found.seeds < len(cell.runs):
        text += f" ({counted(found.seeds, 'seed')})"
    return Text(text + mark)


def _difference(name: str, found: Difference) -> Text:
    is_real = found.change not in (Change.SAME, Change.NOISE)
    return Text(show_difference(name, found), "" if is_real else "dim")


def _print_replay(sweep: Sweep) -> None:
    """The command for the worst run."""
    runs = [(row, cell, run) for row, cell in enumerate(sweep.cells, 1) if (run := cell.worst_run)]
    if runs:
        row, cell, run = min(runs, key=lambda each: severity(each[2]))
        digest = f", whose digest is {run.digest}" if run.digest else ""
        show(f"To replay row {row} on seed {run.seed}{digest} (--csv has every run's command):")
        click.echo(f"  {sweep.plan.command(cell.setting, run.seed)}")  # unwrapped, to be pasted
