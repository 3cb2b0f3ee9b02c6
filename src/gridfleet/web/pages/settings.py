"""A run's settings, arranged to be read: what the scenario chose, and then all the rest."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import BaseModel

from gridfleet.common.redaction import HIDDEN, is_private
from gridfleet.scenario.schema import Scenario

_MOST_ENTRIES = 50
_MOST_WINDOWS = 3
_ALWAYS = {"faults": ["name", "kind", "target", "at", "duration"]}
_SHOWN_ELSEWHERE = ("description", "expect", "measured")
_RECORDS = {"trace_summary"}
"""What gridfleet notes about an entry's file, which is no setting."""


class SettingRow(NamedTuple):
    key: str
    """As `--set` takes it."""
    value: str
    default: str
    meaning: str

    @property
    def chosen(self) -> bool:
        return self.value != self.default


class EntryTable(NamedTuple):
    """A list such as `sites`, with the keys that some entry sets."""

    name: str
    columns: list[str]
    rows: list[list[str]]
    more: int


def settings(scenario: Scenario) -> list[SettingRow]:
    defaults = {key: value for key, value, _ in _leaves(Scenario())}
    left_out = (*_SHOWN_ELSEWHERE, *_lists(scenario))
    return [
        SettingRow(key, value, defaults.get(key, "-"), meaning)
        for key, value, meaning in _leaves(scenario)
        if key.partition(".")[0] not in left_out
    ]


def entries(scenario: Scenario, containing: str = "") -> Iterator[EntryTable]:
    for name, every in _lists(scenario).items():
        listed = [each for each in every if _mentions(each, containing)] if containing else every
        if shown := listed[:_MOST_ENTRIES]:
            wanted = {*_ALWAYS.get(name, ["name"])}.union(*map(_non_default, shown)) - _RECORDS
            rows = [entry.model_dump(mode="json") | _non_default(entry) for entry in shown]
            for row in rows:
                if windows := row.get("windows"):  # each has a duration of its own
                    row |= {"duration": None, "windows": _windows(windows)}
            columns = sorted((key for key in rows[0] if key in wanted), key=lambda k: k != "name")
            cells = [[_shown(key, row.get(key)) for key in columns] for row in rows]
            yield EntryTable(name, columns, cells, len(listed) - len(shown))


def _mentions(entry: BaseModel, wanted: str) -> bool:
    values = entry.model_dump(mode="json", exclude=_RECORDS)
    return any(contains(_shown(key, value), wanted) for key, value in values.items())


def contains(text: str, wanted: str) -> bool:
    """In any letter case. A run of spaces counts as one, since a browser copies it so."""
    return " ".join(wanted.casefold().split()) in " ".join(text.casefold().split())


def _windows(windows: list[dict[str, Any]]) -> str:
    more = len(windows) - _MOST_WINDOWS
    return _spell(windows[:_MOST_WINDOWS]) + (f" and {more:,} more" if more > 0 else "")


def _non_default(entry: BaseModel) -> dict[str, Any]:
    """The keys that do not have their default, also in a list of entries such as a chain."""
    written, chosen = entry.model_dump(mode="json"), {}
    for name, field in type(entry).model_fields.items():
        key, value = field.alias or name, getattr(entry, name)
        if written.get(key, field.default) != field.default:
            chosen[key] = list(map(_non_default, value)) if _are_entries(value) else written[key]
    return chosen


def _lists(scenario: Scenario) -> dict[str, tuple[BaseModel, ...]]:
    return {name: value for name, value in scenario if _are_entries(value)}


def _are_entries(value: object) -> bool:
    return isinstance(value, tuple) and all(isinstance(each, BaseModel) for each in value)


def _leaves(table: BaseModel, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    written = table.model_dump(mode="json")
    for name, field in type(table).model_fields.items():
        key, value = field.alias or name, getattr(table, name)
        if isinstance(value, BaseModel) and written.get(key) == value.model_dump(mode="json"):
            yield from _leaves(value, f"{prefix}{key}.")
        elif key in written:
            yield (
                prefix + key,
                _shown(key, written[key]),
                (field.description or "").replace("`", ""),
            )


def _shown(key: str, value: Any) -> str:
    return HIDDEN if value and is_private(key) else _spell(value)


def _spell(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{key} = {_spell(each)}" for key, each in value.items() if each not in (None, []))
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return ", ".join(map(_spell, value)) or "-"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value)
