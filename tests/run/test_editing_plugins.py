"""The loop of a plugin's developer: edit it, and carry on with the same database."""

import hashlib
import threading
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy
import pytest
from support import HOUR, MINUTE, ROOT, query, soak
from support.commands import ask, init, refusal, run, scenario_file

import gridfleet
from gridfleet import BadInput
from gridfleet.plugin import NEVER, SECOND, Daemon, Transfer, backoff, ids
from gridfleet.scenario.plugins import read_plugins

SITE_IS_BACK = ROOT / "examples/site_is_back.py"

COOLED = 'transfers = [{ name = "file", state = "RETRY", age = "3h", publish = false }]\n'
HOPELESS = 'transfers = [{ name = "file" }]\ngrid.fts.failure_rate = 1\n'
RELEASER = """\
from gridfleet.plugin import *
{imports}
class Mine(Daemon):
    name = "retry_manager"
    listens = (Transfer.RETRY,)

    async def cycle(self):
        due = f"SELECT id FROM transfer WHERE state = {{Transfer.RETRY}} AND due <= :now"
        await self.batch("release", Transfer, due, self.release)
        return await self.next_due(Transfer.RETRY)

    async def release(self, tx, rows):
        reason = {reason}
        await tx.move(Transfer.RETRY, Transfer.NEW, ids(rows), reason=reason, next_attempt=True)
"""
BUG, LINE_OF_REASON = "{}[2]", 13


def releaser(reason, imports="", name="mine.py"):
    Path(name).write_text(RELEASER.format(reason=reason, imports=imports))
    return "--plugin", name


def curve(formula):
    head = "from gridfleet.plugin import *\n@backoff('mine')\n"
    Path("curve.py").write_text(f"{head}def f(attempt, cooloff, reason, draw): return {formula}\n")
    return "--plugin", "curve.py"


def short_hash(name="mine.py"):
    return hashlib.sha256(Path(name).read_bytes()).hexdigest()[:12]


def releases():
    moves = "SELECT time, reason FROM history WHERE from_state = 'RETRY' AND to_state = 'NEW'"
    return query("t.db", moves)


def test_an_edited_plugin_runs_and_the_summary_has_each_version_with_its_time():
    init(HOPELESS, *releaser("'first'"))
    first = short_hash()
    run("soak", "--resume", "--until", "3h", *releaser("'first'"), status=4)
    summary = ask("soak", "--resume", *releaser("'second'"))
    assert [reason for _, reason in releases()] == ["first", "second"]
    assert [notice for notice in summary["notices"] if "mine.py" in notice] == [
        f"The plugin mine.py (sha256 {first}) replaces retry_manager.",
        f"The plugin mine.py was edited. Its new version (sha256 {short_hash()}) "
        "replaces retry_manager from 3h on.",
    ]


def test_an_error_has_its_file_line_and_traceback_and_the_mended_plugin_takes_its_rows_again():
    init(COOLED)
    failed = run("soak", "--resume", *releaser(BUG), status=4)
    assert f"KeyError: 2 (mine.py, line {LINE_OF_REASON})" in " ".join(failed.stdout.split())
    assert "RETRY since 3h before the start" in failed.stdout
    assert f'mine.py", line {LINE_OF_REASON}, in release' in failed.stderr
    assert ask("soak", "--resume", *releaser("'mended'"))["states"]["transfer"] == {"DONE": 1}
    assert [reason for _, reason in releases()] == ["mended"]


def test_one_cycle_shows_the_traceback_and_changes_nothing():
    init(COOLED)
    with pytest.raises(KeyError) as raised:
        run("daemon", "retry_manager", "--once", *releaser(BUG))
    assert (raised.traceback[-1].path.name, raised.traceback[-1].lineno + 1) == (
        "mine.py",
        LINE_OF_REASON,
    )
    run("daemon", "retry_manager", "--once", *releaser("'mended'"))
    assert releases() == [(0, "mended")]


def test_an_error_in_a_backoff_has_its_file_line_and_traceback():
    asked = scenario_file(HOPELESS), "--set", "retry.transfer.backoff=mine", *curve(BUG)
    failed = run("soak", *asked, status=4)
    assert "KeyError: 2 (curve.py, line 3)" in " ".join(failed.stdout.split())
    assert 'curve.py", line 3, in f' in failed.stderr


@pytest.mark.parametrize("engine", ["fast", "daemons"])
def test_a_sweep_names_the_line_at_which_a_backoff_failed_and_gives_no_figures(engine):
    asked = scenario_file(HOPELESS), "--set", "retry.transfer.backoff=mine", *curve(BUG)
    failed = run("sweep", *asked, "--engine", engine, "--seeds", 1, "--jobs", 1, status=1)
    assert "KeyError: 2 (curve.py, line 3)" in " ".join(failed.output.split())


def test_a_daemon_needs_only_the_plugins_that_bear_on_it():
    init(COOLED, *releaser("'mine'"), *curve("1000"), "--set", "retry.transfer.backoff=mine")
    run("daemon", "asynch_transfer", "--once")
    assert "add --plugin mine.py" in refusal("daemon", "retry_manager", "--once")
    assert "add --plugin curve.py" in refusal("daemon", "reporter", "--once")
    run("daemon", "retry_manager", "--once", *releaser("'mine'"))
    assert releases() == [(0, "mine")]


def test_unplug_goes_back_to_the_built_in_daemon_for_good():
    init(HOPELESS, *releaser("'mine'"))
    run("soak", "--resume", "--until", "3h", *releaser("'mine'"), status=4)
    assert "--unplug retry_manager" in refusal("soak", "--resume")
    run("soak", "--resume", "--until", "4h", "--unplug", "retry_manager", status=4)
    summary = ask("soak", "--resume")
    assert [reason for _, reason in releases()] == ["mine", None]
    unplugged = "The daemon retry_manager was unplugged, and the built-in one runs from 3h on."
    assert unplugged in summary["notices"]


def test_a_sweep_refuses_to_mix_versions():
    asked = "sweep", scenario_file(COOLED), "--jobs", 1
    run(*asked, "--seeds", 1, *releaser("'first'"))
    assert "plugin" in run(*asked, "--seeds", 2, *releaser("'second'"), status=2).stderr
    assert query("t.db", "SELECT count(*) FROM run") == [(1,)]


@pytest.mark.parametrize(
    ("imports", "file"),
    [
        ("from words import REASON", "words.py"),
        ("from .words import REASON", "words.py"),
        ("from lib.words import REASON", "lib/words.py"),
    ],
)
def test_a_plugin_imports_a_module_beside_it_and_an_edit_there_is_a_new_version(imports, file):
    Path("code/lib").mkdir(parents=True)
    plugin = releaser("REASON", imports, "code/mine.py")
    init(HOPELESS)
    for reason, until in (("first", "3h"), ("second", "9h")):
        Path("code", file).write_text(f"REASON = {reason!r}\n")
        summary = ask("soak", "--resume", "--until", until, *plugin, status=(0, 4))
    assert [reason for _, reason in releases()] == ["first", "second"]
    assert any("mine.py was edited" in notice for notice in summary["notices"])


class Impatient(Daemon):
    """Ends every cooloff at once."""

    name = "impatient"
    listens = (Transfer.RETRY,)

    async def cycle(self):
        waiting = f"SELECT id FROM transfer WHERE state = {Transfer.RETRY}"
        await self.batch("release", Transfer, waiting, self.release)
        return NEVER

    async def release(self, tx, rows):
        await tx.move(Transfer.RETRY, Transfer.NEW, ids(rows), next_attempt=True)


class Declared(Impatient):
    ends_cooloffs_early = True


@backoff("seven")
def seven(attempt, cooloff, reason, draw):
    return 7 * MINUTE * SECOND


async def test_a_function_is_a_plugin_without_a_file():
    changes = {"retry.transfer.backoff": "seven", "daemons.retry_manager.interval": "0s"}
    result = await soak(HOPELESS, changes, plugins=seven)
    assert result.summary.metrics["transfer.cooloff.max"] == 7 * MINUTE


@pytest.mark.campaign
async def test_a_class_and_a_function_reach_the_workers_of_a_sweep():
    sweep = await gridfleet.run_sweep(
        scenario_file(HOPELESS),
        overrides={"retry.transfer.backoff": "seven"},
        metrics="transfer.cooloff.max",
        plugins=[Declared, seven],
        seeds=2,
        jobs=2,
    )
    assert sweep.frame()["transfer.cooloff.max"][0] <= 60  # the daemon's interval


async def test_what_is_no_plugin_is_refused():
    with pytest.raises(BadInput, match="give a file, a class or a function"):
        await gridfleet.load(plugins=[42])


@pytest.mark.parametrize(
    ("daemon", "broken", "counted"), [(Impatient, ["cooloff"] * 2, 0), (Declared, [], 2)]
)
async def test_only_a_daemon_that_declares_it_may_end_a_cooloff_early(daemon, broken, counted):
    async with gridfleet.load(scenario_file(HOPELESS), plugins=daemon) as fleet:
        summary = await fleet.soak()
    assert [each["invariant"] for each in summary.violations] == broken
    assert sum(each["count"] for each in summary.ended_early) == counted


async def test_one_daemons_declaration_does_not_excuse_another():
    class Idle(Daemon):
        name = "idle"
        ends_cooloffs_early = True

        async def cycle(self):
            return NEVER

    async with gridfleet.load(scenario_file(HOPELESS), plugins=[Idle, Impatient]) as fleet:
        assert {each["invariant"] for each in (await fleet.soak()).violations} == {"cooloff"}


async def test_the_example_retries_as_soon_as_another_file_has_reached_the_site():
    source = """
    transfers = [
        { name = "file", destination = "A", publish = false },
        { name = "other", destination = "B", at = "35m", publish = false },
        { name = "probe", destination = "A", at = "1h", publish = false },
    ]
    faults = [{ target = "A", duration = "30m" }]
    retry.transfer.cooloff = "6h"
    """
    result = await soak(source, plugins=SITE_IS_BACK)
    (arrived,), (released,) = (
        result.times("transfer", "probe", "DONE"),
        result.times("transfer", "file", "NEW")[1:],
    )
    assert HOUR < arrived <= released <= arrived + MINUTE
    assert result.summary.violations == []
    assert result.summary.ended_early == [
        {"entity": "transfer", "daemon": "site_watch", "count": 1}
    ]


def test_a_finished_sweep_does_not_answer_for_an_edited_plugin():
    asked = scenario_file(HOPELESS), "--set", "retry.transfer.backoff=mine", "--jobs", 1
    run("sweep", *asked, "--seeds", 1, *curve("cooloff"))
    run("sweep", "--resume", *curve("cooloff"))
    assert "not as it was" in run("sweep", "--resume", *curve("9 * cooloff"), status=2).stderr


def test_a_renamed_file_is_recorded_under_its_new_name():
    init(HOPELESS, *releaser("'mine'"))
    run("daemon", "retry_manager", "--once", *releaser("'mine'", name="other.py"))
    assert "add --plugin other.py" in refusal("daemon", "retry_manager", "--once")


async def test_a_run_that_is_opened_from_python_can_go_back_to_the_built_in_daemon():
    async with gridfleet.load(scenario_file(HOPELESS), db="t.db", plugins=Impatient):
        pass
    with gridfleet.open("t.db", unplug="impatient") as fleet:
        assert (await fleet.soak()).metrics["transfer.cooloff.min"] >= 2 * HOUR


class Factors:
    def __init__(self):
        self.factor, self.many, self.lock = 1, numpy.ones(5000), threading.Lock()


@pytest.mark.parametrize("kind", ["attribute", "array", "module", "cached function"])
def test_a_functions_version_follows_every_value_that_it_uses(kind):
    def version(factor):
        factors, module = Factors(), ModuleType("helper")
        factors.factor = factor if kind == "attribute" else 1
        factors.many[2500] = factor if kind == "array" else 1
        module.FACTOR = factor if kind == "module" else 1
        cached = cache(lambda value=factor if kind == "cached function" else 1: value)

        @backoff("mine")
        def wait(attempt, cooloff, reason, draw):
            return cooloff * factors.factor * factors.many.max() * module.FACTOR * cached()

        return read_plugins(wait)[0].sha256

    assert version(1) == version(1) != version(3)
