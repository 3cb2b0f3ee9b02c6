"""PostJob: decides what becomes of a node when its job has ended.

Its exits are CRAB's: 0 done, 1 run the node again, 2 failed, 3 abort the task, 4 look again later.
"""

import re
from collections import Counter, defaultdict
from sqlite3 import Row
from typing import Annotated, NamedTuple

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
from gridfleet.common.states import TRANSFER, Category, Job, Node, Transfer, among
from gridfleet.common.store.transaction import IDS, Columns, Transaction, change, ids
from gridfleet.common.units import NEVER, next_multiple, show_duration
from gridfleet.core import jobs, tasks, transfers
from gridfleet.core.daemon import Daemon, DaemonSettings
from gridfleet.core.tasks import JobType, Task
from gridfleet.services.condor import Usage
from gridfleet.settings.grid import ExitCodeFilter, ExitCodeList, includes

TIMED_OUT = "Cancelled ASO transfer after timeout"

_FATAL = [50660, 50662, 50664, 50665]
_AT_WORK = (Node.RUNNING, Node.DEFERRED, Node.TRANSFERRING)
_DUE = """
    SELECT n.id, n.state, n.attempt, n.key, n.task, n.job, n.deadline, {}
    FROM node n LEFT JOIN job ON job.id = n.job
    WHERE n.state = :state AND n.due <= :now
    ORDER BY n.due, n.id
"""
_NOT_STARTED = TRANSFER.of(Category.QUEUED)
_INJECTED = "(SELECT min(created) FROM transfer WHERE job = n.job) AS injected"
_PENDING = f"""EXISTS (
    SELECT 1 FROM transfer WHERE job = n.job AND +state IN {among(TRANSFER.live)}
) AS pending"""
_WITH_JOB = _DUE.format(f"""n.deferrals, job.state AS job_state, job.since AS job_since,
                            job.reason AS job_reason, job.exit_code, {_INJECTED}, {_PENDING},
                            job.created - n.created AS earlier""")
_WAITING = _DUE.format(f"n.since, n.due, {_INJECTED}, {_PENDING}")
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


class PostJobSettings(DaemonSettings):
    timeout: Timeout = setting("24h", "From injection until it kills the transfers and exits 2.")
    defer: Annotated[Duration, Field(gt=0)] = setting("30m", "How long exit 4 puts it off.")
    defer_while_waiting: bool = setting(
        False, "Look at a node's transfers only every `defer`, as the real PostJob does."
    )
    held_limit: Timeout = setting("7m", "A job held for longer is killed, and its node retried.")
    held_exit_code: Positive | None = setting(None, "The exit code of a job that is killed so.")
    injection_failure_rate: Share = setting(0, "Its own injections that fail.")
    defer_failed_injection: bool = setting(
        True, "A failed injection is exit 4. If false, it costs an attempt, as in the real PostJob."
    )
    metadata_failure_rate: Share = setting(0, "Metadata uploads that fail: the node is retried.")
    recoverable_exit_codes: ExitCodeFilter = setting(
        [1, 137, 8020, 8021, 8028, 10034, 50115, 50513, 60307, 60311, 60403],
        "These and their low 8 bits retry the node, as does a job with no exit code.",
    )
    fatal_exit_codes: ExitCodeList = setting(
        _FATAL, "These never do, nor any unlisted code. Listing a default above takes it from here."
    )
    max_fail_time: Timeout = setting(
        "never", "A node is not retried if its job reported a longer run, whatever the error."
    )
    wall_time_budget: Weight | None = setting(
        None, "Nor if a payload fails once the node's jobs have used this many wall limits in all."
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

    def recoverable(self, exit_code: int | None) -> bool:
        if not exit_code:
            return True
        listed = includes(self.recoverable_exit_codes, exit_code)
        return listed and exit_code not in self.fatal_exit_codes


class Failure(NamedTuple):
    node: Row
    cause: str
    recoverable: bool = True

    def final(self, why: str) -> "Failure":
        return Failure(self.node, f"{self.cause} {why}", False) if self.recoverable else self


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
        *(Transfer.DONE, Transfer.FAILED),
    )
    steps = ("running", "deferred", "transferring")

    async def cycle(self) -> int:
        for state, query, step in (
            (Node.RUNNING, _WITH_JOB, self._classify),
            (Node.DEFERRED, _WITH_JOB, self._inject),
            (Node.TRANSFERRING, _WAITING, self._await_transfers),
        ):
            await self.batch(state.label.lower(), Node, query, step, state=state)
        return await self.next_due(*_AT_WORK)

    async def _classify(self, tx: Transaction, nodes: list[Row]) -> None:
        task_of = await tasks.of(tx, nodes)
        good, failures, held, looks = [], [], [], []
        for node in nodes:
            state, code = node["job_state"], node["exit_code"]
            patience = min(node["job_since"] + self.settings.held_limit, NEVER)
            if state == Job.DONE:
                good.append(node)
            elif state in (Job.ERROR, Job.KILLED):
                cause = f"exit code {code}" if code else node["job_reason"] or "no job report"
                failures.append(Failure(node, cause, self.settings.recoverable(code)))
            elif state == Job.HELD and patience <= tx.now:
                held.append(node["job"])
                code = self.settings.held_exit_code
                cause = f"its job was held: exit code {code}" if code else "its job was held"
                failures.append(Failure(node, cause, self.settings.recoverable(code)))
            else:
                looks.append((node, patience if state == Job.HELD else NEVER))
        await _look_again(tx, looks)
        if held:
            rows = await tx.rows(f"SELECT * FROM job WHERE id IN {IDS} ORDER BY id", ids=held)
            reasons = [(job, "held for too long") for job in rows]
            await jobs.abandon(tx, Job.KILLED, reasons, self.settings.held_exit_code)
        silent = [node["id"] for node in good if not task_of[node["task"]].profile.outputs]
        await tx.move(Node.RUNNING, Node.DONE, silent, reason="exit 0")
        await self._inject(tx, [node for node in good if task_of[node["task"]].profile.outputs])
        await self._fail(tx, await self._within_budget(tx, failures))

    async def _inject(self, tx: Transaction, nodes: list[Row]) -> None:
        """See that the transfers exist. The worker node has usually injected them."""
        settings = self.settings
        waiting, deferred, ours, failures = [], [], [], []
        for node in nodes:
            deadline = self._deadline(node, tx.now)
            if node["injected"] is not None:
                due = max(deadline, tx.now) if node["pending"] else tx.now
                waiting.append(change(node, deadline=deadline, due=due))
            elif deadline <= tx.now:
                failures.append(Failure(node, "injection timed out", recoverable=False))
            elif not self._rng(node).happens(
                f"injection {node['deferrals']}", settings.injection_failure_rate
            ):
                ours.append(node["job"])
                deadline = min(tx.now + settings.timeout, NEVER)
                waiting.append(change(node, deadline=deadline, due=tx.now))
            elif settings.defer_failed_injection or node["state"] == Node.DEFERRED:
                again = {"due": tx.now + settings.defer, "deferrals": node["deferrals"] + 1}
                reason = "exit 4: injection failed"
                deferred.append(change(node, deadline=deadline, reason=reason, **again))
            else:
                failures.append(Failure(node, "injection failed"))
        await transfers.inject(tx, ours)
        await tx.move_each((Node.RUNNING, Node.DEFERRED), Node.TRANSFERRING, waiting)
        await tx.move_each((Node.RUNNING, Node.DEFERRED), Node.DEFERRED, deferred)
        await self._fail(tx, failures)

    async def _await_transfers(self, tx: Transaction, nodes: list[Row]) -> None:
        settings = self.settings
        errors = defaultdict(list)
        for job, error in await tx.rows(_ERRORS, ids=ids(nodes, "job")):
            errors[job].append(error)
        good, failures, late, looks = [], [], [], []
        for node in nodes:
            period = settings.defer if settings.defer_while_waiting else 0
            look = node["since"] + next_multiple(node["due"] - node["since"], period)
            deadline = self._deadline(node, tx.now)
            pending = node["pending"]
            if look > tx.now:
                looks.append((node, look))
            elif pending and deadline > tx.now:
                looks.append((node, deadline))
            elif pending:
                late.append(node["job"])
                failures.append(Failure(node, TIMED_OUT, recoverable=False))
            elif failure := self._judge(node, errors.get(node["job"])):
                failures.append(failure)
            else:
                good.append(node)
        await _look_again(tx, looks)
        killable = TRANSFER.live if self.scenario.safeguards.cancel_in_flight else _NOT_STARTED
        await transfers.kill(tx, late, TIMED_OUT, killable)
        await tx.move(Node.TRANSFERRING, Node.DONE, ids(good), reason="exit 0")
        await transfers.offer_for_publication(tx, ids(good, "job"), by="job")
        await self._fail(tx, failures)

    def _rng(self, node: Row) -> KeyedRng:
        return self.scenario.rng(node["key"], node["attempt"])

    def _deadline(self, node: Row, now: int) -> int:
        if node["deadline"] is not None:
            return int(node["deadline"])
        start: int = now if node["injected"] is None else node["injected"]
        return min(start + self.settings.timeout, NEVER)

    def _judge(self, node: Row, errors: list[str] | None) -> Failure | None:
        """Metadata goes up last, so that only the output of a good attempt is ever published."""
        settings = self.settings
        if errors:
            permanent = [error for error in errors if mentions(error, settings.permanent_errors)]
            recoverable = settings.retry_on_transfer_failure and not permanent
            return Failure(node, f"transfer failed: {(permanent or errors)[0]}", recoverable)
        if self._rng(node).happens("metadata", settings.metadata_failure_rate):
            return Failure(node, "metadata upload failed")
        return None

    async def _within_fail_time(self, tx: Transaction, failures: list[Failure]) -> list[Failure]:
        """Make final the failures of the jobs that ran for longer than `max_fail_time`."""
        limit = self.settings.max_fail_time
        if limit >= NEVER:
            return failures
        usage = await self.grid.condor.usage(tx, [each.node["job"] for each in failures])
        long = {job for job, used in usage.items() if (used.reported or 0) > limit}
        why = f"after a run of over {show_duration(limit)}"
        return [each.final(why) if each.node["job"] in long else each for each in failures]

    async def _within_budget(self, tx: Transaction, failures: list[Failure]) -> list[Failure]:
        """Make final the failed payloads of the nodes that have spent their `wall_time_budget`."""
        share, wall_limit = self.settings.wall_time_budget, self.scenario.grid.wrapper.wall_limit
        if share is None or wall_limit >= NEVER or not failures:
            return failures
        budget, condor = round(share * wall_limit), self.grid.condor
        nodes = [each.node for each in failures if each.recoverable and each.node["exit_code"]]
        last, suspects = await condor.usage(tx, ids(nodes, "job")), []
        for node in nodes:
            used = last.get(node["job"], Usage())
            if used.reported is not None and used.in_slots + node["earlier"] > budget:
                suspects.append(node["id"])
        spent = Counter[int]()
        if suspects:
            node_of = dict(map(tuple, await tx.rows(_JOBS_OF, ids=suspects)))
            for job, used in (await condor.usage(tx, list(node_of))).items():
                spent[node_of[job]] += used.in_slots
        why = f"after over {show_duration(budget)} in all"
        return [each.final(why) if spent[each.node["id"]] > budget else each for each in failures]

    def _policy(self, task: Task) -> RetryPolicy:
        policy, limits = self.scenario.retry.node, self.settings.max_attempts_by_type
        if task.profile.job_type in limits:
            return policy.replace(max_attempts=limits[task.profile.job_type])
        return policy

    async def _fail(self, tx: Transaction, failures: list[Failure]) -> None:
        if not failures:
            return
        task_of = await tasks.of(tx, [failure.node for failure in failures])
        retries: list[Columns] = []
        for node, cause, recoverable in await self._within_fail_time(tx, failures):
            policy = self._policy(task_of[node["task"]])
            wait = policy.wait(self._rng(node), cause) if recoverable else None
            if wait is not None:
                retries.append(change(node, due=tx.now + wait, reason=f"exit 1: {cause}"))
            else:
                status = 3 if await _aborts(tx, task_of[node["task"]]) else 2
                await tx.move(_AT_WORK, Node.FAILED, [node["id"]], reason=f"exit {status}: {cause}")
        await tx.move_each((Node.RUNNING, Node.TRANSFERRING), Node.COOLOFF, retries)


async def _aborts(tx: Transaction, task: Task) -> bool:
    """Kill the task if one more failed node takes it past its failure limit."""
    if task.profile.failure_limit is None:
        return False
    ((done, failed, name),) = await tx.rows(_ENDED_NODES, task=task.id)
    if name is None or done + failed + 1 <= task.profile.failure_limit or failed + 1 <= done:
        return False
    await tasks.kill(tx, name, "its task passed its failure limit")
    return True


async def _look_again(tx: Transaction, looks: list[tuple[Row, int]]) -> None:
    statement = "UPDATE node SET due = ? WHERE id = ?"
    await tx.execute_many(statement, [(due, node["id"]) for node, due in looks])
