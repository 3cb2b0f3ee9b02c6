"""Durations, sizes and rates as people write them. Simulated time is integer milliseconds."""

import re
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache

SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
YEAR = 365 * DAY

NEVER = 2**60
"""Later than any time. A few of them can be added without overflowing SQLite's integers."""

HORIZON = 10 * YEAR
"""Where a run without `until` is cut off, so that unlimited retries cannot run for ever."""

LONGEST_DURATION = 100 * YEAR
"""The most that a scenario may write."""

LONGEST_WAIT = 10_000 * YEAR
"""A steep backoff stops growing here, far beyond the end of any run."""

_TIME_UNITS = {
    spelling: length
    for length, spellings in (
        (1, "ms msec millisecond milliseconds"),
        (SECOND, "s sec secs second seconds"),
        (MINUTE, "m min mins minute minutes"),
        (HOUR, "h hr hrs hour hours"),
        (DAY, "d day days"),
        (7 * DAY, "w week weeks"),
        (YEAR, "y year years"),
    )
    for spelling in spellings.split()
}
_SIZE_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_NUMBER = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_TERM = re.compile(rf"{_NUMBER}\s*([a-z]+)\s*")


def _quantity(value: object, units: Mapping[str, int], kind: str, examples: str) -> int:
    text = str(value).strip().lower()
    if text == "0":
        return 0
    if text.startswith("-"):
        raise ValueError(f"{value!r} is negative")
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{value!r} has no unit; write a {kind} like {examples}")
    if not re.fullmatch(f"(?:{_TERM.pattern}){{1,6}}", text):
        raise ValueError(f"{value!r} is not a {kind}; write one like {examples}")
    total = Fraction()
    for number, unit in _TERM.findall(text):
        if unit not in units:
            raise ValueError(f"{value!r} has the unknown unit {unit!r}; write it like {examples}")
        total += Fraction(number) * units[unit]
    if 0 < total < 1:
        raise ValueError(f"{value!r} is below the smallest {kind}, 1{next(iter(units))}")
    return round(total)


def parse_duration(value: object) -> int:
    """Milliseconds in text such as "2h", "2 hours" or "1h 30m"."""
    if re.search(r"\d\s*M\b", str(value)):
        raise ValueError(f'{value!r} could mean minutes or months; write "m" or days')
    duration = _quantity(value, _TIME_UNITS, "duration", '"90s", "30m", "2h" or "7d"')
    if duration > LONGEST_DURATION:
        raise ValueError(f"{value!r} is longer than the limit of 100 years")
    return duration


def parse_size(value: object) -> int:
    """Bytes in text such as "2GB" or "512 MiB"."""
    if re.search(r"[KMGTP]i?b\b", str(value)):
        raise ValueError(f'{value!r} could mean bits or bytes; give bytes, with a capital "B"')
    size = _quantity(value, _SIZE_UNITS, "size", '"500MB" or "2GB"')
    if size > 10**18:
        raise ValueError(f"{value!r} is larger than the limit of 1000PB")
    return size


@lru_cache(maxsize=1024)
def parse_rate(value: str) -> Fraction:
    """Arrivals per millisecond in text such as "200/h", "1/90s" or "5 per day"."""
    match = re.fullmatch(rf"{_NUMBER}\s*(?:/|per\s)\s*(\S.*)", value.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f'{value!r} is not a rate; write one like "200/h"')
    count, period = Fraction(match[1]), match[2]
    length = parse_duration(f"1{period}" if period[0].isalpha() else period)
    if not count or not length:
        raise ValueError(f"{value!r} is not a positive rate")
    return count / length


def spell_duration(duration: int) -> str:
    """The exact text that `parse_duration` reads back."""
    parts = []
    for unit, length in (("d", DAY), ("h", HOUR), ("m", MINUTE), ("s", SECOND), ("ms", 1)):
        count, duration = divmod(duration, length)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts) or "0s"


def spell_size(size: int) -> str:
    """The exact text that `parse_size` reads back."""
    for unit in ("PB", "TB", "GB", "MB", "kB"):
        if size and size % _SIZE_UNITS[unit.lower()] == 0:
            return f"{size // _SIZE_UNITS[unit.lower()]}{unit}"
    return f"{size}B"


def show_duration(duration: float) -> str:
    """For people: to the second, or to the minute from a day up."""
    step = MINUTE if duration >= DAY else SECOND if duration >= SECOND else 1
    return spell_duration(round(duration / step) * step)


def next_multiple(time: int, interval: int) -> int:
    """The first multiple of `interval` at or after `time`. Every time is a multiple of zero."""
    return -(-time // interval) * interval if interval else time
