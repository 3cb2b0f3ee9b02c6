"""Queue shares and queue scaling, against their formulas."""

import math
from collections import Counter

import pytest
from support import MINUTE
from support.job_runs import one_job, site, soak_jobs

from gridfleet.core.queue_shares import allot, queue_target

IN_A_SLOT = ("IMPORTING", "RUNNING", "EXPORTING")


def jobs_at(run, time, states):
    """The jobs in these states, counted by the name of their entry."""
    latest = {row.id: row.to_state for row in run.rows("job") if row.time <= time}
    return Counter(id.partition("/")[0] for id, state in latest.items() if state in states)


@pytest.mark.parametrize(("running", "target"), [(0, 800), (500, 179), (1000, 40), (1200, 40)])
def test_the_target_decays_from_q_empty_to_q_full(running, target):
    assert queue_target(1000, running, 80, 4) == target


def test_the_smallest_farm_still_takes_a_job():
    assert queue_target(1, 1, 80, 4) == 1


@pytest.mark.parametrize("running", [0, 50, 100, 150, 200])
async def test_submitd_lets_out_as_many_jobs_as_the_curve_says(running):
    tape = {"name": "new", "count": 200, "inputs": [{"type": "HPSS"}]}
    old = {"name": "old", "count": running, "state": "RUNNING"}
    source = {"until": "2m", "jobs": [old, tape]} | site(200)
    run = await soak_jobs(source, finished=False, polled=False)
    expected = 200 * 0.8 * math.exp(math.log(4 / 80) * running / 200)
    assert run.states["job"]["STAGING"] == pytest.approx(expected + 0.5, abs=0.501)


@pytest.mark.parametrize(
    ("backlog", "active", "granted"),
    [
        ({"a": 99, "b": 99}, {}, {"a": 10, "b": 30}),
        ({"a": 99, "b": 5}, {}, {"a": 35, "b": 5}),
        ({"a": 99, "b": 99}, {"a": 20}, {"b": 40}),
        ({"a": 3}, {"b": 50}, {"a": 3}),
    ],
)
def test_places_go_to_the_queues_that_are_below_their_share(backlog, active, granted):
    assert allot(40, backlog, active, {"a": 1, "b": 3}) == granted


@pytest.mark.campaign
async def test_busy_queues_share_the_farm_in_proportion_to_their_priorities():
    priorities = {"low": 1, "mid": 3, "high": 6}
    runtime = {"uniform": {"min": "20m", "max": "60m"}}
    source = site(100) | {
        "until": "2h",
        "queues": [{"name": name, "priority": p} for name, p in priorities.items()],
        "jobs": [{"name": q, "queue": q, "count": 300, "runtime": runtime} for q in priorities],
    }
    run = await soak_jobs(source, finished=False)
    running = sum((jobs_at(run, m * MINUTE, IN_A_SLOT) for m in range(30, 120, 10)), Counter())
    shares = {queue: count / running.total() for queue, count in running.items()}
    assert shares == pytest.approx({q: p / 10 for q, p in priorities.items()}, abs=0.02)


async def test_a_queue_with_no_rival_gets_the_whole_farm():
    queues = {"queues": [{"name": "low", "priority": 1}, {"name": "high", "priority": 9}]}
    run = await soak_jobs(one_job(count=20, queue="low", runtime="15m") | site(10) | queues)
    assert jobs_at(run, 10 * MINUTE, IN_A_SLOT) == {"j": 10}


async def test_jobs_that_wait_for_a_full_site_do_not_hold_back_the_others():
    source = {
        "sites": [{"name": "T2_A", "slots": 1}, {"name": "T2_B", "slots": 1}],
        "jobs": [
            {"name": "a", "count": 5, "runtime": "2m", "site_whitelist": ["T2_A"]},
            {"name": "b", "runtime": "2m", "site_whitelist": ["T2_B"]},
        ],
    }
    assert (await soak_jobs(source)).times("job", "b", "IMPORTING") == [0]
