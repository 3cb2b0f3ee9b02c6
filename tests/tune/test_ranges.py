"""What `tune --vary` makes of ranges, and how its keys are found in a scenario."""

import tomllib

import pytest

from gridfleet.common.errors import BadInput
from gridfleet.scenario.loader import load_scenario
from gridfleet.sweep.plan import read_axis
from gridfleet.tune.plan import TuneArguments, as_toml, prepare
from gridfleet.tune.ranges import expand


def varied(text, fractional=False):
    return expand(read_axis(f"key={text}"), fractional=fractional)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("3..12", "3 4 5 6 7 8 9 10 11 12"),
        ("20m..12h", "20m 30m 45m 1h 1h30m 2h 3h 4h 5h 6h 8h 10h 12h"),
        ("2 Hours .. 2h51m9s", "2h 2h5m 2h10m 2h15m 2h20m 2h25m 2h30m 2h35m 2h40m 2h45m "
                              "2h50m 2h51m9s"),
        ("50..1000", "50 60 80 100 150 200 300 400 500 600 800 1000"),
        ("0..30%", "0% 2% 4% 6% 8% 10% 12% 14% 16% 18% 20% 22% 24% 26% 28% 30%"),
        ("100MB..3GB", "100MB 150MB 200MB 300MB 400MB 500MB 600MB 800MB 1GB 1500MB 2GB 3GB"),
        ("1..3,unlimited,2", "1 2 3 unlimited"),
        ("fixed,exponential", "fixed exponential"),
        ("../a.csv,b..c.csv", "../a.csv b..c.csv"),
    ],
)  # fmt: skip
def test_a_range_stands_for_its_ends_and_the_round_values_between(text, values):
    assert varied(text).values == tuple(values.split())


def test_whole_ends_of_a_key_that_takes_fractions_have_fractions_between_them():
    arguments = TuneArguments("retry-soak", vary=("retry.transfer.JITTER=0..1",))
    (axis,) = prepare(arguments, ()).plan.axes
    assert axis.values == tuple(f"{n / 20:g}" for n in range(21))


@pytest.mark.parametrize(
    ("text", "ends"),
    [("1h..4h", ("1h", "4h")), ("0s..4h", ("4h",)), ("1d..7d,never", ("1d",)), ("1h,4h", ())],
)
def test_an_edge_is_an_end_of_a_range_that_could_be_moved(text, ends):
    assert varied(text).ends == ends


@pytest.mark.parametrize("text", ["12h..5m", "1h..1h", "5..12h", "1d..never", "1h..", "-1..3"])
def test_a_bad_range_is_refused_by_its_key(text):
    with pytest.raises(BadInput, match=f"--vary key={text}: .*range"):
        varied(text)


def test_the_toml_to_paste_gives_the_scenario_that_set_gives():
    setting = {
        "Retry.Transfer.max-attempts": "7",
        "retry.transfer.cooloff": "5h",  # which the waits then replace
        "retry.transfer.waits": '["1m", "1h"]',
        "daemons.post_job.timeout": "3d",
    }
    plain = load_scenario({"extends": "retry-soak"}).scenario
    pasted = load_scenario(
        {"extends": "retry-soak", **tomllib.loads(as_toml(plain, setting.items()))}
    )
    assert pasted.scenario.retry.transfer.max_attempts == 7
    assert pasted.scenario.retry.transfer.waits == (60_000, 3_600_000)
    assert pasted.scenario.daemons.post_job.timeout == 3 * 86_400_000


def test_an_empty_list_of_waits_leaves_the_cooloff_in_the_toml():
    changes = [("retry.transfer.cooloff", "5h"), ("retry.transfer.waits", "[]")]
    pasted = tomllib.loads(as_toml(load_scenario("demo").scenario, changes))
    assert pasted == {"retry": {"transfer": {"cooloff": "5h", "waits": []}}}


def test_a_key_within_a_list_is_given_with_its_entry():
    scenario = load_scenario("demo").scenario
    text = as_toml(scenario, [("faults.mit-storage.duration", "3h")])
    assert text == '# In the entry faults.mit-storage: duration = "3h"\n'
