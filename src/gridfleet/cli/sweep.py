"""`gridfleet sweep`."""

import os
import shlex
import sys
from pathlib import Path
from typing import NoReturn

import click

from gridfleet.cli import batch, options
from gridfleet.cli.output import print_csv, print_json
from gridfleet.cli.sweep_table import print_sweep
from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.units import spell_duration
from gridfleet.run.workers import open_pool
from gridfleet.scenario.plugins import Plugin
from gridfleet.sweep import export, results
from gridfleet.sweep.aggregate import Sweep
from gridfleet.sweep.arguments import MAX_RUNS, SEEDS, SweepArguments, prepare, read_axis
from gridfleet.sweep.plan import SweepPlan
from gridfleet.sweep.runner import complete
from gridfleet.sweep.trial import fingerprint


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
@click.option("--set", "changes", multiple=True, metavar="KEY=VALUE", help="Change a scenario key.")
@click.option("--metric", "metrics", multiple=True, metavar="NAME", help="Show this metric.")
@options.plugins
@batch.jobs
@batch.scheduler
@click.option(
    "--db",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The results, whose runs are not done again; else a new file under runs/.",
)
@click.option("--resume", is_flag=True, help="Take what is not given here from the sweep in --db.")
@click.option("--force", is_flag=True, help="Discard the runs that --db holds.")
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
    jobs: int | None,
    scheduler: str | None,
    db: Path | None,
    resume: bool,
    force: bool,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Soak every combination of some settings on several seeds, and compare them.

    Each setting is compared with the first, seed by seed. Exits 3 if none meets the scenario's
    expectations on every seed.

    \b
    gridfleet sweep retry-soak --vary retry.transfer.cooloff=2h,5h --seeds 5
    """
    if as_csv and as_json:
        raise click.UsageError("choose --csv or --json")
    if until is not None:
        changes = (*changes, f"until={spell_duration(until)}")
    question = SweepArguments(
        scenario, changes, tuple(map(read_axis, vary)), by, seed, seeds, metrics
    )
    if resume:
        db = _to_resume(db)
        stored = results.read(db)
        if question == SweepArguments() and not stored.outstanding and not force:
            _conclude(stored, db, as_csv, as_json)  # which needs none of the scenario's files
        if stored.plan.plugins and not plugins:
            needs = " ".join(f"--plugin {shlex.quote(path)}" for path in stored.plan.plugins)
            raise BadInput(f"{db}: only the command line can name code to run; add {needs}")
        question = question.continuing(stored.plan)
    plan, scenarios = prepare(question, plugins)
    async with open_pool(jobs, scheduler, len(scenarios) * len(plan.seeds)) as pool:
        db = results.create(db, plan.name)
        with results.opened(db, write=True) as kept:
            kept.begin(plan, list(map(fingerprint, scenarios)), afresh=force)
            advice = _how_to_resume(plan, db, jobs, scheduler)
            try:
                with batch.progress("sweep", pool) as update:
                    ended = await batch.unless_stopped(
                        complete(plan, scenarios, kept, pool, update)
                    )
            except RunFailed as error:
                raise RunFailed(f"{error}. {advice}") from None
            found = kept.tabulate(plan)
    if not ended:
        click.echo(f"Stopped. {advice}", err=True)
    _conclude(found, db, as_csv, as_json)


def _how_to_resume(plan: SweepPlan, db: Path, jobs: int | None, scheduler: str | None) -> str:
    words = ["gridfleet", "sweep", "--resume", "--db", str(db)]
    given = [("--plugin", path) for path in plan.plugins]
    for option, value in (*given, ("--jobs", jobs), ("--scheduler", scheduler)):
        words += [option, str(value)] if value else []
    return f"What has run is kept. To carry on:\n  {shlex.join(words)}"


def _to_resume(db: Path | None) -> Path:
    if path := db or os.environ.get("GRIDFLEET_DB"):
        return Path(path)
    raise BadInput("--resume needs --db FILE, or GRIDFLEET_DB")


def _conclude(found: Sweep, db: Path, as_csv: bool, as_json: bool) -> NoReturn:
    if as_json:
        print_json(export.document(found, db))
    elif as_csv:
        header, *rows = export.rows(found)
        print_csv(map(str, header), rows)
    else:
        print_sweep(found, db)
    sys.exit(found.exit_status)
