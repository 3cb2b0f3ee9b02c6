"""The user's own daemons and backoffs, and the examples of them."""

import ast
import hashlib
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import HOUR, MINUTE, ROOT, query, scenario, soak
from support.commands import ask, contents, init, run
from support.fleets import Live, live_scenario

import gridfleet
from gridfleet import plugin
from gridfleet.scenario.loader import load_scenario
from gridfleet.scenario.plugins import read_plugins

CLASSES, BREAKER, JITTER, LOSSY = (
    ROOT / "examples" / f"{name}.py"
    for name in ("error_classes", "circuit_breaker", "full_jitter", "lossy_reporter")
)

HOPELESS = 'transfers = [{ name = "file" }]\ngrid.fts.failure_rate = 1\n'
FLAKY = "transfers = [{ count = 12 }]\ngrid.fts.failure_rate = 0.5\n"
# Five files fail at once at each site, and A goes on failing one new file an hour until 4h.
OUTAGE = """
transfers = [
    { name = "a", count = 5, destination = "A", publish = false },
    { name = "b", count = 4, destination = "B", publish = false },
    { name = "more", count = 5, at = "1h", destination = "A", publish = false },
]
faults = [{ target = "A", duration = "3h" }, { target = "B", duration = "1h" }]
"""
IMPORTS = "from gridfleet.plugin import *\n"
IDLE = "class Mine(Daemon):\n    name = '{}'\n    async def cycle(self): return NEVER\n"


def write(text, name="mine.py"):
    Path(name).write_text(IMPORTS + text)
    return name


def curve(formula):
    return write(f"@backoff('mine')\ndef f(attempt, cooloff, reason, draw): return {formula}\n")


def waits(result, id="file"):
    began, ended = result.times("transfer", id, "RETRY"), result.times("transfer", id, "NEW")
    return [end - start for start, end in zip(began, ended[-len(began) :], strict=True)]


def test_the_examples_import_only_public_names_and_the_guide_lists_them_all():
    for example in (ROOT / "examples").glob("[!t]*.py"):
        for node in ast.walk(ast.parse(example.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert node.module == "gridfleet.plugin"
                assert {name.name for name in node.names} <= set(plugin.__all__)
    guide = (
        (ROOT / "docs/guides/plugins.md").read_text().partition("## What a plugin may import")[2]
    )
    assert [n for n in plugin.__all__ if f"`{n}" not in guide and f"`@{n}" not in guide] == []


async def test_a_reporter_made_of_the_public_operations_has_the_history_of_the_built_in_one():
    source = FLAKY + 'tasks = [{ jobs = 4, runtime = "10m" }]'
    assert (await soak(source, plugins=LOSSY)).summary.digest == (await soak(source)).summary.digest


WAITING_REPORTER = """
import asyncio
from contextlib import suppress

class Waiting(Daemon):
    name, listens = "reporter", (RESULTS,)

    async def cycle(self):
        await asyncio.sleep(0)
        with suppress(TimeoutError):
            async with asyncio.timeout(0.001):
                await asyncio.Event().wait()
        async with self.transaction("report") as tx:
            results = await asyncio.create_task(self.take_results(tx))
            await tx.batch(Transfer.NEW.machine, results, self.report)
        return NEVER

    async def report(self, tx, results):
        for transfer in results:
            await asyncio.sleep(0.001)
            if transfer["failure"]:
                await self.retry(tx, transfer, transfer["failure"])
            else:
                await self.succeed(tx, transfer)
"""


async def test_a_daemon_may_await_asyncio_in_a_soak_and_simulated_time_waits_for_it(monkeypatch):
    for name in ("_COMMIT_EVERY", "_WORK_PER_COMMIT", "_PROGRESS_EVERY"):
        monkeypatch.setattr(f"gridfleet.run.soak.{name}", 0)  # it commits whenever it may
    waiting = await soak(FLAKY, plugins=write(WAITING_REPORTER))
    assert waiting.summary.digest == (await soak(FLAKY)).summary.digest


@pytest.mark.parametrize(
    ("error", "reason", "expected"),
    [
        ("Disk quota exceeded", "[space] Disk quota exceeded", [6 * HOUR] * 2),  # else permanent
        ("connection reset", "[network] connection reset", [2 * HOUR] * 2),
        ("530 Login incorrect", "[auth] 530 Login incorrect", None),  # else retried
    ],
)
async def test_the_example_reporter_retries_by_its_own_classes(error, reason, expected):
    by_class = [{"error": "[space]", "cooloff": "6h"}]
    errors = {"grid.fts.errors": {error: 1}, "retry.transfer.overrides": by_class}
    result = await soak(HOPELESS, errors, plugins=CLASSES)
    assert result.reasons("transfer", "FAILED") == {reason: 1}
    assert (waits(result) if result.rows("transfer", to="RETRY") else None) == expected
    assert result.summary.violations == []


async def test_a_replacement_has_its_own_settings_and_says_which_of_the_originals_it_lacks():
    own = {"daemons.reporter.permanent_classes": "network,other"}
    result = await soak(HOPELESS, own | {"daemons.reporter.retry_timeouts": True}, plugins=CLASSES)
    assert result.path("transfer", "file") == ["NEW", "ACQUIRED", "FAILED"]
    notice = "daemons.reporter.retry_timeouts has no effect under error_classes.py (sha256 "
    assert any(each.startswith(notice) for each in result.summary.notices)


def test_a_replacement_keeps_the_originals_interval_unless_it_declares_one():
    own = "class S(Settings):\n    interval: Duration = setting('7m', '')\n"
    own += IDLE.format("dbs_publisher").replace("Mine(Daemon)", "Other(Daemon[S])")
    plugins = read_plugins([write(IDLE.format("retry_manager") + own)])
    loaded = load_scenario({}, plugins=plugins).scenario
    intervals = [loaded.settings_of(name).interval for name in plugins[0].daemons]
    assert intervals == [5 * MINUTE * 1000, 7 * MINUTE * 1000]


async def test_the_breaker_holds_only_the_failing_destination_until_after_its_last_failure():
    result = await soak(OUTAGE, plugins=BREAKER)
    assert waits(result, "a/1") == [4 * HOUR]  # the second five fail at 1h, and the hold is 3h
    assert waits(result, "b/1") == [2 * HOUR]  # four are too few
    assert (result.states["transfer"], result.summary.violations) == ({"DONE": 14}, [])
    polled = await soak(OUTAGE, {"bus.enabled": False}, plugins=BREAKER)
    assert polled.summary.digest == result.summary.digest


async def test_an_added_daemon_can_be_disabled_and_struck_by_faults():
    plain = (await soak(OUTAGE)).summary.digest
    disabled = await soak(OUTAGE, {"daemons.breaker.enabled": False}, plugins=BREAKER)
    assert disabled.summary.digest == plain
    down = OUTAGE.replace(
        "faults = [", 'faults = [{ kind = "down", target = "breaker", duration = "1d" }, '
    )
    assert (await soak(down, plugins=BREAKER)).summary.digest == plain


async def test_a_backoff_gets_the_attempt_the_cooloff_and_the_reason_and_is_capped():
    file = curve("cooloff * attempt * (3 if reason == 'boom' else 1)")
    policy = {"backoff": "Mine", "cooloff": "10m", "cap": "70m", "max_attempts": 4}
    changes = {"grid.fts.errors": {"boom": 1}, "retry.transfer": policy}
    result = await soak(HOPELESS, changes, plugins=file)
    assert waits(result) == [30 * MINUTE, 60 * MINUTE, 70 * MINUTE]
    assert result.summary.violations == []


async def test_a_backoffs_draw_is_even_and_follows_the_seed():
    source = """transfers = [{ count = 300, publish = false }]
    grid.fts = { failure_rate = 1, slots_per_link = 300 }
    retry.transfer = { backoff = "full-jitter", cooloff = "1h", max_attempts = 2 }
    expect = ["transfer.cooloff.mean < 1h"]
    """
    first, again, other = [await soak(source, {"seed": seed}, plugins=JITTER) for seed in (1, 1, 2)]
    assert first.summary.digest == again.summary.digest != other.summary.digest
    # Half an hour and half a poll; an even draw over an hour has a sigma of 17.3m.
    mean = first.metrics["transfer.cooloff.mean"]
    assert mean == pytest.approx(32.5 * MINUTE, abs=3 * 17.3 * MINUTE / 300**0.5)


@pytest.mark.parametrize("work", ["", ', state = "RETRY", age = "1h"'])
def test_a_reader_without_the_plugin_knows_when_its_backoff_was_cut_short(work):
    source = HOPELESS.replace('"file"', f'"file"{work}') + 'retry.transfer.backoff = "mine"\n'
    file = curve("cooloff * 5")
    init(source + "daemons.asynch_transfer.pick_up_retry = true", "--plugin", file)
    run("soak", "--resume", "--plugin", file, status=3)
    Path(file).unlink()
    verdict = ask("verify", status=3)
    assert "The checker does not run a plugin's backoff" in verdict["notices"][-1]
    first = verdict["violations"][0]
    assert (first["invariant"], first["message"][-16:]) == ("cooloff", "of a 10h cooloff")


async def test_a_backoff_can_come_into_force_in_mid_run():
    source = HOPELESS + 'actions = [{ at = "1h", set = { "retry.transfer.backoff" = "mine" } }]'
    result = await soak(source, plugins=curve("cooloff / 4"))
    assert (waits(result), result.summary.violations) == ([2 * HOUR, 30 * MINUTE], [])


@pytest.mark.parametrize("formula", ["-1", "None", "float('nan')"])
async def test_a_backoff_that_gives_no_wait_sets_the_transfer_aside_and_is_named(formula):
    source = scenario(HOPELESS + 'retry.transfer.backoff = "mine"')
    async with gridfleet.load(source, plugins=curve(formula)) as fleet:
        assert (await fleet.soak()).exit_status == 4
        assert "the backoff mine gave" in (await fleet.get("transfer", "file")).error


def test_a_database_has_the_hash_and_not_the_code_and_does_not_resume_without_the_plugin():
    source = BREAKER.read_bytes()
    Path("breaker.py").write_bytes(source)
    init(OUTAGE, "--plugin", "breaker.py", "--plugin", CLASSES)
    recorded = query("t.db", "SELECT name, sha256 FROM plugin")
    assert recorded[0] == ("breaker.py", hashlib.sha256(source).hexdigest())
    before = contents()
    assert "HAVING" not in str(before)

    for command in (["soak", "--resume"], ["up", "--resume"], ["daemon", "breaker", "--once"]):
        assert "add --plugin breaker.py" in run(*command, "--plugin", CLASSES, status=2).stderr
    assert contents() == before

    run("soak", "--resume", "--until", "30m", "--plugin", CLASSES, "--plugin", BREAKER, status=4)
    resumed = ask("soak", "--resume", "--plugin", BREAKER, "--plugin", CLASSES)
    renamed = (BREAKER.name, recorded[0][1])
    assert query("t.db", "SELECT name, sha256 FROM plugin") == [*recorded, renamed]
    whole = ask("soak", "s.toml", "--force", "--plugin", BREAKER, "--plugin", CLASSES)
    assert resumed["digest"] == whole["digest"]


@pytest.mark.campaign
def test_readers_never_run_a_plugin():
    file = write("open('ran', 'w').close()\n" + IDLE.format("mine"))
    init(OUTAGE, "--plugin", file, "--plugin", JITTER, "--set=retry.transfer.backoff=full-jitter")
    run("soak", "--resume", "--until", "10m", "--plugin", file, "--plugin", JITTER, status=4)
    Path("ran").unlink()
    readers = [
        ["status"],
        ["verify"],
        ["why"],
        ["report", "-o", "r.html"],
        ["set", "retry.node.cap=1h"],
    ]
    script = f"""from gridfleet.cli.main import main
for words in {readers}:
    try: main([*words, "--db", "t.db"])
    except SystemExit as end: assert not end.code, words"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)  # where none is cached
    assert not Path("ran").exists()


def test_a_plugin_joins_an_existing_database_from_then_on():
    init('transfers = [{ count = 5, state = "RETRY", destination = "A" }]')
    run("daemon", "breaker", "--once", "--advance", "1h", "--plugin", BREAKER)
    assert query("t.db", "SELECT DISTINCT due FROM transfer") == [(3 * HOUR * 1000,)]
    assert any(note.endswith("adds breaker from 1h on.") for note in ask("status")["notices"])
    assert "add --plugin circuit_breaker.py" in run("soak", "--resume", status=2).stderr


def test_a_loaded_scenario_carries_its_plugins_without_their_files():
    plugins = read_plugins([curve("cooloff * 7"), BREAKER])
    changes = [("retry.node.backoff", "mine"), ("Daemons.Breaker.Hold", "1 hour")]
    sent = pickle.dumps(load_scenario({}, changes, plugins=plugins))
    Path("mine.py").unlink()
    received = pickle.loads(sent).scenario
    assert received.retry.node.wait(received.rng(1, 1), "") == 7 * MINUTE * 1000
    assert received.declared_settings("breaker").hold == HOUR * 1000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "defines no Daemon"),
        ("def f(:\n", "mine.py, line 2: is not valid Python"),
        (
            "\nimport no_such_module\n",
            r"mine.py: ModuleNotFoundError: .*no_such_module. \(mine.py, line 3",
        ),
        ("raise SystemExit(0)\n", r"SystemExit: 0 \(mine.py, line 2"),
        (IDLE.format("My Daemon"), "Mine needs a name"),
        (IDLE.format("fts"), "'fts' is taken"),
        (IDLE.format("a") + IDLE.format("a").replace("Mine", "Other"), "defines a twice"),
        (IDLE.format("a").replace("async ", ""), "needs an `async def cycle"),
        (IDLE.format("a") + "    listens = (Transfer.RETRY)\n", "listens: expected a tuple"),
        (IDLE.format("a").replace("(Daemon)", "(Daemon[int])"), "subclass of Settings"),
        (
            "class S(Settings): n: int\n" + IDLE.format("a").replace("(Daemon)", "(Daemon[S])"),
            "S.n needs a valid default",
        ),
        (IDLE.format("breaker"), "circuit_breaker.py and mine.py both define breaker"),
        ("@backoff\ndef f(a, b, c, d): return 1\n", "@backoff takes a name"),
        ("@backoff('Linear')\ndef f(a, b, c, d): return 1\n", "linear is built in"),
        ("@backoff('x')\ndef f(a, b): return 1\n", r"must take \(attempt, cooloff, reason, draw"),
    ],
)
def test_a_file_that_is_no_plugin_is_refused_with_the_cause(text, message):
    with pytest.raises(gridfleet.BadInput, match=message):
        read_plugins([BREAKER, write(text)])


def test_a_file_saved_with_a_byte_order_mark_and_crlf_loads():
    Path("mine.py").write_text(IMPORTS + IDLE.format("mine"), "utf-8-sig", newline="\r\n")
    assert [each.daemons for each in read_plugins(["mine.py", "./mine.py"])] == [("mine",)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('plugins = ["mine.py"]', "plugins: unknown key"),
        ('retry.transfer.backoff = "mine.py"', "not built in, nor in a --plugin"),
        ("daemons.mine.enabled = true", "daemons.mine: unknown key"),
        ("daemons.breaker.treshold = 1", "did you mean 'threshold'"),
        ("daemons.breaker.threshold = 0", "daemons.breaker.threshold: must be greater"),
        ('[[actions]]\nset.daemons.breaker.hold = "1h"', "breaker comes from circuit_breaker.py"),
    ],
)
def test_a_scenario_names_only_what_is_loaded_and_runs_no_file(text, message):
    write("open('ran', 'w').close()\n")
    with pytest.raises(gridfleet.BadInput, match=message):
        load_scenario(scenario(text), plugins=read_plugins([BREAKER]))
    assert not Path("ran").exists()


def test_a_cycle_that_gives_no_time_stops_the_run_and_is_named():
    Path("s.toml").write_text(HOPELESS)
    file = write(IDLE.format("mine").replace("return NEVER", "pass"))
    assert "mine: cycle gave None" in run("soak", "s.toml", "--plugin", file, status=1).stderr


@pytest.mark.campaign
def test_a_live_fleet_runs_a_plugin_and_takes_up_a_setting_that_is_set_by_hand():
    source = """speed = 3600
    bus.enabled = false
    transfers = [{ rate = "6/h", for = "100d", state = "ACQUIRED" }]
    grid.fts = { duration = "1m", failure_rate = 1, errors = { "connection lost" = 1 } }
    daemons.fts_monitor.timeout = "never"
    """
    name = live_scenario(source, ("fts_monitor", "reporter"))
    cooloffs = """SELECT DISTINCT (SELECT count(*) FROM setting_change WHERE event < e.id),
                         (t.due - t.since) / 60000, t.reason
                  FROM transfer t JOIN event e ON e.subject = t.id AND e.target = t.state
                  WHERE t.reason IS NOT NULL ORDER BY 1"""
    with Live("up", name, "--db", "t.db", "--plugin", CLASSES, "--json") as fleet:
        fleet.wait_for(
            lambda: (
                Path("t.db").exists() and Path("t.db").stat().st_size and query("t.db", cooloffs)
            ),
            "a retry",
        )
        joining = run("daemon", "reporter", "--once", "--plugin", LOSSY, status=2)
        assert "not started --without reporter" in joining.stderr
        run("set", "retry.transfer.cooloff=30m")
        fleet.wait_for(lambda: query("t.db", cooloffs)[-1][0], "a retry after the change")
        fleet.send(signal.SIGINT)
        assert fleet.summary(4)["violations"] == []
    reason = "[network] connection lost"
    assert query("t.db", cooloffs) == [(0, 120, reason), (1, 30, reason)]
