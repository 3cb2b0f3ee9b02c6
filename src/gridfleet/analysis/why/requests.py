"""What requests wait for, above all the placement of their input."""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial
from sqlite3 import Row
from typing import NamedTuple

from gridfleet.analysis.why.context import (
    Blocker,
    Dependency,
    Rule,
    Rules,
    WhyContext,
    blocked,
    first_few,
    impossible,
    owner_acts,
    resting,
    rows_in,
    waiting,
)
from gridfleet.analysis.why.outages import Outage, on_link
from gridfleet.common.formatting import plural
from gridfleet.common.phases import Phase
from gridfleet.common.states import ELEMENT, Element, Request, among
from gridfleet.common.units import NEVER, next_multiple
from gridfleet.core.eligibility import NODES_MAY_YET_FAIL
from gridfleet.core.plans import RequestPlan, read_plan
from gridfleet.core.requests import MADE, PLANNED, share_of
from gridfleet.daemons import reqmgr
from gridfleet.daemons.global_workqueue import GlobalWorkQueue
from gridfleet.daemons.ms_monitor import MsMonitor
from gridfleet.daemons.ms_rule_cleaner import ARCHIVABLE, MsRuleCleaner
from gridfleet.daemons.ms_transferor import MsTransferor
from gridfleet.daemons.operator import Operator
from gridfleet.services.rucio import Rucio
from gridfleet.settings.calendars import first_cycle
from gridfleet.settings.faults import FaultKind, TargetEntity

_OPERATOR_STEPS = {
    Request.NEW: ("assign", "approve"),
    Request.ASSIGNMENT_APPROVED: ("assign", "assign"),
    Request.COMPLETED: ("review", "close-out"),
    Request.CLOSED_OUT: ("review", "announce"),
}
"""The setting that lets the operator daemon take the step, and the command that takes it."""

_UNFINISHED_ORIGINAL = f"""(
    SELECT o.id FROM request o
    WHERE o.name = json_extract(r.plan, '$.spec.resubmits')
      AND o.state IN {among(NODES_MAY_YET_FAIL)})"""
_UNSPLIT = f"""
    SELECT id, due, {_UNFINISHED_ORIGINAL} AS original FROM request r
    WHERE state = {Request.STAGED} AND due < {NEVER}
"""
_IN_PROGRESS = f"""
    SELECT id, 0, state, {reqmgr.ELEMENT_STATES} FROM request r
    WHERE state IN {among(reqmgr.IN_PROGRESS)} AND due IS NOT NULL
"""
_ELEMENTS = f"""
    SELECT e.id, r.id FROM request r CROSS JOIN element e ON e.request = r.id
    WHERE r.due IS NOT NULL AND +e.state IN {among(ELEMENT.live)}
"""
_UNPUBLISHED = "task CROSS JOIN publication p ON p.task = task.id AND p.due IS NOT NULL"
_PUBLICATIONS = f"""
    SELECT p.id, r.id FROM request r CROSS JOIN {_UNPUBLISHED}
    WHERE r.state = {Request.COMPLETED} AND r.due IS NOT NULL AND task.request = r.id
"""
_ORIGINALS = f"SELECT original AS id, id AS parent FROM ({_UNSPLIT}) WHERE original IS NOT NULL"
_FAILED = f"""
    SELECT id, {NEVER}, coalesce((
        SELECT reason FROM element
        WHERE request = r.id AND attempt = r.attempt AND state = {Element.FAILED}), reason)
    FROM request r WHERE state = {Request.FAILED}
"""

_FILES_NAMED = 20

_REPLICAS = f"""
    SELECT block, lane, source, phase >= {Phase.ENDED} AS ended,
           iif(phase >= {Phase.ENDED} AND failure IS NOT NULL, number, NULL) AS missing,
           count(*), min(coalesce(ends, {NEVER}))
    FROM rucio_replica WHERE dataset = :dataset AND deleted IS NULL
    GROUP BY block, lane, source, ended, missing
"""


class Copies(NamedTuple):
    """Files of one block at one site, whose copies have the same source and outcome."""

    block: int
    site: str
    source: str
    ended: bool
    lost: int | None
    """The number of a file that has no replica left."""
    files: int
    ends: int

    @property
    def arrived(self) -> bool:
        return self.ended and self.lost is None


class Placement:
    """One dataset in Rucio."""

    def __init__(self, context: WhyContext, dataset: str) -> None:
        self._context = context
        self._dataset = dataset
        self._outages: dict[tuple[str, str], Outage] = {}
        self.at: defaultdict[tuple[int, str], list[Copies]] = defaultdict(list)
        """By block and site."""
        for copies in map(Copies._make, context.tuples(_REPLICAS, dataset=dataset)):
            self.at[copies.block, copies.site].append(copies)

    def outage(self, copies: Copies) -> Outage:
        link = copies.source, copies.site
        if link not in self._outages:
            self._outages[link] = Outage(
                on_link(self._context, Rucio.name, *link), self._context.now
            )
        return self._outages[link]

    def may_arrive(self, copies: Copies) -> bool:
        return copies.arrived if copies.ended else not self.outage(copies).endless

    def never(self, needed: Iterable[Copies], daemon: str) -> Blocker:
        """Why too few of these will ever arrive."""
        needed = list(needed)
        if all(each.lost is None for each in needed):
            return self._stopped([c for c in needed if not self.may_arrive(c)], daemon)
        return self._loss(daemon)

    def _loss(self, daemon: str) -> Blocker:
        """It names all of the dataset's lost files, so that the work they hold is one group."""
        lost = sorted({c.lost for each in self.at.values() for c in each if c.lost is not None})
        files = f"{plural('file', len(lost))} {first_few(lost, _FILES_NAMED)}"
        reason = f"no replica is left of {files} of {self._dataset} (counting from 0)"
        remedy = "no setting brings a file back: abort the request, and resubmit it without them"
        return impossible("lost-input", reason, daemon, remedy)

    def awaited(self, needed: Iterable[Copies], daemon: str) -> Blocker:
        """What these wait for, given that enough of them will arrive."""
        coming = [each for each in needed if not each.ended and self.may_arrive(each)]
        if hung := [each for each in coming if self.outage(each)]:
            return self._stopped(hung, daemon)._replace(until=NEVER)
        reason = f"Rucio is copying {self._dataset} into place"
        return waiting(
            "placing-input", reason, daemon, until=min(each.ends for each in coming), relayed=True
        )

    def _stopped(self, hung: list[Copies], daemon: str) -> Blocker:
        outage = Outage(
            (c for each in hung for c in self.outage(each).calendars), self._context.now
        )
        cause = outage.cause(f"Rucio cannot copy {self._dataset}", daemon)
        return Blocker(cause, outage.end, relayed=True)


def rules(context: WhyContext) -> Rules:
    placements = cache(partial(Placement, context))

    def staging(name: str, attempt: int, text: str) -> Blocker:
        plan = read_plan(text)
        if placed := plan.rule(context.scenario, name, attempt):
            return _staging(context, plan, placed.name, placements(placed.dataset.name))
        return owner_acts(Request.STAGING)

    delay = context.settings(Operator).delay
    for status in _OPERATOR_STEPS:
        yield Rule("request", rows_in(status, f"due + {delay}, id"), partial(_by_operator, context))
    yield Rule("request", rows_in(Request.ASSIGNED, "due, plan"), partial(_assigned, context))
    next_look = f"iif(due < {NEVER}, due, 0)"
    yield Rule("request", rows_in(Request.STAGING, f"{next_look}, name, attempt, plan"), staging)
    splittable = f"SELECT id, due FROM ({_UNSPLIT}) WHERE original IS NULL"
    yield Rule("request", splittable, owner_acts(Request.STAGED))
    if context.scenario.faults_of(FaultKind.POISON):
        unsplit = f"SELECT id, 0, name, key FROM request WHERE id IN (SELECT id FROM ({_UNSPLIT}))"
        yield Rule("request", unsplit, partial(_error_in_request, context))
    yield Rule("request", _IN_PROGRESS, _out_of_date)
    delay = context.settings(MsRuleCleaner).archive_delay
    yield Rule("request", f"SELECT id, due + {delay}, state {ARCHIVABLE}", owner_acts)
    yield Rule("request", _FAILED, _failed)
    yield Dependency("request", "element", _ELEMENTS)
    yield Dependency("request", "publication", _PUBLICATIONS)
    yield Dependency("request", "request", _ORIGINALS)


def _by_operator(context: WhyContext, id_: int) -> Blocker | None:
    (request,) = context.rows("SELECT * FROM request WHERE id = :id", id=id_)
    status, settings = Request(request["state"]), context.settings(Operator)
    duty, command = _OPERATOR_STEPS[status]
    if not getattr(settings, duty):
        remedy = f"run `gridfleet request {command}`, or leave it to the operator daemon"
        setting = f"daemons.operator.{duty}=true"
        reason = f"a person has to {Operator.owns[status]}"
        return resting("person", reason, None, remedy, (setting,))
    if status is Request.COMPLETED and _awaits_publication(context, request):
        return None
    return owner_acts(status)


def _awaits_publication(context: WhyContext, request: Row) -> bool:
    """A request that made too little is rejected without waiting for that."""
    which = {"id": request["id"], "attempt": request["attempt"]}
    if not context.rows(f"SELECT 1 FROM {_UNPUBLISHED} WHERE task.request = :id LIMIT 1", **which):
        return False
    planned, made = context.rows(PLANNED, **which), context.rows(MADE, **which)
    return share_of(request, planned, made) >= context.settings(Operator).success_threshold


def _assigned(context: WhyContext, text: str) -> Blocker:
    plan, scenario = read_plan(text), context.scenario
    if plan.input is None or plan.storage(scenario):
        return owner_acts(Request.ASSIGNED)
    stores = [site for site in scenario.farm if not site.startswith("T3_")]
    reason = "its site lists leave nowhere to put its input: a Tier-3 stores none"
    remedy = "resubmit it to a site with storage"
    if stores:
        remedy += f", such as {first_few(stores, 1)}"
    lists = {"site_whitelist": stores[:1], "site_blacklist": []}
    settings = context.entry_setting("requests", plan.spec.name, **lists) if stores else ()
    return impossible("no-storage", reason, MsTransferor.name, remedy, settings)


def _staging(context: WhyContext, plan: RequestPlan, rule: str, placement: Placement) -> Blocker:
    locks = context.tuples("SELECT block, site FROM rucio_lock WHERE rule = :rule", rule=rule)
    needed = [copies for lock in locks for copies in placement.at[lock]]
    files = sum(each.files for each in needed)
    if not files or sum(c.files for c in needed if c.arrived) / files >= plan.partial_copy:
        return owner_acts(Request.STAGING)
    if sum(c.files for c in needed if placement.may_arrive(c)) / files < plan.partial_copy:
        return placement.never(needed, MsMonitor.name)
    return placement.awaited(needed, MsMonitor.name)


def _error_in_request(context: WhyContext, name: str, key: int) -> Blocker | None:
    errors = context.scenario.poisons(TargetEntity.REQUEST, name, key)
    interval, daemon = context.settings(GlobalWorkQueue).interval, GlobalWorkQueue.name
    next_cycle = next_multiple(context.now, interval)
    if not (error := Outage(errors, context.now) or Outage(errors, next_cycle)):
        return None
    until, fault = first_cycle(errors, context.now, interval, within=False), error.faults[0]
    reason = f"{daemon} cannot split it: {fault.error_text} (fault {fault.name})"
    if until < NEVER:
        return blocked("request-error", reason, daemon, until=until)
    remedy = "`gridfleet request abort`, or give the fault an end"
    settings = tuple(f"faults.{each.name}.duration=1h" for each in error.faults if each.endless)
    return impossible("request-error", reason, daemon, remedy, settings)


def _out_of_date(state: int, elements: str) -> Blocker | None:
    if reqmgr.path(Request(state), set(map(Element, json.loads(elements)))):
        return owner_acts(Request.ACQUIRED)
    return None


def _failed(why: str | None) -> Blocker:
    reason = f"the request failed{f': {why}' if why else ''}"
    remedy = "mend it and run `gridfleet request assign`, or give it up with `request reject`"
    return resting("failed-request", reason, None, remedy)
