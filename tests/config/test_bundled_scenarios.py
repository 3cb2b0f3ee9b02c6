"""The bundled scenarios show what they promise, and together reach every state."""

import asyncio

import pytest
from support import HOUR, soak

from gridfleet.common.states import MACHINES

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


async def test_retry_soak_loses_the_files_whose_three_attempts_all_meet_the_outage():
    changes = {"faults.mit.at": "1d", "grid.fts.failure_rate": 0, "until": "2d"}
    run = await soak("retry-soak", changes)
    # Failing at once, three attempts span 2 x (2 h + a 5-minute poll) of the eight hours.
    assert run.states["transfer"]["FAILED"] == pytest.approx(40 * (8 - 2 * 125 / 60), abs=15)
