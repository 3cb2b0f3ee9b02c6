"""Soaks of bare jobs, each held to the rules that every such run must keep."""

from itertools import accumulate
from pathlib import Path

import support
from gridfleet.common.states import MACHINES, Report
from gridfleet.daemons import DAEMONS
from support import Run, query, scenario, soak

# Bare jobs need no other daemon, and a polled soak lasts until the slowest has cycled.
_NEEDED = ("operator", "submitd", "job_wrapper", "stalled_job_agent")
_ONLY_JOBS = {f"daemons.{name}.enabled": name in _NEEDED for name in DAEMONS}
_ONLY_JOBS["daemons.operator.interval"] = "1m"


class JobsRun(Run):
    def __init__(self, run, db):
        super().__init__(run.summary, run.history)
        self.db = db

    def sql(self, statement, *parameters):
        return query(self.db, statement, *parameters)

    def reports(self, attempt=None):
        return reports(self.db, attempt)


def reports(path, attempt=None):
    """The first job's log in DIRAC: (status, minor status, application status, source)."""
    statement = """SELECT status, minor, application, source FROM diracx_log
               WHERE job = 1 AND attempt = coalesce(?, attempt) ORDER BY attempt, at, step"""
    return [(Report(status).label, *rest) for status, *rest in query(path, statement, attempt)]


def one_job(**keys):
    return {"jobs": [{"name": "j", "runtime": "5m", **keys}]}


def commands(*timed):
    return {"actions": [{"at": at, "job": "j", "command": command} for at, command in timed]}


def site(slots):
    return {"sites": [{"name": "T1_US_BNL", "slots": slots}]}


def outage(target, at, duration, effect):
    fault = {"target": target, "at": at, "duration": duration, "effect": effect}
    return {"faults": [fault | ({"affects": ["compute"]} if target.startswith("T") else {})]}


async def soak_jobs(source, overrides=None, *, polled=True, finished=True):
    """With `polled`, soak again without the bus, which must change nothing."""
    overrides = _ONLY_JOBS | (overrides or {})
    db = Path(f"{len(list(Path().glob('*.db')))}.db")
    run = JobsRun(await soak(source, overrides, db), db)
    assert run.summary.finished == finished, run.summary.why
    assert not run.summary.violations
    _assert_legal(run.history)
    for each in scenario(source).get("sites", []):
        assert peak(run, each["name"]) <= each["slots"]
    if polled and support.also_polled:
        again = await soak(source, overrides | {"bus.enabled": False})
        assert set(again.history) == set(run.history)
        assert again.summary.digest == run.summary.digest
    return run


def peak(run, name="T1_US_BNL"):
    """The most slots that a site had in use at once."""
    runs = run.sql("SELECT started, ends FROM condor_run WHERE site = ?", name)
    steps = sorted(step for start, end in runs for step in ((start, 1), (end, -1)))
    return max(accumulate(change for _, change in steps), default=0)


def _assert_legal(history):
    for row in history:
        machine = MACHINES[row.entity]
        forced = row.entity == "report" and row.to_state in (row.from_state, "Received")
        if row.from_state and not forced:
            assert machine.find(row.to_state) in machine.targets(machine.find(row.from_state)), row
