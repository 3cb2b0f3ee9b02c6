"""Whether a run has finished."""

import sqlite3

from gridfleet.common.states import MACHINES

ERRANDS = {
    "stream": "stream WHERE due IS NOT NULL",
    "action": "action WHERE due IS NOT NULL",
    "withdrawal": "withdrawal",
    "message": "diracx_inbox",
    "outgoing": "diracx_outbox WHERE NOT sent",
    "copy": "dropbox_input WHERE reported = 1",
}
"""What keeps a run going though it is no entity: work and actions to come, runs to be taken out
of Condor, status reports on their way in or out, and copies that only FTS has not given up."""

NOTE_STUCK = "REPLACE INTO meta SELECT 'stuck', coalesce(max(id), 0) FROM move"
"""For whoever finds that nothing more can happen. It holds until history grows."""

_ANYTHING = "SELECT " + " OR ".join(
    f"EXISTS (SELECT 1 FROM {rows})"
    for rows in (
        *(f"{entity} WHERE due IS NOT NULL" for entity, each in MACHINES.items() if each.live),
        *(f"{entity} WHERE error IS NOT NULL" for entity in MACHINES),
        *ERRANDS.values(),
    )
)


def finished(db: sqlite3.Connection) -> bool:
    """Nothing more arrives, and everything is terminal or rests for a person."""
    return not db.execute(_ANYTHING).fetchone()[0]


def stuck(db: sqlite3.Connection) -> bool:
    query = """SELECT 1 FROM meta
               WHERE name = 'stuck' AND value = (SELECT coalesce(max(id), 0) FROM move)"""
    return bool(db.execute(query).fetchone())
