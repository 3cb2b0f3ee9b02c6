"""`gridfleet compare`."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import HOUR, MINUTE
from support.commands import ask, run

# The third attempt starts at 4h10m, within the outage. A cooloff of 3h puts it at 6h10m.
SCENARIO = """
[[transfers]]
name = "hit"
count = 7
source = "A"
destination = "B"

[[transfers]]
name = "spared"
count = 3
source = "A"
destination = "C"

[[faults]]
name = "down"
target = "B"
duration = "5h"
"""


def run_in(folder, *options, extra=""):
    (folder / "s.toml").write_text(SCENARIO + extra)
    run("soak", folder / "s.toml", "--db", folder / "run.db", *options, status=(0, 4))
    return folder / "run.db"


def compare(a, b):
    return ask("compare", a, b, db=None)


def codes(comparison):
    return [warning["code"] for warning in comparison["warnings"]]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("patient"), "--set", "retry.transfer.cooloff=3h")


def test_a_run_does_not_differ_from_itself(base):
    comparison = compare(base, base)
    assert comparison["warnings"] == comparison["settings"] == comparison["outcomes"] == []
    assert {each["change"] for each in comparison["metrics"]} == {0, None}


def test_one_setting_is_shown_with_the_metrics_and_outcomes_that_it_changed(base, patient):
    comparison = compare(base, patient)
    assert comparison["warnings"] == []
    assert comparison["settings"] == [{"key": "retry.transfer.cooloff", "a": "2h", "b": "3h"}]
    changes = {each["metric"]: each["change"] for each in comparison["metrics"]}
    assert changes["transfer.FAILED.share"] == -0.7
    assert changes["transfer.latency.max"] == 6 * HOUR + 10 * MINUTE
    examples = [f"hit/{n}" for n in range(1, 6)]
    assert comparison["outcomes"] == [
        {"entity": "transfer", "a": "FAILED", "b": "DONE", "count": 7, "examples": examples},
        {"entity": "publication", "a": None, "b": "PUBLISHED", "count": 7, "examples": examples},
    ]


def test_the_text_gives_a_change_of_share_in_points(base, patient):
    lines = [
        " ".join(line.split()) for line in run("compare", base, patient, db=None).stdout.split("\n")
    ]
    assert "retry.transfer.cooloff 2h 3h" in lines
    assert "transfer.FAILED.share 70% 0% -70 points" in lines
    assert "transfer FAILED DONE 7 hit/1, hit/2, hit/3" in lines


@pytest.mark.parametrize(
    ("options", "key", "code"),
    [
        (["--seed", "2"], "seed", "seeds-differ"),
        (["--set", "transfers.hit.count=8"], "transfers.hit.count", "workloads-differ"),
        (["--until", "1h"], "until", "unfinished"),
    ],
)
def test_runs_on_unequal_terms_get_a_warning(base, options, key, code):
    comparison = compare(base, run_in(Path(), *options))
    assert [each["key"] for each in comparison["settings"]] == [key]
    assert codes(comparison) == [code]


def test_work_added_by_hand_is_another_workload(base):
    shutil.copy(base, "b.db")
    Path("reco.jdf").write_text("[main]\nnum_inputs = 0\nnum_outputs = 0\n[exec-0]\nexec = reco\n")
    run("job", "insert", "reco.jdf", "--db", "b.db")
    assert "workloads-differ" in codes(compare(base, "b.db"))


def test_other_samples_under_the_same_name_get_a_warning():
    runs = []
    for duration in (60, 90):
        (folder := Path(f"of-{duration}").absolute()).mkdir()
        (folder / "week.csv").write_text(f"source,destination,duration,error\nA,C,{duration},\n")
        runs.append(run_in(folder, extra='[grid.fts]\nsamples = "week.csv"'))
    assert codes(compare(*runs)) == ["samples-differ"]


def test_a_setting_changed_by_hand_in_mid_run_is_a_difference(base):
    run_in(Path(), "--until", "1h")
    run("set", "retry.transfer.cooloff=4h", "--db", "run.db")
    run("soak", "--resume", "--db", "run.db")
    settings = compare(base, "run.db")["settings"]
    assert {"key": "retry.transfer.cooloff from 1h", "a": None, "b": "4h"} in settings


def test_a_row_that_was_set_aside_is_another_outcome(base):
    shutil.copy(base, "b.db")
    with closing(sqlite3.connect("b.db")) as db, db:
        db.execute("UPDATE transfer SET error = 'bad row' WHERE name = 'spared/2'")
    comparison = compare(base, "b.db")
    assert [(each["b"], each["examples"]) for each in comparison["outcomes"]] == [
        ("DONE (set aside)", ["spared/2"])
    ]


def test_results_that_differ_for_no_recorded_reason_get_a_warning(base):
    run_in(Path(), "--without", "retry_manager")
    run("soak", "--resume", "--db", "run.db")
    assert codes(compare(base, "run.db")) == ["unexplained"]


def test_a_file_that_is_no_run_is_refused_by_name(base):
    Path("notes.db").write_text("not a database, and long enough to have a header\n" * 5)
    for name in ("notes.db", "missing.db"):
        assert name in run("compare", base, name, status=2, db=None).stderr


def test_files_lost_are_shown_even_if_both_runs_lose_as_many(tmp_path):
    db = run_in(tmp_path)
    shown = run("compare", db, db, db=None).stdout.partition("Files lost")[2].split()
    assert " ".join(shown).startswith("A 7 of 10 (70%) B 7 of 10 (70%)")
