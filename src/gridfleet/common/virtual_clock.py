"""Virtual time: the clock jumps to the next wake-up, and components take turns.

A component's slots are the multiples of its interval. Turns are ordered by time, and then by the
order in which the timers were added. A woken component takes its first slot after the cause, in
which polling would have found the work too. So history does not depend on the bus.
"""

import asyncio
import heapq
from dataclasses import dataclass

from gridfleet.common.errors import RunFailed
from gridfleet.common.store.connection import Connection
from gridfleet.common.units import NEVER, next_multiple

MAX_TURNS_PER_INSTANT = 50_000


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
    """Hands the turn from component to component until nothing is left or `until` is passed.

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
        self.over = asyncio.Event()
        self._timers: list[VirtualTimer] = []
        self._turns: list[tuple[int, int]] = []
        self._awake = 0
        self._this_instant = 0

    def timer(self, interval: int, booking: Booking | None = None) -> "VirtualTimer":
        """Add a component, behind those already added. With a booking, it is already asleep."""
        timer = VirtualTimer(self, len(self._timers), interval, booking)
        self._timers.append(timer)
        self._awake += 1
        if timer.booking.slot < NEVER:
            heapq.heappush(self._turns, (timer.booking.slot, timer.place))
        return timer

    def book(self, timer: "VirtualTimer", earliest: int, interval: int) -> None:
        if earliest >= timer.booking.slot:
            return
        slot = next_slot(max(earliest, self.clock.now), interval, timer.place, self.last_turn)
        if slot < timer.booking.slot:
            timer.booking.slot = slot
            heapq.heappush(self._turns, (slot, timer.place))

    def begin_turn(self, timer: "VirtualTimer") -> None:
        slot, timer.booking.slot = timer.booking.slot, NEVER
        self._this_instant = self._this_instant + 1 if slot == self.clock.now else 0
        self.clock.now = slot
        self.last_turn = max(self.last_turn, (slot, timer.place))
        self.in_turn = True

    def end_turn(self) -> None:
        self.in_turn = False
        self._awake -= 1
        if self._awake:
            return
        if self._this_instant > MAX_TURNS_PER_INSTANT:
            raise RunFailed(
                "simulated time stands still: work goes round and round in no time; "
                'give a cooloff or an interval that is now "0s" some length, or limit the attempts'
            )
        if self.stopped or (timer := self._next()) is None:
            self.over.set()
        else:
            self._awake = 1
            timer.give_turn()

    def _next(self) -> "VirtualTimer | None":
        if self.polling:
            self._poll()
        while self._turns:
            slot, place = heapq.heappop(self._turns)
            if self._timers[place].booking.slot == slot:  # else it was rebooked to an earlier slot
                return self._timers[place] if slot <= self.until else None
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
    """A component sleeps on when the run is over, until its task is cancelled."""

    def __init__(
        self, schedule: Schedule, place: int, interval: int, booking: Booking | None
    ) -> None:
        self._schedule = schedule
        self.place = place
        self.interval = interval
        self.booking = booking or Booking()
        self.booked = booking is not None
        """Its first sleep has been booked, by this run or by the one that it resumes."""
        self._resumed = self.booked
        self._turn: asyncio.Future[None] | None = None

    def wake(self) -> None:
        self.wake_in(0)

    def wake_in(self, delay: int) -> None:
        time = self._schedule.clock.now + delay
        if self.booking.paused:
            self.booking.missed = min(self.booking.missed, time)
        else:
            self._schedule.book(self, time, self.interval)

    async def wait(self, due: int) -> bool:
        schedule, booking = self._schedule, self.booking
        if self._resumed:
            self._resumed = False
        else:
            self.booked = True
            booking.due, booking.missed = min(due, booking.missed), NEVER
            polls = schedule.polling and self.interval
            schedule.book(self, 0 if polls else booking.due, self.interval)
        await self._sleep()
        if booking.paused:  # when the run was stopped; that cycle now goes on
            booking.paused = False
        else:
            booking.seen, booking.began = schedule.clock.changes, schedule.clock.now
        return True

    async def pause(self, duration: int) -> bool:
        """Stand still within a cycle, while the others go on."""
        booking = self.booking
        booking.missed, booking.slot = min(booking.missed, booking.slot), NEVER
        booking.due = self._schedule.clock.now + duration
        self._schedule.book(self, booking.due, 0)
        booking.paused = True
        await self._sleep()
        booking.paused = False
        return True

    async def _sleep(self) -> None:
        self._turn = asyncio.get_running_loop().create_future()
        self._schedule.end_turn()
        await self._turn
        self._schedule.begin_turn(self)

    def give_turn(self) -> None:
        if self._turn and not self._turn.done():
            self._turn.set_result(None)

    def survives(self, error: Exception) -> bool:
        return False
