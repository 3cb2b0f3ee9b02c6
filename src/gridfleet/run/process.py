"""Runs live components. As a child of `up`: `python -m gridfleet.run.process NAME ...`."""

import asyncio
import json
import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack, closing
from pathlib import Path

import structlog

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.bus import Bus
from gridfleet.common.clock import SPEED_CHANGED, StoredClock
from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.live_timer import LiveTimer
from gridfleet.common.logs import Logging, set_log_context
from gridfleet.common.loop import serve
from gridfleet.common.mqtt import Broker, MqttBus
from gridfleet.common.session import Runtime
from gridfleet.common.store.connection import ThreadedConnection
from gridfleet.common.store.migrations import open_database
from gridfleet.common.store.schema import explaining
from gridfleet.common.terminal import protect_streams
from gridfleet.daemons import SERVICES
from gridfleet.run import components, diracx_forwarder
from gridfleet.run.subprocesses import FATAL_STATUS, leave_with_parent, stop_on_signal
from gridfleet.scenario.plugins import Plugin

GRID = "grid"
"""The one process in which `up` advances all the services."""


async def run_components(
    run_db: RunDatabase,
    names: Sequence[str],
    broker: Broker | None,
    until: int,
    stop: asyncio.Event,
) -> None:
    """Loop until `stop` is set. Without a broker, they poll at their intervals."""
    scenario, clock = run_db.scenario, StoredClock(until)
    bus = MqttBus(broker, run_db.run_id) if broker else Bus()
    async with AsyncExitStack() as stack:
        connection = await stack.enter_async_context(ThreadedConnection.open(Path(run_db.file)))
        runtime, loops = Runtime(connection, clock, bus), []
        factory = components.ComponentFactory(run_db, runtime)
        runtime.catch_up = factory.catch_up
        copies = [(name, False) for name in names]
        for name, twin in copies + [(name, True) for name in components.twins(scenario, names)]:
            interval, label = components.interval(scenario, name), components.label(name, twin=twin)
            timer = LiveTimer(label, interval, connection, polling=broker is None, until=until)
            bus.subscribe([SPEED_CHANGED], timer.look_at_clock)
            loops.append((await factory.make_for_fleet(name, timer, twin=twin), timer))
        if isinstance(bus, MqttBus):
            await stack.enter_async_context(bus.connected())
        await stack.enter_async_context(diracx_forwarder.beside(scenario, names, runtime, stop))
        tasks = [asyncio.create_task(serve(*loop)) for loop in loops]
        stopped = asyncio.create_task(stop.wait())
        await asyncio.wait([*tasks, stopped], return_when=asyncio.FIRST_COMPLETED)
        stopped.cancel()
        for _, timer in loops:
            timer.stop()
        await asyncio.gather(*tasks, return_exceptions=True)
        for task in tasks:
            task.result()


async def _supervised(name: str, path: str, until: int, plugins: tuple[Plugin, ...]) -> int:
    stop = asyncio.Event()
    with stop_on_signal(stop.set), closing(open_database(Path(path), write=True)) as db:
        run_db = RunDatabase(db, path, plugins)
        set_log_context(name, lambda: run_db.clock_state.now())
        broker = Broker.parse(url) if (url := run_db.clock_state.broker) else None
        names = list(SERVICES) if name == GRID else [name]
        try:
            with explaining(Path(path)):
                await run_components(run_db, names, broker, until, stop)
        except (BadInput, RunFailed):
            raise
        except Exception as failure:
            structlog.get_logger().critical("crashed", exc_info=True)
            print(f"{type(failure).__name__}: {failure}")
            return 1
    return 0


if __name__ == "__main__":
    leave_with_parent()
    protect_streams()
    _, child_name, db_path, limit, log_options, descriptor = sys.argv
    # Every child shares the file's position, so none may move it.
    pickled = os.pread(int(descriptor), os.fstat(int(descriptor)).st_size, 0)
    Logging(**json.loads(log_options)).install()
    try:
        sys.exit(asyncio.run(_supervised(child_name, db_path, int(limit), pickle.loads(pickled))))
    except (BadInput, RunFailed) as failure:
        print(failure)
        sys.exit(FATAL_STATUS)
