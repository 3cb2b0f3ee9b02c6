"""How far each request and task has come, in WMStats' columns.

What WMStats calls a job lives through its retries, and so is our node. Work that has no nodes is
counted by its jobs or its transfers.
"""

import sqlite3
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

from gridfleet.analysis.history import named
from gridfleet.common.states import MACHINES, STATES, Element, Job, Node, State, Transfer, among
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


def _case(row: str, otherwise: Column, **columns: tuple[State, ...]) -> str:
    cases = (
        f"WHEN {row}.state IN {among(states)} THEN '{Column[name]}'"
        for name, states in columns.items()
    )
    return f"CASE {' '.join(cases)} ELSE '{otherwise}' END"


_IN_BATCH: dict[str, tuple[State, ...]] = {
    "QUEUED": (Job.CREATED, Job.QUEUED, Job.STAGING, Job.RETRY),
    "PENDING": (Job.SUBMITTED,),
    "RUNNING": (Job.IMPORTING, Job.RUNNING, Job.EXPORTING),
}
_BY_ITS_JOB = f"(SELECT {_case('job', Column.POST_JOB, **_IN_BATCH)} FROM job WHERE id = x.job)"
_BY_ITSELF = _case(
    "x",
    Column.POST_JOB,
    SUCCESS=(Node.DONE,),
    QUEUED=(Node.UNSUBMITTED,),
    COOL_OFF=(Node.COOLOFF,),
    FAILURE=(Node.FAILED,),
    CANCELED=(Node.KILLED,),
)
_COLUMN = {
    "node": f"iif(x.state = {Node.RUNNING}, {_BY_ITS_JOB}, {_BY_ITSELF})",
    "job": _case("x", Column.FAILURE, SUCCESS=(Job.DONE,), CANCELED=(Job.KILLED,), **_IN_BATCH),
    "transfer": _case(
        "x",
        Column.CANCELED,
        SUCCESS=(Transfer.DONE,),
        QUEUED=(Transfer.NEW,),
        RUNNING=(Transfer.ACQUIRED,),
        COOL_OFF=(Transfer.RETRY,),
        FAILURE=(Transfer.FAILED,),
    ),
}
_BARE = {TaskKind.JOBS: "job", TaskKind.TRANSFERS: "transfer"}
_COUNTED = {
    "node": "TRUE",
    **{e: f"x.task IN (SELECT id FROM task WHERE kind = '{kind}')" for kind, e in _BARE.items()},
}
_UNMADE = f"""
    SELECT request, sum(jobs) FROM element
    WHERE state IN {among((Element.AVAILABLE, Element.NEGOTIATING, Element.ACQUIRED))} GROUP BY 1
"""


@dataclass
class Progress:
    name: str
    kind: str
    """"request", or a task's kind."""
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
            "SELECT id, name, state, priority FROM request"
        )
    }
    tasks: dict[int, Progress] = {}
    alone: list[Progress] = []
    for id_, kind, name, request in db.execute("SELECT id, kind, name, request FROM task"):
        task = tasks[id_] = Progress(name, kind, id_, _BARE.get(kind, "node"))
        (requests[request].tasks if request else alone).append(task)
    for unit in {task.unit for task in tasks.values()}:
        query = f"SELECT x.task, {_COLUMN[unit]}, count(*) FROM {unit} x WHERE {_COUNTED[unit]}"
        for id_, column, count in db.execute(f"{query} GROUP BY 1, 2"):
            tasks[id_].counts[Column(column)] = count
    for request in requests.values():
        request.counts = sum((task.counts for task in request.tasks), Counter())
    return [*requests.values(), *alone]


@dataclass(frozen=True)
class Selection:
    """Some rows of one entity. A request or a task is given by its row's id."""

    entity: str
    state: State | None = None
    column: Column | None = None
    request: int | None = None
    task: int | None = None
    retried: bool = False

    def rows(self, db: sqlite3.Connection, after: int, limit: int) -> list[sqlite3.Row]:
        conditions = ["x.id > :after"]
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
        parameters = vars(self) | {"after": after, "limit": limit}
        return db.execute(f"{query} ORDER BY x.id LIMIT :limit", parameters).fetchall()

    def owner(self, db: sqlite3.Connection) -> str | None:
        """The name of the task or the request."""
        table, id_ = ("task", self.task) if self.task else ("request", self.request)
        query = f"SELECT max(name) FROM {table} WHERE id = ?"
        name: str | None = db.execute(query, [id_]).fetchone()[0]
        return name
