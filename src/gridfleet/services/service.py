"""What the services have in common."""

from typing import ClassVar

from gridfleet.common.loop import Component
from gridfleet.common.session import Session, Step, earliest
from gridfleet.common.store.transaction import Transaction
from gridfleet.settings.shared import SharedSettings

REPLY = ".reply"
"""The suffix of the crash point between a call and its caller's record of the answer."""


class CallFailed(Exception):
    """A call gave no answer. It may or may not have happened, so it is made again."""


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
        point = f"{self.name}.{name}"
        return Step(self.session, point, self.advance if advance else None, point + REPLY)

    async def cycle(self) -> int:
        async with self.call("advance") as tx:
            return await self.next_event(tx)

    async def next_event(self, tx: Transaction) -> int:
        return earliest(await tx.rows(self.NEXT_EVENT))

    def reschedule(self, tx: Transaction) -> None:
        """Wake the service's own loop, since a call has changed the time of its next event."""
        if self.session.actor != self.name:
            tx.announce(self.listens[0])
