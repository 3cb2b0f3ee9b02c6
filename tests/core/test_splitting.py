"""WMCore's splitting arithmetic, and the elements and chains that are made from it."""

import random
from collections import Counter

import pytest
from support import soak
from support.requests import payloads, reason, request, soak_requests

from gridfleet.core.plans import RequestPlan
from gridfleet.core.splitting import File, count_jobs, divide_into_runs, generate, split
from gridfleet.settings.work import Algorithm, Processing


@pytest.mark.parametrize(
    ("events", "keys", "jobs"),
    [
        (10000, {"time_per_event": "110s", "events_per_lumi": 100}, [400] * 25),  # 392, rounded
        (1000, {"time_per_event": "110s"}, [392, 392, 216]),
        (1000, {"time_per_event": "110s", "cores": 8}, [392, 392, 216]),
        (7200, {}, [3600, 3600]),
        (10, {"events_per_job": 1000}, [10]),
        (500, {"events_per_job": 250, "events_per_lumi": 100}, [200, 200, 100]),  # ties to even
        (700, {"events_per_job": 350, "events_per_lumi": 100}, [400, 300]),
        (100, {"events_per_job": 50, "events_per_lumi": 80}, [50, 50]),
        (100, {"events_per_job": 500, "filter_efficiency": 0.1}, [500, 500]),
        (2, {"time_per_event": "13h"}, [1, 1]),
        (0, {}, []),
    ],
)
def test_a_generator_makes_jobs_of_twelve_hours_in_whole_lumis(events, keys, jobs):
    assert [job.events for job in generate(Processing(**keys), events)] == jobs


@pytest.mark.parametrize(
    ("keys", "jobs"),
    [
        ({"splitting": "EventBased", "events_per_job": 600}, [600, 400] * 3),
        ({"splitting": "EventAwareLumiBased", "events_per_job": 1290}, [1200, 1200, 600]),
        ({"splitting": "EventAwareLumiBased", "events_per_job": 1}, [100] * 30),
        ({"splitting": "LumiBased"}, [800, 800, 800, 600]),
        ({"splitting": "FileBased", "files_per_job": 2}, [2000, 1000]),
        ({"splitting": "Harvest"}, [3000]),
    ],
)
def test_each_algorithm_splits_three_files_of_ten_lumis(keys, jobs):
    assert [job.events for job in split(Processing(**keys), [File(1000, 10)] * 3)] == jobs


@pytest.mark.parametrize("algorithm", Algorithm)
def test_splitting_loses_no_event_and_reads_every_file(algorithm):
    draw = random.Random(1).randint
    for _ in range(100):
        sizes = {key: draw(1, 9) for key in ("lumis_per_job", "files_per_job", "runs")}
        if draw(0, 1):
            sizes["runs"] = [draw(1, 9) for _ in range(sizes["runs"])]
        step = Processing(splitting=algorithm, events_per_job=draw(1, 300), **sizes)
        file, count = File(draw(1, 200), draw(1, 12)), draw(1, 9)
        jobs = list(split(step, divide_into_runs(step, [file] * count), first=5))
        assert sum(job.events for job in jobs) == file.events * count
        read = {job.first_file + n for job in jobs for n in range(job.files)}
        assert read == set(range(5, 5 + count))
        assert len(jobs) == count_jobs(step, file, count)


@pytest.mark.parametrize(
    ("files", "keys", "jobs"),
    [
        ([(1004, 10)], {}, [1004]),  # 100.4 a lumi counts as 100
        ([(1006, 10)], {}, [905, 101]),  # and 100.6 as 101, of which 9 fit
        ([(600, 1), (500, 10)], {}, [1000, 100]),  # 400 are left, for 8 lumis of 50
        ([(100, 10), (1800, 2)], {}, [1000, 900]),
        ([(900, 1), (200, 1), (50, 1)], {}, [900, 250]),
        ([(1000, 2), (0, 30), (10, 1)], {}, [1000, 10]),  # lumis without events always fit
        ([(2400, 24)], {"events_per_lumi": 600}, [1200, 1200]),  # 1000 / 600 rounds to 2
        ([(2400, 24)], {"events_per_lumi": 600, "splitting": "EventBased"}, [1200, 1200]),
    ],
)
def test_a_job_of_a_thousand_events_takes_the_lumis_that_fit_file_by_file(files, keys, jobs):
    step = Processing(events_per_job=1000, **keys)
    assert [job.events for job in split(step, [File(*each) for each in files])] == jobs


@pytest.mark.parametrize(
    ("keys", "lumis"),
    [
        ({"runs": [2, 25, 3]}, [2, 25, 3]),
        ({"runs": [2, 25, 3], "events_per_job": 12_000}, [2, 12, 12, 1, 3]),
        ({"runs": [2, 25, 3], "splitting": "LumiBased"}, [2, 8, 8, 8, 1, 3]),
        ({"runs": [2, 25, 3], "splitting": "Harvest"}, [2, 25, 3]),
        ({"runs": [2, 25, 3], "splitting": "FileBased", "files_per_job": 2}, [20, 10]),
        ({"runs": [1, 1000]}, [1, 29]),  # scaled to the input, and no run is lost
        ({"runs": 2}, [10, 20]),  # whole files, while there are enough
        ({"runs": 5}, [6] * 5),
        ({"runs": 99}, [1] * 30),
    ],
)
def test_a_job_that_is_split_by_lumis_never_crosses_runs(keys, lumis):
    spec = {"events_per_job": 10**6} | keys
    (portion,) = RequestPlan(spec=spec, dataset={"files": 3}).element_work()
    assert [job.lumis for job in portion.slices] == lumis


def test_a_job_that_is_split_by_events_has_every_lumi_that_it_reads_from():
    step = Processing(splitting="EventBased", events_per_job=250)
    jobs = split(step, [File(1000, 10, [(0, 4), (1, 6)])])
    assert [dict(job.runs) for job in jobs] == [{0: 3}, {0: 2, 1: 1}, {1: 3}, {1: 3}]


def jobs_by_task(run, to="DONE"):
    return Counter(node.split("/")[2] for node in payloads(run, to=to))


async def test_runs_are_kept_apart_all_along_a_chain():
    chain = [
        {"name": "Whole", "splitting": "FileBased", "files_per_job": 9},
        {"name": "Pairs", "splitting": "LumiBased", "lumis_per_job": 2},
        {"name": "Plots", "splitting": "Harvest"},
    ]
    dataset = {"name": "d", "files": 1, "events_per_file": 70, "lumis_per_file": 7}
    spec = request(input_dataset="d", runs=[3, 3, 1], chain=chain)
    run = await soak({"datasets": [dataset], "requests": [spec]})
    assert jobs_by_task(run) == {"Task1": 3, "Whole": 1, "Pairs": 2 + 2 + 1, "Plots": 3}


async def test_a_later_task_joins_files_of_unlike_sizes():
    chain = [{"name": "B", "events_per_job": 300}]
    run = await soak({"requests": [request(events=250, events_per_job=200, chain=chain)]})
    assert jobs_by_task(run) == {"Task1": 2, "B": 1}


@pytest.mark.parametrize(
    ("spec", "files", "jobs"),
    [
        ({"events": 2500, "events_per_job": 1}, None, [1000, 1000, 500]),
        ({"splitting": "FileBased"}, 60, [25, 25, 10]),
        ({"splitting": "FileBased", "whole_dataset": True}, 60, [60]),
        ({"splitting": "Harvest"}, 60, [1]),
        ({}, 0, []),
    ],
)
def test_an_element_is_a_thousand_jobs_or_a_block_or_a_dataset(spec, files, jobs):
    plan = RequestPlan(spec=spec, dataset=None if files is None else {"files": files})
    assert [len(portion.slices) for portion in plan.element_work()] == jobs


@pytest.mark.parametrize(("events", "end"), [(14400, "DONE"), (14401, "FAILED")])
async def test_a_file_of_one_lumi_may_take_48_hours(events, end):
    dataset = {"name": "d", "files": 2, "events_per_file": events, "lumis_per_file": 1}
    run = await soak({"datasets": [dataset], "requests": [{"name": "r", "input_dataset": "d"}]})
    assert (len(payloads(run, to=end)), run.states["element"]) == (2, {"Done": 1})


async def test_too_long_a_lumi_fails_only_its_own_job_which_never_runs():
    # Files of 600 and of 100 events, at 5 minutes each: 50 hours, and under 9.
    run = await soak_requests(request(events=700, chain=[{"name": "B", "time_per_event": "5m"}]))
    assert run.path("node", "r/1/B/1") == ["UNSUBMITTED", "FAILED"]
    assert "99305" in run.rows("node", "r/1/B/1", "FAILED")[0].reason
    assert jobs_by_task(run) == {"Task1": 2, "B": 1}
    assert reason(run, "rejected") == f"{100 / 700:.1%} of its output was made"


async def test_the_tasks_of_a_chain_read_what_their_parents_kept():
    chain = [
        {"name": "Digi", "splitting": "EventBased", "events_per_job": 100, "keep_output": False},
        {"name": "Reco", "splitting": "FileBased", "files_per_job": 4},
        {"name": "Skim", "input": "Task1", "splitting": "FileBased", "files_per_job": 2},
    ]
    run = await soak({"requests": [request(jobs=1, filter_efficiency=0.5, chain=chain)]})
    tasks = [node.split("/")[2] for node in payloads(run, to="DONE")]
    # 1200 events generated in two jobs, each of which keeps 300.
    assert sorted(tasks) == ["Digi"] * 6 + ["Reco"] * 2 + ["Skim"] + ["Task1"] * 2
    digi_done = max(run.times("node", f"r/1/Digi/{n}")[-1] for n in range(1, 7))
    assert run.times("node", "r/1/Reco/1")[0] >= digi_done
    assert run.states["publication"] == {"PUBLISHED": 2 + 2 + 1}


async def test_a_job_runs_for_its_events_times_the_time_per_event():
    spec = {"name": "r", "events": 10000, "time_per_event": "110s", "events_per_lumi": 100}
    run = await soak({"requests": [spec]})
    assert len(payloads(run, to="DONE")) == 25
    (start,), (end,) = (run.times("job", "r/1/1.1", state) for state in ("RUNNING", "EXPORTING"))
    assert end - start == pytest.approx(400 * 110, abs=60)
