"""Sites, and the outages that befall them, their links and the services."""

from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

from gridfleet.common.settings import (
    Choice,
    Count,
    Duration,
    Listed,
    Name,
    Settings,
    Share,
    Timeout,
    setting,
)
from gridfleet.common.units import NEVER

DISK = "_Disk"
DEFAULT_SLOTS = 100


def host_of(endpoint: str) -> str:
    """The site that an endpoint stores for: T1_US_FNAL_Disk is T1_US_FNAL's, and runs no job."""
    return endpoint.removesuffix(DISK)


def link_name(source: str, destination: str) -> str:
    return f"{host_of(source)}->{host_of(destination)}"


def on_link(pattern: tuple[str, str], source: str, destination: str) -> bool:
    ends = zip(pattern, (source, destination), strict=True)
    return all(wanted == "*" or host_of(wanted) == host_of(end) for wanted, end in ends)


class Site(Settings):
    name: Name = setting("T2_XX_Default", "A name that ends in `_Disk` is storage only.")
    slots: Count | None = setting(None, f"Jobs that can run at once; {DEFAULT_SLOTS} if left out.")
    failure_rate: Share | None = setting(None, "Overrides `grid.condor.failure_rate` here.")


class FaultKind(Choice):
    OUTAGE = "outage"


class Effect(Choice):
    FAIL = "fail"
    HANG = "hang"


class Facet(Choice):
    STORAGE = "storage"
    COMPUTE = "compute"


class Fault(Settings):
    name: Name = setting("fault", "Names it in errors, in `extends` and in `--set`.")
    kind: FaultKind = setting("outage", "What happens.")
    target: Name = setting(
        "fts",
        'A site, a link `"SRC->DST"` (either end may be `*`), or a service: `rucio`, `hpss`, '
        "`condor`, `fts`, `dbs` or `diracx`.",
    )
    at: Duration = setting("0s", "When it begins.")
    duration: Timeout = setting("1h", "How long it lasts.")
    effect: Effect = setting(
        "fail", "Work fails recoverably at once, work in flight too; or it hangs until the end."
    )
    affects: Annotated[tuple[Facet, ...], Listed] | None = setting(
        None, 'For a site only: `"storage"` (if left out), `"compute"` or both.'
    )

    @property
    def end(self) -> int:
        return min(self.at + self.duration, NEVER)

    @property
    def link(self) -> tuple[str, str] | None:
        source, arrow, destination = self.target.partition("->")
        return (source.strip(), destination.strip()) if arrow else None

    def hits_site(self, site: str, facet: Facet) -> bool:
        return host_of(self.target) == host_of(site) and facet in (self.affects or [Facet.STORAGE])

    def hits_link(self, source: str, destination: str) -> bool:
        if self.link:
            return on_link(self.link, source, destination)
        return self.hits_site(source, Facet.STORAGE) or self.hits_site(destination, Facet.STORAGE)


class Passage(NamedTuple):
    end: int
    failure: str | None


class Outages:
    """The outages that touch one piece of work."""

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

    def failure(self, start: int, end: int) -> Passage | None:
        """The first moment at which work that lasts from `start` to `end` is made to fail."""
        for fault in self._fails:
            if start < fault.end and fault.at < max(end, start + 1):
                return Passage(max(start, fault.at), f"outage of {fault.target}")
        return None

    def passage(self, start: int, work: int) -> Passage:
        end = self.finish(start, work)
        return self.failure(start, end) or Passage(end, None)
