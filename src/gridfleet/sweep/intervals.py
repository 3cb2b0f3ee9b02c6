"""Means over seeds, with 95% confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    seeds: int
    """How many had a value."""
    mean: float | None
    low: float | None = None
    """The interval needs two values."""
    high: float | None = None

    def within(self, least: float, most: float) -> "Estimate":
        """The interval without the part that no true mean can be in."""
        if self.low is None or self.high is None:
            return self
        return replace(self, low=max(self.low, least), high=min(self.high, most))


def estimate(values: Sequence[float]) -> Estimate:
    """Student's t interval."""
    count = len(values)
    if count < 2:
        return Estimate(count, values[0] if values else None)
    mean = float(statistics.mean(values))  # exact, so that equal values have themselves as mean
    margin = student_t(count - 1) * statistics.stdev(values) / math.sqrt(count)
    if margin < abs(mean) * 1e-12:  # the values differ only by floating-point rounding
        margin = 0
    return Estimate(count, mean, mean - margin, mean + margin)


def unseen_share(trials: float) -> float:
    """How common a thing may be that happened in none of so many independent trials.

    This is the upper end of the Clopper-Pearson interval.
    """
    return 1 - math.pow((1 - CONFIDENCE) / 2, 1 / trials)


@cache
def student_t(freedom: int) -> float:
    """The t for which P(|T| < t) is the confidence, by bisection on atan(t / sqrt(freedom))."""
    low, high = 0.0, math.pi / 2
    for _ in range(52):
        middle = (low + high) / 2
        low, high = (middle, high) if _central(middle, freedom) < CONFIDENCE else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


def _central(angle: float, freedom: int) -> float:
    """P(|T| < t) as a finite series: Abramowitz and Stegun, 26.7.3 and 26.7.4."""
    odd, cosine = freedom % 2, math.cos(angle)
    series, term = 0.0, cosine if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        series += term
        term *= cosine**2 * (power + 1) / (power + 2)
    area = math.sin(angle) * series
    return (angle + area) * 2 / math.pi if odd else area
