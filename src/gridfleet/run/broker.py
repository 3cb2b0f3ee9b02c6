"""The embedded MQTT broker, as a child of `up`: `python -m gridfleet.run.broker PORT`.

It listens on loopback only, and prints its port once it does, or else why it cannot. It admits
whoever has the password in its environment or, if there is none, only its own user.
"""

import asyncio
import hmac
import logging
import os
import sys
from contextlib import closing, suppress

from amqtt.adapters import StreamReaderAdapter, StreamWriterAdapter
from amqtt.broker import Broker
from amqtt.plugins.base import BaseAuthPlugin
from amqtt.session import Session

from gridfleet.common.mqtt import EMBEDDED_PASSWORD
from gridfleet.run.peer import is_own_user
from gridfleet.run.subprocesses import leave_with_parent, stop_on_signal

_NOT_AUTHORIZED = bytes([0x20, 2, 0, 5])
"""MQTT 3.1.1's CONNACK packet, with the return code 5."""
_PASSWORD = os.environ.get(EMBEDDED_PASSWORD, "")


class PasswordCheck(BaseAuthPlugin):  # type: ignore[misc]
    async def authenticate(self, *, session: Session) -> bool:
        offered = session.password or ""
        return not _PASSWORD or hmac.compare_digest(offered.encode(), _PASSWORD.encode())


async def main(port: int) -> None:
    logging.disable(logging.ERROR)  # it reports every client that is killed
    config = {
        "listeners": {"default": {"type": "external"}},
        "plugins": {"gridfleet.run.broker.PasswordCheck": {}},
    }
    broker, stop = Broker(config), asyncio.Event()

    async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Not left to a plugin: amqtt lets a client replace a session before it asks one."""
        client, server = map(writer.get_extra_info, ("peername", "sockname"))
        with closing(writer):
            if _PASSWORD or (client and is_own_user(client, server)):
                streams = StreamReaderAdapter(reader), StreamWriterAdapter(writer)
                await broker.external_connected(*streams, "default")
            else:
                await _refuse(reader, writer)

    await broker.start()
    listener = await asyncio.start_server(admit, "127.0.0.1", port)
    with closing(listener), stop_on_signal(stop.set):
        print(listener.sockets[0].getsockname()[1], flush=True)
        await stop.wait()


async def _refuse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """It reads the client's greeting first, since closing with unread data loses the answer."""
    with suppress(OSError):
        await asyncio.wait_for(reader.read(4096), 1)
    writer.write(_NOT_AUTHORIZED)


if __name__ == "__main__":
    leave_with_parent()
    try:
        asyncio.run(main(int(sys.argv[1])))
    except OSError as error:
        print(error)
        sys.exit(1)
