"""dagman, submitd and the job wrapper in the fast engine."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from heapq import heappop, heappush
from operator import attrgetter

from gridfleet.common.rng import key_of
from gridfleet.common.states import NODE, TRANSFER, Job, Node, State
from gridfleet.core.jobs import poisoned_exit_code
from gridfleet.core.queue_shares import allot, queue_target
from gridfleet.core.status_sequence import RunOutcome
from gridfleet.daemons.dagman import Dagman
from gridfleet.daemons.job_wrapper import JobWrapper, crs_error
from gridfleet.daemons.submitd import Submitd, loss
from gridfleet.fast.condor import FastCondor
from gridfleet.fast.draws import TaskDraws
from gridfleet.fast.rows import JobRow, JobRun, NodeRow
from gridfleet.fast.stage_out import StageOut
from gridfleet.fast.state import ARRIVALS, BY_ID, DAGMAN, SUBMITD, WRAPPER, RunState, Timers
from gridfleet.settings.faults import FaultKind
from gridfleet.settings.grid import includes

QUEUED, SUBMITTED, IN_A_SLOT, DONE = Job.QUEUED, Job.SUBMITTED, Job.IMPORTING, Job.DONE

KILLED, RETRY, RUNNING, SUCCEEDED = Job.KILLED, Job.RETRY, Node.RUNNING, RunOutcome.DONE

_MAY_START = (Node.UNSUBMITTED, Node.COOLOFF)
_MOST_JOBS = 2**40
"""A job's rank in its queue is its id, less its priority times this."""


class _Pool:
    """The jobs that may run at the same sites, by their queue."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.queued: defaultdict[str, list[int]] = defaultdict(list)
        """Heaps of ranks: the highest priority and then the oldest is first. None is empty."""
        self.idle = Counter[str]()
        self.running = Counter[str]()
        """All jobs at its sites, whichever their pool."""


class Jobs:
    on_end: Callable[[NodeRow], None]
    """PostJob's. It is told when a node's job has ended."""

    def __init__(self, run: RunState, stage_out: StageOut) -> None:
        scenario = run.scenario
        self._run = run
        self._stage_out = stage_out
        self._dagman = scenario.table_of(Dagman)
        self._submitd = scenario.table_of(Submitd)
        self._wrapper = scenario.table_of(JobWrapper)
        self._sequence = cache(partial(self._wrapper.sequence, scenario))
        self._poisoned = bool(scenario.faults_of(FaultKind.POISON))
        self._priorities = {queue.name: queue.priority for queue in scenario.queues}
        self._condor = FastCondor(run)
        self._pools: dict[tuple[str, ...], _Pool] = {}
        self._pools_at: defaultdict[str | None, list[_Pool]] = defaultdict(list)
        for sites in {ad.sites for ad in run.draws.ads}:
            pool = self._pools[sites] = _Pool(sum(scenario.farm[site] for site in sites))
            for site in sites:
                self._pools_at[site].append(pool)
        self._nodes_of: dict[TaskDraws, list[NodeRow]] = {}
        self._unsubmitted = Timers[NodeRow]()
        self._cooling_off = Timers[NodeRow]()
        self._to_queue = Timers[JobRow]()
        self._to_kill: list[tuple[TaskDraws, str]] = []
        self._lost: list[JobRun] = []
        self.withdrawals: list[JobRun] = []

    def add(self, now: int, task: TaskDraws, numbers: Iterable[int]) -> None:
        run, nodes = self._run, self._nodes_of.setdefault(task, [])
        first, apart = now + self._dagman.prejob_delay, task.spec.release_every
        for number in numbers:
            node = NodeRow(len(run.nodes), task.node_keys[number - 1], task, number, now, now)
            run.nodes.append(node)
            nodes.append(node)
            run.created(node)
            self._unsubmitted.add(first + number * apart, node)
        run.wake(DAGMAN, first + apart)

    def cool_off(self, node: NodeRow, until: int) -> None:
        self._cooling_off.add(until, node)
        self._run.wake(DAGMAN, until)

    def kill(self, task: TaskDraws, reason: str) -> None:
        self._to_kill.append((task, reason))
        self._run.wake(DAGMAN, 0)

    def dagman(self, now: int) -> None:
        while self._to_kill:
            self._kill_nodes(*self._to_kill.pop())
        for waiting in (self._cooling_off, self._unsubmitted):
            for node in waiting.take(now):
                if node.state in _MAY_START:
                    self._start(node, now)
            if waiting.times:
                self._run.wake(DAGMAN, waiting.times[0])
        if self._to_queue.times:
            self._run.wake(SUBMITD, self._to_queue.times[0])

    def _start(self, node: NodeRow, now: int) -> None:
        run, last, avoid = self._run, node.job, None
        if last:
            run.cooloffs["node"].append((node.task.labels, now - node.since))
            node.attempt += 1
            if includes(self._dagman.change_site_after, last.exit_code):
                avoid = last.site
            key, outputs = node.task.keys(node.key, node.attempt)
        else:
            key, outputs = node.task.first_keys[node.number - 1]
        job = node.job = JobRow(
            len(run.jobs), key, node, node.attempt, now, now, avoid, last, outputs
        )
        run.jobs.append(job)
        self._to_queue.add(now, job)
        node.deadline, node.deferrals = None, 0
        run.move(node, RUNNING)

    def _kill_nodes(self, task: TaskDraws, reason: str) -> None:
        for node in self._nodes_of[task]:
            if node.state not in NODE.live:
                continue
            self._run.move(node, Node.KILLED, reason)
            if job := node.job:
                if job.state in (SUBMITTED, IN_A_SLOT):
                    self.withdrawals.append(job.runs[-1])
                if job.state not in (DONE, Job.ERROR, Job.KILLED):
                    self._end(job, Job.KILLED, reason, None)
                self._stage_out.kill(job, reason, TRANSFER.live)
        queued, queue = self._pools[task.ad.sites].queued, task.spec.queue
        ranks, jobs = queued.pop(queue, ()), self._run.jobs
        if left := sorted(rank for rank in ranks if jobs[rank % _MOST_JOBS].state is QUEUED):
            queued[queue] = left
        self._run.wake(SUBMITD, 0)

    def submitd(self, now: int) -> None:
        condor = self._condor
        condor.advance(now)
        if self._lost or condor.expired:
            for run in (*self._lost, *condor.expired):
                if run.cut and run.job.state in (SUBMITTED, IN_A_SLOT):
                    self._end(run.job, *loss(run.cut, run.site, run.exit_code))
            self._lost, condor.expired = [], []
        if self.withdrawals:
            condor.remove(self.withdrawals, now)
            self.withdrawals = []
        for job in self._to_queue.take(now):
            self._queue(job)
        admitted = [
            job for pool in self._pools.values() if pool.queued for job in self._admit(pool)
        ]
        if admitted:
            admitted.sort(key=BY_ID)
            condor.submit([self._submission(job, now) for job in admitted], now)
        self._follow_condor()

    def _queue(self, job: JobRow) -> None:
        if job.state is KILLED:
            return
        if job.runs:
            job.attempt += 1
            job.site = job.exit_code = None
        job.state, ad = QUEUED, job.node.task.ad
        queue = self._pools[ad.sites].queued[job.node.task.spec.queue]
        heappush(queue, job.id - ad.priority * _MOST_JOBS)

    def _admit(self, pool: _Pool) -> list[JobRow]:
        scaling = self._submitd.q_empty, self._submitd.q_full
        room = queue_target(pool.slots, pool.running.total(), *scaling) - pool.idle.total()
        places = {queue: len(jobs) for queue, jobs in pool.queued.items()}
        if room < sum(places.values()):
            self._run.held_back = True
        if room <= 0:
            return []
        if len(places) > 1:
            places = allot(room, places, pool.running + pool.idle, self._priorities)
        admitted = []
        for queue, count in places.items():
            jobs, count = pool.queued[queue], min(count, room)
            admitted += [self._run.jobs[heappop(jobs) % _MOST_JOBS] for _ in range(count)]
            pool.idle[queue] += count
            if not jobs:
                del pool.queued[queue]
        return admitted

    def _submission(self, job: JobRow, now: int) -> JobRun:
        state, forced = self._run, None
        if self._poisoned:
            forced = poisoned_exit_code(state.scenario, job.name, key_of(job.node.name), now)
        avoid = job.avoid
        if avoid and avoid in state.scenario.sites_for(job.node.task.ad.sites, avoid, now):
            avoid = None
        run = JobRun(len(state.job_runs), job, job.attempt, now, forced, avoid)
        state.job_runs.append(run)
        job.runs += (run,)
        job.state = SUBMITTED
        return run

    def job_wrapper(self, now: int) -> None:
        condor = self._condor
        condor.advance(now)
        for run in condor.started:
            if (job := run.job).state is SUBMITTED:
                task = job.node.task
                job.state, job.site = IN_A_SLOT, run.site
                self._pools[task.ad.sites].idle[task.spec.queue] -= 1
                for pool in self._pools_at[run.site]:
                    pool.running[task.spec.queue] += 1
        condor.started.clear()
        condor.ended.sort(key=attrgetter("job.id"))
        for run in condor.ended:
            if run.cut:
                self._lost.append(run)
            elif run.job.state is IN_A_SLOT:
                self._finish(run, now)
        condor.ended.clear()
        if self._lost or any(pool.queued for pool in self._pools.values()):
            self._run.wake(SUBMITD, now)
        self._follow_condor()

    def _finish(self, run: JobRun, now: int) -> None:
        job, settings, scenario = run.job, self._wrapper, self._run.scenario
        assert run.timeline
        ending, has_output = run.timeline.ending, job.node.task.ad.has_output
        end = ending, run.timeline.failover, run.timeline.detail
        sequence = self._sequence(end, has_output, job.reschedules < settings.max_reschedules)
        if sequence.outcome is SUCCEEDED:
            self._end(job, DONE, None, 0)
            if settings.injects(scenario, job.key, job.attempt):
                self._stage_out.inject(job, now)
        elif sequence.outcome is RunOutcome.FAILED:
            error = crs_error(ending, sequence, run.exit_code)
            self._end(job, Job.ERROR, error, run.exit_code or None)
        else:
            self._end(job, Job.RETRY, sequence.cause, None)
            self._to_queue.add(now + settings.delay(job.reschedules), job)
            job.reschedules += 1

    def _end(self, job: JobRow, state: State, reason: str | None, exit_code: int | None) -> None:
        task = job.node.task
        if job.state is IN_A_SLOT:
            for pool in self._pools_at[job.site]:
                pool.running[task.spec.queue] -= 1
        elif job.state is SUBMITTED:
            self._pools[task.ad.sites].idle[task.spec.queue] -= 1
        job.state, job.since, job.reason, job.exit_code = state, self._run.now, reason, exit_code
        if state is not RETRY:
            self.on_end(job.node)

    def _follow_condor(self) -> None:
        """Wake the wrapper and submitd for what Condor has done, or does next."""
        run, condor = self._run, self._condor
        if condor.started or condor.ended:
            run.wake(WRAPPER, 0)
        elif condor.events:
            run.wake(WRAPPER, condor.events[0][0])
        run.wake(SUBMITD, 0 if condor.expired else condor.next_expiry())
        if self._to_queue.times:
            run.wake(SUBMITD, self._to_queue.times[0])

    def stop(self) -> None:
        """Bring Condor up to the time limit, and each job in a slot to its last relayed step."""
        run = self._run
        self._condor.advance(run.until - run.until % run.intervals[ARRIVALS])
        relayed = run.until - run.until % run.intervals[WRAPPER]
        for job in run.jobs:
            if job.state is IN_A_SLOT and (timeline := (last := job.runs[-1]).timeline):
                steps = (timeline.imported, Job.RUNNING), (timeline.executed, Job.EXPORTING)
                for time, state in steps:
                    if (reached := last.at(time)) is not None and reached <= relayed:
                        job.state = state
