"""What `why` answers with. The fields are the keys of `--json`; times are simulated seconds."""

from dataclasses import dataclass, replace
from enum import StrEnum


class CauseVerdict(StrEnum):
    """In the order in which they deserve attention."""

    IMPOSSIBLE = "impossible"
    """It will never succeed, however long the run, unless a person steps in."""
    SET_ASIDE = "set-aside"
    """A daemon failed on the row, and no longer looks at it."""
    ORPHANED = "orphaned"
    """The daemon that would move it is not running."""
    LOOPING = "looping"
    """It fails and is tried again, with no end in sight."""
    BLOCKED = "blocked"
    """A limit is reached, or an outage is on."""
    RESTING = "resting"
    """It is for a person to decide."""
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

    def unless(self, way_out: str) -> "Cause":
        """The same cause, where something that is yet to happen may lift it."""
        verdict = CauseVerdict.BLOCKED if self.verdict is CauseVerdict.IMPOSSIBLE else self.verdict
        return replace(self, verdict=verdict, reason=f"{self.reason}; but {way_out}")


@dataclass(frozen=True)
class Step:
    """One entity, as it is now."""

    entity: str
    id: str
    state: str
    attempt: int
    since: float


@dataclass(frozen=True)
class Group:
    """The work that has one root cause."""

    cause: Cause
    counts: dict[str, int]
    """By entity: how many the cause holds directly."""
    holds_up: dict[str, int]
    """By entity: how many more wait for those."""
    until: float | None
    """None of them moves on before this, unless it is cancelled. None if that is not known."""
    chain: tuple[Step, ...]
    """An example, from the top down to the entity that the cause holds. An errand has none."""


@dataclass(frozen=True)
class Diagnosis:
    simulated_seconds: float
    finished: bool
    groups: tuple[Group, ...]
    """The gravest first. A finished run has none, unless work rests for a person."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Explanation:
    simulated_seconds: float
    subject: Step
    ended: bool
    groups: tuple[Group, ...]
    """At least one, the gravest first. Every chain starts at the subject."""
    notes: tuple[str, ...] = ()
