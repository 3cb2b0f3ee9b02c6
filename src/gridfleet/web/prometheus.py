"""Metrics for Prometheus. All come from the database, so counters survive any restart."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from fastapi import APIRouter, Response
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    InfoMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from gridfleet.analysis import health
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.states import MACHINES, STATES
from gridfleet.common.units import SECOND
from gridfleet.run.database import open_run
from gridfleet.web.database import Database

_transitions = health.TransitionCounter()

router = APIRouter(tags=["Prometheus"])


@router.get("/metrics", response_class=Response)
def metrics(database: Database) -> Response:
    """Entities per state, transitions, and each daemon's cycles, errors and lag."""
    with open_run(database) as run_db, run_db.read_transaction():
        text = generate_latest(_Scrape(run_db, _transitions.count(run_db.db, run_db.run_id)))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True)
class _Scrape(Collector):
    run_db: RunDatabase
    moves: health.TransitionCounts

    def collect(self) -> Iterator[Metric]:
        set_aside = health.set_aside_rows(self.run_db.db)
        yield from _run(self.run_db)
        yield from _work(self.moves, Counter(entity for entity, _ in set_aside))
        yield from _daemons(self.run_db.db, Counter(daemon for _, daemon in set_aside))


def _run(run_db: RunDatabase) -> Iterator[Metric]:
    clock_state = run_db.clock_state
    about = {"run": run_db.run_id, "scenario": run_db.meta("name"), "seed": run_db.meta("seed")}
    yield InfoMetricFamily("gridfleet_run", "The run. `run` is that of its MQTT topics.", about)
    yield GaugeMetricFamily("gridfleet_simulated_seconds", "Its clock.", clock_state.now() / SECOND)
    yield GaugeMetricFamily(
        "gridfleet_speed",
        "Simulated seconds per wall second, or 0 unless a live clock is running.",
        clock_state.speed if clock_state.running else 0,
    )


def _work(moves: health.TransitionCounts, set_aside: Counter[str]) -> Iterator[Metric]:
    """Every legal series is there from the start, as `rate` misses the first step of a new one."""
    transitions = CounterMetricFamily(
        "gridfleet_transitions",
        "Rows of history. `from_state` is empty for a creation.",
        labels=["entity", "from_state", "to_state"],
    )
    present: Counter[int | None] = Counter()
    for (source, target), count in moves.items():
        present[source] -= count
        present[target] += count
    legal: list[tuple[int | None, int]] = [(None, state) for state in STATES]
    legal += [(old, new) for old in STATES.values() for new in old.machine.targets(old)]
    for source, target in dict.fromkeys([*legal, *moves]):
        left, entered = "" if source is None else STATES[source].label, STATES[target]
        transitions.add_metric([entered.machine.entity, left, entered.label], moves[source, target])
    entities = GaugeMetricFamily(
        "gridfleet_entities", "Entities in each state.", labels=["entity", "state"]
    )
    for state in STATES.values():
        entities.add_metric([state.machine.entity, state.label], present[state])
    aside = GaugeMetricFamily(
        "gridfleet_set_aside", "Entities that a daemon could not handle.", labels=["entity"]
    )
    for entity in MACHINES:
        aside.add_metric([entity], set_aside[entity])
    yield from (entities, transitions, aside)


def _daemons(db: sqlite3.Connection, set_aside: Counter[str]) -> Iterator[Metric]:
    def gauge(name: str, about: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"gridfleet_daemon_{name}", about, labels=["daemon"])

    def counter(name: str, about: str) -> CounterMetricFamily:
        return CounterMetricFamily(f"gridfleet_daemon_{name}", about, labels=["daemon"])

    up = gauge("up", "1 while it sends heartbeats.")
    lag = gauge("lag_seconds", "The most simulated time from due to done, in its latest cycles.")
    late = counter("late_cycles", "Cycles that ended over an interval, and a minute, late.")
    errors = counter("errors", "Cycles that failed and were tried again, and rows set aside.")
    restarts = counter("restarts", "Times that it died and was started again.")
    cycles = SummaryMetricFamily(
        "gridfleet_daemon_cycle_seconds", "The wall time of its cycles.", labels=["daemon"]
    )
    components = health.components(db)
    for name, component in components.items():
        restarts.add_metric([name], component.restarts)
        if component.beat is not None:  # a soak's daemons, the broker and the web server send none
            up.add_metric([name], component.beating)
            lag.add_metric([name], component.lag / SECOND)
            late.add_metric([name], component.late)
            cycles.add_metric([name], component.cycles, component.busy)
    failed = {name: component.errors for name, component in components.items()}
    for name in failed.keys() | set_aside.keys():
        errors.add_metric([name], failed.get(name, 0) + set_aside[name])
    yield from (up, cycles, lag, late, errors, restarts)
