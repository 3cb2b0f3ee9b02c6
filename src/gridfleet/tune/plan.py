"""What a tuning is asked: the keys to vary, the objectives, and the requirements.

Bad input is found here, before any run.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from gridfleet.common.errors import BadInput
from gridfleet.scenario.expectations import Dimension, Expectation, Metric, misspelt_filters
from gridfleet.scenario.loader import Loaded, load_scenario
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import CURVE, read_change, read_value, replaced_by
from gridfleet.scenario.workload import usable_links
from gridfleet.sweep.plan import (
    Axis,
    Setting,
    SweepPlan,
    choose_metrics,
    lost_share_of,
    normal_key,
    read_axis,
    spell,
)
from gridfleet.tune.ranges import Varied, ends_of, expand

BUDGET = 200
MAX_BUDGET = 2_000
MAX_SEEDS = 1_000
MAX_CONFIRM = 100_000

_NOT_PASTED = ("extends", "seed", "until")
"""In a file, `extends` goes under the other keys. The other two only say what to run."""

Policy = tuple[str, ...]
"""A value for each varied key, in the order of the keys."""
PRESENT: Policy = ()
"""The scenario as it is."""


@dataclass(frozen=True)
class Objective:
    metric: str
    maximize: bool = False


@dataclass(frozen=True)
class TuneArguments:
    """The command line's part of a tuning. What it leaves out is None or empty."""

    scenario: str | None = None
    changes: tuple[str, ...] = ()
    vary: tuple[str, ...] = ()
    objectives: tuple[Objective, ...] = ()
    require: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    budget: int | None = None
    seed: int | None = None
    seeds: int | None = None
    confirm: int | None = None

    def continuing(self, earlier: "TuneArguments") -> "TuneArguments":
        """With what it leaves out taken from an earlier command."""
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        return replace(earlier, **{k: v for k, v in given.items() if v not in (None, ())})


@dataclass(frozen=True)
class TunePlan:
    name: str
    """The scenario's name."""
    arguments: TuneArguments
    plugins: tuple[str, ...]
    axes: tuple[Varied, ...]
    present: dict[str, str | None]
    """The scenario's own value of each varied key, if it has one."""
    objectives: tuple[Objective, ...]
    metrics: tuple[str, ...]
    """The metrics to show: the objectives, those of the requirements, and others."""
    seed: int
    """The first seed of the search, and the seed of Optuna's sampler."""
    directory: str
    """Where its command was run."""

    @cached_property
    def requirements(self) -> dict[str, Expectation]:
        """By their text, each with its metric as `metrics` spells it."""
        names = {Metric.parse(name): name for name in self.metrics}
        parsed = {text.strip(): Expectation.parse(text) for text in self.arguments.require}
        parsed |= {text: Expectation.parse(text) for text in _implied(list(parsed.values()))}
        return {text: replace(each, name=names[each.metric]) for text, each in parsed.items()}

    @property
    def combinations(self) -> int:
        return math.prod(len(axis.values) for axis in self.axes)

    @property
    def budget(self) -> int:
        """How many policies are tried."""
        return min(self.arguments.budget or BUDGET, self.combinations)

    @property
    def changes(self) -> list[tuple[str, str]]:
        """The keys of `--set` that belong with a policy when it is put in the scenario."""
        pairs = (change.partition("=") for change in self.arguments.changes)
        return [(k.strip(), v.strip()) for k, _, v in pairs if normal_key(k) not in _NOT_PASTED]

    def setting(self, policy: Policy) -> Setting:
        return {axis.key: value for axis, value in zip(self.axes, policy, strict=False)}

    def command(self, setting: Setting, seed: int) -> str:
        """The shell command that replays one run on the daemons."""
        scenario, changes = self.arguments.scenario or "demo", self.arguments.changes
        sweep = SweepPlan(self.name, scenario, changes, self.plugins, (), (), range(0), ())
        return sweep.command(setting, seed)


def _implied(requirements: Sequence[Expectation]) -> Iterator[str]:
    """95% of the work cannot be done within any time if more than 5% of it is lost."""
    for each in requirements:
        level = each.metric.percentile
        if each.metric.what == "latency" and "<" in each.comparison and level and level < 100:
            text = f"{lost_share_of(each.name)} < {100 - level:.6g}%"
            if not is_required(Expectation.parse(text), requirements):
                yield text


def is_required(bound: Expectation, requirements: Iterable[Expectation]) -> bool:
    """Whether one of the requirements is as strict as this bound, or stricter."""
    return any(
        each.metric == bound.metric
        and each.comparison[0] == bound.comparison[0]
        and (each.bound == bound.bound or bound.met_by(each.bound))
        for each in requirements
    )


class Scenarios:
    """Loads the scenario with a policy's values. Large files that it names are read once."""

    def __init__(self, arguments: TuneArguments, plugins: tuple[Plugin, ...]) -> None:
        self._source = arguments.scenario or "demo"
        self._changes = list(map(read_change, arguments.changes))
        self._plugins = plugins
        self.present = load_scenario(self._source, self._changes, plugins=plugins)

    def load(self, setting: Setting) -> Loaded:
        varied = [(key, read_value(value)) for key, value in setting.items()]
        try:
            return load_scenario(
                self._source,
                [*self._changes, *varied],
                samples=self.present.samples,
                traces=self.present.traces,
                plugins=self._plugins,
            )
        except BadInput as error:
            problem = str(error).removeprefix("--set: ")
            raise BadInput(f"with {spell(setting)}: {problem}") from None


class Prepared(NamedTuple):
    plan: TunePlan
    scenarios: Scenarios
    probes: Sequence[tuple[Setting, Loaded]]
    """The present policy, and each listed value and each end of a range by itself."""


def prepare(arguments: TuneArguments, plugins: tuple[Plugin, ...]) -> Prepared:
    written = _read_axes(arguments)
    scenarios = Scenarios(arguments, plugins)
    scenario = scenarios.present.scenario
    table = scenario.model_dump(mode="json")
    own = {axis.key: locate(table, axis.key).value for axis in written}
    axes = tuple(expand(axis, fractional=isinstance(own[axis.key], float)) for axis in written)
    settings = [{a.key: end} for a in axes for each in a.written for end in ends_of(each)]
    probes = [({}, scenarios.present), *((each, scenarios.load(each)) for each in settings)]
    objectives = arguments.objectives or (Objective("file.latency.mean"),)
    asked = [
        *(_known_metric(scenario, each.metric) for each in objectives),
        *(_known_metric(scenario, _read_requirement(text).name) for text in arguments.require),
        *arguments.metrics,
    ]
    metrics = choose_metrics(asked, [scenario])
    names = {Metric.parse(name): name for name in metrics}
    objectives = tuple(replace(o, metric=names[Metric.parse(o.metric)]) for o in objectives)
    if len({each.metric for each in objectives}) < len(objectives):
        raise BadInput("--minimize, --maximize: a metric is given twice")
    plan = TunePlan(
        name=scenarios.present.name,
        arguments=arguments,
        plugins=tuple(str(plugin.path) for plugin in plugins),
        axes=axes,
        present={key: _as_typed(value) for key, value in own.items()},
        objectives=objectives,
        metrics=metrics,
        seed=scenario.seed if arguments.seed is None else arguments.seed,
        directory=str(Path.cwd()),
    )
    return Prepared(plan, scenarios, probes)


def _read_axes(arguments: TuneArguments) -> list[Axis]:
    axes = list(map(read_axis, arguments.vary))
    if not axes:
        raise BadInput("there is nothing to tune; add --vary, as in retry.transfer.cooloff=5m..12h")
    keys = [normal_key(axis.key) for axis in axes]
    for axis, key in zip(axes, keys, strict=True):
        if key == "seed":
            raise BadInput("--vary seed: every policy is run on each seed; use --seed and --seeds")
        if key == "extends":  # it could not be pasted
            raise BadInput(
                "--vary extends: compare whole policies with `gridfleet sweep`, "
                "or tune one of them with --set extends=NAME"
            )
        if key.partition(".")[0] == "faults" or key.endswith("failure_rate"):
            raise BadInput(
                f"--vary {axis.key}: the search would only choose the mildest failures; give one "
                "value with --set, or compare policies under several with `gridfleet sweep --by`"
            )
        if keys.count(key) > 1:
            raise BadInput(f"--vary {axis.key}: the key is given twice; list all its values once")
    return axes


def _known_metric(scenario: Scenario, name: str) -> str:
    metric = Metric.parse(name)
    if metric.entity in ("file", "fts") and not usable_links(scenario):
        raise BadInput(f"{name}: the scenario has no stage-out; name another metric")
    for problem in misspelt_filters(scenario, metric):
        raise BadInput(f"{name}: {problem}")
    return name


def _read_requirement(text: str) -> Expectation:
    """An interval has a width, so it can never meet an equation, or a bound at its own limit."""
    try:
        wanted = Expectation.parse(text)
    except BadInput as error:
        raise BadInput(f"--require: {error}") from None
    below, is_share = "<" in wanted.comparison, wanted.metric.dimension is Dimension.SHARE
    at_limit = wanted.bound <= 0 if below else is_share and wanted.bound == 1
    if wanted.comparison[0] not in "<>" or at_limit:
        raise BadInput(
            f"--require {text!r}: no number of seeds can show that; "
            'give a bound with some room, such as "file.lost.share < 0.1%"'
        )
    return wanted


class Location(NamedTuple):
    path: list[str | int]
    """The steps to a key: names in tables, and places in lists."""
    value: Any


def locate(table: Mapping[str, Any], key: str) -> Location:
    """Where a key of `--set` is in a whole scenario's table. A list's entry may have dots."""
    path: list[str | int] = []
    at: Any = table
    while key:
        steps: dict[str, str | int] = {}
        if isinstance(at, list):
            steps = {str(place + 1): place for place in range(len(at))}
            steps |= {e["name"]: i for i, e in enumerate(at) if type(e) is dict and "name" in e}
        elif isinstance(at, Mapping):
            steps = {name: name for name in at}
        found = [name for name in steps if f"{normal_key(key)}.".startswith(f"{normal_key(name)}.")]
        if not found:
            return Location([*path, *key.split(".")], None)
        name = max(found, key=len)
        if isinstance(at, Mapping) and at.get("waits") and name in CURVE:
            return Location([*path, name], None)  # its list of waits is what holds
        path.append(steps[name])
        at, key = at[steps[name]], key[len(name) + 1 :]
    return Location(path, at)


def _as_typed(value: object) -> str | None:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:g}"
    return str(value) if isinstance(value, str | int) else None


def as_toml(scenario: Scenario, changes: Iterable[tuple[str, str]]) -> str:
    """What to paste into the scenario. A comment says which entry of a list a key belongs in."""
    table = scenario.model_dump(mode="json")
    tables: dict[str, Any] = {}
    in_lists = {}
    for key, text in changes:
        path = locate(table, key).path
        place = max((i for i, step in enumerate(path) if isinstance(step, int)), default=-1)
        steps = list(map(str, path[place + 1 :]))
        if place < 0:
            _put(tables, steps, read_value(text))
        else:
            own = ".".join(steps)
            value = f'"{text}"' if read_value(text) == text else text
            in_lists[tuple(path)] = f"# In the entry {key[: -len(own) - 1]}: {own} = {value}\n"
    return "\n".join(filter(None, [tomli_w.dumps(tables), "".join(in_lists.values())]))


def _put(table: dict[str, Any], steps: Sequence[str], value: object) -> None:
    """As with `--set`, the later of two keys that exclude each other holds."""
    *outer, last = steps
    for step in outer:
        if not isinstance(table.get(step), dict):
            table[step] = {}
        table = table[step]
    for excluded in replaced_by({last: value}):
        table.pop(excluded, None)
    table[last] = value
