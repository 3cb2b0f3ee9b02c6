"""One async interface to SQLite: through aiosqlite for live daemons, inline for a soak."""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from pathlib import Path
from types import NoneType
from typing import Any, Protocol

import aiosqlite

from gridfleet.common.errors import BadInput
from gridfleet.common.units import parse_size

Parameters = Mapping[str, Any] | Sequence[Any]

ONCE = "LIMIT -1 OFFSET 0"
"""Ends a subquery that is to be evaluated only once. SQLite has MATERIALIZED only from 3.35."""

BUSY_TIMEOUT = 15.0
PAGE_SIZE = 4096
SIZE_LIMIT = "GRIDFLEET_MAX_DB_SIZE"
"""The environment variable that caps a database, such as "2GB". Beyond it the disk seems full."""

# This changes no value. Without an adapter, sqlite3 searches for one each time that it binds None.
sqlite3.register_adapter(NoneType, lambda _: None)

_PRAGMAS = """
    PRAGMA synchronous = NORMAL;
    PRAGMA temp_store = MEMORY;
    PRAGMA secure_delete = OFF;
    PRAGMA journal_size_limit = 16000000;
"""


def pragmas() -> str:
    """What every connection starts with. SQLite keeps none of it in the file."""
    if not (limit := os.environ.get(SIZE_LIMIT)):
        return _PRAGMAS
    try:
        pages = parse_size(limit) // PAGE_SIZE
    except ValueError as error:
        raise BadInput(f"{SIZE_LIMIT}: {error}") from None
    return f"{_PRAGMAS} PRAGMA max_page_count = {min(max(pages, 1), 2**30)};"


def is_busy(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0)
    return isinstance(error, sqlite3.OperationalError) and code & 0xFF == sqlite3.SQLITE_BUSY


class Connection(Protocol):
    def transaction(self) -> AbstractAsyncContextManager[None]:
        """Hold the write lock; commit at the end, or roll back on an error."""

    def exclusive(self) -> AbstractAsyncContextManager[None]:
        """Keep this process's other tasks off the connection."""

    async def fetch(self, query: str, parameters: Parameters = ()) -> list[sqlite3.Row]: ...

    async def execute(self, statement: str, parameters: Parameters = ()) -> int:
        """Returns the number of rows changed."""

    async def execute_many(self, statement: str, rows: Sequence[Parameters]) -> int: ...


class ThreadedConnection(Connection):
    def __init__(self, db: aiosqlite.Connection) -> None:
        self._db = db
        self._lock = asyncio.Lock()

    @classmethod
    @asynccontextmanager
    async def open(
        cls, path: Path, timeout: float = BUSY_TIMEOUT
    ) -> AsyncIterator["ThreadedConnection"]:
        """Only as a context: an aiosqlite connection that is left open hangs the exit."""
        uri = f"{path.absolute().as_uri()}?mode=rw"
        async with aiosqlite.connect(uri, uri=True, isolation_level=None, timeout=timeout) as db:
            db.row_factory = sqlite3.Row
            await db.executescript(pragmas())
            yield cls(db)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        async with self._lock:
            try:
                # Inside the try, because a cancelled BEGIN still takes the lock, later.
                await self._db.execute_fetchall("BEGIN IMMEDIATE")
                yield
                await self._db.commit()
            except BaseException:
                await self._db.rollback()
                raise

    def exclusive(self) -> AbstractAsyncContextManager[None]:
        return self._lock

    async def fetch(self, query: str, parameters: Parameters = ()) -> list[sqlite3.Row]:
        return list(await self._db.execute_fetchall(query, parameters))

    async def execute(self, statement: str, parameters: Parameters = ()) -> int:
        return (await self._db.execute(statement, parameters)).rowcount

    async def execute_many(self, statement: str, rows: Sequence[Parameters]) -> int:
        return (await self._db.executemany(statement, rows)).rowcount


class InlineConnection(Connection):
    """Never suspends. A transaction is a savepoint, made durable by the next `flush`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self._cursor = db.cursor()  # a new one for each statement would slow a soak by 3%
        self._loss: BaseException | None = None
        """The error, such as a full disk, at which SQLite dropped all since the last flush.

        The caller's clock is then ahead of the data, so nothing more may be written.
        """

    def transaction(self) -> AbstractAsyncContextManager[None]:
        return self

    async def __aenter__(self) -> None:
        if self._loss:
            raise self._loss
        if not self.db.in_transaction:
            self.db.execute("BEGIN IMMEDIATE")
        self._cursor.execute("SAVEPOINT tx")

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not self.db.in_transaction:
            self._loss = error
            return
        if error:
            self.db.execute("ROLLBACK TO tx")
        self._cursor.execute("RELEASE tx")

    def flush(self) -> None:
        try:
            self.db.commit()
        except sqlite3.Error as error:
            self._loss = error
            raise

    def exclusive(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def fetch(self, query: str, parameters: Parameters = ()) -> list[sqlite3.Row]:
        return self._cursor.execute(query, parameters).fetchall()

    async def execute(self, statement: str, parameters: Parameters = ()) -> int:
        return self._cursor.execute(statement, parameters).rowcount

    async def execute_many(self, statement: str, rows: Sequence[Parameters]) -> int:
        return self._cursor.executemany(statement, rows).rowcount
