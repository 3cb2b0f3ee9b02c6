"""Users' own measurements: the samples of transfers and jobs, and how a run stores them."""

import json
import sqlite3
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from hashlib import blake2b
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from gridfleet.settings.grid import Site, host_of

F = TypeVar("F", str, int)


class Sampled(StrEnum):
    """The services that replay samples, named as their tables under `grid`."""

    FTS = auto()
    CONDOR = auto()


class Sample(NamedTuple, Generic[F]):
    duration: int
    failure: F | None
    """A transfer's error, or a job's exit code."""


@dataclass(frozen=True)
class Measured:
    """The samples of one link or site: its successes, then its failures, each shortest first.

    Sorted, so that the order of a file's rows does not matter, and one random number draws the
    same quantile from two files.
    """

    durations: "array[int]"
    failures: tuple[str | int, ...]

    @property
    def successes(self) -> int:
        return len(self.durations) - len(self.failures)

    @property
    def failure_share(self) -> float:
        return len(self.failures) / len(self.durations)


@dataclass(frozen=True)
class LeftOut:
    """The rows of a file that are no measurement, for one reason."""

    reason: str
    """Completes "rows that ..."."""
    rows: int
    failures: int
    """How many of those rows have an error."""
    first_row: int

    def __str__(self) -> str:
        failed = f", {self.failures:,} failed" if self.failures else ""
        return f"rows that {self.reason}: {self.rows:,} (the first is row {self.first_row}{failed})"


@dataclass(frozen=True)
class Samples:
    """What one file holds."""

    service: Sampled
    path: str
    columns: Mapping[str, str]
    places: Mapping[str, Measured]
    """By link or site, in lower case."""
    unit: int
    """Of the durations that are plain numbers."""
    left_out: tuple[LeftOut, ...]
    assumed: tuple[str, ...]
    """What the reader had to assume about the file."""

    @property
    def rows(self) -> int:
        return sum(len(each.durations) for each in self.places.values())

    def at(self, place: str) -> Measured | None:
        return self.places.get(place.lower())

    @cached_property
    def digest(self) -> str:
        """The same for every way of writing the same rows."""
        digest = blake2b(digest_size=16)
        for place, each in sorted(self.places.items()):
            digest.update(json.dumps([place, each.durations.tolist(), each.failures]).encode())
        return digest.hexdigest()


def store_samples(db: sqlite3.Connection, files: Iterable[Samples], sites: Iterable[Site]) -> None:
    """Write samples to a run's database, except those of sites that the run does not have."""
    known = {host_of(site.name).lower() for site in sites}
    first = 1
    db.execute("SAVEPOINT samples")
    for file in files:
        for place, each in file.places.items():
            if not known.issuperset(place.split("->")):
                continue
            good, bad = each.durations[: each.successes], each.durations[each.successes :]
            db.execute(
                "INSERT INTO sample_place VALUES (?, ?, ?, ?, ?)",
                (file.service, place, first, len(good), len(bad)),
            )
            db.execute(
                "INSERT INTO sample SELECT ? + key, value, NULL FROM json_each(?)",
                (first, json.dumps(good.tolist())),
            )
            db.executemany(
                "INSERT INTO sample VALUES (?, ?, ?)",
                zip(count(first + len(good)), bad, each.failures),
            )
            first += len(each.durations)
    db.execute("RELEASE samples")
