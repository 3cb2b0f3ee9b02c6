"""Telling whether a live fleet keeps up with its clock."""

from collections.abc import Sequence

from gridfleet.analysis.health import ComponentHealth
from gridfleet.common.units import show_duration

_WINDOW = 5.0
"""Wall seconds."""
_LATE_SHARE = 0.25
"""Of the cycles in a window, above which the fleet is not keeping up."""
_LATE_ANYWAY = 5
"""So many late cycles in a window are only a hiccup."""


class LagMonitor:
    def __init__(self, speed: float, members: Sequence[ComponentHealth], wall: float) -> None:
        self._speed = speed
        self._began = wall
        self._before = _totals(members)
        self._worst = (0, "")
        self._told = False

    def check(
        self, members: Sequence[ComponentHealth], wall: float, *, last: bool = False
    ) -> str | None:
        """Call it with every round of heartbeats. It gives a notice once at most."""
        self._worst = max(self._worst, *((component.lag, component.name) for component in members))
        if self._told or (wall - self._began < _WINDOW and not last):
            return None
        totals = _totals(members)
        cycles, late = (now - then for now, then in zip(totals, self._before, strict=True))
        self._began, self._before = wall, totals
        if late <= max(_LATE_SHARE * cycles, _LATE_ANYWAY):
            return None
        self._told, (lag, name) = True, self._worst
        return (
            f"The fleet cannot keep up with --speed {self._speed:.10g}: {name} ran "
            f"{show_duration(lag)} of simulated time late, so waits and latencies come "
            "out too long. Lower the speed, or use `gridfleet soak`."
        )


def _totals(members: Sequence[ComponentHealth]) -> tuple[int, int]:
    return sum(each.cycles for each in members), sum(each.late for each in members)
