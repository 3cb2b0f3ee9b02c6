"""Numbers, shares, times, plurals and lists for people, the same in the terminal and on pages.

A value that was not measured (None) is written as a dash. A value that is shown beside `bounds`
gets as many figures as it takes to stay on its own side of each, and to equal none that it misses.
"""

import math
import re
from collections.abc import Collection, Iterable
from decimal import Decimal

from gridfleet.common.units import (
    DAY,
    HOUR,
    LONGEST_WAIT,
    MINUTE,
    SECOND,
    YEAR,
    show_duration,
    spell_duration,
)

MISSING = "-"

# The units to which a duration is rounded, each with the duration from which it is used.
_STEPS = (MINUTE, DAY), (SECOND, SECOND), (1, 0)
_ROUGH_STEPS = (HOUR, 10 * DAY), (MINUTE, 10 * MINUTE), (SECOND, SECOND), (1, 0)


def number(value: float | None, digits: int = 3, bounds: Collection[float] = ()) -> str:
    """To `digits` significant figures, but with the whole part in full: 0.0123, 12.3, 12,345."""
    if value is None:
        return MISSING
    while not _on_the_same_sides(float(_rounded(value, digits)), value, bounds):
        digits += 1
    return f"{_rounded(value, digits):,f}"


def _rounded(value: float, digits: int) -> Decimal:
    return Decimal(f"{value:.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}")


def _on_the_same_sides(shown: float, value: float, bounds: Collection[float]) -> bool:
    return all(side_of(bound, shown) == side_of(bound, value) for bound in bounds)


def side_of(bound: float, value: float) -> int:
    """-1 below it, 0 on it and 1 above it. 7 of 100 is on 7%, whatever floats make of each."""
    if math.isclose(value, bound, rel_tol=1e-12):
        return 0
    return 1 if value > bound else -1


def percent(share: float | None, bounds: Collection[float] = ()) -> str:
    """To three figures, or as many more as it takes: only 0 is "0%", and only 1 is "100%"."""
    if share is None:
        return MISSING
    return f"{number(share * 100, bounds=[100 * each for each in (1, *bounds)])}%"


def percent_in_history(share: float, bound: float) -> str:
    """To one decimal, unless that would mislead. Digests cover this text, so it cannot change."""
    if _on_the_same_sides(round(share, 3), share, (0, 1, bound)):
        return f"{share:.1%}"
    return percent(share, [bound])


def in_points(text: str) -> str:
    """Rewrites a difference of shares, "2% ± 1%", as "2 ± 1 points": it is not a relative one."""
    return f"{text.replace('%', '')} points" if "%" in text else text


def seconds(value: float | None, bounds: Collection[float] = (), *, rough: bool = False) -> str:
    """A duration given in seconds, as metrics and JSON give it: "1h30m".

    `rough` is for means, and keeps about three figures.
    """
    if value is None:
        return MISSING
    time, limits = value * SECOND, [each * SECOND for each in bounds]
    for step, used_from in _ROUGH_STEPS if rough else _STEPS:
        shown = round(time / step) * step
        if time >= used_from and _on_the_same_sides(shown, time, limits):
            return spell_duration(shown)
    above = _on_the_same_sides(math.ceil(time), time, limits)  # it is within 1 ms of a bound
    return spell_duration(math.ceil(time) if above else math.floor(time))


def moment(value: float) -> str:
    """A simulated time, given in seconds. It is negative for work that starts with an `age`."""
    return f"{seconds(-value)} before the start" if value < 0 else seconds(value)


def timestamp(time: float) -> str:
    """A simulated time, given in milliseconds, as days and a time of day: "2d 07:30:00"."""
    if (time := int(time)) < 0:
        return f"-{timestamp(-time)}"
    return (
        f"{time // DAY}d {time // HOUR % 24:02}:{time // MINUTE % 60:02}:{time // SECOND % 60:02}"
    )


def long_duration(duration: int, *, exact: bool = False) -> str:
    """Milliseconds that may add up to years, as the waits of a steep backoff do.

    `exact` is for bounds, which are rounded only beyond a century.
    """
    if duration >= LONGEST_WAIT:
        return f"over {LONGEST_WAIT // YEAR:,} years"
    if duration > (100 if exact else 3) * YEAR:
        return f"{duration / YEAR:,.0f} years"
    return spell_duration(duration) if exact else show_duration(duration)


def plural(noun: str, count: float = 2) -> str:
    """The form of a noun that suits `count`: "jobs", "copies", "streams of work"."""
    if count == 1:
        return noun
    head, of, rest = noun.partition(" of ")
    if re.search(r"[^aeiou]y$", head):
        return f"{head[:-1]}ies{of}{rest}"
    ending = "es" if head.endswith(("s", "x", "ch", "sh")) else "s"
    return f"{head}{ending}{of}{rest}"


def counted(count: int, noun: str) -> str:
    """As in "1 job" or "1,200 input files". The noun may be an entity's name, `input_file`."""
    return f"{count:,} {plural(noun.replace('_', ' '), count)}"


def all_of(count: int, noun: str) -> str:
    """As in "all 4 drives" or "the only drive"."""
    return f"the only {noun}" if count == 1 else f"all {count:,} {plural(noun)}"


def listed(items: Iterable[object], most: int | None = None, conjunction: str = "and") -> str:
    """As in "a, b and c" or, with `most` = 2, "a, b and 7 more"."""
    names = [str(item) for item in items]
    if most is not None and len(names) > most:
        names[most:] = [f"{len(names) - most:,} more"]
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}"
