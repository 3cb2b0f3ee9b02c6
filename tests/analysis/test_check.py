"""What `gridfleet check` warns of, and what it admits that it cannot know."""

import json
from pathlib import Path

import pytest
from support import DAY, HOUR, MINUTE, ROOT
from support.commands import run, scenario_file

from gridfleet.analysis.check import check_timers
from gridfleet.common.states import Transfer
from gridfleet.daemons import DAEMONS
from gridfleet.scenario.loader import load_scenario

BARE = '[[transfers]]\nsource = "A"\ndestination = "B"\n'
TASK = '[[tasks]]\ndestination = "B"\nsite_whitelist = ["A"]\n'
EXAMPLES = ROOT / "examples"
OUTAGE = '[[faults]]\nname = "down"\ntarget = "B"\nduration = "1h"\n'


def run_check(text, *arguments, status=0):
    return run("check", scenario_file(text), *arguments, status=status, db=None)


def check(text, *changes, options=()):
    sets = [word for change in changes for word in ("--set", change)]
    return json.loads(run_check(text, *sets, *options, "--json").stdout)


def messages(report, code):
    return [each["message"] for each in report["warnings"] if each["code"] == code]


def links(report, period=0):
    return report["periods"][period]["transfer"]["links"]


def test_the_defaults_give_no_warning_and_nothing_is_written():
    assert run_check(TASK).stdout.startswith("Valid, with no warnings: s\n")
    assert [path.name for path in Path().iterdir()] == ["s.toml"]


def test_an_invalid_scenario_is_refused_with_its_key():
    assert "retry.transfer.cooloff" in run_check("retry.transfer.cooloff = 2", status=2).stderr


def test_the_third_wait_of_wmagents_exponential_plugin_is_289_days():
    report = check('extends = "wmagent"', "retry.node.backoff=wmagent-exponential")
    (message,) = messages(report, "absurd-wait")
    assert "retry.node: wait 3 is 289d8h27m" in message
    assert report["periods"][0]["node"]["timelines"][0]["attempts"][3]["shortest_wait"] == 5000**2


@pytest.mark.parametrize(
    ("changes", "code", "says"),
    [
        (["daemons.fts_monitor.timeout=25h"], "timers-do-not-nest", "(1d1h)"),
        (["grid.fts.duration=361m"], "copy-outlasts-monitor", "6h1m on A->B"),
        (["retry.transfer.cooloff=12h"], "stage-out-outlasts-post-job", "can take 1d44m"),
        (["retry.transfer.cooloff=12h"], "attempts-never-happen", "attempt 3 can never"),
        (["retry.transfer.max_attempts=unlimited"], "attempts-never-happen", "from 13 on"),
        (["retry.node.cooloff=6y"], "attempts-never-happen", "after 10 years"),
        (["daemons.asynch_transfer.pick_up_retry=true"], "setting-has-no-effect", "defeats"),
        (["retry.transfer.cap=1h"], "setting-has-no-effect", "cap (1h) is below every wait"),
        (['retry.node.waits=["1m","2m","3m"]'], "setting-has-no-effect", "use only 2"),
        (
            ['retry.transfer.overrides=[{error="HTTP"}, {error="http 500", cooloff="1m"}]'],
            "setting-has-no-effect",
            "overrides.2 ('http 500') never applies",
        ),
        (
            ['retry.transfer.overrides=[{error="531 permission denied", cooloff="1m"}]'],
            "setting-has-no-effect",
            "is not recoverable",
        ),
        (
            ["daemons.post_job.injection_failure_rate=0.1", "daemons.post_job.defer=1d"],
            "deferral-outlasts-post-job",
            "never tried again",
        ),
    ],
)
def test_timers_that_contradict_each_other_are_named(changes, code, says):
    (message,) = messages(check(TASK, *changes), code)
    assert says in message


def test_post_job_is_no_limit_on_bare_transfers():
    report = check(BARE, "retry.transfer.cooloff=12h", "daemons.fts_monitor.timeout=never")
    assert report["warnings"] == []
    assert links(report)[0]["outage_survived"] == DAY + 10 * MINUTE


@pytest.mark.parametrize(
    ("extra", "changes", "risks"),
    [
        ("", ["transfers.transfer.count=130"], []),
        ("", ["transfers.transfer.count=131"], ["queues"]),
        ("", ["grid.fts.failure_rate=0.01"], ["random failures"]),
        ("", ['grid.fts.duration={exponential={mean="1m"}}'], ["long copies"]),
        ("", ["transfers.transfer.attempt=2"], ["work that starts part-way"]),
        ('[[faults]]\ntarget = "fts"\nat = "2h"', [], ["other faults"]),
        ('[[faults]]\nkind = "down"\ntarget = "reporter"', [], ["other faults"]),
    ],
)
def test_survival_is_called_sure_only_when_nothing_else_can_go_wrong(extra, changes, risks):
    verdict = check(BARE + OUTAGE + extra, *changes)["outages"][0]
    assert (verdict["within_bound"], verdict["risks"]) == (True, risks)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ("duration=251m", "it lasts 4h11m, and only 4h10m"),
        ("duration=never", "it never ends"),
        ("kind=storage-full", "however short"),
    ],
)
def test_an_outage_beyond_the_bound_is_a_warning(change, says):
    (message,) = messages(check(BARE + OUTAGE, f"faults.down.{change}"), "outage-not-survived")
    assert says in message


def test_an_outage_of_compute_is_said_not_to_be_judged():
    report = check(TASK + OUTAGE, "faults.down.target=A", "faults.down.affects=compute")
    assert report["outages"] == []
    assert any(note.endswith("not judged: down.") for note in report["notes"])


def test_a_copy_of_a_requests_largest_output_counts_its_throughput():
    request = '[[requests]]\nevents = 250\nevents_per_job = 100\nsize_per_event = "6MB"\n'
    assert links(check(request, "grid.fts.throughput=1MB"))[0]["copy"] == 10 * MINUTE + 600


def test_a_measured_link_takes_its_longest_sample_unless_links_overrides_it():
    rows = "source,destination,duration,error\nA,B,60,\na,b,1500,permission denied\n"
    Path("week.csv").write_text(rows)
    text = 'grid.fts.samples = "week.csv"\n' + BARE + BARE.replace('"B"', '"C"') + OUTAGE
    report = check(text)
    assert {each["links"][0]: each["copy"] for each in links(report)} == {"A->B": 1500, "A->C": 600}
    assert report["outages"][0]["risks"] == ["random failures"]
    (samples,) = report["samples"]
    assert (samples["unsampled"], samples["errors"][0]["verdict"]) == (["A->C"], "permanent")
    assert "permission denied" in run_check(text).stdout
    assert links(check(text + '[[links]]\nduration = "3m"'))[0]["copy"] == 180


def test_links_beyond_the_slowest_few_share_the_bounds_of_their_slowest():
    text = "".join(
        f'[[transfers]]\ndestination = "S{n}"\n[[links]]\ndestination = "S{n}"\nduration = "{n}m"\n'
        for n in range(1, 8)
    )
    found = [(len(each["links"]), each["copy"] / MINUTE) for each in links(check(text))]
    assert found == [(1, 7), (1, 6), (1, 5), (1, 4), (3, 3)]


def test_polls_that_seldom_line_up_give_safe_bounds_and_a_note():
    report = check(BARE, "daemons.retry_manager.interval=307s")
    assert links(report)[0]["outage_survived"] == 4 * HOUR
    assert any("safe but not tight" in note for note in report["notes"])


def test_more_attempts_than_are_followed_give_a_note_only_if_post_job_would_allow_them():
    unlimited = ["retry.transfer.max_attempts=unlimited", "retry.transfer.cooloff=0s"]
    for timeout, noted in (("1d", False), ("4d", True)):  # 1,000 polls are 3d11h
        notes = check(TASK, *unlimited, f"daemons.post_job.timeout={timeout}")["notes"]
        assert any("Only 1,000 attempts" in note for note in notes) == noted


def test_a_disabled_daemon_leaves_its_entity_without_bounds():
    report = check(TASK, "daemons.reporter.enabled=false")
    assert report["periods"][0]["transfer"] is None
    assert "A transfer's timers are not checked: reporter is disabled." in report["notes"]


def test_each_change_of_settings_has_bounds_of_its_own_and_no_outage_is_judged_across_it():
    action = '[[actions]]\nat = "10h"\nset = { "retry.transfer.cooloff" = "8d" }\n'
    text = BARE + OUTAGE + action
    report = check(text)
    assert [each["start"] for each in report["periods"]] == [0, 10 * HOUR]
    survived = [links(report, period)[0]["outage_survived"] for period in (0, 1)]
    assert survived == [4 * HOUR + 10 * MINUTE, 16 * DAY + 10 * MINUTE]
    assert report["outages"] == []
    (message,) = messages(report, "absurd-wait")
    assert message.startswith("With the settings at 10h: retry.transfer: wait 1 is 8d")
    shown = run_check(text).stdout
    assert (shown.count("Transfers, from"), shown.count("Publication, from")) == (2, 1)
    assert "No bound holds for a transfer that lives through a change" in shown


def test_a_change_to_nodes_leaves_the_verdict_on_transfers():
    action = '[[actions]]\nat = "10h"\nset = { "retry.node.cooloff" = "1h" }\n'
    assert [each["fault"] for each in check(TASK + OUTAGE + action)["outages"]] == ["down"]


@pytest.mark.parametrize(
    ("plugin", "changes", "unknown"),
    [
        ("full_jitter", [], []),
        ("full_jitter", ["retry.transfer.backoff=full-jitter"], ["transfer"]),
        ("full_jitter", ['retry.node.overrides=[{error="8021", backoff="full-jitter"}]'], ["node"]),
        ("error_classes", [], ["transfer"]),
    ],
)
def test_no_bound_is_given_that_rests_on_a_plugin(plugin, changes, unknown):
    report = check(TASK + OUTAGE, *changes, options=["--plugin", str(EXAMPLES / f"{plugin}.py")])
    assert [entity for entity, part in report["periods"][0].items() if part is None] == unknown
    assert [note.split("'")[0] for note in report["notes"] if "not checked" in note] == [
        f"A {entity}" for entity in unknown
    ]
    assert bool(report["outages"]) == ("transfer" not in unknown)


def test_a_daemon_that_a_plugin_adds_may_do_anything():
    report = check(TASK, options=["--plugin", str(EXAMPLES / "circuit_breaker.py")])
    assert report["periods"] == [{"start": 0, "transfer": None, "node": None, "publication": None}]


def test_no_bound_is_given_for_an_entity_that_an_unknown_daemon_acts_on(monkeypatch):
    monkeypatch.setattr(DAEMONS["reqmgr"], "listens", (Transfer.NEW,))
    result = check_timers(load_scenario("demo").scenario)
    assert result.periods[0].transfer is None
    assert result.periods[0].node
    assert any("what reqmgr does" in note for note in result.notes)
