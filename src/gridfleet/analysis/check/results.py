"""What `gridfleet check` reports. The fields are the keys of `--json`.

Times are in seconds, and None is "no limit".
"""

from dataclasses import dataclass
from enum import StrEnum

from gridfleet.common.formatting import percent
from gridfleet.common.units import NEVER, SECOND

Seconds = float | None


def seconds(time: int) -> Seconds:
    return None if time >= NEVER else time / SECOND


class WarningCode(StrEnum):
    NOT_NESTED = "timers-do-not-nest"
    STAGE_OUT_TOO_LONG = "stage-out-outlasts-post-job"
    COPY_TOO_LONG = "copy-outlasts-monitor"
    NO_SECOND_INJECTION = "deferral-outlasts-post-job"
    OUTAGE = "outage-not-survived"
    OVERLOAD = "queue-outlasts-timeout"
    FALLS_BEHIND = "load-exceeds-capacity"
    SITES_CLOSED = "sites-closed"
    UNREACHABLE = "attempts-never-happen"
    ABSURD_WAIT = "absurd-wait"
    UNUSED = "setting-has-no-effect"


class Risk(StrEnum):
    """What the bounds leave out, though it can happen in the scenario."""

    FAILURES = "random failures"
    QUEUES = "queues"
    LONG_COPIES = "long copies"
    OTHER_FAULTS = "other faults"
    OTHER_WINDOWS = "meeting two of its windows"
    HEAD_START = "work that starts part-way"


@dataclass(frozen=True)
class CheckWarning:
    code: WarningCode
    message: str


@dataclass(frozen=True)
class Attempt:
    attempt: int
    shortest_wait: Seconds
    longest_wait: Seconds
    """The cooloff before it, with jitter and cap but without polling."""
    earliest: Seconds
    latest: Seconds
    """Its start."""


@dataclass(frozen=True)
class Timeline:
    """The attempts of something that fails every time, with one kind of error."""

    error: str | None
    """The text that an override matches; None for all other errors."""
    max_attempts: int | None
    attempts: list[Attempt]
    """The first few, and the last."""


@dataclass(frozen=True)
class LinkBounds:
    """Bounds that hold on each of `links`."""

    links: list[str]
    of_jobs: bool
    """PostJob waits for these transfers."""
    copy: Seconds
    """The longest that one attempt is taken to be in flight."""
    copy_is_bounded: bool
    """If not, a copy can take longer still."""
    stage_out: Seconds
    stage_out_stalled: Seconds
    """If every copy lasts until the monitor's timeout."""
    outage_survived: Seconds
    hang_survived: Seconds
    """By one transfer."""
    file_outage_survived: Seconds
    file_hang_survived: Seconds
    """By a file, which gets another transfer each time that its node runs again."""


@dataclass(frozen=True)
class PostJobBounds:
    earliest_kill: Seconds
    latest_kill: Seconds


@dataclass(frozen=True)
class TransferBounds:
    timelines: list[Timeline]
    links: list[LinkBounds]
    post_job: PostJobBounds | None
    """None if no job makes transfers."""
    assumptions: list[str]


@dataclass(frozen=True)
class NodeBounds:
    timelines: list[Timeline]


@dataclass(frozen=True)
class PublicationBounds:
    timelines: list[Timeline]
    outage_survived: Seconds


@dataclass(frozen=True)
class Period:
    """The bounds for work that begins and ends under one set of settings.

    A part is None if the scenario has no such work, or a note says why it has no bounds.
    """

    start: float
    transfer: TransferBounds | None
    node: NodeBounds | None
    publication: PublicationBounds | None


@dataclass(frozen=True)
class OutageVerdict:
    """One of the scenario's own outages, with its own error, on the work that it can meet."""

    fault: str
    entity: str
    duration: Seconds
    """Of its longest window."""
    longest_survived: Seconds
    within_bound: bool
    share_survived: float | None
    """The share of its windows that are within the bound. None if all have one length."""
    risks: list[Risk]
    """Within the bound and with none of these, no work is lost."""


def windows_within(outage: OutageVerdict) -> str:
    """To the nearest percent, since the share may come from drawn windows."""
    share = outage.share_survived or 0
    if share > 0.99:
        return "over 99% of its windows"
    return f"{'under 1%' if 0 < share < 0.01 else percent(round(share, 2))} of its windows"


@dataclass(frozen=True)
class CheckResult:
    warnings: list[CheckWarning]
    periods: list[Period]
    """The first period, and another for each time at which an action changes a setting."""
    outages: list[OutageVerdict]
    notes: list[str]
    """What the arithmetic leaves out."""
