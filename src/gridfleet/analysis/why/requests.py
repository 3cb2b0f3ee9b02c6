"""What requests wait for."""

import json
from functools import cache, partial
from sqlite3 import Row

from gridfleet.analysis.why.context import (
    Blocker,
    Dependency,
    Rule,
    Rules,
    WhyContext,
    always,
    listed,
    turn,
)
from gridfleet.analysis.why.placement import Placement
from gridfleet.analysis.why.results import Cause, CauseVerdict
from gridfleet.common.states import ELEMENT, Element, Request, among
from gridfleet.common.units import NEVER
from gridfleet.core.eligibility import NODES_MAY_YET_FAIL
from gridfleet.core.plans import RequestPlan, read_plan
from gridfleet.core.requests import MADE, PLANNED, share_of
from gridfleet.daemons import reqmgr
from gridfleet.daemons.global_workqueue import GlobalWorkQueue
from gridfleet.daemons.ms_monitor import MsMonitor
from gridfleet.daemons.ms_rule_cleaner import ARCHIVABLE, MsRuleCleaner
from gridfleet.daemons.ms_transferor import MsTransferor
from gridfleet.daemons.operator import Operator

_DUTIES = {
    Request.NEW: ("assign", "approve it", "approve"),
    Request.ASSIGNMENT_APPROVED: ("assign", "assign it", "assign"),
    Request.COMPLETED: ("review", "review its output", "close-out"),
    Request.CLOSED_OUT: ("review", "announce it", "announce"),
}
"""The operator's setting for each, what there is to do, and the command by which a person does."""

_ORIGINAL = f"""
    FROM request o
    WHERE o.name = json_extract(r.plan, '$.spec.resubmits')
      AND o.state IN {among(NODES_MAY_YET_FAIL)}
"""
_UNSPLIT = f"FROM request r WHERE r.state = {Request.STAGED} AND r.due < {NEVER}"
_UNPUBLISHED = "task CROSS JOIN publication p ON p.task = task.id AND p.due IS NOT NULL"
_FAILED = f"""
    SELECT id, {NEVER}, coalesce((
        SELECT reason FROM element
        WHERE request = r.id AND attempt = r.attempt AND state = {Element.FAILED}), reason)
    FROM request r WHERE state = {Request.FAILED}
"""


def rules(context: WhyContext) -> Rules:
    def rule(columns: str, *states: Request) -> str:
        return f"""SELECT id, {columns} FROM request r
                   WHERE state IN {among(states)} AND due IS NOT NULL"""

    delay = context.settings(Operator).delay
    placements = cache(partial(Placement, context))
    yield Rule("request", rule(f"due + {delay}, id", *_DUTIES), partial(_for_people, context))
    yield Rule("request", rule("due, plan", Request.ASSIGNED), partial(_assigned, context))

    def staging(name: str, attempt: int, text: str) -> Blocker:
        plan = read_plan(text)
        if placed := plan.rule(context.scenario, name, attempt):
            return _staging(context, plan, placed.name, placements(placed.dataset.name))
        return turn(MsMonitor.name, "make it staged")

    next_look = f"iif(due < {NEVER}, due, 0)"
    yield Rule("request", rule(f"{next_look}, name, attempt, plan", Request.STAGING), staging)
    yield Rule(
        "request",
        f"SELECT id, due {_UNSPLIT} AND NOT EXISTS (SELECT 1 {_ORIGINAL})",
        always(turn(GlobalWorkQueue.name, "split it into elements")),
    )
    yield Rule("request", rule(f"0, state, {reqmgr.ELEMENT_STATES}", *reqmgr.IN_PROGRESS), _behind)
    delay = context.settings(MsRuleCleaner).archive_delay
    yield Rule(
        "request",
        f"SELECT id, due + {delay} {ARCHIVABLE}",
        always(turn(MsRuleCleaner.name, "archive it, after daemons.ms_rule_cleaner.archive_delay")),
    )
    yield Rule("request", _FAILED, _failed)
    yield Dependency(
        "request",
        "element",
        f"""SELECT e.id, r.id FROM request r CROSS JOIN element e ON e.request = r.id
            WHERE r.due IS NOT NULL AND +e.state IN {among(ELEMENT.live)}""",
    )
    yield Dependency(
        "request",
        "publication",
        f"""SELECT p.id, r.id FROM request r CROSS JOIN {_UNPUBLISHED}
            WHERE r.state = {Request.COMPLETED} AND r.due IS NOT NULL AND task.request = r.id""",
    )
    yield Dependency(
        "request",
        "request",
        f"""SELECT * FROM (SELECT (SELECT o.id {_ORIGINAL}) AS id, r.id AS parent {_UNSPLIT})
            WHERE id IS NOT NULL""",
    )


def _for_people(context: WhyContext, id_: int) -> Blocker | None:
    (request,) = context.rows("SELECT * FROM request WHERE id = :id", id=id_)
    status, settings = Request(request["state"]), context.settings(Operator)
    duty, to_do, command = _DUTIES[status]
    if not getattr(settings, duty):
        remedy = f"run `gridfleet request {command}`, or leave it to the operator daemon"
        setting = f"daemons.operator.{duty}=true"
        reason = f"a person has to {to_do}"
        return Blocker(
            Cause(CauseVerdict.RESTING, "person", reason, None, remedy, (setting,)), NEVER
        )
    if status is Request.COMPLETED and _awaits_publication(context, request):
        return None
    return turn(Operator.name, to_do)


def _awaits_publication(context: WhyContext, request: Row) -> bool:
    """One that made too little is rejected at once."""
    which = {"id": request["id"], "attempt": request["attempt"]}
    if not context.rows(f"SELECT 1 FROM {_UNPUBLISHED} WHERE task.request = :id LIMIT 1", **which):
        return False
    planned, made = context.rows(PLANNED, **which), context.rows(MADE, **which)
    return share_of(request, planned, made) >= context.settings(Operator).success_threshold


def _assigned(context: WhyContext, text: str) -> Blocker:
    plan, scenario = read_plan(text), context.scenario
    if plan.input is None or plan.storage(scenario):
        return turn(MsTransferor.name, "place its input")
    stores = [site for site in scenario.farm if not site.startswith("T3_")]
    reason = "its site lists leave nowhere to put its input: a Tier-3 stores none"
    remedy = f"resubmit it to a site with storage{f', such as {listed(stores, 1)}' * bool(stores)}"
    lists = {"site_whitelist": stores[:1], "site_blacklist": []}
    settings = context.entry_setting("requests", plan.spec.name, **lists) if stores else ()
    cause = Cause(
        CauseVerdict.IMPOSSIBLE, "no-storage", reason, MsTransferor.name, remedy, settings
    )
    return Blocker(cause, NEVER)


def _staging(context: WhyContext, plan: RequestPlan, rule: str, placement: Placement) -> Blocker:
    locks = context.tuples("SELECT block, site FROM rucio_lock WHERE rule = :rule", rule=rule)
    needed = [copies for lock in locks for copies in placement.at[lock]]
    files = sum(each.files for each in needed)
    if not files or sum(c.files for c in needed if c.arrived) / files >= plan.partial_copy:
        return turn(MsMonitor.name, "make it staged")
    if sum(c.files for c in needed if placement.may_arrive(c)) / files < plan.partial_copy:
        return placement.never(needed, MsMonitor.name)
    return placement.awaited(needed, MsMonitor.name)


def _behind(state: int, elements: str) -> Blocker | None:
    if reqmgr.path(Request(state), set(map(Element, json.loads(elements)))):
        return turn(reqmgr.ReqMgr.name, "bring its status up to date with its elements")
    return None


def _failed(why: str | None) -> Blocker:
    reason = f"the request failed{f': {why}' if why else ''}"
    remedy = "mend it and run `gridfleet request assign`, or give it up with `request reject`"
    return Blocker(Cause(CauseVerdict.RESTING, "failed-request", reason, None, remedy), NEVER)
