"""`gridfleet migrate`."""

from pathlib import Path

import click

from gridfleet.cli import options
from gridfleet.common.store.migrations import RUN
from gridfleet.run.database import open_run


@click.command()
@options.db_to_change
def migrate(db: Path) -> None:
    """Bring a run of an older gridfleet to the present format, so that sqlite3 finds its views.

    The file is changed in place, and the older gridfleet can no longer open it.
    """
    with open_run(db, write=True):
        click.echo(f"{db} has the present format, {RUN.number}.")
