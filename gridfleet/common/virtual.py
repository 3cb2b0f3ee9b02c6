"""Virtual time: the clock jumps to the next wake-up, and members take their turns one at a time.

Turns are ordered by (time, place). A woken member takes its first slot after the cause, which is
the slot at which polling would have found the work. So history does not depend on the bus.
"""

import asyncio
import heapq

from gridfleet.common.store.connection import Connection
from gridfleet.common.units import NEVER, next_multiple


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
        self._alarms: list[VirtualAlarm] = []
        self._turns: list[tuple[int, int]] = []
        self._passed = (clock.now, -1)
        self._awake = 0

    def alarm(self, interval: int) -> "VirtualAlarm":
        """Add a member, behind those already added."""
        self._alarms.append(VirtualAlarm(self, len(self._alarms), interval))
        self._awake += 1
        return self._alarms[-1]

    def stop(self) -> None:
        """End the run when the current instant is over."""
        self.until = self.clock.now

    def book(self, alarm: "VirtualAlarm", earliest: int) -> None:
        slot = next_multiple(max(earliest, self.clock.now), alarm.interval)
        if (slot, alarm.place) <= self._passed:
            slot += alarm.interval
        if slot < alarm.slot:
            alarm.slot = slot
            heapq.heappush(self._turns, (slot, alarm.place))

    def yield_turn(self) -> None:
        self._awake -= 1
        if self._awake:
            return
        if (alarm := self._next()) is None:
            for each in self._alarms:
                each.ring(False)
            return
        self.clock.now = alarm.slot
        self._passed = max(self._passed, (alarm.slot, alarm.place))
        alarm.slot, alarm.seen = NEVER, self.clock.changes
        self._awake = 1
        alarm.ring(True)

    def _next(self) -> "VirtualAlarm | None":
        if self.polling:
            behind = [alarm for alarm in self._alarms if alarm.seen != self.clock.changes]
            if not behind and all(alarm.due >= NEVER for alarm in self._alarms):
                self._turns.clear()
            for alarm in behind:
                if not alarm.interval:  # polling without pause sees every change at once
                    alarm.wake()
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
        """The count of changes when this member's last cycle began."""
        self._bell: asyncio.Future[bool] | None = None

    def wake(self) -> None:
        self._schedule.book(self, 0)

    async def wait(self, due: int) -> bool:
        self.due = due
        self._schedule.book(self, 0 if self._schedule.polling and self.interval else due)
        self._bell = asyncio.get_running_loop().create_future()
        self._schedule.yield_turn()
        return await self._bell

    def ring(self, go_on: bool) -> None:
        if self._bell and not self._bell.done():
            self._bell.set_result(go_on)

    def survives(self, error: Exception) -> bool:
        return False
