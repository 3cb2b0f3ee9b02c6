"""Why work has not finished: its root causes, and what would free it.

Each entity's module gives rules, which sort its rows by the daemons' own tests. A row that waits
only for other rows has no cause of its own: it is counted behind theirs.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from gridfleet.analysis import history
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.verdict import finished
from gridfleet.analysis.why.classify import Scope, Survey
from gridfleet.analysis.why.context import WhyContext
from gridfleet.analysis.why.groups import Grouper, Key, step
from gridfleet.analysis.why.notes import notes
from gridfleet.analysis.why.outcomes import ending
from gridfleet.analysis.why.results import Cause, CauseVerdict, Diagnosis, Explanation, Group, Step
from gridfleet.common.units import SECOND

__all__ = [
    "Cause",
    "CauseVerdict",
    "Diagnosis",
    "Explanation",
    "Group",
    "Step",
    "diagnose",
    "explain",
]

_FOLLOWS = {
    "input_file": ("job", "job"),
    "output_file": ("job", "job"),
    "report": ("job", "id"),
    "transfer": ("publication", "id"),
}
"""With no cause of its own, such a row has that of the row which this column names."""


def diagnose(run_db: RunDatabase) -> Diagnosis:
    """All unfinished work, grouped by root cause."""
    with _snapshot(run_db) as context:
        groups = Grouper(context, Survey(context)).everything()
        return Diagnosis(
            context.time / SECOND, finished(context.db), groups, notes(context) if groups else ()
        )


def explain(run_db: RunDatabase, entity: str, id: str) -> Explanation:
    """One entity, followed down its chain. Raises BadInput if there is none."""
    machine = history.machine_of(entity)
    with _snapshot(run_db) as context:
        row = history.find(context.db, machine, id)
        subject = step(context, key := (machine.entity, row["id"]))
        groups = _waits(context, key)
        ended = not groups
        if ended and machine.entity in _FOLLOWS:
            other, column = _FOLLOWS[machine.entity]
            followed = _waits(context, (other, row[column]))
            groups = tuple(replace(each, chain=(subject, *each.chain)) for each in followed)
            ended = machine.entity == "transfer" or not groups
        said = notes(context) if groups else ()
        return Explanation(
            context.time / SECOND, subject, ended, groups or ending(context, row, subject), said
        )


def _waits(context: WhyContext, key: Key) -> tuple[Group, ...]:
    return Grouper(context, Survey(context, _scope(context, key))).below(key)


def _scope(context: WhyContext, key: Key) -> Scope | None:
    """The rows that one row can wait for, where those are few."""
    entity, id_ = key
    if entity in ("request", "element"):
        return None
    scope = {entity: [id_]}
    if entity == "node":
        scope["job"] = [j for (j,) in context.tuples("SELECT job FROM node WHERE id = :id", id=id_)]
    if jobs := scope.get("job"):
        for part in ("input_file", "transfer"):
            query = f"SELECT id FROM {part} WHERE job = :job"
            scope[part] = [row for (row,) in context.tuples(query, job=jobs[0])]
    return scope


@contextmanager
def _snapshot(run_db: RunDatabase) -> Iterator[WhyContext]:
    """One view of the run, though a live fleet writes on."""
    db: sqlite3.Connection = run_db.db
    if own := not db.in_transaction:
        db.execute("BEGIN")
    try:
        yield WhyContext(run_db)
    finally:
        if own:
            db.rollback()
