"""Counts over time: rows in each state, and slots in use. Times are simulated milliseconds."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

from gridfleet.common.states import STATES, State, StateMachine, among
from gridfleet.common.units import DAY, parse_duration

K = TypeVar("K", bound=Hashable)

SAMPLES = 1000
"""The most points in a series."""

ROUND_TIMES = [
    parse_duration(text)
    for text in "1s 2s 5s 10s 30s 1m 2m 5m 10m 15m 30m 1h 2h 3h 6h 12h 1d 2d 5d 10d 30d".split()  # noqa: SIM905
]

# A move counts from the first instant at or after it.
_MOVES = """
    SELECT (time + :step - 1) / :step, source, target, sum(count) FROM move
    WHERE target IN {} GROUP BY 1, 2, 3
"""
_SLOTS = """
    SELECT (max(started, 0) + :step - 1) / :step, site, count(*) FROM condor_run
    WHERE started <= :now GROUP BY 1, 2
    UNION ALL
    SELECT (max(ends, 0) + :step - 1) / :step, site, -count(*) FROM condor_run
    WHERE started IS NOT NULL AND ends <= :now GROUP BY 1, 2
"""


class TimeSeries(NamedTuple, Generic[K]):
    """Exact counts at instants that are `step` apart. The last instant may come sooner."""

    step: int
    times: list[int]
    counts: dict[K, list[int]]


def round_step(span: float, parts: int) -> int:
    """The shortest round time of which `parts` steps cover the span."""
    years = -(-int(span) // (parts * 365 * DAY)) * 365 * DAY
    return next((step for step in ROUND_TIMES if step * parts >= span), years)


def active_until(db: sqlite3.Connection, machine: StateMachine, now: int) -> int:
    """The time of an entity's last move, or now if some of it is still under way."""
    query = f"""
        SELECT max(iif(state IN {among(machine.live)}
                       OR actor = (SELECT id FROM actor WHERE name = 'arrivals'), ?, since))
        FROM {machine.entity}
    """  # what has not moved since it arrived may bear an earlier time than its arrival
    return int(db.execute(query, [now]).fetchone()[0] or 0)


def states(db: sqlite3.Connection, machine: StateMachine, end: int) -> TimeSeries[State]:
    """`end` is no earlier than the last move."""
    step = round_step(end, SAMPLES)
    query, changes = _MOVES.format(among(machine.states)), []
    for sample, source, target, count in db.execute(query, {"step": step}):
        changes.append((sample, STATES[target], count))
        if source is not None:
            changes.append((sample, STATES[source], -count))
    return _add_up(changes, step, end)


def slots(db: sqlite3.Connection, now: int) -> TimeSeries[str]:
    """By site, until the last run ended."""
    query = "SELECT max(min(ends, ?)) FROM condor_run WHERE started IS NOT NULL"
    end = db.execute(query, [now]).fetchone()[0] or 0
    step = round_step(end, SAMPLES)
    return _add_up(db.execute(_SLOTS, {"step": step, "now": now}), step, end)


def slot_time_by_site(db: sqlite3.Connection, now: int) -> list[tuple[str, int, float]]:
    """Each site, its number of job runs, and the time that they held slots. The busiest first."""
    query = """
        SELECT site, count(*), total(min(ends, :now) - max(started, 0)) FROM condor_run
        WHERE started <= :now GROUP BY site ORDER BY 3 DESC, site
    """
    return db.execute(query, {"now": now}).fetchall()


def first_strikes(db: sqlite3.Connection, most: int) -> list[tuple[str, int, int | None]]:
    """When faults struck daemons: the fault's name, the start and the end."""
    return db.execute("SELECT fault, at, until FROM strike ORDER BY id LIMIT ?", [most]).fetchall()


def _add_up(changes: Iterable[tuple[int, K, int]], step: int, end: int) -> TimeSeries[K]:
    times = [*range(0, end, step), end]
    by_key: defaultdict[K, Counter[int]] = defaultdict(Counter)
    for sample, key, change in changes:
        by_key[key][sample] += change
    counts = {
        key: list(accumulate(each[sample] for sample in range(len(times))))
        for key, each in by_key.items()
    }
    return TimeSeries(step, times, {key: curve for key, curve in counts.items() if any(curve)})
