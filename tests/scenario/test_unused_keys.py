"""A key that has no effect on its entry gets a notice, and no other key does."""

import re
from pathlib import Path

import pytest
from support import soak
from support.commands import ask, init

from gridfleet.scenario.loader import load_scenario
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import shapes

RUN = {"runtime": "7m", "cores": 4, "failure_rate": 1, "exit_codes": {"7": 1}, "max_tries": 0}
SITES = {"site_whitelist": ["B"], "site_blacklist": ["A"]}
OUTPUTS = {"output_size": "9GB", "destination": "B", "publish": False}
PLACEMENT = {"campaign": "c", "trust_sitelists": True, "copies": 2, "keep_together": True}
BY_EVENTS = {"events_per_job": 3, "events_per_lumi": 2}
WAITS = {"cooloff": "1m", "backoff": "linear", "cap": "5m", "jitter": 0.5}
READS = {"input_dataset": "d"}
BASE = {
    "sites": [{"name": "A"}, {"name": "B"}],
    "datasets": [{"name": "d", "files": 2, "files_per_block": 1, "events_per_file": 10}],
    "campaigns": [{"name": "c", "partial_copy": 0.1}],
}
FAILED = {
    "name": "old",
    "events": 4,
    "events_per_job": 2,
    "failure_rate": 1,
    "exit_codes": {"7": 1},
}
REQUEST = """{
    "RequestType": "TaskChain", "TaskChain": 1, "TrustSitelists": true,
    "Task1": {"RequestNumEvents": 9}
}"""

# A list, an entry of it, keys that have no effect on that entry, and the rest of the scenario.
UNUSED = [
    ("jobs", {}, {"exit_codes": {"7": 1}, "max_tries": 0}, {}),
    ("jobs", {"external": True}, RUN | SITES | {"priority": 1}, {"until": "2h"}),
    ("jobs", {"state": "DONE"}, RUN | {"priority": 1}, {}),
    ("jobs.inputs", {}, {"size": "9TB"}, {}),
    ("tasks.inputs", {}, {"size": "9TB"}, {}),
    ("tasks", {"outputs_per_job": 0}, OUTPUTS | {"failure_limit": 10, "max_tries": 0}, {}),
    ("tasks", {"state": "DONE"}, RUN | SITES | {"inputs": 2, "priority": 1, "publish": False}, {}),
    ("tasks", {"state": "KILLED"}, {"output_size": "9GB", "failure_limit": 0}, {}),
    ("transfers", {"state": "FAILED"}, {"size": "9GB", "publish": False}, {}),
    ("requests", {"events": 9}, PLACEMENT | {"whole_dataset": True, "splitting": "FileBased"}, {}),
    ("requests", {"events": 9}, {"max_tries": 0, "exit_codes": {"7": 1}}, {}),
    ("requests", READS | {"splitting": "FileBased"}, BY_EVENTS | {"lumis_per_job": 1}, {}),
    ("requests", READS | {"splitting": "LumiBased"}, {"files_per_job": 2}, {}),
    ("requests", READS | {"splitting": "Harvest"}, {"whole_dataset": True}, {}),
    ("requests", READS | {"whole_dataset": True}, {"keep_together": True}, {}),
    ("requests", {"events": 9, "publish": False}, {"keep_output": False}, {}),
    (
        "requests",
        {"events": 9, "state": "completed"},
        {
            "failure_rate": 1,
            "cores": 2,
            "size_per_event": "1GB",
            "cleanup_time": "1h",
            "publish": False,
        },
        {},
    ),
    ("requests", READS, {"jobs_per_element": 1}, {}),
    (
        "requests",
        {"resubmits": "old", "at": "1d"},
        PLACEMENT | {"whole_dataset": True, "jobs_per_element": 1},
        {"requests": [FAILED]},
    ),
    ("requests.chain", {"name": "b", "splitting": "FileBased"}, BY_EVENTS, {}),
    ("requests.chain", {"name": "b", "splitting": "Harvest"}, {"lumis_per_job": 1}, {}),
    ("requests.chain", {"name": "b", "splitting": "LumiBased"}, {"files_per_job": 2}, {}),
    (
        "datasets",
        {"name": "e", "files": 1},
        {"file_size": "9TB"},
        {"requests": [{"input_dataset": "e"}]},
    ),
    ("sites", {"name": "C", "slots": 0}, {"failure_rate": 1}, {"jobs": [{}]}),
    ("links", {}, {"errors": {"no": 1}}, {"transfers": [{}]}),
    ("faults", {"target": "rucio"}, {"error": "no"}, {"requests": [READS]}),
    ("faults", {"target": "diracx"}, {"effect": "hang"}, {"jobs": [{}]}),
    *(
        (
            f"retry.{of}.overrides",
            {"error": "reset", "max_attempts": 1},
            keys,
            {"tasks": [{"jobs": 1}]},
        )
        for of in ("node", "transfer", "publication")
        for keys in (WAITS, {"waits": ["1m"]})
    ),
]

# The keys that no notice names. Each acts, names the entry, or is refused where it could not act.
ARRIVAL = "name count at rate for arrivals attempt age state"
TRACE = "trace columns trace_summary"
ACTING = {
    "jobs": f"""{ARRIVAL} queue file inputs outputs submit local external stall_timers auto_remove
        commands result {TRACE}""",
    "jobs.inputs": "type path",
    **{
        f"{kind}.trace_summary.places": "sites rows first last mean largest"
        for kind in ("jobs", "transfers")
    },
    "tasks": f"""{ARRIVAL} queue user jobs outputs_per_job release_every job_state transfer_state
        job_result transfer_result""",
    "tasks.inputs": "type path",
    "transfers": f"""{ARRIVAL} user source destination publication result fts_result submitted
        {TRACE}""",
    "requests": f"""{ARRIVAL} site_whitelist site_blacklist priority queue user destination runs
        filter_efficiency time_per_event file events input_dataset resubmits initial_task costs
        task chain team placed""",
    "requests.chain": """name input splitting runs filter_efficiency time_per_event size_per_event
        cores keep_output""",
    "requests.costs": "task time_per_event cores",
    "datasets": "name files files_per_block events_per_file lumis_per_file sites tape",
    "campaigns": "name partial_copy",
    "sites": "name slots",
    "queues": "name priority",
    "links": """name source destination duration throughput failure_rate slots_per_link
        queue_timeout bandwidth""",
    "faults": """name kind target at duration affects rate delay point factor files entity every
        calendar start columns windows""",
    "faults.windows": "site at duration affects",
    "actions": """name at request status priority team site_whitelist site_blacklist task job
        command set""",
    **{f"retry.{of}.overrides": "error max_attempts" for of in ("node", "transfer", "publication")},
}


def lists(model, path=""):
    for key, (inner, many) in shapes(model).items():
        if inner and many:
            yield path + key, inner
        if inner:
            yield from lists(inner, f"{path}{key}.")


def scenario(path, entry, rest):
    table, (top, *inner) = BASE | rest, path.split(".")
    if top == "retry":
        return table | {top: {inner[0]: {"overrides": [entry]}}}
    if inner:
        entry = {inner[0]: [entry]} | ({"events": 9} if top == "requests" else {})
    return table | {top: [*table.get(top, []), entry]}


def named(notices):
    found = re.findall(r"have no effect: ([\w, ]+)", " ".join(notices))
    return {key for keys in found for key in keys.split(", ")}


def test_every_key_of_every_entry_is_known_to_act_or_has_a_case():
    for path, model in lists(Scenario):
        unused = {key for where, _, keys, _ in UNUSED if where == path for key in keys}
        assert set(shapes(model)) - unused == set(ACTING.get(path, "").split()), path


@pytest.mark.parametrize(("path", "entry", "keys", "rest"), UNUSED)
@pytest.mark.mostly_campaign
async def test_keys_that_change_nothing_are_named(path, entry, keys, rest):
    plain, changed = [await soak(scenario(path, each, rest)) for each in (entry, entry | keys)]
    assert (changed.history, changed.metrics) == (plain.history, plain.metrics)
    assert (named(plain.summary.notices), named(changed.summary.notices)) == (set(), set(keys))


@pytest.mark.parametrize(
    ("path", "entry", "rest"),
    [
        ("jobs", RUN | SITES | {"inputs": [{"type": "HPSS", "size": "9TB"}]}, {}),
        ("jobs", {"exit_codes": {"7": 1}, "state": "ERROR"}, {}),
        ("tasks", OUTPUTS | {"failure_limit": 9}, {}),
        ("tasks", {"exit_codes": {"7": 1}}, {"sites": [{"name": "A", "failure_rate": 0.1}]}),
        ("requests", READS | PLACEMENT | BY_EVENTS, {}),
        ("links", {"errors": {"no": 1}}, {"grid": {"fts": {"failure_rate": 0.1}}}),
        ("datasets", {"name": "e", "tape": True, "file_size": "9TB"}, {}),
    ],
)
def test_the_same_keys_get_no_notice_where_they_act(path, entry, rest):
    assert named(load_scenario(scenario(path, entry, rest)).notices) == set()


def test_a_series_gets_one_notice():
    loaded = load_scenario({"jobs": [{"name": "j{1-500}", "max_tries": 5}]})
    assert loaded.notices == [
        "jobs.j1 has no input on HPSS, so these have no effect: max_tries. "
        "The same holds for 499 more."
    ]


def test_a_notice_names_what_the_scenario_wrote_and_not_what_a_request_file_gave():
    Path("r.json").write_text(REQUEST)
    assert named(load_scenario({"requests": [{"file": "r.json", "copies": 2}]}).notices) == {
        "copies"
    }


def test_work_that_joins_a_run_gets_its_own_notices_alone():
    Path("r.json").write_text(REQUEST)
    init("[[links]]\nerrors = { no = 1 }")
    assert named(ask("request", "submit", "r.json", "--set", "copies=2")["notices"]) == {"copies"}
