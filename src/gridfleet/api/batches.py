"""Running a sweep or a tuning. The arguments are the options of their commands."""

import asyncio
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gridfleet.api.arguments import (
    as_choices,
    as_typed,
    items,
    naming_arguments,
    texts,
    whole_number,
    without_flags,
)
from gridfleet.api.fleet import refuse_database
from gridfleet.api.results import Results, open_results
from gridfleet.common.errors import BadInput, RunFailed, suggest
from gridfleet.common.formatting import counted
from gridfleet.common.terminal import escape
from gridfleet.scenario.plugins import Plugins, read_plugins
from gridfleet.sweep import plan as sweep_plan
from gridfleet.sweep.aggregate import Engine
from gridfleet.sweep.runner import ProgressListener, open_sweep
from gridfleet.tune import plan as tune_plan
from gridfleet.tune.search import open_tuning

_Texts = str | Iterable[str]

_PROGRESS_EVERY = 10
"""Wall seconds."""


async def run_sweep(
    scenario: str | Path = "demo",
    *,
    vary: Mapping[str, object] | None = None,
    by: _Texts = (),
    seeds: int | None = None,
    seed: int | None = None,
    metrics: _Texts = (),
    overrides: Mapping[str, object] | None = None,
    plugins: Plugins = (),
    engine: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    db: str | Path | None = None,
    force: bool = False,
) -> Results:
    """Soak every combination of some settings on several seeds, as `gridfleet sweep` does.

    `vary` maps dotted keys to lists of values. Runs that `db` holds are not done again.
    """
    with naming_arguments():
        arguments = sweep_plan.SweepArguments(
            scenario=_scenario(scenario),
            changes=_changes(overrides),
            axes=tuple(map(sweep_plan.read_axis, _axes(vary))),
            by=texts(by),
            seed=whole_number("seed", seed, 0, 10**14),
            seeds=whole_number("seeds", seeds, 1, sweep_plan.MAX_RUNS),
            metrics=texts(metrics),
        )
        options = _options(engine, jobs, scheduler, db, force)
        plan, scenarios = sweep_plan.prepare(arguments, read_plugins(plugins))
        async with open_sweep(plan, scenarios, **options) as sweep:
            with _reporting(sweep.path) as listener:
                listener.stage(sweep.choice.why)
                await sweep.run(listener)
    return open_results(sweep.path)


async def run_tuning(
    scenario: str | Path = "demo",
    *,
    vary: Mapping[str, object],
    minimize: _Texts = (),
    maximize: _Texts = (),
    require: _Texts = (),
    budget: int | None = None,
    seeds: int | None = None,
    confirm: int | None = None,
    seed: int | None = None,
    metrics: _Texts = (),
    overrides: Mapping[str, object] | None = None,
    plugins: Plugins = (),
    engine: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    db: str | Path | None = None,
    force: bool = False,
) -> Results:
    """Search for the best policy and confirm it on unseen seeds, as `gridfleet tune` does.

    `vary` maps dotted keys to ranges, such as "5m..12h", or to lists of values. The metrics to
    `minimize` come before those to `maximize`. Runs that `db` holds are not done again.
    """
    with naming_arguments():
        arguments = tune_plan.TuneArguments(
            scenario=_scenario(scenario),
            changes=_changes(overrides),
            vary=_axes(vary),
            objectives=(
                *map(tune_plan.Objective, texts(minimize)),
                *(tune_plan.Objective(name, maximize=True) for name in texts(maximize)),
            ),
            require=texts(require),
            metrics=texts(metrics),
            budget=whole_number("budget", budget, 1, tune_plan.MAX_BUDGET),
            seed=whole_number("seed", seed, 0, 10**14),
            seeds=whole_number("seeds", seeds, 2, tune_plan.MAX_SEEDS),
            confirm=whole_number("confirm", confirm, 2, tune_plan.MAX_CONFIRM),
        )
        options = _options(engine, jobs, scheduler, db, force)
        prepared = tune_plan.prepare(arguments, read_plugins(plugins))
        async with open_tuning(prepared, **options) as tuning:
            with _reporting(tuning.path) as listener:
                await tuning.run(listener)
    return open_results(tuning.path)


def _scenario(source: object) -> str:
    if not isinstance(source, str | Path):
        raise BadInput(
            "`scenario`: expected a bundled name or a file, from which each run can be replayed; "
            "`overrides` changes its keys"
        )
    refuse_database(Path(source))
    return str(source)


def _changes(overrides: Mapping[str, object] | None) -> tuple[str, ...]:
    return tuple(f"{key}={as_typed(value)}" for key, value in items("overrides", overrides))


def _axes(vary: Mapping[str, object] | None) -> tuple[str, ...]:
    choices = {key: as_choices(values) for key, values in items("vary", vary)}
    for key, text in choices.items():
        if not text.strip():
            raise BadInput(f"`vary`: {key} has no values")
    return tuple(f"{key}={text}" for key, text in choices.items())


def _options(
    engine: str | None, jobs: int | None, scheduler: str | None, db: str | Path | None, force: bool
) -> dict[str, Any]:
    if engine not in (None, *Engine):
        raise BadInput(
            f"`engine`: there is no {engine!r}; {suggest(str(engine), map(str, Engine))}"
        )
    return {
        "engine": engine and Engine(engine),
        "jobs": whole_number("jobs", jobs, 1, 10_000),
        "scheduler": scheduler,
        "db": None if db is None else Path(db),
        "force": force,
        "fork": threading.active_count() == 1,  # a notebook's kernel has threads
    }


class _Reporter(ProgressListener):
    """Whole lines on stderr, which a terminal, a log and a notebook all show alike."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def stage(self, what: str) -> None:
        self._last = time.monotonic()
        print(escape(without_flags(what)), file=sys.stderr, flush=True)

    def progress(self, done: int, total: int) -> None:
        if time.monotonic() - self._last > _PROGRESS_EVERY:
            self.stage(f"{done:,} of {counted(total, 'run')}")


@contextmanager
def _reporting(db: Path) -> Iterator[_Reporter]:
    advice = f"What has run is kept. To carry on, call it again with db={str(db)!r}."
    reporter = _Reporter()
    try:
        yield reporter
    except RunFailed as error:
        raise RunFailed(f"{error}. {advice}") from None
    except (asyncio.CancelledError, KeyboardInterrupt):
        reporter.stage(f"Stopped. {advice}")
        raise
