"""`gridfleet tune`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import click
from rich.text import Text

from gridfleet.analysis.verdict import Tone
from gridfleet.cli import batch, options
from gridfleet.cli.output import STYLES, Parts, print_json, show, table
from gridfleet.common.errors import BadInput
from gridfleet.common.units import spell_duration
from gridfleet.scenario.plugins import Plugin
from gridfleet.sweep.aggregate import Engine
from gridfleet.tune import results, wording
from gridfleet.tune.answer import Answer, Confirmation, RequirementOutcome, as_json
from gridfleet.tune.plan import (
    BUDGET,
    MAX_BUDGET,
    MAX_CONFIRM,
    MAX_SEEDS,
    Objective,
    TuneArguments,
    TunePlan,
    prepare,
)
from gridfleet.tune.search import open_tuning

_MARKS = {
    RequirementOutcome.MEETS: Text("✓ meets", "green"),
    RequirementOutcome.UNDECIDED: Text("? undecided", "yellow"),
    RequirementOutcome.MISSES: Text("✗ misses", "red"),
}
_TONE_MARKS = {Tone.GOOD: "✓", Tone.WARN: "!", Tone.BAD: "✗"}


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Notes the order of the objectives, which click keeps only within each option."""
        names = (word.partition("=")[0] for word in args)
        ctx.meta["directions"] = [name for name in names if name in ("--minimize", "--maximize")]
        return super().parse_args(ctx, args)


@click.command(cls=_Command)
@click.argument("scenario", required=False)
@click.option(
    "--vary", multiple=True, metavar="KEY=A..B", help="A range of a scenario key, or a list: A,B,C."
)
@click.option("--minimize", multiple=True, metavar="METRIC", help="Else file.latency.mean.")
@click.option("--maximize", multiple=True, metavar="METRIC", help="Several give the trade-off.")
@click.option("--require", multiple=True, metavar="BOUND", help='Such as "file.lost.share < 1%".')
@click.option("--metric", "metrics", multiple=True, metavar="NAME", help="Show this metric too.")
@click.option(
    "--budget",
    type=click.IntRange(1, MAX_BUDGET),
    metavar="N",
    help=f"How many policies to try; else {BUDGET}.",
)
@click.option(
    "--seeds",
    type=click.IntRange(2, MAX_SEEDS),
    metavar="N",
    help="How many every policy meets; else 3 to 16, by the outages that they hold.",
)
@click.option(
    "--confirm",
    type=click.IntRange(2, MAX_CONFIRM),
    metavar="N",
    help="How many unseen seeds confirm the best; else as many as it needs, up to a limit.",
)
@click.option(
    "--seed", type=click.IntRange(0, 10**14), metavar="S", help="The first; else the scenario's."
)
@click.option("--until", type=options.duration, help="Stop each run at this simulated time.")
@options.changes
@options.plugins
@batch.engine
@batch.jobs
@batch.scheduler
@batch.results_file
@options.json_output
@options.asynchronous
async def tune(
    scenario: str | None,
    vary: tuple[str, ...],
    minimize: tuple[str, ...],
    maximize: tuple[str, ...],
    require: tuple[str, ...],
    metrics: tuple[str, ...],
    budget: int | None,
    seeds: int | None,
    confirm: int | None,
    seed: int | None,
    until: int | None,
    changes: tuple[str, ...],
    plugins: tuple[Plugin, ...],
    engine: Engine | None,
    jobs: int | None,
    scheduler: str | None,
    db: Path | None,
    resume: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Search for the best policy, and confirm it on seeds that the search never saw.

    Exits 3 if no policy is shown to meet the requirements.

    \b
    gridfleet tune real-outages --vary retry.transfer.cooloff=5m..12h \\
        --vary retry.transfer.max_attempts=3..12 --vary daemons.post_job.timeout=1d..7d \\
        --minimize file.latency.mean --require "file.lost.share < 0.5%"
    """
    if until is not None:
        changes = (*changes, f"until={spell_duration(until)}")
    objectives = _objectives(minimize, maximize)
    arguments = TuneArguments(
        scenario, changes, vary, objectives, require, metrics, budget, seed, seeds, confirm
    )
    if resume:
        db = options.db_to_resume(db)
        stored = results.read(db)
        is_settled = stored.finished and stored.exit_status != 1  # a crashed run is done again
        if arguments == TuneArguments() and is_settled and not (force or engine or plugins):
            _require_unchanged(stored.plan, db)
            _print_and_exit(stored, db, as_json)
        batch.require_plugins(db, stored.plan.plugins, plugins)
        arguments = arguments.continuing(stored.plan.arguments)
    with options.suggesting_import(scenario):
        prepared = prepare(arguments, plugins)
    async with open_tuning(
        prepared, engine=engine, jobs=jobs, scheduler=scheduler, db=db, force=force
    ) as tuning:
        await batch.run_resumably(
            "tune", tuning, prepared.plan.plugins, engine=engine, jobs=jobs, scheduler=scheduler
        )
    _print_and_exit(tuning.answer, tuning.path, as_json)


def _require_unchanged(plan: TunePlan, db: Path) -> None:
    with results.opened(db) as store:
        if change := batch.change_since(store, plan, lambda: prepare(plan.arguments, ()).probes):
            raise BadInput(
                f"{db}: {change}; `gridfleet report` shows the old answer, and --force tunes anew"
            )


def _objectives(minimize: Sequence[str], maximize: Sequence[str]) -> tuple[Objective, ...]:
    """In the order of the command line, since the first decides between those on the front."""
    left = {
        "--minimize": [Objective(name) for name in minimize],
        "--maximize": [Objective(name, maximize=True) for name in maximize],
    }
    directions = click.get_current_context().meta["directions"]
    return tuple(left[option].pop(0) for option in directions if left[option])


def _print_and_exit(answer: Answer, db: Path, json: bool) -> NoReturn:
    if json:
        print_json(as_json(answer, db, wording.remarks(answer)))
    else:
        _print_answer(answer, db)
    sys.exit(answer.exit_status)


def _print_answer(answer: Answer, db: Path) -> None:
    plan, last = answer.plan, answer.confirmation
    show(Text(f"{plan.name}: {wording.question(plan)}", "bold"), wording.effort(answer))
    show(f"The results are in {db}")
    if last:
        show("", f"Means with 95% intervals, on {wording.confirmed_on(last)}:")
        show(*_beside_the_present(answer, last), *_front(plan, last))
    if notes := wording.notes(answer):
        show("", *notes)
    tone = wording.tone(answer)
    headline = Text(f"{_TONE_MARKS[tone]} {wording.headline(answer)}.", STYLES[tone])
    warnings = (Text(f"! {each}", STYLES[Tone.WARN]) for each in wording.warnings(answer))
    show("", headline, *warnings)
    if last:
        _print_to_paste(answer, last)


def _print_to_paste(answer: Answer, last: Confirmation) -> None:
    """Unwrapped, so that it can be copied."""
    plan, best = answer.plan, last.best
    if answer.is_confirmed:
        click.echo(f"\n{wording.how_to_apply(answer)}\n\n{best.toml}")
    show(f"To replay it on one seed, on the daemons, from {plan.directory}:")
    click.echo(f"  {plan.command(best.setting, last.first_seed)}")
    digest = best.first_run and best.first_run.digest
    show(wording.replay_gives(plan, last) + (f" Its digest is {digest}." if digest else ""))


def _beside_the_present(answer: Answer, last: Confirmation) -> Parts:
    plan, present, best = answer.plan, last.present, last.best
    keys, metrics = wording.comparison(plan, last)
    rows = table("", "present", wording.best_or_nearest(answer), "difference")
    for each in keys:
        rows.add_row(each.label, each.present, Text(each.best, "bold"))
    rows.add_row()
    for each in metrics:
        rows.add_row(*each)
    if plan.requirements:
        rows.add_row()
    for text in plan.requirements:
        rows.add_row(text, _MARKS[present.requirements[text]], _MARKS[best.requirements[text]])
    yield from ("", rows)


def _front(plan: TunePlan, last: Confirmation) -> Parts:
    if len(plan.objectives) == 1:
        return
    keys = [axis.key for axis in plan.axes]
    short = [key.rpartition(".")[2] for key in keys]
    names = [each.metric for each in plan.objectives]
    headings = [f"{n}\nwith losses" if n in last.best.with_losses else n for n in names]
    rows = table(*(short if len(set(short)) == len(short) else keys), *headings, "")
    for each in last.front:
        scores = (wording.shown(plan, name, each.score(name)) for name in names)
        mark = _MARKS[each.outcome] if plan.requirements else ""
        rows.add_row(*each.setting.values(), *scores, mark)
    yield from ("", f"The trade-off front, on the same seeds, from the best in {names[0]}:", rows)
