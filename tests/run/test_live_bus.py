"""Live components in this process, against a real Mosquitto: what wakes them, what they survive."""

import asyncio
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs
from support import soak, value
from support.fleets import STAGE_OUT, closed_port, mosquitto, running, until

from gridfleet.analysis.verdict import finished
from gridfleet.common import live_timer, mqtt
from gridfleet.common.bus import Signal
from gridfleet.common.errors import BadInput
from gridfleet.common.mqtt import Broker, MqttBus
from gridfleet.common.store.connection import ThreadedConnection


async def assert_ends_like_a_soak(run_db):
    await until(lambda: finished(run_db.db))
    count = "SELECT count(*) FROM history"
    assert value("a.db", count) == (await soak(STAGE_OUT)).summary.transitions


async def test_messages_and_due_times_carry_a_run_without_any_safety_poll(monkeypatch):
    monkeypatch.setattr(live_timer, "HEARTBEAT", 3600)
    with mosquitto() as url:
        async with running(Broker.parse(url)) as run_db:
            await assert_ends_like_a_soak(run_db)


async def test_the_safety_poll_carries_a_run_whose_broker_is_gone(monkeypatch):
    monkeypatch.setattr(live_timer, "HEARTBEAT", 0.1)
    async with running(Broker("127.0.0.1", closed_port())) as run_db:
        await assert_ends_like_a_soak(run_db)


async def test_a_cycle_that_cannot_get_the_write_lock_is_tried_again(monkeypatch, capsys):
    impatient = partial(ThreadedConnection.open, timeout=0.05)
    monkeypatch.setattr("gridfleet.run.process.ThreadedConnection", SimpleNamespace(open=impatient))
    async with running(None, speed=3600) as run_db:
        with closing(sqlite3.connect("a.db", timeout=0)) as intruder:

            def locks():
                try:
                    return intruder.execute("BEGIN IMMEDIATE")
                except sqlite3.OperationalError:
                    return None

            await until(locks)
            await until(lambda: "cycle failed; trying again" in capsys.readouterr().err)
        await assert_ends_like_a_soak(run_db)
    assert value("a.db", "SELECT total(errors) FROM component") >= 1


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


@asynccontextmanager
async def faulty_broker(*, answers):
    """It never answers, or else it accepts a connection and refuses its subscription."""
    seen = SimpleNamespace(opened=0, closed=0, data=b"")

    async def serve(reader, writer):
        seen.opened += 1
        with closing(writer):
            while packet := await reader.read(4096):
                seen.data += packet
                if answers and packet[0] == 0x10:  # CONNECT
                    writer.write(b"\x20\x02\x00\x00")
                elif answers and packet[0] == 0x82:  # SUBSCRIBE
                    writer.write(b"\x90\x03" + packet[2:4] + b"\x80")
        seen.closed += 1

    with closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as server:
        yield Broker(*server.sockets[0].getsockname()), seen


async def test_a_bus_leaves_no_socket_open_to_a_broker_that_does_not_answer(monkeypatch):
    monkeypatch.setattr(mqtt, "_TIMEOUT", 0.1)
    monkeypatch.setattr(mqtt, "_RECONNECT_PAUSE", 0)
    async with faulty_broker(answers=False) as (broker, seen):
        async with MqttBus(broker, "a").connected():
            await until(lambda: seen.opened >= 4)
            assert seen.closed >= 2
        await until(lambda: seen.closed == seen.opened)


async def test_a_refused_subscription_is_reported_and_the_bus_still_publishes():
    async with faulty_broker(answers=True) as (broker, seen):
        with pytest.raises(BadInput, match="refused a subscription"):
            await broker.check()
        bus = MqttBus(broker, "a")
        bus.subscribe([Signal("in")], lambda: None)
        with capture_logs() as logs:
            async with bus.connected():
                bus.publish({"out": 1}, 0)
                await until(lambda: b"gridfleet/a/out" in seen.data)
    assert sum("refused a subscription" in line["event"] for line in logs) == 1
