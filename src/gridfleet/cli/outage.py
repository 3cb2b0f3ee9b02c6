"""`gridfleet outage`."""

from pathlib import Path
from shlex import quote

import click

from gridfleet.cli import options
from gridfleet.cli.output import print_json
from gridfleet.common.formatting import listed, timestamp
from gridfleet.common.units import SECOND
from gridfleet.daemons import SERVICES
from gridfleet.run import steering
from gridfleet.run.database import open_run
from gridfleet.run.step import attach
from gridfleet.scenario.outages import END, out_at
from gridfleet.settings.faults import Effect, SiteResource


@click.group()
def outage() -> None:
    """Start or end an outage now, on a live fleet or a stopped database."""


@outage.command()
@click.argument("target")
@click.option(
    "--for",
    "duration",
    metavar="DURATION",
    help="How long it lasts, in simulated time. The default is until `gridfleet outage end`.",
)
@click.option(
    "--effect",
    type=click.Choice([each.value for each in Effect], case_sensitive=False),
    help="Whether work fails at once, in flight too, or waits for the end. The default is fail.",
)
@click.option(
    "--affects",
    type=click.Choice([each.value for each in SiteResource], case_sensitive=False),
    multiple=True,
    help="The part of a site that is out. Give it twice for both. The default is storage.",
)
@click.option("--error", metavar="TEXT", help="The error with which work fails.")
@options.db_to_change
@options.json_output
@options.asynchronous
async def start(
    target: str, affects: tuple[str, ...], db: Path, as_json: bool, **keys: str | None
) -> None:
    """Start an outage of a site, a link or a service.

    TARGET is a site, a pattern such as 'T2_*', a link such as 'SRC->DST', or a service such as
    fts. The shell needs the quotes.
    """
    with open_run(db, write=True) as run_db:
        async with attach(run_db) as runtime:
            done = await steering.start_outage(
                run_db, runtime, target, affects=affects or None, **keys
            )
    fault = done.after.faults[-1]
    end = None if fault.endless else done.at + fault.duration.longest
    if as_json:
        times = {"simulated_seconds": done.at / SECOND, "until": end and end / SECOND}
        print_json({"db": str(db), **times, "fault": fault.name, "target": fault.target})
        return
    what = fault.target
    if not fault.link and fault.target not in SERVICES:
        what = f"{listed(fault.affects or [SiteResource.STORAGE])} at {what}"
    lasts = f"until {timestamp(end)}" if end else "on"
    click.echo(f"outage of {what} from {timestamp(done.at)} {lasts} (fault {fault.name})")
    if not end:
        click.echo(f"to end it: gridfleet outage end {fault.name} --db {quote(str(db))}")


@outage.command()
@click.argument("target")
@options.db_to_change
@options.json_output
@options.asynchronous
async def end(target: str, db: Path, as_json: bool) -> None:
    """End an outage, whether it was started by hand or by the scenario.

    TARGET is what is out, or the name of its fault. It also ends a drain or a full storage. The
    later windows of a fault that recurs still come.
    """
    with open_run(db, write=True) as run_db:
        async with attach(run_db) as runtime:
            done = await steering.end_outage(run_db, runtime, target)
    ended = done.values[END]
    if as_json:
        print_json({"db": str(db), "simulated_seconds": done.at / SECOND, "ended": ended})
    else:
        for name, targets in ended.items():
            click.echo(f"outage of {listed(targets)} ended at {timestamp(done.at)} (fault {name})")
        click.echo(f"still out: {out_at(done.after, done.at)}")
