"""Does the runs that a results file lacks."""

from collections.abc import Callable, Sequence

from gridfleet.run.workers import WorkerPool
from gridfleet.scenario.loader import Loaded
from gridfleet.sweep.measures import needed
from gridfleet.sweep.plan import SweepPlan
from gridfleet.sweep.results import Results
from gridfleet.sweep.runs import Run
from gridfleet.sweep.trial import RunSpec, attempt


async def complete(
    plan: SweepPlan,
    scenarios: Sequence[Loaded],
    results: Results,
    pool: WorkerPool,
    glance: Callable[[int, int, str], None],
) -> None:
    """`glance` is told the runs done, their total, and where they go."""
    settings, metrics = plan.settings, needed(plan.metrics)
    outstanding = results.tabulate(plan).outstanding
    total = len(settings) * len(plan.seeds)
    done = total - len(outstanding)

    def keep(order: RunSpec, run: Run) -> None:
        nonlocal done
        results.add(order.setting, run, plan.command(order.setting, run.seed))
        done += 1

    orders = (RunSpec(settings[i], scenarios[i], seed, metrics) for seed, i in outstanding)
    await pool.map(attempt, orders, keep, lambda: glance(done, total, str(results.path)))
