"""A run's formats, each with the migration that leads to it."""

import re
import sqlite3
from pathlib import Path

from gridfleet.common.clock import ClockState
from gridfleet.common.errors import BadInput
from gridfleet.common.phases import Phase
from gridfleet.common.store import schema
from gridfleet.common.store.formats import (
    RUN_APPLICATION_ID,
    SWEEP_APPLICATION_ID,
    Format,
    application_of,
)
from gridfleet.common.units import NEVER


def _to_2(db: sqlite3.Connection) -> None:
    """Runs on SQLite 3.34, records how a run ended and why nodes retried, and renames `member`."""
    _edit_schema(
        db,
        "DELETE FROM sqlite_schema WHERE name IN ('job_tally_created', 'job_tally_moved')",
        """UPDATE sqlite_schema
           SET sql = replace(replace(sql, 'BETWEEN 42 AND 43', 'IN (42, 43)'),
                                          'BETWEEN 44 AND 46', 'IN (44, 45, 46)')
           WHERE name = 'job'""",
    )
    db.execute("ALTER TABLE member RENAME TO component")
    db.execute("""
        REPLACE INTO meta
        SELECT 'end', json_object('end', 'stuck', 'violations', json_array(),
                                  'version', json_array(CAST(value AS INTEGER), changes))
        FROM meta, clock WHERE name = 'stuck'
    """)
    db.execute("DELETE FROM meta WHERE name = 'stuck'")
    _add_node_errors(db)
    _add_traces(db)
    _add_bandwidth(db)
    db.execute("ALTER TABLE node ADD COLUMN earlier_attempts INTEGER NOT NULL DEFAULT 0")
    # A soak that had the database to itself stopped at the end of an instant.
    db.execute(f"""
        REPLACE INTO meta
        SELECT 'checkpoint', json_object('now', seen, 'last_change', seen,
                                         'last_turn', json_array(seen, {NEVER}))
        FROM clock WHERE mode = 'soak' AND pid IS NULL AND changes = 0
    """)


def _add_node_errors(db: sqlite3.Connection) -> None:
    """Format 1 had a node's error only in the reason of its move to COOLOFF, which is state 32."""
    db.execute("""
        CREATE TABLE node_error (
            node      INTEGER NOT NULL REFERENCES node,
            attempt   INTEGER NOT NULL,
            error     TEXT NOT NULL,
            exit_code INTEGER,
            PRIMARY KEY (node, attempt)
        ) WITHOUT ROWID
    """)
    db.execute("""
        CREATE VIEW event_error AS
        SELECT e.*, coalesce(n.error, e.reason) AS error, n.exit_code
        FROM event e LEFT JOIN node_error n
            ON e.target = 32 AND n.node = e.subject AND n.attempt = e.attempt
    """)
    retries = "SELECT subject, attempt, reason FROM event WHERE target = 32 AND reason NOT NULL"
    for node, attempt, reason in db.execute(retries).fetchall():
        error = reason.removeprefix("exit 1: ")
        code = re.fullmatch(r"(?:its job was held: )?exit code (-?\d+)", error)
        row = node, attempt, error, int(code[1]) if code else None
        db.execute("REPLACE INTO node_error VALUES (?, ?, ?, ?)", row)


def _add_traces(db: sqlite3.Connection) -> None:
    db.execute("""
        CREATE TABLE trace_transfer (
            entry TEXT NOT NULL, number INTEGER NOT NULL, time INTEGER NOT NULL,
            source TEXT NOT NULL, destination TEXT NOT NULL, size INTEGER NOT NULL,
            PRIMARY KEY (entry, number)
        ) WITHOUT ROWID
    """)
    db.execute("""
        CREATE TABLE trace_job (
            entry TEXT NOT NULL, number INTEGER NOT NULL, time INTEGER NOT NULL,
            site TEXT, cores INTEGER NOT NULL, runtime INTEGER, exit_code INTEGER, job INTEGER,
            PRIMARY KEY (entry, number)
        ) WITHOUT ROWID
    """)


def _add_bandwidth(db: sqlite3.Connection) -> None:
    db.execute("""
        CREATE TABLE fts_bottleneck (
            id INTEGER PRIMARY KEY, since INTEGER NOT NULL, served INTEGER NOT NULL,
            copies INTEGER NOT NULL, due INTEGER NOT NULL
        )
    """)
    db.execute("""
        CREATE TABLE fts_progress (
            id INTEGER PRIMARY KEY REFERENCES fts_file, bottleneck INTEGER NOT NULL,
            work INTEGER NOT NULL, mark INTEGER, wake INTEGER NOT NULL
        )
    """)


def _to_3(db: sqlite3.Connection) -> None:
    """Has the views `transfers` and `jobs`."""
    _add_through(db)
    _add_plugin_versions(db)


def _add_through(db: sqlite3.Connection) -> None:
    """Format 2 did not keep when a copy had passed its bottleneck, so its start stands for that."""
    db.execute("ALTER TABLE fts_file ADD COLUMN through INTEGER")
    db.execute(f"""
        UPDATE fts_file SET through = started
        WHERE phase = {Phase.ACTIVE} AND id NOT IN (SELECT id FROM fts_progress)
    """)


def _add_plugin_versions(db: sqlite3.Connection) -> None:
    """A plugin's name is no longer unique."""
    rows = db.execute("SELECT * FROM plugin").fetchall()
    db.execute("DROP TABLE plugin")
    db.execute("""
        CREATE TABLE plugin (
            id INTEGER PRIMARY KEY, name TEXT NOT NULL, sha256 TEXT NOT NULL,
            daemons TEXT NOT NULL, backoffs TEXT NOT NULL, since INTEGER NOT NULL,
            event INTEGER NOT NULL, end_cooloffs TEXT NOT NULL
        )
    """)
    db.executemany("INSERT INTO plugin VALUES (?, ?, ?, ?, ?, ?, 0, '[]')", rows)
    db.execute("""
        CREATE TABLE plugin_default (
            daemon TEXT NOT NULL, key TEXT NOT NULL, PRIMARY KEY (daemon, key)
        ) WITHOUT ROWID
    """)
    db.execute("""
        CREATE TABLE set_aside (
            entity TEXT NOT NULL, subject INTEGER NOT NULL, due INTEGER, place TEXT NOT NULL,
            PRIMARY KEY (entity, subject)
        ) WITHOUT ROWID
    """)


def _edit_schema(db: sqlite3.Connection, *statements: str) -> None:
    """For changes that touch no stored row: https://sqlite.org/lang_altertable.html#otheralter."""
    ((version,),) = db.execute("PRAGMA schema_version")
    for statement in statements:
        db.execute(statement)
    db.execute(f"PRAGMA schema_version = {version + 1}")


def require_stopped(db: sqlite3.Connection, doing: str = "migrate this database") -> None:
    """Refuse a run whose fleet is running. It reads only the clock, which every format has."""
    ClockState.of(db.execute(ClockState.QUERY).fetchone()).require_stopped(doing)


RUN = Format(
    RUN_APPLICATION_ID,
    schema.create_tables,
    migrations=(_to_2, _to_3),
    after_migrations=schema.name_states,
    require_unused=require_stopped,
)


def open_database(path: Path, *, write: bool = False) -> sqlite3.Connection:
    """Connect to a run's database, or say why the file is not one."""
    application = application_of(path)
    if application == RUN_APPLICATION_ID:
        return RUN.open(path, write=write)
    if not path.is_file():
        raise BadInput(f"{path}: no such database; `gridfleet init`, `soak` or `up` makes one")
    if application == SWEEP_APPLICATION_ID:
        readers = "`gridfleet report` reads it, and so does `sweep --resume` or `tune --resume`"
        raise BadInput(f"{path}: holds a sweep or a tuning, not a run; {readers}")
    raise BadInput(f"{path}: not a gridfleet database")
