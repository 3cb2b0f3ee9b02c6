"""The tuning itself: search on a few seeds, give the close ones more, confirm on unseen ones.

Every choice follows from the plan and from the results of runs, never from their order or timing.
So to resume is to start again, with the stored runs in place of new ones.
"""

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import Any

from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import counted
from gridfleet.run.workers import WorkerPool, open_pool
from gridfleet.sweep.aggregate import Engine, RunResult
from gridfleet.sweep.results import create
from gridfleet.sweep.runner import EngineChoice, ProgressListener, choose_engine, fingerprint
from gridfleet.tune import outages, results
from gridfleet.tune.answer import (
    Answer,
    Confirmation,
    Finalist,
    LeftOutPolicy,
    RequirementOutcome,
    Trial,
    finalist,
    round_up,
    trial,
)
from gridfleet.tune.evidence import Figure, margin
from gridfleet.tune.plan import MAX_CONFIRM, PRESENT, Policy, Prepared, as_toml
from gridfleet.tune.ranking import Standing, contenders, front, spread
from gridfleet.tune.results import TuneResults
from gridfleet.tune.runs import Runs, needed_metrics

ROUND = 10
"""Policies are proposed so many at a time, however many workers there are."""
FEWEST_SEEDS, MOST_SEEDS, OUTAGES_TO_SEARCH = 3, 16, 50
"""Unless `--seeds` is given, every policy meets enough seeds for so many outages."""
DOUBLINGS = 3
"""How often the close policies' seeds are doubled."""
MOST_ON_FRONT = 8
UNSEEN = 1_000_000
"""The seeds of the n-th confirmation begin n times this far after those of the search."""

_FILES_TO_CONFIRM = 500_000
"""On the fast engine, a confirmation may take as many seeds as hold these."""
_BAD_SEED_GROWTH = 1.5
"""The worst of many seeds is worse than the worst of a few, and a forecast allows for that."""


@asynccontextmanager
async def open_tuning(
    prepared: Prepared,
    *,
    engine: Engine | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    db: Path | None = None,
    force: bool = False,
    fork: bool = True,
) -> AsyncIterator["Tuning"]:
    """A tuning that is ready to `run`, with its workers and its results file."""
    probes = prepared.probes
    choice = choose_engine([each.scenario for _, each in probes], needed_metrics(prepared), engine)
    async with open_pool(jobs, scheduler, ROUND * MOST_SEEDS, fork=fork) as pool:
        with results.opened(create(db, prepared.plan.name, "tune"), write=True) as store:
            tuning = Tuning(prepared, choice, store, pool)
            fingerprints = [(setting, fingerprint(loaded)) for setting, loaded in probes]
            store.begin(tuning.answer, fingerprints, afresh=force)
            yield tuning


class Tuning:
    def __init__(
        self, prepared: Prepared, choice: EngineChoice, store: TuneResults, pool: WorkerPool
    ) -> None:
        self._plan = plan = prepared.plan
        self._present = prepared.scenarios.present
        self._engine, self._why = choice
        self._store, self.path, self.pool = store, store.path, pool
        self._runs = Runs(prepared, self._engine, store, pool)
        self._evidence = self._runs.evidence
        self._tried: list[Policy] = []
        notices = [notice for _, loaded in prepared.probes for notice in loaded.notices]
        self.answer = Answer(plan, self._engine, notices=list(dict.fromkeys(notices)))
        """As far as it has come."""

    async def run(self, listener: ProgressListener | None = None) -> None:
        """If it is cancelled, the results file keeps every run that has ended."""
        self._runs.listener = listener or ProgressListener()
        timing = " One run is timed first." if self._engine is Engine.DAEMONS else ""
        self._runs.listener.stage(self._why + timing)
        await self._choose_seeds()
        await self._search()
        if ranked := self._rank(self._tried, self._seeds):
            await self._confirm(*await self._race(ranked))
        self._save(finished=True)

    async def _choose_seeds(self) -> None:
        """From one run of the present policy, which shows how long and how large a run is."""
        plan, first = self._plan, self._plan.seed
        await self._runs.make([PRESENT], [first])
        pilot = next(iter(self._evidence.runs(PRESENT, [first])), RunResult(first, 1))
        self._outages = outages.OutageCount(self._present.scenario, pilot)
        count = MOST_SEEDS if self._outages.on([first]) else FEWEST_SEEDS
        if seen := self._outages.on(range(first, first + MOST_SEEDS)):
            self._evidence.outages_per_seed = each = sum(seen.values()) / MOST_SEEDS
            if each:
                count = min(max(math.ceil(OUTAGES_TO_SEARCH / each), FEWEST_SEEDS), MOST_SEEDS)
        self._seeds = range(first, first + (plan.arguments.seeds or count))
        self._evidence.common_seeds = self._seeds
        self._raced = len(self._seeds) << DOUBLINGS
        self._fewest_to_confirm = plan.arguments.confirm or 2 * self._raced
        self._most_to_confirm = plan.arguments.confirm or 4 * self._raced
        files = pilot.metrics.get("file.count")
        if self._engine is Engine.FAST and files and not plan.arguments.confirm:
            affordable = min(int(_FILES_TO_CONFIRM / files), 2_000)
            self._most_to_confirm = max(self._most_to_confirm, affordable)
        racing = sum((self._places(n) + 1) * len(self._seeds) << n for n in range(DOUBLINGS))
        confirming = (2 if len(plan.objectives) == 1 else MOST_ON_FRONT) * self._fewest_to_confirm
        self._runs.planned = (plan.budget + 1) * len(self._seeds) + racing + confirming
        self._runs.tell_pace()

    async def _search(self) -> None:
        plan = self._plan
        policies, seeds = counted(plan.budget, "policy"), counted(len(self._seeds), "seed")
        self._runs.listener.stage(f"Trying {policies}, each on the same {seeds}.")
        while len(self._tried) < plan.budget:
            new = self._next_policies()
            await self._runs.make([PRESENT, *new], self._seeds)
            self._runs.tell_pace()
            self._tried += new
            self._require_values()
            self._save(
                seeds=len(self._seeds),
                trials=self._trials(self._tried, self._seeds),
                present=next(iter(self._trials([PRESENT], self._seeds)), None),
            )

    def _next_policies(self) -> list[Policy]:
        plan, tried = self._plan, self._tried
        count = min(ROUND, plan.budget - len(tried))
        if plan.budget == plan.combinations:
            every = product(*(axis.values for axis in plan.axes))
            return list(islice(every, len(tried), len(tried) + count))
        from gridfleet.tune.proposals import propose  # Optuna is slow to import

        standings = self._rank(tried, self._seeds)
        own = tuple(plan.present[axis.key] or "" for axis in plan.axes)
        if not tried and all(v in axis.values for axis, v in zip(plan.axes, own, strict=True)):
            return [own, *propose(plan, standings, {own}, count - 1)]
        return propose(plan, standings, set(tried), count)

    def _require_values(self) -> None:
        """A metric of something that the scenario does not have would fail every policy."""
        plan, usable = self._plan, list(filter(self._is_usable, [PRESENT, *self._tried]))
        names = [each.metric for each in plan.objectives]
        for name in [*names, *(each.name for each in plan.requirements.values())]:
            values = (self._evidence.values(p, name, self._seeds, scored=False) for p in usable)
            if usable and len(self._tried) >= min(plan.budget, 2 * ROUND) and not any(values):
                raise BadInput(f"{name} has no value in {plan.name}, under any policy so far")

    def _places(self, doubling: int) -> int:
        """How many policies go on to more seeds."""
        fewest = 4 if len(self._plan.objectives) == 1 else MOST_ON_FRONT + 2
        return min(max(min(self._plan.budget // 8, 24) >> doubling, fewest), self._plan.budget)

    async def _race(self, ranked: list[Standing]) -> tuple[list[Standing], range]:
        """Successive halving. It gives those that are left, and the seeds that they all met."""
        seeds, left = self._seeds, ranked
        for doubling in range(DOUBLINGS):
            seeds = range(seeds.start, seeds.stop + len(seeds))
            chosen = [each.policy for each in contenders(left, self._places(doubling))]
            closest = counted(len(chosen), "policy")
            self._runs.listener.stage(f"Running the closest {closest} on {len(seeds):,} seeds.")
            await self._runs.make([PRESENT, *chosen], seeds)
            left = self._rank(chosen, seeds)
            if not left or left[0].miss:
                # The new seeds were harder than the first, so some that were dropped may be best.
                dropped = [each for each in ranked if not each.miss and each.policy not in chosen]
                again = [each.policy for each in spread(dropped, self._places(0) // 2)]
                self._runs.planned += len(again) * (len(seeds) - len(self._seeds))
                await self._runs.make(again, seeds)
                left = self._rank([*chosen, *again], seeds)
            self._save(closest=self._trials([each.policy for each in left], seeds))
            if not left:
                break
        return left, seeds

    async def _confirm(self, ranked: list[Standing], searched: range) -> None:
        """If the winner fails, its seeds join the search, which may name one more winner."""
        if not ranked:
            return
        first, unseen = await self._try_on_unseen(ranked, searched, attempt=1)
        if not first or first.best.outcome is RequirementOutcome.MEETS:
            return
        if first.too_few_outages or ranked[0].miss:
            return
        self._runs.listener.stage("It was not confirmed, so the others run on those seeds too.")
        policies, seeds = [each.policy for each in ranked], [*searched, *unseen]
        self._runs.planned = self._runs.done + (len(policies) - 1) * len(unseen)
        await self._runs.make(policies, unseen)
        ranked = self._rank(policies, seeds)
        self._save(closest=self._trials([each.policy for each in ranked], seeds))
        if ranked and not ranked[0].miss:
            await self._try_on_unseen(ranked, seeds, attempt=2)

    async def _try_on_unseen(
        self, ranked: list[Standing], searched: Sequence[int], attempt: int
    ) -> tuple[Confirmation | None, range]:
        """The number of seeds is fixed beforehand: to stop once it looks good would bias it."""
        policies = [each.policy for each in spread(front(ranked), MOST_ON_FRONT)]
        start = self._plan.seed + attempt * UNSEEN
        seeds = range(start, start + self._seeds_to_confirm(policies[0], searched, start))
        what = "the best" if len(policies) == 1 else f"{len(policies)} on the front"
        self._runs.listener.stage(f"Confirming {what} on {counted(len(seeds), 'unseen seed')}.")
        self._runs.planned = self._runs.done + (len(policies) + 1) * len(seeds)
        await self._runs.make([PRESENT, *policies], seeds)
        if not (policies := list(filter(self._is_usable, policies))):
            return None, seeds
        seen = self._outages.on(seeds)
        finalists = [self._finalist(policy, seeds, seen) for policy in policies]
        present = self._finalist(PRESENT, seeds, seen)
        found = Confirmation(start, len(seeds), seen, present, finalists, None)
        if found.best.outcome is RequirementOutcome.UNDECIDED or found.too_few_outages:
            best = tuple(found.best.setting.values())
            found = replace(found, seeds_to_decide=self._seeds_to_decide(best, seeds))
        self._save(confirmations=[*self.answer.confirmations, found])
        return found, seeds

    def _seeds_to_confirm(self, policy: Policy, searched: Sequence[int], start: int) -> int:
        """Enough for the outages, and for the intervals if the policy does as in the search."""
        counts = list(_growing(self._fewest_to_confirm, self._most_to_confirm))
        with_outages = [
            count
            for count in counts
            if outages.shortfall(self._outages.on(range(start, start + count))) <= 1
        ]
        for count in with_outages:
            if self._is_enough(policy, searched, count):
                return count
        if with_outages and self._is_enough(policy, searched, MAX_CONFIRM, cautious=False):
            return with_outages[-1]
        return (with_outages or counts)[0]

    def _seeds_to_decide(self, policy: Policy, seeds: range) -> int | None:
        fewest = len(seeds) * max(outages.shortfall(self._outages.on(seeds)) * 1.25, 1.5)
        if fewest > MAX_CONFIRM:
            return None
        counts = _growing(round_up(fewest), MAX_CONFIRM)
        enough = (n for n in counts if self._is_enough(policy, seeds, n, cautious=False))
        return next(enough, None)

    def _is_enough(
        self, policy: Policy, seeds: Sequence[int], count: int, *, cautious: bool = True
    ) -> bool:
        """Whether the intervals would meet the requirements on `count` new seeds.

        If `cautious`, also where the true mean is worse than that of `seeds` by Student's margin.
        """
        for wanted in self._plan.requirements.values():
            figure = self._evidence.figure(policy, wanted.name, seeds, scored=True)
            half = _forecast(figure, count, count)
            if figure.excess(wanted, half + (figure.error(len(seeds)) if cautious else 0)) >= 0:
                return False
        return True

    def _rank(self, policies: Sequence[Policy], seeds: Sequence[int]) -> list[Standing]:
        standings = (self._standing(each, seeds) for each in filter(self._is_usable, policies))
        return sorted(filter(None, standings))

    def _standing(self, policy: Policy, seeds: Sequence[int]) -> Standing | None:
        """A policy needs room in each requirement for the interval that it will be given."""
        plan, scores, excesses, may_meet = self._plan, [], [], True
        for objective in plan.objectives:
            mean = self._evidence.figure(policy, objective.metric, seeds, scored=True).mean
            if mean is None:
                return None
            scores.append(-mean if objective.maximize else mean)
        for wanted in plan.requirements.values():
            figure = self._evidence.figure(policy, wanted.name, seeds, scored=True)
            half = _forecast(figure, max(self._raced, len(seeds)), self._most_to_confirm)
            excesses.append(figure.excess(wanted, half))
            may_meet &= figure.excess(wanted, half - figure.error(len(seeds))) < 0
        runs = self._evidence.runs(policy, seeds)
        lost = sum(run.metrics.get("file.lost.share") or 0 for run in runs)
        changes = sum(plan.present[key] != value for key, value in plan.setting(policy).items())
        excess = max(excesses, default=0)
        return Standing(max(excess, 0), tuple(scores), lost, excess, changes, policy, may_meet)

    def _is_usable(self, policy: Policy) -> bool:
        return policy not in self._runs.refused and policy not in self._evidence.untrusted

    def _trials(self, policies: Sequence[Policy], seeds: Sequence[int]) -> list[Trial]:
        seen, usable = self._outages.on(seeds), filter(self._is_usable, policies)
        return [trial(self._plan, self._evidence, policy, seeds, seen) for policy in usable]

    def _finalist(self, policy: Policy, seeds: range, seen: dict[str, int]) -> Finalist:
        keys = [*self._plan.changes, *self._plan.setting(policy).items()]
        toml = as_toml(self._present.scenario, keys)
        return finalist(self._plan, self._evidence, policy, seeds, seen, toml)

    def _left_out(self) -> Iterator[LeftOutPolicy]:
        for policy in (PRESENT, *self._tried):
            setting = dict(self._plan.setting(policy))
            if why := self._runs.refused.get(policy):
                yield LeftOutPolicy(setting, why, 0)
            elif (run := self._evidence.untrusted.get(policy)) and run.error:
                yield LeftOutPolicy(setting, f"crashed with {run.error}", 1, run.seed)
            elif run:
                yield LeftOutPolicy(
                    setting, f"broke the invariant {run.violations[0]}", 3, run.seed
                )

    def _save(self, **found: Any) -> None:
        self.answer = replace(
            self.answer,
            left_out=list(self._left_out()),
            late=self._evidence.late,
            runs=self._runs.done,
            **found,
        )
        self._store.save(self.answer)


def _forecast(figure: Figure, seeds: int, confirming: int) -> float:
    """The margin of an interval to come, whose mean is as uncertain as one of `seeds` seeds."""
    return margin(figure.error(seeds), _BAD_SEED_GROWTH * figure.unseen(confirming))


def _growing(first: int, last: int) -> Iterator[int]:
    while first < last:
        yield first
        first = round_up(first * 1.25)
    yield last
