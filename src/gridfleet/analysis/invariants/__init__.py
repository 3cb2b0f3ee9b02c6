"""The invariant checker: tests a database against docs/reference/invariants.md.

It reads the history, the stored rows, the services' records and the scenario's settings. It calls
none of the daemons' logic, so that a mistake there is not repeated here.
"""

import sqlite3
from dataclasses import dataclass
from itertools import islice
from typing import Any

from gridfleet.analysis import history, plugin_versions
from gridfleet.analysis.history import Transition
from gridfleet.analysis.invariants import capacity, delivery, lineage, liveness, outages
from gridfleet.analysis.invariants.context import CheckContext, Finding, Findings, SettingsPeriod
from gridfleet.analysis.invariants.replay import Replay
from gridfleet.analysis.invariants.retries import Retries
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.states import StateMachine

__all__ = ["Violation", "ended_early", "invariants", "verify"]

EXAMPLES = 3
"""The most violations that are described for one invariant."""

_ALWAYS = (
    *("legal-transitions", "history-replays", "current-run", "no-work-vanishes", "cooloff"),
    *("attempt-limit", "capacity", "one-run", "one-writer", "done-means-there", "published-once"),
    *("staged-fraction", "finished-parent", "no-futile-loop", "outages-hold"),
)


@dataclass(frozen=True)
class Violation:
    invariant: str
    message: str
    entities: tuple[tuple[str, str], ...]
    """The kind and the id of each. A service's own items, such as recalls, are not entities."""
    history: tuple[Transition, ...]
    """All of those entities' transitions, in order."""
    count: int
    """How often the invariant is violated in all. Only the first few times are described."""

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "entities": [{"entity": entity, "id": id_} for entity, id_ in self.entities],
            "history": [row._asdict() for row in self.history],
        }


def invariants(*, at_rest: bool) -> tuple[str, ...]:
    """The names of those that `verify` checks."""
    return (*_ALWAYS, "all-work-ends") if at_rest else _ALWAYS


def verify(run_db: RunDatabase, *, at_rest: bool) -> list[Violation]:
    """Check one snapshot, taken between any two transactions.

    `at_rest` says that the run has finished or is stuck, which adds what must hold in the end.
    """
    db = run_db.db
    with run_db.read_transaction():
        findings = _findings(_context(run_db, at_rest=at_rest))
        violations = []
        for invariant in invariants(at_rest=at_rest):
            examples = list(islice(findings[invariant], EXAMPLES))
            count = len(examples) + sum(1 for _ in findings[invariant])
            violations += [_describe(db, invariant, each, count) for each in examples]
        return violations


def ended_early(run_db: RunDatabase) -> list[dict[str, Any]]:
    """The cooloffs that plugins cut short as they declared: an `entity`, `daemon` and `count`."""
    if not any(each.end_cooloffs for each in plugin_versions.recorded(run_db.db)):
        return []
    counts = Retries(_context(run_db, at_rest=False)).ended_early
    return [{"entity": e, "daemon": d, "count": count} for (e, d), count in sorted(counts.items())]


def _context(run_db: RunDatabase, *, at_rest: bool) -> CheckContext:
    periods = [
        SettingsPeriod(0, run_db.scenario),
        *(SettingsPeriod(c.event, c.scenario) for c in run_db.changes),
    ]
    return CheckContext(run_db.db, periods, at_rest, frozenset(run_db.left_out))


def _findings(context: CheckContext) -> dict[str, Findings]:
    replay, retries = Replay(context), Retries(context)
    return {
        "legal-transitions": replay.legal_transitions(),
        "history-replays": replay.history_replays(),
        "current-run": replay.current_run(),
        "no-work-vanishes": lineage.no_work_vanishes(context),
        "cooloff": retries.cooloff(),
        "attempt-limit": retries.attempt_limit(),
        "capacity": capacity.capacity(context),
        "one-run": capacity.one_run(context),
        "one-writer": capacity.one_writer(context),
        "done-means-there": delivery.done_means_there(context),
        "published-once": delivery.published_once(context),
        "staged-fraction": delivery.staged_fraction(context),
        "finished-parent": lineage.finished_parent(context),
        "no-futile-loop": delivery.no_futile_loop(context),
        "outages-hold": outages.outages_hold(context),
        "all-work-ends": liveness.all_work_ends(context),
    }


def _describe(db: sqlite3.Connection, invariant: str, finding: Finding, count: int) -> Violation:
    names = {(machine.entity, id_): _name(db, machine, id_) for machine, id_ in finding.rows}
    query = f"""SELECT subject, {", ".join(Transition._fields)} FROM numbered_history
                WHERE {history.concerning(finding.rows, "code")} ORDER BY move"""
    moves = (
        Transition._make(row[1:])._replace(id=names[row["entity"], row["subject"]])
        for row in db.execute(query)
    )
    entities = tuple((entity, name) for (entity, _), name in names.items())
    return Violation(invariant, finding.message, entities, tuple(moves), count)


def _name(db: sqlite3.Connection, machine: StateMachine, id_: int) -> str:
    """A row that is no longer stored has only its number."""
    row = db.execute(f"{history.named(machine)} WHERE x.id = ?", [id_]).fetchone()
    return row["public_id"] if row else f"row {id_}"
