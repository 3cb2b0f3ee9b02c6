"""Loads a scenario. `load_scenario` is the whole path from users' files to validated settings."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import listed
from gridfleet.common.settings import Settings
from gridfleet.common.units import spell_duration
from gridfleet.scenario import files, tables
from gridfleet.scenario.calendars import load_calendars, with_absolute_calendars
from gridfleet.scenario.changes import check_actions
from gridfleet.scenario.checks import check
from gridfleet.scenario.jdf import is_job_file
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.samples import load_samples, with_absolute_paths
from gridfleet.scenario.schema import Scenario, scenario_model
from gridfleet.scenario.sites import resolve_sites
from gridfleet.scenario.tables import BadKey, Table, errors_from
from gridfleet.scenario.traces import load_traces, with_absolute_traces
from gridfleet.scenario.unused import idle_faults, unused_keys
from gridfleet.scenario.workfiles import KIND_OF_SUFFIX, WorkFiles
from gridfleet.settings.samples import Samples
from gridfleet.settings.traces import Trace

Source = str | Path | Mapping[str, Any]

MAX_FILES = 50
"""The most files that one scenario may include through `extends`."""

_DEFAULT_NAMES = {
    "requests": "request",
    "tasks": "task",
    "jobs": "job",
    "transfers": "transfer",
    "faults": "fault",
}

MAX_ENTRIES = 20_000
"""The most entries that ranges in names may add to one list."""

S = TypeVar("S", bound=Settings)

_LISTS_WITH_RANGES = ("sites", "datasets", "requests", "tasks", "jobs", "transfers", "faults")
_RANGE = re.compile(r"\{([0-9]{1,9})-([0-9]{1,9})\}")


class Loaded(NamedTuple):
    name: str
    scenario: Scenario
    notices: list[str]
    """What was assumed or ignored."""
    samples: tuple[Samples, ...] = ()
    traces: tuple[Trace, ...] = ()


def load_scenario(
    source: Source,
    changes: Sequence[tuple[str, object]] = (),
    samples: Sequence[Samples] = (),
    plugins: tuple[Plugin, ...] = (),
    traces: Sequence[Trace] = (),
    stop: int | None = None,
) -> Loaded:
    """`changes` are pairs of a dotted key and its value, as `--set` gives them.

    `samples` and `traces` from an earlier load stand for their files, which need not exist.
    `stop` is when the caller will stop the run. It replaces `until`, unless `until` is later: a
    stream may last to `until`, and a run that is stopped early must still have all its work.
    """
    # 1. Read the scenario's tables, on top of those of the files that it extends.
    work = WorkFiles()
    reader = _ScenarioReader(work, plugins)
    if isinstance(source, Mapping):
        name = origin = "scenario"
    else:
        origin, source = str(source), files.locate(str(source), Path())
        name = source.stem
    if policies := [value for key, value in changes if _is_extends(key)]:
        table, kept = reader.with_policy(source, policies[-1])
        changes = [(key, value) for key, value in changes if not _is_extends(key)]
    else:
        table, kept = reader.scenario(source), []

    # 2. Replace each `file` key by what that request or job file says.
    with work.errors_from(origin):
        table = _with_default_names(work.expand(table))

    # 3. Apply the changes. Each is validated at once, so that its error is reported as its own.
    for key, value in changes:
        with work.errors_from("--set"):
            table = tables.assign(scenario_model(plugins), table, key, value)
            validate(table, plugins)
            table = _with_default_names(work.expand(table))

    with work.errors_from(origin):
        if stop is not None and stop >= (validate(table, plugins).until or 0):
            table = table | {"until": spell_duration(stop)}

        # 4. Turn the tables into typed settings, and fill in what they leave implicit.
        written = _expand_ranges(work.adapt(validate(table, plugins)))
        notices = work.notices
        if kept := [key for key in kept if key not in dict(changes)]:
            notices.append(
                f"the policy that `extends` names leaves the scenario's own {listed(kept, 8)}"
            )
        scenario, traces = load_traces(written, notices, traces)
        scenario = resolve_sites(scenario, notices, work.sites)

        # 5. Check the keys against each other.
        check(scenario)
        check_actions(scenario)
        notices += unused_keys(written, work.supplied)

        # 6. Read the measurements that it names.
        scenario = load_calendars(scenario, notices)
        notices += idle_faults(scenario)
        scenario, samples = load_samples(scenario, notices, samples)
    return Loaded(name, scenario, notices, samples, traces)


class _ScenarioReader:
    """Follows `extends`. A `chain` is the files that led to the current one."""

    def __init__(
        self, work: WorkFiles, plugins: tuple[Plugin, ...], passed_over: Iterable[Path] = ()
    ) -> None:
        self._plugins = plugins
        self._model = scenario_model(plugins)
        self._work = work
        self._seen = set(passed_over)

    def scenario(self, source: Path | Mapping[str, Any]) -> Table:
        if isinstance(source, Path):
            return self.file(source, ())
        return self.layer(source, "scenario", Path(), ())

    def with_policy(
        self, source: Path | Mapping[str, Any], names: object
    ) -> tuple[Table, list[str]]:
        """For `--set extends=`: the named files on top of the scenario, which they override.

        It also returns the scenario's keys of retries and daemons that they leave in force.
        """
        table = self.scenario(source)
        presets = set(filter(files.is_preset, self._seen))
        self._seen -= presets
        included = self._seen - {source.resolve() if isinstance(source, Path) else None}
        policy = self.layer({"extends": names}, "--set", Path(), ())
        for name in names if isinstance(names, list) else [names]:
            if files.locate(str(name), Path()).resolve() in included:
                raise BadInput(
                    f"--set: extends: the scenario already extends {name}, whose keys would stay "
                    "under every other policy; take it out of the scenario's `extends`"
                )
        if presets and any(map(files.is_preset, self._seen)):  # one real system replaces another
            table = _ScenarioReader(self._work, self._plugins, presets).scenario(source)
        table = tables.merge(self._model, table, policy)
        replaced = set(_policy_keys(policy))
        return table, [key for key in _policy_keys(table) if policy and key not in replaced]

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
            raise BadInput(f"{path}: is not valid TOML: {error}{_toml_hint(text, error)}") from None
        except RecursionError:
            raise BadInput(f"{path}: is nested too deeply") from None
        return self.layer(written, path, path.parent, chain)

    def layer(
        self, written: Mapping[str, Any], origin: object, folder: Path, chain: tuple[Path, ...]
    ) -> Table:
        """One file's tables, on top of those of the files that it extends."""
        own = {key: value for key, value in written.items() if not _is_extends(key)}
        parents: Any = next((written[key] for key in written.keys() - own.keys()), [])
        parents = [parents] if isinstance(parents, str | Path) else parents
        with errors_from(origin):
            if not isinstance(parents, list) or not all(isinstance(p, str | Path) for p in parents):
                raise BadKey("extends", "expected a name or a path in quotes, or a list of them")
            table = tables.respell(self._model, own)
            validate(table, self._plugins)
            table = with_absolute_paths(self._work.find(table, folder), folder)
            table = with_absolute_calendars(table, folder)
            table = with_absolute_traces(table, folder)
        base: Table = {}
        for parent in parents:
            try:
                path = files.locate(str(parent), folder, unless=chain[-1] if chain else None)
            except BadInput as error:
                raise BadInput(f"{origin}: extends: {error}") from None
            base = tables.merge(self._model, base, self.file(path, chain))
        return tables.merge(self._model, base, table)


def _is_extends(key: object) -> bool:
    return str(key).strip().lower() == "extends"


def _policy_keys(table: Table) -> Iterator[str]:
    for section in ("retry", "daemons"):
        for name, keys in table.get(section, {}).items():
            yield from (f"{section}.{name}.{key}" for key in keys)


def _kind_of_work(path: Path) -> str | None:
    """The table that a request file or a job file belongs in. None for a scenario."""
    suffix = path.suffix.lower()
    if suffix in KIND_OF_SUFFIX or suffix == ".toml" or not path.is_file():
        return KIND_OF_SUFFIX.get(suffix)
    text = files.read_text(path)
    if re.match(r"\s*(?:\[\s*)?\{", text):  # no TOML begins so
        return "requests"
    return "jobs" if is_job_file(text) else None


def _toml_hint(text: str, error: ValueError) -> str:
    if "\N{NO-BREAK SPACE}" in text:
        return "; the file has no-break spaces, which must be plain ones"
    if "Cannot declare" in str(error):
        return "; put all the keys of a table under one heading"
    if "Expected newline" in str(error) or "Invalid value" in str(error):
        return '; text and durations go in quotes, like "2h"'
    return ""


def validate(table: Table, plugins: tuple[Plugin, ...] = ()) -> Scenario:
    """The tables as typed settings. An error names its key as `--set` would."""
    try:
        return Scenario.written(table, plugins)
    except ValidationError as failure:
        error = failure.errors(include_url=False)[0]
    path, at = "", table
    for step in error["loc"]:
        inside = _inside(at, step)
        path = tables.join(path, tables.label(inside, step) if isinstance(step, int) else step)
        at = inside
    raise BadKey(path.removesuffix(".[key]"), tables.problem_of(error))


def _inside(value: Any, step: int | str) -> Any:
    """The written value at one step of an error's path, if there is one."""
    with suppress(LookupError, TypeError):
        return value[step]


def _with_default_names(table: Table) -> Table:
    """An entry without a name is named after its kind: job, job-2, ..."""
    result = dict(table)
    for key, stem in _DEFAULT_NAMES.items():
        entries = table.get(key)
        if isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries):
            taken = {str(entry.get("name")) for entry in entries}
            free = files.free_names(stem, taken)
            result[key] = [e if "name" in e else {"name": next(free), **e} for e in entries]
    return result


def _expand_ranges(scenario: Scenario) -> Scenario:
    """An entry with `name = "T2_Site{1-100}"` becomes a hundred entries."""
    lists = {}
    for key in _LISTS_WITH_RANGES:
        entries: list[Settings] = []
        for entry in getattr(scenario, key):
            entries += _entries_of(entry, f"{key}.{entry.name}")
            if len(entries) > len(getattr(scenario, key)) + MAX_ENTRIES:
                raise BadKey(key, f"its ranges pass the limit of {MAX_ENTRIES:,} entries")
        lists[key] = tuple(entries)
    return scenario.replace(**lists)


def _entries_of(entry: S, where: str) -> Iterator[S]:
    """A range in a list becomes all of its names. Any other gives one name to each new entry."""
    one_each, in_lists = {}, {}
    for key, value in entry:
        at = f"{where}.{key}"
        if isinstance(value, str) and _RANGE.search(value):
            one_each[key] = _expand_range(value, at)
        elif isinstance(value, tuple) and any(_RANGE.search(v) for v in value if type(v) is str):
            in_lists[key] = tuple(name for text in value for name in _expand_range(text, at))
    if one_each and "name" not in one_each:
        raise BadKey(
            f"{where}.{next(iter(one_each))}", "has a range, so the entry's name needs one"
        )
    for number in range(len(one_each.get("name", [where]))):
        own = {key: names[number % len(names)] for key, names in one_each.items()}
        yield entry.replace(**own, **in_lists) if own or in_lists else entry


def _expand_range(text: str, where: str) -> list[str]:
    """Numbers are as wide as the first is written: {01-10} gives 01 to 10."""
    match _RANGE.split(text):
        case [plain]:
            return [plain]
        case [before, first, last, after] if 0 <= int(last) - int(first) < MAX_ENTRIES:
            return [f"{before}{n:0{len(first)}}{after}" for n in range(int(first), int(last) + 1)]
    raise BadKey(where, f"{text!r} may have one range, rising, of up to {MAX_ENTRIES:,} numbers")
