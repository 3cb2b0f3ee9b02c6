"""Loads a scenario: its file, those it extends, and the command line's changes."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from gridfleet.common.errors import BadInput
from gridfleet.common.settings import Settings
from gridfleet.scenario import files, tables
from gridfleet.scenario.changes import check_actions
from gridfleet.scenario.checks import check
from gridfleet.scenario.jdf import is_job_file
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.samples import settle_samples, with_absolute_paths
from gridfleet.scenario.schema import Scenario, scenario_model
from gridfleet.scenario.sites import settle_sites
from gridfleet.scenario.tables import BadKey, Table, errors_from
from gridfleet.scenario.unused import unused_keys
from gridfleet.scenario.workfiles import KIND_OF_SUFFIX, WorkFiles
from gridfleet.settings.samples import Samples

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


MAX_ENTRIES = 20_000
"""That the ranges of one list may stand for."""

S = TypeVar("S", bound=Settings)

_LISTS = ("sites", "datasets", "requests", "tasks", "jobs", "transfers", "faults")
_RANGE = re.compile(r"\{([0-9]{1,9})-([0-9]{1,9})\}")


class Loaded(NamedTuple):
    name: str
    scenario: Scenario
    notices: list[str]
    """What was assumed or ignored."""
    samples: tuple[Samples, ...] = ()


def load_scenario(
    source: Source,
    changes: Sequence[tuple[str, object]] = (),
    samples: Sequence[Samples] = (),
    plugins: tuple[Plugin, ...] = (),
) -> Loaded:
    """`changes` are pairs of a dotted key and its value, as `--set` gives them.

    `samples` are those of an earlier load, and stand in for their files, which need not be there.
    """
    work = WorkFiles()
    reader = _Reader(work, plugins)
    if isinstance(source, Mapping):
        name = origin = "scenario"
        table = reader.layer(source, origin, Path(), ())
    else:
        path = files.locate(str(source), Path())
        name, origin = path.stem, str(source)
        table = reader.file(path, ())
    with errors_from(origin), work.blaming_files():
        table = _name_entries(work.expand(table))
    for key, value in changes:
        with errors_from("--set"), work.blaming_files():
            table = tables.assign(scenario_model(plugins), table, key, value)
            validate(table, plugins)
            table = _name_entries(work.expand(table))
    with errors_from(origin), work.blaming_files():
        written = expand_series(work.fit(validate(table, plugins)))
        notices = work.notices
        scenario = settle_sites(written, notices, work.sites)
        check(scenario)
        check_actions(scenario)
        notices += unused_keys(written, work.supplied)
        scenario, samples = settle_samples(scenario, notices, samples)
    return Loaded(name, scenario, notices, samples)


class _Reader:
    def __init__(self, work: WorkFiles, plugins: tuple[Plugin, ...]) -> None:
        self._plugins = plugins
        self._form = scenario_model(plugins)
        self._work = work
        self._seen: set[Path] = set()

    def file(self, path: Path, chain: tuple[Path, ...]) -> Table:
        chain = (*chain, path.resolve())
        if chain[-1] in chain[:-1]:
            raise BadInput(f"{path}: extends: a cycle: {' -> '.join(p.name for p in chain)}")
        if chain[-1] in self._seen:
            return {}  # a second reading would repeat its work, and undo what overrode it
        self._seen.add(chain[-1])
        if len(self._seen) > MAX_FILES:
            raise BadInput(f"{path}: extends: more than the limit of {MAX_FILES} files")
        if kind := _kind_of_work(path):
            return self.layer({kind: [{"file": path.name}]}, path, path.parent, chain)
        text = files.read_text(path)
        try:
            written = tomllib.loads(text)
        except ValueError as error:
            raise BadInput(f"{path}: is not valid TOML: {error}{_hint(text, error)}") from None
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
        with errors_from(origin):
            if not isinstance(parents, list) or not all(isinstance(p, str | Path) for p in parents):
                raise BadKey("extends", "expected a name or a path in quotes, or a list of them")
            table = tables.respell(self._form, own)
            validate(table, self._plugins)
            table = with_absolute_paths(self._work.name(table, folder), folder)
        base: Table = {}
        for parent in parents:
            try:
                path = files.locate(str(parent), folder, unless=chain[-1] if chain else None)
            except BadInput as error:
                raise BadInput(f"{origin}: extends: {error}") from None
            base = tables.merge(self._form, base, self.file(path, chain))
        return tables.merge(self._form, base, table)


def _kind_of_work(path: Path) -> str | None:
    """The table that a request file or a job file belongs in. None for a scenario."""
    suffix = path.suffix.lower()
    if suffix in KIND_OF_SUFFIX or suffix == ".toml" or not path.is_file():
        return KIND_OF_SUFFIX.get(suffix)
    text = files.read_text(path)
    if re.match(r"\s*(?:\[\s*)?\{", text):  # no TOML begins so
        return "requests"
    return "jobs" if is_job_file(text) else None


def _hint(text: str, error: ValueError) -> str:
    if "\N{NO-BREAK SPACE}" in text:
        return "; the file has no-break spaces, which must be plain ones"
    if "Expected newline" in str(error) or "Invalid value" in str(error):
        return '; text and durations go in quotes, like "2h"'
    return ""


def validate(table: Table, plugins: tuple[Plugin, ...] = ()) -> Scenario:
    try:
        return Scenario.written(table, plugins)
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
