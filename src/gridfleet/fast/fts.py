"""FTS in the fast engine: each link's queue, and its copies in flight. See services/fts.py."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count

from gridfleet.common.units import NEVER
from gridfleet.fast.draws import LinkDraws
from gridfleet.fast.rows import TransferRow
from gridfleet.services.bandwidth import Bottleneck, CopyProgress
from gridfleet.services.fts import CANCELED, EXPIRED
from gridfleet.services.fts_link import Copy

_STEP, _END = 0, 1
"""The kinds of event, in their order within a millisecond."""


@dataclass(slots=True, eq=False)
class FtsJob:
    submitted: int
    files: "list[FtsFile]"
    first_start: int | None = None
    last_change: int = 0
    unreported: int = 0


@dataclass(slots=True, eq=False)
class FtsFile:
    """One attempt at a transfer, from its hand-over until FTSMonitor has seen it end."""

    transfer: TransferRow
    attempt: int
    job: FtsJob
    doom: str | None
    has_slot: bool = False
    ends: int = NEVER
    failure: str | None = None
    ended: bool = False
    reported: bool = False
    next_writer: TransferRow | None = None
    """A transfer of the same file, which waits for this copy to end."""
    copy: Copy | None = None
    progress: CopyProgress | None = None
    """Only while it has bytes to move through a bottleneck."""


@dataclass(slots=True)
class _Lane:
    active: int = 0
    most_active: int = 0
    queue: deque[FtsFile] = field(default_factory=deque)


@dataclass(slots=True)
class _Shared:
    bottleneck: Bottleneck = field(default_factory=Bottleneck)
    marks: list[tuple[int, int, FtsFile, CopyProgress]] = field(default_factory=list)


class FastFts:
    def __init__(self) -> None:
        self.ended: list[FtsFile] = []
        """Those that FTSMonitor has yet to take."""
        self.events: list[tuple[int, int, int, FtsFile]] = []
        """A heap of time, kind, serial number and file. An event may have become out of date."""
        self._serial = count()
        self._lanes: defaultdict[LinkDraws, _Lane] = defaultdict(_Lane)
        self._shared: defaultdict[int | None, _Shared] = defaultdict(_Shared)

    @property
    def most_in_flight(self) -> dict[LinkDraws, int]:
        return {link: lane.most_active for link, lane in self._lanes.items()}

    def submit(self, file: FtsFile, now: int) -> None:
        """FTS must have been advanced to now."""
        link = file.transfer.route.link
        lane = self._lanes[link]
        if lane.active < link.slots:
            lane.active += 1
            if lane.active > lane.most_active:
                lane.most_active = lane.active
            self._start(file, link, now)
            return
        lane.queue.append(file)
        if link.queue_timeout < NEVER:
            self._end_at(file, now + max(link.queue_timeout, 1), EXPIRED)

    def cancel(self, files: list[FtsFile], now: int) -> None:
        for file in files:
            if not file.ended:
                self._end_at(file, now, CANCELED)
        self.advance(now)

    def advance(self, now: int) -> None:
        events = self.events
        while events and events[0][0] <= now:
            time, kind, _, file = heappop(events)
            if kind == _STEP:
                self._step(file, time)
            elif file.ends == time and not file.ended:
                self._end(file, time)

    def _start(self, file: FtsFile, link: LinkDraws, time: int) -> None:
        file.has_slot = True
        job = file.job
        job.last_change = time
        if job.first_start is None:
            job.first_start = time
        transfer = file.transfer
        if link.rules.bottleneck is None:
            end, failure = link.outcome(transfer.key, file.attempt, transfer.size, time, file.doom)
        else:
            copy = file.copy = link.plan(transfer.key, file.attempt, transfer.size, time, file.doom)
            file.progress = CopyProgress(link.rules.work(copy), None, time)
            self._step_at(file, time)
            end, failure = link.rules.cut_off(copy)
        self._end_at(file, end, failure)

    def _end_at(self, file: FtsFile, time: int, failure: str | None) -> None:
        file.ends = time
        file.failure = failure
        if time < NEVER:
            heappush(self.events, (time, _END, next(self._serial), file))

    def _end(self, file: FtsFile, time: int) -> None:
        """Its slot goes to the first file in the queue that has not expired or been cancelled."""
        file.ended = True
        file.job.last_change = time
        self.ended.append(file)
        if not file.has_slot:
            return
        link = file.transfer.route.link
        if file.progress:
            shared = self._shared[link.rules.bottleneck]
            shared.bottleneck.leave(file.progress, time)
            file.progress = None
            self._await_lowest_mark(shared)
        lane = self._lanes[link]
        while lane.queue:
            if (queued := lane.queue.popleft()).ends > time:
                self._start(queued, link, time)
                return
        lane.active -= 1

    def _step(self, file: FtsFile, time: int) -> None:
        """A copy that shares bandwidth begins, hangs, goes on, or has moved its last byte."""
        progress, rules = file.progress, file.transfer.route.link.rules
        if progress is None:
            return
        shared = self._shared[rules.bottleneck]
        through = progress.mark is not None and progress.mark <= shared.bottleneck.served_by(time)
        if not through and progress.wake != time:
            return
        progress = file.progress = shared.bottleneck.step(progress, time, rules.outages)
        if progress is None:
            assert file.copy
            self._end_at(file, *rules.outcome(file.copy, time))
        else:
            self._step_at(file, progress.wake)
            if progress.mark is not None:
                heappush(shared.marks, (progress.mark, next(self._serial), file, progress))
        self._await_lowest_mark(shared)

    def _await_lowest_mark(self, shared: _Shared) -> None:
        while shared.marks:
            mark, _, file, progress = shared.marks[0]
            if file.progress is progress:
                self._step_at(file, shared.bottleneck.reaches(mark))
                return
            heappop(shared.marks)

    def _step_at(self, file: FtsFile, time: int) -> None:
        if time < NEVER:
            heappush(self.events, (time, _STEP, next(self._serial), file))
