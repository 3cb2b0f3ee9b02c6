"""Scenario tables as written, before they are typed: spelling, merging, and `--set`.

The settings classes guide all three, so a table's keys are matched in any letter case while the
keys that a user chooses, such as the errors in a mix, stay as they are.
"""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, get_args, get_origin

from gridfleet.common.distributions import Distribution
from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.retry import Override, RetryPolicy
from gridfleet.common.settings import Settings
from gridfleet.scenario.schema import Scenario

Table = dict[str, Any]

CURVE = {"cooloff", "backoff"}
"""The keys of a retry policy that replace its `waits`, and that `waits` replaces."""
_PLAIN_WORDS = {
    "missing": "is required",
    "model_type": "expected a table",
    "dict_type": "expected a table",
    "tuple_type": "expected a list",
    "string_type": "expected text in quotes",
}


class BadKey(Exception):
    """What is wrong at one key. The loader adds the file's name."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)


@contextmanager
def errors_from(origin: object) -> Iterator[None]:
    """Report a BadKey as bad input from `origin`, which is a file or an option."""
    try:
        yield
    except BadKey as error:
        raise BadInput(f"{origin}: {error}") from None


def problem_of(error: Mapping[str, Any]) -> str:
    """One of pydantic's errors, in the words of a scenario."""
    problem: str = _PLAIN_WORDS.get(error["type"]) or error["msg"].removeprefix("Value error, ")
    if error["type"] in ("value_error", "missing"):
        return problem
    return f"{problem.replace('Input should be', 'must be')}, not {error['input']!r:.80}"


class Shape(NamedTuple):
    table: type[Settings] | None
    """The table that a key holds, if it holds one."""
    many: bool
    """Whether it holds a list of such tables."""


@cache
def shapes(model: type[Settings]) -> Mapping[str, Shape]:
    def shape(annotation: Any, many: bool) -> Shape:
        if isinstance(annotation, type) and issubclass(annotation, Settings):
            return Shape(annotation, many)
        inner = (
            shape(arg, many or get_origin(annotation) is tuple) for arg in get_args(annotation)
        )
        return next((each for each in inner if each.table), Shape(None, False))

    return {
        field.alias or name: shape(field.annotation, False)
        for name, field in model.model_fields.items()
    }


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def label(entry: object, index: int) -> str:
    """How a list's entry is addressed: by its name, or else by its place from 1."""
    name = entry.get("name") if isinstance(entry, Mapping) else None
    return name if isinstance(name, str) else str(index + 1)


def _key(model: type[Settings], written: object, path: str) -> str:
    key = str(written).strip().lower().replace("-", "_")
    if key not in shapes(model):
        raise BadKey(join(path, written), f"unknown key; {suggest(key, shapes(model))}")
    return key


def require_key(model: type[Settings], dotted: str) -> None:
    """Refuse a misspelt key. Keys within a list or a free-form table are not checked."""
    path = ""
    for written in dotted.split("."):
        key = _key(model, written, path)
        path, (inner, many) = join(path, key), shapes(model)[key]
        if many or not inner:
            return
        model = inner


def respell(model: type[Settings], table: Mapping[Any, Any], path: str = "") -> Table:
    """The table with its keys as the settings spell them."""
    result: Table = {}
    for written, value in table.items():
        key = _key(model, written, path)
        where, (inner, many) = join(path, key), shapes(model)[key]
        if key in result:
            raise BadKey(where, "is given twice, in different spellings")
        if inner and many and isinstance(value, Mapping):
            value = [value]
        if inner and many and isinstance(value, list | tuple):
            value = [
                respell(inner, entry, join(where, label(entry, i)))
                if isinstance(entry, Mapping)
                else entry
                for i, entry in enumerate(value)
            ]
            _require_distinct(value, where)
        elif inner and isinstance(value, Mapping):
            value = respell(inner, value, where)
        result[key] = value
    if model in (RetryPolicy, Override) and result.get("waits") and result.keys() & CURVE:
        raise BadKey(path, "give either waits, or cooloff and backoff")
    return result


def _require_distinct(entries: Sequence[object], path: str) -> None:
    seen = set()
    for entry in entries:
        if isinstance(entry, dict) and isinstance(name := entry.get("name"), str):
            if name.strip() in seen:
                raise BadKey(join(path, name), "two entries have this name")
            seen.add(name.strip())


def replaced_by(policy: Table) -> set[str]:
    """The keys of an earlier retry policy that cannot stand beside these."""
    if policy.get("waits"):
        return CURVE
    return {"waits"} if policy.keys() & CURVE else set()


def merge(model: type[Settings], base: Table, over: Table) -> Table:
    """Tables merge key by key. The scenario's own lists merge by name, and append the rest."""
    result = dict(base)
    if issubclass(model, Distribution):
        result = {kind: table for kind, table in base.items() if kind in over}
    elif model is RetryPolicy and (replaced := replaced_by(over)):
        result = {key: value for key, value in base.items() if key not in replaced}
    for key, value in over.items():
        (inner, many), old = shapes(model)[key], result.get(key)
        if inner and many and issubclass(model, Scenario):
            value = merge_entries(inner, old or [], value)
        elif inner and not many and isinstance(old, dict) and isinstance(value, dict):
            value = merge(inner, old, value)
        result[key] = value
    return result


def merge_entries(model: type[Settings], base: list[Table], over: list[Table]) -> list[Table]:
    result = list(base)
    places = {entry["name"].lower(): i for i, entry in enumerate(base) if entry.get("name")}
    for entry in over:
        if (place := places.get((entry.get("name") or "").lower())) is None:
            result.append(entry)
        else:
            result[place] = merge(model, base[place], entry) | {"name": base[place]["name"]}
    return result


def read_value(text: str) -> object:
    """The value of `--set KEY=VALUE`: TOML, or else a string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError, ValueError):
        return text.strip()


def read_change(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals:
        raise BadInput(f"--set takes KEY=VALUE, not {text!r}")
    return key.strip(), read_value(value)


def assign(
    model: type[Settings], table: Table, dotted: str, value: object, path: str = ""
) -> Table:
    """The table with one key set, such as `faults.mit.duration`."""
    written, _, rest = dotted.partition(".")
    key = _key(model, written, path)
    where, (inner, many), old = join(path, key), shapes(model)[key], table.get(key)
    if not rest:
        change = respell(model, {key: value}, path)
        return table | change if many else merge(model, table, change)
    if inner and many:
        entries = list(old) if isinstance(old, list) else []
        place, rest = _find_entry(entries, rest, where)
        here = join(where, label(entries[place], place))
        entries[place] = assign(inner, entries[place], rest, value, here)
        return table | {key: entries}
    if inner:
        new = assign(inner, old if isinstance(old, dict) else {}, rest, value, where)
    else:
        new = _free_form_table(model, key, old, where) | {rest.strip('"'): value}
    return merge(model, {k: v for k, v in table.items() if k != key}, {key: new})


def _free_form_table(model: type[Settings], key: str, written: object, where: str) -> Table:
    """The current value of a table whose keys the user chooses, such as a mix of errors."""
    field = model.model_fields.get(key)
    table = field.default if written is None and field else written
    if not isinstance(table, dict):
        raise BadKey(where, "is no table here; set it as a whole")
    return {str(name): entry for name, entry in table.items()}


def _find_entry(entries: list[Table], dotted: str, path: str) -> tuple[int, str]:
    """The place of the entry that `dotted` begins with, and the rest. A name may hold dots."""
    labels = [label(entry, i) for i, entry in enumerate(entries)]
    addresses = [*enumerate(labels), *((i, str(i + 1)) for i in range(len(entries)))]
    for place, address in sorted(addresses, key=lambda pair: -len(pair[1])):
        if dotted.lower().startswith(f"{address.lower()}."):
            return place, dotted[len(address) + 1 :]
    name = dotted.partition(".")[0]
    if name in labels:
        raise BadKey(join(path, name), "name one of this entry's keys")
    raise BadKey(join(path, name), f"no such entry; {suggest(name, labels)}")
