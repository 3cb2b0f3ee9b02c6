"""The guide "Adding a daemon" works when it is followed in a copy of the source."""

import json
import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, query

FENCE = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TASK = """
    sites = [{ name = "T1_A" }, { name = "T2_B", slots = 0 }]
    tasks = [{ name = "ana", jobs = 6, destination = "T2_B", runtime = "10m" }]
    grid = { condor.failure_rate = 0, fts.failure_rate = 0 }
    daemons = { throttler.per_link = 1, post_job.timeout = "never" }
"""


def follow_the_guide():
    """Makes its edits under ./src, and returns its commands, each with the lines that it shows."""
    page = (ROOT / "docs/internals/architecture.md").read_text(encoding="utf-8")
    *edits, (_, session) = FENCE.findall(page.partition("## Adding a daemon")[2])
    shutil.copytree(ROOT / "src/gridfleet", "src/gridfleet")
    for kind, block in edits:
        name, _, text = block.partition("\n")
        path = Path(name.removeprefix("# "))
        if kind == "python":
            path.write_text(text)
            continue
        for hunk in text.split("@@\n"):
            lines, source = hunk.splitlines(keepends=True), path.read_text()
            old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
            assert source.count(old) == 1, f"{path} lacks {old}"
            path.write_text(source.replace(old, new))
    return [each.splitlines() for each in session.split("$ gridfleet ")[1:]]


def gridfleet(command, status=0):
    result = subprocess.run(
        [sys.executable, "-m", "gridfleet", *shlex.split(command)],
        env=os.environ | {"PYTHONPATH": "src", "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )
    assert status in (None, result.returncode), result.stdout + result.stderr
    return result.stdout


def test_the_edits_of_the_guide_apply_and_check_declines_to_bound_the_new_state():
    follow_the_guide()
    Path("task.toml").write_text(TASK)
    (period,) = json.loads(gridfleet("check task.toml --json"))["periods"]
    assert period["transfer"] is None
    assert period["node"]


@pytest.mark.campaign
def test_the_throttler_of_the_guide_works_and_every_answer_allows_for_its_state():
    sessions = follow_the_guide()
    assert sessions
    for command, *shown in sessions:
        output = gridfleet(command, status=None)
        for line in shown:
            assert line.removeprefix("... ") in output

    Path("task.toml").write_text(TASK)
    summary = json.loads(gridfleet("soak task.toml --db task.db --json"))
    assert summary["states"]["node"] == {"DONE": 6}
    assert query("task.db", "SELECT max(attempt) FROM node") == [(1,)]
    assert query("task.db", "SELECT 1 FROM history WHERE to_state = 'HELD'")
    gridfleet("soak task.toml --db stuck.db --without reporter", status=4)  # not 1, a violation

    Path("old.db").write_bytes(lzma.decompress((ROOT / "tests/formats/run-1.db.xz").read_bytes()))
    gridfleet("soak --resume --db old.db")
