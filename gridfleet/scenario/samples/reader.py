"""Turns a file of measured transfers or jobs into the samples of each link or site."""

import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from gridfleet.common.errors import BadInput
from gridfleet.common.units import SECOND, spell_duration
from gridfleet.daemons.world.samples import Measured, Sampled, Samples
from gridfleet.daemons.world.sites import DISK
from gridfleet.scenario.samples.durations import read_durations, unit_of
from gridfleet.scenario.samples.sheet import BadCell, Column, Sheet, read_sheet

T = TypeVar("T")

_NOTHING = {"", "-", "--", "null", "none", "nan", "na", "n/a", "#n/a", r"\n", "(empty)", "(null)"}
"""What tools write for an empty cell."""
_SUCCESS = {"0", "0.0", "ok", "success", "done", "finished", "false", "no error"}
_SUMMARIES = {"total", "totals", "grand total", "subtotal", "sum", "average", "mean"}


def read_samples(service: Sampled, file: str, columns: Mapping[str, str]) -> Samples:
    """`columns` names the sites, then the duration, then the outcome."""
    path = Path(file)
    sheet = read_sheet(path, columns, ends_in_text=service is Sampled.FTS)
    *ends, times, outcomes = sheet.columns
    sites = []
    for end in ends:
        with _blaming(path, sheet, end):
            sites.append(_each(_site, end))
    with _blaming(path, sheet, times):
        durations = read_durations(times, sheet.delimiter)
    with _blaming(path, sheet, outcomes):
        failures = _each(_error if service is Sampled.FTS else _exit_code, outcomes)

    good: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    bad: defaultdict[tuple[str, ...], list[tuple[int, str | int]]] = defaultdict(list)
    for place, duration, failure in zip(zip(*sites, strict=True), durations, failures, strict=True):
        if failure is None:
            good[place].append(duration)
        else:
            bad[place].append((duration, failure))
    places = {
        "->".join(place): _measured(good[place], bad[place])
        for place in sorted(good.keys() | bad.keys())
    }
    return Samples(service, file, columns, places, tuple(_assumed(service, times, outcomes)))


def _measured(good: list[int], bad: list[tuple[int, str | int]]) -> Measured:
    bad.sort()
    durations = array("q", sorted(good) + [duration for duration, _ in bad])
    return Measured(durations, tuple(failure for _, failure in bad))


def _assumed(service: Sampled, times: Column, outcomes: Column) -> Iterator[str]:
    if (unit := unit_of(times)) != SECOND:
        yield f"The unit of {times.heading!r} is taken to be {spell_duration(unit)}."
    if service is Sampled.CONDOR:
        # Condor gives no exit code to a job that was removed or killed by a signal.
        blank = sum(cell.lower() in _NOTHING for cell in outcomes.cells)
        if blank and "0" in outcomes.cells:
            yield f"Rows with no exit code, taken as successes: {blank:,}."


@contextmanager
def _blaming(path: Path, sheet: Sheet, column: Column) -> Iterator[None]:
    try:
        yield
    except BadCell as error:
        raise BadInput(
            f"{path}: row {sheet.rows[error.index]}: {column.heading}: {error}"
        ) from None
    except ValueError as error:
        raise BadInput(f"{path}: column {column.heading!r}: {error}") from None


def _each(read: Callable[[str], T], column: Column) -> list[T]:
    """Reads each distinct text once."""
    values = {}
    for text in dict.fromkeys(column.cells):
        try:
            values[text] = read(text)
        except ValueError as error:
            raise BadCell(column.cells.index(text), str(error)) from None
    return list(map(values.__getitem__, column.cells))


def _site(text: str) -> str:
    if not text:
        raise ValueError("is empty; fill it in or delete the row")
    if not text.isprintable():
        raise ValueError(f"{text!r:.40} has characters that a site's name cannot have")
    if text.lower().rstrip(":") in _SUMMARIES:
        raise ValueError(f"{text!r} is no site; delete the row")
    return text.lower().removesuffix(DISK.lower())


def _error(text: str) -> str | None:
    """On one line, and printable, since it goes into history and onto terminals."""
    if not text.isprintable():
        text = "".join(each if each.isprintable() else " " for each in text)
    text = " ".join(text.split())
    return None if text.lower() in _NOTHING or text.lower() in _SUCCESS else text


def _exit_code(text: str) -> int | None:
    if text.lower() in _NOTHING:
        return None
    # A tool that took it for an amount writes 8,021 or 8021.0.
    code = re.fullmatch(r"([+-]?[1-9]\d{0,2}[.,'\s]\d{3}|[+-]?\d{1,9})(?:[.,]0+)?", text)
    if not code or re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]000", text):
        raise ValueError(f"{text!r:.40} is not an exit code; write a whole number, 0 for a success")
    return int(re.sub(r"[^\d-]", "", code[1])) or None
