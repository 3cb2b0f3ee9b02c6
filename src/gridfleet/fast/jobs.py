"""dagman, submitd and the job wrapper in the fast engine."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Iterable
from copy import copy
from functools import cache, partial

from gridfleet.common.rng import key_of
from gridfleet.common.states import NODE, TRANSFER, Job, Node, State
from gridfleet.common.units import NEVER
from gridfleet.core.jobs import KILLABLE, poisoned_exit_code
from gridfleet.core.queue_shares import allot, queue_target
from gridfleet.core.status_sequence import RunOutcome
from gridfleet.daemons.dagman import Dagman
from gridfleet.daemons.job_wrapper import JobWrapper, crs_error
from gridfleet.daemons.submitd import Submitd, loss
from gridfleet.fast.condor import FastCondor
from gridfleet.fast.draws import TaskDraws
from gridfleet.fast.rows import JobRow, NodeRow
from gridfleet.fast.stage_out import StageOut
from gridfleet.fast.state import ARRIVALS, BY_ID, DAGMAN, SUBMITD, WRAPPER, RunState, Timers
from gridfleet.settings.faults import FaultKind
from gridfleet.settings.grid import includes

# Python 3.11 is slow to look up the member of an enum.
QUEUED, SUBMITTED, IN_A_SLOT, DONE = Job.QUEUED, Job.SUBMITTED, Job.IMPORTING, Job.DONE
JOB_KILLED, JOB_RETRY, SUCCEEDED = Job.KILLED, Job.RETRY, RunOutcome.DONE
RUNNING, NODE_KILLED = Node.RUNNING, Node.KILLED


def _rank(job: JobRow) -> tuple[int, int]:
    """In its queue, the highest priority and then the oldest is first."""
    return -job.task.priority, job.id


class _Pool:
    """The jobs that may run at the same sites, by their queue."""

    def __init__(self) -> None:
        self.queued: defaultdict[str, list[JobRow]] = defaultdict(list)
        """In the order of their ranks. None is empty."""
        self.idle: defaultdict[str, int] = defaultdict(int)


class Jobs:
    def __init__(self, run: RunState, stage_out: StageOut) -> None:
        scenario = run.scenario
        self._run = run
        self._stage_out = stage_out
        self._dagman = scenario.table_of(Dagman)
        self._submitd = scenario.table_of(Submitd)
        self._wrapper = scenario.table_of(JobWrapper)
        self._sequence = cache(partial(self._wrapper.sequence, scenario))
        self._poisoned = bool(scenario.faults_of(FaultKind.POISON))
        self._drains = bool(scenario.faults_of(FaultKind.DRAIN))
        self._sites_for = cache(scenario.sites_for)
        self._priorities = {queue.name: queue.priority for queue in scenario.queues}
        self._condor = FastCondor(run)
        self._pools = {ad.site_set: _Pool() for ad in run.draws.ads}
        self._running: dict[str | None, defaultdict[str, int]]
        self._running = {site: defaultdict(int) for site in scenario.farm}
        """By site and queue."""
        self._nodes_of: defaultdict[TaskDraws, list[NodeRow]] = defaultdict(list)
        self._unsubmitted = Timers[NodeRow]()
        self._cooling_off = Timers[NodeRow]()
        self._rescheduled = Timers[JobRow]()
        self._to_kill: list[tuple[TaskDraws, str]] = []
        self._created: list[JobRow] = []
        self._lost: list[JobRow] = []
        self.withdrawals: list[JobRow] = []

    def add(self, now: int, task: TaskDraws, numbers: Iterable[int]) -> None:
        run, keys = self._run, task.node_keys
        first, apart = now + self._dagman.prejob_delay, task.spec.release_every
        numbered = enumerate(numbers, len(run.nodes))
        nodes = [NodeRow(id_, keys[n - 1], task, n, now, now) for id_, n in numbered]
        for node in nodes:
            self._unsubmitted.add(first + node.number * apart, node)
        self._nodes_of[task] += nodes
        run.nodes += nodes
        run.created(nodes)
        run.wake(DAGMAN, first + apart)

    def cool_off(self, node: NodeRow, until: int) -> None:
        self._cooling_off.add(until, node)
        self._run.wake(DAGMAN, until)

    def kill(self, task: TaskDraws, reason: str) -> None:
        self._to_kill.append((task, reason))
        self._run.wake(DAGMAN, 0)

    def dagman(self, now: int) -> None:
        run, jobs = self._run, self._run.jobs
        while self._to_kill:
            self._kill_nodes(*self._to_kill.pop())
        for node in self._cooling_off.take(now) + self._unsubmitted.take(now):
            if node.state is NODE_KILLED:
                continue
            task, last = node.task, node.job
            if last:
                run.cooloffs["node"].append((task.labels, now - node.since))
                node.attempt += 1
                node.deadline, node.deferrals = None, 0
                key, outputs = task.later_keys(node.key, node.attempt)
            else:
                key, outputs = task.first_keys[node.number - 1]
            node.job = JobRow(len(jobs), key, node, task, node.attempt, now, now, last, outputs)
            jobs.append(node.job)
            self._created.append(node.job)
            run.move(node, RUNNING)
        run.wake(DAGMAN, min(self._cooling_off.first(), self._unsubmitted.first()))
        if self._created:
            run.wake(SUBMITD, 0)

    def _kill_nodes(self, task: TaskDraws, reason: str) -> None:
        for node in self._nodes_of[task]:
            if node.state not in NODE.live:
                continue
            self._run.move(node, NODE_KILLED, reason)
            if job := node.job:
                if job.state in (SUBMITTED, IN_A_SLOT):
                    self.withdrawals.append(job)
                if job.state in KILLABLE:
                    self._end(job, Job.KILLED, reason, None)
                self._stage_out.kill(job, reason, TRANSFER.live)
        queued = self._pools[task.sites].queued
        if left := [job for job in queued.pop(task.queue, ()) if job.state is QUEUED]:
            queued[task.queue] = left
        self._run.wake(SUBMITD, 0)

    def submitd(self, now: int) -> None:
        condor = self._condor
        condor.advance(now)
        self._reconcile()
        if self.withdrawals:
            condor.remove(self.withdrawals, now)
            self.withdrawals = []
        for job in self._created + self._rescheduled.take(now):
            if job.state is not JOB_KILLED:
                if job.timeline:
                    _begin_next_run(job)
                job.state, task = QUEUED, job.task
                queue = self._pools[task.sites].queued[task.queue]
                if not queue or (queue[-1].task is task and queue[-1].id < job.id):
                    queue.append(job)
                else:
                    insort(queue, job, key=_rank)
        self._created = []
        admitted = []
        for sites, pool in self._pools.items():
            if pool.queued:
                admitted += self._admit(sites, pool)
        if admitted:
            admitted.sort(key=BY_ID)
            for job in admitted:
                job.state = SUBMITTED
                if job.earlier or self._poisoned:
                    self._restrict(job, now)
            condor.submit(admitted, now)
        self._follow_condor()

    def _reconcile(self) -> None:
        """End the jobs whose runs Condor has lost."""
        for job in self._lost + self._condor.expired:
            if job.cut and job.state in (SUBMITTED, IN_A_SLOT):
                idle_exit_code = self._run.scenario.grid.condor.idle_exit_code
                code = job.timeline.exit_code if job.timeline else idle_exit_code
                self._end(job, *loss(job.cut, job.slot, code))
        self._lost, self._condor.expired = [], []

    def _admit(self, sites: frozenset[str], pool: _Pool) -> list[JobRow]:
        run, active = self._run, Counter(pool.idle)
        slots, idle = sum(map(run.scenario.farm.__getitem__, sites)), active.total()
        for site in sites:
            for queue, count in self._running[site].items():
                active[queue] += count
        scaling = self._submitd.q_empty, self._submitd.q_full
        room = queue_target(slots, active.total() - idle, *scaling) - idle
        places = {queue: len(jobs) for queue, jobs in pool.queued.items()}
        if room < sum(places.values()):
            run.held_back = True
        if room <= 0:
            return []
        if len(places) > 1:
            places = allot(room, places, active, self._priorities)
        admitted = []
        for queue, count in places.items():
            jobs, count = pool.queued[queue], min(count, room)
            admitted += jobs[:count]
            del jobs[:count]
            pool.idle[queue] += count
            if not jobs:
                del pool.queued[queue]
        return admitted

    def _restrict(self, job: JobRow, now: int) -> None:
        """Tell Condor which site the job avoids, and whether it is bound to fail."""
        scenario, last = self._run.scenario, job.earlier
        if last and last.site and includes(self._dagman.change_site_after, last.exit_code):
            allowed = self._sites_for(job.task.ad.sites, last.site, now if self._drains else 0)
            job.avoid = None if last.site in allowed else last.site
        if self._poisoned:
            identity = key_of(job.node.name)
            job.forced_exit_code = poisoned_exit_code(scenario, job.name, identity, now)

    def job_wrapper(self, now: int) -> None:
        condor, scenario, settings = self._condor, self._run.scenario, self._wrapper
        condor.advance(now)
        for job in condor.started:
            if job.state is SUBMITTED:
                job.state, job.site, task = IN_A_SLOT, job.slot, job.task
                self._pools[task.sites].idle[task.queue] -= 1
                self._running[job.site][task.queue] += 1
        done, most_runs = [], settings.max_reschedules + 1
        for job in sorted(condor.ended, key=BY_ID):
            if job.cut:
                self._lost.append(job)
            elif job.state is IN_A_SLOT and (timeline := job.timeline):
                end = timeline.ending, timeline.failover, timeline.detail
                sequence = self._sequence(end, bool(job.outputs), job.attempt < most_runs)
                if sequence.outcome is SUCCEEDED:
                    self._end(job, DONE, None, 0)
                    done.append(job)
                elif sequence.outcome is RunOutcome.FAILED:
                    error = crs_error(timeline.ending, sequence, timeline.exit_code)
                    self._end(job, Job.ERROR, error, timeline.exit_code or None)
                else:
                    self._end(job, JOB_RETRY, sequence.cause, None)
                    self._rescheduled.add(now + settings.delay(job.attempt - 1), job)
        if settings.injection_failure_rate:
            done = [job for job in done if settings.injects(scenario, job.key, job.attempt)]
        self._stage_out.inject(done, now)
        condor.started, condor.ended = [], []
        if self._lost or any(pool.queued for pool in self._pools.values()):
            self._run.wake(SUBMITD, now)
        self._follow_condor()

    def _end(self, job: JobRow, state: State, reason: str | None, exit_code: int | None) -> None:
        if job.state is IN_A_SLOT:
            self._running[job.site][job.task.queue] -= 1
        elif job.state is SUBMITTED:
            self._pools[job.task.sites].idle[job.task.queue] -= 1
        job.state, job.reason, job.exit_code = state, reason, exit_code
        job.since = self._run.now
        if state is not JOB_RETRY and job.node.state is RUNNING:
            self._run.wake_node(job.node)

    def _follow_condor(self) -> None:
        """Wake the wrapper and submitd for what Condor has done, or does next."""
        run, condor = self._run, self._condor
        run.wake(WRAPPER, 0 if condor.started or condor.ended else condor.events.first())
        run.wake(SUBMITD, 0 if condor.expired else condor.next_expiry())
        run.wake(SUBMITD, self._rescheduled.first())

    def stop(self) -> None:
        """Bring Condor up to the time limit, and each job in a slot to its last relayed step."""
        run = self._run
        self._condor.advance(run.until - run.until % run.intervals[ARRIVALS])
        relayed = run.until - run.until % run.intervals[WRAPPER]
        for job in run.jobs:
            if job.state is IN_A_SLOT and (timeline := job.timeline):
                steps = (timeline.imported, Job.RUNNING), (timeline.executed, Job.EXPORTING)
                for time, state in steps:
                    if (reached := job.at(time)) is not None and reached <= relayed:
                        job.state = state


def _begin_next_run(job: JobRow) -> None:
    job.earlier_runs += (copy(job),)
    job.attempt += 1
    job.site = job.slot = job.timeline = None
    job.queued = job.started = job.ends = NEVER
