"""The web server of `serve` and `up`.

`up` starts it as a child: `python -m gridfleet.web.server DB DESCRIPTOR LOG_OPTIONS`.
"""

import asyncio
import json
import logging
import os
import socket
import sqlite3
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path

import structlog
import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.logs import Logging, set_log_context
from gridfleet.common.store.migrations import open_database
from gridfleet.common.store.schema import explaining
from gridfleet.common.terminal import protect_streams
from gridfleet.run.listener import TOKEN, Listener
from gridfleet.run.subprocesses import LAST_PAGE_GRACE, leave_with_parent, stop_on_signal
from gridfleet.web import diracx, pages, prometheus, reqmgr
from gridfleet.web.auth import Access, AccessControl
from gridfleet.web.pages.analyses import AnalysisCache
from gridfleet.web.pages.followers import Followers
from gridfleet.web.pages.routes import refusal

_SHUTDOWN_GRACE = 2
"""Wall seconds that requests get to finish when the server stops."""
_API_PATHS = ("/api/", "/reqmgr2/", "/.well-known/")


def create_app(database: Path, access: Access | None = None) -> FastAPI:
    """Without `access`, it answers only its own user, and only under a loopback name."""
    app = FastAPI(
        title="gridfleet",
        version=version("gridfleet"),
        docs_url=None,  # those pages need a CDN
        redoc_url=None,
        dependencies=[Depends(_refuse_writes_when_closing)],
    )
    app.state.database = database
    app.state.analyses = AnalysisCache(database)
    app.state.followers = Followers()
    for module in (pages, diracx, reqmgr, prometheus):
        app.include_router(module.router)
    for kind in (RequestValidationError, BadInput, RunFailed, sqlite3.DatabaseError):
        app.add_exception_handler(kind, _error_reply)
    app.add_exception_handler(404, _not_found)
    app.add_middleware(AccessControl, access=access or Access())
    return app


async def _refuse_writes_when_closing(request: Request) -> None:
    """No daemon would act on them, and they would change a run whose end has been recorded."""
    if request.app.state.followers.closing and request.method != "GET":
        raise RunFailed("the fleet is stopping")


async def _not_found(request: Request, error: Exception) -> Response:
    """A program gets JSON, and a person a page."""
    assert isinstance(error, HTTPException)
    if request.scope["path"].startswith(_API_PATHS):
        return await http_exception_handler(request, error)
    return refusal(request, 404, f"no page has the address {request.scope['path']}")


async def _error_reply(request: Request, error: Exception) -> Response:
    """For an error that a route has not answered as the real server would."""
    try:
        with explaining(request.app.state.database):
            raise error
    except RequestValidationError as invalid:
        # Without the input, which JSON may be unable to hold: NaN, or bytes that are not text.
        keys = ("type", "loc", "msg")
        return _reply(422, [{key: each[key] for key in keys} for each in invalid.errors()])
    except BadInput as refusal:
        return _reply(400, str(refusal))
    except RunFailed as failure:
        return _reply(503, str(failure), {"Retry-After": "10"})


def _reply(status: int, detail: object, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")


class _StoppableServer(uvicorn.Server):
    """Sleeps until it is told to stop, where uvicorn's own wakes ten times a second to ask."""

    def __init__(self, config: uvicorn.Config, until: Callable[[], Awaitable[None]]) -> None:
        super().__init__(config)
        self._until = until

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self._until()


class _LogHandler(logging.Handler):
    """Puts uvicorn's errors into our log, in its format."""

    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().error(record.getMessage().strip(), exc_info=record.exc_info)


async def serve(database: Path, listener: Listener, stop: asyncio.Event, linger: float = 0) -> None:
    """After `stop`, open pages get up to `linger` wall seconds to fetch the run's end."""
    app = create_app(database, Access(listener.on_loopback, listener.token))
    logging.getLogger("uvicorn").handlers = [_LogHandler()]
    config = uvicorn.Config(
        app,
        lifespan="off",
        http="h11",  # which keeps the case of headers, whatever else is installed
        ws="none",
        proxy_headers=False,
        log_config=None,
        log_level="error",
        access_log=False,
        timeout_graceful_shutdown=_SHUTDOWN_GRACE,
    )

    async def closed() -> None:
        await stop.wait()
        if linger:
            await app.state.followers.close(linger)

    with closing(app.state.analyses):
        await _StoppableServer(config, closed).serve([listener.socket])


async def _serve_for_supervisor(database: Path, descriptor: int) -> None:
    stop = asyncio.Event()
    listener = Listener(socket.socket(fileno=descriptor), os.environ.get(TOKEN) or None)

    def now() -> int:  # on a connection of its own, since routes log from several threads
        with closing(open_database(database)) as db:
            return RunDatabase(db, None).clock_state.now()

    set_log_context("web", now)
    with stop_on_signal(stop.set):
        await serve(database, listener, stop, LAST_PAGE_GRACE)


if __name__ == "__main__":
    leave_with_parent()
    protect_streams()
    _, db_path, socket_number, log_options = sys.argv
    Logging(**json.loads(log_options)).install()
    asyncio.run(_serve_for_supervisor(Path(db_path), int(socket_number)))
