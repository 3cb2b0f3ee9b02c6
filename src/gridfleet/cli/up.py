"""`gridfleet up`."""

from pathlib import Path

import click

from gridfleet.analysis.summary import summarise
from gridfleet.cli import options
from gridfleet.cli.dashboard import watching
from gridfleet.cli.options import NewRun
from gridfleet.cli.serve import listening
from gridfleet.cli.summary import conclude
from gridfleet.common.errors import BadInput
from gridfleet.common.logs import Logging
from gridfleet.common.mqtt import Broker
from gridfleet.common.units import SECOND
from gridfleet.run import components
from gridfleet.run.database import open_to_continue
from gridfleet.run.listener import listen
from gridfleet.run.subprocesses import stop_on_signal
from gridfleet.run.supervisor import Launch, Supervisor
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.schema import Scenario


@click.command()
@options.new_run
@options.plugins
@options.speed
@options.broker
@listening
@options.without
@click.option("--keep-running", is_flag=True, help="Stay up when the work is done.")
@click.option("--wall-limit", type=options.duration, help="Stop after this much wall time.")
@options.resume
@click.option("--fail-fast", is_flag=True, help="Stop once an invariant is violated.")
@options.json_output
@options.logging("warning")
@options.asynchronous
async def up(
    run: NewRun,
    plugins: tuple[Plugin, ...],
    speed: float | None,
    broker: str | None,
    host: str,
    port: int,
    token_file: Path | None,
    without: tuple[str, ...],
    keep_running: bool,
    wall_limit: int | None,
    resume: bool,
    fail_fast: bool,
    as_json: bool,
    logs: Logging,
) -> None:
    """Launch the whole fleet: a process per daemon, a web server, and a broker unless one is named.

    SCENARIO is a bundled name, a scenario file, a ReqMgr2 request or a CRS job description
    file; demo by default. Ctrl-C stops the fleet, and --resume carries on from there.
    """
    address = Broker.parse(broker) if broker is not None else None
    listener = click.get_current_context().with_resource(listen(host, port, token_file))
    if resume:
        path = run.to_resume()
        with open_to_continue(path, plugins) as run_db:
            await _check(run_db.scenario, address, without)
    else:
        loaded = run.load(plugins)
        await _check(loaded.scenario, address, without)
        path = await run.create(loaded)
    with open_to_continue(path, plugins) as run_db:
        launch = Launch(
            speed=speed or run_db.scenario.speed,
            broker=address,
            listener=listener,
            without=without,
            keep_running=keep_running,
            until=run.until,
            wall_limit=None if wall_limit is None else wall_limit / SECOND,
            fail_fast=fail_fast,
            logging=logs,
        )
        supervisor = Supervisor(run_db, launch)
        with stop_on_signal(supervisor.stop):
            with watching(supervisor) as glance:
                await supervisor.run(glance)
            summary = summarise(run_db)
    conclude(summary, as_json)


async def _check(scenario: Scenario, broker: Broker | None, without: tuple[str, ...]) -> None:
    """Refuse what cannot work before any database is made."""
    components.enabled(scenario, without)
    if broker and not scenario.bus.enabled:
        raise BadInput("--broker has no use when the scenario says bus.enabled = false")
    if broker:
        await broker.check()
