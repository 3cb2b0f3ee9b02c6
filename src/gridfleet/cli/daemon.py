"""`gridfleet daemon`."""

import asyncio
from pathlib import Path

import click

from gridfleet.analysis.plugin_versions import recorded
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.cli import options
from gridfleet.cli.output import print_json, transition_line
from gridfleet.common.clock import Mode
from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import counted, timestamp
from gridfleet.common.logs import Logging
from gridfleet.common.mqtt import Broker
from gridfleet.common.units import SECOND
from gridfleet.daemons import DAEMONS, SERVICES
from gridfleet.run import components, diracx_forwarder, step
from gridfleet.run.database import open_to_continue
from gridfleet.run.plugin_changes import record_joining, require_plugins
from gridfleet.run.standalone import run_daemon
from gridfleet.scenario.plugins import Plugin


@click.command(
    epilog=f"NAME is one of: {', '.join(DAEMONS)}.\n\n"
    f"With --once, it may also be one of: {', '.join(SERVICES)}."
)
@click.argument("name")
@options.db_to_change
@options.plugins
@options.unplug
@click.option("--once", is_flag=True, help="Do one cycle now, and print what it changed.")
@click.option(
    "--advance",
    type=options.duration,
    help="First move the stopped clock forward by this much, such as 2h.",
)
@options.broker
@options.speed
@options.json_output
@options.logging("info")
@options.asynchronous
async def daemon(
    name: str,
    db: Path,
    plugins: tuple[Plugin, ...],
    unplug: tuple[str, ...],
    once: bool,
    advance: int | None,
    broker: str | None,
    speed: float | None,
    as_json: bool,
    logs: Logging,
) -> None:
    """Run one daemon against a database.

    Without --once, it loops until Ctrl-C. It joins a fleet that was started with `up --without
    NAME`. If there is no such fleet, it runs the clock and the services itself.
    """
    if once and (broker or speed):
        raise BadInput("--broker and --speed are for a daemon that loops; leave out --once")
    if as_json and not once:
        raise BadInput("--json needs --once; a daemon that loops takes --log-format json")
    address = Broker.parse(broker) if broker is not None else None
    with open_to_continue(db, plugins, unplug) as run_db:
        name = components.known_name(
            name, [*run_db.scenario.daemon_names, *(SERVICES if once else ())]
        )
        require_plugins(run_db, [name])
        _refuse_new_plugins_while_live(run_db, name)
        if address:
            await address.check()
        async with step.attach(run_db) as runtime:
            if advance is not None:
                await step.advance(runtime.connection, advance)
            if once:
                async with diracx_forwarder.beside(
                    run_db.scenario, [name], runtime, asyncio.Event()
                ):
                    cycle = await step.cycle_once(run_db, runtime, name)
                _print_cycle(name, cycle, runtime.clock.now, as_json)
                return
            await record_joining(runtime, run_db)
        await run_daemon(run_db, name, address, speed)


def _refuse_new_plugins_while_live(run_db: RunDatabase, name: str) -> None:
    """A live fleet never learns of a new version, so one may only stand in for a daemon."""
    known = {*DAEMONS, *(n for each in recorded(run_db.db) for n in each.plugin.daemons)}
    for plugin in run_db.joining:
        if plugin.daemons != (name,) or name not in known or plugin.backoffs:
            doing = f"add {plugin.name}" if plugin.code else "use this --unplug"
            run_db.clock_state.require_stopped(f"{doing}, which does more than replace {name}")
        elif run_db.clock_state.mode == Mode.UP and name not in run_db.left_out:
            doing = f"replace {name} in a fleet that was not started --without {name}"
            run_db.clock_state.require_stopped(doing)


def _print_cycle(name: str, cycle: step.Cycle, now: int, as_json: bool) -> None:
    changes = cycle.transitions
    if as_json:
        rows = [change._asdict() for change in changes]
        print_json({"daemon": name, "simulated_seconds": now / SECOND, "changes": rows})
    else:
        for change in changes:
            click.echo(transition_line(change))
        count = counted(len(changes), "transition") if changes else "no transitions"
        also = "".join(f"; {what}: {number}" for what, number in cycle.handed_on.items())
        click.echo(f"{name} cycled at {timestamp(now)}: {count}{also}")
