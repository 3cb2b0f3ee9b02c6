"""PostJob: decides what becomes of a node when its job has ended.

If the job succeeded, PostJob sees that its transfers exist, waits for them, and then uploads their
metadata. If any of that fails, the node runs again, as long as the error is recoverable and it has
attempts left.
"""

import re
from collections import Counter, defaultdict
from enum import IntEnum
from sqlite3 import Row
from typing import Annotated, Generic, NamedTuple, TypeVar

from pydantic import Field, model_validator

from gridfleet.common.retry import RetryPolicy, mentions
from gridfleet.common.rng import KeyedRng
from gridfleet.common.settings import (
    Duration,
    Limit,
    Names,
    Positive,
    Share,
    Timeout,
    Unit,
    Weight,
    setting,
)
from gridfleet.common.states import TRANSFER, Category, Job, Node, State, Transfer, among
from gridfleet.common.store.transaction import IDS, Transaction, change, ids
from gridfleet.common.units import NEVER, next_multiple, show_duration
from gridfleet.core import jobs, tasks, transfers
from gridfleet.core.daemon import Daemon, DaemonSettings
from gridfleet.core.tasks import JobType, Task
from gridfleet.services.condor import Usage
from gridfleet.settings.grid import ExitCodeFilter, ExitCodeList, includes
from gridfleet.settings.shared import SharedSettings

N = TypeVar("N")

TIMED_OUT = "Cancelled ASO transfer after timeout"
INJECTION_FAILED, INJECTION_TIMED_OUT = "injection failed", "injection timed out"
METADATA_FAILED = "metadata upload failed"
PAST_FAILURE_LIMIT = "its task passed its failure limit"

_FATAL = [50660, 50662, 50664, 50665]
_AT_WORK = (Node.RUNNING, Node.DEFERRED, Node.TRANSFERRING)
_NOT_STARTED = TRANSFER.of(Category.QUEUED)
_DUE = f"""
    SELECT n.id, n.state, n.attempt, n.key, n.task, n.job, n.since, n.due, n.deadline, n.deferrals,
           n.earlier_attempts,
           job.state AS job_state, job.since AS job_since, job.reason AS job_reason, job.exit_code,
           job.created - n.created AS before_job,
           (SELECT min(created) FROM transfer WHERE job = n.job) AS injected,
           EXISTS (SELECT 1 FROM transfer WHERE job = n.job AND +state IN {among(TRANSFER.live)})
               AS pending
    FROM node n LEFT JOIN job ON job.id = n.job
    WHERE n.state = :state AND n.due <= :now
    ORDER BY n.due, n.id
"""
_JOBS_OF = f"SELECT id, node FROM job WHERE node IN {IDS}"
"""No index serves it, so it is asked only of nodes that are old enough to be over budget."""
_ERRORS = f"""
    SELECT job, coalesce(nullif(reason, ''), 'no reason') FROM transfer
    WHERE job IN {IDS} AND state != {Transfer.DONE}
    ORDER BY job, id
"""
_ENDED_NODES = f"""
    SELECT (SELECT count(*) FROM node WHERE task = :task AND state = {Node.DONE}),
           (SELECT count(*) FROM node WHERE task = :task AND state = {Node.FAILED}),
           (SELECT name FROM task WHERE id = :task AND killed IS NULL)
"""

AttemptsByType = Annotated[dict[JobType, Limit], Unit("table of job type = attempts")]


class NodeFailure(NamedTuple, Generic[N]):
    node: N
    error: str
    recoverable: bool = True
    exit_code: int | None = None
    """The job's, if that is what failed."""

    def made_final(self, why: str) -> "NodeFailure[N]":
        if not self.recoverable:
            return self
        return self._replace(error=f"{self.error} {why}", recoverable=False)

    def after_spending(self, spent: int, budget: int) -> "NodeFailure[N]":
        """`spent` is the time in slots of all its node's jobs."""
        if spent <= budget:
            return self
        return self.made_final(f"after over {show_duration(budget)} in all")


Failures = list[NodeFailure[Row]]


def transfer_failed(error: str) -> str:
    """The error of a node whose transfer ended with this."""
    return f"transfer failed: {error}"


class PostJobSettings(DaemonSettings):
    timeout: Timeout = setting("24h", "From injection until it kills the transfers and exits 2.")
    defer: Annotated[Duration, Field(gt=0)] = setting("30m", "How long exit 4 puts it off.")
    defer_while_waiting: bool = setting(
        False, "Look at a node's transfers only every `defer`, as the real PostJob does."
    )
    held_limit: Timeout = setting("7m", "A job held for longer is killed, and its node retried.")
    held_exit_code: Positive | None = setting(
        None, "The exit code of a job killed at `held_limit`."
    )
    injection_failure_rate: Share = setting(0, "PostJob's injections of transfers that fail.")
    defer_failed_injection: bool = setting(
        True, "A failed injection is exit 4. If false, it costs an attempt, as in the real PostJob."
    )
    metadata_failure_rate: Share = setting(0, "Metadata uploads that fail: the node is retried.")
    recoverable_exit_codes: ExitCodeFilter = setting(
        [1, 137, 8020, 8021, 8028, 10034, 50115, 50513, 60307, 60311, 60403],
        "These and their low 8 bits retry the node, as does a job with no exit code.",
    )
    fatal_exit_codes: ExitCodeList = setting(
        _FATAL,
        "These never retry the node. A default is dropped if `recoverable_exit_codes` lists it.",
    )
    max_fail_time: Timeout = setting(
        "never", "A node is not retried if its job reported a longer run, whatever the error."
    )
    wall_time_budget: Weight | None = setting(
        None, "A failed payload is not retried once its node has used this many wall limits."
    )
    max_attempts_by_type: AttemptsByType = setting(
        {}, "Replaces `retry.node.max_attempts` for `Harvesting`, `LogCollect` or `Cleanup` jobs."
    )
    retry_on_transfer_failure: bool = setting(True, "If false, any failed transfer is exit 2.")
    permanent_errors: Names = setting(
        [
            *transfers.PERMANENT_ERRORS,
            "530-login incorrect",
            "all pools are full",
            "could not open connection to",
            "connection refused",
        ],
        "A transfer that failed with one of these phrases is exit 2.",
    )

    @model_validator(mode="before")
    @classmethod
    def _listed_codes_outrank_the_default(cls, table: object) -> object:
        if isinstance(table, dict) and "fatal_exit_codes" not in table:
            listed = re.findall(r"\d+", str(table.get("recoverable_exit_codes")))
            return table | {"fatal_exit_codes": [c for c in _FATAL if str(c) not in listed]}
        return table

    @property
    def transfer_poll(self) -> int:
        """How often it looks at a node's transfers. 0 is in every cycle."""
        return self.defer if self.defer_while_waiting else 0

    def recoverable_transfer(self, error: str) -> bool:
        return self.retry_on_transfer_failure and not mentions(error, self.permanent_errors)

    def recoverable(self, exit_code: int | None) -> bool:
        if not exit_code:
            return True
        listed = includes(self.recoverable_exit_codes, exit_code)
        return listed and exit_code not in self.fatal_exit_codes

    def job_failure(self, node: N, exit_code: int | None, reason: str | None) -> NodeFailure[N]:
        error = f"exit code {exit_code}" if exit_code else reason or "no job report"
        return NodeFailure(node, error, self.recoverable(exit_code), exit_code or None)

    def held_failure(self, node: N) -> NodeFailure[N]:
        code = self.held_exit_code
        error = f"its job was held: exit code {code}" if code else "its job was held"
        return NodeFailure(node, error, self.recoverable(code), code)

    def transfer_failure(self, node: N, errors: list[str]) -> NodeFailure[N]:
        permanent = [error for error in errors if mentions(error, self.permanent_errors)]
        recoverable = all(map(self.recoverable_transfer, errors))
        return NodeFailure(node, transfer_failed((permanent or errors)[0]), recoverable)

    def after_run_of(self, failure: NodeFailure[N], reported: int | None) -> NodeFailure[N]:
        """A failure is final if its job reported a run longer than `max_fail_time`."""
        if (reported or 0) <= self.max_fail_time:
            return failure
        return failure.made_final(f"after a run of over {show_duration(self.max_fail_time)}")

    def budget(self, scenario: SharedSettings) -> int | None:
        """`wall_time_budget` as a time, if there is one."""
        share, wall_limit = self.wall_time_budget, scenario.grid.wrapper.wall_limit
        return None if share is None or wall_limit >= NEVER else round(share * wall_limit)

    def policy(self, default: RetryPolicy, job_type: JobType | None) -> RetryPolicy:
        """`retry.node`, with the limit on attempts for this type of job."""
        if job_type in self.max_attempts_by_type:
            return default.replace(max_attempts=self.max_attempts_by_type[job_type])
        return default


class PostJobExit(IntEnum):
    """The exit statuses of CRAB's PostJob, which tell DAGMan what to do with the node."""

    DONE = 0
    RETRY = 1
    FAILED = 2
    ABORT_TASK = 3
    DEFER = 4

    def reason(self, error: str | None = None) -> str:
        """For history, and only for people to read."""
        return f"exit {self}: {error}" if error else f"exit {self}"


class PostJob(Daemon[PostJobSettings]):
    """Classifies the job, injects and awaits its transfers, and uploads their metadata."""

    name = "post_job"
    owns = {
        Node.RUNNING: "judge its job, which has ended",
        Node.DEFERRED: "inject its transfers",
        Node.TRANSFERRING: "judge its transfers",
    }
    listens = (
        *(Job.DONE, Job.ERROR, Job.KILLED, Job.HELD, Node.DEFERRED, Node.TRANSFERRING),
        transfers.OUTPUT_ENDED,
    )
    steps = ("running", "deferred", "transferring")

    async def cycle(self) -> int:
        await self.batch("running", Node, _DUE, self._check_jobs, state=Node.RUNNING)
        await self.batch("deferred", Node, _DUE, self._inject_transfers, state=Node.DEFERRED)
        await self.batch("transferring", Node, _DUE, self._await_transfers, state=Node.TRANSFERRING)
        return await self.next_due(*_AT_WORK)

    async def _check_jobs(self, tx: Transaction, nodes: list[Row]) -> None:
        """A job that succeeded goes on to its stage-out. One that failed is retried."""
        settings = self.settings
        succeeded, failures, held, waiting = [], [], [], []
        for node in nodes:
            state, code = node["job_state"], node["exit_code"]
            held_until = min(node["job_since"] + settings.held_limit, NEVER)
            if state == Job.DONE:
                succeeded.append(node)
            elif state in (Job.ERROR, Job.KILLED):
                failures.append(settings.job_failure(node, code, node["job_reason"]))
            elif state == Job.HELD and held_until <= tx.now:
                held.append(node["job"])
                failures.append(settings.held_failure(node))
            else:
                waiting.append((node, held_until if state == Job.HELD else NEVER))
        await _look_again(tx, waiting)
        reasons = [(job, "held for too long") for job in await tx.rows(jobs.BY_ID, ids=held)]
        await jobs.abandon(tx, Job.KILLED, reasons, settings.held_exit_code)
        task_of = await tasks.of(tx, succeeded)
        with_output = [node for node in succeeded if task_of[node["task"]].profile.outputs]
        done = [node["id"] for node in succeeded if not task_of[node["task"]].profile.outputs]
        await tx.move(Node.RUNNING, Node.DONE, done, reason=PostJobExit.DONE.reason())
        await self._inject_transfers(tx, with_output)
        await self._retry_nodes(tx, await self._apply_wall_time_budget(tx, failures))

    async def _inject_transfers(self, tx: Transaction, nodes: list[Row]) -> None:
        """Inject the transfers that the worker node did not. If that fails, try again later."""
        settings = self.settings
        transferring, deferred, to_inject, failures = [], [], [], []
        for node in nodes:
            deadline, draw = self._deadline(node, tx.now), f"injection {node['deferrals']}"
            if node["injected"] is not None:
                due = max(deadline, tx.now) if node["pending"] else tx.now
                transferring.append(change(node, deadline=deadline, due=due))
            elif deadline <= tx.now:
                failures.append(NodeFailure(node, INJECTION_TIMED_OUT, recoverable=False))
            elif not self._rng(node).happens(draw, settings.injection_failure_rate):
                to_inject.append(node["job"])
                deadline = min(tx.now + settings.timeout, NEVER)
                transferring.append(change(node, deadline=deadline, due=tx.now))
            elif settings.defer_failed_injection or node["state"] == Node.DEFERRED:
                again = {"due": tx.now + settings.defer, "deferrals": node["deferrals"] + 1}
                reason = PostJobExit.DEFER.reason(INJECTION_FAILED)
                deferred.append(change(node, deadline=deadline, reason=reason, **again))
            else:
                failures.append(NodeFailure(node, INJECTION_FAILED))
        await transfers.inject(tx, to_inject)
        await tx.move_each((Node.RUNNING, Node.DEFERRED), Node.TRANSFERRING, transferring)
        await tx.move_each((Node.RUNNING, Node.DEFERRED), Node.DEFERRED, deferred)
        await self._retry_nodes(tx, failures)

    async def _await_transfers(self, tx: Transaction, nodes: list[Row]) -> None:
        """Metadata goes up last, so that only the output of a good attempt is ever published."""
        settings = self.settings
        poll = settings.transfer_poll
        errors = defaultdict(list)
        for job, error in await tx.rows(_ERRORS, ids=ids(nodes, "job")):
            errors[job].append(error)
        done, failures, timed_out, waiting = [], [], [], []
        for node in nodes:
            next_poll = node["since"] + next_multiple(node["due"] - node["since"], poll)
            deadline = self._deadline(node, tx.now)
            if next_poll > tx.now:
                waiting.append((node, next_poll))
            elif node["pending"] and deadline > tx.now:
                waiting.append((node, deadline))
            elif node["pending"]:
                timed_out.append(node["job"])
                failures.append(NodeFailure(node, TIMED_OUT, recoverable=False))
            elif node["job"] in errors:
                failures.append(settings.transfer_failure(node, errors[node["job"]]))
            elif self._rng(node).happens("metadata", settings.metadata_failure_rate):
                failures.append(NodeFailure(node, METADATA_FAILED))
            else:
                done.append(node)
        await _look_again(tx, waiting)
        await transfers.kill(tx, timed_out, TIMED_OUT, killable(self.scenario))
        await tx.move(Node.TRANSFERRING, Node.DONE, ids(done), reason=PostJobExit.DONE.reason())
        await transfers.offer_for_publication(tx, ids(done, "job"), by="job")
        await self._retry_nodes(tx, failures)

    async def _retry_nodes(self, tx: Transaction, failures: Failures) -> None:
        """Run a node again if its error is recoverable and it has attempts left. Else fail it."""
        if not failures:
            return
        task_of = await tasks.of(tx, [failure.node for failure in failures])
        retries, errors = [], []
        for node, error, recoverable, exit_code in await self._apply_max_fail_time(tx, failures):
            task = task_of[node["task"]]
            policy = self.settings.policy(self.scenario.retry.node, task.profile.job_type)
            rng, earlier = self._rng(node), node["earlier_attempts"]
            if recoverable and (wait := policy.wait(rng, error, exit_code, earlier)) is not None:
                reason = PostJobExit.RETRY.reason(error)
                retries.append(change(node, due=tx.now + wait, reason=reason))
                errors.append((node["id"], node["attempt"], error, exit_code))
            else:
                status = PostJobExit.ABORT_TASK if await _aborts(tx, task) else PostJobExit.FAILED
                await tx.move(_AT_WORK, Node.FAILED, [node["id"]], reason=status.reason(error))
        await tx.move_each((Node.RUNNING, Node.TRANSFERRING), Node.COOLOFF, retries)
        await tx.execute_many("INSERT INTO node_error VALUES (?, ?, ?, ?)", errors)

    async def _apply_max_fail_time(self, tx: Transaction, failures: Failures) -> Failures:
        if self.settings.max_fail_time >= NEVER:
            return failures
        usage = await self.grid.condor.usage(tx, [each.node["job"] for each in failures])
        return [
            self.settings.after_run_of(each, usage.get(each.node["job"], Usage()).reported)
            for each in failures
        ]

    async def _apply_wall_time_budget(self, tx: Transaction, failures: Failures) -> Failures:
        """Make final the failed payloads of the nodes that have spent their `wall_time_budget`."""
        budget, condor = self.settings.budget(self.scenario), self.grid.condor
        if budget is None or not failures:
            return failures
        nodes = [each.node for each in failures if each.recoverable and each.node["exit_code"]]
        last, old_enough = await condor.usage(tx, ids(nodes, "job")), []
        for node in nodes:
            used = last.get(node["job"], Usage())
            if used.reported is not None and used.in_slots + node["before_job"] > budget:
                old_enough.append(node["id"])
        spent = Counter[int]()
        if old_enough:
            node_of = dict(map(tuple, await tx.rows(_JOBS_OF, ids=old_enough)))
            for job, used in (await condor.usage(tx, list(node_of))).items():
                spent[node_of[job]] += used.in_slots
        return [each.after_spending(spent[each.node["id"]], budget) for each in failures]

    def _rng(self, node: Row) -> KeyedRng:
        return self.scenario.rng(node["key"], node["attempt"])

    def _deadline(self, node: Row, now: int) -> int:
        if node["deadline"] is not None:
            return int(node["deadline"])
        start: int = now if node["injected"] is None else node["injected"]
        return min(start + self.settings.timeout, NEVER)


def killable(scenario: SharedSettings) -> tuple[State, ...]:
    """The states in which its timeout kills a transfer."""
    return TRANSFER.live if scenario.safeguards.cancel_in_flight else _NOT_STARTED


def too_many(done: int, failed: int, failure_limit: int) -> bool:
    """Whether a task with these ended nodes has passed its failure limit."""
    return done + failed > failure_limit and failed > done


async def _aborts(tx: Transaction, task: Task) -> bool:
    """Kill the task if one more failed node takes it past its failure limit."""
    if task.profile.failure_limit is None:
        return False
    ((done, failed, name),) = await tx.rows(_ENDED_NODES, task=task.id)
    if name is None or not too_many(done, failed + 1, task.profile.failure_limit):
        return False
    await tasks.kill(tx, name, PAST_FAILURE_LIMIT)
    return True


async def _look_again(tx: Transaction, waiting: list[tuple[Row, int]]) -> None:
    statement = "UPDATE node SET due = ? WHERE id = ?"
    await tx.execute_many(statement, [(due, node["id"]) for node, due in waiting])
