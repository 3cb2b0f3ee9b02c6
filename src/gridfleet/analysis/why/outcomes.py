"""How work that is over came to its end."""

from sqlite3 import Row

from gridfleet.analysis.failures import request_verdicts
from gridfleet.analysis.why.context import WhyContext
from gridfleet.analysis.why.groups import Key, step
from gridfleet.analysis.why.results import Cause, CauseVerdict, Group, Step
from gridfleet.common.states import STATES, Node, Transfer

_FAILED_NODES = f"""
    SELECT n.reason, count(*), min(n.id), n.element
    FROM element e CROSS JOIN node n ON n.element = e.id
    WHERE e.{{}} = :id AND n.state = {Node.FAILED}
    GROUP BY n.reason ORDER BY count(*) DESC, n.reason
"""
_TO_BLAME = f"""
    SELECT 'job', job.id FROM node CROSS JOIN job ON job.id = node.job WHERE node.id = :id
    UNION ALL
    SELECT * FROM (
        SELECT 'transfer', t.id FROM node CROSS JOIN transfer t ON t.job = node.job
        WHERE node.id = :id AND t.state IN ({Transfer.FAILED}, {Transfer.KILLED}) LIMIT 1)
"""


def ending(context: WhyContext, row: Row, subject: Step) -> tuple[Group, ...]:
    """For a request or an element, its failed nodes follow, by their reasons."""
    state, entity = STATES[row["state"]], subject.entity
    if state is state.machine.success:
        cause, below = Cause(CauseVerdict.SUCCEEDED, "succeeded", f"it ended {state.label}"), []
    else:
        why = row["reason"]
        if entity == "request" and not why:
            why = request_verdicts(context.db).get(row["id"])
        cause = Cause(
            CauseVerdict.FAILED, "failed", f"it ended {state.label}{f': {why}' * bool(why)}"
        )
        below = _to_blame(context, row["id"]) if state is Node.FAILED else []
    own = Group(cause, {entity: 1}, {}, None, (subject, *(step(context, key) for key in below)))
    if entity not in ("request", "element") or cause.verdict is CauseVerdict.SUCCEEDED:
        return (own,)
    groups = [own]
    query = _FAILED_NODES.format("request" if entity == "request" else "id")
    for why, count, node, element in context.rows(query, id=row["id"]):
        keys = [("element", element)] * (entity == "request") + [("node", node)]
        chain = (subject, *(step(context, key) for key in (*keys, *_to_blame(context, node))))
        cause = Cause(CauseVerdict.FAILED, "failed", f"it ended FAILED: {why}")
        groups.append(Group(cause, {"node": count}, {}, None, chain))
    return tuple(groups)


def _to_blame(context: WhyContext, node: int) -> list[Key]:
    return list(context.tuples(_TO_BLAME, id=node))
