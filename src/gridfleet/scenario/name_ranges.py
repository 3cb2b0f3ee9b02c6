"""One entry that stands for many: `name = "T2_Site{1-100}"` is a hundred sites."""

import re
from collections.abc import Iterator
from typing import TypeVar

from gridfleet.common.settings import Settings
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import BadKey

MAX_ENTRIES = 20_000
"""That the ranges of one list may stand for."""

S = TypeVar("S", bound=Settings)

_LISTS = ("sites", "datasets", "requests", "tasks", "jobs", "transfers", "faults")
_RANGE = re.compile(r"\{([0-9]{1,9})-([0-9]{1,9})\}")


def expand_series(scenario: Scenario) -> Scenario:
    lists = {}
    for key in _LISTS:
        entries: list[Settings] = []
        for entry in getattr(scenario, key):
            entries += _members(entry, f"{key}.{entry.name}")
            if len(entries) > len(getattr(scenario, key)) + MAX_ENTRIES:
                raise BadKey(key, f"its ranges pass the limit of {MAX_ENTRIES:,} entries")
        lists[key] = tuple(entries)
    return scenario.replace(**lists)


def _members(entry: S, where: str) -> Iterator[S]:
    """A range in a list is all of its names. Any other is dealt out to the members in turn."""
    dealt, listed = {}, {}
    for key, value in entry:
        at = f"{where}.{key}"
        if isinstance(value, str) and _RANGE.search(value):
            dealt[key] = _names(value, at)
        elif isinstance(value, tuple) and any(_RANGE.search(v) for v in value if type(v) is str):
            listed[key] = tuple(name for text in value for name in _names(text, at))
    if dealt and "name" not in dealt:
        raise BadKey(f"{where}.{next(iter(dealt))}", "has a range, so the entry's name needs one")
    for number in range(len(dealt.get("name", [where]))):
        own = {key: names[number % len(names)] for key, names in dealt.items()}
        yield entry.replace(**own, **listed) if own or listed else entry


def _names(text: str, where: str) -> list[str]:
    """Numbers are as wide as the first is written: {01-10} gives 01 to 10."""
    match _RANGE.split(text):
        case [plain]:
            return [plain]
        case [before, first, last, after] if 0 <= int(last) - int(first) < MAX_ENTRIES:
            return [f"{before}{n:0{len(first)}}{after}" for n in range(int(first), int(last) + 1)]
    raise BadKey(where, f"{text!r} may have one range, rising, of up to {MAX_ENTRIES:,} numbers")
