"""ReqMgr2 JSON, alone or in a scenario."""

import json
from collections import Counter
from pathlib import Path

import pytest
from support import soak
from support.commands import ask
from support.request_files import ACDC, CHAIN, HARVEST, RERECO, STEPS, load, save

from gridfleet.common.errors import BadInput
from gridfleet.scenario import files, workfiles
from gridfleet.scenario.loader import load_scenario

STORE = RERECO | {"RequestType": "StoreResults", "TotalInputFiles": 6}
PLACEHOLDERS = {"Team": "Team-OVERRIDE-ME", "SiteWhitelist": ["SiteWhitelist-OVERRIDE-ME"]}


def request(document, entry=(), changes=(), **tables):
    (only,) = load(document, entry, changes, **tables).scenario.requests
    return only


def payload_nodes(run):
    made = [row.id for row in run.rows("node") if row.from_state is None]
    return [id_ for id_ in made if id_.rpartition("/")[2].isdecimal()]


def test_a_template_soaks_with_no_scenario_and_one_notice():
    template = {"createRequest": CHAIN | {"Memory": 2000}, "assignRequest": PLACEHOLDERS}
    summary = ask("soak", save(template), db=None)
    assert summary["states"]["request"] == {"normal-archived": 1}
    (notice,) = summary["notices"]
    assert all(word in notice for word in ("r.json", "SiteWhitelist", "team mc", "Memory"))


def test_the_notice_counts_one_file_in_the_singular():
    (notice,) = load(RERECO | {"LumiList": {"101": [[1, 1]]}}).notices
    assert "it has 1 file of 1,000 events and 1 lumi (the 1 lumi of LumiList)" in notice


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


DUMP = {
    "a": CHAIN,
    "b": STEPS,
    "old": {"RequestType": "ReDigi"},
    "bad": RERECO | {"TimePerEvent": -1},
    "empty": None,
}


def test_a_name_picks_one_request_and_only_that_one_is_judged():
    assert request(DUMP, {"name": "b"}).events == 3000
    with pytest.raises(BadInput, match=r"r\.json: holds several requests, and none is called 'c'"):
        request(DUMP, {"name": "c"})
    with pytest.raises(BadInput, match=r"bad\.TimePerEvent: expected a number"):
        request(DUMP, {"name": "bad"})


@pytest.mark.parametrize("entry", [{}, {"name": "old"}])
def test_a_retired_type_is_named_as_such(entry):
    with pytest.raises(BadInput, match=r"old\.RequestType: WMCore has retired ReDigi") as refusal:
        load(DUMP, entry)
    assert ("pick the ones to run by name" in str(refusal.value)) == (not entry)


def test_a_name_picks_from_a_dump_that_is_too_large_to_run_whole():
    dump = {f"r{n}": STEPS | {"Comments": "x" * 3300} for n in range(5001)}
    assert request(dump, {"name": "r5000"}).events == 3000
    assert Path("r.json").stat().st_size > files.MAX_BYTES


def test_a_file_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(workfiles, "MAX_BYTES", 1_000_000)
    with pytest.raises(BadInput, match=r"r\.json: is larger than the limit of 1 MB"):
        load(" " * 1_000_001)


def first_jobs(loaded):
    plan = loaded.scenario.plan(loaded.scenario.requests[0])
    return [job for portion in plan.element_work() for job in portion.slices]


ONE_FILE = {"name": "/Muon/Run-v1/RAW", "files": 1}
THREE_RUNS = {"LumiList": {"101": [[1, 2]], "102": [[1, 3]], "99": [[5, 5]]}}


@pytest.mark.parametrize(
    ("keys", "tables", "lumis"),
    [
        (THREE_RUNS, {}, [1, 2, 3]),
        (THREE_RUNS | {"RunBlacklist": ["0101"]}, {}, [1, 3]),
        (THREE_RUNS | {"RequestType": "DQMHarvest"}, {}, [1, 2, 3]),
        ({"RunWhitelist": [7, 8], "TotalInputFiles": 2}, {}, [10, 10]),
        (
            {"RunWhitelist": [7, 8]},
            {"datasets": [ONE_FILE]},
            [5, 5],
        ),
    ],
)
def test_each_run_that_a_request_lists_gets_jobs_of_its_own(keys, tables, lumis):
    assert [job.lumis for job in first_jobs(load(RERECO | keys, **tables))] == lumis


@pytest.mark.parametrize(
    ("document", "ignored", "events"),
    [
        (
            CHAIN | {"Task1": CHAIN["Task1"] | {"SplittingAlgo": "EventBased", "LumisPerJob": 8}},
            "LumisPerJob",
            400,
        ),
        (CHAIN | {"Task1": CHAIN["Task1"] | {"SplittingAlgo": "LumiBased"}}, "SplittingAlgo", 400),
        (CHAIN | {"Task2": CHAIN["Task2"] | {"FilesPerJob": 2}}, "FilesPerJob", 400),
        (RERECO | {"LumisPerJob": 8, "FilesPerJob": 5000}, "FilesPerJob, LumisPerJob", 21_000),
        (RERECO | {"SplittingAlgo": "LumiBased", "EventsPerJob": 5}, "EventsPerJob", 8000),
        (RERECO | {"EventsPerLumi": 20_000}, "EventsPerLumi", 21_000),
    ],
)
def test_a_splitting_key_that_wmcore_ignores_is_ignored_and_named(document, ignored, events):
    loaded = load(document)
    assert first_jobs(loaded)[0].events == events
    assert [notice.partition("Ignored: ")[2] for notice in loaded.notices] == [f"{ignored}."]


def test_a_files_job_size_counts_once_the_scenario_chooses_its_algorithm():
    loaded = load(RERECO | {"LumisPerJob": 5}, changes={"requests.r.splitting": "LumiBased"})
    assert first_jobs(loaded)[0].lumis == 5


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
    ("document", "message"),
    [
        (CHAIN | {"SiteWhitelist": "A, B", "SiteBlacklist": "A"}, "SiteBlacklist: A is in the"),
        (CHAIN | {"Team": "x" * 501}, "Team: expected 1 to 500 characters"),
        (CHAIN | {"SiteWhitelist": ["x" * 501]}, "SiteWhitelist: a name is 1 to 500"),
        (RERECO | {"SplittingAlgo": "FileBased", "FilesPerJob": 1001}, "FilesPerJob: must be"),
        (
            CHAIN | {"Task2": CHAIN["Task2"] | {"SplittingAlgo": "FileBased", "FilesPerJob": 1001}},
            "Task2.FilesPerJob: must be",
        ),
        (STEPS | {"Step1": {"RequestNumEvents": 10**14}}, "RequestNumEvents: brings the scenario"),
        (ACDC, "OriginalRequestName: its original 'first' is not declared"),
        (
            {"first": CHAIN, "acdc": ACDC | {"InitialTaskPath": "/first/Gen/GenMergeRAW/Dgi"}},
            "acdc.InitialTaskPath: request 'first' has no task 'Dgi'; did you mean 'Digi'?",
        ),
        (
            {"first": CHAIN, "acdc": ACDC | {"Multicore": {"Dgi": 2}}},
            "acdc.Multicore: request 'first' has no task 'Dgi'",
        ),
    ],
)
def test_a_message_about_a_file_names_it_and_uses_its_words(document, message):
    with pytest.raises(BadInput) as refusal:
        load(document)
    assert str(refusal.value).startswith(f"r.json: {message}")


def test_a_fault_in_the_scenarios_own_key_is_not_blamed_on_the_file():
    with pytest.raises(BadInput, match=r"^scenario: requests\.r\.lumis_per_job: needs input"):
        load(CHAIN, {"lumis_per_job": 3})


@pytest.mark.parametrize(
    ("document", "message"),
    [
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
        pytest.param("[" + "0," * 100_000 + "0]", "limit of 100,000 requests", id="records"),
        pytest.param([STEPS] * 5_001, "limit of 5,000 requests", id="many"),
        (STEPS | {"Step1": {"RequestNumEvents": 10**14}}, "limit of 20,000,000"),
        ([STEPS, STEPS], "two requests are called 'r'"),
        (RERECO | {"RunWhitelist": ["1-5"]}, "RunWhitelist: expected the numbers of runs"),
        (RERECO | {"LumiList": {"1": []}}, "LumiList: selects no luminosity section"),
    ],
)
def test_a_bad_request_is_refused_with_its_file_and_key(document, message):
    with pytest.raises(BadInput) as refusal:
        load_scenario(save(document))
    assert "r.json" in str(refusal.value)
    assert message in str(refusal.value)
