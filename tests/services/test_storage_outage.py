"""A job cannot read from storage that is down, unless another replica serves."""

import pytest
from support import HOUR, MINUTE, soak

SITES = [{"name": "OUT", "slots": 0}, {"name": "A"}, {"name": "B", "slots": 0}]
UNREADABLE = "execution (50): Application Finished With Errors, exit code 8028"


def down(*sites, **keys):
    return [{"name": site, "target": site, "duration": "2d", **keys} for site in sites]


async def run_of(faults, **work):
    run = await soak({"sites": SITES, "faults": faults, **work})
    assert run.summary.finished and not run.summary.violations
    return run


async def request_on(replicas, faults, **keys):
    dataset = {"name": "d", "files": 1, "events_per_file": 100, "sites": replicas}
    request = {"name": "r", "input_dataset": "d", **keys}
    return await run_of(faults, datasets=[dataset], requests=[request])


@pytest.mark.parametrize(
    ("inputs", "state"),
    [
        ([], "DONE"),
        (["LOCAL"], "DONE"),
        (["HPSS"], "DONE"),
        (["NFS"], "ERROR"),
        (["LOCAL", "DCACHE"], "ERROR"),
    ],
)
async def test_a_job_fails_if_it_has_input_on_its_sites_storage(inputs, state):
    run = await run_of(down("A"), jobs=[{"inputs": [{"type": each} for each in inputs]}])
    assert run.states["job"] == {state: 1}


@pytest.mark.parametrize(
    ("replicas", "out", "failed"),
    [(["A"], "A", 3), (["A"], "B", 0), (["A", "B"], "A", 0), (["A", "B"], "AB", 3)],
)
async def test_a_dataset_is_unreadable_only_while_every_replica_is_down(replicas, out, failed):
    run = await request_on(replicas, down(*out))
    assert run.reasons("job", "ERROR")[UNREADABLE] == len(run.rows("job", to="ERROR")) == failed


async def test_a_replica_that_has_not_arrived_does_not_serve():
    dataset = {"name": "d", "files": 1, "events_per_file": 100, "sites": ["A"]}
    request = {"input_dataset": "d", "site_whitelist": ["A", "B"], "copies": 2, "campaign": "c"}
    campaign = {"name": "c", "partial_copy": 0.5}
    run = await run_of(down("A"), datasets=[dataset], requests=[request], campaigns=[campaign])
    assert run.reasons("job", "ERROR") == {UNREADABLE: 3}


async def test_storage_that_hangs_holds_the_import_up():
    run = await run_of(down("A", effect="hang", duration="5h"), jobs=[{}])
    assert run.times("job", to="RUNNING") == [5 * HOUR + MINUTE]
    assert run.states["job"] == {"DONE": 1}


async def test_a_job_that_has_imported_its_input_is_not_affected():
    run = await run_of(down("A", at="10m"), jobs=[{"count": 2, "rate": "3/h"}])
    assert (run.path("job", "job/1")[-1], run.path("job", "job/2")[-1]) == ("DONE", "ERROR")


async def test_a_chains_later_task_reads_from_the_requests_destination():
    request = {"name": "r", "events": 100, "chain": [{"name": "Reco"}]}
    work = {"sites": SITES, "requests": [request]}
    (delivered,) = (await soak(work)).times("node", "r/1/Task1/1", to="DONE")
    run = await run_of(down("OUT", at=f"{delivered}s"), requests=[request])
    assert [row.id for row in run.rows("node", to="FAILED")] == ["r/1/Reco/1"]
    assert run.reasons("job", "ERROR") == {UNREADABLE: 3}


@pytest.mark.parametrize(("duration", "verdict"), [("5h", "blocked"), ("never", "impossible")])
async def test_why_names_the_storage_that_holds_an_import_up(duration, verdict):
    faults = down("A", effect="hang", duration=duration)
    run = await soak({"sites": SITES, "faults": faults, "jobs": [{}], "until": "1h"})
    (cause,) = [group["cause"] for group in run.summary.why]
    assert cause["verdict"] == verdict
    assert cause["reason"].endswith("(fault A), so its input cannot be read")
