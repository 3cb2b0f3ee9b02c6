"""A sweep's intervals, differences and verdicts, from runs that are made up."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from gridfleet.cli.sweep import print_sweep
from gridfleet.sweep.aggregate import RunResult, tabulate
from gridfleet.sweep.intervals import estimate, student_t
from gridfleet.sweep.plan import Axis, SweepPlan

HOURS, SHARE = "job.core_hours", "job.ERROR.share"
CHEAP = f"{HOURS} < 1000000"
MET = RunResult(1, 0, "finished", metrics={HOURS: 1}, expectations={CHEAP: True})
RUNS = {
    "meets": [MET],
    "misses": [replace(MET, exit_status=3, expectations={CHEAP: False})],
    "violates": [replace(MET, exit_status=3, violations=["cooloff"])],
    "unfinished": [replace(MET, exit_status=4, end="stuck")],
    "ran": [replace(MET, expectations={})],
    "crashed": [RunResult(1, 1, error="oops")],
    "incomplete": [],
}


def table_of(*cells, metric=HOURS):
    seeds = range(1, 1 + max(1, *map(len, cells)))
    axis = Axis("k", tuple(map(str, range(len(cells)))))
    plan = SweepPlan("s", "s.toml", (), (), (axis,), (), seeds, (metric,))
    return tabulate(plan, lambda setting: cells[int(setting["k"])])


def measuring(*values):
    return [replace(MET, seed=seed, metrics={HOURS: each}) for seed, each in enumerate(values, 1)]


@pytest.mark.parametrize(
    ("freedom", "t"), [(1, 12.706), (2, 4.303), (3, 3.182), (4, 2.776), (9, 2.262), (1000, 1.962)]
)
def test_students_t_is_that_of_the_printed_tables(freedom, t):
    assert student_t(freedom) == pytest.approx(t, abs=5e-4)


def test_values_that_differ_only_by_floating_point_rounding_have_no_interval():
    found = estimate([0.1 + 0.2, 0.3])
    assert found.low == found.high


def test_nineteen_intervals_in_twenty_hold_the_true_mean():
    rng = random.Random(1)
    found = [estimate([rng.gauss(10, 3) for _ in range(4)]) for _ in range(1000)]
    assert 930 <= sum(each.low <= 10 <= each.high for each in found) <= 970  # 950 ± 3 sigma


@pytest.mark.parametrize(
    ("values", "change"),
    [
        ((101, 202, 303), "noise"),  # 2 ± 4.303 / sqrt(3)
        ((102, 203, 304), "higher"),
        ((98, 197, 296), "lower"),
        ((100, 200, 300), "same"),
        ((None, None, 301), "unknown"),
    ],
)
def test_a_difference_counts_only_if_its_interval_leaves_zero_out(values, change, capsys):
    sweep = table_of(measuring(100, 200, 300), measuring(*values))
    assert sweep.cells[1].differences[HOURS].change == change
    print_sweep(sweep, Path("r.db"))
    assert ("within noise" in capsys.readouterr().out) == (change == "noise")


def test_a_run_that_broke_an_invariant_is_left_out_of_means_and_pairs():
    *sound, last = measuring(11, 21, 1000)
    cell = table_of(measuring(10, 20, 30), [*sound, replace(last, violations=["x"])]).cells[1]
    assert (cell.metrics[HOURS].mean, cell.differences[HOURS].mean) == (16, 1)


def test_a_failure_that_was_never_seen_is_not_called_impossible():
    runs = [replace(MET, seed=seed, metrics={SHARE: 0, "job.count": 500}) for seed in (1, 2)]
    found = table_of(runs, metric=SHARE).cells[0].metrics[SHARE]
    assert (found.low, (1 - found.high) ** 1000) == (0, pytest.approx(0.025))


@pytest.mark.parametrize(
    ("verdicts", "status"),
    [
        ("misses meets", 0),
        ("unfinished meets", 0),
        ("ran ran", 0),
        ("misses misses", 3),
        ("misses unfinished", 3),
        ("meets violates", 3),
        ("violates crashed", 1),
        ("misses incomplete", 4),
        ("meets incomplete", 4),
        ("ran unfinished", 4),
    ],
)
def test_the_exit_status_follows_from_the_verdicts(verdicts, status):
    sweep = table_of(*(RUNS[verdict] for verdict in verdicts.split()))
    assert ([cell.verdict for cell in sweep.cells], sweep.exit_status) == (verdicts.split(), status)
    print_sweep(sweep, Path("r.db"))


def test_a_narrow_terminal_gets_every_figure_whole(capsys, monkeypatch):
    names = [f"job[site=T2_Site{n}].core_hours" for n in range(6)]
    runs = [replace(MET, seed=seed, metrics=dict.fromkeys(names, 12_345)) for seed in (1, 2)]
    plan = replace(table_of(runs).plan, metrics=tuple(names))
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "60")
    print_sweep(tabulate(plan, lambda _: runs), Path("r.db"))
    shown = capsys.readouterr().out
    assert shown.count("12,345 ± 0") == 6
    assert all(name.partition(".")[0] in shown for name in names)
