"""Other users of the machine can neither read nor change a run."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
from support.commands import init
from support.fleets import program
from support.servers import TOKEN, serving
from support.sweeps import COOLOFF, ONE_FILE, swept

from gridfleet.common.errors import BadInput
from gridfleet.common.mqtt import EMBEDDED_PASSWORD, Broker, EmbeddedBroker
from gridfleet.run import peer
from gridfleet.run.database import open_run

OTHER_UID = 54321

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who connects")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start another user's process")


@pytest.fixture(params=["127.0.0.1", "127.0.0.2", "::1"])
def host(request):
    try:
        listening(request.param).close()
    except OSError:
        pytest.skip(f"this machine has no {request.param}")
    return request.param


def listening(host, port=0):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


def run_as(uid, *command):
    return subprocess.run(command, user=uid, cwd="/", env={}, capture_output=True, text=True)


def curl(url, *options, uid=None):
    """The status and the body."""
    reply = run_as(uid, program("curl", "curl"), "-qsg", "-w", "%{http_code}", *options, url).stdout
    return int(reply[-3:]), reply[:-3]


@contextmanager
def embedded_broker(password=""):
    command = [sys.executable, "-m", "gridfleet.run.broker", "0"]
    env, pipe = os.environ | {EMBEDDED_PASSWORD: password}, subprocess.PIPE
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe) as process:
        port = int(process.stdout.readline())
        sockets = psutil.Process(process.pid).net_connections()
        assert [each.laddr for each in sockets] == [("127.0.0.1", port)]
        yield port
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0


@on_linux
@as_root
def test_the_server_answers_its_own_user_and_no_other(host):
    init()
    with serving(host=host) as url:
        assert curl(f"{url}/metrics")[0] == 200
        for path, options in (("/metrics", ()), ("/reqmgr2/data/request", ("--data", "{}"))):
            status, body = curl(url + path, *options, uid=OTHER_UID)
            assert status == 403
            assert "only the user who started it" in body


@as_root
def test_a_token_lets_another_user_in(monkeypatch):
    monkeypatch.setenv("GRIDFLEET_TOKEN", TOKEN)
    with serving() as url:
        assert curl(f"{url}/openapi.json", uid=OTHER_UID)[0] == 401
        assert curl(f"{url}/openapi.json", "--user", f"me:{TOKEN}", uid=OTHER_UID)[0] == 200


@on_linux
@as_root
def test_the_embedded_broker_admits_its_own_user_and_no_other():
    with embedded_broker() as port:
        subscribe = [program("mosquitto_sub", "mosquitto-clients"), "-h", "127.0.0.1"]
        subscribe += ["-p", str(port), "-t", "gridfleet/#", "-E"]
        refused = run_as(OTHER_UID, *subscribe)
        assert refused.returncode != 0
        assert "not authori" in refused.stderr.lower()
        assert run_as(None, *subscribe).returncode == 0
        silent = f"od -An -tx1 </dev/tcp/127.0.0.1/{port}"  # as a slow client is at first
        assert run_as(OTHER_UID, "/bin/bash", "-c", silent).stdout.split() == [
            "20",
            "02",
            "00",
            "05",
        ]


@on_linux
def test_a_connection_is_ours_only_while_a_process_of_our_user_holds_it(host, monkeypatch):
    with listening(host) as server, socket.create_connection(server.getsockname()[:2]) as client:
        ends = client.getsockname()[:2], client.getpeername()[:2]
        client.shutdown(socket.SHUT_WR)  # as netcat does, and still waits for the answer
        assert peer.is_own_user(*ends)
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: OTHER_UID)
            assert not peer.is_own_user(*ends)
        client.close()
        assert not peer.is_own_user(*ends)
        monkeypatch.setattr(os, "geteuid", lambda: 0)  # which a closed socket's uid may read as
        assert not peer.is_own_user(*ends)


@on_linux
def test_our_listener_on_the_port_of_a_client_that_has_gone_does_not_vouch_for_it(host):
    with listening(host) as server, listening(host) as unrelated:
        assert not peer.is_own_user(unrelated.getsockname()[:2], server.getsockname()[:2])


def test_where_users_cannot_be_told_apart_the_address_has_a_new_token(monkeypatch):
    monkeypatch.setattr(peer, "_owner", lambda *_: None)
    with serving() as url, serving() as another:
        address = httpx.URL(url).join("/openapi.json")
        assert address.password != httpx.URL(another).password
        assert httpx.get(address, timeout=100).status_code == 200
        assert httpx.get(address.copy_with(userinfo=b""), timeout=100).status_code == 401


async def test_an_embedded_broker_with_a_password_admits_only_those_who_have_its_address():
    with embedded_broker(TOKEN) as port:
        await Broker.parse(str(EmbeddedBroker("127.0.0.1", port, password=TOKEN))).check()
        for login in ("", "gridfleet:wrong@"):
            with pytest.raises(BadInput, match="Not authorized"):
                await Broker.parse(f"mqtt://{login}127.0.0.1:{port}").check()


def test_only_their_owner_can_read_the_databases_whatever_the_umask():
    before = os.umask(0)
    try:
        init(ONE_FILE)
        sweep = ("s.toml", "--vary", f"{COOLOFF}=9h", "--seeds", 1)
        swept(*sweep)
        swept(*sweep, "--db", "sweep.db")
        with open_run(Path("t.db")):
            modes = {str(path): path.stat().st_mode & 0o777 for path in Path().rglob("*.db*")}
    finally:
        os.umask(before)
    assert {"t.db", "t.db-wal", "t.db-shm", "sweep.db"} < set(modes)
    assert set(modes.values()) == {0o600}
