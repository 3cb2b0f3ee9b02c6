"""`gridfleet sweep` on this machine."""

import csv
import io
import json
import multiprocessing
import shlex
from contextlib import chdir
from pathlib import Path

import pytest
from support.commands import run
from support.sweeps import COOLOFF, ONE_FILE, OUTAGE, sweep, swept

from gridfleet.analysis.summary import summarise
from gridfleet.sweep.plan import read_axis
from gridfleet.sweep.results import SweepStore

pytestmark = pytest.mark.xdist_group("sweep")

HOUR = 3600
LATENCY = "file.latency.p95"
ONE_RUN = ("s.toml", "--vary", f"{COOLOFF}=5h", "--seeds", 1, "--db", "r.db")

# Does what the file `faulty` says in the worker's third run, once the first two are stored.
FAULTY_PLUGIN = """
import os, signal, time
from pathlib import Path
from gridfleet.plugin import backoff
from support.fleets import wait_for

waits = set()

@backoff("faulty")
def faulty(attempt, cooloff, reason, draw):
    waits.add(cooloff)
    if len(waits) > 2 and Path("faulty").exists():
        wait_for(Path("added-2").exists, "two stored runs")
        exec(Path("faulty").read_text())
    return cooloff
"""
WITH_FAULTY_PLUGIN = (
    *("s.toml", "--plugin", "p.py", "--set", "retry.transfer.backoff=faulty"),
    *("--vary", f"{COOLOFF}=5h,6h,7h,9h", "--seeds", 1, "--jobs", 1),
)


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    """The file of a finished sweep, and its JSON."""
    with chdir(tmp_path_factory.mktemp("sweep")):
        varied = ("--vary", f"{COOLOFF}=2h,5h", "--vary", f"{OUTAGE}=1h,8h", "--by", OUTAGE)
        found = swept("s.toml", *varied, "--seed", 7, "--seeds", 2, "--until", "9d", "--jobs", 2)
        return Path(found["db"]).absolute(), found


@pytest.fixture
def added(monkeypatch):
    """The cooloff and seed of each run that is done. A worker can count them by the files."""
    runs, add = [], SweepStore.add

    def spy(self, setting, run, command):
        runs.append((setting[COOLOFF], run.seed))
        add(self, setting, run, command)
        Path(f"added-{len(runs)}").touch()

    monkeypatch.setattr(SweepStore, "add", spy)
    return runs


def test_every_combination_is_judged_within_its_condition(grid):
    settings = grid[1]["settings"]
    assert [(*each["setting"].values(), each["verdict"]) for each in settings] == [
        ("2h", "1h", "meets"),
        ("5h", "1h", "meets"),
        ("2h", "8h", "misses"),
        ("5h", "8h", "meets"),
    ]
    first, _, third, _ = (each["setting"] for each in settings)
    assert [each["baseline"] for each in settings] == [None, first, None, third]
    assert settings[2]["missed"] == {"transfer.FAILED == 0": 2}
    assert [run["seed"] for run in grid[1]["runs"]] == [7, 8] * 4


def test_pairing_by_seed_cancels_the_draws_that_two_policies_share(grid):
    longer = grid[1]["settings"][1]
    own, difference = longer["metrics"][LATENCY], longer["differences"][LATENCY]
    assert own["high"] - own["low"] > 60
    assert [difference[key] for key in ("low", "mean", "high")] == pytest.approx([3 * HOUR] * 3)
    assert difference["change"] == "higher"
    assert longer["differences"]["fts.submissions"]["change"] == "same"


def test_the_table_marks_what_meets_and_names_the_policy_for_every_condition(grid):
    lines = [line.split() for line in sweep("--resume", "--db", grid[0]).stdout.splitlines()]
    assert [line[:3] for line in lines if line[:1] in (["✓"], ["✗"])][:4] == [
        ["✓", "1", "2h"],
        ["✓", "2", "5h"],
        ["✗", "3", "2h"],
        ["✓", "4", "5h"],
    ]
    assert ["Row", "3:", "missed", "transfer.FAILED", "==", "0"] in lines
    assert ["Best:", f"{COOLOFF}=5h"] in lines
    assert lines[-1] == ["For", "every", f"{OUTAGE}:", f"{COOLOFF}=5h"]


def test_a_rows_command_replays_its_run(grid):
    rows = list(csv.DictReader(io.StringIO(sweep("--resume", "--db", grid[0], "--csv").stdout)))
    assert [row["command"] for row in rows] == [run["command"] for run in grid[1]["runs"]]
    for row, status in ((rows[3], 0), (rows[4], 3)):
        replay = json.loads(
            run(*shlex.split(row["command"])[1:], "--json", status=status, db=None).stdout
        )
        assert (replay["digest"], str(status)) == (row["digest"], row["exit_status"])
        assert str(replay["metrics"][LATENCY] or "") == row[LATENCY]


def test_files_lost_are_shown_whatever_else_is_asked_for():
    found = swept("s.toml", "--seeds", 1, "--metric", "run.duration", status=3)
    assert found["metrics"] == ["run.duration", "file.lost.share"]
    assert found["settings"][0]["metrics"]["file.lost.share"]["mean"] == 1


def test_exit_3_when_no_setting_meets_the_expectations():
    result = sweep("s.toml", "--vary", f"{COOLOFF}=1h,2h", "--seeds", 1, status=3)
    assert "No setting meets" in result.stdout


def test_a_users_text_stays_text_in_a_spreadsheet_a_shell_and_the_table():
    name = "=cmd|' /C calc'!A0 [red]"
    arguments = ("--set", f"{COOLOFF}=5h", "--vary", f"description={name}", "--seeds", 1)
    assert name in sweep("s.toml", *arguments, "--db", "r.db").stdout
    (row,) = csv.DictReader(io.StringIO(sweep("--resume", "--db", "r.db", "--csv").stdout))
    assert row["description"] == f"'{name}"
    assert f"description={name}" in shlex.split(row["command"])


def test_only_the_runs_that_a_file_lacks_are_done(added):
    swept(*ONE_RUN)
    swept(*ONE_RUN, "--metric", "transfer.latency.max")  # every summary has it
    swept("--resume", "--db", "r.db", "--seeds", 2, "--jobs", 1)
    assert added == [("5h", 1), ("5h", 2)]
    novel = "transfer[destination=T2_US_MIT].DONE.share"
    found = swept(*ONE_RUN, "--metric", novel)
    assert (added[2:], found["settings"][0]["metrics"][novel]["mean"]) == ([("5h", 1)], 1)


def test_a_new_metric_is_announced_and_the_stored_runs_keep_all_that_they_had(added):
    Path("s.toml").write_text(ONE_FILE.partition("[daemons]")[0])  # which both engines cover
    old, new = "file[user=user].latency.max", "transfer.backlog.peak"
    before = swept(*ONE_RUN, "--metric", old, "--engine", "daemons")
    again = sweep("--resume", "--db", "r.db", "--metric", new, "--json")
    assert f"1 stored run must be done again, to measure {new}" in again.stderr
    assert "The fast engine runs it" in again.stderr
    after = json.loads(again.stdout)
    assert after["metrics"] == [*before["metrics"], new]
    (earlier,), (later,) = before["runs"], after["runs"]
    assert later["metrics"].items() >= {**earlier["metrics"], new: 1}.items()
    assert (later["digest"], later["violations"]) == (earlier["digest"], [])
    swept("--resume", "--db", "r.db", "--metric", new)
    assert added == [("5h", 1)] * 2


def test_whole_policies_are_compared_by_name_and_override_the_scenarios_own():
    # Three attempts get the file through if two cooloffs outlast the 8 hours, as only 5h does.
    Path("s.toml").write_text(ONE_FILE + '[retry.transfer]\ncooloff = "9h"')
    Path("patient.toml").write_text('retry.transfer.cooloff = "5h"')
    found = swept("s.toml", "--vary", "extends=aso-2015,patient.toml", "--seeds", 1, "--jobs", 1)
    verdicts = [(each["setting"]["extends"], each["verdict"]) for each in found["settings"]]
    assert verdicts == [("aso-2015", "misses"), ("patient.toml", "meets")]
    assert found["answer"]["best"] == {"extends": "patient.toml"}
    row = found["runs"][1]
    replay = json.loads(run(*shlex.split(row["command"])[1:], "--json", db=None).stdout)
    assert replay["metrics"][LATENCY] == row["metrics"][LATENCY]
    assert 10 * HOUR < row["metrics"][LATENCY] < 11 * HOUR


def test_runs_of_different_scenarios_are_never_mixed(added):
    before = swept(*ONE_RUN)
    assert not sweep("--resume", "--db", "r.db").stderr
    assert "over" in sweep("s.toml", "--vary", f"{OUTAGE}=1h", "--db", "r.db", status=2).stderr
    assert "--force" in sweep(*ONE_RUN, "--until", "9d", status=2).stderr
    Path("s.toml").write_text(ONE_FILE.replace('"8h"', '"1h"'))
    assert "--force" in sweep(*ONE_RUN, status=2).stderr
    stored = sweep("--resume", "--db", "r.db", "--json")
    assert json.loads(stored.stdout) == before
    assert "these results and their commands are outdated" in stored.stderr
    assert swept(*ONE_RUN, "--force")["runs"][0]["digest"] != before["runs"][0]["digest"]


def test_a_file_of_another_kind_is_left_alone():
    Path("r.db").write_text("notes")
    assert "not the results of a sweep" in sweep(*ONE_RUN, "--force", status=2).stderr
    assert Path("r.db").read_text() == "notes"


@pytest.mark.parametrize(
    ("faulty", "status"),
    [
        ("os.kill(os.getppid(), signal.SIGINT); time.sleep(600)", 4),
        ("os.kill(os.getpid(), signal.SIGKILL)", 1),
    ],
    ids=["ctrl-c", "a worker dies"],
)
def test_a_sweep_that_is_cut_short_says_how_to_carry_on(added, faulty, status):
    Path("p.py").write_text(FAULTY_PLUGIN)
    Path("faulty").write_text(faulty)
    advice = shlex.split(sweep(*WITH_FAULTY_PLUGIN, status=status).stderr.splitlines()[-1])
    assert (sorted(added), multiprocessing.active_children()) == ([("5h", 1), ("6h", 1)], [])
    Path("faulty").unlink()
    assert "--plugin p.py" in sweep(*advice[2:5], status=2).stderr
    Path("p.py").write_text(FAULTY_PLUGIN + "# edited")
    assert "plugin" in sweep(*advice[2:], status=2).stderr
    Path("p.py").write_text(FAULTY_PLUGIN)
    assert swept(*advice[2:])["finished"]
    assert sorted(added[2:]) == [("7h", 1), ("9h", 1)]


def test_a_run_that_crashes_is_reported_and_the_others_go_on(monkeypatch, added):
    def brittle(run_db):
        return summarise(run_db) if run_db.scenario.seed == 1 else 1 / 0

    with monkeypatch.context() as patch:
        patch.setattr("gridfleet.sweep.runner.summarise", brittle)
        shown = sweep(*ONE_RUN, "--seeds", 2, status=1).stdout
    assert "Row 1 (1 of 2 seeds): crashed with ZeroDivisionError" in shown
    assert "--seed 2" in shown
    swept("--resume", "--db", "r.db")
    assert added[2:] == [("5h", 2)]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("k = 30m, 2 hours,", ("30m", "2 hours")),
        ('k=["1h", "2h"],["3h"]', ('["1h", "2h"]', '["3h"]')),
        ('k={ a = 1, b = "}," },7', ('{ a = 1, b = "}," }', "7")),
        ('k="T1_A,T2_B",T2_C', ('"T1_A,T2_B"', "T2_C")),
    ],
)
def test_values_are_split_at_the_commas_between_them(text, values):
    assert read_axis(text).values == values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--vary retry", "KEY=A,B"),
        ("--vary k=[1,2", "whole"),
        ("--vary k=1,2,1", "1 is given twice"),
        ("--vary k=1 --vary K=2", "twice"),
        ("--vary until=1d,2d --until 3d", "twice"),
        ("--vary seed=1,2", "--seeds"),
        ("--vary retry.transfer.coolof=1h", "cooloff"),
        (f"--vary {COOLOFF}=1h,soon", f"with {COOLOFF}=soon"),
        (f"--vary {COOLOFF}=1h --by cooloff", COOLOFF),
        ("--metric transfer.FAILD", "FAILED"),
        ("--metric transfer[destination=T2_US_MTI].count", "T2_US_MIT"),
        ("--vary k=1,2 --seeds 60000", "limit"),
        (" ".join(f"--vary k{n}=1,2" for n in range(40)), "limit"),
        ("--scheduler nonsense://127.0.0.1:0", "tcp://HOST"),
        ("--resume", "--db"),
    ],
)
def test_bad_input_is_refused_before_anything_is_run_or_written(arguments, message):
    assert message in sweep("s.toml", *arguments.split(), status=2).stderr
    assert not Path("runs").exists()
