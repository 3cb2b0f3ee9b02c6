"""Injects the faults that affect daemons, and not the grid: the same under `up` and in a soak.

A daemon keeps nothing between cycles, so to crash it is to drop its cycle where it stands.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol

import structlog

from gridfleet.common.clock import StoredClock
from gridfleet.common.live_timer import is_set_within
from gridfleet.common.loop import Component
from gridfleet.common.rng import KeyedRng, key_of
from gridfleet.common.session import Session
from gridfleet.common.units import HOUR, NEVER, SECOND
from gridfleet.daemons import SERVICES
from gridfleet.run.metadata import count_restart
from gridfleet.services.service import REPLY, CallFailed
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
        self, scenario: SharedSettings, name: str, sleeper: Sleeper, *, twin: bool
    ) -> None:
        self._scenario = scenario
        self._name = name
        self._sleeper = sleeper
        self._twin = twin
        self._passes = 0
        faults = () if name in SERVICES else scenario.faults
        self._own = [fault for fault in faults if fault.has_target(name)]
        self._on_messages = [fault for fault in faults if fault.target == MESSAGES]
        self._at_points = [
            fault
            for fault in faults
            if fault.kind in (FaultKind.LOST_REPLY, FaultKind.FAILED_CANCEL)
            or (fault.kind in (FaultKind.CRASH, FaultKind.PAUSE) and fault.has_target(name))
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
        if next_up > self.session.now:
            return next_up
        self._passes = 0
        try:
            return await self._component.cycle()
        except (_Crash, CallFailed):
            return self.session.now + SECOND

    def deliver(self) -> None:
        """A message only wakes a daemon, so reordering messages is the same as delaying them."""
        rng = self._rng("message")
        fault = next((f for f in self._on_messages if f.strikes(self.session.now, rng)), None)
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
        if self._twin:
            duplicates = [f for f in self._own if f.kind is FaultKind.DUPLICATE and time < f.end]
            return min((max(fault.at, time) for fault in duplicates), default=NEVER)
        for fault in sorted(self._own, key=lambda fault: fault.at):
            if fault.kind is FaultKind.DOWN and fault.at <= time < fault.end:
                time = fault.end
        return time

    async def _at_point(self, point: str) -> None:
        if self._outer_hook:
            await self._outer_hook(point)
        self._passes += 1
        for fault in self._at_points:
            if _applies_at(fault, point) and await self._strikes(fault, point):
                await self._inject(fault, point)

    async def _strikes(self, fault: Fault, point: str) -> bool:
        if not fault.strikes(self.session.now, self._rng(point, self._passes)):
            return False
        if fault.rate is not None or fault.kind is FaultKind.FAILED_CANCEL:
            return True
        before = "SELECT 1 FROM strike WHERE daemon = :name AND fault = :fault LIMIT 1"
        return not await self.session.read(before, name=self._name, fault=fault.name)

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


class LiveSleeper:
    """Turns simulated delays into wall time, for one live daemon."""

    def __init__(self, wake: Callable[[], None], clock: StoredClock, stop: asyncio.Event) -> None:
        self.wake = wake
        self._clock = clock
        self._stop = stop

    def wake_in(self, delay: int) -> None:
        asyncio.get_running_loop().call_later(self._seconds(delay), self.wake)

    async def pause(self, duration: int) -> bool:
        return not await is_set_within(self._stop, self._seconds(duration))

    def _seconds(self, duration: int) -> float:
        speed = self._clock.clock_state.speed
        return duration / SECOND / speed if speed else 0
