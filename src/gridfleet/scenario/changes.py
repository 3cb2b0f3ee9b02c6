"""Changes of settings in mid-run, by an action or by `gridfleet set`: which keys, and how."""

import re
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

from pydantic import ValidationError

from gridfleet.common.errors import suggest
from gridfleet.common.retry import RetryPolicy
from gridfleet.common.settings import Settings
from gridfleet.scenario import tables
from gridfleet.scenario.checks import check_attempts, check_overrides
from gridfleet.scenario.plugins import curves
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import BadKey, Table, label
from gridfleet.settings.shared import RetrySettings, SharedSettings
from gridfleet.settings.work import KINDS

# A key belongs here only if a daemon reads it in the transaction that acts on it, and the invariant
# checker follows its changes.
CHANGEABLE = (
    *(f"retry.{of}.{key}" for of in RetrySettings.model_fields for key in RetryPolicy.model_fields),
    "daemons.post_job.timeout",
    "daemons.post_job.retry_on_transfer_failure",
    "daemons.post_job.permanent_errors",
    "daemons.agent.failure_rate",
    "daemons.job_wrapper.reschedule_delays",
    "daemons.fts_monitor.timeout",
    "daemons.fts_monitor.cancel_on_timeout",
    "daemons.reporter.permanent_errors",
    "daemons.reporter.retry_timeouts",
    "daemons.dbs_publisher.files_per_block",
    "daemons.dbs_publisher.max_wait",
)

SPEED = "speed"
# Services work out outcomes in advance, so these need core/replanning.py, which no action calls.
GRID_RATES = (
    *(f"grid.{service}.failure_rate" for service in ("fts", "condor", "hpss", "dbs")),
    *(f"{entries}.NAME.failure_rate" for entries in ("links", "sites")),
)
BY_HAND_ONLY = (SPEED, *GRID_RATES)

_RATE_OF_ENTRY = re.compile(r"(links|sites)\.(.+)\.failure_rate")


class SettingChange(NamedTuple):
    at: int
    event: int
    """The id of the last event in history before it."""
    key: str
    value: Any
    """As a scenario would write it."""
    actor: str
    scenario: Scenario
    """The scenario in force after the change."""


def is_grid_rate(key: str) -> bool:
    return key in GRID_RATES or bool(_RATE_OF_ENTRY.fullmatch(key))


def as_declared(scenario: Scenario, key: str) -> str:
    """The key, with the name of a site or link in it spelled as in the scenario."""
    if found := _RATE_OF_ENTRY.fullmatch(key):
        for name in _entries(scenario, found[1]):
            if name.lower().replace("-", "_") == found[2]:
                return f"{found[1]}.{name}.failure_rate"
    return key


def _entries(scenario: Scenario, group: str) -> dict[str, Settings]:
    return {label(dict(entry), i): entry for i, entry in enumerate(getattr(scenario, group))}


def value_of(scenario: Scenario, key: str) -> object:
    """Of a key that can change, as a scenario would write it."""
    *path, name = key.split(".")
    if found := _RATE_OF_ENTRY.fullmatch(key):
        table = _entries(scenario, found[1])[found[2]]
    else:
        table = reduce(getattr, path, scenario)
    return table.model_dump(mode="json", include={name}, exclude_none=True).get(name)


def with_setting(scenario: Scenario, key: str, value: object) -> Scenario:
    """The scenario with a key set that can change. Raises ValidationError for a bad value."""
    if key == SPEED:
        return scenario.replace(speed=SharedSettings.model_validate({key: value}).speed)
    if found := _RATE_OF_ENTRY.fullmatch(key):
        entries = _entries(scenario, found[1])
        entry = entries[found[2]]
        entries[found[2]] = entry.model_validate(entry.model_dump() | {"failure_rate": value})
        return scenario.replace(**{found[1]: tuple(entries.values())})
    group, name, field = key.split(".")
    parent = getattr(scenario, group)
    table = getattr(parent, name)
    written = table.model_dump() | {field: value}
    if group == "retry" and field in ("cooloff", "backoff"):
        written["waits"] = ()  # else the list would hide the new curve
    table = table.model_validate(written, context=curves(scenario.plugins))
    return scenario.replace(**{group: parent.replace(**{name: table})})


def rates_that_override(scenario: Scenario, key: str) -> Iterator[str]:
    """The keys that win over this one for some of the work, if it is a failure rate."""
    overriding: tuple[str, ...] = ()
    if key == "grid.fts.failure_rate":
        overriding = ("links",)
        yield from ["grid.fts.samples"] if scenario.grid.fts.samples else []
    elif key == "grid.condor.failure_rate":
        overriding = ("sites", "requests", "tasks", "jobs")
        yield from ["grid.condor.samples"] if scenario.grid.condor.samples else []
    elif key.startswith("sites."):
        overriding = ("requests", "tasks", "jobs")
    for group in overriding:
        for name, entry in _entries(scenario, group).items():
            if dict(entry)["failure_rate"] is not None:
                yield f"{group}.{name}.failure_rate"


def check_actions(scenario: Scenario) -> None:
    """Check each action's `set` against the settings that the earlier ones leave in force."""
    for i, action in sorted(enumerate(scenario.actions), key=lambda pair: pair[1].at):
        if not action.set:
            continue
        where = f"actions.{label(dict(action), i)}"
        given = {key for key, value in action if value is not None}
        if others := given - {"name", "at", "set"}:
            raise BadKey(f"{where}.{min(others)}", "needs an action of its own, without set")
        try:
            scenario = check_change(scenario, action.set, action.at)
        except BadKey as error:
            raise BadKey(f"{where}.set", str(error)) from None


def check_change(
    scenario: Scenario, values: Mapping[str, object], time: int, *, by_hand: bool = False
) -> Scenario:
    """The scenario once these keys are set, all at that time."""
    written: Table = {}
    for key, value in values.items():
        if key != SPEED and not is_grid_rate(key):
            _require_changeable(scenario, key)
            group, name, field = key.split(".")
            written.setdefault(group, {}).setdefault(name, {})[field] = value
        elif not by_hand:
            raise BadKey(key, "cannot change in an action, but only by `gridfleet set`")
        elif found := _RATE_OF_ENTRY.fullmatch(key):
            _require_entry(scenario, key, *found.groups())
    tables.respell(Scenario, written)
    for key, value in values.items():
        try:
            scenario = with_setting(scenario, key, value)
        except ValidationError as failure:
            raise BadKey(key, tables.problem_of(failure.errors()[0])) from None
    check_overrides(scenario)
    for kind in KINDS:
        for entry in getattr(scenario, kind):
            if entry.at + (entry.lasts or 0) > time or (entry.rate and entry.lasts is None):
                where = f"work that is still to arrive: {kind}.{entry.name}"
                check_attempts(scenario, entry, where)
    return scenario


def _require_entry(scenario: Scenario, key: str, group: str, name: str) -> None:
    if not (entries := _entries(scenario, group)):
        raise BadKey(key, f"the scenario has no [[{group}]]")
    if name not in entries:
        raise BadKey(key, f"no such entry; {suggest(name, entries)}")
    if group == "sites" and name not in scenario.farm:
        raise BadKey(key, "has no effect, since the site runs no jobs")


def _require_changeable(scenario: Scenario, key: str) -> None:
    group, _, rest = key.partition(".")
    daemon = rest.partition(".")[0]
    if group == "daemons" and (plugin := scenario.plugin_of(daemon)):
        raise BadKey(key, f"cannot change in mid-run, since {daemon} comes from {plugin.name}")
    if group == "faults":
        raise BadKey(key, "cannot change in mid-run; `gridfleet outage` starts and ends outages")
    if key not in CHANGEABLE:
        tables.require_key(Scenario, key)
        keys = ", ".join(each for each in CHANGEABLE if each.startswith("daemons."))
        can = f"these can: retry.*.*, {keys}; and by hand: {', '.join(BY_HAND_ONLY)}"
        raise BadKey(key, f"cannot change in mid-run; {can}")
