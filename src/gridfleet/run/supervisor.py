"""`up`: one process per daemon, a broker between them, and a clock that runs."""

import asyncio
import json
import pickle
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryFile

import structlog

from gridfleet.analysis import health, invariants
from gridfleet.analysis.health import ComponentHealth
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.verdict import End, finished
from gridfleet.common.clock import Mode
from gridfleet.common.errors import RunFailed
from gridfleet.common.live_timer import is_set_within
from gridfleet.common.logs import Logging, set_log_context
from gridfleet.common.mqtt import EMBEDDED_PASSWORD, Broker, EmbeddedBroker
from gridfleet.common.states import Request, among
from gridfleet.core import external_jobs
from gridfleet.daemons import SERVICES
from gridfleet.run import components, step
from gridfleet.run.clock_lease import RENEW_EVERY, ClockLease
from gridfleet.run.database import open_run
from gridfleet.run.listener import Listener
from gridfleet.run.monitors import LagMonitor, SilenceMonitor
from gridfleet.run.peer import token_unless_users_are_known
from gridfleet.run.plugin_changes import record_joining, require_plugins
from gridfleet.run.process import GRID
from gridfleet.run.subprocesses import GRACE, LAST_PAGE_GRACE, Child

BROKER = "broker"
WEB = "web"

_TICK = 0.5
_HEAD_START = 0.3
_STARTUP_LIMIT = 300.0
_REST_PER_CHECK = 4

_OPERATOR_DUTIES = {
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
    def __init__(self, run_db: RunDatabase, launch: Launch) -> None:
        self.run_db = run_db
        self.launch = launch
        self.broker = launch.broker
        self.children: dict[str, Child] = {}
        self.started: float | None = None
        self._violations: list[invariants.Violation] = []
        """Those that stopped the run, under `fail_fast`."""
        self.daemons = components.enabled(run_db.scenario, launch.without)
        require_plugins(run_db, self.daemons)
        self.outside = [n for n in components.enabled(run_db.scenario) if n not in self.daemons]
        self._until = components.time_limit(
            run_db.scenario, launch.until, run_db.clock_state.now(), has_run=run_db.has_run
        )
        self._secrets = launch.broker.secrets if launch.broker else {}
        self._stop = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._web_task: asyncio.Task[None] | None = None
        self._lag: LagMonitor | None = None
        self._silence = SilenceMonitor()

    def stop(self) -> None:
        self._stop.set()

    async def run(self, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called about twice a wall second."""
        set_log_context("supervisor", lambda: self.run_db.clock_state.now())
        self.run_db.clock_state.require_stopped("run `gridfleet up` on this database")
        async with step.attach(self.run_db) as runtime:
            await record_joining(runtime, self.run_db)
        # A daemon that restarts must run the versions that were recorded, whatever is edited.
        with TemporaryFile() as plugins:
            pickle.dump(self.run_db.scenario.plugins, plugins)
            plugins.flush()
            await self._run(plugins.fileno(), on_progress)

    async def _run(self, plugins: int, on_progress: Callable[[], None]) -> None:
        async with ClockLease.open(Path(self.run_db.file), self._until) as lease:
            await lease.claim(Mode.UP, self.outside, self.launch.speed)
            end = End.STOPPED
            try:
                await self._start_broker(lease)
                if listener := self.launch.listener:
                    self._web_task = asyncio.create_task(self._serve_web(lease, listener))
                await self._start_daemons(lease, plugins, on_progress)
                if self.launch.fail_fast:
                    self._tasks.append(asyncio.create_task(self._check_invariants()))
                end = await self._watch(lease, on_progress)
            finally:
                async with self._web_closing():
                    try:
                        await lease.halt()
                    finally:
                        await self._stop_children()
                    self._check_lag(lease, last=True)
                    lease.record_end(end, self._violations)
                    await lease.release(at_last_change=end in (End.FINISHED, End.STUCK))

    def has_heartbeat(self, name: str, known: Mapping[str, ComponentHealth]) -> bool:
        """Whether this child's current process has sent a heartbeat."""
        process = self.children[name].process
        return process is not None and all(
            component in known and known[component].pid == process.pid
            for component in (SERVICES if name == GRID else [name])
        )

    async def _start_broker(self, lease: ClockLease) -> None:
        if not self.broker and self.run_db.scenario.bus.enabled:
            password = token_unless_users_are_known("127.0.0.1")
            child = self.children[BROKER] = Child(
                BROKER, "gridfleet.run.broker", ["0"], secrets={EMBEDDED_PASSWORD: password or ""}
            )
            process = await child.spawn()
            port = (await process.stdout.readline()).decode().strip() if process.stdout else ""
            self._tasks.append(asyncio.create_task(child.keep_alive(lease.count_restart)))
            if not port.isdecimal():
                why = port or "see its log"
                raise RunFailed(f"the embedded broker did not start ({why}); --broker uses another")
            child.arguments = [port]  # should it die, the daemons look for it there
            self.broker = EmbeddedBroker("127.0.0.1", int(port), password=password)
        if self.broker:
            await lease.announce(self.broker)

    async def _serve_web(self, lease: ClockLease, listener: Listener) -> None:
        """The server starts when it is first called, so it costs nothing if nobody visits."""
        if await listener.wait_for_caller(self._stop):
            descriptor = listener.socket.fileno()
            child = self.children[WEB] = Child(
                WEB,
                "gridfleet.web.server",
                [self.run_db.file, str(descriptor), json.dumps(asdict(self.launch.logging))],
                secrets=listener.secrets | self._secrets,
                descriptors=[descriptor],
            )
            await child.keep_alive(lease.count_restart)

    async def _start_daemons(
        self, lease: ClockLease, plugins: int, on_progress: Callable[[], None]
    ) -> None:
        """The clock starts when every component has sent its first heartbeat."""
        began, names = time.monotonic(), (GRID, *self.daemons)
        shared = [self.run_db.file, str(self._until), json.dumps(asdict(self.launch.logging))]
        for name in names:
            child = self.children[name] = Child(
                name,
                "gridfleet.run.process",
                [name, *shared, str(plugins)],
                secrets=self._secrets,
                descriptors=[plugins],
            )
            await child.spawn()
            self._tasks.append(asyncio.create_task(child.keep_alive(lease.count_restart)))
        while True:
            known = health.components(self.run_db.db)
            if not (awaited := [name for name in names if not self.has_heartbeat(name, known)]):
                break
            if time.monotonic() - began > _STARTUP_LIMIT:
                raise RunFailed(f"not ready after {_STARTUP_LIMIT:.0f} s: {', '.join(awaited)}")
            await lease.hold()
            on_progress()
            if await self._pause(_TICK / 2):
                return
        await lease.renew(head_start=_HEAD_START)
        self.started = time.time() + _HEAD_START
        self._lag = LagMonitor(self.run_db.speed, self._components(), time.monotonic())
        on_progress()

    async def _watch(self, lease: ClockLease, on_progress: Callable[[], None]) -> End:
        renewed = time.monotonic()
        while not await self._pause(self._tick()):
            if time.monotonic() - renewed >= RENEW_EVERY:
                await lease.renew()
                renewed = time.monotonic()
            self._check_lag(lease)
            self._check_heartbeats()
            on_progress()
            if end := self._end():
                return end
        return End.STOPPED

    async def _check_invariants(self) -> None:
        """In a thread, since the clock stops unless it is renewed; a fifth of the time at most."""

        def check(path: Path) -> list[invariants.Violation]:
            with open_run(path) as run_db:
                return invariants.verify(run_db, at_rest=False)

        while not self._stop.is_set():
            began = time.monotonic()
            self._violations = await asyncio.to_thread(check, Path(self.run_db.file))
            if self._violations:
                self.stop()
            rest = max(_TICK, (time.monotonic() - began) * _REST_PER_CHECK)
            await is_set_within(self._stop, rest)

    def _tick(self) -> float:
        wall_limit = self.launch.wall_limit
        if wall_limit is None or self.started is None:
            return _TICK
        return max(0, min(_TICK, self.started + wall_limit - time.time()))

    def _end(self) -> End | None:
        clock_state, launch = self.run_db.clock_state, self.launch
        if self.run_db.moved:
            return End.STOPPED
        if not launch.keep_running and finished(self.run_db.db):
            return End.FINISHED
        if clock_state.running and clock_state.seconds_until(self._until) < -_HEAD_START:
            return End.LIMIT
        if self._tick() == 0:
            return End.LIMIT
        if launch.keep_running or self.outside:
            return None
        idle = all(component.idle_since(clock_state.changes) for component in self._components())
        if not idle or self._needs_an_operator() or self._awaits_external_jobs():
            return None
        if self.run_db.open_outages:  # someone is about to end it
            return None
        return End.STUCK if self.run_db.clock_state.changes == clock_state.changes else None

    def _awaits_external_jobs(self) -> bool:
        return bool(self.run_db.db.execute(external_jobs.AWAITED).fetchone()[0])

    def _needs_an_operator(self) -> bool:
        operator = self.run_db.in_force().settings_of("operator")
        statuses = [
            status
            for duty, waiting in _OPERATOR_DUTIES.items()
            if not (operator.enabled and getattr(operator, duty))
            for status in waiting
        ]
        query = f"SELECT 1 FROM request WHERE state IN {among(statuses)} AND due IS NOT NULL"
        return bool(self.run_db.db.execute(query).fetchall())

    def _components(self) -> list[ComponentHealth]:
        known = health.components(self.run_db.db)
        unheard = ComponentHealth("", None, None, None, None, 0, 0, 0, 0)
        return [known.get(name, unheard) for name in (*SERVICES, *self.daemons)]

    def _check_lag(self, lease: ClockLease, *, last: bool = False) -> None:
        notice = self._lag and self._lag.check(self._components(), time.monotonic(), last=last)
        if notice:
            lease.add_notice(notice)
            structlog.get_logger().warning(notice)
        if self._lag and self._lag.speed != (speed := self.run_db.speed):
            self._lag = LagMonitor(speed, self._components(), time.monotonic())

    def _check_heartbeats(self) -> None:
        """No one can send one while the database is locked, and then the clock rests too."""
        if not (clock_state := self.run_db.clock_state).running:
            return
        known = health.components(self.run_db.db)
        for name in (GRID, *self.daemons):
            if self.children[name].alive and self.has_heartbeat(name, known):
                parts = [known[each] for each in (SERVICES if name == GRID else [name])]
                beat = min(each.beat or 0 for each in parts)
                if news := self._silence.check(name, beat, clock_state.anchor_wall, time.time()):
                    structlog.get_logger().warning(news, pid=parts[0].pid)

    async def _pause(self, seconds: float) -> bool:
        """Wait a little, and say whether to stop. A child that keeps crashing ends the run."""
        await is_set_within(self._stop, seconds)
        for task in (*self._tasks, self._web_task):
            if task and task.done():
                task.result()
        return self._stop.is_set()

    @asynccontextmanager
    async def _web_closing(self) -> AsyncIterator[None]:
        """The server refuses writes from now on, and stays until its open pages have the end."""
        self.stop()
        tasks = [self._web_task] if self._web_task else []
        if web := self.children.get(WEB):
            tasks.append(asyncio.create_task(web.stop(LAST_PAGE_GRACE + GRACE)))
        try:
            yield
        finally:
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _stop_children(self) -> None:
        daemons = [child for name, child in self.children.items() if name not in (BROKER, WEB)]
        await asyncio.gather(*(child.stop() for child in daemons))
        if broker := self.children.get(BROKER):
            await broker.stop()
        await asyncio.gather(*self._tasks, return_exceptions=True)
