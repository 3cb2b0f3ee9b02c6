"""Each lifecycle is declared whole, and nothing depends on the numbers of its states."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import ROOT, in_memory, soak

from gridfleet.analysis.invariants.context import CheckContext, SettingsPeriod
from gridfleet.analysis.invariants.liveness import LivenessCheck
from gridfleet.common.states import MACHINES, STATES, Category
from gridfleet.daemons import DAEMONS
from gridfleet.scenario.loader import load_scenario

SOURCE = ROOT / "src/gridfleet"
LIVE = [state for machine in MACHINES.values() for state in machine.live]
STATE = r"\{?(?:Request|Element|Node|Job|InputFile|OutputFile|Report|Transfer|Publication)\.[A-Z_]+"
RANGE = re.compile(
    rf"\b(?:state|status|source|target|code) BETWEEN|(?<!elements) [<>]=? {STATE}|{STATE}\}}? [<>]"
    r"|\b(?:min|max|sorted)\((?:\w+\.states|Request|Element|Node|Job|Transfer|Publication)\)"
)
SOAK = """
import asyncio, json, gridfleet
from gridfleet.common.states import Request

async def main():
    async with gridfleet.load("unhappy-paths") as fleet:
        summary = await fleet.soak()
        print(json.dumps([Request.NEW, summary.states, await fleet.history()]))

asyncio.run(main())
"""


def test_no_number_is_used_twice_and_no_entity_has_two_cooloffs():
    assert len(STATES) == sum(len(machine.states.__members__) for machine in MACHINES.values())
    assert all(len(machine.of(Category.COOLOFF)) <= 1 for machine in MACHINES.values())


def test_each_live_state_has_one_owner_that_says_what_it_has_yet_to_do():
    owned = [state for daemon in DAEMONS.values() for state, to_do in daemon.owns.items() if to_do]
    assert Counter(owned) == Counter(LIVE)


async def test_the_invariant_checker_knows_what_each_live_state_may_wait_for():
    run_db = await in_memory(load_scenario({}))
    context = CheckContext(run_db.db, [SettingsPeriod(0, run_db.scenario)], True, frozenset())
    assert set(LivenessCheck(context).allowed_waits()) == set(LIVE)


def test_no_source_file_selects_states_by_a_range():
    for bad in ("+state BETWEEN 1 AND 3", "status <= Request.STAGED", "max(machine.states)"):
        assert RANGE.search(bad)
    found = [
        f"{path.name}: {line.strip()}"
        for path in (*SOURCE.rglob("*.py"), *SOURCE.rglob("*.sql"))
        for line in path.read_text(encoding="utf-8").splitlines()
        if RANGE.search(line)
    ]
    assert found == []


@pytest.mark.campaign
async def test_a_run_has_the_same_history_when_the_states_are_numbered_in_another_order():
    states = Path(shutil.copytree(SOURCE, "copy/gridfleet"), "common/states.py")
    numbers = re.compile(r"\d+(?=, Category)")
    states.write_text(numbers.sub(lambda n: str(int(n[0]) * 100 % 251), states.read_text()))
    env = os.environ | {"PYTHONPATH": "copy"}
    output = subprocess.check_output([sys.executable, "-c", SOAK], env=env, text=True)
    first, counts, history = json.loads(output.splitlines()[-1])
    usual = await soak("unhappy-paths")
    assert first == 100
    assert counts == usual.states
    assert Counter(map(tuple, history)) == Counter(map(tuple, usual.history))
