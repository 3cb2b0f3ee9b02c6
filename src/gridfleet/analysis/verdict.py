"""A run's verdict: how it ended, and which invariants held. Every reader asks `verdict`."""

import json
import sqlite3
from enum import StrEnum
from typing import Any, NamedTuple

from gridfleet.analysis import invariants
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.states import MACHINES

BACKGROUND_WORK = {
    "stream": "stream WHERE due IS NOT NULL",
    "action": "action WHERE due IS NOT NULL",
    "withdrawal": "withdrawal",
    "message": "diracx_inbox",
    "outgoing": "diracx_outbox WHERE NOT sent",
    "copy": "dropbox_input WHERE reported = 1",
}
"""What keeps a run going besides its entities: future work and actions, job runs to be removed
from Condor, status reports on their way in or out, and timed-out copies that FTS still runs."""

VERSION = "json_array((SELECT coalesce(max(id), 0) FROM move), (SELECT changes FROM clock))"
"""Changes whenever the run does. A recorded end holds only for the version that it names."""
_NOTED_END = f"""
    SELECT value FROM meta WHERE name = 'end' AND json_extract(value, '$.version') = {VERSION}
"""

_ANY_WORK_LEFT = "SELECT " + " OR ".join(
    f"EXISTS (SELECT 1 FROM {rows})"
    for rows in (
        *(f"{entity} WHERE due IS NOT NULL" for entity, each in MACHINES.items() if each.live),
        *(f"{entity} WHERE error IS NOT NULL" for entity in MACHINES),
        *BACKGROUND_WORK.values(),
    )
)


class End(StrEnum):
    FINISHED = "finished"
    STUCK = "stuck"
    LIMIT = "limit"
    """`until`, `--wall-limit` or the ten-year horizon."""
    STOPPED = "stopped"
    RUNNING = "running"


class Tone(StrEnum):
    """Which colour a statement gets, in the terminal and on pages."""

    GOOD = "good"
    BAD = "bad"
    WARN = "warn"
    BUSY = "busy"
    IDLE = "idle"


class Verdict(NamedTuple):
    end: End
    invariants: list[str]
    """Those that were checked."""
    violations: list[dict[str, Any]]
    failed_fast: bool


def finished(db: sqlite3.Connection) -> bool:
    """Nothing more arrives, and everything is terminal or needs an operator."""
    return not db.execute(_ANY_WORK_LEFT).fetchone()[0]


def end_of(run_db: RunDatabase) -> End:
    if finished(run_db.db):
        return End.FINISHED
    if run_db.clock_state.owned:
        return End.RUNNING
    noted = End(_noted(run_db.db)["end"])
    return End.STOPPED if noted is End.FINISHED else noted


def verdict(run_db: RunDatabase) -> Verdict:
    """Call it within a transaction, since a live fleet keeps writing."""
    end, stopped_at = end_of(run_db), _noted(run_db.db)["violations"]
    at_rest = end in (End.FINISHED, End.STUCK)
    found = [each.as_dict() for each in invariants.verify(run_db, at_rest=at_rest)]
    # A violation that stopped the run may have cleared while the fleet was stopping.
    return Verdict(
        end, list(invariants.invariants(at_rest=at_rest)), found or stopped_at, bool(stopped_at)
    )


def _noted(db: sqlite3.Connection) -> dict[str, Any]:
    row = db.execute(_NOTED_END).fetchone()
    return json.loads(row[0]) if row else {"end": End.STOPPED, "violations": []}
