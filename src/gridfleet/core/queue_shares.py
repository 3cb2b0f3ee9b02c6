"""How many jobs submitd lets out of its queues, and from which.

BNL's own two formulas are not public. The ones here behave as its documentation describes.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from sqlite3 import Row

from gridfleet.common.states import Job
from gridfleet.common.units import NEVER
from gridfleet.settings.shared import SharedSettings

HEAD_OF_QUEUE = f"""
    SELECT id FROM job INDEXED BY job_queued
    WHERE state = {Job.QUEUED} AND due = {NEVER} AND pool = :pool AND queue = :queue
    ORDER BY priority DESC, id LIMIT :count
"""

_QUEUED, _RUNNING = 1, 3
"""Stages in `job_tally`. The one between is idle or staging."""


def queue_target(slots: int, running: int, q_empty: float, q_full: float) -> int:
    """The idle and staging jobs to keep: `q_empty` percent of the slots, decaying to `q_full`."""
    if not slots:
        return 0
    share = q_empty / 100 * (q_full / q_empty) ** min(running / slots, 1)
    return max(1, math.ceil(round(slots * share, 9)))


def allot(
    room: int, backlog: Mapping[str, int], active: Mapping[str, int], priorities: Mapping[str, int]
) -> Counter[str]:
    """Give each place to the queue that is furthest below its share, p / sum of p."""
    granted: Counter[str] = Counter()

    def claim(queue: str) -> tuple[float, str]:
        return (active.get(queue, 0) + granted[queue] + 0.5) / priorities.get(queue, 1), queue

    claims = sorted(map(claim, backlog))
    for _ in range(min(room, sum(backlog.values()))):
        _, queue = heapq.heappop(claims)
        granted[queue] += 1
        if granted[queue] < backlog[queue]:
            heapq.heappush(claims, claim(queue))
    return granted


class JobTally:
    """The jobs in each queue, and the places that there are for them.

    Jobs that may run at the same sites form a site pool, and each site pool is scaled as a farm of
    its own. Else those that wait for one full site would keep all others in the queue.
    """

    QUERY = "SELECT * FROM job_tally WHERE jobs > 0 ORDER BY stage, pool, queue, site"

    def __init__(
        self, rows: Iterable[Row], scenario: SharedSettings, q_empty: float, q_full: float
    ) -> None:
        self._scenario = scenario
        self._scaling = q_empty, q_full
        self.backlog: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._waiting: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._running: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for stage, pool, queue, site, count in rows:
            if stage == _RUNNING:
                self._running[site][queue] += count
            else:
                (self.backlog if stage == _QUEUED else self._waiting)[pool][queue] += count

    def target(self, sites: Sequence[str]) -> int:
        return self._target(sites, self._busy(sites))

    def places(self, pool: int, sites: Sequence[str]) -> Counter[str]:
        """By queue, how many of a pool's jobs may go on now."""
        busy, waiting = self._busy(sites), self._waiting[pool]
        priorities = {queue.name: queue.priority for queue in self._scenario.queues}
        room = self._target(sites, busy) - waiting.total()
        return allot(room, self.backlog[pool], busy + waiting, priorities)

    def _target(self, sites: Sequence[str], busy: Counter[str]) -> int:
        slots = sum(self._scenario.farm[site] for site in sites)
        return queue_target(slots, busy.total(), *self._scaling)

    def _busy(self, sites: Sequence[str]) -> Counter[str]:
        return sum((self._running[site] for site in sites), Counter[str]())
