"""CRAB: a node's attempts, and each of PostJob's exits."""

import pytest
from support import HOUR, MINUTE, soak


def task(**keys):
    return {"tasks": [{"name": "a", "jobs": 1, "destination": "DST", **keys}]}


def exits(run):
    return [row.reason for row in run.rows("node") if row.reason]


async def test_a_good_node_exits_0_and_only_then_is_its_output_published():
    run = await soak(task(outputs_per_job=2))
    assert run.path("node", "a/1") == ["UNSUBMITTED", "RUNNING", "TRANSFERRING", "DONE"]
    assert exits(run) == ["exit 0"]
    assert {row.actor for row in run.rows("transfer", to="NEW")} == {"job_wrapper"}
    assert run.times("publication", to="NEW") == run.times("node", to="DONE") * 2


@pytest.mark.parametrize("code", [8021, 8021 & 255, 50115, 1, 137, 60307])
async def test_a_recoverable_exit_code_gives_three_attempts(code):
    run = await soak(task(failure_rate=1, exit_codes={code: 1}))
    assert exits(run) == [f"exit {status}: exit code {code}" for status in (1, 1, 2)]
    assert run.states["job"] == {"ERROR": 3}


@pytest.mark.parametrize("code", [50660, 50664, 8001, 42])
async def test_any_other_exit_code_is_fatal_at_once(code):
    run = await soak(task(failure_rate=1, exit_codes={code: 1}))
    assert exits(run) == [f"exit 2: exit code {code}"]


async def test_a_fatal_code_overrides_a_recoverable_one():
    changes = {"daemons.post_job.fatal_exit_codes": [8021]}
    run = await soak(task(failure_rate=1, exit_codes={8021: 1}), changes)
    assert exits(run) == ["exit 2: exit code 8021"]


async def test_prejob_waits_a_minute_more_before_each_retry():
    run = await soak(task(failure_rate=1))
    cooled, started = run.times("node", to="COOLOFF"), run.times("node", to="RUNNING")[1:]
    assert [b - a for a, b in zip(cooled, started, strict=True)] == [MINUTE, 2 * MINUTE]


async def test_prejob_can_delay_and_space_out_first_attempts():
    run = await soak(task(jobs=3, release_every="10m"), {"daemons.dagman.prejob_delay": "5m"})
    assert run.times("node", to="RUNNING") == [15 * MINUTE, 25 * MINUTE, 35 * MINUTE]


async def test_the_next_attempt_avoids_the_site_that_failed():
    sites = [{"name": "DST"}, {"name": "BAD", "failure_rate": 1}]
    run = await soak(task(jobs=40) | {"sites": sites})
    assert run.states["node"] == {"DONE": 40}
    assert set(run.summary.attempts["node"]) == {"1", "2"}


async def test_a_failed_transfer_reruns_the_job_and_wastes_its_core_hours():
    changes = {"grid.fts.failure_rate": 1, "grid.fts.errors": {"boom": 1}}
    run = await soak(task(runtime="58m", cores=4), changes)
    assert exits(run) == [f"exit {status}: transfer failed: boom" for status in (1, 1, 2)]
    assert (run.states["job"], run.states["publication"]) == ({"DONE": 3}, {})
    assert run.metrics["job.wasted_core_hours"] == run.metrics["job.core_hours"] == 3 * 4


@pytest.mark.parametrize(
    "changes",
    [
        {"grid.fts.errors": {"Disk quota exceeded": 1}},
        {"grid.fts.errors": {"Connection refused": 1}},
        {"daemons.post_job.retry_on_transfer_failure": False},
    ],
)
async def test_a_permanent_transfer_error_fails_the_node(changes):
    run = await soak(task(), changes | {"grid.fts.failure_rate": 1})
    assert (run.states["node"], run.states["job"]) == ({"FAILED": 1}, {"DONE": 1})


async def test_after_the_monitors_timeout_the_node_is_retried_and_the_transfer_is_not():
    fault = {"target": "DST", "duration": "8h", "effect": "hang"}
    run = await soak(task() | {"faults": [fault]})
    assert exits(run) == ["exit 1: transfer failed: file_timeout", "exit 0"]
    assert run.path("transfer", "a/1.1/out1") == ["NEW", "ACQUIRED", "FAILED"]
    assert [row.id for row in run.rows("publication", to="PUBLISHED")] == ["a/1.2/out1"]


async def test_postjob_waits_for_all_of_a_nodes_transfers():
    changes = {"grid.fts.slots_per_link": 1}
    run = await soak(task(outputs_per_job=3), changes)
    assert run.times("node", to="DONE") == [max(run.times("transfer", to="DONE")) + MINUTE]


async def test_postjob_gives_up_a_day_after_injection_and_kills_the_transfers():
    changes = {"grid.fts.failure_rate": 1, "retry.transfer.max_attempts": "unlimited"}
    run = await soak(task(), changes)
    end = run.times("transfer", to="NEW")[0] + 24 * HOUR
    assert run.times("node", to="FAILED") == run.times("transfer", to="KILLED") == [end]
    assert exits(run) == ["exit 2: Cancelled ASO transfer after timeout"]
    assert run.summary.finished


async def test_postjob_can_wait_for_ever():
    changes = {"daemons.post_job.timeout": "never", "daemons.fts_monitor.timeout": "never"}
    run = await soak(task(), changes | {"grid.fts.duration": "30d"})
    assert run.states["node"] == {"DONE": 1}


async def test_a_deferring_postjob_looks_only_every_thirty_minutes():
    changes = {"daemons.post_job.defer_while_waiting": True, "grid.fts.duration": "40m"}
    run = await soak(task(), changes)
    assert run.times("node", to="DONE") == [run.times("node", to="TRANSFERRING")[0] + HOUR]


async def test_postjob_injects_what_the_worker_node_could_not():
    run = await soak(task(), {"daemons.job_wrapper.injection_failure_rate": 1})
    assert [row.actor for row in run.rows("transfer", to="NEW")] == ["post_job"]
    assert run.states["node"] == {"DONE": 1}


async def test_a_failed_injection_exits_4_and_costs_no_attempt():
    changes = {"daemons.job_wrapper.injection_failure_rate": 1}
    run = await soak(task(jobs=20), changes | {"daemons.post_job.injection_failure_rate": 0.5})
    assert run.summary.attempts["node"] == {"1": 20}
    assert run.reasons("node", "DEFERRED").keys() == {"exit 4: injection failed"}
    for deferred in run.rows("node", to="DEFERRED"):
        assert deferred.time + 30 * MINUTE in run.times("node", deferred.id)


async def test_injection_that_never_works_ends_at_the_timeout():
    changes = {"daemons.job_wrapper.injection_failure_rate": 1}
    run = await soak(task(), changes | {"daemons.post_job.injection_failure_rate": 1})
    assert run.path("node", "a/1")[2:] == ["DEFERRED"] * 48 + ["FAILED"]


async def test_a_failed_metadata_upload_reruns_the_job_and_publishes_nothing():
    run = await soak(task(), {"daemons.post_job.metadata_failure_rate": 1})
    assert exits(run) == [f"exit {status}: metadata upload failed" for status in (1, 1, 2)]
    assert (run.states["transfer"], run.states["publication"]) == ({"DONE": 3}, {})


async def test_a_held_job_is_killed_after_seven_minutes_and_its_node_retried():
    run = await soak(task(), {"grid.condor.hold_rate": 1})
    held, killed = run.times("job", to="HELD"), run.times("job", to="KILLED")
    assert [b - a for a, b in zip(held, killed, strict=True)] == [7 * MINUTE] * 3


@pytest.mark.parametrize(
    ("at", "jobs", "transfers"), [("30m", "KILLED", {}), ("70m", "DONE", {"KILLED": 5})]
)
async def test_killing_a_task_kills_its_nodes_jobs_and_transfers(at, jobs, transfers):
    kill = {"at": at, "task": "a", "command": "kill"}
    run = await soak(task(jobs=5) | {"actions": [kill]}, {"grid.fts.duration": "2h"})
    assert (run.states["node"], run.states["job"]) == ({"KILLED": 5}, {jobs: 5})
    assert run.states["transfer"] == transfers
    assert run.summary.finished


async def test_the_node_that_passes_the_failure_limit_exits_3_and_aborts_the_task():
    work = task(jobs=20, failure_rate=1, exit_codes={42: 1}, failure_limit=3, release_every="10m")
    run = await soak(work)
    failed = [row.reason for row in run.rows("node", to="FAILED")]
    assert failed == ["exit 2: exit code 42"] * 3 + ["exit 3: exit code 42"]
    assert run.states["node"] == {"FAILED": 4, "KILLED": 16}


async def test_the_failure_limit_spares_a_task_that_mostly_works():
    poison = {"kind": "poison", "entity": "job", "target": "a/10", "error": "42"}
    run = await soak(task(jobs=10, failure_limit=3, release_every="20m") | {"faults": [poison]})
    assert run.states["node"] == {"DONE": 9, "FAILED": 1}
    assert run.reasons("node", "FAILED") == {"exit 2: exit code 42": 1}


@pytest.mark.parametrize(
    "start",
    [
        {"state": "RUNNING"},
        {"state": "RUNNING", "job_state": "RUNNING", "age": "20m"},
        {"state": "RUNNING", "job_state": "ERROR"},
        {"state": "RUNNING", "job_state": "DONE"},
        {"state": "COOLOFF", "attempt": 2},
        {"state": "DEFERRED"},
        {"state": "TRANSFERRING"},
        {"state": "TRANSFERRING", "transfer_state": "ACQUIRED"},
        {"state": "TRANSFERRING", "transfer_state": "RETRY", "age": "1h"},
        {"state": "TRANSFERRING", "transfer_state": "FAILED"},
    ],
    ids=str,
)
async def test_nodes_that_start_in_a_later_state_run_on_to_their_end(start):
    run = await soak(task(jobs=2, **start))
    assert run.path("node", "a/1")[0] == start["state"]
    assert (run.states["node"], run.states["publication"]) == ({"DONE": 2}, {"PUBLISHED": 2})
    assert run.summary.exit_status == 0


async def test_a_code_that_is_listed_as_recoverable_is_retried_though_fatal_by_default():
    work = {"tasks": [{"jobs": 1, "failure_rate": 1, "exit_codes": {"50664": 1}}]}
    run = await soak(work, {"daemons.post_job.recoverable_exit_codes": [50664]})
    assert run.states["job"] == {"ERROR": 3}
