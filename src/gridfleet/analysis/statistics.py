"""The statistics that a metric can ask for."""

import statistics
from collections.abc import Sequence


def statistic(name: str, ordered: Sequence[float]) -> float | None:
    """Percentiles interpolate linearly between the two nearest ranks."""
    if not ordered:
        return None
    if name in ("mean", "total"):
        return statistics.fmean(ordered) if name == "mean" else sum(ordered)
    percent = {"min": 0, "median": 50, "max": 100}.get(name)
    rank = (len(ordered) - 1) * (float(name[1:]) if percent is None else percent) / 100
    below, above = ordered[int(rank)], ordered[min(int(rank) + 1, len(ordered) - 1)]
    return below + (above - below) * (rank - int(rank))
