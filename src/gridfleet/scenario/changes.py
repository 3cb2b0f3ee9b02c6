"""Changes of settings in mid-run, by an action or by `gridfleet set`: which keys, and how."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from gridfleet.common.retry import RetryPolicy
from gridfleet.scenario import tables
from gridfleet.scenario.checks import check_attempts, check_overrides
from gridfleet.scenario.plugins import curves
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import BadKey, Table, label
from gridfleet.settings.shared import RetrySettings
from gridfleet.settings.work import KINDS

# A key belongs here only if a daemon reads it in the transaction that acts on it, and the invariant
# checker follows its changes. Services compute outcomes in advance, so no key of `grid` can change.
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


def with_setting(scenario: Scenario, key: str, value: object) -> Scenario:
    """The scenario with one of CHANGEABLE set. Raises ValidationError for a bad value."""
    group, name, field = key.split(".")
    parent = getattr(scenario, group)
    table = getattr(parent, name)
    written = table.model_dump() | {field: value}
    if group == "retry" and field in ("cooloff", "backoff"):
        written["waits"] = ()  # else the list would hide the new curve
    table = table.model_validate(written, context=curves(scenario.plugins))
    return scenario.replace(**{group: parent.replace(**{name: table})})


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


def check_change(scenario: Scenario, values: Mapping[str, object], time: int) -> Scenario:
    """The scenario once these keys are set, all at that time."""
    written: Table = {}
    for key, value in values.items():
        _require_changeable(scenario, key)
        group, name, field = key.split(".")
        written.setdefault(group, {}).setdefault(name, {})[field] = value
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


def _require_changeable(scenario: Scenario, key: str) -> None:
    group, _, rest = key.partition(".")
    daemon = rest.partition(".")[0]
    if group == "daemons" and (plugin := scenario.plugin_of(daemon)):
        raise BadKey(key, f"cannot change in mid-run, since {daemon} comes from {plugin.name}")
    if key not in CHANGEABLE:
        tables.require_key(Scenario, key)
        keys = ", ".join(each for each in CHANGEABLE if each.startswith("daemons."))
        raise BadKey(key, f"cannot change in mid-run; these can: retry.*.*, {keys}")
