"""How long the windows of a fault last, and how close together they come."""

from collections.abc import Sequence
from itertools import chain, count, pairwise
from typing import NamedTuple

from gridfleet.common.units import NEVER
from gridfleet.settings.calendars import Calendar, Recurring
from gridfleet.settings.faults import Fault

_DRAWN = 10_000
"""The number of lengths that stand for a distribution."""


class WindowLengths(NamedTuple):
    lengths: Sequence[int]
    """Each is as likely."""
    longest: int
    shortest_gap: int
    """From the end of one window to the start of the next. NEVER if there is only one."""

    def share_within(self, bound: int) -> float:
        return sum(each <= bound and each < NEVER for each in self.lengths) / len(self.lengths)


def window_lengths(fault: Fault, calendars: Sequence[Calendar]) -> WindowLengths:
    """Of listed windows, those of `calendars`. Of any others, those of every seed."""
    duration, every = fault.duration, fault.every
    if fault.windows:
        listed = [list(calendar.between(0, NEVER)) for calendar in calendars]
        lengths = [end - start for windows in listed for start, end in windows] or [0]
        gaps = (b.start - a.end for windows in listed for a, b in pairwise(windows))
        return WindowLengths(lengths, max(lengths), min(gaps, default=NEVER))
    gap = every.shortest - duration.longest if every else NEVER
    if every and gap <= 0:
        return WindowLengths(_merged_lengths(fault), NEVER, 0)
    steps = _DRAWN if duration.fixed is None else 1
    lengths = [round(duration.quantile((step + 0.5) / steps)) for step in range(steps)]
    return WindowLengths(lengths, duration.longest, gap)


def _merged_lengths(fault: Fault) -> list[int]:
    """Windows that can overlap are longer than `duration` says, so these are drawn."""
    assert fault.every
    lengths: list[int] = []
    covered, enough = 0.0, 10 * _DRAWN * fault.every.mean
    runs = (Recurring(0, key, 0, fault.every, fault.duration) for key in count())
    for start, end in chain.from_iterable(run.between(0, NEVER) for run in runs):
        lengths.append(NEVER if end >= NEVER else end - start)
        covered += end - start
        if len(lengths) >= _DRAWN or covered > enough:
            break
    return lengths
