"""Virtual time: the clock jumps to the next wake-up, and members take their turns one at a time.

Turns are ordered by (time, place). A woken member takes its first slot after the cause, which is
the slot at which polling would have found the work. So history does not depend on the bus.
"""

import asyncio
import heapq

from gridfleet.common.errors import RunFailed
from gridfleet.common.store.connection import Connection
from gridfleet.common.units import NEVER, next_multiple

MAX_TURNS_PER_INSTANT = 50_000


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


class Schedule:
    """Hands the turn from member to member until nothing is left, or `until` is passed."""

    def __init__(self, clock: VirtualClock, until: int, *, polling: bool) -> None:
        self.clock = clock
        self.until = until
        self.polling = polling
        self.exhausted = False
        """The run ended because nothing more can happen."""
        self.over = False
        self._alarms: list[VirtualAlarm] = []
        self._turns: list[tuple[int, int]] = []
        self._passed = (clock.now, -1)
        self._awake = 0
        self._stopping = False
        self._this_instant = 0

    def alarm(self, interval: int) -> "VirtualAlarm":
        """Add a member, behind those already added."""
        self._alarms.append(VirtualAlarm(self, len(self._alarms), interval))
        self._awake += 1
        return self._alarms[-1]

    def stop(self) -> None:
        """End the run when the current instant is over."""
        self.until, self._stopping = self.clock.now, True

    def book(self, alarm: "VirtualAlarm", earliest: int, interval: int) -> None:
        slot = next_multiple(max(earliest, self.clock.now), interval)
        if (slot, alarm.place) <= self._passed:
            slot += interval
        if slot < alarm.slot:
            alarm.slot = slot
            heapq.heappush(self._turns, (slot, alarm.place))

    def yield_turn(self) -> None:
        self._awake -= 1
        if self._awake:
            return
        endless = self._this_instant > MAX_TURNS_PER_INSTANT // (100 if self._stopping else 1)
        if endless and not self._stopping:
            raise RunFailed(
                "simulated time stands still: work goes round and round in no time; "
                'give a cooloff or an interval that is now "0s" some length, or limit the attempts'
            )
        if endless or (alarm := self._next()) is None:
            self.over = True
            for each in self._alarms:
                each.ring(False)
            return
        self._this_instant = self._this_instant + 1 if alarm.slot == self.clock.now else 0
        self.clock.now = alarm.slot
        self._passed = max(self._passed, (alarm.slot, alarm.place))
        alarm.slot = NEVER
        self._awake = 1
        alarm.ring(True)

    def _next(self) -> "VirtualAlarm | None":
        if self.polling:
            now, changes = self.clock.now, self.clock.changes
            # To poll without pause is to see every instant and every change.
            eager = [
                a for a in self._alarms if not a.interval and (a.began, a.seen) != (now, changes)
            ]
            for alarm in eager:
                alarm.wake()
            if not eager and all(a.seen == changes and a.due >= NEVER for a in self._alarms):
                self._turns.clear()
        while self._turns:
            slot, place = heapq.heappop(self._turns)
            if self._alarms[place].slot == slot:  # else it was rebooked to an earlier slot
                return self._alarms[place] if slot <= self.until else None
        self.exhausted = True
        return None


class VirtualAlarm:
    def __init__(self, schedule: Schedule, place: int, interval: int) -> None:
        self._schedule = schedule
        self.place = place
        self.interval = interval
        self.slot = NEVER
        self.due = 0
        self.seen = -1
        self.began = -1
        """The count of changes and the time, when this member's last cycle began."""
        self._bell: asyncio.Future[bool] | None = None
        self._paused = False
        self._missed = NEVER
        """The earliest wake-up that came during a pause."""

    def wake(self) -> None:
        self.wake_in(0)

    def wake_in(self, delay: int) -> None:
        if self._paused:
            self._missed = min(self._missed, self._schedule.clock.now + delay)
        else:
            self._schedule.book(self, self._schedule.clock.now + delay, self.interval)

    async def wait(self, due: int) -> bool:
        schedule = self._schedule
        self.due, self._missed = min(due, self._missed), NEVER
        schedule.book(self, 0 if schedule.polling and self.interval else self.due, self.interval)
        go_on = await self._sleep()
        self.seen, self.began = schedule.clock.changes, schedule.clock.now
        return go_on

    async def pause(self, duration: int) -> bool:
        """Stand still within a cycle, while the others go on. False means that the run is over."""
        self._missed, self.slot = min(self._missed, self.slot), NEVER
        self.due = self._schedule.clock.now + duration
        self._schedule.book(self, self.due, 0)
        self._paused = True
        try:
            return await self._sleep()
        finally:
            self._paused = False

    async def _sleep(self) -> bool:
        if self._schedule.over:
            return False
        self._bell = asyncio.get_running_loop().create_future()
        self._schedule.yield_turn()
        return await self._bell

    def ring(self, go_on: bool) -> None:
        if self._bell and not self._bell.done():
            self._bell.set_result(go_on)

    def survives(self, error: Exception) -> bool:
        return False
