"""A request's input, read from its stored plan and from Rucio's records."""

from typing import Any

from gridfleet.analysis.invariants.context import CheckContext
from gridfleet.common.phases import Phase

Table = dict[str, Any]

LOCKED = """
    FROM rucio_rule u
    CROSS JOIN rucio_lock l ON l.rule = u.name
    CROSS JOIN rucio_replica r ON r.dataset = u.dataset AND r.block = l.block AND r.lane = l.site
    WHERE u.request = :request
"""
"""The replicas `r` that a request's rules ask for."""

ARRIVED = f"(r.phase >= {Phase.ENDED} AND r.failure IS NULL)"

_PLACED = f"""
    SELECT count(DISTINCT r.key) FROM rucio_replica r
    WHERE {ARRIVED} AND r.ends <= :time AND coalesce(r.deleted, :time) >= :time
      AND (r.dataset, r.block, r.lane) IN (
          SELECT u.dataset, l.block, l.site FROM rucio_rule u JOIN rucio_lock l ON l.rule = u.name
          WHERE u.request = :request AND u.created <= :time)
"""


def input_of(plan: Table) -> Table | None:
    """The dataset that has to be placed. A Resubmission places none."""
    dataset: Table | None = plan["dataset"]
    return None if plan["spec"]["resubmits"] else dataset


def fraction_of(context: CheckContext, plan: Table) -> float:
    fractions = {campaign.name: campaign.partial_copy for campaign in context.scenario.campaigns}
    return fractions.get(plan["spec"]["campaign"], 1)


def placed_files(context: CheckContext, request: str, time: int) -> int:
    """How many input files were, at that time, at a site where the request's rule wants them."""
    return int(context.tuples(_PLACED, request=request, time=time).fetchone()[0])
