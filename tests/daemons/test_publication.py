"""DBSPublisher: blocks by size and by age, and what happens when DBS refuses them."""

from collections import Counter

import pytest
from support import HOUR, MINUTE, soak


def done(count, **keys):
    return {"name": "t", "count": count, "state": "DONE", **keys}


async def test_full_blocks_go_at_once_and_the_rest_six_hours_later():
    run = await soak({"transfers": [done(250)]})
    assert Counter(run.times("publication", to="PUBLISHED")) == {0: 200, 6 * HOUR: 50}


async def test_the_age_counts_from_the_first_ready_file_and_then_from_the_last_publication():
    run = await soak({"transfers": [done(3, at="1h", rate="1/5h")]})
    assert run.times("publication", to="PUBLISHED") == [7 * HOUR, 7 * HOUR, 13 * HOUR]


async def test_each_dataset_fills_its_own_blocks():
    run = await soak({"transfers": [done(60), done(60) | {"name": "other"}]})
    assert set(run.times("publication", to="PUBLISHED")) == {6 * HOUR}


@pytest.mark.parametrize(
    "work",
    [{"tasks": [{"jobs": 3}]}, {"transfers": [{"count": 3}]}, {"requests": [{"events": 100}]}],
)
async def test_a_dataset_can_be_flushed_when_its_task_ends(work):
    run = await soak(work, {"daemons.dbs_publisher.flush_when_task_ends": True})
    assert run.metrics["publication.latency.max"] < HOUR


async def test_files_that_are_not_to_be_published_are_not():
    run = await soak({"tasks": [{"jobs": 2, "publish": False}], "transfers": [{"publish": False}]})
    assert (run.states["transfer"], run.states["publication"]) == ({"DONE": 3}, {})


async def test_a_block_that_always_fails_is_tried_four_times_ten_minutes_apart():
    run = await soak({"transfers": [done(100)]}, {"grid.dbs.failure_rate": 1})
    assert run.times("publication", "t/1", "ACQUIRED") == [0, 600, 1200, 1800]
    assert run.reasons("publication", "FAILED") == {"DBS is unavailable": 100}


@pytest.mark.parametrize(("effect", "attempts"), [("fail", 3), ("hang", 1)])
async def test_an_outage_of_dbs_costs_attempts_unless_it_hangs(effect, attempts):
    fault = {"target": "dbs", "duration": "15m", "effect": effect}
    run = await soak({"transfers": [done(100)], "faults": [fault]})
    last = run.rows("publication", "t/1")[-1]
    assert (last.to_state, last.time, last.attempt) == ("PUBLISHED", 20 * MINUTE, attempts)


@pytest.mark.parametrize("state", ["NEW", "ACQUIRED", "RETRY", "PUBLISHED"])
async def test_a_publication_can_start_in_a_later_state(state):
    run = await soak({"transfers": [done(1, publication=state)]})
    assert run.path("publication", "t")[0] == state
    assert run.states["publication"] == {"PUBLISHED": 1}
    assert run.summary.violations == []
