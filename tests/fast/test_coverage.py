"""What the fast engine takes, and what it refuses by name."""

import pytest
from pydantic import create_model

from gridfleet.common.settings import setting
from gridfleet.daemons import DAEMONS
from gridfleet.fast import coverage
from gridfleet.fast.coverage import refusal, unlisted_keys
from gridfleet.fast.state import STAGES
from gridfleet.scenario.loader import load_scenario
from gridfleet.scenario.schema import Scenario

TASK = {"tasks": [{"name": "t", "destination": "T2_B"}]}


def scenario(table):
    return load_scenario(TASK | table).scenario


def test_every_key_of_a_scenario_is_listed():
    assert list(unlisted_keys()) == []


def test_every_listed_key_exists_and_is_listed_once(monkeypatch):
    lists = coverage.COVERED, coverage.NO_EFFECT, coverage.DEFAULT_ONLY
    listed = sorted(key for keys in lists for key in keys)
    for name in ("COVERED", "NO_EFFECT", "DEFAULT_ONLY"):
        monkeypatch.setattr(coverage, name, frozenset())
    monkeypatch.setattr(coverage, "_fields", coverage._fields.__wrapped__)
    keys = [key.split(".") for key in unlisted_keys()]
    known = {".".join(parts[:length]) for parts in keys for length in range(1, len(parts) + 1)}
    assert listed == sorted(known.intersection(listed))


def test_a_key_that_is_added_later_is_refused_even_at_its_default():
    later = create_model("Later", __base__=Scenario, gravity=(int, setting(9, "")))
    assert list(unlisted_keys(later)) == ["gravity"]
    assert refusal(later.model_validate({})) == "the key gravity"


def test_its_stages_take_turns_in_the_daemons_order():
    assert list(STAGES[1:]) == [name for name in DAEMONS if name in STAGES]


@pytest.mark.parametrize("name", ["retry-soak", "real-outages"])
def test_the_long_scenarios_are_covered(name):
    metrics = ["file.latency.p99.5", "fts.submissions.peak", "job.wasted_core_hours"]
    assert refusal(load_scenario(name).scenario, metrics) is None


@pytest.mark.parametrize("preset", ["aso-2015", "crab-today", "dirac-9", "wmagent"])
def test_the_presets_are_covered(preset):
    assert refusal(scenario({"extends": preset})) is None


def test_what_cannot_affect_nodes_and_transfers_is_no_reason_to_refuse():
    publication = {
        "grid": {"dbs": {"failure_rate": 0.5}},
        "daemons": {"dbs_publisher": {"interval": "0s"}},
        "faults": [{"target": "dbs"}],
    }
    assert refusal(scenario(publication)) is None


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ({"requests": [{}]}, "the key requests"),
        ({"jobs": [{}]}, "the key jobs"),
        ({"actions": [{"at": "1h", "task": "t", "command": "resubmit"}]}, "the key actions"),
        ({"tasks": [{"state": "RUNNING"}]}, "the key tasks.state"),
        ({"tasks": [{"name": "t", "inputs": [{"type": "HPSS"}]}]}, "tasks.t.inputs"),
        ({"transfers": [{"attempt": 2}]}, "the key transfers.attempt"),
        ({"safeguards": {"overwrite": False}}, "the key safeguards.overwrite"),
        ({"daemons": {"reporter": {"enabled": False}}}, "the key daemons.reporter.enabled"),
        ({"daemons": {"reporter": {"interval": "0s"}}}, "daemons.reporter.interval"),
        ({"faults": [{"name": "f", "kind": "crash", "target": "reporter"}]}, "faults.f.kind"),
        ({"faults": [{"name": "f", "target": "diracx"}]}, "faults.f.target"),
        ({"grid": {"condor": {"stall_rate": 0.1}}}, "grid.condor.stall_rate"),
        ({"grid": {"wrapper": {"heartbeat": "9h"}}}, "grid.wrapper.heartbeat"),
        ({"expect": ["publication.FAILED == 0"]}, "the metric publication.FAILED"),
    ],
)
def test_what_needs_the_daemons_is_refused_by_name(table, named):
    assert named in refusal(scenario(table))


@pytest.mark.parametrize("name", ["run.duration", "report.count", "job.slot_use"])
def test_a_metric_that_it_cannot_give_is_refused_by_name(name):
    assert refusal(scenario({}), ["file.lost", name]) == f"the metric {name}"
