"""`gridfleet tune`, on problems whose answers follow from arithmetic."""

import json
import math
import shlex
import signal
import sqlite3
import statistics
import subprocess
import sys
import tomllib
from contextlib import chdir, closing
from pathlib import Path

import pytest
from support import PATIENCE, query, value
from support.commands import ask, run, scenario_file

from gridfleet.common.units import HOUR, parse_duration
from gridfleet.sweep.aggregate import RunResult
from gridfleet.tune import runs
from gridfleet.tune.plan import TuneArguments, prepare
from gridfleet.tune.proposals import propose
from gridfleet.tune.ranking import Standing

COOLOFF, ATTEMPTS = "retry.transfer.cooloff", "retry.transfer.max_attempts"
LOST, LATENCY = "file.lost.share", "file.latency.mean"

# A file each hour, and an outage of 10 hours that meets ten of the twenty. Six attempts span five
# cooloffs, so 2h is the shortest that loses nothing, and a longer one only adds to the wait.
STEADY = """
transfers = [{ destination = "B", rate = "1/h", count = 20, publish = false }]
faults = [{ name = "down", target = "B", at = "4h50m", duration = "10h" }]
grid.fts.duration = "5m"
retry.transfer = { cooloff = "30m", max_attempts = 6 }
"""
# Nine outages meet 400 files. A file is lost if the outage outlasts its four waits, and files come
# 0h, 6h, 12h, ... into each outage, so the chances of their loss form a geometric series.
RANDOM = """
transfers = [{ destination = "B", rate = "1/6h", for = "100d", publish = false }]
grid.fts.duration = "1m"
retry.transfer = { cooloff = "1h", max_attempts = 5 }
[[faults]]
name = "down"
target = "B"
every = "10d"
duration = { exponential = { mean = "12h" } }
"""
WITH_WAITS = 'cooloff = "30m"', 'waits = ["30m"]'
FEW = ("--seeds", 2, "--confirm", 8, "--jobs", 1)
SEARCH = ("--vary", f"{COOLOFF}=20m..12h", "--vary", f"{ATTEMPTS}=2..6", "--budget", 30)
SEARCH += ("--require", f"{LOST} < 5%", "--seeds", 2, "--confirm", 8)


def tuned(*arguments, scenario=STEADY, **options):
    return ask("tune", scenario_file(scenario), *arguments, **options)


def printed(*arguments, scenario=STEADY, **options):
    return run("tune", scenario_file(scenario), *arguments, **options)


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("tune")):
        arguments = "--vary", f"{COOLOFF}=45m..6h", "--require", f"{LOST} < 4%", *FEW
        return folder, tuned(*arguments)


def test_it_finds_the_optimum_and_sets_it_beside_the_present_policy(steady):
    best, present = steady[1]["best"], steady[1]["present"]
    assert (best["setting"], best["verdict"], best["at_edge"]) == ({COOLOFF: "2h"}, "meets", [])
    assert best["metrics"][LOST]["mean"] == 0 < best["metrics"][LOST]["high"]
    assert (present["values"], present["verdict"]) == ({COOLOFF: "30m"}, "misses")
    assert present["metrics"][LOST]["mean"] == pytest.approx(7 / 20)  # all but the last 3 hours


def test_all_meet_the_same_seeds_the_close_ones_more_and_only_the_winner_the_unseen(steady):
    rows = query(steady[0] / "t.db", "SELECT setting, seed FROM run ORDER BY seed")
    seeds = {}
    for setting, seed in rows:
        seeds.setdefault(json.loads(setting).get(COOLOFF, "present"), []).append(seed)
    unseen = list(range(1_000_001, 1_000_009))
    assert seeds.pop("2h") == seeds.pop("present") == [*range(1, 17), *unseen]
    assert {tuple(each) for each in seeds.values()} == {(1, 2), tuple(range(1, 17))}


def test_the_toml_and_the_replay_command_give_the_winner(steady):
    with chdir(steady[0]):
        text = run("tune", "--resume").stdout
        pasted, _, command = text.partition("into the scenario:")[2].partition("To replay")
        assert tomllib.loads(pasted) == {"retry": {"transfer": {"cooloff": "2h"}}}
        replayed = ask(*shlex.split(command.splitlines()[1])[1:], db="replay.db")
    assert f"That seed gives {LATENCY} " in command
    assert replayed["seed"] == steady[1]["confirmation"]["first_seed"]
    assert replayed["metrics"][LATENCY] == pytest.approx(
        steady[1]["best"]["metrics"][LATENCY]["mean"]
    )


@pytest.mark.parametrize("attempts", ["3,6", "6,7"], ids=["changed", "kept"])
def test_the_toml_has_the_keys_of_set_without_which_the_winner_loses_files(attempts):
    asked = "--vary", f"{ATTEMPTS}={attempts}", "--require", f"{LOST} < 4%", "--until", "30d"
    changes = f"{COOLOFF}=2h", f"{ATTEMPTS}={attempts[0]}"
    text = printed(*asked, "--set", changes[0], "--set", changes[1], *FEW).stdout
    assert f"the present policy's too, are with --set {changes[0]}" in " ".join(text.split())
    pasted = text.partition("into the scenario:")[2].partition("To replay")[0]
    assert tomllib.loads(pasted) == {"retry": {"transfer": {"cooloff": "2h", "max_attempts": 6}}}


def test_it_says_that_a_cooloff_replaces_the_present_waits():
    found = tuned("--vary", f"{COOLOFF}=2h", *FEW, scenario=STEADY.replace(*WITH_WAITS))
    assert "replaces the present policy's `waits`" in " ".join(found["remarks"])


@pytest.mark.parametrize(("expected", "named"), [("< 1%", True), ("< 40%", False)])
def test_a_missed_expectation_is_named_unless_a_requirement_is_as_strict(expected, named):
    scenario = f'expect = ["{LOST} {expected}"]\n{STEADY}'
    asked = "--vary", f"{COOLOFF}=1h", "--require", f"{LOST} < 40%", *FEW  # it loses 25%
    remarks = " ".join(tuned(*asked, scenario=scenario)["remarks"])
    assert (f"misses the scenario's expectation {LOST} {expected}" in remarks) == named


def test_it_advises_a_larger_budget_only_if_some_policies_were_not_tried():
    asked = "--vary", f"{COOLOFF}=10m,20m,30m,40m", "--require", f"{LOST} < 4%", *FEW
    advice = "Only 2 of the 4 policies in the ranges were tried, so raise --budget first"
    assert advice in " ".join(tuned(*asked, "--budget", 2, status=3)["remarks"])
    assert "--budget" not in " ".join(tuned(*asked, status=3)["remarks"])


def test_a_finished_tuning_does_not_answer_for_a_scenario_that_was_edited():
    before = tuned("--vary", f"{COOLOFF}=2h", *FEW)
    Path("s.toml").write_text(STEADY.replace('"10h"', '"20h"'))
    assert "is not as it was for its runs" in run("tune", "--resume", status=2).stderr
    Path("s.toml").unlink()
    stored = run("tune", "--resume", "--json")
    assert json.loads(stored.stdout) == before
    assert "their scenario was not read again" in stored.stderr


@pytest.mark.parametrize("metric", [LATENCY, "transfer.latency.p95"])
def test_giving_up_on_the_slow_files_does_not_win_on_latency(metric):
    varied = "--vary", f"{ATTEMPTS}=1,3,6", "--set", f"{COOLOFF}=2h"
    found = tuned(*varied, "--minimize", metric, *FEW)
    gives_up, _, persists = (each["metrics"][metric]["mean"] for each in found["trials"])
    assert gives_up < persists
    assert found["best"]["setting"] == {ATTEMPTS: "6"}


def test_when_nothing_meets_the_requirements_it_shows_the_nearest_and_its_limit():
    asked = "--vary", f"{ATTEMPTS}=2..4", "--set", f"{COOLOFF}=1h", "--require", f"{LOST} < 4%"
    text = printed(*asked, *FEW, status=3).stdout
    assert f"{ATTEMPTS} = 4 is at the edge of its range" in text
    assert f"limited by {LOST} < 4%: it has 35%" in text  # all but the last 3 hours of the 10
    assert "No policy meets the requirements" in text
    assert "Merge this" not in text


def test_a_present_policy_that_beats_every_value_offered_is_kept():
    asked = "--vary", f"{COOLOFF}=7h,9h", "--set", f"{COOLOFF}=2h", "--require", f"{LOST} < 4%"
    found = tuned(*asked, *FEW)
    assert (found["best"]["verdict"], found["recommended"]) == ("meets", "present")
    text = run("tune", "--resume").stdout
    assert "Keep the present policy" in text
    assert "Merge this" not in text


def test_several_objectives_give_the_front_in_the_order_of_the_first():
    """8h needs as many copies as 5h, and is slower."""
    varied = "--vary", f"{COOLOFF}=2h,5h,8h,10h", "--set", "transfers.1.count=5"
    early = "--set", "faults.down.at=0s", "--set", "faults.down.duration=13h50m"
    aims = "--maximize", "transfer.DONE", "--minimize", LATENCY, "--minimize", "fts.submissions"
    found = tuned(*varied, *early, *aims, *FEW)
    scores = [
        (each["metrics"]["fts.submissions"]["mean"], each["with_losses"][LATENCY]["mean"])
        for each in found["front"]
    ]
    assert len(scores) > 1
    assert scores == sorted(scores, reverse=True) == sorted(scores, key=lambda pair: pair[1])
    assert found["best"]["setting"] == found["front"][0]["setting"]


def pretend(monkeypatch, loses):
    """In place of an engine: the latency is the cooloff, and `loses` gives the share lost."""

    def run_one(spec):
        cooloff = spec.setting.get(COOLOFF, "9h")
        if (lost := loses(cooloff, spec.seed)) is None:
            return RunResult(spec.seed, 1, error="ZeroDivisionError")
        metrics = dict.fromkeys(spec.metrics, parse_duration(cooloff) / 1000)
        return RunResult(spec.seed, 0, metrics=metrics | {LOST: lost, "file.measured": 1000})

    monkeypatch.setattr(runs, "run_one", run_one)


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers see the replacement")
@pytest.mark.parametrize(("lucky_until", "attempt"), [(2, 1), (16, 2)])
def test_a_policy_that_was_only_lucky_on_its_seeds_is_not_recommended(
    monkeypatch, lucky_until, attempt
):
    pretend(monkeypatch, lambda c, seed: 0.1 if c == "1h" and seed > lucky_until else 0)
    found = tuned(
        "--vary", f"{COOLOFF}=1h,5h,8h", "--require", f"{LOST} < 6%", *FEW, "--confirm", 40
    )
    assert (found["best"]["setting"], found["best"]["verdict"]) == ({COOLOFF: "5h"}, "meets")
    assert found["confirmation"]["first_seed"] == attempt * 1_000_000 + 1
    assert any("was not confirmed" in each for each in found["remarks"]) == (attempt == 2)


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers see the replacement")
def test_a_better_policy_that_misses_on_its_first_seeds_by_chance_gets_more_and_wins(monkeypatch):
    pretend(monkeypatch, lambda cooloff, seed: 0.14 if (cooloff, seed) == ("1h", 1) else 0)
    asked = "--vary", f"{COOLOFF}=1h,2h,3h,4h,5h,6h,7h", "--require", f"{LOST} < 6%"
    found = tuned(*asked, *FEW, "--confirm", 40)
    assert found["trials"][0]["metrics"][LOST]["mean"] == pytest.approx(0.07)
    assert (found["best"]["setting"], found["recommended"]) == ({COOLOFF: "1h"}, "best")


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers see the replacement")
def test_a_policy_that_crashes_on_one_seed_is_named_and_does_not_win(monkeypatch):
    pretend(monkeypatch, lambda cooloff, seed: None if (cooloff, seed) == ("1h", 7) else 0)
    found = tuned("--vary", f"{COOLOFF}=1h,5h", *FEW, status=1)
    assert found["best"]["setting"] == {COOLOFF: "5h"}
    assert f"--set {COOLOFF}=1h --seed 7" in " ".join(found["remarks"])


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers see the replacement")
def test_no_policy_is_said_to_beat_a_present_one_that_crashed(monkeypatch):
    pretend(monkeypatch, lambda cooloff, _: None if cooloff == "9h" else 0)
    text = printed("--vary", f"{COOLOFF}=1h,5h", *FEW, status=1).stdout
    assert "✗ The present policy crashed" in text
    assert "beats" not in text


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers see the replacement")
def test_a_winner_that_loses_more_files_says_what_a_loss_was_taken_to_cost(monkeypatch):
    pretend(monkeypatch, lambda cooloff, _: 0.1 if cooloff == "1h" else 0)
    found = tuned("--vary", f"{COOLOFF}=1h,5h", "--require", f"{LOST} < 20%", *FEW)
    assert found["best"]["with_losses"][LATENCY]["mean"] == pytest.approx((0.9 + 0.1 * 9) * 3600)
    assert "ranked as if a lost file were only 9h or so late" in " ".join(found["remarks"])


def test_seeds_without_outages_decide_nothing_though_nothing_is_lost():
    rare = "--set", "faults.down.every={ exponential = { mean = '90y' } }"
    rare += "--set", "transfers.1.for=2d"
    asked = "--vary", f"{COOLOFF}=1h,2h", "--require", f"{LOST} < 60%", *FEW
    found = tuned(*asked, *rare, scenario=RANDOM, status=3)
    assert found["best"]["metrics"][LOST]["high"] < 0.6
    assert (found["best"]["verdict"], found["confirmation"]["outages"]) == ("undecided", 0)
    assert "held 0 outages while there was work, and it takes 100" in found["remarks"][0]
    assert "Raise --confirm to " in found["remarks"][0]


def test_outages_count_only_while_there_is_work_and_where_it_goes():
    sites = "sites = [{ name = 'A' }, { name = 'B' }, { name = 'Bystander', slots = 0 }]\n"
    changes = "--set", "faults.down.target=B*", "--set", "transfers.1.for=25d", "--until", "300d"
    found = tuned("--vary", f"{COOLOFF}=1h", *changes, *FEW, scenario=sites + RANDOM)
    assert found["confirmation"]["outages"] == 2 * 8  # on days 10 and 20


@pytest.mark.campaign
def test_the_answer_depends_on_neither_the_workers_nor_a_resume():
    first = tuned(*SEARCH, "--jobs", 1)
    assert len({tuple(each["setting"].values()) for each in first["trials"]}) == 30
    with closing(sqlite3.connect("t.db")) as db, db:
        db.execute("DELETE FROM run WHERE rowid % 3 = 0")
    assert tuned(*SEARCH, "--jobs", 2) == first
    assert tuned(*SEARCH, "--jobs", 3, "--force") == first


def test_optuna_proposes_new_policies_near_the_best_and_the_same_from_the_same_seed():
    varied = f"{COOLOFF}=1m..100d", f"{ATTEMPTS}=1..20"
    plan = prepare(TuneArguments(scenario_file(STEADY), vary=varied), ()).plan
    tried = propose(plan, [], (), 30)
    standings = [Standing(0, (abs(int(each[1]) - 15),), 0, 0, 0, each) for each in tried]
    new = propose(plan, standings, tried, 6)
    assert len({*tried, *new}) == 36
    assert statistics.median(abs(int(attempts) - 15) for _, attempts in new) <= 2
    assert new == propose(plan, standings, tried, 6)


@pytest.mark.campaign
def test_on_the_daemons_it_first_says_why_and_how_long():
    lossy = "--set", "transfers.1.count=1", "--set", "daemons.reporter.interval=0s"
    result = printed("--vary", f"{COOLOFF}=1h", *lossy, "--seeds", 2, "--confirm", 2, "--jobs", 1)
    why, how_long, *_ = result.stderr.splitlines()
    assert "daemons.reporter.interval" in why
    assert how_long.startswith("This will take about ")
    assert ": 35 runs of " in how_long  # two policies on 16 + 2 seeds, less the one that was timed


def test_values_that_the_scenario_refuses_together_are_left_out():
    scenario = STEADY.replace('"5m"', '{ uniform = { min = "1m", max = "9m" } }')
    ends = "grid.fts.duration.uniform"
    found = tuned(
        "--vary", f"{ends}.min=1m,5m", "--vary", f"{ends}.max=2m,9m", *FEW, scenario=scenario
    )
    assert len(found["trials"]) == 3
    assert [each["setting"] for each in found["left_out"]] == [
        {f"{ends}.min": "5m", f"{ends}.max": "2m"}
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "there is nothing to tune"),
        ("--vary retry.transfer.colloff=1h..2h", "did you mean 'cooloff'"),
        (f"--vary {ATTEMPTS}=0..3", f"with {ATTEMPTS}=0: "),
        (f"--vary {COOLOFF}=1h --vary {COOLOFF}=2h", "given twice"),
        ("--vary extends=aso-2015,crab-today", "compare whole policies with `gridfleet sweep`"),
        ("--vary faults.down.duration=1h,9h", "would only choose the mildest failures"),
        ("--vary grid.fts.failure_rate=0..0.1", "would only choose the mildest failures"),
        (f"--vary {COOLOFF}=1h --require file.lost==0", "no number of seeds can show that"),
        (f"--vary {COOLOFF}=1h --minimize file[destination=C].lost", "unknown destination 'C'"),
        (f"--vary {COOLOFF}=1h --minimize {LOST} --maximize {LOST}", "given twice"),
    ],
)
def test_bad_input_is_refused_before_any_run(arguments, message):
    assert message in printed(*arguments.split(), status=2).stderr
    assert not Path("t.db").exists()


def test_a_results_file_takes_neither_a_sweep_nor_a_changed_scenario(steady):
    Path("t.db").write_bytes((steady[0] / "t.db").read_bytes())
    changed = printed("--vary", f"{COOLOFF}=2h", "--set", "faults.down.duration=9h", status=2)
    assert "is not as it was for its runs (s.toml)" in changed.stderr
    assert "holds the results of `gridfleet tune`" in run("sweep", "s.toml", status=2).stderr
    assert value("t.db", "SELECT count(*) FROM run") == steady[1]["runs"]


@pytest.mark.campaign
def test_only_the_search_imports_optuna():
    code = "import sys, gridfleet.cli.tune, gridfleet.web.pages; assert 'optuna' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=PATIENCE)


@pytest.mark.campaign
def test_both_engines_give_the_same_answer():
    fast, daemons = (tuned(*SEARCH, "--engine", e, "--force") for e in ("fast", "daemons"))
    for found in (fast, daemons):
        digests = [
            each.pop("digest") for each in (found["best"], found["present"], *found["front"])
        ]
        assert {bool(each) for each in digests} == {found is daemons}
    assert fast | {"engine": "daemons"} == daemons


@pytest.mark.campaign
@pytest.mark.parametrize("seed", [1, 1001, 2001])
def test_under_random_outages_the_winner_truly_meets_its_bound_and_is_near_the_optimum(seed):
    """Four waits of c lose 5.7% * exp(-4c / 12h), so under 1% takes more than 5h13m."""
    asked = "--vary", f"{COOLOFF}=30m..1d", "--require", f"{LOST} < 1%", "--seed", seed
    found = tuned(*asked, scenario=RANDOM)
    hours = parse_duration(found["best"]["setting"][COOLOFF]) / HOUR
    assert 6 <= hours <= 10
    lost = found["best"]["metrics"][LOST]
    expected = 9 / 400 * math.exp(-4 * hours / 12) / (1 - math.exp(-6 / 12))
    assert lost["low"] < expected < lost["high"]
    assert found["confirmation"]["outages"] >= 100


# The command signals its own process group, since another process might do so too late.
SIGNALLED_AFTER_30_RUNS = """
import os
from gridfleet.cli.main import main
from gridfleet.sweep.results import StoredRuns

add_all, added = StoredRuns.add_all, []

def add_and_signal(self, runs):
    runs = list(runs)
    add_all(self, runs)
    added.extend(runs)
    if len(added) >= 30:
        StoredRuns.add_all = add_all
        os.killpg(os.getpid(), {signal})

StoredRuns.add_all = add_and_signal
main()
"""


@pytest.mark.campaign
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_tuning_resumes_to_the_same_answer_and_keeps_its_runs(stop):
    asked = *SEARCH, "--confirm", 12
    whole = tuned(*asked, scenario=RANDOM, db="whole.db")
    program = sys.executable, "-c", SIGNALLED_AFTER_30_RUNS.format(signal=int(stop))
    command = [*program, "tune", "s.toml", *map(str, asked), "--db", "t.db"]
    ended = subprocess.run(command, process_group=0, timeout=PATIENCE, check=False)
    assert ended.returncode == (4 if stop is signal.SIGINT else -stop)
    kept = query("t.db", "SELECT rowid, * FROM run")
    assert 30 <= len(kept) < whole["runs"]
    assert ask("tune", "--resume") | {"db": "whole.db"} == whole
    assert query("t.db", "SELECT rowid, * FROM run")[: len(kept)] == kept
