"""The intervals and scores by which `tune` judges, on results that are written out here."""

import math
import random

import pytest

from gridfleet.scenario.expectations import Expectation
from gridfleet.sweep.aggregate import RunResult
from gridfleet.tune.answer import RequirementOutcome, outcome_of
from gridfleet.tune.evidence import Evidence, latency_with_losses, metrics_to_measure
from gridfleet.tune.outages import shortfall
from gridfleet.tune.ranking import Standing, contenders, front

LOST = "file.lost.share"


def evidence(outages_per_seed=None, **losses):
    """Each policy's lost share, seed by seed, of 1,000 files."""
    found = Evidence([LOST])
    found.outages_per_seed = outages_per_seed
    for policy, shares in losses.items():
        for seed, share in enumerate(shares):
            found.add((policy,), RunResult(seed, 0, metrics={LOST: share, "file.measured": 1000}))
    return found


def interval(found, policy, seeds):
    return found.figure((policy,), LOST, range(seeds), scored=True).interval(LOST)


def rule_of_none(trials):
    return 1 - 0.025 ** (1 / trials)


@pytest.mark.parametrize(
    ("outages_per_seed", "weak", "bad_seed"),
    [
        (5, [0.01, 0.21], 0.2),  # what outages did to a weaker policy
        (5, [0, 0], 1 / 5),  # one outage's share of a seed's files
        (0.1, [0, 0], 1),  # a whole seed
        (None, [0.3, 0.3], 1 / 1000),  # the same outages on every seed, so one file
    ],
)
def test_seeds_that_all_lose_nothing_leave_room_for_a_bad_one(outages_per_seed, weak, bad_seed):
    found = interval(evidence(outages_per_seed, weak=weak, safe=[0] * 50), "safe", 50)
    assert (found.mean, found.low) == (0, 0)
    assert found.high == pytest.approx(bad_seed * rule_of_none(50))


@pytest.mark.parametrize(("events", "limit"), [(1, 5.572), (5, 11.668), (20, 30.888)])
def test_a_few_bad_seeds_give_poissons_upper_limit(events, limit):
    seeds = 1000
    found = interval(evidence(5, rare=[0.1] * events + [0] * (seeds - events)), "rare", seeds)
    assert found.high == pytest.approx(0.1 * limit / seeds, rel=0.015)


def test_the_interval_covers_a_rare_heavy_loss_that_students_misses():
    """Outages of exponential length, of which a policy loses the part beyond four means."""
    rng, seeds, each, trials = random.Random(1), 20, 5, 80
    truth = each * math.exp(-4) / 100
    below = with_no_loss = 0
    for _ in range(trials):
        lengths = [[rng.expovariate(1) for _ in range(each)] for _ in range(seeds)]
        weak = [sum(seed) / 100 for seed in lengths]
        strong = [sum(max(length - 4, 0) for length in seed) / 100 for seed in lengths]
        below += interval(evidence(each, weak=weak, strong=strong), "strong", seeds).high < truth
        with_no_loss += not any(strong)
    assert with_no_loss > 0.1 * trials  # where Student's interval is the single point 0
    assert below <= 0.025 * trials


@pytest.mark.parametrize(
    ("bound", "enough", "outcome"),
    [
        ("< 9%", True, RequirementOutcome.MEETS),
        ("< 9%", False, RequirementOutcome.UNDECIDED),
        ("< 5.01%", True, RequirementOutcome.UNDECIDED),  # which the mean meets
        ("< 1%", False, RequirementOutcome.MISSES),
        ("> 1%", True, RequirementOutcome.MEETS),
    ],
)
def test_a_requirement_is_met_only_by_its_whole_interval(bound, enough, outcome):
    found = interval(evidence(5, policy=[0.04, 0.06] * 10), "policy", 20)
    assert outcome_of(Expectation.parse(LOST + bound), found, enough_outages=enough) is outcome


@pytest.mark.parametrize(
    ("seen", "enough"),
    [({}, True), ({"a": 99}, False), ({"a": 90, "b": 10}, True), ({"a": 900, "b": 9}, False)],
)
def test_it_takes_a_hundred_outages_and_ten_of_each_fault(seen, enough):
    assert (shortfall(seen) <= 1) == enough


@pytest.mark.parametrize(
    ("statistic", "lost", "expected"),
    [
        ("mean", 0, 50),
        ("mean", 0.1, 0.9 * 50 + 0.1 * 1000),
        ("total", 0.1, 50 + 20 * 1000),
        ("median", 0.2, 62.5),  # 50 of all 100 are 62.5% of the 80 that arrived
        ("p95", 0.02, 97.5),  # 96.9, rounded up to a percentile that was measured
        ("p95", 0.06, 1000),
        ("max", 0.01, 1000),
    ],
)
def test_a_lost_file_counts_as_late(statistic, lost, expected):
    """The latencies of the files that arrived are spread evenly from 0 to 100."""
    name = f"file.latency.{statistic}"
    metrics = {
        each: float(each.partition("latency.p")[2] or 50) for each in metrics_to_measure([name])
    }
    metrics |= {LOST: lost, "file.measured": 200}
    found = latency_with_losses(name, RunResult(1, 0, metrics=metrics), late=1000)
    assert found == pytest.approx(expected)


def standing(name, *scores, excess=-0.1):
    return Standing(max(excess, 0), scores, 0, excess, 0, (name,))


def names(standings):
    return "".join(each.policy[0] for each in standings)


def test_the_front_holds_those_that_meet_the_requirements_and_are_not_beaten():
    policies = [standing("a", 1, 9), standing("b", 5, 5), standing("c", 6, 5), standing("d", 9, 1)]
    assert names(front([standing("x", 0, 0, excess=0.1), *policies])) == "abd"


def test_more_seeds_go_to_the_best_and_to_the_safest():
    near_the_bound = [standing(name, score) for score, name in enumerate("abcdefgh")]
    chosen = names(contenders([*near_the_bound, standing("z", 99, excess=-0.9)], 4))
    assert chosen[:3] == "abz"


def test_more_seeds_go_to_a_better_policy_that_may_yet_meet_the_bound():
    meeting = [standing(name, score) for score, name in enumerate("abcdefgh", 10)]
    hopeless, no_better = standing("x", 1, excess=0.01), standing("y", 99, excess=0.02)
    near = standing("z", 0, excess=0.05)
    missing = [hopeless, *(each._replace(may_meet=True) for each in (no_better, near))]
    assert set(names(contenders([*meeting, *missing], 4))) & set("xyz") == {"z"}
