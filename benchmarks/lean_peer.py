"""The fast engine's yardstick: retry-soak and crab-task.toml as tuned SimPy models.

Unlike peer.py, they write no history, and keep only what the metrics need. A process sleeps once
for each thing that another process can notice, and works out the daemons' polls by arithmetic.
They share no code with gridfleet, and leave out the timeouts that these scenarios never meet.
"""

import gc
import math
import random
import statistics
from collections import deque
from collections.abc import Generator
from itertools import accumulate
from typing import Any

import simpy

MINUTE, HOUR, DAY = 60, 3600, 86400
ASO_POLL, MAX_ATTEMPTS, LINK_SLOTS, SIGMA = 5 * MINUTE, 3, 130, 0.5
COPY_TIME, RUNTIME = math.log(10 * MINUTE), math.log(2 * HOUR)
SITES, SLOTS, IDLE_WHEN_EMPTY, IDLE_WHEN_FULL = 20, 1000, 0.8, 0.04

Process = Generator[simpy.Event, Any, Any]


def poll(time: float, interval: int) -> float:
    return time + -time % interval


class Link:
    def __init__(self, outage: tuple[int, int] = (0, 0)) -> None:
        self.free = LINK_SLOTS
        self.queue: deque[simpy.Event] = deque()
        self.outage = outage


class StageOut:
    def __init__(self, seed: int, cooloff: int, failure_rate: float) -> None:
        self.env = simpy.Environment()
        self.random = random.Random(seed)
        self.cooloff = cooloff
        self.failure_rate = failure_rate
        self.latencies: list[float] = []
        self.files = self.submissions = 0

    def transfer(self, link: Link, made: float) -> Process:
        """Begins at its hand-over. Gives None, or when Reporter fails it for good."""
        env, rng, (down, up) = self.env, self.random, link.outage
        for attempt in range(1, MAX_ATTEMPTS + 1):
            self.submissions += 1
            if link.free:
                link.free -= 1
            else:
                link.queue.append(env.event())
                yield link.queue[-1]
            start = env.now
            end = start + math.exp(rng.gauss(COPY_TIME, SIGMA))
            if stopped := start < up and down < end:
                end = max(start, down)
            yield env.timeout(end - start)
            if link.queue:
                link.queue.popleft().succeed()
            else:
                link.free += 1
            reported = poll(end, MINUTE)
            if not stopped and rng.random() >= self.failure_rate:
                self.latencies.append(reported - made)
                return None
            if attempt < MAX_ATTEMPTS:
                yield env.timeout(poll(reported + self.cooloff, ASO_POLL) + ASO_POLL - end)
        return reported

    def metrics(self) -> dict[str, float]:
        self.latencies.sort()
        return {
            "file.lost.share": 1 - len(self.latencies) / self.files,
            "file.latency.mean": statistics.fmean(self.latencies),
            "file.latency.p95": self.latencies[int(0.95 * len(self.latencies))],
            "fts.submissions": self.submissions,
        }


class Streams(StageOut):
    def stream(self, gap: int, link: Link) -> Process:
        env, handed_over = self.env, 0.0
        for time in range(0, 30 * DAY, gap):
            made = poll(time, MINUTE)
            if made > handed_over:
                handed_over = poll(made, ASO_POLL)
                yield env.timeout(handed_over - env.now)
            self.files += 1
            env.process(self.transfer(link, made))


class Task(StageOut):
    def __init__(self, seed: int, cooloff: int, nodes: int) -> None:
        super().__init__(seed, cooloff, 0.1)
        self.files = self.live = nodes
        self.links = [Link() for _ in range(SITES)]
        self.free = [SLOTS] * SITES
        self.queued: deque[tuple[int | None, simpy.Event]] = deque()
        self.idle: deque[tuple[int | None, simpy.Event]] = deque()

    def node(self) -> Process:
        env, rng, site, made = self.env, self.random, None, None
        for attempt in range(1, MAX_ATTEMPTS + 1):
            matched = env.event()
            self.queued.append((site, matched))
            site = yield matched
            fails = rng.random() < 0.1
            yield env.timeout(math.exp(rng.gauss(RUNTIME, SIGMA)) + MINUTE * (1 if fails else 2))
            self.vacate(site)
            ended = poll(env.now, MINUTE)
            if not fails:
                made = made or ended
                yield env.timeout(poll(ended, ASO_POLL) - env.now)
                if (ended := (yield from self.transfer(self.links[site], made))) is None:
                    break
            if attempt < MAX_ATTEMPTS:
                yield env.timeout(ended + MINUTE * (1 + attempt) - env.now)
        self.live -= 1

    def submitd(self) -> Process:
        """Keeps fewer jobs idle in Condor as the farm fills."""
        slots = SITES * SLOTS
        while self.live:
            decay = (IDLE_WHEN_FULL / IDLE_WHEN_EMPTY) ** (1 - sum(self.free) / slots)
            room = math.ceil(slots * IDLE_WHEN_EMPTY * decay) - len(self.idle)
            for _ in range(min(room, len(self.queued))):
                self.match(*self.queued.popleft())
            yield self.env.timeout(MINUTE)

    def match(self, avoid: int | None, matched: simpy.Event) -> None:
        free = self.free
        if avoid is not None:
            free = [0 if site == avoid else slots for site, slots in enumerate(free)]
        if any(free):
            (site,) = self.random.choices(range(SITES), cum_weights=[*accumulate(free)])
            self.free[site] -= 1
            matched.succeed(site)
        else:
            self.idle.append((avoid, matched))

    def vacate(self, site: int) -> None:
        for place, (avoid, matched) in enumerate(self.idle):
            if avoid != site:
                del self.idle[place]
                matched.succeed(site)
                return
        self.free[site] += 1


def retry_soak(seed: int, cooloff: int) -> dict[str, float]:
    model = Streams(seed, cooloff, 0.05)
    model.env.process(model.stream(90, Link((10 * DAY, 10 * DAY + 8 * HOUR))))
    model.env.process(model.stream(180, Link()))
    return _run(model)


def crab_task(seed: int, cooloff: int, jobs: int = 100_000) -> dict[str, float]:
    gc.disable()
    model = Task(seed, cooloff, jobs)
    for _ in range(jobs):
        model.env.process(model.node())
    model.env.process(model.submitd())
    return _run(model)


def _run(model: StageOut) -> dict[str, float]:
    gc.disable()
    model.env.run()
    metrics = model.metrics()
    gc.enable()
    return metrics
