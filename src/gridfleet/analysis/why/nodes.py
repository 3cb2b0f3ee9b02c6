"""What nodes wait for."""

from functools import partial

from gridfleet.analysis.why.context import (
    Blocker,
    Dependency,
    Rule,
    Rules,
    WhyContext,
    always,
    turn,
)
from gridfleet.analysis.why.results import Cause, CauseVerdict
from gridfleet.analysis.why.retries import LOOP, cooloff
from gridfleet.common.states import TRANSFER, Job, Node, among
from gridfleet.common.units import NEVER, show_duration
from gridfleet.core.eligibility import UNWANTED_NODES
from gridfleet.daemons.dagman import Dagman
from gridfleet.daemons.post_job import PostJob

_HELD = f"(SELECT state = {Job.HELD} FROM job WHERE id = n.job)"
_JUDGED = f"""
    SELECT id, due FROM node n WHERE state = {Node.RUNNING} AND due < {NEVER} AND NOT {_HELD}
"""
_AT_WORK = f"""
    SELECT job AS id, id AS parent FROM node n
    WHERE state = {Node.RUNNING} AND due IS NOT NULL AND (due >= {NEVER} OR {_HELD})
"""
_DELIVERED = f"""
    SELECT id, due FROM node n WHERE state = {Node.TRANSFERRING} AND due IS NOT NULL
    AND (deadline <= :now OR NOT EXISTS (
         SELECT 1 FROM transfer WHERE job = n.job AND state IN {among(TRANSFER.live)}))
"""
_DELIVERING = f"""
    SELECT t.id, n.id FROM node n CROSS JOIN transfer t ON t.job = n.job
    WHERE n.state = {Node.TRANSFERRING} AND n.due IS NOT NULL AND +t.state IN {among(TRANSFER.live)}
"""


def rules(context: WhyContext) -> Rules:
    def rule(state: Node, columns: str) -> str:
        return f"SELECT id, {columns} FROM node WHERE state = {state} AND due IS NOT NULL"

    dagman, post_job = partial(turn, Dagman.name), partial(turn, PostJob.name)
    delay, timeout = context.settings(Dagman).prejob_delay, context.settings(PostJob).timeout
    deferred = f"due, coalesce(deadline, {timeout}) >= {NEVER}, deferrals >= {LOOP}"
    yield Rule("node", f"SELECT id, 0 FROM ({UNWANTED_NODES})", always(dagman("kill it")))
    yield Rule("node", rule(Node.UNSUBMITTED, f"due + {delay}"), always(dagman("start its job")))
    yield Rule("node", rule(Node.COOLOFF, "due, reason"), partial(cooloff, Dagman.name))
    yield Rule("node", _JUDGED, always(post_job("judge its job, which has ended")))
    yield Rule("node", rule(Node.DEFERRED, deferred), partial(_deferred, context))
    yield Rule("node", _DELIVERED, always(post_job("judge its transfers")))
    yield Dependency("node", "job", _AT_WORK)
    yield Dependency("node", "transfer", _DELIVERING)


def _deferred(context: WhyContext, no_deadline: bool, often: bool) -> Blocker:
    settings = context.settings(PostJob)
    wait, hopeless = show_duration(settings.defer), settings.injection_failure_rate == 1
    reason = f"its transfers could not be injected, and PostJob tries again every {wait}"
    remedy, changes = None, []
    if hopeless:
        reason += "; every injection fails"
        remedy = "let injections succeed"
        changes = ["daemons.post_job.injection_failure_rate=0"]
    if no_deadline and (hopeless or often):
        verdict, code = CauseVerdict.LOOPING, "endless-deferral"
        reason += ", and PostJob has no timeout"
        remedy = f"{remedy or 'make injections fail less often'}, or set daemons.post_job.timeout"
    elif hopeless:
        verdict, code = CauseVerdict.BLOCKED, "injection-fails"
        reason += ", so the node will fail at PostJob's timeout"
    else:
        verdict, code = CauseVerdict.WAITING, "deferred"
    return Blocker(Cause(verdict, code, reason, PostJob.name, remedy, tuple(changes)))
