"""A hash of a run's history, whatever its row ids, and whatever its order within an instant."""

import json
import sqlite3
from array import array
from hashlib import blake2b

from gridfleet.analysis import history
from gridfleet.common.states import MACHINES, STATES, StateMachine

_PRIME = 2**128 - 159

_MOVES = """
    SELECT subjects, target, source, time, attempt, actor.name, reason
    FROM move LEFT JOIN actor ON actor.id = move.actor
"""
_NAMED_AFTER = {"report": "job", "publication": "transfer"}


def digest(db: sqlite3.Connection) -> str:
    """The sum, over all transitions, of the hash of the move times the hash of its subject's name.

    A sum has no order, and does not depend on which rows moved together. So a batch costs one hash.
    """
    cursor = db.cursor()
    cursor.row_factory = None
    size = history.length(db)
    names = {e: _names(cursor, MACHINES[e], size) for e in MACHINES if e not in _NAMED_AFTER}
    names |= {entity: names[other] for entity, other in _NAMED_AFTER.items()}
    by_state = {code: names[state.machine.entity] for code, state in STATES.items()}
    total = 0
    for subjects, *move in cursor.execute(_MOVES):
        hashes = by_state.get(move[0], ())
        known = len(hashes)  # a damaged database may have a history of rows that it lacks
        theirs = sum([hashes[id_] for id_ in json.loads(subjects) if 0 <= id_ < known])
        total += _hash(ascii(move), 16) * theirs
    return f"{total % _PRIME:032x}"


def _names(cursor: sqlite3.Cursor, machine: StateMachine, most: int) -> "array[int]":
    """By id, the hash of each row's name."""
    rows = f"FROM ({history.named(machine)}) WHERE id BETWEEN 0 AND {most}"
    ((highest,),) = cursor.execute(f"SELECT coalesce(max(id), 0) {rows}")
    hashes = array("Q", bytes(8 * (highest + 1)))
    for id_, name in cursor.execute(f"SELECT id, public_id {rows}"):
        hashes[id_] = _hash(name, 8)
    return hashes


def _hash(text: str, size: int) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=size).digest())
