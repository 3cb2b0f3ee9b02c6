"""What nodes wait for."""

from functools import partial

from gridfleet.analysis.why.context import (
    Blocker,
    Cause,
    CauseVerdict,
    Dependency,
    Rule,
    Rules,
    WhyContext,
    next_cycle,
    owner_acts,
    rows_in,
)
from gridfleet.analysis.why.retries import LOOPING_AFTER, cooloff
from gridfleet.common.states import TRANSFER, Job, Node, among
from gridfleet.common.units import NEVER, show_duration
from gridfleet.core.eligibility import UNWANTED_NODES
from gridfleet.daemons.dagman import Dagman
from gridfleet.daemons.post_job import PostJob

_JOB_HELD = f"(SELECT state = {Job.HELD} FROM job WHERE id = n.job)"
_JOB_ENDED = f"""
    SELECT id, due FROM node n WHERE state = {Node.RUNNING} AND due < {NEVER} AND NOT {_JOB_HELD}
"""
_LIVE_JOBS = f"""
    SELECT job AS id, id AS parent FROM node n
    WHERE state = {Node.RUNNING} AND due IS NOT NULL AND (due >= {NEVER} OR {_JOB_HELD})
"""
_TRANSFERS_ENDED = f"""
    SELECT id, due FROM node n WHERE state = {Node.TRANSFERRING} AND due IS NOT NULL
    AND (deadline <= :now OR NOT EXISTS (
         SELECT 1 FROM transfer WHERE job = n.job AND state IN {among(TRANSFER.live)}))
"""
_LIVE_TRANSFERS = f"""
    SELECT t.id, n.id FROM node n CROSS JOIN transfer t ON t.job = n.job
    WHERE n.state = {Node.TRANSFERRING} AND n.due IS NOT NULL AND +t.state IN {among(TRANSFER.live)}
"""
_LAST_ERROR = """coalesce(
    (SELECT error FROM node_error e WHERE e.node = node.id AND e.attempt = node.attempt), reason)
"""


def rules(context: WhyContext) -> Rules:
    delay, timeout = context.settings(Dagman).prejob_delay, context.settings(PostJob).timeout
    deferred = f"due, coalesce(deadline, {timeout}) >= {NEVER}, deferrals >= {LOOPING_AFTER}"
    yield Rule("node", f"SELECT id, 0 FROM ({UNWANTED_NODES})", next_cycle(Dagman.name, "kill it"))
    yield Rule("node", rows_in(Node.UNSUBMITTED, f"due + {delay}, state"), owner_acts)
    yield Rule("node", rows_in(Node.COOLOFF, f"due, {_LAST_ERROR}"), partial(cooloff, Dagman.name))
    yield Rule("node", _JOB_ENDED, owner_acts(Node.RUNNING))
    yield Rule("node", rows_in(Node.DEFERRED, deferred), partial(_deferred, context))
    yield Rule("node", _TRANSFERS_ENDED, owner_acts(Node.TRANSFERRING))
    yield Dependency("node", "job", _LIVE_JOBS)
    yield Dependency("node", "transfer", _LIVE_TRANSFERS)


def _deferred(context: WhyContext, no_deadline: bool, often: bool) -> Blocker:
    settings = context.settings(PostJob)
    wait, always_fails = show_duration(settings.defer), settings.injection_failure_rate == 1
    reason = f"its transfers could not be injected, and PostJob tries again every {wait}"
    remedy, changes = None, []
    if always_fails:
        reason += "; every injection fails"
        remedy = "let injections succeed"
        changes = ["daemons.post_job.injection_failure_rate=0"]
    if no_deadline and (always_fails or often):
        verdict, code = CauseVerdict.LOOPING, "endless-deferral"
        reason += ", and PostJob has no timeout"
        remedy = f"{remedy or 'make injections fail less often'}, or set daemons.post_job.timeout"
    elif always_fails:
        verdict, code = CauseVerdict.BLOCKED, "injection-fails"
        reason += ", so the node will fail at PostJob's timeout"
    else:
        verdict, code = CauseVerdict.WAITING, "deferred"
    return Blocker(Cause(verdict, code, reason, PostJob.name, remedy, tuple(changes)))
