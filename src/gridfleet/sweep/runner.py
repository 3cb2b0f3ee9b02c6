"""Does the runs that a results file lacks. A worker does each in memory, from its `RunSpec`."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gridfleet.analysis.check.transfers import nesting_warning
from gridfleet.analysis.failures import set_aside_errors
from gridfleet.analysis.measured import WHAT_IF
from gridfleet.analysis.metrics import Metrics
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.summary import summarise
from gridfleet.analysis.verdict import End
from gridfleet.common.errors import BadInput, describe
from gridfleet.common.formatting import counted, listed
from gridfleet.common.store import schema
from gridfleet.fast.coverage import refusal, require_covered
from gridfleet.fast.run import simulate
from gridfleet.run import database
from gridfleet.run.soak import Soak
from gridfleet.run.workers import WorkerPool, open_pool
from gridfleet.scenario.expectations import Expectation, Metric
from gridfleet.scenario.loader import Loaded
from gridfleet.scenario.schema import Scenario, Unfinished
from gridfleet.settings.samples import Sampled
from gridfleet.sweep.aggregate import Engine, RunResult
from gridfleet.sweep.plan import Setting, SweepPlan, metrics_to_measure, spell
from gridfleet.sweep.results import SweepStore, create, opened


class EngineChoice(NamedTuple):
    engine: Engine
    why: str
    """A sentence, which names the engine."""


def choose_engine(
    scenarios: Sequence[Scenario], metrics: Sequence[str], forced: Engine | None
) -> EngineChoice:
    """The fast engine where it covers the question. To force it elsewhere is BadInput."""
    if forced is Engine.DAEMONS:
        return EngineChoice(forced, "The daemons run it, as --engine asks.")
    for scenario in scenarios:
        if forced:
            require_covered(scenario, metrics)
        elif refused := refusal(scenario, metrics):
            why = f"The daemons run it, since the fast engine does not cover {refused}."
            return EngineChoice(Engine.DAEMONS, why)
    reason = "as --engine asks" if forced else "since it covers the scenario and the metrics"
    return EngineChoice(Engine.FAST, f"The fast engine runs it, {reason}.")


class ProgressListener:
    """Is told how a sweep or a tuning goes. This one does nothing with it."""

    def stage(self, what: str) -> None:
        """A sentence about what comes next."""

    def progress(self, done: int, total: int) -> None:
        """In runs. A tuning's total is a forecast."""


@asynccontextmanager
async def open_sweep(
    plan: SweepPlan,
    scenarios: Sequence[Loaded],
    *,
    engine: Engine | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    db: Path | None = None,
    force: bool = False,
    fork: bool = True,
) -> AsyncIterator["SweepRunner"]:
    """A sweep that is ready to `run`, with its workers and its results file."""
    choice = choose_engine([each.scenario for each in scenarios], plan.metrics, engine)
    async with open_pool(jobs, scheduler, len(scenarios) * len(plan.seeds), fork=fork) as pool:
        with opened(create(db, plan.name), write=True) as results:
            results.begin(plan, list(map(fingerprint, scenarios)), afresh=force)
            yield SweepRunner(plan, scenarios, choice, results, pool)


@dataclass(frozen=True)
class SweepRunner:
    plan: SweepPlan
    scenarios: Sequence[Loaded]
    choice: EngineChoice
    results: SweepStore
    pool: WorkerPool

    @property
    def path(self) -> Path:
        return self.results.path

    async def run(self, listener: ProgressListener) -> None:
        """If it is cancelled, the results file keeps every run that has ended.

        A stored run is done again if it lacks a metric or, if the daemons are to run, so that they
        check a run of the fast engine. The listener is told so first. The run keeps all it had.
        """
        plan, engine = self.plan, self.choice.engine
        settings, metrics = plan.settings, metrics_to_measure(plan.metrics)
        stored = self.results.tabulate(plan)
        earlier = {(run.seed, i): run for i, cell in enumerate(stored.cells) for run in cell.runs}
        outstanding = stored.outstanding
        if lacking := [run for run in earlier.values() if not run.has_metrics(plan.metrics)]:
            new = [name for name in plan.metrics if not all(r.has_metrics([name]) for r in lacking)]
            listener.stage(
                f"{counted(len(lacking), 'stored run')} must be done again, to measure "
                f"{listed(new)}. Their other metrics are kept."
            )
        fast = [key for key, run in earlier.items() if run.engine is Engine.FAST]
        if fast and engine is Engine.DAEMONS:
            outstanding = sorted({*outstanding, *fast})
            listener.stage(f"The daemons do {counted(len(fast), 'run')} of the fast engine again.")
        total = len(settings) * len(plan.seeds)
        done = total - len(outstanding)
        places = {spell(setting): i for i, setting in enumerate(settings)}

        def keep(spec: RunSpec, run: RunResult) -> None:
            nonlocal done
            if before := earlier.get((run.seed, places[spell(spec.setting)])):
                run = before.updated_by(run)
            self.results.add(spec.setting, run, plan.command(spec.setting, run.seed))
            done += 1

        specs = (
            RunSpec(settings[i], self.scenarios[i], seed, metrics, engine)
            for seed, i in outstanding
        )
        await self.pool.map(run_one, specs, keep, lambda: listener.progress(done, total))


class RunSpec(NamedTuple):
    setting: Setting
    loaded: Loaded
    seed: int
    metrics: list[str]
    """To measure, besides those that are expected. The daemons add those of every summary."""
    engine: Engine = Engine.DAEMONS


def fingerprint(loaded: Loaded) -> str:
    """Of all that decides a run, but for its seed and gridfleet itself."""
    paths = {service.value: {"samples"} for service in Sampled}  # their hashes stay in
    ignored: dict[str, Any] = {"seed": True, "description": True, "speed": True, "grid": paths}
    ignored |= {kind: {"__all__": {"trace"}} for kind in ("jobs", "transfers")}
    parts = [loaded.scenario.model_dump_json(exclude=ignored)]
    parts += [plugin.sha256 for plugin in loaded.scenario.plugins]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def run_one(spec: RunSpec) -> RunResult:
    try:
        return _simulate(spec) if spec.engine is Engine.FAST else asyncio.run(_soak(spec))
    except BadInput as error:
        which = spell({**spec.setting, "seed": str(spec.seed)})
        raise BadInput(f"with {which}: {error}") from None
    except Exception as error:
        return RunResult(spec.seed, exit_status=1, error=describe(error))


def _simulate(spec: RunSpec) -> RunResult:
    scenario = spec.loaded.scenario.replace(seed=spec.seed)
    require_covered(scenario, spec.metrics)
    expected = {text: Expectation.parse(text) for text in scenario.expect}
    names = dict.fromkeys([*spec.metrics, *(each.name for each in expected.values())])
    run = simulate(spec.loaded._replace(scenario=scenario), names)
    met = {text: each.met_by(run.metrics[each.name]) for text, each in expected.items()}
    left_work = run.end is not End.FINISHED and scenario.unfinished is not Unfinished.OK
    warning = nesting_warning(scenario) if any(t.outputs_per_job for t in scenario.tasks) else None
    return RunResult(
        seed=spec.seed,
        exit_status=3 if not all(met.values()) else 4 if left_work else 0,
        end=run.end.value,
        metrics=run.metrics,
        expectations=met,
        notices=[*spec.loaded.notices, *([warning] if warning else [])],
    )


async def _soak(spec: RunSpec) -> RunResult:
    scenario = spec.loaded.scenario.replace(seed=spec.seed)
    with closing(schema.connect(None)) as db:
        await database.fill(db, spec.loaded._replace(scenario=scenario))
        run_db = RunDatabase(db, None, scenario.plugins)
        await Soak(run_db).run()
        if error := next(set_aside_errors(db), None):  # its figures would be those of a bug
            return RunResult(spec.seed, exit_status=1, error=error[1])
        summary = summarise(run_db)
        metrics = Metrics(db, run_db.clock_state.now(), run_db.scenario)
        missing = [name for name in spec.metrics if name not in summary.metrics]
        return RunResult(
            seed=spec.seed,
            exit_status=summary.exit_status,
            end=summary.end,
            digest=summary.digest,
            metrics=summary.metrics | {name: metrics.value(Metric.parse(name)) for name in missing},
            expectations={each["expect"]: each["ok"] for each in summary.expectations},
            violations=list(dict.fromkeys(each["invariant"] for each in summary.violations)),
            notices=[each for each in summary.notices if not each.startswith(WHAT_IF)],
        )
