"""Faults as a scenario declares them. calendars.py works out when they hold."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from itertools import product
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field, model_validator

from gridfleet.common.distributions import Distribution, DistributionOrNever
from gridfleet.common.rng import KeyedRng
from gridfleet.common.settings import (
    Choice,
    Duration,
    Listed,
    Name,
    Positive,
    Settings,
    Share,
    Unit,
    Weight,
    setting,
)
from gridfleet.common.units import MINUTE, NEVER
from gridfleet.settings.grid import host_of, on_link


class FaultKind(Choice):
    OUTAGE = "outage"
    STORAGE_FULL = "storage-full"
    DRAIN = "drain"
    SLOW_LINK = "slow-link"
    LOST_FILE = "lost-file"
    POISON = "poison"
    FALSE_FAILURE = "false-failure"
    LOST_REPLY = "lost-reply"
    FAILED_CANCEL = "failed-cancel"
    CRASH = "crash"
    PAUSE = "pause"
    DOWN = "down"
    DUPLICATE = "duplicate"
    DROP = "drop"
    DELAY = "delay"
    REORDER = "reorder"


class TargetEntity(Choice):
    TRANSFER = "transfer"
    JOB = "job"
    PUBLICATION = "publication"
    REQUEST = "request"


MESSAGES, REPORTS = "messages", "reports"

MAX_LISTED = 100_000
"""The most rows of a `calendar`, and the most `windows` of a fault."""

AT_POINTS = (FaultKind.CRASH, FaultKind.PAUSE, FaultKind.LOST_REPLY, FaultKind.FAILED_CANCEL)
"""The kinds that strike a daemon within its cycle."""

AT_SITES = (
    FaultKind.OUTAGE,
    FaultKind.STORAGE_FULL,
    FaultKind.DRAIN,
    FaultKind.SLOW_LINK,
    FaultKind.FALSE_FAILURE,
)
"""The kinds whose target can be a site."""

_TEMPORARY = (
    FaultKind.OUTAGE,
    FaultKind.STORAGE_FULL,
    FaultKind.DRAIN,
    FaultKind.SLOW_LINK,
    FaultKind.DOWN,
)


class Effect(Choice):
    FAIL = "fail"
    HANG = "hang"


class SiteResource(Choice):
    STORAGE = "storage"
    COMPUTE = "compute"


Resources = Annotated[tuple[SiteResource, ...], Listed]


def _date(value: object) -> datetime:
    try:
        moment = datetime.fromisoformat(str(value).strip())
    except ValueError:
        raise ValueError(
            f'{value!r} is no date; write "2024-03-01" or "2024-03-01 14:00"'
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


class CalendarColumns(Settings):
    site: Name = setting("site", "The site that is out.")
    start: Name = setting("start", "The date and time at which the window begins.")
    end: Name = setting("end", "The date and time at which it ends.")
    affects: Name = setting("affects", "Storage, compute or both. A file need not have it.")


class ListedWindow(Settings):
    """One window of a fault. A run stores the rows of a `calendar` in this form."""

    site: Name = setting("*", "Where it holds, among the sites of the fault's target.")
    at: Duration = setting("0s", "When it begins.")
    duration: Duration = setting("1h", "How long it lasts.")
    affects: Resources | None = setting(None, "As the fault's `affects` says, if left out.")


def matching(pattern: str, sites: Sequence[str]) -> list[str]:
    """The sites that a name matches, in any letter case. A `*` in it stands for any text."""
    if pattern in sites or "*" not in pattern:
        return [host_of(pattern)]
    only_stars = pattern.lower().replace("[", "[[]").replace("?", "[?]")
    found = (site for site in sites if fnmatchcase(site.lower(), only_stars))
    return list(dict.fromkeys(map(host_of, found)))


def is_pattern(name: str) -> bool:
    return "*" in name and name != "*"


class Fault(Settings):
    """See [faults](../guides/faults.md) for each kind, its targets and its keys."""

    name: Name = setting("fault", "Names it in errors, in `extends` and in `--set`.")
    kind: FaultKind = setting("outage", "What happens.")
    target: Name = setting(
        "*",
        'A site, a link `"SRC->DST"`, a service, a daemon, a dataset or an id; `*` is any. '
        "In a site's name, such as `T2_*`, it stands for any text.",
    )
    at: Duration | None = setting(
        None, "When it begins. If left out: at the start or, if it recurs, one `every` later."
    )
    duration: DistributionOrNever = setting(
        "1h", "How long it lasts. Kinds that strike single things last for ever if it is left out."
    )
    every: Distribution | None = setting(None, "It recurs, with this time from start to start.")
    calendar: Name | None = setting(None, "A CSV file of the windows in which it holds.")
    start: Annotated[datetime, BeforeValidator(_date), Unit("date")] | None = setting(
        None, "The date in the `calendar` at which the run starts; UTC unless it names an offset."
    )
    columns: CalendarColumns | None = setting(None, "What the `calendar` calls its columns.")
    windows: tuple[ListedWindow, ...] = setting([], "")
    effect: Effect = setting(
        "fail", "In an outage work fails recoverably at once, in flight too; or waits for the end."
    )
    affects: Resources | None = setting(
        None, 'For the outage of a site: `"storage"` (if left out), `"compute"` or both.'
    )
    rate: Share | None = setting(
        None, "The probability that it strikes, each time it can. If left out: 1; a daemon, once."
    )
    delay: Duration | None = setting(
        None, "How long a pause, a restart or a delay takes; in a link's outage, a copy's failure."
    )
    point: Name | None = setting(None, "The step of a daemon's cycle at which it strikes.")
    factor: Annotated[Weight, Field(ge=1, le=1e6)] | None = setting(
        None, "How many times longer a copy takes on a slow link; 10 if left out."
    )
    files: Annotated[Positive, Field(le=100_000)] | None = setting(
        None, "How many of a dataset's files are lost; 1 if left out."
    )
    entity: TargetEntity | None = setting(None, "What is poisoned; transfers if left out.")
    error: Name | None = setting(None, "The error that it gives; for a job, an exit code.")

    @model_validator(mode="before")
    @classmethod
    def _default_times(cls, table: object) -> object:
        if not isinstance(table, dict):
            return table
        defaults = {} if table.keys() & {"every", "calendar", "windows"} else {"at": "0s"}
        with suppress(ValueError):  # an unknown kind gets its own message
            if FaultKind(table.get("kind", "outage")) not in _TEMPORARY:
                defaults["duration"] = "never"
        return defaults | table

    @property
    def endless(self) -> bool:
        """Whether it is declared to last for good."""
        return self.duration.fixed == NEVER and not self.windows

    def targets(self, sites: Sequence[str]) -> list[str]:
        """Those that get a calendar each. A `*` alone stays, unless sites can differ in timing."""
        if self.kind not in AT_SITES:
            return [self.target]
        if self.link:
            ends = (matching(end, sites) if is_pattern(end) else [end] for end in self.link)
            return ["->".join(link) for link in product(*ends)]
        varies = self.every is not None or self.duration.fixed is None
        if is_pattern(self.target) or (self.target == "*" and varies):
            return matching(self.target, sites)
        return [self.target]

    @property
    def link(self) -> tuple[str, str] | None:
        source, arrow, destination = self.target.partition("->")
        return (source.strip(), destination.strip()) if arrow else None

    def has_target(self, name: str) -> bool:
        return self.target in ("*", name)

    def covers(self, id_: str) -> bool:
        """Whether the target is this id, or what this id is a part or an attempt of."""
        return self.has_target(id_) or id_.startswith((f"{self.target}/", f"{self.target}."))

    def on(self, source: str, destination: str) -> bool:
        """Whether the target is this link, or a site at either end."""
        if self.link:
            return on_link(self.link, source, destination)
        return self.target == "*" or host_of(self.target) in map(host_of, (source, destination))

    @property
    def effective_delay(self) -> int:
        """How long it pauses a daemon, or holds back a message or a report."""
        return 10 * MINUTE if self.delay is None else self.delay

    def deliveries(self, rng: KeyedRng) -> list[int]:
        """The delay of each copy that arrives of a message or report that it strikes."""
        match self.kind:
            case FaultKind.DELAY:
                return [self.effective_delay]
            case FaultKind.REORDER:
                return [round(self.effective_delay * rng.uniform("reorder"))]
            case FaultKind.DUPLICATE:
                return [0, self.effective_delay]
        return []

    def hits_site(self, site: str, resource: SiteResource) -> bool:
        """Whether it is an outage of that part of a site."""
        here = self.kind is FaultKind.OUTAGE and self.on(site, site) and not self.link
        return here and resource in (self.affects or [SiteResource.STORAGE])

    def hits_link(self, source: str, destination: str) -> bool:
        """Whether it stops copies on a link."""
        if self.kind is FaultKind.STORAGE_FULL:
            return self.on(destination, destination)
        if self.link:
            return self.kind is FaultKind.OUTAGE and self.on(source, destination)
        return any(self.hits_site(site, SiteResource.STORAGE) for site in (source, destination))

    @property
    def error_text(self) -> str:
        """The error of the work that it stops."""
        if self.kind is FaultKind.STORAGE_FULL:
            return self.error or "HTTP 507: the destination does not have enough space"
        if self.entity is TargetEntity.REQUEST:
            return self.error or "an error in its input data"
        return self.error or f"outage of {self.target}"


class ManualOutage(Fault):
    """An outage that `gridfleet outage start` added to a run."""


class WorkOutcome(NamedTuple):
    end: int
    failure: str | None
