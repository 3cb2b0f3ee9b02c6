"""One run: a fleet on virtual time, driven step by step, and its database."""

import warnings
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import (
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
)
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import structlog

from gridfleet.analysis import history
from gridfleet.analysis.history import Entity, Transition
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.summary import Summary, summarise
from gridfleet.api import frames
from gridfleet.api.arguments import items, milliseconds, naming_arguments, texts
from gridfleet.common.bus import Bus
from gridfleet.common.clock import StoredClock
from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import listed
from gridfleet.common.logs import Logging
from gridfleet.common.session import Runtime
from gridfleet.common.states import machine_of
from gridfleet.common.store import schema
from gridfleet.common.store.connection import InlineConnection
from gridfleet.common.store.formats import RUN_APPLICATION_ID, SWEEP_APPLICATION_ID, application_of
from gridfleet.common.units import SECOND
from gridfleet.run import database, steering, step
from gridfleet.run.soak import Soak
from gridfleet.scenario.changes import rates_that_override
from gridfleet.scenario.loader import Source, load_scenario
from gridfleet.scenario.plugins import Plugins, read_plugins
from gridfleet.settings.actions import dotted

if TYPE_CHECKING:
    from pandas import DataFrame

_VIEWS = ("files", "transfers", "jobs", "history")
_TIMES = ("time", "made", "arrived", "created", "started", "ended")
_TYPES = dict.fromkeys(_TIMES, "float64") | {"exit_code": "Int64"}
_OPENERS = {
    RUN_APPLICATION_ID: ("a run", "gridfleet.open"),
    SWEEP_APPLICATION_ID: ("a sweep or a tuning", "gridfleet.open_results"),
}


class Fleet:
    """Made by `gridfleet.load` or `gridfleet.open`. Time stands still between calls."""

    def __init__(self, opening: AbstractContextManager[RunDatabase], *, writable: bool) -> None:
        if not structlog.is_configured():
            Logging().install()
        self._open = ExitStack()
        self._run_db = self._open.enter_context(opening)
        self._file = Path(self._run_db.path or "").absolute()
        self._writable, self._closed = writable, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Every call has already saved what it changed."""
        self._closed = True
        self._open.close()

    @property
    def now(self) -> float:
        """Simulated seconds from the start."""
        with self._reading() as run_db:
            return run_db.clock_state.now() / SECOND

    async def advance(self, duration: str) -> None:
        """Move the clock, and nothing else."""
        length = milliseconds(duration)
        async with self._stepping() as runtime:
            await step.advance(runtime.connection, length)

    async def cycle(self, daemon: str) -> list[Transition]:
        """Do one pass of a daemon now, and return what it changed. Its errors come through."""
        async with self._stepping() as runtime:
            return (await step.cycle_once(self._run_db, runtime, daemon)).transitions

    async def set(self, settings: Mapping[str, object]) -> None:
        """Change all of these dotted keys from now on, or none. The run records the change."""
        if not (given := dict(items("settings", settings))):
            return
        async with self._stepping() as runtime:
            done = await steering.set_keys(self._run_db, runtime, dotted(given))
        for key in done.values:
            if others := list(rates_that_override(done.after, key)):
                warnings.warn(f"{key} is overridden in part by {listed(others, 5)}", stacklevel=2)

    async def start_outage(self, target: str, **keys: object) -> str:
        """`keys` are `duration`, `effect`, `affects` and `error`. Returns the fault's name."""
        async with self._stepping() as runtime:
            done = await steering.start_outage(self._run_db, runtime, target, **keys)
        return done.after.faults[-1].name

    async def end_outage(self, target: str) -> None:
        """`target` is what is out, or the name of its fault."""
        async with self._stepping() as runtime:
            await steering.end_outage(self._run_db, runtime, target)

    async def soak(self, until: str | None = None) -> Summary:
        """Run all daemons from here to the end, or until that long after the start.

        If it is interrupted or cancelled, what has run is kept, and another call carries on.
        """
        limit = None if until is None else milliseconds(until)
        with self._writing() as run_db:
            await Soak(run_db, until=limit).run()
        return await self.summary()

    async def summary(self) -> Summary:
        """Of the run as it stands."""
        with self._reading() as run_db:
            return summarise(run_db)

    async def get(self, entity: str, id: str | int) -> Entity:
        with self._reading() as run_db:
            return history.describe(history.find(run_db.db, machine_of(entity), str(id)))

    async def history(
        self, entity: str | None = None, id: str | int | None = None
    ) -> list[Transition]:
        with self._reading() as run_db:
            return list(history.transitions(run_db.db, entity, None if id is None else str(id)))

    def frame(self, view: str) -> "DataFrame":
        """The view `files`, `transfers`, `jobs` or `history`."""
        frames.require_known(view, _VIEWS)
        with self._reading() as run_db:
            rows = run_db.db.execute(f"SELECT * FROM {view}")
            return frames.data_frame([column[0] for column in rows.description], rows, _TYPES)

    @contextmanager
    def _reading(self) -> Iterator[RunDatabase]:
        if self._closed:
            raise BadInput("this fleet is closed; `fleet = await gridfleet.load(...)` stays open")
        with naming_arguments(), schema.explaining(Path(self._run_db.path or "the database")):
            yield self._run_db

    @contextmanager
    def _writing(self) -> Iterator[RunDatabase]:
        """A file is opened to write, and so migrated, only when something is to change."""
        with self._reading() as run_db:
            if not self._writable:
                database.require_in_place(run_db)
                opening = database.open_run(self._file, run_db.plugins, run_db.unplug, write=True)
                self._run_db, self._writable = self._open.enter_context(opening), True
            yield self._run_db
            database.require_in_place(self._run_db)

    @asynccontextmanager
    async def _stepping(self) -> AsyncIterator[Runtime]:
        """For one step. If the run is live, what the step commits wakes its daemons."""
        with self._writing() as run_db:
            if run_db.clock_state.owned:
                async with step.attach(run_db) as runtime:
                    yield runtime
                return
            connection = InlineConnection(run_db.db)
            try:
                yield Runtime(connection, StoredClock(), Bus(), strict=True)
            finally:
                connection.flush()


class Loading:
    """Gives a `Fleet` when it is awaited, or in an `async with`, whose end closes it."""

    def __init__(self, make: Callable[[], Awaitable[Fleet]]) -> None:
        self._make = make

    def __await__(self) -> Generator[Any, None, Fleet]:
        return self._make().__await__()

    async def __aenter__(self) -> Fleet:
        self._fleet = await self
        return self._fleet

    async def __aexit__(self, *_: object) -> None:
        self._fleet.close()


def load(
    scenario: Source = "demo",
    *,
    db: str | Path | None = None,
    force: bool = False,
    overrides: Mapping[str, object] | None = None,
    plugins: Plugins = (),
) -> Loading:
    """Start a new run of a scenario: a bundled name, a path or a dict.

    The database is in memory, unless `db` names a new file to keep; `force` replaces an old one.
    `overrides` maps dotted keys to values. Bad input raises `BadInput`.
    """

    async def make() -> Fleet:
        with naming_arguments():
            if not isinstance(scenario, Mapping):
                refuse_database(Path(scenario))
            if db is not None and not force and Path(db).exists():
                refuse_database(Path(db), ", and a new run needs another `db`")
                raise BadInput(f"{db}: exists; a new run needs another `db`")
            code = read_plugins(plugins)
            loaded = load_scenario(scenario, items("overrides", overrides), plugins=code)
            if db is None:
                run_db = RunDatabase(schema.connect(None), None, code)
                await database.fill(run_db.db, loaded)
                return Fleet(_closing(run_db), writable=True)
            path = await database.create(loaded, Path(db), force=force)
            return Fleet(database.open_run(path, code, write=True), writable=True)

    return Loading(make)


def open(db: str | Path, *, plugins: Plugins = (), unplug: str | Iterable[str] = ()) -> Fleet:
    """Open the database of a run, stopped or live. Reading leaves the file as it is.

    To carry it on takes the `plugins` that it has run with, or `unplug` for their daemons.
    """
    with naming_arguments():
        if application_of(path := Path(db)) != RUN_APPLICATION_ID:
            refuse_database(path)
        return Fleet(database.open_run(path, read_plugins(plugins), texts(unplug)), writable=False)


@contextmanager
def _closing(run_db: RunDatabase) -> Iterator[RunDatabase]:
    with closing(run_db.db):
        yield run_db


def refuse_database(path: Path, more: str = "") -> None:
    """If the file is one of gridfleet's, say which function opens it."""
    if application := application_of(path):
        holds, opener = _OPENERS[application]
        raise BadInput(f"{path}: holds {holds}; {opener}({str(path)!r}) opens it{more}")
