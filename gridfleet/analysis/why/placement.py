"""Input that is not where the work needs it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gridfleet.analysis.why.answers import Cause, Verdict
from gridfleet.analysis.why.outages import Outage, on_link
from gridfleet.analysis.why.scene import Hold, Scene, listed
from gridfleet.common.units import NEVER
from gridfleet.daemons.grid.lanes import ENDED
from gridfleet.daemons.grid.rucio import Rucio

_FILES_NAMED = 20

_REPLICAS = f"""
    SELECT block, lane, source, phase >= {ENDED} AS ended,
           iif(phase >= {ENDED} AND failure IS NOT NULL, number, NULL) AS missing,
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

    def __init__(self, scene: Scene, dataset: str) -> None:
        self._scene = scene
        self._dataset = dataset
        self._outages: dict[tuple[str, str], Outage] = {}
        self.at: defaultdict[tuple[int, str], list[Copies]] = defaultdict(list)
        """By block and site."""
        for copies in map(Copies._make, scene.tuples(_REPLICAS, dataset=dataset)):
            self.at[copies.block, copies.site].append(copies)

    def outage(self, copies: Copies) -> Outage:
        link = copies.source, copies.site
        if link not in self._outages:
            self._outages[link] = Outage(on_link(self._scene, Rucio.name, *link), self._scene.now)
        return self._outages[link]

    def may_arrive(self, copies: Copies) -> bool:
        return copies.arrived if copies.ended else not self.outage(copies).endless

    def never(self, needed: Iterable[Copies], daemon: str) -> Hold:
        """Why too few of these will ever arrive."""
        needed = list(needed)
        if all(each.lost is None for each in needed):
            return self._stopped([c for c in needed if not self.may_arrive(c)], daemon)
        return self._loss(daemon)

    def _loss(self, daemon: str) -> Hold:
        """It names all of the dataset's lost files, so that the work they hold is one group."""
        lost = sorted({c.lost for each in self.at.values() for c in each if c.lost is not None})
        files = f"file{'s' * (len(lost) > 1)} {listed(lost, _FILES_NAMED)}"
        reason = f"no replica is left of {files} of {self._dataset} (counting from 0)"
        remedy = "no setting brings a file back: abort the request, and resubmit it without them"
        return Hold(Cause(Verdict.IMPOSSIBLE, "lost-input", reason, daemon, remedy), NEVER)

    def awaited(self, needed: Iterable[Copies], daemon: str) -> Hold:
        """What these wait for, given that enough of them will arrive."""
        coming = [each for each in needed if not each.ended and self.may_arrive(each)]
        if hung := [each for each in coming if self.outage(each)]:
            return self._stopped(hung, daemon)._replace(until=NEVER)
        reason = f"Rucio is copying {self._dataset} into place"
        cause = Cause(Verdict.WAITING, "placing-input", reason, daemon)
        return Hold(cause, min(each.ends for each in coming), relayed=True)

    def _stopped(self, hung: list[Copies], daemon: str) -> Hold:
        outage = Outage((f for each in hung for f in self.outage(each).faults), self._scene.now)
        cause = outage.cause(f"Rucio cannot copy {self._dataset}", daemon)
        return Hold(cause, outage.end, relayed=True)
