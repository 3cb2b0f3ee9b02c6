"""Heartbeats, and what the stalled job agent makes of their absence."""

import pytest
from support import HOUR, MINUTE
from support.job_runs import one_job, outage, site, soak_jobs

import gridfleet

pytestmark = pytest.mark.usefixtures("polled_in_campaign")

# The run freezes in its first six minutes, so its only heartbeat is that at the start.
FROZEN = {"grid.condor.stall_rate": 1}
SLOW_POLLS = {
    f"daemons.{name}.interval": "10m"
    for name in ("operator", "dagman", "post_job", "fts_monitor", "reporter")
}


async def test_a_long_job_never_stalls_and_stores_no_row_per_heartbeat():
    short, long = await soak_jobs(one_job()), await soak_jobs(one_job(runtime="3d"), polled=False)
    assert long.reports() == short.reports()
    assert len(long.history) == len(short.history)


async def test_a_silent_job_is_stalled_then_failed_and_gives_up_its_slot():
    run = await soak_jobs(one_job() | site(1), FROZEN | SLOW_POLLS)
    # The hourly agent's first looks after 4500 s and after 11700 s.
    assert run.times("report", to="Stalled") == [2 * HOUR]
    assert run.times("report", to="Failed") == [4 * HOUR]
    assert run.reports()[-2:] == [
        ("Stalled", "Application", None, "StalledJobAgent"),
        ("Failed", "Stalling for more than 11700 sec", None, "StalledJobAgent"),
    ]
    assert run.reasons("job", "ERROR") == {"Stalling for more than 11700 sec": 1}
    assert run.sql("SELECT ends / 1000 FROM condor_run") == [(4 * HOUR + MINUTE,)]


async def test_the_thresholds_count_from_the_last_heartbeat():
    settings = {"daemons.stalled_job_agent.interval": "1m", "grid.wrapper.heartbeat": "10m"}
    run = await soak_jobs(one_job(runtime="10h"), FROZEN | settings, polled=False)
    ((froze,),) = run.sql("SELECT silent_from / 1000 FROM condor_run")
    beat = froze - froze % (10 * MINUTE)
    assert beat > 0
    assert run.times("report", to="Stalled") == [beat + 4500]
    assert run.times("report", to="Failed") == [beat + 11700]


async def test_a_heartbeat_revives_a_stalled_job():
    settings = {"grid.condor.stall_duration": "150m", "grid.wrapper.export_time": "1m"}
    run = await soak_jobs(one_job(runtime="10h"), FROZEN | settings, polled=False)
    statuses = [(status, source) for status, _, _, source in run.reports()]
    stalled = statuses.index(("Stalled", "StalledJobAgent"))
    assert statuses[stalled + 1] == ("Running", "Heartbeat")
    assert run.times("job", to="DONE") == [10 * HOUR + 152 * MINUTE]


async def test_a_stalled_job_that_finishes_before_the_next_look_is_done():
    run = await soak_jobs(one_job(), FROZEN | SLOW_POLLS | {"grid.condor.stall_duration": "130m"})
    path = run.path("report", "j")
    assert (path[path.index("Stalled") + 1], path[-1]) == ("Completing", "Done")


async def test_a_frozen_run_that_dies_in_an_outage_is_not_revived():
    source = one_job() | site(1) | outage("T1_US_BNL", "150m", "1h", "fail")
    async with gridfleet.load(source, overrides=FROZEN) as fleet:
        await fleet.soak(until="2h")
        await fleet.advance("1h")
        await fleet.cycle("stalled_job_agent")
        assert (await fleet.get("report", "j")).state == "Stalled"


async def test_an_outage_of_diracx_stalls_no_healthy_job():
    run = await soak_jobs(
        one_job(runtime="8h") | outage("diracx", "10m", "6h", "fail"), polled=False
    )
    assert run.rows("report", to="Stalled") == []
    assert run.states["report"] == {"Done": 1}


async def test_the_wrapper_being_down_stalls_no_healthy_job():
    async with gridfleet.load(one_job(runtime="4h")) as fleet:
        await fleet.soak(until="5m")
        for _ in range(8):
            await fleet.advance("1h")
            assert await fleet.cycle("stalled_job_agent") == []
        assert (await fleet.soak()).states["report"] == {"Done": 1}
