"""The processes that a campaign's cases run in."""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import NamedTuple

from gridfleet.chaos.cases import Case
from gridfleet.chaos.trial import Failure, Outcome, attempt, shrink
from gridfleet.common.logs import Logging


class Verdict(NamedTuple):
    outcome: Outcome
    shrunk: tuple[Case, Failure] | None


@contextmanager
def workers(count: int) -> Iterator[ProcessPoolExecutor]:
    """They end at once when the context does, or this process, even in the middle of a case."""
    context = multiprocessing.get_context("spawn")
    lifeline, our_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(count, context, _begin, (lifeline,))
    with lifeline, pool, our_end:
        yield pool


def survey(case: Case) -> Outcome:
    return asyncio.run(attempt(case))


def judge(case: Case) -> Verdict:
    outcome = survey(case)
    shrunk = asyncio.run(shrink(case, outcome.failures[0])) if outcome.failures else None
    return Verdict(outcome, shrunk)


def _begin(lifeline: Connection) -> None:
    def follow() -> None:
        lifeline.poll(None)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the campaign to handle
    Logging("critical").install()
    threading.Thread(target=follow, daemon=True).start()
