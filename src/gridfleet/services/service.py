"""What the services have in common."""

from typing import ClassVar

from gridfleet.common.loop import Component
from gridfleet.common.session import Session, Step
from gridfleet.common.store.transaction import Transaction
from gridfleet.common.units import NEVER
from gridfleet.settings.shared import SharedSettings

REPLY = ".reply"
"""The suffix of the crash point between a call and its caller's record of the answer."""


class CallFailed(Exception):
    """A call gave no answer. It may or may not have happened, so it is made again."""


class _Call(Step):
    def __init__(self, service: "Service", name: str, *, advance: bool) -> None:
        super().__init__(service.session, f"{service.name}.{name}")
        self._service = service if advance else None

    async def prepare(self, tx: Transaction) -> None:
        if self._service:
            await self._service.advance(tx)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await super().__aexit__(kind, error, trace)
        if not error:
            await self.session.passes(self.point + REPLY)


class Service(Component):
    """A library over its own tables, run in its caller's process.

    Each call is a transaction of its own, and first brings the service up to now, event by event
    at their exact times. So what happens in a service does not depend on how often it is called.
    Every call may be repeated: the caller can die before it has recorded the answer.
    """

    NEXT_EVENT: ClassVar[str] = "SELECT NULL"

    def __init__(self, session: Session, scenario: SharedSettings) -> None:
        self.session = session
        self.scenario = scenario

    def use(self, scenario: SharedSettings) -> None:
        """Go by these settings from now on."""
        self.scenario = scenario

    async def advance(self, tx: Transaction) -> None:
        """Let everything happen that was due by now."""

    def call(self, name: str, *, advance: bool = True) -> Step:
        """`advance` may be off for a call that neither reads nor changes what is under way."""
        return _Call(self, name, advance=advance)

    async def cycle(self) -> int:
        async with self.call("advance") as tx:
            return await self.next_event(tx)

    async def next_event(self, tx: Transaction) -> int:
        times = await tx.rows(self.NEXT_EVENT)
        return min([NEVER] + [time for (time,) in times if time is not None])

    def reschedule(self, tx: Transaction) -> None:
        """Wake the service's own loop, since a call has changed the time of its next event."""
        if self.session.actor != self.name:
            tx.announce(self.listens[0])
