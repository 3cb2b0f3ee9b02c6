"""All that a plugin imports from gridfleet. See docs/plugins.md.

Times and durations are simulated milliseconds.
"""

import re
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from sqlite3 import Row
from typing import TypeVar

from gridfleet.common.retry import Backoff, Curve
from gridfleet.common.settings import Duration, Names, Positive, Settings, Share, setting
from gridfleet.common.states import Job, Node, Publication, Request, Transfer
from gridfleet.common.store.transaction import Transaction, change
from gridfleet.common.units import NEVER, SECOND
from gridfleet.core import daemon, transfers
from gridfleet.core.transfers import RESULTS
from gridfleet.daemons.reporter import take_results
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
    "setting",
]

S = TypeVar("S", bound=Settings)
C = TypeVar("C", bound=Curve)


class Daemon(daemon.Daemon[S]):
    """Subclass `Daemon` or `Daemon[ItsSettings]`, and give `name`, `listens` and `cycle`.

    With the name of a built-in daemon it replaces that one; with any other it is added.
    """

    def transaction(self, step: str) -> AbstractAsyncContextManager[Transaction]:
        """Commits whole or not at all. A fault can crash the daemon just before it, at `step`."""
        return self.session.transaction(step)

    async def take_results(self, tx: Transaction) -> list[Row]:
        """Empty the output dropbox. Each row is an `ACQUIRED` transfer, with its `failure`."""
        return await take_results(tx, "t.*")

    async def succeed(self, tx: Transaction, transfer: Row) -> None:
        """`ACQUIRED` to `DONE`, which its node and the publisher learn."""
        await transfers.succeed(tx, [transfer])

    async def fail(self, tx: Transaction, transfer: Row, reason: str) -> None:
        """`ACQUIRED` to `FAILED`, which its node learns."""
        await transfers.fail(tx, [(transfer, reason)])

    async def retry(self, tx: Transaction, transfer: Row, reason: str) -> None:
        """`ACQUIRED` to `RETRY` for as long as `retry.transfer` says, or fail a last attempt."""
        rng = self.scenario.rng(transfer["key"], transfer["attempt"])
        if (wait := self.scenario.retry.transfer.wait(rng, reason)) is None:
            await self.fail(tx, transfer, reason)
        else:
            cooling = change(transfer, reason=reason, due=tx.now + wait)
            await tx.move_each(Transfer.ACQUIRED, Transfer.RETRY, [cooling])


def backoff(name: str) -> Callable[[C], C]:
    """Let scenarios name a function of (attempt, cooloff, reason, draw) that gives the wait."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name):
        raise TypeError('@backoff takes a name of one word, such as @backoff("my-curve")')

    def mark(function: C) -> C:
        setattr(function, BACKOFF_NAME, Backoff.spelt(name))
        return function

    return mark
