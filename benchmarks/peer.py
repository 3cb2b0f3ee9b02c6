"""The yardstick: crab-task.toml as a hand-written SimPy model, which shares no code with gridfleet.

    python benchmarks/peer.py --jobs 100000 --seed 1 --db peer.db

It has the same stages, polls, failures and retries, and FILE gets the same `history` view. It is
written for speed: one process per node, a sleep until the poll that would notice in place of a
polling loop, counters and deques in place of `Resource`, history as integers in large batches,
and no garbage collector or journal. It leaves out what the scenario never meets, such as FTS's
and PostJob's timeouts, and keeps no state from which a run could be resumed.
"""

import argparse
import gc
import json
import math
import random
import sqlite3
from collections import deque
from collections.abc import Generator, Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import simpy

Process = Generator[simpy.Event, Any, None]

# The clock's last digit is a daemon's turn among those that poll at one instant.
TURNS = 10
SECOND = 1000 * TURNS
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE

SITES, SLOTS, LINK_SLOTS = 20, 1000, 130
RUNTIME, COPY_TIME, SIGMA = 2 * HOUR, 10 * MINUTE, 0.5
IMPORT_TIME = EXPORT_TIME = MINUTE
JOB_FAILURE_RATE = TRANSFER_FAILURE_RATE = 0.1
EXIT_CODES = {8021: 4, 8028: 3, 50115: 2, 60307: 1}
FTS_ERRORS = {"HTTP 500 from the destination": 2, "connection reset by peer": 3}
MAX_ATTEMPTS, NODE_COOLOFF, TRANSFER_COOLOFF = 3, MINUTE, 2 * HOUR
IDLE_WHEN_EMPTY, IDLE_WHEN_FULL = 0.8, 0.04
BLOCK_FILES, BLOCK_AGE = 100, 6 * HOUR
BATCH = 20_000


class Poll(NamedTuple):
    interval: int
    turn: int

    def after(self, time: int) -> int:
        return time + (self.turn - time) % self.interval


DAGMAN = Poll(MINUTE, 1)
POST_JOB = Poll(MINUTE, 2)
SUBMITD = Poll(MINUTE, 3)
WRAPPER = Poll(MINUTE, 4)
ASYNCH_TRANSFER = Poll(5 * MINUTE, 5)
REPORTER = Poll(MINUTE, 6)  # FTSMonitor has had its turn just before
RETRY_MANAGER = Poll(5 * MINUTE, 7)
PUBLISHER = Poll(10 * MINUTE, 8)

STEPS: list[tuple[str, str | None, str, str, str | None]] = []


def steps(actor: str, *moves: str) -> range:
    """Number the history rows that go together, each written `entity FROM>TO reason`."""
    for move in moves:
        entity, states, *reason = move.split(maxsplit=2)
        before, after = states.split(">")
        STEPS.append((entity, before or None, after, actor, reason[0] if reason else None))
    return range(len(STEPS) - len(moves), len(STEPS))


ARRIVED = steps("arrivals", "node >UNSUBMITTED")
FIRST_JOB, NEXT_JOB = (
    steps("dagman", "job >CREATED", "output_file >NULL", f"node {state}>RUNNING")
    for state in ("UNSUBMITTED", "COOLOFF")
)
QUEUED = steps("submitd", "job CREATED>QUEUED", "report >Received Job accepted")
SUBMITTED = steps("submitd", "job QUEUED>SUBMITTED", "report Received>Waiting Submitted to Condor")
STARTED = steps(
    "job_wrapper",
    "report Waiting>Matched Assigned",
    "report Matched>Running Job Initialization",
    "report Running>Running Downloading InputSandbox",
    "report Running>Running Input Data Resolution",
    "job SUBMITTED>IMPORTING",
)
IMPORTED = steps("job_wrapper", "report Running>Running Application", "job IMPORTING>RUNNING")
EXECUTED = steps(
    "job_wrapper",
    "report Running>Completing Application Finished Successfully",
    "report Completing>Completing Uploading Output Sandbox",
    "report Completing>Completing Output Sandbox Uploaded",
    "report Completing>Completing Uploading Output Data",
    "job RUNNING>EXPORTING",
    "output_file NULL>FOUND",
    "output_file FOUND>EXPORTING",
)
EXPORTED = steps(
    "job_wrapper",
    "report Completing>Completing Output Data Uploaded",
    "report Completing>Done Execution Complete",
    "output_file EXPORTING>DONE",
    "job EXPORTING>DONE",
    "transfer >NEW",
)
AWAITED = steps("post_job", "node RUNNING>TRANSFERRING")
ACQUIRED = steps("asynch_transfer", "transfer NEW>ACQUIRED")
COPIED = steps("reporter", "transfer ACQUIRED>DONE")
RELEASED = steps("retry_manager", "transfer RETRY>NEW")
SUCCEEDED = steps("post_job", "node TRANSFERRING>DONE exit 0", "publication >NEW")
PUBLISHED = steps("dbs_publisher", "publication NEW>ACQUIRED", "publication ACQUIRED>PUBLISHED")


class Failure(NamedTuple):
    """The rows of one kind of failure. A pair is for another attempt, and for the last one."""

    own: tuple[range, range]
    node: tuple[range, range]


def node_fails(state: str, cause: str) -> tuple[range, range]:
    return (
        steps("post_job", f"node {state}>COOLOFF exit 1: {cause}"),
        steps("post_job", f"node {state}>FAILED exit 2: {cause}"),
    )


def job_failure(code: int) -> Failure:
    cause = "Application Finished With Errors"
    rows = steps(
        "job_wrapper",
        f"report Running>Completing {cause}",
        f"report Completing>Failed {cause}",
        f"job RUNNING>ERROR execution (50): {cause}, exit code {code}",
    )
    return Failure((rows, rows), node_fails("RUNNING", f"exit code {code}"))


def transfer_failure(error: str) -> Failure:
    again, last = (steps("reporter", f"transfer ACQUIRED>{s} {error}") for s in ("RETRY", "FAILED"))
    return Failure((again, last), node_fails("TRANSFERRING", f"transfer failed: {error}"))


JOB_FAILURES = [*map(job_failure, EXIT_CODES)], [*EXIT_CODES.values()]
TRANSFER_FAILURES = [*map(transfer_failure, FTS_ERRORS)], [*FTS_ERRORS.values()]

SCHEMA = f"""
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE step (id INTEGER PRIMARY KEY, entity, from_state, to_state, actor, reason);
    CREATE TABLE event (time, node, job, attempt, step);
    CREATE VIEW history AS
    SELECT time / {TURNS} / 1000.0 AS time, entity,
           'analysis/' || node || CASE WHEN entity = 'node' THEN ''
                                       WHEN entity IN ('job', 'report') THEN '.' || job
                                       ELSE '.' || job || '/out1' END AS id,
           iif(entity = 'node', job, attempt) AS attempt, from_state, to_state, actor, reason
    FROM event CROSS JOIN step ON step.id = event.step ORDER BY event.rowid;
"""


class Job(NamedTuple):
    node: int
    number: int
    avoid: int | None
    matched: simpy.Event


class Task:
    def __init__(self, db: sqlite3.Connection, seed: int, slots: int, link_slots: int) -> None:
        self.env = simpy.Environment()
        self.db = db
        self.random = random.Random(seed)
        self.rows: list[tuple[int, int, int, int, int]] = []
        self.written = self.live = self.failed = 0
        self.created: list[Job] = []
        self.queued: deque[Job] = deque()
        self.idle: deque[Job] = deque()
        self.waiting = self.running = 0
        """Jobs as submitd sees them, which is only once the wrapper has told."""
        self.slots = SITES * slots
        self.free = [slots] * SITES
        self.link_free = [link_slots] * SITES
        self.link_queue: list[deque[simpy.Event]] = [deque() for _ in range(SITES)]
        self.ready: deque[tuple[int, int, int]] = deque()

    def run(self, nodes: int) -> None:
        self.live = nodes
        for node in range(1, nodes + 1):
            self.env.process(self.node(node))
        self.env.process(self.submitd())
        self.env.run(self.env.process(self.publisher()))
        self.flush()

    def log(self, rows: Iterable[int], node: int, job: int, attempt: int = 1) -> None:
        now, append = self.env.now, self.rows.append
        for step in rows:
            append((now, node, job, attempt, step))
        if len(self.rows) > BATCH:
            self.flush()

    def flush(self) -> None:
        self.db.executemany("INSERT INTO event VALUES (?, ?, ?, ?, ?)", self.rows)
        self.written += len(self.rows)
        self.rows.clear()

    def until(self, time: int) -> simpy.Timeout:
        delay = time - self.env.now
        return self.env.timeout(delay if delay > 0 else 0)

    def duration(self, median: int) -> int:
        return round(median / TURNS * math.exp(self.random.gauss(0, SIGMA))) * TURNS

    def failure(self, rate: float, kinds: tuple[list[Failure], list[int]]) -> Failure | None:
        return self.random.choices(*kinds)[0] if self.random.random() < rate else None

    def node(self, node: int) -> Process:
        env, log, until = self.env, self.log, self.until
        log(ARRIVED, node, 1)
        site = None
        for job in range(1, MAX_ATTEMPTS + 1):
            log(FIRST_JOB if job == 1 else NEXT_JOB, node, job)
            matched = env.event()
            self.created.append(Job(node, job, site, matched))
            site = yield matched

            imported = env.now + IMPORT_TIME
            executed = imported + self.duration(RUNTIME)
            yield until(WRAPPER.after(env.now))
            self.waiting -= 1
            self.running += 1
            log(STARTED, node, job)
            yield until(WRAPPER.after(imported))
            log(IMPORTED, node, job)
            if not (failure := self.failure(JOB_FAILURE_RATE, JOB_FAILURES)):
                yield until(WRAPPER.after(executed))
                log(EXECUTED, node, job)
            yield until(executed if failure else executed + EXPORT_TIME)
            self.vacate(site)
            yield until(WRAPPER.after(env.now))
            self.running -= 1
            log(failure.own[0] if failure else EXPORTED, node, job)

            failure = failure or (yield from self.transfer(node, job, site))
            yield until(POST_JOB.after(env.now))
            if not failure:
                log(SUCCEEDED, node, job)
                self.ready.append((env.now, node, job))
                break
            log(failure.node[job == MAX_ATTEMPTS], node, job)
            if job < MAX_ATTEMPTS:
                yield until(DAGMAN.after(env.now - POST_JOB.turn + NODE_COOLOFF * job))
        else:
            self.failed += 1
        self.live -= 1

    def transfer(
        self, node: int, job: int, link: int
    ) -> Generator[simpy.Event, Any, Failure | None]:
        env, log, until = self.env, self.log, self.until
        queue = self.link_queue[link]
        until(POST_JOB.after(env.now)).callbacks.append(lambda _: log(AWAITED, node, job))
        for attempt in range(1, MAX_ATTEMPTS + 1):
            yield until(ASYNCH_TRANSFER.after(env.now))
            log(ACQUIRED, node, job, attempt)
            if self.link_free[link]:
                self.link_free[link] -= 1
            else:
                queue.append(env.event())
                yield queue[-1]
            yield env.timeout(self.duration(COPY_TIME))
            if queue:
                queue.popleft().succeed()
            else:
                self.link_free[link] += 1
            yield until(REPORTER.after(env.now))
            if not (failure := self.failure(TRANSFER_FAILURE_RATE, TRANSFER_FAILURES)):
                log(COPIED, node, job, attempt)
                break
            log(failure.own[attempt == MAX_ATTEMPTS], node, job, attempt)
            if attempt < MAX_ATTEMPTS:
                yield until(RETRY_MANAGER.after(env.now + TRANSFER_COOLOFF))
                log(RELEASED, node, job, attempt + 1)
        return failure

    def submitd(self) -> Process:
        """Keeps fewer jobs idle in Condor as the farm fills."""
        yield self.until(SUBMITD.turn)
        while self.live:
            for job in self.created:
                self.log(QUEUED, job.node, job.number)
            self.queued += self.created
            self.created.clear()
            decay = (IDLE_WHEN_FULL / IDLE_WHEN_EMPTY) ** min(self.running / self.slots, 1)
            target = math.ceil(round(self.slots * IDLE_WHEN_EMPTY * decay, 9))
            while self.queued and self.waiting < target:
                job = self.queued.popleft()
                self.waiting += 1
                self.log(SUBMITTED, job.node, job.number)
                self.match(job)
            yield self.env.timeout(SUBMITD.interval)

    def match(self, job: Job) -> None:
        """Any free slot, except at the site where the node's last job ran."""
        free = self.free
        if job.avoid is not None:
            free = [0 if site == job.avoid else slots for site, slots in enumerate(free)]
        if any(free):
            (site,) = self.random.choices(range(SITES), cum_weights=[*accumulate(free)])
            self.free[site] -= 1
            job.matched.succeed(site)
        else:
            self.idle.append(job)

    def vacate(self, site: int) -> None:
        for place, job in enumerate(self.idle):
            if job.avoid != site:
                del self.idle[place]
                job.matched.succeed(site)
                return
        self.free[site] += 1

    def publisher(self) -> Process:
        """Full blocks, or all that is ready once the last block is old."""
        ready, published = self.ready, None
        while self.live or ready:
            yield self.until(PUBLISHER.after(self.env.now + 1))
            if ready:
                old = self.env.now - (published or ready[0][0]) >= BLOCK_AGE
                for _ in range(len(ready) if old else len(ready) - len(ready) % BLOCK_FILES):
                    _, node, job = ready.popleft()
                    self.log(PUBLISHED, node, job)
                    published = self.env.now


def simulate(
    path: Path, jobs: int, seed: int, slots: int = SLOTS, link_slots: int = LINK_SLOTS
) -> dict[str, float]:
    db = sqlite3.connect(path)
    db.executescript(SCHEMA)
    task = Task(db, seed, slots, link_slots)
    with db:
        numbered = [(number, *step) for number, step in enumerate(STEPS)]
        db.executemany("INSERT INTO step VALUES (?, ?, ?, ?, ?, ?)", numbered)
        task.run(jobs)
    db.close()
    return {
        "jobs": jobs,
        "seed": seed,
        "failed": task.failed,
        "transitions": task.written,
        "simulated_seconds": task.env.now // SECOND,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="crab-task.toml as a SimPy model.")
    parser.add_argument("--jobs", type=int, default=100_000, help="the nodes of the task")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--db", type=Path, required=True, metavar="FILE", help="a new file")
    arguments = parser.parse_args()
    if arguments.db.exists():
        parser.error(f"{arguments.db} exists")
    gc.disable()
    print(json.dumps(simulate(arguments.db, arguments.jobs, arguments.seed)))
