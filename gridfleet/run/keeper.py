"""Owning a database's live clock."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog

from gridfleet.common.clock import Mode, StoredClock
from gridfleet.common.mqtt import Broker
from gridfleet.common.store.connection import Connection, is_busy

RENEW_EVERY = 1.0
"""Wall seconds."""


class Keeper:
    def __init__(self, connection: Connection, until: int) -> None:
        self._connection = connection
        self._until = until
        self._clock = StoredClock()

    async def claim(self, mode: Mode, broker: Broker | None) -> None:
        async with self._writing():
            await self._clock.claim(self._connection, mode, str(broker) if broker else None)

    async def renew(self, speed: float, *, head_start: float = 0) -> None:
        """At speed 0 the clock stays at rest. While the database is locked, the lease lapses."""
        try:
            async with self._writing():
                self._clock.now = max(self._clock.dial.seen, min(self._clock.now, self._until))
                await self._clock.renew(self._connection, speed, head_start=head_start)
        except sqlite3.OperationalError as error:
            if not is_busy(error):
                raise
            structlog.get_logger().warning("the database is locked; the clock waits")

    async def halt(self) -> None:
        async with self._writing():
            await self._clock.halt(self._connection, self._until)

    async def release(self) -> None:
        async with self._writing():
            await self._clock.halt(self._connection, self._until)
            await self._clock.release(self._connection)

    @asynccontextmanager
    async def _writing(self) -> AsyncIterator[None]:
        async with self._connection.transaction():
            await self._clock.read(self._connection)
            yield
