"""`gridfleet serve`, and the access checks on every request."""

import signal
import socket
from pathlib import Path

import httpx
import pytest
from support.commands import init, run
from support.fleets import Live
from support.servers import TOKEN, client, url_of

from gridfleet.web.auth import Access

SCHEMA = "/openapi.json"


@pytest.fixture(scope="module")
def local():
    return client("unused.db")


@pytest.fixture(scope="module")
def public():
    return client("unused.db", Access(on_loopback=False, token=TOKEN), "http://fleet.example")


def test_serve_answers_at_the_address_that_it_prints_until_ctrl_c():
    init()
    Path("token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    with Live("serve", "--db", "t.db", "--token-file", "token") as live:
        url = url_of(live) + SCHEMA
        assert url.startswith("http://127.0.0.1:")
        assert httpx.get(url, timeout=100).status_code == 401
        assert httpx.get(url, auth=("anyone", TOKEN), timeout=100).status_code == 200
        live.send(signal.SIGINT)
        live.ends()
        assert TOKEN not in live.log + live.output


@pytest.mark.parametrize("host", ["127.0.0.1", "LocalHost:8080", "[::1]:1", "127.0.0.2"])
def test_a_loopback_name_is_answered_on_any_port(local, host):
    assert local.get(SCHEMA, headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "127.0.0.1.other.example"},
        {"Host": "localhost@other.example"},
        {"Host": ""},
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:3000"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_a_foreign_host_or_origin_is_refused(local, headers):
    reply = local.get(SCHEMA, headers=headers)
    assert reply.status_code == 403
    assert f"foreign {next(iter(headers))}" in reply.text


@pytest.mark.parametrize(
    ("authorization", "status"),
    [
        (f"Bearer {TOKEN}", 200),
        (f"bearer {TOKEN}", 200),
        (f"Bearer {TOKEN}0", 401),
        (f"Basic {TOKEN}", 401),
        ("Basic ?", 401),
        ("Bearer", 401),
        ("", 401),
    ],
)
def test_beyond_loopback_only_the_token_is_let_in(public, authorization, status):
    assert public.get(SCHEMA, headers={"Authorization": authorization}).status_code == status


def test_a_token_does_not_let_another_sites_page_in(public):
    """A browser sends the password that it remembers with such a page's requests too."""
    headers = {"Origin": "https://other.example"}
    assert public.get(SCHEMA, auth=("me", TOKEN), headers=headers).status_code == 403


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_refused(local, chunked):
    for size, status in ((16_000_000, 405), (16_000_001, 413)):
        body = iter([b"x" * size]) if chunked else b"x" * size
        reply = local.post(SCHEMA, content=body)
        assert reply.status_code == status
    assert reply.json() == {"detail": "the body is larger than the limit of 16 MB"}


@pytest.mark.parametrize("command", ["serve", "up"])
def test_an_address_that_cannot_be_used_is_refused_before_anything_is_made(command, monkeypatch):
    if command == "serve":
        init()
    before = set(Path().iterdir())
    assert "needs a token" in run(command, "--host", "0.0.0.0", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in run(command, "--port", taken.getsockname()[1], status=2).stderr
    monkeypatch.setenv("GRIDFLEET_TOKEN", "hunter2")
    message = run(command, status=2).stderr
    assert "16 to 1,000" in message
    assert "hunter2" not in message
    assert set(Path().iterdir()) == before
