"""CRS jobs and their files: the states, a person's commands, and jobs that start late."""

import pytest
from support import MINUTE
from support.job_runs import commands, one_job, outage, site, soak_jobs

pytestmark = pytest.mark.usefixtures("polled_in_campaign")

NORMAL = ["CREATED", "QUEUED", "SUBMITTED", "IMPORTING", "RUNNING", "EXPORTING", "DONE"]
TAPE = [{"type": "HPSS"}]
LIVE = ["CREATED", "QUEUED", "STAGING", "SUBMITTED", "IMPORTING", "RUNNING", "EXPORTING", "RETRY"]
RESTING = ["HELD", "ERROR", "KILLED"]


async def test_a_job_and_its_files_follow_the_normal_progression():
    run = await soak_jobs(one_job())
    assert run.path("job", "j") == NORMAL
    assert run.times("job", "j")[3:] == [0, 1 * MINUTE, 6 * MINUTE, 7 * MINUTE]
    assert run.path("input_file", "j/in1") == ["NULL", "IMPORTING", "DONE"]
    assert run.path("output_file", "j/out1") == ["NULL", "FOUND", "EXPORTING", "DONE"]


@pytest.mark.parametrize(
    ("setting", "state", "reason"),
    [
        ("hold_rate", "HELD", "held by Condor"),
        ("vanish_rate", "ERROR", "Condor (10): the job vanished"),
    ],
)
async def test_a_run_that_condor_loses_ends_its_job_in_crs_and_in_dirac(setting, state, reason):
    run = await soak_jobs(one_job(), {f"grid.condor.{setting}": 1})
    assert run.path("job", "j") == [*NORMAL[:5], state]
    assert run.reasons("job", state) == {reason: 1}
    assert run.reports()[-1] == ("Failed", reason, None, "submitd")
    assert run.path("output_file", "j/out1") == ["NULL"]


@pytest.mark.parametrize(
    ("setting", "reason", "input_end", "output_path"),
    [
        ("condor.missing_output_rate", "export (60)", "DONE", ["NULL", "NOT_FOUND"]),
        (
            "wrapper.failures.output_data",
            "export (60)",
            "DONE",
            ["NULL", "FOUND", "EXPORTING", "ERROR"],
        ),
        ("wrapper.failures.input_data", "import (40)", "ERROR", ["NULL"]),
        ("wrapper.failures.missing_executable", "execution (50)", "DONE", ["NULL"]),
        ("condor.failure_rate", "execution (50)", "DONE", ["NULL"]),
    ],
)
async def test_an_error_marks_only_the_files_that_it_struck(
    setting, reason, input_end, output_path
):
    run = await soak_jobs(
        one_job(), {f"grid.{setting}": 1, "daemons.job_wrapper.max_reschedules": 0}
    )
    assert run.rows("job", to="ERROR")[0].reason.startswith(reason)
    assert run.path("input_file", "j/in1") == ["NULL", "IMPORTING", input_end]
    assert run.path("output_file", "j/out1") == output_path


@pytest.mark.parametrize("state", ["CREATED", "DONE"])
async def test_auto_remove_drops_only_done_jobs_and_keeps_their_history(state):
    jobs = [
        {"name": "gone", "auto_remove": True, "state": state},
        {"name": "kept"},
        {"name": "bad", "auto_remove": True, "failure_rate": 1},
    ]
    run = await soak_jobs({"jobs": [{"runtime": "2m", **job} for job in jobs]})
    assert run.sql("SELECT name FROM job WHERE removed") == [("gone",)]
    assert run.path("job", "gone") == NORMAL[NORMAL.index(state) :]


async def test_a_job_that_is_not_submitted_waits_until_an_operator_submits_it():
    run = await soak_jobs(one_job(submit=False) | commands(("10m", "submit")))
    assert run.times("job", "j", "QUEUED") == [10 * MINUTE]
    assert run.states["job"] == {"DONE": 1}


@pytest.mark.parametrize("state", [*LIVE, *RESTING, "DONE"])
@pytest.mark.mostly_campaign
async def test_a_job_may_start_in_any_state_and_runs_on_to_an_end(state):
    run = await soak_jobs(one_job(state=state, age="30s", attempt=2, inputs=TAPE))
    full = [*NORMAL[:2], "STAGING", *NORMAL[2:]]
    onward = ["RETRY", *full[1:]] if state == "RETRY" else [state]
    assert run.path("job", "j") == (full[full.index(state) :] if state in full else onward)
    assert run.rows("job")[-1].attempt == (3 if state == "RETRY" else 2)
    status = {"HELD": "Failed", "ERROR": "Failed", "KILLED": "Killed"}.get(state, "Done")
    assert run.states["report"] == {status: 1}
    assert run.states["output_file"] == {"DONE" if status == "Done" else "NULL": 1}
    assert run.sql("SELECT * FROM diracx_log WHERE ignored IS NOT NULL") == []


@pytest.mark.parametrize(
    ("state", "age", "minutes_left"),
    [("RUNNING", "2m", 4), ("RUNNING", "1h", 1), ("IMPORTING", "1h", 6), ("EXPORTING", "1h", 0)],
)
async def test_age_shortens_only_the_step_that_a_job_starts_in(state, age, minutes_left):
    run = await soak_jobs(one_job(state=state, age=age))
    assert run.times("job", "j", "DONE") == [minutes_left * MINUTE]


@pytest.mark.parametrize("state", ["IMPORTING", "RUNNING", "EXPORTING"])
async def test_a_job_that_starts_in_a_slot_meets_the_same_dangers_as_any(state):
    job = one_job(state=state) | site(1)
    run = await soak_jobs(job | outage("T1_US_BNL", "30s", "1h", "fail"))
    assert run.reasons("job", "ERROR") == {"Condor (10): outage at T1_US_BNL": 1}
    run = await soak_jobs(job, {"grid.wrapper.failures.sending_requests": 1}, polled=False)
    assert run.reports()[-1][:2] == ("Failed", "Failed sending requests")


@pytest.mark.parametrize("state", [*LIVE, "HELD"])
async def test_a_killed_job_can_be_reset_and_submitted_again(state):
    actions = commands(("0s", "kill"), ("2m", "reset"), ("4m", "submit"))
    run = await soak_jobs(one_job(state=state, inputs=TAPE) | site(1) | actions)
    assert run.path("job", "j") == [state, "KILLED", *NORMAL[:2], "STAGING", *NORMAL[2:]]
    assert run.times("job", "j")[1:4] == [0, 2 * MINUTE, 4 * MINUTE]
    for entity in ("input_file", "output_file"):
        assert run.states[entity] == {"DONE": 1}
    assert run.states["report"] == {"Done": 1}


async def test_a_kill_frees_the_slot_at_once():
    jobs = {"jobs": [{"name": "j", "runtime": "9h"}, {"name": "next", "runtime": "1m"}]}
    run = await soak_jobs(jobs | site(1) | commands(("5m", "kill")))
    assert run.times("job", "next", "IMPORTING") == [5 * MINUTE]
    assert run.reports()[-1] == ("Killed", "killed by a person", None, "submitd")


async def test_a_run_that_is_killed_before_dirac_heard_of_it_still_begins_as_received():
    actions = commands(("1m", "reset"), ("1m", "submit"), ("1m", "kill"))
    run = await soak_jobs(one_job(state="ERROR") | actions)
    assert run.path("report", "j") == ["Failed", "Received", "Killed"]


async def test_a_reset_gives_a_job_its_reschedules_back():
    actions = commands(("10m", "reset"), ("10m", "submit"))
    run = await soak_jobs(one_job() | actions, {"grid.wrapper.failures.directory": 1})
    assert [row.attempt for row in run.rows("job", to="ERROR")] == [4, 8]


ALLOWED = {"kill": [*LIVE, "HELD"], "reset": RESTING, "submit": ["CREATED"]}


@pytest.mark.parametrize("command", ALLOWED)
async def test_a_command_is_refused_in_the_wrong_state_and_names_the_right_ones(command):
    states = [*LIVE, *RESTING, "DONE"]
    source = {
        "jobs": [{"name": s, "state": s, "inputs": TAPE, "runtime": "1m"} for s in states],
        "actions": [{"job": s, "command": command} for s in states],
    }
    run = await soak_jobs(source)
    moved = [row.id for row in run.rows("job") if row.actor == "operator"]
    assert moved == [state for state in states if state in ALLOWED[command]]
    refusals = run.sql("SELECT refusal FROM action ORDER BY id")
    for state, (refusal,) in zip(states, refusals, strict=True):
        if state not in ALLOWED[command]:
            told, _, legal = refusal.partition(", and must be ")
            assert told == f"cannot {command} job '{state}': it is {state}"
            assert set(legal.split(" or ")) == set(ALLOWED[command])
