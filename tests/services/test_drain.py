"""A site in drain starts no job, and leaves alone those that are running."""

import pytest
from support import DAY, HOUR, MINUTE, soak
from support.commands import ask, scenario_file

from gridfleet.services.job_run import WorkerNode

SITES = [{"name": "A", "slots": 2}, {"name": "B", "slots": 2}]
DRAIN = {"name": "d", "kind": "drain", "target": "A", "at": "30m", "duration": "1d"}
ONLY_AT_A = {"name": "t", "jobs": 4, "runtime": "1h", "site_whitelist": ["A"], "destination": "B"}
DRAINED = {"sites": SITES, "tasks": [ONLY_AT_A], "faults": [DRAIN]}


def causes(run):
    return {(each["cause"]["verdict"], each["cause"]["code"]) for each in run.summary.why}


async def test_running_jobs_finish_and_deliver_and_idle_ones_wait_for_the_end():
    run = await soak(DRAINED)
    starts = [0, 0, *[DAY + 30 * MINUTE] * 2]
    assert run.times("job", to="IMPORTING") == pytest.approx(starts, abs=2 * MINUTE)
    assert run.times("node", to="DONE")[1] < 2 * HOUR
    assert (run.metrics["job.wasted_core_hours"], run.summary.violations) == (0, [])


async def test_idle_jobs_that_may_run_elsewhere_do():
    run = await soak(DRAINED, {"tasks.t.site_whitelist": [], "tasks.t.jobs": 8})
    assert [time // HOUR for time in run.times("job", to="IMPORTING")] == [0, 0, 0, 0, 1, 1, 2, 2]


async def test_a_retry_returns_to_its_last_site_if_every_other_is_draining():
    task = ONLY_AT_A | {"site_whitelist": [], "failure_rate": 1, "exit_codes": {"8021": 1}}
    drain = DRAIN | {"at": "0s", "duration": "never"}
    run = await soak({"sites": SITES, "tasks": [task], "faults": [drain]})
    assert run.states["job"] == {"ERROR": 4 * 3}


async def test_a_recurring_drain_lets_jobs_start_only_between_its_windows():
    changes = {"faults.d.every": "4h", "faults.d.duration": "200m", "tasks.t.jobs": 6}
    run = await soak(DRAINED, changes)
    starts = [0, 0, *[230 * MINUTE] * 2, *[470 * MINUTE] * 2]
    assert run.times("job", to="IMPORTING") == pytest.approx(starts, abs=2 * MINUTE)
    assert run.summary.finished


async def test_why_blames_a_drain_for_idle_jobs_and_not_for_running_ones():
    assert causes(await soak(DRAINED, {"until": "45m"})) == {
        ("blocked", "drain"),
        ("waiting", "running"),
    }
    stuck = await soak(DRAINED, {"faults.d.duration": "never"})
    assert (causes(stuck), stuck.summary.violations) == ({("impossible", "drain")}, [])
    assert "A is draining for good (fault d)" in stuck.summary.why[0]["cause"]["reason"]


async def test_the_checker_catches_a_job_that_starts_in_a_drain(monkeypatch):
    started_before = ONLY_AT_A | {"jobs": 1, "state": "RUNNING", "job_state": "RUNNING"}
    run = await soak(DRAINED | {"tasks": [started_before]}, {"faults.d.at": "0s"})
    assert run.summary.violations == []
    monkeypatch.setattr(WorkerNode, "next_start", lambda _, time: time)
    violation, _ = (await soak(DRAINED)).summary.violations
    assert violation["invariant"] == "outages-hold"
    assert "while A was draining" in violation["message"]


@pytest.mark.parametrize(
    ("changes", "warned"),
    [
        (["grid.condor.idle_timeout=23h"], True),
        (["grid.condor.idle_timeout=25h"], False),
        (["grid.condor.idle_timeout=23h", "tasks.t.site_whitelist=A,B"], False),
        (["faults.d.duration=never"], True),
        ([], False),
    ],
)
def test_check_warns_if_jobs_have_no_open_site_for_longer_than_they_may_be_idle(changes, warned):
    options = [word for change in ["tasks.t.at=30m", *changes] for word in ("--set", change)]
    answer = ask("check", scenario_file(DRAINED), *options, db=None, status=(0, 3))
    assert ("sites-closed" in [each["code"] for each in answer["warnings"]]) == warned
