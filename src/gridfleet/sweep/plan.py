"""What a sweep is asked to do: the settings that it tries, over which seeds, and what it shows."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product

Setting = Mapping[str, str]
"""One value of each varied key, as it was typed."""


@dataclass(frozen=True)
class Axis:
    key: str
    values: tuple[str, ...]


@dataclass(frozen=True)
class SweepPlan:
    name: str
    """The scenario's."""
    scenario: str
    """As it was typed, like the two that follow."""
    changes: tuple[str, ...]
    plugins: tuple[str, ...]
    axes: tuple[Axis, ...]
    by: tuple[str, ...]
    """The varied keys that are conditions. The others make up a policy."""
    seeds: range
    metrics: tuple[str, ...]
    """Those to show."""

    @property
    def arguments(self) -> tuple[str, ...]:
        """Those of `gridfleet soak` that all runs share."""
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
