"""Tells the replay of an imported log from a what-if, by the settings that differ."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from gridfleet.common.formatting import listed
from gridfleet.common.redaction import is_private
from gridfleet.common.units import show_duration
from gridfleet.scenario.changes import SettingChange
from gridfleet.scenario.schema import Scenario

WHAT_IF = "This is a what-if"

_NOT_COMPARED = {"seed", "until", "description", "expect", "unfinished", "speed", "measured"}
_PATHS = ("samples", "trace", "trace_summary.places")
"""A file may move. Its hash is compared instead."""
_ENTRY = "(entry)"
"""The value at the address of a list's entry, such as `faults.outage`."""
_MOST_NAMED = 5


class ChangedKey(NamedTuple):
    key: str
    imported: str | None
    value: str | None
    """None if the scenario has no such key or entry."""

    def __str__(self) -> str:
        if self.key.endswith("hash"):
            return f"{self.key.replace('_hash', '').replace('_summary.hash', '')} has other rows"
        if _ENTRY in (self.imported, self.value):
            return f"{self.key} is {'new' if self.imported is None else 'gone'}"
        value, imported = self.value or "unset", self.imported or "unset"
        return f"{self.key} is {value:.60} (imported: {imported:.60})"


def own_settings(scenario: Scenario) -> dict[str, str]:
    """By dotted key, the values that decide a run and are not the defaults."""
    return {key: value for key, value in _flat(scenario).items() if _defaults().get(key) != value}


def differences(scenario: Scenario, changes: Sequence[SettingChange]) -> list[ChangedKey]:
    """From the imported settings, if it has any. An entry that is new or gone counts once."""
    if scenario.measured.settings is None:
        return []
    imported, own = _defaults() | scenario.measured.settings, _flat(scenario)
    found: list[ChangedKey] = []
    entry = "."
    for key in imported | own:
        if imported.get(key) != own.get(key) and not key.startswith(entry):
            found.append(ChangedKey(key, imported.get(key), own.get(key)))
            if _ENTRY in (imported.get(key), own.get(key)):
                entry = f"{key}."
    for each in (change for change in changes if change.key not in _NOT_COMPARED):
        key = f"{each.key} from {show_duration(each.at)}"
        found.append(ChangedKey(key, imported.get(each.key), _text(each.value)))
    return found


def what_if_notice(found: Sequence[ChangedKey]) -> str:
    return (
        f"{WHAT_IF}: {listed(found, _MOST_NAMED)}. "
        "The measured figures are those of the imported settings."
    )


@cache
def _defaults() -> dict[str, str]:
    return _flat(Scenario())


def _flat(scenario: Scenario) -> dict[str, str]:
    return dict(_leaves(scenario.model_dump(mode="json", exclude=_NOT_COMPARED), ""))


def _leaves(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if value is None or key.endswith(tuple(f".{each}" for each in _PATHS)) or is_private(key):
        return
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _leaves(each, f"{key}.{name}" if key else name)
    elif isinstance(value, list) and value and isinstance(value[0], dict) and "." not in key:
        for place, entry in enumerate(value, start=1):
            address = f"{key}.{entry.get('name') or place}"
            yield address, _ENTRY
            yield from _leaves({k: v for k, v in entry.items() if k != "name"}, address)
    elif value != [] or "." in key:
        yield key, _text(value)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
