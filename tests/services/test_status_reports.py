"""The status service's rules, and daemons that die between a service call and their commit."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
from support import MINUTE, query
from support.job_runs import one_job, outage, reports, soak_jobs

import gridfleet
from gridfleet.common.bus import Bus
from gridfleet.common.clock import StoredClock
from gridfleet.common.session import Runtime
from gridfleet.common.states import Report
from gridfleet.common.store.connection import InlineConnection
from gridfleet.run.database import open_run
from gridfleet.run.soak import Soak
from gridfleet.services.diracx import Diracx
from gridfleet.services.status_log import FINAL_STEP, LogEntry


def line(step, status, attempt=1):
    return LogEntry(1, attempt, 0, step, status, f"step {step}", None, "JobWrapper")


RUNNING, COMPLETING = line(11, Report.RUNNING), line(12, Report.COMPLETING)


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    ("lines", "path", "ignored"),
    [
        ([COMPLETING, RUNNING], "Completing Completing", ["late"]),
        ([RUNNING, line(12, Report.COMPLETED)], "Running Running", ["illegal"]),
        ([RUNNING, COMPLETING] * 2, "Running Completing", []),
        ([COMPLETING, RUNNING, RUNNING], "Completing Completing", ["late"]),
        ([RUNNING, line(FINAL_STEP, Report.KILLED), COMPLETING], "Running Killed Killed", ["late"]),
        ([RUNNING, line(0, Report.RECEIVED, 2), COMPLETING], "Running Received Received", ["late"]),
    ],
)
@pytest.mark.mostly_campaign
async def test_late_and_illegal_reports_are_recorded_once_and_leave_the_status(
    lines, path, ignored, together
):
    async with gridfleet.load(one_job(submit=False), db="x.db") as fleet:
        await fleet.soak()
    with open_run(Path("x.db"), write=True) as run_db:
        connection = InlineConnection(run_db.db)
        session = await Runtime(connection, StoredClock(), Bus()).session("job_wrapper")
        for batch in [lines] if together else [[each] for each in lines]:
            await Diracx(session, run_db.scenario).report(batch)
        connection.flush()
    history = query("x.db", "SELECT to_state FROM history WHERE entity = 'report'")
    assert [status for (status,) in history] == path.split()
    log = [why for (why,) in query("x.db", "SELECT ignored FROM diracx_log")]
    assert len(log) == len(set(lines))
    assert list(filter(None, log)) == ignored


@pytest.mark.parametrize("effect", ["fail", "hang"])
async def test_an_outage_of_diracx_delays_reports_and_loses_none(effect):
    settings = {"grid.wrapper.failures.output_data": 1}
    calm = await soak_jobs(one_job(), settings, polled=False)
    run = await soak_jobs(one_job() | outage("diracx", "3m", "17m", effect), settings)
    assert run.rows("job") == calm.rows("job")
    assert run.reports() == calm.reports()
    assert run.path("report", "j") == calm.path("report", "j")
    held = [20 * MINUTE if 3 * MINUTE <= t < 20 * MINUTE else t for t in calm.times("report")]
    assert run.times("report") == held


class Crash(Exception):
    pass


def paths(db):
    found = defaultdict(list)
    statement = "SELECT entity, id, attempt, to_state, reason FROM history"
    for entity, id, *move in query(db, statement):
        found[entity, id].append(move)
    return found


@pytest.mark.parametrize(
    "grid",
    [
        {"wrapper": {"pending_requests_rate": 1}},
        {"wrapper": {"failures": {"output_data": 1}}},
        {"hpss": {"loss_rate": 1}},
        {"hpss": {"cache": "3GB"}},
        {"condor": {"hold_rate": 1}},
        {"condor": {"stall_rate": 1}},
    ],
    ids=str,
)
@pytest.mark.mostly_campaign
async def test_dying_after_any_commit_changes_no_path_and_repeats_no_report(grid):
    source = one_job(inputs=[{"type": "HPSS"}] * 2) | {"grid": grid}
    calm = await soak_jobs(source, polled=False)
    async with gridfleet.load(source, db="crashing.db"):
        pass
    crashes, last, finished = set(), None, False
    with open_run(Path("crashing.db"), write=True) as run_db:

        async def die_after_a_change(actor, step):
            nonlocal last
            before, last = last, (actor, run_db.db.total_changes)
            place = actor, step, soak.clock.now
            if before and before[0] == actor and before != last and place not in crashes:
                crashes.add(place)
                last = None
                raise Crash

        while not finished:
            soak = Soak(run_db, hook=die_after_a_change)
            with suppress(Crash):
                await soak.run()
                finished = True
    assert len(crashes) > 5
    assert paths("crashing.db") == paths(calm.db)
    assert reports("crashing.db") == calm.reports()
