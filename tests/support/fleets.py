"""Live fleets and brokers as real processes, for the tests that need them."""

import asyncio
import atexit
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

import gridfleet
from gridfleet.common import clock
from gridfleet.common.clock import Mode
from gridfleet.common.units import NEVER
from gridfleet.daemons import DAEMONS, SERVICES
from gridfleet.run.clock_lease import ClockLease
from gridfleet.run.database import open_run
from gridfleet.run.process import run_components
from support import PATIENCE, scenario, value
from support.commands import argv, scenario_file

ASO = ("asynch_transfer", "fts_monitor", "reporter", "retry_manager", "dbs_publisher")

# No outcome depends on timing: random numbers are keyed, and the only timeout is out of reach.
STAGE_OUT = """
speed = 3600
[[transfers]]
name = "load"
count = 40
destination = "T2_US_MIT"
[grid.fts]
duration = "5m"
failure_rate = 0.4
[retry.transfer]
cooloff = "20m"
[daemons.fts_monitor]
timeout = "3000d"
[daemons.dbs_publisher]
max_wait = "20m"
"""

_numbers = count(1)


def live_scenario(text, daemons=ASO, name="scenario.toml"):
    """A file in which only these daemons are enabled, because each takes time to start."""
    others = "".join(f"[daemons.{n}]\nenabled = false\n" for n in DAEMONS if n not in daemons)
    return scenario_file(f"{text}\n{others}", name)


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Live:
    """A gridfleet command in the background, in a process group of its own, as in a shell."""

    def __init__(self, *arguments, env=None):
        number = next(_numbers)
        self._out, self._err = (
            Path(f"stdout-{number}").absolute(),
            Path(f"stderr-{number}").absolute(),
        )
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                argv(*arguments),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env=os.environ | (env or {}),
                start_new_session=True,
            )
        self._seen = set()

    @property
    def log(self):
        return self._err.read_text()

    @property
    def output(self):
        return self._out.read_text()

    def wait_for(self, condition, what):
        def met():
            ended, result = self.process.poll() is not None, condition()
            assert result or not ended, f"it ended before {what}:\n{self.log}{self.output}"
            return result

        return wait_for(met, what)

    def says(self, text, times=1):
        self.wait_for(lambda: self.log.count(text) >= times, f"{text!r} in the log")
        self.children()

    def children(self):
        """The living ones, by name."""
        found = {}
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children():
                self._seen.add(child)
                with suppress(psutil.NoSuchProcess, ValueError):
                    words = child.cmdline()
                    module, first = words[words.index("-m") + 1 :][:2]
                    if module.startswith("gridfleet.run."):
                        found["broker" if module.endswith("broker") else first] = child
                    elif module == "gridfleet.web.server":
                        found["web"] = child
        return found

    def survivors(self):
        return [child for child in self._seen if not is_gone(child)]

    def send(self, signal):
        self.children()
        os.killpg(self.process.pid, signal)

    def ends(self, status=0):
        self.process.wait(PATIENCE)
        assert self.process.returncode == status, self.log + self.output
        assert not self.survivors()
        assert status == 1 or "Traceback" not in self.log, self.log

    def summary(self, status=0):
        self.ends(status)
        return json.loads(self.output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.children()
            self.process.kill()
            self.process.wait()
        for child in self.survivors():
            with suppress(psutil.NoSuchProcess):
                child.kill()


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.02)


@asynccontextmanager
async def running(broker, speed=14400, text=STAGE_OUT, daemons=ASO):
    """A live fleet on a.db, all in this process. Its lease on the clock needs no renewal."""
    async with gridfleet.load(scenario(text), db="a.db"):
        pass
    stop = asyncio.Event()
    with patch.multiple(clock, LEASE=3600, RUNS_FOR=3600), open_run(Path("a.db")) as run_db:
        async with ClockLease.open(Path("a.db"), NEVER) as lease, asyncio.TaskGroup() as tasks:
            await lease.claim(Mode.UP, left_out=[], speed=speed)
            if broker:
                await lease.announce(broker)
            tasks.create_task(run_components(run_db, [*SERVICES, *daemons], broker, NEVER, stop))
            await until(lambda: value("a.db", "SELECT count(*) FROM component"))
            await lease.renew()
            yield run_db
            stop.set()


def closed_port():
    """It refuses connections until a server is told to listen there.

    On Linux it stays bound, so that no other test that asks for a free port is given it.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform == "linux":
        atexit.register(holder.close)
    else:
        holder.close()
    return port


def lacks(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(name, package):
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    return found or lacks(f"{name} is not installed (on Debian: apt-get install {package})")


@contextmanager
def mosquitto(port=None, settings="allow_anonymous true"):
    """A real broker on a loopback port. Yields its URL."""
    server, port = program("mosquitto", "mosquitto"), port or closed_port()
    # Started by root, it would become a user that cannot read the test's folder.
    Path("mosquitto.conf").write_text(f"user root\nlistener {port} 127.0.0.1\n{settings}\n")
    with ExitStack() as stack:
        log = stack.enter_context(Path("mosquitto.log").open("w"))
        broker = subprocess.Popen([server, "-c", "mosquitto.conf"], stdout=log, stderr=log)
        stack.callback(broker.wait)
        stack.callback(broker.kill)

        def running():
            said = Path("mosquitto.log").read_text()
            assert broker.poll() is None, said
            return " running" in said

        wait_for(running, "mosquitto")
        yield f"mqtt://127.0.0.1:{port}"
