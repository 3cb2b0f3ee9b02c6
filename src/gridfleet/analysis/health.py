"""How a fleet is doing right now: counts, cooloffs, and its components' heartbeats."""

import sqlite3
import threading
import time
from collections import Counter
from typing import NamedTuple

from gridfleet.common.live_timer import HEARTBEAT
from gridfleet.common.states import MACHINES, State
from gridfleet.common.units import NEVER

SILENT_AFTER = 3 * HEARTBEAT
"""Wall seconds without a heartbeat."""

TransitionCounts = Counter[tuple[int | None, int]]
"""History rows, by the state left (None for a creation) and the state entered."""

_MOVES_AFTER = "SELECT source, target, sum(count) FROM move WHERE id > ? GROUP BY target, source"
_MOVE = "SELECT id, time, count, target FROM move"


class ComponentHealth(NamedTuple):
    name: str
    pid: int | None
    beat: float | None
    due: int | None
    seen: int | None
    cycles: int
    late: int
    lag: int
    restarts: int
    busy: float = 0
    """Wall seconds that its cycles took."""
    errors: int = 0

    @property
    def beating(self) -> bool:
        return self.beat is not None and time.time() - self.beat < SILENT_AFTER

    def idle_since(self, changes: int) -> bool:
        """Whether it has looked at everything up to this change, and has nothing due."""
        return self.seen == changes and self.due is not None and self.due >= NEVER


class CooloffCount(NamedTuple):
    state: State
    rows: int
    next_due: int


def components(db: sqlite3.Connection) -> dict[str, ComponentHealth]:
    return {row["name"]: ComponentHealth(*row) for row in db.execute("SELECT * FROM component")}


def state_counts(db: sqlite3.Connection, entity: str) -> Counter[State]:
    counts = dict(map(tuple, db.execute(f"SELECT state, count(*) FROM {entity} GROUP BY state")))
    return Counter({state: counts[state] for state in MACHINES[entity].states if state in counts})


def cooloff_counts(db: sqlite3.Connection) -> list[CooloffCount]:
    found = []
    for machine in MACHINES.values():
        if state := machine.cooloff:
            query = f"SELECT count(*), min(due) FROM {machine.entity} WHERE state = ? AND due > ?"
            count, due = db.execute(query, [state, -NEVER]).fetchone()
            if count:
                found.append(CooloffCount(state, count, due))
    return found


def set_aside_rows(db: sqlite3.Connection) -> list[tuple[str, str]]:
    """The entity and the daemon of each row that a daemon could not handle."""
    query = " UNION ALL ".join(
        f"""SELECT '{entity}', actor.name FROM {entity} x CROSS JOIN actor ON actor.id = x.actor
            WHERE error IS NOT NULL"""
        for entity in MACHINES
    )
    return db.execute(query).fetchall()


class TransitionCounter:
    """History only grows, so each count reads just the rows that came since the one before."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: TransitionCounts = Counter()
        self._run_id = ""
        self._last: tuple[int, ...] = (0,)

    def count(self, db: sqlite3.Connection, run_id: str) -> TransitionCounts:
        """Call it within a read transaction. Another run's history is counted from the start."""
        with self._lock:
            counted = db.execute(f"{_MOVE} WHERE id = ?", self._last[:1]).fetchone()
            same = (run_id, tuple(counted or ())) == (self._run_id, self._last)
            counts, after = (self._counts.copy(), self._last[0]) if same else (Counter(), 0)
            for source, target, count in db.execute(_MOVES_AFTER, [after]):
                counts[source, target] += count
            last = db.execute(f"{_MOVE} ORDER BY id DESC LIMIT 1").fetchone()
            self._counts, self._run_id, self._last = counts, run_id, tuple(last or (0,))
            return counts
