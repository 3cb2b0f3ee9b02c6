"""`gridfleet set`."""

import json
from pathlib import Path

import click

from gridfleet.cli import options
from gridfleet.cli.output import print_json
from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import listed, timestamp
from gridfleet.common.units import SECOND
from gridfleet.run import steering
from gridfleet.run.database import open_run
from gridfleet.run.step import attach
from gridfleet.scenario.changes import BY_HAND_ONLY, CHANGEABLE, rates_that_override, value_of
from gridfleet.scenario.tables import read_change
from gridfleet.settings.actions import dotted

_KEYS = "\n".join([*BY_HAND_ONLY, *(key for key in CHANGEABLE if key.startswith("daemons."))])


@click.command(epilog=f"Every key under `retry` can change, and so can these:\n\n\b\n{_KEYS}")
@click.argument("changes", nargs=-1, required=True, metavar="KEY=VALUE...")
@options.db_to_change
@options.json_output
@options.asynchronous
async def set(changes: tuple[str, ...], db: Path, as_json: bool) -> None:
    """Change settings from now on, in a run that is live or stopped.

    It sets all of the keys or none, and records the change. Deadlines that are already stored do
    not move, and an attempt that is under way keeps the failure rate with which it started.
    """
    values: dict[str, object] = {}
    for text in changes:
        try:
            values |= dotted(dict([read_change(text)]))
        except (BadInput, ValueError):
            raise BadInput(f"set takes KEY=VALUE, not {text!r}") from None
    with open_run(db, write=True) as run_db:
        async with attach(run_db) as runtime:
            now, values_set, before, after = await steering.set_keys(run_db, runtime, values)
    rows = [
        {"key": key, "was": value_of(before, key), "value": value_of(after, key)}
        for key in values_set
    ]
    if as_json:
        print_json({"db": str(db), "simulated_seconds": now / SECOND, "changes": rows})
    else:
        for row in rows:
            was = "not set" if row["was"] is None else json.dumps(row["was"])
            value = json.dumps(row["value"])
            click.echo(f"{row['key']} = {value} from {timestamp(now)} on; it was {was}")
    for key in values_set:
        if others := list(rates_that_override(after, key)):
            click.echo(f"Note: {key} is overridden in part by {listed(others, 5)}.", err=True)
