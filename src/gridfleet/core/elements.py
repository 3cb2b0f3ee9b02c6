"""Operations on work queue elements: making them, and their nodes stage by stage."""

import json
from collections.abc import Iterable
from itertools import chain, compress, repeat
from sqlite3 import Row

from gridfleet.common.rng import child_key, key_of
from gridfleet.common.states import Element, Node, among
from gridfleet.common.store.transaction import Columns, Transaction
from gridfleet.core.plans import ElementWork, RequestPlan, read_plan
from gridfleet.core.requests import UNFINISHED
from gridfleet.core.splitting import File, Slice, divide_into_runs, has_too_long_a_lumi, split
from gridfleet.core.tasks import TaskKind

CLEANUP = -1
"""The last stage of an element: log collection and cleanup."""

TOO_LONG = "exit 99305: a file's one luminosity section would take over 48 hours"

WANTED = f"(r.state IN {among(UNFINISHED)} AND r.attempt = e.attempt OR e.missed)"
"""Whether request `r` still wants the work of its element `e`."""

WITH_PLAN = f"""
    SELECT e.*, r.name AS request_name, r.plan, {WANTED} AS wanted
    FROM element e CROSS JOIN request r ON r.id = e.request
"""
"""Elements as the functions here take them; add a WHERE."""

_NODES_OF_A_STEP = f"""
    SELECT n.state, n.events, n.lumis, n.first_file, n.files
    FROM node n CROSS JOIN task ON task.id = n.task
    WHERE n.element = :element AND task.step = :step AND task.kind = '{TaskKind.PRODUCTION}'
    ORDER BY n.id
"""


async def create(
    tx: Transaction,
    request: Row,
    work: Iterable[ElementWork],
    state: Element = Element.AVAILABLE,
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
            "step": each.step,
            "block": each.block,
            "slices": json.dumps(each.slices, separators=(",", ":")),
            "jobs": len(each.slices),
        }
        for number, each in enumerate(work, start=earlier + 1)
    ]
    return await tx.create(state, rows)


async def next_stage(tx: Transaction, element: Row, state: Node = Node.UNSUBMITTED) -> int:
    """Make the nodes of the tasks that the last stage feeds, or else those of the cleanup."""
    plan = read_plan(element["plan"])
    stage = 0 if element["stage"] is None else element["stage"] + 1
    task_of = await _tasks(tx, element, TaskKind.PRODUCTION)
    rows: list[Columns] = []
    too_long: list[bool] = []
    for step in plan.below(element["step"], stage):
        slices = await _slices(tx, element, plan, step)
        too_long += (has_too_long_a_lumi(plan.steps[step].processing, each) for each in slices)
        label = f"{plan.steps[step].name}/" if len(plan.steps) > 1 else ""
        rows += _nodes(element, task_of[step]["id"], label, slices)
    if not rows:
        return await clean_up(tx, element, state)
    made = await tx.create(state, rows)
    await tx.move(Node.UNSUBMITTED, Node.FAILED, list(compress(made, too_long)), reason=TOO_LONG)
    return await _set_stage(tx, element, stage)


async def clean_up(tx: Transaction, element: Row, state: Node = Node.UNSUBMITTED) -> int:
    rows = [
        _node(element, task["id"], task["name"].rpartition("/")[2], Slice(1, 1))
        for task in (await _tasks(tx, element, TaskKind.AUXILIARY)).values()
    ]
    await tx.create(state, rows)
    return await _set_stage(tx, element, CLEANUP)


async def _set_stage(tx: Transaction, element: Row, stage: int) -> int:
    await tx.execute(
        "UPDATE element SET stage = :stage WHERE id = :id", stage=stage, id=element["id"]
    )
    return stage


async def _tasks(tx: Transaction, element: Row, kind: TaskKind) -> dict[int, Row]:
    query = "SELECT id, name, step FROM task WHERE request = :request AND +kind = :kind ORDER BY id"
    return {t["step"]: t for t in await tx.rows(query, request=element["request"], kind=kind)}


async def inputs_of(
    tx: Transaction, element: Row, plan: RequestPlan, step: int, state: Node
) -> list[Slice]:
    """The input of each of the step's nodes that is in this state.

    A node's row holds the size of its input. The rest comes from splitting that input again.
    """
    nodes = await tx.rows(_NODES_OF_A_STEP, element=element["id"], step=step)
    slices = chain(await _slices(tx, element, plan, step), repeat(Slice(0, 0)))
    return [
        each._replace(events=events, lumis=lumis, first_file=first_file, files=files)
        for (now, events, lumis, first_file, files), each in zip(nodes, slices, strict=False)
        if now == state
    ]


async def _slices(tx: Transaction, element: Row, plan: RequestPlan, step: int) -> list[Slice]:
    """A later step splits the output of its parent: one file from each good node."""
    if step == element["step"]:
        return [Slice(*each) for each in json.loads(element["slices"])]
    _, parent, processing = plan.steps[step]
    assert parent is not None
    kept = plan.steps[parent].processing.filter_efficiency
    done = await inputs_of(tx, element, plan, parent, Node.DONE)
    files = [File(round(job.events * kept), job.lumis, job.runs) for job in done]
    return list(split(processing, divide_into_runs(processing, files)))


def _nodes(element: Row, task: int, label: str, slices: Iterable[Slice]) -> list[Columns]:
    return [_node(element, task, f"{label}{n}", each) for n, each in enumerate(slices, start=1)]


def _node(element: Row, task: int, label: str, inputs: Slice) -> Columns:
    return {
        "name": f"{element['name']}/{label}",
        "key": child_key(element["key"], key_of(label)),
        "task": task,
        "element": element["id"],
        "pool": element["pool"],
        "events": inputs.events,
        "lumis": inputs.lumis,
        "first_file": inputs.first_file,
        "files": inputs.files,
    }
