"""No cooloff is cut short, and no attempt limit passed. The waits are worked out afresh here.

Each wait is judged by the settings that were in force when it began. A plugin's daemon may
declare that it ends cooloffs early, and then its own moves are only counted.
"""

import re
from bisect import bisect_left
from collections import Counter
from functools import cache
from typing import Any, NamedTuple

from gridfleet.analysis import plugin_versions
from gridfleet.analysis.invariants.context import CheckContext, Finding, Findings
from gridfleet.common.retry import Backoff, RetryPolicy
from gridfleet.common.states import (
    INPUT_FILE,
    JOB,
    NODE,
    PUBLICATION,
    TRANSFER,
    Job,
    Node,
    StateMachine,
)
from gridfleet.common.units import HORIZON, SECOND, show_duration

_ROUNDING = 1

_MOVES = """
    SELECT e.id, e.subject, e.attempt, e.source, e.target, e.error, e.exit_code,
           iif(e.source, e.time, x.created), e.actor
    FROM event_error e CROSS JOIN {entity} x ON x.id = e.subject
    WHERE e.target = {cooloff} OR (e.source = {cooloff} AND e.target = {release})
       OR (e.source = {failed} AND e.target = {resubmitted})
    ORDER BY e.id
"""
"""A row that starts in its cooloff has waited since `created`, which shows its age."""

_STORED_WAITS = "SELECT subject, attempt, wait FROM cooloff WHERE state = :state"

_TYPED_NODES = """
    SELECT node.id, json_extract(task.profile, '$.job_type') AS job_type
    FROM task CROSS JOIN node ON node.task = task.id
    WHERE task.request IS NOT NULL AND job_type IS NOT NULL
"""

_JOB_MOVES = f"""
    SELECT e.id, e.subject, e.target, e.time, e.actor, r.ending = 'cache_miss',
           json_extract(task.profile, '$.max_tries')
    FROM event e
    CROSS JOIN job ON job.id = e.subject CROSS JOIN task ON task.id = job.task
    LEFT JOIN condor_run r ON r.job = e.subject AND r.attempt = e.attempt
    WHERE e.source IS NOT NULL AND (
        e.target IN ({Job.RETRY}, {Job.CREATED})
        OR (e.source = {Job.RETRY} AND e.target = {Job.QUEUED}
            AND e.subject NOT IN (SELECT job FROM external_job)))
    ORDER BY e.id
"""
"""DiracX reschedules an external job without delay, so its releases are left out."""


class _RetryTerms(NamedTuple):
    wait: float | None
    """None if only a plugin can work it out."""
    max_attempts: int


class Retries:
    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self._starts = [period.after for period in context.periods[1:]]
        self._early: list[Finding] = []
        self._beyond: list[Finding] = []
        self._versions = plugin_versions.recorded(context.db)
        self._actors = dict(context.tuples("SELECT id, name FROM actor"))
        self.ended_early = Counter[tuple[str, str]]()
        """By entity and daemon, the cooloffs that were cut short as a plugin had declared."""
        for machine in (NODE, TRANSFER, PUBLICATION):
            self._follow(machine)
        self._follow_jobs()

    def cooloff(self) -> Findings:
        return iter(self._early)

    def attempt_limit(self) -> Findings:
        yield from self._beyond
        yield from self._context.find(
            "HPSS lost {losses} requests for it, and the limit is {most}",
            "SELECT id, losses, :most AS most FROM input_file WHERE losses > :most",
            INPUT_FILE,
            most=self._context.setting("submitd", "max_stage_requests"),
        )

    def _follow(self, machine: StateMachine) -> None:
        policies = [
            getattr(period.scenario.retry, machine.entity) for period in self._context.periods
        ]

        @cache
        def terms_after(
            period: int, attempt: int, error: str, exit_code: int | None, limit: int | None
        ) -> _RetryTerms:
            policy = policies[period].replace(max_attempts=limit) if limit else policies[period]
            keys = _keys(policy, error, exit_code)
            if not (keys["waits"] or isinstance(keys["backoff"], Backoff)):
                return _RetryTerms(None, keys["max_attempts"])
            return _RetryTerms(
                min(_wait(keys, attempt), keys["cap"], HORIZON), keys["max_attempts"]
            )

        assert machine.cooloff
        own_limits = self._limits_by_type() if machine is NODE else {}
        release = machine.targets(machine.cooloff)[0]
        query = _MOVES.format(
            entity=machine.entity,
            cooloff=machine.cooloff,
            release=release,
            failed=Node.FAILED if machine is NODE else "NULL",
            resubmitted=Node.UNSUBMITTED,
        )
        round_began: dict[int, int] = {}
        """The first attempt of a node's latest round, from which its policy counts again."""
        waiting: dict[int, tuple[int, float]] = {}
        notes = self._context.tuples(_STORED_WAITS, state=machine.cooloff)
        stored = {(id_, attempt): wait for id_, attempt, wait in notes}
        for row in self._context.tuples(query):
            event, id_, attempt, source, target, error, code, time, actor = row
            if target == machine.cooloff:
                period = bisect_left(self._starts, event)
                nth = attempt - round_began.get(id_, 1) + 1
                wait, limit = terms_after(period, nth, error or "", code, own_limits.get(id_))
                waiting[id_] = time, stored.get((id_, attempt), 0) if wait is None else wait
                if source and nth >= limit:
                    message = f"attempt {attempt} was retried, but max_attempts is {limit}"
                    if id_ in round_began:
                        message += f" from attempt {round_began[id_]} on"
                    self._beyond.append(Finding(message, ((machine, id_),)))
            elif source == Node.FAILED:
                round_began[id_] = attempt
            elif id_ in waiting:
                self._check_wait(machine, id_, event, actor, time, *waiting.pop(id_))

    def _limits_by_type(self) -> dict[int, int]:
        """By node, the limit that its type of job has in place of the policy's."""
        limits = self._context.setting("post_job", "max_attempts_by_type")
        typed = self._context.tuples(_TYPED_NODES) if limits else ()
        return {node: limits[job_type] for node, job_type in typed if job_type in limits}

    def _follow_jobs(self) -> None:
        """Reschedules and restages have a limit each, and a reset starts both counts again."""
        wrappers = [
            dict(period.scenario.settings_of("job_wrapper")) for period in self._context.periods
        ]
        max_reschedules = self._context.setting("job_wrapper", "max_reschedules")
        may_restage = self._context.setting("job_wrapper", "restage_after_miss")
        reschedules, restages = Counter[int](), Counter[int]()
        waiting: dict[int, tuple[int, float]] = {}
        for event, job, target, time, actor, missed, max_tries in self._context.tuples(_JOB_MOVES):
            if target == Job.CREATED:
                del reschedules[job], restages[job]
            elif target == Job.RETRY:
                tries = max_tries if may_restage else 0
                counts, limit = (restages, tries) if missed else (reschedules, max_reschedules)
                counts[job] += 1
                delays = wrappers[bisect_left(self._starts, event)]["reschedule_delays"] or (0,)
                waiting[job] = time, 0 if missed else delays[min(counts[job], len(delays)) - 1]
                if counts[job] > limit:
                    what = "restage" if missed else "reschedule"
                    message = f"it had {what} number {counts[job]}, but the limit is {limit}"
                    self._beyond.append(Finding(message, ((JOB, job),)))
            elif job in waiting:
                self._check_wait(JOB, job, event, actor, time, *waiting.pop(job))

    def _check_wait(
        self,
        machine: StateMachine,
        id_: int,
        event: int,
        actor: int,
        end: int,
        start: int,
        wait: float,
    ) -> None:
        if end - start + _ROUNDING > wait:
            return
        if self._declared(daemon := self._actors.get(actor, ""), event):
            self.ended_early[machine.entity, daemon] += 1
        else:
            message = f"it waited {show_duration(end - start)} of a {show_duration(wait)} cooloff"
            self._early.append(Finding(message, ((machine, id_),)))

    def _declared(self, daemon: str, event: int) -> bool:
        """Whether the version of the daemon that made this move may end cooloffs early."""
        for version in reversed(self._versions):
            if version.event < event and daemon in version.plugin.daemons:
                return daemon in version.end_cooloffs
        return False


def _keys(policy: RetryPolicy, error: str, exit_code: int | None) -> dict[str, Any]:
    """The policy's keys, as the first override that names this error leaves them."""
    for override in policy.overrides:
        if override.error.isdigit() and exit_code is not None:
            applies = override.error == str(exit_code)
        elif override.error.isdigit():
            applies = override.error in re.split(r"[\s:]+", error)
        else:
            applies = override.error.lower() in error.lower()
        if applies:
            given = {key: value for key, value in override if value is not None}
            own_curve = "cooloff" in given or "backoff" in given
            return dict(policy) | ({"waits": ()} if own_curve else {}) | given
    return dict(policy)


def _wait(keys: dict[str, Any], k: int) -> float:
    """The k-th wait, before the cap. Jitter only lengthens it."""
    if waits := keys["waits"]:
        return float(waits[:k][-1])
    base: float = keys["cooloff"]
    backoff = keys["backoff"]
    try:
        if backoff is Backoff.EXPONENTIAL:
            return base and base * 2.0 ** (k - 1)
        if backoff is Backoff.WMAGENT_EXPONENTIAL:
            return SECOND * (base / SECOND) ** (k - 1)
    except OverflowError:
        return HORIZON
    factors = {
        Backoff.FIXED: 1,
        Backoff.LINEAR: k,
        Backoff.SQUARED: k**2,
        Backoff.WMAGENT_LINEAR: k - 1,
        Backoff.WMAGENT_SQUARED: (k - 1) ** 2,
    }
    return base * factors[backoff]
