"""Counts over time: rows in each state, and slots in use. Times are simulated milliseconds."""

import sqlite3
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

from gridfleet.common.states import STATES, State, StateMachine, among
from gridfleet.common.units import DAY, parse_duration

K = TypeVar("K", bound=Hashable)

INTERVALS = 180
"""The most in a series, so that each is a few pixels wide."""

ROUND_TIMES = [
    parse_duration(text)
    for text in "1s 2s 5s 10s 30s 1m 2m 5m 10m 15m 30m 1h 2h 3h 6h 12h 1d 2d 5d 10d 30d".split()  # noqa: SIM905
]

_STATE_CHANGES = """
    SELECT time, target, count FROM move WHERE target IN {0} AND time <= :end
    UNION ALL
    SELECT time, source, -count FROM move WHERE source IN {0} AND time <= :end
    ORDER BY 1, 2, 3
"""
_SLOT_CHANGES = """
    SELECT max(started, 0), site, count(*) FROM condor_run WHERE started <= :end GROUP BY 1, 2
    UNION ALL
    SELECT max(ends, 0), site, -count(*) FROM condor_run
    WHERE started IS NOT NULL AND ends <= :end GROUP BY 1, 2
    ORDER BY 1, 2, 3
"""


class TimeSeries(NamedTuple, Generic[K]):
    """Counts over intervals of length `step`, of which the last may be shorter."""

    step: int
    times: list[int]
    """The edges of the intervals."""
    counts: dict[K, list[int]]
    """At each edge."""
    means: dict[K, list[float]]
    """Over each interval, weighted by time. A count at an edge may be in step with arrivals."""
    peaks: list[int]
    """The highest sum over all keys that lasted any time in each interval."""


def round_step(span: float, parts: int) -> int:
    """The shortest round time of which `parts` steps cover the span."""
    years = -(-int(span) // (parts * 365 * DAY)) * 365 * DAY
    return next((step for step in ROUND_TIMES if step * parts >= span), years)


def active_until(db: sqlite3.Connection, machine: StateMachine, now: int) -> int:
    """The time of an entity's last move, or now if some of it is still under way.

    The arrival of work in its final state is no move.
    """
    query = f"""
        SELECT max(iif(state IN {among(machine.live)}, ?, since)) FROM {machine.entity}
        WHERE state IN {among(machine.live)}
           OR actor IS NOT (SELECT id FROM actor WHERE name = 'arrivals')
    """
    return int(db.execute(query, [now]).fetchone()[0] or 0)


def states(db: sqlite3.Connection, wanted: Iterable[State], end: int) -> TimeSeries[State]:
    rows = db.execute(_STATE_CHANGES.format(among(wanted)), {"end": end})
    return add_up(((time, STATES[state], change) for time, state, change in rows), end)


def slots(db: sqlite3.Connection, now: int) -> TimeSeries[str]:
    """By site, until the last run ended."""
    query = "SELECT max(min(ends, ?)) FROM condor_run WHERE started IS NOT NULL"
    end = db.execute(query, [now]).fetchone()[0] or 0
    return add_up(db.execute(_SLOT_CHANGES, {"end": end}), end)


def slot_time_by_site(db: sqlite3.Connection, now: int) -> list[tuple[str, int, float]]:
    """Each site, its number of job runs, and the time that they held slots. The busiest first."""
    query = """
        SELECT site, count(*), total(min(ends, :now) - max(started, 0)) FROM condor_run
        WHERE started <= :now GROUP BY site ORDER BY 3 DESC, site
    """
    return db.execute(query, {"now": now}).fetchall()


def strikes(db: sqlite3.Connection) -> list[tuple[str, str, int, int | None]]:
    """When faults struck daemons: the fault's name, the daemon, the start and the end."""
    return db.execute("SELECT fault, daemon, at, until FROM strike ORDER BY id").fetchall()


def add_up(changes: Iterable[tuple[int, K, int]], end: int) -> TimeSeries[K]:
    """Each change is a time from 0 to `end`, a key and a difference. They come in order of time."""
    step = round_step(end, INTERVALS)
    times = [*range(0, end, step), end]
    # By the edge at or after a change: the differences, and each times how long before the edge.
    gains: defaultdict[K, list[int]] = defaultdict(lambda: [0] * len(times))
    areas: defaultdict[K, list[int]] = defaultdict(lambda: [0] * len(times))
    peaks, total, since = [0] * (len(times) - 1), 0, 0

    def hold_until(time: int) -> None:
        for interval in range(since // step, -(-time // step)) if time > since else ():
            peaks[interval] = max(peaks[interval], total)

    for time, key, change in changes:
        hold_until(time)
        total, since, edge = total + change, time, -(-time // step)
        gains[key][edge] += change
        areas[key][edge] += change * (times[edge] - time)
    hold_until(end)
    counts = {key: list(accumulate(each)) for key, each in gains.items()}
    lengths = [later - earlier for earlier, later in pairwise(times)]
    means = {
        key: [each[n] + areas[key][n + 1] / length for n, length in enumerate(lengths)]
        for key, each in counts.items()
    }
    return TimeSeries(step, times, counts, means, peaks)
