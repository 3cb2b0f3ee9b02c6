"""A campaign: many seeds, then each crash point, and what all of them found and missed."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from gridfleet.chaos.cases import (
    TIME_LIMIT,
    Case,
    CaseInputs,
    RandomCases,
    ScenarioCases,
    as_written,
)
from gridfleet.chaos.crash_points import ALL_POINTS, Moment, Point
from gridfleet.chaos.trial import (
    RESUMED,
    ROW_ORDER,
    CaseResult,
    RunFailure,
    run_and_shrink,
    run_case,
)
from gridfleet.common.errors import BadInput
from gridfleet.common.states import MACHINES, State
from gridfleet.common.units import HORIZON, HOUR, spell_duration
from gridfleet.run.database import RUNS, new_file
from gridfleet.run.workers import WorkerPool
from gridfleet.scenario.loader import Loaded

RESTART_DELAYS = ("0s", "11m", "2h")
"""Each point is crashed once with each, in different seeds."""


@dataclass(frozen=True)
class CaseFailure:
    seed: int
    crash_point: str | None
    kind: str
    message: str
    faults_drawn: int
    faults_kept: int
    file: str
    command: str


class ChaosCampaign:
    """Its results can be read at any time, also after `run` was cancelled."""

    def __init__(
        self,
        source: RandomCases | Loaded,
        seeds: range,
        *,
        crash_points: bool,
        arguments: Sequence[str] = (),
    ) -> None:
        """`arguments` give the source on the command line."""
        self._arguments = arguments
        loaded = source.case(seeds.start).load() if isinstance(source, RandomCases) else source
        self._inputs = CaseInputs(loaded.scenario.plugins, loaded.samples, loaded.traces)
        self._source = (
            RandomCases(source.changes, self._inputs) if isinstance(source, RandomCases) else source
        )
        self.seeds = seeds
        self.crash_points = crash_points
        self.seeds_run = 0
        self.crashes_planned = 0
        self.crashes_run = 0
        self.found: list[CaseFailure] = []
        self._moves: set[tuple[int, int]] = set()
        self._reached: set[Point] = set()
        self._crashed: set[Point] = set()
        self._moments: defaultdict[Point, list[tuple[Moment, int]]] = defaultdict(list)

    async def run(self, pool: WorkerPool, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called a few times a second."""
        source = await self._cases(pool, on_progress)
        await pool.map(run_and_shrink, map(source.case, self.seeds), self._add_result, on_progress)
        if self.crash_points:
            crashes = [
                source.case(seed).crashing(point, moment.time, delay)
                for point, moments in sorted(self._moments.items())
                for n, delay in enumerate(RESTART_DELAYS)
                for moment, seed in [moments[n % len(moments)]]
            ]
            self.crashes_planned = len(crashes)
            await pool.map(run_and_shrink, crashes, self._add_result, on_progress)

    @property
    def most_runs_at_once(self) -> int:
        crashes = len(ALL_POINTS) * len(RESTART_DELAYS) if self.crash_points else 0
        return max(len(self.seeds), crashes)

    @property
    def points(self) -> list[Point]:
        """Those of a plugin's daemon are the ones that some run has passed."""
        plugged = {name for plugin in self._inputs.plugins for name in plugin.daemons}
        declared = [point for point in ALL_POINTS if point.daemon not in plugged]
        return declared + sorted(point for point in self._reached if point.daemon in plugged)

    @property
    def transitions_missed(self) -> list[tuple[State, State]]:
        return [move for move in legal_transitions() if move not in self._moves]

    @property
    def points_missed(self) -> list[Point]:
        return [point for point in self.points if point not in self._reached]

    @property
    def points_spared(self) -> list[Point]:
        """Where no daemon crashed. With `crash_points`, only the planned crashes count."""
        return [point for point in self.points if point not in self._crashed]

    async def _cases(
        self, pool: WorkerPool, on_progress: Callable[[], None]
    ) -> RandomCases | ScenarioCases:
        """A given scenario is first run as it is, to learn when faults would meet its work."""
        if isinstance(self._source, RandomCases):
            return self._source
        table, outcomes = as_written(self._source.scenario), []
        case = Case(1, table, self._inputs)
        await pool.map(run_case, [case], lambda _, outcome: outcomes.append(outcome), on_progress)
        span = max(outcomes[0].busy_until, HOUR)
        limit = min(10 * max(outcomes[0].ended, span) + TIME_LIMIT, HORIZON)
        return ScenarioCases(table | {"until": spell_duration(limit)}, span, self._inputs)

    def _add_result(self, case: Case, result: CaseResult) -> None:
        outcome = result.outcome
        self._moves |= outcome.moves
        self._reached |= outcome.reached
        if case.crash or not self.crash_points:
            self._crashed |= outcome.crashed
        if case.crash:
            self.crashes_run += 1
        else:
            self.seeds_run += 1
        if result.shrunk:
            self.found.append(_save_failure(case, *result.shrunk, self._arguments))
        elif not case.crash:
            for point, moment in outcome.moments.items():
                best = [*self._moments[point], (moment, case.seed)]
                best.sort(key=lambda each: (not each[0].adjacent, each[1]))
                self._moments[point] = best[: len(RESTART_DELAYS)]


def legal_transitions() -> Sequence[tuple[State, State]]:
    return [
        (source, target)
        for machine in MACHINES.values()
        for source, targets in machine.transitions.items()
        for target in targets
    ]


def _save_failure(
    drawn: Case, case: Case, failure: RunFailure, arguments: Sequence[str]
) -> CaseFailure:
    about = f"Seed {case.seed} of gridfleet chaos. {failure.kind}: {failure.message}"
    path = _write(f"chaos-{case.seed}", tomli_w.dumps(case.table | {"description": about}))
    plugins = [word for each in case.inputs.plugins for word in ("--plugin", str(each.path))]
    if failure.kind in (RESUMED, ROW_ORDER):  # a single soak cannot show these
        command = ["chaos", *arguments, *plugins, "--seed", str(case.seed), "--seeds", "1"]
    else:
        command = ["soak", str(path), *plugins]
        if case.fail_fast:
            command.append("--fail-fast")
    return CaseFailure(
        seed=case.seed,
        crash_point=" at ".join(case.crash) if case.crash else None,
        kind=failure.kind,
        message=failure.message,
        faults_drawn=len(drawn.faults),
        faults_kept=len(case.faults),
        file=str(path),
        command=shlex.join(["gridfleet", *command]),
    )


def _write(stem: str, text: str) -> Path:
    """To a new file under runs/."""
    try:
        path = new_file(stem, ".toml")
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"{RUNS}: cannot keep the failing {stem}: {error.strerror}") from None
    return path
