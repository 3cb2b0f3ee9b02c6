"""A run's tables, connections to them, and what SQLite's errors mean."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.phases import Phase
from gridfleet.common.states import MACHINES, STATES, Element, Job, Node, Transfer
from gridfleet.common.store.connection import BUSY_TIMEOUT, PAGE_SIZE, SIZE_LIMIT, pragmas
from gridfleet.common.units import NEVER

OLDEST_SQLITE = (3, 34)

_CACHED_PAGES = 6000
_PAGES_PER_SLOT = 0.4
_MOST_CACHED_PAGES = 100_000

_SCRIPTS = ("fleet", "grid", "diracx", "reqmgr", "samples", "files", "work")

_ENTITY_COLUMNS = """id INTEGER PRIMARY KEY,
    state INTEGER NOT NULL, attempt INTEGER NOT NULL DEFAULT 1,
    created INTEGER NOT NULL, since INTEGER NOT NULL, due INTEGER,
    actor INTEGER NOT NULL, reason TEXT, error TEXT"""

_ENTITY_INDEXES = """
    CREATE INDEX {0}_due ON {0} (state, due) WHERE due IS NOT NULL;
    CREATE INDEX {0}_set_aside ON {0} (id) WHERE error IS NOT NULL;
"""

_LANE_COLUMNS = """id INTEGER PRIMARY KEY,
    lane TEXT NOT NULL, phase INTEGER NOT NULL,
    queued INTEGER NOT NULL, started INTEGER, ends INTEGER, failure TEXT"""

_LANE_EXTRAS = f"""
    CREATE INDEX {{0}}_lane ON {{0}} (lane, phase, id) WHERE phase < {Phase.ENDED};
    CREATE INDEX {{0}}_ends ON {{0}} (ends) WHERE phase < {Phase.ENDED};
"""


def connect_unread(path: Path | None, access: str) -> sqlite3.Connection:
    """A connection that has not yet parsed the file's schema."""
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise RunFailed(
            f"this Python has SQLite {sqlite3.sqlite_version}, and gridfleet needs "
            f"{'.'.join(map(str, OLDEST_SQLITE))} or later; use another Python, such as conda's"
        )
    db = sqlite3.connect(
        f"{path.absolute().as_uri()}?{access}" if path else ":memory:",
        uri=True,
        isolation_level=None,
        timeout=BUSY_TIMEOUT,
        cached_statements=1024,  # a soak runs every daemon's statements on this one connection
    )
    db.row_factory = sqlite3.Row
    return db


def connect(path: Path | None, access: str = "mode=rw") -> sqlite3.Connection:
    """A plain connection; without a path, to a database in memory."""
    db = connect_unread(path, access)
    try:
        db.executescript(f"{pragmas()} PRAGMA cache_size = {_CACHED_PAGES};")
    except BaseException:
        db.close()
        raise
    return db


@contextmanager
def room_for(db: sqlite3.Connection, slots: int) -> Iterator[None]:
    """Cache the rows of so many running jobs, which are spread over every table."""
    pages = min(max(round(slots * _PAGES_PER_SLOT), _CACHED_PAGES), _MOST_CACHED_PAGES)
    db.execute(f"PRAGMA cache_size = {pages}")
    try:
        yield
    finally:
        db.execute(f"PRAGMA cache_size = {_CACHED_PAGES}")


def create_tables(db: sqlite3.Connection) -> None:
    enums = {each.__name__: each for each in (Element, Node, Job, Transfer, Phase)}
    script = [
        (files(__package__) / f"{name}.sql")
        .read_text(encoding="utf-8")
        .format(ENTITY=_ENTITY_COLUMNS, LANE=_LANE_COLUMNS, NEVER=NEVER, **enums)
        for name in _SCRIPTS
    ]
    script += map(_ENTITY_INDEXES.format, MACHINES)
    script += map(_LANE_EXTRAS.format, ("rucio_replica", "hpss_recall", "fts_file"))
    db.executescript(f"""
        PRAGMA page_size = {PAGE_SIZE};
        PRAGMA journal_mode = WAL;
        BEGIN;
        {"".join(script)}
    """)
    name_states(db)


def name_states(db: sqlite3.Connection) -> None:
    db.executemany(
        "REPLACE INTO state VALUES (?, ?, ?)",
        [(code, state.machine.entity, state.label) for code, state in STATES.items()],
    )


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Say what SQLite's trouble with the file or the disk means. Its other errors are bugs."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        carry_on = "What was committed is intact, and --resume carries a run on from there"
        code = getattr(error, "sqlite_errorcode", 0)
        if code == sqlite3.SQLITE_READONLY_DBMOVED:
            raise RunFailed(f"{path}: was moved or deleted while it was being written") from None
        match code & 0xFF:
            case sqlite3.SQLITE_NOTADB:
                raise BadInput(f"{path}: not a gridfleet database") from None
            case sqlite3.SQLITE_CORRUPT:
                raise BadInput(f"{path}: is damaged ({error}); use a copy, or run again") from None
            case sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY:
                advice = "the file and its folder must both be writable"
                raise BadInput(f"{path}: {error}; {advice}") from None
            case sqlite3.SQLITE_FULL:
                advice = f"free some, or raise {SIZE_LIMIT} if it is set"
                raise RunFailed(f"{path}: out of space; {advice}. {carry_on}") from None
            case sqlite3.SQLITE_IOERR:
                raise RunFailed(f"{path}: {error}; is the disk full? {carry_on}") from None
            case sqlite3.SQLITE_BUSY:
                advice = "end its transaction, and try again"
                raise RunFailed(f"{path}: locked by another program; {advice}") from None
        raise
