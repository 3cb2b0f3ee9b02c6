"""`gridfleet scenarios`."""

import tomllib
from pathlib import Path

import click

from gridfleet.cli.output import show, table
from gridfleet.scenario import files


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
