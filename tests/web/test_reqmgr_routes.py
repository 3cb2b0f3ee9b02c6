"""The routes that stand in for ReqMgr2. Expected replies are those of its server's source."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import HOUR, PATIENCE
from support.commands import ask, contents, init, run
from support.fleets import lacks, mosquitto, running
from support.servers import client, serving

from gridfleet.common import live_timer
from gridfleet.common.mqtt import Broker
from gridfleet.daemons import DAEMONS

URL = "/reqmgr2/data/request"

GRID = """
[[sites]]
name = "T1_US_FNAL"
[[sites]]
name = "T2_CH_CERN"
[daemons.operator]
assign = false
review = false
"""
CHAIN = {
    "RequestType": "TaskChain",
    "RequestString": "Psi",
    "Campaign": "Summer",
    "TimePerEvent": 0.1,
    "TaskChain": 2,
    "Task1": {"TaskName": "Gen", "RequestNumEvents": 3000, "EventsPerJob": 1000, "PrepID": "a"},
    "Task2": {"TaskName": "Digi", "InputTask": "Gen", "PrepID": "b"},
}
ASSIGNMENT = {"RequestStatus": "assigned", "Team": "mc", "SiteWhitelist": ["T2_CH_CERN"]}
BEFORE_COMPLETED = [
    *("new", "assignment-approved", "assigned", "staging", "staged"),
    *("acquired", "running-open", "running-closed"),
]


@pytest.fixture(scope="module")
def _web():
    """One application for all tests, since its first call is the slow one."""
    return client()


@pytest.fixture
def web(_web):
    _web.app.state.database = Path("t.db").absolute()
    return _web


def declare(*statuses, more=""):
    """A request in each status, named after it."""
    entry = '[[requests]]\nname = "{0}"\nstate = "{0}"\nevents = 10\n'
    init(GRID + "".join(map(entry.format, statuses)) + more)


def result(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["result"]


def document(web, name):
    return result(web.get(f"{URL}/{name}"))[0][name]


def work():
    """A person becomes an actor at the first attempt."""
    return [line for line in contents() if not line.startswith('INSERT INTO "actor"')]


def refusal(send, *arguments, **options):
    before = work()
    reply = send(*arguments, **options)
    assert (reply.status_code, reply.headers["X-Error-HTTP"]) == (400, "400"), reply.text
    assert reply.headers["X-REST-Status"] == "1102"
    assert re.fullmatch("[0-9a-f]{32}", reply.headers["X-Error-ID"])
    assert re.fullmatch("[ -~]{1,200}", reply.headers["X-Error-Detail"])
    assert work() == before
    return reply.headers["X-Error-Detail"]


@pytest.mark.campaign
async def test_wmcores_own_client_creates_a_request_assigns_it_and_watches_it_complete(monkeypatch):
    wmcore = Path(sys.prefix, "wmcore")
    if not (wmcore / "installed").exists():
        lacks("WMCore's client is not installed; tests/run.sh sets up an environment for it")
    Path("empty.pem").touch()
    needs = {"X509_HOST_CERT": "empty.pem", "X509_HOST_KEY": "empty.pem", "WMCORE_CACHE_DIR": "."}
    monkeypatch.setattr(live_timer, "HEARTBEAT", 3600)  # so only the routes can wake the daemons
    patient = '[daemons.fts_monitor]\ntimeout = "3000d"\n[daemons.post_job]\ntimeout = "never"'
    daemons = [name for name in DAEMONS if name != "stalled_job_agent"]
    with mosquitto() as broker, serving("a.db") as url:
        async with running(Broker.parse(broker), text=GRID + patient, daemons=daemons):
            script = wmcore / "bin" / "python", Path(__file__).with_name("wmcore_client.py")
            command = *script, f"{url}/reqmgr2", json.dumps(CHAIN), json.dumps(ASSIGNMENT)
            options = {"env": os.environ | needs, "timeout": PATIENCE, "stdout": subprocess.PIPE}
            done = await asyncio.to_thread(subprocess.run, command, check=True, **options)

    seen = json.loads(done.stdout)
    name = seen["name"]
    assert seen["new"] == [name]
    assert seen["approved"] == seen["assigned"] == [{name: "OK"}]
    assert (seen["refusal"]["status"], seen["refusal"]["headers"]["X-REST-Status"]) == (400, "1102")
    completed = seen["completed"][name]
    statuses = [step["Status"] for step in completed["RequestTransition"]]
    assert statuses == [*BEFORE_COMPLETED, "completed"]
    assert (completed["SiteWhitelist"], completed["TotalEstimatedJobs"]) == (["T2_CH_CERN"], 3)


def test_a_created_request_is_the_one_that_submitting_its_file_makes(web):
    init(GRID)
    reply = web.post(URL, json=CHAIN | {"Requestor": "ops", "RequestName": "x", "Memroy": 1})
    ((key, name),) = result(reply)[0].items()
    assert key == "request"
    assert re.fullmatch(r"ops_Psi_\d{6}_\d{6}_\d{1,4}", name)
    assert "Memroy" in reply.json()["notices"][0]
    assert document(web, name).items() >= CHAIN.items()
    posted = ask("request", "show", name)

    Path("r.json").write_text(json.dumps(CHAIN | {"Requestor": "ops", "RequestName": name}))
    run("init", "s.toml", "--force")
    run("request", "submit", "r.json")
    assert ask("request", "show", name) == posted


def test_a_list_is_created_whole_or_not_at_all_under_names_of_its_own(web):
    init()
    assert "RequestPriority" in refusal(
        web.post, URL, json=[CHAIN, CHAIN | {"RequestPriority": -1}]
    )
    reply = web.post(URL, json=[CHAIN] * 3)
    assert len({each["request"] for each in result(reply)}) == 3
    assert "daemons.operator.assign = false" in reply.json()["notices"][-1]


def test_a_body_that_is_no_request_is_refused_with_the_reason(web):
    init()
    text = json.dumps(CHAIN)
    for body, reason in [
        (b"", "not valid JSON"),
        (b"\xff", "not UTF-8"),
        (b"[" * 100_000, "nested deeper"),
        (b"[1]", "expected a JSON object"),
        (b"[]", "expected a JSON object"),
        (text.replace("0.1", "NaN"), "not finite"),
        (text.replace('"Campaign"', '"RequestString"'), "a key twice"),
        (text.replace("Psi", "a&b"), "RequestString: takes"),
        (text.replace("Psi", "\\ud800\\n\u20ac" * 99), "RequestString"),
        (json.dumps({"createRequest": CHAIN}), "send only createRequest"),
        (json.dumps({"RequestType": "Resubmission", "OriginalRequestName": "x"}), "its original"),
    ]:
        assert reason in refusal(web.post, URL, content=body)
    assert result(web.post(URL, content=f"\ufeff{text}\r\n"))


def test_each_change_is_stamped_with_its_simulated_time_and_its_actor(web):
    declare("new")
    run("daemon", "reporter", "--once", "--advance", "1h")
    approval = {"RequestName": "new", "RequestStatus": "assignment-approved", "RequestPriority": 5}
    assert result(web.put(URL, json=approval)) == [{"new": "OK"}]
    result(web.put(f"{URL}/new", json=ASSIGNMENT | {"RequestPriority": 5}))
    run("daemon", "ms_transferor", "--once", "--advance", "2h")
    run("request", "priority", "new", 7)

    found = document(web, "new")
    assert found["RequestTransition"][1:] == [
        {"Status": "assignment-approved", "UpdateTime": HOUR, "DN": "person"},
        {"Status": "assigned", "UpdateTime": HOUR, "DN": "person"},
        {"Status": "staging", "UpdateTime": 3 * HOUR, "DN": "ms_transferor"},
    ]
    priorities = [(each["Priority"], each["UpdateTime"]) for each in found["PriorityTransition"]]
    assert priorities == [(8000, 0), (5, HOUR), (7, 3 * HOUR)]
    assert (found["InitialPriority"], found["RequestPriority"]) == (8000, 7)
    assert found["RequestDate"] == [1970, 1, 1, 0, 0, 0]


def test_each_status_takes_its_editable_fields_and_drops_the_rest(web):
    sites = {"RequestPriority", "SiteWhitelist", "SiteBlacklist"}
    editable = {
        **{status: {"RequestPriority"} for status in BEFORE_COMPLETED},
        **dict.fromkeys(("staging", "acquired", "running-open"), sites),
        "assignment-approved": sites | {"Team", "TrustSitelists", "SoftTimeout"},
        **{status: set() for status in ("failed", "completed", "aborted", "normal-archived")},
    }
    edits = {"RequestPriority": 1, "SiteWhitelist": ["T2_CH_CERN"], "SiteBlacklist": ["T1_US_FNAL"]}
    edits |= {"Team": "t1", "TrustSitelists": True, "SoftTimeout": 60, "Memory": 1}
    declare(*editable)
    reply = web.put(URL, json=[{"RequestName": status, **edits} for status in editable])
    assert result(reply) == [{status: "OK"} for status in editable]
    (found,) = result(web.get(URL, params={"name": list(editable)}))
    for status, keys in editable.items():
        assert {key for key in edits if found[status].get(key) == edits[key]} == keys, status
        (notice,) = (n for n in reply.json()["notices"] if n.startswith(f"{status}: dropped"))
        assert {key for key in edits if key not in notice} == keys


def test_an_assignment_needs_a_team_and_sites_and_replaces_what_was_there(web):
    declare("assignment-approved", more='site_blacklist = ["T2_CH_CERN"]\ntrust_sitelists = true')
    url = f"{URL}/assignment-approved"
    for change, reason in [
        ({"Team": ""}, "Team: is missing"),
        ({"Team": "Team-OVERRIDE-ME"}, "Team: is missing"),
        ({"Team": "x" * 501}, "1 to 500"),
        ({"SiteWhitelist": []}, "SiteWhitelist: is missing"),
        ({"SiteWhitelist": "T2_CH_CREN"}, "did you mean 'T2_CH_CERN'"),
        ({"SiteBlacklist": "T2_CH_CERN"}, "in both site lists"),
        ({"RequestPriority": 10**6}, "from 0 to 999,999"),
        ({"RequestPriority": None}, "is empty"),
        ({"Teem": "mc"}, "did you mean 'Team'"),
        ({"RequestStatus": "staged"}, "a person can make it assigned or rejected"),
        ({"RequestStatus": "assignment-approved"}, "only RequestPriority"),
    ]:
        assert reason in refusal(web.put, url, json=ASSIGNMENT | change)
    assert "no request 'other'" in refusal(web.put, f"{URL}/other", json=ASSIGNMENT)
    assert "RequestName: is missing" in refusal(web.put, URL, json=ASSIGNMENT)
    assert "not in the query" in refusal(web.put, f"{url}?Team=t1", json=ASSIGNMENT)
    assert "cannot be made assigned" in refusal(web.put, url, json=[ASSIGNMENT, ASSIGNMENT])

    reply = web.put(url, json=ASSIGNMENT | {"Team": "nobody", "Memory": 2000})
    assert [("no agent pulls" in n, "Memory" in n) for n in reply.json()["notices"]] == [
        (True, False),
        (False, True),
    ]
    expected = {"Team": "nobody", "Memory": 2000, "SiteBlacklist": [], "TrustSitelists": False}
    assert document(web, "assignment-approved").items() >= expected.items()


@pytest.mark.parametrize(("cascade", "left"), [(False, ["acdc", "acdc2"]), (True, [])])
def test_a_rejection_reaches_resubmissions_only_if_it_cascades(web, cascade, left):
    acdc = '[[requests]]\nname = "{}"\nresubmits = "{}"\n'.format
    declare("new", "completed", more=acdc("acdc", "completed") + acdc("acdc2", "acdc"))
    result(web.put(f"{URL}/completed", json={"RequestStatus": "rejected", "cascade": cascade}))
    assert result(web.get(f"{URL}?status=new&detail=false")) == ["new", *left]


def test_a_search_gives_the_requests_that_match_every_parameter(web):
    declare("new", "staged", "normal-archived", more='[[requests]]\nname = "a"\ncount = 2')
    name = result(web.post(URL, json=CHAIN))[0]["request"]
    for query, names in {
        "status=staged&status=normal-archived": ["staged", "normal-archived"],
        "status=ACTIVE": ["new", "staged", "a/1", "a/2", name],
        "status=new&name=staged&name=a/2": ["a/2"],
        "campaign=Summer&request_type=TaskChain&team=mc&requestor=user": [name],
        "prep_id=b&_nostale=true": [name],
        "status=negotiating": [],
        "name=other": [],
        "": [],
    }.items():
        assert result(web.get(f"{URL}?detail=False&{query}")) == names, query
    assert result(web.get(f"{URL}?name=other")) == []
    assert document(web, "a/2")["Task1"] == {"TaskName": "Task1", "RequestNumEvents": 100_000}
    masked = {"PrepID": ["a", "b"], "Campaign": "Summer", "Other": None}
    assert result(web.get(URL, params={"name": name, "mask": list(masked)})) == [{name: masked}]
    assert result(web.get(f"{URL}?status=staged&common_dict=1&mask=_id")) == [{"_id": "staged"}]
    assert "detail=false" in refusal(web.get, f"{URL}?status=normal-archived")
    assert "outputdataset: gridfleet has no such" in refusal(web.get, f"{URL}?outputdataset=x")
