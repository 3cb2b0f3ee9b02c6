"""`gridfleet soak`."""

import click
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn

from gridfleet.analysis import history
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.summary import summarise
from gridfleet.cli import options
from gridfleet.cli.options import NewRun
from gridfleet.cli.output import progress_bar
from gridfleet.cli.status import print_and_exit
from gridfleet.common.formatting import listed, timestamp
from gridfleet.common.logs import Logging
from gridfleet.common.units import HORIZON
from gridfleet.run import components, diracx_forwarder
from gridfleet.run.database import open_to_continue
from gridfleet.run.soak import Soak
from gridfleet.run.subprocesses import stop_on_signal
from gridfleet.scenario.plugins import Plugin


@click.command()
@options.new_run
@options.plugins
@options.unplug
@options.without
@options.resume
@options.fail_fast
@options.json_output
@options.logging("warning")
@options.asynchronous
async def soak(
    run: NewRun,
    plugins: tuple[Plugin, ...],
    unplug: tuple[str, ...],
    without: tuple[str, ...] | None,
    resume: bool,
    fail_fast: bool,
    as_json: bool,
    logs: Logging,
) -> None:
    """Run the fleet on virtual time, and report on its retries, cooloffs and latencies.

    SCENARIO is a bundled name, a scenario file, a ReqMgr2 request or a CRS job description file.
    The default is `demo`. The same scenario and seed always give the same history.

    The exit status is 3 if an invariant or an expectation failed. It is 4 if work was left, unless
    the scenario says `unfinished = "ok"`.
    """
    if resume:
        path = run.to_resume()
    else:
        loaded = run.load(plugins, to_run=True, unplug=unplug)
        diracx_forwarder.refuse_in_a_soak(loaded.scenario)
        components.enabled(loaded.scenario, without or ())
        path = await run.create(loaded)
    with open_to_continue(path, plugins, unplug) as run_db:
        if without is None and run_db.left_out:
            back = listed(run_db.left_out)
            click.echo(f"Note: the soak runs {back} again, as --without is not given.", err=True)
        soaking = Soak(run_db, until=run.until, without=without or (), fail_fast=fail_fast)
        with stop_on_signal(soaking.stop):
            await _with_progress(soaking, run_db)
            summary = summarise(run_db)
    print_and_exit(summary, as_json)


async def _with_progress(soaking: Soak, run_db: RunDatabase) -> None:
    """The bar runs to the time limit, or to the end of the last stream; else it only pulses."""
    scenario = run_db.scenario
    work = (*scenario.requests, *scenario.tasks, *scenario.jobs, *scenario.transfers)
    last_arrival = max((entry.at + (entry.lasts or 0) for entry in work), default=0)
    for entry in (*scenario.jobs, *scenario.transfers):
        last_arrival = max([last_arrival, *(entry.at + p.last for p in entry.traced_places)])
    total = soaking.until if soaking.until < HORIZON else last_arrival
    columns = (
        TextColumn("soaking"),
        BarColumn(),
        TextColumn("{task.description}"),
        TimeElapsedColumn(),
    )
    with progress_bar(*columns) as progress:
        bar = progress.add_task("", total=None)

        def refresh() -> None:
            now = soaking.clock.now
            progress.tasks[0].total = total if now < total else None
            about = f"{timestamp(now)}  {history.length(run_db.db):,} transitions"
            progress.update(bar, completed=now, description=about, refresh=True)

        await soaking.run(refresh)
