"""Units, keyed draws and distributions: the values that everything else is computed from."""

import math
import random
import statistics
from collections import Counter
from fractions import Fraction

import pytest

from gridfleet.common.distributions import Distribution
from gridfleet.common.rng import KeyedRng, child_key, key_of
from gridfleet.common.states import MACHINES, STATES
from gridfleet.common.units import (
    HOUR,
    parse_duration,
    parse_rate,
    parse_size,
    spell_duration,
    spell_size,
)

RNGS = [KeyedRng(1, child_key(key_of("thing"), n), 1) for n in range(10_000)]


@pytest.mark.parametrize("text", ["2h", "2 hours", " 2H ", "120m", "1h 60min", "2.0 Hrs", "7200s"])
def test_a_duration_is_read_however_it_is_written(text):
    assert parse_duration(text) == 7_200_000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (7200, "no unit"),
        ("2 parsecs", "unknown unit"),
        ("-2h", "negative"),
        ("1,5h", "not a duration"),
        ("0.1ms", "smallest"),
        ("101y", "limit"),
    ],
)
def test_a_bad_duration_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_duration(text)


def test_sizes_and_rates_are_exact():
    assert (parse_size("1.5 GB"), parse_size("1KiB")) == (1_500_000_000, 1024)
    assert parse_rate("200/h") == parse_rate("4800 per day") == Fraction(1, 18_000)


def test_what_is_spelled_reads_back_the_same():
    rng = random.Random(1)
    for value in (rng.randrange(10 ** rng.randrange(1, 7)) * 10**n for n in [0, 3, 6] * 100):
        assert parse_duration(spell_duration(value)) == value
        assert parse_size(spell_size(value)) == value


def test_draws_are_uniform():
    tenths = Counter(int(rng.uniform("x") * 10) for rng in RNGS)
    chi_squared = sum((count - 1000) ** 2 / 1000 for count in tenths.values())
    assert len(tenths) == 10 and chi_squared < 27.9  # 9 degrees of freedom, p = 0.001


@pytest.mark.parametrize(("seed", "attempt", "purpose"), [(2, 1, "x"), (1, 2, "x"), (1, 1, "y")])
def test_draws_are_independent_between_seeds_attempts_and_purposes(seed, attempt, purpose):
    others = [KeyedRng(seed, rng.key, attempt).uniform(purpose) for rng in RNGS]
    correlation = statistics.correlation([rng.uniform("x") for rng in RNGS], others)
    assert abs(correlation) < 4 / math.sqrt(len(RNGS))


@pytest.mark.parametrize(
    ("table", "median", "mean"),
    [
        ({"lognormal": {"median": "2h", "sigma": 0.5}}, 2, 2 * math.exp(0.125)),
        ({"exponential": {"mean": "2h"}}, 2 * math.log(2), 2),
        ({"uniform": {"min": "1h", "max": "5h"}}, 3, 3),
        ("2h", 2, 2),
    ],
)
def test_a_distribution_has_its_median_and_mean(table, median, mean):
    distribution = Distribution.model_validate(table)
    hours = [distribution.draw(rng, "x") / HOUR for rng in RNGS]
    assert statistics.median(hours) == pytest.approx(median, rel=0.06)
    assert statistics.mean(hours) == pytest.approx(mean, rel=0.04)
    assert Distribution.model_validate_json(distribution.model_dump_json()) == distribution


def test_no_two_states_share_a_number():
    assert len(STATES) == sum(len(machine.states.__members__) for machine in MACHINES.values())
