"""One actor's way into the store: transactions that read the clock and announce their commits."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from sqlite3 import Row
from typing import Any

from gridfleet.common.bus import Bus
from gridfleet.common.clock import Clock
from gridfleet.common.states import State
from gridfleet.common.store.connection import Connection
from gridfleet.common.store.transaction import Transaction, bind
from gridfleet.common.units import NEVER

Hook = Callable[[str], Awaitable[None]]
"""Called with the name of the point before every transaction, and around every service call.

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
        self._actor_id = actor_id
        self.announced: Counter[str] = Counter()
        """Rows per topic since the loop last cleared this, for the log."""

    @property
    def now(self) -> int:
        """The time of the latest transaction or read."""
        return self.runtime.clock.now

    async def passes(self, point: str) -> None:
        if self.runtime.hook:
            await self.runtime.hook(point)

    @asynccontextmanager
    async def transaction(self, step: str) -> AsyncIterator[Transaction]:
        await self.passes(step)
        runtime, connection = self.runtime, self.runtime.connection
        async with connection.transaction():
            now = await runtime.clock.read(connection)
            if runtime.catch_up:
                runtime.catch_up()
            tx = Transaction(connection, now, self._actor_id, strict=runtime.strict)
            yield tx
            if tx.changed:
                await runtime.clock.note_change(connection)
        if tx.topics:
            self.announced.update(tx.topics)
            runtime.bus.publish(tx.topics, now)

    async def read(self, query: str, **parameters: Any) -> list[Row]:
        """Query without taking the write lock. Whatever is read may be stale at once."""
        connection = self.runtime.connection
        async with connection.exclusive():
            now = await self.runtime.clock.read(connection)
            return await connection.fetch(query, bind(parameters, now))

    async def next_due(self, *states: State) -> int:
        """The earliest due time of the rows in these states."""
        query = " UNION ALL ".join(
            f"SELECT min(due) FROM {state.machine.entity} WHERE state = {state} AND due IS NOT NULL"
            for state in states
        )
        return min((due for (due,) in await self.read(query) if due is not None), default=NEVER)
