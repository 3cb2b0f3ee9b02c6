"""Why work has not finished: its root causes, and what would free it.

Each entity's module gives rules, which `classify` applies. This module groups the rows by cause. A
row that waits only for other rows has no cause of its own: it is counted behind theirs. The fields
of the answers are the keys of `--json`, and their times are simulated seconds.
"""

import json
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from sqlite3 import Row
from typing import NamedTuple

from gridfleet.analysis import history
from gridfleet.analysis.failures import request_verdicts
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.verdict import finished
from gridfleet.analysis.why.classify import Classification, Scope, Times, severity
from gridfleet.analysis.why.context import (
    Cause,
    CauseVerdict,
    WhyContext,
)
from gridfleet.analysis.why.outages import outage_notes
from gridfleet.common.states import MACHINES, STATES, Node, Transfer, machine_of
from gridfleet.common.units import NEVER, SECOND, next_multiple
from gridfleet.core.tasks import TaskKind
from gridfleet.daemons import DAEMONS

__all__ = [
    "Cause",
    "CauseVerdict",
    "Diagnosis",
    "EntityState",
    "Explanation",
    "Group",
    "GroupRows",
    "diagnose",
    "explain",
    "rows_by_group",
]

_FOLLOWS = {
    "input_file": ("job", "job"),
    "output_file": ("job", "job"),
    "report": ("job", "id"),
    "transfer": ("publication", "id"),
}
"""With no cause of its own, such a row has that of the row which this column names."""

Key = tuple[str, int]
"""An entity and a row id."""

_FAILED_NODES = f"""
    SELECT n.reason, json_group_array(n.id), min(n.id), n.element
    FROM element e CROSS JOIN node n ON n.element = e.id
    WHERE e.{{}} = :id AND n.state = {Node.FAILED}
    GROUP BY n.reason ORDER BY count(*) DESC, n.reason
"""
_JOB_AND_FAILED_TRANSFER = f"""
    SELECT 'job', job.id FROM node CROSS JOIN job ON job.id = node.job WHERE node.id = :id
    UNION ALL
    SELECT * FROM (
        SELECT 'transfer', t.id FROM node CROSS JOIN transfer t ON t.job = node.job
        WHERE node.id = :id AND t.state IN ({Transfer.FAILED}, {Transfer.KILLED})
        ORDER BY t.id LIMIT 1)
"""


@dataclass(frozen=True)
class EntityState:
    """One entity, as it is now."""

    entity: str
    id: str
    state: str
    attempt: int
    since: float


@dataclass(frozen=True)
class Group:
    """The work that has one root cause."""

    cause: Cause
    counts: dict[str, int]
    """By entity: how many the cause holds directly."""
    holds_up: dict[str, int]
    """By entity: how many more wait for those."""
    until: float | None
    """None of them moves on before this, unless it is cancelled. None if that is not known."""
    chain: tuple[EntityState, ...]
    """An example, from the top down to the row that has the cause. Background work has none."""


class GroupRows(NamedTuple):
    """A group and, by entity, the ids of the rows that it counts."""

    group: Group
    held: Mapping[str, Collection[int]]
    held_up: Mapping[str, Collection[int]]


@dataclass(frozen=True)
class Diagnosis:
    simulated_seconds: float
    finished: bool
    groups: tuple[Group, ...]
    """The most severe first. A finished run has none, unless work needs an operator."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Explanation:
    simulated_seconds: float
    subject: EntityState
    ended: bool
    groups: tuple[Group, ...]
    """At least one, the most severe first. Every chain starts at the subject."""
    notes: tuple[str, ...] = ()


def diagnose(run_db: RunDatabase) -> Diagnosis:
    """All unfinished work, grouped by root cause."""
    with run_db.read_transaction():
        context = WhyContext(run_db)
        groups = tuple(each.group for each in _everything(context))
        notes = tuple(_notes(context)) if groups else ()
        return Diagnosis(context.time / SECOND, finished(context.db), groups, notes)


def explain(run_db: RunDatabase, entity: str, id: str) -> Explanation:
    """One entity, followed down its chain. Raises BadInput if there is none."""
    with run_db.read_transaction():
        return _explain(WhyContext(run_db), entity, id)[0]


def rows_by_group(run_db: RunDatabase, subject: tuple[str, str] | None) -> list[GroupRows]:
    """The groups of `explain` for an entity and its id, or else those of `diagnose`."""
    with run_db.read_transaction():
        context = WhyContext(run_db)
        return _explain(context, *subject)[1] if subject else _everything(context)


def _everything(context: WhyContext) -> list[GroupRows]:
    return _Grouper(context, Classification(context)).everything()


def _explain(context: WhyContext, entity: str, id: str) -> tuple[Explanation, list[GroupRows]]:
    machine = machine_of(entity)
    row = history.find(context.db, machine, id)
    subject = _entity_state(context, key := (machine.entity, row["id"]))
    found = _waits(context, key)
    ended = not found
    if ended and machine.entity in _FOLLOWS:
        other, column = _FOLLOWS[machine.entity]
        found = [
            each._replace(group=replace(each.group, chain=(subject, *each.group.chain)))
            for each in _waits(context, (other, row[column]))
        ]
        ended = machine.entity == "transfer" or not found
    notes = tuple(_notes(context)) if found else ()
    found = found or _how_it_ended(context, row, subject)
    groups = tuple(each.group for each in found)
    return Explanation(context.time / SECOND, subject, ended, groups, notes), found


def _waits(context: WhyContext, key: Key) -> list[GroupRows]:
    return _Grouper(context, Classification(context, _scope(context, key))).below(key)


def _scope(context: WhyContext, key: Key) -> Scope | None:
    """The rows that one row can wait for, where those are few."""
    entity, id_ = key
    if entity in ("request", "element"):
        return None
    scope = {entity: [id_]}
    if entity == "node":
        scope["job"] = [j for (j,) in context.tuples("SELECT job FROM node WHERE id = :id", id=id_)]
    if jobs := scope.get("job"):
        for part in ("input_file", "transfer"):
            query = f"SELECT id FROM {part} WHERE job = :job"
            scope[part] = [row for (row,) in context.tuples(query, job=jobs[0])]
    return scope


def _entity_state(context: WhyContext, key: Key) -> EntityState:
    entity, id_ = key
    (row,) = context.rows(f"{history.named(MACHINES[entity])} WHERE x.id = :id", id=id_)
    return EntityState(*history.describe(row)[:5])


class _Grouper:
    def __init__(self, context: WhyContext, classification: Classification) -> None:
        self._context = context
        self._classification = classification
        self._parents: dict[tuple[str, str], dict[int, int]] = {}
        self._resubmissions: defaultdict[int, set[int]] = defaultdict(set)
        """By original. Only a request can have several rows waiting for it."""
        for each, pairs in reversed(classification.dependencies):
            if each.child == each.parent:
                for original, resubmission in pairs:
                    self._resubmissions[original].add(resubmission)
            else:
                self._parents[each.child, each.parent] = dict(pairs)

    def everything(self) -> list[GroupRows]:
        return self._ranked(
            self._group(cause, held) for cause, held in self._classification.causes.items()
        )

    def below(self, subject: Key) -> list[GroupRows]:
        """The groups of the rows that one row waits for, and of the row itself."""
        within = self._descendants(subject)
        found = []
        for cause, held in self._classification.causes.items():
            own = {
                entity: {row: times[row] for row in rows}
                for entity, times in held.items()
                if (rows := within[entity].intersection(times))
            }
            if own:
                found.append(self._group(cause, own, subject, within))
        return self._ranked(found)

    def _ranked(self, groups: Iterable[GroupRows]) -> list[GroupRows]:
        def rank(each: GroupRows) -> tuple[int, int, str]:
            group = each.group
            return severity(group.cause), -sum(group.counts.values()), group.cause.reason

        return sorted(groups, key=rank)

    def _group(
        self,
        cause: Cause,
        held: Mapping[str, Times],
        top: Key | None = None,
        within: Mapping[str, set[int]] | None = None,
    ) -> GroupRows:
        soonest, entity = min((min(times.values()), entity) for entity, times in held.items())
        example = entity, min(row for row, time in held[entity].items() if time == soonest)
        behind = {}
        for above, rows in self._ancestors(held).items():
            waiting = (rows & within[above] if within else rows).difference(held.get(above, ()))
            if waiting:
                behind[above] = waiting
        chain = self._chain(example, top, within) if entity in MACHINES else []
        group = Group(
            cause,
            {entity: len(times) for entity, times in held.items()},
            {each: len(behind[each]) for each in reversed(list(MACHINES)) if each in behind},
            self._until(cause, soonest),
            tuple(_entity_state(self._context, key) for key in reversed(chain)),
        )
        return GroupRows(group, held, behind)

    def _until(self, cause: Cause, time: int) -> float | None:
        """A daemon acts at its first cycle from then on."""
        scenario = self._context.scenario
        if time >= NEVER:
            return None
        known = cause.daemon in scenario.daemon_names
        interval = scenario.settings_of(cause.daemon or "").interval if known else 0
        return next_multiple(max(time, self._context.now), interval) / SECOND

    def _ancestors(self, held: Mapping[str, Times]) -> dict[str, set[int]]:
        """These rows and all that wait for them. `_parents` is in order from the bottom up."""
        found = defaultdict(set, {entity: set(times) for entity, times in held.items()})
        for (child, parent), parent_of in self._parents.items():
            found[parent].update(map(parent_of.__getitem__, parent_of.keys() & found[child]))
        for original in sorted(self._resubmissions):  # a Resubmission is younger than its original
            if original in found["request"]:
                found["request"] |= self._resubmissions[original]
        return found

    def _descendants(self, subject: Key) -> defaultdict[str, set[int]]:
        found = defaultdict(set, {subject[0]: {subject[1]}})
        for original in sorted(self._resubmissions, reverse=True):
            if self._resubmissions[original] & found["request"]:
                found["request"].add(original)
        for (child, parent), parent_of in reversed(self._parents.items()):
            if parents := found[parent]:
                found[child].update(row for row, its in parent_of.items() if its in parents)
        return found

    def _chain(self, key: Key, top: Key | None, within: Mapping[str, set[int]] | None) -> list[Key]:
        """From a row up to `top`, or else as far as rows wait for it."""
        entity, id_ = key
        above = [
            (parent, parent_of[id_])
            for (child, parent), parent_of in self._parents.items()
            if child == entity and id_ in parent_of
        ]
        if entity == "request" and within:
            above = [(entity, row) for row in self._resubmissions.get(id_, set()) & within[entity]]
        if key == top or not above:
            return [key]
        between: Iterable[Key] = ()
        if entity == "transfer":
            between = self._context.tuples("SELECT 'job', job FROM transfer WHERE id = :id", id=id_)
        return [key, *between, *self._chain(above[0], top, within)]


def _how_it_ended(context: WhyContext, row: Row, subject: EntityState) -> list[GroupRows]:
    """For a request or an element, its failed nodes follow, by their reasons."""
    state, entity = STATES[row["state"]], subject.entity
    if state is state.machine.success:
        cause, below = Cause(CauseVerdict.SUCCEEDED, "succeeded", f"it ended {state.label}"), []
    else:
        why = row["reason"]
        if entity == "request" and not why:
            why = request_verdicts(context.db).get(row["id"])
        reason = f"it ended {state.label}: {why}" if why else f"it ended {state.label}"
        remedy = _resubmission(context, row["task"]) if state is Node.FAILED else None
        cause = Cause(CauseVerdict.FAILED, "failed", reason, None, remedy)
        below = _below_failed_node(context, row["id"]) if state is Node.FAILED else []
    own = Group(
        cause, {entity: 1}, {}, None, (subject, *(_entity_state(context, key) for key in below))
    )
    groups = [GroupRows(own, {entity: [row["id"]]}, {})]
    if entity not in ("request", "element") or cause.verdict is CauseVerdict.SUCCEEDED:
        return groups
    query = _FAILED_NODES.format("request" if entity == "request" else "id")
    for why, ids, node, element in context.rows(query, id=row["id"]):
        keys = [("element", element), ("node", node)] if entity == "request" else [("node", node)]
        chain = (
            subject,
            *(_entity_state(context, key) for key in (*keys, *_below_failed_node(context, node))),
        )
        cause = Cause(CauseVerdict.FAILED, "failed", f"it ended FAILED: {why}")
        nodes = json.loads(ids)
        group = Group(cause, {"node": len(nodes)}, {}, None, chain)
        groups.append(GroupRows(group, {"node": nodes}, {}))
    return groups


def _resubmission(context: WhyContext, task: int) -> str | None:
    """How a failed node of this task gets more attempts, if it can."""
    query = f"SELECT name FROM task WHERE id = :id AND kind = '{TaskKind.CRAB}' AND killed IS NULL"
    for (name,) in context.tuples(query, id=task):
        return f"`gridfleet task resubmit {shlex.quote(name)}` gives it a new round of attempts"
    return None


def _below_failed_node(context: WhyContext, node: int) -> list[Key]:
    return list(context.tuples(_JOB_AND_FAILED_TRANSFER, id=node))


def _notes(context: WhyContext) -> Iterator[str]:
    yield from outage_notes(context)
    for plugin in context.scenario.plugins:
        for name in plugin.daemons:
            yield (
                f"The plugin {plugin.name} {'replaces' if name in DAEMONS else 'adds'} {name}. "
                "These reasons follow the built-in rules, and cannot allow for its own."
            )
