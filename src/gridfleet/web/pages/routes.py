"""The pages that a server has. They only read."""

import sqlite3
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute

from gridfleet.analysis import health, history, why
from gridfleet.analysis.progress import Column, Selection
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.timeline import WorkTimeline
from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.states import MACHINES
from gridfleet.run.database import open_run
from gridfleet.sweep import results
from gridfleet.web.database import Database
from gridfleet.web.pages import charts, plots, rendering
from gridfleet.web.pages.analyses import RunVersion
from gridfleet.web.pages.cache import AnalysisCache
from gridfleet.web.pages.daemons import roll_call

PAGE = 100
"""The rows of a list."""

_HEADERS = {
    "Content-Security-Policy": f"{rendering.POLICY} 'self'; script-src 'self'; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

RowId = Annotated[int | None, Query(ge=0, le=10**15)]
Count = Annotated[int, Query(ge=0, le=10**15)]
Text = Annotated[str, Query(max_length=2000)]


def _page(template: str, status: int = 200, /, **context: Any) -> Response:
    return HTMLResponse(rendering.render(template, served=True, **context), status, _HEADERS)


class _ForPeople(APIRoute):
    """A refusal is a page too."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def explained(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as invalid:
                error = invalid.errors()[0]
                return _page("refusal.html", 400, message=f"{error['loc'][-1]}: {error['msg']}")
            except (BadInput, RunFailed) as error:
                status = 404 if isinstance(error, BadInput) else 503
                return _page("refusal.html", status, message=str(error))

        return explained


router = APIRouter(include_in_schema=False, route_class=_ForPeople)


@dataclass
class _Visit:
    run_db: RunDatabase
    shelf: AnalysisCache
    moment: RunVersion

    @property
    def db(self) -> sqlite3.Connection:
        return self.run_db.db

    def page(self, template: str, *studies: str, **context: Any) -> Response:
        about = rendering.about_run(self.run_db)
        self.db.rollback()  # no transaction lasts through a wait
        found = self.shelf.fetch(self.moment, studies)
        behind = any(not each or each.moment != self.moment for each in found.values())
        return _page(template, moment=self.moment, behind=behind, **about, **found, **context)


@contextmanager
def _visiting(request: Request) -> Iterator[_Visit]:
    state = request.app.state
    if not hasattr(state, "shelf"):
        state.shelf = AnalysisCache(state.database)
    with open_run(state.database) as run_db:
        run_db.db.execute("BEGIN")
        yield _Visit(run_db, state.shelf, RunVersion.of(run_db))


@router.get("/")
def overview(request: Request, database: Database) -> Response:
    if results.is_sweep(database):
        sweep = rendering.about_sweep(results.read(database))
        return _page("sweep.html", database=database, **sweep)
    with _visiting(request) as visit:
        daemons = roll_call(visit.run_db) if visit.moment.live else []
        studies = "counts", "diagnosis", "charts", "summary"
        return visit.page(
            "overview.html", *studies, daemons=daemons, cooling=health.cooloff_counts(visit.db)
        )


@router.get("/requests")
def requests(request: Request, name: Text = "", skip: Count = 0) -> Response:
    with _visiting(request) as visit:
        return visit.page("requests.html", "counts", wanted=name.strip(), skip=skip, size=PAGE)


@router.get("/charts")
def all_charts(request: Request) -> Response:
    with _visiting(request) as visit:
        return visit.page("charts.html", "charts")


@router.get("/why")
def diagnosis(request: Request) -> Response:
    with _visiting(request) as visit:
        return visit.page("why.html", "diagnosis")


@router.get("/settings")
def settings(request: Request) -> Response:
    with _visiting(request) as visit:
        return visit.page("settings.html", **rendering.about_settings(visit.run_db))


@router.get("/list")
def listing(
    visitor: Request,
    entity: Text,
    state: Text = "",
    column: Column | None = None,
    request: RowId = None,
    task: RowId = None,
    retried: bool = False,
    after: Count = 0,
) -> Response:
    machine = history.machine_of(entity)
    if state and not machine.find(state):
        raise BadInput(f"{state!r} is not a state of a {machine.entity}")
    selection = Selection(machine.entity, machine.find(state), column, request, task, retried)
    with _visiting(visitor) as visit:
        rows = selection.rows(visit.db, after, PAGE + 1)
        owner = selection.owner(visit.db)
        return visit.page("list.html", selection=selection, owner=owner, rows=rows, size=PAGE)


@router.get("/timeline")
def timeline(request: Request, entity: Text, id: Text) -> Response:
    with _visiting(request) as visit:
        story = WorkTimeline(visit.db, entity, id)
        subject = story.subject
        drawn = [
            part for part in story.parts if not part.entity.endswith("_file") or part is subject
        ]
        return visit.page(
            "timeline.html",
            *(["counts"] if subject.entity == "request" else []),
            story=story,
            figure=plots.timeline(drawn, charts.marks(visit.run_db), visit.moment.now),
            explanation=why.explain(visit.run_db, subject.entity, subject.id),
        )


@router.get("/find")
def find(request: Request, id: Text = "") -> Response:
    """The first entity, from the top down, that has this id."""
    id = id.strip()
    with _visiting(request) as visit:
        for entity in ("request", "node", "job", "transfer", "element"):
            if row := history.lookup(visit.db, MACHINES[entity], id):
                name = row["public_id"]
                return RedirectResponse(rendering.address("timeline", entity=entity, id=name))
    return RedirectResponse(rendering.address("requests", name=id))


@router.get("/static/{name}")
def static(name: str) -> Response:
    if name not in rendering.ASSETS:
        raise BadInput(f"no file {name!r}")
    kind = "text/javascript" if name in rendering.SCRIPTS else "text/css"
    forever = {"Cache-Control": "private, max-age=31536000"}  # its address holds its hash
    return Response(rendering.asset(name), media_type=kind, headers=forever)
