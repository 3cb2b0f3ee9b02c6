"""Single steps on a database: move its clock, cycle one daemon, or act as a person."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from gridfleet.analysis import history
from gridfleet.analysis.history import Transition
from gridfleet.analysis.record import Record
from gridfleet.common.bus import Bus
from gridfleet.common.clock import Mode, StoredClock
from gridfleet.common.logs import speak_as
from gridfleet.common.mqtt import Broker, MqttBus
from gridfleet.common.session import Runtime
from gridfleet.common.store.connection import Connection, ThreadedConnection
from gridfleet.daemons.model import transfers
from gridfleet.daemons.registry import DAEMONS, SERVICES
from gridfleet.run import members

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


async def cycle_once(record: Record, runtime: Runtime, name: str) -> Cycle:
    name = members.known_name(name, [*DAEMONS, *SERVICES])
    before = history.length(record.db)
    member = await members.make(runtime, record.scenario, name)
    speak_as(name, lambda: member.session.now)
    await member.cycle()
    moves = [row for row in history.transitions(record.db, after=before) if row.actor == name]
    told = member.session.announced
    return Cycle(
        moves,
        {what: told[signal.topic] for signal, what in _DROPBOXES.items() if told[signal.topic]},
    )


@asynccontextmanager
async def attach(record: Record) -> AsyncIterator[Runtime]:
    """Work on a database from outside its fleet. If the fleet is live, commits wake it."""
    dial = record.dial
    if dial.mode == Mode.SOAK:
        dial.require_stopped("change this database")
    async with AsyncExitStack() as stack:
        bus = Bus()
        if dial.owned and dial.broker:
            bus = MqttBus(Broker.parse(dial.broker), record.run_id)
            await stack.enter_async_context(bus.connected())
        connection = await stack.enter_async_context(ThreadedConnection.open(Path(record.file)))
        yield Runtime(connection, StoredClock(), bus, strict=True)
