"""Finds the requests in a file of ReqMgr2's JSON, and reads their keys as its server does."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import islice
from typing import Any

from gridfleet.common.errors import suggest
from gridfleet.scenario.files import Translation
from gridfleet.scenario.tables import BadKey, join

MAX_DEPTH = 32
MAX_REQUESTS = 5_000
"""The most that are made at once. A file may hold more, if they are picked by name."""

_PLACEHOLDER = "OVERRIDE-ME"
_TWICE = object()
_TRUTH = {"true": True, "false": False, "1": True, "0": False}
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"

MAX_BYTES = 250_000_000
"""WMStats's dumps take 5 to 10 kB a request."""
MAX_RECORDS = 100_000
_HOW_TO_PICK = (
    'pick the ones to run by name: requests = [{ file = "...", name = "..." }], or --name'
)


class Fields:
    """A JSON object, read in any letter case. Null, "" and placeholders count as left out."""

    def __init__(self, pairs: Iterable[tuple[str, Any]], path: str = "") -> None:
        self.path = path
        self._values: dict[str, tuple[str, Any]] = {}
        self._read: set[str] = set()
        self._tables: list[Fields] = []
        for key, value in pairs:
            earlier = self._values.get(key.strip().lower())
            clash = earlier and earlier[1] != value
            self._values[key.strip().lower()] = key.strip(), _TWICE if clash else value

    def __contains__(self, key: str) -> bool:
        return key.lower() in self._values

    def overlaid(self, other: "Fields") -> "Fields":
        return Fields((self._values | other._values).values(), self.path)

    def refuse(self, key: str, problem: str) -> BadKey:
        return BadKey(join(self.path, key), problem)

    def get(self, key: str) -> Any:
        self._read.add(key.lower())
        value = self._values.get(key.lower(), (key, None))[1]
        if value is _TWICE:
            raise self.refuse(key, "is given twice, with different values")
        if isinstance(value, str):
            return None if _PLACEHOLDER in value.upper() else value.strip() or None
        return value

    def is_placeholder(self, key: str) -> bool:
        return _PLACEHOLDER in str(self._values.get(key.lower())).upper()

    def table(self, key: str) -> "Fields":
        value = self.get(key)
        if not isinstance(value, dict):
            raise self.refuse(key, "is missing" if value is None else "expected an object")
        self._tables.append(Fields(value.items(), join(self.path, key)))
        return self._tables[-1]

    def text(self, key: str, longest: int = 500) -> str | None:
        if (value := self.get(key)) is None:
            return None
        if not isinstance(value, str) or not value.isprintable():
            raise self.refuse(key, f"expected a line of text, not {value!r:.80}")
        if len(value) > longest:
            raise self.refuse(key, f"expected 1 to {longest:,} characters, not {len(value):,}")
        return value

    def word(self, key: str, choices: Iterable[str]) -> str | None:
        known = {choice.lower(): str(choice) for choice in choices}
        if (value := self.text(key)) and value.lower() not in known:
            raise self.refuse(key, f"{value!r} is not known; {suggest(value, known.values())}")
        return value and known[value.lower()]

    def flag(self, key: str) -> bool | None:
        if (value := self.get(key)) is not None and str(value).lower() not in _TRUTH:
            raise self.refuse(key, f"expected true or false, not {value!r:.80}")
        return _TRUTH.get(str(value).lower())

    def number(self, key: str, most: int = 10**9) -> Fraction | None:
        """Above zero, and exactly as written."""
        if (value := self.get(key)) is None:
            return None
        if not 0 < (number := _float(value)) <= most:
            raise self.refuse(key, f"expected a number above 0, up to {most:,}, not {value!r:.80}")
        return Fraction(str(number))

    def integer(self, key: str, least: int = 1, most: int = 10**15) -> int | None:
        if (value := self.get(key)) is None:
            return None
        if not least <= (number := _float(value)) <= most or not number.is_integer():
            expected = f"expected a whole number from {least} to {most:,}"
            raise self.refuse(key, f"{expected}, not {value!r:.80}")
        return int(number)

    def items(self, key: str) -> list[str]:
        """A list, one value, or text with commas. Each item counts once."""
        value = self.get(key)
        if isinstance(value, str):
            value = value.split(",")
        elif not isinstance(value, list):
            value = [] if value is None else [value]
        if any(isinstance(item, bool) or not isinstance(item, str | int) for item in value):
            raise self.refuse(key, f"expected a list of names or numbers, not {value!r:.80}")
        items = (str(item).strip() for item in value)
        return list(dict.fromkeys(x for x in items if x and _PLACEHOLDER not in x.upper()))

    def unread(self) -> Iterator[str]:
        """The keys that are set and were never read, here or in a nested table."""
        for lower, (key, value) in self._values.items():
            if lower not in self._read and value and str(value).lower() not in ("false", "0"):
                yield key
        for table in self._tables:
            yield from table.unread()


def _float(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def parse(text: str) -> object:
    """A key that is repeated with another value gets a value that `Fields` refuses to read."""
    try:
        whole = json.loads(text, object_pairs_hook=_marking_repeats)
    except ValueError as error:
        raise BadKey("", f"is not valid JSON: {error}") from None
    except RecursionError:
        raise BadKey("", _TOO_DEEP) from None
    _require_shallow(whole)
    return whole


def records(value: object, name: str | None = None) -> Iterator[tuple[str | None, object]]:
    """Each request in a parsed file, with the key that it is stored under, if any."""
    if isinstance(value, list):
        for each in value:
            yield from records(each, name)
    elif not isinstance(value, dict) or _is_request(value):
        yield name, value
    elif "result" in (fields := Fields(value.items())):
        yield from records(fields.get("result"), name)
    elif name is None and (
        all(isinstance(each, dict) or each is _TWICE for each in value.values())
        or any(isinstance(each, dict) and _is_request(each) for each in value.values())
    ):
        for key, each in value.items():
            yield from records(each, key)
    else:
        yield name, value


def _is_request(value: dict[str, Any]) -> bool:
    return any(key.strip().lower() in ("requesttype", "createrequest") for key in value)


def request_fields(record: object, path: str) -> Fields:
    """A record's keys. Those of a template's `assignRequest` override its `createRequest`."""
    if record is _TWICE:
        raise BadKey(path, "is given twice, with different values")
    if not isinstance(record, dict):
        raise BadKey(path, f"expected a ReqMgr2 request, not {record!r:.80}")
    fields = Fields(record.items(), path)
    if "RequestType" not in fields and "createRequest" not in fields:
        raise fields.refuse("RequestType", "is missing, so this is no ReqMgr2 request")
    if "createRequest" not in fields:
        return fields
    request = fields.table("createRequest")
    if fields.get("assignRequest") is not None:
        request = request.overlaid(fields.table("assignRequest"))
    request.path = path
    for key in fields.unread():
        if key.lower().startswith("ass"):
            raise fields.refuse(key, "unknown key; did you mean 'assignRequest'?")
    return request


class RequestFile:
    """The requests of one file. Each is checked and translated only when it is asked for."""

    def __init__(
        self, text: str, stem: str, translate: Callable[[Fields, Translation], None]
    ) -> None:
        found = list(islice(records(parse(text)), MAX_RECORDS + 1))
        if not found:
            raise BadKey("", "holds no request")
        if len(found) > MAX_RECORDS:
            raise BadKey("", f"holds more than the limit of {MAX_RECORDS:,} requests")
        self._stem, self._count, self._translate = stem, len(found), translate
        self._records: defaultdict[str, list[tuple[str | None, object]]] = defaultdict(list)
        for filed_as, record in found:
            name = filed_as or stem
            with suppress(BadKey):  # it is raised again if the record is asked for
                name = _named(request_fields(record, ""), filed_as, stem).name
            self._records[name].append((filed_as, record))
        self._translated: dict[str, Translation] = {}

    def pick(self, name: str) -> Translation:
        """If the file holds only one request, any name picks it."""
        if self._count == 1:
            (name,) = self._records
        if name not in self._records:
            problem = f"holds several requests, and none is called {name!r}"
            raise BadKey("", f"{problem}; {suggest(name, self._records)}")
        if name not in self._translated:
            (filed_as, record), *others = self._records[name]
            fields = request_fields(record, filed_as or (name if self._count > 1 else ""))
            if others:
                raise BadKey("RequestName", f"two requests are called {name!r}")
            request = _named(fields, filed_as, self._stem)
            self._translate(fields, request)
            self._translated[name] = request
        return self._translated[name]

    def all(self) -> list[Translation]:
        """In the file's order, but with each Resubmission after its original."""
        if self._count > MAX_REQUESTS:
            problem = f"holds more than the limit of {MAX_REQUESTS:,} requests to make at once"
            raise BadKey("", f"{problem}; {_HOW_TO_PICK}")
        try:
            found = [self.pick(name) for name in self._records]
        except BadKey as error:
            if self._count == 1:
                raise
            raise BadKey("", f"{error} (to leave that request out, {_HOW_TO_PICK})") from None
        originals = {each.name: each.keys.get("resubmits") for each in found}

        def generation(request: Translation) -> int:
            ancestors, name = set(), request.name
            while name in originals and name not in ancestors:
                ancestors.add(name)
                name = originals[name] or ""
            return len(ancestors)

        return sorted(found, key=generation)


def _named(top: Fields, filed_as: str | None, stem: str) -> Translation:
    """An empty translation with the request's name."""
    name, label = top.text("RequestName") or filed_as, top.text("RequestString")
    return Translation(name or label or stem, named=bool(name))


def _marking_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        table[key] = _TWICE if key in table and table[key] != value else value
    return table


def _require_shallow(whole: object) -> None:
    level: list[Any] = [[whole]]
    for _ in range(MAX_DEPTH + 1):
        insides = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for inside in insides for x in inside if isinstance(x, dict | list)]
    if level:
        raise BadKey("", _TOO_DEEP)
