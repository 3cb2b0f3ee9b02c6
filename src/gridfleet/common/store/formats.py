"""File formats: recognising a file, migrating it, and opening it.

A released format is never edited. A change adds a migration, which gives the next format.
Migrations change tables and their rows. Indexes, views and triggers are then remade as a new
database has them.
"""

import os
import sqlite3
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.store import schema
from gridfleet.common.store.connection import pragmas

RUN_APPLICATION_ID = int.from_bytes(b"GrFl")
SWEEP_APPLICATION_ID = int.from_bytes(b"GrSw")

Operation = Callable[[sqlite3.Connection], object]

_DERIVED = """
    SELECT name, type, sql FROM sqlite_schema WHERE type != 'table' AND sql IS NOT NULL
    ORDER BY rowid
"""

_copy_lock = threading.Lock()
"""A server's threads share one copy, and none may delete it while another is opening it."""


@dataclass(frozen=True)
class Format:
    """One kind of file. `PRAGMA user_version` holds a file's number."""

    application_id: int
    create_tables: Operation
    """Makes the present schema in an empty database, and leaves its transaction open."""
    migrations: Sequence[Operation] = ()
    """The first leads from format 1 to 2. All run in one transaction, which none may end."""
    after_migrations: Operation = lambda db: None
    require_unused: Operation = lambda db: None
    """Raises if an older gridfleet is writing the file, which must not be migrated under it."""

    @property
    def number(self) -> int:
        return len(self.migrations) + 1

    def create(self, db: sqlite3.Connection) -> None:
        self.create_tables(db)
        db.execute(f"PRAGMA application_id = {self.application_id}")
        db.execute(f"PRAGMA user_version = {self.number}")
        db.commit()

    def open(self, path: Path, *, write: bool) -> sqlite3.Connection:
        """To write, a file of an older format is migrated. To read, a copy of it is."""
        with schema.explaining(path):
            with closing(schema.connect_unread(path, access(path, write=write))) as db:
                number = _number(db)
                if number > self.number:
                    raise BadInput(
                        f"{path}: written by a newer gridfleet (format {number}; this one reads "
                        f"{self.number}); upgrade gridfleet to open it"
                    )
                if number < self.number and write:
                    self._migrate(db, self.require_unused)
            if number < self.number and not write:
                with _copy_lock:
                    copy = _migrated_copy(self, path.resolve(), _stamp(path))
                    db = schema.connect(Path(copy.name))
            else:
                db = schema.connect(path, access(path, write=write))
        db.execute(f"PRAGMA query_only = {not write}")
        return db

    def _migrate(self, db: sqlite3.Connection, *checks: Operation) -> None:
        """One transaction, so a kill or a full disk leaves the file in its old format."""
        db.execute("PRAGMA writable_schema = ON")  # an old SQLite cannot parse all of format 1
        db.executescript(f"{pragmas()} BEGIN IMMEDIATE;")
        with db, closing(schema.connect(None)) as new:
            if (number := _number(db)) >= self.number:  # another process was first
                return
            for step in (*checks, *self.migrations[number - 1 :], self.after_migrations):
                step(db)
            self.create_tables(new)
            stored = {name: sql for name, _, sql in db.execute(_DERIVED)}
            for name, kind, sql in new.execute(_DERIVED):
                if stored.get(name) != sql:
                    db.execute(f"DROP {kind} IF EXISTS {name}")
                    db.execute(sql)
            db.execute(f"PRAGMA user_version = {self.number}")


def application_of(path: Path) -> int | None:
    """Whether a file is a run or a sweep, by its header, so that any other is left untouched.

    SQLite must be the one to read it. Closing a file in any other way drops the locks of this
    process's connections, and then another process can delete the WAL that they are writing.
    """
    try:
        if not path.is_file():
            return None
        with closing(schema.connect_unread(path, "immutable=1")) as db:
            db.execute("PRAGMA writable_schema = ON")  # or it refuses a file that was cut short
            application: int = db.execute("PRAGMA application_id").fetchone()[0]
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except sqlite3.DatabaseError:
        if not os.access(path, os.R_OK):
            raise BadInput(f"{path}: Permission denied") from None
        return None
    return application if application in (RUN_APPLICATION_ID, SWEEP_APPLICATION_ID) else None


def _number(db: sqlite3.Connection) -> int:
    return max(int(db.execute("PRAGMA user_version").fetchone()[0]), 1)


def access(path: Path, *, write: bool) -> str:
    """SQLite makes two files beside a database even to read it, unless it is called immutable."""
    if write or (os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK)):
        return "mode=rw"
    return "mode=ro" if _wal(path).exists() else "immutable=1"


def _wal(path: Path) -> Path:
    return Path(f"{path.resolve()}-wal")


def _stamp(path: Path) -> tuple[tuple[int, int], ...]:
    """Changes when the database does. An empty WAL comes and goes with every reader."""
    files = [path.stat()]
    with suppress(FileNotFoundError):
        files.append(_wal(path).stat())
    return tuple((file.st_size, file.st_mtime_ns) for file in files if file.st_size)


@lru_cache(maxsize=2)
def _migrated_copy(format_: Format, path: Path, stamp: object) -> IO[bytes]:
    """It is kept for a server's next request, and deleted when it leaves the cache."""
    with closing(schema.connect_unread(path, access(path, write=False))) as original:
        try:
            file = NamedTemporaryFile(prefix="gridfleet-", suffix=".db")  # noqa: SIM115
            with closing(schema.connect_unread(Path(file.name), "mode=rw")) as copy:
                original.backup(copy)
                format_._migrate(copy)
        except (OSError, sqlite3.OperationalError) as error:
            raise RunFailed(
                f"{path}: is of an older format, so it is read through a temporary copy, which "
                f"could not be made ({error}); set TMPDIR to a folder with room for it"
            ) from None
    return file
