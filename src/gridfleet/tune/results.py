"""A tuning's results file: a sweep's tables, with the answer so far in place of a sweep's plan."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from gridfleet.common.errors import BadInput
from gridfleet.sweep.plan import Setting
from gridfleet.sweep.results import StoredRuns, connected, is_sweep
from gridfleet.tune.answer import Answer


def is_tuning(path: Path) -> bool:
    if not is_sweep(path):
        return False
    with opened(path) as results:
        return results.has_answer


def read(path: Path) -> Answer:
    """The tuning that was last asked of this file, as far as it has come."""
    with opened(path) as results:
        return results.answer


@contextmanager
def opened(path: Path, *, write: bool = False) -> Iterator["TuneResults"]:
    with connected(path, write=write) as db:
        yield TuneResults(db, path)


class TuneResults(StoredRuns):
    COMMAND = "tune"

    @property
    def has_answer(self) -> bool:
        return bool(self._db.execute("SELECT 1 FROM meta WHERE name = 'tune'").fetchone())

    @property
    def answer(self) -> Answer:
        try:
            return _json().validate_json(self._meta("tune"))
        except ValidationError:
            raise BadInput(f"{self.path}: its tuning cannot be read; name another file") from None

    def begin(
        self, answer: Answer, fingerprints: Sequence[tuple[Setting, str]], *, afresh: bool
    ) -> None:
        self._begin(fingerprints, {"tune": _json().dump_json(answer).decode()}, afresh=afresh)

    def add_setting(self, setting: Setting, fingerprint: str) -> None:
        with self._db:
            self._set_fingerprints([(setting, fingerprint)])

    def save(self, answer: Answer) -> None:
        with self._db:
            self._set_meta({"tune": _json().dump_json(answer).decode()})

    def _arguments(self) -> Sequence[str]:
        plan = self.answer.plan
        return shlex.split(plan.command({}, plan.seed))[2:-2]


@cache
def _json() -> TypeAdapter[Answer]:
    return TypeAdapter(Answer)
