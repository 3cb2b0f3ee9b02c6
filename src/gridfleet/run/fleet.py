"""The Python interface: a fleet on virtual time, driven step by step."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, closing
from pathlib import Path

import structlog

from gridfleet.analysis import history
from gridfleet.analysis.history import Entity, Transition
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.summary import Summary, summarise
from gridfleet.common.bus import Bus
from gridfleet.common.clock import StoredClock
from gridfleet.common.errors import BadInput
from gridfleet.common.logs import Logging
from gridfleet.common.session import Runtime
from gridfleet.common.states import machine_of
from gridfleet.common.store import schema
from gridfleet.common.store.connection import InlineConnection
from gridfleet.common.units import SECOND, parse_duration
from gridfleet.run import database
from gridfleet.run.soak import Soak
from gridfleet.run.step import advance, cycle_once
from gridfleet.scenario.loader import Source, load_scenario
from gridfleet.scenario.plugins import read_plugins


class Fleet:
    """Made by `gridfleet.load`. Time stands still between calls."""

    def __init__(self, run_db: RunDatabase) -> None:
        self._run_db = run_db
        self._connection = InlineConnection(run_db.db)

    @property
    def now(self) -> float:
        """Simulated seconds from the start."""
        return self._run_db.clock_state.now() / SECOND

    async def advance(self, duration: str) -> None:
        """Move the clock, and nothing else."""
        await advance(self._connection, _duration(duration))
        self._commit()

    async def cycle(self, daemon: str) -> list[Transition]:
        """Do one pass of a daemon now, and return what it changed. Its errors come through."""
        runtime = Runtime(self._connection, StoredClock(), Bus(), strict=True)
        try:
            return (await cycle_once(self._run_db, runtime, daemon)).transitions
        finally:
            self._commit()

    async def get(self, entity: str, id: str | int) -> Entity:
        return history.describe(history.find(self._run_db.db, machine_of(entity), str(id)))

    async def history(
        self, entity: str | None = None, id: str | int | None = None
    ) -> list[Transition]:
        return list(history.transitions(self._run_db.db, entity, None if id is None else str(id)))

    async def soak(self, until: str | None = None) -> Summary:
        """Run all daemons from here to the end, or until that long after the start."""
        soak = Soak(self._run_db, until=None if until is None else _duration(until))
        await soak.run()
        database.require_in_place(self._run_db)
        return summarise(self._run_db)

    def _commit(self) -> None:
        self._connection.flush()
        database.require_in_place(self._run_db)


@asynccontextmanager
async def load(
    scenario: Source = "demo",
    *,
    db: str | Path | None = None,
    force: bool = False,
    overrides: Mapping[str, object] | None = None,
    plugins: str | Path | Iterable[str | Path] = (),
) -> AsyncIterator[Fleet]:
    """Load a scenario: a bundled name, a path or a dict.

    The database is in memory, unless `db` names a new file to keep; `force` replaces an old one.
    `overrides` maps dotted keys to values, as `--set` does. `plugins` names Python files to run,
    as `--plugin` does. Bad input raises `BadInput`.
    """
    if not structlog.is_configured():
        Logging().install()
    code = read_plugins([plugins] if isinstance(plugins, str | Path) else plugins)
    loaded = load_scenario(scenario, list((overrides or {}).items()), plugins=code)
    if db is None:
        with closing(schema.connect(None)) as connection:
            await database.fill(connection, loaded)
            yield Fleet(RunDatabase(connection, None, code))
    else:
        path = await database.create(loaded, Path(db), force=force)
        with database.open_run(path, code, write=True) as run_db:
            yield Fleet(run_db)


def _duration(text: str) -> int:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise BadInput(str(error)) from None
