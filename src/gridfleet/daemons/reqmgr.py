"""ReqMgr2's status updater: a request's status follows from those of its elements."""

import json
from sqlite3 import Row

from gridfleet.common.settings import Duration
from gridfleet.common.states import ELEMENT, Element, Request, among
from gridfleet.common.store.transaction import Transaction
from gridfleet.common.units import NEVER
from gridfleet.core.daemon import Daemon, DaemonSettings, every

_MAIN_LINE = (
    *(Request.STAGED, Request.ACQUIRED),
    *(Request.RUNNING_OPEN, Request.RUNNING_CLOSED, Request.COMPLETED),
)
_ENDED_EARLY = {
    Request.ABORTED: Request.ABORTED_COMPLETED,
    Request.FORCE_COMPLETE: Request.COMPLETED,
}
IN_PROGRESS = (*_MAIN_LINE[:-1], *_ENDED_EARLY)
ELEMENT_STATES = f"""(
    SELECT json_group_array(DISTINCT e.state) FROM element e
    WHERE e.request = r.id AND (e.attempt = r.attempt OR r.state IN {among(_ENDED_EARLY)})
)"""
"""The states from which the status of request `r` follows."""

_IN_PROGRESS = f"""
    SELECT r.id, r.state, {ELEMENT_STATES} AS elements
    FROM request r WHERE r.state IN {among(IN_PROGRESS)} AND r.due IS NOT NULL
    ORDER BY r.state, r.due, r.id
"""


def path(status: Request, elements: set[Element]) -> list[Request]:
    """The statuses that a request passes through to catch up with its elements."""
    over = elements.isdisjoint(ELEMENT.live)
    if status in _ENDED_EARLY:
        return [_ENDED_EARLY[status]] if over else []
    if not elements and status is Request.STAGED:  # it has yet to be split
        return []
    if Element.FAILED in elements and status in (Request.STAGED, Request.ACQUIRED):
        return [*_MAIN_LINE[_MAIN_LINE.index(status) + 1 : 2], Request.FAILED]
    if over:
        derived = Request.COMPLETED
    elif elements <= {Element.AVAILABLE, Element.NEGOTIATING}:
        derived = Request.ACQUIRED
    elif elements & {Element.AVAILABLE, Element.NEGOTIATING, Element.ACQUIRED}:
        derived = Request.RUNNING_OPEN
    else:
        derived = Request.RUNNING_CLOSED
    return list(_MAIN_LINE[_MAIN_LINE.index(status) + 1 : _MAIN_LINE.index(derived) + 1])


class ReqMgrSettings(DaemonSettings):
    interval: Duration = every("10m")


class ReqMgr(Daemon[ReqMgrSettings]):
    """Derives `acquired` to `completed`, `failed` and `aborted-completed` from the elements."""

    name = "reqmgr"
    owns = dict.fromkeys(
        (Request.ACQUIRED, Request.RUNNING_OPEN, Request.RUNNING_CLOSED, *_ENDED_EARLY),
        "bring its status up to date with its elements",
    )
    listens = (*Element, *_ENDED_EARLY)
    steps = ("derive",)

    async def cycle(self) -> int:
        await self.batch("derive", Request, _IN_PROGRESS, self._derive)
        return NEVER

    async def _derive(self, tx: Transaction, requests: list[Row]) -> None:
        for request in requests:
            status = Request(request["state"])
            elements = set(map(Element, json.loads(request["elements"])))
            for target in path(status, elements):
                reason = "an element failed" if target is Request.FAILED else None
                await tx.move(status, target, [request["id"]], reason=reason)
                status = target
