"""`up`: one process per daemon, a broker between them, and a clock that runs."""

import asyncio
import json
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import structlog

from gridfleet.analysis import checker, health
from gridfleet.analysis.finish import End, finished
from gridfleet.analysis.health import Health
from gridfleet.analysis.record import Record
from gridfleet.common.clock import Mode
from gridfleet.common.errors import RunFailed
from gridfleet.common.logs import Logging, speak_as
from gridfleet.common.mqtt import EMBEDDED_PASSWORD, Broker, EmbeddedBroker
from gridfleet.common.states import Request, among
from gridfleet.daemons.model import external
from gridfleet.daemons.registry import SERVICES
from gridfleet.run import members
from gridfleet.run.child import Child
from gridfleet.run.database import open_record
from gridfleet.run.keeper import RENEW_EVERY, Keeper
from gridfleet.run.listener import Listener
from gridfleet.run.pace import Pace
from gridfleet.run.peer import token_unless_users_are_known
from gridfleet.run.process import GRID

BROKER = "broker"
WEB = "web"

_TICK = 0.5
_HEAD_START = 0.3
_STARTUP_LIMIT = 300.0
_REST_PER_CHECK = 4

_FOR_A_PERSON = {
    "assign": (Request.NEW, Request.ASSIGNMENT_APPROVED),
    "review": (Request.COMPLETED, Request.CLOSED_OUT),
}


@dataclass(frozen=True)
class Launch:
    speed: float
    broker: Broker | None = None
    listener: Listener | None = None
    """Where the web server is to answer."""
    without: Collection[str] = ()
    keep_running: bool = False
    until: int | None = None
    wall_limit: float | None = None
    """Wall seconds from the start of the clock."""
    fail_fast: bool = False
    logging: Logging = field(default_factory=Logging)


class Supervisor:
    def __init__(self, record: Record, launch: Launch) -> None:
        self.record = record
        self.launch = launch
        self.broker = launch.broker
        self.children: dict[str, Child] = {}
        self.started: float | None = None
        self._violations: list[checker.Violation] = []
        """Those that stopped the run, under `fail_fast`."""
        self.daemons = members.enabled(record.scenario, launch.without)
        self.outside = [n for n in members.enabled(record.scenario) if n not in self.daemons]
        self._until = members.time_limit(record.scenario, launch.until, record.dial.now())
        self._secrets = launch.broker.secrets if launch.broker else {}
        self._stop = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._pace: Pace | None = None

    def stop(self) -> None:
        self._stop.set()

    async def run(self, glance: Callable[[], None]) -> None:
        """`glance` is called about twice a wall second."""
        speak_as("supervisor", lambda: self.record.dial.now())
        self.record.dial.require_stopped("run `gridfleet up` on this database")
        async with Keeper.open(Path(self.record.file), self._until) as keeper:
            await keeper.claim(Mode.UP)
            keeper.note_left_out(self.outside)
            end = End.STOPPED
            try:
                await self._start_broker(keeper)
                if listener := self.launch.listener:
                    self._tasks.append(asyncio.create_task(self._serve_web(keeper, listener)))
                await self._start_daemons(keeper, glance)
                if self.launch.fail_fast:
                    self._tasks.append(asyncio.create_task(self._check_invariants()))
                end = await self._watch(keeper, glance)
            finally:
                try:
                    await keeper.halt()
                finally:
                    await self._stop_children()
                self._check_pace(keeper, last=True)
                keeper.note_end(end, self._violations)
                await keeper.release(at_last_change=end in (End.FINISHED, End.STUCK))

    def heard(self, name: str, known: Mapping[str, Health]) -> bool:
        """Whether this child's present process has sent a heartbeat."""
        process = self.children[name].process
        return process is not None and all(
            member in known and known[member].pid == process.pid
            for member in (SERVICES if name == GRID else [name])
        )

    async def _start_broker(self, keeper: Keeper) -> None:
        if not self.broker and self.record.scenario.bus.enabled:
            password = token_unless_users_are_known("127.0.0.1")
            child = self.children[BROKER] = Child(
                BROKER, "gridfleet.run.broker", ["0"], secrets={EMBEDDED_PASSWORD: password or ""}
            )
            process = await child.spawn()
            port = (await process.stdout.readline()).decode().strip() if process.stdout else ""
            self._tasks.append(asyncio.create_task(child.keep_alive(keeper.note_restart)))
            if not port.isdecimal():
                why = port or "see its log"
                raise RunFailed(f"the embedded broker did not start ({why}); --broker uses another")
            child.arguments = [port]  # should it die, the daemons look for it there
            self.broker = EmbeddedBroker("127.0.0.1", int(port), password=password)
        if self.broker:
            await keeper.announce(self.broker)

    async def _serve_web(self, keeper: Keeper, listener: Listener) -> None:
        """The server starts when it is first called, so a run that nobody visits pays nothing."""
        if await listener.called(self._stop):
            descriptor = listener.socket.fileno()
            child = self.children[WEB] = Child(
                WEB,
                "gridfleet.web.server",
                [self.record.file, str(descriptor), json.dumps(asdict(self.launch.logging))],
                secrets=listener.secrets | self._secrets,
                descriptors=[descriptor],
            )
            await child.keep_alive(keeper.note_restart)

    async def _start_daemons(self, keeper: Keeper, glance: Callable[[], None]) -> None:
        """The clock starts when every member has sent its first heartbeat."""
        began, names = time.monotonic(), (GRID, *self.daemons)
        shared = [self.record.file, str(self._until), json.dumps(asdict(self.launch.logging))]
        shared += [str(plugin.path) for plugin in self.record.plugins]
        for name in names:
            child = self.children[name] = Child(
                name, "gridfleet.run.process", [name, *shared], secrets=self._secrets
            )
            await child.spawn()
            self._tasks.append(asyncio.create_task(child.keep_alive(keeper.note_restart)))
        while True:
            known = health.members(self.record.db)
            if not (awaited := [name for name in names if not self.heard(name, known)]):
                break
            if time.monotonic() - began > _STARTUP_LIMIT:
                raise RunFailed(f"not ready after {_STARTUP_LIMIT:.0f} s: {', '.join(awaited)}")
            await keeper.renew(0)
            glance()
            if await self._pause(_TICK / 2):
                return
        await keeper.renew(self.launch.speed, head_start=_HEAD_START)
        self.started = time.time() + _HEAD_START
        self._pace = Pace(self.launch.speed, self._members(), time.monotonic())
        glance()

    async def _watch(self, keeper: Keeper, glance: Callable[[], None]) -> End:
        renewed = time.monotonic()
        while not await self._pause(self._tick()):
            if time.monotonic() - renewed >= RENEW_EVERY:
                await keeper.renew(self.launch.speed)
                renewed = time.monotonic()
            self._check_pace(keeper)
            glance()
            if end := self._end():
                return end
        return End.STOPPED

    async def _check_invariants(self) -> None:
        """In a thread, since the clock stops unless it is renewed; a fifth of the time at most."""

        def check(path: Path) -> list[checker.Violation]:
            with open_record(path) as record:
                return checker.verify(record, at_rest=False)

        while not self._stop.is_set():
            began = time.monotonic()
            self._violations = await asyncio.to_thread(check, Path(self.record.file))
            if self._violations:
                self.stop()
            rest = max(_TICK, (time.monotonic() - began) * _REST_PER_CHECK)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), rest)

    def _tick(self) -> float:
        wall_limit = self.launch.wall_limit
        if wall_limit is None or self.started is None:
            return _TICK
        return max(0, min(_TICK, self.started + wall_limit - time.time()))

    def _end(self) -> End | None:
        dial, launch = self.record.dial, self.launch
        if self.record.moved:
            return End.STOPPED
        if not launch.keep_running and finished(self.record.db):
            return End.FINISHED
        if dial.running and dial.seconds_until(self._until) < -_HEAD_START:
            return End.LIMIT
        if self._tick() == 0:
            return End.LIMIT
        if launch.keep_running or self.outside:
            return None
        idle = all(member.idle_since(dial.changes) for member in self._members())
        if not idle or self._awaits_a_person() or self._awaits_an_outsider():
            return None
        return End.STUCK if self.record.dial.changes == dial.changes else None

    def _awaits_an_outsider(self) -> bool:
        return bool(self.record.db.execute(external.AWAITED).fetchone()[0])

    def _awaits_a_person(self) -> bool:
        operator = self.record.in_force().settings_of("operator")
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

    def _check_pace(self, keeper: Keeper, *, last: bool = False) -> None:
        notice = self._pace and self._pace.check(self._members(), time.monotonic(), last=last)
        if notice:
            keeper.note(notice)
            structlog.get_logger().warning(notice)

    async def _pause(self, seconds: float) -> bool:
        """Wait a little, and say whether to stop. A child that keeps crashing ends the run."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stop.wait(), seconds)
        for task in self._tasks:
            if task.done():
                task.result()
        return self._stop.is_set()

    async def _stop_children(self) -> None:
        self.stop()
        daemons = [child for name, child in self.children.items() if name != BROKER]
        await asyncio.gather(*(child.stop() for child in daemons))
        if broker := self.children.get(BROKER):
            await broker.stop()
        await asyncio.gather(*self._tasks, return_exceptions=True)
