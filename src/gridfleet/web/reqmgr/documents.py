"""A request as ReqMgr2 shows it: the keys that clients sent, under what the fleet knows now."""

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Sequence

from gridfleet.common.states import Request, among
from gridfleet.common.store.transaction import IDS, Transaction, ids
from gridfleet.common.units import SECOND
from gridfleet.core.plans import DEFAULT_EVENTS, RequestPlan, read_plan
from gridfleet.scenario.reqmgr import ONLY_TASK, RequestType
from gridfleet.web.reqmgr.bodies import Document, overlaid

REQUESTS = """
    SELECT request.*, keys,
           (SELECT sum(jobs) FROM element e
            WHERE e.request = request.id AND e.attempt = request.attempt) AS jobs
    FROM request LEFT JOIN request_document ON request_document.request = request.id
"""
_MOVES = f"""
    SELECT subject, time, target, actor.name FROM event CROSS JOIN actor ON actor.id = event.actor
    WHERE target IN {among(Request)} AND subject IN {IDS} ORDER BY event.id
"""
_PRIORITIES = f"""
    SELECT request, at, previous, priority, actor.name
    FROM priority_change c JOIN actor ON actor.id = c.actor WHERE request IN {IDS} ORDER BY c.id
"""


async def remember(tx: Transaction, name: str, keys: Document) -> None:
    await tx.execute(
        "REPLACE INTO request_document SELECT id, :keys FROM request WHERE name = :name",
        name=name,
        keys=json.dumps(keys),
    )


async def amend(tx: Transaction, name: str, keys: Document) -> None:
    (request,) = await tx.rows(f"{REQUESTS} WHERE name = :name", name=name)
    await remember(tx, name, overlaid(_sent(request), keys))


def outline(request: sqlite3.Row) -> Document:
    """All but its history, which takes longer to find."""
    spec = read_plan(request["plan"]).spec
    return overlaid(
        _sent(request),
        {
            "_id": request["name"],
            "RequestName": request["name"],
            "RequestStatus": Request(request["state"]).label,
            "RequestPriority": request["priority"],
            "Requestor": spec.user,
            "Team": spec.team,
            "SiteWhitelist": list(spec.site_whitelist),
            "SiteBlacklist": list(spec.site_blacklist),
            "TrustSitelists": spec.trust_sitelists,
        }
        | ({"TotalEstimatedJobs": request["jobs"]} if request["jobs"] else {}),
    )


def in_full(db: sqlite3.Connection, requests: Sequence[sqlite3.Row]) -> list[Document]:
    chosen = {"ids": json.dumps(ids(requests))}
    moves, priorities = defaultdict(list), defaultdict(list)
    for request, at, status, actor in db.execute(_MOVES, chosen):
        moves[request].append({"Status": Request(status).label, **_stamp(at, actor)})
    initial: dict[int, int] = {}
    for request, at, previous, priority, actor in db.execute(_PRIORITIES, chosen):
        initial.setdefault(request, previous)
        priorities[request].append({"Priority": priority, **_stamp(at, actor)})
    found = []
    for request in requests:
        id_ = request["id"]
        first = {"Priority": initial.get(id_, request["priority"])}
        first |= {key: moves[id_][0][key] for key in ("UpdateTime", "DN")}
        history = {
            "RequestDate": list(time.gmtime(first["UpdateTime"])[:6]),
            "InitialPriority": first["Priority"],
            "RequestTransition": moves[id_],
            "PriorityTransition": [first, *priorities[id_]],
        }
        found.append(overlaid(outline(request), history))
    return found


def _stamp(at: int, actor: str) -> Document:
    """A run starts at Unix time 0."""
    return {"UpdateTime": at // SECOND, "DN": actor}


def _sent(request: sqlite3.Row) -> Document:
    keys: Document = json.loads(request["keys"] or "null") or _as_run(read_plan(request["plan"]))
    return keys


def _as_run(plan: RequestPlan) -> Document:
    """Stands in for the keys of a request that no client has created."""
    spec = plan.spec
    if spec.resubmits:
        return {"RequestType": RequestType.RESUBMISSION, "OriginalRequestName": spec.resubmits}
    top = {"Campaign": spec.campaign} if spec.campaign else {}
    source: Document = {"InputDataset": spec.input_dataset} if spec.input_dataset else {}
    for kind, task in ONLY_TASK.items():
        if source and task == spec.task and not spec.chain:
            return {"RequestType": kind, **top, **source}
    if not source:
        source = {"RequestNumEvents": DEFAULT_EVENTS if spec.events is None else spec.events}
    tasks = {
        f"Task{number}": {"TaskName": name}
        | (source if parent is None else {"InputTask": plan.steps[parent].name})
        for number, (name, parent, _) in enumerate(plan.steps, start=1)
    }
    return {"RequestType": RequestType.TASK_CHAIN, "TaskChain": len(tasks), **top, **tasks}
