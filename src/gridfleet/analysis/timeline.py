"""One piece of work through all its retries: a node with its jobs, their files and transfers."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gridfleet.analysis import history
from gridfleet.common.states import MACHINES, STATES, State, machine_of

LATEST_SHOWN = 12
"""How many of a node's jobs are shown. Unlimited retries make thousands."""
FIRST_SHOWN = 12
"""How many of a request's elements are shown, and of a job's inputs, outputs and transfers."""

_PARENT = {
    "publication": ("transfer", "id"),
    "report": ("job", "id"),
    "transfer": ("job", "job"),
    "input_file": ("job", "job"),
    "output_file": ("job", "job"),
    "job": ("node", "node"),
}
_CHILDREN = {
    "request": {"element": "request"},
    "node": {"job": "node"},
    "job": {"report": "id", "input_file": "job", "output_file": "job", "transfer": "job"},
    "transfer": {"publication": "id"},
}
_REQUEST_OF = "SELECT max(r.name) FROM element e JOIN request r ON r.id = e.request WHERE e.id = ?"
_EVENTS = """
    SELECT e.time, e.subject, e.attempt, e.source, e.target, e.reason,
           (SELECT name FROM actor WHERE id = e.actor)
    FROM event e WHERE {} ORDER BY e.id
"""


class TimelineEvent(NamedTuple):
    """`time` is in simulated milliseconds."""

    time: int
    id: str
    attempt: int
    source: State | None
    target: State
    actor: str
    reason: str | None
    site: str | None
    """Where this run of a job was matched."""


@dataclass
class TimelineEntity:
    entity: str
    row: sqlite3.Row
    moves: list[TimelineEvent] = field(default_factory=list)

    @property
    def id(self) -> str:
        return str(self.row["public_id"])

    @property
    def state(self) -> State:
        return STATES[self.row["state"]]


class WorkTimeline:
    def __init__(self, db: sqlite3.Connection, entity: str, id_: str) -> None:
        self._db = db
        machine = machine_of(entity)
        top = self.subject = TimelineEntity(machine.entity, history.find(db, machine, id_))
        self._ancestry = {(top.entity, top.row["id"]): top}
        while (link := _PARENT.get(top.entity)) and top.row[link[1]]:
            (top,) = self._parts(link[0], "id", top.row[link[1]])
            self._ancestry[top.entity, top.row["id"]] = top
        self.omitted = 0
        """How many children were left out, with all that is below them."""
        self.parts = list(self._below(top))
        """The entities, each parent before its children."""
        self.moves = list(self._events())
        self.request = self._request_of(top)
        """The name of the request that it belongs to, if any."""

    def _request_of(self, top: TimelineEntity) -> str | None:
        if top.entity not in ("element", "node"):
            return None
        element = top.row["id" if top.entity == "element" else "element"]
        name: str | None = self._db.execute(_REQUEST_OF, [element]).fetchone()[0]
        return name

    def _below(self, part: TimelineEntity) -> Iterator[TimelineEntity]:
        yield part
        for entity, column in _CHILDREN.get(part.entity, {}).items():
            children = self._parts(entity, column, part.row["id"])
            shown = children[-LATEST_SHOWN:] if entity == "job" else children[:FIRST_SHOWN]
            for child in children:
                if own := self._ancestry.get((entity, child.row["id"])):
                    yield from self._below(own)
                elif child in shown:
                    yield from self._below(child)
                else:
                    self.omitted += 1

    def _parts(self, entity: str, column: str, value: int) -> list[TimelineEntity]:
        query = f"{history.named(MACHINES[entity])} WHERE x.{column} = ? ORDER BY x.id"
        return [TimelineEntity(entity, row) for row in self._db.execute(query, [value])]

    def _events(self) -> Iterator[TimelineEvent]:
        """In one pass over the history, which has no index by subject: that would slow a soak."""
        parts = {(part.state.machine, part.row["id"]): part for part in self.parts}
        query = _EVENTS.format(history.concerning(parts, "target"))
        for time, subject, attempt, source, target, reason, actor in self._db.execute(query):
            state = STATES[target]
            if part := parts.get((state.machine, subject)):
                site = self._site(subject, attempt, time) if part.entity == "job" else None
                move = TimelineEvent(
                    time, part.id, attempt, STATES.get(source), state, actor, reason, site
                )
                part.moves.append(move)
                yield move

    def _site(self, job: int, attempt: int, time: int) -> str | None:
        query = "SELECT max(site) FROM condor_run WHERE job = ? AND attempt = ? AND started <= ?"
        site: str | None = self._db.execute(query, [job, attempt, time]).fetchone()[0]
        return site
