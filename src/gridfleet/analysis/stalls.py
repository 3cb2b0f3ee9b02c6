"""The time for which a run held its slot and made no progress."""

from collections.abc import Iterable
from sqlite3 import Row

from gridfleet.services.condor import Condor
from gridfleet.settings.faults import Effect, Fault, FaultKind, SiteResource
from gridfleet.settings.shared import SharedSettings


def compute_outages(scenario: SharedSettings, site: str, effect: Effect) -> list[Fault]:
    """Those of the site's compute and of Condor that have this effect, the earliest first."""
    outages = sorted(scenario.faults_of(FaultKind.OUTAGE), key=lambda fault: fault.at)
    return [
        fault
        for fault in outages
        if fault.effect is effect
        and (fault.target == Condor.name or fault.hits_site(site, SiteResource.COMPUTE))
    ]


class Stalls:
    def __init__(self, scenario: SharedSettings) -> None:
        self._scenario = scenario
        self._hangs = {site: compute_outages(scenario, site, Effect.HANG) for site in scenario.farm}
        self._storage_hangs = any(fault.effect is Effect.HANG for fault in scenario.storage_outages)

    @property
    def sites(self) -> list[str]:
        """Those at which an outage can hold a run up."""
        return [site for site, hangs in self._hangs.items() if hangs or self._storage_hangs]

    def of(self, run: Row) -> int:
        """`run` is a row of `condor_run`, with the time `ended` up to which it is counted."""
        hangs, start, end = self._hangs[run["site"]], run["started"], run["ended"]
        stalled = _covered(hangs, start, end)
        if self._storage_hangs:  # any other delay of its import was a wait for storage
            imported = end if run["imported"] is None else min(run["imported"], end)
            rng = self._scenario.rng(run["key"], run["attempt"])
            needed = self._scenario.grid.wrapper.import_time.draw(rng, "import time")
            stalled += max(0, imported - start - needed - _covered(hangs, start, imported))
        if (froze := run["silent_from"]) is not None and froze < end:
            frozen = end - froze - _covered(hangs, froze, end)  # a hang suspends a freeze
            stalled += min(frozen, run["silent_until"] - froze)
        return stalled


def _covered(faults: Iterable[Fault], start: int, end: int) -> int:
    """How much of the time from `start` to `end` is within some of these sorted faults."""
    total = 0
    for fault in faults:
        first, last = max(fault.at, start), min(fault.end, end)
        if first < last:
            total += last - first
            start = last
    return total
