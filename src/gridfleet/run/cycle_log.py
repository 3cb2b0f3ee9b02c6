"""Lets a soak be resumed while a `pause` fault holds a daemon in the middle of a cycle.

A paused daemon holds what it has read in local variables, which cannot be stored. But a cycle is
a function of the store's answers. So those are logged, and a resumed soak runs the cycle again
against the log, with no effect, up to the pause. From there it goes on against the store.
"""

import sqlite3
import zlib
from collections.abc import Awaitable, Sequence
from contextlib import AbstractAsyncContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from gridfleet.common.bus import Bus
from gridfleet.common.loop import Component
from gridfleet.common.store.connection import Connection, Parameters
from gridfleet.common.units import SECOND
from gridfleet.common.virtual_clock import VirtualClock, VirtualTimer
from gridfleet.run.components import ComponentFactory


@dataclass
class Segment:
    """A part of a cycle that ran without a pause."""

    time: int
    setting_changes: int
    """How many had been made."""
    answers: list[tuple[int, Any]] = field(default_factory=list)
    """Each statement's checksum, with its rows, its count of rows, or the text of its error."""


class LoggedDaemon(Component):
    """Runs a daemon's cycles and its pauses, and logs the cycle that is under way."""

    def __init__(self, factory: ComponentFactory, timer: VirtualTimer, log: list[Segment]) -> None:
        self._factory = factory
        self._timer = timer
        self.wake, self.wake_in = timer.wake, timer.wake_in
        self.log = log
        self._to_replay: list[Segment] = []
        self._replaying = False

    def wrap(self, component: Component) -> Component:
        self._component = component
        self.session = component.session
        self._real = replace(component.session.runtime)
        return self

    async def cycle(self) -> int:
        self._to_replay, self.log = self.log, []
        self._begin_segment()
        try:
            return await self._component.cycle()
        except _Diverged:  # as after a crash
            return self._real.clock.now + SECOND
        finally:
            self.log = []
            self._factory.catch_up()

    async def pause(self, duration: int) -> bool:
        if not self._replaying:
            await self._timer.pause(duration)
        self._begin_segment()
        return True

    def _begin_segment(self) -> None:
        runtime, real = self.session.runtime, self._real
        self._replaying = bool(self._to_replay)
        if self._replaying:
            segment = self._to_replay.pop(0)
            self._factory.use_settings(segment.setting_changes)
            runtime.connection = _Playback(segment)
            runtime.clock, runtime.bus = VirtualClock(segment.time), Bus()
        else:
            self._factory.catch_up()
            segment = Segment(real.clock.now, self._factory.setting_changes)
            runtime.connection = _Recording(real.connection, segment)
            runtime.clock, runtime.bus = real.clock, real.bus
        self.log.append(segment)


class _Diverged(Exception):
    """The daemon's code is not what it was, so the log does not fit its cycle."""


def _checksum(statement: str) -> int:
    return zlib.crc32(statement.encode())


class _Recording(Connection):
    def __init__(self, connection: Connection, segment: Segment) -> None:
        self._connection = connection
        self._answers = segment.answers

    def transaction(self) -> AbstractAsyncContextManager[None]:
        return self._connection.transaction()

    def exclusive(self) -> AbstractAsyncContextManager[None]:
        return self._connection.exclusive()

    async def fetch(self, query: str, parameters: Parameters = ()) -> list[sqlite3.Row]:
        rows = await self._connection.fetch(query, parameters)
        table = [rows[0].keys(), *map(tuple, rows)] if rows else []
        self._answers.append((_checksum(query), table))
        return rows

    async def execute(self, statement: str, parameters: Parameters = ()) -> int:
        return await self._log(statement, self._connection.execute(statement, parameters))

    async def execute_many(self, statement: str, rows: Sequence[Parameters]) -> int:
        return await self._log(statement, self._connection.execute_many(statement, rows))

    async def _log(self, statement: str, execution: Awaitable[int]) -> int:
        try:
            count = await execution
        except sqlite3.IntegrityError as error:  # the daemon sets a row aside, and goes on
            self._answers.append((_checksum(statement), str(error)))
            raise
        self._answers.append((_checksum(statement), count))
        return count


class _Playback(Connection):
    def __init__(self, segment: Segment) -> None:
        self._answers = iter(segment.answers)

    def transaction(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def exclusive(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def fetch(self, query: str, parameters: Parameters = ()) -> list[sqlite3.Row]:
        if not (table := self._answer(query)):
            return []
        names, *rows = table
        columns = ", ".join('NULL AS "{}"'.format(name.replace('"', '""')) for name in names)
        with closing(sqlite3.connect(":memory:")) as db:
            heading = db.execute(f"SELECT {columns}")  # a Row takes its names from a cursor
            return [sqlite3.Row(heading, tuple(row)) for row in rows]

    async def execute(self, statement: str, parameters: Parameters = ()) -> int:
        return int(self._answer(statement))

    async def execute_many(self, statement: str, rows: Sequence[Parameters]) -> int:
        return int(self._answer(statement))

    def _answer(self, statement: str) -> Any:
        checksum, answer = next(self._answers, (None, None))
        if checksum != _checksum(statement):
            raise _Diverged
        if isinstance(answer, str):
            raise sqlite3.IntegrityError(answer)
        return answer
