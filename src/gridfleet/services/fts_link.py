"""How long a copy takes on one link, and how it ends. These rules need no store."""

from typing import NamedTuple

from gridfleet.common.rng import KeyedRng
from gridfleet.common.units import NEVER, SECOND
from gridfleet.services.bandwidth import NANOSECONDS, work_of
from gridfleet.settings.calendars import Outages, striking
from gridfleet.settings.faults import FaultKind, WorkOutcome
from gridfleet.settings.grid import bottleneck
from gridfleet.settings.shared import SharedSettings

NO_RECEIPT = "timed out waiting for the destination's receipt"


class Copy(NamedTuple):
    """One attempt at a file, as it is drawn when it gets a slot."""

    start: int
    duration: int
    """What remains of its `duration`. Below zero if its head start was longer."""
    least: int
    """What remains of its whole time at its `throughput`, with bandwidth to spare."""
    size: int
    """A slow link makes it count as larger."""
    failure: str | None
    """Its error, unless an outage fails it first."""


class FtsLink:
    def __init__(self, scenario: SharedSettings, source: str, destination: str) -> None:
        self.settings = scenario.link(source, destination)
        self.outages = Outages(scenario.link_calendars("fts", source, destination))
        self.bottleneck = bottleneck(scenario.links, source, destination)
        """The place in `[[links]]` of the entry whose bandwidth it shares, if there is one."""
        own = None if self.bottleneck is None else scenario.links[self.bottleneck].bandwidth
        self._bandwidth = own or NEVER
        self._sampled_throughput = scenario.overrides(source, destination).get("throughput", NEVER)
        calendars = scenario.calendars_of(FaultKind.SLOW_LINK, FaultKind.FALSE_FAILURE)
        self._other_faults = [each for each in calendars if each.fault.on(source, destination)]

    def plan(
        self,
        rng: KeyedRng,
        start: int,
        size: int,
        *,
        sampled: int | None = None,
        doom: str | None = None,
        head_start: int = 0,
    ) -> Copy:
        """`sampled` is the time of a measured copy, whose error is then its `doom`."""
        link = self.settings
        if link.samples and sampled is not None:
            least, failure_rate = sampled, 0.0
            duration = least - size * SECOND // self._sampled_throughput
        else:
            duration, failure_rate = link.duration.draw(rng, "fts duration"), link.failure_rate
            least = duration + size * SECOND // link.throughput
        failure = doom
        if not failure and rng.happens("fts failure", failure_rate):
            failure = rng.pick("fts error", link.errors)
        for fault in striking(self._other_faults, start, rng):
            if fault.kind is FaultKind.SLOW_LINK:
                factor = fault.factor or 10
                duration, least, size = (round(each * factor) for each in (duration, least, size))
            else:
                failure = failure or NO_RECEIPT
        return Copy(start, duration - head_start, max(0, least - head_start), size, failure)

    def outcome(self, copy: Copy, through: int | None = None) -> WorkOutcome:
        """`through` is when the last of its bytes passed the bottleneck, if the link has one."""
        end = self.outages.finish(copy.start, copy.least)
        if through is not None and through > copy.start:
            end = max(end, self._after(through, copy.duration))
        return self.outages.failure(copy.start, end) or WorkOutcome(end, copy.failure)

    def cut_off(self, copy: Copy) -> WorkOutcome:
        """How a copy ends if its bytes never get through the bottleneck."""
        return self.outages.failure(copy.start, NEVER) or WorkOutcome(NEVER, None)

    def work(self, copy: Copy, sharers: int = 1) -> int:
        """Its work at the bottleneck, less its part of a head start that `sharers` had together."""
        done = max(0, -copy.duration) * NANOSECONDS // sharers
        return max(0, work_of(copy.size, self._bandwidth) - done)

    def _after(self, through: int, duration: int) -> int:
        # A hang that begins just as the last byte arrives does not hold up a copy that is over.
        return self.outages.finish(through, duration) if duration > 0 else through
