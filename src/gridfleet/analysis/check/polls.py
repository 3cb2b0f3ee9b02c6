"""When a daemon acts on something, and the least and the most that its polling can add."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gridfleet.common.units import NEVER, SECOND, next_multiple
from gridfleet.common.virtual_clock import next_slot
from gridfleet.daemons import DAEMONS
from gridfleet.scenario.schema import Scenario

MAX_PHASES = 25
"""Intervals that take more cycles than this to line up again are not followed one by one."""

ANY_TIME = 0


class Instant(NamedTuple):
    time: int
    turn: int = -1
    """The last daemon to have had its turn in this instant."""

    def later(self, duration: int) -> "Instant":
        return Instant(min(self.time + duration, NEVER)) if duration else self


class Span(NamedTuple):
    least: int
    most: int


Poll = Callable[[str, Instant], Instant]
"""A daemon's first cycle after a cause."""

Path = Callable[[Poll, Instant], Instant]
"""From one event to a later one. A later origin never leads to an earlier end."""


class Polls:
    """The cycles of the daemons that handle one kind of work."""

    def __init__(self, scenario: Scenario, daemons: Iterable[str]) -> None:
        self.intervals = {name: scenario.settings_of(name).interval for name in daemons}
        self._turns = {name: turn for turn, name in enumerate(DAEMONS)}
        self._period = math.lcm(*filter(None, self.intervals.values()))
        self.line_up = self._period <= MAX_PHASES * max(1, *self.intervals.values())
        """If the intervals seldom line up, a poll may add anything from 0 to its interval."""

    def span(self, path: Path, every: int) -> Span:
        """How long a path takes, over all origins that are multiples of `every`."""
        origin = Instant(0)
        loose = Span(path(_at_once, origin).time, path(self._at_worst, origin).time)
        if not self.line_up or loose.least == loose.most:
            return loose
        if not (lengths := self._lengths(path, math.gcd(every or 1, self._period))):
            return loose
        # Rounded up: a bound such as 4m59.999s is exact, but hard to read.
        most = next_multiple(max(lengths), 1 if every else SECOND)
        return Span(min(lengths), min(most, loose.most))

    def _next(self, daemon: str, cause: Instant) -> Instant:
        if cause.time >= NEVER:
            return cause
        turn = self._turns[daemon]
        slot = next_slot(cause.time, self.intervals[daemon], turn, cause)
        return max(cause, Instant(slot, turn))

    def _at_worst(self, daemon: str, cause: Instant) -> Instant:
        return cause.later(self.intervals[daemon])

    def _lengths(self, path: Path, step: int) -> list[int]:
        """A path's end is a step function of its origin, so its extremes are at the steps' edges.

        Empty if there are too many steps, as when the end depends only on daemons with no interval.
        """

        def end(origin: int) -> int:
            return path(self._next, Instant(origin)).time

        origins, lengths, first = range(0, self._period, step), [], 0
        for _ in range(MAX_PHASES + 1):
            level = end(origins[first])
            last = bisect_right(origins, level, lo=first, key=end) - 1
            lengths += [NEVER if level >= NEVER else level - origins[i] for i in (first, last)]
            if (first := last + 1) == len(origins):
                return lengths
        return []


def _at_once(daemon: str, cause: Instant) -> Instant:
    return cause
