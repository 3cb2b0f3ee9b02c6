"""A request as ReqMgr2 shows it: the keys that clients sent, updated with its state now."""

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from gridfleet.common.states import Request
from gridfleet.common.store.transaction import Transaction, ids
from gridfleet.common.units import SECOND
from gridfleet.core import request_documents
from gridfleet.core.plans import DEFAULT_EVENTS, RequestPlan, read_plan
from gridfleet.scenario.reqmgr import ONLY_TASK, RequestType

Document = dict[str, Any]


def overlaid(keys: Document, newer: Document) -> Document:
    """Keys are read in any letter case, so a newer one replaces all its spellings."""
    replaced = {key.lower() for key in newer}
    return {k: v for k, v in keys.items() if k.strip().lower() not in replaced} | newer


async def amend(tx: Transaction, name: str, keys: Document) -> None:
    request = await request_documents.find(tx, name)
    await request_documents.store(tx, name, overlaid(_client_keys(request), keys))


def without_history(request: sqlite3.Row) -> Document:
    spec = read_plan(request["plan"]).spec
    return overlaid(
        _client_keys(request),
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


def with_history(db: sqlite3.Connection, requests: Sequence[sqlite3.Row]) -> list[Document]:
    moves, priorities = defaultdict(list), defaultdict(list)
    for id_, at, status, actor in request_documents.status_changes(db, ids(requests)):
        moves[id_].append({"Status": Request(status).label, **_stamp(at, actor)})
    initial: dict[int, int] = {}
    for id_, at, previous, priority, actor in request_documents.priority_changes(db, ids(requests)):
        initial.setdefault(id_, previous)
        priorities[id_].append({"Priority": priority, **_stamp(at, actor)})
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
        found.append(overlaid(without_history(request), history))
    return found


def _stamp(at: int, actor: str) -> Document:
    """A run starts at Unix time 0."""
    return {"UpdateTime": at // SECOND, "DN": actor}


def _client_keys(request: sqlite3.Row) -> Document:
    keys: Document = json.loads(request["keys"] or "null") or _keys_from_plan(
        read_plan(request["plan"])
    )
    return keys


def _keys_from_plan(plan: RequestPlan) -> Document:
    """The keys of a request that no client has created."""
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
