"""Files are counted once each, whatever transfers, reruns and Resubmissions they take."""

from pathlib import Path

import pytest
from support import HOUR, MINUTE, query, soak
from support.commands import run

from gridfleet.analysis.files import peak
from gridfleet.common import units
from gridfleet.common.errors import BadInput
from gridfleet.scenario.expectations import Metric

SITES = """
sites = [{ name = "A", slots = 100 }, { name = "B", slots = 0 }]
grid.fts = { duration = "1m", failure_rate = 0 }
grid.condor.failure_rate = 0
"""


def task(outage, keys=""):
    return f"""{SITES}
    tasks = [{{ name = "t", jobs = 10, destination = "B", publish = false {keys} }}]
    faults = [{{ target = "B", duration = "{outage}" }}]
    """


def files(columns):
    return query("a.db", f"SELECT {columns}, count(*) FROM files GROUP BY {columns}")


def counts(run):
    return [run.metrics[f"file.{what}"] for what in ("count", "lost", "unfinished")]


async def test_a_file_that_arrives_after_a_rerun_is_not_lost_and_waits_from_its_first_making():
    run = await soak(task("6h"), db="a.db")
    assert run.states["transfer"] == {"DONE": 10, "FAILED": 10}
    assert counts(run) == [10, 0, 0]
    assert run.metrics["fts.submissions"] == 10 * (3 + 1)
    assert files("task, source, destination, attempts, outcome") == [
        ("t", "A", "B", 4, "arrived", 10)
    ]
    made, arrived = run.times("job", "t/1.1", "DONE"), run.times("transfer", "t/1.2/out1", "DONE")
    assert query("a.db", "SELECT made, arrived FROM files WHERE id = 't/1/out1'") == [
        (*made, *arrived)
    ]
    assert 6 * HOUR - made[0] < run.metrics["file.latency.p50"] < 6 * HOUR


async def test_a_file_that_three_transfers_fail_to_deliver_is_lost_once():
    run = await soak(task("3d", ", outputs_per_job = 2"))
    assert run.states["transfer"] == {"FAILED": 60}
    assert counts(run) == [20, 20, 0]
    assert run.metrics["fts.submissions"] == 20 * 3 * 3
    assert run.metrics["file.latency.max"] is None


async def test_a_policy_whose_transfers_post_job_kills_misses_an_expectation_on_files():
    changes = {"retry.transfer.max_attempts": 20, "expect": ["file.lost.share < 0.5%"]}
    run = await soak(task("3d"), changes, db="a.db")
    assert run.metrics["transfer.FAILED.share"] == 0
    assert (run.metrics["file.lost.share"], run.summary.exit_status) == (1, 3)
    assert files("outcome, reason") == [("failed", "Cancelled ASO transfer after timeout", 10)]


@pytest.mark.parametrize(
    ("keys", "changes", "outcome", "made"),
    [
        (", failure_rate = 1", {}, "failed", False),
        ("", {"actions": [{"at": "30m", "task": "t", "command": "kill"}]}, "killed", False),
        ("", {"until": "30m"}, "unfinished", False),
        ("", {"until": "2h"}, "unfinished", True),
    ],
)
async def test_every_output_is_owed_from_the_start_and_lost_until_it_arrives(
    keys, changes, outcome, made
):
    run = await soak(task("3d", keys), changes, db="a.db")
    assert counts(run) == [10, 10, 10 if outcome == "unfinished" else 0]
    assert files("outcome, destination, made NOTNULL") == [(outcome, "B", made, 10)]


async def test_a_file_exists_from_its_jobs_end_though_its_transfer_is_never_injected():
    changes = {"daemons.post_job.injection_failure_rate": 1, "daemons.post_job.timeout": "1h"}
    await soak(task("1m"), changes | {"daemons.job_wrapper.injection_failure_rate": 1}, db="a.db")
    assert files("outcome, attempts, made NOTNULL") == [("failed", 0, True, 10)]


async def test_work_that_starts_done_has_arrived_and_has_no_latency():
    run = await soak(f"""{SITES}
    tasks = [{{ jobs = 2, state = "DONE" }}, {{ name = "none", outputs_per_job = 0 }}]
    transfers = [{{ count = 3, state = "DONE" }}]
    jobs = [{{ count = 2 }}]
    """)
    assert counts(run) == [5, 0, 0]
    assert run.metrics["file.latency.max"] is None


def request(others=""):
    return f"""{SITES}
    [[requests]]
    name = "mc"
    events = 600
    events_per_job = 100
    time_per_event = "6s"
    jobs_per_element = 2
    destination = "B"
    {others}
    """


async def test_resubmissions_deliver_the_files_of_their_original():
    text = request("""
    failure_rate = 0.7
    [[requests]]
    name = "first"
    resubmits = "mc"
    failure_rate = 0.7
    [[requests]]
    name = "second"
    resubmits = "first"
    """)
    run = await soak(text, {"retry.node.max_attempts": 1}, db="a.db")
    failed = [row.id.partition("/")[0] for row in run.rows("node", to="FAILED")]
    assert set(failed) == {"mc", "first"}
    assert counts(run) == [6, 0, 0]
    assert files("request, attempts") == [("mc", 1, 6)]
    assert query("a.db", "SELECT count(*) FROM transfers t JOIN files f ON f.id = t.file") == [(6,)]


async def test_the_jobs_of_an_element_that_never_starts_are_owed():
    changes = {"daemons.agent.enabled": False, "until": "2h"}
    run = await soak(request(), changes, db="a.db")
    assert not run.states["node"]
    assert counts(run) == [6, 6, 6]
    assert query("a.db", "SELECT max(id) FROM files") == [("mc/3/2/out1",)]


async def test_filters_select_files_and_their_submissions():
    expected = {
        "file[destination=B].lost": 2,
        "file[user=ann].lost.share": 0,
        "file[task=in].count": 3,
        "file[source=A,user=ann].lost": None,
        "fts[destination=B].submissions": 2 * 3,
        "fts[destination=B].submissions.peak": 2,
        "fts[source=C].submissions": 3,
        "fts[source=A,user=ann].submissions": None,
    }
    run = await soak(
        f"""{SITES}
        faults = [{{ target = "B", duration = "3d" }}]
        transfers = [
            {{ name = "out", count = 2, source = "A", destination = "B" }},
            {{ name = "in", count = 3, source = "C", destination = "A", user = "ann" }},
        ]""",
        {"expect": [f"{name} >= 0" for name in expected], "sites": [{"name": s} for s in "ABC"]},
    )
    assert {name: run.metrics[name] for name in expected} == expected
    assert (run.metrics["file.lost.share"], run.metrics["fts.submissions.peak"]) == (2 / 5, 5)
    assert MINUTE <= run.metrics["file.latency.max"] < 10 * MINUTE


@pytest.mark.parametrize(
    ("minutes", "most"), [([], 0), ([0, 60, 120], 1), ([50, 55, 65, 70], 4), ([0, 0, 59, 61], 3)]
)
def test_the_peak_is_that_of_any_sixty_minutes(minutes, most):
    assert peak([each * units.MINUTE for each in minutes]) == most


@pytest.mark.parametrize("name", ["file.FAILED", "fts.latency.p95", "file[site=A].lost"])
def test_a_metric_that_files_do_not_have_is_refused(name):
    with pytest.raises(BadInput):
        Metric.parse(name)


@pytest.mark.parametrize(
    ("expect", "warned"), [("transfer.FAILED.share < 0.5%", True), ("file.lost <= 10", False)]
)
def test_a_sweep_that_ticks_a_setting_tells_of_lost_files_that_were_not_judged(expect, warned):
    # PostJob kills the transfers after a day, so none is FAILED and all ten files are lost.
    source = f'{task("3d")}\nexpect = ["{expect}"]\nretry.transfer.max_attempts = 20'
    Path("s.toml").write_text(source)
    said = " ".join(run("sweep", "s.toml", "--seeds", "1", "--jobs", "1").stdout.split())
    assert ("loses as much as 100% of its files" in said) == warned
    run("report", "-o", "s.html")
    assert ("loses as much as 100% of its files" in Path("s.html").read_text()) == warned
