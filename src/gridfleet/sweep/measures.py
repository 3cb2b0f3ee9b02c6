"""Which metrics a sweep shows, and how their values are written."""

from collections.abc import Iterable, Sequence

from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import number, percent
from gridfleet.common.units import DAY, HOUR, MINUTE, SECOND, show_duration
from gridfleet.scenario.expectations import Dimension, Expectation, Metric, misspelt_filters
from gridfleet.scenario.schema import Scenario


def choose(asked: Sequence[str], scenarios: Sequence[Scenario]) -> tuple[str, ...]:
    """Those asked for; or else those of the expectations, and a few that suit the work.

    A latency counts only what succeeded, so the share that did not is always beside it.
    """
    for name in asked:
        problems = [next(misspelt_filters(each, Metric.parse(name)), None) for each in scenarios]
        if all(problems):
            raise BadInput(f"--metric {name}: {problems[0]}")
    expected = [Expectation.parse(text).name for each in scenarios for text in each.expect]
    chosen: dict[Metric, str] = {}
    for name in asked or [*expected, *(name for each in scenarios for name in _usual(each))]:
        for each in _with_its_share(name.strip()):
            chosen.setdefault(Metric.parse(each), each)
    return tuple(chosen.values())


def needed(shown: Iterable[str]) -> list[str]:
    """What a run measures: a share's interval can need the number that it is a share of."""
    counts = [sibling(name, "measured") for name in shown if Metric.parse(name).how == "share"]
    return [*shown, *counts]


def sibling(name: str, what: str) -> str:
    """Another metric of the same entity, with the same filters."""
    subject = name[: name.rindex("]") + 1] if "]" in name else name.partition(".")[0]
    return f"{subject}.{what}"


def show_value(name: str, value: float | None) -> str:
    """A metric's value, or a difference of two, to about three figures."""
    if value is None:
        return "-"
    if value < 0:
        return f"-{show_value(name, -value)}"
    match Metric.parse(name).dimension:
        case Dimension.TIME:
            time = value * SECOND
            step = HOUR if time >= 10 * DAY else MINUTE if time >= 10 * MINUTE else 1
            return show_duration(round(time / step) * step)
        case Dimension.SHARE:
            return percent(value)
        case Dimension.NUMBER:
            return number(value)


def _usual(scenario: Scenario) -> list[str]:
    """How long the work takes, and what its retries cost."""
    if scenario.requests or scenario.tasks:
        return ["node.latency.p95", "job.wasted_core_hours", "transfer.attempts.mean"]
    jobs = ["job.latency.p95", "job.wasted_core_hours"] if scenario.jobs else []
    transfers = ["transfer.latency.p95", "transfer.attempts.mean"] if scenario.transfers else []
    return [*jobs, *transfers] or ["run.duration"]


def _with_its_share(name: str) -> list[str]:
    timed = Metric.parse(name).what == "latency"
    return [name, sibling(name, "unsuccessful.share")] if timed else [name]
