"""The web application for tests: called in this process, or behind a real loopback socket."""

import asyncio
import re
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from fastapi.testclient import TestClient

from gridfleet.run.listener import listen
from gridfleet.web import server
from gridfleet.web.auth import Access
from gridfleet.web.server import create_app

TOKEN = "0123456789abcdef"


def client(db="t.db", access=None, base_url="http://127.0.0.1"):
    """No socket is opened. An error in a route is raised in the test.

    Without a socket there is no user to recognise, so by default it calls with a token.
    """
    app = create_app(Path(db).absolute(), access or Access(token=TOKEN))
    headers = {} if access else {"Authorization": f"Bearer {TOKEN}"}
    return TestClient(app, base_url=base_url, headers=headers)


@contextmanager
def serving(db="t.db", port=0, host="127.0.0.1"):
    """The real server in a thread, for clients that need a socket. Yields its URL."""
    with listen(host, port) as listener:
        loop, stop, url = asyncio.new_event_loop(), asyncio.Event(), listener.url
        running = server.serve(Path(db).absolute(), listener, stop)
        thread = threading.Thread(target=loop.run_until_complete, args=[running])
        thread.start()
        try:
            yield url
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
            loop.close()


def url_of(live):
    """Where a `fleets.Live` of `up` or `serve` says that it serves."""
    said = live.wait_for(
        lambda: re.search(r"serving (http://[^\s\"]+)", live.log + live.output), "its address"
    )
    return said[1]


def endless_analysis(database, name):
    """It is here since a worker process cannot import a test's module."""
    Path("began").touch()
    time.sleep(600)
