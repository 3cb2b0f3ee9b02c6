"""Which setting a sweep calls best, and in what tone, from runs that are made up."""

from dataclasses import replace

import pytest

from gridfleet.scenario.expectations import Expectation
from gridfleet.sweep.aggregate import RunResult, tabulate
from gridfleet.sweep.answer import answer
from gridfleet.sweep.plan import Axis, SweepPlan

LATENCY, LOST = "file.latency.mean", "file.lost.share"
FEW_LOST = f"{LOST} < 1%"


def sweep_of(cells, expect=(), by=False):
    """`cells` has, by the value of k (and with `by`, of c), a latency and a loss for each seed."""

    def runs_of(setting):
        runs = []
        for seed, pair in enumerate(cells["".join(setting.values())], 1):
            values = dict(zip((LATENCY, LOST), pair, strict=True)) | {"file.measured": 1000}
            wanted = {text: Expectation.parse(text) for text in expect}
            met = {text: each.met_by(values[each.name]) for text, each in wanted.items()}
            runs.append(
                RunResult(seed, 0 if all(met.values()) else 3, "finished", "d", values, met)
            )
        return runs

    keys = "kc" if by else "k"
    axes = tuple(Axis(key, tuple(sorted({c[i] for c in cells}))) for i, key in enumerate(keys))
    seeds = range(1, 1 + len(next(iter(cells.values()))))
    plan = SweepPlan("s", "s", (), (), axes, tuple(keys[1:]), seeds, (LATENCY, LOST))
    return tabulate(plan, runs_of)


def thrice(latency, lost):
    return [(latency + step, lost) for step in (-1, 0, 1)]


def test_the_quickest_that_meets_the_expectations_is_best_with_its_lead_and_interval():
    slower = [(69, 0), (71, 0), (73, 0)]  # by 10, 11 and 12 s: 11 ± 4.303 / sqrt(3)
    found = answer(sweep_of({"a": slower, "b": thrice(60, 0), "c": thrice(5, 0.5)}, [FEW_LOST]))
    assert (found.tone, found.headline, found.best) == ("good", "Best: k=b", {"k": "b"})
    assert found.findings[:2] == [
        f"{LATENCY} is 1m with k=b, and 1m11s with the next best, k=a.",
        "The difference is 11s ± 2s (95% interval over 3 seeds), which is more than noise.",
    ]


def test_a_lead_within_noise_is_no_clear_best():
    found = answer(sweep_of({"a": thrice(60, 0), "b": [(40, 0), (90, 0), (60, 0)]}, [FEW_LOST]))
    assert found.headline == "No clear best: k=a leads, but within noise"


def test_equal_settings_are_not_ranked():
    found = answer(sweep_of({"a": thrice(60, 0), "b": thrice(60, 0)}))
    assert found.headline.startswith("No setting is better")


def test_the_only_setting_that_meets_leads_by_what_the_others_miss():
    found = answer(sweep_of({"a": thrice(90, 0), "b": thrice(95, 0.2)}, [FEW_LOST]))
    assert found.findings[0] == f"{LOST} is 0% with k=a, and 20% with the next best, k=b."


@pytest.mark.parametrize("expect", [(), [f"{LATENCY} < 1h"]])
def test_a_loss_that_nothing_bounds_counts_first_and_is_never_green(expect):
    found = answer(sweep_of({"a": thrice(5, 0.99), "b": thrice(60, 0.95)}, expect))
    assert (found.tone, found.best) == ("warn", {"k": "b"})
    assert f"loses as much as {99 if expect else 95}% of its files" in found.warnings[0]


def test_without_expectations_or_with_one_seed_nothing_is_green():
    assert answer(sweep_of({"a": thrice(5, 0), "b": thrice(9, 0)})).tone == "idle"
    found = answer(sweep_of({"a": [(5, 0)], "b": [(9, 0)]}, [FEW_LOST]))
    assert (found.tone, found.headline) == ("warn", "Best on this one seed: k=a")


def test_a_policy_must_meet_the_expectations_under_every_condition():
    good, bad = thrice(60, 0), thrice(60, 0.5)
    found = answer(sweep_of({"a1": good, "a2": bad, "b1": bad, "b2": good}, [FEW_LOST], by=True))
    assert (found.tone, found.headline) == ("bad", "No policy meets the expectations for every c")
    cells = {"a1": thrice(5, 0), "a2": bad, "b1": good, "b2": good}
    found = answer(sweep_of(cells, [FEW_LOST], by=True))
    assert (found.tone, found.best) == ("good", {"k": "b"})


def test_a_time_is_marked_if_its_setting_lost_much_or_more_than_a_slower_one():
    cells = {"a": thrice(10, 0.005), "b": thrice(20, 0), "c": thrice(30, 0.001)}
    found = answer(sweep_of(cells | {"d": thrice(40, 0.02)}))
    assert found.flattered == {("k=a", LATENCY), ("k=d", LATENCY)}


def test_runs_that_lack_a_new_metric_keep_their_columns_and_name_no_best():
    sweep = sweep_of({"a": thrice(5, 0), "b": thrice(9, 0)})
    plan = replace(sweep.plan, metrics=(*sweep.plan.metrics, "fts.submissions"))
    partial = tabulate(plan, lambda setting: sweep.cells["ab".index(setting["k"])].runs)
    assert [cell.metrics[LATENCY].mean for cell in partial.cells] == [5, 9]
    found = answer(partial)
    assert (found.headline, found.best) == ("The sweep is not finished: 0 of 6 runs", None)


def test_a_lead_over_the_next_is_no_clear_best_while_another_is_within_noise():
    lossy = [(21, 0.010), (21, 0.016), (21, 0.013)]  # it loses 0.1 ± 0.75 points more than b
    found = answer(sweep_of({"a": lossy, "b": thrice(52, 0.012), "c": thrice(90, 0.012)}))
    assert found.headline == "No clear best: k=b leads, but within noise"
    assert "with the next best, k=a" in found.findings[0]
    assert f"k=b is worse in {LATENCY}: 52s, against 21s with k=a." in found.findings


def test_a_best_that_is_quick_by_losing_more_is_marked_and_not_green():
    found = answer(sweep_of({"a": thrice(60, 0.005), "b": thrice(90, 0.001)}, [FEW_LOST]))
    assert (found.tone, found.headline) == ("warn", "Best: k=a")
    assert found.findings[0].startswith(f"{LATENCY} is 1m † with k=a")
    assert found.warnings == [f"k=a is worse in {LOST}: 0.5%, against 0.1% with k=b."]


def test_if_no_policy_meets_under_every_condition_the_status_is_3_and_the_nearest_leads():
    good, bad, poor = thrice(60, 0), thrice(60, 0.5), thrice(60, 0.02)
    sweep = sweep_of({"a1": poor, "a2": poor, "b1": good, "b2": bad}, [FEW_LOST], by=True)
    assert (sweep.exit_status, answer(sweep).best) == (3, {"k": "b"})


def test_a_tie_is_counted_in_the_headline_and_listed_below():
    found = answer(sweep_of(dict.fromkeys("abc", thrice(60, 0)) | {"d": thrice(90, 0)}, [FEW_LOST]))
    assert found.headline == "Best: k=a (tied with 2 more)"
    assert "It does exactly as well with k=b or k=c." in found.findings


def test_a_count_of_seeds_stands_beside_the_rows_that_it_is_true_of():
    once = [(60, 0.5), (60, 0), (60, 0)]
    found = answer(sweep_of({"a": thrice(60, 0.5), "b": thrice(60, 0.5), "c": once}, [FEW_LOST]))
    assert f"Rows 1, 2 (3 of 3 seeds); row 3 (1 of 3 seeds): missed {FEW_LOST}" in found.remarks
