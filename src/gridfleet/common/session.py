"""One actor's way into the store: transactions that read the clock and announce their commits."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from sqlite3 import Row
from typing import Any

from gridfleet.common.bus import Bus
from gridfleet.common.clock import Clock
from gridfleet.common.states import State
from gridfleet.common.store.connection import Connection
from gridfleet.common.store.transaction import Transaction, bind
from gridfleet.common.units import NEVER

Hook = Callable[[str, str], Awaitable[None]]
"""Called with the actor and the point, before every transaction and after every service call.

It may sleep, which pauses the cycle there, or raise, which crashes it there.
"""


@dataclass
class Runtime:
    """What the actors of one process share. No daemon can tell a live one from a soak's."""

    connection: Connection
    clock: Clock
    bus: Bus
    hook: Hook | None = None
    strict: bool = False
    """Let a bad row's error through, instead of setting the row aside."""
    catch_up: Callable[[], None] | None = None
    """Takes up settings that another process has changed, before each cycle and transaction."""

    async def session(self, actor: str) -> "Session":
        async with self.connection.transaction():
            await self.connection.execute("INSERT OR IGNORE INTO actor (name) VALUES (?)", [actor])
            (row,) = await self.connection.fetch("SELECT id FROM actor WHERE name = ?", [actor])
        return Session(self, actor, row["id"])


class Session:
    def __init__(self, runtime: Runtime, actor: str, actor_id: int) -> None:
        self.runtime = runtime
        self.actor = actor
        self.actor_id = actor_id
        self.announced: defaultdict[str, int] = defaultdict(int)
        """Rows per topic since the loop last cleared this, for the log."""

    @property
    def now(self) -> int:
        """The time of the latest transaction or read."""
        return self.runtime.clock.now

    def transaction(self, step: str) -> "Step":
        return Step(self, step)

    async def read(self, query: str, **parameters: Any) -> list[Row]:
        """Query without taking the write lock. Whatever is read may be stale at once."""
        connection = self.runtime.connection
        async with connection.exclusive():
            now = await self.runtime.clock.read(connection)
            return await connection.fetch(*bind(query, parameters, now))

    async def next_due(self, *states: State) -> int:
        """The earliest due time of the rows in these states."""
        return earliest(await self.read(_next_due_query(states)))


def earliest(times: list[Row]) -> int:
    """Of rows that each hold a time or null."""
    first = NEVER
    for (time,) in times:
        if time is not None and time < first:
            first = time
    return first


@cache
def _next_due_query(states: tuple[State, ...]) -> str:
    return " UNION ALL ".join(
        f"SELECT min(due) FROM {state.machine.entity} WHERE state = {state} AND due IS NOT NULL"
        for state in states
    )


class Step:
    """One transaction of a session. It is a class, since a generator costs much more."""

    def __init__(
        self,
        session: Session,
        point: str,
        first: Callable[[Transaction], Awaitable[None]] | None = None,
        point_after: str | None = None,
    ) -> None:
        """`first` is done at the start of the transaction."""
        self.session = session
        self.point = point
        self._first = first
        self._point_after = point_after

    async def __aenter__(self) -> Transaction:
        runtime = self.session.runtime
        if runtime.hook:
            await runtime.hook(self.session.actor, self.point)
        connection = self._connection = runtime.connection
        self._locked = connection.transaction()
        await self._locked.__aenter__()
        try:
            now = await runtime.clock.read(connection)
            if runtime.catch_up:
                runtime.catch_up()
            tx = self._tx = Transaction(
                connection, now, self.session.actor_id, strict=runtime.strict
            )
            if self._first:
                await self._first(tx)
        except BaseException as error:
            await self._roll_back(error)
            raise
        return tx

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error:
            await self._roll_back(error)
            return
        tx, session, runtime = self._tx, self.session, self.session.runtime
        try:
            if tx.changed:
                await runtime.clock.note_change(self._connection)
        except BaseException as failure:
            await self._roll_back(failure)
            raise
        await self._locked.__aexit__(None, None, None)
        if tx.topics:
            for topic, count in tx.topics.items():
                session.announced[topic] += count
            runtime.bus.publish(tx.topics, tx.now)
        if runtime.hook and self._point_after:
            await runtime.hook(session.actor, self._point_after)

    async def _roll_back(self, error: BaseException) -> None:
        await self._locked.__aexit__(type(error), error, error.__traceback__)
