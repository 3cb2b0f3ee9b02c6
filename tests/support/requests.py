"""Small request scenarios, each soaked both with the bus and by polling."""

import support
from support import soak

MAIN_LINE = [
    *("new", "assignment-approved", "assigned", "staging", "staged", "acquired"),
    *("running-open", "running-closed", "completed", "closed-out", "announced", "normal-archived"),
]

# Polling costs by the simulated minute, so the long waits are cut short.
SHORT_WAITS = {
    "daemons.ms_rule_cleaner.interval": "10m",
    "daemons.ms_rule_cleaner.archive_delay": "10m",
    "daemons.dbs_publisher.max_wait": "0s",
    "grid.fts.duration": "1m",
}


def request(name="r", jobs=2, **keys):
    """A request whose jobs take ten minutes each."""
    size = {} if "input_dataset" in keys else {"events": 600 * jobs}
    return {"name": name, **size, "events_per_job": 600, "time_per_event": "1s", **keys}


def act(at, status=None, name="r", **edits):
    return {"at": at, "request": name, **({"status": status} if status else {}), **edits}


async def soak_requests(*requests, overrides=None, db=None, **tables):
    """A difference between the two means a missing `listens`, or an idle cycle that acts."""
    scenario, overrides = {"requests": list(requests), **tables}, SHORT_WAITS | (overrides or {})
    run = await soak(scenario, overrides, db)
    if support.also_polled:
        polled = await soak(scenario, overrides | {"bus.enabled": False})
        assert (polled.summary.digest, polled.summary.end) == (run.summary.digest, run.summary.end)
    return run


def when(run, status, name="r"):
    return run.times("request", name, status)[-1]


def reason(run, status, name="r"):
    return run.rows("request", name, status)[-1].reason


def is_auxiliary(node):
    return node.endswith(("/LogCollect", "/Cleanup"))


def payloads(run, name="r", to="UNSUBMITTED"):
    """The request's production nodes that reached a state."""
    ids = (row.id for row in run.rows("node", to=to))
    return [id for id in ids if id.startswith(f"{name}/") and not is_auxiliary(id)]


def assert_stuck(run, status):
    """Nothing is due, so the run ends there and then, and says that work was left."""
    assert run.path("request", "r")[-1] == status
    assert (run.summary.end, run.summary.exit_status) == ("stuck", 4)
    assert run.summary.simulated_seconds == run.history[-1].time
