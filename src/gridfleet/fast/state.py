"""What the stages of one fast run share: whose turn it is, and the rows that have been made."""

from array import array
from bisect import insort
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush
from operator import attrgetter, itemgetter
from typing import Generic, TypeVar

from gridfleet.analysis.files import Labels
from gridfleet.analysis.history import Transition
from gridfleet.common.states import State
from gridfleet.common.units import MINUTE, NEVER, SECOND
from gridfleet.fast.draws import Draws, LinkDraws, TaskRoute
from gridfleet.fast.rows import JobRow, NodeRow, TransferRow
from gridfleet.run.components import interval, time_limit
from gridfleet.scenario.schema import Scenario

STAGES = (
    *("arrivals", "dagman", "post_job", "submitd", "job_wrapper"),
    *("asynch_transfer", "fts_monitor", "reporter", "retry_manager"),
)
"""In the order of their turns at one instant, which is that of the daemons' registry."""

ARRIVALS, DAGMAN, POST_JOB, SUBMITD, WRAPPER, ASYNCH, MONITOR, REPORTER, RETRY_MANAGER = range(9)

BY_ID = attrgetter("id")
_TIME = itemgetter(0)
_BUCKET = MINUTE

T = TypeVar("T")


class Timers(Generic[T]):
    """Rows that wait for a time. The heap holds plain times, which are quick to compare."""

    def __init__(self) -> None:
        self.times: list[int] = []
        self.rows: dict[int, list[T]] = {}

    def add(self, time: int, row: T) -> None:
        if time in self.rows:
            self.rows[time].append(row)
        elif time < NEVER:
            self.rows[time] = [row]
            heappush(self.times, time)

    def first(self) -> int:
        return self.times[0] if self.times else NEVER

    def take(self, now: int) -> list[T]:
        """Those that are due, in the order of their times and then of their ids."""
        due: list[T] = []
        while self.times and self.times[0] <= now:
            due += sorted(self.rows.pop(heappop(self.times)), key=BY_ID)
        return due


class Events(Generic[T]):
    """A calendar queue: only the current bucket is sorted, which beats a heap of thousands."""

    def __init__(self) -> None:
        self.current: deque[tuple[int, T]] = deque()
        self._end = 0
        """Of the current bucket."""
        self._later = Timers[tuple[int, T]]()
        """By the number of the bucket."""

    def add(self, time: int, row: T) -> None:
        if time < self._end:
            insort(self.current, (time, row), key=_TIME)
        elif bucket := self._later.rows.get(time // _BUCKET):
            bucket.append((time, row))
        elif time < NEVER:
            self._later.add(time // _BUCKET, (time, row))

    def first(self) -> int:
        if self.current:
            return self.current[0][0]
        later = self._later
        return min(map(_TIME, later.rows[later.times[0]])) if later.times else NEVER

    def take(self, now: int) -> Iterator[tuple[int, T]]:
        """Those that are due, or fall due meanwhile, by time and then as they were added."""
        current, buckets = self.current, self._later.times
        while True:
            while current and current[0][0] <= now:
                yield current.popleft()
            if not buckets or buckets[0] * _BUCKET > now:
                return
            bucket = heappop(buckets)
            current += sorted(self._later.rows.pop(bucket), key=_TIME)
            self._end = (bucket + 1) * _BUCKET


class RunState:
    """A stage is woken as its daemon is. An idle turn changes nothing, so waking early is safe."""

    def __init__(self, scenario: Scenario, draws: Draws, *, record: bool) -> None:
        self.scenario = scenario
        self.draws = draws
        self.until = time_limit(scenario, None, 0)
        self.intervals = [interval(scenario, name) or 1 for name in STAGES]
        self.shares_bandwidth = any(link.bandwidth for link in scenario.links)
        self.now = 0
        self.stage = -1
        self._turns = [NEVER] * len(STAGES)

        self.nodes: list[NodeRow] = []
        self.jobs: list[JobRow] = []
        self.transfers: list[TransferRow] = []
        self.due_nodes: dict[NodeRow, None] = {}
        """For PostJob's next turn."""
        self.submissions: defaultdict[TaskRoute, array[int]] = defaultdict(lambda: array("q"))
        """When each copy was handed to FTS."""
        self.cooloffs: dict[str, list[tuple[Labels, int]]] = {"node": [], "transfer": []}
        """Each wait that was followed by another attempt."""
        self.most_in_flight: dict[LinkDraws, int] = {}
        self.held_back = False
        """Whether submitd has kept a job in its queue."""
        self.history: list[Transition] | None = [] if record else None
        """Of nodes and transfers, in no particular order."""

    def take_turns(self, stages: list[Callable[[int], None]]) -> bool:
        """Run until the time limit (True), or until nothing more can happen (False).

        In its turn a stage wakes every stage that it gives work, itself included.
        """
        turns, until = self._turns, self.until
        while (now := min(turns)) <= until:
            self.now = now
            self.stage = stage = turns.index(now)
            turns[stage] = NEVER
            stages[stage](now)
        return now < NEVER

    def wake(self, stage: int, time: int) -> None:
        """Give a stage its first turn from this time on, as `virtual_clock.next_slot` does."""
        if time <= self.now:
            time = self.now + 1 if stage <= self.stage else self.now
        if time < self._turns[stage]:
            self._turns[stage] = time + -time % self.intervals[stage]

    def wake_node(self, node: NodeRow) -> None:
        """Its job or one of its transfers has ended."""
        if node.due > self.now:
            node.due = self.now
        if not self.due_nodes:
            self.wake(POST_JOB, 0)
        self.due_nodes[node] = None

    def created(self, rows: Sequence[NodeRow | TransferRow]) -> None:
        if self.history is not None:
            for row in rows:
                self._record(row, None)

    def move(self, row: NodeRow | TransferRow, state: State, reason: str | None = None) -> None:
        source = row.state
        row.state = state
        row.since = self.now
        row.reason = reason
        if self.history is not None:
            self._record(row, source.label)

    def release(self) -> None:
        """Unlink the rows that refer to each other, so that freeing them needs no collector."""
        self.nodes, self.transfers = [], []
        while self.jobs:
            job = self.jobs.pop()
            job.node.job, job.transfers = None, ()

    def _record(self, row: NodeRow | TransferRow, source: str | None) -> None:
        assert self.history is not None
        what = row.entity, row.name, row.attempt, source, row.state.label
        self.history.append(Transition(self.now / SECOND, *what, STAGES[self.stage], row.reason))
