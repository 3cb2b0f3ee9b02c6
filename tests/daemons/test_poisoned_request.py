"""An error in one request keeps it in `staged`, and holds up no other."""

from support import DAY, soak
from support.commands import ask, refusal, run, scenario_file

POISON = {"name": "p", "kind": "poison", "entity": "request", "target": "bad", "error": "no block"}
TWO = {"requests": [{"name": "bad", "events": 100}, {"name": "good", "events": 100}]}
POISONED = TWO | {"faults": [POISON]}


def test_the_others_go_on_and_why_and_show_name_the_error():
    summary = ask("soak", scenario_file(POISONED), status=4)
    assert summary["states"]["request"] == {"staged": 1, "normal-archived": 1}
    assert summary["violations"] == []
    (group,) = ask("why")["groups"]
    assert (group["cause"]["verdict"], group["cause"]["code"]) == ("impossible", "request-error")
    assert "no block" in group["cause"]["reason"]
    assert "no block" in run("request", "show", "bad").stdout


async def test_it_is_split_when_the_error_ends_with_or_without_the_bus():
    mended = await soak(POISONED, {"faults.p.duration": "1d"})
    assert mended.times("element", "bad/1", "Available") == [DAY]
    until = {"faults.p.duration": "1h", "until": "2h"}
    woken, polled = [await soak(POISONED, until | {"bus.enabled": on}) for on in (True, False)]
    assert woken.summary.digest == polled.summary.digest
    (group,) = (await soak(POISONED, {"faults.p.duration": "1d", "until": "12h"})).summary.why[:1]
    assert (group["cause"]["verdict"], group["until"]) == ("blocked", DAY)


async def test_an_operator_can_abort_it():
    abort = {"at": "1d", "request": "bad", "status": "aborted"}
    aborted = await soak(POISONED | {"actions": [abort]})
    assert aborted.states["request"] == {"aborted-archived": 1, "normal-archived": 1}


def test_its_target_must_be_a_request():
    scenario = TWO | {"tasks": [{"name": "skim"}], "faults": [POISON | {"target": "skim"}]}
    assert "no request is called 'skim'" in refusal("soak", scenario_file(scenario))
