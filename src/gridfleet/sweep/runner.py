"""Does the runs that a results file lacks. A worker does each in memory, from its `RunSpec`."""

import asyncio
import hashlib
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from gridfleet.analysis.metrics import Metrics
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.summary import summarise
from gridfleet.common.errors import BadInput
from gridfleet.common.store import schema
from gridfleet.run import database
from gridfleet.run.soak import Soak
from gridfleet.run.workers import WorkerPool
from gridfleet.scenario.expectations import Metric
from gridfleet.scenario.loader import Loaded
from gridfleet.settings.samples import Sampled
from gridfleet.sweep.aggregate import RunResult
from gridfleet.sweep.plan import Setting, SweepPlan, metrics_to_measure, spell
from gridfleet.sweep.results import Results


async def complete(
    plan: SweepPlan,
    scenarios: Sequence[Loaded],
    results: Results,
    pool: WorkerPool,
    on_progress: Callable[[int, int, str], None],
) -> None:
    """`on_progress` is told the runs done, their total, and where they go."""
    settings, metrics = plan.settings, metrics_to_measure(plan.metrics)
    outstanding = results.tabulate(plan).outstanding
    total = len(settings) * len(plan.seeds)
    done = total - len(outstanding)

    def keep(spec: RunSpec, run: RunResult) -> None:
        nonlocal done
        results.add(spec.setting, run, plan.command(spec.setting, run.seed))
        done += 1

    specs = (RunSpec(settings[i], scenarios[i], seed, metrics) for seed, i in outstanding)
    await pool.map(_run, specs, keep, lambda: on_progress(done, total, str(results.path)))


class RunSpec(NamedTuple):
    setting: Setting
    loaded: Loaded
    seed: int
    metrics: list[str]
    """To measure, besides those of every summary."""


def fingerprint(loaded: Loaded) -> str:
    """Of all that decides a run, but for its seed and gridfleet itself."""
    paths = {service.value: {"samples"} for service in Sampled}  # their hashes stay in
    ignored: dict[str, Any] = {"seed": True, "description": True, "speed": True, "grid": paths}
    ignored |= {kind: {"__all__": {"trace"}} for kind in ("jobs", "transfers")}
    parts = [loaded.scenario.model_dump_json(exclude=ignored)]
    parts += [plugin.sha256 for plugin in loaded.scenario.plugins]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _run(spec: RunSpec) -> RunResult:
    try:
        return asyncio.run(_soak(spec))
    except BadInput as error:
        which = spell({**spec.setting, "seed": str(spec.seed)})
        raise BadInput(f"with {which}: {error}") from None
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1].name
        return RunResult(
            spec.seed, exit_status=1, error=f"{type(error).__name__}: {error} (in {where})"
        )


async def _soak(spec: RunSpec) -> RunResult:
    scenario = spec.loaded.scenario.replace(seed=spec.seed)
    with closing(schema.connect(None)) as db:
        await database.fill(db, spec.loaded._replace(scenario=scenario))
        run_db = RunDatabase(db, None, scenario.plugins)
        await Soak(run_db).run()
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
            notices=summary.notices,
        )
