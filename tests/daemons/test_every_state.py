"""The bundled scenarios together reach every state of every machine."""

from support import soak

from gridfleet.common.states import MACHINES

BORN = {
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
        if row.from_state not in (None, row.to_state) or (row.entity, row.to_state) in BORN
    }


async def test_demo_and_unhappy_paths_reach_every_state():
    every = {(entity, s.label) for entity, machine in MACHINES.items() for s in machine.states}
    left = every - reached(await soak("demo"))
    run = await soak("unhappy-paths")
    assert run.summary.exit_status == 0
    assert left - reached(run) == set()
