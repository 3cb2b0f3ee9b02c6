"""How far each request and task has come, in WMStats' columns.

A job in WMStats includes its retries, so it corresponds to a node here. Work that has no nodes is
counted by its jobs or its transfers.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from gridfleet.analysis.history import named
from gridfleet.common.errors import BadInput
from gridfleet.common.states import (
    ELEMENT,
    JOB,
    MACHINES,
    STATES,
    Category,
    Job,
    Node,
    State,
    Transfer,
    among,
)
from gridfleet.common.store.transaction import IDS
from gridfleet.core.tasks import TaskKind


class Column(StrEnum):
    QUEUED = "queued"
    PENDING = "pending"
    RUNNING = "running"
    POST_JOB = "post-job"
    COOL_OFF = "cool off"
    SUCCESS = "success"
    FAILURE = "failure"
    CANCELED = "canceled"


_COLUMN_OF = {
    Category.QUEUED: Column.QUEUED,
    Category.PENDING: Column.PENDING,
    Category.ACTIVE: Column.RUNNING,
    Category.FINISHING: Column.POST_JOB,
    Category.COOLOFF: Column.COOL_OFF,
    Category.SUCCESS: Column.SUCCESS,
    Category.FAILURE: Column.FAILURE,
    Category.CANCELED: Column.CANCELED,
}


def _column(row: str, states: Iterable[State]) -> str:
    """SQL for the column of a row in one of these states. In any other, a job awaits PostJob."""
    cases = (f"WHEN {state} THEN '{_COLUMN_OF[state.category]}'" for state in states)
    return f"CASE {row}.state {' '.join(cases)} ELSE '{Column.POST_JOB}' END"


_OF_ITS_JOB = f"(SELECT {_column('job', JOB.live)} FROM job WHERE id = x.job)"
_COLUMN = {
    "node": f"iif(x.state = {Node.RUNNING}, {_OF_ITS_JOB}, {_column('x', Node)})",
    "job": _column("x", Job),
    "transfer": _column("x", Transfer),
}
_WITHOUT_NODES = {TaskKind.JOBS: "job", TaskKind.TRANSFERS: "transfer"}
_COUNTED = {
    "node": "TRUE",
    **{
        e: f"x.task IN (SELECT id FROM task WHERE kind = '{kind}')"
        for kind, e in _WITHOUT_NODES.items()
    },
}
_UNMADE = f"""
    SELECT request, sum(jobs) FROM element
    WHERE state IN {among(ELEMENT.of(Category.QUEUED, Category.PENDING))} GROUP BY 1
"""


@dataclass
class Progress:
    name: str
    kind: str
    """Either `request` or a task's kind."""
    id: int
    unit: str = "node"
    """The entity that is counted."""
    status: State | None = None
    priority: int | None = None
    unmade: int = 0
    """The jobs of elements that no agent has started."""
    counts: Counter[Column] = field(default_factory=Counter)
    tasks: list["Progress"] = field(default_factory=list)

    @property
    def concern(self) -> tuple[int, int]:
        """Its failures, and then all its work that has not succeeded."""
        return self.counts[Column.FAILURE], self.counts.total() - self.counts[Column.SUCCESS]

    @property
    def measured(self) -> Counter[Column]:
        """The counts, without a request's log collection and cleanup."""
        auxiliary = (task.counts for task in self.tasks if task.kind == TaskKind.AUXILIARY)
        return self.counts - sum(auxiliary, Counter())


def progress(db: sqlite3.Connection) -> list[Progress]:
    """The requests, and then the work that is no part of one."""
    unmade = dict(map(tuple, db.execute(_UNMADE)))
    requests = {
        id_: Progress(name, "request", id_, "node", STATES[state], priority, unmade.get(id_, 0))
        for id_, name, state, priority in db.execute(
            "SELECT id, name, state, priority FROM request ORDER BY id"
        )
    }
    tasks: dict[int, Progress] = {}
    alone: list[Progress] = []
    for id_, kind, name, request in db.execute(
        "SELECT id, kind, name, request FROM task ORDER BY id"
    ):
        task = tasks[id_] = Progress(name, kind, id_, unit_of(kind))
        (requests[request].tasks if request else alone).append(task)
    for unit in {task.unit for task in tasks.values()}:
        query = f"SELECT x.task, {_COLUMN[unit]}, count(*) FROM {unit} x WHERE {_COUNTED[unit]}"
        for id_, column, count in db.execute(f"{query} GROUP BY 1, 2"):
            tasks[id_].counts[Column(column)] = count
    for request in requests.values():
        request.counts = sum((task.counts for task in request.tasks), Counter())
    return [*requests.values(), *alone]


NAMING_COLUMNS = {
    "request": ("team", "dataset"),
    "element": ("site",),
    "job": ("site", "queue"),
    "transfer": ("source", "destination"),
}
"""By entity, the columns that name something, and by which its rows can be selected."""


def unit_of(kind: str) -> str:
    """The entity by which a task of this kind is counted."""
    return _WITHOUT_NODES.get(TaskKind(kind), "node")


@dataclass(frozen=True)
class Selection:
    """Some rows of one entity. A request or a task is given by its row's id."""

    entity: str
    state: State | None = None
    column: Column | None = None
    request: int | None = None
    task: int | None = None
    retried: bool = False
    names: Mapping[str, str] = field(default_factory=dict)
    """Values of the entity's `NAMING_COLUMNS`."""
    reason: str = ""
    """A part of the reason for the row's last move."""
    ids: Collection[int] | None = None

    def rows(self, db: sqlite3.Connection, after: int, limit: int) -> list[sqlite3.Row]:
        conditions = ["x.id > :after"]
        conditions += [f"x.{column} = :{column}" for column in self.names]
        if self.reason:
            conditions.append("instr(x.reason, :reason)")
        if self.ids is not None:
            conditions.append(f"x.id IN {IDS}")
        if self.state:
            conditions.append("x.state = :state")
        if self.retried:
            conditions.append("x.attempt > 1")
        if self.entity == "element" and self.request:
            conditions.append("x.request = :request")
        if self.entity in _COLUMN:
            if self.column:
                conditions.append(f"{_COLUMN[self.entity]} = :column")
            if self.request:
                conditions.append("x.task IN (SELECT id FROM task WHERE request = :request)")
            if self.task:
                conditions.append("x.task = :task")
        query = f"{named(MACHINES[self.entity])} WHERE {' AND '.join(conditions)}"
        parameters = vars(self) | {"after": after, "limit": limit, **self.names}
        parameters["ids"] = json.dumps(list(self.ids or ()))
        return db.execute(f"{query} ORDER BY x.id LIMIT :limit", parameters).fetchall()

    def owner(self, db: sqlite3.Connection) -> str | None:
        """The name of its task or request, if it has one. Raises BadInput if that is unknown."""
        table, id_ = ("request", self.request) if self.task is None else ("task", self.task)
        query = f"SELECT max(name) FROM {table} WHERE id = ?"
        name: str | None = db.execute(query, [id_]).fetchone()[0]
        if name is None and id_ is not None:
            raise BadInput(f"this run has no {table} number {id_}")
        return name
