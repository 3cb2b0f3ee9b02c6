"""The worker pool, in which many soaks run at once: local processes, or a Dask cluster."""

import asyncio
import os
import pickle
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import asynccontextmanager
from functools import cache
from importlib.metadata import version
from itertools import islice
from typing import Any, Protocol, TypeVar

from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.logs import Logging
from gridfleet.run.subprocesses import process_pool

T = TypeVar("T")
R = TypeVar("R")

_PROGRESS_EVERY = 0.5

_one_at_a_time = threading.Lock()
"""A Dask worker may have threads. Soaks gain nothing from them, and plugins do not expect them."""


class Workers(Protocol):
    async def count(self) -> int:
        """How many there are now."""

    async def call(self, function: Callable[[bytes], bytes], argument: bytes) -> bytes: ...


class WorkerPool:
    def __init__(self, workers: Workers, limit: int | None) -> None:
        self._workers = workers
        self._limit = limit
        self.size: int | None = None
        """How many workers there were when they were last counted."""

    @property
    def at_once(self) -> int:
        """How many calls run at the same time."""
        size = max(self.size or 1, 1)
        return min(size, self._limit or size)

    async def map(
        self,
        function: Callable[[T], R],
        items: Iterable[T],
        on_result: Callable[[T, R], None],
        on_progress: Callable[[], None],
    ) -> None:
        """The function and the items are pickled, and must need no file.

        `on_result` gets each result as it arrives. `on_progress` is called a few times a second.
        """

        async def do(item: T) -> None:
            on_result(item, unpack(await self._workers.call(execute, pack(function, item))))

        waiting = iter(items)
        sent: set[asyncio.Task[None]] = set()
        try:
            while True:
                self.size = await self._workers.count()
                # Twice their number: none waits for us, and an adaptive cluster sees a backlog.
                room = (self._limit or 2 * max(self.size, 1)) - len(sent)
                sent |= {asyncio.create_task(do(item)) for item in islice(waiting, max(room, 0))}
                if not sent:
                    return
                on_progress()
                ended, _ = await asyncio.wait(
                    sent, timeout=_PROGRESS_EVERY, return_when=asyncio.FIRST_COMPLETED
                )
                for task in ended:
                    sent.remove(task)
                    task.result()
        finally:
            for task in sent:
                task.cancel()
            await asyncio.gather(*sent, return_exceptions=True)


@asynccontextmanager
async def open_pool(
    jobs: int | None, scheduler: str | None, runs: int, *, fork: bool = True
) -> AsyncIterator[WorkerPool]:
    """`jobs` is how many run at once; else one for each core, or each worker of the cluster.

    No more local processes are started than there are `runs` to do. For `fork`, see `process_pool`.
    """
    if not scheduler:
        size = min(jobs or _cores(), runs)
        with process_pool(size, fork=fork) as executor:
            yield WorkerPool(_LocalWorkers(executor, size), None)
        return
    try:
        from gridfleet.run.dask_cluster import connect
    except ModuleNotFoundError:
        raise BadInput("--scheduler needs Dask: install gridfleet with its `dask` extra") from None
    async with connect(scheduler) as cluster:
        yield WorkerPool(cluster, jobs)


def _cores() -> int:
    """Those that this process may use, which in a batch slot are not all of the machine's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class _LocalWorkers:
    def __init__(self, executor: ProcessPoolExecutor, size: int) -> None:
        self._executor = executor
        self._size = size

    async def count(self) -> int:
        return self._size

    async def call(self, function: Callable[[bytes], bytes], argument: bytes) -> bytes:
        # Not `run_in_executor`, which cancels futures: on Python 3.11, an executor whose workers
        # are killed fails on a cancelled one.
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        try:
            future = self._executor.submit(function, argument)
            future.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
            await ended.wait()
            return future.result()
        except BrokenProcessPool:
            raise RunFailed("a worker died; if memory ran out, lower --jobs") from None
        except OSError as error:
            raise RunFailed(f"cannot start a worker: {error.strerror}; lower --jobs") from None


def pack(function: Callable[[Any], object], item: object) -> bytes:
    """A call travels as bytes, so that a Dask scheduler never loads a scenario or its plugins."""
    return pickle.dumps((_version(), pickle.dumps((function, item))))


def execute(packed: bytes) -> bytes:
    """Runs on the worker."""
    wanted, call = pickle.loads(packed)
    try:
        if wanted != _version():
            raise BadInput(
                f"a worker has gridfleet {_version()}, and this is {wanted}; "
                "their results could differ, so install the same on both"
            )
        with _one_at_a_time:
            Logging("critical").install()
            function, item = pickle.loads(call)
            return pickle.dumps(function(item))
    except BadInput as error:
        return pickle.dumps(BadInput(str(error)))


def unpack(reply: bytes) -> Any:
    if isinstance(result := pickle.loads(reply), BadInput):
        raise result
    return result


@cache
def _version() -> str:
    return version("gridfleet")
