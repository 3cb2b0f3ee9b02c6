"""What ReqMgr2 shows of requests: the keys that clients sent, and each request's history."""

import json
from collections.abc import Iterator, Mapping, Sequence
from sqlite3 import Connection, Row

from gridfleet.common.states import Request, among
from gridfleet.common.store.transaction import IDS, Transaction

_REQUESTS = """
    SELECT request.*, keys,
           (SELECT sum(jobs) FROM element e
            WHERE e.request = request.id AND e.attempt = request.attempt) AS jobs
    FROM request LEFT JOIN request_document ON request_document.request = request.id
"""
_STATUS_CHANGES = f"""
    SELECT subject, time, target, actor.name FROM event CROSS JOIN actor ON actor.id = event.actor
    WHERE target IN {among(Request)} AND subject IN {IDS} ORDER BY event.id
"""
_PRIORITY_CHANGES = f"""
    SELECT request, at, previous, priority, actor.name
    FROM priority_change c JOIN actor ON actor.id = c.actor WHERE request IN {IDS} ORDER BY c.id
"""
_RESUBMISSIONS = """
    WITH RECURSIVE line (name) AS (
        SELECT :name
        UNION SELECT r.name FROM request r
        JOIN line ON json_extract(r.plan, '$.spec.resubmits') = line.name
    )
    SELECT name, state FROM request WHERE name IN line AND name != :name ORDER BY id
"""


async def store(tx: Transaction, name: str, keys: Mapping[str, object]) -> None:
    await tx.execute(
        "REPLACE INTO request_document SELECT id, :keys FROM request WHERE name = :name",
        name=name,
        keys=json.dumps(keys),
    )


async def find(tx: Transaction, name: str) -> Row:
    (request,) = await tx.rows(f"{_REQUESTS} WHERE name = :name", name=name)
    return request


async def resubmissions_of(tx: Transaction, name: str) -> list[tuple[str, Request]]:
    """The name and status of a request's Resubmissions, and of theirs."""
    return [(each, Request(state)) for each, state in await tx.rows(_RESUBMISSIONS, name=name)]


def all_requests(db: Connection) -> Iterator[Row]:
    """Oldest first, each with its client's `keys` (JSON or null) and its number of `jobs`."""
    return db.execute(f"{_REQUESTS} ORDER BY id")


def status_changes(db: Connection, requests: Sequence[int]) -> Iterator[tuple[int, int, int, str]]:
    """In order: the request, the time, the status entered and the actor."""
    return db.execute(_STATUS_CHANGES, {"ids": json.dumps(requests)})


def priority_changes(
    db: Connection, requests: Sequence[int]
) -> Iterator[tuple[int, int, int, int, str]]:
    """In order: the request, the time, the old and the new priority, and the actor."""
    return db.execute(_PRIORITY_CHANGES, {"ids": json.dumps(requests)})
