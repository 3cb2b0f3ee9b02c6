"""Resubmitting a task gives its failed nodes a new round of attempts."""

import pytest
from support import DAY, HOUR, MINUTE, query, soak
from support.commands import DB, ask, refusal, run, scenario_file

from gridfleet.common.retry import RetryPolicy
from gridfleet.daemons.post_job import PostJobSettings

RESUBMIT = {"at": "2d", "task": "skim", "command": "resubmit"}
BAD_SITE = {
    "sites": [{"name": "A", "slots": 4, "failure_rate": 1}, {"name": "B", "slots": 4}],
    "tasks": [{"name": "skim", "jobs": 2, "site_whitelist": ["A"], "destination": "B"}],
    "grid": {"condor": {"exit_codes": {"8021": 1}}},
    "retry": {"node": {"cooloff": "1h", "backoff": "linear"}},
}


async def test_the_second_round_has_all_its_attempts_and_starts_its_backoff_again():
    done = await soak(BAD_SITE | {"actions": [RESUBMIT]})
    a_round = ["UNSUBMITTED", *["RUNNING", "COOLOFF"] * 2, "RUNNING", "FAILED"]
    assert done.path("node", "skim/1") == a_round * 2
    jobs = [row.id for row in done.rows("job", to="CREATED") if row.id.startswith("skim/1.")]
    assert jobs == [f"skim/1.{attempt}" for attempt in range(1, 7)]
    times = done.times("node", "skim/1")
    assert times[7] == 2 * DAY
    waits = [times[place + 1] - times[place] for place in (2, 4, 9, 11)]
    assert waits == pytest.approx([HOUR, 2 * HOUR] * 2, abs=MINUTE)
    assert done.summary.cooloffs["node"]["configured"]["max"] == 2 * HOUR
    assert done.summary.violations == []


async def test_the_second_round_has_draws_of_its_own_and_leaves_done_nodes_alone():
    task = {"name": "skim", "jobs": 200, "failure_rate": 0.5, "outputs_per_job": 0}
    done = await soak({"tasks": [task], "actions": [RESUBMIT]}, {"retry.node.max_attempts": 1})
    assert len(done.rows("node", to="DONE")) == done.states["node"]["DONE"]
    assert done.states["node"]["FAILED"] == pytest.approx(200 / 4, abs=20)


async def test_output_that_a_second_round_delivers_is_published_once():
    outage = {"kind": "storage-full", "target": "B", "duration": "1d"}
    changes = {"sites.A.failure_rate": 0, "tasks.skim.publish": True}
    done = await soak(BAD_SITE | {"actions": [RESUBMIT], "faults": [outage]}, changes)
    assert done.states["transfer"] == {"DONE": 2, "FAILED": 2}
    assert done.states["publication"] == {"PUBLISHED": 2}
    assert (done.metrics["file.count"], done.metrics["file.lost"]) == (2, 0)
    assert done.metrics["file.latency.p50"] == pytest.approx(2 * DAY, abs=HOUR)
    assert done.metrics["job.wasted_core_hours"] == done.metrics["job.core_hours"] / 2
    assert done.summary.violations == []


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"actions": [RESUBMIT | {"at": "1h", "command": "kill"}, RESUBMIT]}, "it was killed"),
        ({"tasks.skim.failure_limit": 0}, "it passed its failure limit"),
        ({"sites.A.failure_rate": 0}, "none of its nodes is FAILED"),
        ({"actions": [RESUBMIT | {"site_blacklist": ["A"]}]}, "the site lists leave no site"),
    ],
)
async def test_a_refused_resubmission_changes_nothing_and_says_why(changes, why):
    done = await soak(BAD_SITE | {"actions": [RESUBMIT]}, changes)
    assert len(done.rows("node", to="UNSUBMITTED")) == 2
    assert any(f"cannot resubmit task 'skim': {why}" in note for note in done.summary.notices)


async def test_the_checker_counts_the_attempts_of_each_round(monkeypatch):
    def lenient(_settings, default: RetryPolicy, _job_type):
        return default.replace(max_attempts=2)

    monkeypatch.setattr(PostJobSettings, "policy", lenient)
    done = await soak(BAD_SITE | {"actions": [RESUBMIT]}, {"retry.node.max_attempts": 1})
    assert {each["message"] for each in done.summary.violations} == {
        "attempt 1 was retried, but max_attempts is 1",
        "attempt 3 was retried, but max_attempts is 1 from attempt 3 on",
    }


def test_a_finished_run_is_resubmitted_to_other_sites_from_the_command_line():
    run("soak", scenario_file(BAD_SITE))
    wasted = ask("status")["metrics"]["job.wasted_core_hours"]
    assert "did you mean 'skim'" in refusal("task", "resubmit", "skin")
    assert "leave no site" in refusal("task", "resubmit", "skim", "--site-blacklist", "A")
    assert "gridfleet task resubmit skim" in run("why", "node", "skim/1").stdout
    answer = ask("task", "resubmit", "skim", "--site-whitelist", "b")
    assert answer == {"id": "skim", "nodes": {"UNSUBMITTED": 2}}
    assert ask("status")["metrics"]["job.wasted_core_hours"] == wasted
    assert ask("soak", "--resume")["states"]["node"] == {"DONE": 2}
    assert query(DB, "SELECT site FROM job WHERE name LIKE '%.4'") == [("B",), ("B",)]


def test_a_task_is_killed_from_the_command_line():
    run("init", scenario_file(BAD_SITE))
    run("task", "kill", "skim")
    assert ask("soak", "--resume")["states"]["node"] == {"KILLED": 2}
