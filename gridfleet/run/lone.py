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
from gridfleet.common.units import NEVER
from gridfleet.daemons.registry import SERVICES
from gridfleet.run import members
from gridfleet.run.keeper import RENEW_EVERY, Keeper
from gridfleet.run.process import run_members
from gridfleet.run.signals import stop_on_signal


async def run_daemon(record: Record, name: str, broker: Broker | None, speed: float | None) -> None:
    speak_as(name, lambda: record.dial.now())
    if speed:
        record.dial.require_stopped("set the speed")
    broker = await _choose_broker(record, broker)
    dial, stop = record.dial, asyncio.Event()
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
    structlog.get_logger().info("stopped")


async def _choose_broker(record: Record, named: Broker | None) -> Broker | None:
    """The live fleet's, if there is one. A fleet that is just starting will soon have one."""
    while (dial := record.dial).owned and not dial.broker:
        if dial.mode != Mode.UP or not record.scenario.bus.enabled:
            break
        await asyncio.sleep(RENEW_EVERY / 4)
    if not (dial.owned and dial.broker):
        return named
    if named and named.port != Broker.parse(dial.broker).port:  # a host has many names
        raise BadInput(f"this database's fleet listens at {dial.broker}; leave --broker out")
    return named or Broker.parse(dial.broker)


async def _follow_fleet(record: Record, stop: asyncio.Event) -> None:
    log, supervisor = structlog.get_logger(), record.dial.pid
    log.info("joined the fleet", supervisor=supervisor)
    while (dial := record.dial).pid == supervisor and dial.owner_lives:
        if await _stopped_soon(stop):
            return
    log.info("the fleet has stopped")


async def _keep_clock(
    record: Record, broker: Broker | None, speed: float, until: int, stop: asyncio.Event
) -> None:
    """Run the clock whenever no other lone daemon does."""
    log = structlog.get_logger()
    async with Keeper.open(Path(record.file), until) as keeper:
        try:
            while True:
                if record.dial.pid != os.getpid() and not record.dial.owned:
                    with suppress(BadInput):  # another was quicker
                        await keeper.claim(Mode.DAEMON)
                        if broker:
                            await keeper.announce(broker)
                        log.info("running the clock", speed=speed)
                if record.dial.pid == os.getpid():
                    await keeper.renew(speed)
                over = record.dial.now() >= until  # the last cycles get one more round
                if await _stopped_soon(stop) or record.moved:
                    return
                if over:
                    log.info("reached the scenario's `until`")
                    return
        finally:
            await keeper.release()


async def _stopped_soon(stop: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), RENEW_EVERY)
    return stop.is_set()
