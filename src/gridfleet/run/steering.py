"""What a person changes in a run, live or stopped: settings, the speed and outages."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.clock import SPEED_CHANGED, StoredClock
from gridfleet.common.session import Runtime, Session
from gridfleet.common.store.transaction import Transaction
from gridfleet.core.actions import record_changes
from gridfleet.core.replanning import replan
from gridfleet.run import metadata
from gridfleet.run.step import PERSON
from gridfleet.scenario import changes, outages
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import errors_from


class Steered(NamedTuple):
    at: int
    values: Mapping[str, Any]
    """As they are recorded, by key."""
    before: Scenario
    after: Scenario


async def set_keys(run_db: RunDatabase, runtime: Runtime, values: Mapping[str, object]) -> Steered:
    """Set all of these keys now, or none."""
    async with _by_hand(runtime) as (session, tx):
        before = run_db.in_force().replace(speed=run_db.speed)
        values = {changes.as_declared(before, key): value for key, value in values.items()}
        with errors_from("set"):
            after = changes.check_change(before, values, tx.now, by_hand=True)
        if any(map(changes.is_grid_rate, values)):
            await replan(tx, session, _periods(run_db), after)
        await record_changes(tx, values)
        if changes.SPEED in values:
            await _change_speed(runtime, after.speed)
            tx.announce(SPEED_CHANGED)
    return Steered(tx.now, values, before, after)


async def start_outage(
    run_db: RunDatabase, runtime: Runtime, target: str, **keys: object
) -> Steered:
    """A key that is None is left out."""
    given = {key: value for key, value in keys.items() if value is not None}
    async with _by_hand(runtime) as (session, tx):
        fault = outages.start_of(run_db.in_force(), {"target": target, **given})
        return await _change_outages(tx, session, run_db, outages.START, fault)


async def end_outage(run_db: RunDatabase, runtime: Runtime, name: str) -> Steered:
    """End the windows that hold now, of the faults that have this target or this name."""
    async with _by_hand(runtime) as (session, tx):
        ended = outages.end_of(run_db.in_force(), name, tx.now)
        return await _change_outages(tx, session, run_db, outages.END, ended)


@asynccontextmanager
async def _by_hand(runtime: Runtime) -> AsyncIterator[tuple[Session, Transaction]]:
    session = await runtime.session(PERSON)
    async with session.transaction("set") as tx:
        yield session, tx


async def _change_outages(
    tx: Transaction, session: Session, run_db: RunDatabase, key: str, value: object
) -> Steered:
    before = run_db.in_force()
    after = outages.with_outage(before, key, value, tx.now)
    await replan(tx, session, _periods(run_db), after)
    await record_changes(tx, {key: value})
    return Steered(tx.now, {key: value}, before, after)


def _periods(run_db: RunDatabase) -> list[tuple[int, Scenario]]:
    return [(0, run_db.scenario), *((each.at, each.scenario) for each in run_db.changes)]


async def _change_speed(runtime: Runtime, speed: float) -> None:
    clock = StoredClock()
    await metadata.keep(runtime.connection, speed=speed)
    await clock.read(runtime.connection)
    await clock.change_speed(runtime.connection, speed)
