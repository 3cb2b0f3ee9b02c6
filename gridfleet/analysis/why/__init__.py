"""Why work has not finished: its root causes, and what would free it.

Each entity's module gives rules, which sort its rows by the daemons' own tests. A row that waits
only for other rows has no cause of its own: it is counted behind theirs.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from gridfleet.analysis import history
from gridfleet.analysis.finish import finished
from gridfleet.analysis.record import Record
from gridfleet.analysis.why.answers import Cause, Diagnosis, Explanation, Group, Step, Verdict
from gridfleet.analysis.why.endings import ending
from gridfleet.analysis.why.groups import Grouper, Key, step
from gridfleet.analysis.why.notes import notes
from gridfleet.analysis.why.scene import Scene
from gridfleet.analysis.why.survey import Scope, Survey
from gridfleet.common.units import SECOND

__all__ = ["Cause", "Diagnosis", "Explanation", "Group", "Step", "Verdict", "diagnose", "explain"]

_FOLLOWS = {
    "input_file": ("job", "job"),
    "output_file": ("job", "job"),
    "report": ("job", "id"),
    "transfer": ("publication", "id"),
}
"""With no cause of its own, such a row has that of the row which this column names."""


def diagnose(record: Record) -> Diagnosis:
    """All unfinished work, grouped by root cause."""
    with _snapshot(record) as scene:
        groups = Grouper(scene, Survey(scene)).everything()
        return Diagnosis(
            scene.time / SECOND, finished(scene.db), groups, notes(scene) if groups else ()
        )


def explain(record: Record, entity: str, id: str) -> Explanation:
    """One entity, followed down its chain. Raises BadInput if there is none."""
    machine = history.machine_of(entity)
    with _snapshot(record) as scene:
        row = history.find(scene.db, machine, id)
        subject = step(scene, key := (machine.entity, row["id"]))
        groups = _waits(scene, key)
        ended = not groups
        if ended and machine.entity in _FOLLOWS:
            other, column = _FOLLOWS[machine.entity]
            followed = _waits(scene, (other, row[column]))
            groups = tuple(replace(each, chain=(subject, *each.chain)) for each in followed)
            ended = machine.entity == "transfer" or not groups
        said = notes(scene) if groups else ()
        return Explanation(
            scene.time / SECOND, subject, ended, groups or ending(scene, row, subject), said
        )


def _waits(scene: Scene, key: Key) -> tuple[Group, ...]:
    return Grouper(scene, Survey(scene, _scope(scene, key))).below(key)


def _scope(scene: Scene, key: Key) -> Scope | None:
    """The rows that one row can wait for, where those are few."""
    entity, id_ = key
    if entity in ("request", "element"):
        return None
    scope = {entity: [id_]}
    if entity == "node":
        scope["job"] = [j for (j,) in scene.tuples("SELECT job FROM node WHERE id = :id", id=id_)]
    if jobs := scope.get("job"):
        for part in ("input_file", "transfer"):
            query = f"SELECT id FROM {part} WHERE job = :job"
            scope[part] = [row for (row,) in scene.tuples(query, job=jobs[0])]
    return scope


@contextmanager
def _snapshot(record: Record) -> Iterator[Scene]:
    """One view of the run, though a live fleet writes on."""
    db: sqlite3.Connection = record.db
    if own := not db.in_transaction:
        db.execute("BEGIN")
    try:
        yield Scene(record)
    finally:
        if own:
            db.rollback()
