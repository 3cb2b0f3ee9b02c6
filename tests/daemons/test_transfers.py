"""ASO: acquiring, following, reporting and retrying transfers."""

import math
import sqlite3
from collections import Counter

import pytest
from support import HOUR, MINUTE, soak

import gridfleet

ONE = {"transfers": [{"name": "t", "publish": False}]}


def many(count, **keys):
    return {"transfers": [{"name": "t", "count": count, "publish": False, **keys}]}


def waits(run):
    entered, result = {}, []
    for row in run.rows("transfer"):
        if row.to_state == "RETRY":
            entered[row.id] = row.time
        elif row.from_state == "RETRY":
            result.append(row.time - entered[row.id])
    return result


async def test_a_good_transfer_is_done_when_fts_has_copied_it():
    run = await soak(ONE)
    assert [(row.time, row.to_state, row.actor) for row in run.rows("transfer")] == [
        (0, "NEW", "arrivals"),
        (0, "ACQUIRED", "asynch_transfer"),
        (10 * MINUTE, "DONE", "reporter"),
    ]


@pytest.mark.parametrize("attempts", [1, 2, 3, 7])
async def test_a_transfer_that_always_fails_is_tried_exactly_max_attempts_times(attempts):
    run = await soak(ONE, {"grid.fts.failure_rate": 1, "retry.transfer.max_attempts": attempts})
    assert run.path("transfer", "t") == (
        ["NEW", "ACQUIRED", "RETRY"] * (attempts - 1) + ["NEW", "ACQUIRED", "FAILED"]
    )
    assert [row.attempt for row in run.rows("transfer", to="NEW")] == [*range(1, attempts + 1)]


@pytest.mark.parametrize(("cooloff", "interval"), [(7200, 300), (433, 300), (60, 1800), (1000, 0)])
async def test_every_wait_is_between_the_cooloff_and_one_interval_more(cooloff, interval):
    run = await soak(
        many(60, rate="20/h", arrivals="poisson"),
        {
            "grid.fts.failure_rate": 0.7,
            "grid.fts.duration": {"uniform": {"min": "1m", "max": "30m"}},
            "retry.transfer.cooloff": f"{cooloff}s",
            "daemons.retry_manager.interval": f"{interval}s",
        },
    )
    waited = waits(run)
    assert len(waited) > 40
    assert cooloff <= round(min(waited), 3) <= round(max(waited), 3) <= cooloff + interval
    assert run.metrics["transfer.cooloff.max"] == pytest.approx(max(waited))
    assert run.summary.cooloffs["transfer"]["configured"]["median"] == cooloff


@pytest.mark.parametrize(
    ("backoff", "hours"),
    [
        ("fixed", [1, 1, 1]),
        ("linear", [1, 2, 3]),
        ("squared", [1, 4, 9]),
        ("exponential", [1, 2, 4]),
    ],
)
async def test_the_backoff_sets_each_wait(backoff, hours):
    policy = {"cooloff": "1h", "backoff": backoff, "max_attempts": 4}
    run = await soak(ONE, {"grid.fts.failure_rate": 1, "retry.transfer": policy})
    assert waits(run) == [hour * HOUR for hour in hours]


@pytest.mark.parametrize(("rate", "attempts"), [(0.5, 3), (0.3, 2), (0.8, 5)])
@pytest.mark.mostly_campaign
async def test_the_failed_share_is_the_rate_to_the_power_of_the_attempts(rate, attempts):
    count, expected = 4000, rate**attempts
    changes = {"grid.fts.failure_rate": rate, "retry.transfer.max_attempts": attempts}
    run = await soak(many(count), changes | {"grid.fts.slots_per_link": count})
    error = math.sqrt(expected * (1 - expected) / count)
    assert run.metrics["transfer.FAILED.share"] == pytest.approx(expected, abs=4 * error)


async def test_two_policies_get_the_same_draws():
    async def failed_first(cooloff):
        run = await soak(
            many(200), {"grid.fts.failure_rate": 0.4, "retry.transfer.cooloff": cooloff}
        )
        return {(row.id, row.attempt) for row in run.rows("transfer", to="RETRY")}

    assert await failed_first("10m") == await failed_first("9h") != set()


async def test_errors_come_from_the_mix_and_a_permanent_one_is_not_retried():
    errors = {"Permission Denied by the SE": 1, "connection reset": 3}
    run = await soak(many(1200), {"grid.fts.failure_rate": 1, "grid.fts.errors": errors})
    first = Counter(
        (row.to_state, row.reason)
        for row in run.rows("transfer")
        if row.attempt == 1 and row.from_state == "ACQUIRED"
    )
    assert set(first) == {("FAILED", "Permission Denied by the SE"), ("RETRY", "connection reset")}
    assert first["RETRY", "connection reset"] == pytest.approx(900, abs=4 * 15)


async def test_the_table_of_permanent_errors_is_a_setting():
    changes = {"grid.fts.failure_rate": 1, "grid.fts.errors": {"gremlins": 1}}
    run = await soak(ONE, changes | {"daemons.reporter.permanent_errors": ["Gremlin"]})
    assert run.path("transfer", "t") == ["NEW", "ACQUIRED", "FAILED"]


async def test_fts_jobs_are_per_user_and_link_and_split_at_the_file_limit(tmp_path):
    work = [
        {"name": "a", "count": 250, "user": "u1", "destination": "X"},
        {"name": "b", "count": 30, "user": "u1", "destination": "X"},
        {"name": "c", "count": 7, "user": "u2", "destination": "X"},
        {"name": "d", "count": 5, "user": "u1", "destination": "Y"},
    ]
    await soak({"transfers": work}, db=tmp_path / "x.db")
    sizes = sqlite3.connect(tmp_path / "x.db").execute("SELECT count(*) FROM fts_file GROUP BY job")
    assert sorted(size for (size,) in sizes) == [5, 7, 80, 100, 100]


async def test_a_link_carries_only_as_many_files_as_it_has_slots():
    run = await soak(many(7), {"grid.fts.slots_per_link": 3})
    assert run.times("transfer", to="DONE") == [600] * 3 + [1200] * 3 + [1800]


async def test_a_link_overrides_the_defaults_and_size_counts_against_throughput():
    run = await soak("""
        transfers = [
            { name = "slow", destination = "A", size = "6GB" },
            { name = "plain", destination = "B", size = "6GB" },
        ]
        links = [{ duration = "5m" }, { destination = "A", throughput = "10MB" }]
    """)
    assert run.times("transfer", "slow", "DONE") == [5 * MINUTE + 600]
    assert run.times("transfer", "plain", "DONE") == [5 * MINUTE]
    assert run.metrics["transfer.bytes"] == 12e9


async def test_a_file_that_waits_too_long_in_fts_expires_for_good():
    run = await soak(many(4), {"grid.fts.slots_per_link": 1, "grid.fts.queue_timeout": "15m"})
    assert run.times("transfer", to="DONE") == [600, 1200]
    assert run.times("transfer", to="FAILED") == [900, 900]
    assert run.reasons("transfer", "FAILED") == {
        "canceled because it stayed in the queue for too long": 2
    }


async def test_the_monitor_times_a_file_out_after_six_hours_and_it_is_not_retried():
    run = await soak(ONE, {"grid.fts.duration": "7h"})
    last = run.rows("transfer")[-1]
    assert (last.time, last.to_state, last.reason) == (6 * HOUR, "FAILED", "file_timeout")
    assert run.summary.finished


@pytest.mark.parametrize(("cancel", "again"), [(True, 6 * 60 + 15), (False, 9 * 60 + 5)])
async def test_a_retry_waits_until_fts_has_ended_the_attempt_before(cancel, again):
    changes = {
        "grid.fts.duration": "9h",
        "retry.transfer": {"cooloff": "10m", "max_attempts": 2},
        "daemons.reporter.retry_timeouts": True,
        "daemons.fts_monitor.cancel_on_timeout": cancel,
    }
    run = await soak(ONE, changes)
    assert run.times("transfer", to="ACQUIRED") == [0, again * MINUTE]


async def test_picking_up_retry_transfers_defeats_the_cooloff():
    changes = {"grid.fts.failure_rate": 1, "daemons.asynch_transfer.pick_up_retry": True}
    assert waits(await soak(ONE, changes)) == [5 * MINUTE] * 2


@pytest.mark.parametrize("target", ["DST", "SRC", "SRC->DST", "*->DST", "fts"])
async def test_an_outage_fails_work_in_flight_at_once(target):
    fault = {"target": target, "at": "4m", "duration": "1h"}
    run = await soak(many(1, source="SRC", destination="DST") | {"faults": [fault]})
    assert run.times("transfer", to="RETRY") == [4 * MINUTE]
    assert run.states["transfer"] == {"DONE": 1}


@pytest.mark.parametrize("fault", [{"target": "DST->SRC"}, {"target": "DST", "affects": "compute"}])
async def test_an_outage_elsewhere_leaves_a_transfer_alone(fault):
    run = await soak(many(1, source="SRC", destination="DST") | {"faults": [fault]})
    assert run.path("transfer", "t") == ["NEW", "ACQUIRED", "DONE"]


async def test_a_hang_holds_work_until_its_end():
    fault = {"target": "DST", "at": "4m", "duration": "1h", "effect": "hang"}
    run = await soak(many(1, destination="DST") | {"faults": [fault]})
    assert run.times("transfer", to="DONE") == [70 * MINUTE]


@pytest.mark.parametrize(("age", "state"), [("119m", "RETRY"), ("120m", "NEW")])
async def test_a_cooloff_is_over_exactly_when_it_is_due(age, state):
    async with gridfleet.load(many(1, state="RETRY", attempt=2, age=age)) as fleet:
        await fleet.cycle("retry_manager")
        transfer = await fleet.get("transfer", "t")
    assert (transfer.state, transfer.attempt) == (state, 2 + (state == "NEW"))


async def test_a_transfer_that_starts_acquired_is_already_in_fts():
    async with gridfleet.load(many(1, state="ACQUIRED")) as fleet:
        await fleet.advance("10m")
        await fleet.cycle("fts_monitor")
        (done,) = await fleet.cycle("reporter")
    assert (done.id, done.to_state) == ("t", "DONE")


async def test_a_transfer_that_starts_acquired_has_been_copying_for_its_age():
    work = {"transfers": [{"state": "ACQUIRED", "age": "5h"}]}
    run = await soak(work, {"grid.fts.duration": "5h30m"})
    assert run.times("transfer", to="DONE") == [HOUR / 2]


async def test_a_file_that_need_not_wait_does_not_expire():
    run = await soak({"transfers": [{"name": "t"}]}, {"grid.fts.queue_timeout": "0s"})
    assert run.states["transfer"] == {"DONE": 1}
