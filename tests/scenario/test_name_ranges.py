"""An entry with a range in its name stands for one entry per number."""

import pytest
from support import soak

from gridfleet import BadInput
from gridfleet.scenario.loader import load_scenario
from gridfleet.scenario.workload import size_of

SERIES = {
    "sites": [{"name": "S{08-10}", "slots": 2}],
    "tasks": [
        {
            "name": "t{1-5}",
            "user": "u{1-2}",
            "jobs": 1,
            "destination": "S{08-10}",
            "site_whitelist": ["S{09-10}"],
        }
    ],
}


def test_ranges_are_dealt_out_in_turn_and_listed_whole():
    scenario = load_scenario(SERIES).scenario
    assert scenario.farm == {"S08": 2, "S09": 2, "S10": 2}
    assert [(task.name, task.user, task.destination) for task in scenario.tasks] == [
        ("t1", "u1", "S08"),
        ("t2", "u2", "S09"),
        ("t3", "u1", "S10"),
        ("t4", "u2", "S08"),
        ("t5", "u1", "S09"),
    ]
    assert {task.site_whitelist for task in scenario.tasks} == {("S09", "S10")}


async def test_a_series_is_set_as_a_whole():
    run = await soak(SERIES, {"tasks.t{1-5}.jobs": 3})
    assert run.states["node"] == {"DONE": 15}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": "t", "user": "u{1-2}"}, "tasks.t.user: has a range, so the entry's name needs"),
        ({"name": "t{2-1}"}, "one range, rising"),
        ({"name": "t{1-2}{1-2}"}, "one range, rising"),
        ({"name": "t{1-999999999}"}, "up to 20,000 numbers"),
    ],
)
def test_a_range_that_makes_no_series_is_refused(entry, message):
    with pytest.raises(BadInput, match=message):
        load_scenario({"tasks": [entry]})


def test_cms_day_has_the_size_of_a_day_of_cms():
    scenario = load_scenario("cms-day").scenario
    assert (len(scenario.farm), sum(scenario.farm.values())) == (100, 200_000)
    assert len({task.user for task in scenario.tasks}) == 500
    delivering = sum(size_of(scenario, entry) for entry in (*scenario.requests, *scenario.tasks))
    assert delivering == 600_000
    assert delivering + size_of(scenario, scenario.jobs[0]) == 960_000
