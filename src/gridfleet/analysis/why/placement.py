"""Input that is not where the work needs it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gridfleet.analysis.why.context import Blocker, WhyContext, listed
from gridfleet.analysis.why.outages import Outage, on_link
from gridfleet.analysis.why.results import Cause, CauseVerdict
from gridfleet.common.phases import Phase
from gridfleet.common.units import NEVER
from gridfleet.services.rucio import Rucio

_FILES_NAMED = 20

_REPLICAS = f"""
    SELECT block, lane, source, phase >= {Phase.ENDED} AS ended,
           iif(phase >= {Phase.ENDED} AND failure IS NOT NULL, number, NULL) AS missing,
           count(*), min(coalesce(ends, {NEVER}))
    FROM rucio_replica WHERE dataset = :dataset AND deleted IS NULL
    GROUP BY block, lane, source, ended, missing
"""


class Copies(NamedTuple):
    """Files of one block at one site, that have fared alike."""

    block: int
    site: str
    source: str
    ended: bool
    lost: int | None
    """The number of a file that has no replica left."""
    files: int
    ends: int

    @property
    def arrived(self) -> bool:
        return self.ended and self.lost is None


class Placement:
    """One dataset in Rucio."""

    def __init__(self, context: WhyContext, dataset: str) -> None:
        self._context = context
        self._dataset = dataset
        self._outages: dict[tuple[str, str], Outage] = {}
        self.at: defaultdict[tuple[int, str], list[Copies]] = defaultdict(list)
        """By block and site."""
        for copies in map(Copies._make, context.tuples(_REPLICAS, dataset=dataset)):
            self.at[copies.block, copies.site].append(copies)

    def outage(self, copies: Copies) -> Outage:
        link = copies.source, copies.site
        if link not in self._outages:
            self._outages[link] = Outage(
                on_link(self._context, Rucio.name, *link), self._context.now
            )
        return self._outages[link]

    def may_arrive(self, copies: Copies) -> bool:
        return copies.arrived if copies.ended else not self.outage(copies).endless

    def never(self, needed: Iterable[Copies], daemon: str) -> Blocker:
        """Why too few of these will ever arrive."""
        needed = list(needed)
        if all(each.lost is None for each in needed):
            return self._stopped([c for c in needed if not self.may_arrive(c)], daemon)
        return self._loss(daemon)

    def _loss(self, daemon: str) -> Blocker:
        """It names all of the dataset's lost files, so that the work they hold is one group."""
        lost = sorted({c.lost for each in self.at.values() for c in each if c.lost is not None})
        files = f"file{'s' * (len(lost) > 1)} {listed(lost, _FILES_NAMED)}"
        reason = f"no replica is left of {files} of {self._dataset} (counting from 0)"
        remedy = "no setting brings a file back: abort the request, and resubmit it without them"
        return Blocker(Cause(CauseVerdict.IMPOSSIBLE, "lost-input", reason, daemon, remedy), NEVER)

    def awaited(self, needed: Iterable[Copies], daemon: str) -> Blocker:
        """What these wait for, given that enough of them will arrive."""
        coming = [each for each in needed if not each.ended and self.may_arrive(each)]
        if hung := [each for each in coming if self.outage(each)]:
            return self._stopped(hung, daemon)._replace(until=NEVER)
        reason = f"Rucio is copying {self._dataset} into place"
        cause = Cause(CauseVerdict.WAITING, "placing-input", reason, daemon)
        return Blocker(cause, min(each.ends for each in coming), relayed=True)

    def _stopped(self, hung: list[Copies], daemon: str) -> Blocker:
        outage = Outage((f for each in hung for f in self.outage(each).faults), self._context.now)
        cause = outage.cause(f"Rucio cannot copy {self._dataset}", daemon)
        return Blocker(cause, outage.end, relayed=True)
