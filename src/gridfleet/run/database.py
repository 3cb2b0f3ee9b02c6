"""Making a run's database, and finding it again."""

import json
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path

from pydantic import ValidationError

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.bus import Bus
from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.session import Runtime
from gridfleet.common.store import schema
from gridfleet.common.store.connection import InlineConnection
from gridfleet.common.store.formats import application_of
from gridfleet.common.store.migrations import RUN, open_database, require_stopped
from gridfleet.common.virtual_clock import VirtualClock
from gridfleet.core.arrivals import Arrivals, Entry
from gridfleet.core.loading import starts_in_a_slot
from gridfleet.run.plugin_changes import record_versions
from gridfleet.scenario.loader import Loaded
from gridfleet.scenario.plugins import Plugin
from gridfleet.settings.samples import store_samples
from gridfleet.settings.traces import store_traces

RUNS = Path("runs")
PRIVATE = 0o600
"""The mode of a file that holds a scenario. SQLite gives a database's WAL the same."""


@contextmanager
def open_run(
    path: Path,
    plugins: tuple[Plugin, ...] = (),
    unplug: tuple[str, ...] = (),
    *,
    write: bool = False,
) -> Iterator[RunDatabase]:
    with schema.explaining(path), closing(open_database(path, write=write)) as db:
        run_db = RunDatabase(db, str(path), plugins, unplug)
        try:
            _ = run_db.scenario
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise BadInput(
                f"{path}: written by gridfleet {run_db.meta('version')}, and this one cannot read "
                f"{key} in its scenario; open it with that version"
            ) from None
        yield run_db


@contextmanager
def open_to_continue(
    path: Path, plugins: tuple[Plugin, ...], unplug: tuple[str, ...] = ()
) -> Iterator[RunDatabase]:
    """Open a run to carry it on with these plugins. Nothing is recorded until a daemon runs."""
    with open_run(path, plugins, unplug, write=True) as run_db:
        try:
            yield run_db
        finally:
            require_in_place(run_db)


def require_in_place(run_db: RunDatabase) -> None:
    """Fail if its file has been moved or deleted, after saving what can be saved."""
    if not run_db.moved:
        return
    # SQLite would leave the latest commits in a journal under the old name.
    with suppress(sqlite3.OperationalError):
        run_db.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    raise RunFailed(
        f"{run_db.path}: was moved or deleted during the run, which has stopped. If it was "
        "renamed, it holds all that was done, and --resume carries on under its new name"
    )


def latest() -> Path:
    found = sorted(RUNS.glob("*.db"), key=lambda path: path.stat().st_mtime_ns)
    if not found:
        raise BadInput(f"there is no database under {RUNS}/; name one with --db")
    return found[-1]


async def create(loaded: Loaded, path: Path | None, *, force: bool = False) -> Path:
    """Make a database whole or not at all. Without a path, it is a new file under runs/."""
    folder = path.parent if path else RUNS
    draft = folder / f".gridfleet-{uuid.uuid4().hex}.tmp"
    try:
        if path and path.exists():
            _require_replaceable(path, force)
        folder.mkdir(parents=True, exist_ok=True)
        draft.touch(PRIVATE)
        with closing(schema.connect(draft)) as db:
            await fill(db, loaded)
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # closing does too, but hides a failure
        if path and not force:
            path.touch(PRIVATE, exist_ok=False)  # another run may have taken the name meanwhile
        path = path or reserve(loaded.name)
        for file in _with_wal_files(path)[1:]:
            file.unlink(missing_ok=True)
        draft.replace(path)
    except OSError as error:
        raise BadInput(f"{path or folder}: cannot be written: {error.strerror}") from None
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            raise
        raise RunFailed(f"{path or folder}: no database was made: {error}") from None
    finally:
        for file in _with_wal_files(draft):
            with suppress(OSError):
                file.unlink()
    return path


async def fill(db: sqlite3.Connection, loaded: Loaded) -> None:
    """Write the tables, the scenario, and the work that is there at time 0."""
    name, scenario, notices = loaded.name, loaded.scenario, loaded.notices
    RUN.create(db)
    store_samples(db, loaded.samples, scenario.sites)
    store_traces(db, (*scenario.jobs, *scenario.transfers), loaded.traces, scenario.sites)
    connection = InlineConnection(db)
    session = await Runtime(connection, VirtualClock(0), Bus()).session(Arrivals.name)
    arrivals = Arrivals(session, scenario)
    meta = {
        "name": name,
        "scenario": scenario.model_dump_json(),
        "seed": scenario.seed,
        "version": version("gridfleet"),
        "identity": uuid.uuid4().hex,
        "notices": json.dumps(notices),
    }
    entries: list[Entry] = [*map(scenario.plan, scenario.requests)]
    entries += [*scenario.tasks, *scenario.jobs, *scenario.transfers]
    async with session.transaction("describe") as tx:
        await tx.insert("meta", [{"name": key, "value": value} for key, value in meta.items()])
        await record_versions(connection, tx.now, scenario, scenario.plugins)
    async with session.transaction("load") as tx:
        actions = [{"spec": each.model_dump_json(), "due": each.at} for each in scenario.actions]
        await tx.insert("action", actions)
        for entry in sorted(entries, key=starts_in_a_slot, reverse=True):  # before slots are taken
            await arrivals.expect(tx, entry)
        await arrivals.advance(tx)
    connection.flush()


def _require_replaceable(path: Path, force: bool) -> None:
    if not path.is_file():
        raise BadInput(f"{path}: is not a file")
    if not force:
        raise BadInput(f"{path}: exists; add --force to replace it, or name another file")
    if path.stat().st_size and application_of(path) is None:
        raise BadInput(f"{path}: is not a gridfleet database, so --force does not replace it")
    # A sweep has no clock, and a damaged run may be replaced.
    with suppress(sqlite3.DatabaseError), closing(schema.connect_unread(path, "mode=rw")) as db:
        db.execute("PRAGMA writable_schema = ON")  # it may be of any format
        require_stopped(db, f"replace {path}")


def reserve(name: str) -> Path:
    """An empty database under runs/, with the time in its name."""
    return new_file(f"{name}-{time.strftime('%Y%m%d-%H%M%S')}", ".db")


def new_file(stem: str, suffix: str) -> Path:
    """An empty file under runs/. It is numbered if the name is taken."""
    RUNS.mkdir(exist_ok=True)
    for number in count(1):
        path = RUNS / (f"{stem}-{number}{suffix}" if number > 1 else f"{stem}{suffix}")
        with suppress(FileExistsError):
            path.touch(PRIVATE, exist_ok=False)
            break
    return path


def _with_wal_files(path: Path) -> list[Path]:
    return [Path(f"{path}{suffix}") for suffix in ("", "-wal", "-shm")]
