"""`up`: one process per daemon, a broker between them, and a clock that runs."""

import asyncio
import json
import sqlite3
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import structlog

from gridfleet.analysis import health
from gridfleet.analysis.health import Health
from gridfleet.analysis.leftovers import finished
from gridfleet.analysis.record import Record
from gridfleet.analysis.summary import End
from gridfleet.common.clock import Mode
from gridfleet.common.errors import RunFailed
from gridfleet.common.logs import Logging, speak_as
from gridfleet.common.mqtt import Broker
from gridfleet.common.states import Request, among
from gridfleet.common.store.connection import Connection, ThreadedConnection
from gridfleet.common.units import show_duration
from gridfleet.daemons.registry import SERVICES
from gridfleet.run import members
from gridfleet.run.child import Child
from gridfleet.run.keeper import RENEW_EVERY, Keeper
from gridfleet.run.process import GRID

_TICK = 0.5
_HEAD_START = 0.3
_STARTUP_LIMIT = 300.0
_PACE_WINDOW = 5.0
_LATE_SHARE = 0.25
"""Of the cycles in a window, above which the fleet is not keeping up."""

_FOR_A_PERSON = {
    "assign": (Request.NEW, Request.ASSIGNMENT_APPROVED),
    "review": (Request.COMPLETED, Request.CLOSED_OUT),
}


@dataclass(frozen=True)
class Launch:
    speed: float
    broker: Broker | None = None
    without: Collection[str] = ()
    keep_running: bool = False
    until: int | None = None
    wall_limit: float | None = None
    """Wall seconds from the start of the clock."""
    logging: Logging = field(default_factory=Logging)


class Supervisor:
    def __init__(self, record: Record, launch: Launch) -> None:
        self.record = record
        self.launch = launch
        self.broker = launch.broker
        self.children: dict[str, Child] = {}
        self.started: float | None = None
        self.notices: list[str] = []
        self.daemons = members.enabled(record.scenario, launch.without)
        self.outside = [n for n in members.enabled(record.scenario) if n not in self.daemons]
        self._until = members.time_limit(record.scenario, launch.until, record.dial.now())
        self._stop = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._pace = (0.0, 0, 0)
        """When the present window began, and the cycles and late cycles until then."""

    def stop(self) -> None:
        self._stop.set()

    async def run(self, glance: Callable[[], None]) -> End:
        """`glance` is called about twice a wall second."""
        speak_as("supervisor", lambda: self.record.dial.now())
        self.record.dial.require_stopped("run `gridfleet up` on this database")
        async with ThreadedConnection.open(Path(self.record.file)) as connection:
            keeper = Keeper(connection, self._until)
            try:
                await self._start_broker(connection)
                await keeper.claim(Mode.UP, self.broker)
                await self._start_daemons(connection, keeper, glance)
                return await self._watch(keeper, glance)
            finally:
                try:
                    await keeper.halt()
                finally:
                    await self._stop_children()
                await keeper.release()

    def _adopt(self, connection: Connection, name: str, module: str, arguments: list[str]) -> Child:
        async def count_restart(name: str) -> None:
            with suppress(sqlite3.OperationalError):  # only a statistic; the run matters more
                async with connection.transaction():
                    await connection.execute(
                        """INSERT INTO member (name, restarts) VALUES (?, 1)
                           ON CONFLICT DO UPDATE SET restarts = restarts + 1""",
                        [name],
                    )

        self.children[name] = Child(name, module, arguments, count_restart)
        return self.children[name]

    async def _start_broker(self, connection: Connection) -> None:
        if self.broker or not self.record.scenario.bus.enabled:
            return
        child = self._adopt(connection, "broker", "gridfleet.run.broker", ["0"])
        process = await child.spawn()
        port = (await process.stdout.readline()).strip() if process.stdout else b""
        self._tasks.append(asyncio.create_task(child.keep_alive()))
        if not port:
            raise RunFailed("the embedded broker did not start; --broker uses another")
        child.arguments = [port.decode()]  # should it die, the daemons look for it there
        self.broker = Broker("127.0.0.1", int(port))

    async def _start_daemons(
        self, connection: Connection, keeper: Keeper, glance: Callable[[], None]
    ) -> None:
        """The clock starts when every member has sent its first heartbeat."""
        began = time.time()
        shared = [self.record.file, str(self._until), json.dumps(asdict(self.launch.logging))]
        for name in (GRID, *self.daemons):
            child = self._adopt(connection, name, "gridfleet.run.process", [name, *shared])
            await child.spawn()
            self._tasks.append(asyncio.create_task(child.keep_alive()))
        while not all((member.beat or 0) > began for member in self._members()):
            if time.time() - began > _STARTUP_LIMIT:
                raise RunFailed(f"the daemons were not ready after {_STARTUP_LIMIT:.0f} s")
            await keeper.renew(0)
            glance()
            if await self._pause(_TICK / 2):
                return
        await keeper.renew(self.launch.speed, head_start=_HEAD_START)
        self.started = time.time() + _HEAD_START
        self._pace = (self.started, *self._cycles())

    async def _watch(self, keeper: Keeper, glance: Callable[[], None]) -> End:
        renewed = time.time()
        while not await self._pause(self._tick()):
            if time.time() - renewed >= RENEW_EVERY:
                await keeper.renew(self.launch.speed)
                renewed = time.time()
            if time.time() - self._pace[0] >= _PACE_WINDOW:
                self._check_pace()
            glance()
            if end := self._end():
                return end
        return End.STOPPED

    def _tick(self) -> float:
        wall_limit = self.launch.wall_limit
        if wall_limit is None or self.started is None:
            return _TICK
        return max(0, min(_TICK, self.started + wall_limit - time.time()))

    def _end(self) -> End | None:
        dial, launch = self.record.dial, self.launch
        if not launch.keep_running and finished(self.record.db):
            return End.FINISHED
        if dial.running and dial.seconds_until(self._until) < -_HEAD_START:
            return End.LIMIT
        if self._tick() == 0:
            return End.LIMIT
        if launch.keep_running or self.outside or self._awaits_a_person():
            return None
        idle = all(member.idle_since(dial.changes) for member in self._members())
        return End.STUCK if idle and self.record.dial.changes == dial.changes else None

    def _awaits_a_person(self) -> bool:
        operator = self.record.scenario.settings_of("operator")
        statuses = [
            status
            for duty, waiting in _FOR_A_PERSON.items()
            if not (operator.enabled and getattr(operator, duty))
            for status in waiting
        ]
        query = f"SELECT 1 FROM request WHERE state IN {among(statuses)} AND due IS NOT NULL"
        return bool(self.record.db.execute(query).fetchall())

    def _members(self) -> list[Health]:
        known = health.members(self.record.db)
        unheard = Health("", None, None, None, None, 0, 0, 0, 0)
        return [known.get(name, unheard) for name in (*SERVICES, *self.daemons)]

    def _cycles(self) -> tuple[int, int]:
        everyone = self._members()
        return sum(each.cycles for each in everyone), sum(each.late for each in everyone)

    def _check_pace(self) -> None:
        _, cycles_before, late_before = self._pace
        cycles, late = self._cycles()
        self._pace = (time.time(), cycles, late)
        behind = late - late_before > max(_LATE_SHARE * (cycles - cycles_before), 5)
        if behind and not self.notices:
            worst = max(self._members(), key=lambda member: member.lag)
            self.notices.append(
                f"The fleet cannot keep up with --speed {self.launch.speed:g}: {worst.name} ran "
                f"{show_duration(worst.lag)} of simulated time late, so waits and latencies come "
                "out too long. Lower the speed, or use `gridfleet soak`."
            )
            structlog.get_logger().warning(self.notices[0])

    async def _pause(self, seconds: float) -> bool:
        """Wait a little, and say whether to stop. A child that keeps crashing ends the run."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stop.wait(), seconds)
        for task in self._tasks:
            if task.done():
                task.result()
        return self._stop.is_set()

    async def _stop_children(self) -> None:
        daemons = [child for name, child in self.children.items() if name != "broker"]
        await asyncio.gather(*(child.stop() for child in daemons))
        if broker := self.children.get("broker"):
            await broker.stop()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self.started is not None:
            self._check_pace()
