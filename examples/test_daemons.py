"""One test for each daemon: seed a failure, cycle the daemon once, and see what it did.

    pip install pytest pytest-asyncio
    pytest examples/test_daemons.py

To test your own daemon, pass its class or its file as `plugins`.
"""

import pytest

import gridfleet

pytestmark = pytest.mark.asyncio

DATASET = {"name": "raw", "files": 10}


async def cycle(daemon, entity, plugins=(), **scenario):
    """The new state and the reason of each row of that entity which one cycle moves, by id."""
    async with gridfleet.load(scenario, plugins=plugins) as fleet:
        moves = await fleet.cycle(daemon)
    return {move.id: (move.to_state, move.reason) for move in moves if move.entity == entity}


async def test_ms_transferor_leaves_a_request_whose_input_has_nowhere_to_go():
    request = {"state": "assigned", "input_dataset": "raw"}
    requests = [request | {"name": "free"}, request | {"name": "barred", "site_blacklist": ["A"]}]
    moved = await cycle(
        "ms_transferor", "request", sites=[{"name": "A"}], datasets=[DATASET], requests=requests
    )
    assert moved == {"free": ("staging", None)}


async def test_ms_monitor_waits_for_the_share_of_the_input_that_the_campaign_needs():
    request = {"state": "staging", "input_dataset": "raw", "placed": "60%"}
    moved = await cycle(
        "ms_monitor",
        "request",
        datasets=[DATASET],
        campaigns=[{"name": "half", "partial_copy": "50%"}],
        requests=[request | {"name": "all"}, request | {"name": "some", "campaign": "half"}],
    )
    assert moved == {"some": ("staged", "60.0% of input in place")}


async def test_global_workqueue_fails_an_empty_request_and_keeps_one_that_it_cannot_split():
    requests = [
        {"name": "empty", "state": "staged", "events": 0},
        {"name": "bad", "state": "staged"},
    ]
    poison = {"kind": "poison", "entity": "request", "target": "bad", "error": "no such block"}
    async with gridfleet.load({"requests": requests, "faults": [poison]}) as fleet:
        await fleet.cycle("global_workqueue")
        empty, bad = [await fleet.get("request", name) for name in ("empty", "bad")]
    assert (empty.state, bad.state) == ("failed", "staged")
    assert "no such block" in bad.reason


async def test_submitd_learns_of_the_runs_that_condor_has_held_or_lost():
    jobs = [{"name": end, "state": "RUNNING", "result": end} for end in ("held", "vanished")]
    assert await cycle("submitd", "job", jobs=jobs) == {
        "held": ("HELD", "held by Condor"),
        "vanished": ("ERROR", "Condor (10): the job vanished"),
    }


async def test_job_wrapper_reschedules_after_bad_input_and_not_after_a_failed_payload():
    jobs = [
        {"name": "input", "state": "IMPORTING", "result": "input_data"},
        {"name": "payload", "state": "RUNNING", "result": 8021},
    ]
    moved = await cycle("job_wrapper", "job", jobs=jobs)
    assert moved["input"] == ("RETRY", "Input Data Resolution")
    assert moved["payload"][0] == "ERROR"
    assert moved["payload"][1].endswith("exit code 8021")


async def test_post_job_retries_a_recoverable_exit_code_and_not_a_permanent_transfer_error():
    crashed = {"state": "RUNNING", "job_state": "ERROR", "job_result": 8021}
    full = {"state": "TRANSFERRING", "transfer_state": "FAILED"}
    tasks = [
        crashed | {"name": "crashed", "jobs": 1},
        full | {"name": "full", "jobs": 1, "transfer_result": "Disk quota exceeded"},
    ]
    assert await cycle("post_job", "node", tasks=tasks) == {
        "crashed/1": ("COOLOFF", "exit 1: exit code 8021"),
        "full/1": ("FAILED", "exit 2: transfer failed: Disk quota exceeded"),
    }


async def test_asynch_transfer_submits_what_it_had_acquired_before_a_crash():
    transfer = {"name": "file", "state": "ACQUIRED", "submitted": False}
    async with gridfleet.load({"transfers": [transfer]}) as fleet:
        await fleet.advance("1h")
        await fleet.cycle("asynch_transfer")
        await fleet.soak()
        (done,) = [m for m in await fleet.history("transfer", "file") if m.to_state == "DONE"]
    assert (done.attempt, done.time) == (1, 70 * 60)  # a copy takes ten minutes


async def test_fts_monitor_passes_an_error_from_fts_to_the_reporter():
    transfer = {"name": "file", "state": "ACQUIRED", "fts_result": "connection reset"}
    async with gridfleet.load({"transfers": [transfer]}) as fleet:
        assert await fleet.cycle("reporter") == []
        await fleet.cycle("fts_monitor")
        (move,) = await fleet.cycle("reporter")
    assert (move.to_state, move.reason) == ("RETRY", "connection reset")


async def test_reporter_retries_only_a_recoverable_error():
    results = {"denied": "Permission denied", "reset": "connection reset", "good": "ok"}
    transfers = [{"name": name, "state": "ACQUIRED", "result": results[name]} for name in results]
    assert await cycle("reporter", "transfer", transfers=transfers) == {
        "denied": ("FAILED", "Permission denied"),
        "reset": ("RETRY", "connection reset"),
        "good": ("DONE", None),
    }


async def test_retry_manager_waits_for_as_long_as_the_policy_gives_each_error():
    errors = ("reset", "checksum")
    transfers = [
        {"name": error, "state": "RETRY", "age": "1h", "result": error} for error in errors
    ]
    retry = {"transfer": {"cooloff": "2h", "overrides": [{"error": "reset", "cooloff": "1h"}]}}
    moved = await cycle("retry_manager", "transfer", transfers=transfers, retry=retry)
    assert moved == {"reset": ("NEW", None)}


async def test_dbs_publisher_retries_a_refused_block_until_its_last_attempt():
    sent = {"state": "DONE", "publication": "ACQUIRED"}
    moved = await cycle(
        "dbs_publisher",
        "publication",
        transfers=[sent | {"name": "first"}, sent | {"name": "last", "attempt": 3}],
        retry={"publication": {"max_attempts": 3}},
        grid={"dbs": {"failure_rate": 1, "errors": {"HTTP 503": 1}}},
    )
    assert moved == {"first": ("RETRY", "HTTP 503"), "last": ("FAILED", "HTTP 503")}
