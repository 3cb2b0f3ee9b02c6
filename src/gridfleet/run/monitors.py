"""What the supervisor reads from heartbeats: that the fleet is behind, or that a daemon hangs."""

from collections.abc import Sequence

from gridfleet.analysis.health import SILENT_AFTER, ComponentHealth
from gridfleet.common.units import show_duration

_LAG_WINDOW = 5.0
"""Wall seconds."""
_LATE_SHARE = 0.25
"""Of the cycles in a window, above which the fleet is not keeping up."""
_LATE_TOLERATED = 5
"""So many late cycles in a window are never reported."""


class LagMonitor:
    """Tells whether a live fleet keeps up with its clock."""

    def __init__(self, speed: float, fleet: Sequence[ComponentHealth], wall: float) -> None:
        self.speed = speed
        self._began = wall
        self._before = _totals(fleet)
        self._worst = (0, "")
        self._reported = False

    def check(
        self, fleet: Sequence[ComponentHealth], wall: float, *, last: bool = False
    ) -> str | None:
        """Call it with every round of heartbeats. It gives a notice once at most."""
        self._worst = max(self._worst, *((component.lag, component.name) for component in fleet))
        if self._reported or (wall - self._began < _LAG_WINDOW and not last):
            return None
        totals = _totals(fleet)
        cycles, late = (now - then for now, then in zip(totals, self._before, strict=True))
        self._began, self._before = wall, totals
        if late <= max(_LATE_SHARE * cycles, _LATE_TOLERATED):
            return None
        self._reported, (lag, name) = True, self._worst
        return (
            f"The fleet cannot keep up with --speed {self.speed:.10g}: {name} ran "
            f"{show_duration(lag)} of simulated time late, so waits and latencies come "
            "out too long. Lower the speed, or use `gridfleet soak`."
        )


def _totals(fleet: Sequence[ComponentHealth]) -> tuple[int, int]:
    return sum(each.cycles for each in fleet), sum(each.late for each in fleet)


class SilenceMonitor:
    """Tells when a process stops sending heartbeats, and when it is back. Times are wall times."""

    def __init__(self) -> None:
        self._last_beats: dict[str, float] = {}
        """Of the silent ones."""

    def check(self, name: str, beat: float, watched_since: float, wall: float) -> str | None:
        """What is new about the process whose latest heartbeat was at `beat`, if anything."""
        if name not in self._last_beats:
            if wall - max(beat, watched_since) < SILENT_AFTER:
                return None
            self._last_beats[name] = beat
            return (
                f"{name} hangs: it has sent no heartbeat for {wall - beat:.0f} s. "
                "If you kill it, it is restarted"
            )
        if beat == self._last_beats[name]:
            return None
        return f"{name} is back, after {beat - self._last_beats.pop(name):.0f} s of silence"
