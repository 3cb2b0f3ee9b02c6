"""Live members in this process. As a child of `up`: `python -m gridfleet.run.process NAME ...`."""

import asyncio
import json
import sqlite3
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack, closing
from pathlib import Path

import structlog

from gridfleet.analysis.record import Record
from gridfleet.common.bus import Bus
from gridfleet.common.clock import StoredClock
from gridfleet.common.live import LiveAlarm
from gridfleet.common.logs import Logging, speak_as
from gridfleet.common.loop import serve
from gridfleet.common.mqtt import Broker, MqttBus
from gridfleet.common.session import Runtime
from gridfleet.common.store.connection import ThreadedConnection
from gridfleet.common.store.schema import open_database
from gridfleet.daemons.registry import SERVICES
from gridfleet.run import members
from gridfleet.run.orphan import leave_with_parent
from gridfleet.run.signals import stop_on_signal

GRID = "grid"
"""The one process in which `up` advances all the services."""


async def run_members(
    record: Record, names: Sequence[str], broker: Broker | None, until: int, stop: asyncio.Event
) -> None:
    """Loop until `stop` is set. Without a broker, members poll at their intervals."""
    scenario, clock = record.scenario, StoredClock()
    bus = MqttBus(broker, record.run_id) if broker else Bus()
    speak_as(names[-1] if len(names) < len(SERVICES) else GRID, lambda: clock.dial.now())
    async with AsyncExitStack() as stack:
        connection = await stack.enter_async_context(ThreadedConnection.open(Path(record.file)))
        runtime, loops = Runtime(connection, clock, bus), []
        for name in names:
            member = await members.make(runtime, scenario, name)
            interval = members.interval(scenario, name)
            alarm = LiveAlarm(name, interval, connection, polling=broker is None, until=until)
            bus.subscribe(member.listens, alarm.wake)
            loops.append((member, alarm))
        if isinstance(bus, MqttBus):
            await stack.enter_async_context(bus.connected())
        tasks = [asyncio.create_task(serve(*loop)) for loop in loops]
        stopped = asyncio.create_task(stop.wait())
        await asyncio.wait([*tasks, stopped], return_when=asyncio.FIRST_COMPLETED)
        stopped.cancel()
        for _, alarm in loops:
            alarm.stop()
        await asyncio.wait(tasks)
        for task in tasks:
            task.result()


async def _supervised(name: str, path: str, until: int) -> None:
    stop = asyncio.Event()
    with stop_on_signal(stop.set), closing(open_database(Path(path))) as db:
        record = Record(db, path)
        broker = Broker.parse(url) if (url := record.dial.broker) else None
        await run_members(record, list(SERVICES) if name == GRID else [name], broker, until, stop)


if __name__ == "__main__":
    leave_with_parent()
    _, member_name, db_path, limit, log_options = sys.argv
    Logging(**json.loads(log_options)).install()
    speak_as(member_name, lambda: 0)
    try:
        asyncio.run(_supervised(member_name, db_path, int(limit)))
    except Exception as failure:
        trace = not isinstance(failure, sqlite3.OperationalError)
        structlog.get_logger().critical(f"died: {failure}", exc_info=trace)
        sys.exit(1)
