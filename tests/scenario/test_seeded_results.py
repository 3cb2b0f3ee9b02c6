"""Work that starts with a result. examples/test_daemons.py shows what each daemon does with one."""

import pytest

import gridfleet
from gridfleet import BadInput
from gridfleet.scenario.loader import load_scenario


@pytest.mark.parametrize("result", ["ok", " OK ", "FINISHED", "Done", 0])
async def test_a_success_may_be_written_as_other_systems_write_it(result):
    async with gridfleet.load({"transfers": [{"state": "ACQUIRED", "result": result}]}) as fleet:
        moves = await fleet.cycle("reporter")
    assert [move.to_state for move in moves if move.entity == "transfer"] == ["DONE"]


@pytest.mark.parametrize(
    ("kind", "entry", "message"),
    [
        ("transfers", {"result": "reset"}, 'result: needs state = "ACQUIRED", "RETRY" or'),
        ("transfers", {"state": "RETRY", "result": "ok"}, "a success needs state"),
        ("transfers", {"state": "ACQUIRED", "result": True}, "expected an error in quotes"),
        ("transfers", {"state": "RETRY", "fts_result": "reset"}, "fts_result: needs state"),
        ("transfers", {"state": "ACQUIRED", "result": "a", "fts_result": "b"}, "cannot be given"),
        ("jobs", {"result": 8021}, '8021 needs state = "RUNNING" or "ERROR"'),
        ("jobs", {"state": "RUNNING", "result": -1}, "unknown result '-1'"),
        ("jobs", {"state": "RUNNING", "result": "Vanishd"}, "did you mean 'vanished'"),
        ("tasks", {"job_result": 8021}, "8021 needs job_state"),
        ("requests", {"events": 9, "placed": 0.5}, 'placed: needs state = "staging"'),
    ],
)
def test_a_result_that_no_daemon_could_meet_is_refused(kind, entry, message):
    with pytest.raises(BadInput, match=message):
        load_scenario({kind: [entry]})
