"""Metrics for Prometheus. All come from the database, so counters survive any restart."""

import sqlite3
import threading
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

Moves = Counter[tuple[int | None, int]]
"""History rows, by the state left (None for a creation) and the state entered."""

_MOVES_AFTER = "SELECT source, target, sum(count) FROM move WHERE id > ? GROUP BY target, source"
_MOVE = "SELECT id, time, count, target FROM move"
_SET_ASIDE = " UNION ALL ".join(
    f"""SELECT '{entity}', actor.name FROM {entity} x CROSS JOIN actor ON actor.id = x.actor
        WHERE error IS NOT NULL"""
    for entity in MACHINES
)


class _Tally:
    """History only grows, so a scrape counts just the rows that came after the one before."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._moves: Moves = Counter()
        self._run = ""
        self._last: tuple[int, ...] = (0,)

    def of(self, run_db: RunDatabase) -> Moves:
        """Begins the snapshot that the rest of the scrape reads."""
        db = run_db.db
        with self._lock:
            db.execute("BEGIN")
            counted = db.execute(f"{_MOVE} WHERE id = ?", self._last[:1]).fetchone()
            same = (run_db.run_id, tuple(counted or ())) == (self._run, self._last)
            moves, after = (self._moves.copy(), self._last[0]) if same else (Counter(), 0)
            for source, target, count in db.execute(_MOVES_AFTER, [after]):
                moves[source, target] += count
            last = db.execute(f"{_MOVE} ORDER BY id DESC LIMIT 1").fetchone()
            self._moves, self._run, self._last = moves, run_db.run_id, tuple(last or (0,))
            return moves


_tally = _Tally()

router = APIRouter(tags=["Prometheus"])


@router.get("/metrics", response_class=Response)
def metrics(database: Database) -> Response:
    """Entities per state, transitions, and each daemon's cycles, errors and lag."""
    with open_run(database) as run_db:
        text = generate_latest(_Scrape(run_db, _tally.of(run_db)))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True)
class _Scrape(Collector):
    run_db: RunDatabase
    moves: Moves

    def collect(self) -> Iterator[Metric]:
        set_aside = self.run_db.db.execute(_SET_ASIDE).fetchall()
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


def _work(moves: Moves, set_aside: Counter[str]) -> Iterator[Metric]:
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
    members = health.components(db)
    for name, component in members.items():
        restarts.add_metric([name], component.restarts)
        if component.beat is not None:  # a soak's daemons, the broker and the web server send none
            up.add_metric([name], component.beating)
            lag.add_metric([name], component.lag / SECOND)
            late.add_metric([name], component.late)
            cycles.add_metric([name], component.cycles, component.busy)
    failed = {name: component.errors for name, component in members.items()}
    for name in failed.keys() | set_aside.keys():
        errors.add_metric([name], failed.get(name, 0) + set_aside[name])
    yield from (up, cycles, lag, late, errors, restarts)
