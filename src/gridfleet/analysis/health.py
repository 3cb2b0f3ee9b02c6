"""How a fleet is doing right now: counts, cooloffs, and its members' heartbeats."""

import sqlite3
import time
from collections import Counter
from typing import NamedTuple

from gridfleet.common.live_timer import HEARTBEAT
from gridfleet.common.states import MACHINES, STATES, State
from gridfleet.common.units import NEVER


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
        return self.beat is not None and time.time() - self.beat < 3 * HEARTBEAT

    def idle_since(self, changes: int) -> bool:
        """It has looked at everything up to this change, and has nothing due."""
        return self.seen == changes and self.due is not None and self.due >= NEVER


class CooloffCount(NamedTuple):
    state: State
    rows: int
    next_due: int


def components(db: sqlite3.Connection) -> dict[str, ComponentHealth]:
    return {row["name"]: ComponentHealth(*row) for row in db.execute("SELECT * FROM component")}


def state_counts(db: sqlite3.Connection, entity: str) -> Counter[State]:
    rows = db.execute(f"SELECT state, count(*) FROM {entity} GROUP BY state ORDER BY state")
    return Counter({STATES[state]: count for state, count in rows})


def cooloff_counts(db: sqlite3.Connection) -> list[CooloffCount]:
    found = []
    for machine in MACHINES.values():
        if state := machine.cooloff:
            query = f"SELECT count(*), min(due) FROM {machine.entity} WHERE state = ? AND due > ?"
            count, due = db.execute(query, [state, -NEVER]).fetchone()
            if count:
                found.append(CooloffCount(state, count, due))
    return found
