"""What each kind of fault may target, and which keys it takes."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from gridfleet.common.errors import suggest
from gridfleet.common.units import HORIZON, NEVER, show_duration
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import BadKey
from gridfleet.services import SERVICES
from gridfleet.services.service import REPLY
from gridfleet.settings.faults import (
    AT_SITES,
    MAX_LISTED,
    MESSAGES,
    REPORTS,
    Effect,
    Fault,
    FaultKind,
    TargetEntity,
    is_pattern,
    matching,
)

MAX_WINDOWS = 2_000_000
"""The most windows that the recurring faults of one run may be expected to have."""

_SERVICES = tuple(service.name for service in SERVICES)
_TRAFFIC = (MESSAGES, REPORTS)
_COMMON_KEYS = {"name", "kind", "target", "at"}


class _Target(Enum):
    SITE = "a site"
    LINK = "a site or a link"
    WORD = "one of a fixed list of names"
    NAME = "a name from the scenario"


class _Syntax(NamedTuple):
    target: _Target
    keys: str
    """The keys that it takes, besides those that every fault has."""
    words: tuple[str, ...] = ()
    """Targets that are always valid."""
    daemons: bool = False
    """Whether the name of any daemon is a valid target too."""


_SYNTAX = {
    FaultKind.OUTAGE: _Syntax(_Target.LINK, "duration effect affects error", _SERVICES),
    FaultKind.STORAGE_FULL: _Syntax(_Target.SITE, "duration error"),
    FaultKind.DRAIN: _Syntax(_Target.SITE, "duration"),
    FaultKind.SLOW_LINK: _Syntax(_Target.LINK, "duration rate factor"),
    FaultKind.LOST_FILE: _Syntax(_Target.NAME, "files"),
    FaultKind.POISON: _Syntax(_Target.NAME, "duration rate entity error"),
    FaultKind.FALSE_FAILURE: _Syntax(_Target.LINK, "duration rate"),
    FaultKind.LOST_REPLY: _Syntax(_Target.WORD, "duration rate point", ("*", *_SERVICES)),
    FaultKind.FAILED_CANCEL: _Syntax(_Target.WORD, "duration rate", ("*", "fts", "condor")),
    FaultKind.CRASH: _Syntax(_Target.WORD, "duration rate point delay", ("*",), daemons=True),
    FaultKind.PAUSE: _Syntax(_Target.WORD, "duration rate point delay", ("*",), daemons=True),
    FaultKind.DOWN: _Syntax(_Target.WORD, "duration", ("*",), daemons=True),
    FaultKind.DUPLICATE: _Syntax(
        _Target.WORD, "duration rate delay", ("*", *_TRAFFIC), daemons=True
    ),
    FaultKind.DROP: _Syntax(_Target.WORD, "duration rate", _TRAFFIC),
    FaultKind.DELAY: _Syntax(_Target.WORD, "duration rate delay", _TRAFFIC),
    FaultKind.REORDER: _Syntax(_Target.WORD, "duration rate delay", _TRAFFIC),
}


def resolve_target(
    fault: Fault, where: str, site: Callable[[str, str], str], daemons: Sequence[str]
) -> str:
    """The target as the rest of the scenario spells it. `site` does that for a site's name."""
    syntax, at, word = _SYNTAX[fault.kind], f"{where}.target", fault.target.lower()
    words = (*syntax.words, *daemons) if syntax.daemons else syntax.words
    if word in words:
        return word
    if syntax.target is _Target.WORD:
        hint = suggest(word, words)
        raise BadKey(at, f"{fault.target!r} is no target for a {fault.kind}; {hint}")
    if syntax.target is _Target.NAME or word == "*":
        return fault.target
    if word in daemons:
        raise BadKey(at, f'{word} is a daemon, which takes a [[faults]] entry of kind = "down"')
    ends = fault.link if fault.link and syntax.target is _Target.LINK else [fault.target]
    return "->".join(end if "*" in end else site(end, at) for end in ends)


def check_faults(scenario: Scenario) -> None:
    sites, windows = [site.name for site in scenario.sites], 0.0
    end = HORIZON if scenario.until is None else scenario.until
    for fault in scenario.faults:
        _check_fault(scenario, fault)
        for key, problem in (*_timing_problems(fault), *_site_problems(fault, sites)):
            raise BadKey(f"faults.{fault.name}.{key}", problem)
        if fault.every:
            windows += len(fault.targets(sites)) * max(0, end - (fault.at or 0)) / fault.every.mean
        if windows > MAX_WINDOWS:
            raise BadKey(
                f"faults.{fault.name}.every",
                f"gives about {windows:,.0f} windows in {show_duration(end)}, and the limit is "
                f"{MAX_WINDOWS:,}; make it longer, or end the run sooner with until",
            )


def _timing_problems(fault: Fault) -> Iterator[tuple[str, str]]:
    if fault.calendar and fault.windows:
        yield "windows", "give either these or a calendar"
    if fault.calendar and not fault.start:
        yield "start", 'is required with a calendar: the date at which the run starts, "2024-03-01"'
    for key in ("start", "columns"):
        if getattr(fault, key) and not fault.calendar:
            yield key, "has no effect without a calendar"
    if fault.calendar or fault.windows:
        for key in sorted(_given(fault) & {"at", "duration", "every"}):
            yield key, "has no effect, since each window has its own times"
    if len(fault.windows) > MAX_LISTED:
        yield "windows", f"has more than the limit of {MAX_LISTED:,}"
    if fault.every and fault.every.mean < 1:
        yield "every", "must be longer than zero"
    if fault.every and (fault.endless or fault.duration.mean < 1):
        yield "duration", "a fault that recurs needs one that ends, and is longer than zero"


def _site_problems(fault: Fault, sites: Sequence[str]) -> Iterator[tuple[str, str]]:
    for name in fault.link or [fault.target] if fault.kind in AT_SITES else ():
        if is_pattern(name) and not matching(name, sites):
            yield "target", f"{name!r} matches no site; {suggest(name, sites)}"
    targets = matching(fault.target, sites) if fault.windows else []
    for place, window in enumerate(fault.windows, start=1):
        if not set(matching(window.site, targets)).intersection(targets):
            hint = suggest(window.site, targets)
            yield f"windows.{place}.site", f"{window.site!r} is no site of the target; {hint}"
        if window.affects is not None and fault.kind is not FaultKind.OUTAGE:
            yield f"windows.{place}.affects", f"has no effect on a {fault.kind}"


def _given(fault: Fault) -> set[str]:
    """The keys that were written, and do not only repeat that there is none."""
    given = {key for key in fault.model_fields_set if getattr(fault, key) is not None}
    if not fault.windows:
        given.discard("windows")
    if fault.duration.fixed == NEVER:
        given.discard("duration")
    return given


def _check_fault(scenario: Scenario, fault: Fault) -> None:
    where, keys = f"faults.{fault.name}", set(_SYNTAX[fault.kind].keys.split())
    if fault.kind is FaultKind.DUPLICATE and fault.target not in _TRAFFIC:
        keys -= {"rate", "delay"}
    if "duration" in keys:
        keys.add("every")
    if fault.target in _SERVICES or fault.link:
        keys.discard("affects")
    elif fault.kind in AT_SITES:
        keys |= {"calendar", "start", "columns", "windows"}
    if fault.effect is Effect.HANG or fault.entity is TargetEntity.PUBLICATION:
        keys.discard("error")
    if fault.kind is FaultKind.OUTAGE and fault.link and fault.effect is Effect.FAIL:
        keys.add("delay")
    for key in sorted(_given(fault) - keys - _COMMON_KEYS):
        raise BadKey(f"{where}.{key}", f"has no effect on this {fault.kind} of {fault.target}")
    if fault.kind is FaultKind.DRAIN and not matching(fault.target, list(scenario.farm)):
        hint = suggest(fault.target, scenario.farm)
        raise BadKey(f"{where}.target", f"{fault.target!r} is no site that runs jobs; {hint}")
    if fault.affects == ():
        raise BadKey(f"{where}.affects", 'is empty; give "storage", "compute" or both')
    stops_a_cycle = fault.kind in (FaultKind.CRASH, FaultKind.LOST_REPLY)
    certain = fault.rate == 1 or (fault.kind is FaultKind.FAILED_CANCEL and fault.rate is None)
    if (stops_a_cycle or fault.kind is FaultKind.FAILED_CANCEL) and certain and fault.endless:
        raise BadKey(where, "would be tried again for ever; give it a duration or a rate below 1")
    if fault.target == MESSAGES and not scenario.bus.enabled:
        raise BadKey(f"{where}.target", "there are no messages when bus.enabled = false")
    if fault.entity is TargetEntity.JOB and fault.error and not _is_exit_code(fault.error):
        raise BadKey(f"{where}.error", 'for a job this is an exit code, such as "8021"')
    if _SYNTAX[fault.kind].target is _Target.NAME and fault.target != "*":
        _check_name(scenario, fault, f"{where}.target")
    if fault.point:
        _check_point(scenario, fault, fault.point)


def _check_point(scenario: Scenario, fault: Fault, point: str) -> None:
    lost_reply = fault.kind is FaultKind.LOST_REPLY
    names = [name for name in scenario.daemon_names if lost_reply or fault.has_target(name)]
    daemons = list(map(scenario.daemon, names))
    known = [each for daemon in daemons for each in (*daemon.points(), *daemon.unsafe_steps)]
    if lost_reply:
        calls = (each.removesuffix(REPLY) for each in known if each.endswith(REPLY))
        known = [call for call in calls if fault.has_target(call.partition(".")[0])]
    elif any(daemon.steps is None for daemon in daemons):
        return  # only the run can tell, and its summary names a fault that has not struck
    if point not in known:
        kind = "call" if lost_reply else "point"
        whose = "" if fault.target == "*" else f" of {fault.target}"
        problem = f"{point!r} is no {kind}{whose}; {suggest(point, known)}"
        raise BadKey(f"faults.{fault.name}.point", problem)


def _is_exit_code(text: str) -> bool:
    return text.isdecimal() and len(text) < 10 and int(text) > 0


def _check_name(scenario: Scenario, fault: Fault, where: str) -> None:
    if fault.kind is FaultKind.LOST_FILE:
        entity: str = "dataset"
        names = [dataset.name for dataset in scenario.datasets]
        known = fault.target in names
    elif fault.entity is TargetEntity.REQUEST:
        entity, names = fault.entity, [request.name for request in scenario.requests]
        known = fault.target in names or any(each.makes(fault.target) for each in scenario.requests)
    else:
        entity = fault.entity or TargetEntity.TRANSFER
        bare = scenario.jobs if entity is TargetEntity.JOB else scenario.transfers
        parents = [entry.name for entry in (*scenario.requests, *scenario.tasks)]
        names = parents + [entry.name for entry in bare]
        known = fault.target in names or any(entry.makes(fault.target) for entry in bare)
        known = known or fault.target.startswith(tuple(f"{name}/" for name in parents))
    if not known:
        raise BadKey(
            where, f"no {entity} is called {fault.target!r}; {suggest(fault.target, names)}"
        )
