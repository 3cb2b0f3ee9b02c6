"""Outages as causes."""

from collections.abc import Iterable

from gridfleet.analysis.why.context import WhyContext, listed
from gridfleet.analysis.why.results import Cause, CauseVerdict
from gridfleet.common.units import NEVER, show_duration
from gridfleet.settings.faults import Effect, Fault, FaultKind, Outages


class Outage:
    """Those of some faults that are on, with any that follow them without a break."""

    def __init__(self, faults: Iterable[Fault], now: int) -> None:
        faults = list({fault.name: fault for fault in faults}.values())
        self.end = Outages(faults, all_hang=True).finish(now, 0)
        self.faults = [f for f in faults if now < self.end and f.at < self.end and now < f.end]

    def __bool__(self) -> bool:
        return bool(self.faults)

    @property
    def endless(self) -> bool:
        return self.end >= NEVER

    def __str__(self) -> str:
        targets = dict.fromkeys("everything" if f.target == "*" else f.target for f in self.faults)
        full = all(fault.kind is FaultKind.STORAGE_FULL for fault in self.faults)
        verb = "are" if len(targets) > 1 else "is"
        lasts = "for good" if self.endless else f"until {show_duration(self.end)}"
        names = listed(fault.name for fault in self.faults)
        return f"{listed(targets)} {verb} {'full' if full else 'out'} {lasts} (fault {names})"

    def cause(self, effect: str, daemon: str, *, escapes: bool = False) -> Cause:
        """`escapes` says that the work can end, or go on, even if the outage does not."""
        verdict = CauseVerdict.IMPOSSIBLE if self.endless and not escapes else CauseVerdict.BLOCKED
        settings = tuple(f"faults.{f.name}.duration=1h" for f in self.faults if f.end >= NEVER)
        remedy = "give the fault an end" if settings else None
        return Cause(verdict, "outage", f"{self}, so {effect}", daemon, remedy, settings)


def of_service(context: WhyContext, name: str) -> list[Fault]:
    return [fault for fault in context.scenario.faults_of(FaultKind.OUTAGE) if fault.target == name]


def on_link(context: WhyContext, service: str, source: str, destination: str) -> list[Fault]:
    stops = [fault for fault in context.scenario.faults if fault.hits_link(source, destination)]
    return stops + of_service(context, service)


def having(effect: Effect, faults: Iterable[Fault]) -> list[Fault]:
    return [fault for fault in faults if fault.effect is effect]
