"""What the operator's review measures: how much of its planned output a request made."""

from collections import defaultdict
from collections.abc import Iterable
from fractions import Fraction
from sqlite3 import Row

from gridfleet.common.states import Node, Publication
from gridfleet.common.store.transaction import Transaction
from gridfleet.core.plans import read_plan
from gridfleet.core.tasks import TaskKind

# A job whose input was all filtered away still weighs one event.
PLANNED = """
    SELECT id, step, (SELECT sum(max(json_extract(value, '$[0]'), 1)) FROM json_each(slices))
    FROM element WHERE request = :id AND attempt = :attempt
    ORDER BY state, id
"""
MADE = f"""
    SELECT element, step, sum(events), sum(events * done), sum(events * (done AND NOT lost))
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
