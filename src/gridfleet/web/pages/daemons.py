"""How each member of a live fleet is doing."""

from typing import NamedTuple

from gridfleet.analysis import health
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.clock import Mode
from gridfleet.daemons import DAEMONS, SERVICES


class Member(NamedTuple):
    name: str
    tone: str
    note: str


def roll_call(run_db: RunDatabase) -> list[Member]:
    """Of a live run. A soak's daemons are tasks of one process, and have no heartbeats."""
    if run_db.clock_state.mode == Mode.SOAK:
        return []
    known = health.components(run_db.db)
    names = dict.fromkeys([*DAEMONS, *SERVICES, *known])
    return [Member(name, *_condition(known.get(name))) for name in names]


def _condition(component: health.ComponentHealth | None) -> tuple[str, str]:
    if component is None or component.beat is None:
        return "idle", "not started"
    if not component.beating:
        return "bad", "silent"
    troubles = {"restarts": component.restarts, "errors": component.errors, "late": component.late}
    if notes := [f"{what} {count:,}" for what, count in troubles.items() if count]:
        return "warn", ", ".join(notes)
    return "good", f"cycles {component.cycles:,}"
