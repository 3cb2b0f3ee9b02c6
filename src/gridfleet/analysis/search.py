"""Finds what a name or an id stands for in a run's tables."""

import re
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from gridfleet.analysis import history
from gridfleet.analysis.progress import NAMING_COLUMNS, Selection, unit_of
from gridfleet.common.states import MACHINES

MOST_OF_A_KIND = 20

_WITH_IDS = ("request", "node", "job", "transfer", "element", "input_file", "output_file")
"""A report has its job's id, and a publication its transfer's."""
_LIKE = r"LIKE :pattern ESCAPE '\'"


class Hit(NamedTuple):
    kind: str
    name: str
    rows: Selection | None = None
    """The rows that it stands for. None if it is itself one, of the entity `kind`."""


def exact(db: sqlite3.Connection, text: str) -> list[Hit]:
    """What has this very name, or is the job with this number."""
    rows = {each: history.lookup(db, MACHINES[each], text) for each in _WITH_IDS}
    if file := re.fullmatch(r"(.+)/out\d+", text):  # as the view `files` names a node's output
        rows["node"] = rows["node"] or history.lookup(db, MACHINES["node"], file[1])
    if rows["transfer"]:
        del rows["output_file"]  # the transfer is named after it, and their timeline is the same
    found = [Hit(entity, row["public_id"]) for entity, row in rows.items() if row]
    source, _, destination = text.partition("->")
    link = Selection("transfer", names={"source": source, "destination": destination})
    if destination and link.rows(db, 0, 1):
        found.append(Hit("link", text, link))
    return [*found, *_groups(db, "= :pattern", text)]


def similar(db: sqlite3.Connection, text: str) -> list[Hit]:
    """What has the text's words in its name, in any letter case: the first few of each kind.

    Only the words count, since a browser shows and copies a run of spaces as one.
    """
    words = (re.sub(r"[\\%_]", r"\\\g<0>", word) for word in text.split())
    pattern = f"%{'%'.join(words)}%"
    found = list(_groups(db, _LIKE, pattern))
    for entity in _WITH_IDS:
        query = f"{history.named(MACHINES[entity])} WHERE public_id {_LIKE} ORDER BY x.id"
        found += [Hit(entity, row["public_id"]) for row in _first(db, query, pattern)]
    for entity in MACHINES:
        if (with_reason := Selection(entity, reason=text)).rows(db, 0, 1):
            found.append(Hit("reason", text, with_reason))
    return sorted(found, key=lambda hit: hit.kind != "request")


def _groups(db: sqlite3.Connection, matches: str, pattern: str) -> Iterator[Hit]:
    """The tasks, users, sites and the like whose names match."""
    for column, kind in (("name", "task"), ("user", "task of the user")):
        query = f"SELECT id, kind, name FROM task WHERE {column} {matches} ORDER BY id"
        for task in _first(db, query, pattern):
            yield Hit(kind, task["name"], Selection(unit_of(task["kind"]), task=task["id"]))
    for entity, columns in NAMING_COLUMNS.items():
        for column in columns:
            query = f"SELECT DISTINCT {column} FROM {entity} WHERE {column} {matches} ORDER BY 1"
            for (name,) in _first(db, query, pattern):
                yield Hit(column, name, Selection(entity, names={column: name}))


def _first(db: sqlite3.Connection, query: str, pattern: str) -> list[sqlite3.Row]:
    return db.execute(f"{query} LIMIT {MOST_OF_A_KIND}", {"pattern": pattern}).fetchall()
