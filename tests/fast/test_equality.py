"""The fast engine equals the daemons, and `chaos --engines` finds it out where it does not."""

import shlex
from pathlib import Path

import pytest
from support import ROOT
from support.commands import ask, refusal, scenario_file

from gridfleet.chaos.engines import EngineCase, compare, compare_case
from gridfleet.fast import draws
from gridfleet.fast.run import simulate
from gridfleet.fast.state import RETRY_MANAGER, RunState
from gridfleet.scenario.loader import load_scenario
from gridfleet.scenario.plugins import read_plugins

STREAM = {
    "transfers": [{"rate": "30/h", "count": 20, "destination": "T2_B", "publish": False}],
    "faults": [{"target": "T2_B", "at": "10m", "duration": "20m"}],
    "grid": {"fts": {"failure_rate": 0.2}},
}


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_drawn_scenario_has_the_daemons_transitions_and_metrics(seed):
    comparison = compare_case(EngineCase(seed, None))
    assert comparison.difference is None
    assert comparison.metrics > 50


@pytest.mark.campaign
def test_so_do_a_few_hundred():
    report = ask("chaos", "--engines", "--seeds", 300, db=None)
    assert (report["seeds"], report["differences"]) == (300, [])
    assert report["transitions"] > 10_000


@pytest.mark.campaign
@pytest.mark.parametrize("name", ["retry-soak", "real-outages"])
async def test_so_do_the_long_bundled_scenarios(name):
    assert (await compare(load_scenario(name))).difference is None


@pytest.mark.parametrize(
    "change",
    [
        ("retry.transfer.backoff", "full-jitter"),
        ("grid.fts.slots_per_link", 3),
        ("daemons.fts_monitor.timeout", "8m"),
        ("until", "145m"),
    ],
    ids=["a plugin's backoff", "a queue", "a timeout", "a time limit"],
)
async def test_so_does_a_stream_with(change):
    plugins = read_plugins([ROOT / "examples/full_jitter.py"])
    comparison = await compare(load_scenario(STREAM, [change], plugins=plugins))
    assert comparison.difference is None
    assert comparison.transitions >= 3 * 20


@pytest.fixture
def one_tick_late(monkeypatch):
    """Plants a mistake: RetryManager takes the turn after the one that it should."""
    wake = RunState.wake

    def late(run, stage, time):
        wake(run, stage, time + run.intervals[stage] if stage == RETRY_MANAGER else time)

    monkeypatch.setattr(RunState, "wake", late)


def test_chaos_gives_the_first_row_that_is_one_tick_late(one_tick_late):
    # The copy fails at once, and cools off for two hours. With one slot, it takes every turn.
    file = scenario_file("""
        transfers = [{ name = "f", destination = "T2_B" }]
        faults = [{ target = "T2_B", duration = "1h" }]
        grid.fts.slots_per_link = 1
    """)
    (found,) = ask("chaos", file, "--engines", "--seeds", 1, status=3, db=None)["differences"]
    release = "RETRY -> NEW on attempt 2 by retry_manager at"
    assert found["message"] == (
        f"transfer f: the daemons have {release} 2h; the fast engine {release} 2h5m"
    )


@pytest.mark.campaign
def test_drawn_scenarios_catch_it_too_and_one_replays_it(one_tick_late):
    found = ask("chaos", "--engines", "--seeds", 20, status=3, db=None)["differences"][0]
    assert Path(found["file"]).is_file()
    again = ask(*shlex.split(found["command"])[1:], status=3, db=None)
    assert again["differences"][0]["message"] == found["message"]


def test_chaos_refuses_a_scenario_that_is_not_covered():
    assert "the key requests" in refusal("chaos", "demo", "--engines", db=None)


def test_policies_share_a_seeds_draws_and_grids_do_not():
    def drawn(*changes):
        return draws.draws_of(load_scenario(STREAM, changes))

    assert drawn() is drawn(("retry.transfer.cooloff", "9h"), ("daemons.post_job.timeout", "2d"))
    for change in (("seed", 2), ("grid.fts.duration", "1m"), ("daemons.agent.interval", "7s")):
        assert drawn() is not drawn(change)


def test_a_process_keeps_only_so_many_draws(monkeypatch):
    monkeypatch.setattr(draws, "MOST_KEPT", 300)
    for seed in range(9):
        simulate(load_scenario(STREAM | {"seed": seed}))
    assert len(draws._kept) == 2  # each counts for its 20 transfers, and 100 for the rest
