"""The web server's socket, and the token that guards it.

It is bound before anything else is done, so that a port in use leaves nothing behind, and it stays
bound while a server starts or restarts, so that callers wait instead of being turned away.
"""

import asyncio
import errno
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path

from gridfleet.common.errors import BadInput
from gridfleet.run.peer import token_unless_users_are_known
from gridfleet.scenario.files import read_text

TOKEN = "GRIDFLEET_TOKEN"

_WELL_FORMED = re.compile(r"[!-~]{16,1000}")
_MAKE_ONE = "`openssl rand -hex 16` makes one"


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    token: str | None = field(default=None, repr=False)
    token_is_generated: bool = False

    @property
    def on_loopback(self) -> bool:
        return ip_address(self.socket.getsockname()[0]).is_loopback

    @property
    def url(self) -> str:
        """It includes a token that we generated, which the user has no other way to learn."""
        host, port = self.socket.getsockname()[:2]
        login = f"gridfleet:{self.token}@" if self.token_is_generated else ""
        return f"http://{login}[{host}]:{port}" if ":" in host else f"http://{login}{host}:{port}"

    @property
    def secrets(self) -> dict[str, str]:
        """For the environment of a child that takes the socket over."""
        return {TOKEN: self.token or ""}

    async def wait_for_caller(self, stop: asyncio.Event) -> bool:
        """Wait until someone connects, and leave them in the queue. False if `stop` comes first."""
        loop, calling = asyncio.get_running_loop(), asyncio.Event()
        waits = [asyncio.create_task(event.wait()) for event in (calling, stop)]
        loop.add_reader(self.socket, calling.set)
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            loop.remove_reader(self.socket)
            for wait in waits:
                wait.cancel()
        return not stop.is_set()


@contextmanager
def listen(host: str, port: int, token_file: Path | None = None) -> Iterator[Listener]:
    """Port 0 takes a free one."""
    token = _read_token(token_file)
    try:
        found = socket.getaddrinfo(host.strip().strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise BadInput(f"--host {host!r} is not an address or a known name") from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not token and not ip_address(address[0]).is_loopback:
        raise BadInput(
            f"--host {host} can be reached from other machines, so it needs a token: "
            f"set {TOKEN}, or give --token-file; {_MAKE_ONE}"
        )
    try:
        bound = socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise BadInput(f"port {port} is in use; give another --port, or none") from None
        reason = os.strerror(error.errno or 0)
        raise BadInput(f"cannot listen on {host}, port {port}: {reason}") from None
    with bound:
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        generated = None if token else token_unless_users_are_known(str(address[0]))
        yield Listener(bound, token or generated, token_is_generated=bool(generated))


def _read_token(file: Path | None) -> str | None:
    token = (read_text(file) if file else os.environ.get(TOKEN, "")).strip()
    if (file or token) and not _WELL_FORMED.fullmatch(token):
        raise BadInput(
            f"{file or TOKEN}: a token is 16 to 1,000 ASCII characters with no spaces; {_MAKE_ONE}"
        )
    return token or None
