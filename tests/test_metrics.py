"""Metrics and expectations, against arithmetic."""

import pytest
from rich.console import Console
from support import DAY, HOUR, MINUTE, soak

from gridfleet.analysis.expectations import Expectation
from gridfleet.analysis.metrics import statistic
from gridfleet.cli import output
from gridfleet.cli.summary import print_summary
from gridfleet.common.errors import BadInput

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
    bounds = {name: "0s" if "latency" in name or "cooloff" in name else "0" for name in names}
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
