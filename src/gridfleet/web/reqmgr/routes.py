"""The routes, and ReqMgr2's way of wrapping a result and reporting an error."""

import asyncio
import json
import uuid
from collections.abc import Callable, Coroutine, Sequence
from typing import Annotated, Any

import structlog
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

from gridfleet.common.errors import BadInput
from gridfleet.run.database import open_run
from gridfleet.scenario.tables import BadKey
from gridfleet.web.database import Database
from gridfleet.web.reqmgr import bodies, changes, creation
from gridfleet.web.reqmgr.bodies import Document
from gridfleet.web.reqmgr.search import Search

_LONGEST_DETAIL = 200


class _Route(APIRoute):
    """Refuses as ReqMgr2 does, which has one code for all that fails its validation."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_refuse(request: Request) -> Response:
            try:
                return await handle(request)
            except (BadInput, BadKey) as refusal:
                return _refusal(str(refusal))
            except RequestValidationError as invalid:
                error = invalid.errors()[0]
                unknown = error["type"] == "extra_forbidden"
                problem = "gridfleet has no such parameter" if unknown else error["msg"]
                return _refusal(f"{error['loc'][1]}: {problem}")

        return handle_or_refuse


def _refusal(message: str) -> Response:
    detail = f"Invalid spec parameter value: {message}".encode("unicode_escape").decode()
    if len(detail) > _LONGEST_DETAIL:
        detail = detail[: _LONGEST_DETAIL - 3] + "..."
    headers = {
        "X-REST-Status": "1102",
        "X-Error-HTTP": "400",
        "X-Error-ID": uuid.uuid4().hex,
        "X-Error-Detail": detail.strip(),
    }
    return _reply(400, {"detail": message}, headers)


def _result(rows: Sequence[object], notices: Sequence[str] = ()) -> Response:
    """Clients pass on only `result`, so the notices are logged too."""
    for notice in notices:
        structlog.get_logger().warning(notice)
    reply = {"result": rows} | ({"notices": notices} if notices else {})
    return _reply(200, reply, {"X-REST-Status": "100"})


def _reply(status: int, body: object, headers: dict[str, str]) -> Response:
    """Headers keep their capitals, since WMCore's client puts them into a plain dict."""
    reply = Response(json.dumps(body), status, media_type="application/json")
    reply.raw_headers += [(name.encode(), value.encode()) for name, value in headers.items()]
    return reply


async def _body(request: Request) -> list[Document]:
    """Whatever its Content-Type, as in ReqMgr2."""
    if request.query_params:
        raise BadInput("give the keys in a JSON body, not in the query")
    return await asyncio.to_thread(bodies.read, await request.body())


Body = Annotated[list[Document], Depends(_body)]

router = APIRouter(
    prefix="/reqmgr2/data/request",
    tags=["ReqMgr2"],
    route_class=_Route,
    responses={400: {"description": "Refused. X-Error-Detail says why, and nothing was changed."}},
)


@router.get("")
def find_requests(database: Database, search: Annotated[Search, Query()]) -> Response:
    """The requests that match every parameter given."""
    with open_run(database) as run_db:
        return _result(search.run(run_db.db), search.notices)


@router.get("/{name:path}")
def get_request(database: Database, name: str, search: Annotated[Search, Query()]) -> Response:
    return find_requests(database, search.model_copy(update={"name": [name]}) if name else search)


# These run a loop of their own, in their thread, so that a large request holds up no other caller.


@router.post("", openapi_extra=bodies.CREATION)
def create_requests(database: Database, body: Body) -> Response:
    """Create a request, or all of a list, as `new`."""
    with open_run(database, write=True) as run_db:
        names, notices = asyncio.run(creation.create(run_db, body))
    return _result([{"request": name} for name in names], notices)


@router.put("", openapi_extra=bodies.CHANGE)
def change_requests(database: Database, body: Body) -> Response:
    """Assign, move or edit the request that `RequestName` names, or all of a list."""
    with open_run(database, write=True) as run_db:
        names, notices = asyncio.run(changes.apply(run_db, body))
    return _result([{name: "OK"} for name in names], notices)


@router.put("/{name:path}", openapi_extra=bodies.CHANGE)
def change_request(database: Database, name: str, body: Body) -> Response:
    named = [bodies.overlaid(keys, {"RequestName": name}) for keys in body]
    return change_requests(database, named if name else body)
