"""Logging to stderr. Each line has the daemon and the simulated time."""

import logging
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from gridfleet.common.formatting import timestamp
from gridfleet.common.terminal import escape, verbatim
from gridfleet.common.units import SECOND

_context: ContextVar[tuple[str, Callable[[], int]]] = ContextVar(
    "log_context", default=("gridfleet", lambda: 0)
)


def set_log_context(daemon: str, now: Callable[[], int]) -> None:
    """Attribute the current task's log lines, and those of tasks that it starts."""
    _context.set((daemon, now))


def _add_context(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    daemon, now = _context.get()
    return {"daemon": daemon, "sim_time": now() / SECOND, **event}


def _lead_with_context(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    event["timestamp"] = timestamp(event.pop("sim_time") * SECOND)
    event["logger"] = event.pop("daemon")
    return event


def _escape_values(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    """Before colours are added. Values that are not text are shown by `repr`, which escapes."""
    return {
        escape(key): escape(value) if isinstance(value, str) else value
        for key, value in event.items()
    }


class _Stderr:
    """Looks sys.stderr up for each line, because a live display replaces it."""

    def write(self, line: str) -> None:
        verbatim(sys.stderr).write(line + "\n")
        sys.stderr.flush()

    debug = info = warning = error = critical = write


@dataclass(frozen=True)
class Logging:
    level: str = "warning"
    json: bool = False
    colour: bool = False

    def install(self) -> None:
        render: list[Processor] = [structlog.processors.format_exc_info]
        if self.json:
            render += [
                structlog.processors.TimeStamper(fmt="iso"),
                structlog.processors.JSONRenderer(),
            ]
        else:
            console = structlog.dev.ConsoleRenderer(
                colors=self.colour,
                pad_event_to=0,
                sort_keys=False,
                exception_formatter=structlog.dev.plain_traceback,
            )
            render += [_lead_with_context, _escape_values, console]
        level = logging.getLevelNamesMapping()[self.level.upper()]
        structlog.configure(
            processors=[structlog.processors.add_log_level, _add_context, *render],
            wrapper_class=structlog.make_filtering_bound_logger(level),
            logger_factory=lambda *_: _Stderr(),
        )
