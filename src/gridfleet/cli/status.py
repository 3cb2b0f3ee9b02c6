"""`gridfleet status`, and the summary that `soak` and `up` print too."""

import sys
from pathlib import Path
from typing import NoReturn

import click
from rich.table import Table
from rich.text import Text

from gridfleet.analysis import summary_text
from gridfleet.analysis.summary import Summary, summarise
from gridfleet.analysis.summary_text import TextTable
from gridfleet.analysis.why import wording
from gridfleet.cli import options
from gridfleet.cli.output import (
    STYLES,
    Parts,
    notes,
    print_json,
    section,
    show,
    states_table,
    table,
)
from gridfleet.cli.verify import invariant_parts
from gridfleet.cli.why import cause_parts
from gridfleet.common.formatting import counted, seconds
from gridfleet.run.database import open_run

_CAUSES_SHOWN = 8


@click.command()
@options.db_to_read
@options.json_output
def status(db: Path, as_json: bool) -> None:
    """Summarise a database, live or stopped.

    The exit status is 3 if an invariant or an expectation failed. It is 4 if work was left, unless
    the scenario says `unfinished = "ok"`.
    """
    with open_run(db) as run_db:
        summary = summarise(run_db)
    print_summary(summary, as_json)


def print_and_exit(summary: Summary, as_json: bool) -> NoReturn:
    print_summary(summary, as_json)
    sys.exit(summary.exit_status)


def print_summary(summary: Summary, as_json: bool) -> None:
    if as_json:
        print_json(summary.as_dict())
    else:
        show(*_parts(summary))


def _parts(summary: Summary) -> Parts:
    tone, headline = summary_text.headline(summary)
    yield Text.assemble(
        (headline, STYLES[tone]),
        f". {summary.scenario}, seed {summary.seed}: {seconds(summary.simulated_seconds)} "
        f"simulated, {counted(summary.transitions, 'transition')}",
    )
    for each in summary_text.tables(summary):
        body = states_table(summary.states) if each.id == "outcomes" else _laid_out(each)
        yield from section(each.title, body)
    if summary.expectations:
        yield from section("Expectations", _expectations(summary))
    yield ""
    yield from invariant_parts(summary.invariants, summary.violations)
    if summary.why:
        title = wording.title(summary.finished)
        yield from section(title, *cause_parts(summary.why, _CAUSES_SHOWN))
    yield from notes(summary.notices)
    yield ""
    yield Text(f"database {summary.db}, digest {summary.digest}", "dim")


def _laid_out(text: TextTable) -> Table:
    result = table(*text.headers, right=text.numeric)
    for row in text.rows:
        result.add_row(*row)
    return result


def _expectations(summary: Summary) -> Table:
    result = table("", "", "")
    for met, expect, value in summary_text.expectations(summary):
        result.add_row(Text("✓", "green") if met else Text("✗", "bold red"), expect, value)
    return result
