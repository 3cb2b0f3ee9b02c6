"""Benchmarks of a live fleet, and of the web server."""

import signal
import sqlite3
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import httpx
import psutil
from usage import GRIDFLEET, HERE, crab_task, measure

from gridfleet.daemons import DAEMONS

IDLE_SECONDS = 30
PAGES = (
    *("/", "/requests", "/charts", "/why", "/settings", "/list?entity=job&state=ERROR"),
    *("/timeline?entity=node&id=analysis/99999", "/metrics"),
)

# In each of these states an entity waits for another daemon than the one that put it there.
_HAND_OVERS = """
    SELECT taken - time FROM (
        SELECT *, lead(time) OVER (PARTITION BY entity, id ORDER BY place) AS taken
        FROM (SELECT *, row_number() OVER () AS place FROM history))
    WHERE (entity, to_state) IN (
        VALUES ('node', 'UNSUBMITTED'), ('job', 'CREATED'), ('transfer', 'NEW'))
"""
_TRICKLE = """
    speed = 1
    tasks = [{ jobs = 1, runtime = "1s", rate = "1/s", for = "100s", arrivals = "poisson" }]
    grid.wrapper = { import_time = "1s", export_time = "1s" }
    grid.fts.duration = "1s"
    daemons.dbs_publisher.max_wait = "1s"
""" + "".join(f'daemons.{name}.interval = "0s"\n' for name in DAEMONS)


def demo() -> Iterator[str]:
    usage = measure(*GRIDFLEET, "up", "demo", "--json")
    yield f"up demo {usage.seconds:.0f} s, notices {usage.summary['notices']}"


def idle() -> Iterator[str]:
    no_work = "--set", "requests=[]", "--set", "tasks=[]"
    with _started("fleet is up", "up", "demo", "--keep-running", *no_work) as (fleet, _):
        time.sleep(5)
        processes = [fleet, *fleet.children()]
        before = _cpu_seconds(processes)
        time.sleep(IDLE_SECONDS)
        share = (_cpu_seconds(processes) - before) / IDLE_SECONDS
        largest = max(process.memory_info().rss for process in processes[1:])
    yield f"{len(processes)} processes use {share:.1%} of a core"
    yield f"the largest daemon takes {largest / 1e6:.0f} MB"


def latency() -> Iterator[str]:
    """At speed 1, simulated time is wall time."""
    Path("trickle.toml").write_text(_TRICKLE, encoding="utf-8")
    measure(*GRIDFLEET, "up", "trickle.toml", "--db", "live.db", "--json")
    waits = [1000 * wait for (wait,) in _ask(_HAND_OVERS)]
    median, p95 = statistics.median(waits), statistics.quantiles(waits, n=20)[-1]
    yield f"{len(waits)} hand-overs: median {median:.0f} ms, p95 {p95:.0f} ms"


def load() -> Iterator[str]:
    """The clock is so fast that the fleet never waits for long."""
    work = str(HERE / "crab-task.toml"), "--set", "tasks.analysis.jobs=20000", "--speed", "3600"
    with _started("fleet is up", "up", *work, "--db", "live.db") as (fleet, _):
        began = time.perf_counter()
        while _ask("SELECT pid FROM clock") == [(fleet.pid,)]:
            time.sleep(0.2)
        seconds = time.perf_counter() - began
    summary = measure(*GRIDFLEET, "status", "--db", "live.db", "--json").summary
    ((errors, restarts),) = _ask("SELECT sum(errors), sum(restarts) FROM component")
    yield f"{summary['transitions'] / seconds:,.0f} transitions/s over {seconds:.0f} s"
    yield f"{errors} failed cycles, {restarts} restarts, finished: {summary['finished']}"


def pages() -> Iterator[str]:
    """A page answers at once, and has a placeholder for each part that is still worked out."""
    crab_task(100_000)
    with _started("serving", "serve", "--db", "soak.db") as (_, line):
        web = httpx.Client(base_url=line.split()[1], trust_env=False, timeout=60)
        web.get("/static/pages.css")  # the port is open before the server has started
        slowest, began = dict.fromkeys(PAGES, 0.0), time.perf_counter()
        waiting = True
        while waiting:
            replies = {path: web.get(path).raise_for_status() for path in PAGES}
            for path, reply in replies.items():
                slowest[path] = max(slowest[path], reply.elapsed.total_seconds())
            waiting = any(' pending">' in reply.text for reply in replies.values())
            time.sleep(1)
        yield f"all parts are in after {time.perf_counter() - began:.0f} s"
        for path in PAGES:
            then = web.get(path).elapsed.total_seconds()
            yield f"{path} at worst {slowest[path]:.2f} s, and then {then:.2f} s"


@contextmanager
def _started(ready: str, *arguments: str) -> Iterator[tuple[psutil.Process, str]]:
    """A command, from the line in which it says that it is ready."""
    log = Path("log")
    with (
        log.open("w") as out,
        subprocess.Popen([*GRIDFLEET, *arguments], stdout=out, stderr=out) as it,
    ):
        try:
            while ready not in (said := log.read_text(encoding="utf-8")):
                if it.poll() is not None:
                    raise SystemExit(said)
                time.sleep(0.05)
            yield psutil.Process(it.pid), said[said.index(ready) :]
        finally:
            it.send_signal(signal.SIGINT)


def _ask(query: str) -> list[Any]:
    with closing(sqlite3.connect("live.db")) as db:
        return db.execute(query).fetchall()


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
