"""Loads a scenario: its file, those it extends, and the command line's changes."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from gridfleet.common.errors import BadInput
from gridfleet.daemons.scenario import Scenario
from gridfleet.scenario import files, tables
from gridfleet.scenario.checks import check
from gridfleet.scenario.sites import settle_sites
from gridfleet.scenario.tables import BadKey, Table

Source = str | Path | Mapping[str, Any]

MAX_FILES = 50
"""That one scenario may draw on through `extends`."""

_DEFAULT_NAMES = {
    "requests": "request",
    "tasks": "task",
    "jobs": "job",
    "transfers": "transfer",
    "faults": "fault",
}
_PLAIN_WORDS = {
    "missing": "is required",
    "model_type": "expected a table",
    "dict_type": "expected a table",
    "tuple_type": "expected a list",
    "string_type": "expected text in quotes",
}


class Loaded(NamedTuple):
    name: str
    scenario: Scenario
    notices: list[str]
    """What was assumed or ignored."""


def load_scenario(source: Source, changes: Sequence[tuple[str, object]] = ()) -> Loaded:
    """`changes` are pairs of a dotted key and its value, as `--set` gives them."""
    reader = _Reader()
    if isinstance(source, Mapping):
        name = origin = "scenario"
        table = reader.layer(source, origin, Path(), ())
    else:
        path = files.locate(str(source), Path())
        name, origin = path.stem, str(source)
        table = reader.file(path, ())
    table = _name_entries(table)
    for key, value in changes:
        with blaming("--set"):
            table = _name_entries(tables.assign(Scenario, table, key, value))
            _validate(table)
    with blaming(origin):
        scenario = settle_sites(_validate(_name_entries(table)), reader.notices)
        check(scenario)
    return Loaded(name, scenario, reader.notices)


@contextmanager
def blaming(origin: object) -> Iterator[None]:
    try:
        yield
    except BadKey as error:
        raise BadInput(f"{origin}: {error}") from None


class _Reader:
    def __init__(self) -> None:
        self.notices: list[str] = []
        self._files = 0

    def file(self, path: Path, chain: tuple[Path, ...]) -> Table:
        chain = (*chain, path.resolve())
        if chain[-1] in chain[:-1]:
            raise BadInput(f"{path}: extends: a cycle: {' -> '.join(p.name for p in chain)}")
        self._files += 1
        if self._files > MAX_FILES:
            raise BadInput(f"{path}: extends: more than the limit of {MAX_FILES} files")
        try:
            written = tomllib.loads(files.read_text(path))
        except ValueError as error:
            hint = (
                '; text and durations go in quotes, like "2h"'
                if "Expected newline" in str(error) or "Invalid value" in str(error)
                else ""
            )
            raise BadInput(f"{path}: is not valid TOML: {error}{hint}") from None
        except RecursionError:
            raise BadInput(f"{path}: is nested too deeply") from None
        return self.layer(written, path, path.parent, chain)

    def layer(
        self, written: Mapping[str, Any], origin: object, folder: Path, chain: tuple[Path, ...]
    ) -> Table:
        """One file's tables, on top of those of the files that it extends."""
        own = {key: value for key, value in written.items() if str(key).lower() != "extends"}
        parents: Any = next((written[key] for key in written.keys() - own.keys()), [])
        parents = [parents] if isinstance(parents, str | Path) else parents
        with blaming(origin):
            if not isinstance(parents, list) or not all(isinstance(p, str | Path) for p in parents):
                raise BadKey("extends", "expected a name or a path in quotes, or a list of them")
            table = tables.respell(Scenario, own)
            _validate(table)
        base: Table = {}
        for parent in parents:
            try:
                path = files.locate(str(parent), folder, unless=chain[-1] if chain else None)
            except BadInput as error:
                raise BadInput(f"{origin}: extends: {error}") from None
            base = tables.merge(Scenario, base, self.file(path, chain))
        return tables.merge(Scenario, base, table)


def _validate(table: Table) -> Scenario:
    try:
        return Scenario.model_validate(table)
    except ValidationError as failure:
        error = failure.errors(include_url=False)[0]
    path, at = "", table
    for step in error["loc"]:
        inside = _inside(at, step)
        path = tables.join(path, tables.label(inside, step) if isinstance(step, int) else step)
        at = inside
    problem = _PLAIN_WORDS.get(error["type"]) or error["msg"].removeprefix("Value error, ")
    if error["type"] not in ("value_error", "missing"):
        problem = f"{problem.replace('Input should be', 'must be')}, not {error['input']!r:.80}"
    raise BadKey(path.removesuffix(".[key]"), problem)


def _inside(value: Any, step: int | str) -> Any:
    try:
        return value[step]
    except (LookupError, TypeError):
        return None


def _name_entries(table: Table) -> Table:
    """An entry without a name is called after its kind: job, job-2, ..."""
    result = dict(table)
    for key, stem in _DEFAULT_NAMES.items():
        entries = table.get(key)
        if isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries):
            taken = {str(entry.get("name")) for entry in entries}
            names = (stem if n == 1 else f"{stem}-{n}" for n in range(1, 2 * len(entries) + 1))
            free = (name for name in names if name not in taken)
            result[key] = [e if "name" in e else {"name": next(free), **e} for e in entries]
    return result
