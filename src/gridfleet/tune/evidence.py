"""What the runs so far say about each policy: its figures over seeds, with their intervals.

Two things would flatter a policy, and are corrected here.

- A latency leaves out what never arrived. So a policy is judged by its *score*, in which each
  lost item counts as late as the slowest that arrived on its seed, under any policy.
- Losses are rare and large, so seeds that had few or none understate them. So the interval of a
  share or a count of outcomes allows for a bad seed that has not been seen.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from gridfleet.scenario.expectations import Dimension, Expectation, Metric
from gridfleet.sweep.aggregate import RunResult
from gridfleet.sweep.intervals import Estimate, estimate, student_t, unseen_share
from gridfleet.sweep.plan import lost_share_of, sibling_metric
from gridfleet.tune.plan import Policy

_HIGHER_PERCENTILES = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)
"""Parts of the way from a percentile to the maximum. Losses move a percentile up to one of them."""

_parse = cache(Metric.parse)
_estimate = lru_cache(maxsize=8192)(estimate)
_sibling = cache(sibling_metric)
_lost_share = cache(lost_share_of)


def is_latency(name: str) -> bool:
    return _parse(name).what == "latency"


def metrics_to_measure(shown: Iterable[str]) -> list[str]:
    """Those that are shown, and those that their scores and intervals need."""
    names = []
    for name in shown:
        names.append(name)
        if is_latency(name) or _parse(name).counts_outcomes:
            names.append(_sibling(name, "measured"))
        if is_latency(name):
            names += [_lost_share(name), _sibling(name, "latency.max")]
            names += [higher for _, higher in _percentiles_from(name)]
    return list(dict.fromkeys(names))


@cache
def _percentiles_from(name: str) -> list[tuple[float, str]]:
    """A percentile and some higher ones, each with its level. Other statistics have none."""
    if (level := _parse(name).percentile) is None:
        return []
    higher = {round(level + (100 - level) * part, 4) for part in _HIGHER_PERCENTILES}
    named = [(each, _sibling(name, f"latency.p{each:g}")) for each in sorted(higher - {100})]
    return [(level, name), *named]


def latency_with_losses(name: str, run: RunResult, late: float) -> float | None:
    """A statistic of a run's latencies, if each lost item had taken `late` seconds.

    A percentile is rounded up to the next that was measured.
    """
    value, lost = run.metrics[name], run.metrics[_lost_share(name)]
    if not lost:
        return value
    match _parse(name).how:
        case "mean":
            return (value or 0) * (1 - lost) + late * lost
        case "total":
            return (value or 0) + late * lost * (run.metrics[_sibling(name, "measured")] or 0)
        case "min":
            return late if value is None else value
    for level, measured in _percentiles_from(name):
        if lost < 1 and level * (1 - lost) >= _percentiles_from(name)[0][0]:
            return run.metrics[measured]
    return late


def margin(of_seeds: float, unseen: float) -> float:
    """Joins Student's margin with the most that bad seeds, as yet unseen, could add.

    With no bad seed, it is `unseen`. With k of one size, it is within 1% of Poisson's exact limit
    for k events, and with many it tends to Student's.
    """
    return unseen / 2 + math.hypot(of_seeds, unseen / 2)


class Figure(NamedTuple):
    """A metric of one policy, over some seeds."""

    seeds: int
    mean: float | None
    deviation: float
    """The standard deviation between seeds."""
    bad_seed: float
    """How far an unseen seed is taken to lie from the others. 0 unless it counts outcomes."""

    def error(self, seeds: int) -> float:
        """Student's margin, had there been so many seeds."""
        return student_t(min(seeds - 1, 1000)) * self.deviation / math.sqrt(seeds)

    def unseen(self, seeds: int) -> float:
        return self.bad_seed * unseen_share(seeds)

    def interval(self, name: str) -> Estimate:
        if self.mean is None or self.seeds < 2:
            return Estimate(self.seeds, self.mean)
        half = margin(self.error(self.seeds), self.unseen(self.seeds))
        most = 1 if _parse(name).dimension is Dimension.SHARE else math.inf
        return Estimate(self.seeds, self.mean, self.mean - half, self.mean + half).within(0, most)

    def excess(self, wanted: Expectation, half: float) -> float:
        """How far `half` from the mean passes a bound, relative to it. Below zero it does not."""
        if self.mean is None:
            return math.inf
        beyond = self.mean - wanted.bound if "<" in wanted.comparison else wanted.bound - self.mean
        room = wanted.bound
        if wanted.metric.dimension is Dimension.SHARE:
            room = min(room, 1 - room)  # "lost < 1%" and "done > 99%" are the same requirement
        return (beyond + half) / (abs(room) or 1)


class Evidence:
    """What it says depends on which runs it has, and not on the order in which they came."""

    def __init__(self, shown: Sequence[str]) -> None:
        self._runs: defaultdict[Policy, dict[int, RunResult]] = defaultdict(dict)
        self._ranges: dict[str, dict[Policy, tuple[float, float]]] = {
            name: {} for name in shown if _parse(name).counts_outcomes
        }
        self._widest = dict.fromkeys(self._ranges, 0.0)
        self._slowest: dict[str, dict[int, float]] = {n: {} for n in shown if is_latency(n)}
        """For each latency and seed, the longest that any item took under any policy."""
        self.common_seeds: Sequence[int] = ()
        """Those that every policy meets."""
        self.outages_per_seed: float | None = None
        """None if the outages are the same on every seed."""
        self.untrusted: dict[Policy, RunResult] = {}
        """The policies that crashed or broke an invariant, each with the first such run."""

    def add(self, policy: Policy, run: RunResult) -> None:
        self._runs[policy][run.seed] = run
        if not run.trusted:
            runs = (run, self.untrusted.get(policy, run))
            self.untrusted[policy] = min(runs, key=lambda each: each.seed)
            return
        for name, slowest in self._slowest.items():
            longest = run.metrics[_sibling(name, "latency.max")] or 0
            slowest[run.seed] = max(slowest.get(run.seed, 0), longest)
        for name, ranges in self._ranges.items():
            if (value := run.metrics[name]) is not None:
                low, high = ranges.get(policy, (value, value))
                low, high = ranges[policy] = min(low, value), max(high, value)
                self._widest[name] = max(self._widest[name], high - low)

    @property
    def late(self) -> dict[str, float]:
        """For each latency, the least that a lost item counts as: the slowest on a typical seed.

        Few policies run on the later seeds, and all of them may give up on what is slow.
        """
        return {
            name: statistics.median([slowest.get(seed, 0) for seed in self.common_seeds] or [0])
            for name, slowest in self._slowest.items()
        }

    def has(self, policy: Policy, seed: int) -> bool:
        return seed in self._runs[policy]

    def runs(self, policy: Policy, seeds: Iterable[int]) -> list[RunResult]:
        """Those that gave a result and broke no invariant."""
        found = self._runs[policy]
        return [found[seed] for seed in seeds if seed in found and found[seed].trusted]

    def values(
        self, policy: Policy, name: str, seeds: Iterable[int], *, scored: bool
    ) -> dict[int, float]:
        """By seed, where there is one. A score differs from the metric only for a latency."""
        runs = self.runs(policy, seeds)
        found = {run.seed: run.metrics[name] for run in runs}
        if scored and name in self._slowest:
            least = self.late[name]
            for run in runs:
                if late := max(self._slowest[name][run.seed], least):
                    found[run.seed] = latency_with_losses(name, run, late)
        return {seed: value for seed, value in found.items() if value is not None}

    def figure(self, policy: Policy, name: str, seeds: Sequence[int], *, scored: bool) -> Figure:
        found = _estimate(tuple(self.values(policy, name, seeds, scored=scored).values()))
        deviation = 0.0
        if found.mean is not None and found.high is not None:
            error = (found.high - found.mean) / student_t(found.seeds - 1)
            deviation = error * math.sqrt(found.seeds)
        bad_seed = self._bad_seed(name, self.runs(policy, seeds)) if name in self._ranges else 0
        return Figure(found.seeds, found.mean, deviation, bad_seed)

    def _bad_seed(self, name: str, runs: Sequence[RunResult]) -> float:
        """The most that two seeds have differed under any one policy, and at least one item.

        The weakest policy shows what a bad seed's outages can do. If no policy has shown that,
        an outage is taken to decide the fate of its share of a seed's items.
        """
        counts = [run.metrics[_sibling(name, "measured")] or 0 for run in runs]
        items = max(sum(counts) / len(counts), 1) if counts else 1
        at_stake = 1.0
        if self.outages_per_seed is not None and not self._widest[name]:
            at_stake = max(items / max(self.outages_per_seed, 1), 1)
        is_share = _parse(name).dimension is Dimension.SHARE
        return max(self._widest[name], at_stake / items if is_share else at_stake)
