"""/metrics, the MQTT topics, and brokers that ask who is calling."""

import json
import re
import shutil
import signal
import sqlite3
import subprocess
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import PATIENCE, ROOT, query
from support.commands import ask, init, refusal, run
from support.fleets import STAGE_OUT, Live, live_scenario, mosquitto, program
from support.servers import client, url_of

PASSWORD = "s3cr3t/with@odd:marks#"
VARIABLE = "GRIDFLEET_BROKER_PASSWORD"


def series(reply, name, *labels):
    assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    return {
        tuple(sample.labels[label] for label in labels): sample.value
        for family in text_string_to_metric_families(reply.text)
        for sample in family.samples
        if sample.name == f"gridfleet_{name}"
    }


def assert_agrees_with_the_database(reply):
    moves = Counter(query("t.db", "SELECT entity, coalesce(from_state, ''), to_state FROM history"))
    counted = series(reply, "transitions_total", "entity", "from_state", "to_state")
    assert +Counter(counted) == moves
    states = ask("status")["states"]
    present = {(entity, state): n for entity in states for state, n in states[entity].items()}
    assert {k: n for k, n in series(reply, "entities", "entity", "state").items() if n} == present


def test_every_scrape_agrees_with_history_as_it_grows_and_when_the_file_is_replaced():
    web = client()
    init(f'{STAGE_OUT}\n[[tasks]]\njobs = 3\nfailure_rate = 0.5\ndestination = "T2_US_MIT"')
    shutil.copy("t.db", "start.db")
    assert_agrees_with_the_database(reply := web.get("/metrics"))
    assert series(reply, "transitions_total", "from_state", "to_state")["COOLOFF", "RUNNING"] == 0
    run("soak", "--resume", "--until", "90m", status=4)
    assert_agrees_with_the_database(reply := web.get("/metrics"))
    assert (series(reply, "simulated_seconds"), series(reply, "speed")) == ({(): 5400}, {(): 0})
    shutil.copy("start.db", "t.db")
    run("soak", "--resume", "--without", "asynch_transfer", "--until", "9h", status=4)
    assert_agrees_with_the_database(web.get("/metrics"))


def test_a_row_that_is_set_aside_is_an_error_of_the_daemon_that_met_it():
    init('[[requests]]\nstate = "assigned"\ncount = 2')
    with closing(sqlite3.connect("t.db")) as db, db:
        db.execute("UPDATE request SET plan = '{}' WHERE id = 1")
    run("soak", "--resume", "--until", "1h", status=4)
    reply = client().get("/metrics")
    assert series(reply, "daemon_errors_total", "daemon") == {("ms_transferor",): 1}
    assert +Counter(series(reply, "set_aside", "entity")) == {("request",): 1}


@pytest.fixture
def guarded():
    """A Mosquitto that takes only TLS, and only `ops` with the password. Yields its port."""
    certify = [program("openssl", "openssl"), "req", "-x509", "-nodes", "-subj", "/CN=broker"]
    certify += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", "key.pem"]
    certify += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", "cert.pem"]
    enrol = [program("mosquitto_passwd", "mosquitto"), "-b", "-c", "users", "ops", PASSWORD]
    for command in (certify, enrol):
        subprocess.run(command, check=True, capture_output=True)
    settings = "password_file users\ncertfile cert.pem\nkeyfile key.pem"
    with mosquitto(settings=f"{settings}\nlog_type all") as url:
        yield url.rpartition(":")[2]


def test_a_broker_that_turns_us_away_or_is_not_trusted_is_explained(guarded, monkeypatch):
    def message(user="", host="127.0.0.1"):
        return refusal("up", "--broker", f"mqtts://{user}{host}:{guarded}", db=None)

    assert "SSL_CERT_FILE" in message(f"ops:{PASSWORD}@")
    monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
    assert "the name in its certificate" in message(f"ops:{PASSWORD}@", "localhost")
    assert "give a user" in message()
    assert f"set {VARIABLE}" in message("ops@")
    assert "check the user name and password" in (said := message("ops:s3cr3t@"))
    assert "s3cr3t" not in said
    assert not Path("runs").exists()


@pytest.mark.campaign
def test_a_fleet_on_a_guarded_broker_can_be_watched_and_gives_no_secret_away(guarded, monkeypatch):
    token = "s3cr3t-of-the-web-server"
    Path("token").write_text(token)
    monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
    work = '[[requests]]\nname = "work"\nstate = "assignment-approved"'
    scenario = live_scenario(work, ["ms_transferor"])
    options = "--db", "a.db", "--log-level", "debug", "--token-file", "token", "--keep-running"
    watch = [program("mosquitto_sub", "mosquitto-clients"), "-h", "127.0.0.1", "-p", guarded]
    watch += ["--cafile", "cert.pem", "-u", "ops", "-P", PASSWORD, "-i", "watcher"]
    watch += ["-v", "-t", "gridfleet/+/request/#", "-C", "3", "-W", str(PATIENCE)]
    broker = f"mqtts://ops:{PASSWORD}@127.0.0.1:{guarded}"
    with ExitStack() as stack:
        watcher = stack.enter_context(subprocess.Popen(watch, stdout=subprocess.PIPE, text=True))
        stack.callback(watcher.kill)
        fleet = stack.enter_context(Live("up", scenario, *options, "--broker", broker))
        web = httpx.Client(base_url=url_of(fleet), auth=("", token), timeout=PATIENCE)
        stack.enter_context(web)
        fleet.says("fleet is up")
        fleet.wait_for(lambda: "watcher 0 gridfleet" in Path("mosquitto.log").read_text(), "it")
        assignment = {"RequestStatus": "assigned", "Team": "mc", "SiteWhitelist": "T2_XX_Default"}
        web.put("/reqmgr2/data/request/work", json=assignment).raise_for_status()
        heard = dict(line.split(" ", 1) for line in watcher.stdout)

        unable = run("request", "priority", "work", 1, "--db", "a.db", "--json")
        assert (json.loads(unable.stdout)["priority"], VARIABLE in unable.stderr) == (1, True)

        fleet.wait_for(
            lambda: query(
                "a.db", "SELECT 1 FROM component WHERE name = 'ms_transferor' AND cycles"
            ),
            "a beat",
        )
        reply = web.get("/metrics")
        assert httpx.get(reply.url, timeout=PATIENCE).status_code == 401
        children = fleet.children()
        assert set(children) == {"grid", "ms_transferor", "web"}
        exposed = [str(child.cmdline()) for child in children.values()]
        exposed += [file.read_text("latin-1") for file in Path().glob("a.db*")]
        fleet.send(signal.SIGINT)
        fleet.ends(4)
    assert not [
        text for text in (*exposed, fleet.log, fleet.output, reply.text) if "s3cr3t" in text
    ]

    ((run_id,),) = series(reply, "run_info", "run")
    assert f"mqtts://ops@127.0.0.1:{guarded}, topics gridfleet/{run_id}/#" in fleet.log
    moves = query("a.db", "SELECT to_state, time FROM history WHERE from_state IS NOT NULL")
    moves.append(("edited", moves[0][1]))  # the assignment gives a team and sites
    assert {topic: json.loads(payload) for topic, payload in heard.items()} == {
        f"gridfleet/{run_id}/request/{status}": {"count": 1, "time": time} for status, time in moves
    }
    for name in ("up", "cycle_seconds_count", "cycle_seconds_sum"):
        assert series(reply, f"daemon_{name}", "daemon")["ms_transferor",] > 0
    assert series(reply, "speed") == {(): 720}

    page = (ROOT / "docs/guides/monitoring.md").read_text()
    assert [n for n in re.findall(r"# TYPE (\w+)", reply.text) if f"`{n}`" not in page] == []


def test_the_monitoring_page_lists_every_topic_that_is_not_a_state():
    source = "".join(file.read_text() for file in (ROOT / "src" / "gridfleet").rglob("*.py"))
    page = (ROOT / "docs/guides/monitoring.md").read_text()
    topics = set(re.findall(r'Signal\("(.+?)"\)', source))
    assert topics
    assert {topic for topic in topics if f"`{topic}`" not in page} == set()
