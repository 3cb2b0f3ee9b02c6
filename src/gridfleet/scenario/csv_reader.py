"""Reads named columns of a CSV file, as monitoring tools and spreadsheets save one.

It finds the header and the delimiter, and for durations the unit and the decimal mark.
"""

import csv
import re
from array import array
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TextIO, TypeVar

from gridfleet.common.errors import BadInput
from gridfleet.common.units import SECOND, YEAR, parse_duration, parse_size

T = TypeVar("T")

MAX_BYTES = 10**9
MAX_LINES = 5_000_000

EMPTY = {"", "-", "--", "null", "none", "nan", "na", "n/a", "#n/a", r"\n", "(empty)", "(null)"}
"""What tools write for an empty cell, in lower case."""
_UNDEFINED = re.compile(r"undefined|<na>|nat|\[?\?+\]?")
"""What they write for a value that is not known. HTCondor has `undefined` and `[????]`."""

_DELIMITERS = ",;\t|"
_TITLE_LINES = 100
_WORD = re.compile(r"[A-Z]{2,}s?(?![a-z])|[^\W\d_][^\W\d_A-Z]*")
_BRACKETED = re.compile(r"\s*[(\[]([^()\[\]]*)[)\]]\s*$")

_SPACERS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_UNIT_ALIASES = {"millis": "ms", "msecs": "ms", "millisec": "ms", "millisecs": "ms"}
_CLOCK_REMARK = re.compile(r"h?h:mm:ss")
_IN_BRACKETS = re.compile(r"[(\[](\w+)[)\]](?=.)")
_JOINED_UNIT = re.compile(
    r"(?:.*(?:time|duration|clock|wall|elapsed)(?:in)?)(ms|m?secs?|mins?|hr?|millis)"
    r"|.*?((?:milli|micro|nano)?(?:seconds?|secs)|minutes?|hours?|hrs|days)"
)
"""A unit at the end of words that were written as one, such as `walltimehours`."""
_OTHER_UNIT = re.compile(
    r"[unµμ]s(?:ecs?)?|(?:milli|micro|nano|centi)(?:s\w*)?|minut\w+|se[ckg][ou]nd\w+|months?"
    r"|ticks|jiffies|stunden?|std|heures?|horas?|ore|tage|jours?|d[ií]as|giorni"
)
"""Units that are not read, so that a heading with one is not taken for seconds."""
_SIZE_UNIT = re.compile(r"(?:(?<![^\W_])|(?<=size))[kmgtp]i?b$", re.IGNORECASE)
_UNKNOWN = re.compile(r"-1(?:[.,]0+)?")
"""The Standard Workload Format writes -1 for a value that is not known."""
_CLOCK = re.compile(r"(?:(\d+)(?:[+-]| days?,? ))?(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_WITH_UNIT = re.compile(r"(\d(?:.*?\d)??)\s*([^\W\d]+)")
_AMBIGUOUS = r"[1-9]\d{0,2}[.,]\d{3}"
_OTHER_MARK = {".": ",", ",": "."}


@dataclass(frozen=True)
class CsvColumn:
    heading: str
    place: int
    """Its index among all of the file's columns."""
    cells: list[str]
    """Without the spaces around them."""

    @property
    def remark(self) -> str | None:
        """What the heading has in brackets at its end."""
        return found[1].strip() if (found := _BRACKETED.search(self.heading)) else None

    @property
    def words(self) -> list[str]:
        """The heading's words without its remark, in lower case: `WallClockHr` has three."""
        return [word.lower() for word in _WORD.findall(_BRACKETED.sub("", self.heading))]

    def read(self, read_cell: Callable[[str], T]) -> list[T]:
        """Reads each distinct text once. A ValueError becomes a BadCell."""
        values = {}
        for text in dict.fromkeys(self.cells):
            try:
                values[text] = read_cell(text)
            except ValueError as error:
                raise BadCell(self, self.cells.index(text), str(error)) from None
        return list(map(values.__getitem__, self.cells))


class BadCell(Exception):
    def __init__(self, column: CsvColumn, index: int | None, problem: str) -> None:
        """`index` is in the column's cells, or None for its heading."""
        super().__init__(problem)
        self.column = column
        self.index = index


class Sheet(NamedTuple):
    path: Path
    delimiter: str
    columns: list[CsvColumn]
    rows: "array[int]"
    """The number that a spreadsheet shows beside each of the columns' cells."""
    has_short_rows: bool
    """Some row leaves out its empty end, as people do and programs do not."""
    keys: list[str]
    """Of the columns."""

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Turns a BadCell into a message with the file, the row and the column."""
        try:
            yield
        except BadCell as error:
            heading = error.column.heading
            if error.index is None:
                raise BadInput(f"{self.path}: column {heading!r}: {error}") from None
            row = self.rows[error.index]
            raise BadInput(f"{self.path}: row {row}: {heading}: {error}") from None


class _Header(NamedTuple):
    row: int
    delimiter: str
    headings: list[str]


class _ColumnPlaces(NamedTuple):
    """The places of the wanted columns, and of those among them that may hold a fraction."""

    keys: list[str]
    places: list[int]
    least_width: int
    fractional: list[int]


def is_placeholder(cell: str) -> bool:
    """Whether it is empty, or has what a tool writes where it has no value."""
    return cell.lower() in EMPTY or bool(_UNDEFINED.fullmatch(cell.lower()))


def read_sheet(
    path: Path,
    wanted: Mapping[str, str],
    *,
    optional: Collection[str] = (),
    fractional: Collection[str] = (),
    may_lack: Collection[str] = (),
    most_lines: int | None = None,
) -> Sheet:
    """`wanted` has the heading of each key, and gives the order of the sheet's columns.

    A row may end before the cell of an `optional` key. A row with more cells than the header is
    refused if a decimal comma may have split the number of a `fractional` key. The sheet has no
    column for a key of `may_lack` whose heading is not in the file.
    """
    most_lines = most_lines or MAX_LINES
    try:
        if not path.is_file():
            raise ValueError("no such file")
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"is larger than the limit of {MAX_BYTES // 10**9} GB")
        with path.open(encoding="utf-8-sig") as file:
            if any(islice(file, most_lines, None)):
                raise ValueError(f"has more than the limit of {most_lines:,} lines")
            file.seek(0)
            header = _find_header(list(islice(file, _TITLE_LINES)), wanted, may_lack)
            wanted = {
                key: name
                for key, name in wanted.items()
                if key not in may_lack or _matches(header.headings, name)
            }
            places = [_place(header, key, name) for key, name in wanted.items()]
            if len(set(places)) < len(places):
                raise ValueError("two keys of `columns` name the same column")
            file.seek(0)
            place_of = dict(zip(wanted, places, strict=True))
            layout = _ColumnPlaces(
                list(wanted),
                places,
                max(place_of[key] for key in wanted if key not in optional) + 1,
                [place_of[key] for key in fractional if key in wanted and header.delimiter == ","],
            )
            return _read_rows(path, file, header, layout)
    except UnicodeDecodeError:
        raise BadInput(f"{path}: is not UTF-8 text; save it as CSV in UTF-8") from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None


def _normalised(heading: str) -> str:
    """`Exit Code`, `exit_code` and `ExitCode` are one name."""
    return re.sub(r"[\W_]", "", heading.casefold())


def _matches(headings: list[str], name: str) -> list[int]:
    name = _normalised(name)
    exact = [i for i, each in enumerate(headings) if _normalised(each) == name]
    return exact or [
        i for i, each in enumerate(headings) if _normalised(_BRACKETED.sub("", each)) == name
    ]


def _find_header(lines: list[str], wanted: Mapping[str, str], may_lack: Collection[str]) -> _Header:
    """The first line that has the most of the wanted headings, with the delimiter that shows it."""
    candidates = []
    for row, line in enumerate(lines, start=1):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    candidates.append(_Header(row, delimiter, cells))
    if not candidates:
        raise ValueError(f"has no header; it needs the columns {', '.join(wanted.values())}")

    def score(header: _Header) -> tuple[bool, int]:
        found = sum(bool(_matches(header.headings, name)) for name in wanted.values())
        return len(header.headings) >= len(wanted) - len(may_lack), found

    return max(candidates, key=score)


def _place(header: _Header, key: str, name: str) -> int:
    places = _matches(header.headings, name)
    if len(places) > 1:
        raise ValueError(f"row {header.row}: {len(places)} columns are called {name!r}")
    if not places:
        there = ", ".join(f"{each.strip()!r:.40}" for each in header.headings[:40])
        raise ValueError(
            f"row {header.row}: no column is called {name!r}, only {there}; "
            f'name the right one with columns = {{ {key} = "..." }}'
        )
    return places[0]


def _read_rows(path: Path, file: TextIO, header: _Header, layout: _ColumnPlaces) -> Sheet:
    places, has_short_rows = layout.places, False
    lines: Iterator[str] = islice(file, header.row, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    width, first = len(header.headings), places[0]
    pick = itemgetter(*places) if len(places) > 1 else itemgetter(slice(first, first + 1))
    title = header.headings[first]
    cells: list[str] = []
    rows, number = array("q"), header.row
    try:
        for number, row in enumerate(reader, start=header.row + 1):
            if len(row) != width or not row[first].strip():
                if not any(map(str.strip, row)):
                    continue
                has_short_rows = has_short_rows or len(row) < width
                _pad_row(row, number, header, layout)
            if row[first].endswith(title) and _repeats(row, header):
                continue
            cells += pick(row)
            rows.append(number)
    except csv.Error as error:
        raise ValueError(
            f"row {number + 1}: {error}; a quote is left open, or is not doubled inside quotes"
        ) from None
    if not rows:
        raise ValueError("has no rows under its header")
    columns = [
        CsvColumn(
            header.headings[place].strip(), place, list(map(str.strip, cells[i :: len(places)]))
        )
        for i, place in enumerate(places)
    ]
    return Sheet(path, header.delimiter, columns, rows, has_short_rows, layout.keys)


def _repeats(row: list[str], header: _Header) -> bool:
    """Whether the row is the header again, as in exports that were joined end to end."""
    return all(_normalised(a) == _normalised(b) for a, b in zip(row, header.headings, strict=False))


def _pad_row(row: list[str], number: int, header: _Header, layout: _ColumnPlaces) -> None:
    """Pad a row whose empty end was left out. Refuse one whose cells may have shifted."""
    width = len(header.headings)
    split_number = any(
        all(cell.strip().isdigit() for cell in row[place : place + 2])
        for place in layout.fractional
    )
    if any(map(str.strip, row[width:])) or (len(row) > width and split_number):
        raise ValueError(
            f"row {number}: has {len(row)} cells under a header of {width}; "
            f"put quotes around a value that contains {header.delimiter!r}"
        )
    if len(row) < layout.least_width:
        raise ValueError(
            f"row {number}: has {len(row)} of the header's {width} cells, "
            f"starting with {row[0]!r:.40}; complete it or delete it"
        )
    row += [""] * (width - len(row))


def unit_of(column: CsvColumn) -> int:
    """The unit in a heading such as `minutes`, `duration (ms)` or `WallClockHr`; else seconds."""
    words = list(map(_without_stem, column.words))
    # Before the last word, unless in brackets, a letter is no unit and `min` may be a minimum.
    named = [word for word in words[:-1] if len(word) > 1 and word != "min"] + words[-1:]
    named += [word.lower() for word in _IN_BRACKETS.findall(column.heading)]
    named = [word for word in named if _unit_length(word) or _OTHER_UNIT.fullmatch(word)]
    if column.remark:
        remark = column.remark.lower().removeprefix("in ").removesuffix(".")
        named.append("s" if _CLOCK_REMARK.fullmatch(remark) else remark)
    fix = "end the heading in one of (ms), (s), (min), (h) and (d)"
    for word in named:
        if not _unit_length(word):
            raise BadCell(column, None, f"{word!r} is not one of the units ms, s, min, h and d")
    if len(set(map(_unit_length, named))) > 1:
        raise BadCell(column, None, f"names the units {' and '.join(named)}; keep one")
    if not named and "min" in words:
        raise BadCell(column, None, f"'min' could mean minutes or a minimum; {fix}")
    return _unit_length(named[0]) if named else SECOND


def _without_stem(word: str) -> str:
    joined = _JOINED_UNIT.fullmatch(word[-40:])
    return (joined[1] or joined[2]) if joined else word


def _unit_length(unit: str) -> int:
    """0 if it is no unit of time."""
    with suppress(ValueError):
        return parse_duration(f"1 {_UNIT_ALIASES.get(unit, unit)}") if unit.isalpha() else 0
    return 0


def read_durations(column: CsvColumn, delimiter: str, longest: int = YEAR) -> list[int | None]:
    """In milliseconds. None for a placeholder."""
    notation, unit = _Notation(column.cells, delimiter), unit_of(column)

    def read(text: str) -> int | None:
        if notation.is_plain(text):
            duration = float(text.replace(",", ".")) * unit
        elif is_placeholder(text) or _UNKNOWN.fullmatch(text):
            return None
        else:
            duration = notation.duration(text, unit)
        if duration > longest:
            limit = "a year" if longest == YEAR else f"{longest // YEAR:,} years"
            raise ValueError(f"{text!r:.40} is longer than the limit of {limit}")
        return round(duration)

    return column.read(read)


def read_sizes(column: CsvColumn, delimiter: str) -> list[int | None]:
    """In bytes, or in the heading's unit, as in `size (GB)`. None for a placeholder."""
    notation, named = _Notation(column.cells, delimiter), _SIZE_UNIT.search(column.heading)
    written = (column.remark or (named[0] if named else "B")).removeprefix("in ")
    try:
        unit = 1 if written.lower() in ("byte", "bytes") else parse_size(f"1{written}")
    except ValueError:
        raise BadCell(column, None, "has no known unit; end it in one like (B) or (GB)") from None

    def read(text: str) -> int | None:
        if text.isascii() and text.isdigit() and unit == 1 and len(text) < 19:
            return int(text)
        if is_placeholder(text) or _UNKNOWN.fullmatch(text):
            return None
        term = _WITH_UNIT.fullmatch(text[:41])
        number = notation.number(term[1] if term else text[:41])
        if number is None or len(text) > 40:
            raise ValueError(f"{text!r:.40} is not a size; write it like 2500000000 or 2.5GB")
        return parse_size(f"{round(number * (parse_size(f'1{term[2]}') if term else unit))}B")

    return column.read(read)


class _Notation:
    """A column's decimal mark. Its other numbers decide if 1,234 is near one or a thousand."""

    def __init__(self, cells: list[str], delimiter: str) -> None:
        text = "\n".join(cells)
        marks = [mark for mark in _OTHER_MARK if _is_decimal(mark, text)]
        if not marks and delimiter == "," and "," not in text:
            marks = ["."]  # where a comma is the decimal mark, files have another delimiter
        self._mark = marks[0] if len(marks) == 1 else None
        plain = rf"\d+(?:[{self._mark}]\d+)?" if self._mark else r"\d+"
        self.is_plain = re.compile(plain).fullmatch

    def duration(self, text: str, unit: int) -> float:
        if text.startswith(("-", "\N{MINUS SIGN}")):
            raise ValueError(f"{text!r:.40} is negative, or no number")
        if len(text) <= 40:
            if clock := _CLOCK.fullmatch(text):
                days, hours, minutes, seconds = (
                    float(part.replace(",", ".")) for part in clock.groups("0")
                )
                return (((days * 24 + hours) * 60 + minutes) * 60 + seconds) * SECOND
            if (number := self.number(text)) is not None:
                return number * unit
            if (term := _WITH_UNIT.fullmatch(text)) and (number := self.number(term[1])):
                with suppress(ValueError):
                    return number * parse_duration(f"1{term[2]}")
            with suppress(ValueError):
                return parse_duration(text)
        raise ValueError(f"{text!r:.40} is not a duration; write it like 90, 1.5, 0:01:30 or 90s")

    def number(self, text: str) -> float | None:
        marks = list(_OTHER_MARK)
        if re.fullmatch(_AMBIGUOUS, text):
            if not self._mark:
                whole, part = re.split("[.,]", text)
                raise ValueError(
                    f"{text!r} could have a decimal mark or a thousands separator; "
                    f"write {whole}{part} or {whole}.{part}0, or save the column as plain numbers"
                )
            marks = [self._mark]
        for mark in marks:
            group = f"[{_OTHER_MARK[mark]}{_SPACERS}]"
            whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
            if re.fullmatch(rf"\+?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?", text):
                return float(re.sub(group, "", text).replace(",", "."))
        return None


def _is_decimal(mark: str, text: str) -> bool:
    """Whether one of the lines has a number that can only be read with this decimal mark."""
    group = f"[{_OTHER_MARK[mark]}]"
    fraction = (
        rf"(?!{_AMBIGUOUS}(?![\deE.,]))[\d{_OTHER_MARK[mark]}{_SPACERS}]*[{mark}]\d+(?![\d.,])"
    )
    millions = rf"\d+{group}\d{{3}}{group}\d{{3}}"
    return bool(re.search(rf"^(?:{fraction}|{millions})", text, re.MULTILINE))
