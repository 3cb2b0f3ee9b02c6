"""A broker's address, and what is said of one that cannot be used."""

import socket
from pathlib import Path

import pytest
from support import value
from support.commands import init, refusal
from support.fleets import closed_port

from gridfleet.common import mqtt
from gridfleet.common.errors import BadInput
from gridfleet.common.mqtt import Broker

PASSWORD_VARIABLE = "GRIDFLEET_BROKER_PASSWORD"


@pytest.mark.parametrize(
    ("url", "shown", "password"),
    [
        ("Host", "mqtt://host:1883", None),
        (" MQTTS://host/ ", "mqtts://host:8883", None),
        ("mqtt://me@[::1]:1", "mqtt://me@[::1]:1", "from the environment"),
        ("mqtts://me%40cern:a%2Fb@host", "mqtts://me%40cern@host:8883", "a/b"),
        ("mqtt://me@cern:12/a?b#c@d@host:2", "mqtt://me%40cern@host:2", "12/a?b#c@d"),
    ],
)
def test_a_brokers_password_is_no_part_of_its_text(monkeypatch, url, shown, password):
    monkeypatch.setenv(PASSWORD_VARIABLE, "from the environment")
    broker = Broker.parse(url)
    assert (str(broker), broker.password) == (shown, password)
    assert str(password) not in repr(broker) or password is None
    monkeypatch.setenv(PASSWORD_VARIABLE, broker.secrets[PASSWORD_VARIABLE])
    assert Broker.parse(shown) == broker


@pytest.mark.parametrize(
    "url", ["mqtt://me:s3cr3t", "ws://me:s3cr3t@h", "me:s3cr3t@h:x", "me:s3cr3t@"]
)
def test_a_malformed_broker_is_refused_without_being_quoted(url):
    with pytest.raises(BadInput) as refusal:
        Broker.parse(url)
    assert "s3cr3t" not in str(refusal.value)


@pytest.mark.parametrize("url", ["", "mqtt://", "mqtt://:b@c", "mqtt://a:0", "mqtt://a:70000"])
def test_a_broker_needs_a_host_and_a_real_port(url):
    with pytest.raises(BadInput, match="mqtt://HOST:PORT"):
        Broker.parse(url)


def test_an_unreachable_broker_is_named_before_any_database_is_made():
    url = f"mqtt://127.0.0.1:{closed_port()}"
    assert f"cannot reach the MQTT broker at {url}" in refusal("up", "--broker", url, db=None)
    assert not list(Path().iterdir())


def test_a_server_that_does_not_answer_is_no_broker(monkeypatch):
    init()
    monkeypatch.setattr(mqtt, "_TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"mqtt://127.0.0.1:{mute.getsockname()[1]}"
        said = refusal("daemon", "reporter", "--advance", "1h", "--broker", url)
    assert "cannot reach the MQTT broker" in said
    assert value("t.db", "SELECT seen FROM clock") == 0
