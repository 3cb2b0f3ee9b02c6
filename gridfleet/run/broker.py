"""The embedded MQTT broker, as a child of `up`: `python -m gridfleet.run.broker PORT`.

It listens on loopback only, and prints its port once it does, or else why it cannot.
"""

import asyncio
import logging
import sys

from amqtt.broker import Broker
from amqtt.errors import BrokerError

from gridfleet.run.orphan import leave_with_parent
from gridfleet.run.signals import stop_on_signal


async def main(port: int) -> None:
    logging.disable(logging.ERROR)  # it reports every client that is killed
    config = {
        "listeners": {"default": {"type": "tcp", "bind": f"127.0.0.1:{port}"}},
        "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
    }
    broker, stop = Broker(config), asyncio.Event()
    await broker.start()
    with stop_on_signal(stop.set):
        # amqtt has no public way to tell which port it was given.
        server = broker._servers["default"].instance
        print(server.sockets[0].getsockname()[1], flush=True)
        await stop.wait()


if __name__ == "__main__":
    leave_with_parent()
    try:
        asyncio.run(main(int(sys.argv[1])))
    except BrokerError as error:
        print(error.__cause__ or error)
        sys.exit(1)
