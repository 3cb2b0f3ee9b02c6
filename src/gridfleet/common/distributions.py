"""Durations that vary: a fixed one, or a table that names a distribution."""

import math
import re
from bisect import bisect_right
from itertools import pairwise
from statistics import NormalDist, fmean
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from gridfleet.common.rng import KeyedRng
from gridfleet.common.settings import (
    ENDLESS,
    Duration,
    Listed,
    Settings,
    Timeout,
    Unit,
    Weight,
    setting,
)
from gridfleet.common.units import HORIZON, NEVER, parse_duration, spell_duration

MAX_VALUES = 100_000

_NAMED_PERCENTILES = {"min": 0.0, "median": 50.0, "max": 100.0}
_STANDARD_NORMAL = NormalDist()


class Lognormal(Settings):
    median: Duration = setting(..., "Half of the draws are shorter.")
    sigma: Annotated[Weight, Field(le=10)] = setting(0.5, "Standard deviation of the logarithm.")


class Exponential(Settings):
    mean: Duration = setting(..., "The mean.")


class Uniform(Settings):
    min: Duration = setting("0s", "The shortest draw.")
    max: Duration = setting(..., "The longest draw.")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError("min is above max")
        return self


class Loguniform(Uniform):
    min: Duration = setting(..., "The shortest draw. Each doubling from it is as likely.")

    @model_validator(mode="after")
    def _positive(self) -> Self:
        if not self.min:
            raise ValueError("min must be above zero")
        return self


def _percentile(key: object) -> float:
    name = str(key).strip().lower()
    if name in _NAMED_PERCENTILES:
        return _NAMED_PERCENTILES[name]
    if re.fullmatch(r"p(100|\d\d?(\.\d{1,4})?)", name):
        return float(name[1:])
    raise ValueError(f'{key!r} is no quantile; write min, p10, median, "p99.9" or max')


def _read_quantiles(table: object) -> list[tuple[float, int]]:
    if not isinstance(table, dict) or len(table) < 2:
        raise ValueError('give two or more, like { min = "1h", p50 = "1d", max = "30d" }')
    points = sorted((_percentile(key), parse_duration(value), key) for key, value in table.items())
    for (percentile, duration, key), (next_percentile, next_duration, next_key) in pairwise(points):
        if percentile == next_percentile:
            raise ValueError(f"{key} and {next_key} are the same quantile")
        if duration > next_duration:
            raise ValueError(f"{key} is above {next_key}")
    return [(percentile, duration) for percentile, duration, _ in points]


def _sorted_values(values: tuple[int, ...]) -> tuple[int, ...]:
    if not 0 < len(values) <= MAX_VALUES:
        raise ValueError(f"give from 1 to {MAX_VALUES:,} durations")
    return tuple(sorted(values))


Quantiles = Annotated[
    tuple[tuple[float, int], ...],
    BeforeValidator(_read_quantiles),
    PlainSerializer(lambda points: {f"p{key:g}": spell_duration(value) for key, value in points}),
    Unit("table of durations"),
]
"""Pairs of a percentile and its duration, the lowest first."""
Values = Annotated[tuple[Duration, ...], Listed, AfterValidator(_sorted_values)]


class Distribution(Settings):
    fixed: Duration | None = None
    lognormal: Lognormal | None = None
    exponential: Exponential | None = None
    uniform: Uniform | None = None
    loguniform: Loguniform | None = None
    quantiles: Quantiles | None = setting(
        None,
        'Measured quantiles, such as `{ min = "1h", p50 = "1d", p90 = "5d", max = "30d" }`. Draws '
        "are log-uniform between two of them, and never beyond the first or the last.",
    )
    values: Values | None = setting(None, "Measured durations. Each is as likely.")

    @model_validator(mode="before")
    @classmethod
    def _one_kind(cls, value: object) -> object:
        if not isinstance(value, dict):
            return {"fixed": cls._spell_fixed(value)}
        if len(value) != 1:
            *kinds, last = (kind for kind in cls.model_fields if kind != "fixed")
            raise ValueError(f"give a duration, or one of {', '.join(kinds)} and {last}")
        return value

    @staticmethod
    def _spell_fixed(value: object) -> str:
        return spell_duration(parse_duration(value))

    @model_serializer(mode="wrap")
    def _as_written(self, dump: SerializerFunctionWrapHandler) -> object:
        written = {kind: table for kind, table in dump(self).items() if table}
        return written.get("fixed", written)

    def draw(self, rng: KeyedRng, purpose: str) -> int:
        if self.fixed is not None:
            return self.fixed
        return min(round(self.quantile(rng.uniform(purpose))), HORIZON)

    @property
    def median(self) -> float:
        return self.quantile(0.5)

    @property
    def mean(self) -> float:
        """Approximate: it leaves out the far end of a long tail."""
        return fmean(self.values or [self.quantile((n + 0.5) / 1000) for n in range(1000)])

    @property
    def shortest(self) -> int:
        if self.lognormal:
            return 0 if self.lognormal.sigma else self.lognormal.median
        return round(self.quantile(0))

    @property
    def longest(self) -> int:
        """NEVER if there is no longest."""
        if self.lognormal or self.exponential:
            return self.shortest if self.shortest == self.median else NEVER
        return round(self.quantile(1))

    def quantile(self, share: float) -> float:
        if self.lognormal:
            spread = self.lognormal.sigma * _STANDARD_NORMAL.inv_cdf(share)
            return self.lognormal.median * math.exp(spread)
        if self.exponential:
            return -self.exponential.mean * math.log1p(-share)
        if self.uniform:
            return self.uniform.min + share * (self.uniform.max - self.uniform.min)
        if self.loguniform:
            return _part_way(self.loguniform.min, self.loguniform.max, share)
        if self.quantiles:
            return _interpolate(self.quantiles, 100 * share)
        if self.values:
            return self.values[min(int(share * len(self.values)), len(self.values) - 1)]
        return self.fixed or 0


class DistributionOrNever(Distribution):
    fixed: Timeout | None = None

    @staticmethod
    def _spell_fixed(value: object) -> str:
        if str(value).strip().lower() in ENDLESS:
            return "never"
        return Distribution._spell_fixed(value)


def _interpolate(points: tuple[tuple[float, int], ...], percentile: float) -> float:
    above = bisect_right(points, percentile, key=lambda point: point[0])
    if not 0 < above < len(points):
        return points[-1 if above else 0][1]
    (first, low), (last, high) = points[above - 1], points[above]
    return _part_way(low, high, (percentile - first) / (last - first))


def _part_way(low: int, high: int, share: float) -> float:
    """From `low` to `high` on a logarithmic scale, or on a linear one if `low` is zero."""
    return low * math.pow(high / low, share) if low else share * high
