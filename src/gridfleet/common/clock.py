"""The live clock: wall time times a speed, anchored in the database so that processes agree.

One process owns the clock and renews a lease on it. If the renewals stop, because the owner died,
the machine slept or the database is locked, simulated time stands still at the last commit.
"""

import os
import time
from dataclasses import dataclass
from enum import StrEnum
from sqlite3 import Row
from typing import Protocol, Self

from gridfleet.common.bus import Signal
from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.store.connection import Connection
from gridfleet.common.units import NEVER

LEASE = 10.0
"""Wall seconds after a renewal in which nobody else may take the clock."""
RUNS_FOR = 4.0
"""Wall seconds after a renewal in which the clock runs."""

SPEED_CHANGED = Signal("clock/speed")


class Clock(Protocol):
    now: int
    """The time at the last reading."""

    async def read(self, connection: Connection) -> int:
        """The time now. A transaction asks once it has the write lock."""

    async def note_change(self, connection: Connection) -> None:
        """That transaction is about to commit a change."""


class Mode(StrEnum):
    """The command that owns a clock."""

    UP = "up"
    DAEMON = "daemon"
    SOAK = "soak"


@dataclass(frozen=True)
class ClockState:
    """The clock's row, as it was when read."""

    seen: int = 0
    changes: int = 0
    anchor: int = 0
    anchor_wall: float = 0
    speed: float = 0
    lease: float = 0
    pid: int | None = None
    mode: str | None = None
    broker: str | None = None

    QUERY = "SELECT * FROM clock"

    @classmethod
    def of(cls, row: Row) -> Self:
        return cls(**dict(row))

    @property
    def owner_lives(self) -> bool:
        return self.pid is not None and _alive(self.pid)

    @property
    def owned(self) -> bool:
        return time.time() < self.lease and self.owner_lives

    @property
    def running(self) -> bool:
        return self.speed > 0 and time.time() < self.lease - LEASE + RUNS_FOR and self.owned

    def now(self) -> int:
        if not self.running:
            return self.seen
        elapsed = (time.time() - self.anchor_wall) * self.speed * 1000
        return max(self.seen, self.anchor + int(elapsed))

    def seconds_until(self, moment: int) -> float:
        """Wall seconds until a running clock shows `moment`."""
        return self.anchor_wall + (moment - self.anchor) / self.speed / 1000 - time.time()

    def require_stopped(self, doing: str) -> None:
        if self.owned:
            raise BadInput(
                f"cannot {doing}: the clock is running under `gridfleet {self.mode}` "
                f"(pid {self.pid}); stop that first"
            )


def _alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


class StoredClock:
    """Methods that write are called inside a transaction, just after `read`."""

    def __init__(self, until: int = NEVER) -> None:
        """It is never read as running past `until`, however late the reader is."""
        self._until = until
        self.clock_state = ClockState()
        self.now = 0

    async def read(self, connection: Connection) -> int:
        self.clock_state = ClockState.of((await connection.fetch(ClockState.QUERY))[0])
        self.now = max(self.clock_state.seen, min(self.clock_state.now(), self._until))
        return self.now

    async def note_change(self, connection: Connection) -> None:
        await connection.execute("UPDATE clock SET seen = ?, changes = changes + 1", [self.now])

    async def claim(self, connection: Connection, mode: Mode) -> None:
        """Become the owner, with the clock still at rest."""
        self.clock_state.require_stopped(f"run `gridfleet {mode}` on this database")
        await connection.execute(
            "UPDATE clock SET pid = ?, mode = ?, broker = NULL, speed = 0, lease = ?",
            [os.getpid(), mode, time.time() + LEASE],
        )

    async def renew(self, connection: Connection, speed: float, *, head_start: float = 0) -> None:
        """Extend the lease, and start a clock that is at rest in `head_start` wall seconds."""
        if self.clock_state.pid != os.getpid():
            raise RunFailed(f"another process (pid {self.clock_state.pid}) took over the clock")
        if not self.clock_state.running:
            await connection.execute(
                "UPDATE clock SET anchor = seen, anchor_wall = ?, speed = ?",
                [time.time() + head_start, speed],
            )
        await connection.execute(
            "UPDATE clock SET seen = ?, lease = ?", [self.now, time.time() + LEASE]
        )

    async def change_speed(self, connection: Connection, speed: float) -> None:
        """Any process may. A running clock goes on from the time that it shows."""
        if self.clock_state.running:
            await connection.execute(
                "UPDATE clock SET anchor = ?, anchor_wall = ?, speed = ?",
                [self.now, time.time(), speed],
            )

    async def halt(self, connection: Connection) -> None:
        await connection.execute(
            "UPDATE clock SET seen = ?, speed = 0 WHERE pid = ?", [self.now, os.getpid()]
        )

    async def release(self, connection: Connection) -> None:
        """Give up a clock that is at rest."""
        await connection.execute(
            "UPDATE clock SET pid = NULL, broker = NULL WHERE pid = ?", [os.getpid()]
        )

    async def advance(self, connection: Connection, duration: int) -> None:
        self.clock_state.require_stopped("advance the clock")
        self.now += duration
        await connection.execute("UPDATE clock SET seen = ?", [self.now])
