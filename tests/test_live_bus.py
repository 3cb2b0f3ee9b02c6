"""Live members in this process, against a real Mosquitto: what wakes them, what they survive."""

import asyncio
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from fleets import ASO, PATIENCE, STAGE_OUT, closed_port, mosquitto, value
from support import scenario, soak

import gridfleet
from gridfleet.analysis.leftovers import finished
from gridfleet.common import clock, live
from gridfleet.common.bus import Signal
from gridfleet.common.clock import Mode
from gridfleet.common.mqtt import Broker, MqttBus
from gridfleet.common.store.connection import ThreadedConnection
from gridfleet.common.units import NEVER
from gridfleet.daemons.registry import SERVICES
from gridfleet.run.database import open_record
from gridfleet.run.keeper import Keeper
from gridfleet.run.process import run_members


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.02)


@asynccontextmanager
async def running(broker, speed=14400):
    async with gridfleet.load(scenario(STAGE_OUT), db="a.db"):
        pass
    stop = asyncio.Event()
    with open_record(Path("a.db")) as record:
        async with Keeper.open(Path("a.db"), NEVER) as keeper, asyncio.TaskGroup() as tasks:
            await keeper.claim(Mode.UP)
            tasks.create_task(run_members(record, [*SERVICES, *ASO], broker, NEVER, stop))
            await until(lambda: value("a.db", "SELECT count(*) FROM member"))
            await keeper.renew(speed)
            yield record
            stop.set()


async def assert_ends_like_a_soak(record):
    await until(lambda: finished(record.db))
    count = "SELECT count(*) FROM history"
    assert value("a.db", count) == (await soak(STAGE_OUT)).summary.transitions


@pytest.fixture(autouse=True)
def _lease_needs_no_renewal(monkeypatch):
    monkeypatch.setattr(clock, "LEASE", 3600)
    monkeypatch.setattr(clock, "COAST", 3600)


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
