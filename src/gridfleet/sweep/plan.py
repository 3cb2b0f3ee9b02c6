"""What a sweep is asked to do: the settings that it tries, over which seeds, and its metrics.

Bad input is found here, before any run.
"""

import math
import shlex
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from gridfleet.common.errors import BadInput, suggest
from gridfleet.scenario.expectations import Expectation, Metric, misspelt_filters
from gridfleet.scenario.loader import Loaded, load_scenario
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import read_change, read_value
from gridfleet.scenario.workload import usable_links

SEEDS = 10
MAX_SETTINGS = 2_000
MAX_RUNS = 100_000

Setting = Mapping[str, str]
"""One value of each varied key, as it was typed."""


@dataclass(frozen=True)
class Axis:
    key: str
    values: tuple[str, ...]


@dataclass(frozen=True)
class SweepPlan:
    name: str
    """The scenario's name."""
    scenario: str
    """As it was typed, like `changes` and `plugins`."""
    changes: tuple[str, ...]
    plugins: tuple[str, ...]
    axes: tuple[Axis, ...]
    by: tuple[str, ...]
    """The varied keys that are conditions. The others make up a policy."""
    seeds: range
    metrics: tuple[str, ...]
    """The metrics to show."""
    directory: str | None = None
    """Where its command was run. Files of release 0.1.0 do not record it."""

    @property
    def arguments(self) -> tuple[str, ...]:
        """The arguments of `gridfleet soak` that all runs share."""
        return (self.scenario, *_each("--plugin", self.plugins), *_each("--set", self.changes))

    @property
    def groups(self) -> list[list[Setting]]:
        """For each condition, each policy. A group's first is the one to compare with."""
        return [
            [
                {axis.key: (condition | policy)[axis.key] for axis in self.axes}
                for policy in _product([axis for axis in self.axes if axis.key not in self.by])
            ]
            for condition in _product([axis for axis in self.axes if axis.key in self.by])
        ]

    @property
    def settings(self) -> list[Setting]:
        return [setting for group in self.groups for setting in group]

    def command(self, setting: Setting, seed: int) -> str:
        """The shell command that replays one run."""
        changes = _each("--set", (f"{key}={value}" for key, value in setting.items()))
        return shlex.join(["gridfleet", "soak", *self.arguments, *changes, "--seed", str(seed)])


def spell(setting: Setting) -> str:
    return " ".join(f"{key}={value}" for key, value in setting.items())


def _each(option: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (option, value)]


def _product(axes: list[Axis]) -> list[dict[str, str]]:
    keys = [axis.key for axis in axes]
    return [dict(zip(keys, each, strict=True)) for each in product(*(a.values for a in axes))]


@dataclass(frozen=True)
class SweepArguments:
    """The command line's part of a sweep. What it leaves out is None or empty."""

    scenario: str | None = None
    changes: tuple[str, ...] = ()
    axes: tuple[Axis, ...] = ()
    by: tuple[str, ...] = ()
    seed: int | None = None
    seeds: int | None = None
    metrics: tuple[str, ...] = ()

    def continuing(self, plan: SweepPlan) -> "SweepArguments":
        """With what it leaves out taken from an earlier plan, whose metrics it adds to."""
        return SweepArguments(
            scenario=self.scenario or plan.scenario,
            changes=self.changes or plan.changes,
            axes=self.axes or plan.axes,
            by=self.by or plan.by,
            seed=plan.seeds.start if self.seed is None else self.seed,
            seeds=self.seeds or len(plan.seeds),
            metrics=(*plan.metrics, *self.metrics),
        )


def read_axis(text: str) -> Axis:
    """`KEY=A,B`. A comma inside a TOML list, table or string is part of its value."""
    key, equals, listed = map(str.strip, text.partition("="))
    values, value = [], ""
    for piece in listed.split(","):
        value = f"{value},{piece}" if value else piece.lstrip()
        if value and _is_whole(value):
            values.append(value.strip())
            value = ""
    if value:
        raise BadInput(f"--vary {key}: {value[:200]!r} is not a whole TOML list, table or string")
    if not (key and equals and values):
        raise BadInput(f"--vary takes KEY=A,B, not {text[:200]!r}")
    if len(set(values)) < len(values):
        raise BadInput(f"--vary {key}: {max(values, key=values.count)} is given twice")
    return Axis(key, tuple(values))


def prepare(
    arguments: SweepArguments, plugins: tuple[Plugin, ...]
) -> tuple[SweepPlan, list[Loaded]]:
    """The plan, and the scenario of each of its settings."""
    _check_arguments(arguments)
    count = arguments.seeds or SEEDS
    draft = SweepPlan(
        name="",
        scenario=arguments.scenario or "demo",
        changes=arguments.changes,
        plugins=tuple(str(plugin.path) for plugin in plugins),
        axes=arguments.axes,
        by=tuple(dict.fromkeys(_varied(key, arguments.axes) for key in arguments.by)),
        seeds=range(count),
        metrics=(),
        directory=str(Path.cwd()),
    )
    loaded: list[Loaded] = []
    for setting in draft.settings:
        loaded.append(_load(draft, setting, loaded, plugins))
    first = loaded[0].scenario.seed if arguments.seed is None else arguments.seed
    metrics = choose_metrics(arguments.metrics, [each.scenario for each in loaded])
    seeds = range(first, first + count)
    return replace(draft, name=loaded[0].name, seeds=seeds, metrics=metrics), loaded


def _is_whole(value: str) -> bool:
    try:
        return value[0] not in "[{\"'" or bool(tomllib.loads(f"value = {value}"))
    except (ValueError, RecursionError):
        return False


def normal_key(key: str) -> str:
    """The loader reads keys in any letter case, with either kind of dash."""
    return key.strip().lower().replace("-", "_")


def _check_arguments(arguments: SweepArguments) -> None:
    varied = [normal_key(axis.key) for axis in arguments.axes]
    fixed = {normal_key(change.partition("=")[0]) for change in arguments.changes}
    for axis, key in zip(arguments.axes, varied, strict=True):
        if key == "seed":
            raise BadInput("--vary seed: every setting is run on each seed; use --seed and --seeds")
        if key in fixed or varied.count(key) > 1:
            raise BadInput(f"--vary {axis.key}: the key is given twice; list all its values once")
    settings = math.prod(len(axis.values) for axis in arguments.axes)
    if settings > MAX_SETTINGS:
        raise BadInput(f"--vary: {settings:,} settings are more than the limit of {MAX_SETTINGS:,}")
    if (runs := settings * (arguments.seeds or SEEDS)) > MAX_RUNS:
        raise BadInput(f"--seeds: {runs:,} runs are more than the limit of {MAX_RUNS:,}")


def _varied(key: str, axes: Sequence[Axis]) -> str:
    keys = {normal_key(axis.key): axis.key for axis in axes}
    if normal_key(key) not in keys:
        raise BadInput(f"--by {key}: is not a key of --vary; {suggest(key, keys.values())}")
    return keys[normal_key(key)]


def _load(
    plan: SweepPlan, setting: Setting, earlier: list[Loaded], plugins: tuple[Plugin, ...]
) -> Loaded:
    """A large file that an `earlier` load has read is not read again."""
    samples = [each for loaded in earlier for each in loaded.samples]
    traces = [each for loaded in earlier for each in loaded.traces]
    fixed = list(map(read_change, plan.changes))
    varied = [(key, read_value(value)) for key, value in setting.items()]
    try:
        return load_scenario(plan.scenario, [*fixed, *varied], samples, plugins, traces)
    except BadInput as error:
        problem = str(error)
    load_scenario(plan.scenario, fixed, samples, plugins, traces)  # may fail by itself
    raise BadInput(f"with {spell(setting)}: {problem.removeprefix('--set: ')}")


def choose_metrics(asked: Sequence[str], scenarios: Sequence[Scenario]) -> tuple[str, ...]:
    """The metrics asked for; or else those of the expectations, and a few that suit the work.

    A latency counts only what succeeded, so the share that did not is always beside it. Any other
    metric can flatter a policy that loses files, so where there is stage-out those are shown too.
    """
    for name in asked:
        problems = [next(misspelt_filters(each, Metric.parse(name)), None) for each in scenarios]
        if all(problems):
            raise BadInput(f"--metric {name}: {problems[0]}")
    expected = [Expectation.parse(text).name for each in scenarios for text in each.expect]
    chosen: dict[Metric, str] = {}
    names = asked or [*expected, *(name for each in scenarios for name in _default_metrics(each))]
    if any(map(usable_links, scenarios)):
        names = [*names, "file.lost.share"]
    for name in names:
        for each in _with_its_share(name.strip()):
            chosen.setdefault(Metric.parse(each), each)
    return tuple(chosen.values())


def metrics_to_measure(shown: Iterable[str]) -> list[str]:
    """What a run measures: a share's interval can need the number that it is a share of."""
    counts = [
        sibling_metric(name, "measured") for name in shown if Metric.parse(name).how == "share"
    ]
    return [*shown, *counts]


def sibling_metric(name: str, what: str) -> str:
    """Another metric of the same entity, with the same filters."""
    subject = name[: name.rindex("]") + 1] if "]" in name else name.partition(".")[0]
    return f"{subject}.{what}"


def _default_metrics(scenario: Scenario) -> list[str]:
    """How long the work takes, and what its retries cost."""
    names = []
    if usable_links(scenario):
        names += ["file.lost.share", "file.latency.p95", "fts.submissions"]
    if scenario.requests or scenario.tasks:
        names += ["node.latency.p95", "job.wasted_core_hours"]
    elif scenario.jobs:
        names += ["job.latency.p95", "job.wasted_core_hours"]
    return names or ["run.duration"]


def _with_its_share(name: str) -> list[str]:
    metric = Metric.parse(name)
    if metric.entity == "task" and metric.what == "duration":
        return [name, sibling_metric(name, "unfinished.share"), "node.unsuccessful.share"]
    return [name, lost_share_of(name)] if metric.what == "latency" else [name]


def lost_share_of(latency: str) -> str:
    """The share that a latency leaves out."""
    is_file = Metric.parse(latency).entity == "file"
    return sibling_metric(latency, "lost.share" if is_file else "unsuccessful.share")
