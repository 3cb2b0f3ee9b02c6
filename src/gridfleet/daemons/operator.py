"""The people who drive requests: McM, CompOps and Unified, and the scenario's timed actions."""

from functools import partial
from sqlite3 import Row

import structlog

from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import percent_in_history
from gridfleet.common.settings import Duration, Share, setting
from gridfleet.common.states import Publication, Request
from gridfleet.common.store.transaction import Handler, Transaction, ids
from gridfleet.common.units import NEVER
from gridfleet.core import actions, requests
from gridfleet.core.daemon import Daemon, DaemonSettings, every
from gridfleet.core.requests import output_share
from gridfleet.settings.actions import Action
from gridfleet.settings.shared import SharedSettings

_WAITING = "SELECT * FROM request WHERE state = :status AND due <= :now - :delay ORDER BY due, id"
_NEXT = "SELECT min(due) + :delay FROM request WHERE state = :status AND due > :now - :delay"


class OperatorSettings(DaemonSettings):
    interval: Duration = every("10m")
    assign: bool = setting(True, "Approve and assign new requests. If false, you do.")
    review: bool = setting(True, "Close out or reject, and announce. If false, you do.")
    success_threshold: Share = setting(0.9, "A request with less of its output is rejected.")
    delay: Duration = setting(
        "0s", "How long each approval, assignment, review or announcement takes."
    )


class Operator(Daemon[OperatorSettings]):
    """Approves, assigns, reviews and announces requests, and does the timed actions."""

    name = "operator"
    owns = {
        Request.NEW: "approve it",
        Request.ASSIGNMENT_APPROVED: "assign it",
        Request.COMPLETED: "review its output",
        Request.CLOSED_OUT: "announce it",
    }
    listens = (
        *(Request.NEW, Request.ASSIGNMENT_APPROVED, Request.COMPLETED, Request.CLOSED_OUT),
        *(Publication.PUBLISHED, Publication.FAILED),
    )
    steps = ("actions", "new", "assignment-approved", "completed", "closed-out")

    async def cycle(self) -> int:
        delay = self.settings.delay
        async with self.transaction("actions") as tx:
            await _perform_actions(tx, self.scenario)
        dues = await self.read("SELECT min(due) FROM action WHERE due IS NOT NULL")
        for status, handle in self._handlers().items():
            await self.batch(status.label, Request, _WAITING, handle, status=status, delay=delay)
            dues += await self.read(_NEXT, status=status, delay=delay)
        return min((due for (due,) in dues if due is not None), default=NEVER)

    def _handlers(self) -> dict[Request, Handler]:
        handlers: dict[Request, Handler] = {}
        if self.settings.assign:
            handlers[Request.NEW] = partial(_move_to, Request.ASSIGNMENT_APPROVED)
            handlers[Request.ASSIGNMENT_APPROVED] = partial(_move_to, Request.ASSIGNED)
        if self.settings.review:
            handlers[Request.COMPLETED] = self._review
            handlers[Request.CLOSED_OUT] = partial(_move_to, Request.ANNOUNCED)
        return handlers

    async def _review(self, tx: Transaction, completed: list[Row]) -> None:
        for request in completed:
            made = await output_share(tx, request)
            if made < self.settings.success_threshold:
                status = Request.REJECTED
            elif not await requests.unpublished(tx, request):
                status = Request.CLOSED_OUT
            else:
                continue
            share = percent_in_history(made, self.settings.success_threshold)
            reason = f"{share} of its output was made"
            await tx.move(Request.COMPLETED, status, [request["id"]], reason=reason)


async def _move_to(target: Request, tx: Transaction, waiting: list[Row]) -> None:
    await tx.move(Request(waiting[0]["state"]), target, ids(waiting))


async def _perform_actions(tx: Transaction, scenario: SharedSettings) -> None:
    for row in await tx.rows("SELECT * FROM action WHERE due <= :now ORDER BY due, id"):
        refusal = None
        try:
            await actions.perform(tx, scenario, Action.model_validate_json(row["spec"]))
        except BadInput as error:
            refusal = str(error)
            structlog.get_logger().warning("action refused", reason=refusal)
        done = "UPDATE action SET due = NULL, refusal = :refusal WHERE id = :id"
        await tx.execute(done, refusal=refusal, id=row["id"])
