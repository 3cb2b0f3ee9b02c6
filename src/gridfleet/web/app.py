"""The one application that `serve` and `up` run."""

import json
import sqlite3
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.store.schema import explaining
from gridfleet.web import diracx, pages, prometheus, reqmgr
from gridfleet.web.auth import Access, Guard


def create_app(database: Path, access: Access | None = None) -> FastAPI:
    """Without `access`, it answers only its own user, and only under a loopback name."""
    app = FastAPI(
        title="gridfleet",
        version=version("gridfleet"),
        docs_url=None,  # those pages need a CDN
        redoc_url=None,
    )
    app.state.database = database
    for module in (pages, diracx, reqmgr, prometheus):
        app.include_router(module.router)
    for kind in (RequestValidationError, BadInput, RunFailed, sqlite3.DatabaseError):
        app.add_exception_handler(kind, _explain)
    app.add_middleware(Guard, access=access or Access())
    return app


async def _explain(request: Request, error: Exception) -> Response:
    """The answer to an error that a route has not put in its own server's words."""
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
