"""What a component is, and the one loop that runs every component under either clock."""

import logging
from abc import ABC, abstractmethod
from typing import ClassVar, Protocol

import structlog

from gridfleet.common.bus import Event
from gridfleet.common.errors import RunFailed
from gridfleet.common.logs import set_log_context
from gridfleet.common.session import Session
from gridfleet.common.units import SECOND


class Component(ABC):
    """A daemon or a service: one pass over what is due, with nothing kept in between."""

    name: ClassVar[str]
    listens: tuple[Event, ...] = ()
    """Everything that can give this component work, freed capacity included."""

    session: Session

    @abstractmethod
    async def cycle(self) -> int:
        """Do one pass, and say when something is next due: a time, or NEVER.

        A cycle with nothing to do must change nothing, so that polling alters no outcome.
        """


class Timer(Protocol):
    """How one component sleeps."""

    def wake(self) -> None:
        """A message came: cycle at the next slot."""

    async def wait(self, due: int) -> bool:
        """Sleep until the first slot after `due` or a message. False means stop."""

    def survives(self, error: Exception) -> bool:
        """Whether a cycle that raised this is simply tried again."""


async def serve(component: Component, timer: Timer) -> None:
    session = component.session
    set_log_context(session.actor, lambda: session.now)
    log = structlog.get_logger().bind()
    due = 0
    while await timer.wait(due):
        session.announced.clear()
        if session.runtime.catch_up:
            session.runtime.catch_up()
        try:
            due = await component.cycle()
        except Exception as error:
            if not timer.survives(error):
                raise
            log.warning("cycle failed; trying again", error=str(error))
            due = session.now + SECOND
        if not isinstance(due, int):
            raise RunFailed(f"{session.actor}: cycle gave {due!r}, and not a time in ms or NEVER")
        if session.announced and log.is_enabled_for(logging.INFO):
            log.info("cycle", **session.announced)
