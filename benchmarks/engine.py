"""The fast engine beside the SimPy models of lean_peer.py, in CPU time on one core.

A policy's cost is all that a sweep's worker does for it: unpickling its scenario, the run, the
metrics, and collecting the garbage. SimPy costs the same for one more policy as for one more seed.
"""

import gc
import pickle
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import lean_peer
from usage import GRIDFLEET, HERE, measure

from gridfleet.scenario.loader import load_scenario
from gridfleet.sweep.aggregate import Engine
from gridfleet.sweep.runner import RunSpec, run_one

METRICS = ["file.lost.share", "file.latency.mean", "file.latency.p95", "fts.submissions"]
COOLOFFS = (7200, 3600, 10800, 14400)
"""In seconds. The first is the first run on its seed, which makes the draws."""

Model = Callable[[int, int], dict]


def fast_soak() -> Iterator[str]:
    yield from _side_by_side("retry-soak", lean_peer.retry_soak, seeds=20)


def fast_task() -> Iterator[str]:
    yield from _side_by_side(HERE / "crab-task.toml", lean_peer.crab_task, seeds=3)


def fast_outages() -> Iterator[str]:
    model = _engine("real-outages")
    times = [[_timed(model, seed, cooloff)[0] for cooloff in COOLOFFS] for seed in range(1, 11)]
    policy, seed = _medians(times)
    yield f"one more policy {policy:.3f} s, one more seed {seed:.3f} s"


def fast_million() -> Iterator[str]:
    """With the draws of earlier seeds kept. A queue on the link makes it take every turn."""
    for slots in (130, 8):
        stream = '{ rate = "40/h", count = 1000000, destination = "B" }'
        fts = f"{{ failure_rate = 0.05, slots_per_link = {slots} }}"
        Path("million.toml").write_text(f"transfers = [{stream}]\ngrid.fts = {fts}\n")
        plan = "--vary", "retry.transfer.cooloff=1h,2h", "--seeds", 2, "--engine", "fast"
        usage = measure(*GRIDFLEET, "sweep", "million.toml", *plan, "--jobs", 1)
        yield f"four runs of a million transfers on {slots} slots {usage}"


def _side_by_side(scenario: str | Path, peer: Model, seeds: int) -> Iterator[str]:
    model, ours, theirs, values = _engine(scenario), [], [], {}
    for seed in range(1, seeds + 1):
        ours.append([])
        for cooloff in COOLOFFS:
            seconds, values["SimPy"] = _timed(peer, seed, cooloff)
            theirs.append(seconds)
            seconds, values["gridfleet"] = _timed(model, seed, cooloff)
            ours[-1].append(seconds)
    simpy, (policy, seed) = statistics.median(theirs), _medians(ours)
    yield f"SimPy {simpy:.3f} s"
    yield f"one more policy {policy:.3f} s: {simpy / policy:.1f} times SimPy's speed"
    yield f"one more seed {seed:.3f} s: {simpy / seed:.1f} times SimPy's speed"
    for name, found in values.items():
        yield f"{name}'s last run: {', '.join(f'{key} {found[key]:.5g}' for key in METRICS)}"


def _engine(scenario: str | Path) -> Model:
    changes = {cooloff: [("retry.transfer.cooloff", f"{cooloff}s")] for cooloff in COOLOFFS}
    packed = {key: pickle.dumps(load_scenario(scenario, each)) for key, each in changes.items()}
    return partial(_run, packed)


def _run(packed: dict[int, bytes], seed: int, cooloff: int) -> dict:
    result = run_one(RunSpec({}, pickle.loads(packed[cooloff]), seed, METRICS, Engine.FAST))
    assert not result.error, result.error
    return result.metrics


def _timed(model: Model, seed: int, cooloff: int) -> tuple[float, dict]:
    """What exists is frozen, so that neither side pays for looking through the other's objects."""
    gc.freeze()
    began = time.process_time()
    values = model(seed, cooloff)
    gc.collect()
    return time.process_time() - began, values


def _medians(by_seed: list[list[float]]) -> tuple[float, float]:
    """Of the runs on a known seed, and of the first runs on each."""
    later = [seconds for _, *others in by_seed for seconds in others]
    return statistics.median(later), statistics.median(first for first, *_ in by_seed)
