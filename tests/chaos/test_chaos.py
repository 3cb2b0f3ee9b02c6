"""`gridfleet chaos`."""

import ast
import inspect
import json
import os
import shlex
import signal
import subprocess
import time
import tomllib
from pathlib import Path

import pytest
import tomli_w
from support import quick_slice
from support.commands import argv, ask, refusal
from support.fleets import ASO

from gridfleet.chaos import trial
from gridfleet.chaos.cases import Case, RandomCases, ScenarioCases, as_written
from gridfleet.chaos.crash_points import ALL_POINTS, Point
from gridfleet.common.units import HOUR
from gridfleet.daemons import DAEMONS, asynch_transfer, reporter, retry_manager
from gridfleet.scenario.loader import load_scenario
from gridfleet.services import SERVICES
from gridfleet.settings.faults import FaultKind, is_pattern
from gridfleet.settings.shared import Safeguards
from gridfleet.settings.work import KINDS

ONE_RETRY = {
    "transfers": [{"name": "file", "at": "1h", "destination": "T2_B"}],
    "faults": [{"name": "outage", "target": "T2_B", "duration": "90m"}],
    "until": "30d",
}


def drawn(seeds):
    return [load_scenario(RandomCases().case(seed).table).scenario for seed in seeds]


def test_seeds_draw_every_level_and_kind_of_fault_but_never_all_at_once():
    scenarios = drawn(range(50))
    mixes = [{fault.kind for fault in scenario.faults} for scenario in scenarios]
    assert set().union(*mixes) == set(FaultKind)
    assert all(0 < len(mix) < len(FaultKind) for mix in mixes)
    for kind in (*KINDS, "actions"):
        assert any(getattr(scenario, kind) for scenario in scenarios)
    assert {scenario.bus.enabled for scenario in scenarios} == {True, False}
    for scenario in scenarios:
        assert scenario.safeguards == Safeguards()
        assert not scenario.settings_of("asynch_transfer").pick_up_retry
        passing = [fault for fault in scenario.faults if fault.kind is not FaultKind.LOST_FILE]
        assert all(fault.duration.longest <= 3 * HOUR or fault.windows for fault in passing)
    faults = [fault for scenario in scenarios for fault in scenario.faults]
    assert {FaultKind.OUTAGE, FaultKind.DOWN} <= {fault.kind for fault in faults if fault.every}
    assert any(fault.windows for fault in faults)
    assert any(is_pattern(fault.target) for fault in faults)


def test_a_fault_aims_only_at_daemons_that_the_work_passes_through():
    cases = ScenarioCases(as_written(load_scenario(ONE_RETRY).scenario), HOUR)
    targets = {
        fault.get("target") for seed in range(50) for fault in cases.case(seed).table["faults"]
    }
    assert targets & set(DAEMONS) == set(ASO)


@pytest.mark.parametrize("seeds", quick_slice([3, 25]))
def test_random_faults_break_no_invariant(seeds):
    found = ask("chaos", "--seeds", seeds, db=None)
    assert (found["seeds"], found["failures"], found["finished"]) == (seeds, [], True)
    assert not Path("runs").exists()


@pytest.mark.campaign
def test_every_boundary_that_a_scenario_works_at_is_crashed_and_the_rest_is_reported():
    Path("s.toml").write_text(tomli_w.dumps(ONE_RETRY))
    found = ask("chaos", "s.toml", "--seeds", 2, "--crash-points", db=None)
    spared = found["crash_points_never_crashed"]
    assert not spared.keys() & {"asynch_transfer", "reporter", "retry_manager", "dbs_publisher"}
    assert spared["dagman"] == ["kill", "start"]  # it cycles, but never has work
    assert "dagman" not in found["crash_points_never_reached"]
    assert "condor.submit" in found["crash_points_never_reached"]["submitd"]
    assert "NEW -> KILLED" in found["transitions_never_reached"]["transfer"]
    assert "NEW -> ACQUIRED" not in found["transitions_never_reached"]["transfer"]
    assert found["failures"] == []


async def test_a_planned_crash_strikes_where_the_cycle_has_work():
    case, point = Case(1, ONE_RETRY), Point("retry_manager", "release")
    moment = (await trial.attempt(case)).moments[point]
    assert moment.time == 3 * HOUR  # it fails as it arrives, and cools off for 2h
    assert (await trial.attempt(case.crashing(point, moment.time, "1h"))).crashed == {point}


def test_a_real_failure_is_found_shrunk_and_replayed_and_no_file_is_overwritten():
    Path("s.toml").write_text('[[transfers]]\nrate = "6/h"\ncount = 12\npublish = false')
    unsafe = ("chaos", "s.toml", "--set", "safeguards.stable_fts_keys=false")
    first = ask(*unsafe, "--seed", 8, "--seeds", 2, status=3, db=None)["failures"][0]
    kept = Path(first["file"]).read_text()
    (fault,) = tomllib.loads(kept)["faults"]
    assert (first["kind"], first["faults_kept"]) == ("one-writer", 1)
    assert first["faults_drawn"] > 1
    assert fault["kind"] in ("crash", "lost-reply", "pause", "duplicate")
    replay = ask(*shlex.split(first["command"])[1:], status=3)
    assert first["message"].endswith(replay["violations"][0]["message"])

    again = ask(*unsafe, "--seeds", 1, "--seed", first["seed"], status=3, db=None)["failures"][0]
    assert again["file"] != first["file"]
    assert Path(again["file"]).read_text() == Path(first["file"]).read_text() == kept


async def test_a_daemon_that_keeps_something_in_memory_is_found(monkeypatch):
    release = retry_manager.RetryManager.cycle

    async def sleep_after_starting(self):
        self.started = getattr(self, "started", self.session.now)
        ready = self.started + 5 * HOUR
        return await release(self) if self.session.now >= ready else ready

    monkeypatch.setattr(retry_manager.RetryManager, "cycle", sleep_after_starting)
    (failure,) = (await trial.attempt(Case(1, ONE_RETRY))).failures
    assert failure.kind == "resume-differs"
    assert failure.message.endswith("and not transfer file to NEW at 5h")


async def test_a_query_whose_order_is_left_to_sqlite_is_found(monkeypatch):
    unordered = asynch_transfer._NEW.partition("ORDER BY")[0]
    monkeypatch.setattr(asynch_transfer, "_NEW", unordered)
    queue = {"transfers": [{"count": 3}], "grid": {"fts": {"slots_per_link": 1}}, "until": "9d"}
    (failure,) = (await trial.attempt(Case(1, queue))).failures
    assert failure.kind == "row-order-differs"


async def test_a_run_that_reaches_its_time_limit_fails():
    (failure,) = (await trial.attempt(Case(1, ONE_RETRY | {"until": "2h"}))).failures
    assert failure.kind == "never-rests"
    assert "cooling off after 'outage of T2_B'" in failure.message


@pytest.mark.parametrize(
    ("method", "kind"), [("_release", "set-aside"), ("cycle", "ZeroDivisionError")]
)
async def test_a_row_set_aside_or_an_exception_fails(monkeypatch, method, kind):
    monkeypatch.setattr(retry_manager.RetryManager, method, lambda *_: 1 / 0)
    assert [each.kind for each in (await trial.attempt(Case(1, ONE_RETRY))).failures] == [kind]


async def test_a_daemon_that_spins_fails(monkeypatch):
    async def spin(self):
        while True:
            async with self.transaction("report"):
                pass

    monkeypatch.setattr(reporter.Reporter, "cycle", spin)
    assert [each.kind for each in (await trial.attempt(Case(1, ONE_RETRY))).failures] == [
        "Livelock"
    ]


@pytest.mark.parametrize("name", ["demo", "unhappy-paths", "retry-soak"])
def test_a_given_scenario_keeps_its_workload_and_settings(name):
    given = load_scenario(name).scenario
    text = tomli_w.dumps(ScenarioCases(as_written(given), HOUR).case(7).table)
    written = load_scenario(tomllib.loads(text)).scenario
    assert written.faults[: len(given.faults)] == given.faults != written.faults
    ours = {"seed", "faults", "expect", "until"}
    assert written.model_dump(exclude=ours) == given.model_dump(exclude=ours)


def test_a_stream_that_ran_until_the_scenarios_limit_still_ends_there():
    given = load_scenario({"until": "5h", "jobs": [{"rate": "1/h", "at": "1h"}]}).scenario
    assert load_scenario(as_written(given)).scenario.jobs[0].lasts == 4 * HOUR


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("seed=3", "--seed"),
        ("bus", "KEY=VALUE"),
        ("bus.enable=false", "enabled"),
        ("retry.node.cooloff=soon", "retry.node.cooloff"),
    ],
)
def test_a_bad_change_is_refused(change, message):
    assert message in refusal("chaos", "--set", change, db=None)


def test_ctrl_c_prints_what_was_done():
    arguments = ("--seeds", 10**6, "--jobs", 1, "--set", "until=1s", "--json")
    with subprocess.Popen(
        argv("chaos", *arguments),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as chaos:
        while chaos.poll() is None and not any(Path("runs").glob("*.toml")):
            time.sleep(0.05)
        os.killpg(chaos.pid, signal.SIGINT)
        out, errors = chaos.communicate(timeout=60)
    report = json.loads(out)
    assert (chaos.returncode, errors, report["finished"]) == (3, b"", False)
    assert 1 <= len(report["failures"]) <= report["seeds"] < 10**6


def calls_in(thing):
    """The name of what each method is called on, the method, and a literal first argument."""
    for node in ast.walk(ast.parse(inspect.cleandoc("\n" + inspect.getsource(thing)))):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            owner = ast.unparse(node.func.value).rpartition(".")[2]
            yield owner, node.func.attr, getattr(next(iter(node.args), None), "value", None)


def test_the_declared_points_are_those_in_the_daemons_source():
    services = {service.name: service for service in SERVICES}
    computed = {
        "operator": {"new", "assignment-approved", "completed", "closed-out"},
        "post_job": {"running", "deferred", "transferring"},
        "submitd": {"read queued", "record queued", "read submitted", "record submitted"},
    }
    for name, daemon in DAEMONS.items():
        found = set()
        for owner, method, step in calls_in(inspect.getmodule(daemon)):
            if owner == "self" and method in ("transaction", "batch", "select"):
                found |= {step} if isinstance(step, str) else computed[name]
            elif owner in services:
                for _, verb, call in calls_in(getattr(services[owner], method)):
                    if verb == "call":
                        found |= {f"{owner}.{call}", f"{owner}.{call}.reply"}
        assert {*daemon.points(), *daemon.unsafe_steps} == found, name


@pytest.mark.campaign
async def test_a_run_passes_no_point_that_is_not_declared():
    table = as_written(load_scenario("unhappy-paths").scenario)
    assert (await trial.attempt(Case(1, table))).reached <= set(ALL_POINTS)
