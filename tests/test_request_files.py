"""ReqMgr2 JSON, alone or in a scenario."""

import json
from collections import Counter
from pathlib import Path

import pytest
from support import cli_json, soak

from gridfleet.common.errors import BadInput
from gridfleet.scenario.loader import load_scenario

CHAIN = {
    "RequestType": "TaskChain",
    "RequestPriority": 90000,
    "TaskChain": 2,
    "TimePerEvent": 1,
    "SizePerEvent": 250,
    "Task1": {
        "TaskName": "Gen",
        "RequestNumEvents": 10000,
        "EventsPerLumi": 100,
        "TimePerEvent": 110,
        "Multicore": 8,
    },
    "Task2": {"TaskName": "Digi", "InputTask": "Gen", "TimePerEvent": 50, "KeepOutput": False},
}
STEPS = {
    "RequestType": "StepChain",
    "StepChain": 2,
    "TimePerEvent": 144,
    "Step1": {"StepName": "Gen", "RequestNumEvents": 3000, "KeepOutput": False, "TimePerEvent": 1},
    "Step2": {"StepName": "Reco", "InputStep": "Gen", "Multicore": 4},
}
RERECO = {"RequestType": "ReReco", "InputDataset": "/Muon/Run-v1/RAW", "TimePerEvent": 2}
HARVEST = RERECO | {"RequestType": "DQMHarvest", "RunWhitelist": [7, 8, 9], "RunBlacklist": [9]}
STORE = RERECO | {"RequestType": "StoreResults", "TotalInputFiles": 6}
ACDC = {"RequestType": "Resubmission", "OriginalRequestName": "first", "RequestName": "acdc"}
PLACEHOLDERS = {"Team": "Team-OVERRIDE-ME", "SiteWhitelist": ["SiteWhitelist-OVERRIDE-ME"]}


def save(document, name="r.json"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(document if isinstance(document, str) else json.dumps(document))
    return name


def load(document, entry=(), changes=(), **tables):
    return load_scenario(
        {"requests": [{"file": save(document), **dict(entry)}], **tables},
        list(dict(changes).items()),
    )


def request(document, entry=(), changes=(), **tables):
    (only,) = load(document, entry, changes, **tables).scenario.requests
    return only


def payload_nodes(run):
    made = [row.id for row in run.rows("node") if row.from_state is None]
    return [id_ for id_ in made if id_.rpartition("/")[2].isdecimal()]


def test_a_template_soaks_with_no_scenario_and_one_notice():
    template = {"createRequest": CHAIN | {"Memory": 2000}, "assignRequest": PLACEHOLDERS}
    summary = cli_json("soak", save(template))
    assert summary["states"]["request"] == {"normal-archived": 1}
    (notice,) = summary["notices"]
    assert all(word in notice for word in ("r.json", "SiteWhitelist", "team mc", "Memory"))


async def test_tasks_of_a_chain_feed_one_another_with_the_real_job_counts():
    run = await soak(save(CHAIN))
    # 43200 / 110 = 392 -> 400 events a job; 43200 / 50 = 864 -> 8 of the 100 lumis a job
    assert Counter(id_.split("/")[2] for id_ in payload_nodes(run)) == {"Gen": 25, "Digi": 13}
    assert run.states["publication"] == {"PUBLISHED": 25}


@pytest.mark.parametrize(
    ("document", "jobs"),
    [
        (STEPS, 10),  # 43200 / 144 = 300 events a job, for both steps
        (RERECO | {"LumiList": {"7": [[1, 20], [11, 30]], "8": [[5, 7]]}, "EventsPerJob": 1}, 33),
        (RERECO | {"BlockWhitelist": "a, b", "SplittingAlgo": "FileBased", "FilesPerJob": 5}, 10),
        (HARVEST, 2),
        (HARVEST | {"DQMHarvestUnit": "multiRun", "TotalInputFiles": 3}, 1),
        (STORE, 6),
    ],
)
async def test_each_type_makes_its_jobs_and_is_archived(document, jobs):
    run = await soak(save(document))
    assert (len(payload_nodes(run)), run.states["request"]) == (jobs, {"normal-archived": 1})


async def test_a_dump_runs_from_new_whatever_its_status_team_sites_and_campaign():
    dump = STORE | {
        "RequestName": "prod_x_1",
        "RequestStatus": "aborted-archived",
        "Team": "production",
        "Campaign": "Legacy",
        "SiteWhitelist": [f"T2_XX_Site{n % 40}" for n in range(45)] + ["T1_US_FNAL_Disk"],
        "LumiList": {},
        "Multicore": None,
    }
    run = await soak(save(dump))
    path = run.path("request", "prod_x_1")
    assert (path[0], path[-1]) == ("new", "normal-archived")
    (notice,) = run.summary.notices
    assert all(word in notice for word in ("aborted-archived", "production", "Legacy", "6 files"))


@pytest.mark.parametrize(
    "shape",
    [
        {"createRequest": CHAIN},
        {
            "createRequest": CHAIN | {"RequestPriority": 1},
            "assignRequest": {"RequestPriority": 9e4},
        },
        {"r": CHAIN},
        [CHAIN],
        {"result": [{"r": CHAIN}]},
        {key.lower(): value for key, value in CHAIN.items()},
        CHAIN | {"RequestType": " taskchain", "TaskChain": "2", "RequestPriority": "90000"},
        CHAIN | {"Task2": CHAIN["Task2"] | {"KeepOutput": "False", "TimePerEvent": "50.0"}},
        CHAIN | {"TimePerEvent": {"Gen": 110}, "Memory": {"Gen": 1}, "SiteWhitelist": ""},
        "\ufeff" + json.dumps(CHAIN, indent=1).replace("\n", "\r\n"),
    ],
)
def test_every_shape_and_spelling_gives_the_same_request(shape):
    spec = request(shape)
    assert spec == request(CHAIN)
    assert (spec.priority, spec.cores, spec.size_per_event) == (90000, 8, 250_000)


def test_a_map_by_task_name_overrides_the_task():
    spec = request(CHAIN | {"TimePerEvent": {"Digi": 0.5}})
    assert (spec.time_per_event.fixed, spec.chain[0].time_per_event.fixed) == (110_000, 500)


def test_a_time_finer_than_a_millisecond_still_splits_exactly():
    assert request(STEPS | {"TimePerEvent": 0.0014}).events_per_job == 30_857_142


def test_a_step_chain_takes_its_widest_step_and_keeps_any_output():
    spec = request(STEPS)
    assert (spec.cores, spec.keep_output, spec.chain) == (4, True, ())


@pytest.mark.parametrize(
    ("first", "placement"),
    [
        ({"InputDataset": "/a/b/RAW"}, (False, False, 1)),
        ({"InputDataset": "/a/b/RAW", "IncludeParents": True}, (True, False, 1)),
        ({"InputDataset": "/a/b/MINIAODSIM"}, (False, True, 2)),
    ],
)
def test_input_is_placed_as_ms_transferor_would(first, placement):
    spec = request(STEPS | {"Step1": first})
    assert (spec.keep_together, spec.whole_dataset, spec.copies) == placement


def test_recorded_totals_size_an_undeclared_dataset():
    totals = {"TotalInputFiles": 40, "TotalInputLumis": 120, "TotalInputEvents": 8000}
    (data,) = load(RERECO | totals).scenario.datasets
    assert (data.files, data.lumis_per_file, data.events_per_file) == (40, 3, 200)


def test_a_declared_dataset_and_campaign_are_used_and_masks_are_named_as_ignored():
    loaded = load(
        RERECO | {"Campaign": "c", "LumiList": {"1": [[1, 5]]}},
        datasets=[{"name": "/Muon/Run-v1/RAW", "files": 7}],
        campaigns=[{"name": "c", "partial_copy": 0.5}],
    )
    plan = loaded.scenario.plan(loaded.scenario.requests[0])
    assert (plan.dataset.files, plan.partial_copy) == (7, 0.5)
    assert "Ignored: LumiList" in loaded.notices[0]


def test_requests_that_select_different_parts_of_a_dataset_keep_their_own_sizes():
    scenario = load({"a": RERECO, "b": RERECO | {"BlockWhitelist": ["x"]}}).scenario
    assert [scenario.plan(each).dataset.files for each in scenario.requests] == [100, 25]


def test_a_name_picks_one_request_of_several():
    assert request({"a": CHAIN, "b": STEPS}, {"name": "b"}).events == 3000
    with pytest.raises(BadInput, match="holds several requests"):
        request({"a": CHAIN, "b": STEPS}, {"name": "c"})


def test_the_file_is_found_beside_the_scenario_that_names_it():
    save(CHAIN, "plans/r.json")
    Path("plans/base.toml").write_text('[[requests]]\nfile = "r.json"\nevents = 800')
    Path("top.toml").write_text('extends = "plans/base.toml"\n[[requests]]\nname = "r"\ncores = 2')
    (spec,) = load_scenario("top.toml").scenario.requests
    assert (spec.events, spec.cores, spec.priority) == (800, 2, 90000)


def test_a_chain_in_the_scenario_merges_with_the_files_by_name():
    (step,) = request(CHAIN, {"chain": [{"name": "Digi", "cores": 3}]}).chain
    assert (step.cores, step.time_per_event.fixed) == (3, 50_000)


def test_set_reaches_the_files_keys_its_tasks_and_its_dataset():
    spec = request(CHAIN, changes={"requests.r.events": 5, "requests.r.chain.Digi.cores": 2})
    assert (spec.events, spec.chain[0].cores, spec.priority) == (5, 2, 90000)
    loaded = load(RERECO, changes={"datasets./Muon/Run-v1/RAW.files": 3})
    assert loaded.scenario.datasets[0].files == 3
    assert "100 files" not in loaded.notices[0]


def test_set_can_swap_the_file_and_keeps_the_entrys_own_keys():
    spec = request(CHAIN, {"team": "hlt"}, {"requests.r.file": save(STEPS, "other.json")})
    assert (spec.events, spec.chain, spec.priority, spec.team) == (3000, (), 8000, "hlt")


def test_events_in_the_scenario_replace_the_files_input():
    spec = request(RERECO, {"events": 50})
    assert (spec.events, spec.input_dataset) == (50, None)


def test_what_the_scenario_settles_is_not_listed_as_assumed():
    loaded = load(
        CHAIN | PLACEHOLDERS, {"team": "hlt", "site_whitelist": ["A"]}, sites={"name": "A"}
    )
    assert loaded.notices == []


def test_a_files_team_stands_where_the_scenario_chooses_the_agents_teams():
    document = CHAIN | {"Team": "production"}
    assert request(document).team == "mc"
    loaded = load(document, daemons={"agent": {"teams": ["hlt"]}})
    assert loaded.scenario.requests[0].team == "production"
    assert "waits in acquired" in loaded.notices[0]


def test_a_whitelist_is_cut_to_the_declared_sites_but_never_to_nothing():
    sites = [{"name": "T2_A"}, {"name": "T2_B"}]
    loaded = load(CHAIN | {"SiteWhitelist": "t2_a, T2_Z"}, sites=sites)
    assert loaded.scenario.requests[0].site_whitelist == ("T2_A",)
    assert "T2_Z" in loaded.notices[0]
    with pytest.raises(BadInput, match=r"r\.json: SiteWhitelist: .*T2_Z"):
        load(CHAIN | {"SiteWhitelist": "T2_Z"}, sites=sites)


async def test_a_resubmission_reruns_the_failed_nodes_of_its_original():
    save({"acdc": ACDC, "first": STEPS})
    losses = {"requests.first.failure_rate": 0.5, "retry.node.max_attempts": 1}
    run = await soak("r.json", losses)
    failed = [row.id for row in run.rows("node", to="FAILED") if row.id in payload_nodes(run)]
    assert 0 < len(failed) < 10
    assert sum(id_.startswith("acdc/") for id_ in payload_nodes(run)) == len(failed)


@pytest.mark.parametrize(
    ("path", "task"), [("/first/Gen/GenMergeRAW/Digi", "Digi"), ("/first/Gen/GenMergeRAW", "Gen")]
)
def test_the_initial_task_path_is_read_past_merge_tasks(path, task):
    scenario = load({"first": CHAIN, "acdc": ACDC | {"InitialTaskPath": path}}).scenario
    assert scenario.requests[1].initial_task == task


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (ACDC, "its original 'first' is not declared"),
        ("", "not valid JSON"),
        ('{"RequestType": "ReReco",}', "line 1"),
        ("[]", "holds no request"),
        ("3", "expected a ReqMgr2 request"),
        ({"seed": 1}, "RequestType: is missing"),
        (CHAIN | {"RequestType": "TaskChian"}, "did you mean 'TaskChain'"),
        ({"createRequest": CHAIN, "assignReqest": {"Team": "x"}}, "did you mean 'assignRequest'"),
        (CHAIN | {"TaskChain": 3}, "Task3: is missing"),
        (CHAIN | {"TaskChain": 1}, "there is a Task2"),
        (CHAIN | {"Task2": {"InputTask": "Gne"}}, "Task2.InputTask"),
        (CHAIN | {"Task1": {"TaskName": "Gen"}}, "Task1.RequestNumEvents: is missing"),
        (CHAIN | {"RequestPriority": 10**6}, "RequestPriority"),
        (RERECO | {"TimePerEvent": -1}, "TimePerEvent"),
        (RERECO | {"TimePerEvent": float("nan")}, "TimePerEvent: expected a number"),
        (RERECO | {"TimePerEvent": "1,5"}, "TimePerEvent"),
        (RERECO | {"timeperevent": 3}, "TimePerEvent: is given twice"),
        ('{"RequestType": "ReReco", "RequestType": "TaskChain"}', "given twice"),
        (RERECO | {"Multicore": True}, "Multicore"),
        (RERECO | {"TrustSitelists": "maybe"}, "expected true or false"),
        (RERECO | {"LumiList": {"1": [[9, 2]]}}, "LumiList"),
        (RERECO | {"InputDataset": None}, "InputDataset: is missing"),
        (RERECO | {"RunWhitelist": [1], "RunBlacklist": [1]}, "leave no run"),
        pytest.param("[" * 40 + "]" * 40, "limit of 32 levels", id="deep"),
        pytest.param("[" * 100_000, "limit of 32 levels", id="deeper"),
        pytest.param(" " * 16_000_001, "limit of 16 MB", id="large"),
        pytest.param([STEPS] * 5_001, "limit of 5,000 requests", id="many"),
        (STEPS | {"Step1": {"RequestNumEvents": 10**14}}, "limit of 20,000,000"),
    ],
)
def test_a_bad_request_is_refused_with_its_file_and_key(document, message):
    with pytest.raises(BadInput) as refusal:
        load_scenario(save(document))
    assert "r.json" in str(refusal.value)
    assert message in str(refusal.value)
