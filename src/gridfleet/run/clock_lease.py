"""The lease by which one process owns a database's live clock."""

import os
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

import structlog

from gridfleet.analysis.invariants import Violation
from gridfleet.analysis.verdict import End
from gridfleet.common.clock import Mode, StoredClock
from gridfleet.common.mqtt import Broker
from gridfleet.common.store.connection import Connection, ThreadedConnection, is_busy
from gridfleet.run import metadata

RENEW_EVERY = 1.0
"""Wall seconds."""

_LOCK_TIMEOUT = 4.0
"""Wall seconds to wait for the write lock: few, so that Ctrl-C works on a locked database."""

_SPEED = "SELECT value FROM meta WHERE name = 'speed'"


class ClockLease:
    """Only `claim` and `announce` fail on a locked database. A lease expires by itself."""

    def __init__(self, connection: Connection, until: int) -> None:
        self._connection = connection
        self._clock = StoredClock(until)
        self._changes = -1
        self._last_change = 0
        self._locked = False
        self._unwritten: list[Callable[[Connection], Awaitable[None]]] = []

    @classmethod
    @asynccontextmanager
    async def open(cls, path: Path, until: int) -> AsyncIterator["ClockLease"]:
        async with ThreadedConnection.open(path, _LOCK_TIMEOUT) as connection:
            yield cls(connection, until)

    async def claim(self, mode: Mode, left_out: Sequence[str], speed: float) -> None:
        """The clock stays at rest until `renew`."""
        async with self._writing():
            await self._clock.claim(self._connection, mode)
            await metadata.record_start(self._connection, left_out)
            await metadata.keep(self._connection, speed=speed)

    async def announce(self, broker: Broker) -> None:
        """Tell other processes where the fleet listens."""
        async with self._writing():
            await self._connection.execute(
                "UPDATE clock SET broker = ? WHERE pid = ?", [str(broker), os.getpid()]
            )

    def count_restart(self, name: str) -> None:
        """Like a notice and the end, it is stored with the next write that gets the lock."""
        self._unwritten.append(partial(metadata.count_restart, component=name))

    def add_notice(self, text: str) -> None:
        self._unwritten.append(partial(metadata.add_notice, text=text))

    def record_end(self, end: End, violations: Sequence[Violation]) -> None:
        self._unwritten.append(partial(metadata.record_end, end=end, violations=violations))

    async def hold(self) -> None:
        """Renew the lease on a clock that is to stay at rest."""
        with self._unless_locked():
            async with self._writing():
                await self._clock.renew(self._connection, speed=0)

    async def renew(self, *, head_start: float = 0) -> None:
        """A clock that is at rest starts, at the latest speed that anyone has given."""
        with self._unless_locked():
            async with self._writing():
                ((speed,),) = await self._connection.fetch(_SPEED)
                await self._clock.renew(self._connection, float(speed), head_start=head_start)

    async def halt(self) -> None:
        with self._unless_locked():
            async with self._writing():
                await self._clock.halt(self._connection)

    async def release(self, *, at_last_change: bool = False) -> None:
        """`at_last_change` leaves out the idle time that it took to see that the run was over."""
        with self._unless_locked():
            async with self._writing():
                if at_last_change:
                    self._clock.now = self._last_change
                await self._clock.halt(self._connection)
                await self._clock.release(self._connection)

    @contextmanager
    def _unless_locked(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            if not is_busy(error):
                raise
            if not self._locked:
                structlog.get_logger().warning("the database is locked; the fleet waits for it")
            self._locked = True
        else:
            if self._locked:
                structlog.get_logger().warning("the database is free again")
            self._locked = False

    @asynccontextmanager
    async def _writing(self) -> AsyncIterator[None]:
        async with self._connection.transaction():
            await self._clock.read(self._connection)
            clock_state, writes = self._clock.clock_state, self._unwritten.copy()
            if clock_state.changes != self._changes:  # then a change was the last to write `seen`
                self._changes, self._last_change = clock_state.changes, clock_state.seen
            for write in writes:
                await write(self._connection)
            yield
        del self._unwritten[: len(writes)]
