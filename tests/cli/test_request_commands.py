"""`gridfleet request`."""

import json
from pathlib import Path

import pytest
from support.commands import ask, contents, init, refusal, run
from support.fleets import Live, live_scenario

SITES = '[[sites]]\nname = "T2_A"\n[[sites]]\nname = "T2_B"\n'
BY_HAND = SITES + "[daemons.operator]\nassign = false\nreview = false\n"
RERECO = {
    "RequestType": "ReReco",
    "InputDataset": "/a/b/RAW",
    "TotalInputFiles": 4,
    "SplittingAlgo": "FileBased",
    "TimePerEvent": 0.1,
}


def save(document=RERECO, name="r.json"):
    Path(name).write_text(json.dumps(document))
    return name


def resume():
    run("soak", "--resume", "--until", "1000d")


def test_an_operator_drives_a_submitted_request_to_the_archive():
    init(BY_HAND)
    submitted = ask("request", "submit", save())
    assert [(r["id"], r["status"]) for r in submitted["requests"]] == [("r", "new")]
    assert len(submitted["notices"]) == 1
    run("request", "approve", "r")
    run("request", "assign", "r", "--team", "hlt", "--site-whitelist", "t2_b", "--priority", 7)
    run("soak", "--resume", status=4)
    assert ask("request", "close-out", "r")["status"] == "closed-out"
    assert ask("request", "announce", "r")["status"] == "announced"
    resume()
    shown = ask("request", "show", "r")
    assert (shown["status"], shown["team"], shown["priority"]) == ("normal-archived", "hlt", 7)
    assert shown["tasks"][0] == {"name": "DataProcessing", "nodes": 4, "states": {"DONE": 4}}
    assert [(e["state"], e["jobs"], e["site"]) for e in shown["elements"]] == [("Done", 4, "T2_B")]
    assert shown["rules"][0]["sites"] == ["T2_B"]
    assert all(rule["released"] for rule in shown["rules"])
    by_hand = [row["to_state"] for row in shown["transitions"] if row["actor"] == "person"]
    assert by_hand == ["new", "assignment-approved", "assigned", "closed-out", "announced"]
    assert "DataProcessing  4      DONE 4" in run("request", "show", "r").stdout


@pytest.mark.parametrize(
    ("start", "verb", "status"),
    [
        ("running-closed", "abort", "aborted"),
        ("running-closed", "force-complete", "force-complete"),
        ("completed", "reject", "rejected"),
        ("failed", "assign", "assigned"),
    ],
)
def test_each_verb_makes_its_move(start, verb, status):
    init(f'[[requests]]\nname = "r"\nevents = 10\nstate = "{start}"')
    assert ask("request", verb, "r")["status"] == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("announce", "mc"), "a person can make it assigned or rejected"),
        (("abort", "mcc"), "did you mean 'mc'"),
        (("show", "mcc"), "did you mean 'mc'"),
        (("assign", "mc", "--site-whitelist", "T2_A,T2_Z"), "unknown site 'T2_Z'"),
        (("assign", "mc", "--site-whitelist", "T2_A", "--site-blacklist", "T2_A"), "both"),
        (("priority", "mc", 10**6), "priority: must be less than or equal to 999999"),
        (("list", "--status", "runing-open"), "did you mean 'running-open'"),
        (("submit", "absent.json"), "absent.json: no such file"),
        (("submit", "r.json", "--name", "mc"), "'mc' is taken"),
        (("submit", "r.json", "--name", "later"), "'later' is taken"),
        (("submit", "r.json", "--name", "mc/1"), "could clash"),
        (("submit", "r.json", "--name", ""), "a name is 1 to 500"),
        (("submit", "r.json", "--set", "at=1h"), "only in a scenario"),
        (("submit", "r.json", "--set", "destination=T2_Z"), "unknown site 'T2_Z'"),
        (("submit", "r.json", "--set", "count=1000000000"), "past the limit"),
    ],
)
@pytest.mark.mostly_campaign
def test_a_refused_command_says_why_and_changes_nothing(arguments, message):
    save()
    init(
        SITES + '[[requests]]\nname = "mc"\nstate = "assignment-approved"\n'
        '[[requests]]\nname = "later"\nat = "1d"'
    )
    assert message in refusal("request", *arguments)


def test_the_demo_with_its_faults_and_expectations_takes_a_submission():
    run("init", "demo")
    assert ask("request", "submit", save())["requests"][0]["status"] == "new"


def test_a_file_is_submitted_whole_or_not_at_all():
    init()
    acdc = {"RequestType": "Resubmission", "OriginalRequestName": "gone_123"}
    assert "original 'gone_123'" in refusal("request", "submit", save({"a": RERECO, "b": acdc}))
    run("request", "submit", save({"b": acdc, "gone_123": RERECO}))
    assert ask("request", "show", "b")["resubmits"] == "gone_123"


def test_a_template_gets_a_new_name_each_time_and_list_selects_by_status():
    init()
    run("request", "submit", save())
    run("request", "submit", save(), "--set", "priority=5")
    run("request", "reject", "r")
    assert [(r["id"], r["priority"]) for r in ask("request", "list")] == [("r", 8000), ("r-2", 5)]
    assert [r["id"] for r in ask("request", "list", "--status", "NEW")] == ["r-2"]
    assert ask("request", "priority", "r-2", 0)["priority"] == 0


def test_a_later_submission_keeps_its_own_size_of_an_undeclared_dataset():
    init()
    run("request", "submit", save())
    run("request", "submit", save(RERECO | {"TotalInputFiles": 7}))
    resume()
    assert [ask("request", "show", r)["tasks"][0]["nodes"] for r in ("r", "r-2")] == [4, 7]


def test_reading_changes_nothing_and_names_are_never_markup():
    name = "[bold]x[/nope]:smile:"
    init(f'[[requests]]\nname = "{name}"\nevents = 10\nstate = "running-closed"')
    before = contents()
    assert name in run("request", "list").stdout
    assert name in run("request", "show", name).stdout.splitlines()[0]
    assert contents() == before


@pytest.mark.campaign
def test_a_live_fleet_takes_up_a_submitted_request():
    scenario = live_scenario(SITES, ["operator"])
    with Live("up", scenario, "--db", "t.db", "--keep-running", "--speed", 7200) as fleet:
        fleet.says("fleet is up")
        run("request", "submit", save())
        fleet.wait_for(
            lambda: ask("request", "show", "r")["status"] == "assigned", "its assignment"
        )


def test_an_operator_releases_a_staging_request():
    init(SITES + '[[requests]]\nname = "r"\nstate = "staging"')
    assert ask("request", "release", "r")["status"] == "staged"


def test_a_recovery_is_picked_from_a_dump_and_judged_in_the_files_words():
    init(SITES + '[[requests]]\nname = "r"')
    recovery = {"RequestType": "Resubmission", "InitialTaskPath": "/r/Task1/Task1MergeRAW"}
    typo = recovery | {"InitialTaskPath": "/r/Tsak1"}
    dump = save({"old": {"RequestType": "ReDigi"}, "good": recovery, "typo": typo})
    assert "r.json: InitialTaskPath: " in refusal("request", "submit", dump, "--name", "typo")
    (made,) = ask("request", "submit", dump, "--name", "good")["requests"]
    assert made["id"] == "good"
