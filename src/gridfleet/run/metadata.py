"""Writes what a database says about its run: notices, left-out daemons and its end."""

import json
from collections.abc import Sequence

from gridfleet.analysis.invariants import Violation
from gridfleet.analysis.verdict import VERSION, End
from gridfleet.common.store.connection import Connection

_ADD_NOTICE = """
    UPDATE meta SET value = json_insert(value, '$[#]', ?1)
    WHERE name = 'notices' AND ?1 NOT IN (SELECT each.value FROM json_each(meta.value) each)
"""
_SET_END = f"""
    REPLACE INTO meta VALUES (
        'end', json_object('end', ?, 'violations', json(?), 'version', {VERSION}))
"""
_COUNT_RESTART = """
    INSERT INTO component (name, restarts) VALUES (?, 1)
    ON CONFLICT (name) DO UPDATE SET restarts = restarts + 1
"""


async def record_start(connection: Connection, left_out: Sequence[str]) -> None:
    """`left_out` are the daemons that `--without` names."""
    await connection.execute("DELETE FROM meta WHERE name = 'end'")
    await keep(connection, without=left_out)


async def keep(connection: Connection, **options: object) -> None:
    """Store options for `RunDatabase.kept`. None may be a secret, an address or a path."""
    rows = [(name, json.dumps(value)) for name, value in options.items()]
    await connection.execute_many("REPLACE INTO meta VALUES (?, ?)", rows)


async def record_end(connection: Connection, end: End, violations: Sequence[Violation]) -> None:
    """It holds until the database is changed. The violations are those of `--fail-fast`."""
    found = json.dumps([each.as_dict() for each in violations])
    await connection.execute(_SET_END, [end.value, found])


async def add_notice(connection: Connection, text: str) -> None:
    await connection.execute(_ADD_NOTICE, [text])


async def count_restart(connection: Connection, component: str) -> None:
    await connection.execute(_COUNT_RESTART, [component])
