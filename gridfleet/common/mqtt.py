"""The bus between processes."""

import asyncio
import json
import logging
import socket
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import aiomqtt
import structlog

from gridfleet.common.bus import Bus
from gridfleet.common.errors import BadInput

_TIMEOUT = 3.0
_RECONNECT_PAUSE = 1.0

# The client library logs what it also raises, and we report that ourselves.
_QUIET = logging.getLogger(__name__)
_QUIET.disabled = True


class Broker(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, url: str) -> Self:
        usage = BadInput("--broker takes a URL like mqtt://HOST:PORT, without a user or password")
        try:
            parts = urlsplit(url if "://" in url else f"mqtt://{url}")
            port = parts.port
        except ValueError:
            raise usage from None
        if parts.scheme != "mqtt" or not parts.hostname or "@" in parts.netloc or port == 0:
            raise usage
        return cls(parts.hostname, port or 1883)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"mqtt://{host}:{self.port}"

    def client(self) -> aiomqtt.Client:
        """A client is used once: a reused one reports success without the broker's answer."""
        return aiomqtt.Client(
            self.host,
            self.port,
            identifier=f"gridfleet{uuid.uuid4().hex[:14]}",  # a duplicate deafens the first client
            timeout=_TIMEOUT,
            logger=_QUIET,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
        )

    async def check(self) -> None:
        try:
            async with self.client():
                pass
        except (aiomqtt.MqttError, UnicodeError) as error:
            raise BadInput(
                f"cannot reach the MQTT broker at {self}: {error}; start it, or leave --broker out"
            ) from None


def _log_stray_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """When a broker dies, the client library leaves callbacks on the closed socket behind."""
    error, log = context.get("exception"), structlog.get_logger()
    expected = isinstance(error, OSError | aiomqtt.MqttError) or "writer" in context["message"]
    (log.debug if expected else log.error)(context["message"], exc_info=error)


class MqttBus(Bus):
    """Publishes without ever making a cycle wait, and reconnects by itself."""

    def __init__(self, broker: Broker, run: str) -> None:
        super().__init__()
        self._broker = broker
        self._prefix = f"gridfleet/{run}/"
        self._unsent: dict[str, dict[str, float]] = {}
        self._has_unsent = asyncio.Event()
        self._connected = asyncio.Event()
        self._closing = False

    def publish(self, topics: Mapping[str, int], now: int) -> None:
        for topic, count in topics.items():
            message = self._unsent.setdefault(topic, {"count": 0})
            message.update(count=message["count"] + count, time=now / 1000)
        self._has_unsent.set()

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Keep a connection up in the background. Subscribe before entering."""
        asyncio.get_running_loop().set_exception_handler(_log_stray_error)
        keeper = asyncio.create_task(self._keep_connected())
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._connected.wait(), _TIMEOUT)
            yield
        finally:
            # A flag, because a publish can swallow a cancellation. What is unsent goes out first.
            self._closing = True
            self._has_unsent.set()
            if not self._connected.is_set():
                keeper.cancel()
            await asyncio.wait([keeper], timeout=_TIMEOUT)
            if keeper.done() and not keeper.cancelled():
                keeper.result()

    async def _keep_connected(self) -> None:
        log = structlog.get_logger(broker=str(self._broker))
        lost = False
        while not self._closing:
            try:
                async with self._broker.client() as client:
                    if self._listeners:
                        await client.subscribe([(self._prefix + t, 0) for t in self._listeners])
                    if lost:
                        log.info("broker is back")
                    lost = False
                    self._connected.set()
                    self._deliver(self._listeners)  # anything may have happened meanwhile
                    async with asyncio.TaskGroup() as tasks:
                        receiver = tasks.create_task(self._receive(client))
                        await self._send(client)
                        receiver.cancel()
            except* aiomqtt.MqttError:
                self._connected.clear()
                if not lost:
                    log.warning("no broker; relying on the safety poll until it is back")
                lost = True
                await asyncio.sleep(_RECONNECT_PAUSE)

    async def _receive(self, client: aiomqtt.Client) -> None:
        async for message in client.messages:
            self._deliver([message.topic.value.removeprefix(self._prefix)])

    async def _send(self, client: aiomqtt.Client) -> None:
        task = asyncio.current_task()
        while task and not task.cancelling() and (self._unsent or not self._closing):
            await self._has_unsent.wait()
            self._has_unsent.clear()
            unsent, self._unsent = self._unsent, {}
            for topic, message in unsent.items():
                await client.publish(self._prefix + topic, json.dumps(message), timeout=1)
