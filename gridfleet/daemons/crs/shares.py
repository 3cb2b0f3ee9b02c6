"""How many jobs submitd lets out of its queues, and from which.

BNL's own two formulas are not public. These stand-ins meet what it says of them.
"""

import heapq
import math
from collections import Counter
from collections.abc import Mapping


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
