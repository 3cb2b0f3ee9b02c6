"""The time for which a run held its slot and made no progress."""

from collections.abc import Iterable

from gridfleet.daemons.grid.condor import Condor
from gridfleet.daemons.world.faults import Effect, Facet, Fault, FaultKind
from gridfleet.daemons.world.settings import World


def compute_outages(world: World, site: str, effect: Effect) -> list[Fault]:
    """Those of the site's compute and of Condor that have this effect, the earliest first."""
    outages = sorted(world.faults_of(FaultKind.OUTAGE), key=lambda fault: fault.at)
    return [
        fault
        for fault in outages
        if fault.effect is effect
        and (fault.target == Condor.name or fault.hits_site(site, Facet.COMPUTE))
    ]


def stalled_time(
    hangs: list[Fault], start: int, end: int, silent_from: int | None, silent_until: int
) -> int:
    """Of a run from `start` to `end`. A hang suspends a freeze, as it does the payload."""
    hung = _covered(hangs, start, end)
    if silent_from is None or silent_from >= end:
        return hung
    frozen = end - silent_from - _covered(hangs, silent_from, end)
    return hung + min(frozen, silent_until - silent_from)


def _covered(faults: Iterable[Fault], start: int, end: int) -> int:
    """How much of the time from `start` to `end` is within some of these sorted faults."""
    total = 0
    for fault in faults:
        first, last = max(fault.at, start), min(fault.end, end)
        if first < last:
            total += last - first
            start = last
    return total
