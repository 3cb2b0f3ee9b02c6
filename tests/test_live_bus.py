"""Live members in this process, against a real Mosquitto: what wakes them, what they survive."""

import sqlite3
from contextlib import AsyncExitStack, closing
from functools import partial
from types import SimpleNamespace

from fleets import STAGE_OUT, closed_port, mosquitto, running, until, value
from support import soak

from gridfleet.analysis.finish import finished
from gridfleet.common import live
from gridfleet.common.bus import Signal
from gridfleet.common.mqtt import Broker, MqttBus
from gridfleet.common.store.connection import ThreadedConnection


async def assert_ends_like_a_soak(record):
    await until(lambda: finished(record.db))
    count = "SELECT count(*) FROM history"
    assert value("a.db", count) == (await soak(STAGE_OUT)).summary.transitions


async def test_messages_and_due_times_carry_a_run_without_any_safety_poll(monkeypatch):
    monkeypatch.setattr(live, "HEARTBEAT", 3600)
    with mosquitto() as url:
        async with running(Broker.parse(url)) as record:
            await assert_ends_like_a_soak(record)


async def test_the_safety_poll_carries_a_run_whose_broker_is_gone(monkeypatch):
    monkeypatch.setattr(live, "HEARTBEAT", 0.1)
    async with running(Broker("127.0.0.1", closed_port())) as record:
        await assert_ends_like_a_soak(record)


async def test_a_cycle_that_cannot_get_the_write_lock_is_tried_again(monkeypatch, capsys):
    impatient = partial(ThreadedConnection.open, patience=0.05)
    monkeypatch.setattr("gridfleet.run.process.ThreadedConnection", SimpleNamespace(open=impatient))
    async with running(None, speed=3600) as record:
        with closing(sqlite3.connect("a.db", timeout=0)) as intruder:

            def locks():
                try:
                    return intruder.execute("BEGIN IMMEDIATE")
                except sqlite3.OperationalError:
                    return None

            await until(locks)
            await until(lambda: "cycle failed; trying again" in capsys.readouterr().err)
        await assert_ends_like_a_soak(record)
    assert value("a.db", "SELECT total(errors) FROM member") >= 1


async def test_a_bus_hears_only_its_own_run_and_reconnects_by_itself():
    port, heard = closed_port(), []
    broker = Broker("127.0.0.1", port)
    listener, own, other = MqttBus(broker, "a"), MqttBus(broker, "a"), MqttBus(broker, "b")
    for topic in ("own", "other"):
        listener.subscribe([Signal(topic)], partial(heard.append, topic))

    async def exchange():
        await until(lambda: "other" in heard)  # connecting wakes every listener once
        for _ in range(3):
            heard.clear()

            def arrives():
                other.publish({"other": 1}, 0)
                own.publish({"own": 1}, 0)
                return heard

            await until(arrives)
            assert set(heard) == {"own"}
        heard.clear()

    async with AsyncExitStack() as stack:
        with mosquitto(port):
            for bus in (listener, own, other):
                await stack.enter_async_context(bus.connected())
            await exchange()
        with mosquitto(port):
            await exchange()
