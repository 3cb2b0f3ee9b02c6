"""Every unfinished row with what holds it, and who waits for whom."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from gridfleet.analysis.why import (
    background_work,
    elements,
    jobs,
    nodes,
    publications,
    requests,
    retries,
    transfers,
)
from gridfleet.analysis.why.context import Blocker, Dependency, Rule, Rules, WhyContext
from gridfleet.analysis.why.daemon_status import absences
from gridfleet.analysis.why.pending_actions import Reprieves
from gridfleet.analysis.why.results import Cause, CauseVerdict
from gridfleet.common.states import MACHINES
from gridfleet.common.store.transaction import IDS
from gridfleet.common.units import NEVER

WORK = ("request", "element", "node", "job", "transfer", "publication")

_RULES = {
    "request": requests.rules,
    "element": elements.rules,
    "node": nodes.rules,
    "job": jobs.rules,
    "transfer": transfers.rules,
    "publication": publications.rules,
    "report": background_work.rules,
}
_GRAVITY = {verdict: place for place, verdict in enumerate(CauseVerdict)}
_UNEXPLAINED = Cause(
    CauseVerdict.BLOCKED,
    "unexplained",
    "no built-in daemon or service has anything to do for it",
    remedy="a plugin or an edit of the database may have lost it: run `gridfleet verify`",
)

Times = dict[int, int]
"""By row id, the time before which the row cannot move."""

Scope = Mapping[str, list[int]]
"""By entity, the only rows to look at."""


def gravity(cause: Cause) -> int:
    return _GRAVITY[cause.verdict]


class Survey:
    def __init__(self, context: WhyContext, scope: Scope | None = None) -> None:
        self._context = context
        self._scope = scope
        self._absences = absences(context)
        self._reprieves = Reprieves(context)
        self.held: defaultdict[Cause, dict[str, Times]] = defaultdict(dict)
        """By cause and entity. A row has one cause."""
        self.links: list[tuple[Dependency, list[tuple[int, int]]]] = []
        """With each link, its pairs of child and parent."""
        claims: defaultdict[str, list[tuple[Cause, Times]]] = defaultdict(list)
        for rule in self._rules():
            if isinstance(rule, Dependency):
                if pairs := list(self._select(rule.child, rule.query)):
                    self.links.append((rule, pairs))
            else:
                claims[rule.entity] += self._apply(rule)
        for entity, found in claims.items():
            self._settle(entity, found)

    def _rules(self) -> Rules:
        for entity in MACHINES:
            query = f"SELECT id, {NEVER}, error FROM {entity} WHERE error IS NOT NULL"
            yield Rule(entity, query, _set_aside)
        for entity, rules in _RULES.items():
            if self._scope is None or self._scope.get(entity):
                yield from rules(self._context)
        yield from retries.rules(self._context)

    def _select(self, entity: str, query: str) -> Iterator[Any]:
        if self._scope is None:
            return self._context.tuples(query)
        if not (rows := self._scope.get(entity)):
            return iter(())
        return self._context.tuples(f"SELECT * FROM ({query}) WHERE id IN {IDS}", ids=rows)

    def _apply(self, rule: Rule) -> Iterator[tuple[Cause, Times]]:
        alike: defaultdict[tuple[object, ...], Times] = defaultdict(dict)
        for row in self._select(rule.entity, rule.query):
            alike[row[2:]][row[0]] = row[1]
        for facts, times in alike.items():
            if hold := rule.judge(*facts):
                if hold.until:
                    until = hold.until
                    times = {row: max(time, until) for row, time in times.items()}
                yield from self._qualify(rule.entity, self._by_whose_rules(hold), times)

    def _by_whose_rules(self, hold: Blocker) -> Cause:
        cause = hold.cause
        if hold.relayed or not (plugin := self._context.scenario.plugin_of(cause.daemon or "")):
            return cause
        reason = (
            f"it is up to {cause.daemon}, whose rules are those of the plugin {plugin.name} and "
            f"cannot be known. By the built-in ones, {cause.reason}"
        )
        return Cause(CauseVerdict.WAITING, "plugin", reason, cause.daemon)

    def _qualify(self, entity: str, cause: Cause, times: Times) -> Iterator[tuple[Cause, Times]]:
        """Split off the rows that have a way out after all, or whose daemon is absent."""
        if cause.verdict in (CauseVerdict.IMPOSSIBLE, CauseVerdict.RESTING):
            spared: defaultdict[str, Times] = defaultdict(dict)
            for row, way_out in self._reprieves.of(entity, list(times)):
                spared[way_out][row] = times.pop(row)
            yield from ((cause.unless(way_out), rows) for way_out, rows in spared.items())
        elif absence := self._absences.get(cause.daemon or ""):
            back = absence.back
            late = {row: back for row, time in times.items() if time < back or back >= NEVER}
            yield absence.cause, late
        yield cause, times

    def _settle(self, entity: str, claims: list[tuple[Cause, Times]]) -> None:
        taken: set[int] = set()
        for cause, times in sorted(claims, key=lambda claim: gravity(claim[0])):
            for row in taken.intersection(times):
                del times[row]
            if times:
                taken.update(times)
                self.held[cause].setdefault(entity, {}).update(times)
        if entity in WORK:
            waiting = (p for link, pairs in self.links if link.parent == entity for _, p in pairs)
            live = self._select(entity, f"SELECT id FROM {entity} WHERE due IS NOT NULL")
            if lost := {row for (row,) in live}.difference(taken, waiting):
                self.held[_UNEXPLAINED][entity] = dict.fromkeys(lost, NEVER)


def _set_aside(error: str) -> Blocker:
    reason = f"a daemon failed on it, and no longer looks at it: {error}"
    remedy = "this is a bug, in gridfleet or in a plugin, or a damaged row; the log has more"
    return Blocker(Cause(CauseVerdict.SET_ASIDE, "set-aside", reason, None, remedy))
