"""Which of a sweep's policies is best, and by how much it leads the next.

Policies that meet the expectations under the most conditions come first. Next comes losing less
work, unless those expectations bound the loss. Then the other metrics count, in the order in which
they are shown. With `--by`, each metric is averaged over the conditions.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from gridfleet.common.states import MACHINES, Category
from gridfleet.scenario.expectations import LOSSES, Dimension, Expectation, Metric, judges_losses
from gridfleet.sweep.aggregate import (
    Cell,
    Change,
    Difference,
    SettingVerdict,
    Sweep,
    difference,
)
from gridfleet.sweep.plan import Setting, spell

LOWER, HIGHER = 1, -1
"""Which is better, as the factor by which a metric sorts the best first."""

_NEITHER_GOOD_NOR_BAD = ("count", "measured", "cooloff")
_NOTABLE_LOSS = 0.01


@dataclass(frozen=True)
class SweptPolicy:
    setting: Setting
    """Of the keys that are not conditions."""
    cells: Sequence[Cell]
    """One for each condition."""

    @property
    def conditions_met(self) -> int:
        return sum(cell.verdict is SettingVerdict.MEETS for cell in self.cells)

    @property
    def meets(self) -> bool:
        return self.conditions_met == len(self.cells)

    def values(self, metric: str) -> dict[int, float]:
        """By seed, for the seeds that have a value under every condition."""
        each = [cell.values(metric) for cell in self.cells]
        seeds = (seed for seed in each[0] if all(seed in values for values in each))
        return {seed: fmean(values[seed] for values in each) for seed in seeds}

    def mean(self, metric: str) -> float | None:
        return fmean(values.values()) if (values := self.values(metric)) else None


class Lead(NamedTuple):
    """Of the best policy over another."""

    over: SweptPolicy
    metric: str
    """The first in which they differ."""
    by: Difference

    @property
    def is_clear(self) -> bool:
        return self.by.change in (Change.HIGHER, Change.LOWER)


class Ranking(NamedTuple):
    best: list[SweptPolicy]
    """More than one only if they are equal in every metric that counts."""
    lead: Lead | None
    """Over the next best, if any is worse by a metric."""
    costs: list[Lead]
    """Where it is clearly behind another that passes: in the first two metrics, or in its loss."""


def policies(sweep: Sweep) -> list[SweptPolicy]:
    return [
        SweptPolicy({k: v for k, v in cells[0].setting.items() if k not in sweep.plan.by}, cells)
        for cells in zip(*sweep.groups, strict=True)
    ]


def rank(sweep: Sweep) -> Ranking:
    everyone = policies(sweep)
    most = max(each.conditions_met for each in everyone)
    candidates = [each for each in everyone if each.conditions_met == most]
    criteria = _criteria(sweep, loss_first=not (candidates[0].meets and bounds_the_loss(sweep)))
    first = min(candidates, key=lambda each: _scores(each, criteria))
    best = [each for each in candidates if _scores(each, criteria) == _scores(first, criteria)]
    others = [each for each in candidates if each not in best]
    costs = list(_costs(first, others, [*criteria[:2], *filter(None, [loss_metric(sweep)])]))
    if not others:  # any others miss an expectation, so they are measured by the expectations
        others = [each for each in everyone if each not in best]
        missed = {text for each in others for cell in each.cells for text in cell.missed}
        wanted = {Expectation.parse(text).metric for text in missed}
        criteria.sort(key=lambda name: Metric.parse(name) not in wanted)
    others.sort(key=lambda each: _scores(each, criteria))
    leads = [lead for each in others if (lead := _lead(first, each, criteria))]
    # It is the best only if it leads them all, so a lead that may be noise is the one to show.
    unclear = (each for each in leads if not each.is_clear)
    closest = min(unclear, key=lambda each: _scores(each.over, criteria[1:]), default=None)
    return Ranking(best, closest or next(iter(leads), None), costs)


def _lead(best: SweptPolicy, other: SweptPolicy, criteria: Sequence[str]) -> Lead | None:
    scores = zip(criteria, _scores(best, criteria), _scores(other, criteria), strict=True)
    metric = next((name for name, ours, theirs in scores if ours < theirs), None)
    return _compared(best, other, metric) if metric else None


def _costs(best: SweptPolicy, others: list[SweptPolicy], metrics: list[str]) -> Iterator[Lead]:
    for metric in dict.fromkeys(metrics):
        rival = min([best, *others], key=lambda each: _scores(each, [metric]))
        if (behind := _compared(best, rival, metric)).is_clear:
            yield behind


def _compared(best: SweptPolicy, other: SweptPolicy, metric: str) -> Lead:
    return Lead(other, metric, difference(best.values(metric), other.values(metric)))


def _scores(policy: SweptPolicy, criteria: Sequence[str]) -> list[float]:
    """The lower, the better. The last few digits of a mean are the error of floating point."""
    means = ((policy.mean(name), better(Metric.parse(name))) for name in criteria)
    return [math.inf if mean is None else float(f"{mean:.12g}") * sign for mean, sign in means]


def _criteria(sweep: Sweep, *, loss_first: bool) -> list[str]:
    loss = loss_metric(sweep) if loss_first else None
    names = [name for name in sweep.plan.metrics if better(Metric.parse(name))]
    return sorted(names, key=lambda name: (name != loss, Metric.parse(name).counts_outcomes))


def better(metric: Metric) -> int:
    """LOWER, HIGHER, or 0 where neither is better."""
    if category := _category(metric):
        signs = {Category.SUCCESS: HIGHER, Category.FAILURE: LOWER, Category.CANCELED: LOWER}
        return signs.get(category, 0)
    if metric.what in _NEITHER_GOOD_NOR_BAD:
        return 0
    return HIGHER if metric.what in ("slot_use", "bytes") else LOWER


def _category(metric: Metric) -> Category | None:
    """That of the state which the metric counts, if it counts one."""
    machine = MACHINES.get(metric.entity)
    state = machine.find(metric.what) if machine and metric.how in ("", "share") else None
    return state.category if state else None


def loss_metric(sweep: Sweep) -> str | None:
    """The share of the work that was lost: of the files if there are any, and unfiltered."""
    metrics = {name: Metric.parse(name) for name in sweep.plan.metrics}
    shares = [name for name, m in metrics.items() if m.what in LOSSES and m.how == "share"]
    return min(
        shares,
        key=lambda name: (LOSSES.index(metrics[name].what), len(metrics[name].filters)),
        default=None,
    )


def bounds_the_loss(sweep: Sweep) -> bool:
    """Whether an expectation is about the outcomes of the entity whose loss is shown."""
    loss = loss_metric(sweep)
    return loss is None or judges_losses(sweep.expectations, Metric.parse(loss).entity)


def flattered_times(sweep: Sweep) -> set[tuple[str, str]]:
    """The setting, spelt, and the metric of each time that looks good because work was lost."""
    loss, metrics = loss_metric(sweep), {name: Metric.parse(name) for name in sweep.plan.metrics}
    times = [name for name, m in metrics.items() if m.dimension is Dimension.TIME and better(m)]
    return {
        (spell(cell.setting), metric)
        for group in sweep.groups
        for cell in group
        for metric in times
        if loss and _is_flattered(cell, group, metric, loss)
    }


def _is_flattered(cell: Cell, group: Sequence[Cell], metric: str, loss: str) -> bool:
    """Whether the setting lost a notable share, or more than a slower one of its group."""
    time, lost = cell.metrics[metric].mean, cell.metrics[loss].mean
    if time is None or not lost:
        return False
    slower = (other for other in group if (other.metrics[metric].mean or 0) > time)
    safest = min(slower, key=lambda other: other.metrics[loss].mean or 0, default=cell)
    loses_more = difference(cell.values(loss), safest.values(loss)).change is Change.HIGHER
    return lost >= _NOTABLE_LOSS or loses_more
