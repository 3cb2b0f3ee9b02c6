"""The grammar of metrics and expectations. analysis/metrics.py measures them.

A metric is `ENTITY[filter].what`, such as `file[destination=T2_US_MIT].latency.p95`. An
expectation compares one with a bound, such as `file.lost.share < 0.1%`.
"""

import math
import operator
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.formatting import number, percent, seconds, side_of
from gridfleet.common.states import MACHINES
from gridfleet.common.units import SECOND, parse_duration
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import BadKey
from gridfleet.settings.work import KINDS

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


Filters = tuple[tuple[str, str], ...]

_OF_TASK = ("task", "request", "user")
_OF_JOB = (*_OF_TASK, "site", "queue")
_OF_TRANSFER = (*_OF_TASK, "source", "destination")
FILTER_KEYS = {
    "request": ("request", "team"),
    "element": ("request",),
    "node": _OF_TASK,
    "job": _OF_JOB,
    "input_file": _OF_JOB,
    "output_file": _OF_JOB,
    "report": _OF_JOB,
    "transfer": _OF_TRANSFER,
    "publication": _OF_TRANSFER,
    "file": _OF_TRANSFER,
    "fts": _OF_TRANSFER,
    "task": _OF_TASK,
}
"""By entity. `file`, `fts` and `task` have no state machine."""

_NAME = re.compile(r"\s*(\w+)\s*(?:\[(.*)\])?\.([\w.-]+)\s*", re.DOTALL)
_STATISTIC = re.compile(r"min|max|mean|median|total|p(100|\d\d?(\.\d+)?)")


LOSSES = ("lost", "unsuccessful", "unfinished")


class Dimension(Enum):
    NUMBER = auto()
    SHARE = auto()
    TIME = auto()


@dataclass(frozen=True)
class Metric:
    entity: str
    filters: Filters
    what: str
    """A state's label, or a word such as "latency"."""
    how: str = ""
    """"share", a statistic, or nothing."""

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _NAME.fullmatch(text)
        if not match:
            raise BadInput(f"{text.strip()!r} is not a metric; write one like file.lost.share")
        subject, tail = match[1].lower(), match[3]
        what, _, how = tail.lower().partition(".")
        if f"{subject}.{tail.lower()}" in ("daemon.restarts", "run.duration") and match[2] is None:
            return cls(subject, (), what)
        if subject in ("daemon", "run"):
            raise BadInput(
                f"unknown metric {text.strip()!r}; there are daemon.restarts and run.duration"
            )
        entity = subject if subject in FILTER_KEYS else subject.removesuffix("s")
        if entity not in FILTER_KEYS:
            raise BadInput(f"unknown entity {subject!r}; {suggest(subject, FILTER_KEYS)}")
        machine, filters = MACHINES.get(entity), _filters(entity, match[2])
        if machine and (state := machine.find(what)) and how in ("", "share"):
            return cls(entity, filters, state.label, how)
        if what in _distributions(entity) and _STATISTIC.fullmatch(how):
            return cls(entity, filters, what, how)
        if tail.lower() in _single_values(entity):
            return cls(entity, filters, what, how)
        labels = [state.label for state in machine.states] if machine else []
        known = [label + end for label in labels for end in ("", ".share")]
        known += [
            f"{name}.{how}" for name in _distributions(entity) for how in ("p95", "max", "mean")
        ]
        raise BadInput(
            f"unknown metric {text.strip()!r}; {suggest(tail, known + _single_values(entity))}"
        )

    @property
    def dimension(self) -> Dimension:
        if self.how == "share" or self.what == "slot_use":
            return Dimension.SHARE
        timed = self.what in ("latency", "cooloff", "duration", "wait")
        return Dimension.TIME if timed else Dimension.NUMBER

    @property
    def percentile(self) -> float | None:
        """Its level from 0 to 100, if it is one. The median and the maximum are."""
        how = {"median": "p50", "max": "p100"}.get(self.how, self.how)
        return float(how[1:]) if re.fullmatch(r"p[\d.]+", how) else None

    @property
    def counts_outcomes(self) -> bool:
        """Whether it is the share or the number of items that ended in some way, such as lost."""
        machine = MACHINES.get(self.entity)
        return self.what in LOSSES or bool(machine and machine.find(self.what))

    def show(self, value: float | None, expect: Iterable[str] = (), *, rough: bool = True) -> str:
        """A value, or a difference of two, to about three figures.

        It is never rounded onto or across a bound that one of `expect` sets on this metric.
        """
        if value is not None and value < 0:
            return f"-{self.show(-value, rough=rough)}"
        bounds = [each.bound for each in map(Expectation.parse, expect) if each.metric == self]
        match self.dimension:
            case Dimension.TIME:
                return seconds(value, bounds, rough=rough)
            case Dimension.SHARE:
                return percent(value, bounds)
            case Dimension.NUMBER:
                return number(value, bounds=bounds)


def judges_losses(expect: Iterable[str], entity: str) -> bool:
    """Whether one of these is about the outcomes of that entity, and not only of a part of it."""
    metrics = (Expectation.parse(text).metric for text in expect)
    return any(m.counts_outcomes and m.entity == entity and not m.filters for m in metrics)


def _distributions(entity: str) -> list[str]:
    if not (machine := MACHINES.get(entity)):
        return {"file": ["latency"], "task": ["duration"]}.get(entity, [])
    extra = ["recalls"] if entity == "input_file" else ["cooloff"] if machine.cooloff else []
    if entity == "job":
        extra.append("wait")
    return ["latency", "attempts", *extra]


def _single_values(entity: str) -> list[str]:
    if entity == "file":
        return ["count", "measured", "lost", "lost.share", "unfinished", "unfinished.share"]
    if entity == "fts":
        return ["submissions", "submissions.peak"]
    if entity == "task":
        return ["count", "measured", "unfinished", "unfinished.share"]
    extra = {
        "job": ["core_hours", "wasted_core_hours", "slot_use"],
        "transfer": ["bytes", "backlog.peak"],
    }
    return ["count", "measured", "unsuccessful", "unsuccessful.share", *extra.get(entity, [])]


def _filters(entity: str, text: str | None) -> Filters:
    columns, filters = FILTER_KEYS[entity], []
    for term in text.split(",") if text is not None else ():
        key, _, value = (part.strip() for part in term.partition("="))
        if key.lower() not in columns or not value:
            hint = suggest(key, columns)
            raise BadInput(f"{term.strip()!r} is no KEY=VALUE filter of a {entity}; {hint}")
        filters.append((key.lower(), value.strip("\"'")))
    return tuple(filters)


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
            raise BadInput(f'{text[:200]!r} is not like "file.lost.share < 1%"')
        metric = Metric.parse(match[1])
        try:
            bound = _bound(match[3].strip(), metric.dimension)
        except ValueError as error:
            raise BadInput(f"{text!r}: {error}") from None
        return cls(match[1].strip(), metric, match[2], bound)

    def met_by(self, value: float | None) -> bool:
        """A metric with no value meets no expectation."""
        compare = _COMPARISONS[self.comparison]
        return value is not None and bool(compare(side_of(self.bound, value), 0))


def _bound(text: str, dimension: Dimension) -> float:
    if dimension is Dimension.TIME:
        return parse_duration(text) / SECOND
    in_percent = text.endswith("%")
    if in_percent and dimension is not Dimension.SHARE:
        raise ValueError("this metric is a count; add .share to compare it with a percentage")
    try:
        bound = float(text.removesuffix("%")) / (100 if in_percent else 1)
    except ValueError:
        bound = math.nan
    if not math.isfinite(bound):
        raise ValueError(f"{text!r} is not a number")
    if dimension is Dimension.SHARE and not 0 <= bound <= 1:
        raise ValueError(f"a share is between 0 and 1; write 0.05 or 5%, not {text}")
    return bound


def check_expectation(scenario: Scenario, text: str) -> None:
    try:
        metric = Expectation.parse(text).metric
    except BadInput as error:
        raise BadKey("expect", str(error)) from None
    for problem in misspelt_filters(scenario, metric):
        raise BadKey("expect", f"{text!r}: {problem}")


def check_measured(scenario: Scenario) -> None:
    for name in scenario.measured.figures:
        try:
            Metric.parse(name)
        except BadInput as error:
            raise BadKey("measured.figures", str(error)) from None


def misspelt_filters(scenario: Scenario, metric: Metric) -> Iterator[str]:
    """A misspelt filter would select nothing, and `== 0` would pass for the wrong reason."""
    work = [entry for kind in KINDS for entry in getattr(scenario, kind)]
    ends = {getattr(entry, end, None) for entry in work for end in ("source", "destination")}
    traced = (*scenario.jobs, *scenario.transfers)
    ends |= {site for entry in traced for place in entry.traced_places for site in place.sites}
    sites = {site.name for site in scenario.sites}.union(filter(None, ends))
    for key, value in metric.filters:
        if key in ("task", "request"):
            entries = work if key == "task" else scenario.requests
            known = {entry.name for entry in entries}
            if any(value.startswith(f"{name}/") for name in known):
                continue
        elif key in ("user", "team", "queue"):
            known = {getattr(entry, key) for entry in work if hasattr(entry, key)}
        else:
            known = sites
        if value not in known:
            yield f"unknown {key} {value!r}; {suggest(value, sorted(known))}"
