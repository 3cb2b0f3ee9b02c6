"""What the reader of one kind of input provides."""

from abc import ABC, abstractmethod
from datetime import UTC, datetime, timedelta
from typing import ClassVar, NamedTuple

from gridfleet.common.units import NEVER
from gridfleet.importers.draft import Draft
from gridfleet.importers.source import Source

MAX_RECORDS = 5_000_000
"""Of one kind, in all inputs together."""

EPOCH = datetime.fromtimestamp(0, UTC)


def epoch_time(moment: datetime) -> int:
    return (moment - EPOCH) // timedelta(milliseconds=1)


class Options(NamedTuple):
    """What the user chose. None is an option that was not given."""

    begin: datetime | int | None = None
    """A date, or milliseconds from the start of the log."""
    length: int | None = None
    partition: int | None = None
    slots: int | None = None
    outages: str | None = None
    """Either "fit" or "replay"."""

    @property
    def begins_at_a_date(self) -> bool:
        return isinstance(self.begin, datetime)

    def period(self, log_start: int) -> tuple[int, int]:
        """The chosen period's start and its end, which is not part of it."""
        if isinstance(self.begin, datetime):
            first = epoch_time(self.begin)
        else:
            first = log_start + (self.begin or 0)
        return first, first + self.length if self.length else NEVER


class Reader(ABC):
    """One instance reads all the inputs of its kind, and then writes its part of the scenario."""

    kind: ClassVar[str]
    """As in "FTS completion messages"."""
    takes: ClassVar[tuple[str, ...]] = ()
    """The fields of `Options` that it follows."""
    preset: ClassVar[str | None] = None
    """The one that the scenario extends."""

    def __init__(self, options: Options) -> None:
        self.options = options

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
