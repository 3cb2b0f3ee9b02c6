"""`gridfleet report`."""

import uuid
from pathlib import Path

import click

from gridfleet.cli import options
from gridfleet.common.errors import BadInput
from gridfleet.common.store.formats import application_of


@click.command()
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    required=True,
    metavar="FILE",
    help="The HTML file to write.",
)
@options.db_to_read
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
def report(output: Path, db: Path, force: bool) -> None:
    """Write one HTML file about a run (live or stopped), a sweep or a tuning. It works offline."""
    from gridfleet.web.pages import render_report  # imported here, to keep --help quick

    draft = output.parent / f".gridfleet-{uuid.uuid4().hex}.tmp"
    try:
        _require_replaceable(output, force)
        page = render_report(db)
        output.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(page, encoding="utf-8", errors="replace")
            draft.replace(output)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise BadInput(f"{output}: cannot be written: {error.strerror}") from None
    click.echo(f"wrote {output}, about {db}")


def _require_replaceable(output: Path, force: bool) -> None:
    if not output.exists():
        return
    if not output.is_file():
        raise BadInput(f"{output}: is not a file")
    if application_of(output):
        raise BadInput(f"{output}: is the database of a run or a sweep; name another file")
    if not force:
        raise BadInput(f"{output}: exists; add --force to replace it, or name another file")
