"""How each member of a live fleet is doing."""

from typing import NamedTuple

from gridfleet.analysis import health
from gridfleet.analysis.record import Record
from gridfleet.common.clock import Mode
from gridfleet.daemons.registry import DAEMONS, SERVICES


class Member(NamedTuple):
    name: str
    tone: str
    note: str


def roll_call(record: Record) -> list[Member]:
    """Of a live run. A soak's daemons are tasks of one process, and have no heartbeats."""
    if record.dial.mode == Mode.SOAK:
        return []
    known = health.members(record.db)
    names = dict.fromkeys([*DAEMONS, *SERVICES, *known])
    return [Member(name, *_condition(known.get(name))) for name in names]


def _condition(member: health.Health | None) -> tuple[str, str]:
    if member is None or member.beat is None:
        return "idle", "not started"
    if not member.beating:
        return "bad", "silent"
    troubles = {"restarts": member.restarts, "errors": member.errors, "late": member.late}
    if notes := [f"{what} {count:,}" for what, count in troubles.items() if count]:
        return "warn", ", ".join(notes)
    return "good", f"cycles {member.cycles:,}"
