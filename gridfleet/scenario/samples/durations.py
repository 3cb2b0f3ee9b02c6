"""Reads a column of durations, in the unit of its heading and the notation of its numbers."""

import re
from contextlib import suppress
from functools import cache

from gridfleet.common.units import SECOND, YEAR, parse_duration
from gridfleet.scenario.samples.sheet import BadCell, Column

_SPACERS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_LAST_WORD = re.compile(r"(?<=[\s_./-])[A-Za-z]+$|(?<=[a-z])[A-Z][a-z]+$")
_UNIT_ALIASES = {"millis": "ms", "msecs": "ms", "hh:mm:ss": "s", "h:mm:ss": "s"}
_TOO_FINE = re.compile(r"[un]s(?:ecs?)?|(?:micro|nano)s(?:econds?)?")
_CLOCK = re.compile(r"(?:(\d+)(?:[+-]| days?,? ))?(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_WITH_UNIT = re.compile(r"(\d(?:.*?\d)??)\s*([^\W\d]+)")
_AMBIGUOUS = r"[1-9]\d{0,2}[.,]\d{3}"
_OTHER = {".": ",", ",": "."}


def unit_of(column: Column) -> int:
    """That of a heading such as `duration (ms)`, `transfer_time_ms` or `WallClockHr`."""
    last = _LAST_WORD.search(column.heading)
    word = (column.remark or (last[0] if last else "")).lower().removeprefix("in ")
    try:
        return parse_duration(f"1 {_UNIT_ALIASES.get(word, word)}")
    except ValueError:
        if column.remark or _TOO_FINE.fullmatch(word):
            raise ValueError(f"{word!r} is not one of the units ms, s, min, h and d") from None
    return SECOND


def read_durations(column: Column, delimiter: str) -> list[int]:
    """In milliseconds."""
    notation = _Notation(column.cells, delimiter)
    unit, is_plain, written_out = unit_of(column), notation.is_plain, cache(notation.duration)
    durations: list[int] = []
    try:
        for text in column.cells:
            if is_plain(text):
                duration = float(text.replace(",", ".")) * unit
            else:
                duration = written_out(text, unit)
            if duration > YEAR:
                raise ValueError(f"{text!r:.40} is longer than the limit of a year")
            durations.append(round(duration))
    except ValueError as error:
        raise BadCell(len(durations), str(error)) from None
    return durations


class _Notation:
    """Whether 1,234 is about one or about a thousand is for the column's other numbers to say."""

    def __init__(self, cells: list[str], delimiter: str) -> None:
        text = "\n".join(cells)
        marks = [mark for mark in _OTHER if _is_decimal(mark, text)]
        if not marks and delimiter == "," and "," not in text:
            marks = ["."]  # where a comma is the decimal mark, files have another delimiter
        self._mark = marks[0] if len(marks) == 1 else None
        plain = rf"\d+(?:[{self._mark}]\d+)?" if self._mark else r"\d+"
        self.is_plain = re.compile(plain).fullmatch

    def duration(self, text: str, unit: int) -> float:
        if not text:
            raise ValueError("is empty; fill it in or delete the row")
        if text.startswith(("-", "\N{MINUS SIGN}")):
            raise ValueError(f"{text!r:.40} is negative, or no number")
        if len(text) <= 40:
            if clock := _CLOCK.fullmatch(text):
                days, hours, minutes, seconds = (
                    float(part.replace(",", ".")) for part in clock.groups("0")
                )
                return (((days * 24 + hours) * 60 + minutes) * 60 + seconds) * SECOND
            if (number := self._number(text)) is not None:
                return number * unit
            if (term := _WITH_UNIT.fullmatch(text)) and (number := self._number(term[1])):
                with suppress(ValueError):
                    return number * parse_duration(f"1{term[2]}")
            with suppress(ValueError):
                return parse_duration(text)
        raise ValueError(f"{text!r:.40} is not a duration; write it like 90, 1.5, 0:01:30 or 90s")

    def _number(self, text: str) -> float | None:
        marks = list(_OTHER)
        if re.fullmatch(_AMBIGUOUS, text):
            if not self._mark:
                whole, part = re.split("[.,]", text)
                raise ValueError(
                    f"{text!r} could have a decimal mark or a thousands separator; "
                    f"write {whole}{part} or {whole}.{part}0, or save the column as plain numbers"
                )
            marks = [self._mark]
        for mark in marks:
            group = f"[{_OTHER[mark]}{_SPACERS}]"
            whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
            if re.fullmatch(rf"\+?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?", text):
                return float(re.sub(group, "", text).replace(",", "."))
        return None


def _is_decimal(mark: str, text: str) -> bool:
    """Whether one of the lines has a number that can only be read with this decimal mark."""
    group = f"[{_OTHER[mark]}]"
    fraction = rf"(?!{_AMBIGUOUS}(?![\deE.,]))[\d{_OTHER[mark]}{_SPACERS}]*[{mark}]\d+(?![\d.,])"
    millions = rf"\d+{group}\d{{3}}{group}\d{{3}}"
    return bool(re.search(rf"^(?:{fraction}|{millions})", text, re.MULTILINE))
