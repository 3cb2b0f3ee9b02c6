"""Operations on requests: creating one, an operator's changes to it, and its share of output."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from fractions import Fraction
from sqlite3 import Row
from typing import Any

from gridfleet.common.bus import Signal
from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.formatting import counted
from gridfleet.common.rng import key_of
from gridfleet.common.states import REQUEST, Category, Job, Node, Publication, Request
from gridfleet.common.store.transaction import Transaction
from gridfleet.common.units import NEVER
from gridfleet.core import tasks
from gridfleet.core.plans import RequestPlan, complete_resubmission, read_plan
from gridfleet.core.tasks import JobType, Profile, TaskKind
from gridfleet.services.job_run import Payload
from gridfleet.settings.work import Algorithm

EDITED = Signal("request/edited")

SET_BY_OPERATOR = (
    *(Request.ASSIGNMENT_APPROVED, Request.ASSIGNED, Request.STAGED, Request.FORCE_COMPLETE),
    *(Request.CLOSED_OUT, Request.ANNOUNCED, Request.REJECTED, Request.ABORTED),
)
ARCHIVED = (Request.NORMAL_ARCHIVED, Request.REJECTED_ARCHIVED, Request.ABORTED_ARCHIVED)
UNFINISHED = tuple(map(Request, REQUEST.of(Category.QUEUED, Category.PENDING, Category.ACTIVE)))

_SITE_LISTS_EDITABLE = (
    *(Request.ASSIGNMENT_APPROVED, Request.STAGING),
    *(Request.ACQUIRED, Request.RUNNING_OPEN),
)
EDITABLE = {
    "priority": UNFINISHED,
    "site_whitelist": _SITE_LISTS_EDITABLE,
    "site_blacklist": _SITE_LISTS_EDITABLE,
    "team": (Request.ASSIGNMENT_APPROVED,),
    "trust_sitelists": (Request.ASSIGNMENT_APPROVED,),
}
"""The statuses in which each key can be changed. An assignment may change any of them."""
_NOTE_PRIORITY = """
    INSERT INTO priority_change (request, at, actor, previous, priority)
    SELECT id, :now, :actor, priority, :priority FROM request
    WHERE id = :id AND priority != :priority
"""
_UNPUBLISHED = """
    SELECT count(*) FROM task CROSS JOIN publication p ON p.task = task.id
    WHERE task.request = :request AND p.due IS NOT NULL
"""


async def find(tx: Transaction, name: str) -> Row:
    for request in await tx.rows("SELECT * FROM request WHERE name = :name", name=name):
        return request
    known = [row["name"] for row in await tx.rows("SELECT name FROM request")]
    raise BadInput(f"no request {name!r}; {suggest(name, known)}")


async def create(tx: Transaction, name: str, plan: RequestPlan, status: Request) -> Row:
    """Make a request and its tasks."""
    if plan.spec.resubmits:
        original = await find(tx, plan.spec.resubmits)
        plan = complete_resubmission(plan, read_plan(original["plan"]))
    spec = plan.spec
    row = {
        "name": name,
        "key": key_of(f"request {name}"),
        "attempt": spec.attempt,
        "priority": spec.priority,
        "team": spec.team,
        "dataset": plan.dataset and plan.dataset.name,
        "plan": plan.model_dump_json(),
    }
    (request,) = await tx.create(status, [row])
    common = {"request": request, "priority": spec.priority, "user": spec.user}
    for number, (step, _, processing) in enumerate(plan.steps):
        harvests = processing.splitting is Algorithm.HARVEST
        profile = Profile.of(
            spec,
            processing.time_per_event,
            processing.cores,
            dataset=None if number else plan.dataset,
            outputs=1,
            output_size=processing.size_per_event * processing.filter_efficiency,
            job_type=JobType.HARVESTING if harvests else None,
        )
        await tasks.create(
            tx,
            TaskKind.PRODUCTION,
            f"{name}/{step}",
            profile,
            destination=spec.destination,
            publish=spec.publish and processing.keep_output,
            step=number,
            **common,
        )
    payload = Payload(runtime=spec.cleanup_time, sampled=False)
    for number, step in enumerate((JobType.LOG_COLLECT, JobType.CLEANUP)):
        profile = Profile(payload=payload, queue=spec.queue, max_tries=0, job_type=step)
        await tasks.create(tx, TaskKind.AUXILIARY, f"{name}/{step}", profile, step=number, **common)
    return await find(tx, name)


async def unpublished(tx: Transaction, request: Row) -> int:
    return int(await tx.value(_UNPUBLISHED, request=request["id"]))


async def update(
    tx: Transaction, name: str, status: Request | None, edits: Mapping[str, Any]
) -> None:
    """Do what an operator asks: edit a request, move it, or both. Refuse what ReqMgr2 refuses."""
    request = await find(tx, name)
    current = Request(request["state"])
    if request["error"]:
        raise BadInput(f"request {name!r} was set aside ({request['error']})")
    if status:
        await _check_move(tx, request, status)
    for key in edits if status is not Request.ASSIGNED else ():
        if current not in EDITABLE[key]:
            allowed = ", ".join(state.label for state in EDITABLE[key])
            raise BadInput(
                f"request {name!r} is {current.label}; its {key} can be changed when it is "
                f"assigned anew, or while it is {allowed}"
            )
    if edits:
        await _edit(tx, request, edits)
    if status:
        reassigned = current is Request.FAILED and status is Request.ASSIGNED
        await tx.move(current, status, [request["id"]], next_attempt=reassigned)


async def _check_move(tx: Transaction, request: Row, status: Request) -> None:
    name, current = request["name"], Request(request["state"])
    legal = [target for target in REQUEST.targets(current) if target in SET_BY_OPERATOR]
    if status not in legal:
        choices = " or ".join(target.label for target in legal)
        raise BadInput(
            f"request {name!r} is {current.label} and cannot be made {status.label}; "
            + (f"a person can make it {choices}" if legal else "a person cannot move it from there")
        )
    if status is Request.CLOSED_OUT and (count := await unpublished(tx, request)):
        files = counted(count, "file")
        raise BadInput(f"request {name!r} cannot be closed out: it has {files} to publish")


async def _edit(tx: Transaction, request: Row, edits: Mapping[str, Any]) -> None:
    plan = read_plan(request["plan"])
    spec = plan.spec.replace(**edits)
    if both := set(spec.site_whitelist).intersection(spec.site_blacklist):
        raise BadInput(f"request {request['name']!r}: {min(both)} would be in both site lists")
    values = {"id": request["id"], "priority": spec.priority}
    await tx.execute(_NOTE_PRIORITY, actor=tx.actor, **values)
    edited = RequestPlan(spec=spec, dataset=plan.dataset, partial_copy=plan.partial_copy)
    update = "UPDATE request SET plan = :plan, priority = :priority, team = :team WHERE id = :id"
    await tx.execute(update, plan=edited.model_dump_json(), team=spec.team, **values)
    await tx.execute("UPDATE task SET priority = :priority WHERE request = :id", **values)
    await tx.execute(
        f"""UPDATE job SET priority = :priority
            WHERE state IN ({Job.CREATED}, {Job.QUEUED}, {Job.RETRY}) AND due <= {NEVER}
              AND task IN (SELECT id FROM task WHERE request = :id)""",
        **values,
    )
    tx.announce(EDITED)


# A job whose input was all filtered away still weighs one event.
PLANNED = """
    SELECT id, step, (SELECT sum(max(json_extract(value, '$[0]'), 1)) FROM json_each(slices))
    FROM element WHERE request = :id AND attempt = :attempt
    ORDER BY state, id
"""
MADE = f"""
    SELECT element, step, sum(events), sum(iif(done, events, 0)),
           sum(iif(done AND NOT lost, events, 0))
    FROM (
        SELECT n.element, task.step, max(n.events, 1) AS events, n.state = {Node.DONE} AS done,
               EXISTS (SELECT 1 FROM transfer t CROSS JOIN publication p ON p.id = t.id
                       WHERE t.job = n.job AND +p.state = {Publication.FAILED}) AS lost
        FROM element e CROSS JOIN node n ON n.element = e.id CROSS JOIN task ON task.id = n.task
        WHERE e.request = :id AND e.attempt = :attempt AND task.kind = '{TaskKind.PRODUCTION}')
    GROUP BY element, step ORDER BY element, step
"""


async def output_share(tx: Transaction, request: Row) -> float:
    which = {"id": request["id"], "attempt": request["attempt"]}
    return share_of(request, await tx.rows(PLANNED, **which), await tx.rows(MADE, **which))


def share_of(request: Row, planned_rows: Iterable[Row], made_rows: Iterable[Row]) -> float:
    """The share of planned events in the output of the request's worst task.

    Losses multiply along a chain, element by element, since a cancelled element never makes the
    nodes of its later tasks. A file that DBS refused for good is lost to its own task alone.
    """
    made = {(element, step): sums for element, step, *sums in made_rows}
    steps = read_plan(request["plan"]).steps
    planned: defaultdict[int, int] = defaultdict(int)
    delivered: defaultdict[int, Fraction] = defaultdict(Fraction)
    for element, first, events in planned_rows:
        passed_on: dict[int | None, Fraction] = {}
        for number, step in enumerate(steps):
            if number == first or step.parent in passed_on:
                received = passed_on.get(step.parent, Fraction(events))
                total, done, kept = made.get((element, number), (1, 0, 0))
                passed_on[number] = received * done / total
                planned[number] += events
                delivered[number] += received * kept / total
    return float(min((delivered[step] / planned[step] for step in planned), default=0))
