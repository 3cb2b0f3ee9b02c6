"""Every report of DIRAC's job wrapper, for each way that a run can go."""

import pytest
from support import MINUTE, query
from support.job_runs import one_job, reports, soak_jobs

import gridfleet

pytestmark = pytest.mark.usefixtures("polled_in_campaign")

MATCHED = [("Matched", "Assigned")]
SANDBOX = [*MATCHED, ("Running", "Job Initialization"), ("Running", "Downloading InputSandbox")]
LFN = ("Running", "Downloading InputSandbox LFN(s)")
INPUT = [*SANDBOX, ("Running", "Input Data Resolution")]
PAYLOAD = [*INPUT, ("Running", "Application")]
ERRORS = [*PAYLOAD, ("Completing", "Application Finished With Errors")]
UPLOAD = [
    *PAYLOAD,
    ("Completing", "Application Finished Successfully"),
    ("Completing", "Uploading Output Sandbox"),
]
DATA = [*UPLOAD, ("Completing", "Output Sandbox Uploaded"), ("Completing", "Uploading Output Data")]
UPLOADED = [*DATA, ("Completing", "Output Data Uploaded")]
DONE = ("Done", "Execution Complete")
EXCEPTION = "Exception During Execution"
PENDING = {"grid.wrapper.pending_requests_rate": 1}


def failing(step):
    return {f"grid.wrapper.failures.{step}": 1}


def exiting(code):
    return {"grid.condor.failure_rate": 1, "grid.condor.exit_codes": {str(code): 1}}


def from_wrapper(steps):
    return [(status, minor, None, "JobWrapper") for status, minor in steps]


def from_submitd(minor):
    return [
        ("Received", minor, "Unknown", "submitd"),
        ("Waiting", "Submitted to Condor", None, "submitd"),
    ]


ASKED = [*ERRORS, ("Completing", "Going to reschedule job")]
RESCHEDULES = [
    (failing("directory_exists"), MATCHED, "Working Directory already exists"),
    (failing("directory"), MATCHED, "Could Not Create Working Directory"),
    (failing("initialization"), MATCHED, "Job Wrapper Initialization"),
    (
        failing("input_sandbox"),
        [*SANDBOX, ("Running", "Failed Downloading InputSandbox")],
        "Downloading InputSandbox",
    ),
    (
        failing("input_sandbox_lfn"),
        [*SANDBOX, LFN, ("Running", "Failed Downloading InputSandbox LFN(s)")],
        "Downloading InputSandbox",
    ),
    (failing("input_data"), INPUT, "Input Data Resolution"),
    (
        failing("thread_incomplete"),
        [*PAYLOAD, ("Failed", "Application thread did not complete")],
        EXCEPTION,
    ),
    (failing("thread_error"), [*PAYLOAD, ("Failed", "Application thread failed")], EXCEPTION),
    (
        failing("watchdog"),
        [*PAYLOAD, ("Failed", "Watchdog identified this job as stalled")],
        EXCEPTION,
    ),
    (
        {"grid.wrapper.wall_limit": "2m"},
        [*PAYLOAD, ("Failed", "Job has exceeded maximum wall clock time")],
        EXCEPTION,
    ),
    (exiting(222), ASKED, "JobWrapper execution"),
    (exiting(1502), ASKED, "JobWrapper execution"),
    (failing("output_sandbox"), UPLOAD, "Uploading Outputs"),
    (failing("output_data"), [*DATA, ("Failed", "Uploading Output Data")], "Uploading Outputs"),
]
ENDS = [
    ({}, [*UPLOADED, DONE]),
    ({"grid.wrapper.sandbox_lfns": True}, [*SANDBOX, LFN, *UPLOADED[len(SANDBOX) :], DONE]),
    (PENDING, [*UPLOADED, ("Completed", "Execution Complete"), DONE]),
    (failing("missing_executable"), [*INPUT, ("Failed", "Application not found")]),
    (exiting(8021), [*ERRORS, ("Failed", "Application Finished With Errors")]),
    (exiting(8021) | PENDING, [*ERRORS, ("Failed", "Pending Requests")]),
    (exiting(8021) | failing("sending_requests"), [*ERRORS, ("Failed", "Failed sending requests")]),
    (failing("sending_requests"), [*UPLOADED, ("Failed", "Failed sending requests")]),
    ({"grid.condor.missing_output_rate": 1}, [*DATA, ("Failed", "Uploading Output Data")]),
    (
        failing("thread_error") | {"daemons.job_wrapper.reschedule_after_watchdog": False},
        [*PAYLOAD, ("Failed", "Application thread failed")],
    ),
]


def named(table):
    return ["+".join(key.rpartition(".")[2] for key in row[0]) or "success" for row in table]


@pytest.mark.parametrize(("settings", "steps", "minor"), RESCHEDULES, ids=named(RESCHEDULES))
@pytest.mark.mostly_campaign
async def test_a_failing_step_reschedules_three_times_and_then_fails(settings, steps, minor):
    run = await soak_jobs(one_job(runtime="3m"), settings)
    for attempt, status in enumerate(["Rescheduled"] * 3 + ["Failed"], start=1):
        assert run.reports(attempt) == [
            *from_submitd("Job accepted" if attempt == 1 else "Job Rescheduled"),
            *from_wrapper(steps),
            (status, minor, f"Failed {minor}", "JobWrapper"),
        ]
    assert run.path("report", "j") == [status for status, *_ in run.reports()]
    assert (len(run.rows("job", to="RETRY")), run.states["job"]) == (3, {"ERROR": 1})


@pytest.mark.parametrize(("settings", "steps"), ENDS, ids=named(ENDS))
async def test_other_runs_end_without_a_reschedule(settings, steps):
    run = await soak_jobs(one_job(), settings)
    assert run.reports() == [*from_submitd("Job accepted"), *from_wrapper(steps)]
    assert run.path("report", "j") == [status for status, *_ in run.reports()]
    assert run.states["job"] == {"DONE" if steps[-1] == DONE else "ERROR": 1}


async def test_a_job_without_output_uploads_no_data():
    run = await soak_jobs(one_job(outputs=0))
    assert run.reports()[-2:] == from_wrapper([("Completing", "Output Sandbox Uploaded"), DONE])


async def test_a_job_without_output_cannot_fail_to_upload_it():
    run = await soak_jobs(one_job(outputs=0), failing("output_data"))
    assert run.states["job"] == {"DONE": 1}


async def test_completed_becomes_done_when_the_failover_requests_finish():
    run = await soak_jobs(one_job(), PENDING | {"grid.wrapper.failover_time": "10m"})
    assert run.times("job", to="DONE") == run.times("report", to="Completed") == [7 * MINUTE]
    assert run.times("report", to="Done") == [17 * MINUTE]


async def test_reschedules_wait_their_delays_and_the_last_repeats():
    settings = {"daemons.job_wrapper.reschedule_delays": ["2m", "5m"]}
    run = await soak_jobs(one_job(), failing("directory") | settings)
    pairs = zip(run.times("job", to="RETRY"), run.times("job", to="QUEUED")[1:], strict=True)
    assert [queued - failed for failed, queued in pairs] == [2 * MINUTE, 5 * MINUTE, 5 * MINUTE]


async def test_each_run_of_a_job_has_its_own_draws():
    run = await soak_jobs(
        one_job(count=400, runtime="1m"), {"grid.wrapper.failures.input_data": 0.5}, polled=False
    )
    assert run.states["job"]["ERROR"] == pytest.approx(400 / 2**4, abs=15)  # 3 sigma


@pytest.mark.parametrize("settings", [{}, failing("directory"), {"grid.condor.hold_rate": 1}])
async def test_a_local_job_runs_like_any_other_and_reports_nothing(settings):
    local, remote = (
        await soak_jobs(one_job(local=True), settings),
        await soak_jobs(one_job(), settings),
    )
    assert local.rows("job") == remote.rows("job")
    assert local.reports() == local.rows("report") == []


async def test_the_wrapper_being_down_delays_the_reports_but_not_the_payload():
    async with gridfleet.load(one_job(), db="down.db") as fleet:
        await fleet.cycle("submitd")
        await fleet.advance("5h")
        await fleet.cycle("stalled_job_agent")
        assert (await fleet.get("report", "j")).state == "Waiting"
        await fleet.cycle("job_wrapper")
        assert (await fleet.get("job", "j")).state == "DONE"
    prompt = await soak_jobs(one_job())
    assert reports("down.db") == prompt.reports()
    for statement in ("SELECT at FROM diracx_log", "SELECT started, ends FROM condor_run"):
        assert query("down.db", statement) == prompt.sql(statement)
