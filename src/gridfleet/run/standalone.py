"""One daemon in a loop: alone on a database, or in a live fleet that was started without it."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import structlog

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.clock import Mode
from gridfleet.common.errors import BadInput
from gridfleet.common.live_timer import is_set_within
from gridfleet.common.logs import set_log_context
from gridfleet.common.mqtt import Broker
from gridfleet.common.units import NEVER
from gridfleet.daemons import SERVICES
from gridfleet.run import components
from gridfleet.run.clock_lease import RENEW_EVERY, ClockLease
from gridfleet.run.process import run_components
from gridfleet.run.subprocesses import stop_on_signal


async def run_daemon(
    run_db: RunDatabase, name: str, broker: Broker | None, speed: float | None
) -> None:
    set_log_context(name, lambda: run_db.clock_state.now())
    if speed:
        run_db.clock_state.require_stopped("set the speed")
    broker = await _choose_broker(run_db, broker)
    clock_state, stop = run_db.clock_state, asyncio.Event()
    if clock_state.owned and clock_state.mode == Mode.UP:
        names, until, companion = [name], NEVER, _follow_fleet(run_db, stop)
    else:  # the grid goes on, whichever daemons are running
        names = [*SERVICES, name]
        until = components.time_limit(
            run_db.scenario, None, clock_state.now(), has_run=run_db.has_run
        )
        companion = _run_clock(run_db, broker, speed, until, stop)
    with stop_on_signal(stop.set):
        task = asyncio.create_task(companion)
        task.add_done_callback(lambda _: stop.set())
        try:
            await run_components(run_db, names, broker, until, stop)
        finally:
            stop.set()
            await task
    structlog.get_logger().info("stopped")


async def _choose_broker(run_db: RunDatabase, named: Broker | None) -> Broker | None:
    """The live fleet's, if there is one. A fleet that is just starting will soon have one."""
    while (clock_state := run_db.clock_state).owned and not clock_state.broker:
        if clock_state.mode != Mode.UP or not run_db.scenario.bus.enabled:
            break
        await asyncio.sleep(RENEW_EVERY / 4)
    if not (clock_state.owned and clock_state.broker):
        return named
    if named and named.port != Broker.parse(clock_state.broker).port:  # a host has many names
        raise BadInput(f"this database's fleet listens at {clock_state.broker}; leave --broker out")
    return named or Broker.parse(clock_state.broker)


async def _follow_fleet(run_db: RunDatabase, stop: asyncio.Event) -> None:
    log, supervisor = structlog.get_logger(), run_db.clock_state.pid
    log.info("joined the fleet", supervisor=supervisor)
    while (clock_state := run_db.clock_state).pid == supervisor and clock_state.owner_lives:
        if await is_set_within(stop, RENEW_EVERY):
            return
    log.info("the fleet has stopped")


async def _run_clock(
    run_db: RunDatabase, broker: Broker | None, speed: float | None, until: int, stop: asyncio.Event
) -> None:
    """Run the clock whenever no other standalone daemon does."""
    log = structlog.get_logger()
    async with ClockLease.open(Path(run_db.file), until) as lease:
        try:
            while True:
                if run_db.clock_state.pid != os.getpid() and not run_db.clock_state.owned:
                    with suppress(BadInput):  # another was quicker
                        await lease.claim(Mode.DAEMON, run_db.left_out, speed or run_db.speed)
                        if broker:
                            await lease.announce(broker)
                        log.info("running the clock", speed=run_db.speed)
                if run_db.clock_state.pid == os.getpid():
                    await lease.renew()
                over = run_db.clock_state.now() >= until  # the last cycles get one more round
                if await is_set_within(stop, RENEW_EVERY) or run_db.moved:
                    return
                if over:
                    log.info("reached the scenario's `until`")
                    return
        finally:
            await lease.release()
