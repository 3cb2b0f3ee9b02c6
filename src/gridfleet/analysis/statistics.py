"""The statistics that a metric can ask for."""

import math
import statistics
from collections.abc import Iterable, Sequence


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


def most_at_once(starts: Iterable[int], ends: Iterable[int]) -> int:
    """The most periods that overlap. One that ends at the instant when another starts does not."""
    most, next_ends = 0, iter(sorted(ends))
    first_end = next(next_ends, math.inf)
    for start in sorted(starts):  # each takes over the slot that is free first, or else a new one
        if first_end <= start:
            first_end = next(next_ends, math.inf)
        else:
            most += 1
    return most
