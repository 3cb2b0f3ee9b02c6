"""`--fail-fast` stops a run at its first violation, and changes nothing else."""

from pathlib import Path

import pytest
from support.commands import ask, run, scenario_file
from support.fleets import Live, live_scenario

SKIPS_COOLOFF = """
speed = 7200
[[transfers]]
rate = "6/h"
for = "100d"
[grid.fts]
duration = "1m"
failure_rate = 0.5
[daemons.asynch_transfer]
pick_up_retry = true
"""


def test_fail_fast_stops_every_replay_of_a_soak_at_the_same_moment():
    Path("s.toml").write_text(SKIPS_COOLOFF)
    first, second = (ask("soak", "s.toml", "--fail-fast", "--force", status=3) for _ in range(2))
    assert first == second
    assert (first["end"], first["violations"][0]["invariant"]) == ("stopped", "cooloff")
    assert first["simulated_seconds"] < 6 * 3600  # half of six transfers an hour fail
    assert "--fail-fast" in first["notices"][-1]
    run("verify", status=3)


def test_fail_fast_changes_nothing_in_a_sound_run():
    scenario_file("""
        transfers = [{ at = "1h", destination = "T2_B" }]
        faults = [{ target = "T2_B", duration = "90m" }]
    """)
    assert ask("soak", "s.toml", "--fail-fast") == ask("soak", "s.toml", "--force")


@pytest.mark.campaign
def test_fail_fast_stops_a_live_fleet():
    scenario = live_scenario(SKIPS_COOLOFF, ("asynch_transfer", "fts_monitor", "reporter"))
    with Live("up", scenario, "--fail-fast", "--set", "bus.enabled=false", "--json") as fleet:
        report = fleet.summary(3)
    assert (report["end"], report["violations"][0]["invariant"]) == ("stopped", "cooloff")
