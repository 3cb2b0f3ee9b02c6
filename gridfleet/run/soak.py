"""Runs the whole fleet in one process, on virtual time."""

import asyncio
import json
import time
from collections.abc import Callable, Collection

from gridfleet.analysis import checker
from gridfleet.analysis.finish import NOTE_STUCK, finished
from gridfleet.analysis.record import NOTE_LEFT_OUT, Record
from gridfleet.analysis.summary import End
from gridfleet.common.bus import Bus
from gridfleet.common.clock import LEASE, Mode, StoredClock
from gridfleet.common.loop import serve
from gridfleet.common.session import Hook, Runtime
from gridfleet.common.store import schema
from gridfleet.common.store.connection import InlineConnection
from gridfleet.common.virtual import Schedule, VirtualClock
from gridfleet.daemons.model.actions import SETTING_CHANGED
from gridfleet.daemons.registry import SERVICES
from gridfleet.run import courier, members

_GLANCE = 0.2
_COMMIT_EVERY = 1.0
_WORK_PER_COMMIT = 50
"""A slow commit is followed by so many times as much work, as far as the lease allows."""
_CHECK_GROWTH = 1.25
"""A check reads all history. Spaced like this, they cost about five final checks together."""


class _Violated(Exception):
    pass


class Soak:
    def __init__(
        self,
        record: Record,
        *,
        until: int | None = None,
        without: Collection[str] = (),
        hook: Hook | None = None,
        fail_fast: bool = False,
    ) -> None:
        courier.refuse_in_a_soak(record.scenario)
        record.require_plugins()
        self._record = record
        self._hook = hook
        self._check_at = 0.0
        self.failed_fast = False
        self._daemons = members.enabled(record.scenario, without)
        self._left_out = [members.known_name(n, record.scenario.daemon_names) for n in without]
        self._connection = InlineConnection(record.db)
        self._stored = StoredClock()
        self.clock = VirtualClock(record.dial.now())
        self.until = members.time_limit(record.scenario, until, self.clock.now)
        self._runtime = Runtime(
            self._connection, self.clock, Bus(), self._check if fail_fast else hook
        )
        self._schedule = Schedule(self.clock, self.until, polling=not record.scenario.bus.enabled)
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        self._schedule.stop()

    async def run(self, glance: Callable[[], None] = lambda: None) -> End:
        """`glance` is called a few times a wall second, between two cycles."""
        self._record.dial.require_stopped("soak this database")
        async with self._connection.transaction():
            await self._stored.read(self._connection)
            await self._stored.claim(self._connection, Mode.SOAK)
            await self._connection.execute(NOTE_LEFT_OUT, {"names": json.dumps(self._left_out)})
        tasks = await self._start()
        try:
            with schema.room_for(self._record.db, sum(self._record.scenario.farm.values())):
                await self._watch(tasks, glance)
            if (end := self._settle_clock()) is End.STUCK:
                async with self._connection.transaction():
                    await self._connection.execute(NOTE_STUCK)
        except _Violated:
            end, self.failed_fast = End.STOPPED, True
        finally:
            for task in tasks:
                task.cancel()
            await self._commit(release=True)
        return end

    async def _check(self, point: str) -> None:
        """Goes by the count of changes, so that every replay stops at the same transaction."""
        if self.clock.changes > self._check_at:
            self._check_at = self.clock.changes * _CHECK_GROWTH
            if checker.verify(self._record, at_rest=False):
                raise _Violated
        if self._hook:
            await self._hook(point)

    async def _start(self) -> list[asyncio.Task[None]]:
        scenario, loops = self._record.scenario, []
        roster = members.Roster(self._record, self._runtime)
        self._runtime.bus.subscribe([SETTING_CHANGED], roster.catch_up)  # no one else can write
        twins = members.twins(scenario, self._daemons)
        for name in (*SERVICES, *self._daemons):
            for twin in (False, True) if name in twins else (False,):
                alarm = self._schedule.alarm(members.interval(scenario, name))
                loops.append((await roster.enlist(name, alarm, twin=twin), alarm))
        return [asyncio.create_task(serve(*loop), name=loop[0].session.actor) for loop in loops]

    async def _watch(self, tasks: list[asyncio.Task[None]], glance: Callable[[], None]) -> None:
        commit_at, pending = 0.0, set(tasks)
        while pending:
            if (began := time.monotonic()) > commit_at:
                await self._commit()
                work = min((time.monotonic() - began) * _WORK_PER_COMMIT, LEASE / 2)
                commit_at = time.monotonic() + max(work, _COMMIT_EVERY)
            done, pending = await asyncio.wait(
                pending, timeout=_GLANCE, return_when=asyncio.FIRST_EXCEPTION
            )
            for task in done:
                task.result()
            glance()

    def _settle_clock(self) -> End:
        """Idle cycles after the last change are not part of the run."""
        if self._schedule.exhausted or finished(self._record.db):
            self.clock.now = self.clock.last_change
            return End.STUCK
        if self._stopped:
            return End.STOPPED
        self.clock.now = max(self.clock.now, self.until)
        return End.LIMIT

    async def _commit(self, *, release: bool = False) -> None:
        """The stored clock moves only with what is committed, so a killed soak can be resumed."""
        connection, stored = self._connection, self._stored
        async with connection.transaction():
            await stored.read(connection)
            stored.now = self.clock.now if release else self.clock.last_change
            await stored.renew(connection, speed=0)
            if release:
                await stored.release(connection)
        connection.flush()
