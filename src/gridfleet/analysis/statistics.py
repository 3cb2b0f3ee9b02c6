"""The statistics that a metric can ask for."""

import statistics
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import count, repeat
from operator import sub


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
    ended_before_each = map(bisect_right, repeat(sorted(ends)), sorted(starts))
    return max(map(sub, count(1), ended_before_each), default=0)
