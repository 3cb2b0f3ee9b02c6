"""How numbers, shares, times, plurals and lists are written for people."""

import pytest

from gridfleet.common.formatting import counted, in_points, listed, long_duration, number, percent
from gridfleet.common.units import DAY, YEAR
from gridfleet.scenario.expectations import Expectation


@pytest.mark.parametrize(
    ("share", "text"),
    [
        (0, "0%"),
        (1, "100%"),
        (1 / 3, "33.3%"),
        (0.9996, "99.96%"),
        (1 - 1e-9, "99.9999999%"),
        (1e-9, "0.0000001%"),
        (1.001, "100.1%"),
        (12.5, "1,250%"),
        (None, "-"),
    ],
)
def test_a_share_is_none_or_all_only_if_it_is_exactly_that(share, text):
    assert percent(share) == text


@pytest.mark.parametrize(
    ("expect", "value", "text"),
    [
        ("file.lost.share < 1%", 0.009_999_6, "0.99996%"),
        ("file.lost.share <= 1%", 0.010_004, "1.0004%"),
        ("file.lost.share <= 7%", 7 / 100, "7%"),
        ("file.lost.share > 12.34%", 0.123_44, "12.344%"),
        ("file.lost <= 200", 200.25, "200.2"),
        ("file.latency.p95 < 2h", 7199.7, "1h59m59s700ms"),
        ("file.latency.p95 <= 12d", 12 * 86_400 + 70, "12d1m"),
        ("file.latency.p95 <= 2h", 7200.0002, "2h1ms"),
        ("file.latency.p95 < 2h", 7199.9998, "1h59m59s999ms"),
        ("file.latency.p95 < 2h", 3610, "1h"),
    ],
)
def test_a_value_is_never_rounded_onto_or_across_its_bound(expect, value, text):
    assert Expectation.parse(expect).metric.show(value, ["job.count > 200", expect]) == text


def test_a_number_keeps_its_whole_part_and_has_no_exponent():
    values = [0.000012345, 2.5, 99.96, 999.6, -12_345.6]
    assert [*map(number, values)] == ["0.0000123", "2.5", "100", "1,000", "-12,346"]


def test_a_difference_of_shares_is_in_points():
    assert in_points("2% ± 1%") == "2 ± 1 points"
    assert in_points("2h ± 1h") == "2h ± 1h"


def test_a_long_wait_is_in_years_and_a_bound_stays_exact_for_a_century():
    assert long_duration(4 * YEAR + DAY) == "4 years"
    assert long_duration(4 * YEAR + 1, exact=True) == "1460d1ms"
    assert long_duration(2000 * YEAR, exact=True) == "2,000 years"
    assert long_duration(10**6 * YEAR) == "over 10,000 years"


def test_a_noun_agrees_with_its_count():
    assert counted(1, "input_file") == "1 input file"
    nouns = ["day", "abandoned copy", "stream of work", "crash"]
    assert [counted(0, noun) for noun in nouns] == [
        "0 days",
        "0 abandoned copies",
        "0 streams of work",
        "0 crashes",
    ]


def test_a_list_says_how_many_it_leaves_out():
    texts = [listed("abcde"[:length], most=3) for length in (0, 1, 2, 3, 5)]
    assert texts == ["", "a", "a and b", "a, b and c", "a, b, c and 2 more"]
