"""The Python interface to sweeps and tunings."""

import asyncio
from pathlib import Path

import numpy
import pytest
from support import query
from support.commands import ask, scenario_file

import gridfleet
from gridfleet import BadInput
from gridfleet.api.arguments import as_choices
from gridfleet.scenario.tables import read_value
from gridfleet.sweep.plan import read_axis

# Each copy to B fails for 150 minutes. Attempts are an hour apart, so the fourth is the first that
# succeeds, and with fewer both files are lost.
SCENARIO = """
sites = [{ name = "A" }, { name = "B" }]
transfers = [{ count = 2, source = "A", destination = "B", publish = false }]
faults = [{ target = "B", duration = "150m" }]
grid.fts = { duration = "1m", failure_rate = 0 }
retry.transfer = { cooloff = "1h", max_attempts = 2 }
"""
ATTEMPTS = "retry.transfer.max_attempts"


@pytest.fixture(autouse=True)
def _scenario(_isolated):
    scenario_file(SCENARIO)


async def test_a_sweep_gives_frames_and_the_results_of_its_command():
    sweep = await gridfleet.run_sweep(
        "s.toml", vary={ATTEMPTS: [2, 4]}, seeds=2, metrics="fts.submissions", db="t.db", jobs=1
    )
    columns = [ATTEMPTS, "fts.submissions", "file.lost.share"]
    assert sweep.frame()[columns].values.tolist() == [[2, 2 * 2, 1], [4, 2 * 4, 0]]
    assert sweep.frame("differences")[columns].values.tolist() == [[4, 2 * 2, -1]]
    assert sweep.frame("runs")[columns].values.tolist() == [[2, 4, 1]] * 2 + [[4, 8, 0]] * 2
    assert sweep.best == {ATTEMPTS: 4}
    assert gridfleet.open_results("t.db") == sweep
    assert sweep.as_dict() == ask("sweep", "--resume")
    with pytest.raises(BadInput, match=r"gridfleet\.open_results\('t\.db'\) opens it"):
        gridfleet.open("t.db")


async def test_the_best_setting_includes_the_overrides_that_it_was_measured_with():
    longer = {"retry.transfer.cooloff": "3h"}  # which a second attempt needs to outlast the outage
    sweep = await gridfleet.run_sweep(
        "s.toml", vary={ATTEMPTS: [1, 2]}, overrides=longer, seeds=2, jobs=1
    )
    async with gridfleet.load("s.toml", overrides=sweep.best) as fleet:
        assert (await fleet.soak()).metrics["file.lost"] == 0


@pytest.mark.campaign
async def test_a_tuning_recommends_a_setting_that_a_run_takes_as_its_overrides():
    async def tune(attempts):
        return await gridfleet.run_tuning(
            "s.toml",
            vary={ATTEMPTS: attempts},
            minimize="fts.submissions",
            require="file.lost.share < 50%",
            db="t.db",
        )

    hopeless = await tune([1, 3])
    assert (hopeless.best, hopeless.exit_status) == (None, 3)
    tuning = await tune("3..4")
    assert tuning.best == {ATTEMPTS: 4}
    assert tuning.frame()[["policy", ATTEMPTS, "verdict", "fts.submissions"]].values.tolist() == [
        ["present", 2, "misses", 2 * 2],
        ["best", 4, "meets", 2 * 4],
    ]
    assert list(tuning.frame("differences")["fts.submissions"]) == [2 * 2]
    assert list(tuning.frame("trials")["file.lost.share"]) == [1, 0]
    assert tuning.as_dict() == ask("tune", "--resume")
    async with gridfleet.load("s.toml", overrides=tuning.best) as fleet:
        assert (await fleet.soak()).metrics["file.lost"] == 0


@pytest.mark.campaign
async def test_a_cancelled_sweep_says_where_its_runs_are_and_the_same_call_carries_on(capsys):
    def sweep():
        return gridfleet.run_sweep("s.toml", seeds=30, engine="daemons", db="t.db", jobs=1)

    task = asyncio.create_task(sweep())
    while not Path("t.db").exists() or not query("t.db", "SELECT 1 FROM run"):
        await asyncio.sleep(0.01)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert "call it again with db='t.db'" in capsys.readouterr().err
    kept = query("t.db", "SELECT rowid, seed FROM run")
    assert len(gridfleet.open_results("t.db").frame("runs")) == len(kept) < 30
    assert len((await sweep()).frame("runs")) == 30
    assert set(kept) < set(query("t.db", "SELECT rowid, seed FROM run"))


@pytest.mark.parametrize(
    "values",
    [
        ["2h", "1h 30m", "5", "true", "a, b", 'said "no"', " padded ", "[", ""],
        [1, 0.5, 1e-9, True],
        [["1h", "2h"], [], {"a.b": {"c": [1]}}],
    ],
)
def test_a_value_reaches_the_scenario_as_it_was_given(values):
    axis = read_axis(f"key={as_choices(values)}")
    assert [repr(read_value(text)) for text in axis.values] == list(map(repr, values))


def test_values_may_be_a_range_or_an_array():
    assert as_choices(range(2, 5)) == as_choices(numpy.arange(2, 5)) == "2,3,4"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vary": {"seed": [1, 2]}}, "^`vary` seed: .* use `seed` and `seeds`$"),
        ({"vary": {ATTEMPTS: []}}, "^`vary`: .* has no values"),
        ({"vary": f"{ATTEMPTS}=2,3"}, "^`vary`: expected a dict"),
        ({"overrides": {"retry.transfr.cooloff": "1h"}}, "^`overrides`: retry.transfr"),
        ({"seeds": 0}, "^`seeds`: expected a whole number"),
        ({"jobs": 1.5}, "^`jobs`: expected a whole number"),
        ({"engine": "fats"}, "^`engine`: .* did you mean 'fast'"),
        ({"scenario": {"seed": 1}}, "^`scenario`: expected a bundled name or a file"),
    ],
)
@pytest.mark.parametrize("function", ["run_sweep", "run_tuning"])
async def test_an_error_names_the_argument_and_makes_no_file(function, arguments, message):
    with pytest.raises(BadInput, match=message):
        await getattr(gridfleet, function)(
            **{"scenario": "s.toml", "vary": {ATTEMPTS: [2, 3]}} | arguments
        )
    assert not Path("runs").exists()
