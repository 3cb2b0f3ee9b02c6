"""Operations on work queue elements: making them, and growing their nodes stage by stage."""

import json
from collections.abc import Iterable, Iterator
from sqlite3 import Row

from gridfleet.common.chance import child_key, key_of
from gridfleet.common.states import Element, Node, among
from gridfleet.common.store.transaction import Columns, Transaction
from gridfleet.daemons.model.plans import Plan, Portion, read_plan
from gridfleet.daemons.model.requests import UNFINISHED
from gridfleet.daemons.model.splitting import File, Slice, split
from gridfleet.daemons.model.tasks import Kind

CLEANUP = -1
"""The last stage of an element: log collection and cleanup."""

WANTED = f"(r.state IN {among(UNFINISHED)} AND r.attempt = e.attempt OR e.missed)"
"""Whether request `r` still wants the work of its element `e`."""

WITH_PLAN = f"""
    SELECT e.*, r.name AS request_name, r.plan, {WANTED} AS wanted
    FROM element e CROSS JOIN request r ON r.id = e.request
"""
"""Elements as the functions here take them; add a WHERE."""


async def create(
    tx: Transaction, request: Row, portions: Iterable[Portion], state: Element = Element.AVAILABLE
) -> list[int]:
    earlier = await tx.value(
        "SELECT count(*) FROM element WHERE request = :request", request=request["id"]
    )
    rows = [
        {
            "name": f"{request['name']}/{number}",
            "key": child_key(request["key"], number),
            "attempt": request["attempt"],
            "request": request["id"],
            "step": portion.step,
            "block": portion.block,
            "slices": json.dumps(portion.slices, separators=(",", ":")),
            "jobs": len(portion.slices),
        }
        for number, portion in enumerate(portions, start=earlier + 1)
    ]
    return await tx.create(state, rows)


async def next_stage(tx: Transaction, element: Row, state: Node = Node.UNSUBMITTED) -> int:
    """Make the nodes of the tasks that the last stage feeds, or else those of the cleanup."""
    plan = read_plan(element["plan"])
    stage = 0 if element["stage"] is None else element["stage"] + 1
    task_of = await _tasks(tx, element, Kind.PRODUCTION)
    rows: list[Columns] = []
    for step in plan.below(element["step"], stage):
        if stage == 0:
            slices: Iterable[Slice] = (Slice(*each) for each in json.loads(element["slices"]))
        else:
            slices = await _feed(tx, element, plan, step, task_of)
        label = f"{plan.steps[step].name}/" if len(plan.steps) > 1 else ""
        rows += _nodes(element, task_of[step]["id"], label, slices)
    if not rows:
        return await clean_up(tx, element, state)
    await tx.create(state, rows)
    return await _enter(tx, element, stage)


async def clean_up(tx: Transaction, element: Row, state: Node = Node.UNSUBMITTED) -> int:
    rows = [
        _node(element, task["id"], task["name"].rpartition("/")[2], Slice(1, 1))
        for task in (await _tasks(tx, element, Kind.AUXILIARY)).values()
    ]
    await tx.create(state, rows)
    return await _enter(tx, element, CLEANUP)


async def _enter(tx: Transaction, element: Row, stage: int) -> int:
    await tx.execute(
        "UPDATE element SET stage = :stage WHERE id = :id", stage=stage, id=element["id"]
    )
    return stage


async def _tasks(tx: Transaction, element: Row, kind: Kind) -> dict[int, Row]:
    query = "SELECT id, name, step FROM task WHERE request = :request AND +kind = :kind"
    return {t["step"]: t for t in await tx.rows(query, request=element["request"], kind=kind)}


async def _feed(
    tx: Transaction, element: Row, plan: Plan, step: int, task_of: dict[int, Row]
) -> Iterator[Slice]:
    """Split the output of the step's parent: one file from each of its good nodes."""
    parent = plan.steps[step].parent or 0
    kept = plan.steps[parent].processing.filter_efficiency
    done = await tx.rows(
        f"""SELECT events, lumis FROM node
            WHERE element = :element AND state = {Node.DONE} AND +task = :task ORDER BY id""",
        element=element["id"],
        task=task_of[parent]["id"],
    )
    files = [File(round(events * kept), lumis) for events, lumis in done]
    return split(plan.steps[step].processing, files)


def _nodes(element: Row, task: int, label: str, slices: Iterable[Slice]) -> list[Columns]:
    return [_node(element, task, f"{label}{n}", each) for n, each in enumerate(slices, start=1)]


def _node(element: Row, task: int, label: str, inputs: Slice) -> Columns:
    return {
        "name": f"{element['name']}/{label}",
        "key": child_key(element["key"], key_of(label)),
        "task": task,
        "element": element["id"],
        "pool": element["pool"],
        **inputs._asdict(),
    }
