"""What the search page lists for a name, and where each result leads."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from gridfleet.analysis import search
from gridfleet.analysis.invariants import invariants
from gridfleet.analysis.progress import Selection
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.search import MOST_OF_A_KIND, Hit
from gridfleet.common.formatting import plural
from gridfleet.common.states import MACHINES
from gridfleet.daemons import SERVICES
from gridfleet.web.pages import settings
from gridfleet.web.pages.rendering import address


class SearchLink(NamedTuple):
    kind: str
    name: str
    address: str
    leads_to: str


def link(hit: Hit) -> SearchLink:
    kind = hit.kind.replace("_", " ")
    if hit.rows is None:
        timeline = address("timeline", entity=hit.kind, id=hit.name)
        return SearchLink(kind, hit.name, timeline, "its timeline")
    rows = address("list", **list_parameters(hit.rows))
    return SearchLink(kind, hit.name, rows, f"its {plural(hit.rows.entity.replace('_', ' '))}")


def list_parameters(rows: Selection) -> dict[str, object]:
    """Those of the page that lists these rows."""
    return {
        "entity": rows.entity,
        "state": rows.state.label if rows.state else None,
        "column": rows.column,
        "request": rows.request,
        "task": rows.task,
        "retried": rows.retried or None,
        "reason": rows.reason or None,
        **rows.names,
    }


def everything(run_db: RunDatabase, wanted: str, exact: list[Hit]) -> dict[str, Any]:
    """For find.html. Names that only contain the text are left out if some are `exact`."""
    links = list(map(link, exact or search.similar(run_db.db, wanted)))
    limited = MOST_OF_A_KIND in Counter(each.kind for each in links).values()
    links += [each for each in _other_names(run_db) if settings.contains(each.name, wanted)]
    rows = settings.settings(run_db.scenario)
    return {
        "hits": links,
        "limited": limited,
        "most": MOST_OF_A_KIND,
        "lists": list(settings.entries(run_db.scenario, wanted)),
        "settings": [row for row in rows if settings.contains(f"{row.key} {row.value}", wanted)],
    }


def _other_names(run_db: RunDatabase) -> Iterator[SearchLink]:
    """Of what is neither work nor a setting."""
    scenario = run_db.scenario
    on_the_overview = {
        "scenario": [run_db.meta("name")],
        "expectation": scenario.expect,
        "measured metric": scenario.measured.figures,
        "invariant": invariants(at_rest=True),
        "daemon": scenario.daemon_names,
        "service": SERVICES,
    }
    for kind, names in on_the_overview.items():
        yield from (SearchLink(kind, name, "./", "the overview") for name in names)
    in_the_settings = {
        "plugin": [f"{each.name} {each.sha256}" for each in scenario.plugins],
        "change in mid-run": [f"{each.key} = {each.value}" for each in run_db.changes],
    }
    for kind, names in in_the_settings.items():
        yield from (SearchLink(kind, name, "settings", "the settings") for name in names)
    yield from (SearchLink("site", name, "charts#slots", "its slot use") for name in scenario.farm)
    for entity, machine in MACHINES.items():
        yield from (link(Hit("state", s.label, Selection(entity, s))) for s in machine.states)
