"""The people who drive requests: McM, CompOps and Unified, and the scenario's timed actions."""

from functools import partial
from sqlite3 import Row

import structlog

from gridfleet.common.errors import BadInput
from gridfleet.common.settings import Duration, Share, setting
from gridfleet.common.states import Publication, Request
from gridfleet.common.store.transaction import Handler, Transaction, ids
from gridfleet.common.units import NEVER
from gridfleet.core import actions, requests
from gridfleet.core.daemon import Daemon, DaemonSettings, every
from gridfleet.core.requests import output_share
from gridfleet.settings.actions import Action

_WAITING = "SELECT * FROM request WHERE state = :status AND due <= :now - :delay ORDER BY due, id"
_NEXT = "SELECT min(due) + :delay FROM request WHERE state = :status AND due > :now - :delay"


class OperatorSettings(DaemonSettings):
    interval: Duration = every("10m")
    assign: bool = setting(True, "Approve and assign new requests. If false, a person does.")
    review: bool = setting(True, "Close out or reject, and announce. If false, a person does.")
    success_threshold: Share = setting(0.9, "A request with less of its output is rejected.")
    delay: Duration = setting("0s", "How long each of those steps takes.")


class Operator(Daemon[OperatorSettings]):
    """Plays the people: approves, assigns, reviews, announces, and does the timed actions."""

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
            await _act(tx)
        dues = await self.read("SELECT min(due) FROM action WHERE due IS NOT NULL")
        for status, handle in self._duties().items():
            await self.batch(status.label, Request, _WAITING, handle, status=status, delay=delay)
            dues += await self.read(_NEXT, status=status, delay=delay)
        return min((due for (due,) in dues if due is not None), default=NEVER)

    def _duties(self) -> dict[Request, Handler]:
        duties: dict[Request, Handler] = {}
        if self.settings.assign:
            duties[Request.NEW] = partial(_pass_on, Request.ASSIGNMENT_APPROVED)
            duties[Request.ASSIGNMENT_APPROVED] = partial(_pass_on, Request.ASSIGNED)
        if self.settings.review:
            duties[Request.COMPLETED] = self._review
            duties[Request.CLOSED_OUT] = partial(_pass_on, Request.ANNOUNCED)
        return duties

    async def _review(self, tx: Transaction, completed: list[Row]) -> None:
        for request in completed:
            made = await output_share(tx, request)
            if made < self.settings.success_threshold:
                verdict = Request.REJECTED
            elif not await requests.unpublished(tx, request):
                verdict = Request.CLOSED_OUT
            else:
                continue
            reason = f"{made:.1%} of its output was made"
            await tx.move(Request.COMPLETED, verdict, [request["id"]], reason=reason)


async def _pass_on(target: Request, tx: Transaction, waiting: list[Row]) -> None:
    await tx.move(Request(waiting[0]["state"]), target, ids(waiting))


async def _act(tx: Transaction) -> None:
    for row in await tx.rows("SELECT * FROM action WHERE due <= :now ORDER BY due, id"):
        refusal = None
        try:
            await actions.perform(tx, Action.model_validate_json(row["spec"]))
        except BadInput as error:
            refusal = str(error)
            structlog.get_logger().warning("action refused", reason=refusal)
        done = "UPDATE action SET due = NULL, refusal = :refusal WHERE id = :id"
        await tx.execute(done, refusal=refusal, id=row["id"])
