"""What every rule is given, and what it gives back."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.verdict import End, end_of
from gridfleet.analysis.why.results import Cause, CauseVerdict
from gridfleet.common.phases import Phase
from gridfleet.common.store.transaction import bind
from gridfleet.common.units import NEVER
from gridfleet.core.daemon import Daemon, DaemonSettings

S = TypeVar("S", bound=DaemonSettings)

_LISTED = 3
_LAST_FREEZE = f"""
    SELECT coalesce(max(silent_from), 0) FROM condor_run
    WHERE phase = {Phase.ACTIVE} AND ends >= {NEVER}
"""


class Blocker(NamedTuple):
    cause: Cause
    until: int = 0
    """Its rows do not move before this, nor before their own time. NEVER if nobody can tell."""
    relayed: bool = False
    """The daemon does not decide this. It only passes on what a service does."""


class Rule(NamedTuple):
    """Rows that have the same facts have the same cause, so each set of facts is judged once."""

    entity: str
    query: str
    """Gives each row's `id`, the time before which it cannot move, and then its facts."""
    judge: Callable[..., Blocker | None]
    """Takes the facts. Where several rules hold one row, the gravest counts, and then the first."""


class Dependency(NamedTuple):
    """Rows that wait for other rows."""

    parent: str
    child: str
    query: str
    """Gives the `id` of each child, and that of its parent."""


Rules = Iterator[Rule | Dependency]


class WhyContext:
    """A run at one moment."""

    def __init__(self, run_db: RunDatabase) -> None:
        self.run_db = run_db
        self.db = run_db.db
        self.scenario = run_db.in_force()
        self.clock_state = run_db.clock_state
        self.time = self.clock_state.now()
        stuck = end_of(run_db) is End.STUCK
        self.now = max(self.time, *self._final_blows()) if stuck else self.time
        """A stuck run's clock rests at its last change, which may come before what stops it."""

    def _final_blows(self) -> Iterator[int]:
        """The beginnings of faults and freezes that never end."""
        yield from (fault.at for fault in self.scenario.faults if fault.end >= NEVER)
        yield self.db.execute(_LAST_FREEZE).fetchone()[0]

    def rows(self, query: str, **parameters: Any) -> list[sqlite3.Row]:
        return self.db.execute(query, bind(parameters, self.now)).fetchall()

    def tuples(self, query: str, **parameters: Any) -> sqlite3.Cursor:
        cursor = self.db.cursor()
        cursor.row_factory = None
        return cursor.execute(query, bind(parameters, self.now))

    def settings(self, daemon: type[Daemon[S]]) -> S:
        settings: Any = self.scenario.settings_of(daemon.name)
        return settings  # type: ignore[no-any-return]

    def entry_setting(self, kind: str, name: str, **values: object) -> tuple[str, ...]:
        """Changes to an entry of the scenario. Work that was submitted later has no entry."""
        if all(entry.name != name for entry in getattr(self.scenario, kind)):
            return ()
        return tuple(assignment(f"{kind}.{name}.{key}", value) for key, value in values.items())


def turn(daemon: str, to_do: str) -> Blocker:
    """Nothing is in the way."""
    return Blocker(
        Cause(CauseVerdict.WAITING, "next-cycle", f"{daemon} has yet to {to_do}", daemon)
    )


def always(hold: Blocker) -> Callable[[], Blocker]:
    return lambda: hold


def assignment(key: str, value: object) -> str:
    """As `--set` takes it."""
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return f"{key}={text}"


def listed(items: Iterable[object], most: int = _LISTED) -> str:
    names: Sequence[str] = [str(item) for item in items]
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most:,} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def fillers(taken: Mapping[str, int]) -> str:
    """Who fills a limit, the largest first."""
    ranked = sorted(taken.items(), key=lambda each: (-each[1], each[0]))
    return listed(f"{name} ({count:,})" for name, count in ranked)
