"""Reads a column of durations, in the unit of its heading and the notation of its numbers."""

import re
from contextlib import suppress

from gridfleet.common.units import SECOND, YEAR, parse_duration
from gridfleet.scenario.csv_reader import BadCell, Column, is_placeholder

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
_UNKNOWN = re.compile(r"-1(?:[.,]0+)?")
"""As in the Standard Workload Format."""
_CLOCK = re.compile(r"(?:(\d+)(?:[+-]| days?,? ))?(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_WITH_UNIT = re.compile(r"(\d(?:.*?\d)??)\s*([^\W\d]+)")
_AMBIGUOUS = r"[1-9]\d{0,2}[.,]\d{3}"
_OTHER = {".": ",", ",": "."}


def unit_of(column: Column) -> int:
    """That of a heading such as `minutes`, `duration (ms)` or `WallClockHr`; else seconds."""
    words = list(map(_without_stem, column.words))
    # Before the last word, unless in brackets, a letter is no unit and `min` may be a minimum.
    named = [word for word in words[:-1] if len(word) > 1 and word != "min"] + words[-1:]
    named += [word.lower() for word in _IN_BRACKETS.findall(column.heading)]
    named = [word for word in named if _length_of(word) or _OTHER_UNIT.fullmatch(word)]
    if column.remark:
        remark = column.remark.lower().removeprefix("in ").removesuffix(".")
        named.append("s" if _CLOCK_REMARK.fullmatch(remark) else remark)
    fix = "end the heading in one of (ms), (s), (min), (h) and (d)"
    for word in named:
        if not _length_of(word):
            raise BadCell(column, None, f"{word!r} is not one of the units ms, s, min, h and d")
    if len(set(map(_length_of, named))) > 1:
        raise BadCell(column, None, f"names the units {' and '.join(named)}; keep one")
    if not named and "min" in words:
        raise BadCell(column, None, f"'min' could mean minutes or a minimum; {fix}")
    return _length_of(named[0]) if named else SECOND


def _without_stem(word: str) -> str:
    joined = _JOINED_UNIT.fullmatch(word[-40:])
    return (joined[1] or joined[2]) if joined else word


def _length_of(unit: str) -> int:
    """0 if it is no unit of time."""
    with suppress(ValueError):
        return parse_duration(f"1 {_UNIT_ALIASES.get(unit, unit)}") if unit.isalpha() else 0
    return 0


def read_durations(column: Column, delimiter: str) -> list[int | None]:
    """In milliseconds. None for a placeholder."""
    notation, unit = _Notation(column.cells, delimiter), unit_of(column)

    def read(text: str) -> int | None:
        if notation.is_plain(text):
            duration = float(text.replace(",", ".")) * unit
        elif is_placeholder(text) or _UNKNOWN.fullmatch(text):
            return None
        else:
            duration = notation.duration(text, unit)
        if duration > YEAR:
            raise ValueError(f"{text!r:.40} is longer than the limit of a year")
        return round(duration)

    return column.read(read)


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
