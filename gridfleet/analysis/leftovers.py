"""Whether a run has finished, and what is left if it has not."""

import sqlite3
from typing import NamedTuple

from gridfleet.analysis.history import named
from gridfleet.common.states import MACHINES, STATES

_WORK = [machine for machine in MACHINES.values() if machine.live]
_ERRANDS = {
    "streams of work still to arrive": "stream WHERE due IS NOT NULL",
    "actions still to be done": "action WHERE due IS NOT NULL",
    "runs still to be withdrawn from Condor": "withdrawal",
    "status reports on their way": "diracx_inbox",
    "cancelled or abandoned files that FTS has not ended": "dropbox_input WHERE reported = 1",
}
_ANYTHING = "SELECT " + " OR ".join(
    f"EXISTS (SELECT 1 FROM {rows})"
    for rows in (
        *(f"{machine.entity} WHERE due IS NOT NULL" for machine in _WORK),
        *(f"{entity} WHERE error IS NOT NULL" for entity in MACHINES),
        *_ERRANDS.values(),
    )
)


class Leftover(NamedTuple):
    what: str
    rows: int
    example: str | None


def finished(db: sqlite3.Connection) -> bool:
    """Nothing more arrives, and everything is terminal or rests for a person."""
    return not db.execute(_ANYTHING).fetchone()[0]


def leftovers(db: sqlite3.Connection) -> list[Leftover]:
    left = []
    for machine in MACHINES.values():
        rows = f"FROM ({named(machine)} WHERE x.{{}} IS NOT NULL)"
        if machine in _WORK:
            query = f"SELECT state, count(*), min(public_id) {rows.format('due')} GROUP BY state"
            for state, count, example in db.execute(query):
                left.append(Leftover(f"{machine.entity} {STATES[state].label}", count, example))
        query = f"SELECT error, count(*), min(public_id) {rows.format('error')} GROUP BY error"
        for error, count, example in db.execute(query):
            left.append(Leftover(f"{machine.entity} set aside ({error})", count, example))
    for what, rows in _ERRANDS.items():
        if count := db.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]:
            left.append(Leftover(what, count, None))
    return left
