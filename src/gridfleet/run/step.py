"""Single steps on a database: move its clock, or cycle one daemon."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from gridfleet.analysis import history
from gridfleet.analysis.history import Transition
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.bus import Bus
from gridfleet.common.clock import Mode, StoredClock
from gridfleet.common.logs import set_log_context
from gridfleet.common.mqtt import Broker, MqttBus
from gridfleet.common.session import Runtime
from gridfleet.common.store.connection import Connection, ThreadedConnection
from gridfleet.core import transfers
from gridfleet.daemons import SERVICES
from gridfleet.run import components
from gridfleet.run.plugin_changes import record_joining, require_plugins

PERSON = "person"
"""The actor in history of what is done from the command line."""

_DROPBOXES = {
    transfers.HANDED_OVER: "files submitted to FTS",
    transfers.RESULTS: "results put in the output dropbox",
}


class Cycle(NamedTuple):
    transitions: list[Transition]
    handed_on: dict[str, int]
    """What it did that leaves no row in history."""


async def advance(connection: Connection, duration: int) -> None:
    clock = StoredClock()
    async with connection.transaction():
        await clock.read(connection)
        await clock.advance(connection, duration)


async def cycle_once(run_db: RunDatabase, runtime: Runtime, name: str) -> Cycle:
    name = components.known_name(name, [*run_db.scenario.daemon_names, *SERVICES])
    require_plugins(run_db, [name])
    await record_joining(runtime, run_db)
    before = history.length(run_db.db)
    component = await components.ComponentFactory(run_db, runtime).make(name)
    set_log_context(name, lambda: component.session.now)
    await component.cycle()
    moves = [row for row in history.transitions(run_db.db, after=before) if row.actor == name]
    announced = component.session.announced
    return Cycle(
        moves,
        {
            what: announced[signal.topic]
            for signal, what in _DROPBOXES.items()
            if announced[signal.topic]
        },
    )


@asynccontextmanager
async def attach(run_db: RunDatabase) -> AsyncIterator[Runtime]:
    """Work on a database from outside its fleet. If the fleet is live, commits wake it."""
    clock_state = run_db.clock_state
    if clock_state.mode == Mode.SOAK:
        clock_state.require_stopped("change this database")
    async with AsyncExitStack() as stack:
        bus = Bus()
        if clock_state.owned and clock_state.broker:
            bus = MqttBus(Broker.parse(clock_state.broker), run_db.run_id)
            await stack.enter_async_context(bus.connected())
        connection = await stack.enter_async_context(ThreadedConnection.open(Path(run_db.file)))
        yield Runtime(connection, StoredClock(), bus, strict=True)
