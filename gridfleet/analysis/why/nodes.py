"""What nodes wait for."""

from functools import partial

from gridfleet.analysis.why.answers import Cause, Verdict
from gridfleet.analysis.why.retries import cooloff
from gridfleet.analysis.why.scene import Hold, Link, Rule, Rules, Scene, always, turn
from gridfleet.common.states import TRANSFER, Job, Node, among
from gridfleet.common.units import NEVER, show_duration
from gridfleet.daemons.crab.dagman import Dagman
from gridfleet.daemons.crab.post_job import PostJob
from gridfleet.daemons.model.eligibility import UNWANTED_NODES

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


def rules(scene: Scene) -> Rules:
    def rule(state: Node, columns: str) -> str:
        return f"SELECT id, {columns} FROM node WHERE state = {state} AND due IS NOT NULL"

    dagman, post_job = partial(turn, Dagman.name), partial(turn, PostJob.name)
    delay, defer = scene.settings(Dagman).prejob_delay, scene.settings(PostJob).defer
    reason = f"its transfers could not be injected, and PostJob waits {show_duration(defer)}"
    deferred = Hold(Cause(Verdict.WAITING, "deferred", reason, PostJob.name))
    yield Rule("node", f"SELECT id, 0 FROM ({UNWANTED_NODES})", always(dagman("kill it")))
    yield Rule("node", rule(Node.UNSUBMITTED, f"due + {delay}"), always(dagman("start its job")))
    yield Rule("node", rule(Node.COOLOFF, "due, reason"), partial(cooloff, Dagman.name))
    yield Rule("node", _JUDGED, always(post_job("judge its job, which has ended")))
    yield Rule("node", rule(Node.DEFERRED, "due"), always(deferred))
    yield Rule("node", _DELIVERED, always(post_job("judge its transfers")))
    yield Link("node", "job", _AT_WORK)
    yield Link("node", "transfer", _DELIVERING)
