"""Benchmarks on virtual time."""

import random
import sys
from collections.abc import Iterator
from pathlib import Path

from usage import GRIDFLEET, HERE, Usage, crab_task, measure, median, soak

ROUNDS = 3


def start() -> Iterator[str]:
    yield f"--help {median([measure(*GRIDFLEET, '--help') for _ in range(9)]).seconds:.2f} s"
    yield f"soak demo {median([soak('demo') for _ in range(9)]).seconds:.2f} s"


def peer(jobs: int = 100_000) -> Iterator[str]:
    def simpy() -> Usage:
        Path("peer.db").unlink(missing_ok=True)
        return measure(sys.executable, HERE / "peer.py", "--jobs", jobs, "--db", "peer.db")

    rounds = [(simpy(), crab_task(jobs)) for _ in range(ROUNDS)]
    theirs, ours = map(median, zip(*rounds, strict=True))
    for name, usage in (("SimPy", theirs), ("gridfleet", ours)):
        rate = f"{jobs / usage.seconds:,.0f} jobs/s"
        yield f"{name} {usage}, {rate}, {usage.summary['transitions']:,} transitions"
    speed, memory = theirs.seconds / ours.seconds, ours.megabytes / theirs.megabytes
    yield f"gridfleet has {speed:.2f} times the speed, and {memory:.2f} times the memory"


def growth() -> Iterator[str]:
    for jobs, rounds in ((10_000, ROUNDS), (100_000, 1), (1_000_000, 1)):
        usage = median([crab_task(jobs) for _ in range(rounds)])
        yield f"{jobs:,} jobs {usage}, {usage.seconds / jobs * 1000:.2f} ms a job"
    for jobs in (600, 6_000, 60_000):  # on 100 slots, so nearly all of them wait in the queue
        Path("backlog.toml").write_text(f'jobs = [{{ count = {jobs}, runtime = "24h" }}]\n')
        usage = soak("backlog.toml")
        yield f"a backlog of {jobs:,} jobs {usage}, {usage.seconds / jobs * 1000:.2f} ms a job"


def cms_day() -> Iterator[str]:
    usage = soak("cms-day")
    summary, disk = usage.summary, Path("soak.db").stat().st_size
    yield f"{usage}, {disk / 1e9:.2f} GB on disk, {summary['transitions']:,} transitions"
    yield str({entity: sum(states.values()) for entity, states in summary["states"].items()})


def months() -> Iterator[str]:
    for days in (30, 300):
        changes = (f"transfers.{name}.for={days}d" for name in ("to-mit", "to-desy"))
        yield f"retry-soak over {days} days {soak('retry-soak', *changes)}"


def sweep() -> Iterator[str]:
    def on(cores: int) -> Usage:
        plan = "demo", "--vary", "retry.transfer.cooloff=1h,2h", "--seeds", 20
        return measure(*GRIDFLEET, "sweep", *plan, "--jobs", cores)

    one, two = map(median, zip(*[(on(1), on(2)) for _ in range(ROUNDS)], strict=True))
    yield f"one core {one.seconds:.1f} s, two {two.seconds:.1f} s: {one.seconds / two.seconds:.2f}x"


def samples(rows: int = 1_000_000) -> Iterator[str]:
    rng = random.Random(1)
    with Path("links.csv").open("w", encoding="utf-8") as file:
        file.write("source,destination,duration,error\n")
        for row in range(rows):
            error = "timed out" if rng.random() < 0.05 else ""
            file.write(f"T2_Site{row % 20 + 1:02},T2_Home,{rng.uniform(1, 3600):.1f},{error}\n")
    changes = "--set", "grid.fts.samples=links.csv", "--set", "tasks.analysis.jobs=1"
    runs = [measure(*GRIDFLEET, "init", HERE / "crab-task.toml", *changes) for _ in range(ROUNDS)]
    yield f"init with {rows:,} rows {median(runs)}"
