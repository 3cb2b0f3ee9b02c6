"""What a Resubmission takes from its original, and what it may change."""

import pytest
from support import soak
from support.request_files import ACDC, CHAIN, HARVEST, RERECO, STEPS, load, save
from support.requests import payloads, request

from gridfleet.common.errors import BadInput
from gridfleet.core.plans import complete_resubmission
from gridfleet.scenario.loader import load_scenario

MERGE_IN_NAME = CHAIN | {"Task2": CHAIN["Task2"] | {"TaskName": "GenMergeStudy"}}


def recovery(original, *recoveries):
    """The plan of the last, where each recovers the one before."""
    dump = {"r0": original}
    for n, keys in enumerate(recoveries):
        dump[f"r{n + 1}"] = {"RequestType": "Resubmission", "OriginalRequestName": f"r{n}"} | keys
    scenario = load(dump).scenario
    plan, *later = map(scenario.plan, scenario.requests)
    for own in later:
        plan = complete_resubmission(own, plan)
    return plan


@pytest.mark.parametrize(
    ("original", "path", "task"),
    [
        (CHAIN, "Gen/GenMergeRAW/Digi", "Digi"),
        (CHAIN, "Gen/Digi", "Digi"),
        (CHAIN, "Gen/GenMergeRAW", "Gen"),
        (CHAIN, "Gen/GenMergeRAW/GenRAWMergeLogCollect", "Gen"),
        (CHAIN, "Gen/GenCleanupUnmergedRAW", "Gen"),
        (CHAIN, "Gen/GenMergeRAW/Digi/LogCollectForDigi", "Digi"),
        (CHAIN, "Gen/Digi/DigiMergeDQM/DigiMergeDQMEndOfRunDQMHarvestMerged", "Digi"),
        (MERGE_IN_NAME, "Gen/GenMergeStudy", "GenMergeStudy"),
        (STEPS, "Gen/RecoMergeAODSIMoutput", "Gen"),
        (RERECO, "DataProcessing/DataProcessingMergeRECOoutput/MySkim", "DataProcessing"),
        (HARVEST, "EndOfRunDQMHarvest", "EndOfRunDQMHarvest"),
        (HARVEST, "PeriodicDQMHarvest", None),
    ],
)
def test_a_task_that_wmcore_adds_stands_for_the_task_above_it(original, path, task):
    assert recovery(original, {"InitialTaskPath": f"/r0/{path}"}).spec.initial_task == task


def test_the_path_of_a_second_recovery_may_start_at_a_merge():
    first, second = "/r0/Gen/Digi/DigiMergeAOD", "/r1/DigiMergeAOD"
    plan = recovery(CHAIN, {"InitialTaskPath": first}, {"InitialTaskPath": second})
    assert plan.spec.initial_task == "Digi"
    with pytest.raises(BadInput, match="InitialTaskPath: request 'r1' has no task 'Dgi'"):
        recovery(CHAIN, {"InitialTaskPath": first}, {"InitialTaskPath": "/r1/Dgi"})


@pytest.mark.parametrize(
    ("original", "keys", "costs"),
    [
        (CHAIN, {}, [(110, 8), (50, 1)]),
        (CHAIN, {"TimePerEvent": 7, "Multicore": 2}, [(7, 2), (7, 2)]),
        (
            CHAIN,
            {"TimePerEvent": {"Digi": 7, "GenMergeRAW": 1}, "Multicore": 2},
            [(110, 2), (7, 2)],
        ),
        (CHAIN, {"Multicore": {"Gen": 1, "Digi": 4}}, [(110, 1), (50, 4)]),
        (STEPS, {"TimePerEvent": 7, "Multicore": {"Gen": 1, "Reco": 2}}, [(7, 2)]),
    ],
)
def test_a_resubmission_applies_its_own_time_per_event_and_cores(original, keys, costs):
    steps = [step.processing for step in recovery(original, keys).steps]
    assert [(step.time_per_event.fixed / 1000, step.cores) for step in steps] == costs


async def test_a_resubmissions_jobs_keep_their_events_and_run_for_its_own_time():
    first = CHAIN | {"Task1": CHAIN["Task1"] | {"RequestNumEvents": 1200}}
    save({"first": first, "acdc": ACDC | {"TimePerEvent": 3}})
    run = await soak("r.json", {"requests.first.failure_rate": 1, "retry.node.max_attempts": 1})
    # Three jobs of 400 events. Digi still takes 43200 / 50 = 864 events: 8 of the 12 lumis.
    tasks = sorted(node.split("/")[2] for node in payloads(run, "acdc", "DONE"))
    assert tasks == ["Digi"] * 2 + ["Gen"] * 3
    (start,), (end,) = (run.times("job", "acdc/1/Gen/1.1", to) for to in ("RUNNING", "EXPORTING"))
    assert end - start == pytest.approx(400 * 3, abs=60)


@pytest.mark.parametrize(("costs", "end"), [([], "FAILED"), ([{"time_per_event": "1s"}], "DONE")])
async def test_too_long_a_lumi_is_recovered_only_at_a_shorter_time_per_event(costs, end):
    first = request(jobs=1, chain=[{"name": "B", "time_per_event": "5m"}])  # 600 x 5m = 50h
    run = await soak({"requests": [first, {"name": "again", "resubmits": "r", "costs": costs}]})
    assert payloads(run, "again", end) == ["again/1/B/1"]


async def test_a_resubmission_keeps_the_runs_of_the_failed_nodes_apart():
    first = request(input_dataset="d", runs=3, chain=[{"name": "B"}], failure_rate=1)
    scenario = {
        "datasets": [{"name": "d", "files": 3, "events_per_file": 10}],
        "requests": [first, {"name": "again", "resubmits": "r"}],
    }
    run = await soak(scenario, {"retry.node.max_attempts": 1})
    assert sum("/B/" in node for node in payloads(run, "again", "DONE")) == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"resubmits": "r", "cores": 2}, r"give costs = \[\{ cores"),
        ({"resubmits": "r", "costs": [{"task": "Task1"}]}, "needs time_per_event or cores"),
        ({"resubmits": "r", "costs": [{"task": "Tsak1", "cores": 2}]}, "did you mean 'Task1'"),
        ({"costs": [{"cores": 2}]}, "costs: needs resubmits"),
    ],
)
def test_costs_that_could_have_no_effect_are_refused(keys, message):
    with pytest.raises(BadInput, match=message):
        load_scenario({"requests": [request(), {"name": "again", **keys}]})
