"""ReqMgr2's routes: their bodies, and its way of wrapping a result and reporting an error."""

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
from gridfleet.core.requests import SET_BY_OPERATOR
from gridfleet.run.database import open_run
from gridfleet.scenario import reqmgr_json
from gridfleet.scenario.reqmgr import RequestType
from gridfleet.scenario.reqmgr_json import MAX_REQUESTS
from gridfleet.scenario.tables import BadKey
from gridfleet.web.database import Database
from gridfleet.web.reqmgr import changes
from gridfleet.web.reqmgr.documents import Document, overlaid
from gridfleet.web.reqmgr.search import RequestSearch

_LONGEST_DETAIL = 200


def _openapi_body(properties: Document, example: Document) -> Document:
    one = {"type": "object", "properties": properties}
    content = {"schema": {"anyOf": [one, {"type": "array", "items": one}]}, "example": example}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


_TEXT = {"type": "string"}
_NAMES = {"type": "array", "items": _TEXT}
_COUNT = {"type": "integer", "minimum": 1}
_PRIORITY = {"type": "integer", "minimum": 0, "maximum": 999_999}
_WORK = {
    "InputDataset": _TEXT,
    "RequestNumEvents": _COUNT,
    "EventsPerJob": _COUNT,
    "TimePerEvent": {"type": "number"},
    "SizePerEvent": {"type": "number"},
}

_CREATION_SCHEMA = _openapi_body(
    {
        "RequestType": {"enum": list(RequestType)},
        "RequestString": _TEXT,
        "RequestPriority": _PRIORITY,
        "OriginalRequestName": _TEXT,
        **_WORK,
        "TaskChain": _COUNT,
        "Task1": {"type": "object", "properties": _WORK},
        "StepChain": _COUNT,
        "Step1": {"type": "object", "properties": _WORK},
    },
    {"RequestType": "TaskChain", "TaskChain": 1, "Task1": {"RequestNumEvents": 1000}},
)
_CHANGE_SCHEMA = _openapi_body(
    {
        "RequestName": _TEXT,
        "RequestStatus": {"enum": [status.label for status in SET_BY_OPERATOR]},
        "RequestPriority": _PRIORITY,
        "Team": _TEXT,
        "SiteWhitelist": _NAMES,
        "SiteBlacklist": _NAMES,
        "TrustSitelists": {"type": "boolean"},
        "cascade": {"type": "boolean"},
    },
    {"RequestName": "mc-a", "RequestPriority": 90_000},
)


class _ReqMgrRoute(APIRoute):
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


def _read_body(body: bytes) -> list[Document]:
    try:
        whole = reqmgr_json.parse(body.decode("utf-8-sig"))
        json.dumps(whole, allow_nan=False)  # it is stored, and given back
    except UnicodeDecodeError:
        raise BadKey("body", "is not UTF-8 text") from None
    except ValueError:
        raise BadKey("body", "has a number that is not finite") from None
    except TypeError:
        raise BadKey("body", "has a key twice, with different values") from None
    except BadKey as error:
        raise BadKey("body", str(error)) from None
    found: list[Any] = whole if isinstance(whole, list) else [whole]
    if not 0 < len(found) <= MAX_REQUESTS or not all(isinstance(each, dict) for each in found):
        raise BadKey("body", f"expected a JSON object, or a list of 1 to {MAX_REQUESTS:,}")
    return found


async def _body(request: Request) -> list[Document]:
    """Whatever its Content-Type, as in ReqMgr2."""
    if request.query_params:
        raise BadInput("give the keys in a JSON body, not in the query")
    return await asyncio.to_thread(_read_body, await request.body())


Body = Annotated[list[Document], Depends(_body)]

router = APIRouter(
    prefix="/reqmgr2/data/request",
    tags=["ReqMgr2"],
    route_class=_ReqMgrRoute,
    responses={400: {"description": "Refused. X-Error-Detail says why, and nothing was changed."}},
)


@router.get("")
def find_requests(database: Database, search: Annotated[RequestSearch, Query()]) -> Response:
    """The requests that match every parameter given."""
    with open_run(database) as run_db, run_db.read_transaction():
        return _result(search.run(run_db.db), search.notices)


@router.get("/{name:path}")
def get_request(
    database: Database, name: str, search: Annotated[RequestSearch, Query()]
) -> Response:
    return find_requests(database, search.model_copy(update={"name": [name]}) if name else search)


# Each of these runs an event loop in its own thread, so that a large request blocks no other.


@router.post("", openapi_extra=_CREATION_SCHEMA)
def create_requests(database: Database, body: Body) -> Response:
    """Create a request, or all of a list, as `new`."""
    with open_run(database, write=True) as run_db:
        names, notices = asyncio.run(changes.create(run_db, body))
    return _result([{"request": name} for name in names], notices)


@router.put("", openapi_extra=_CHANGE_SCHEMA)
def change_requests(database: Database, body: Body) -> Response:
    """Assign, move or edit the request that `RequestName` names, or all of a list."""
    with open_run(database, write=True) as run_db:
        names, notices = asyncio.run(changes.change(run_db, body))
    return _result([{name: "OK"} for name in names], notices)


@router.put("/{name:path}", openapi_extra=_CHANGE_SCHEMA)
def change_request(database: Database, name: str, body: Body) -> Response:
    named = [overlaid(keys, {"RequestName": name}) for keys in body]
    return change_requests(database, named if name else body)
