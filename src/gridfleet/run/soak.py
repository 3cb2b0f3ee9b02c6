"""Runs the whole fleet in one process, on virtual time.

Each commit stores a checkpoint of what otherwise lives in memory. So a soak that is stopped or
killed, and then resumed, has the history of one that was not.
"""

import sqlite3
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from pydantic import BaseModel

from gridfleet.analysis import history, invariants
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.verdict import End, finished
from gridfleet.common.bus import Bus
from gridfleet.common.clock import LEASE, Mode, StoredClock
from gridfleet.common.loop import Component, serve
from gridfleet.common.session import Hook, Runtime
from gridfleet.common.store import schema
from gridfleet.common.store.connection import InlineConnection
from gridfleet.common.units import HORIZON, NEVER
from gridfleet.common.virtual_clock import Booking, Loop, Schedule, VirtualClock, VirtualTimer
from gridfleet.core.actions import SETTING_CHANGED
from gridfleet.daemons import SERVICES
from gridfleet.run import components, diracx_forwarder, metadata
from gridfleet.run.cycle_log import LoggedDaemon, Segment
from gridfleet.run.plugin_changes import record_joining, require_plugins
from gridfleet.settings.faults import FaultKind

_PROGRESS_EVERY = 0.2
_COMMIT_EVERY = 1.0
_WORK_PER_COMMIT = 50
"""A slow commit is followed by so many times as much work, as far as the lease allows."""
_CHECK_GROWTH = 1.25
"""A check reads all history. Spaced like this, they cost about five final checks together."""


class Checkpoint(BaseModel):
    """A soak between two turns. Its keys are those of `components.label`."""

    now: int
    """What the stored clock showed. Once that has moved, the checkpoint is of no use."""
    version: tuple[int, ...] = ()
    """Tells whether anyone else has changed the database since."""
    changes: int = 0
    last_change: int
    last_turn: tuple[int, int]
    bookings: dict[str, Booking] = {}
    paused_cycles: dict[str, list[Segment]] = {}


class Soak:
    def __init__(
        self,
        run_db: RunDatabase,
        *,
        until: int | None = None,
        without: Collection[str] = (),
        hook: Hook | None = None,
        fail_fast: bool = False,
    ) -> None:
        diracx_forwarder.refuse_in_a_soak(run_db.scenario)
        self._run_db = run_db
        self._hook = hook
        self._check_at = 0.0
        self._commit_at = self._progress_at = 0.0
        self._violations: list[invariants.Violation] = []
        self._daemons = components.enabled(run_db.scenario, without)
        require_plugins(run_db, self._daemons)
        self._left_out = [components.known_name(n, run_db.scenario.daemon_names) for n in without]
        self._connection = InlineConnection(run_db.db)
        self._stored = StoredClock()
        self.clock = VirtualClock(run_db.clock_state.now())
        self.until = components.time_limit(
            run_db.scenario, until, self.clock.now, has_run=run_db.has_run
        )
        self._runtime = Runtime(
            self._connection, self.clock, Bus(), self._check if fail_fast else hook
        )
        self._schedule = Schedule(self.clock, self.until, polling=not run_db.scenario.bus.enabled)
        self._timers: dict[str, VirtualTimer] = {}
        self._logged: dict[str, LoggedDaemon] = {}

    def stop(self) -> None:
        """End the run when the current turn is over."""
        self._schedule.stopped = True

    async def run(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """`on_progress` is called a few times a wall second, between two cycles."""
        self._run_db.clock_state.require_stopped("soak this database")
        loops: list[Loop] = []
        try:
            await self._claim_clock()
            loops = await self._make_loops()
            with schema.room_for(self._run_db.db, sum(self._run_db.scenario.farm.values())):
                await self._run_to_end(loops, on_progress)
        except BaseException:
            await self._abandon()
            raise
        finally:
            for loop in loops:
                loop.close()

    async def _claim_clock(self) -> None:
        async with self._connection.transaction():
            await self._stored.read(self._connection)
            await self._stored.claim(self._connection, Mode.SOAK)
            await metadata.record_start(self._connection, self._left_out)

    async def _run_to_end(self, loops: list[Loop], on_progress: Callable[[], None]) -> None:
        try:
            await self._schedule.run(loops, partial(self._attend, on_progress))
        except sqlite3.OperationalError:  # such as a full disk, which may have cut a cycle short
            raise
        except BaseException:
            await self._commit(End.STOPPED)
            raise
        await self._commit(self._settle_clock())

    async def _check(self, actor: str, point: str) -> None:
        """For `fail_fast`. It is timed by the count of changes, so every replay stops alike."""
        if self.clock.changes > self._check_at and not self._violations:
            self._check_at = self.clock.changes * _CHECK_GROWTH
            self._violations = invariants.verify(self._run_db, at_rest=False)
            if self._violations:
                self.stop()
        if self._hook:
            await self._hook(actor, point)

    async def _make_loops(self) -> list[Loop]:
        scenario, made = self._run_db.scenario, []
        checkpoint = self._stored_checkpoint()
        self._schedule.last_turn = checkpoint.last_turn
        self.clock.changes, self.clock.last_change = checkpoint.changes, checkpoint.last_change
        await record_joining(self._runtime, self._run_db)
        factory = components.ComponentFactory(self._run_db, self._runtime)
        self._runtime.bus.subscribe([SETTING_CHANGED], factory.catch_up)  # no one else can write
        twins = components.twins(scenario, self._daemons)
        for name in (*SERVICES, *self._daemons):
            for twin in (False, True) if name in twins else (False,):
                made.append(await self._make(factory, checkpoint, name, twin=twin))
        if checkpoint.version != self._version():
            await self._announce_outside_change()
        return [serve(component, timer) for component, timer in made]

    async def _make(
        self, factory: components.ComponentFactory, checkpoint: Checkpoint, name: str, *, twin: bool
    ) -> tuple[Component, VirtualTimer]:
        scenario, label = self._run_db.scenario, components.label(name, twin=twin)
        interval, booking = components.interval(scenario, name), checkpoint.bookings.get(label)
        timer = self._timers[label] = self._schedule.timer(interval, booking)
        pauses = any(fault.has_target(name) for fault in scenario.faults_of(FaultKind.PAUSE))
        if name in SERVICES or not pauses:
            return await factory.make_for_fleet(name, timer, twin=twin), timer
        log = checkpoint.paused_cycles.get(label, [])
        logged = self._logged[label] = LoggedDaemon(factory, timer, log)
        return logged.wrap(await factory.make_for_fleet(name, logged, twin=twin)), timer

    async def _announce_outside_change(self) -> None:
        """Every daemon listens for a new setting, and faults on messages apply to this one too."""
        await self.clock.note_change(self._connection)
        self._runtime.bus.publish({SETTING_CHANGED.topic: 1}, self.clock.now)
        for name in SERVICES:
            self._timers[name].wake()

    async def _attend(self, on_progress: Callable[[], None]) -> None:
        if (began := time.monotonic()) > self._commit_at:
            await self._commit()
            work = min((time.monotonic() - began) * _WORK_PER_COMMIT, LEASE / 2)
            self._commit_at = time.monotonic() + max(work, _COMMIT_EVERY)
        if began > self._progress_at:
            if self._run_db.moved:
                self.stop()
            on_progress()
            self._progress_at = time.monotonic() + _PROGRESS_EVERY

    def _settle_clock(self) -> End:
        """Idle cycles after the last change are not part of the run."""
        done = finished(self._run_db.db)
        awaits_a_person = self.until < HORIZON and self._run_db.open_outages
        if done or (self._schedule.exhausted and not awaits_a_person):
            self.clock.now = self.clock.last_change
            return End.FINISHED if done else End.STUCK
        if self._schedule.stopped:
            return End.STOPPED
        self.clock.now = max(self.clock.now, self.until)
        return End.LIMIT

    async def _commit(self, end: End | None = None) -> None:
        """Make all so far durable, with its time and its checkpoint. An end frees the clock."""
        connection, stored = self._connection, self._stored
        async with connection.transaction():
            await stored.read(connection)
            stored.now = self.clock.now
            await stored.renew(connection, speed=0)
            checkpoint = self._checkpoint().model_dump_json()
            await connection.execute("REPLACE INTO meta VALUES ('checkpoint', ?)", [checkpoint])
            if end:
                await metadata.record_end(connection, end, self._violations)
                await stored.release(connection)
        connection.flush()

    async def _abandon(self) -> None:
        """Go back to the last commit, and free the clock."""
        db = self._run_db.db
        with suppress(sqlite3.OperationalError):  # then the lease expires by itself
            db.rollback()
            await self._stored.release(InlineConnection(db))

    def _checkpoint(self) -> Checkpoint:
        schedule, now = self._schedule, self.clock.now
        checkpoint = Checkpoint(
            now=now,
            changes=self.clock.changes,
            last_change=self.clock.last_change,
            last_turn=min(schedule.last_turn, (now, NEVER)),
        )
        if not (schedule.in_turn or schedule.exhausted):  # else every component starts afresh
            checkpoint.version = self._version()
            checkpoint.bookings = {
                label: timer.booking for label, timer in self._timers.items() if timer.booked
            }
            checkpoint.paused_cycles = {label: each.log for label, each in self._logged.items()}
        return checkpoint

    def _stored_checkpoint(self) -> Checkpoint:
        now = self.clock.now
        for (text,) in self._run_db.db.execute("SELECT value FROM meta WHERE name = 'checkpoint'"):
            if (checkpoint := Checkpoint.model_validate_json(text)).now == now:
                return checkpoint
        return Checkpoint(now=now, version=self._version(), last_change=now, last_turn=(now, -1))

    def _version(self) -> tuple[int, ...]:
        run_db = self._run_db
        ((plugins,),) = run_db.db.execute("SELECT count(*) FROM plugin")
        return run_db.clock_state.changes, history.length(run_db.db), plugins
