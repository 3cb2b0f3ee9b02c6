"""Printing. Users' text is never read as markup, nor as a terminal's escape sequences."""

import csv
import io
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import click
from rich.console import Console, ConsoleOptions, RenderableType
from rich.progress import Progress, ProgressColumn
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from gridfleet.analysis.history import Transition
from gridfleet.analysis.verdict import Tone
from gridfleet.common.formatting import timestamp
from gridfleet.common.states import MACHINES
from gridfleet.common.terminal import escape, verbatim
from gridfleet.common.units import SECOND

Part = Table | Text | str
Parts = Iterator[Part]
"""What `show` prints, one below the other."""

STYLES = {
    Tone.GOOD: "bold green",
    Tone.BAD: "bold red",
    Tone.WARN: "bold yellow",
    Tone.BUSY: "bold cyan",
    Tone.IDLE: "bold",
}

_TROUBLE = ("FAILED", "ERROR", "KILLED", "REJECTED", "ABORTED", "CANCEL", "NOT_FOUND", "HELD")
_WAITING = ("RETRY", "COOLOFF", "RESCHEDULED", "STALLED", "DEFERRED", "MISS", "UNKNOWN")


class _EscapingConsole(Console):
    """Escapes text before it is laid out and coloured."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape(text), **options)

    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterable[Segment]:
        if isinstance(renderable, Text) and escape(renderable.plain) != renderable.plain:
            pieces = [(escape(piece.text), piece.style) for piece in renderable.render(self)]
            renderable = renderable.blank_copy().append_tokens(pieces)
        return super().render(renderable, options)


def console(*, stderr: bool = False) -> Console:
    """A pipe gets whole lines, however long."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 10_000
    return _EscapingConsole(
        file=verbatim(stream), width=width, markup=False, highlight=False, emoji=False
    )


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def print_csv(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """A file or another program gets the cells as they are, and a terminal gets them escaped."""
    stream = sys.stdout if sys.stdout.isatty() else verbatim(sys.stdout)
    stream.writelines(_csv_lines(chain([header], rows)))


def _csv_lines(rows: Iterable[Iterable[object]]) -> Iterator[str]:
    line = io.StringIO()
    writer = csv.writer(line, lineterminator="\n")
    for row in rows:
        writer.writerow(map(_as_text, row))
        yield line.getvalue()
        line.seek(0)
        line.truncate()


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def table(*headers: str, right: Iterable[int] = ()) -> Table:
    """`right` gives the indexes of the columns to align right."""
    result = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    figures = set(right)
    for number, header in enumerate(headers):
        result.add_column(header, justify="right" if number in figures else "left", overflow="fold")
    return result


def show(*parts: Part) -> None:
    """Print without the padding that tables leave at the ends of lines."""
    out = console()
    with out.capture() as captured:
        for part in parts:
            out.print(part)
    lines = (line.rstrip() for line in captured.get().splitlines())
    print("\n".join(lines), file=out.file, flush=True)


def section(title: str, *body: Part) -> Parts:
    yield from ("", Text(title, "bold underline"), *body)


def notes(texts: Sequence[str]) -> Parts:
    if texts:
        yield ""
        yield from (Text.assemble(("Note: ", "yellow"), text) for text in texts)


def state_style(entity: str, label: str) -> str:
    if label == MACHINES[entity].success.label:
        return "green"
    if label.upper().startswith(_TROUBLE):
        return "red"
    return "yellow" if label.upper() in _WAITING else "cyan"


def states_table(states: Mapping[str, Mapping[str, int]]) -> Table:
    result = table("", "", "", right=[1])
    for entity, counts in states.items():
        if counts:
            parts = (Text(f"{s} {n:,}", state_style(entity, s)) for s, n in counts.items())
            result.add_row(entity, f"{sum(counts.values()):,}", Text("  ").join(parts))
    return result


def transition_line(row: Transition) -> str:
    move = f"{row.from_state} -> {row.to_state}" if row.from_state else f"created {row.to_state}"
    reason = f": {row.reason}" if row.reason else ""
    return (
        f"{timestamp(row.time * SECOND):>12}  {row.entity:<11} {row.id}  #{row.attempt}  "
        f"{move}  ({row.actor}{reason})"
    ).replace("\n", r"\n")


def progress_bar(*columns: ProgressColumn) -> Progress:
    """On stderr, if that is a terminal. It starts no thread, so the caller must refresh it."""
    out = console(stderr=True)
    return Progress(
        *columns, console=out, transient=True, auto_refresh=False, disable=not out.is_terminal
    )
