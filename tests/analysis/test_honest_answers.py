"""What could quietly give a plausible wrong answer gives the right one, or is refused."""

import pytest
from support import HOUR, MINUTE, soak

import gridfleet
from gridfleet.common import virtual_clock
from gridfleet.common.errors import RunFailed

ONE = {"transfers": [{"name": "t"}]}


async def test_setting_one_weight_of_a_mix_keeps_the_others():
    changes = {"grid.fts.failure_rate": 1, "grid.fts.errors.permission denied": 5}
    run = await soak({"transfers": [{"count": 400}]}, changes | {"retry.transfer.max_attempts": 1})
    assert run.reasons("transfer", "FAILED")["permission denied"] == pytest.approx(200, abs=40)


async def test_an_expectation_on_a_filter_that_selects_nothing_fails():
    work = ONE | {"expect": ["job[task=t].ERROR == 0", "job[task=t].count == 0"]}
    assert [each["ok"] for each in (await soak(work)).summary.expectations] == [False, True]


async def test_a_sites_filter_includes_its_disk_endpoint():
    work = {"transfers": [{"destination": "A_Disk"}], "expect": "transfer[destination=A].DONE == 1"}
    assert (await soak(work)).summary.exit_status == 0


async def test_work_that_starts_done_has_no_latency():
    run = await soak({"transfers": [{"count": 9, "state": "DONE"}, {}]})
    assert run.metrics["transfer.latency.p50"] == 10 * MINUTE


async def test_naming_a_site_in_a_fault_adds_no_capacity():
    work = {"tasks": [{"jobs": 250, "outputs_per_job": 0}]}
    calm, run = await soak(work), await soak(work | {"faults": [{"target": "ELSEWHERE"}]})
    assert run.summary.digest == calm.summary.digest
    assert "Only a fault or a link names ELSEWHERE" in run.summary.notices[0]


async def test_a_transfer_that_starts_acquired_has_been_copying_for_its_age():
    work = {"transfers": [{"state": "ACQUIRED", "age": "5h"}]}
    run = await soak(work, {"grid.fts.duration": "5h30m"})
    assert run.times("transfer", to="DONE") == [HOUR / 2]


async def test_a_code_that_is_listed_as_recoverable_is_retried_though_fatal_by_default():
    work = {"tasks": [{"jobs": 1, "failure_rate": 1, "exit_codes": {"50664": 1}}]}
    run = await soak(work, {"daemons.post_job.recoverable_exit_codes": [50664]})
    assert run.states["job"] == {"ERROR": 3}


async def test_a_file_that_need_not_wait_does_not_expire():
    run = await soak(ONE, {"grid.fts.queue_timeout": "0s"})
    assert run.states["transfer"] == {"DONE": 1}


async def test_a_fault_that_never_struck_is_named():
    run = await soak(ONE | {"faults": [{"name": "late", "kind": "crash", "at": "9d"}]})
    assert run.summary.notices == ["The fault 'late' has not struck."]


async def test_a_loop_that_takes_no_time_ends_the_soak_with_its_cause(monkeypatch):
    monkeypatch.setattr(virtual_clock, "MAX_TURNS_PER_INSTANT", 500)
    daemons = ("asynch_transfer", "fts_monitor", "reporter", "retry_manager")
    work = ONE | {
        "faults": [{}],
        "retry": {"transfer": {"cooloff": "0s", "max_attempts": "unlimited"}},
        "daemons": {name: {"interval": "0s"} for name in daemons},
    }
    with pytest.raises(RunFailed, match="time stands still"):
        await soak(work)


async def test_a_job_is_found_by_its_number_and_an_id_needs_its_entity():
    async with gridfleet.load({"jobs": [{"name": "j", "count": 2}]}) as fleet:
        assert (await fleet.get("job", 2)).id == "j/2"
        with pytest.raises(gridfleet.BadInput, match="what kind of entity"):
            await fleet.history(id="j/2")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"grid.fts.duration.lognormal.sigma": 0.1}, "median: is required"),
        ({"links": [{}], "links.1.errors.boom": 1}, "set it as a whole"),
        ({"transfers.t.rate": "1/h", "transfers.t.for": "1M"}, "minutes or months"),
        ({"transfers.t.rate": "1/h", "transfers.t.for": "0s"}, "ends before it begins"),
        ({"grid.fts.throughput": "1Gb"}, "bits or bytes"),
        ({"retry.transfer.overrides": [{"error": "file_timeout", "cooloff": "1h"}]}, "retry_time"),
        ({"retry.node.overrides": [{"error": "50664", "max_attempts": 5}]}, "never retried"),
        ({"faults": [{"kind": "poison", "target": "t/7"}]}, "no transfer is called"),
        ({"faults": [{"kind": "poison", "entity": "job", "target": "t"}]}, "no job is called"),
        ({"tasks": [{"state": "RUNNING", "release_every": "1h"}]}, "only for nodes that start"),
        ({"jobs": [{"count": 101, "state": "RUNNING"}]}, "101 jobs start in a slot, and there"),
        (
            {"tasks": [{"at": "5h"}], "actions": [{"at": "1h", "task": "task", "command": "kill"}]},
            "arrives only at 5h",
        ),
    ],
)
async def test_what_would_be_misread_or_ignored_is_refused(changes, complaint):
    with pytest.raises(gridfleet.BadInput, match=complaint):
        await soak(ONE, changes)
