"""What every rule is given, and what it gives back: a cause, or other rows to wait for."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple, TypeVar

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.verdict import End, end_of
from gridfleet.common.formatting import listed
from gridfleet.common.phases import Phase
from gridfleet.common.states import (
    STATES,
    Element,
    Job,
    Node,
    Publication,
    Request,
    State,
    Transfer,
)
from gridfleet.common.store.transaction import bind
from gridfleet.common.units import NEVER
from gridfleet.core.daemon import Daemon, DaemonSettings
from gridfleet.daemons import OWNERS

S = TypeVar("S", bound=DaemonSettings)

STATES_WITH_RULES = frozenset(
    (
        *(Request.NEW, Request.ASSIGNMENT_APPROVED, Request.ASSIGNED, Request.STAGING),
        *(Request.STAGED, Request.ACQUIRED, Request.RUNNING_OPEN, Request.RUNNING_CLOSED),
        *(Request.FORCE_COMPLETE, Request.COMPLETED, Request.CLOSED_OUT, Request.ANNOUNCED),
        *(Request.REJECTED, Request.ABORTED, Request.ABORTED_COMPLETED),
        *(Element.AVAILABLE, Element.RUNNING, Element.CANCEL_REQUESTED),
        *(Node.UNSUBMITTED, Node.RUNNING, Node.COOLOFF, Node.DEFERRED, Node.TRANSFERRING),
        *(Job.QUEUED, Job.STAGING, Job.SUBMITTED, Job.IMPORTING, Job.RUNNING, Job.EXPORTING),
        *(Transfer.NEW, Transfer.ACQUIRED, Transfer.RETRY),
        *(Publication.NEW, Publication.ACQUIRED, Publication.RETRY),
    )
)
"""The rules account for every row in these. In any other live state, a row waits for its owner."""

_LAST_FREEZE = f"""
    SELECT coalesce(max(silent_from), 0) FROM condor_run
    WHERE phase = {Phase.ACTIVE} AND ends >= {NEVER}
"""


class CauseVerdict(StrEnum):
    """In the order in which they deserve attention."""

    IMPOSSIBLE = "impossible"
    """It will never succeed, however long the run, unless an operator steps in."""
    SET_ASIDE = "set-aside"
    """A daemon failed on the row, and no longer looks at it."""
    ORPHANED = "orphaned"
    """The daemon that would move it is not running."""
    LOOPING = "looping"
    """It fails and is tried again, with no end in sight."""
    BLOCKED = "blocked"
    """A limit is reached, or an outage is on."""
    RESTING = "resting"
    """It needs an operator."""
    WAITING = "waiting"
    """It needs only time."""
    FAILED = "failed"
    """It is over, and did not succeed."""
    SUCCEEDED = "succeeded"


@dataclass(frozen=True)
class Cause:
    verdict: CauseVerdict
    code: str
    """A stable name for the kind of cause, such as `wrong-team`."""
    reason: str
    daemon: str | None = None
    """The daemon or service that acts next."""
    remedy: str | None = None
    """What would free the work, in words."""
    settings: tuple[str, ...] = ()
    """The remedy as `KEY=VALUE` for `--set`, where settings are enough."""

    def unless(self, exception: str) -> "Cause":
        """The same cause, where something that is yet to happen may lift it."""
        verdict = CauseVerdict.BLOCKED if self.verdict is CauseVerdict.IMPOSSIBLE else self.verdict
        return replace(self, verdict=verdict, reason=f"{self.reason}; but {exception}")


class Blocker(NamedTuple):
    cause: Cause
    until: int = 0
    """Its rows do not move before this, nor before their own time. NEVER if nobody can tell."""
    relayed: bool = False
    """The daemon does not decide this. It only passes on what a service does."""


def _blocker(verdict: CauseVerdict, *cause: Any, until: int = 0, relayed: bool = False) -> Blocker:
    return Blocker(Cause(verdict, *cause), until, relayed)


# Each takes the other fields of a cause, in their order.
impossible = partial(_blocker, CauseVerdict.IMPOSSIBLE, until=NEVER)
resting = partial(_blocker, CauseVerdict.RESTING, until=NEVER)
looping = partial(_blocker, CauseVerdict.LOOPING)
blocked = partial(_blocker, CauseVerdict.BLOCKED)
waiting = partial(_blocker, CauseVerdict.WAITING)


class Rule(NamedTuple):
    """Rows that have the same facts have the same cause, so each set of facts is judged once."""

    entity: str
    query: str
    """Gives each row's `id`, the time before which it cannot move, and then its facts."""
    judge: Blocker | Callable[..., Blocker | None]
    """Or a function of the facts. Of a row's causes the most severe counts, and then the first."""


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
        self.now = max(self.time, *self._permanent_stops()) if stuck else self.time
        """A stuck run's clock stays at its last change, which may be before the fault began."""

    def _permanent_stops(self) -> Iterator[int]:
        """The beginnings of faults and freezes that never end."""
        windows = (each.next(self.time) for each in self.scenario.calendars)
        yield from (window.start for window in windows if window and window.end >= NEVER)
        yield self.db.execute(_LAST_FREEZE).fetchone()[0]

    def rows(self, query: str, **parameters: Any) -> list[sqlite3.Row]:
        return self.db.execute(*bind(query, parameters, self.now)).fetchall()

    def tuples(self, query: str, **parameters: Any) -> sqlite3.Cursor:
        cursor = self.db.cursor()
        cursor.row_factory = None
        return cursor.execute(*bind(query, parameters, self.now))

    def settings(self, daemon: type[Daemon[S]]) -> S:
        settings: Any = self.scenario.settings_of(daemon.name)
        return settings  # type: ignore[no-any-return]

    def entry_setting(self, kind: str, name: str, **values: object) -> tuple[str, ...]:
        """`--set` values for an entry of the scenario. Work submitted later has no entry."""
        if all(entry.name != name for entry in getattr(self.scenario, kind)):
            return ()
        return tuple(assignment(f"{kind}.{name}.{key}", value) for key, value in values.items())


def next_cycle(daemon: str, to_do: str) -> Blocker:
    """Nothing is in the way: the daemon acts when it next cycles."""
    return waiting("next-cycle", f"{daemon} has yet to {to_do}", daemon)


def owner_acts(state: int) -> Blocker:
    """As `next_cycle`, for the daemon that owns a state and in the words that it declares."""
    owner = OWNERS[STATES[state]]
    return next_cycle(owner.name, owner.owns[STATES[state]])


def rows_in(state: State, columns: str) -> str:
    """A rule's query for the rows in a live state that are not set aside."""
    table = state.machine.entity
    return f"SELECT id, {columns} FROM {table} WHERE state = {state} AND due IS NOT NULL"


def assignment(key: str, value: object) -> str:
    """As `--set` takes it."""
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return f"{key}={text}"


def first_few(items: Iterable[object], most: int = 3) -> str:
    return listed(items, most)


def largest_first(taken: Mapping[str, int]) -> str:
    """Who fills a limit, as in "a (9), b (2) and c (1)"."""
    ranked = sorted(taken.items(), key=lambda each: (-each[1], each[0]))
    return first_few(f"{name} ({count:,})" for name, count in ranked)
