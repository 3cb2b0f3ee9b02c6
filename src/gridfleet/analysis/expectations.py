"""Expectations: a metric compared with a bound, such as `transfer.FAILED.share < 0.1%`."""

import math
import operator
import re
from dataclasses import dataclass
from typing import Self

from gridfleet.analysis.metrics import Dimension, Metric
from gridfleet.common.errors import BadInput
from gridfleet.common.units import SECOND, parse_duration

_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "=": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
_FORM = re.compile(r"(\s*\w+\s*(?:\[.*\])?[^<>=!]*)(<=|>=|==|!=|<|>|=)([^<>=!\]]+)", re.DOTALL)
_MAX_LENGTH = 2000


@dataclass(frozen=True)
class Expectation:
    name: str
    metric: Metric
    comparison: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _FORM.fullmatch(text) if len(text) <= _MAX_LENGTH else None
        if not match:
            raise BadInput(f'{text[:200]!r} is not like "transfer.FAILED.share < 1%"')
        metric = Metric.parse(match[1])
        try:
            bound = _bound(match[3].strip(), metric.dimension)
        except ValueError as error:
            raise BadInput(f"{text!r}: {error}") from None
        return cls(match[1].strip(), metric, match[2], bound)

    def met_by(self, value: float | None) -> bool:
        """A statistic of nothing meets no expectation."""
        if value is not None and math.isclose(value, self.bound, rel_tol=1e-12):
            value = self.bound  # 7 of 100 is 7%, whatever floating point makes of each
        return value is not None and bool(_COMPARISONS[self.comparison](value, self.bound))


def _bound(text: str, dimension: Dimension) -> float:
    if dimension is Dimension.TIME:
        return parse_duration(text) / SECOND
    percent = text.endswith("%")
    if percent and dimension is not Dimension.SHARE:
        raise ValueError("this metric is a count; add .share to compare it with a percentage")
    try:
        number = float(text.removesuffix("%")) / (100 if percent else 1)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{text!r} is not a number")
    if dimension is Dimension.SHARE and not 0 <= number <= 1:
        raise ValueError(f"a share is between 0 and 1; write 0.05 or 5%, not {text}")
    return number
