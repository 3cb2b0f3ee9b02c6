"""Single steps on a database: move its clock, cycle one daemon, or act as a person."""

from collections.abc import AsyncIterator, Mapping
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
from gridfleet.daemons.model import actions, transfers
from gridfleet.daemons.model.actions import Action
from gridfleet.daemons.registry import SERVICES
from gridfleet.daemons.scenario import Scenario
from gridfleet.run import members
from gridfleet.scenario.changes import check_change
from gridfleet.scenario.tables import blaming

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
    name = members.known_name(name, [*record.scenario.daemon_names, *SERVICES])
    before = history.length(record.db)
    member = await members.Roster(record, runtime).make(name)
    speak_as(name, lambda: member.session.now)
    await member.cycle()
    moves = [row for row in history.transitions(record.db, after=before) if row.actor == name]
    told = member.session.announced
    return Cycle(
        moves,
        {what: told[signal.topic] for signal, what in _DROPBOXES.items() if told[signal.topic]},
    )


async def change_settings(
    record: Record, values: Mapping[str, object]
) -> tuple[int, Scenario, Scenario]:
    """Set all of these keys now, or none. Returns the time, and the scenario before and after."""
    async with attach(record) as runtime:
        session = await runtime.session(PERSON)
        async with session.transaction("set") as tx:
            before = record.in_force()
            with blaming("set"):
                after = check_change(before, values, tx.now)
            await actions.perform(tx, Action(set=dict(values)))
    return tx.now, before, after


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
