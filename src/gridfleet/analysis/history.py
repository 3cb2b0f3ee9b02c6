"""Entities and their transitions, as users see them."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.states import STATES, StateMachine, among, machine_of
from gridfleet.common.units import NEVER, SECOND

_OWN_NAME = "x.name", ""
_NAMES = {
    "input_file": ("job.name || '/in' || x.number", "JOIN job ON job.id = x.job"),
    "output_file": ("job.name || '/out' || x.number", "JOIN job ON job.id = x.job"),
    "report": ("job.name", "JOIN job ON job.id = x.id"),
    "publication": ("transfer.name", "JOIN transfer ON transfer.id = x.id"),
}


class Transition(NamedTuple):
    """A row of the `history` view. `time` is in simulated seconds."""

    time: float
    entity: str
    id: str
    attempt: int
    from_state: str | None
    to_state: str
    actor: str
    reason: str | None


class Entity(NamedTuple):
    """An entity as it stands. Times are in simulated seconds."""

    entity: str
    id: str
    state: str
    attempt: int
    since: float
    due: float | None
    """When its daemon next has to look at it, if that depends on time alone."""
    reason: str | None
    error: str | None
    """Why it was set aside."""


def named(machine: StateMachine) -> str:
    """A query for an entity's rows, each with its public id as `public_id`. Add a WHERE on `x`."""
    name, join = _NAMES.get(machine.entity, _OWN_NAME)
    return f"SELECT x.*, {name} AS public_id FROM {machine.entity} x {join}"


def lookup(db: sqlite3.Connection, machine: StateMachine, id_: str) -> sqlite3.Row | None:
    """By its id. A job, and so its report, may also be given by its number."""
    row: sqlite3.Row | None = db.execute(f"{named(machine)} WHERE public_id = ?", [id_]).fetchone()
    if row is None and machine.entity in ("job", "report") and id_.isdecimal() and len(id_) < 18:
        row = db.execute(f"{named(machine)} WHERE x.id = ?", [int(id_)]).fetchone()
    return row


def find(db: sqlite3.Connection, machine: StateMachine, id_: str) -> sqlite3.Row:
    """As `lookup`, but there must be one."""
    if (row := lookup(db, machine, id_)) is None:
        known = [each["public_id"] for each in db.execute(f"{named(machine)} LIMIT 2000")]
        raise BadInput(f"no {machine.entity} {id_!r}; {suggest(id_, known)}")
    return row


def describe(row: sqlite3.Row) -> Entity:
    state, due = STATES[row["state"]], row["due"]
    return Entity(
        state.machine.entity,
        row["public_id"],
        state.label,
        row["attempt"],
        row["since"] / SECOND,
        None if due is None or due >= NEVER else due / SECOND,
        row["reason"],
        row["error"],
    )


def transitions(
    db: sqlite3.Connection, entity: str | None = None, id_: str | None = None, *, after: int = 0
) -> Iterator[Transition]:
    """History in order: all of it, an entity's, or one row's. `after` is an earlier `length`."""
    if id_ is not None and not entity:
        raise BadInput(f"say what kind of entity {id_!r} is")
    conditions = ["move > ?"]
    if entity:
        machine = machine_of(entity)
        conditions.append(f"code IN {among(machine.states)}")
        if id_ is not None:
            conditions.append(concerning([(machine, find(db, machine, id_)["id"])], "code"))
    query = f"""SELECT {", ".join(Transition._fields)} FROM numbered_history
                WHERE {" AND ".join(conditions)} ORDER BY move"""
    return map(Transition._make, db.execute(query, [after]))


def concerning(rows: Iterable[tuple[StateMachine, int]], state: str) -> str:
    """A condition on `event` or `numbered_history` that selects the moves of these rows.

    `state` is the column that has the state entered. The search of the packed ids as text spares
    SQLite from unpacking most rows of `move`.
    """
    ids: defaultdict[StateMachine, list[str]] = defaultdict(list)
    for machine, id_ in rows:
        ids[machine].append(f"{id_:d}")
    kinds = {m: f"{state} IN {among(m.states)}" for m in ids}
    batches = (f"{kinds[m]} AND instr(subjects, '{id_}')" for m in ids for id_ in ids[m])
    events = (f"{kinds[m]} AND subject IN ({', '.join(ids[m])})" for m in ids)
    return f"({' OR '.join(batches) or 'FALSE'}) AND ({' OR '.join(events) or 'FALSE'})"


def length(db: sqlite3.Connection) -> int:
    """How far history has come, as `transitions` takes it in `after`."""
    return int(db.execute("SELECT coalesce(max(id), 0) FROM move").fetchone()[0])
