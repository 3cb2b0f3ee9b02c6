"""`gridfleet history`."""

import json
import sys
from pathlib import Path

import click

from gridfleet.analysis.history import Transition, transitions
from gridfleet.cli import options
from gridfleet.cli.output import print_csv, transition_line
from gridfleet.run.database import open_run


@click.command()
@click.argument("entity", required=False)
@click.argument("id_", metavar="[ID]", required=False)
@options.db_to_read
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with times in seconds.")
@options.json_output
def history(entity: str | None, id_: str | None, db: Path, as_csv: bool, as_json: bool) -> None:
    """List the changes of state in order: all of them, those of one ENTITY, or those of one ID.

    ENTITY is request, element, node, job, input_file, output_file, report, transfer or publication.
    """
    if as_csv and as_json:
        raise click.UsageError("choose --csv or --json")
    with open_run(db) as run_db:
        rows = transitions(run_db.db, entity, id_)
        if as_csv:
            print_csv(Transition._fields, rows)
        elif as_json:
            sys.stdout.write("[")
            sys.stdout.writelines(
                f"{',' if i else ''}\n{json.dumps(row._asdict())}" for i, row in enumerate(rows)
            )
            sys.stdout.write("\n]\n")
        else:
            sys.stdout.writelines(f"{transition_line(row)}\n" for row in rows)
        sys.stdout.flush()
