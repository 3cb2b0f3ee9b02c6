"""Bandwidth that is shared equally among copies: processor sharing, in integers.

A copy's *work* is the time that its bytes would take with the whole bandwidth, in nanoseconds.
All the copies that are moving get the same service, so one running total stands for all of them.
A copy is through when that total reaches its *mark*: the total when it joined, plus its work.
No mark changes when another copy comes or goes, so an event touches one copy only.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gridfleet.common.units import NEVER, SECOND, YEAR
from gridfleet.settings.calendars import Outages

NANOSECONDS = 10**6
"""In a millisecond."""

_MOST_WORK = 150 * YEAR * NANOSECONDS
"""More than any run can do, and little enough that a mark fits SQLite's integers."""


def work_of(size: int, bandwidth: int) -> int:
    return min(size * SECOND * NANOSECONDS // bandwidth, _MOST_WORK)


class CopyProgress(NamedTuple):
    """Of a copy that has a slot, and bytes to move."""

    work: int
    """What was left at its last step."""
    mark: int | None
    """None while it takes no share: before its first step, and while it hangs."""
    wake: int
    """When it next starts or stops taking a share, unless it is through by then."""


@dataclass(slots=True)
class Bottleneck:
    """The bandwidth of one `[[links]]` entry. Times must be given in order.

    It changes only when a copy joins or leaves, so the rounding does not depend on how often it is
    looked at, nor on the order of the copies within one millisecond.
    """

    since: int = 0
    served: int = 0
    """The work done by `since` for a copy that had been moving all along."""
    copies: int = 0
    """Those that are moving."""

    def served_by(self, time: int) -> int:
        if not self.copies:
            return 0
        # Rounded up, so that a copy that is due at a whole millisecond is through by then.
        return self.served - (self.since - time) * NANOSECONDS // self.copies

    def reaches(self, mark: int) -> int:
        """When a moving copy is through, unless another joins or leaves before."""
        if mark <= self.served:
            return self.since
        return min(self.since + (mark - self.served - 1) * self.copies // NANOSECONDS + 1, NEVER)

    def step(self, progress: CopyProgress, now: int, outages: Outages) -> CopyProgress | None:
        """Take a copy past its `wake` or its mark. None means that its bytes are through."""
        work = self.leave(progress, now)
        if work <= 0:
            return None
        hang = outages.next_hang(now)
        if hang and hang.start <= now:
            return CopyProgress(work, None, outages.finish(now, 0))
        self._count(now, +1)
        return CopyProgress(work, self.served + work, hang.start if hang else NEVER)

    def leave(self, progress: CopyProgress, now: int) -> int:
        """Give a copy's share to the others, and return the work that it has left."""
        if progress.mark is None:
            return progress.work
        self._count(now, -1)
        return progress.mark - self.served

    def _count(self, now: int, change: int) -> None:
        self.since, self.served = now, self.served_by(now)
        self.copies += change
