"""The Python interface to one run: opening it, carrying it on, and its frames."""

import asyncio
import gc
import lzma
import subprocess
import sys
from pathlib import Path

import pytest
from support import HOUR, ROOT, query

import gridfleet
from gridfleet import BadInput
from gridfleet.api.arguments import without_flags
from gridfleet.common.store.migrations import RUN

# Each copy fails, so each file has its three attempts, with a cooloff between two.
HOPELESS = {
    "transfers": [{"name": "t", "count": 2, "destination": "T2_US_MIT"}],
    "grid": {"fts": {"failure_rate": 1, "duration": "1m"}},
    "retry": {"transfer": {"cooloff": "2h", "max_attempts": 3}},
}


async def test_an_opened_run_carries_on_as_if_it_had_not_been_closed():
    async with gridfleet.load(HOPELESS) as fleet:
        unbroken = await fleet.soak()
    async with gridfleet.load(HOPELESS, db="a.db") as fleet:
        await fleet.soak("1h")
    with gridfleet.open("a.db") as fleet:
        assert (fleet.now, (await fleet.summary()).states["transfer"]) == (HOUR, {"RETRY": 2})
        assert (await fleet.soak()).digest == unbroken.digest
    with pytest.raises(BadInput, match="is closed"):
        fleet.frame("files")


@pytest.mark.parametrize("db", [None, "a.db"])
async def test_a_setting_holds_from_when_it_is_changed(db):
    async with gridfleet.load(HOPELESS, db=db) as fleet:
        await fleet.soak("1h")
        with pytest.raises(BadInput, match="max_attempts"):
            await fleet.set({"grid.fts.failure_rate": 0, "retry.transfer.max_attempts": 0})
        await fleet.set({"retry.transfer.max_attempts": 5})
        assert (await fleet.soak()).attempts["transfer"] == {"5": 2}


async def test_an_outage_holds_from_its_start_to_its_end():
    async with gridfleet.load(HOPELESS, overrides={"grid.fts.failure_rate": 0}) as fleet:
        with pytest.raises(BadInput, match=r"^at: is no key of an outage by hand"):
            await fleet.start_outage("T2_US_MIT", at="3h")
        name = await fleet.start_outage("T2_US_MIT", error="on fire")
        await fleet.soak("1h")
        assert list(fleet.frame("transfers").reason) == ["on fire"] * 2
        await fleet.end_outage(name)
        summary = await fleet.soak()
    assert (summary.states["transfer"], summary.attempts["transfer"]) == ({"DONE": 2}, {"2": 2})


async def test_an_old_file_is_migrated_only_when_something_changes():
    old = lzma.decompress((ROOT / "tests/formats/run-1.db.xz").read_bytes())
    Path("a.db").write_bytes(old)
    with gridfleet.open("a.db") as fleet:
        jobs = fleet.frame("jobs")
        assert Path("a.db").read_bytes() == old
        await fleet.advance("20m")
    assert query("a.db", "SELECT count(*), user_version FROM jobs, pragma_user_version") == [
        (len(jobs), RUN.number)
    ]
    assert gridfleet.open("a.db").now == (100 + 20) * 60


async def test_a_cell_that_is_run_again_replaces_the_run_of_a_fleet_that_is_still_open():
    fleet = await gridfleet.load(HOPELESS, db="a.db")
    await fleet.soak()
    fleet = await gridfleet.load(HOPELESS, db="a.db", force=True)
    gc.collect()
    await fleet.soak("1h")
    assert query("a.db", "SELECT state FROM transfers") == [("RETRY",)] * 2


async def test_a_soak_that_is_cancelled_carries_on_as_if_it_had_not_been(monkeypatch):
    monkeypatch.setattr("gridfleet.common.virtual_clock._YIELD_EVERY", -1)  # after every turn
    async with gridfleet.load(HOPELESS) as fleet:
        unbroken = await fleet.soak()
    async with gridfleet.load(HOPELESS) as fleet:
        soak = asyncio.create_task(fleet.soak())
        while len(await fleet.history()) < 8:
            await asyncio.sleep(0)
        soak.cancel()
        with pytest.raises(asyncio.CancelledError):
            await soak
        assert (await fleet.summary()).end == "stopped"
        assert (await fleet.soak()).digest == unbroken.digest


async def test_frames_have_the_rows_of_the_views_and_keep_missing_numbers_numeric():
    async with gridfleet.load(HOPELESS) as fleet:
        await fleet.soak()
        files, jobs, history = map(fleet.frame, ("files", "jobs", "history"))
        assert list(history.to_state) == [row.to_state for row in await fleet.history()]
        with pytest.raises(BadInput, match="did you mean 'transfers'"):
            fleet.frame("transfer")
    assert files.groupby(["destination", "outcome"]).attempts.sum().to_dict() == {
        ("T2_US_MIT", "failed"): 2 * 3
    }
    assert (files.arrived - files.made).isna().all()
    assert (files.arrived.dtype, jobs.exit_code.dtype, len(jobs)) == ("float64", "Int64", 0)


async def test_a_frame_without_pandas_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    async with gridfleet.load(HOPELESS) as fleet:
        with pytest.raises(ModuleNotFoundError, match="its `pandas` extra"):
            fleet.frame("files")


@pytest.mark.campaign
def test_importing_gridfleet_loads_nothing_and_a_fleet_does_not_load_pandas():
    code = """import sys, gridfleet
assert not [name for name in sys.modules if name.startswith("gridfleet.")]
gridfleet.load
assert not {"pandas", "optuna", "gridfleet.sweep", "gridfleet.importers"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_a_database_that_exists_is_to_be_opened_and_not_replaced():
    (await gridfleet.load(HOPELESS, db="a.db")).close()
    Path("notes.txt").write_text("mine")
    for arguments, advice in (
        ({"db": "a.db"}, r"gridfleet\.open\('a\.db'\) opens it"),
        ({"scenario": "a.db"}, r"gridfleet\.open\('a\.db'\) opens it"),
        ({"db": "notes.txt"}, "needs another `db`"),
    ):
        with pytest.raises(BadInput, match=advice) as refused:
            await gridfleet.load(**arguments)
        assert "force" not in str(refused.value)


async def test_an_error_names_the_argument():
    with pytest.raises(BadInput, match=r"^`overrides`: retry\.transfer\.cooloff"):
        await gridfleet.load(overrides={"retry.transfer.cooloff": "soon"})
    Path("week.toml").touch()
    with pytest.raises(BadInput, match=r"add `force=True` .* with `output`$"):
        gridfleet.import_logs(ROOT / "examples/last-week.jsonl.gz", output="week.toml")


@pytest.mark.parametrize(
    "text",
    ["such as gridfleet soak demo --set a=1 --seed 2", "runs/--db: exists", "--db.toml: is empty"],
)
def test_commands_and_paths_keep_their_dashes(text):
    assert without_flags(text) == text
