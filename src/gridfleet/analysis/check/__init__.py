"""`gridfleet check`: what a scenario's timers and capacities imply, without running it.

polls.py has the delay that polling adds, and cooloffs.py the waits of a retry policy. transfers.py
combines them into bounds, with the reruns of nodes from reruns.py. load.py and capacity.py estimate
queues. This module makes the report.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gridfleet.analysis.check.capacity import overloads
from gridfleet.analysis.check.cooloffs import MAX_FOLLOWED, NodeTimers, PublicationTimers
from gridfleet.analysis.check.load import Route, routes
from gridfleet.analysis.check.results import (
    CheckResult,
    CheckWarning,
    OutageVerdict,
    Period,
    Risk,
    WarningCode,
    seconds,
    windows_within,
)
from gridfleet.analysis.check.transfers import TransferTimers, transfer_daemons
from gridfleet.analysis.check.windows import WindowLengths, window_lengths
from gridfleet.common.retry import RetryPolicy
from gridfleet.common.states import MACHINES, Node, Publication, Transfer
from gridfleet.common.units import HORIZON, NEVER, SECOND, show_duration, spell_duration
from gridfleet.daemons import DAEMONS
from gridfleet.daemons.post_job import PostJob
from gridfleet.scenario.changes import with_setting
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.workload import has_work
from gridfleet.settings.actions import Command
from gridfleet.settings.calendars import Calendar
from gridfleet.settings.faults import Fault, FaultKind, TargetEntity
from gridfleet.settings.samples import Samples
from gridfleet.settings.work import TaskSpec, TransferSpec, TransferWork

MAX_PERIODS = 20

# What the arithmetic allows for. It gives no bound for an entity that anything else can delay.
_KNOWN_STATES = {
    *(Transfer.NEW, Transfer.ACQUIRED, Transfer.RETRY),
    *(Node.UNSUBMITTED, Node.RUNNING, Node.COOLOFF, Node.DEFERRED, Node.TRANSFERRING),
    *(Publication.NEW, Publication.ACQUIRED, Publication.RETRY),
}
_KNOWN_DAEMONS = {
    *("asynch_transfer", "fts_monitor", "reporter", "retry_manager"),
    *("dagman", "post_job", "dbs_publisher", "agent", "operator"),
}

_OUTAGES = (FaultKind.OUTAGE, FaultKind.STORAGE_FULL)


def check_timers(scenario: Scenario, samples: Sequence[Samples] = ()) -> CheckResult:
    links, in_force = routes(scenario, samples), list(_settings_over_time(scenario).items())
    periods = [_PeriodCheck(start, settings, links) for start, settings in in_force[:MAX_PERIODS]]
    first = periods[0]
    steady = {
        entity
        for entity, daemons in first.daemons.items()
        if all(_same_timers(scenario, later, entity, daemons) for _, later in in_force)
    }
    verdicts = list(first.outages(steady))
    lost = [_not_survived(each) for each in verdicts if not each.within_bound]
    lost += first.frequent_outages(verdicts)
    notes = [note for period in periods for note in period.notes]
    if changing := [entity for entity in first.daemons if entity not in steady]:
        notes.append(
            f"Settings change mid-run. No bound holds for a {' or '.join(changing)} that lives "
            "through a change."
        )
    if len(in_force) > MAX_PERIODS:
        notes.append(f"Settings from {show_duration(in_force[MAX_PERIODS][0])} on are not checked.")
    bounds = [period.bounds() for period in periods]
    overloaded = overloads(dict(in_force), samples, of_links=bounds[0].transfer is not None)
    return CheckResult(
        [*_warnings(periods), *lost, *overloaded],
        bounds,
        verdicts,
        list(dict.fromkeys([*notes, *_left_out(scenario, verdicts)])),
    )


class _PeriodCheck:
    """The bounds and warnings under the settings that are in force from `start`."""

    def __init__(self, start: int, scenario: Scenario, links: Sequence[Route]) -> None:
        self.start = start
        self._scenario = scenario
        self._links = links
        self.daemons = _daemons(scenario, links)
        reasons = {e: _why_unbounded(scenario, e, names) for e, names in self.daemons.items()}
        known = {entity for entity, why in reasons.items() if not why}
        self._node = node = NodeTimers(scenario) if "node" in known else None
        self._transfer = TransferTimers(scenario, links, node) if "transfer" in known else None
        self._publication = PublicationTimers(scenario) if "publication" in known else None
        self._parts = [part for part in (self._transfer, self._node, self._publication) if part]
        self.notes = [
            f"A {e}'s timers are not checked: {why}." for e, why in reasons.items() if why
        ]
        self.notes += self._loose_bounds()
        if self._node and (keys := _other_limits(scenario)):
            self.notes.append(
                "A node's attempts are shown for retry.node. Some nodes get another number, by "
                f"daemons.post_job.{' and '.join(keys)}."
            )

    def bounds(self) -> Period:
        return Period(
            self.start / SECOND,
            self._transfer.bounds() if self._transfer else None,
            self._node.bounds() if self._node else None,
            self._publication.bounds() if self._publication else None,
        )

    def outages(self, steady: set[str]) -> Iterator[OutageVerdict]:
        """`steady` are the entities whose timers no action changes."""
        if (timers := self._transfer) and "transfer" in steady:
            if self._node and "node" not in steady:
                timers = TransferTimers(self._scenario, self._links, None)
            yield from _transfer_outages(self._scenario, timers, self._links)
        if self._publication and "publication" in steady:
            yield from _publication_outages(self._scenario, self._publication)

    def frequent_outages(self, verdicts: Sequence[OutageVerdict]) -> Iterator[CheckWarning]:
        """Of the outages whose windows a transfer survives singly, those that recur too often."""
        if not (timers := self._transfer):
            return
        within_bound = {each.fault for each in verdicts if each.within_bound}
        calendars = self._scenario.calendars_of(*_OUTAGES)
        for outage in (f for f in self._scenario.faults if f.name in within_bound and f.every):
            at_targets = [each.fault for each in calendars if each.fault.name == outage.name]
            hit = [route for route in self._links if any(map(route.meets, at_targets))]
            if (
                hit
                and not timers.may_need_rerun(outage, hit, outage.duration.longest)
                and timers.can_fail_every_attempt(outage, max(route.copy for route in hit))
            ):
                yield CheckWarning(
                    WarningCode.OUTAGE,
                    f"A transfer can fail under fault {outage.name!r}: it outlasts one window, "
                    "but they recur so often that each of its attempts can meet one.",
                )

    def warnings(self) -> Iterator[CheckWarning]:
        until = self._scenario.until
        why = "a run ends after 10 years" if until is None else f"until is {show_duration(until)}"
        for part in self._parts:
            yield from part.warnings()
            if part.curves.worst.attempts < NEVER and not _started_part_way(self._scenario):
                end = HORIZON if until is None else until
                yield from part.curves.unreachable(part.starts, end + 1, why)

    def _loose_bounds(self) -> Iterator[str]:
        for part in self._parts:
            safe = "so its bounds are safe but not tight."
            if not part.polls.line_up:
                yield f"The intervals of a {part.entity}'s daemons seldom line up, {safe}"
            if not all(part.follows(branch.curve) for branch in part.curves.branches):
                yield f"Only {MAX_FOLLOWED:,} attempts of a {part.entity} are followed, {safe}"


def _other_limits(scenario: Scenario) -> list[str]:
    """PostJob's own limits on a node's attempts, where they are on."""
    post_job = scenario.table_of(PostJob)
    limits = {
        "max_fail_time": post_job.max_fail_time < NEVER,
        "wall_time_budget": post_job.wall_time_budget is not None,
        "max_attempts_by_type": bool(post_job.max_attempts_by_type),
    }
    return [key for key, on in limits.items() if on]


def _settings_over_time(scenario: Scenario) -> dict[int, Scenario]:
    """The settings at the start, and after each time at which actions change some."""
    result = {0: scenario}
    for action in sorted(scenario.actions, key=lambda action: action.at):
        for key, value in (action.set or {}).items():
            result[action.at] = scenario = with_setting(scenario, key, value)
    return result


def _daemons(scenario: Scenario, links: Sequence[Route]) -> dict[str, Sequence[str]]:
    """Each entity that the scenario retries, and the daemons whose rules its bounds rest on."""
    blank = not has_work(scenario)  # a preset is checked for all the work that may extend it
    delivering: list[TransferWork] = [*scenario.requests, *scenario.tasks, *scenario.transfers]
    result: dict[str, Sequence[str]] = {}
    if links:
        awaited = any(route.of_jobs for route in links)
        result["transfer"] = [*transfer_daemons(scenario), *([PostJob.name] if awaited else [])]
    if blank or scenario.requests or scenario.tasks:
        result["node"] = NodeTimers.daemons
    if links and (blank or any(work.publish for work in delivering)):
        result["publication"] = PublicationTimers.daemons
    return result


def _why_unbounded(scenario: Scenario, entity: str, daemons: Sequence[str]) -> str | None:
    """Why an entity's timers cannot be worked out, if so."""
    added = (name for name in scenario.daemon_names if name not in DAEMONS)
    for name in (*daemons, *(name for name in added if scenario.settings_of(name).enabled)):
        if not scenario.settings_of(name).enabled:
            return f"{name} is disabled"
        if plugin := scenario.plugin_of(name):
            return f"{name} comes from {plugin.name}, and only a run shows what that does"
    machine = MACHINES[entity]
    for state in machine.live:
        if state not in _KNOWN_STATES:
            return f"only a run shows how long it stays {state.label}"
    for name, daemon in DAEMONS.items():
        acts = not set(machine.states).isdisjoint((*daemon.owns, *daemon.listens))
        if acts and name not in _KNOWN_DAEMONS and scenario.settings_of(name).enabled:
            return f"only a run shows what {name} does to it"
    policy: RetryPolicy = getattr(scenario.retry, entity)
    for each in (policy, *(policy.for_error(override.error) for override in policy.overrides)):
        if not each.computable:
            return f"the backoff {each.backoff!r} is a plugin's, and only a run shows its waits"
    return None


def _same_timers(a: Scenario, b: Scenario, entity: str, daemons: Sequence[str]) -> bool:
    same_policy = getattr(a.retry, entity) == getattr(b.retry, entity)
    return same_policy and all(a.settings_of(name) == b.settings_of(name) for name in daemons)


def _warnings(periods: Sequence[_PeriodCheck]) -> Iterator[CheckWarning]:
    """Each warning once. One that holds only in some periods says when it begins."""
    found = [list(period.warnings()) for period in periods]
    for number, (period, warnings) in enumerate(zip(periods, found, strict=True)):
        for warning in warnings:
            if number and warning in found[number - 1]:
                continue
            if all(warning in each for each in found):
                yield warning
            else:
                when = f"With the settings at {show_duration(period.start)}"
                yield CheckWarning(warning.code, f"{when}: {warning.message}")


def _left_out(scenario: Scenario, verdicts: Sequence[OutageVerdict]) -> Iterator[str]:
    judged = {verdict.fault for verdict in verdicts}
    if names := [f.name for f in scenario.faults_of(*_OUTAGES) if f.name not in judged]:
        yield f"Outages that meet no work with a bound are not judged: {', '.join(names)}."
    if faults := [f"{fault.name} ({fault.kind})" for fault in _other_faults(scenario)]:
        yield f"The bounds do not hold for work that these faults strike: {', '.join(faults)}."
    if any(action.command is Command.RESUBMIT for action in scenario.actions):
        yield "The bounds are for one round of a node's attempts. Resubmitting a task adds another."
    if work := _started_part_way(scenario):
        yield f"The bounds do not hold for work that starts part-way: {', '.join(work)}."


def _other_faults(scenario: Scenario) -> list[Fault]:
    """The faults that the bounds do not allow for. Some only keep work from starting."""
    allowed = (*_OUTAGES, FaultKind.LOST_FILE, FaultKind.DRAIN)
    return [
        f for f in scenario.faults if f.kind not in allowed and f.entity is not TargetEntity.REQUEST
    ]


def _started_part_way(scenario: Scenario) -> list[str]:
    """The entries that start in a later state or attempt, or with an age."""
    entries: list[TaskSpec | TransferSpec] = [*scenario.tasks, *scenario.transfers]
    return [
        entry.name
        for entry in entries
        if entry.attempt > 1 or entry.age or entry.state not in ("UNSUBMITTED", "NEW")
    ]


def _transfer_outages(
    scenario: Scenario, transfers: TransferTimers, routes: Sequence[Route]
) -> Iterator[OutageVerdict]:
    met: dict[str, dict[Calendar, set[Route]]] = defaultdict(dict)
    for each in scenario.calendars_of(*_OUTAGES):
        if found := {route for route in routes if route.meets(each.fault)}:
            met[each.fault.name][each] = found
    hits = {name: set[Route]().union(*calendars.values()) for name, calendars in met.items()}
    for outage in (fault for fault in scenario.faults if fault.name in hits):
        hit, calendars = hits[outage.name], met[outage.name]
        windows = window_lengths(outage, list(calendars))
        in_step = not outage.windows and all(
            each is None or each.fixed is not None for each in (outage.every, outage.duration)
        )
        at_both_ends = not in_step and sum(map(len, calendars.values())) > len(hit)
        copy = max(route.copy for route in hit)
        bound = min(transfers.survives(each.fault, list(calendars[each])) for each in calendars)
        # No time limits a rerun, since its job can queue.
        reruns_go_on = windows.shortest_gap < NEVER and any(
            transfers.may_need_rerun(each.fault, list(calendars[each]), windows.longest)
            for each in calendars
        )
        risks = {
            Risk.FAILURES: any(r.fails for r in hit) or transfers.reruns.may_be_used_up(list(hit)),
            Risk.QUEUES: any(route.crowded for route in hit),
            Risk.LONG_COPIES: any(map(transfers.can_time_out, hit)),
            Risk.OTHER_FAULTS: any(hit & hits[name] for name in hits if name != outage.name),
            Risk.OTHER_WINDOWS: (
                at_both_ends or reruns_go_on or _can_meet_two(windows, transfers, copy)
            ),
        }
        yield _verdict(scenario, outage, windows, "file", bound, risks)


def _can_meet_two(
    windows: WindowLengths, timers: TransferTimers | PublicationTimers, attempt: int = 0
) -> bool:
    """Whether work that one window has delayed may be unfinished when the next begins."""
    if windows.shortest_gap >= NEVER:
        return False
    curves = [branch.curve for branch in timers.curves.branches]
    if not all(curve.followed_to_the_end for curve in curves):
        return True
    last_start = max(timers.starts(curve, curve.followed).most for curve in curves)
    return windows.shortest_gap <= last_start + attempt


def _publication_outages(
    scenario: Scenario, publications: PublicationTimers
) -> Iterator[OutageVerdict]:
    outages = [f for f in scenario.faults_of(FaultKind.OUTAGE) if f.target == "dbs"]
    risks = {
        Risk.FAILURES: scenario.grid.dbs.failure_rate > 0,
        Risk.OTHER_FAULTS: len(outages) > 1,
    }
    for outage in outages:
        windows, bound = window_lengths(outage, []), publications.survives(outage)
        risks[Risk.OTHER_WINDOWS] = _can_meet_two(windows, publications)
        yield _verdict(scenario, outage, windows, publications.entity, bound, risks)


def _not_survived(outage: OutageVerdict) -> CheckWarning:
    if outage.share_survived is not None and outage.longest_survived:
        bound = spell_duration(round(outage.longest_survived * SECOND))
        why = f"only {bound} is surely survived, which covers {windows_within(outage)}"
    elif outage.duration is None and outage.share_survived is None:
        why = "it never ends"
    elif outage.duration is None or not outage.longest_survived:
        why = "no such outage is surely survived, however short"
    else:
        times = (outage.duration, outage.longest_survived)
        length, bound = (spell_duration(round(time * SECOND)) for time in times)
        why = f"it lasts {length}, and only {bound} is surely survived"
    return CheckWarning(
        WarningCode.OUTAGE, f"A {outage.entity} can be lost to fault {outage.fault!r}: {why}."
    )


def _verdict(
    scenario: Scenario,
    outage: Fault,
    windows: WindowLengths,
    entity: str,
    bound: int,
    own: dict[Risk, bool],
) -> OutageVerdict:
    risks = own | {
        Risk.OTHER_FAULTS: own[Risk.OTHER_FAULTS] or bool(_other_faults(scenario)),
        Risk.HEAD_START: bool(_started_part_way(scenario)),
    }
    varies = min(windows.lengths) < windows.longest
    # Windows with no longest length still end, so work that waits for ever survives them all.
    longest = max(windows.lengths) if bound >= NEVER else windows.longest
    return OutageVerdict(
        fault=outage.name,
        entity=entity,
        duration=seconds(windows.longest),
        longest_survived=seconds(bound),
        within_bound=longest <= bound and longest < NEVER,
        share_survived=windows.share_within(bound) if varies else None,
        risks=[risk for risk, present in risks.items() if present],
    )
