"""The Condor pool: its slots, its order and its outages."""

import pytest
from support import MINUTE
from support.job_runs import one_job, outage, peak, site, soak_jobs

pytestmark = pytest.mark.usefixtures("polled_in_campaign")


async def test_a_free_slot_goes_to_the_highest_priority_and_then_to_the_oldest():
    idle = {"state": "SUBMITTED", "runtime": "1m"}
    priorities = {"first": 1, "low": 1, "high": 9, "high-later": 9}
    jobs = [{"name": name, "priority": p, **idle} for name, p in priorities.items()]
    run = await soak_jobs({"jobs": jobs} | site(1))
    order = [row.id for row in run.rows("job", to="IMPORTING")]
    assert order == ["first", "high", "high-later", "low"]


@pytest.mark.parametrize("target", ["T1_US_BNL", "condor"])
async def test_an_outage_fails_the_runs_in_flight_and_those_that_start_in_it(target):
    jobs = [{"name": at, "at": at, "runtime": "3m"} for at in ("0m", "8m", "12m", "15m")]
    run = await soak_jobs({"jobs": jobs} | site(5) | outage(target, "10m", "5m", "fail"))
    assert [row.id for row in run.rows("job", to="ERROR")] == ["8m", "12m"]
    assert [row.id for row in run.rows("job", to="DONE")] == ["0m", "15m"]
    assert run.sql("SELECT ends / 60000 FROM condor_run ORDER BY id") == [(5,), (10,), (12,), (20,)]


@pytest.mark.parametrize("target", ["T1_US_BNL", "condor"])
async def test_a_hang_pauses_the_runs_in_flight_and_starts_none(target):
    jobs = [{"name": at, "at": at, "runtime": "3m"} for at in ("0m", "5m")]
    run = await soak_jobs({"jobs": jobs} | site(5) | outage(target, "2m", "10m", "hang"))
    assert run.times("job", to="IMPORTING") == [0, 12 * MINUTE]
    assert run.times("job", to="DONE") == [15 * MINUTE, 17 * MINUTE]


async def test_an_outage_of_storage_alone_spares_the_jobs_with_no_input():
    run = await soak_jobs(one_job(inputs=0) | site(1) | {"faults": [{"target": "T1_US_BNL"}]})
    assert run.states["job"] == {"DONE": 1}


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.mostly_campaign
async def test_no_slot_is_lost_or_lent_twice_whatever_goes_wrong(seed):
    compute = {"affects": ["compute"], "duration": "7m"}
    runtime = {"exponential": {"mean": "4m"}}
    source = {
        "seed": seed,
        "sites": [{"name": "T2_A", "slots": 7}, {"name": "T2_B", "slots": 12}],
        "jobs": [
            {"name": "disk", "count": 60, "runtime": runtime},
            {"name": "tape", "count": 30, "runtime": runtime, "inputs": [{"type": "HPSS"}]},
            {"name": "a", "count": 20, "runtime": runtime, "site_whitelist": ["T2_A"]},
        ],
        "faults": [
            {"name": "hang", "target": "T2_A", "at": "5m", "effect": "hang", **compute},
            {"name": "fail", "target": "T2_B", "at": "20m", **compute},
            {"name": "diracx", "target": "diracx", "at": "9m", "duration": "10m"},
        ],
        "actions": [{"at": "3m", "job": f"disk/{n}", "command": "kill"} for n in range(1, 60, 7)],
        "grid": {
            "hpss": {"cache": "8GB", "loss_rate": 0.2, "failure_rate": 0.05},
            "condor": {"hold_rate": 0.1, "vanish_rate": 0.1, "failure_rate": 0.1},
            "wrapper": {
                "pending_requests_rate": 0.2,
                "failures": {"watchdog": 0.1, "output_data": 0.1},
            },
        },
    }
    run = await soak_jobs(source)
    assert (peak(run, "T2_A"), peak(run, "T2_B")) == (7, 12)
    assert run.sql("SELECT sum(busy) FROM condor_site") == [(0,)]
    assert run.sql("SELECT sum(idle) FROM condor_cluster") == [(0,)]
    assert run.sql("SELECT DISTINCT jobs FROM job_tally") == [(0,)]
    jobs = run.states["job"]
    assert run.states["report"] == {
        "Done": jobs["DONE"],
        "Failed": jobs["ERROR"] + jobs["HELD"],
        "Killed": jobs["KILLED"],
    }
