"""`gridfleet verify`."""

import sys
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import click
from rich.text import Text

from gridfleet.analysis.history import Transition
from gridfleet.analysis.invariants import invariants
from gridfleet.analysis.verdict import End, verdict
from gridfleet.cli import options
from gridfleet.cli.output import (
    Parts,
    print_json,
    show,
    table,
    transition_line,
)
from gridfleet.common.formatting import counted
from gridfleet.run.database import open_run

_MOVES_SHOWN = 16


@click.command()
@options.db_to_read
@options.json_output
def verify(db: Path, as_json: bool) -> None:
    """Check that nothing was lost or done twice, in a database that is live or stopped.

    What must hold in the end is checked only if the run has finished or is stuck. Exits 3 on a
    violation.
    """
    with open_run(db) as run_db, run_db.read_transaction():
        end, checked, violations, _ = verdict(run_db)
        notices = list(run_db.departures())
    if as_json:
        found = {"invariants": checked, "violations": violations, "notices": notices}
        print_json({"db": str(db), "finished": end is End.FINISHED, "end": end, **found})
    else:
        notes = (f"Note: {notice}" for notice in notices)
        show(*invariant_parts(checked, violations), *notes, Text(f"database {db}", "dim"))
    sys.exit(3 if violations else 0)


def invariant_parts(checked: Sequence[str], violations: Sequence[dict[str, Any]]) -> Parts:
    failed = {each["invariant"] for each in violations}
    if failed:
        yield Text(f"{len(checked) - len(failed)} of {len(checked)} invariants held.", "bold red")
    else:
        yield Text(f"All {len(checked)} invariants held.", "green")
    for name in invariants(at_rest=True):
        if name not in checked:
            yield Text(f"{name} is not checked before a run has ended.", "dim")
    for name, group in groupby(violations, itemgetter("invariant")):
        examples = list(group)
        count = examples[0]["count"]
        extent = counted(count, "violation")
        if count > len(examples):
            extent += f", of which the first {len(examples)}"
        yield from ("", Text.assemble((f"✗ {name}", "bold red"), f": {extent}"))
        for example in examples:
            yield from _violation(example)


def _violation(violation: dict[str, Any]) -> Parts:
    about = ", ".join(f"{each['entity']} {each['id']}" for each in violation["entities"])
    # Tables, so that a line that wraps keeps its indent.
    heading, lines = table("", ""), table("", "", "", right=[1])
    heading.columns[0].width = lines.columns[0].width = 1
    heading.add_row(
        "", Text.assemble((f"{about}: " if about else "", "bold"), violation["message"])
    )
    yield heading
    moves = violation["history"]
    if (earlier := len(moves) - _MOVES_SHOWN) > 0:
        yield Text(f"    ({earlier:,} earlier transitions are in --json)", "dim")
    for move in moves[-_MOVES_SHOWN:]:
        time, _, rest = transition_line(Transition(**move)).lstrip().partition("  ")
        lines.add_row("", time, rest, style="dim")
    if moves:
        yield lines
