"""The public views `files`, `transfers` and `jobs`: their columns, and that they agree."""

import lzma
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from support import ROOT, query, soak
from support.commands import run
from support.fleets import program

# A job takes 1 + 30 + 1 minutes. The next cycle of asynch_transfer is at 35, and a copy takes 1.
SCENARIO = """
until = "1h"
sites = [{ name = "A", slots = 10 }, { name = "B", slots = 0 }, { name = "C", slots = 0 }]
grid.fts = { duration = "1m", failure_rate = 0 }
grid.condor = { failure_rate = 0, exit_codes = { 8021 = 1 } }
retry.node.max_attempts = 1
retry.transfer = { max_attempts = 2, cooloff = "2h" }
faults = [{ target = "C", duration = "1d" }]
actions = [{ at = "10m", task = "stopped", command = "kill" }]
tasks = [
    { name = "good", user = "ann", jobs = 1, runtime = "30m", destination = "B" },
    { name = "bad", user = "bob", jobs = 1, runtime = "30m", destination = "B", failure_rate = 1 },
    { name = "stopped", user = "bob", jobs = 1, runtime = "30m", destination = "B" },
    { name = "late", user = "ann", jobs = 1, runtime = "30m", destination = "C" },
]
transfers = [
    { name = "last", user = "cy", source = "B", destination = "C", size = "2MB", attempt = 2 },
    { name = "old", user = "cy", source = "A", destination = "B", size = "2MB", state = "DONE" },
]
"""
GB, MB = 10**9, 10**6
CRASH = "execution (50): Application Finished With Errors, exit code 8021"
KILL, OUTAGE = "its task was killed", "outage of C"


def table(view):
    """Each column, with its values in the order of the ids."""
    with closing(sqlite3.connect("a.db")) as db:
        rows = db.execute(f"SELECT * FROM {view} ORDER BY id")
        names = [column[0] for column in rows.description]
        return list(zip(names, map(list, zip(*rows, strict=True)), strict=True))


async def test_the_views_have_these_columns_and_values():
    run = await soak(SCENARIO, db="a.db")
    (crashed,) = run.times("job", "bad/1.1", "ERROR")  # at a random moment of its run
    (given_up,) = run.times("node", "bad/1", "FAILED")
    (refused,) = run.times("transfer", "last", "FAILED")
    assert table("jobs") == [
        ("id", ["bad/1.1", "good/1.1", "late/1.1", "stopped/1.1"]),
        ("node", ["bad/1", "good/1", "late/1", "stopped/1"]),
        ("task", ["bad", "good", "late", "stopped"]),
        ("request", [None] * 4),
        ("user", ["bob", "ann", "ann", "bob"]),
        ("site", ["A"] * 4),
        ("queue", ["default"] * 4),
        ("attempts", [1] * 4),
        ("created", [0] * 4),
        ("started", [0] * 4),
        ("ended", [crashed, 32 * 60, 32 * 60, 10 * 60]),
        ("state", ["ERROR", "DONE", "DONE", "KILLED"]),
        ("outcome", ["failed", "done", "done", "killed"]),
        ("exit_code", [8021, 0, 0, None]),
        ("reason", [CRASH, None, None, KILL]),
    ]
    assert table("transfers") == [
        ("id", ["good/1.1/out1", "last", "late/1.1/out1", "old"]),
        ("file", ["good/1/out1", "last", "late/1/out1", "old"]),
        ("job", ["good/1.1", None, "late/1.1", None]),
        ("task", ["good", "last", "late", "old"]),
        ("request", [None] * 4),
        ("user", ["ann", "cy", "ann", "cy"]),
        ("source", ["A", "B", "A", "A"]),
        ("destination", ["B", "C", "C", "B"]),
        ("bytes", [GB, 2 * MB, GB, 2 * MB]),
        ("attempts", [1, 2, 1, 1]),
        ("created", [32 * 60, 0, 32 * 60, 0]),
        ("ended", [36 * 60, refused, None, None]),
        ("state", ["DONE", "FAILED", "RETRY", "DONE"]),
        ("outcome", ["arrived", "failed", "unfinished", "arrived"]),
        ("reason", [None, OUTAGE, OUTAGE, None]),
    ]
    assert table("files") == [
        ("id", ["bad/1/out1", "good/1/out1", "last", "late/1/out1", "old", "stopped/1/out1"]),
        ("task", ["bad", "good", "last", "late", "old", "stopped"]),
        ("request", [None] * 6),
        ("user", ["bob", "ann", "cy", "ann", "cy", "bob"]),
        ("site", ["A", "A", "B", "A", "A", "A"]),
        ("source", [None, "A", "B", "A", "A", None]),
        ("destination", ["B", "B", "C", "C", "B", "B"]),
        ("attempts", [0, 1, 2, 1, 1, 0]),
        ("made", [None, 32 * 60, 0, 32 * 60, 0, None]),
        ("arrived", [None, 36 * 60, None, None, None, None]),
        ("ended", [given_up, 36 * 60, refused, None, None, 10 * 60]),
        ("outcome", ["failed", "arrived", "failed", "unfinished", "arrived", "killed"]),
        ("reason", [CRASH, None, OUTAGE, OUTAGE, None, KILL]),
    ]


@pytest.mark.campaign
async def test_the_views_agree_with_the_metrics_and_with_each_other():
    asked = {
        "file[destination=T1_US_FNAL].lost": """
            count(*) FROM files WHERE outcome != 'arrived' AND destination = 'T1_US_FNAL'""",
        "file.latency.max": "max(arrived - made) FROM files",
        "transfer.count": "count(*) FROM transfers",
        "transfer.unsuccessful": "count(*) FROM transfers WHERE outcome != 'arrived'",
        "transfer.latency.max": "max(ended - created) FROM transfers WHERE outcome = 'arrived'",
        "job.count": "count(*) FROM jobs",
        "job[site=T2_US_MIT].unsuccessful": """
            count(*) FROM jobs WHERE outcome != 'done' AND site = 'T2_US_MIT'""",
        "job[task=unlucky].wait.max": "max(started - created) FROM jobs WHERE task = 'unlucky'",
    }
    run = await soak("unhappy-paths", {"expect": [f"{name} > 0" for name in asked]}, db="a.db")
    for name, sql in asked.items():
        assert query("a.db", f"SELECT {sql}") == [(pytest.approx(run.metrics[name]),)], name
    assert all(each["ok"] for each in run.summary.expectations)
    assert not query("a.db", "SELECT * FROM files WHERE outcome != 'arrived' AND reason IS NULL")


def test_sqlite3_finds_the_views_of_an_old_file_once_it_is_migrated():
    Path("t.db").write_bytes(lzma.decompress((ROOT / "tests/formats/run-1.db.xz").read_bytes()))
    run("migrate")
    counts = """SELECT (SELECT count(*) FROM jobs) = (SELECT count(*) FROM job),
                       (SELECT sum(attempts) FROM files) = (SELECT sum(attempts) FROM transfers)"""
    shell = [program("sqlite3", "sqlite3"), "-init", "/dev/null", "t.db", counts]
    assert subprocess.run(shell, capture_output=True, text=True, check=True).stdout == "1|1\n"
