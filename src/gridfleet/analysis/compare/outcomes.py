"""The entities that two runs leave in different states. SQLite does the matching."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from gridfleet.common.states import STATES

ENTITIES = ("request", "element", "node", "job", "transfer", "publication")
EXAMPLES = 5

# A row that was set aside counts as the negative of its state.
_ROWS = """
    SELECT {name}, x.id, iif(x.error IS NULL, x.state, -x.state) AS state
    FROM {schema}.{entity} x {join}
"""
_CHANGES = f"""
    WITH changed AS (
        SELECT name, min(id) AS id, max(a) AS a, max(b) AS b FROM (
            SELECT name, id, state AS a, NULL AS b FROM ({{main}})
            UNION ALL
            SELECT name, id, NULL, state FROM ({{other}}))
        GROUP BY name HAVING max(a) IS NOT max(b))
    SELECT a, b, total, name FROM (
        SELECT *, count(*) OVER (PARTITION BY a, b) AS total,
               row_number() OVER (PARTITION BY a, b ORDER BY id, name) AS place
        FROM changed)
    WHERE place <= {EXAMPLES} ORDER BY total DESC, a, b, place
"""


@dataclass(frozen=True)
class OutcomeChange:
    entity: str
    a: str | None
    b: str | None
    """The state in each run; None where the run has no entity with that id."""
    count: int
    examples: list[str]


def outcome_changes(a: sqlite3.Connection, b: Path) -> list[OutcomeChange]:
    with _attached(a, b):
        return [change for entity in ENTITIES for change in _changes(a, entity)]


def _changes(db: sqlite3.Connection, entity: str) -> Iterator[OutcomeChange]:
    query = _CHANGES.format(main=_rows("main", entity), other=_rows("other", entity))
    for (a, b, total), rows in groupby(db.execute(query), key=lambda row: row[:3]):
        yield OutcomeChange(entity, _label(a), _label(b), total, [row["name"] for row in rows])


def _rows(schema: str, entity: str) -> str:
    if entity == "publication":
        join = f"JOIN {schema}.transfer n ON n.id = x.id"
        return _ROWS.format(schema=schema, entity=entity, name="n.name", join=join)
    return _ROWS.format(schema=schema, entity=entity, name="x.name", join="")


def _label(state: int | None) -> str | None:
    return None if state is None else STATES[abs(state)].label + " (set aside)" * (state < 0)


@contextmanager
def _attached(db: sqlite3.Connection, other: Path) -> Iterator[None]:
    db.execute("ATTACH ? AS other", [f"{other.as_uri()}?mode=rw"])
    try:
        db.execute("BEGIN")  # one snapshot, though a live fleet writes on
        yield
    finally:
        db.rollback()
        db.execute("DETACH other")
