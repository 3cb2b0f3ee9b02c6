"""PostJob in the fast engine. It follows daemons/post_job.py step by step."""

from collections import Counter
from heapq import heappop, heappush
from operator import attrgetter

from gridfleet.common.rng import KeyedRng
from gridfleet.common.states import TRANSFER, Job, Node, State
from gridfleet.common.units import NEVER, next_multiple
from gridfleet.daemons import post_job
from gridfleet.daemons.post_job import NodeFailure, PostJobExit
from gridfleet.fast.draws import TaskDraws
from gridfleet.fast.jobs import Jobs
from gridfleet.fast.rows import JobRow, NodeRow
from gridfleet.fast.stage_out import StageOut
from gridfleet.fast.state import POST_JOB, RunState

RUNNING, DEFERRED, TRANSFERRING = Node.RUNNING, Node.DEFERRED, Node.TRANSFERRING

_LIVE = frozenset(TRANSFER.live)
_SUCCESS = PostJobExit.DONE.reason()
_STATE = attrgetter("state")
_BY_DUE = attrgetter("due", "id")

Failures = list[NodeFailure[NodeRow]]


class FastPostJob:
    def __init__(self, run: RunState, jobs: Jobs, stage_out: StageOut) -> None:
        self._run = run
        self._jobs = jobs
        self._stage_out = stage_out
        self._settings = run.scenario.table_of(post_job.PostJob)
        self._poll = self._settings.transfer_poll
        self._due: dict[NodeRow, None] = {}
        self._later: list[tuple[int, int, NodeRow]] = []
        """A heap of due times. One that is no longer its node's is out of date."""
        self._done = Counter[TaskDraws]()
        self._failed = Counter[TaskDraws]()
        self._killed: set[TaskDraws] = set()
        jobs.on_end, stage_out.on_end = self.job_ended, self.transfer_ended

    def job_ended(self, node: NodeRow) -> None:
        if node.state is RUNNING:
            self._wake(node)

    def transfer_ended(self, node: NodeRow) -> None:
        if node.state is TRANSFERRING:
            self._wake(node)

    def _wake(self, node: NodeRow) -> None:
        if node.due > self._run.now:
            node.due = self._run.now
        if not self._due:
            self._run.wake(POST_JOB, 0)
        self._due[node] = None

    def post_job(self, now: int) -> None:
        due, later = self._due, self._later
        while later and (later[0][0] <= now or later[0][0] != later[0][2].due):
            time, _, node = heappop(later)
            if node.due == time:
                due[node] = None
        nodes = sorted(due, key=_BY_DUE)
        due.clear()
        by_state: dict[State, list[NodeRow]] = {RUNNING: [], DEFERRED: [], TRANSFERRING: []}
        for node in nodes:
            if node.state in by_state:
                by_state[node.state].append(node)
        running, deferred, transferring = by_state.values()
        if running:
            self._check_jobs(running, now)
        if deferred:
            self._inject_transfers(deferred, now)
        if due:  # those that have just begun to transfer
            transferring = sorted([*transferring, *due], key=_BY_DUE)
            due.clear()
        if transferring:
            self._await_transfers(transferring, now)
        while later and later[0][0] != later[0][2].due:
            heappop(later)
        if later:
            self._run.wake(POST_JOB, later[0][0])

    def _check_jobs(self, nodes: list[NodeRow], now: int) -> None:
        settings, with_output = self._settings, []
        failures: Failures = []
        for node in nodes:
            job = _job(node)
            if job.state is Job.DONE:
                if node.task.ad.has_output:
                    with_output.append(node)
                else:
                    self._succeed(node)
            elif job.state is not Job.HELD:
                failures.append(
                    self._within_budget(settings.job_failure(node, job.exit_code, job.reason))
                )
            elif job.since + settings.held_limit <= now:
                job.state, job.exit_code = Job.KILLED, settings.held_exit_code
                failures.append(settings.held_failure(node))
            else:
                self._look_again(node, job.since + settings.held_limit)
        if with_output:
            self._inject_transfers(with_output, now)
        self._retry_nodes(failures, now)

    def _inject_transfers(self, nodes: list[NodeRow], now: int) -> None:
        settings, to_inject = self._settings, []
        failures: Failures = []
        for node in nodes:
            job, rate = _job(node), settings.injection_failure_rate
            if node.deadline is None:
                since = job.transfers[0].created if job.transfers else now
                node.deadline = since + settings.timeout
            if job.transfers:
                self._run.move(node, TRANSFERRING)
                self._look_again(node, max(node.deadline, now) if _pending(job) else now)
            elif node.deadline <= now:
                failures.append(NodeFailure(node, post_job.INJECTION_TIMED_OUT, recoverable=False))
            elif not (rate and self._rng(node).happens(f"injection {node.deferrals}", rate)):
                to_inject.append(job)
                node.deadline = now + settings.timeout
                self._run.move(node, TRANSFERRING)
                self._look_again(node, now)
            elif settings.defer_failed_injection or node.state is DEFERRED:
                node.deferrals += 1
                self._run.move(node, DEFERRED, PostJobExit.DEFER.reason(post_job.INJECTION_FAILED))
                self._look_again(node, now + settings.defer)
            else:
                failures.append(NodeFailure(node, post_job.INJECTION_FAILED))
        for job in sorted(to_inject, key=attrgetter("id")):
            self._stage_out.inject(job, now)
        self._retry_nodes(failures, now)

    def _await_transfers(self, nodes: list[NodeRow], now: int) -> None:
        settings, rate = self._settings, self._settings.metadata_failure_rate
        failures: Failures = []
        for node in nodes:
            job, next_poll = (
                _job(node),
                node.since + next_multiple(node.due - node.since, self._poll),
            )
            assert node.deadline is not None
            if next_poll > now:
                self._look_again(node, next_poll)
            elif _pending(job):
                if node.deadline > now:
                    self._look_again(node, node.deadline)
                    continue
                killable = post_job.killable(self._run.scenario)
                self._stage_out.kill(job, post_job.TIMED_OUT, killable)
                failures.append(NodeFailure(node, post_job.TIMED_OUT, recoverable=False))
            elif errors := [each.reason for each in job.transfers if each.reason]:
                failures.append(settings.transfer_failure(node, errors))
            elif rate and self._rng(node).happens("metadata", rate):
                failures.append(NodeFailure(node, post_job.METADATA_FAILED))
            else:
                self._succeed(node)
        self._retry_nodes(failures, now)

    def _succeed(self, node: NodeRow) -> None:
        self._run.move(node, Node.DONE, _SUCCESS)
        node.due = NEVER
        self._done[node.task] += 1

    def _retry_nodes(self, failures: Failures, now: int) -> None:
        for failure in failures:
            node, reported = failure.node, _reported(_job(failure.node))
            _, error, recoverable, code = self._settings.after_run_of(failure, reported)
            policy, node.due = self._run.scenario.retry.node, NEVER
            if recoverable and (wait := policy.wait(self._rng(node), error, code)) is not None:
                self._run.move(node, Node.COOLOFF, PostJobExit.RETRY.reason(error))
                self._jobs.cool_off(node, now + wait)
            else:
                status = PostJobExit.ABORT_TASK if self._aborts(node.task) else PostJobExit.FAILED
                self._run.move(node, Node.FAILED, status.reason(error))
                self._failed[node.task] += 1

    def _within_budget(self, failure: NodeFailure[NodeRow]) -> NodeFailure[NodeRow]:
        job: JobRow | None = _job(failure.node)
        budget = self._settings.budget(self._run.scenario)
        if budget is None or not job or not job.exit_code or _reported(job) is None:
            return failure
        spent = 0
        while job:
            spent += sum(run.ends - run.started for run in job.runs if run.site)
            job = job.earlier
        return failure.after_spending(spent, budget)

    def _aborts(self, task: TaskDraws) -> bool:
        limit, done, failed = task.spec.failure_limit, self._done[task], self._failed[task]
        if limit is None or task in self._killed or not post_job.too_many(done, failed + 1, limit):
            return False
        self._killed.add(task)
        self._jobs.kill(task, post_job.PAST_FAILURE_LIMIT)
        return True

    def _look_again(self, node: NodeRow, time: int) -> None:
        node.due = time
        if time <= self._run.now:
            self._due[node] = None
        elif time < NEVER:
            heappush(self._later, (time, node.id, node))

    def _rng(self, node: NodeRow) -> KeyedRng:
        return self._run.scenario.rng(node.key, node.attempt)


def _job(node: NodeRow) -> JobRow:
    assert node.job
    return node.job


def _pending(job: JobRow) -> bool:
    return not _LIVE.isdisjoint(map(_STATE, job.transfers))


def _reported(job: JobRow) -> int | None:
    """The time from the payload's start in its last run, if that left a job report."""
    timeline = job.runs[-1].timeline
    if not timeline or timeline.cut or timeline.imported is None:
        return None
    return timeline.ends - timeline.imported
