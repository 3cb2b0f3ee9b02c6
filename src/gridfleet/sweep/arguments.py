"""From what was typed to a plan and its scenarios. Bad input is found here, before any run."""

import math
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gridfleet.common.errors import BadInput, suggest
from gridfleet.scenario.loader import Loaded, load_scenario
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.tables import read_change, read_value
from gridfleet.settings.samples import Samples
from gridfleet.sweep import measures
from gridfleet.sweep.plan import Axis, Setting, SweepPlan, spell

SEEDS = 10
MAX_SETTINGS = 2_000
MAX_RUNS = 100_000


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
        """With what it leaves out taken from an earlier plan."""
        return SweepArguments(
            scenario=self.scenario or plan.scenario,
            changes=self.changes or plan.changes,
            axes=self.axes or plan.axes,
            by=self.by or plan.by,
            seed=plan.seeds.start if self.seed is None else self.seed,
            seeds=self.seeds or len(plan.seeds),
            metrics=self.metrics or plan.metrics,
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
    question: SweepArguments, plugins: tuple[Plugin, ...]
) -> tuple[SweepPlan, list[Loaded]]:
    """The plan, and the scenario of each of its settings."""
    _require_sensible(question)
    count = question.seeds or SEEDS
    draft = SweepPlan(
        name="",
        scenario=question.scenario or "demo",
        changes=question.changes,
        plugins=tuple(str(plugin.path) for plugin in plugins),
        axes=question.axes,
        by=tuple(dict.fromkeys(_varied(key, question.axes) for key in question.by)),
        seeds=range(count),
        metrics=(),
    )
    loaded: list[Loaded] = []
    samples: dict[int, Samples] = {}  # so that a large file is read once
    for setting in draft.settings:
        loaded.append(_load(draft, setting, [*samples.values()], plugins))
        samples |= {id(each): each for each in loaded[-1].samples}
    first = loaded[0].scenario.seed if question.seed is None else question.seed
    metrics = measures.choose(question.metrics, [each.scenario for each in loaded])
    seeds = range(first, first + count)
    return replace(draft, name=loaded[0].name, seeds=seeds, metrics=metrics), loaded


def _is_whole(value: str) -> bool:
    try:
        return value[0] not in "[{\"'" or bool(tomllib.loads(f"value = {value}"))
    except (ValueError, RecursionError):
        return False


def _plain(key: str) -> str:
    """The loader reads keys in any letter case, with either kind of dash."""
    return key.strip().lower().replace("-", "_")


def _require_sensible(question: SweepArguments) -> None:
    varied = [_plain(axis.key) for axis in question.axes]
    fixed = {_plain(change.partition("=")[0]) for change in question.changes}
    for axis, key in zip(question.axes, varied, strict=True):
        if key == "seed":
            raise BadInput("--vary seed: every setting is run on each seed; use --seed and --seeds")
        if key in fixed or varied.count(key) > 1:
            raise BadInput(f"--vary {axis.key}: the key is given twice; list all its values once")
    settings = math.prod(len(axis.values) for axis in question.axes)
    if settings > MAX_SETTINGS:
        raise BadInput(f"--vary: {settings:,} settings are more than the limit of {MAX_SETTINGS:,}")
    if (runs := settings * (question.seeds or SEEDS)) > MAX_RUNS:
        raise BadInput(f"--seeds: {runs:,} runs are more than the limit of {MAX_RUNS:,}")


def _varied(key: str, axes: Sequence[Axis]) -> str:
    keys = {_plain(axis.key): axis.key for axis in axes}
    if _plain(key) not in keys:
        raise BadInput(f"--by {key}: is not a key of --vary; {suggest(key, keys.values())}")
    return keys[_plain(key)]


def _load(
    plan: SweepPlan, setting: Setting, samples: list[Samples], plugins: tuple[Plugin, ...]
) -> Loaded:
    fixed = list(map(read_change, plan.changes))
    varied = [(key, read_value(value)) for key, value in setting.items()]
    try:
        return load_scenario(plan.scenario, [*fixed, *varied], samples=samples, plugins=plugins)
    except BadInput as error:
        problem = str(error)
    load_scenario(plan.scenario, fixed, samples=samples, plugins=plugins)  # or is it bad anyway?
    raise BadInput(f"with {spell(setting)}: {problem.removeprefix('--set: ')}")
