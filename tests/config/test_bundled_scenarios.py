"""The bundled scenarios show what they promise, and together reach every state."""

import asyncio
from collections import defaultdict
from statistics import median

import pytest
from support import HOUR, query, soak

from gridfleet.common import units
from gridfleet.common.states import MACHINES
from gridfleet.scenario.loader import load_scenario

FIRST_STATES = {
    ("request", "new"),
    ("element", "Available"),
    ("node", "UNSUBMITTED"),
    ("job", "CREATED"),
    ("input_file", "NULL"),
    ("output_file", "NULL"),
    ("report", "Received"),
    ("transfer", "NEW"),
    ("publication", "NEW"),
}


def reached(run):
    """Starting in a state does not count, unless everything of that kind begins there."""
    return {
        (row.entity, row.to_state)
        for row in run.history
        if row.from_state not in (None, row.to_state) or (row.entity, row.to_state) in FIRST_STATES
    }


@pytest.fixture(scope="module")
def demo():
    return asyncio.run(soak("demo"))


@pytest.mark.campaign
async def test_demo_and_unhappy_paths_reach_every_state(demo):
    every = {(entity, s.label) for entity, machine in MACHINES.items() for s in machine.states}
    left = every - reached(demo)
    run = await soak("unhappy-paths")
    assert run.summary.exit_status == 0
    assert left - reached(run) == set()


def test_the_demo_shows_every_stage_and_archives_every_request(demo):
    assert demo.summary.exit_status == 0
    assert demo.states["request"] == {"normal-archived": 3}
    assert demo.summary.simulated_seconds < 18 * HOUR
    assert demo.path("job", "rereco-muon/1/1.1")[:7] == [
        *("CREATED", "QUEUED", "STAGING", "SUBMITTED", "IMPORTING", "RUNNING", "EXPORTING")
    ]
    assert demo.rows("node", to="COOLOFF") and demo.rows("transfer", to="RETRY")
    assert demo.states["publication"]["PUBLISHED"] == 150 + 60 + 20 + 10 + 120


def test_a_seed_of_real_outages_has_about_twenty_and_half_last_over_28_hours():
    scenario, lengths = load_scenario("real-outages").scenario, []
    for seed in range(50):
        for calendar in scenario.replace(seed=seed).calendars:
            lengths += [each.end - each.start for each in calendar.between(0, 365 * units.DAY)]
    assert len(lengths) / 50 == pytest.approx(20, abs=3)
    assert median(lengths) / units.HOUR == pytest.approx(28, rel=0.15)


@pytest.mark.campaign
async def test_real_outages_loses_the_files_that_are_made_long_before_an_outages_end():
    changes = {"grid.fts.failure_rate": 0, "grid.condor.failure_rate": 0}
    run = await soak("real-outages", changes, db="a.db")
    assert (run.summary.finished, run.summary.violations) == (True, [])
    calendars = {c.fault.target: c for c in load_scenario("real-outages").scenario.calendars}
    # Three transfers span 4h10m each, and the two reruns between them take 2 to 6 hours each.
    outcomes = defaultdict(set)
    for site, made, outcome in query("a.db", "SELECT destination, made, outcome FROM files"):
        window = calendars[site].at(round(made * units.SECOND))
        left = window.end / units.SECOND - made if window else None
        if left is not None and not 16.5 * HOUR < left < 26 * HOUR:
            outcomes[left >= 26 * HOUR].add(outcome)
    assert outcomes == {False: {"arrived"}, True: {"failed"}}


@pytest.mark.campaign
async def test_retry_soak_loses_the_files_whose_three_attempts_all_meet_the_outage():
    changes = {"faults.mit.at": "1d", "grid.fts.failure_rate": 0, "until": "2d"}
    run = await soak("retry-soak", changes)
    # Failing at once, three attempts span 2 x (2 h + a 5-minute poll) of the eight hours.
    assert run.states["transfer"]["FAILED"] == pytest.approx(40 * (8 - 2 * 125 / 60), abs=15)
