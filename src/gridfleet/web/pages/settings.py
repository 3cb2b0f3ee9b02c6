"""A run's settings, arranged to be read: what the scenario chose, and then all the rest."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeGuard

from pydantic import BaseModel

from gridfleet.common.formatting import MISSING, counted, number
from gridfleet.common.redaction import HIDDEN, is_private
from gridfleet.common.units import show_duration
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.work import JobSpec, TracePlace, TransferSpec

_MOST_ENTRIES = 50
_MOST_WINDOWS = 3
_ALWAYS = {"faults": ["name", "kind", "target", "at", "duration"]}
_SHOWN_ELSEWHERE = ("description", "expect", "measured")
_RECORDS = {"trace_summary"}
"""What gridfleet notes about an entry's file, which is no setting."""
_FROM_TRACE = "from the trace"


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
    """A list such as `sites`, with the keys that some entry sets, or the places of a trace."""

    name: str
    columns: list[str]
    rows: list[list[str]]
    more: int
    note: str = ""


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
            rows = list(map(_in_force, shown))
            columns = sorted((key for key in rows[0] if key in wanted), key=lambda k: k != "name")
            cells = [[_shown(key, row.get(key)) for key in columns] for row in rows]
            yield EntryTable(name, columns, cells, len(listed) - len(shown))
            yield from (_trace_table(entry) for entry in shown if _is_traced(entry))


def _in_force(entry: BaseModel) -> dict[str, Any]:
    """An entry's keys, without the values that its windows or its trace replace."""
    values = entry.model_dump(mode="json") | _non_default(entry)
    if windows := values.get("windows"):  # each has a duration of its own
        values |= {"duration": None, "windows": _windows(windows)}
    if _is_traced(entry):
        for key, in_every_row in _given_by_trace(entry).items():
            fallback = "" if in_every_row or not values[key] else f", or else {_spell(values[key])}"
            values[key] = _FROM_TRACE + fallback
    return values


def _is_traced(entry: BaseModel) -> TypeGuard[TransferSpec | JobSpec]:
    return isinstance(entry, TransferSpec | JobSpec) and bool(entry.traced_places)


def _given_by_trace(spec: TransferSpec | JobSpec) -> dict[str, bool]:
    """The keys that a row may replace, each with whether every row is known to replace it."""
    places, given = spec.traced_places, {"arrivals": True}
    has_amounts = any(place.mean is not None for place in places)
    if isinstance(spec, TransferSpec):
        ends = zip(*(place.sites for place in places), strict=True)
        for key, sites in zip(("source", "destination"), ends, strict=True):
            if any(sites):
                given[key] = all(sites)
        if has_amounts:
            given["size"] = False
    else:
        given["cores"] = False
        if has_amounts:
            given["runtime"] = True  # the reader leaves out rows with none
        if spec.failure_rate is None:
            given["exit_codes"] = False
    return given


def _trace_table(spec: TransferSpec | JobSpec) -> EntryTable:
    """A row for each link or site, the busiest first."""
    places = sorted(spec.traced_places, key=lambda place: -place.rows)
    rows = [_place_cells(spec, place) for place in places[:_MOST_ENTRIES]]
    total = sum(place.rows for place in places)
    note = counted(total, "row")
    if spec.count != total:
        note += f", of which the run takes the first {spec.count:,}"
    cells = [list(row.values()) for row in rows]
    return EntryTable(f"the trace of {spec.name}", [*rows[0]], cells, len(places) - len(rows), note)


def _place_cells(spec: TransferSpec | JobSpec, place: TracePlace) -> dict[str, str]:
    show: Callable[[int], str]
    if isinstance(spec, TransferSpec):
        cells = dict(zip(("source", "destination"), spec.ends_of(place), strict=True))
        amount, show = "size", lambda size: f"{number(size / 10**9)}GB"
    else:
        cells = {"site": place.sites[0] or "any"}
        amount, show = "runtime", show_duration
    return cells | {
        "rows": number(place.rows),
        "first at": show_duration(spec.at + place.first),
        "last at": show_duration(spec.at + place.last),
        f"mean {amount}": MISSING if place.mean is None else show(place.mean),
        f"max {amount}": MISSING if place.largest is None else show(place.largest),
    }


def _mentions(entry: BaseModel, wanted: str) -> bool:
    values = entry.model_dump(mode="json", exclude=_RECORDS)
    texts = [_shown(key, value) for key, value in values.items()]
    if _is_traced(entry):
        texts += [site for place in entry.traced_places for site in place.sites]
    return any(contains(text, wanted) for text in texts)


def contains(text: str, wanted: str) -> bool:
    """In any letter case. A run of spaces counts as one, since a browser copies it so."""
    return " ".join(wanted.casefold().split()) in " ".join(text.casefold().split())


def _windows(windows: list[dict[str, Any]]) -> str:
    more = len(windows) - _MOST_WINDOWS
    return _spell(windows[:_MOST_WINDOWS]) + (f" and {more:,} more" if more > 0 else "")


def _non_default(entry: BaseModel) -> dict[str, Any]:
    """The keys that do not have their default, also in a list of entries such as a chain."""
    written = entry.model_dump(mode="json")
    chosen: dict[str, Any] = {}
    for name, field in type(entry).model_fields.items():
        key, value = field.alias or name, getattr(entry, name)
        if isinstance(value, BaseModel) and field.default == {}:
            if within := _non_default(value):
                chosen[key] = within
        elif written.get(key, field.default) != field.default:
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
            yield prefix + key, _shown(key, written[key]), field.description or ""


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
