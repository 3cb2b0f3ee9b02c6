"""Making a run's members: its services and its daemons."""

import math
from collections.abc import Collection
from dataclasses import replace

from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.loop import Member
from gridfleet.common.session import Runtime
from gridfleet.common.units import HORIZON, MINUTE
from gridfleet.daemons.registry import DAEMONS, SERVICES
from gridfleet.daemons.scenario import Scenario
from gridfleet.daemons.world.faults import FaultKind
from gridfleet.run.saboteur import Pacer, Saboteur


def known_name(name: str, known: Collection[str]) -> str:
    key = name.strip().lower().replace("-", "_")
    if key not in known:
        raise BadInput(f"unknown daemon {name!r}; {suggest(key, known)}")
    return key


def enabled(scenario: Scenario, without: Collection[str] = ()) -> list[str]:
    """The daemons to start."""
    left_out = {known_name(name, DAEMONS) for name in without}
    return [n for n in DAEMONS if scenario.settings_of(n).enabled and n not in left_out]


def interval(scenario: Scenario, name: str) -> int:
    """A service's interval divides every daemon's, so that its news is never what they wait for."""
    if name in DAEMONS:
        return scenario.settings_of(name).interval
    intervals = [scenario.settings_of(daemon).interval for daemon in DAEMONS]
    return math.gcd(MINUTE, *intervals) if all(intervals) else 0


def time_limit(scenario: Scenario, until: int | None, now: int) -> int:
    """Where a run stops. One that is resumed at its scenario's `until` goes on to the end."""
    if until is not None:
        return until
    if scenario.until is None or 0 < scenario.until <= now:
        return HORIZON
    return scenario.until


async def make(runtime: Runtime, scenario: Scenario, name: str) -> Member:
    session = await runtime.session(name)
    if name in SERVICES:
        return SERVICES[name](session, scenario)
    return DAEMONS[name](session, scenario, scenario.settings_of(name))


def twins(scenario: Scenario, daemons: Collection[str]) -> list[str]:
    """Those of the daemons that a fault runs twice."""
    faults = scenario.faults_of(FaultKind.DUPLICATE)
    return [n for n in daemons if n in DAEMONS and any(fault.aims_at(n) for fault in faults)]


async def enlist(
    runtime: Runtime, scenario: Scenario, name: str, pacer: Pacer, *, twin: bool = False
) -> Member:
    """A member as it runs in a fleet: woken by the bus, and beset by the scenario's faults."""
    saboteur = Saboteur(scenario, name, pacer, twin=twin)
    member = saboteur.beset(await make(replace(runtime), scenario, name))
    if scenario.bus.enabled:
        runtime.bus.subscribe(member.listens, saboteur.deliver if saboteur.meddles else pacer.wake)
    return member
