"""Each kind of fault does what it says, and the fleet comes through it."""

import asyncio

import pytest
from support import HOUR, MINUTE, ROOT, query, soak

import gridfleet
from gridfleet.daemons import DAEMONS

COPY = {"transfers": [{"name": "t", "source": "SRC", "destination": "DST", "publish": False}]}
DATA = {
    "datasets": [{"name": "raw", "files": 8, "files_per_block": 4, "events_per_file": 100}],
    "requests": [{"name": "r", "input_dataset": "raw", "events_per_job": 100}],
}
MIXED = DATA | {
    "tasks": [{"name": "a", "jobs": 6, "runtime": "20m"}],
    "jobs": [{"name": "j", "count": 3, "inputs": [{"type": "HPSS"}]}],
    "grid": {"fts": {"failure_rate": 0.3}, "condor": {"failure_rate": 0.1}},
}


async def survive(work, *faults, db=None, **changes):
    run = await soak(work | {"faults": list(faults)}, changes, db)
    assert run.summary.violations == []
    assert run.summary.finished, run.summary.why
    return run


@pytest.mark.parametrize(("target", "end"), [("DST", "FAILED"), ("SRC", "DONE")])
async def test_full_storage_refuses_what_is_written_to_it_and_can_still_be_read(target, end):
    run = await survive(COPY, {"kind": "storage-full", "target": target})
    assert run.path("transfer", "t") == ["NEW", "ACQUIRED", end]


@pytest.mark.parametrize(("at", "minutes"), [("0s", 40), ("1m", 10)])
async def test_a_slow_link_stretches_the_copies_that_start_on_it(at, minutes):
    run = await survive(COPY, {"kind": "slow-link", "target": "SRC->DST", "factor": 4, "at": at})
    assert run.times("transfer", to="DONE") == [minutes * MINUTE]


async def test_a_poisoned_transfer_fails_on_every_attempt_and_no_other_does():
    work = {"transfers": [{"name": "t", "count": 12}]}
    run = await survive(work, {"kind": "poison", "target": "t/1"})
    assert run.states["transfer"] == {"DONE": 11, "FAILED": 1}
    assert run.path("transfer", "t/1").count("ACQUIRED") == 3


async def test_poison_at_a_rate_picks_items_and_not_attempts():
    work = {"tasks": [{"name": "a", "jobs": 200, "outputs_per_job": 0}]}
    run = await survive(work, {"kind": "poison", "entity": "job", "rate": 0.25})
    assert run.summary.attempts["node"].keys() == {"1", "3"}
    assert run.summary.attempts["node"]["3"] == run.states["node"]["FAILED"]
    assert run.states["node"]["FAILED"] == pytest.approx(50, abs=4 * 6.2)


async def test_a_copy_that_lands_and_is_reported_failed_is_made_again():
    run = await survive(COPY, {"kind": "false-failure", "duration": "1h"})
    assert run.path("transfer", "t") == ["NEW", "ACQUIRED", "RETRY", "NEW", "ACQUIRED", "DONE"]


async def test_a_lost_input_file_keeps_its_request_in_staging():
    run = await soak(DATA | {"faults": [{"kind": "lost-file", "target": "raw"}]})
    assert (run.states["request"], run.summary.end) == ({"staging": 1}, "stuck")
    assert run.summary.violations == []


async def test_a_file_lost_after_its_placement_fails_the_job_that_reads_it():
    lost = {"kind": "lost-file", "target": "raw", "files": 2, "at": "25m"}
    run = await survive(DATA, lost)
    assert run.reasons("node", "FAILED") == {"exit 2: exit code 8028": 2}


async def test_a_submission_whose_reply_is_lost_reaches_fts_once(tmp_path):
    fault = {"kind": "lost-reply", "target": "fts", "point": "fts.submit"}
    run = await survive(COPY, fault, db=tmp_path / "x.db")
    assert query(tmp_path / "x.db", "SELECT daemon, point FROM strike") == [
        ("asynch_transfer", "fts.submit.reply")
    ]
    assert query(tmp_path / "x.db", "SELECT count(*) FROM fts_file") == [(1,)]
    assert run.times("transfer", to="DONE") == [10 * MINUTE]


async def test_a_cancellation_in_fts_is_repeated_until_it_works(tmp_path):
    fault = {"kind": "failed-cancel", "target": "fts", "at": "5h", "duration": "3h"}
    await survive(COPY, fault, db=tmp_path / "x.db", **{"grid.fts.duration": "20h"})
    assert query(tmp_path / "x.db", "SELECT ends FROM fts_file") == [(8 * HOUR * 1000,)]


async def test_a_job_is_not_run_again_while_its_killed_run_cannot_be_removed(tmp_path):
    actions = [{"at": "10m", "job": "j", "command": c} for c in ("kill", "reset", "submit")]
    work = {"jobs": [{"name": "j", "runtime": "5h"}, {"name": "k", "at": "1h"}], "actions": actions}
    fault = {"kind": "failed-cancel", "target": "condor", "duration": "2h"}
    run = await survive(work, fault, db=tmp_path / "x.db")
    assert run.times("job", "j", "IMPORTING") == [0, 2 * HOUR]
    assert run.times("job", "k", "IMPORTING") == [HOUR]


async def test_a_crash_strikes_once_at_its_point_and_the_daemon_stays_down_for_the_delay():
    crash = {"kind": "crash", "target": "asynch_transfer", "point": "fts.submit", "delay": "1h"}
    run = await survive(COPY, crash)
    assert run.times("transfer") == [0, 0, 70 * MINUTE]
    assert run.metrics["daemon.restarts"] == 1


async def test_a_pause_holds_one_daemon_while_the_others_go_on():
    pause = {"kind": "pause", "target": "asynch_transfer", "point": "fts.submit", "delay": "47m"}
    run = await survive(COPY | {"jobs": [{"name": "j", "runtime": "10m"}]}, pause)
    assert run.times("transfer", to="DONE") == [57 * MINUTE]
    assert run.times("job", to="DONE") == [12 * MINUTE]


async def test_a_daemon_that_is_down_catches_up_when_it_is_back():
    run = await survive(COPY, {"kind": "down", "target": "reporter", "duration": "3h"})
    assert run.times("transfer", to="DONE") == [3 * HOUR]


async def test_a_second_copy_finishes_what_a_paused_first_began_and_nothing_is_done_twice(tmp_path):
    pause = {"kind": "pause", "target": "asynch_transfer", "point": "fts.submit", "delay": "2h"}
    twin = {"kind": "duplicate", "target": "asynch_transfer"}
    run = await survive(COPY, pause, twin, db=tmp_path / "x.db")
    assert run.times("transfer", to="DONE") == [10 * MINUTE]
    assert query(tmp_path / "x.db", "SELECT count(*) FROM fts_file") == [(1,)]


@pytest.mark.parametrize(
    ("fault", "done"),
    [
        ({"kind": "drop"}, 10 + 60 + 60),
        ({"kind": "delay", "delay": "7m"}, 10 + 7 + 7),
        ({"kind": "duplicate"}, 10),
    ],
)
async def test_a_troubled_message_costs_only_time(fault, done):
    """Two messages lie between FTS and DONE: to the monitor, and from it to the reporter."""
    run = await survive(COPY, fault | {"target": "messages", "at": "9m"})
    assert run.times("transfer", to="DONE") == [done * MINUTE]


@pytest.mark.parametrize("kind", ["drop", "delay", "duplicate", "reorder"])
@pytest.mark.mostly_campaign
async def test_troubled_reports_never_change_what_becomes_of_a_job(kind):
    work = {"jobs": [{"count": 40}], "grid": {"wrapper": {"failures": {"output_sandbox": 0.3}}}}
    calm, run = (
        await survive(work),
        await survive(work, {"kind": kind, "target": "reports", "rate": 0.4}),
    )
    assert run.rows("job") == calm.rows("job")
    told = [sorted(each.rows("report"), key=lambda row: row.id) for each in (run, calm)]
    assert (told[0] == told[1]) == (kind == "duplicate")


async def test_a_job_whose_last_reports_are_lost_is_failed_in_dirac_in_the_end():
    run = await survive({"jobs": [{}]}, {"kind": "drop", "target": "reports", "at": "30m"})
    assert (run.states["job"], run.states["report"]) == ({"DONE": 1}, {"Failed": 1})


async def test_a_hang_that_never_ends_leaves_the_run_stuck():
    hang = {"target": "condor", "at": "30m", "duration": "never", "effect": "hang"}
    run = await soak({"jobs": [{}], "faults": [hang]})
    assert (run.summary.end, run.states["job"]) == ("stuck", {"RUNNING": 1})


@pytest.fixture(scope="module")
def calm():
    return asyncio.run(survive(MIXED))


@pytest.mark.parametrize("daemon", DAEMONS)
@pytest.mark.mostly_campaign
async def test_the_outcomes_are_the_same_however_often_a_daemon_crashes(daemon, calm):
    run = await survive(MIXED, {"kind": "crash", "target": daemon, "rate": 0.1})
    assert run.states == calm.states


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"kind": "crash", "target": "reportr"}, "did you mean 'reporter'"),
        ({"kind": "drop", "target": "reporter"}, "no target for a drop"),
        ({"target": "reporter"}, 'kind = "down"'),
        ({"kind": "outage", "rate": 0.5}, "rate: has no effect"),
        ({"kind": "crash", "rate": 1}, "for ever"),
        ({"kind": "poison", "target": "nobody"}, "no transfer is called 'nobody'"),
        ({"kind": "poison", "entity": "job", "error": "boom"}, "exit code"),
        ({"kind": "crash", "point": "fts.sumbit"}, "did you mean 'fts.submit'"),
        ({"kind": "pause", "target": "reporter", "point": "acquire"}, "no point of reporter"),
        ({"kind": "lost-reply", "point": "fts.submit.reply"}, "no call; did you mean 'fts.submit'"),
        ({"kind": "lost-reply", "target": "dbs", "point": "fts.submit"}, "no call of dbs"),
        ({"kind": "explode"}, "kind: must be"),
    ],
)
async def test_a_fault_that_could_not_strike_as_written_is_refused(fault, complaint):
    with pytest.raises(gridfleet.BadInput, match=complaint):
        await soak(COPY | {"faults": [fault]})


async def test_a_plugins_points_are_checked_if_it_declares_its_steps():
    async def restarts(example, daemon, point):
        plugin = ROOT / "examples" / example
        faults = [{"kind": "crash", "target": daemon, "point": point}]
        return (await soak(COPY | {"faults": faults}, plugins=plugin)).metrics["daemon.restarts"]

    assert await restarts("lossy_reporter.py", "reporter", "take") == 1
    assert await restarts("circuit_breaker.py", "breaker", "hold") == 1
    with pytest.raises(gridfleet.BadInput, match="did you mean 'hold'"):
        await restarts("circuit_breaker.py", "breaker", "hodl")


async def test_naming_a_site_in_a_fault_adds_no_capacity():
    work = {"tasks": [{"jobs": 250, "outputs_per_job": 0}]}
    calm, run = await soak(work), await soak(work | {"faults": [{"target": "ELSEWHERE"}]})
    assert run.summary.digest == calm.summary.digest
    assert "The fault fault tests nothing, since no work uses ELSEWHERE." in run.summary.notices


async def test_a_fault_that_never_struck_is_named():
    run = await soak(
        {"transfers": [{"name": "t"}], "faults": [{"name": "late", "kind": "crash", "at": "9d"}]}
    )
    assert run.summary.notices == ["The fault 'late' has not struck."]
