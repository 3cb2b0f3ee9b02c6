"""Workers of a Dask cluster. A call is self-contained, so Dask can repeat it on another."""

import logging
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any
from uuid import uuid4

import dask
import distributed

from gridfleet.common.errors import BadInput, RunFailed

_CONNECT_SECONDS = 10
_SETTINGS = {"distributed.admin.large-graph-warning-threshold": "10GB"}  # samples are large


class DaskCluster:
    def __init__(self, client: Any, address: str) -> None:
        self._client = client
        self._address = address

    async def count(self) -> int:
        with self._explaining():
            return len(await self._client.nthreads())

    async def call(self, function: Callable[[bytes], bytes], argument: bytes) -> bytes:
        with self._explaining():
            return bytes(await self._client.submit(function, argument, key=f"gridfleet-{uuid4()}"))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except distributed.KilledWorker:
            raise RunFailed(
                "one worker after another died with the same run; if memory ran out, give them more"
            ) from None
        except Exception as error:
            if isinstance(error, CancelledError | OSError) or self._client.status != "running":
                raise RunFailed(f"lost the Dask scheduler at {self._address}") from None
            raise RunFailed(
                f"the Dask cluster could not do a run: {error!r}. Its scheduler and its workers "
                "need the same gridfleet, Dask and Python as this machine"
            ) from None


@asynccontextmanager
async def connect(address: str) -> AsyncIterator[DaskCluster]:
    for name in ("distributed", "distributed.client"):  # each has a level of its own
        logging.getLogger(name).setLevel(logging.CRITICAL)  # their failures are explained here
    async with AsyncExitStack() as stack:
        stack.enter_context(dask.config.set(_SETTINGS))
        try:
            client = distributed.Client(  # type: ignore[no-untyped-call]
                address, asynchronous=True, set_as_default=False, timeout=_CONNECT_SECONDS
            )
            stack.push_async_callback(client.close)
            await client
        except (OSError, ValueError, TypeError) as error:
            raise BadInput(
                f"--scheduler: no Dask scheduler at {address!r}, which should be like "
                f"tcp://HOST:8786: {error}"
            ) from None
        yield DaskCluster(client, address)
