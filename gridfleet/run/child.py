"""A child process that is restarted, with backoff, whenever it dies."""

import asyncio
import sys
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import Awaitable, Callable
from contextlib import suppress

import structlog

from gridfleet.common.errors import RunFailed

FIRST_BACKOFF = 0.25
LONGEST_BACKOFF = 8.0
STABLE_AFTER = 10.0
"""Wall seconds of life after which earlier deaths are forgotten."""
MAX_CRASHES = 5
"""In a row and by its own errors. Being killed from outside does not count."""
GRACE = 5.0


class Child:
    def __init__(
        self,
        name: str,
        module: str,
        arguments: list[str],
        on_restart: Callable[[str], Awaitable[None]],
    ) -> None:
        self.name = name
        self.module = module
        self.arguments = arguments
        self.process: Process | None = None
        self._on_restart = on_restart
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
            start_new_session=True,
            limit=2**24,
        )
        return self.process

    async def keep_alive(self) -> None:
        deaths = crashes = 0
        process = self.process or await self.spawn()
        while True:
            born, last_words = time.monotonic(), await _relay_log(process)
            status = await process.wait()
            if self._stopping.is_set():
                return
            if time.monotonic() - born > STABLE_AFTER:
                deaths = crashes = 0
            deaths, crashes = deaths + 1, crashes + (status > 0)
            if crashes >= MAX_CRASHES:
                raise RunFailed(f"{self.name} crashed {crashes} times in a row: {last_words}")
            pause = min(FIRST_BACKOFF * 2 ** (deaths - 1), LONGEST_BACKOFF)
            structlog.get_logger().warning(f"{self.name} died", status=status, restart_in=pause)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)
                return
            process = await self.spawn()
            await self._on_restart(self.name)

    async def stop(self) -> None:
        self._stopping.set()
        if process := self.process:
            with suppress(ProcessLookupError):
                process.terminate()
                try:
                    await asyncio.wait_for(process.wait(), GRACE)
                except TimeoutError:
                    process.kill()
                    await process.wait()


async def _relay_log(process: Process) -> str:
    """Pass a child's log on, whole line by whole line, until it ends. Returns the last line."""
    line = ""
    if process.stderr:
        async for raw in process.stderr:
            line = raw.decode(errors="replace")
            sys.stderr.write(line)
            sys.stderr.flush()
    return line.strip()
