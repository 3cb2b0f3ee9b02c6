"""`gridfleet up`, as real processes."""

import json
import signal
from pathlib import Path

import pytest
from support import HOUR, query, soak, value
from support.commands import ask, refusal
from support.fleets import ASO, STAGE_OUT, Live, live_scenario, mosquitto, wait_for

from gridfleet.analysis.health import ComponentHealth
from gridfleet.daemons import DAEMONS, SERVICES
from gridfleet.run.monitors import LagMonitor

PIPELINE = """
speed = 3600
[[requests]]
name = "mc"
events = 6000
events_per_job = 1000
time_per_event = "0.3s"
destination = "T2_US_MIT"
[[tasks]]
name = "analysis"
jobs = 12
runtime = "5m"
destination = "T2_US_MIT"
[grid.fts]
duration = "2m"
failure_rate = 0.25
[retry.transfer]
cooloff = "10m"
[daemons.fts_monitor]
timeout = "3000d"
[daemons.post_job]
timeout = "3000d"
[daemons.dbs_publisher]
max_wait = "10m"
[daemons.ms_rule_cleaner]
interval = "10m"
archive_delay = "10m"
"""

COOLING = """
[[transfers]]
name = "old"
state = "RETRY"
destination = "T2_US_MIT"
"""

REFUSED = """
[[transfers]]
name = "refused"
state = "ACQUIRED"
result = "Permission denied"
destination = "T2_US_MIT"
"""


@pytest.mark.campaign
async def test_the_whole_fleet_starts_together_and_ends_where_a_soak_does():
    expected = await soak(PIPELINE)
    assert expected.states["request"] == {"normal-archived": 1}
    assert expected.rows("transfer", to="RETRY")

    with Live("up", live_scenario(PIPELINE, DAEMONS), "--json") as fleet:
        fleet.says(f"starting {len(DAEMONS)} daemons")
        (db,) = Path("runs").glob("*.db")
        state = "SELECT speed, (SELECT count(*) FROM component WHERE beat) FROM clock"
        ready = fleet.wait_for(lambda: [n for speed, n in query(db, state) if speed], "the clock")
        assert ready == [len(DAEMONS) + len(SERVICES)]

        children = fleet.children()
        assert set(children) == {"broker", "grid", *DAEMONS}
        assert max(child.memory_info().rss for child in children.values()) < 60 * 2**20
        summary = fleet.summary()

    assert (summary["end"], summary["states"]) == ("finished", expected.states)
    assert summary["attempts"] == expected.summary.attempts
    assert summary["metrics"]["transfer.cooloff.min"] >= 600
    assert summary["metrics"]["daemon.restarts"] == 0
    assert summary["violations"] == []
    assert "fleet is up" in fleet.log
    assert "request: 1 " in fleet.log
    assert "\x1b" not in fleet.log


@pytest.mark.campaign
async def test_two_fleets_share_a_mosquitto_and_log_json():
    scenario = live_scenario(STAGE_OUT)
    options = "--json", "--log-format", "json", "--log-level", "info", "--broker"
    with (
        mosquitto() as url,
        Live("up", scenario, *options, url) as one,
        Live("up", scenario, *options, url, "--seed", 2, "--speed", 1e6) as hasty,
    ):
        first, second = one.summary(), hasty.summary()

    assert Path("mosquitto.log").read_text().count("New client") >= 2 * len(["grid", *ASO])
    assert first["db"] != second["db"]
    assert first["states"] == (await soak(STAGE_OUT)).states
    assert second["states"] == (await soak(STAGE_OUT, {"seed": 2})).states != first["states"]

    lines = [json.loads(line) for line in one.log.splitlines()]
    assert {line["daemon"] for line in lines} >= {"supervisor", *ASO}
    assert all(line["sim_time"] >= 0 for line in lines)
    cycles = [line for line in lines if line["event"] == "cycle"]
    assert min(line["sim_time"] for line in cycles if line["daemon"] == "retry_manager") >= 1200

    # At this speed a minute passes in 60 microseconds, in which no cycle can be done.
    (notice,) = (each for each in second["notices"] if "keep up" in each)
    assert "cannot keep up with --speed 1000000" in notice
    assert notice in hasty.log
    assert ask("status", "--db", second["db"])["notices"] == second["notices"]


@pytest.mark.campaign
@pytest.mark.parametrize(
    ("work", "daemon", "end", "status"),
    [(COOLING, "retry_manager", "stuck", 4), (REFUSED, "reporter", "finished", 0)],
    ids=["stuck", "finished"],
)
def test_the_time_that_it_takes_to_see_the_end_is_not_part_of_a_run(work, daemon, end, status):
    # With more daemons, the last change may be one without history, such as an acknowledgement.
    with Live("up", live_scenario(work, [daemon]), "--json", "--speed", 1e5) as fleet:
        summary = fleet.summary(status)
    moved = value(summary["db"], f"SELECT max(time) FROM history WHERE actor = '{daemon}'")
    assert (summary["end"], summary["simulated_seconds"]) == (end, moved)


@pytest.mark.campaign
def test_ctrl_c_leaves_a_summary_and_a_run_that_resumes_with_an_outside_daemon():
    scenario = live_scenario(COOLING, ["retry_manager"])
    once = "daemon", "retry_manager", "--db", "a.db"
    with Live("up", scenario, "--db", "a.db", "--speed", 10) as fleet:
        fleet.says("cooling off: 1 transfer")
        wait_for(lambda: value("a.db", "SELECT seen FROM clock"), "the clock to start")
        assert ask("status", "--db", "a.db")["end"] == "running"
        for command in (
            (*once, "--once", "--advance", "2h"),
            ("up", "--resume", "--db", "a.db"),
            ("init", "--force", "--db", "a.db"),
        ):
            assert "the clock is running under `gridfleet up`" in refusal(*command)
        fleet.send(signal.SIGINT)
        fleet.ends(4)
    assert fleet.output.startswith("Unfinished: stopped")
    stopped = value("a.db", "SELECT seen FROM clock")
    assert 0 < stopped < 2 * HOUR * 1000

    resume = "up", "--resume", "--db", "a.db", "--without", "retry_manager", "--speed", 7200
    with Live(*resume, "--json") as fleet:
        fleet.says("awaiting: gridfleet daemon retry_manager --db a.db")
        assert set(fleet.children()) == {"broker", "grid"}
        assert value("a.db", "SELECT anchor FROM clock") == stopped
        with Live(*once) as outsider:
            outsider.says("transfer/NEW")
            assert "joined the fleet" in outsider.log
            fleet.send(signal.SIGTERM)
            assert fleet.summary(4)["states"]["transfer"] == {"NEW": 1}
            outsider.ends()
    assert value("a.db", "SELECT time FROM history WHERE actor = 'retry_manager'") >= 2 * HOUR


@pytest.mark.campaign
def test_a_run_ends_when_it_is_stuck_or_at_a_limit_unless_told_to_keep_running():
    scenario = live_scenario(f"speed = 7200\nbus.enabled = false\n{COOLING}", ["retry_manager"])
    nothing = live_scenario("bus.enabled = false", [], "nothing.toml")
    with (
        Live("up", scenario, "--json") as stuck,
        Live("up", scenario, "--json", "--until", "119m") as limited,
        Live("up", nothing, "--json", "--keep-running", "--wall-limit", "2s") as kept,
    ):
        stuck.says("fleet is up")
        assert "broker" not in stuck.children()
        summary = stuck.summary(4)
        assert (summary["end"], summary["why"][0]["counts"]) == ("stuck", {"transfer": 1})
        summary = limited.summary(4)
        assert (summary["end"], summary["simulated_seconds"]) == ("limit", 119 * 60)
        assert summary["states"]["transfer"] == {"RETRY": 1}
        assert kept.summary()["simulated_seconds"] >= 2 * 720


def test_nothing_outlives_a_killed_supervisor():
    with Live("up", live_scenario(COOLING, ["retry_manager"]), "--speed", 1) as fleet:
        fleet.says("fleet is up")
        assert len(fleet.survivors()) == 3
        fleet.send(signal.SIGKILL)
        wait_for(lambda: not fleet.survivors(), "the children to leave")


@pytest.mark.parametrize(
    ("cycles", "late", "behind"),
    [(100, 0, False), (100, 25, False), (100, 26, True), (5, 5, False)],
)
def test_a_fleet_is_behind_when_over_a_quarter_of_its_cycles_are_late(cycles, late, behind):
    def heartbeat(cycles, late, lag):
        return [ComponentHealth("reporter", 1, 0, 0, 0, cycles, late, lag, 0)]

    pace = LagMonitor(720, heartbeat(1000, 1000, 0), wall=0)
    assert pace.check(heartbeat(1001, 1000, 600_000), wall=1) is None
    notice = pace.check(heartbeat(1000 + cycles, 1000 + late, 0), wall=6)
    assert ("reporter ran 10m of simulated time late" in (notice or "")) == behind
