"""Runs the application. As a child of `up`: `python -m gridfleet.web.server DB DESCRIPTOR ...`."""

import asyncio
import json
import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import structlog
import uvicorn

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.logs import Logging, set_log_context
from gridfleet.common.store.migrations import open_database
from gridfleet.common.terminal import protect_streams
from gridfleet.run.listener import TOKEN, Listener
from gridfleet.run.subprocesses import leave_with_parent, stop_on_signal
from gridfleet.web.app import create_app
from gridfleet.web.auth import Access

_GRACE = 2
"""Wall seconds that requests get to finish when the server stops."""


class _Server(uvicorn.Server):
    """Sleeps until it is told to stop, where uvicorn's own wakes ten times a second to ask."""

    def __init__(self, config: uvicorn.Config, stop: asyncio.Event) -> None:
        super().__init__(config)
        self._stop = stop

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self._stop.wait()


class _Relay(logging.Handler):
    """Puts uvicorn's errors into our log, in its format."""

    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().error(record.getMessage().strip(), exc_info=record.exc_info)


async def serve(database: Path, listener: Listener, stop: asyncio.Event) -> None:
    app = create_app(database, Access(listener.on_loopback, listener.token))
    logging.getLogger("uvicorn").handlers = [_Relay()]
    config = uvicorn.Config(
        app,
        lifespan="off",
        http="h11",  # which keeps the case of headers, whatever else is installed
        ws="none",
        proxy_headers=False,
        log_config=None,
        log_level="error",
        access_log=False,
        timeout_graceful_shutdown=_GRACE,
    )
    await _Server(config, stop).serve([listener.socket])


async def _supervised(database: Path, descriptor: int) -> None:
    stop = asyncio.Event()
    listener = Listener(socket.socket(fileno=descriptor), os.environ.get(TOKEN) or None)

    def now() -> int:  # on a connection of its own, since routes log from several threads
        with closing(open_database(database)) as db:
            return RunDatabase(db, None).clock_state.now()

    set_log_context("web", now)
    with stop_on_signal(stop.set):
        await serve(database, listener, stop)


if __name__ == "__main__":
    leave_with_parent()
    protect_streams()
    _, db_path, socket_number, log_options = sys.argv
    Logging(**json.loads(log_options)).install()
    asyncio.run(_supervised(Path(db_path), int(socket_number)))
