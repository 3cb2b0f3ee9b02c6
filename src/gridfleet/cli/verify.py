"""`gridfleet verify`."""

import sys
from pathlib import Path

import click
from rich.text import Text

from gridfleet.analysis.verdict import End, verdict
from gridfleet.cli import options
from gridfleet.cli.output import print_json, show
from gridfleet.cli.summary import invariant_report
from gridfleet.run.database import open_run


@click.command()
@options.db_to_read
@options.json_output
def verify(db: Path, as_json: bool) -> None:
    """Check that nothing was lost or done twice, in a database that is live or stopped.

    What must hold in the end is checked only if the run has finished or is stuck. Exits 3 on a
    violation.
    """
    with open_run(db) as run_db:
        run_db.db.execute("BEGIN")  # one snapshot, though a live fleet writes on
        end, checked, violations, _ = verdict(run_db)
        notices = list(run_db.departures())
    if as_json:
        found = {"invariants": checked, "violations": violations, "notices": notices}
        print_json({"db": str(db), "finished": end is End.FINISHED, "end": end, **found})
    else:
        notes = (f"Note: {notice}" for notice in notices)
        show(*invariant_report(checked, violations), *notes, Text(f"database {db}", "dim"))
    sys.exit(3 if violations else 0)
