"""A tuning's answer, as it is stored, printed and plotted."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path

from gridfleet.scenario.expectations import Expectation
from gridfleet.sweep.aggregate import Change, Difference, RunResult, difference
from gridfleet.sweep.intervals import Estimate
from gridfleet.tune import outages
from gridfleet.tune.evidence import Evidence, is_latency
from gridfleet.tune.plan import PRESENT, Policy, TunePlan


class RequirementOutcome(StrEnum):
    """Of one requirement, or of all of them."""

    MEETS = "meets"
    """The whole interval does, and there were enough outages."""
    UNDECIDED = "undecided"
    MISSES = "misses"
    """The whole interval does."""


@dataclass(frozen=True)
class Trial:
    """A policy, and its figures on some seeds."""

    setting: dict[str, str]
    seeds: int
    metrics: dict[str, Estimate]
    with_losses: dict[str, Estimate]
    """Each latency again, with what was lost counted as late."""
    requirements: dict[str, RequirementOutcome]

    @property
    def outcome(self) -> RequirementOutcome:
        return max(
            self.requirements.values(),
            key=list(RequirementOutcome).index,
            default=RequirementOutcome.MEETS,
        )

    def score(self, name: str) -> Estimate:
        """What it is judged by."""
        return self.with_losses.get(name, self.metrics[name])


@dataclass(frozen=True)
class Finalist(Trial):
    """A policy on the seeds of the confirmation."""

    differences: dict[str, Difference]
    """From the present policy's scores, seed by seed."""
    seeds_beyond: dict[str, int]
    """For each requirement, and each of the scenario's expectations, the seeds that missed it."""
    unfinished: int
    """The seeds on which it left work."""
    notices: list[str]
    """Of its runs, each once."""
    toml: str
    first_run: RunResult | None
    """On the confirmation's first seed, which is the one to replay."""


@dataclass(frozen=True)
class Confirmation:
    first_seed: int
    seeds: int
    outages: dict[str, int]
    """By fault, of those that are drawn by chance."""
    present: Finalist
    front: list[Finalist]
    """In the order of the first objective, as the search saw it. With one objective, one."""
    seeds_to_decide: int | None
    """About how many it would take, if these were too few and more may help."""

    @property
    def best(self) -> Finalist:
        """If none meets the requirements, the nearest."""
        return next(
            (each for each in self.front if each.outcome is RequirementOutcome.MEETS), self.front[0]
        )

    @property
    def too_few_outages(self) -> bool:
        return outages.shortfall(self.outages) > 1

    def confirms(self, policy: Finalist) -> bool:
        has_runs = policy.first_run is not None
        return has_runs and policy.outcome is RequirementOutcome.MEETS and not self.too_few_outages


@dataclass(frozen=True)
class LeftOutPolicy:
    setting: dict[str, str]
    why: str
    exit_status: int
    """1 for a crash, 3 for a broken invariant, and 0 if the scenario refused its values."""
    seed: int | None = None


@dataclass(frozen=True)
class Answer:
    plan: TunePlan
    engine: str
    seeds: int = 0
    """How many every policy met."""
    trials: list[Trial] = field(default_factory=list)
    """Every policy that was tried, in order, on those seeds."""
    present: Trial | None = None
    """On the same seeds."""
    closest: list[Trial] = field(default_factory=list)
    """The policies that got the most seeds, the best first, on all of those."""
    left_out: list[LeftOutPolicy] = field(default_factory=list)
    late: dict[str, float] = field(default_factory=dict)
    """For each latency, the fewest seconds that a lost item counts as."""
    confirmations: list[Confirmation] = field(default_factory=list)
    """A second follows one that failed, if another policy promises better."""
    runs: int = 0
    notices: list[str] = field(default_factory=list)
    finished: bool = False

    @property
    def confirmation(self) -> Confirmation | None:
        return self.confirmations[-1] if self.finished and self.confirmations else None

    @property
    def is_confirmed(self) -> bool:
        """Whether the best policy met the requirements on unseen seeds, with enough outages."""
        last = self.confirmation
        return bool(last and last.confirms(last.best))

    @property
    def recommended(self) -> Finalist | None:
        """The present policy, if it is confirmed and the best is no clear gain; else the best."""
        if not (last := self.confirmation):
            return None
        aim = self.plan.objectives[0]
        gain = Change.HIGHER if aim.maximize else Change.LOWER
        is_gain = self.is_confirmed and last.best.differences[aim.metric].change is gain
        if last.confirms(last.present) and not is_gain:
            return last.present
        return last.best if self.is_confirmed else None

    @property
    def exit_status(self) -> int:
        if troubles := {each.exit_status for each in self.left_out} - {0}:
            return min(troubles)
        if not self.finished:
            return 4
        return (
            0
            if self.confirmation and self.confirmation.best.outcome is RequirementOutcome.MEETS
            else 3
        )


def outcome_of(
    wanted: Expectation, found: Estimate, *, enough_outages: bool = True
) -> RequirementOutcome:
    if found.low is None or found.high is None:
        return RequirementOutcome.UNDECIDED
    ends = wanted.met_by(found.low), wanted.met_by(found.high)
    if all(ends) and enough_outages:
        return RequirementOutcome.MEETS
    return RequirementOutcome.UNDECIDED if any(ends) else RequirementOutcome.MISSES


def trial(
    plan: TunePlan, evidence: Evidence, policy: Policy, seeds: Sequence[int], seen: dict[str, int]
) -> Trial:
    """`seen` are the outages of those seeds."""

    def interval(name: str, *, scored: bool) -> Estimate:
        return evidence.figure(policy, name, seeds, scored=scored).interval(name)

    enough = outages.shortfall(seen) <= 1
    return Trial(
        setting=dict(plan.setting(policy)),
        seeds=len(seeds),
        metrics={name: interval(name, scored=False) for name in plan.metrics},
        with_losses={n: interval(n, scored=True) for n in plan.metrics if is_latency(n)},
        requirements={
            text: outcome_of(wanted, interval(wanted.name, scored=True), enough_outages=enough)
            for text, wanted in plan.requirements.items()
        },
    )


def finalist(
    plan: TunePlan,
    evidence: Evidence,
    policy: Policy,
    seeds: Sequence[int],
    seen: dict[str, int],
    toml: str,
) -> Finalist:
    def scores(of: Policy, name: str) -> dict[int, float]:
        return evidence.values(of, name, seeds, scored=True)

    runs = evidence.runs(policy, seeds)
    expected = runs[0].expectations if runs else {}
    beyond = {text: sum(not run.expectations[text] for run in runs) for text in expected}
    for text, wanted in plan.requirements.items():
        beyond[text] = sum(not wanted.met_by(each) for each in scores(policy, wanted.name).values())
    return Finalist(
        **vars(trial(plan, evidence, policy, seeds, seen)),
        differences={n: difference(scores(policy, n), scores(PRESENT, n)) for n in plan.metrics},
        seeds_beyond=beyond,
        unfinished=sum(run.unfinished for run in runs),
        notices=list(dict.fromkeys(notice for run in runs for notice in run.notices)),
        toml=toml,
        first_run=next(iter(evidence.runs(policy, seeds[:1])), None),
    )


def round_up(seeds: float) -> int:
    """To two figures."""
    step: int = 10 ** max(int(math.log10(seeds)) - 1, 0)
    return math.ceil(seeds / step) * step


def as_json(answer: Answer, path: Path, remarks: Sequence[str]) -> dict[str, object]:
    """Times are in seconds, and shares run from 0 to 1."""
    plan, last, advised = answer.plan, answer.confirmation, answer.recommended

    def described(each: Trial) -> dict[str, object]:
        return asdict(each) | {"verdict": each.outcome}

    def confirmed(each: Finalist, of: Confirmation) -> dict[str, object]:
        found = {key: value for key, value in described(each).items() if key != "first_run"}
        command = plan.command(each.setting, of.first_seed)
        return found | {"command": command, "digest": each.first_run and each.first_run.digest}

    return {
        "db": str(path),
        "scenario": plan.name,
        "engine": answer.engine,
        "vary": {axis.key: axis.values for axis in plan.axes},
        "minimize": [each.metric for each in plan.objectives if not each.maximize],
        "maximize": [each.metric for each in plan.objectives if each.maximize],
        "require": list(plan.requirements),
        "finished": answer.finished,
        "recommended": advised and ("best" if advised.setting else "present"),
        "best": last and confirmed(last.best, last) | {"at_edge": at_edge(answer, last.best)},
        "present": last and confirmed(last.present, last) | {"values": plan.present},
        "front": [confirmed(each, last) for each in last.front] if last else [],
        "confirmation": last
        and {
            "first_seed": last.first_seed,
            "seeds": last.seeds,
            "outages": sum(last.outages.values()) if last.outages else None,
            "too_few_outages": last.too_few_outages,
            "seeds_to_decide": last.seeds_to_decide,
            "attempt": len(answer.confirmations),
        },
        "first_seed": plan.seed,
        "seeds": answer.seeds,
        "lost_counts_as_at_least": answer.late,
        "trials": list(map(described, answer.trials)),
        "closest": list(map(described, answer.closest)),
        "left_out": list(map(asdict, answer.left_out)),
        "runs": answer.runs,
        "remarks": remarks,
        "exit_status": answer.exit_status,
    }


def at_edge(answer: Answer, policy: Trial) -> list[str]:
    """The keys whose value is an end of their range, unless another value did just as well."""
    ends = [axis.key for axis in answer.plan.axes if policy.setting[axis.key] in axis.ends]
    return [key for key in ends if not equal_values(answer, policy, key)]


def equal_values(answer: Answer, policy: Trial, key: str) -> list[str]:
    """Other values of one key with which the policy had the same figures in the search."""
    own = next((each for each in answer.closest if each.setting == policy.setting), None)
    return [
        each.setting[key]
        for each in answer.closest
        if own and each is not own and each.metrics == own.metrics
        if each.setting | {key: own.setting[key]} == own.setting
    ]
