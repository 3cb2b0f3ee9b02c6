"""Turns a seed into a scenario, as the tables that a file would hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gridfleet.chaos.crash_points import Point
from gridfleet.chaos.random_scenarios import (
    SPAN,
    CaseRng,
    draw_faults,
    draw_links,
    draw_settings,
    draw_workload,
)
from gridfleet.common.units import DAY, SECOND, spell_duration
from gridfleet.core.plans import INHERITED
from gridfleet.scenario import tables
from gridfleet.scenario.loader import Loaded, load_scenario, validate
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.samples import with_absolute_paths
from gridfleet.scenario.schema import Scenario, scenario_model
from gridfleet.scenario.tables import Table, errors_from
from gridfleet.settings.faults import FaultKind
from gridfleet.settings.samples import Samples
from gridfleet.settings.traces import Trace
from gridfleet.settings.work import KINDS

PLANNED_CRASH = "chaos-crash-point"

TIME_LIMIT = 60 * DAY
"""A run that has not ended this long after its work and its faults never will."""

_FAIL_FAST_EVERY = 10
"""One seed in so many is checked while it runs, which is slower."""


@dataclass(frozen=True)
class CaseInputs:
    """What tables name but do not hold. It travels with each case, so a worker opens no file."""

    plugins: tuple[Plugin, ...] = ()
    samples: tuple[Samples, ...] = ()
    traces: tuple[Trace, ...] = ()


@dataclass(frozen=True)
class Case:
    seed: int
    table: Table
    inputs: CaseInputs = CaseInputs()
    crash: Point | None = None

    @property
    def fail_fast(self) -> bool:
        return self.seed % _FAIL_FAST_EVERY == 0

    @property
    def faults(self) -> list[Table]:
        return list(self.table.get("faults", []))

    def load(self) -> Loaded:
        return load_scenario(self.table, **vars(self.inputs))

    def with_faults(self, faults: list[Table]) -> "Case":
        return replace(self, table=self.table | {"faults": faults})

    def crashing(self, point: Point, time: int, delay: str) -> "Case":
        """The same run up to `time`. The crash is listed first, so that no other fault takes it."""
        crash = {"name": PLANNED_CRASH, "kind": FaultKind.CRASH.value, "target": point.daemon}
        crash |= {"point": point.name, "at": spell_duration(time), "delay": delay}
        return replace(self.with_faults([crash, *self.faults]), crash=point)


@dataclass(frozen=True)
class RandomCases:
    """Cases whose settings and workload are drawn too. `changes` are as `--set` gives them."""

    changes: Sequence[tuple[str, object]] = ()
    inputs: CaseInputs = CaseInputs()

    def case(self, seed: int) -> Case:
        rng, plugins = CaseRng(f"scenario {seed}"), self.inputs.plugins
        table = {"until": spell_duration(TIME_LIMIT)} | draw_settings(rng)
        table |= draw_links(CaseRng(f"links {seed}"))
        with errors_from("--set"):
            for key, value in self.changes:
                table = tables.assign(scenario_model(plugins), table, key, value)
            workload = draw_workload(rng, validate(table, plugins))
            table = with_absolute_paths(
                tables.merge(scenario_model(plugins), table, workload), Path()
            )
        return ScenarioCases(table, SPAN * SECOND, self.inputs).case(seed)


@dataclass(frozen=True)
class ScenarioCases:
    """Cases that add faults to one scenario, within its first `span`."""

    table: Table
    span: int
    inputs: CaseInputs = CaseInputs()

    def case(self, seed: int) -> Case:
        scenario = validate(self.table, self.inputs.plugins)
        faults = draw_faults(CaseRng(f"faults {seed}"), scenario, self.span // SECOND)
        case = Case(seed, self.table | {"seed": seed}, self.inputs)
        taken = {fault.get("name") for fault in case.faults}  # as in a file that chaos wrote
        for fault in faults:
            while fault["name"] in taken:
                fault["name"] += "+"
        return case.with_faults(case.faults + faults)


def as_written(scenario: Scenario) -> Table:
    """A scenario's tables, standing alone, with no time limit and nothing expected of it.

    Only the keys that were given: the loader refuses a key that has no effect.
    """
    table: Table = scenario.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    for kind in KINDS:
        for entry, spec in zip(table.get(kind, []), getattr(scenario, kind), strict=True):
            for key in ("file", *(INHERITED if entry.get("resubmits") else ())):
                entry.pop(key, None)
            if spec.rate and spec.lasts is None and spec.count is None:
                entry["for"] = spell_duration((scenario.until or 0) - spec.at)
    return {
        key: value for key, value in table.items() if key not in ("until", "expect", "measured")
    }
