"""Where work failed, and why."""

import sqlite3
from typing import NamedTuple

from gridfleet.common.states import Job, Node, Publication, Transfer, among

_REASON = "coalesce({}.reason, 'no reason given')"
_FAILURES = {
    # A job's own site is that of its last run, which need not be the one that failed.
    "job": f"""
        SELECT coalesce(r.site, 'before a site'), {_REASON.format("e")}, count(*), min(job.name)
        FROM event e CROSS JOIN job ON job.id = e.subject
        LEFT JOIN condor_run r ON r.job = e.subject AND r.attempt = e.attempt
        WHERE e.target IN {among((Job.RETRY, Job.HELD, Job.ERROR))} AND e.source IS NOT NULL""",
    "node": f"""
        SELECT coalesce(job.site, 'before a site'), {_REASON.format("n")}, count(*), min(n.name)
        FROM node n LEFT JOIN job ON job.id = n.job WHERE n.state = {Node.FAILED}""",
    "transfer": f"""
        SELECT t.destination, {_REASON.format("e")}, count(*), min(t.name)
        FROM event e CROSS JOIN transfer t ON t.id = e.subject
        WHERE e.target IN {among((Transfer.RETRY, Transfer.FAILED))} AND e.source IS NOT NULL""",
    "publication": f"""
        SELECT 'DBS', {_REASON.format("e")}, count(*), min(t.name)
        FROM event e CROSS JOIN transfer t ON t.id = e.subject
        WHERE e.target IN {among((Publication.RETRY, Publication.FAILED))}
          AND e.source IS NOT NULL""",
}


class Failure(NamedTuple):
    site: str
    reason: str
    times: int
    example: str


def failures(db: sqlite3.Connection) -> dict[str, list[Failure]]:
    """By entity, the commonest first: failed attempts, and for nodes those that failed for good."""
    return {
        entity: [Failure(*row) for row in db.execute(f"{query} GROUP BY 1, 2 ORDER BY 3 DESC, 1")]
        for entity, query in _FAILURES.items()
    }
