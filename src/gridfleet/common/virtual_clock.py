"""Virtual time: the clock jumps to the next wake-up, and components take turns.

A component's slots are the multiples of its interval. Turns are ordered by time, and then by the
order in which the timers were added. A woken component takes its first slot after the cause, in
which polling would have found the work too. So history does not depend on the bus.
"""

import asyncio
import heapq
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import partial
from types import coroutine

from gridfleet.common.errors import RunFailed
from gridfleet.common.store.connection import Connection
from gridfleet.common.units import NEVER, next_multiple

MAX_TURNS_PER_INSTANT = 50_000
_STANDS_STILL = (
    "simulated time stands still: work goes round and round in no time; "
    'give a cooloff or an interval that is now "0s" some length, or limit the attempts'
)

_YIELD_EVERY = 0.01
"""Wall seconds after which signal handlers and other tasks may run, between two turns."""
_END_OF_TURN = object()

Loop = Coroutine[object, None, None]
"""A component's loop, which sleeps on a `VirtualTimer`."""


def next_slot(earliest: int, interval: int, place: int, last_turn: tuple[int, int]) -> int:
    """The time of a component's first cycle from `earliest` on.

    It cycles at multiples of its interval. Within an instant, components take turns by their
    `place`, so one whose turn has passed waits for its next multiple.
    """
    slot = next_multiple(earliest, interval)
    return slot + interval if (slot, place) <= last_turn else slot


class VirtualClock:
    def __init__(self, now: int) -> None:
        self.now = now
        self.changes = 0
        self.last_change = now

    async def read(self, connection: Connection) -> int:
        return self.now

    async def note_change(self, connection: Connection) -> None:
        self.changes += 1
        self.last_change = self.now


@dataclass(slots=True)
class Booking:
    """What a sleeping component is waiting for."""

    slot: int = NEVER
    """The time of its next turn."""
    due: int = 0
    seen: int = -1
    """The count of changes when its last cycle began."""
    began: int = -1
    paused: bool = False
    missed: int = NEVER
    """The earliest wake-up that came during a pause."""


class Schedule:
    """Gives the components their turns until nothing is left or `until` is passed.

    Between two turns, its whole state is `last_turn` and each timer's `booking`.
    """

    def __init__(self, clock: VirtualClock, until: int, *, polling: bool) -> None:
        self.clock = clock
        self.until = until
        self.polling = polling
        self.last_turn = (clock.now, -1)
        self.in_turn = False
        self.stopped = False
        """No further turn is given."""
        self.exhausted = False
        """The run ended because nothing more can happen."""
        self._timers: list[VirtualTimer] = []
        self._turns: list[tuple[int, int]] = []

    def timer(self, interval: int, booking: Booking | None = None) -> "VirtualTimer":
        """Add a component, behind those already added. With a booking, it is already asleep."""
        timer = VirtualTimer(self, len(self._timers), interval, booking)
        self._timers.append(timer)
        if timer.booking.slot < NEVER:
            heapq.heappush(self._turns, (timer.booking.slot, timer.place))
        return timer

    def book(self, timer: "VirtualTimer", earliest: int, interval: int) -> None:
        """`earliest` is not in the past."""
        if earliest >= timer.booking.slot:
            return
        slot = next_slot(earliest, interval, timer.place, self.last_turn)
        if slot < timer.booking.slot:
            timer.booking.slot = slot
            heapq.heappush(self._turns, (slot, timer.place))

    async def run(self, loops: Sequence[Loop], attend: Callable[[], Awaitable[None]]) -> None:
        """Run each timer's loop in its turns. They are left asleep, for the caller to close.

        `attend` is called between two turns, many times a wall second.
        The loops are not tasks, since a pass of the event loop for each turn slows a soak.
        """
        resumers = [partial(_resume, loop, copy_context()) for loop in loops]
        for resume in resumers:
            await resume()
        this_instant, yield_at = 0, 0.0
        while True:
            if time.monotonic() > yield_at:
                await attend()
                await asyncio.sleep(0)
                yield_at = time.monotonic() + _YIELD_EVERY
            if self.stopped or (turn := self._next()) is None:
                return
            slot, place = turn
            this_instant = this_instant + 1 if slot == self.clock.now else 0
            self._timers[place].booking.slot, self.clock.now = NEVER, slot
            self.last_turn = max(self.last_turn, turn)
            self.in_turn = True
            await resumers[place]()
            self.in_turn = False
            if this_instant > MAX_TURNS_PER_INSTANT:
                raise RunFailed(_STANDS_STILL)

    def _next(self) -> tuple[int, int] | None:
        if self.polling:
            self._poll()
        while self._turns:
            slot, place = turn = heapq.heappop(self._turns)
            if self._timers[place].booking.slot == slot:  # else it was rebooked to an earlier slot
                return turn if slot <= self.until else None
        self.exhausted = True
        return None

    def _poll(self) -> None:
        """A component with no interval sees every instant and every change."""
        instant, changes = self.last_turn[0], self.clock.changes
        behind = [
            timer
            for timer in self._timers
            if not timer.interval
            and (timer.booking.began, timer.booking.seen) != (instant, changes)
        ]
        for timer in behind:
            timer.wake()
        bookings = (timer.booking for timer in self._timers)
        if not behind and all(each.seen == changes and each.due >= NEVER for each in bookings):
            self._turns.clear()


class VirtualTimer:
    """How one component sleeps in a schedule."""

    def __init__(
        self, schedule: Schedule, place: int, interval: int, booking: Booking | None
    ) -> None:
        self._schedule = schedule
        self._clock = schedule.clock
        self.place = place
        self.interval = interval
        self.booking = booking or Booking()
        self.booked = booking is not None
        """Its first sleep has been booked, by this run or by the one that it resumes."""
        self._resumed = self.booked

    def wake_in(self, delay: int = 0) -> None:
        if self.booking.paused:
            self.booking.missed = min(self.booking.missed, self._clock.now + delay)
        else:
            self._schedule.book(self, self._clock.now + delay, self.interval)

    wake = wake_in

    async def wait(self, due: int) -> bool:
        schedule, booking, clock = self._schedule, self.booking, self._clock
        if self._resumed:
            self._resumed = False
        else:
            self.booked = True
            booking.due, booking.missed = min(due, booking.missed), NEVER
            polls = schedule.polling and self.interval
            schedule.book(self, clock.now if polls else max(booking.due, clock.now), self.interval)
        await _end_turn()
        if booking.paused:  # when the run was stopped; that cycle now goes on
            booking.paused = False
        else:
            booking.seen, booking.began = clock.changes, clock.now
        return True

    async def pause(self, duration: int) -> bool:
        """Stand still within a cycle, while the others go on."""
        booking = self.booking
        booking.missed, booking.slot = min(booking.missed, booking.slot), NEVER
        booking.due = self._clock.now + duration
        self._schedule.book(self, booking.due, 0)
        booking.paused = True
        await _end_turn()
        booking.paused = False
        return True

    def survives(self, error: Exception) -> bool:
        return False


@coroutine
def _end_turn() -> Generator[object, None, None]:
    yield _END_OF_TURN


@coroutine
def _resume(loop: Loop, context: Context) -> Generator[object, None, None]:
    """Run a loop until its turn ends. Whatever else a plugin awaits is passed on to asyncio."""
    awaited = context.run(loop.send, None)
    while awaited is not _END_OF_TURN:
        try:
            yield awaited
        except (Exception, asyncio.CancelledError) as error:
            awaited = context.run(loop.throw, error)
        else:
            awaited = context.run(loop.send, None)
