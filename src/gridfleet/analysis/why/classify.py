"""Gives every unfinished row its cause, and finds which rows wait for others.

A rule's cause is then corrected for what no rule looks at: its daemon may be absent or a plugin's,
and an action that is still to come may lift it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gridfleet.analysis import health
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
from gridfleet.analysis.why.context import (
    STATES_WITH_RULES,
    Blocker,
    Cause,
    CauseVerdict,
    Dependency,
    Rule,
    Rules,
    WhyContext,
    owner_acts,
    rows_in,
    waiting,
)
from gridfleet.common.clock import Mode
from gridfleet.common.states import MACHINES, PIPELINE, STATES, among
from gridfleet.common.store.transaction import IDS
from gridfleet.common.units import NEVER, show_duration
from gridfleet.core.requests import UNFINISHED
from gridfleet.core.tasks import TaskKind
from gridfleet.daemons import DAEMONS, OWNERS
from gridfleet.settings.actions import Action
from gridfleet.settings.calendars import Calendar, Outages, first_cycle
from gridfleet.settings.faults import Fault, FaultKind

_RULES = {
    "request": requests.rules,
    "element": elements.rules,
    "node": nodes.rules,
    "job": jobs.rules,
    "transfer": transfers.rules,
    "publication": publications.rules,
    "report": background_work.rules,
}
_SEVERITY = {verdict: place for place, verdict in enumerate(CauseVerdict)}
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

# Each gives a row's request, CRAB task and job, and whether its work has been cancelled.
_OF_TASK = f"""
    SELECT x.id, r.name, iif(task.kind = '{TaskKind.CRAB}', task.name, NULL), {{job}},
           task.killed IS NOT NULL
           OR (task.kind = '{TaskKind.PRODUCTION}' AND r.state NOT IN {among(UNFINISHED)})
    FROM {{table}} x CROSS JOIN task ON task.id = x.task LEFT JOIN request r ON r.id = task.request
"""
_ACTION_TARGETS = {
    "request": "SELECT id, name, NULL, NULL, FALSE FROM request x",
    "element": """SELECT x.id, r.name, NULL, NULL, FALSE
                  FROM element x CROSS JOIN request r ON r.id = x.request""",
    "job": _OF_TASK.format(table="job", job="x.name"),
    "transfer": _OF_TASK.format(table="transfer", job="NULL"),
}
_LAST_STRIKES = (
    "SELECT fault, point, max(at), until FROM strike WHERE daemon = :name GROUP BY fault"
)


def severity(cause: Cause) -> int:
    return _SEVERITY[cause.verdict]


class Classification:
    def __init__(self, context: WhyContext, scope: Scope | None = None) -> None:
        self._context = context
        self._scope = scope
        self._absences = _absences(context)
        self._pending = _PendingActions(context)
        self.causes: defaultdict[Cause, dict[str, Times]] = defaultdict(dict)
        """By cause and entity. A row has one cause."""
        self.dependencies: list[tuple[Dependency, list[tuple[int, int]]]] = []
        """With each dependency, its pairs of child and parent."""
        claims: defaultdict[str, list[tuple[Cause, Times]]] = defaultdict(list)
        for rule in self._rules():
            if isinstance(rule, Dependency):
                if pairs := list(self._select(rule.child, rule.query)):
                    self.dependencies.append((rule, pairs))
            else:
                claims[rule.entity] += self._apply(rule)
        for entity, found in claims.items():
            self._keep_most_severe(entity, found)

    def _rules(self) -> Rules:
        for entity in MACHINES:
            query = f"SELECT id, {NEVER}, error FROM {entity} WHERE error IS NOT NULL"
            yield Rule(entity, query, _set_aside)
        for entity, rules in _RULES.items():
            if self._scope is None or self._scope.get(entity):
                yield from rules(self._context)
        yield from retries.rules(self._context)
        for entity in PIPELINE:
            for state in MACHINES[entity].live:
                if state not in STATES_WITH_RULES:
                    yield Rule(entity, rows_in(state, f"due, state, due < {NEVER}"), _by_owner)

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
            blocker = rule.judge(*facts) if callable(rule.judge) else rule.judge
            if blocker:
                if blocker.until:
                    until = blocker.until
                    times = {row: max(time, until) for row, time in times.items()}
                yield from self._split_off_exceptions(
                    rule.entity, self._unless_plugin(blocker), times
                )

    def _unless_plugin(self, blocker: Blocker) -> Cause:
        cause = blocker.cause
        if blocker.relayed or not (plugin := self._context.scenario.plugin_of(cause.daemon or "")):
            return cause
        reason = (
            f"it is up to {cause.daemon}, whose rules are those of the plugin {plugin.name} and "
            f"cannot be known. By the built-in ones, {cause.reason}"
        )
        return Cause(CauseVerdict.WAITING, "plugin", reason, cause.daemon)

    def _split_off_exceptions(
        self, entity: str, cause: Cause, times: Times
    ) -> Iterator[tuple[Cause, Times]]:
        """Give another cause to rows that an action may free, or whose daemon is absent."""
        if cause.verdict in (CauseVerdict.IMPOSSIBLE, CauseVerdict.RESTING):
            freed: defaultdict[str, Times] = defaultdict(dict)
            for row, exception in self._pending.of(entity, list(times)):
                freed[exception][row] = times.pop(row)
            yield from ((cause.unless(exception), rows) for exception, rows in freed.items())
        elif absence := self._absences.get(cause.daemon or ""):
            back = absence.back
            late = {row: back for row, time in times.items() if time < back or back >= NEVER}
            yield absence.cause, late
        yield cause, times

    def _keep_most_severe(self, entity: str, claims: list[tuple[Cause, Times]]) -> None:
        taken: set[int] = set()
        for cause, times in sorted(claims, key=lambda claim: severity(claim[0])):
            for row in taken.intersection(times):
                del times[row]
            if times:
                taken.update(times)
                self.causes[cause].setdefault(entity, {}).update(times)
        if entity in PIPELINE:
            parents = (
                p for each, pairs in self.dependencies if each.parent == entity for _, p in pairs
            )
            live = self._select(entity, f"SELECT id FROM {entity} WHERE due IS NOT NULL")
            if lost := {row for (row,) in live}.difference(taken, parents):
                self.causes[_UNEXPLAINED][entity] = dict.fromkeys(lost, NEVER)


def _by_owner(code: int, has_due_time: bool) -> Blocker:
    if has_due_time:
        return owner_acts(code)
    state = STATES[code]
    owner = OWNERS[state]
    reason = f"it stays {state.label} until {owner.name} can {owner.owns[state]}"
    return waiting("awaiting-daemon", reason, owner.name)


def _set_aside(error: str) -> Blocker:
    reason = f"a daemon failed on it, and no longer looks at it: {error}"
    remedy = (
        "the log has the traceback. If the error is in a plugin, mend that and resume, and it is "
        "tried again; otherwise this is a bug in gridfleet, or a damaged row"
    )
    return Blocker(Cause(CauseVerdict.SET_ASIDE, "set-aside", reason, None, remedy))


class _PendingActions:
    """What may yet lift a cause that would otherwise be final."""

    def __init__(self, context: WhyContext) -> None:
        self._context = context
        self._actions: dict[tuple[str, str | None], str] = {}
        """By what it acts on, the first action that is still to come."""
        pending = "SELECT spec FROM action WHERE due IS NOT NULL ORDER BY due DESC"
        for (spec,) in context.tuples(pending):
            action = Action.model_validate_json(spec)
            if action.status or action.command or action.set or action.edits.keys() - {"priority"}:
                clause = f"an action at {show_duration(action.at)} may change that"
                for target in _targets(action):
                    self._actions[target] = clause
        added = [name for name in context.scenario.daemon_names if name not in DAEMONS]
        self._plugin = f"{added[0]}, which a plugin adds, may change that" if added else None

    def of(self, entity: str, rows: list[int]) -> Iterator[tuple[int, str]]:
        """The rows that may be freed, each with a clause that says by what."""
        general = self._plugin or self._actions.get(("set", entity))
        if general or entity not in _ACTION_TARGETS:
            yield from ((id_, general) for id_ in rows if general)
            return
        owners = self._context.tuples(f"{_ACTION_TARGETS[entity]} WHERE x.id IN {IDS}", ids=rows)
        for id_, request, task, job, cancelled in owners:
            targets = ("request", request), ("task", task), ("job", job), ("job", job and str(id_))
            if cancelled:
                yield id_, "it is about to be killed"
            elif exception := next(filter(None, map(self._actions.get, targets)), None):
                yield id_, exception


def _targets(action: Action) -> Iterator[tuple[str, str]]:
    for kind in ("request", "task", "job"):
        if name := getattr(action, kind):
            yield kind, name
    if any(key.startswith("daemons.") for key in action.set or ()):
        yield from (("set", "transfer"), ("set", "publication"))  # their timers and limits


class _Absence(NamedTuple):
    cause: Cause
    back: int


def _absences(context: WhyContext) -> dict[str, _Absence]:
    """The daemons that are not at work, and until when."""
    beating = {name for name, each in health.components(context.db).items() if each.beating}
    found = {
        name: _not_running(context, name, name in beating) or _stopped_by_fault(context, name)
        for name in context.scenario.daemon_names
    }
    return {name: absence for name, absence in found.items() if absence}


def _not_running(context: WhyContext, name: str, beating: bool) -> _Absence | None:
    def gone(code: str, how: str, remedy: str, *settings: str) -> _Absence:
        cause = Cause(CauseVerdict.ORPHANED, code, f"{name} {how}", name, remedy, settings)
        return _Absence(cause, NEVER)

    clock_state = context.clock_state
    start = f"start it: gridfleet daemon {name} --db {context.run_db.path}"
    live = clock_state.running and clock_state.mode != Mode.SOAK
    if live and beating:
        return None
    if not context.scenario.settings_of(name).enabled:
        return gone("disabled", "is disabled", "enable it", f"daemons.{name}.enabled=true")
    if name in context.run_db.left_out:
        again = start if live else "resume the run with --without none"
        return gone("left-out", "was left out of the run", again)
    if live and not _stopped_by_fault(context, name):
        remedy = "see what the log of `up` says of it" if clock_state.mode == Mode.UP else start
        return gone("no-heartbeat", "sends no heartbeat", remedy)
    return None


def _stopped_by_fault(context: WhyContext, name: str) -> _Absence | None:
    own = [each for each in context.scenario.calendars if each.fault.has_target(name)]
    if any(each.fault.kind is FaultKind.DUPLICATE and each.at(context.now) for each in own):
        return None  # the second copy keeps working
    found = [
        *_down(context, name, own),
        *_interrupted(context, name, own),
        *_losing_replies(context, name),
    ]
    return max(found, key=lambda absence: absence.back, default=None)


def _down(context: WhyContext, name: str, own: list[Calendar]) -> Iterator[_Absence]:
    downtimes = [each for each in own if each.fault.kind is FaultKind.DOWN]
    interval = context.scenario.settings_of(name).interval
    if (back := Outages(downtimes, all_hang=True).finish(context.now, 0)) > context.now:
        ending = (each for each in downtimes if (w := each.at(back - 1)) and w.end == back)
        last = next(ending, downtimes[0]).fault
        lasts = "for good" if back >= NEVER else f"until {show_duration(back)}"
        reason = f"{name} is down {lasts} (fault {last.name})"
        yield _Absence(Cause(CauseVerdict.ORPHANED, "down", reason, name, *_remedy(last)), back)
    recurring = [each.fault.name for each in downtimes if each.fault.every]
    if recurring and back < NEVER <= first_cycle(downtimes, context.now, interval, within=False):
        reason = (
            f"{name} cycles every {show_duration(interval)}, and is down each time "
            f"(fault {', '.join(recurring)})"
        )
        yield _Absence(Cause(CauseVerdict.ORPHANED, "down", reason, name), NEVER)


def _interrupted(context: WhyContext, name: str, own: list[Calendar]) -> Iterator[_Absence]:
    calendars = {each.fault.name: each for each in own}
    for which, point, at, restart in context.tuples(_LAST_STRIKES, name=name):
        if not (calendar := calendars.get(which)):
            continue
        fault, where = calendar.fault, f"at its step {point!r} (fault {which})"
        if fault.kind is FaultKind.CRASH and fault.rate == 1 and calendar.at(context.now):
            reason = f"{name} crashes each time {where}"
            cause = Cause(CauseVerdict.LOOPING, "crash-loop", reason, name, *_remedy(fault))
            yield _Absence(cause, max(restart or 0, at + 1))
        elif fault.kind is FaultKind.CRASH and context.now < (restart or 0):
            reason = f"{name} crashed {where}, and restarts at {show_duration(restart)}"
            yield _Absence(Cause(CauseVerdict.ORPHANED, "crashed", reason, name), restart)
        elif fault.kind is FaultKind.PAUSE and context.now < (back := at + fault.effective_delay):
            reason = f"{name} is paused {where} until {show_duration(back)}"
            yield _Absence(Cause(CauseVerdict.ORPHANED, "paused", reason, name), back)


def _losing_replies(context: WhyContext, name: str) -> Iterator[_Absence]:
    """A daemon whose call gets no reply drops its cycle, and begins it again."""
    struck = {which: at for which, _, at, _ in context.tuples(_LAST_STRIKES, name=name)}
    for calendar in context.scenario.calendars_of(FaultKind.LOST_REPLY):
        fault, window = calendar.fault, calendar.at(context.now)
        if fault.rate == 1 and window and struck.get(fault.name, -1) >= window.start:
            reason = (
                f"{name} repeats a call whose every reply is lost until "
                f"{show_duration(window.end)} (fault {fault.name})"
            )
            cause = Cause(CauseVerdict.LOOPING, "lost-replies", reason, name)
            yield _Absence(cause, struck[fault.name] + 1)


def _remedy(fault: Fault) -> tuple[str | None, tuple[str, ...]]:
    if not fault.endless:
        return None, ()
    return "give the fault an end", (f"faults.{fault.name}.duration=1h",)
