"""`gridfleet verify`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from rich.text import Text

from gridfleet.analysis import summary_text
from gridfleet.analysis.history import Transition
from gridfleet.analysis.verdict import End, verdict
from gridfleet.cli import options
from gridfleet.cli.output import (
    STYLES,
    Parts,
    print_json,
    show,
    table,
    transition_line,
)
from gridfleet.run.database import open_run


@click.command()
@options.db_to_read
@options.json_output
def verify(db: Path, as_json: bool) -> None:
    """Check that nothing was lost or done twice, in a database that is live or stopped.

    That all work ends is checked only if the run has finished or is stuck. The exit status is 3 if
    an invariant is violated.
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
    tone, held = summary_text.invariants_held(checked, violations)
    yield Text(f"{held}.", STYLES[tone])
    yield from (Text(each, "dim") for each in summary_text.invariants_left_out(checked))
    for name, extent, examples in summary_text.broken_invariants(violations):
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
    if (earlier := len(moves) - summary_text.MOVES_SHOWN) > 0:
        yield Text(f"    ({earlier:,} earlier transitions are in --json)", "dim")
    for move in moves[-summary_text.MOVES_SHOWN :]:
        time, _, rest = transition_line(Transition(**move)).lstrip().partition("  ")
        lines.add_row("", time, rest, style="dim")
    if moves:
        yield lines
