"""Work that has failed and will be tried again: after a cooloff, into an outage, or for ever."""

import json
from functools import partial
from itertools import accumulate
from typing import Any

from gridfleet.analysis.why.context import (
    STATES_WITH_RULES,
    Blocker,
    Cause,
    CauseVerdict,
    Rule,
    Rules,
    WhyContext,
    blocked,
    looping,
    waiting,
)
from gridfleet.analysis.why.outages import Outage
from gridfleet.common.formatting import counted
from gridfleet.common.states import JOB, NODE, PUBLICATION, TRANSFER, Job, StateMachine, among
from gridfleet.common.units import HORIZON, NEVER, show_duration
from gridfleet.core.tasks import read_profile
from gridfleet.daemons import OWNERS
from gridfleet.daemons.asynch_transfer import AsynchTransfer
from gridfleet.daemons.post_job import PostJob
from gridfleet.services.fts import EXISTS

LOOPING_AFTER = 3
"""Failures after which work that is retried without limit counts as looping."""

_MOST_ATTEMPTS = 100
"""A limit above this is as good as none."""

_PASSED_ON_BY = {
    "transfer": ("retry_manager", "asynch_transfer", "fts_monitor", "reporter"),
    "publication": ("dbs_publisher",),
}
_LIVE_JOBS = f"SELECT id, {NEVER} FROM job WHERE state IN {among(JOB.live)} AND due IS NOT NULL"
_RETRIES_OF_JOBS = (
    (
        "job_wrapper",
        "max_reschedules",
        "it has been rescheduled",
        f"{_LIVE_JOBS} AND reschedules >= {LOOPING_AFTER}",
    ),
    (
        "submitd",
        "max_stage_requests",
        "HPSS has lost the request for its input",
        f"""{_LIVE_JOBS} AND state = {Job.STAGING}
            AND EXISTS (SELECT 1 FROM input_file
                        WHERE job = job.id AND losses >= {LOOPING_AFTER})""",
    ),
)
_RATE_DEPENDS_ON = {
    "node": "json_array(task, pool)",
    "transfer": "json_array(source, destination)",
    "publication": "'[]'",
}


def cooloff(daemon: str, error: str | None) -> Blocker:
    after = f" after {error!r}" if error else ""
    return waiting("cooloff", f"it is cooling off{after}", daemon)


def into_outage(
    context: WhyContext, machine: StateMachine, outage: Outage, attempt: int, due: int
) -> Blocker:
    """The attempt after `attempt` is `due` while an outage still fails all work."""
    assert machine.cooloff
    entity = machine.entity
    policy = getattr(context.scenario.retry, entity).for_error(outage.faults[0].error_text)
    cause = outage.cause("each attempt fails", OWNERS[machine.cooloff].name, escapes=True)
    if outage.endless or not policy.computable or policy.max_attempts > _MOST_ATTEMPTS:
        return Blocker(cause)
    if not STATES_WITH_RULES.issuperset(machine.live):  # it may wait in a state of unknown length
        return Blocker(cause)
    # Each wait is stretched by its jitter, and by the cycles of the daemons that pass it on.
    polls = sum(context.scenario.settings_of(name).interval for name in _PASSED_ON_BY[entity])
    waits = (policy.nominal_wait(k) for k in range(attempt + 1, policy.max_attempts))
    if due + polls + sum(wait * (1 + policy.jitter) + polls for wait in waits) >= outage.end:
        return Blocker(cause)
    length = outage.end - outage.start
    spans = accumulate(map(policy.nominal_wait, range(1, _MOST_ATTEMPTS)))
    enough = next((k for k, span in enumerate(spans, start=2) if span >= length), 0)
    simple = enough > policy.max_attempts and not getattr(context.scenario.retry, entity).overrides
    attempts = counted(policy.max_attempts, "attempt")
    reason = f"{cause.reason}, and its {attempts} will be spent first"
    remedy = "allow more attempts or a longer cooloff; `gridfleet check` does the arithmetic"
    settings = (f"retry.{entity}.max_attempts={enough}",) if simple else ()
    code = "outage-outlasts-retries"
    return Blocker(Cause(cause.verdict, code, reason, cause.daemon, remedy, settings))


def rules(context: WhyContext) -> Rules:
    """A row forgets its error when its next attempt begins, so that is read from history."""
    end = max(HORIZON, context.scenario.until or 0)
    for machine in (NODE, TRANSFER, PUBLICATION):
        entity = machine.entity
        query = f"SELECT id, due FROM {entity} WHERE state = {machine.cooloff} AND due > {end}"
        if entity != "transfer" or not context.settings(AsynchTransfer).pick_up_retry:
            yield Rule(entity, query, partial(_endless_cooloff, entity, end))
        policy = getattr(context.scenario.retry, entity)
        limits = [each.max_attempts for each in (policy, *policy.overrides)]
        if machine is NODE:
            limits += context.settings(PostJob).max_attempts_by_type.values()
        if NEVER in limits:
            query = f"""
                SELECT x.id, {NEVER}, e.error, e.exit_code, e.attempt >= {LOOPING_AFTER},
                       {_RATE_DEPENDS_ON[entity]}
                FROM (SELECT subject, error, exit_code, attempt, max(id) FROM event_error
                      WHERE target = {machine.cooloff} AND +subject IN (
                          SELECT id FROM {entity} WHERE due IS NOT NULL)
                      GROUP BY subject) e
                CROSS JOIN {entity} x ON x.id = e.subject"""
            yield Rule(entity, query, partial(_looping, context, machine))
    for daemon, key, failure, query in _RETRIES_OF_JOBS:
        if dict(context.scenario.settings_of(daemon))[key] > _MOST_ATTEMPTS:
            reason = f"{failure} {LOOPING_AFTER} times or more, and its limit is far off"
            remedy = f"remove the cause, or lower daemons.{daemon}.{key} so that it fails"
            cause = Cause(CauseVerdict.LOOPING, "endless-retries", reason, None, remedy)
            yield Rule("job", query, Blocker(cause))


def _endless_cooloff(entity: str, end: int) -> Blocker:
    reason = f"its cooloff lasts beyond {show_duration(end)}, where a run ends"
    remedy = f"shorten the waits of retry.{entity}, or set its cap"
    return blocked("endless-cooloff", reason, None, remedy)


def _always_fails(context: WhyContext, entity: str, where: list[Any]) -> bool:
    """Whether a failure rate of 1 applies to it, wherever it is tried."""
    scenario = context.scenario
    if entity == "publication":
        return scenario.grid.dbs.failure_rate == 1
    if entity == "transfer":
        default = None if scenario.grid.fts.samples else scenario.grid.fts.failure_rate
        return bool(scenario.overrides(*where).get("failure_rate", default) == 1)
    if context.settings(PostJob).metadata_failure_rate == 1:
        return True
    default = None if scenario.grid.condor.samples else scenario.grid.condor.failure_rate
    rates = {s.name: default if s.failure_rate is None else s.failure_rate for s in scenario.sites}
    query = """SELECT json_extract(profile, '$.payload.failure_rate'), sites FROM task, pool
               WHERE task.id = :task AND pool.id = :pool"""
    ((own, sites),) = context.tuples(query, task=where[0], pool=where[1])
    return all((rates[site] if own is None else own) == 1 for site in json.loads(sites))


def _looping(
    context: WhyContext,
    machine: StateMachine,
    error: str | None,
    exit_code: int | None,
    often: bool,
    where: str,
) -> Blocker | None:
    error = error or ""
    policy, place = getattr(context.scenario.retry, machine.entity), json.loads(where)
    if machine is NODE:
        ((profile,),) = context.tuples("SELECT profile FROM task WHERE id = :id", id=place[0])
        post_job, job_type = context.settings(PostJob), read_profile(profile).job_type
        policy = post_job.policy(policy, job_type)
        wall_limit = context.scenario.grid.wrapper.wall_limit
        if post_job.wall_time_budget is not None and wall_limit < NEVER and exit_code:
            return None  # PostJob gives up once the node has used its budget
    if policy.for_error(error, exit_code).max_attempts < NEVER:
        return None
    causes = (each for each in context.scenario.calendars if each.fault.error_text in error)
    temporary = any(not each.fault.endless or not each.next(context.now) for each in causes)
    if _always_fails(context, machine.entity, place):
        failures = "every attempt fails"
    elif often and not temporary:
        failures = f"it has failed {LOOPING_AFTER} times or more"
    else:
        return None
    reason = f"{failures}, last with {error!r}, and it is retried without limit"
    if error == EXISTS:
        remedy, setting = "let a transfer replace its earlier copy", "safeguards.overwrite=true"
    else:
        remedy = "remove the cause of the error, or limit the attempts so that it fails"
        setting = f"retry.{machine.entity}.max_attempts={LOOPING_AFTER}"
    overridden = error != EXISTS and getattr(context.scenario.retry, machine.entity).overrides
    settings = () if overridden else (setting,)
    return looping("endless-retries", reason, None, remedy, settings)
