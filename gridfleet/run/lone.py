"""One daemon in a loop: alone on a database, or as the missing member of a live fleet."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import structlog

from gridfleet.analysis.record import Record
from gridfleet.common.clock import Mode
from gridfleet.common.errors import BadInput
from gridfleet.common.logs import speak_as
from gridfleet.common.mqtt import Broker
from gridfleet.common.store.connection import ThreadedConnection
from gridfleet.common.units import NEVER
from gridfleet.daemons.registry import SERVICES
from gridfleet.run import members
from gridfleet.run.keeper import RENEW_EVERY, Keeper
from gridfleet.run.process import run_members
from gridfleet.run.signals import stop_on_signal


async def run_daemon(record: Record, name: str, broker: Broker | None, speed: float | None) -> None:
    dial = record.dial
    speak_as(name, lambda: record.dial.now())
    if dial.owned and speed:
        dial.require_stopped("set the speed")
    if not broker and dial.owned and dial.broker:
        broker = Broker.parse(dial.broker)
    stop = asyncio.Event()
    if dial.owned and dial.mode == Mode.UP:
        names, until, companion = [name], NEVER, _follow_fleet(record, stop)
    else:  # the grid goes on, whichever daemons are running
        names, until = [*SERVICES, name], members.time_limit(record.scenario, None, dial.now())
        companion = _keep_clock(record, broker, speed or record.scenario.speed, until, stop)
    with stop_on_signal(stop.set):
        task = asyncio.create_task(companion)
        task.add_done_callback(lambda _: stop.set())
        try:
            await run_members(record, names, broker, until, stop)
        finally:
            stop.set()
            await task


async def _follow_fleet(record: Record, stop: asyncio.Event) -> None:
    log = structlog.get_logger()
    log.info("joined the fleet", supervisor=record.dial.pid)
    while record.dial.owner_lives:
        if await _stopped_soon(stop):
            return
    log.info("the fleet has stopped")


async def _keep_clock(
    record: Record, broker: Broker | None, speed: float, until: int, stop: asyncio.Event
) -> None:
    """Run the clock whenever no other lone daemon does."""
    async with ThreadedConnection.open(Path(record.file)) as connection:
        keeper = Keeper(connection, until)
        try:
            while record.dial.now() < until:
                if record.dial.pid != os.getpid() and not record.dial.owned:
                    with suppress(BadInput):  # another was quicker
                        await keeper.claim(Mode.DAEMON, broker)
                        structlog.get_logger().info("running the clock", speed=speed)
                if record.dial.pid == os.getpid():
                    await keeper.renew(speed)
                if await _stopped_soon(stop):
                    return
        finally:
            await keeper.release()


async def _stopped_soon(stop: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), RENEW_EVERY)
    return stop.is_set()
