"""Reads dates and times from the columns of a CSV file, as programs and spreadsheets write them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from dateutil import parser

from gridfleet.scenario.csv_reader import BadCell, CsvColumn

_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])")
_SPREADSHEET_DAYS = re.compile(r"\d{5}(?:[.,]\d+)?")
_SPREADSHEET_DAY_0 = datetime(1899, 12, 30, tzinfo=UTC)
_UNIX_TIME = re.compile(r"(\d{10})(\d{3})?(?:[.,]0+)?")
_OTHER_ZONE = re.compile(r"\b(?!GMT\b)[A-Z]{1,3}[TZ]\b|(?i:local)|[+-]\d|[A-Z][a-z]{3,}/[A-Z]")
"""A time zone other than UTC, in the brackets at the end of a heading."""
_EXAMPLE = "write it like 2024-03-01 14:00"


def read_dates(columns: Sequence[CsvColumn]) -> list[list[datetime]]:
    """The dates of each column. One that names no offset is in UTC."""
    for column in columns:
        if _OTHER_ZONE.search(column.remark or ""):
            fix = "give the times in UTC, or each with its offset, and take this out of the heading"
            raise BadCell(column, None, f"a time zone in a heading is not applied; {fix}")
    read = partial(_date, day_first=_day_first(columns))
    return [column.read(read) for column in columns]


def _day_first(columns: Sequence[CsvColumn]) -> bool:
    """Whether 01/02/2024 is in February. Any date in the file that has only one reading decides."""
    orders: dict[bool | None, tuple[CsvColumn, int]] = {}
    for column in columns:
        for index, cell in enumerate(column.cells):
            if not (found := _YEAR_LAST.search(cell[:100])):
                continue
            first, mark, second, year = int(found[1]), found[2], int(found[3]), found[4]
            if mark == "-" and len(year) == 2:
                raise BadCell(column, index, f"{cell!r:.40} could have its year first; {_EXAMPLE}")
            if max(first, second) > 12 or mark == ".":
                orders.setdefault(second <= 12, (column, index))
            elif first != second:
                orders.setdefault(None, (column, index))
    if True in orders and False in orders:
        (column, index), (other, other_index) = orders[False], orders[True]
        cells = (
            f"{column.cells[index]!r:.40} has the month first, and {other.cells[other_index]!r:.40}"
        )
        raise BadCell(column, index, f"{cells} the day; {_EXAMPLE}")
    if orders.keys() == {None}:
        column, index = orders[None]
        problem = f"{column.cells[index]!r:.40} could have the day or the month first"
        raise BadCell(column, index, f"{problem}; {_EXAMPLE}")
    return True in orders


def _date(text: str, day_first: bool) -> datetime:
    if not text:
        raise ValueError("is empty")
    if _SPREADSHEET_DAYS.fullmatch(text):
        days = timedelta(days=float(text.replace(",", ".")))
        return _SPREADSHEET_DAY_0 + timedelta(seconds=round(days.total_seconds()))
    if unix := _UNIX_TIME.fullmatch(text):
        return datetime.fromtimestamp(int(unix[1]), UTC) + timedelta(milliseconds=int(unix[2] or 0))
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    # dateutil reads GMT+2 as POSIX does, two hours behind, and fills in what a text leaves out.
    plain = re.sub(r"(?:UTC|GMT)(?=[+-]\d)", "", text[:100])
    parse = partial(
        parser.parse, plain, dayfirst=day_first and bool(_YEAR_LAST.search(plain)), tzinfos=_offset
    )
    with suppress(parser.ParserError, OverflowError):
        moment = parse(default=datetime(2000, 1, 1))
        if moment == parse(default=datetime(2004, 3, 2)):
            return moment
    raise ValueError(f"{text!r:.40} is no date; {_EXAMPLE}")


def _offset(zone: str | None, seconds: int | None) -> int:
    if zone and seconds is None:
        raise ValueError(f"{zone} names no single time zone; write an offset, such as +02:00")
    return seconds or 0
