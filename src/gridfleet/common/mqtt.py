"""The bus between processes."""

import asyncio
import json
import logging
import os
import re
import socket
import ssl
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import quote, unquote

import aiomqtt
import structlog

from gridfleet.common.bus import Bus
from gridfleet.common.errors import BadInput
from gridfleet.common.live_timer import is_set_within

PASSWORD = "GRIDFLEET_BROKER_PASSWORD"
EMBEDDED_PASSWORD = "_GRIDFLEET_EMBEDDED_PASSWORD"
"""How `up` tells the embedded broker which password to ask for."""

_TIMEOUT = 3.0
_RECONNECT_PAUSE = 1.0
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_ALL_TOPICS = "gridfleet/#"
_GRANT_READING = f"let its user read {_ALL_TOPICS}"
_LOGIN_REFUSED = (134, 135)
"""MQTT's codes for "bad user name or password" and "not authorized"."""
# Not urlsplit, which takes part of a password for the host if it has an unescaped /, ? or #.
_URL = re.compile(
    r"""(?:(?P<scheme>\w+)://)?+
    (?:(?P<user>[^:]+)(?::(?P<password>.*))?@)?
    (?P<host>\[[0-9a-fA-F:.]+(?:%\w+)?\]|[\w.-]+)(?::(?P<port>[0-9]{1,5}))?/?""",
    re.VERBOSE,
)

# The client library logs what it also raises, and we report that ourselves.
_QUIET = logging.getLogger(__name__)
_QUIET.disabled = True


@dataclass(frozen=True)
class Broker:
    """As text it is a URL without the password, fit for a log or the database."""

    host: str
    port: int
    tls: bool = False
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        """A user's password is the one in the URL, or else in the environment."""
        # It never quotes the URL: in a malformed one, any part may be the password.
        usage = BadInput("--broker takes a URL like mqtt://HOST:PORT or mqtts://USER@HOST:PORT")
        if not (parts := _URL.fullmatch(url.strip())):
            raise usage
        scheme, user = (parts["scheme"] or "mqtt").lower(), unquote(parts["user"] or "")
        if scheme not in _PORTS or not 0 < (port := int(parts["port"] or _PORTS[scheme])) < 2**16:
            raise usage
        password = unquote(parts["password"] or "") or os.environ.get(PASSWORD, "").strip("\r\n")
        if user and not (user + password).isprintable():
            raise BadInput("the broker's user name and password must be printable UTF-8 text")
        host, tls = parts["host"].strip("[]").lower(), scheme == "mqtts"
        return cls(host, port, tls, user, password or None) if user else cls(host, port, tls)

    def __str__(self) -> str:
        user = f"{quote(self.user, safe='')}@" if self.user else ""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'mqtts' if self.tls else 'mqtt'}://{user}{host}:{self.port}"

    @property
    def secrets(self) -> dict[str, str]:
        """For the environment of a child, which finds the rest in the database."""
        return {PASSWORD: self.password or ""}

    @asynccontextmanager
    async def client(self) -> AsyncIterator[aiomqtt.Client]:
        """A client is used once: a reused one reports success without the broker's answer."""
        client = aiomqtt.Client(
            self.host,
            self.port,
            username=self.user,
            password=self.password,
            tls_context=ssl.create_default_context() if self.tls else None,
            identifier=f"gridfleet{uuid.uuid4().hex[:14]}",  # a duplicate cuts the first one off
            timeout=_TIMEOUT,
            logger=_QUIET,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
        )
        try:
            async with client:
                yield client
        finally:
            _close_socket(client)

    async def check(self) -> None:
        _ignore_stray_errors()
        try:
            async with self.client() as client:
                subscribed = await _subscribe(client, [_ALL_TOPICS])
        except (aiomqtt.MqttError, UnicodeError) as error:
            advice = self.remedy(error) or "start it, check the scheme, or leave --broker out"
            raise BadInput(f"cannot reach the MQTT broker at {self}: {error}; {advice}") from None
        if not subscribed:
            raise BadInput(f"the MQTT broker at {self} refused a subscription; {_GRANT_READING}")

    def remedy(self, error: BaseException) -> str | None:
        """What to do about a broker that is there, and refuses the login or is not trusted."""
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return "use the name in its certificate, and name a private CA in SSL_CERT_FILE"
        if not any(getattr(error, "rc", None) == code for code in _LOGIN_REFUSED):
            return None
        if not self.user:
            return f"give a user, as in mqtt://USER@HOST:PORT, and the password in {PASSWORD}"
        return "check the user name and password" if self.password else f"set {PASSWORD}"


class EmbeddedBroker(Broker):
    """As text it includes its password, which the fleet generated and the user has to learn."""

    def __str__(self) -> str:
        login = f"gridfleet:{self.password}@" if self.password else ""
        return f"mqtt://{login}{self.host}:{self.port}"


async def _subscribe(client: aiomqtt.Client, topics: Iterable[str]) -> bool:
    """Whether the broker granted them all. aiomqtt returns a refusal, and does not raise it."""
    codes = await client.subscribe([(topic, 0) for topic in topics])
    return all(code == 0 for code in codes)


def _close_socket(client: aiomqtt.Client) -> None:
    """aiomqtt leaves it open if the wait for the broker's answer times out or is cancelled."""
    paho = client._client
    # Its thread may still be connecting. The event loop must not adopt that socket and keep it.
    paho.on_socket_open = paho.on_socket_register_write = None
    paho._sock_close()


def _ignore_stray_errors() -> None:
    """When a broker dies, the client library leaves callbacks on the closed socket behind."""
    asyncio.get_running_loop().set_exception_handler(_log_stray_error)


def _log_stray_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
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
        self._tried = asyncio.Event()
        self._connected = False
        self._closing = False

    def publish(self, topics: Mapping[str, int], now: int) -> None:
        for topic, count in topics.items():
            message = self._unsent.setdefault(topic, {"count": 0})
            message.update(count=message["count"] + count, time=now / 1000)
        self._has_unsent.set()

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Keep a connection up in the background. Subscribe before entering."""
        _ignore_stray_errors()
        task = asyncio.create_task(self._keep_connected())
        try:
            await is_set_within(self._tried, _TIMEOUT)
            yield
        finally:
            # A flag, because a publish can swallow a cancellation. What is unsent goes out first.
            self._closing = True
            self._has_unsent.set()
            if not self._connected:
                task.cancel()
            await asyncio.wait([task], timeout=_TIMEOUT)
            if task.done() and not task.cancelled():
                task.result()

    async def _keep_connected(self) -> None:
        log = structlog.get_logger(broker=str(self._broker))
        while not self._closing:
            try:
                async with self._broker.client() as client:
                    topics = [self._prefix + topic for topic in self._listeners]
                    if topics and not await _subscribe(client, topics):
                        log.warning(
                            "the broker refused a subscription; relying on the safety poll: "
                            + _GRANT_READING
                        )
                    elif self._tried.is_set():
                        log.info("broker is back")
                    self._connected = True
                    self._tried.set()
                    self._deliver(self._listeners)  # anything may have happened meanwhile
                    async with asyncio.TaskGroup() as tasks:
                        receiver = tasks.create_task(self._receive(client))
                        await self._send(client)
                        receiver.cancel()
            except* aiomqtt.MqttError as errors:
                if self._connected or not self._tried.is_set():
                    remedy = self._broker.remedy(errors.exceptions[0])
                    until = f": {remedy}" if remedy else " until it is back"
                    log.warning(f"no broker; relying on the safety poll{until}")
                self._connected = False
                self._tried.set()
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
