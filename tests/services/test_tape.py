"""Staging from HPSS: drives, the finite cache, and requests that fail or are lost."""

import pytest
from support import MINUTE
from support.job_runs import one_job, outage, site, soak_jobs

pytestmark = pytest.mark.usefixtures("polled_in_campaign")

FILE = {"type": "HPSS", "size": "15GB"}
RECALL = 4 * MINUTE  # 3 minutes to mount, and 15 GB at 250 MB/s
STAGED = ["NULL", "REQUESTED", "STAGING", "READY"]


async def test_only_tape_input_is_staged_and_the_job_takes_no_slot_meanwhile():
    run = await soak_jobs(one_job(inputs=[FILE, {"type": "DCACHE"}]))
    assert run.path("input_file", "j/in1") == [*STAGED, "IMPORTING", "DONE"]
    assert run.path("input_file", "j/in2") == ["NULL", "IMPORTING", "DONE"]
    assert run.times("job", "j", "SUBMITTED") == [RECALL]
    assert run.sql("SELECT started / 1000 FROM condor_run") == [(RECALL,)]


async def test_recalls_queue_for_the_drives_and_a_job_waits_for_its_last_file():
    run = await soak_jobs(one_job(inputs=[FILE] * 5), {"grid.hpss.drives": 2})
    assert run.times("input_file", to="READY") == [n * RECALL for n in (1, 1, 2, 2, 3)]
    assert run.times("job", "j", "SUBMITTED") == [3 * RECALL]


async def test_jobs_that_read_one_file_share_one_recall():
    run = await soak_jobs(
        one_job(count=3, inputs=[FILE | {"path": "/raw/a"}]), {"grid.hpss.drives": 1}
    )
    assert run.times("job", to="SUBMITTED") == [RECALL] * 3
    assert run.sql("SELECT count(*) FROM hpss_recall") == [(1,)]


@pytest.mark.parametrize(("cache", "missed"), [("15GB", True), ("30GB", False)])
async def test_a_file_evicted_while_its_job_is_idle_is_a_miss_and_is_staged_again(cache, missed):
    jobs = [
        {"name": "hog", "state": "RUNNING", "runtime": "15m"},
        {"name": "early", "inputs": [FILE], "runtime": "1m"},
        {"name": "late", "inputs": [FILE], "runtime": "1m", "at": "5m"},
    ]
    source = {"jobs": [*jobs, jobs[0] | {"name": "hog2"}]} | site(2)
    run = await soak_jobs(source, {"grid.hpss.cache": cache, "daemons.submitd.q_full": 100})
    again = ["MISS", *STAGED] if missed else []
    assert run.path("input_file", "early/in1") == [*STAGED, *again, "IMPORTING", "DONE"]
    assert [row.id for row in run.rows("job", to="RETRY")] == ["early"] * missed
    assert run.states["job"] == {"DONE": 4}


@pytest.mark.parametrize("max_tries", [0, 2, 5])
async def test_max_tries_limits_the_restages_whatever_the_limit_on_reschedules(max_tries):
    run = await soak_jobs(
        one_job(inputs=[FILE] * 2, max_tries=max_tries), {"grid.hpss.cache": "20GB"}
    )
    assert len(run.rows("job", to="RETRY")) == max_tries
    assert len(run.rows("input_file", to="MISS")) == max_tries + 1
    assert run.rows("job")[-1].reason.startswith("HPSS retry (30)")
    assert run.states["report"] == {"Failed": 1}


async def test_a_lost_request_is_made_again_up_to_the_limit():
    settings = {"grid.hpss.loss_rate": 1, "daemons.submitd.max_stage_requests": 2}
    run = await soak_jobs(one_job(inputs=[FILE]), settings)
    assert run.path("input_file", "j/in1") == ["NULL", *["REQUESTED", "UNKNOWN"] * 2, "ERROR"]
    assert run.reasons("job", "ERROR") == {"pre-staging (20): HPSS lost every request": 1}


async def test_only_jobs_that_lose_every_request_fail():
    run = await soak_jobs(
        one_job(count=400, inputs=[FILE]) | site(1000),
        {"grid.hpss.loss_rate": 0.5, "grid.hpss.drives": 400},
    )
    assert run.states["job"]["ERROR"] == pytest.approx(400 / 2**3, abs=20)  # 3 sigma
    assert run.states["job"]["ERROR"] + run.states["job"]["DONE"] == 400


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"grid": {"hpss": {"failure_rate": 1}}}, "tape read error"),
        ({"grid": {"hpss": {"cache": "1GB"}}}, "the file is larger than the cache"),
        (outage("hpss", "2m", "1h", "fail"), "outage of hpss"),
    ],
)
async def test_a_failed_recall_fails_the_file_and_its_job(change, reason):
    run = await soak_jobs(one_job(inputs=[FILE]) | change)
    assert run.path("input_file", "j/in1") == [*STAGED[:3], "ERROR"]
    assert run.reasons("job", "ERROR") == {f"pre-staging (20): {reason}": 1}
    assert run.path("report", "j") == ["Received", "Failed"]


async def test_a_recall_stands_still_while_hpss_hangs():
    run = await soak_jobs(one_job(inputs=[FILE]) | outage("hpss", "2m", "10m", "hang"))
    assert run.times("input_file", to="READY") == [RECALL + 10 * MINUTE]
