"""Child processes: one that is restarted when it dies, a pool of workers, and how each is stopped.

No child outlives its parent, takes Ctrl-C for itself, or imports from the current folder.
"""

import asyncio
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import structlog

from gridfleet.common.errors import RunFailed
from gridfleet.common.live_timer import is_set_within
from gridfleet.common.terminal import verbatim

FIRST_BACKOFF = 0.25
LONGEST_BACKOFF = 8.0
STABLE_AFTER = 60.0
"""Wall seconds of life after which earlier deaths are forgotten."""
MAX_CRASHES = 5
"""So many crashes in a row end the run. Being killed from outside does not count."""
GRACE = 5.0
"""Wall seconds in which a child that is told to stop must end, before it is killed."""
LAST_PAGE_GRACE = 15.0
"""Wall seconds more for the web server, if open pages have yet to fetch the run's end."""
ORPHAN_GRACE = 3.0
FATAL_STATUS = 75
"""The exit status of a child that a restart would not help, as when the disk is full."""

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_environment_lock = threading.Lock()

T = TypeVar("T")


class Child:
    """Restarted, with backoff, whenever it dies.

    Its stderr is its log. If it dies of an error, the last line on its stdout says which.
    """

    def __init__(
        self,
        name: str,
        module: str,
        arguments: list[str],
        *,
        secrets: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        """`secrets` go into its environment, since anyone can read a command line."""
        self.name = name
        self.module = module
        self.arguments = arguments
        self.process: Process | None = None
        self._secrets = secrets or {}
        self._descriptors = descriptors
        self._stopping = asyncio.Event()

    @property
    def alive(self) -> bool:
        return self.process is not None and self.process.returncode is None

    async def spawn(self) -> Process:
        # Its own session keeps Ctrl-C from it, and its stdin tells it when we are gone.
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", self.module, *self.arguments),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env={**os.environ, **self._secrets},
            pass_fds=self._descriptors,
            start_new_session=True,
            limit=2**24,
        )
        return self.process

    async def keep_alive(self, on_restart: Callable[[str], None]) -> None:
        deaths = crashes = 0
        process = self.process or await self.spawn()
        while True:
            if self._stopping.is_set():  # `stop` came during the spawn, and missed this process
                await self.stop()
            started = time.monotonic()
            _, last_line = await asyncio.gather(_relay_log(process), _last_line(process))
            status = await process.wait()
            if self._stopping.is_set():
                return
            if status == FATAL_STATUS:
                raise RunFailed(last_line)
            if time.monotonic() - started > STABLE_AFTER:
                deaths = crashes = 0
            deaths += 1
            if status > 0:
                crashes += 1
            if crashes >= MAX_CRASHES:
                raise RunFailed(
                    f"{self.name} crashed {crashes} times in a row: {last_line or 'see its log'}. "
                    "Once that is mended, --resume carries the run on"
                )
            pause = min(FIRST_BACKOFF * 2 ** min(deaths - 1, 10), LONGEST_BACKOFF)
            structlog.get_logger().warning(f"{self.name} died", status=status, restart_in=pause)
            if await is_set_within(self._stopping, pause):
                return
            process = await self.spawn()
            on_restart(self.name)

    async def stop(self, grace: float = GRACE) -> None:
        self._stopping.set()
        if process := self.process:
            with suppress(ProcessLookupError):
                process.terminate()
                try:
                    await asyncio.wait_for(process.wait(), grace)
                except TimeoutError:
                    process.kill()
                    await process.wait()


async def _relay_log(process: Process) -> None:
    """Pass a child's log on, whole line by whole line. The child has escaped and coloured it."""
    if process.stderr:
        async for raw in process.stderr:
            verbatim(sys.stderr).write(raw.decode(errors="replace"))
            sys.stderr.flush()


async def _last_line(process: Process) -> str:
    output = await process.stdout.read() if process.stdout else b""
    return output.decode(errors="replace").strip().rpartition("\n")[2]


@contextmanager
def process_pool(size: int, *, fork: bool = False) -> Iterator[ProcessPoolExecutor]:
    """Leaving the context kills the workers, even in the middle of a call.

    If a worker dies, every call raises BrokenProcessPool. A forked worker has nothing to import
    and so starts much sooner, but only a process without threads may ask for `fork`.
    """
    method = "fork" if fork and sys.platform == "linux" else "spawn"
    context = multiprocessing.get_context(method)
    with tempfile.TemporaryDirectory(prefix="gridfleet-", ignore_cleanup_errors=True) as scratch:
        with _starting_workers():
            pool = _ProcessPool(size, context, _prepare_worker, (scratch,))
        try:
            yield pool
        finally:
            pool.kill()


class _ProcessPool(ProcessPoolExecutor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        with _starting_workers():
            return super().submit(fn, *args, **kwargs)

    def kill(self) -> None:
        """The executor has no public way to do this before Python 3.14."""
        workers = list(self._processes.values())
        for worker in workers:
            worker.kill()
        # Otherwise the executor would wait for ever for the rest of a half-sent result.
        self._result_queue._writer.close()  # type: ignore[attr-defined]
        self.shutdown()
        for worker in workers:
            worker.join()


@contextmanager
def _starting_workers() -> Iterator[None]:
    """What a new worker inherits, to protect it until `_prepare_worker` runs."""
    with _environment_lock:
        already_set = os.environ.get("PYTHONSAFEPATH")
        os.environ["PYTHONSAFEPATH"] = already_set or "1"  # as `python -P`
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if not already_set:
                del os.environ["PYTHONSAFEPATH"]


def _prepare_worker(scratch: str) -> None:
    tempfile.tempdir = scratch  # a killed worker cannot delete its own temporary files
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # they reach the parent too, which handles them
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    os.dup2(2, 1)  # what a plugin prints must not end up in the parent's JSON or CSV

    def watch_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            shutil.rmtree(scratch, ignore_errors=True)
            os._exit(0)

    threading.Thread(target=watch_parent, daemon=True).start()


def leave_with_parent() -> None:
    """For a `Child`. Its parent never writes to its stdin, so a read ends when the parent does."""

    def watch() -> None:
        while os.read(0, 1024):
            pass
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(ORPHAN_GRACE)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def stop_on_signal(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on Ctrl-C, SIGTERM or a hang-up."""
    loop = asyncio.get_running_loop()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # it is, under nohup
        numbers.append(signal.SIGHUP)
    for number in numbers:
        loop.add_signal_handler(number, stop)
    try:
        yield
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)
