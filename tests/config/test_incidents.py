"""Each incident is averted as bundled, and happens when its one setting is changed."""

import re
import shlex

import pytest
from support import HOUR, ROOT, quick_slice, soak
from support.commands import run

from gridfleet.cli.status import print_summary
from gridfleet.scenario.files import bundled
from gridfleet.scenario.loader import load_scenario
from gridfleet.settings.shared import Safeguards

INCIDENTS = {name: path for name, path in bundled().items() if path.parent.name == "incidents"}
PAGE = (ROOT / "docs/guides/faults.md").read_text().partition("## Incidents")[2]
ROWS = {row[1]: row[0] for row in re.finditer(r"^\| \[?`([\w-]+)`.*", PAGE, re.MULTILINE)}
SEEDS = (1, 2, 3)
SEED_DEPENDENT = ("poison-rows", "late-report", "lost-input-file", "tape-thrash")

CAUGHT = {
    "timers-do-not-nest": ("safeguards.cancel_in_flight", False, "finished-parent"),
    "retry-storm": ("safeguards.overwrite", False, "no-futile-loop"),
    "lost-submit-reply": ("safeguards.stable_fts_keys", False, "one-writer"),
    "published-but-not-recorded": ("safeguards.accept_already_published", False, "published-once"),
    "poison-rows": ("safeguards.drop_bad_rows", False, "all-work-ends"),
    "abort-during-split": ("safeguards.repeat_cancellation", False, "finished-parent"),
    "late-report": ("safeguards.check_report_run", False, "current-run"),
    "new-or-retry": ("daemons.asynch_transfer.pick_up_retry", True, "cooloff"),
}


def seeded(names):
    first = [(name, SEEDS[0]) for name in names]
    others = [(name, seed) for name in names if name in SEED_DEPENDENT for seed in SEEDS[1:]]
    return first + [pytest.param(*case, marks=pytest.mark.campaign) for case in others]


def violated(run):
    return {each["invariant"] for each in run.summary.violations}


def unmet(run):
    return [each["expect"] for each in run.summary.expectations if not each["ok"]]


@pytest.mark.parametrize(("name", "seed"), seeded(INCIDENTS))
@pytest.mark.mostly_campaign
async def test_as_bundled_an_incident_passes(name, seed):
    run = await soak(name, {"seed": seed})
    assert run.summary.expectations
    assert (violated(run), unmet(run), run.summary.exit_status) == (set(), [], 0)
    assert run.summary.finished == (name != "lost-input-file")


@pytest.mark.parametrize(("name", "seed"), seeded(CAUGHT))
async def test_without_its_safeguard_the_checker_catches_it(name, seed):
    key, value, invariant = CAUGHT[name]
    run = await soak(name, {"seed": seed, key: value})
    assert invariant in violated(run)
    assert run.summary.exit_status == 3


def test_every_safeguard_has_its_incident():
    switched = {key for key, _, _ in CAUGHT.values()}
    assert {f"safeguards.{name}" for name in Safeguards.model_fields} < switched


def test_the_page_and_each_file_give_the_command_the_link_and_the_invariant():
    assert len(INCIDENTS) == 16
    assert sorted(ROWS) == sorted(INCIDENTS)
    for name, path in INCIDENTS.items():
        row, text = ROWS[name], path.read_text()
        changes = re.findall(r"`(\S+=\S+)`", row)
        assert changes
        assert all(f"--set {change}" in text for change in changes)
        assert re.findall(r"https://[^)]+", row) == re.findall(r"https://\S+", text)[:1]
        if name in CAUGHT:
            key, value, invariant = CAUGHT[name]
            assert f"--set {key}={str(value).lower()}" in text
            assert f"`{invariant}`" in row


def test_a_command_from_the_page_exits_3_and_names_the_violation():
    (line,) = re.findall(r"^gridfleet (soak retry-storm --set .*)", PAGE, re.MULTILINE)
    assert run(*shlex.split(line), status=3, db=None).stdout.startswith("Violated no-futile-loop.")


@pytest.mark.parametrize(("attempts", "survivable"), [(3, 5 + 2 * 125), (4, 5 + 3 * 125)])
async def test_an_outage_that_outlasts_the_last_attempt_reruns_every_payload(attempts, survivable):
    """Attempts come at a 5-minute poll: the outage's first, then the one after each cooloff."""

    async def outage(minutes):
        changes = {"retry.transfer.max_attempts": attempts}
        changes["faults.destination.duration"] = f"{minutes}m"
        return await soak("outage-outlasts-retries", changes)

    survived, outlasted = await outage(survivable), await outage(survivable + 1)
    assert (survived.metrics["job.wasted_core_hours"], survived.summary.exit_status) == (0, 0)
    assert outlasted.metrics["job.wasted_core_hours"] == pytest.approx(20 * 4 * 62 / 60)
    assert (violated(outlasted), outlasted.summary.exit_status) == (set(), 3)


async def test_the_summary_notes_timers_that_do_not_nest_and_only_those():
    (note,) = (await soak("timers-do-not-nest")).summary.notices
    assert "post_job.timeout (1d) is shorter than daemons.fts_monitor.timeout (1d12h)" in note
    nested = await soak("timers-do-not-nest", {"daemons.fts_monitor.timeout": "6h"})
    assert nested.summary.notices == ["The fault 'cancel' has not struck."]


async def test_a_failure_limit_saves_the_core_hours_of_the_jobs_that_have_yet_to_run():
    limited = await soak("storage-full")
    unlimited = await soak("storage-full", {"tasks.analysis.failure_limit": 100})
    assert sum(n for why, n in limited.reasons("node", "FAILED").items() if "exit 3" in why) == 1
    assert unlimited.metrics["job.wasted_core_hours"] == pytest.approx(100 * 62 / 60)
    # The eleventh failure is in the second wave of ten, so the third is cut short.
    assert 20 * 62 / 60 <= limited.metrics["job.wasted_core_hours"] < 30 * 62 / 60
    assert (violated(unlimited), unlimited.summary.exit_status) == (set(), 3)


@pytest.mark.parametrize(
    ("name", "change", "entity", "states"),
    [
        ("site-in-drain", "faults.drain.duration=never", "node", {"DONE": 40, "RUNNING": 5}),
        ("idle-too-long", "faults.provisioning.duration=21d", "job", {"ERROR": 10 * 4}),
        ("resubmit-elsewhere", "actions.again.site_whitelist=T2_IT_Bari", "node", {"FAILED": 10}),
        (
            "stuck-in-staged",
            "faults.unknown-block.duration=never",
            "request",
            {"staged": 1, "normal-archived": 1},
        ),
    ],
)
async def test_what_operators_do_goes_wrong_as_the_page_says(name, change, entity, states):
    assert f"`{change}`" in ROWS[name]
    run = await soak(name, dict([change.split("=")]))
    assert (run.states[entity], violated(run), run.summary.exit_status) == (states, set(), 3)


async def test_a_storm_is_unbounded_attempts_on_files_that_have_landed():
    storm = await soak("retry-storm", {"safeguards.overwrite": False})
    assert storm.metrics["transfer.attempts.max"] > 20
    assert storm.summary.violations[0]["count"] == 10


@pytest.mark.parametrize(
    "changes",
    [
        {"faults.receipts.duration": "never"},
        {"grid.fts.failure_rate": 0.7},
        {"faults": [{"kind": "false-failure"}, {"name": "o", "at": "15m", "duration": "9h"}]},
    ],
)
async def test_with_overwriting_no_number_of_attempts_is_a_futile_loop(changes):
    run = await soak("retry-storm", changes)
    assert run.metrics["transfer.attempts.max"] > 3
    assert violated(run) == set()


@pytest.mark.parametrize("seed", quick_slice(SEEDS))
@pytest.mark.parametrize(("fraction", "status"), [(1, "staging"), (0.9, "running-open")])
async def test_a_request_that_waits_for_lost_files_cannot_finish(seed, fraction, status, capsys):
    changes = {"seed": seed, "campaigns.rereco.partial_copy": fraction}
    changes |= {"unfinished": "error", "expect": []}
    summary = (await soak("lost-input-file", changes)).summary
    dataset = "/Muon/Run2024/RAW"
    scenario = load_scenario("lost-input-file", [("seed", seed)]).scenario
    first, second = sorted(scenario.lost_files(dataset, 20, HOUR))
    assert (summary.states["request"], summary.exit_status) == ({status: 1}, 4)
    assert {(each["cause"]["verdict"], each["cause"]["code"]) for each in summary.why} == {
        ("impossible", "lost-input")
    }
    print_summary(summary, as_json=False)
    shown = capsys.readouterr().out
    assert f"request reprocessing {status}" in shown
    assert f"files {first} and {second} of {dataset}" in shown


@pytest.mark.parametrize(
    "changes",
    [
        {"faults.lost.at": "1h"},
        {"campaigns.rereco.partial_copy": 0.9, "requests.reprocessing.trust_sitelists": True},
        {"campaigns.rereco.partial_copy": 0.9, "daemons.ms_monitor.enabled": False},
    ],
)
async def test_a_lost_file_is_not_blamed_for_a_request_that_is_not_waiting_for_it(changes):
    run = await soak("lost-input-file", changes | {"until": "2h"})
    assert "lost-input" not in [each["cause"]["code"] for each in run.summary.why]


@pytest.mark.parametrize("seed", quick_slice(SEEDS[:2]))
@pytest.mark.parametrize(("ahead", "fails"), [(100, "recalls.mean"), (5, "slot_use")])
@pytest.mark.campaign
async def test_staging_far_ahead_costs_recalls_and_too_little_costs_slots(seed, ahead, fails):
    changes = {"daemons.submitd.q_empty": ahead, "daemons.submitd.q_full": ahead, "seed": seed}
    run = await soak("tape-thrash", changes)
    (expectation,) = unmet(run)
    assert fails in expectation
    assert violated(run) == set()
