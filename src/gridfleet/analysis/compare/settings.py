"""The keys in which two scenarios differ, addressed as `--set` addresses them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gridfleet.common.redaction import HIDDEN, is_private, redact


@dataclass(frozen=True)
class Difference:
    key: str
    a: Any
    b: Any
    """As a scenario writes them; None where it has no such key or entry."""


def differences(a: Any, b: Any, key: str = "") -> Iterator[Difference]:
    """`a` and `b` are scenarios in their JSON form, or the same part of each."""
    parts_a, parts_b = _parts(a), _parts(b)
    if parts_a is None or parts_b is None:
        if a != b:
            yield Difference(key, _public(key, a), _public(key, b))
        return
    # Later links win, and a mix is drawn from in order.
    orders = [name for name in parts_a if name in parts_b], [n for n in parts_b if n in parts_a]
    if key and orders[0] != orders[1]:
        yield Difference(key, *orders)
    for name in parts_a | parts_b:
        yield from differences(
            parts_a.get(name), parts_b.get(name), f"{key}.{name}" if key else name
        )


def _public(key: str, value: Any) -> Any:
    """The value without the credentials that it may hold."""
    if value and is_private(key):
        return HIDDEN
    if isinstance(value, dict):
        return {name: _public(name, each) for name, each in value.items()}
    if isinstance(value, list):
        return [_public(key, each) for each in value]
    return redact(value) if isinstance(value, str) else value


def _parts(value: Any) -> dict[str, Any] | None:
    """A table's keys, or a list's entries by their name, or else by their place from 1."""
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        return {entry.get("name") or str(n): entry for n, entry in enumerate(value, start=1)}
    return value if isinstance(value, dict) else None
