"""Injects the faults that affect daemons, and not the grid: the same under `up` and in a soak.

A daemon keeps nothing between cycles, so to crash it is to drop its cycle where it stands.
"""

from typing import Protocol

import structlog

from gridfleet.common.loop import Component
from gridfleet.common.rng import KeyedRng, key_of
from gridfleet.common.session import Session
from gridfleet.common.units import HOUR, NEVER, SECOND
from gridfleet.common.virtual_clock import VirtualClock
from gridfleet.daemons import SERVICES
from gridfleet.run.metadata import count_restart
from gridfleet.services.service import REPLY, CallFailed
from gridfleet.settings.calendars import Calendar, first_cycle, striking
from gridfleet.settings.faults import MESSAGES, Fault, FaultKind
from gridfleet.settings.shared import SharedSettings

SAFETY_POLL = HOUR
"""How long a dropped message goes unnoticed, at most."""

CANCELLATIONS = {"fts": "fts.cancel", "condor": "condor.remove"}

_STRIKE = "INSERT INTO strike (fault, daemon, point, at, until) VALUES (?, ?, ?, ?, ?)"


class Sleeper(Protocol):
    def wake(self) -> None: ...

    def wake_in(self, delay: int) -> None: ...

    async def pause(self, duration: int) -> bool:
        """False means that the run ended meanwhile."""


class _Crash(Exception):
    pass


class FaultInjector(Component):
    """Wraps one daemon, and crashes, pauses or skips its cycles, or delays its messages."""

    def __init__(
        self, scenario: SharedSettings, name: str, sleeper: Sleeper, interval: int, *, twin: bool
    ) -> None:
        self._scenario = scenario
        self._name = name
        self._sleeper = sleeper
        self._twin = twin
        self._passes = 0
        self._interval = interval
        self._next_cycle = 0
        self._idle_after: int | None = None
        """The number of changes that the run had had when the daemon last had nothing due."""
        calendars = () if name in SERVICES else scenario.calendars
        self._own = [each for each in calendars if each.fault.has_target(name)]
        self._on_messages = [each for each in calendars if each.fault.target == MESSAGES]
        self._at_points = [
            each
            for each in calendars
            if each.fault.kind in (FaultKind.LOST_REPLY, FaultKind.FAILED_CANCEL)
            or (each.fault.kind in (FaultKind.CRASH, FaultKind.PAUSE) and each in self._own)
        ]

    @property
    def affects_messages(self) -> bool:
        return bool(self._on_messages)

    def wrap(self, component: Component) -> Component:
        """Returns the component to run. Its session must have a runtime of its own."""
        self._component = component
        self.session: Session = component.session
        self.listens = component.listens
        self._outer_hook = self.session.runtime.hook
        if self._at_points:
            self.session.runtime.hook = self._at_point
        return self if self._own or self._at_points else component

    async def cycle(self) -> int:
        next_up = await self._next_up()
        clock = self.session.runtime.clock
        changes = clock.changes if isinstance(clock, VirtualClock) else None
        if next_up > self.session.now:
            # With no bus it is polled anyway, and its next window must not keep a soak going.
            idle = changes is not None and changes == self._idle_after
            return NEVER if idle and not self._scenario.bus.enabled else next_up
        self._passes, self._idle_after = 0, None
        try:
            if (due := await self._component.cycle()) >= NEVER:
                self._idle_after = changes
            return due
        except (_Crash, CallFailed):
            return self.session.now + SECOND

    def deliver(self) -> None:
        """A message only wakes a daemon, so reordering messages is the same as delaying them."""
        rng = self._rng("message")
        fault = next(iter(striking(self._on_messages, self.session.now, rng)), None)
        if fault is None:
            self._sleeper.wake()
        elif fault.kind is FaultKind.DROP:
            self._sleeper.wake_in(SAFETY_POLL)
        else:
            for delay in fault.deliveries(rng):
                self._sleeper.wake_in(delay)

    async def _next_up(self) -> int:
        """When this copy of the daemon is next up."""
        ((crashed,),) = await self.session.read(
            "SELECT max(until) FROM strike WHERE daemon = :name", name=self._name
        )
        time = self.session.now if self._twin else max(self.session.now, crashed or 0)
        kind = FaultKind.DUPLICATE if self._twin else FaultKind.DOWN
        calendars = [each for each in self._own if each.fault.kind is kind]
        if any(each.at(time) for each in calendars) == self._twin:
            return time
        if self._next_cycle <= time:
            self._next_cycle = first_cycle(calendars, time, self._interval, within=self._twin)
        return self._next_cycle

    async def _at_point(self, actor: str, point: str) -> None:
        if self._outer_hook:
            await self._outer_hook(actor, point)
        self._passes += 1
        for each in self._at_points:
            if _applies_at(each.fault, point) and await self._strikes(each, point):
                await self._inject(each.fault, point)

    async def _strikes(self, calendar: Calendar, point: str) -> bool:
        """Without a rate, a fault strikes each daemon once in each window."""
        fault, now = calendar.fault, self.session.now
        window = calendar.at(now)
        if not window or not calendar.strikes(now, self._rng(point, self._passes)):
            return False
        if fault.rate is not None or fault.kind is FaultKind.FAILED_CANCEL:
            return True
        before = (
            "SELECT 1 FROM strike WHERE daemon = :name AND fault = :fault AND at >= :at LIMIT 1"
        )
        return not await self.session.read(
            before, name=self._name, fault=fault.name, at=window.start
        )

    async def _inject(self, fault: Fault, point: str) -> None:
        now, connection = self.session.now, self.session.runtime.connection
        crash = fault.kind is FaultKind.CRASH
        until = now + (fault.delay or 0) if crash and not self._twin else None
        async with connection.transaction():
            await connection.execute(_STRIKE, [fault.name, self._name, point, now, until])
            if crash:
                await count_restart(connection, self._name)
        structlog.get_logger().info("fault", fault=fault.name, kind=fault.kind.value, point=point)
        if fault.kind in (FaultKind.LOST_REPLY, FaultKind.FAILED_CANCEL):
            raise CallFailed(point)
        if crash or not await self._sleeper.pause(fault.effective_delay):
            raise _Crash

    def _rng(self, what: str, passes: int = 0) -> KeyedRng:
        identity = key_of(f"{self._name} {self._twin} {what}") ^ passes
        return self._scenario.rng(identity, self.session.now)


def _applies_at(fault: Fault, point: str) -> bool:
    service = point.partition(".")[0]
    if fault.kind is FaultKind.FAILED_CANCEL:
        return fault.has_target(service) and point == CANCELLATIONS.get(service)
    if fault.kind is FaultKind.LOST_REPLY:
        called = fault.point in (None, point.removesuffix(REPLY))
        return point.endswith(REPLY) and fault.has_target(service) and called
    return fault.point in (None, point)
