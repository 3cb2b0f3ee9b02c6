"""Where work failed, and why."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gridfleet.common.states import (
    JOB,
    MACHINES,
    STATES,
    InputFile,
    Job,
    Node,
    OutputFile,
    Publication,
    Request,
    StateMachine,
    Transfer,
    among,
)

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

_FILE_FAILURES = {
    "input_file": (InputFile.MISS, InputFile.ERROR),
    "output_file": (OutputFile.NOT_FOUND, OutputFile.ERROR),
}
_WHOLE_WORK = {
    "request": "TRUE",
    "node": "TRUE",
    "job": "node IS NULL",
    "transfer": "job IS NULL",
    "publication": "TRUE",
}
_JOB_OF = {"input_file": "x.job", "output_file": "x.job", "report": "x.id"}
_REQUEST_VERDICTS = f"""
    SELECT subject, reason FROM event
    WHERE target IN {among((Request.REJECTED, Request.FAILED, Request.ABORTED))} ORDER BY id
"""


class FinalReason(NamedTuple):
    entity: str
    reason: str
    rows: int


class FailureCount(NamedTuple):
    site: str
    reason: str
    times: int
    example: str


def failures(db: sqlite3.Connection) -> dict[str, list[FailureCount]]:
    """By entity, the commonest first: failed attempts, and for nodes those that failed for good."""
    return {
        entity: [
            FailureCount(*row) for row in db.execute(f"{query} GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2")
        ]
        for entity, query in _FAILURES.items()
    }


def final_reasons(db: sqlite3.Connection) -> list[FinalReason]:
    """Why work ended without success: entity by entity, the commonest reason first."""
    found = []
    for entity, machine in MACHINES.items():
        counts = _final_reasons(db, machine)
        ranked = sorted(counts, key=lambda reason: (-counts[reason], reason))
        found += [FinalReason(entity, reason, counts[reason]) for reason in ranked]
    return found


def failed_for_good(db: sqlite3.Connection) -> dict[str, int]:
    """By entity, the work that ended without success. A node's job is only one of its attempts."""
    found = {}
    for entity, own in _WHOLE_WORK.items():
        machine = MACHINES[entity]
        ends = among([state for state in machine.settled if state is not machine.success])
        query = f"SELECT count(*) FROM {entity} WHERE state IN {ends} AND {own}"
        if count := db.execute(query).fetchone()[0]:
            found[entity] = count
    return found


def request_verdicts(db: sqlite3.Connection) -> dict[int, str]:
    """By row id, why a request was failed, rejected or aborted. Archiving wipes its own reason."""
    return {request: reason for request, reason in db.execute(_REQUEST_VERDICTS) if reason}


def _final_reasons(db: sqlite3.Connection, machine: StateMachine) -> Counter[str]:
    entity = machine.entity
    states = _FILE_FAILURES.get(entity) or [s for s in machine.settled if s is not machine.success]
    ended = f"FROM {entity} x WHERE x.state IN {among(states)}"
    if job := _JOB_OF.get(entity):  # the job's next run would start them afresh
        ended += f" AND (SELECT state FROM job WHERE id = {job}) IN {among(JOB.settled)}"
    if entity == "request":
        verdicts = request_verdicts(db)
        requests = db.execute(f"SELECT state, id {ended}")
        groups = [(state, verdicts.get(request), 1) for state, request in requests]
    else:
        groups = db.execute(f"SELECT state, reason, count(*) {ended} GROUP BY 1, 2").fetchall()
    counts: Counter[str] = Counter()
    for state, reason, count in groups:
        counts[reason or STATES[state].label] += count
    return counts


def set_aside_errors(db: sqlite3.Connection) -> Iterator[tuple[str, str]]:
    """Each entity on whose rows a daemon has raised an exception, with the first of them."""
    for entity in MACHINES:
        query = f"SELECT error FROM {entity} WHERE error IS NOT NULL ORDER BY id LIMIT 1"
        yield from ((entity, error) for (error,) in db.execute(query).fetchall())
