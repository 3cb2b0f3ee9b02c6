"""Where many soaks run at once: processes of this machine, or a Dask cluster."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from itertools import islice
from typing import Protocol, TypeVar

from gridfleet.common.errors import BadInput
from gridfleet.run.workers import serialization
from gridfleet.run.workers.local import processes

T = TypeVar("T")
R = TypeVar("R")

_GLANCE = 0.5


class Workers(Protocol):
    async def count(self) -> int:
        """How many there are now."""

    async def do(self, packed: bytes) -> bytes:
        """Have one of them do an errand."""


class Pool:
    def __init__(self, workers: Workers, limit: int | None) -> None:
        self._workers = workers
        self._limit = limit
        self.size: int | None = None
        """How many workers there were at the last glance."""

    async def call(self, function: Callable[[T], R], item: T) -> R:
        """Both are pickled, and must need no file."""
        result: R = serialization.unpack(await self._workers.do(serialization.pack(function, item)))
        return result

    async def map(
        self,
        function: Callable[[T], R],
        items: Iterable[T],
        done: Callable[[T, R], None],
        glance: Callable[[], None],
    ) -> None:
        """`done` gets each result as it arrives, and `glance` is called a few times a second."""
        waiting = iter(items)
        sent: dict[asyncio.Task[R], T] = {}
        try:
            while True:
                self.size = await self._workers.count()
                # Twice their number: none waits for us, and an adaptive cluster sees a backlog.
                room = (self._limit or 2 * max(self.size, 1)) - len(sent)
                for item in islice(waiting, max(room, 0)):
                    sent[asyncio.create_task(self.call(function, item))] = item
                if not sent:
                    return
                glance()
                ended, _ = await asyncio.wait(
                    sent, timeout=_GLANCE, return_when=asyncio.FIRST_COMPLETED
                )
                for task in ended:
                    done(sent.pop(task), task.result())
        finally:
            for task in sent:
                task.cancel()
            await asyncio.gather(*sent, return_exceptions=True)


@asynccontextmanager
async def open_pool(jobs: int | None, scheduler: str | None) -> AsyncIterator[Pool]:
    """`jobs` is how many run at once; else one for each core, or each worker of the cluster."""
    async with _cluster(scheduler) if scheduler else processes(jobs or _cores()) as workers:
        yield Pool(workers, jobs if scheduler else None)


def _cluster(address: str) -> AbstractAsyncContextManager[Workers]:
    try:
        from gridfleet.run.workers.cluster import cluster
    except ModuleNotFoundError:
        raise BadInput("--scheduler needs Dask: install gridfleet with its `dask` extra") from None
    return cluster(address)


def _cores() -> int:
    """Those that this process may use, which in a batch slot are not all of the machine's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
