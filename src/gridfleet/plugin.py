"""All that a plugin imports from gridfleet. See docs/guides/plugins.md.

Times and durations are simulated milliseconds.
"""

import re
from collections.abc import Callable
from typing import TypeVar

from gridfleet.common.retry import Backoff, Curve
from gridfleet.common.settings import Duration, Names, Positive, Settings, Share, setting
from gridfleet.common.states import Job, Node, Publication, Request, Transfer
from gridfleet.common.store.transaction import Transaction, ids
from gridfleet.common.units import NEVER, SECOND
from gridfleet.core.daemon import Daemon
from gridfleet.core.transfers import RESULTS
from gridfleet.scenario.plugins import BACKOFF_NAME

__all__ = [
    "NEVER",
    "RESULTS",
    "SECOND",
    "Daemon",
    "Duration",
    "Job",
    "Names",
    "Node",
    "Positive",
    "Publication",
    "Request",
    "Settings",
    "Share",
    "Transaction",
    "Transfer",
    "backoff",
    "ids",
    "setting",
]

C = TypeVar("C", bound=Curve)


def backoff(name: str) -> Callable[[C], C]:
    """Let scenarios name a function of (attempt, cooloff, reason, draw) that gives the wait."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name):
        raise TypeError('@backoff takes a name of one word, such as @backoff("my-curve")')

    def mark(function: C) -> C:
        setattr(function, BACKOFF_NAME, Backoff.spelt(name))
        return function

    return mark
