"""`gridfleet status`, `history` and `scenarios`: commands that only read."""

import json
import sys
import tomllib
from pathlib import Path

import click

from gridfleet.analysis.history import Transition, transitions
from gridfleet.analysis.summary import summarise
from gridfleet.cli import options
from gridfleet.cli.output import print_csv, show, table, transition_line
from gridfleet.cli.summary import print_summary
from gridfleet.run.database import open_run
from gridfleet.scenario import files


@click.command()
@options.db_to_read
@options.json_output
def status(db: Path, as_json: bool) -> None:
    """Summarise a database, live or stopped."""
    with open_run(db) as run_db:
        summary = summarise(run_db)
    print_summary(summary, as_json)


@click.command()
@click.argument("entity", required=False)
@click.argument("id_", metavar="[ID]", required=False)
@options.db_to_read
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with times in seconds.")
@options.json_output
def history(entity: str | None, id_: str | None, db: Path, as_csv: bool, as_json: bool) -> None:
    """List transitions in order: all, those of one kind of ENTITY, or those of one ID.

    The entities: request, element, node, job, input_file, output_file, report, transfer and
    publication.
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
                f"{',' * bool(i)}\n{json.dumps(row._asdict())}" for i, row in enumerate(rows)
            )
            sys.stdout.write("\n]\n")
        else:
            sys.stdout.writelines(f"{transition_line(row)}\n" for row in rows)
        sys.stdout.flush()


@click.command()
@click.argument("name", required=False)
def scenarios(name: str | None) -> None:
    """List the bundled scenarios and presets, or print the one called NAME."""
    if name:
        click.echo(files.read_text(files.locate(name, Path())), nl=False)
        return
    listing = table("", "")
    for stem, path in files.bundled().items():
        listing.add_row(stem, tomllib.loads(files.read_text(path)).get("description", ""))
    show(listing)
