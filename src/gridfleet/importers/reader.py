"""What the reader of one kind of input provides."""

from abc import ABC, abstractmethod
from typing import ClassVar

from gridfleet.importers.draft import Draft
from gridfleet.importers.source import Source

MAX_RECORDS = 5_000_000
"""Of one kind, in all inputs together."""


class Reader(ABC):
    """One instance reads all the inputs of its kind, and then writes its part of the scenario."""

    kind: ClassVar[str]
    """As in "FTS completion messages"."""

    @classmethod
    @abstractmethod
    def recognises(cls, source: Source) -> bool:
        """Decides by content, from `source.head` or `source.first_record`."""

    @abstractmethod
    def read(self, source: Source) -> str:
        """Returns what the file held, as in "1,200 jobs". Bad input raises `source.error`."""

    @property
    def start(self) -> int | None:
        """When the work that it has read begins, in milliseconds since 1970, if it has dates."""
        return None

    @abstractmethod
    def write(self, draft: Draft) -> None: ...
