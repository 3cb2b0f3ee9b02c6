"""FTS in the fast engine: each link's queue, and its copies in flight. See services/fts.py."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count

from gridfleet.common.units import NEVER
from gridfleet.fast.draws import LinkDraws
from gridfleet.fast.rows import TransferRow
from gridfleet.fast.state import Events, Timers
from gridfleet.services.bandwidth import Bottleneck, CopyProgress
from gridfleet.services.fts import CANCELED, EXPIRED
from gridfleet.services.fts_link import Copy


@dataclass(slots=True)
class _Lane:
    link: LinkDraws
    active: int = 0
    most_active: int = 0
    queue: "deque[FtsFile]" = field(default_factory=deque)


@dataclass(slots=True, eq=False)
class FtsJob:
    submitted: int
    lane: _Lane
    files: "list[FtsFile]" = field(default_factory=list)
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
class _Shared:
    bottleneck: Bottleneck = field(default_factory=Bottleneck)
    marks: list[tuple[int, int, FtsFile, CopyProgress]] = field(default_factory=list)


class FastFts:
    def __init__(self, *, sharing: bool) -> None:
        self._sharing = sharing
        """Whether any link has a bandwidth."""
        self.ended: list[FtsFile] = []
        """Those that FTSMonitor has yet to take."""
        self._steps = Timers[FtsFile]()
        self._ends = Events[FtsFile]()
        """A time in either of these may have become out of date."""
        self._serial = count()
        self.lanes: dict[LinkDraws, _Lane] = {}
        self._shared: defaultdict[int | None, _Shared] = defaultdict(_Shared)

    def new_job(self, link: LinkDraws, now: int) -> FtsJob:
        if link not in self.lanes:
            self.lanes[link] = _Lane(link)
        return FtsJob(now, self.lanes[link])

    def submit(self, job: FtsJob, now: int) -> None:
        """FTS must have been advanced to now."""
        lane, link = job.lane, job.lane.link
        for file in job.files:
            if lane.active < link.slots:
                lane.active += 1
                self._start(file, link, now)
            else:
                lane.queue.append(file)
                self._end_at(file, now + max(link.queue_timeout, 1), EXPIRED)
        lane.most_active = max(lane.most_active, lane.active)

    def cancel(self, files: list[FtsFile], now: int) -> None:
        for file in files:
            if not file.ended:
                self._end_at(file, now, CANCELED)
        self.advance(now)

    def next_event(self) -> int:
        return 0 if self.ended else min(self._steps.first(), self._ends.first())

    def advance(self, now: int) -> None:
        """Within a millisecond, steps come before ends."""
        if not self._sharing:
            self._end_copies(now)
            return
        while (time := min(self._steps.first(), self._ends.first())) <= now:
            while self._steps.first() == time:
                for file in self._steps.rows.pop(heappop(self._steps.times)):
                    self._step(file, time)
            self._end_copies(time)

    def _end_copies(self, now: int) -> None:
        for time, file in self._ends.take(now):
            if file.ends == time and not file.ended:
                file.ended, file.job.last_change = True, time
                self.ended.append(file)
                if file.has_slot:
                    self._free_slot(file, time)

    def _start(self, file: FtsFile, link: LinkDraws, time: int) -> None:
        job, transfer = file.job, file.transfer
        file.has_slot, job.last_change = True, time
        if job.first_start is None:
            job.first_start = time
        if link.rules.bottleneck is None:
            end, failure = link.outcome(transfer.key, file.attempt, transfer.size, time, file.doom)
        else:
            copy = file.copy = link.plan(transfer.key, file.attempt, transfer.size, time, file.doom)
            file.progress = CopyProgress(link.rules.work(copy), None, time)
            self._steps.add(time, file)
            end, failure = link.rules.cut_off(copy)
        self._end_at(file, end, failure)

    def _end_at(self, file: FtsFile, time: int, failure: str | None) -> None:
        file.ends, file.failure = time, failure
        self._ends.add(time, file)

    def _free_slot(self, file: FtsFile, time: int) -> None:
        """It goes to the first file in the queue that has not expired or been cancelled."""
        lane = file.job.lane
        if file.progress:
            shared = self._shared[lane.link.rules.bottleneck]
            shared.bottleneck.leave(file.progress, time)
            file.progress = None
            self._await_lowest_mark(shared)
        while lane.queue:
            if (queued := lane.queue.popleft()).ends > time:
                self._start(queued, lane.link, time)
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
            self._steps.add(progress.wake, file)
            if progress.mark is not None:
                heappush(shared.marks, (progress.mark, next(self._serial), file, progress))
        self._await_lowest_mark(shared)

    def _await_lowest_mark(self, shared: _Shared) -> None:
        while shared.marks:
            mark, _, file, progress = shared.marks[0]
            if file.progress is progress:
                self._steps.add(shared.bottleneck.reaches(mark), file)
                return
            heappop(shared.marks)
