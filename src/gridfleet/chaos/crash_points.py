"""The boundaries at which a daemon can crash, and the moments at which a run passed them."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from gridfleet.common.virtual_clock import VirtualClock
from gridfleet.daemons import DAEMONS

_PASSES_PER_INSTANT = 200_000


class Point(NamedTuple):
    daemon: str
    name: str


ALL_POINTS = tuple(Point(name, point) for name, each in DAEMONS.items() for point in each.points())
"""Those of the built-in daemons, with every safeguard on."""


class Moment(NamedTuple):
    """When a point was passed, in a cycle that changed something."""

    adjacent: bool
    """The change was made by the transaction just before the point, or just after it."""
    time: int


class Livelock(Exception):
    pass


@dataclass(slots=True)
class _Pass:
    point: Point
    time: int
    changed: bool = False


class PointRecorder:
    """Notes every point that a soak passes, through its hook."""

    def __init__(self, daemons: Collection[str]) -> None:
        self._daemons = frozenset(daemons)
        self.reached: set[Point] = set()
        self._moments: defaultdict[Point, list[Moment]] = defaultdict(list)
        self._instant: list[_Pass] = []
        self._changes = 0

    def note(self, point: Point, clock: VirtualClock) -> None:
        self._credit(clock)
        if self._instant and self._instant[-1].time != clock.now:
            self._close_instant()
        self._instant.append(_Pass(point, clock.now))
        if len(self._instant) > _PASSES_PER_INSTANT:
            raise Livelock(f"time stands still while {point.daemon} cycles")

    def moments(self, clock: VirtualClock) -> Mapping[Point, list[Moment]]:
        self._credit(clock)
        self._close_instant()
        return self._moments

    def _credit(self, clock: VirtualClock) -> None:
        """Components take turns, so a change belongs to the transaction after the latest point."""
        if clock.changes != self._changes and self._instant:
            self._instant[-1].changed = self._instant[-1].time == clock.last_change
        self._changes = clock.changes

    def _close_instant(self) -> None:
        """A timed crash strikes at a point's first pass of an instant, so only that one counts."""
        seen = set()
        for daemon, turn in groupby(self._instant, lambda each: each.point.daemon):
            if daemon not in self._daemons:
                continue
            passes = list(turn)
            busy, before = any(each.changed for each in passes), False
            for each in passes:
                if busy and each.point not in seen:
                    self._moments[each.point].append(Moment(before or each.changed, each.time))
                seen.add(each.point)
                before = each.changed
        self.reached |= seen
        self._instant.clear()
