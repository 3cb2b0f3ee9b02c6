"""Makes the runs that a tuning asks for, unless the results file has them."""

import math
import time
from collections.abc import Iterator, Sequence
from statistics import fmean

from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import counted
from gridfleet.common.units import MINUTE, SECOND, show_duration
from gridfleet.run.workers import WorkerPool
from gridfleet.scenario.loader import Loaded
from gridfleet.sweep.aggregate import Engine, RunResult
from gridfleet.sweep.runner import ProgressListener, RunSpec, fingerprint, run_one
from gridfleet.tune import outages
from gridfleet.tune.evidence import Evidence, metrics_to_measure
from gridfleet.tune.plan import PRESENT, Policy, Prepared
from gridfleet.tune.results import TuneResults

_SECONDS_PER_CALL = 2
"""About the most work that a worker holds uncommitted, unless one run takes longer."""


def needed_metrics(prepared: Prepared) -> list[str]:
    scenario = prepared.scenarios.present.scenario
    names = metrics_to_measure(prepared.plan.metrics)
    return [*names, "file.count", *outages.latency_metrics(scenario)]


class Runs:
    """Gets runs into the evidence: from the results file, or else from the workers."""

    def __init__(
        self, prepared: Prepared, engine: Engine, store: TuneResults, pool: WorkerPool
    ) -> None:
        self._plan, self._scenarios, _ = prepared
        self._engine, self._store, self._pool = engine, store, pool
        self.listener = ProgressListener()
        self._metrics = needed_metrics(prepared)
        self._loaded: dict[Policy, Loaded] = {PRESENT: self._scenarios.present}
        self._times: list[float] = []
        self._pace_told = False
        self.evidence = Evidence(self._plan.metrics)
        self.refused: dict[Policy, str] = {}
        """The policies whose values the scenario does not take together, and why."""
        self.done = 0
        self.planned = 1

    async def make(self, policies: Sequence[Policy], seeds: Sequence[int]) -> None:
        missing: dict[int, list[Policy]] = {seed: [] for seed in seeds}
        for policy in policies:
            wanted = [seed for seed in seeds if not self.evidence.has(policy, seed)]
            kept = self._store.runs_of(self._plan.setting(policy)) if wanted else []
            stored = {run.seed: run for run in kept}
            for seed in wanted:
                if seed in stored and self._is_usable(stored[seed]):
                    self._keep(policy, stored[seed])
                else:
                    missing[seed].append(policy)
        await self._pool.map(_run_all, self._calls(missing), self._store_all, self._tell_progress)

    def tell_pace(self) -> None:
        """Says once how long the daemons will take, as soon as a new run has been timed."""
        if self._engine is Engine.FAST or self._pace_told or not self._times:
            return
        self._pace_told = True
        each, left, workers = fmean(self._times), self.planned - self.done, self._pool.at_once
        total = each * SECOND * left / workers
        about = round(total / MINUTE) * MINUTE if total > 5 * MINUTE else max(total, SECOND)
        self.listener.stage(
            f"This will take about {show_duration(about)}: {counted(left, 'run')} of "
            f"{each:.2g} s on {counted(workers, 'worker')}. A lower --budget or --seeds takes less."
        )

    def _is_usable(self, run: RunResult) -> bool:
        checked = self._engine is Engine.FAST or run.engine is Engine.DAEMONS
        return not run.error and run.has_metrics(self._metrics) and checked

    def _calls(self, missing: dict[int, list[Policy]]) -> Iterator[list[RunSpec]]:
        """A seed's draws cost more than a policy's run, and each worker makes its own.

        So the policies of a seed stay together, unless that would leave workers idle.
        """
        seeds, each = sum(map(bool, missing.values())), fmean(self._times or [_SECONDS_PER_CALL])
        for seed, policies in missing.items():
            to_share = math.ceil(2 * self._pool.at_once / max(seeds, 1))
            parts = max(to_share, math.ceil(len(policies) * each / _SECONDS_PER_CALL))
            for part in range(parts):
                if call := [
                    RunSpec(self._plan.setting(policy), loaded, seed, self._metrics, self._engine)
                    for policy in policies[part::parts]
                    if (loaded := self._load(policy))
                ]:
                    yield call

    def _load(self, policy: Policy) -> Loaded | None:
        if policy not in self._loaded and policy not in self.refused:
            setting = self._plan.setting(policy)
            try:
                self._loaded[policy] = self._scenarios.load(setting)
            except BadInput as error:
                self.refused[policy] = str(error).partition(": ")[2]
            else:
                self._store.add_setting(setting, fingerprint(self._loaded[policy]))
        return self._loaded.get(policy)

    def _store_all(self, specs: list[RunSpec], reply: tuple[list[RunResult], float]) -> None:
        runs, seconds = reply
        self._times.append(seconds / len(runs))
        made = [(spec.setting, run) for spec, run in zip(specs, runs, strict=True)]
        self._store.add_all((s, run, self._plan.command(s, run.seed)) for s, run in made)
        for setting, run in made:
            self._keep(tuple(setting.values()), run)

    def _keep(self, policy: Policy, run: RunResult) -> None:
        self.evidence.add(policy, run)
        self.done += 1

    def _tell_progress(self) -> None:
        self.listener.progress(self.done, max(self.planned, self.done))


def _run_all(specs: list[RunSpec]) -> tuple[list[RunResult], float]:
    """Runs on a worker, and also gives the seconds that it took."""
    began = time.perf_counter()
    return list(map(run_one, specs)), time.perf_counter() - began
