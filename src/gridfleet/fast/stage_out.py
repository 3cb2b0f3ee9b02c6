"""AsynchTransfer, FTSMonitor, Reporter and RetryManager in the fast engine."""

from collections import defaultdict, deque
from collections.abc import Iterable
from functools import cache
from operator import attrgetter

from gridfleet.common.retry import RetryPolicy
from gridfleet.common.states import Node, State, Transfer
from gridfleet.common.units import NEVER
from gridfleet.core.transfers import FILE_TIMEOUT
from gridfleet.daemons.asynch_transfer import AsynchTransfer
from gridfleet.daemons.fts_monitor import FtsMonitor
from gridfleet.daemons.reporter import Reporter
from gridfleet.fast.fts import FastFts, FtsFile, FtsJob
from gridfleet.fast.rows import JobRow, TransferRow
from gridfleet.fast.state import ASYNCH, BY_ID, MONITOR, REPORTER, RETRY_MANAGER, RunState, Timers
from gridfleet.scenario.schema import Scenario
from gridfleet.services.fts import poison_error
from gridfleet.settings.faults import FaultKind

NEW, ACQUIRED, RETRY = Transfer.NEW, Transfer.ACQUIRED, Transfer.RETRY
DONE, FAILED, KILLED = Transfer.DONE, Transfer.FAILED, Transfer.KILLED
TRANSFERRING = Node.TRANSFERRING

_SINCE = attrgetter("since")


class RetryDecisions:
    """Reporter's decisions about failed attempts. One that needs no draw is made only once."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._policy_for = cache(self._policy)
        self._waits: dict[tuple[str, int], int | None] = {}

    def wait(self, transfer: TransferRow, error: str) -> int | None:
        """How long it cools off, or None if it fails for good."""
        if (failure := (error, transfer.attempt)) in self._waits:
            return self._waits[failure]
        policy, rng = self._policy_for(error), self._scenario.rng(transfer.key, transfer.attempt)
        wait = policy.wait(rng, error) if policy else None
        if not policy or (policy.computable and not policy.jitter):
            self._waits[failure] = wait
        return wait

    def _policy(self, error: str) -> RetryPolicy | None:
        if not self._scenario.table_of(Reporter).recoverable(error):
            return None
        return self._scenario.retry.transfer.for_error(error).replace(overrides=())


class StageOut:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._files_per_job = run.scenario.table_of(AsynchTransfer).files_per_job
        self._monitor = run.scenario.table_of(FtsMonitor)
        self._earliest_timeout = self._monitor.earliest_timeout
        self._poisoned = bool(run.scenario.faults_of(FaultKind.POISON))
        self._retries = RetryDecisions(run.scenario)
        self.fts = FastFts(sharing=run.shares_bandwidth)
        self._new: list[TransferRow] = []
        self.abandoned: dict[int, FtsFile] = {}
        """By destination file, the copies that were given up on, and that FTS has yet to end."""
        self._recent: deque[FtsJob] = deque()
        self._old: list[FtsJob] = []
        """The FTS jobs that are old enough to time out."""
        self._unwanted: list[FtsFile] = []
        self._results: list[tuple[TransferRow, str | None]] = []
        """The output dropbox."""
        self._cooling_off = Timers[TransferRow]()

    def add(self, transfers: list[TransferRow]) -> None:
        if transfers:
            self._run.transfers += transfers
            self._run.created(transfers)
            self._new += transfers
            self._run.wake(ASYNCH, 0)

    def inject(self, jobs: list[JobRow], now: int) -> None:
        """Make a transfer of each output of these finished jobs."""
        made, id_ = [], len(self._run.transfers)
        for job in jobs:
            assert job.site
            route, job.pending = job.task.route(job.site), len(job.outputs)
            for number, key in enumerate(job.outputs, 1):
                transfer = TransferRow(id_, key, route, route.size, number, job, now, now)
                job.transfers += (transfer,)
                made.append(transfer)
                id_ += 1
        self.add(made)

    def kill(self, job: JobRow, reason: str, states: Iterable[State]) -> None:
        for transfer in job.transfers:
            if transfer.state in states:
                self._run.move(transfer, KILLED, reason)
                if transfer.copy:
                    self._abandon(transfer.copy)
                if file := self.abandoned.get(transfer.file):
                    self._unwanted.append(file)
                    self._run.wake(MONITOR, 0)

    def asynch_transfer(self, now: int) -> None:
        run, fts, abandoned = self._run, self.fts, self.abandoned
        new, self._new = self._new, []
        new.sort(key=BY_ID)
        new.sort(key=_SINCE)  # oldest first; two sorts on integers beat one on tuples
        groups: defaultdict[object, list[TransferRow]] = defaultdict(list)
        for transfer in new:
            if transfer.state is not NEW:  # it was killed
                continue
            if abandoned and transfer.file in abandoned:
                abandoned[transfer.file].next_writer = transfer
            else:
                groups[transfer.route.group].append(transfer)
        fts.advance(now)
        for group in groups.values():
            for first in range(0, len(group), self._files_per_job):
                self._hand_over(group[first : first + self._files_per_job], now)
        run.wake(MONITOR, min(now + self._earliest_timeout, fts.next_event()))

    def _hand_over(self, transfers: list[TransferRow], now: int) -> None:
        """As one FTS job."""
        run, job, doom = self._run, self.fts.new_job(transfers[0].route.link, now), None
        for transfer in transfers:
            if self._poisoned:
                doom = poison_error(run.scenario, transfer.name, transfer.file, now)
            file = transfer.copy = FtsFile(transfer, transfer.attempt, job, doom)
            job.files.append(file)
            run.move(transfer, ACQUIRED)
            run.submissions[transfer.route].append(now)
        job.unreported = len(transfers)
        if self._earliest_timeout < NEVER:
            self._recent.append(job)
        self.fts.submit(job, now)

    def fts_monitor(self, now: int) -> None:
        fts = self.fts
        fts.advance(now)
        for file in fts.ended:
            if not file.reported:
                self._stop_following(file)
                self._results.append((file.transfer, file.failure))
                continue
            del self.abandoned[file.transfer.file]
            if file.next_writer:
                self._new.append(file.next_writer)
                self._run.wake(ASYNCH, now)
        fts.ended.clear()
        next_timeout = self._time_out(now)
        if self._unwanted:
            fts.cancel(self._unwanted, now)
            self._unwanted = []
        if self._results:
            self._run.wake(REPORTER, now)
        self._run.wake(MONITOR, min(next_timeout, fts.next_event()))

    def _time_out(self, now: int) -> int:
        """Give up on the files that are overdue, and say when the next may be."""
        recent, age = self._recent, self._earliest_timeout
        while recent and (not recent[0].unreported or recent[0].submitted + age <= now):
            if (job := recent.popleft()).unreported:
                self._old.append(job)
        due = recent[0].submitted + age if recent else NEVER
        if not self._old:
            return due
        for job in self._old:
            deadline = self._monitor.deadline(job.submitted, job.first_start, job.last_change)
            if deadline > now:
                due = min(due, deadline)
                continue
            for file in job.files:
                if not file.reported:
                    self._abandon(file)
                    self._results.append((file.transfer, FILE_TIMEOUT))
                    if self._monitor.cancel_on_timeout:
                        self._unwanted.append(file)
        self._old = [job for job in self._old if job.unreported]
        return due

    def _abandon(self, file: FtsFile) -> None:
        self.abandoned[file.transfer.file] = file
        self._stop_following(file)

    def _stop_following(self, file: FtsFile) -> None:
        file.reported, file.transfer.copy, job = True, None, file.job
        job.unreported -= 1
        if not job.unreported:
            job.files = []  # which frees them without the garbage collector

    def reporter(self, now: int) -> None:
        run = self._run
        for transfer, error in self._results:
            if transfer.state is not ACQUIRED:  # it was killed
                continue
            if error is None:
                run.move(transfer, DONE)
            elif (wait := self._retries.wait(transfer, error)) is None:
                run.move(transfer, FAILED, error)
            else:
                run.move(transfer, RETRY, error)
                self._cooling_off.add(now + wait, transfer)
                run.wake(RETRY_MANAGER, now + wait)
                continue
            if job := transfer.job:
                job.pending -= 1
                job.lost_output |= error is not None
                if job.node.state is TRANSFERRING:
                    run.wake_node(job.node)
        self._results.clear()

    def retry_manager(self, now: int) -> None:
        run, cooling_off = self._run, self._cooling_off
        for transfer in cooling_off.take(now):
            if transfer.state is RETRY:
                run.cooloffs["transfer"].append((transfer.route.labels, now - transfer.since))
                transfer.attempt += 1
                run.move(transfer, NEW)
                self._new.append(transfer)
        if self._new:
            run.wake(ASYNCH, now)
        run.wake(RETRY_MANAGER, cooling_off.first())
