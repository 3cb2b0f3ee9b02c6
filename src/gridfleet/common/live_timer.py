"""How a component sleeps on the live clock, and sends its heartbeats."""

import asyncio
import heapq
import os
import sqlite3
import time
from contextlib import suppress
from dataclasses import asdict, dataclass

import structlog

from gridfleet.common.clock import StoredClock
from gridfleet.common.store.connection import Connection, is_busy
from gridfleet.common.units import MINUTE, NEVER, SECOND, next_multiple

HEARTBEAT = 5.0
"""Wall seconds between an idle component's heartbeats. Each is also its safety poll."""

_BUSY_HEARTBEAT = 1.0
_CLOCK_POLL = 0.1
_SPEED_POLL = 0.5
"""Wall seconds between looks at the clock's speed, when there is no broker to announce it."""
_FASTEST_POLL = 0.05

_BEAT = """
    INSERT INTO component (name, pid, beat, due, seen, cycles, late, lag, busy, errors)
    VALUES (:name, :pid, :beat, :due, :seen, :cycles, :late, :lag, :busy, :errors)
    ON CONFLICT (name) DO UPDATE
    SET pid = :pid, beat = :beat, due = :due, seen = :seen, lag = :lag, cycles = cycles + :cycles,
        late = late + :late, busy = busy + :busy, errors = errors + :errors
"""


async def is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


@dataclass
class _Counters:
    """What a component has done since its last heartbeat."""

    cycles: int = 0
    late: int = 0
    lag: int = 0
    busy: float = 0
    errors: int = 0


class LiveTimer:
    def __init__(
        self, name: str, interval: int, connection: Connection, *, polling: bool, until: int
    ) -> None:
        self._name = name
        self._interval = interval
        self._connection = connection
        self._polling = polling
        self._until = until
        self._clock = StoredClock()
        self._wake_up = asyncio.Event()
        self._stopping = False
        self._has_message = False
        """A message came. Its time is taken at the next reading, as the last may be stale."""
        self._woken = NEVER
        self._delays: list[int] = []
        """Of the delayed messages that came since the last reading."""
        self._deliveries: list[int] = []
        """A heap of the times at which delayed messages arrive."""
        self._longest_sleep = _SPEED_POLL if polling else HEARTBEAT
        self._slot: int | None = None
        """The slot of the latest cycle."""
        self._began = -1
        self._seen = -1
        """The count of changes when the latest cycle began."""
        self._reported: int | None = None
        """`_seen` in the heartbeat that began the current safety poll."""
        self._last_beat = -HEARTBEAT
        self._counters = _Counters()
        self._awake_since = 0.0

    def wake(self) -> None:
        if self._woken == NEVER:
            self._has_message = True
            self._wake_up.set()

    def wake_in(self, delay: int) -> None:
        self._delays.append(delay)
        self._wake_up.set()

    def look_at_clock(self) -> None:
        """Its speed has changed, and with it the wall time that is left to sleep."""
        self._wake_up.set()

    async def pause(self, duration: int) -> bool:
        """Stand still within a cycle. False means that the run ended meanwhile."""
        await self._read_clock()
        end = self._clock.now + duration
        while self._clock.now < end and not self._stopping:
            clock_state = self._clock.clock_state
            await self._sleep(
                clock_state.seconds_until(end) if clock_state.running else _CLOCK_POLL
            )
            await self._read_clock()
        return not self._stopping

    def stop(self) -> None:
        self._stopping = True
        self._wake_up.set()

    def survives(self, error: Exception) -> bool:
        if busy := is_busy(error):
            self._counters.errors += 1
        return busy

    async def wait(self, due: int) -> bool:
        await self._read_clock()
        self._measure_cycle()
        if self._polling:
            self.wake()
        # What a safety poll found is reported at once, because a stuck run ends on that report.
        found_changes = self._reported not in (None, self._seen)
        self._reported = None
        if found_changes or time.monotonic() - self._last_beat > _BUSY_HEARTBEAT:
            await self._beat(due)
        while not self._stopping:
            await self._read_clock()
            clock_state = self._clock.clock_state
            slot = self._next_slot(due)
            if not clock_state.running:
                pause = _CLOCK_POLL
            elif slot > self._until:
                pause = HEARTBEAT
            elif (pause := clock_state.seconds_until(slot + 1)) <= 0:
                self._slot, self._began = slot, self._clock.now
                self._woken, self._seen = NEVER, clock_state.changes
                while self._deliveries and self._deliveries[0] <= self._began:
                    heapq.heappop(self._deliveries)
                structlog.get_logger().debug("cycle begins", slot=slot / SECOND)
                if self._polling and not self._interval:
                    await asyncio.sleep(_FASTEST_POLL)
                self._awake_since = time.monotonic()
                return True
            until_heartbeat = self._last_beat + HEARTBEAT - time.monotonic()
            await self._sleep(min(pause, until_heartbeat))
            if time.monotonic() >= self._last_beat + HEARTBEAT:
                await self._beat(due)
                self._reported = self._seen
                self.wake()
        await self._beat(due)
        return False

    async def _sleep(self, seconds: float) -> None:
        await is_set_within(self._wake_up, min(seconds, self._longest_sleep))
        self._wake_up.clear()

    def _next_slot(self, due: int) -> int:
        if self._slot is None:
            return self._clock.now  # a component that has just started cycles at once
        not_before = self._began + 1 if self._interval else self._began
        earliest = min(due, self._woken, *self._deliveries[:1])
        return next_multiple(max(earliest, not_before), self._interval)

    def _measure_cycle(self) -> None:
        """A cycle is late if it ends more than an interval, and a minute, after its slot."""
        if self._slot is not None:
            counters, lag = self._counters, self._clock.now - self._slot
            counters.cycles += 1
            counters.busy += time.monotonic() - self._awake_since
            if lag > max(self._interval, MINUTE):
                counters.late += 1
            counters.lag = max(counters.lag, lag)

    async def _read_clock(self) -> None:
        async with self._connection.exclusive():
            now = await self._clock.read(self._connection)
        if self._has_message or self._woken != NEVER:  # a clock that was held up steps back
            self._has_message, self._woken = False, min(self._woken, now)
        while self._delays:
            heapq.heappush(self._deliveries, now + self._delays.pop())

    async def _beat(self, due: int) -> None:
        self._last_beat = time.monotonic()
        beat = {"name": self._name, "pid": os.getpid(), "beat": time.time(), "due": due}
        work = {"seen": self._seen, **asdict(self._counters)}
        try:
            async with self._connection.transaction():
                await self._connection.execute(_BEAT, beat | work)
        except sqlite3.OperationalError as error:
            if not is_busy(error):
                raise
        else:
            self._counters = _Counters()
