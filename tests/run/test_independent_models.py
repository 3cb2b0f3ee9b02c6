"""A soak agrees with models that share no logic with it: a SimPy peer, and queueing theory."""

import heapq
import math
import runpy
import sqlite3
import statistics
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path
from statistics import mean, quantiles, stdev

import pytest
from support import ROOT, soak
from support.job_runs import one_job, peak, site, soak_jobs

BENCHMARKS = ROOT / "benchmarks"
PEER = runpy.run_path(str(BENCHMARKS / "peer.py"))

JOBS, SLOTS, LINK_SLOTS = 500, 15, 1
"""Small enough that jobs wait in CRS and in Condor, and files wait for their link."""
SEEDS = 12
T = 4.44
"""Student's, for 11 degrees of freedom and a two-sided chance of 1 in 1,000."""


def peer(seed):
    path = Path(f"peer-{seed}.db")
    summary = PEER["simulate"](path, JOBS, seed, SLOTS, LINK_SLOTS)
    with closing(sqlite3.connect(path)) as db:
        history = db.execute("SELECT * FROM history").fetchall()
    assert summary["transitions"] == len(history)
    return history


def figures(history):
    """Shares, and the percentiles of the minutes from creation to a state."""
    created, reached = {}, defaultdict(list)
    for time, entity, id_, _, _, state, _, _ in history:
        reached[entity, state].append((time - created.setdefault((entity, id_), time)) / 60)
    totals = Counter(entity for entity, _ in created)
    shares = {"rows per job": len(history) / totals["job"], "jobs per node": totals["job"] / JOBS}
    for entity, state in (("job", "ERROR"), ("transfer", "RETRY"), ("node", "COOLOFF")):
        shares[entity, state] = len(reached[entity, state]) / totals[entity]
    latencies = {}
    for step in (
        *(("job", "SUBMITTED"), ("job", "IMPORTING"), ("job", "DONE"), ("node", "DONE")),
        *(("transfer", "DONE"), ("publication", "PUBLISHED")),
    ):
        percentiles = quantiles(reached[step], n=100)
        latencies |= {(*step, p): percentiles[p - 1] for p in (25, 50, 75, 95)}
    return shares, latencies


def timings(history):
    """What polls and cooloffs alone decide: when each kind of row is written, and some waits."""
    last, seen = {}, defaultdict(set)
    for time, entity, id_, attempt, before, after, actor, reason in history:
        seen[entity, before, after, actor, reason].add(time % 600)
        if before in ("IMPORTING", "EXPORTING", "COOLOFF", "RETRY"):
            seen[entity, before, attempt].add(time - last[entity, id_])
        last[entity, id_] = time
    return seen


def alike(value, values, grain=0):
    """Whether it could be one more draw."""
    return abs(value - mean(values)) <= T * stdev(values) * math.sqrt(1 + 1 / SEEDS) + grain


@pytest.mark.campaign
async def test_gridfleet_agrees_with_the_peer_within_sampling_error():
    sizes = {"tasks.1.jobs": JOBS, "sites.1.slots": SLOTS, "grid.fts.slots_per_link": LINK_SLOTS}
    ours = (await soak(BENCHMARKS / "crab-task.toml", sizes)).history
    theirs = [peer(seed) for seed in range(SEEDS)]

    our_timings, their_timings = timings(ours), list(map(timings, theirs))
    usual = set.intersection(*map(set, their_timings))
    assert len(usual) > 40
    assert usual <= set(our_timings) <= set().union(*their_timings)
    for kind in usual:
        assert our_timings[kind] <= set().union(*(run[kind] for run in their_timings)), kind

    shares, latencies = figures(ours)
    their_shares, their_latencies = zip(*map(figures, theirs), strict=True)
    for name, value in shares.items():
        assert alike(value, [run[name] for run in their_shares]), name
    for name, value in latencies.items():
        assert alike(value, [run[name] for run in their_latencies], grain=1), name


NO_OVERHEAD = {"grid.wrapper.import_time": "0s", "grid.wrapper.export_time": "0s"}


EXPONENTIAL = {"exponential": {"mean": "1h"}}


def erlang_c_wait(servers, arrival_rate, service_time):
    load = arrival_rate * service_time
    queued = load**servers / math.factorial(servers) * servers / (servers - load)
    served = sum(load**n / math.factorial(n) for n in range(servers))
    return queued / (queued + served) * service_time / (servers - load)


@pytest.mark.campaign
async def test_the_mean_wait_of_an_mmc_pool_is_erlang_c():
    count, batches = 4000, 20
    stream = one_job(
        state="SUBMITTED", count=count, rate="2/h", arrivals="poisson", runtime=EXPONENTIAL,
        local=True, inputs=0, outputs=0,
    )  # fmt: skip
    rarely = {f"daemons.{name}.interval": "30d" for name in ("submitd", "job_wrapper", "post_job")}
    run = await soak_jobs(stream | site(3), NO_OVERHEAD | rarely, polled=False)
    waits = [w for (w,) in run.sql("SELECT (started - queued) / 3.6e6 FROM condor_run ORDER BY id")]
    # Successive waits are correlated, so the error comes from the means of long batches.
    size = count // batches
    means = [statistics.mean(waits[i : i + size]) for i in range(0, count, size)]
    error = statistics.stdev(means) / math.sqrt(batches)
    expected = erlang_c_wait(3, 2, 1)
    assert expected == pytest.approx(4 / 9)
    assert error < expected / 5
    assert statistics.mean(waits) == pytest.approx(expected, abs=3 * error)


async def test_with_no_polling_delay_every_wait_is_that_of_a_first_come_queue():
    stream = one_job(count=80, rate="3/h", arrivals="poisson", runtime=EXPONENTIAL)
    at_once = {f"daemons.{name}.interval": "0s" for name in ("submitd", "job_wrapper")}
    run = await soak_jobs(stream | site(3), NO_OVERHEAD | at_once, polled=False)
    free = [0, 0, 0]
    for number in range(1, 81):
        times = {row.to_state: row.time for row in run.rows("job", f"j/{number}")}
        assert times["IMPORTING"] == max(times["CREATED"], heapq.heappop(free))
        heapq.heappush(free, times["DONE"])
    assert peak(run) == 3
