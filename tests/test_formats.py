"""A file of every released format still opens, whole. The files in formats/ are never remade.

run-1 is `soak demo --until 100m`, and sweep-1 is
`sweep new-or-retry --vary retry.transfer.cooloff=2h,1h --seeds 2`.
"""

import lzma
import re
from pathlib import Path

import pytest
from commands import ask, init
from fleets import query

from gridfleet.common.store import schema
from gridfleet.sweep import results

FORMATS = Path(__file__).parent / "formats"


def restore(name):
    Path("t.db").write_bytes(lzma.decompress((FORMATS / f"{name}.db.xz").read_bytes()))


def layout():
    statements = query("t.db", "SELECT sql FROM sqlite_schema WHERE sql IS NOT NULL")
    tables = {tuple(re.sub(r"--.*", "", sql).split()) for (sql,) in statements}
    return tables, query("t.db", "SELECT * FROM state")


def test_the_present_format_is_as_it_was_released():
    init()
    present = layout()
    restore(f"run-{schema.FORMAT}")
    assert present == layout(), "add one to FORMAT, with a migration and a file in formats/"


@pytest.mark.parametrize("number", range(1, schema.FORMAT + 1))
def test_a_run_keeps_its_history_and_carries_on(number):
    restore(f"run-{number}")
    before = query("t.db", "SELECT * FROM history")
    assert len(before) > 5000
    summary = ask("soak", "--resume")
    assert (summary["states"]["request"], summary["violations"]) == ({"normal-archived": 3}, [])
    assert query("t.db", "SELECT * FROM history")[: len(before)] == before


@pytest.mark.parametrize("number", range(1, results.FORMAT + 1))
def test_a_sweep_keeps_its_runs(number):
    restore(f"sweep-{number}")
    sweep = ask("sweep", "--resume")
    assert [each["verdict"] for each in sweep["settings"]] == ["meets", "misses"]
    assert len(sweep["runs"]) == 4
