"""PostJob in the fast engine. It follows daemons/post_job.py step by step."""

from collections import Counter, defaultdict
from heapq import heappop

from gridfleet.common.rng import KeyedRng
from gridfleet.common.states import Job, Node
from gridfleet.common.units import NEVER, next_multiple
from gridfleet.daemons import post_job
from gridfleet.daemons.post_job import NodeFailure, PostJobExit
from gridfleet.fast.draws import TaskDraws
from gridfleet.fast.jobs import Jobs
from gridfleet.fast.rows import JobRow, NodeRow
from gridfleet.fast.stage_out import StageOut
from gridfleet.fast.state import BY_ID, POST_JOB, RunState, Timers

RUNNING, DEFERRED, TRANSFERRING = Node.RUNNING, Node.DEFERRED, Node.TRANSFERRING
DONE, JOB_DONE = Node.DONE, Job.DONE

_SUCCESS = PostJobExit.DONE.reason()

Failures = list[NodeFailure[NodeRow]]


class FastPostJob:
    def __init__(self, run: RunState, jobs: Jobs, stage_out: StageOut) -> None:
        self._run = run
        self._jobs = jobs
        self._stage_out = stage_out
        self._settings = run.scenario.table_of(post_job.PostJob)
        self._later = Timers[NodeRow]()
        """A time that is no longer its node's `due` is out of date."""
        self._done: defaultdict[TaskDraws, int] = defaultdict(int)
        self._failed = Counter[TaskDraws]()
        self._killed: set[TaskDraws] = set()

    def post_job(self, now: int) -> None:
        due, later = self._run.due_nodes, self._later
        for node in later.take(now):
            if node.due <= now:
                due[node] = None
        steps = self._check_jobs, self._inject_transfers, self._await_transfers
        for state, step in zip((RUNNING, DEFERRED, TRANSFERRING), steps, strict=True):
            if nodes := [node for node in due if node.state is state and node.due <= now]:
                step(nodes, now)
        due.clear()
        while later.times:
            time = later.times[0]
            nodes = later.rows[time]
            while nodes and nodes[-1].due != time:
                nodes.pop()
            if nodes:
                self._run.wake(POST_JOB, time)
                break
            del later.rows[heappop(later.times)]

    def _check_jobs(self, nodes: list[NodeRow], now: int) -> None:
        settings, with_output = self._settings, []
        failures: Failures = []
        for node in nodes:
            job = node.job
            assert job
            if job.state is JOB_DONE:
                if job.outputs:
                    with_output.append(node)
                else:
                    self._succeed(node)
            elif job.state is not Job.HELD:
                failure = settings.job_failure(node, job.exit_code, job.reason)
                failures.append(self._within_budget(failure, job))
            elif job.since + settings.held_limit <= now:
                job.state, job.exit_code = Job.KILLED, settings.held_exit_code
                failures.append(settings.held_failure(node))
            else:
                self._look_again(node, job.since + settings.held_limit)
        self._inject_transfers(with_output, now)
        self._retry_nodes(failures, now)

    def _inject_transfers(self, nodes: list[NodeRow], now: int) -> None:
        settings, to_inject = self._settings, []
        timeout, rate = settings.timeout, settings.injection_failure_rate
        failures: Failures = []
        for node in nodes:
            job = node.job
            assert job
            if node.deadline is None:
                node.deadline = (job.since if job.transfers else now) + timeout
            if job.transfers:
                self._run.move(node, TRANSFERRING)
                self._look_again(node, node.deadline if job.pending else now)
            elif node.deadline <= now:
                failures.append(NodeFailure(node, post_job.INJECTION_TIMED_OUT, recoverable=False))
            elif not self._rng(node).happens(f"injection {node.deferrals}", rate):
                to_inject.append(job)
                node.deadline, node.due = now + timeout, now
                self._run.move(node, TRANSFERRING)
            elif settings.defer_failed_injection or node.state is DEFERRED:
                node.deferrals += 1
                self._run.move(node, DEFERRED, PostJobExit.DEFER.reason(post_job.INJECTION_FAILED))
                self._look_again(node, now + settings.defer)
            else:
                failures.append(NodeFailure(node, post_job.INJECTION_FAILED))
        self._stage_out.inject(sorted(to_inject, key=BY_ID), now)
        self._retry_nodes(failures, now)

    def _await_transfers(self, nodes: list[NodeRow], now: int) -> None:
        settings = self._settings
        poll, rate = settings.transfer_poll, settings.metadata_failure_rate
        failures: Failures = []
        for node in nodes:
            job = node.job
            assert job and node.deadline is not None
            if poll and (time := node.since + next_multiple(node.due - node.since, poll)) > now:
                self._look_again(node, time)
            elif job.pending and node.deadline > now:
                self._look_again(node, node.deadline)
            elif job.pending:
                self._stage_out.kill(job, post_job.TIMED_OUT, post_job.killable(self._run.scenario))
                failures.append(NodeFailure(node, post_job.TIMED_OUT, recoverable=False))
            elif job.lost_output:
                errors = [each.reason for each in job.transfers if each.reason]
                failures.append(settings.transfer_failure(node, errors))
            elif rate and self._rng(node).happens("metadata", rate):
                failures.append(NodeFailure(node, post_job.METADATA_FAILED))
            else:
                self._succeed(node)
        self._retry_nodes(failures, now)

    def _succeed(self, node: NodeRow) -> None:
        self._run.move(node, DONE, _SUCCESS)
        node.due = NEVER
        self._done[node.task] += 1

    def _retry_nodes(self, failures: Failures, now: int) -> None:
        for failure in sorted(failures, key=lambda each: (each.node.due, each.node.id)):
            assert failure.node.job
            reported = _reported(failure.node.job)
            node, error, recoverable, code = self._settings.after_run_of(failure, reported)
            policy, node.due = self._run.scenario.retry.node, NEVER
            if recoverable and (wait := policy.wait(self._rng(node), error, code)) is not None:
                self._run.move(node, Node.COOLOFF, PostJobExit.RETRY.reason(error))
                self._jobs.cool_off(node, now + wait)
            else:
                status = PostJobExit.ABORT_TASK if self._aborts(node.task) else PostJobExit.FAILED
                self._run.move(node, Node.FAILED, status.reason(error))
                self._failed[node.task] += 1

    def _within_budget(self, failure: NodeFailure[NodeRow], last: JobRow) -> NodeFailure[NodeRow]:
        budget = self._settings.budget(self._run.scenario)
        if budget is None or not last.exit_code or _reported(last) is None:
            return failure
        runs = (run for job in last.node.jobs() for run in job.runs if run.slot)
        return failure.after_spending(sum(run.ends - run.started for run in runs), budget)

    def _aborts(self, task: TaskDraws) -> bool:
        limit, done, failed = task.spec.failure_limit, self._done[task], self._failed[task]
        if limit is None or task in self._killed or not post_job.too_many(done, failed + 1, limit):
            return False
        self._killed.add(task)
        self._jobs.kill(task, post_job.PAST_FAILURE_LIMIT)
        return True

    def _look_again(self, node: NodeRow, time: int) -> None:
        if time > self._run.now:
            node.due = time
            self._later.add(time, node)
        else:
            node.due = self._run.now

    def _rng(self, node: NodeRow) -> KeyedRng:
        return self._run.scenario.rng(node.key, node.attempt)


def _reported(job: JobRow) -> int | None:
    """The time from the payload's start in its last run, if that left a job report."""
    timeline = job.timeline
    if not timeline or timeline.cut or timeline.imported is None:
        return None
    return timeline.ends - timeline.imported
