"""One async interface to SQLite: through aiosqlite for live daemons, inline for a soak."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import aiosqlite

Parameters = Mapping[str, Any] | Sequence[Any]

BUSY_TIMEOUT = 15.0
PRAGMAS = """
    PRAGMA synchronous = NORMAL;
    PRAGMA temp_store = MEMORY;
    PRAGMA secure_delete = OFF;
    PRAGMA journal_size_limit = 16000000;
"""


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
    async def open(cls, path: Path) -> AsyncIterator["ThreadedConnection"]:
        """Only as a context: an aiosqlite connection that is left open hangs the exit."""
        uri = f"{path.absolute().as_uri()}?mode=rw"
        async with aiosqlite.connect(
            uri, uri=True, isolation_level=None, timeout=BUSY_TIMEOUT
        ) as db:
            db.row_factory = sqlite3.Row
            await db.executescript(PRAGMAS)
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

    def transaction(self) -> AbstractAsyncContextManager[None]:
        return self

    async def __aenter__(self) -> None:
        if not self.db.in_transaction:
            self.db.execute("BEGIN IMMEDIATE")
        self.db.execute("SAVEPOINT tx")

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self.db.in_transaction:  # SQLite rolls back by itself when the disk is full
            if kind:
                self.db.execute("ROLLBACK TO tx")
            self.db.execute("RELEASE tx")

    def flush(self) -> None:
        self.db.commit()

    def exclusive(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def fetch(self, query: str, parameters: Parameters = ()) -> list[sqlite3.Row]:
        return self.db.execute(query, parameters).fetchall()

    async def execute(self, statement: str, parameters: Parameters = ()) -> int:
        return self.db.execute(statement, parameters).rowcount

    async def execute_many(self, statement: str, rows: Sequence[Parameters]) -> int:
        return self.db.executemany(statement, rows).rowcount
