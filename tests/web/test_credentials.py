"""Credentials in users' files stay out of reports, pages and comparisons."""

import json
from pathlib import Path

import pytest
from support.commands import ask, run, scenario_file
from support.html import visitor

from gridfleet.common.redaction import redact

JOB = """\
[main]
name = reco
num_inputs = 1
num_outputs = 0
on_error = mail -p hunter2
notify = hunter2
[exec-0]
exec = /bin/reco
args = --key hunter2
env = DB=hunter2
pin = hunter2
[input-0]
type = NFS
path = davs://me:hunter2@door.example/raw
name = a.daq?authz=hunter2
"""
REQUEST = {
    "RequestType": "TaskChain",
    "TaskChain": 1,
    "Task1": {"RequestNumEvents": 1},
    "ConfigCacheUrl": "https://me:hunter2@couch.example",
    "EnvVars": {"DB": "hunter2"},
    "Comments": "hunter2",
}
PLUGIN = """
from gridfleet.plugin import NEVER, Daemon, Settings, setting

class Keys(Settings):
    db_password: str = setting("hunter2", "")

class Idle(Daemon[Keys]):
    name = "idle"

    async def cycle(self):
        return NEVER
"""
SCENARIO = {
    "description": "Run with DB_PASSWORD=hunter2",
    "jobs": [{"file": "reco"}],
    "requests": [{"file": "r.json"}],
    "transfers": [{"name": "t"}],
    "faults": [{"kind": "poison", "target": "t", "error": "no https://se.example/f?authz=hunter2"}],
}


def test_no_page_report_or_comparison_shows_a_credential():
    Path("reco").write_text(JOB)
    Path("r.json").write_text(json.dumps(REQUEST))
    Path("p.py").write_text(PLUGIN)
    run("soak", scenario_file({"transfers": [{}]}), "--force")
    Path("t.db").rename("other.db")
    run("soak", scenario_file(SCENARIO), "--force", "--plugin", "p.py")
    run("report", "-o", "r.html")
    shown = {"report": Path("r.html").read_text()}
    shown["compare"] = run("compare", "other.db", "t.db", "--json", db=None).stdout
    pages = ("settings", "list?entity=transfer", "timeline?entity=transfer&id=t", "find?id=reco")
    shown |= {page: visitor()(page).html for page in pages}
    assert [name for name, text in shown.items() if "hunter2" in text] == []
    assert "door.example/raw/a.daq" in shown["report"]
    assert "se.example/f?(hidden)" in shown["timeline?entity=transfer&id=t"]
    assert ask("job", "show", "reco")["commands"]["exec-0 env"] == "DB=hunter2"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mqtt://me:a/b@c@host:1883/x", "mqtt://(hidden)@host:1883/x"),
        ("at https://abc@host/x?a=1&b=2 today", "at https://(hidden)@host/x?(hidden) today"),
        ("API_KEY='a b' run", "API_KEY=(hidden) run"),
        ("https://host:8443/store/me@cern", "https://host:8443/store/me@cern"),
        ("list?entity=job&state=DONE", "list?entity=job&state=DONE"),
    ],
)
def test_only_the_credentials_of_a_text_are_hidden(text, expected):
    assert redact(text) == expected
