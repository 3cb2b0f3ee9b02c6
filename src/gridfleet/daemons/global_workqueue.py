"""GlobalWorkQueue: splits requests into elements, and cancels those that are no longer wanted."""

from functools import partial
from sqlite3 import Row
from typing import NamedTuple

from gridfleet.common.settings import Duration
from gridfleet.common.states import REQUEST, Element, Node, Request, among
from gridfleet.common.store.transaction import IDS, Transaction, ids
from gridfleet.common.units import NEVER
from gridfleet.core import elements, requests
from gridfleet.core.daemon import Daemon, DaemonSettings, every
from gridfleet.core.eligibility import NODES_MAY_YET_FAIL
from gridfleet.core.plans import ElementWork, RequestPlan, read_plan
from gridfleet.core.tasks import TaskKind
from gridfleet.settings.calendars import first_cycle
from gridfleet.settings.faults import TargetEntity

_CANCELLING = (Request.ABORTED, Request.FORCE_COMPLETE, Request.FAILED, Request.REJECTED)
_ABORTED = (Request.ABORTED, Request.ABORTED_COMPLETED)
_ACTIVE = (Element.AVAILABLE, Element.NEGOTIATING, Element.ACQUIRED, Element.RUNNING)

_STAGED = f"""
    SELECT * FROM request WHERE state = {Request.STAGED} AND due <= :now
    ORDER BY team, priority DESC, id
"""
_SPLIT = f"""
    SELECT * FROM request WHERE id IN {IDS} AND error IS NULL ORDER BY team, priority DESC, id
"""
_NOTE_ERROR = "UPDATE request SET reason = :reason WHERE id = :id AND reason IS NOT :reason"
_UNWANTED = f"""
    SELECT e.id, e.state FROM element e CROSS JOIN request r ON r.id = e.request
    WHERE e.state IN {among(_ACTIVE)} AND e.due IS NOT NULL AND NOT ({elements.WANTED})
    ORDER BY e.state, e.due, e.id
"""
# A request that was assigned anew has done the work of its earlier attempts again.
_WITH_FAILED_NODES = f"""
    SELECT task.step, n.element
    FROM task CROSS JOIN node n ON n.task = task.id CROSS JOIN element e ON e.id = n.element
    WHERE task.request = :request AND +task.kind = '{TaskKind.PRODUCTION}'
      AND n.state = {Node.FAILED}
      AND e.attempt = :attempt
    GROUP BY task.step, n.element ORDER BY task.step, min(n.id)
"""


class _Split(NamedTuple):
    attempt: int
    work: list[ElementWork]
    empty_reason: str


class WorkQueueSettings(DaemonSettings):
    interval: Duration = every("5m")


class GlobalWorkQueue(Daemon[WorkQueueSettings]):
    """Splits `staged` requests into elements, fails those that yield none, and cancels."""

    name = "global_workqueue"
    owns = {Request.STAGED: "split it into elements"}
    listens = (Request.STAGED, Request.COMPLETED, Request.ABORTED_COMPLETED, *_CANCELLING)
    steps = ("split", "write", "cancel")

    async def cycle(self) -> int:
        splits: dict[int, _Split] = {}
        again: list[int] = []
        await self.batch("split", Request, _STAGED, partial(self._split, splits, again))
        if splits:
            write = partial(self._write, splits)
            await self.batch("write", Request, _SPLIT, write, ids=list(splits))
        await self.batch("cancel", Element, _UNWANTED, self._cancel)
        return min(again, default=NEVER)

    async def _split(
        self, splits: dict[int, _Split], again: list[int], tx: Transaction, staged: list[Row]
    ) -> None:
        """A request with an error stays `staged`. `again` gets the time at which that is over."""
        for request in staged:
            errors = self.scenario.poisons(TargetEntity.REQUEST, request["name"], request["key"])
            if fault := next((each.fault for each in errors if each.at(tx.now)), None):
                reason = f"{self.name} could not split it: {fault.error_text}"
                await tx.execute(_NOTE_ERROR, id=request["id"], reason=reason)
                again.append(first_cycle(errors, tx.now, self.settings.interval, within=False))
            elif split := await _split(tx, request):
                splits[request["id"]] = split

    async def _write(self, splits: dict[int, _Split], tx: Transaction, rows: list[Row]) -> None:
        """A request may have been aborted while it was being split, or split by another."""
        for request in rows:
            attempt, work, empty_reason = splits[request["id"]]
            waiting = request["state"] == Request.STAGED and request["due"] != NEVER
            if waiting and request["attempt"] == attempt:
                if await elements.create(tx, request, work):
                    await tx.set_due(REQUEST, [request["id"]], NEVER)
                else:
                    await tx.move(
                        Request.STAGED, Request.FAILED, [request["id"]], reason=empty_reason
                    )
            elif request["state"] in _ABORTED and not self.scenario.safeguards.repeat_cancellation:
                late = await elements.create(tx, request, work)
                await tx.execute(f"UPDATE element SET missed = 1 WHERE id IN {IDS}", ids=late)

    async def _cancel(self, tx: Transaction, unwanted: list[Row]) -> None:
        await tx.move(_ACTIVE, Element.CANCEL_REQUESTED, ids(unwanted))
        unclaimed = [element["id"] for element in unwanted if element["state"] == Element.AVAILABLE]
        await tx.move(Element.CANCEL_REQUESTED, Element.CANCELED, unclaimed)


async def _split(tx: Transaction, request: Row) -> _Split | None:
    """None for a Resubmission whose original is still at work."""
    plan = read_plan(request["plan"])
    if not plan.spec.resubmits:
        return _Split(request["attempt"], list(plan.element_work()), "splitting gave no element")
    original = await requests.find(tx, plan.spec.resubmits)
    if original["state"] in NODES_MAY_YET_FAIL:
        return None
    work = await _failed_work(tx, original, plan)
    return _Split(request["attempt"], work, f"{original['name']} has no failed node to run again")


async def _failed_work(tx: Transaction, original: Row, plan: RequestPlan) -> list[ElementWork]:
    """The input of the original's failed nodes: an element for each of its elements and tasks."""
    original_plan, work = read_plan(original["plan"]), []
    which = {"request": original["id"], "attempt": original["attempt"]}
    for step, id_ in await tx.rows(_WITH_FAILED_NODES, **which):
        if plan.spec.initial_task in (None, plan.steps[step].name):
            (element,) = await tx.rows("SELECT * FROM element WHERE id = :id", id=id_)
            failed = await elements.inputs_of(tx, element, original_plan, step, Node.FAILED)
            work.append(ElementWork(step, None, failed))
    return work
