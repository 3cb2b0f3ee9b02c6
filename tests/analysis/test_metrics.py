"""Metrics and expectations, against arithmetic."""

from pathlib import Path

import pytest
from rich.console import Console
from support import DAY, HOUR, MINUTE, soak
from support.commands import run

from gridfleet.analysis.statistics import statistic
from gridfleet.cli import output
from gridfleet.cli.status import print_summary
from gridfleet.common.errors import BadInput
from gridfleet.scenario.expectations import FILTER_KEYS, Dimension, Expectation, Metric
from gridfleet.sweep.aggregate import RunResult, _mean
from gridfleet.sweep.intervals import unseen_share

# One slot to B, so its four files take 10, 20, 30 and 40 minutes. The file to C fails three times.
FILES = """
sites = [{ name = "A" }, { name = "B" }, { name = "C" }]
transfers = [
    { name = "good", count = 4, source = "A", destination = "B", user = "ann", size = "3GB" },
    { name = "good-not", source = "A", destination = "C", user = "bob" },
]
links = [{ destination = "B", slots_per_link = 1 }, { destination = "C", failure_rate = 1 }]
retry.transfer = { cooloff = "1h", backoff = "linear" }
daemons.retry_manager.interval = "0s"
daemons.asynch_transfer.interval = "0s"
"""

# Each run holds its slot for one hour. A has one slot and two jobs, and B three slots and one job.
JOBS = """
sites = [{ name = "A", slots = 1 }, { name = "B", slots = 3 }, { name = "C", slots = 0 }]
grid.wrapper = { import_time = "0s", export_time = "0s" }
[[jobs]]
name = "good"
count = 2
cores = 4
at = "5h"
site_whitelist = ["A"]
[[jobs]]
name = "bad"
at = "5h"
site_whitelist = ["B"]
failure_rate = 1
"""


async def measure(source, names, changes=None):
    bounds = {n: "0s" if Metric.parse(n).dimension is Dimension.TIME else "0" for n in names}
    expect = [f"{name} >= {bound}" for name, bound in bounds.items()]
    metrics = (await soak(source, {"expect": expect, **(changes or {})})).metrics
    return {name: metrics[name] for name in names}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("min", 1), ("max", 10), ("mean", 4), ("total", 20), ("median", 3)],
        *[("p0", 1), ("p25", 2), ("p50", 3), ("p90", 7.6), ("p99.5", 9.88), ("p100", 10)],
    ],
)
def test_percentiles_interpolate_between_ranks(name, value):
    assert statistic(name, [1, 2, 3, 4, 10]) == pytest.approx(value)
    assert statistic(name, [7]) == 7
    assert statistic(name, []) is None


async def test_counts_shares_and_times_of_transfers():
    expected = {
        "transfer.count": 5,
        "transfer.DONE": 4,
        "transfer.failed.share": 0.2,
        "transfer.unsuccessful": 1,
        "transfer.unsuccessful.share": 0.2,
        "transfer.bytes": 12e9,
        "transfer.latency.mean": 25 * MINUTE,
        "transfer.latency.p95": 38.5 * MINUTE,
        "transfer.attempts.total": 4 + 3,
        "transfer.cooloff.min": HOUR,
        "transfer.cooloff.max": 2 * HOUR,
        "transfer[destination=C].FAILED.share": 1,
        "transfer[destination=B].FAILED.share": 0,
        "transfer[task=good].count": 4,
        "transfer[source=A, user=bob].attempts.mean": 3,
        "transfer[destination=B, user=bob].count": 0,
        "transfer[destination=B, user=bob].DONE.share": None,
        "transfer[destination=C].latency.p50": None,
        "publication[user=ann].PUBLISHED": 4,
    }
    assert await measure(FILES, expected) == pytest.approx(expected)


async def test_core_hours_weigh_cores_and_slot_use_does_not():
    expected = {
        "job.core_hours": 2 * 4 + 1,
        "job.wasted_core_hours": 1,
        "job[site=A].core_hours": 8,
        "job[task=good].wasted_core_hours": 0,
        "job.slot_use": 3 / (4 * 2),
        "job[site=A].slot_use": 1,
        "job[site=B].slot_use": 1 / (3 * 2),
        "job[task=bad].slot_use": 1 / 4,
        "job[site=C].slot_use": None,
        "input_file.recalls.mean": None,
    }
    assert await measure(JOBS, expected) == pytest.approx(expected)


async def test_a_run_that_is_cut_off_counts_up_to_the_cut():
    expected = {"job.core_hours": (4 + 1) / 2, "job.slot_use": 2 / 4}
    assert await measure(JOBS, expected, {"until": "330m"}) == pytest.approx(expected)


async def test_a_rescheduled_job_is_charged_to_each_site_that_it_ran_at():
    source = """
    sites = [{ name = "A", slots = 1 }, { name = "B", slots = 1 }]
    grid.wrapper = { import_time = "0s", export_time = "0s" }
    jobs = [{ name = "j" }]
    faults = [{ target = "B", affects = ["compute"], duration = "10m" },
              { name = "a", target = "A", affects = ["compute"], at = "30m", duration = "1m" },
              { name = "b", target = "A", affects = ["compute"], at = "90m", effect = "hang" }]
    actions = [{ at = "1h", job = "j", command = "reset" },
               { at = "2h", job = "j", command = "submit" }]
    """
    expected = {"job[site=A].wasted_core_hours": 0.5, "job[site=B].core_hours": 1}
    assert await measure(source, expected) == pytest.approx(expected)


@pytest.mark.parametrize(("cache", "recalls"), [("4GB", 2), ("2GB", 3)])
async def test_a_shared_file_counts_once_and_an_evicted_one_is_recalled_again(cache, recalls):
    source = """jobs = [
        { name = "first", count = 3, inputs = [{ type = "HPSS", path = "/x" }] },
        { name = "other", at = "5h", inputs = [{ type = "HPSS" }, { type = "NFS" }] },
        { name = "again", at = "10h", inputs = [{ type = "HPSS", path = "/x" }] },
    ]"""
    expected = {
        "input_file.recalls.total": recalls,
        "input_file.recalls.mean": recalls / 2,
        "input_file[task=other].recalls.max": 1,
    }
    assert await measure(source, expected, {"grid.hpss.cache": cache}) == expected


@pytest.mark.parametrize(
    ("text", "value", "met"),
    [
        ("transfer.FAILED.share <= 7%", 7 / 100, True),
        ("transfer.FAILED.share < 7%", 7 / 100, False),
        ("transfer.FAILED.share == 0.07", 7 / 100, True),
        ("transfer.latency.p95 < 2h", 7199, True),
        ("transfer.latency.p95 < 2h", 7200, False),
        ("job.slot_use > 70%", 0.71, True),
        ("job[site=A].DONE = 3", 3, True),
        ("job.DONE != 3", 3, False),
        ("job.DONE >= 3", 2, False),
        ("transfer.latency.p95 < 2h", None, False),
        ("transfer.latency.p95 != 2h", None, False),
    ],
)
def test_a_bound_is_read_in_its_metrics_unit(text, value, met):
    assert Expectation.parse(text).met_by(value) is met


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("transfer.FAILD == 0", "FAILED"),
        ("tranfer.FAILED == 0", "transfer"),
        ("transfer.latency.p101 < 1h", "unknown metric"),
        ("transfer.slot_use > 0", "unknown metric"),
        ("daemon.crashes == 0", "daemon.restarts"),
        ("transfer[site=B].count == 0", "no KEY=VALUE filter of a transfer"),
        ("transfer[destination=D].FAILED == 0", "unknown destination 'D'"),
        ("transfer[task=god].FAILED == 0", "good"),
        ("transfer[user=eve].FAILED == 0", "unknown user 'eve'"),
        ("transfer.FAILED < 1%", "add .share"),
        ("transfer.FAILED.share < 5", "between 0 and 1"),
        ("transfer.FAILED < nan", "not a number"),
        ("transfer.latency.max < soon", "soon"),
        ("transfer.FAILED", "is not like"),
    ],
)
async def test_an_expectation_that_cannot_be_meant_is_bad_input(text, words):
    with pytest.raises(BadInput, match="expect") as refusal:
        await soak(FILES, {"expect": [text]})
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"expect": ["transfer.FAILED == 1"]}, 0),
        ({"expect": ["transfer.FAILED == 1", "transfer.FAILED == 0"]}, 3),
        ({"expect": ["transfer[destination=C].latency.p95 < 100d"]}, 3),
        ({"until": "1h"}, 4),
        ({"daemons.retry_manager.enabled": False}, 4),
        ({"until": "1h", "unfinished": "ok"}, 0),
        ({"until": "1h", "expect": ["transfer.FAILED == 1"]}, 3),
        ({"until": "1h", "expect": ["transfer.FAILED == 1"], "unfinished": "ok"}, 3),
    ],
)
async def test_a_failed_expectation_exits_3_before_work_left_exits_4(changes, status):
    assert (await soak(FILES, changes)).summary.exit_status == status


@pytest.mark.parametrize(
    ("name", "changes"),
    [("demo", {}), ("timers-do-not-nest", {"safeguards.cancel_in_flight": False})],
)
async def test_no_word_of_the_summary_is_split_at_80_columns(name, changes, capsys, monkeypatch):
    summary, shown = (await soak(name, changes)).summary, {}
    widest = 10 * DAY + 23 * HOUR + 59 * MINUTE
    summary.metrics.update({key: widest for key in summary.metrics if ".latency." in key})
    capsys.readouterr()
    for width in (80, 10_000):
        screen = Console(width=width, markup=False, highlight=False)
        monkeypatch.setattr(output, "console", lambda screen=screen: screen)
        print_summary(summary, as_json=False)
        shown[width] = capsys.readouterr().out
    assert max(map(len, shown[80].splitlines())) <= 80
    assert sorted(shown[80].split()) == sorted(shown[10_000].split())


# Four nodes fail three times each. Log collection and cleanup, of 10 minutes each, succeed.
REQUEST = """
[[requests]]
name = "mc"
events = 400
events_per_job = 100
failure_rate = 1
exit_codes = { 8021 = 1 }
"""


async def test_log_collection_and_cleanup_are_in_no_share_or_statistic_unless_named():
    expected = {
        "node.unsuccessful.share": 1,
        "node.DONE.share": 0,
        "job.ERROR.share": 1,
        "report.Failed.share": 1,
        "node[request=mc].FAILED.share": 1,
        "node[task=mc].FAILED.share": 1,
        "node.latency.max": None,
        "job.latency.max": None,
        "report.latency.max": None,
        "node.attempts.mean": 3,
        "node[task=mc/Cleanup].DONE.share": 1,
        "job[task=mc/LogCollect].latency.max": 12 * MINUTE,
        "node.count": 6,
        "node.DONE": 2,
        "node.measured": 4,
        "job.measured": 12,
    }
    found = await measure(REQUEST, expected, {"daemons.submitd.interval": "0s"})
    assert found == expected


def test_the_report_and_a_sweep_take_their_shares_of_the_processing_nodes_too():
    Path("s.toml").write_text(REQUEST)
    run("soak", "s.toml", "--db", "run.db")
    run("report", "--db", "run.db", "-o", "run.html")
    assert "<dt>nodes done</dt><dd>0%</dd><dd>0 of 4</dd>" in Path("run.html").read_text()
    runs = [
        RunResult(seed, 0, metrics={"node.DONE.share": 0, "node.measured": 4}) for seed in (1, 2)
    ]
    assert _mean(runs, "node.DONE.share").high == unseen_share(2 * 4)


HANG = {"target": "A", "affects": "compute", "effect": "hang", "at": "5h", "duration": "2h"}
FREEZE = {"grid.condor.stall_rate": 1, "grid.condor.stall_duration": "30m"}


@pytest.mark.parametrize(
    ("changes", "used", "wasted"),
    [
        (FREEZE, 1.5, 0.5),
        ({"faults": [HANG]}, 1, 0),  # it gets no slot until the hang is over
        ({"faults": [HANG | {"at": "330m"}]}, 3, 2),
        ({"faults": [HANG | {"at": "330m", "target": "B"}]}, 1, 0),
        ({"faults": [{"target": "condor", "effect": "hang", "at": "330m"}]}, 2, 1),
        ({"faults": [HANG | {"at": "330m"}, HANG | {"name": "next", "at": "6h"}]}, 3.5, 2.5),
        ({"faults": [HANG | {"at": "330m"}], "until": "6h"}, 1, 0.5),
        ({"faults": [HANG | {"at": "330m"}], **FREEZE}, 3.5, 2.5),
        ({"faults": [HANG | {"affects": "storage", "at": "4h"}]}, 2, 1),
        ({"faults": [HANG | {"affects": "storage", "at": "4h"}], "until": "330m"}, 0.5, 0.5),
        ({"faults": [HANG | {"affects": "storage", "at": "330m"}]}, 1, 0),  # it has its input
        ({"faults": [HANG | {"at": "330m"}], "jobs.j.failure_rate": 1}, 3, 3),
        ({"daemons.job_wrapper.enabled": False, "jobs.j.failure_rate": 1}, 1, 1),
    ],
)
async def test_time_in_a_slot_without_progress_is_wasted_and_counts_once(changes, used, wasted):
    source = JOBS.partition("[[jobs]]")[0]
    source += 'jobs = [{ name = "j", at = "5h", cores = 4, site_whitelist = ["A"] }]'
    expected = {"job.core_hours": 4 * used, "job.wasted_core_hours": 4 * wasted}
    assert await measure(source, expected, changes) == pytest.approx(expected)


async def test_a_run_that_stays_frozen_wastes_each_further_hour():
    source = "jobs = [{ local = true }, { name = 'later', at = '9h' }]\ngrid.condor.stall_rate = 1"
    early, late = [(await soak(source, {"until": time})).metrics for time in ("2h", "5h")]
    assert 0 < early["job.wasted_core_hours"] < early["job.core_hours"]
    assert late["job.wasted_core_hours"] - early["job.wasted_core_hours"] == pytest.approx(3)


async def test_the_summary_gives_the_final_reasons_of_each_entity(capsys):
    source = """
    sites = [{ name = "A" }, { name = "B" }, { name = "C" }]
    links = [{ destination = "B", failure_rate = 1, errors = { "no route" = 1 } }]
    transfers = [{ count = 2, destination = "B" }, { name = "unlisted", destination = "C" }]
    tasks = [{ jobs = 5, failure_rate = 1, exit_codes = { 50660 = 1 } }]
    grid.dbs.failure_rate = 1
    """
    summary = (await soak(source + REQUEST)).summary
    found = {(each["entity"], each["reason"]): each["count"] for each in summary.failures}
    assert [(key, count) for key, count in found.items() if key[0] == "node"] == [
        (("node", "exit 2: exit code 50660"), 5),
        (("node", "exit 2: exit code 8021"), 4),
    ]
    assert (found["transfer", "no route"], found["publication", "DBS is unavailable"]) == (2, 1)
    for entity, ended in (("request", 1), ("job", 5 + 12), ("report", 5 + 12)):
        assert sum(count for key, count in found.items() if key[0] == entity) == ended
    assert all(reason != "rejected-archived" for _, reason in found)
    print_summary(summary, as_json=False)
    shown = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "transfer 2 no route" in shown


async def test_a_failure_that_a_retry_made_good_is_no_final_reason():
    outage = '\nfaults = [{ target = "fts", duration = "1h" }]'
    summary = (await soak("transfers = [{}]" + outage)).summary
    assert (summary.metrics["transfer.attempts.max"], summary.failures) == (2, [])


async def test_an_expectation_on_a_filter_that_selects_nothing_fails():
    work = {
        "transfers": [{"name": "t"}],
        "expect": ["job[task=t].ERROR == 0", "job[task=t].count == 0"],
    }
    assert [each["ok"] for each in (await soak(work)).summary.expectations] == [False, True]


async def test_every_filter_that_an_expectation_may_name_selects_its_entity():
    request = {"name": "r", "events": 100, "user": "ann", "team": "blue", "destination": "A"}
    work = {
        "sites": [{"name": "A"}],
        "requests": [request],
        "daemons": {"agent": {"teams": "blue"}},
    }
    values = {"task": "r", "request": "r", "user": "ann", "team": "blue", "queue": "default"}
    totals = {entity: "submissions" if entity == "fts" else "measured" for entity in FILTER_KEYS}
    filtered = {
        f"{entity}[{key}={values.get(key, 'A')}].{total}": f"{entity}.{total}"
        for entity, total in totals.items()
        for key in FILTER_KEYS[entity]
    }
    counts = await measure(work, {*filtered, *filtered.values()})
    assert counts["publication.measured"] > 0
    assert [name for name, whole in filtered.items() if counts[name] != counts[whole]] == []


async def test_a_sites_filter_includes_its_disk_endpoint():
    work = {"transfers": [{"destination": "A_Disk"}], "expect": "transfer[destination=A].DONE == 1"}
    assert (await soak(work)).summary.exit_status == 0


async def test_work_that_starts_done_has_no_latency():
    run = await soak({"transfers": [{"count": 9, "state": "DONE"}, {}]})
    assert run.metrics["transfer.latency.p50"] == 10 * MINUTE


# Each job holds the only slot for one hour, and no daemon adds a delay.
TASKS = """
sites = [{ name = "A", slots = 1 }]
grid.wrapper = { import_time = "0s", export_time = "0s" }
tasks = [
    { name = "three", jobs = 3, outputs_per_job = 0, user = "ann" },
    { name = "two", jobs = 2, outputs_per_job = 0, user = "bob", at = "10h" },
]
[daemons]
dagman.interval = "0s"
submitd.interval = "0s"
job_wrapper.interval = "0s"
post_job.interval = "0s"
"""


async def test_a_task_lasts_until_its_last_node_ends_and_has_no_duration_before():
    expected = {"task.duration.max": 3 * HOUR, "task[user=bob].duration.max": 2 * HOUR}
    expected |= {"task.count": 2, "task.unfinished": 0}
    assert await measure(TASKS, expected) == expected
    expected = {"task.duration.min": 3 * HOUR, "task[task=two].duration.max": None}
    expected |= {"task.unfinished.share": 0.5}
    assert await measure(TASKS, expected, {"until": "11h30m"}) == expected


async def test_the_backlog_is_of_transfers_that_exist_and_have_not_ended():
    expected = {"transfer.backlog.peak": 5, "transfer[user=ann].backlog.peak": 4}
    assert await measure(FILES, expected) == expected
    # The four files to B have arrived before the one to C exists.
    later = await measure(FILES, expected, {"transfers.good-not.at": "2h"})
    assert later["transfer.backlog.peak"] == 4
