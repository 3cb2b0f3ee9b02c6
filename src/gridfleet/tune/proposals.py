"""Asks Optuna which policies to try next. No other module imports it."""

import math
from collections.abc import Collection, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler

from gridfleet.common.rng import key_of
from gridfleet.tune.plan import Policy, TunePlan
from gridfleet.tune.ranking import Standing

AT_RANDOM = 20
"""So many policies are drawn at random before Optuna models the results."""
_ASKS_PER_POLICY = 3
_VERY_FAR = 1e9


def propose(
    plan: TunePlan, standings: Sequence[Standing], tried: Collection[Policy], count: int
) -> list[Policy]:
    """Policies that have not been tried. The same arguments always give the same ones.

    Each call makes a study of its own, since new runs can change the scores of earlier policies.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = key_of(f"tune {plan.seed} after {len(tried)}") % 2**32
    sampler = TPESampler(seed=seed, n_startup_trials=AT_RANDOM, multivariate=True)
    study, space = _study(plan, sampler), _space(plan)
    for each in standings:
        places = {a.key: a.values.index(v) for a, v in zip(plan.axes, each.policy, strict=True)}
        excess = each.excess if math.isfinite(each.excess) else _VERY_FAR
        study.add_trial(
            optuna.trial.create_trial(
                params=places,
                distributions=space,
                values=each.scores,
                constraints={"requirements": excess},
            )
        )
    at_random = _study(plan, RandomSampler(seed))
    new: dict[Policy, None] = {}
    asked = 0
    while len(new) < count:
        # A trial that is never told its result steers the sampler away from its neighbourhood.
        params = (study if asked < _ASKS_PER_POLICY * count else at_random).ask(space).params
        asked += 1
        policy = tuple(axis.values[params[axis.key]] for axis in plan.axes)
        if policy not in tried:
            new[policy] = None
    return list(new)


def _study(plan: TunePlan, sampler: BaseSampler) -> optuna.Study:
    return optuna.create_study(sampler=sampler, directions=["minimize"] * len(plan.objectives))


def _space(plan: TunePlan) -> dict[str, BaseDistribution]:
    """Optuna chooses places in each key's list of values, so it only ever sees round ones."""
    return {
        axis.key: IntDistribution(0, len(axis.values) - 1)
        if axis.ordered
        else CategoricalDistribution(range(len(axis.values)))
        for axis in plan.axes
    }
