"""Makes a run's components: its services and its daemons."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.loop import Component
from gridfleet.common.session import Runtime
from gridfleet.common.units import HORIZON, MINUTE
from gridfleet.core.actions import SETTING_CHANGED
from gridfleet.core.daemon import Daemon
from gridfleet.daemons import SERVICES
from gridfleet.run.fault_injector import FaultInjector, Sleeper
from gridfleet.scenario.schema import Scenario
from gridfleet.services.service import Service
from gridfleet.settings.faults import FaultKind


def daemon_key(typed: str) -> str:
    return typed.strip().lower().replace("-", "_")


def known_name(name: str, known: Collection[str]) -> str:
    key = daemon_key(name)
    if key not in known:
        raise BadInput(f"unknown daemon {name!r}; {suggest(key, known)}")
    return key


def enabled(scenario: Scenario, without: Collection[str] = ()) -> list[str]:
    """The daemons to start."""
    daemons = scenario.daemon_names
    left_out = {known_name(name, daemons) for name in without}
    return [n for n in daemons if scenario.settings_of(n).enabled and n not in left_out]


def interval(scenario: Scenario, name: str) -> int:
    """A service's interval divides every daemon's, so that it never delays one."""
    if name not in SERVICES:
        return scenario.settings_of(name).interval
    intervals = [scenario.settings_of(daemon).interval for daemon in scenario.daemon_names]
    return math.gcd(MINUTE, *intervals) if all(intervals) else 0


def time_limit(scenario: Scenario, until: int | None, now: int, *, has_run: bool = False) -> int:
    """Where a run stops. One that is resumed at its scenario's `until` goes on to the end."""
    if until is not None:
        return until
    resumed = has_run or now > 0
    if scenario.until is None or (resumed and scenario.until <= now):
        return HORIZON
    return scenario.until


def twins(scenario: Scenario, daemons: Collection[str]) -> list[str]:
    """Those of the daemons that a fault runs twice."""
    faults = scenario.faults_of(FaultKind.DUPLICATE)
    return [
        n for n in daemons if n not in SERVICES and any(fault.has_target(n) for fault in faults)
    ]


def label(name: str, *, twin: bool) -> str:
    """Tells a daemon from the second copy that a fault runs."""
    return f"{name} twin" if twin else name


class ComponentFactory:
    """Makes the components of one process, and keeps them on the settings that are in force."""

    def __init__(self, run_db: RunDatabase, runtime: Runtime) -> None:
        self._run_db = run_db
        self._runtime = runtime
        self._components: list[Service | Daemon[Any]] = []
        self.setting_changes = 0
        self._scenario = run_db.scenario
        self.catch_up()

    async def make(self, name: str) -> Component:
        scenario = self._scenario
        session = await replace(self._runtime).session(name)
        component: Service | Daemon[Any]
        if name in SERVICES:
            component = SERVICES[name](session, scenario)
        else:
            component = scenario.daemon(name)(session, scenario, scenario.declared_settings(name))
        self._components.append(component)
        return component

    async def make_for_fleet(self, name: str, sleeper: Sleeper, *, twin: bool) -> Component:
        """A component that is woken by the bus, and subject to the scenario's faults."""
        period = interval(self._scenario, name)
        injector = FaultInjector(self._scenario, name, sleeper, period, twin=twin)
        component = injector.wrap(await self.make(name))
        if self._scenario.bus.enabled:
            # A new setting can bring forward what a daemon is sleeping for.
            events = (
                component.listens if name in SERVICES else (*component.listens, SETTING_CHANGED)
            )
            self._runtime.bus.subscribe(
                events, injector.deliver if injector.affects_messages else sleeper.wake
            )
        return component

    def catch_up(self) -> None:
        ((changes,),) = self._run_db.db.execute("SELECT count(*) FROM setting_change").fetchall()
        self.use_settings(changes)

    def use_settings(self, changes: int) -> None:
        """Put every component on the settings that were in force after so many changes."""
        if changes != self.setting_changes:
            run_db, self.setting_changes = self._run_db, changes
            self._scenario = run_db.changes[changes - 1].scenario if changes else run_db.scenario
            for component in self._components:
                if isinstance(component, Daemon):
                    component.scenario = self._scenario
                    component.settings = self._scenario.declared_settings(component.name)
                    component.grid.use(self._scenario)
                else:
                    component.use(self._scenario)
