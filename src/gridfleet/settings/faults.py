"""Faults as a scenario declares them, and the arithmetic of work that meets an outage."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, NamedTuple

from pydantic import Field, model_validator

from gridfleet.common.rng import KeyedRng
from gridfleet.common.settings import (
    Choice,
    Duration,
    Listed,
    Name,
    Positive,
    Settings,
    Share,
    Timeout,
    Weight,
    setting,
)
from gridfleet.common.units import MINUTE, NEVER
from gridfleet.settings.grid import host_of, on_link


class FaultKind(Choice):
    OUTAGE = "outage"
    STORAGE_FULL = "storage-full"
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


MESSAGES, REPORTS = "messages", "reports"

AT_POINTS = (FaultKind.CRASH, FaultKind.PAUSE, FaultKind.LOST_REPLY, FaultKind.FAILED_CANCEL)
"""The kinds that strike a daemon within its cycle."""

_TEMPORARY = (FaultKind.OUTAGE, FaultKind.STORAGE_FULL, FaultKind.SLOW_LINK, FaultKind.DOWN)


class Effect(Choice):
    FAIL = "fail"
    HANG = "hang"


class SiteResource(Choice):
    STORAGE = "storage"
    COMPUTE = "compute"


class Fault(Settings):
    """See [faults](faults.md) for each kind, its targets and its keys."""

    name: Name = setting("fault", "Names it in errors, in `extends` and in `--set`.")
    kind: FaultKind = setting("outage", "What happens.")
    target: Name = setting(
        "*", 'A site, a link `"SRC->DST"`, a service, a daemon, a dataset or an id; `*` is any.'
    )
    at: Duration = setting("0s", "When it begins.")
    duration: Timeout = setting(
        "1h", "How long it lasts. Kinds that strike single things last for ever if it is left out."
    )
    effect: Effect = setting(
        "fail", "In an outage work fails recoverably at once, in flight too; or waits for the end."
    )
    affects: Annotated[tuple[SiteResource, ...], Listed] | None = setting(
        None, 'For the outage of a site: `"storage"` (if left out), `"compute"` or both.'
    )
    rate: Share | None = setting(
        None, "The probability that it strikes, each time it can. If left out: 1; a daemon, once."
    )
    delay: Duration | None = setting(None, "How long a pause, a restart or a delay takes.")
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
    def _default_duration(cls, table: object) -> object:
        if isinstance(table, dict) and "duration" not in table:
            with suppress(ValueError):  # an unknown kind gets its own message
                if FaultKind(table.get("kind", "outage")) not in _TEMPORARY:
                    return table | {"duration": "never"}
        return table

    @property
    def end(self) -> int:
        return min(self.at + self.duration, NEVER)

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

    def strikes(self, time: int, rng: KeyedRng) -> bool:
        probability = 1 if self.rate is None else self.rate
        return self.at <= time < self.end and rng.happens(f"fault {self.name}", probability)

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
        return self.error or f"outage of {self.target}"


class WorkOutcome(NamedTuple):
    end: int
    failure: str | None


class Outages:
    """The outages that affect one piece of work."""

    def __init__(self, faults: Iterable[Fault], *, all_hang: bool = False) -> None:
        faults = sorted((fault for fault in faults if fault.duration), key=lambda fault: fault.at)
        self._hangs: Sequence[Fault] = [f for f in faults if all_hang or f.effect is Effect.HANG]
        self._fails: Sequence[Fault] = [f for f in faults if f not in self._hangs]

    def finish(self, start: int, work: int) -> int:
        """When `work` that begins at `start` is done, given that it stands still while hung."""
        for hang in self._hangs:
            if hang.end <= start:
                continue
            if start < hang.at and start + work <= hang.at:
                break
            work -= max(0, hang.at - start)
            start = hang.end
        return min(start + work, NEVER)

    def failure(self, start: int, end: int) -> WorkOutcome | None:
        """The first moment at which work that lasts from `start` to `end` is made to fail."""
        for fault in self._fails:
            if start < fault.end and fault.at < max(end, start + 1):
                return WorkOutcome(max(start, fault.at), fault.error_text)
        return None

    def outcome(self, start: int, work: int) -> WorkOutcome:
        """When `work` that begins at `start` ends, and its error if an outage fails it."""
        end = self.finish(start, work)
        return self.failure(start, end) or WorkOutcome(end, None)
