"""A child process that is restarted, with backoff, whenever it dies.

Its stderr is its log. If it dies of an error, the last line on its stdout says which.
"""

import asyncio
import os
import sys
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import structlog

from gridfleet.common.errors import RunFailed
from gridfleet.common.terminal import verbatim

FIRST_BACKOFF = 0.25
LONGEST_BACKOFF = 8.0
STABLE_AFTER = 60.0
"""Wall seconds of life after which earlier deaths are forgotten."""
MAX_CRASHES = 5
"""In a row and by its own errors. Being killed from outside does not count."""
GRACE = 5.0
HOPELESS = 75
"""The exit status of a child that a restart would not help, as when the disk is full."""


class Child:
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
            born = time.monotonic()
            _, last_words = await asyncio.gather(_relay_log(process), _last_words(process))
            status = await process.wait()
            if self._stopping.is_set():
                return
            if status == HOPELESS:
                raise RunFailed(last_words)
            if time.monotonic() - born > STABLE_AFTER:
                deaths = crashes = 0
            deaths, crashes = deaths + 1, crashes + (status > 0)
            if crashes >= MAX_CRASHES:
                raise RunFailed(
                    f"{self.name} crashed {crashes} times in a row: {last_words or 'see its log'}. "
                    "Once that is mended, --resume carries the run on"
                )
            pause = min(FIRST_BACKOFF * 2 ** min(deaths - 1, 10), LONGEST_BACKOFF)
            structlog.get_logger().warning(f"{self.name} died", status=status, restart_in=pause)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)
                return
            process = await self.spawn()
            on_restart(self.name)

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


async def _relay_log(process: Process) -> None:
    """Pass a child's log on, whole line by whole line. The child has escaped and coloured it."""
    if process.stderr:
        async for raw in process.stderr:
            verbatim(sys.stderr).write(raw.decode(errors="replace"))
            sys.stderr.flush()


async def _last_words(process: Process) -> str:
    said = await process.stdout.read() if process.stdout else b""
    return said.decode(errors="replace").strip().rpartition("\n")[2]
