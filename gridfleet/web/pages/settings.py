"""A run's settings, arranged to be read: what the scenario chose, and then all the rest."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import BaseModel

from gridfleet.daemons.scenario import Scenario

_MOST_ENTRIES = 50
_SHOWN_ELSEWHERE = ("description", "expect")


class Setting(NamedTuple):
    key: str
    """As `--set` takes it."""
    value: str
    default: str
    meaning: str

    @property
    def chosen(self) -> bool:
        return self.value != self.default


class Entries(NamedTuple):
    """A list such as `sites`, with the keys that some entry sets."""

    name: str
    columns: list[str]
    rows: list[list[str]]
    more: int


def settings(scenario: Scenario) -> list[Setting]:
    defaults = {key: value for key, value, _ in _leaves(Scenario())}
    return [
        Setting(key, value, defaults.get(key, "-"), meaning)
        for key, value, meaning in _leaves(scenario)
        if key.partition(".")[0] not in (*_SHOWN_ELSEWHERE, *_lists(scenario))
    ]


def entries(scenario: Scenario) -> Iterator[Entries]:
    for name, listed in _lists(scenario).items():
        if not listed:
            continue
        rows = [entry.model_dump(mode="json") for entry in listed[:_MOST_ENTRIES]]
        defaults = {f.alias or key: f.default for key, f in type(listed[0]).model_fields.items()}
        keys = [
            key
            for key in sorted(rows[0], key=lambda key: key != "name")
            if (name == "faults" and key in ("name", "kind", "target", "at", "duration"))
            or any(row[key] != defaults.get(key) for row in rows)
        ]
        cells = [[_spell(row[key]) for key in keys] for row in rows]
        yield Entries(name, keys, cells, len(listed) - len(rows))


def _lists(scenario: Scenario) -> dict[str, tuple[BaseModel, ...]]:
    return {
        name: value
        for name, value in scenario
        if isinstance(value, tuple) and all(isinstance(entry, BaseModel) for entry in value)
    }


def _leaves(table: BaseModel, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    written = table.model_dump(mode="json")
    for name, field in type(table).model_fields.items():
        key, value = field.alias or name, getattr(table, name)
        if isinstance(value, BaseModel) and written.get(key) == value.model_dump(mode="json"):
            yield from _leaves(value, f"{prefix}{key}.")
        elif key in written:
            yield prefix + key, _spell(written[key]), (field.description or "").replace("`", "")


def _spell(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{key} = {_spell(each)}" for key, each in value.items() if each not in (None, []))
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return ", ".join(map(_spell, value)) or "-"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value)
