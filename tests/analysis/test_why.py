"""`why` names the root cause, its remedy works, and what it predicts comes true."""

import os
import shlex
from pathlib import Path

import pytest
from support import HOUR, MINUTE, in_memory, quick_slice, soak
from support.commands import ask, init, run

from gridfleet.analysis import history
from gridfleet.analysis.why import CauseVerdict, diagnose, explain
from gridfleet.chaos.cases import RandomCases
from gridfleet.common.states import MACHINES
from gridfleet.common.units import SECOND
from gridfleet.run.soak import Soak
from gridfleet.scenario.loader import load_scenario
from gridfleet.scenario.tables import read_change
from gridfleet.settings.faults import FaultKind

SEEDS = int(os.environ.get("WHY_SEEDS", 12))
SITES = 'sites = [{ name = "T1_A", slots = 2 }, { name = "T2_B", slots = 2 }]\n'
REQUEST = SITES + '[[requests]]\nname = "mc"\nevents = 2000\nevents_per_job = 1000\n'
FILE = 'transfers = [{ name = "file", source = "T1_A", destination = "T2_B" }]\n'

STUCK = {
    "wrong-team": REQUEST + 'team = "nobody"',
    "disk-only": REQUEST + 'site_whitelist = ["T1_A_Disk"]',
    "no-site": REQUEST.replace('"T2_B", slots = 2', '"T2_B", slots = 0')
    + 'site_whitelist = ["T2_B"]',
    "no-storage": """
        sites = [{ name = "T3_A" }, { name = "T2_B" }]
        datasets = [{ name = "raw", files = 2 }]
        requests = [{ name = "mc", input_dataset = "raw", site_whitelist = ["T3_A"] }]""",
    "input-elsewhere": SITES
    + """
        datasets = [{ name = "raw", files = 2, sites = ["T2_B"] }]
        [[requests]]
        input_dataset = "raw"
        site_whitelist = ["T1_A", "T2_B_Disk"]""",
    "outage": """
        jobs = [{}]
        faults = [{ target = "condor", effect = "hang", at = "30m", duration = "never" }]""",
    "frozen": "jobs = [{ local = true }]\ngrid.condor.stall_rate = 1",
    "disabled": FILE + "daemons.reporter.enabled = false",
    "down": FILE
    + """
        grid.fts.failure_rate = 1
        faults = [{ kind = "down", target = "retry_manager", at = "1h", duration = "never" }]""",
    "person": REQUEST + "[daemons.operator]\nassign = false",
}


def first_cause(summary):
    cause = summary.why[0]["cause"]
    return cause["verdict"], cause["code"]


@pytest.mark.parametrize("code", STUCK)
@pytest.mark.mostly_campaign
async def test_stuck_work_has_its_cause_named_and_the_remedy_frees_it(code):
    summary = (await soak(STUCK[code])).summary
    verdict = {"disabled": "orphaned", "down": "orphaned", "person": "resting"}.get(code)
    assert first_cause(summary) == (verdict or "impossible", code)
    remedy = dict(map(read_change, summary.why[0]["cause"]["settings"]))
    cured = (await soak(STUCK[code], remedy)).summary
    assert (cured.finished, cured.why) == (True, [])


@pytest.mark.parametrize(
    ("name", "changes", "until", "expected"),
    [
        ("timers-do-not-nest", {}, "12h", ("blocked", "outage")),
        ("retry-storm", {"safeguards.overwrite": False}, "6h", ("looping", "endless-retries")),
        ("poison-rows", {"safeguards.drop_bad_rows": False}, "2d", ("impossible", "poison-rows")),
        ("abort-during-split", {}, "20m", ("orphaned", "paused")),
        ("published-but-not-recorded", {"faults.crash.delay": "9h"}, "5h", ("orphaned", "crashed")),
        ("lost-input-file", {}, "1d", ("impossible", "lost-input")),
        ("lost-submit-reply", {}, "1s", ("waiting", "next-cycle")),
        ("late-report", {}, "1h", ("waiting", "running")),
        (
            "new-or-retry",
            {"daemons.asynch_transfer.pick_up_retry": True},
            "2m",
            ("looping", "no-cooloff"),
        ),
        (
            "outage-outlasts-retries",
            {"faults.destination.duration": "5h"},
            "2h",
            ("blocked", "outage-outlasts-retries"),
        ),
        (
            "tape-thrash",
            {"daemons.submitd.q_empty": 100, "daemons.submitd.q_full": 100},
            "5h",
            ("looping", "tape-thrash"),
        ),
    ],
)
@pytest.mark.mostly_campaign
async def test_an_incident_is_diagnosed_while_it_happens(name, changes, until, expected):
    assert first_cause((await soak(name, changes | {"until": until})).summary) == expected


NO_INJECTION = """tasks = [{ jobs = 2 }]
daemons.job_wrapper.injection_failure_rate = 1
daemons.post_job = { injection_failure_rate = 1, timeout = "never" }
"""
UNLIMITED = 'retry.{} = {{ max_attempts = "unlimited", cooloff = "1d" }}\n'
ENDLESS = ("looping", "endless-retries")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (NO_INJECTION, ("looping", "endless-deferral")),
        (NO_INJECTION.replace("never", "1d"), ("blocked", "injection-fails")),
        (NO_INJECTION.replace("= 1,", "= 0.999,"), ("waiting", "deferred")),
        (NO_INJECTION.replace("= 1,", '= 0.999, defer = "5m",'), ("looping", "endless-deferral")),
        (FILE + UNLIMITED.format("transfer") + "grid.fts.failure_rate = 1", ENDLESS),
        (
            FILE + UNLIMITED.format("transfer") + "grid.fts.failure_rate = 0.999",
            ("waiting", "cooloff"),
        ),
        (UNLIMITED.format("node") + "tasks = [{ jobs = 1, failure_rate = 1 }]", ENDLESS),
        (  # A budget limits failed payloads only, whatever the words of another error.
            """
            tasks = [{ jobs = 1, runtime = "1m" }]
            retry = { node.max_attempts = "unlimited", transfer.max_attempts = 1 }
            grid.fts = { duration = "1m", failure_rate = 1, errors = { "exit code 70" = 1 } }
            grid.wrapper.wall_limit = "1d"
            daemons.post_job.wall_time_budget = 2
            """,
            ENDLESS,
        ),
        (
            FILE
            + UNLIMITED.format("publication")
            + "grid.dbs.failure_rate = 1\ndaemons.dbs_publisher.files_per_block = 1",
            ENDLESS,
        ),
        (
            "jobs = [{}]\ngrid.wrapper.failures.input_sandbox = 1\n"
            "daemons.job_wrapper.max_reschedules = 1000",
            ENDLESS,
        ),
        (
            'jobs = [{ inputs = [{ type = "HPSS" }] }]\ngrid.hpss.loss_rate = 1\n'
            "daemons.submitd.max_stage_requests = 1000",
            ENDLESS,
        ),
        (
            FILE + 'faults = [{ kind = "lost-reply", target = "fts", rate = 1, duration = "1y" }]',
            ("looping", "lost-replies"),
        ),
        (
            FILE + 'grid.fts.failure_rate = 1\nretry.transfer.cooloff = "11y"',
            ("blocked", "endless-cooloff"),
        ),
    ],
)
async def test_work_that_time_will_not_help_is_not_called_waiting(source, expected):
    assert first_cause((await soak(source, {"until": "90m"})).summary) == expected


async def test_the_remedy_for_an_endless_deferral_ends_it():
    (group,) = (await soak(NO_INJECTION, {"until": "2h"})).summary.why
    cured = await soak(NO_INJECTION, dict(map(read_change, group["cause"]["settings"])))
    assert cured.states["node"] == {"DONE": 2}


@pytest.mark.parametrize(
    ("until", "duration", "end"),
    [("40m", "1h", "lasts until 1h30m"), ("70m", "1m", "ended at 31m")],
)
async def test_a_site_whose_outage_has_failed_jobs_of_unfinished_work_is_named(
    until, duration, end
):
    changes = {"until": until, "faults.power.duration": duration}
    source = f"""{SITES}tasks = [{{ name = "ana", jobs = 4 }}]
    faults = [{{ name = "power", target = "T2_B", affects = "compute", at = "30m" }}]
    retry.node.cooloff = "20m"
    """
    assert (await soak(source, changes)).summary.notices == [
        f"An outage of compute at T2_B (fault power) has failed jobs of ana (2). It {end}."
    ]
    assert (await soak(source, {"until": "20m"})).summary.notices == []


async def test_a_site_whose_storage_could_not_give_jobs_their_input_is_named():
    source = f"""{SITES}
    tasks = [{{ name = "ana", jobs = 2, inputs = 1, site_whitelist = ["T2_B"] }}]
    faults = [{{ name = "other", target = "T1_A" }}, {{ name = "disk", target = "T2_B" }}]
    retry.node.cooloff = "2h"
    """
    assert (await soak(source, {"until": "30m"})).summary.notices == [
        "An outage of storage at T2_B (fault disk) has failed jobs of ana (2). It lasts until 1h."
    ]


async def test_jobs_that_compute_for_full_storage_get_a_note():
    (note,) = (await soak("storage-full", {"until": "2h"})).summary.notices
    assert "T2_IT_Bari is full until 7d (fault full), and jobs of analysis go on" in note


async def test_a_full_site_is_blamed_on_those_who_fill_it():
    source = SITES + 'jobs = [{ name = "hog", count = 4, runtime = "9h" }, { at = "1h" }]'
    blocked, running = (await soak(source, {"until": "2h"})).summary.why
    assert (blocked["cause"]["code"], blocked["counts"]) == ("sites-full", {"job": 1})
    assert "T1_A and T2_B is taken, by hog (4)" in blocked["cause"]["reason"]
    assert blocked["until"] == 9 * HOUR + 2 * MINUTE  # with the import and the export
    assert running["counts"] == {"job": 4}


async def test_a_request_that_is_acquired_and_not_moving_is_behind_a_higher_priority():
    source = """sites = [{ name = "T1_A", slots = 2 }]
    requests = [
        { name = "big", priority = 9, events = 40, events_per_job = 1, time_per_event = "1d" },
        { name = "small", priority = 1, events = 1, at = "2h" }]"""
    summary = (await soak(source, {"until": "6h"})).summary
    (group,) = [each for each in summary.why if each["cause"]["code"] == "agent-full"]
    assert [(step["id"], step["state"]) for step in group["chain"][:1]] == [("small", "acquired")]
    assert "those of big" in group["cause"]["reason"]


def test_one_request_is_followed_down_to_the_transfer_that_cools_off():
    failing = '[grid.fts]\nfailure_rate = 1\nerrors = { "no route" = 1 }'
    init(f'{REQUEST}time_per_event = "1s"\n{failing}')
    run("soak", "--resume", "--until", "2h", status=4)
    (group,) = ask("why", "request", "mc")["groups"]
    entities = [step["entity"] for step in group["chain"]]
    assert entities == ["request", "element", "node", "job", "transfer"]
    assert (group["cause"]["code"], group["cause"]["daemon"]) == ("cooloff", "retry_manager")
    assert group["holds_up"] == {"node": 2, "element": 1, "request": 1}
    transfer = group["chain"][-1]
    assert 0 <= group["until"] - (transfer["since"] + 2 * HOUR) < 5 * MINUTE
    run("soak", "--resume")
    retried = [row for row in ask("history", "transfer", transfer["id"]) if row["attempt"] == 2]
    assert retried[0]["time"] == group["until"]
    ended = ask("why", "request", "mc")
    assert (ended["ended"], ended["groups"][1]["counts"]) == (True, {"node": 2})


def test_an_unfinished_run_ends_with_the_diagnosis_and_a_remedy_to_paste():
    Path("s.toml").write_text(STUCK["disk-only"])
    shown = run("soak", "s.toml", status=4).stdout
    assert "impossible" in shown
    assert run("why").stdout.partition("\n")[2] in shown
    (remedy,) = [line for line in shown.splitlines() if "--set" in line]
    run("soak", "s.toml", "--force", *shlex.split(remedy))
    assert "nothing is waiting" in run("why").stdout


def test_a_daemon_that_was_left_out_orphans_its_work():
    init(FILE)
    run("soak", "--resume", "--without", "fts_monitor", status=4)
    (group,) = ask("why", "transfer", "file")["groups"]
    assert (group["cause"]["verdict"], group["cause"]["daemon"]) == ("orphaned", "fts_monitor")


def test_an_unknown_entity_or_id_is_refused_with_the_nearest():
    init(FILE)
    assert "'transfer'" in run("why", "tranfser", "file", status=2).stderr
    assert "'file'" in run("why", "transfer", "fiel", status=2).stderr


CALLED_OFF = {"KILLED", "CancelRequested", "aborted", "rejected", "force-complete"}


@pytest.mark.parametrize("seed", quick_slice(range(1, SEEDS + 1), 4))
async def test_what_is_predicted_of_a_drawn_run_comes_true(seed):
    """Each cause is known, nothing impossible succeeds, and nothing moves before its time."""
    loaded = RandomCases().case(seed).load()
    cut, whole = await in_memory(loaded), await in_memory(loaded)
    await Soak(cut, until=(7, 50, 130, 400)[seed % 4] * MINUTE * SECOND).run()
    await Soak(whole).run()
    on_schedule = not loaded.scenario.faults_of(FaultKind.PAUSE)
    for group in diagnose(cut).groups:
        assert group.cause.code != "unexplained"
        if not group.chain:
            continue
        it = group.chain[-1]
        assert group.cause in [each.cause for each in explain(cut, it.entity, it.id).groups]
        later = list(history.transitions(whole.db, it.entity, it.id, after=history.length(cut.db)))
        if group.cause.verdict is CauseVerdict.IMPOSSIBLE:
            assert MACHINES[it.entity].success.label not in [row.to_state for row in later], group
        if on_schedule and later and group.until and later[0].to_state not in CALLED_OFF:
            assert later[0].time >= group.until or later[0].actor == "operator", (
                f"{group} {later[0]}"
            )


@pytest.mark.parametrize(("stream", "until"), [({"rate": "1/h", "count": 5}, None), ({}, 6 * HOUR)])
async def test_a_block_has_a_time_only_once_no_more_files_can_come(stream, until):
    files = {"name": "f", "source": "T1_A", "destination": "T2_B", "publish": True, "state": "DONE"}
    sites = [{"name": "T1_A"}, {"name": "T2_B"}]
    run_db = await in_memory(load_scenario({"sites": sites, "transfers": [files | stream]}))
    await Soak(run_db, until=90 * MINUTE * SECOND).run()
    (group,) = [each for each in diagnose(run_db).groups if each.cause.code == "block-filling"]
    assert group.until == until
