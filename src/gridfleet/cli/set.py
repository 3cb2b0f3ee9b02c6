"""`gridfleet set`."""

import json
from functools import reduce
from pathlib import Path

import click

from gridfleet.cli import options
from gridfleet.cli.output import print_json
from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import timestamp
from gridfleet.common.units import SECOND
from gridfleet.run import step
from gridfleet.run.database import open_run
from gridfleet.scenario.changes import CHANGEABLE
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import read_change
from gridfleet.settings.actions import dotted

_DAEMON_KEYS = "\n".join(key for key in CHANGEABLE if key.startswith("daemons."))


@click.command(
    epilog=f"Every key under `retry` can change, and so can these:\n\n\b\n{_DAEMON_KEYS}"
)
@click.argument("changes", nargs=-1, required=True, metavar="KEY=VALUE...")
@options.db_to_change
@options.json_output
@options.asynchronous
async def set(changes: tuple[str, ...], db: Path, as_json: bool) -> None:
    """Change settings from now on, in a run that is live or stopped.

    It sets all of the keys or none, and records the change. Deadlines that are already stored do
    not move.
    """
    values: dict[str, object] = {}
    for text in changes:
        try:
            values |= dotted(dict([read_change(text)]))
        except (BadInput, ValueError):
            raise BadInput(f"set takes KEY=VALUE, not {text!r}") from None
    with open_run(db, write=True) as run_db:
        now, before, after = await step.change_settings(run_db, values)
    rows = [{"key": key, "was": _value(before, key), "value": _value(after, key)} for key in values]
    if as_json:
        print_json({"db": str(db), "simulated_seconds": now / SECOND, "changes": rows})
    else:
        for row in rows:
            was, value = json.dumps(row["was"]), json.dumps(row["value"])
            click.echo(f"{row['key']} = {value} from {timestamp(now)} on; it was {was}")


def _value(scenario: Scenario, key: str) -> object:
    *path, name = key.split(".")
    return reduce(getattr, path, scenario).model_dump(mode="json", exclude_none=True)[name]
