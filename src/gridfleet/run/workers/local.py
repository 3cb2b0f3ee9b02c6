"""Workers on this machine.

A ProcessPoolExecutor cannot be stopped in the middle of a call, and a soak can take hours.
"""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from gridfleet.common.errors import RunFailed
from gridfleet.run.workers import serialization

# A forked worker has nothing to import, which takes longer than many a soak. macOS forbids it.
_CONTEXT = (
    multiprocessing.get_context("fork")
    if sys.platform == "linux"
    else multiprocessing.get_context("spawn")
)


class Processes:
    """Each is started when it is first needed."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._free = asyncio.Semaphore(count)
        self._started: dict[Connection, BaseProcess] = {}
        self._idle: list[Connection] = []

    async def count(self) -> int:
        return self._count

    async def do(self, packed: bytes) -> bytes:
        async with self._free:
            pipe = self._idle.pop() if self._idle else self._start()
            try:
                pipe.send_bytes(packed)
                await _readable(pipe)
                reply = pipe.recv_bytes()
            except (EOFError, OSError):
                raise RunFailed("a worker died; if memory ran out, lower --jobs") from None
            self._idle.append(pipe)
            return reply

    def kill(self) -> None:
        for pipe, process in self._started.items():
            process.kill()
            process.join()
            pipe.close()

    def _start(self) -> Connection:
        try:
            ours, theirs = _CONTEXT.Pipe()
            with theirs:
                process = _CONTEXT.Process(target=_serve, args=(theirs,))
                process.start()
        except OSError as error:
            raise RunFailed(f"cannot start a worker: {error.strerror}; lower --jobs") from None
        self._started[ours] = process
        return ours


@asynccontextmanager
async def processes(count: int) -> AsyncIterator[Processes]:
    """They end at once when the context does, or this process, even in the middle of a soak."""
    workers = Processes(count)
    try:
        yield workers
    finally:
        workers.kill()


async def _readable(pipe: Connection) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pipe, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(pipe)


def _serve(pipe: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # they reach the parent too, which handles them
    os.dup2(2, 1)  # what a plugin prints must not end up in the parent's JSON or CSV
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    with suppress(EOFError, BrokenPipeError):
        while True:
            pipe.send_bytes(serialization.do(pipe.recv_bytes()))


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
