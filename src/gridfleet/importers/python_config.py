"""The settings of a WMCore-style configuration, such as CRAB's or WMAgent's, by name and kind."""

import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from gridfleet.common.errors import BadInput
from gridfleet.importers.draft import Draft
from gridfleet.importers.python_syntax import Assigned, Section, Unknown, evaluate
from gridfleet.importers.reader import Options, Reader
from gridfleet.importers.source import Source

T = TypeVar("T")


class Kind(NamedTuple, Generic[T]):
    """What a setting may hold."""

    description: str
    read: Callable[[Any], T | None]
    """Gives None for a value of another kind."""


def _texts(value: object) -> list[str] | None:
    is_texts = isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)
    return list(value) if is_texts else None  # type: ignore[call-overload]


NUMBER = Kind[float]("a number", lambda value: value if type(value) in (int, float) else None)
AMOUNT = Kind[float](
    "a number from 0", lambda value: value if type(value) in (int, float) and value >= 0 else None
)
FLAG = Kind[bool]("True or False", lambda value: bool(value) if value in (0, 1) else None)
TEXT = Kind[str]("text", lambda value: value if isinstance(value, str) else None)
TEXTS = Kind[list[str]]("a list of texts", _texts)


class Config:
    """One file's settings. It remembers which were asked for, so as to report the others."""

    def __init__(self, source: Source) -> None:
        self.name = source.path.name
        self._source = source
        self._root, self._skipped = evaluate(source)
        self._asked: set[str] = set()
        self._unknown: list[str] = []

    def value(self, name: str, kind: Kind[T], key: str) -> T | None:
        """None if it is not set, or cannot be worked out. `key` is the scenario's key for it."""
        self._asked.add(name)
        found = self.get(name)
        if found is None or found.value is None:
            return None
        if unknown := _unknown_in(found.value):
            self._unknown.append(
                f"{self.name}: line {unknown.line}: {name} cannot be worked out without running "
                f"the file. Supply it with --set {key}=..."
            )
            return None
        if (value := kind.read(found.value)) is None:
            raise self.error(name, f"must be {kind.description}")
        return value

    def is_unknown(self, name: str) -> bool:
        found = self.get(name)
        return bool(found and _unknown_in(found.value))

    def error(self, name: str, problem: str) -> BadInput:
        found = self.get(name)
        return self._source.error(found and found.line, f"{name} {problem}")

    def unused(self) -> list[str]:
        """The dotted names of the settings that nothing has asked for."""
        asked = self._asked | {name.rpartition(".")[0] for name in self._asked}
        return [name for name in _names(self._root) if name not in asked]

    def report(self, draft: Draft) -> None:
        draft.left_out += self._unknown
        draft.left_out += [f"{self.name}: skipped {each}." for each in self._skipped]

    def get(self, name: str) -> Assigned | None:
        """The setting with a dotted name. The name may lead on into a dictionary."""
        found = Assigned(self._root, 0)
        for key in name.split("."):
            match found.value:
                case Unknown():
                    break
                case Section(entries=entries) if key in entries:
                    found = entries[key]
                case Section(rest=Unknown() as rest):
                    found = Assigned(rest, rest.line)
                case dict() if key in found.value:
                    found = found._replace(value=found.value[key])
                case Section() | dict():
                    return None
                case _:
                    raise self._source.error(found.line, f"{name}: expected a dictionary")
        return found


class ConfigReader(Reader):
    setting: ClassVar[re.Pattern[str]]
    """Matches a line that only this kind of configuration has."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._configs: list[Config] = []

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return bool(cls.setting.search(source.head))


def _unknown_in(value: object) -> Unknown | None:
    items = value if isinstance(value, list | tuple) else [value]
    return next((each for each in items if isinstance(each, Unknown)), None)


def _names(root: Section) -> Iterator[str]:
    waiting, seen = [("", root)], {root}
    for prefix, section in waiting:
        for key, (value, _) in section.entries.items():
            if not isinstance(value, Section):
                yield prefix + key
            elif value not in seen:
                seen.add(value)
                waiting.append((f"{prefix[-200:]}{key}.", value))
