"""The unmodified diracx-client: as a user's program, and forwarding between two gridfleets."""

import json
import os
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError
from diracx.client.sync import SyncDiracClient
from diracx.core.preferences import get_diracx_preferences
from support import query, value
from support.commands import ask, init, refusal, run
from support.fleets import Live, closed_port, live_scenario, wait_for
from support.servers import client, serving

import gridfleet
from gridfleet.common.errors import BadInput

URL = "daemons.job_wrapper.diracx_url"
WRAPPER_SAID = """
    SELECT job, attempt, status, minor FROM diracx_log WHERE source = 'JobWrapper'
    ORDER BY job, attempt, step
"""


def second_gridfleet(jobs):
    """Its database is remote.db."""
    init(f"[[jobs]]\ncount = {jobs}\nexternal = true")
    return Path("t.db").rename("remote.db")


def all_sent():
    run("daemon", "job_wrapper", "--once")
    return value("t.db", "SELECT min(sent) FROM diracx_outbox")


def test_the_real_client_needs_only_diracx_url(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("DIRACX_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    init("[[jobs]]\ncount = 3\nexternal = true")
    running = {"2026-01-05 10:00:00.123456+00:00": {"Status": "Running", "Source": "JobWrapper"}}
    with serving() as url:
        monkeypatch.setenv("DIRACX_URL", url)
        get_diracx_preferences.cache_clear()
        with SyncDiracClient() as api:
            written = api.jobs.set_job_statuses({1: running}).success["1"]
            assert (written.status, written.start_exec_time.microsecond) == ("Running", 123456)
            with pytest.raises(ResourceNotFoundError):
                api.jobs.set_job_statuses({9: running})

            run("job", "kill", 1)
            (command,) = api.jobs.add_heartbeat({1: {"CPUConsumed": 3.5}, 2: {}})
            assert (command.job_id, command.command) == (1, "Kill")
            rescheduled = api.jobs.reschedule_jobs({"job_ids": [2]})
            assert rescheduled["success"]["2"]["RescheduleCounter"] == 1

            (first,) = api.jobs.search(parameters=["LoggingInfo"], per_page=1)
            assert [line["Status"] for line in first["LoggingInfo"]][-2:] == ["Running", "Killed"]
            with pytest.raises(HttpResponseError) as past_the_end:
                api.jobs.search(page=2)
            assert past_the_end.value.status_code == 416
            counts = {row["Status"]: row["count"] for row in api.jobs.summary(grouping=["Status"])}
            assert counts == {"Killed": 1, "Matched": 2}


@pytest.mark.campaign
def test_a_live_fleet_keeps_its_reports_in_order_through_an_outage():
    remote, port = second_gridfleet(6), closed_port()
    text = f"""
        speed = 36000
        bus.enabled = false
        [[jobs]]
        count = 6
        runtime = "10m"
        failure_rate = 0.3
        [grid.wrapper.failures]
        input_data = 0.4
        [daemons.job_wrapper]
        diracx_url = "http://127.0.0.1:{port}"
    """
    scenario = live_scenario(text, daemons=("submitd", "job_wrapper"))
    with Live("up", scenario, "--db", "local.db", "--json") as fleet:
        fleet.says("DiracX takes no reports")
        unended = "SELECT count(*) FROM job WHERE due IS NOT NULL"
        fleet.wait_for(lambda: value("local.db", unended) == 0, "the jobs to end meanwhile")
        with serving(remote, port):
            assert fleet.summary()["finished"]
    ends = "SELECT state, attempt FROM job ORDER BY id"
    assert query(remote, ends) == query("local.db", ends)
    assert len(set(query(remote, ends))) >= 3  # jobs succeeded, failed and were rescheduled
    assert query(remote, WRAPPER_SAID) == query("local.db", WRAPPER_SAID)


def test_a_forwarder_that_forgets_what_it_sent_changes_nothing_twice():
    remote = second_gridfleet(1)
    with serving(remote) as url:
        init(f"""
            [[jobs]]
            count = 2
            state = "SUBMITTED"
            [grid.wrapper.failures]
            input_data = 1
            [daemons.job_wrapper]
            diracx_url = "{url}"
        """)
        run("daemon", "job_wrapper", "--once", "--advance", "1d")
        wait_for(all_sent, "the reports")
        before = query(remote, "SELECT * FROM history")
        with closing(sqlite3.connect("t.db", isolation_level=None)) as db:
            assert db.execute("UPDATE diracx_outbox SET sent = 0").rowcount
        wait_for(all_sent, "the resends")
    assert query(remote, "SELECT * FROM history") == before
    assert client(remote).post("/api/jobs/search").json()[0]["RescheduleCounter"] == 1
    (notice,) = (text for text in ask("status")["notices"] if "refused" in text)
    assert "job number 2 (Not found)" in notice


@pytest.mark.parametrize("named", [False, True])
def test_a_foreign_job_spoils_no_other_and_a_token_goes_only_if_named(named, monkeypatch, tmp_path):
    """As the real server does, this one refuses a whole request that names another's job."""
    taken, tokens = set(), set()

    class Strict(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, {"token_endpoint": ""})

        def do_PATCH(self):
            jobs = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            tokens.add(self.headers["Authorization"])
            if "2" in jobs:
                return self.answer(403, {"detail": "Forbidden"})
            taken.update(jobs)
            return self.answer(200, {"success": {job: {} for job in jobs}, "failed": {}})

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    usual = tmp_path / ".cache/diracx/credentials.json"
    usual.parent.mkdir(parents=True)
    usual.write_text('{"access_token": "t", "refresh_token": null, "expires_on": 4000000000}')
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DIRACX_CREDENTIALS_PATH", str(usual) if named else "")
    with ThreadingHTTPServer(("127.0.0.1", 0), Strict) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        init(f'{URL} = "{url}"\n[[jobs]]\ncount = 3\nstate = "SUBMITTED"')
        run("daemon", "job_wrapper", "--once", "--advance", "1d")
        wait_for(all_sent, "the reports")
        server.shutdown()
    assert (taken, tokens) == ({"1", "3"}, {"Bearer t" if named else None})
    assert query("t.db", "SELECT DISTINCT job FROM diracx_outbox WHERE refusal NOT NULL") == [(2,)]


async def test_a_soak_refuses_to_pretend_that_it_sends():
    setting = f"{URL}=http://127.0.0.1:{closed_port()}"
    assert "a soak would send none" in refusal("soak", "--set", setting, "--db", "t.db")
    assert not Path("t.db").exists()
    async with gridfleet.load({}, overrides=dict([setting.split("=")])) as fleet:
        with pytest.raises(BadInput, match="diracx_url"):
            await fleet.soak()


@pytest.mark.parametrize("url", ["localhost:8000", "http://me:secret@127.0.0.1/"])
def test_an_address_is_http_and_holds_no_secret(url):
    message = refusal("init", "--set", f"{URL}={url}", db=None)
    assert "diracx_url" in message
    assert "secret" not in message
