"""The routes of the pages. They only read."""

import re
import sqlite3
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from fastapi.routing import APIRoute

from gridfleet.analysis import health, search, why
from gridfleet.analysis.progress import NAMING_COLUMNS, Column, Selection
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.timeline import WorkTimeline
from gridfleet.analysis.why import wording
from gridfleet.common.clock import Mode
from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.states import MACHINES, machine_of
from gridfleet.daemons import DAEMONS, SERVICES
from gridfleet.run.database import open_run
from gridfleet.sweep import results
from gridfleet.web.database import Database
from gridfleet.web.pages import charts, rendering, search_results
from gridfleet.web.pages.analyses import AnalysisCache, RunVersion

PAGE_SIZE = 100
_LARGEST = 10**15

_HEADERS = {
    "Content-Security-Policy": f"{rendering.CONTENT_POLICY} 'self'; script-src 'self'; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

RowId = Annotated[int | None, Query(ge=0, le=_LARGEST)]
Count = Annotated[int, Query(ge=0, le=_LARGEST)]
Text = Annotated[str, Query(max_length=2000)]


def _page(template: str, status: int = 200, /, **context: Any) -> Response:
    return HTMLResponse(rendering.render(template, served=True, **context), status, _HEADERS)


def refusal(request: Request, status: int, message: str) -> Response:
    """Links are relative, so a page at a deeper path must lead back up."""
    root = "../" * (request.scope["raw_path"].count(b"/") - 1)
    of_a_run = status != 503 and not results.is_sweep(request.app.state.database)
    context = {"status": status, "message": message, "root": root, "of_a_run": of_a_run}
    return _page("refusal.html", status, **context)


def _what_is_wrong(error: Mapping[str, Any]) -> str:
    """With a parameter of the address, in place of the validator's words."""
    name, limits = error["loc"][-1], error.get("ctx", {})
    match error["type"]:
        case "missing":
            return f"The address needs a value for `{name}`."
        case "string_too_long":
            wanted = f"at most {limits['max_length']:,} characters long"
        case "enum":
            wanted = limits["expected"]
        case "bool_parsing":
            wanted = "true or false"
        case _:
            wanted = f"a whole number from 0 to {_LARGEST:,}"
    return f"In the address, `{name}` must be {wanted}."


class _PageRoute(APIRoute):
    """Shows an error as a page, where the other routes give JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def explained(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as invalid:
                return refusal(request, 400, _what_is_wrong(invalid.errors()[0]))
            except (BadInput, RunFailed) as error:
                status = 404 if isinstance(error, BadInput) else 503
                return refusal(request, status, str(error))

        return explained


router = APIRouter(include_in_schema=False, route_class=_PageRoute)


@dataclass
class _RunView:
    """A run as one request for a page sees it."""

    run_db: RunDatabase
    cache: AnalysisCache
    version: RunVersion
    closing: bool

    @property
    def db(self) -> sqlite3.Connection:
        return self.run_db.db

    def page(self, template: str, *analyses: str, **context: Any) -> Response:
        about = rendering.run_context(self.run_db)
        self.db.rollback()  # ends the read transaction, as the cache may wait
        found = self.cache.fetch(self.version, analyses)
        behind = any(not each or each.version != self.version for each in found.values())
        last = self.closing and not self.version.live and not behind
        standing = {"run": self.version, "behind": behind, "closing": self.closing, "last": last}
        return _page(template, **standing, **about, **found, **context)


@contextmanager
def _open_view(request: Request) -> Iterator[_RunView]:
    state = request.app.state
    with open_run(state.database) as run_db, run_db.read_transaction():
        yield _RunView(run_db, state.analyses, RunVersion.of(run_db), state.followers.closing)


@router.get("/")
def overview(request: Request, database: Database) -> Response:
    if results.is_sweep(database):
        template, context = rendering.results_page(database)
        return _page(template, database=database, **context)
    with _open_view(request) as view:
        daemons = _component_statuses(view.run_db) if view.version.live else []
        analyses = "counts", "diagnosis", "charts", "summary"
        return view.page(
            "overview.html", *analyses, daemons=daemons, cooling=health.cooloff_counts(view.db)
        )


@router.get("/requests")
def requests(request: Request, name: Text = "", skip: Count = 0) -> Response:
    with _open_view(request) as view:
        return view.page("requests.html", "counts", wanted=name.strip(), skip=skip, size=PAGE_SIZE)


@router.get("/charts")
def all_charts(request: Request) -> Response:
    with _open_view(request) as view:
        return view.page("charts.html", "charts")


@router.get("/why")
def diagnosis(request: Request) -> Response:
    with _open_view(request) as view:
        return view.page("why.html", "diagnosis")


@router.get("/settings")
def settings(request: Request) -> Response:
    with _open_view(request) as view:
        return view.page("settings.html", **rendering.settings_context(view.run_db))


@router.get("/list")
def listing(
    http_request: Request,
    entity: Text,
    state: Text = "",
    column: Column | None = None,
    request: RowId = None,
    task: RowId = None,
    retried: bool = False,
    reason: Text = "",
    after: Count = 0,
) -> Response:
    machine = machine_of(entity)
    if state and not machine.find(state):
        raise BadInput(f"{state!r} is not a state of a {machine.entity}")
    query = http_request.query_params
    names = {key: query[key] for key in NAMING_COLUMNS.get(machine.entity, ()) if key in query}
    selection = Selection(
        machine.entity, machine.find(state), column, request, task, retried, names, reason
    )
    with _open_view(http_request) as view:
        about = {
            "owner": selection.owner(view.db),
            "asked": search_results.list_parameters(selection),
        }
        return _list(view, http_request, selection, after, **about)


@router.get("/cause")
def rows_of_a_cause(
    request: Request,
    entity: Text,
    key: Text,
    held_up: bool = False,
    of: Text = "",
    id: Text = "",
    after: Count = 0,
) -> Response:
    """In a live run a cause's words change with its figures. Then its code still finds it."""
    entity = machine_of(entity).entity
    with _open_view(request) as view:
        groups = why.rows_by_group(view.run_db, (of, id) if of else None)
        exact = [each for each in groups if wording.key(vars(each.group.cause)) == key]
        alike = [each for each in groups if each.group.cause.code == key.partition(".")[0]]
        rows = {
            each.group.cause: (each.held_up if held_up else each.held).get(entity, ())
            for each in exact or alike
        }
        selection = Selection(entity, ids=set().union(*rows.values()))
        causes = [cause for cause, ids in rows.items() if ids]
        about = {"owner": id, "causes": causes, "held_up": held_up, "reworded": not exact}
        return _list(view, request, selection, after, **about)


def _list(
    view: _RunView, request: Request, selection: Selection, after: int, **context: Any
) -> Response:
    rows = selection.rows(view.db, after, PAGE_SIZE + 1)
    last_shown = rows[PAGE_SIZE - 1]["id"] if rows[PAGE_SIZE:] else None
    next_page = rendering.address(
        request.url.path[1:], **dict(request.query_params, after=last_shown)
    )
    context |= {"selection": selection, "rows": rows, "size": PAGE_SIZE, "next_page": next_page}
    return view.page("list.html", **context)


@router.get("/timeline")
def entity_timeline(request: Request, entity: Text, id: Text) -> Response:
    with _open_view(request) as view:
        timeline = WorkTimeline(view.db, entity, id)
        subject = timeline.subject
        return view.page(
            "timeline.html",
            *(["counts"] if subject.entity == "request" else []),
            timeline=timeline,
            figures=charts.timeline(view.run_db, timeline, view.version.now),
            explanation=why.explain(view.run_db, subject.entity, subject.id),
        )


@router.get("/find")
def find(request: Request, id: Text = "") -> Response:
    """Goes straight to the one thing that has this name, or else lists what it may mean."""
    if not (wanted := id.strip()):
        return RedirectResponse("requests")
    with _open_view(request) as view:
        hits = search.exact(view.db, wanted)
        if len(hits) == 1 and hits[0].kind in (*MACHINES, "task"):
            return RedirectResponse(search_results.link(hits[0]).address)
        analyses = ["summary"] if re.fullmatch("[0-9a-f]{32}", wanted) else []  # for its digest
        context = search_results.everything(view.run_db, wanted, hits)
        return view.page("find.html", *analyses, wanted=wanted, **context)


@router.get("/following")
async def following(request: Request, page: Text, leaving: bool = False) -> Response:
    """An open page calls this, and learns whether the run is ending. It reads no database."""
    followers = request.app.state.followers
    followers.hear(page, leaving=leaving)
    return JSONResponse({"closing": followers.closing}, headers=_HEADERS)


@router.get("/static/{name}")
def static(name: str) -> Response:
    if name not in rendering.ASSETS:
        raise BadInput(f"no file {name!r}")
    kind = "text/javascript" if name in rendering.SCRIPTS else "text/css"
    forever = {"Cache-Control": "private, max-age=31536000"}  # its address holds its hash
    return Response(rendering.asset(name), media_type=kind, headers=forever)


class ComponentStatus(NamedTuple):
    name: str
    tone: str
    note: str


def _component_statuses(run_db: RunDatabase) -> list[ComponentStatus]:
    """A soak shows none, as its daemons are tasks of one process and send no heartbeats."""
    if run_db.clock_state.mode == Mode.SOAK:
        return []
    known = health.components(run_db.db)
    names = dict.fromkeys([*DAEMONS, *SERVICES, *known])
    return [ComponentStatus(name, *_tone_and_note(known.get(name))) for name in names]


def _tone_and_note(component: health.ComponentHealth | None) -> tuple[str, str]:
    if component is None or component.beat is None:
        return "idle", "not started"
    if not component.beating:
        return "bad", "silent"
    troubles = {"restarts": component.restarts, "errors": component.errors, "late": component.late}
    if notes := [f"{what} {count:,}" for what, count in troubles.items() if count]:
        return "warn", ", ".join(notes)
    return "good", f"cycles {component.cycles:,}"
