"""WMCore's splitting arithmetic, and the elements and chains that are made from it."""

import random

import pytest
from request_support import payloads, request
from support import soak

from gridfleet.daemons.model.plans import Plan
from gridfleet.daemons.model.splitting import File, count_jobs, generate, split
from gridfleet.daemons.model.work import Algorithm, Processing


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
        ({"splitting": "Harvest", "runs": 3}, [1000] * 3),
    ],
)
def test_each_algorithm_splits_three_files_of_ten_lumis(keys, jobs):
    assert [job.events for job in split(Processing(**keys), [File(1000, 10)] * 3)] == jobs


@pytest.mark.parametrize("algorithm", Algorithm)
def test_splitting_loses_no_event_and_reads_every_file(algorithm):
    draw = random.Random(1).randint
    for _ in range(100):
        sizes = {key: draw(1, 9) for key in ("lumis_per_job", "files_per_job", "runs")}
        step = Processing(splitting=algorithm, events_per_job=draw(1, 300), **sizes)
        file, count = File(draw(1, 200), draw(1, 12)), draw(1, 9)
        jobs = list(split(step, [file] * count, first=5))
        assert sum(job.events for job in jobs) == file.events * count
        read = {job.first_file + n for job in jobs for n in range(job.files)}
        assert read == set(range(5, 5 + count))
        assert len(jobs) == count_jobs(step, file, count)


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
    plan = Plan(spec=spec, dataset=None if files is None else {"files": files})
    assert [len(portion.slices) for portion in plan.portions()] == jobs


@pytest.mark.parametrize(("events", "element"), [(14400, "Done"), (14401, "Failed")])
async def test_one_lumi_of_over_48_hours_cannot_be_split(events, element):
    dataset = {"name": "d", "files": 1, "events_per_file": events, "lumis_per_file": 1}
    run = await soak({"datasets": [dataset], "requests": [{"input_dataset": "d"}]})
    assert run.states["element"] == {element: 1}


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
