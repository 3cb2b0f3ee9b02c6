"""Durations that vary: a fixed one, or a table that names a distribution."""

import math
from statistics import NormalDist
from typing import Annotated, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from gridfleet.common.rng import KeyedRng
from gridfleet.common.settings import Duration, Settings, Weight, setting
from gridfleet.common.units import HORIZON, parse_duration, spell_duration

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


class Distribution(Settings):
    fixed: Duration | None = None
    lognormal: Lognormal | None = None
    exponential: Exponential | None = None
    uniform: Uniform | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_kind(cls, value: object) -> object:
        if not isinstance(value, dict):
            return {"fixed": spell_duration(parse_duration(value))}
        if len(value) != 1:
            raise ValueError("give a duration, or one of lognormal, exponential and uniform")
        return value

    @model_serializer(mode="wrap")
    def _as_written(self, dump: SerializerFunctionWrapHandler) -> object:
        if self.fixed is not None:
            return spell_duration(self.fixed)
        return {kind: table for kind, table in dump(self).items() if table}

    def draw(self, rng: KeyedRng, purpose: str) -> int:
        if self.fixed is not None:
            return self.fixed
        return min(round(self.quantile(rng.uniform(purpose))), HORIZON)

    @property
    def median(self) -> float:
        return self.quantile(0.5)

    def quantile(self, share: float) -> float:
        if self.lognormal:
            spread = self.lognormal.sigma * _STANDARD_NORMAL.inv_cdf(share)
            return self.lognormal.median * math.exp(spread)
        if self.exponential:
            return -self.exponential.mean * math.log1p(-share)
        if self.uniform:
            return self.uniform.min + share * (self.uniform.max - self.uniform.min)
        return self.fixed or 0
