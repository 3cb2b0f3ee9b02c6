"""`gridfleet task`: what a user does through `crab resubmit` and `crab kill`."""

from pathlib import Path

import click

from gridfleet.analysis.metrics import Metrics
from gridfleet.cli import options, work
from gridfleet.cli.output import print_json
from gridfleet.run.database import open_run
from gridfleet.run.submit import act
from gridfleet.settings.actions import Command


@click.group()
def task() -> None:
    """Resubmit or kill a CRAB task, on a live fleet or a stopped database."""


@task.command()
@click.argument("name")
@work.site_lists
@options.db_to_change
@options.json_output
@options.asynchronous
async def resubmit(name: str, db: Path, as_json: bool, **site_lists: str | None) -> None:
    """Give a task's FAILED nodes a new round of attempts.

    A whitelist replaces their sites, and a blacklist removes sites from them.
    """
    await _change(db, as_json, "is resubmitted", task=name, command=Command.RESUBMIT, **site_lists)


@task.command()
@click.argument("name")
@options.db_to_change
@options.json_output
@options.asynchronous
async def kill(name: str, db: Path, as_json: bool) -> None:
    """Kill a task for good. dagman kills its nodes at its next cycle."""
    await _change(db, as_json, "is killed", task=name, command=Command.KILL)


async def _change(db: Path, as_json: bool, outcome: str, **keys: object) -> None:
    with open_run(db, write=True) as run_db:
        name = await act(run_db, keys)
        metrics = Metrics(run_db.db, run_db.clock_state.now(), run_db.scenario)
        nodes = {
            state.label: n for state, n in metrics.of("node", (("task", name),)).states.items()
        }
    if as_json:
        print_json({"id": name, "nodes": nodes})
    else:
        counts = ", ".join(f"{count:,} {state}" for state, count in nodes.items())
        click.echo(f"task {name} {outcome}; its nodes: {counts or 'none'}")
