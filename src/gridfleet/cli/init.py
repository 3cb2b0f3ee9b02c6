"""`gridfleet init`."""

import click

from gridfleet.analysis.summary import summarise
from gridfleet.cli import options
from gridfleet.cli.options import NewRun
from gridfleet.cli.output import print_json, show, states_table
from gridfleet.run.database import open_run
from gridfleet.scenario.plugins import Plugin


@click.command()
@options.new_run
@options.plugins
@options.json_output
@options.asynchronous
async def init(run: NewRun, plugins: tuple[Plugin, ...], as_json: bool) -> None:
    """Make a test database that holds SCENARIO's work, with its clock stopped and nothing run.

    The keys `state`, `attempt` and `age` let work start in any state.
    """
    with open_run(await run.create(run.load(plugins))) as run_db:
        summary = summarise(run_db)
    if as_json:
        print_json(summary.as_dict())
    else:
        notices = (f"Note: {notice}" for notice in summary.notices)
        show(f"Made {summary.db}", states_table(summary.states), *notices)
