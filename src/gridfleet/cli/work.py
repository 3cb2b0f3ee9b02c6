"""What `gridfleet request`, `task` and `job` have in common."""

from collections.abc import Sequence
from typing import Any

import click
from rich.text import Text

from gridfleet.analysis.history import Transition
from gridfleet.analysis.listings import Document
from gridfleet.cli import options
from gridfleet.cli.output import show, table, transition_line
from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import timestamp
from gridfleet.common.settings import state_of
from gridfleet.common.states import State, StateMachine
from gridfleet.common.units import SECOND
from gridfleet.scenario.tables import read_change

_TIMES = ("time", "since", "created", "released")

from_file = options.combined(
    click.argument("file", type=options.PATH),
    click.option(
        "--name",
        help="The name to use. The default is the name in the file, or else the file's name.",
    ),
    click.option(
        "--set",
        "changes",
        multiple=True,
        metavar="KEY=VALUE",
        callback=lambda _context, _option, texts: list(map(read_change, texts)),
        help="Override the file with a key of `[[requests]]` or `[[jobs]]`, except one that "
        "times an arrival or sets a starting state.",
    ),
    options.db_to_change,
    options.json_output,
)

site_lists = options.combined(
    *(
        click.option(
            name,
            multiple=True,
            metavar="SITES",
            callback=lambda _context, _option, texts: ",".join(texts) if texts else None,
            help=f'Sites, separated by commas. An empty list, "", means {empty}.',
        )
        for name, empty in (("--site-whitelist", "any site"), ("--site-blacklist", "none"))
    )
)


def parse_states(machine: StateMachine, words: Sequence[str]) -> list[State]:
    read: Any = state_of(machine).func
    try:
        labels = [read(word) for text in words for word in text.split(",")]
    except ValueError as error:
        raise BadInput(str(error)) from None
    return [state for state in machine.states if state.label in labels]


def print_notices(notices: Sequence[str]) -> None:
    for notice in notices:
        click.echo(f"Note: {notice}", err=True)


def print_rows(rows: Sequence[Document], *keys: str) -> None:
    """Plain columns, since rich takes minutes over the jobs of a large run."""
    lines = [[key.replace("_", " ") for key in keys]]
    lines += [[_cell(key, row[key]) for key in keys] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def print_section(title: str, rows: Sequence[Document], *keys: str) -> None:
    if rows:
        show("", Text(title, "bold"))
        print_rows(rows, *keys)


def print_fields(document: Document, *keys: str) -> None:
    fields = table("", "")
    for key in keys:
        if (text := _cell(key, document[key])) != "-":
            fields.add_row(key.replace("_", " "), text)
    show(fields)


def print_transitions(document: Document) -> None:
    show("", Text("Transitions", "bold"))
    for row in document["transitions"]:
        click.echo(transition_line(Transition(**row)))


def _cell(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "-"
    if key in _TIMES and value is not None:
        return timestamp(value * SECOND)
    if isinstance(value, dict):
        value = [f"{state} {count:,}" for state, count in value.items()]
    text = ", ".join(value) if isinstance(value, list) else "" if value is None else str(value)
    return (text if text.isprintable() else repr(text)) or "-"
