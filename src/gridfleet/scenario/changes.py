"""Checks changes of settings in mid-run, whether a scenario times them or a person types them."""

from collections.abc import Mapping

from pydantic import ValidationError

from gridfleet.scenario import tables
from gridfleet.scenario.changeable import CHANGEABLE, changed
from gridfleet.scenario.checks import check_attempts
from gridfleet.scenario.retries import check_overrides
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import BadKey, Table, label
from gridfleet.settings.work import KINDS

_DAEMON_KEYS = ", ".join(key for key in CHANGEABLE if key.startswith("daemons."))


def check_actions(scenario: Scenario) -> None:
    """Each `set`, against what the earlier ones leave in force."""
    for i, action in sorted(enumerate(scenario.actions), key=lambda pair: pair[1].at):
        if action.set:
            where = f"actions.{label(dict(action), i)}"
            if others := {key for key, value in action if value is not None} - {
                "name",
                "at",
                "set",
            }:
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
            scenario = changed(scenario, key, value)
        except ValidationError as failure:
            problem = failure.errors()[0]["msg"].removeprefix("Value error, ")
            raise BadKey(key, problem.replace("Input should be", "must be")) from None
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
        raise BadKey(key, f"cannot change in mid-run; these can: retry.*.*, {_DAEMON_KEYS}")
