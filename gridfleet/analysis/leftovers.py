"""Whether a run has finished, and what is left if it has not."""

import json
import sqlite3
from typing import NamedTuple

from gridfleet.analysis.checker.evidence import ENDED
from gridfleet.analysis.checker.inputs import LOCKED
from gridfleet.analysis.history import named
from gridfleet.common.states import MACHINES, STATES, Element, Request

_WORK = [machine for machine in MACHINES.values() if machine.live]
_ERRANDS = {
    "streams of work still to arrive": "stream WHERE due IS NOT NULL",
    "actions still to be done": "action WHERE due IS NOT NULL",
    "runs still to be withdrawn from Condor": "withdrawal",
    "status reports on their way": "diracx_inbox",
    "cancelled or abandoned files that FTS has not ended": "dropbox_input WHERE reported = 1",
}
_ANYTHING = "SELECT " + " OR ".join(
    f"EXISTS (SELECT 1 FROM {rows})"
    for rows in (
        *(f"{machine.entity} WHERE due IS NOT NULL" for machine in _WORK),
        *(f"{entity} WHERE error IS NOT NULL" for entity in MACHINES),
        *_ERRANDS.values(),
    )
)

_WITH_INPUT = f"""
    SELECT id, name, state, dataset, plan FROM request
    WHERE state BETWEEN {Request.STAGING} AND {Request.RUNNING_CLOSED} AND dataset IN (
        SELECT dataset FROM rucio_replica WHERE failure IS NOT NULL AND deleted IS NULL)
    ORDER BY id
"""
_WANTED_COPIES = f"""
    SELECT r.number, r.block, r.lane, r.phase >= {ENDED} AND r.failure IS NOT NULL
    {LOCKED} AND u.released IS NULL AND r.deleted IS NULL
"""
_AWAITED_BLOCKS = f"SELECT block FROM element WHERE request = ? AND state = {Element.AVAILABLE}"


class LostInput(NamedTuple):
    request: str
    dataset: str
    files: list[int]
    """Their numbers in the dataset, from 0."""


class Leftover(NamedTuple):
    what: str
    rows: int
    example: str | None


def finished(db: sqlite3.Connection) -> bool:
    """Nothing more arrives, and everything is terminal or rests for a person."""
    return not db.execute(_ANYTHING).fetchone()[0]


def leftovers(db: sqlite3.Connection) -> list[Leftover]:
    left = []
    for machine in MACHINES.values():
        rows = f"FROM ({named(machine)} WHERE x.{{}} IS NOT NULL)"
        if machine in _WORK:
            query = f"SELECT state, count(*), min(public_id) {rows.format('due')} GROUP BY state"
            for state, count, example in db.execute(query):
                left.append(Leftover(f"{machine.entity} {STATES[state].label}", count, example))
        query = f"SELECT error, count(*), min(public_id) {rows.format('error')} GROUP BY error"
        for error, count, example in db.execute(query):
            left.append(Leftover(f"{machine.entity} set aside ({error})", count, example))
    for what, rows in _ERRANDS.items():
        if count := db.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]:
            left.append(Leftover(what, count, None))
    return left


def lost_input(db: sqlite3.Connection) -> list[LostInput]:
    """The requests that cannot finish, because they wait for files that are lost for good."""
    found = []
    for id_, name, state, dataset, text in db.execute(_WITH_INPUT).fetchall():
        plan, copies = json.loads(text), db.execute(_WANTED_COPIES, {"request": name}).fetchall()
        lost = [(number, block, site) for number, block, site, failed in copies if failed]
        if state == Request.STAGING:
            starved = lost and (len(copies) - len(lost)) / len(copies) < plan["partial_copy"]
            files = {number for number, _, _ in lost if starved}
        elif plan["spec"]["trust_sitelists"]:
            continue
        else:
            # An element runs only at a site that has its whole block.
            broken = {(block, site) for _, block, site in lost}
            whole = {block for _, block, site, _ in copies if (block, site) not in broken}
            awaited = {block for (block,) in db.execute(_AWAITED_BLOCKS, [id_])}
            files = {n for n, block, _ in lost if block not in whole and awaited & {block, -1}}
        if files:
            found.append(LostInput(name, dataset, sorted(files)))
    return found
