"""A sweep's table: for each setting, its means, how it differs from the first, and its verdict."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from itertools import islice
from pathlib import Path

from gridfleet.common.formatting import in_points
from gridfleet.scenario.expectations import Dimension, Metric
from gridfleet.sweep.intervals import Estimate, estimate, unseen_share
from gridfleet.sweep.plan import Setting, SweepPlan, sibling_metric


class Engine(StrEnum):
    DAEMONS = "daemons"
    FAST = "fast"


@dataclass(frozen=True)
class RunResult:
    """What is kept of one run."""

    seed: int
    exit_status: int
    """The one that `gridfleet soak` gives it."""
    end: str | None = None
    digest: str | None = None
    """Of its whole history, which only the daemons have."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    expectations: dict[str, bool] = field(default_factory=dict)
    """Whether each was met."""
    violations: list[str] = field(default_factory=list)
    """The invariants that it broke. A fast run checks none."""
    notices: list[str] = field(default_factory=list)
    error: str | None = None
    """Why there is no result."""

    @property
    def engine(self) -> Engine | None:
        """None if it gave no result."""
        return None if self.error else Engine.DAEMONS if self.digest else Engine.FAST

    @property
    def trusted(self) -> bool:
        return not self.error and not self.violations

    @property
    def unfinished(self) -> bool:
        return self.end not in (None, "finished")

    def has_metrics(self, metrics: Iterable[str]) -> bool:
        """False if one of them was first asked for after the run was made."""
        return bool(self.error) or all(name in self.metrics for name in metrics)

    def updated_by(self, again: "RunResult") -> "RunResult":
        """With the result of the same run done again, which may have measured or checked less."""
        if self.error or again.error:
            return again if self.error else self
        checked = self if again.engine is Engine.FAST else again
        return replace(checked, metrics=self.metrics | again.metrics)


class SettingVerdict(StrEnum):
    """The first that applies."""

    CRASHED = "crashed"
    """A run gave no result."""
    VIOLATES = "violates"
    """A run broke an invariant."""
    MISSES = "misses"
    """A run missed an expectation."""
    UNFINISHED = "unfinished"
    """A run left work, and the scenario does not allow that."""
    INCOMPLETE = "incomplete"
    """Some seeds have not been run, or lack a metric."""
    MEETS = "meets"
    """Every seed met every expectation."""
    RAN = "ran"
    """Nothing went wrong, and nothing was expected."""


class Change(StrEnum):
    HIGHER = "higher"
    LOWER = "lower"
    NOISE = "noise"
    """The interval of the difference includes zero."""
    SAME = "same"
    """Equal on every seed."""
    UNKNOWN = "unknown"
    """Fewer than two seeds have a value on both sides."""


@dataclass(frozen=True)
class Difference(Estimate):
    """A setting's value minus that of its group's first, seed by seed."""

    change: Change = Change.UNKNOWN


@dataclass(frozen=True)
class Cell:
    setting: Setting
    verdict: SettingVerdict
    runs: list[RunResult]
    metrics: dict[str, Estimate]
    """Over the runs that gave a result and broke no invariant."""
    baseline: Setting | None
    """What it is compared with. The first of a group has none, and no differences."""
    differences: dict[str, Difference]
    missed: dict[str, int]
    """For each expectation that was missed, on how many seeds."""

    @property
    def expectations(self) -> list[str]:
        return next((list(run.expectations) for run in self.runs if not run.error), [])

    def values(self, metric: str) -> dict[int, float]:
        """By seed, of the same runs as `metrics`."""
        return _values(self.runs, metric)

    @property
    def worst_run(self) -> RunResult | None:
        """The one to replay."""
        return min(self.runs, key=severity, default=None)


def severity(run: RunResult) -> tuple[bool, ...]:
    """Sorts a crash first, then a violation, then any failure. Of equals, one with a digest."""
    return not run.error, run.trusted, not run.exit_status, not run.digest


@dataclass(frozen=True)
class Sweep:
    plan: SweepPlan
    cells: list[Cell]
    """In the order of `plan.settings`."""

    @property
    def groups(self) -> list[list[Cell]]:
        """As in the plan."""
        cells = iter(self.cells)
        return [list(islice(cells, len(group))) for group in self.plan.groups]

    @property
    def finished(self) -> bool:
        return all(_is_complete(cell.runs, self.plan) for cell in self.cells)

    @cached_property
    def expectations(self) -> list[str]:
        return list(dict.fromkeys(text for cell in self.cells for text in cell.expectations))

    @property
    def fast_runs(self) -> int:
        return sum(run.engine is Engine.FAST for cell in self.cells for run in cell.runs)

    @property
    def exit_status(self) -> int:
        """Finding policies that miss is a sweep's work, so one that always meets is enough."""
        verdicts = {cell.verdict for cell in self.cells}
        if SettingVerdict.CRASHED in verdicts:
            return 1
        hopeful = SettingVerdict.MEETS, SettingVerdict.INCOMPLETE
        policies = zip(*self.groups, strict=True)
        may_meet = any(all(cell.verdict in hopeful for cell in cells) for cells in policies)
        if SettingVerdict.VIOLATES in verdicts or (
            SettingVerdict.MISSES in verdicts and not may_meet
        ):
            return 3
        answered = SettingVerdict.MEETS in verdicts or verdicts == {SettingVerdict.RAN}
        return 0 if self.finished and answered else 4

    @property
    def outstanding(self) -> list[tuple[int, int]]:
        """The seed and the cell's index of each run that has no result, or lacks a metric.

        Seed by seed, so that a sweep that is cut short still compares every setting.
        """
        done = [
            {run.seed for run in cell.runs if not run.error and run.has_metrics(self.plan.metrics)}
            for cell in self.cells
        ]
        return [
            (seed, i) for seed in self.plan.seeds for i, of in enumerate(done) if seed not in of
        ]


def tabulate(plan: SweepPlan, runs_of: Callable[[Setting], Sequence[RunResult]]) -> Sweep:
    cells = []
    for first, *others in plan.groups:
        baseline = _cell(plan, first, runs_of(first), None)
        cells += [baseline, *(_cell(plan, each, runs_of(each), baseline) for each in others)]
    return Sweep(plan, cells)


def _cell(
    plan: SweepPlan, setting: Setting, stored: Sequence[RunResult], baseline: Cell | None
) -> Cell:
    runs = [run for run in stored if run.seed in plan.seeds]
    missed = Counter(text for run in runs for text, met in run.expectations.items() if not met)
    return Cell(
        setting=setting,
        verdict=_verdict(runs, plan),
        runs=runs,
        metrics={name: _mean(runs, name) for name in plan.metrics},
        baseline=baseline.setting if baseline else None,
        differences={
            name: difference(_values(runs, name), _values(baseline.runs, name))
            for name in plan.metrics
            if baseline
        },
        missed=dict(missed),
    )


def _is_complete(runs: list[RunResult], plan: SweepPlan) -> bool:
    return len(runs) == len(plan.seeds) and all(run.has_metrics(plan.metrics) for run in runs)


def _verdict(runs: list[RunResult], plan: SweepPlan) -> SettingVerdict:
    if any(run.error for run in runs):
        return SettingVerdict.CRASHED
    if any(run.violations for run in runs):
        return SettingVerdict.VIOLATES
    if not all(met for run in runs for met in run.expectations.values()):
        return SettingVerdict.MISSES
    if any(run.exit_status for run in runs):
        return SettingVerdict.UNFINISHED
    if not _is_complete(runs, plan):
        return SettingVerdict.INCOMPLETE
    return SettingVerdict.MEETS if runs[0].expectations else SettingVerdict.RAN


def _values(runs: list[RunResult], name: str) -> dict[int, float]:
    values = ((run.seed, run.metrics.get(name)) for run in runs if run.trusted)
    return {seed: value for seed, value in values if value is not None}


def _mean(runs: list[RunResult], name: str) -> Estimate:
    metric, found = Metric.parse(name), estimate(list(_values(runs, name).values()))
    if metric.how == "share" and found.seeds > 1 and found.mean in (0, 1):
        # Without spread, t would claim that the rare outcome is impossible.
        # In a run that was stored without `measured`, a share is of all rows.
        measured, count = sibling_metric(name, "measured"), sibling_metric(name, "count")
        rows = (run.metrics.get(measured, run.metrics.get(count)) for run in runs if run.trusted)
        margin = unseen_share(sum(filter(None, rows)))
        found = replace(found, low=found.mean - margin, high=found.mean + margin)
    return found.within(0, 1 if metric.dimension is Dimension.SHARE else math.inf)


def difference(ours: Mapping[int, float], theirs: Mapping[int, float]) -> Difference:
    """Each holds a value for each seed."""
    steps = [
        0 if math.isclose(ours[seed], theirs[seed], rel_tol=1e-12) else ours[seed] - theirs[seed]
        for seed in ours
        if seed in theirs
    ]
    found = estimate(steps)
    if found.low is None or found.high is None:
        change = Change.UNKNOWN
    elif not any(steps):
        change = Change.SAME
    elif found.low > 0:
        change = Change.HIGHER
    else:
        change = Change.LOWER if found.high < 0 else Change.NOISE
    return Difference(found.seeds, found.mean, found.low, found.high, change)


def as_json(sweep: Sweep, path: Path) -> dict[str, object]:
    """Here and in CSV, times are in seconds, and shares run from 0 to 1."""
    plan = sweep.plan
    return {
        "db": str(path),
        "scenario": plan.name,
        "vary": {axis.key: axis.values for axis in plan.axes},
        "by": plan.by,
        "first_seed": plan.seeds.start,
        "seeds": len(plan.seeds),
        "metrics": plan.metrics,
        "finished": sweep.finished,
        "settings": [
            {
                "setting": cell.setting,
                "verdict": cell.verdict,
                "missed": cell.missed,
                "metrics": {name: asdict(each) for name, each in cell.metrics.items()},
                "baseline": cell.baseline,
                "differences": {name: asdict(each) for name, each in cell.differences.items()},
            }
            for cell in sweep.cells
        ],
        "runs": [
            {
                "setting": cell.setting,
                **asdict(run),
                **({"violations": None} if run.engine is Engine.FAST else {}),
                "engine": run.engine,
                "command": plan.command(cell.setting, run.seed),
            }
            for cell in sweep.cells
            for run in cell.runs
        ],
        "exit_status": sweep.exit_status,
    }


def as_csv_rows(sweep: Sweep) -> Iterator[list[object]]:
    """The header, then a row for each run."""
    plan = sweep.plan
    yield [
        *(axis.key for axis in plan.axes),
        "seed",
        *plan.metrics,
        *("verdict", "exit_status", "end", "missed", "violations", "error", "digest", "command"),
        "engine",
    ]
    for cell in sweep.cells:
        for run in cell.runs:
            missed = [text for text, met in run.expectations.items() if not met]
            violations = "not checked" if run.engine is Engine.FAST else "; ".join(run.violations)
            yield [
                *cell.setting.values(),
                run.seed,
                *map(run.metrics.get, plan.metrics),
                *(cell.verdict, run.exit_status, run.end),
                *("; ".join(missed), violations, run.error, run.digest),
                plan.command(cell.setting, run.seed),
                run.engine,
            ]


def show_value(name: str, value: float | None, expect: Iterable[str] = ()) -> str:
    """`Metric.show`, by the metric's name."""
    return Metric.parse(name).show(value, expect)


def show_estimate(name: str, found: Estimate, expect: Sequence[str] = ()) -> str:
    mean = show_value(name, found.mean, expect)
    if found.mean is None or found.low is None or found.high is None:
        return mean
    if math.isclose(margin := found.high - found.mean, found.mean - found.low, rel_tol=1e-3):
        return f"{mean} ± {show_value(name, float(f'{margin:.2g}'))}"
    return (
        f"{mean} ({show_value(name, found.low, expect)} to {show_value(name, found.high, expect)})"
    )


def show_difference(name: str, found: Difference) -> str:
    if found.change is Change.SAME:
        return "same"
    sign = "+" if found.mean and found.mean > 0 else ""
    text = sign + in_points(show_estimate(name, found))
    return f"{text}, within noise" if found.change is Change.NOISE else text
