"""The `file` key of requests and jobs: what a file says, under what the scenario says."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from gridfleet.common.errors import BadInput, suggest
from gridfleet.daemons.model.work import KINDS, JobSpec, RequestSpec, Step
from gridfleet.daemons.scenario import Scenario
from gridfleet.daemons.wmcore.agent import AgentSettings
from gridfleet.daemons.world.datasets import Dataset
from gridfleet.daemons.world.sites import DISK
from gridfleet.scenario import tables
from gridfleet.scenario.jdf import read_job
from gridfleet.scenario.reqmgr import read_requests, translate_requests
from gridfleet.scenario.tables import BadKey, Table, blaming
from gridfleet.scenario.translation import Translation

KIND_OF_SUFFIX = {".json": "requests", ".jdf": "jobs", ".job": "jobs", ".ini": "jobs"}

W = TypeVar("W", RequestSpec, JobSpec)

_READERS: dict[str, Callable[[Path], list[Translation]]] = {
    "requests": read_requests,
    "jobs": read_job,
}
_MOST_LISTED = 40


@dataclass
class _Origin:
    path: Path
    translation: Translation
    supplied: Table
    """The entry's keys that came from the file."""
    written: Table = field(default_factory=dict)
    """The entry's other keys."""

    def follow(self, entry: Table) -> None:
        """Take note of what `--set` has changed."""
        self.supplied = {k: v for k, v in self.supplied.items() if entry.get(k) == v}
        self.written = {k: v for k, v in entry.items() if k not in self.supplied}


class WorkFiles:
    """Use in this order: `name` on each layer, `expand` after each change, then `fit`."""

    def __init__(self, stand_ins: Iterable[Dataset] = ()) -> None:
        self._read: dict[tuple[str, Path], dict[str, Translation]] = {}
        self._origins: dict[tuple[str, str], _Origin] = {}
        self._stand_ins = {dataset.name: dataset for dataset in stand_ins}
        self._datasets: dict[str | None, Dataset] = {}
        self._assumed: defaultdict[Path, list[str]] = defaultdict(list)
        self._ignored: defaultdict[Path, list[str]] = defaultdict(list)
        self.sites: set[str] = set()
        """Those that a file's notice has said exist."""

    def supply(self, path: Path, text: str) -> None:
        """Let these requests stand for the file at `path`, which is then never opened."""
        with blaming(path):
            found = translate_requests(text, path.stem)
        self._read["requests", path] = _by_name(path, found)

    def name(self, table: Table, folder: Path) -> Table:
        """Find each file, and make an entry of each request that one holds."""
        return table | {
            kind: list(self._named(kind, table[kind], folder)) for kind in _READERS if kind in table
        }

    def expand(self, table: Table) -> Table:
        """Put each file's keys in place of `file`, and declare the datasets that are missing."""
        table = self.name(table, Path())
        datasets = {entry.get("name"): entry for entry in table.get("datasets", ())}
        declared = len(datasets)
        for kind in _READERS.keys() & table.keys():
            table[kind] = [self._expanded(kind, entry, datasets) for entry in table[kind]]
        if added := list(datasets.values())[declared:]:
            table["datasets"] = [*table.get("datasets", ()), *added]
        return table

    def is_named(self, kind: str, name: str) -> bool:
        """Whether a file or a person chose this name."""
        translation = self._origins[kind, name].translation
        return translation.named or name != translation.name

    def fit(self, scenario: Scenario) -> Scenario:
        """Settle what the files say about teams, sites, campaigns and queues that are not here."""
        self._datasets = {dataset.name: dataset for dataset in scenario.datasets}
        return scenario.replace(
            requests=tuple(self._fit("requests", each, scenario) for each in scenario.requests),
            jobs=tuple(self._fit("jobs", each, scenario) for each in scenario.jobs),
        )

    @property
    def notices(self) -> list[str]:
        """One for each file."""
        return [
            f"{path.name}:"
            + _listing("Assumed", assumed, "; ")
            + _listing("Ignored", self._ignored[path], ", ")
            for path, assumed in self._assumed.items()
            if assumed or self._ignored[path]
        ]

    def _translations(self, kind: str, path: Path) -> dict[str, Translation]:
        if (kind, path) not in self._read:
            if not path.is_file():
                raise BadKey(f"{kind}.file", f"{path}: no such file")
            with blaming(path):
                self._read[kind, path] = _by_name(path, _READERS[kind](path))
        return self._read[kind, path]

    def _named(self, kind: str, entries: list[Table], folder: Path) -> Iterator[Table]:
        taken = {entry.get("name") for entry in entries}
        for entry in entries:
            if not entry.get("file"):
                yield entry
                continue
            path = folder / Path(entry["file"].strip()).expanduser()
            found, entry = self._translations(kind, path), entry | {"file": str(path)}
            if "name" in entry:
                yield entry
                continue
            for name, translation in found.items():
                if name in taken and (translation.named or len(found) > 1):
                    raise BadKey(f"{kind}.{name}", "two entries have this name; give one another")
                names = (name if n == 1 else f"{name}-{n}" for n in count(1))
                taken.add(free := next(each for each in names if each not in taken))
                yield {"name": free, **entry}

    def _expanded(self, kind: str, entry: Table, datasets: dict[Any, Table]) -> Table:
        name = entry.get("name", "").strip()
        if origin := self._origins.get((kind, name)):
            origin.follow(entry)
            entry = origin.written if entry.get("file") else entry
        if not entry.get("file"):
            return entry
        path, own = Path(entry["file"]), {k: v for k, v in entry.items() if k != "file"}
        found = self._translations(kind, path)
        if len(found) > 1 and name not in found:
            problem = f"{path.name} holds several requests, and a name picks one"
            raise BadKey(f"{kind}.{name}", f"{problem}; {suggest(name, found)}")
        translation = found.get(name) or next(iter(found.values()))
        keys = dict(translation.keys)
        if own.get("chain"):
            own["chain"] = tables.merge_entries(Step, keys.get("chain", []), own["chain"])
        if translation.dataset and not own.keys() & {"events", "input_dataset"}:
            keys["input_dataset"] = self._declare(translation.dataset, name, datasets)
        supplied = {key: value for key, value in keys.items() if key not in own}
        self._origins[kind, name] = _Origin(path, translation, supplied, own)
        return tables.merge(KINDS[kind], keys, own)

    def _declare(self, dataset: Dataset, request: str, datasets: dict[Any, Table]) -> str:
        """Requests that select different parts of one undeclared dataset each get their own."""
        if self._stand_ins.get(dataset.name, dataset) != dataset:
            dataset = dataset.replace(name=f"{dataset.name} for {request}")
        if dataset.name not in datasets:
            datasets[dataset.name] = dataset.model_dump(mode="json")
            self._stand_ins[dataset.name] = dataset
        return dataset.name

    def _fit(self, kind: str, spec: W, scenario: Scenario) -> W:
        if not (origin := self._origins.get((kind, spec.name))):
            return spec
        assumed, ignored = self._assumed[origin.path], self._ignored[origin.path]
        translation = origin.translation
        assumed += [text for key, text in translation.assumed if key not in origin.written]
        ignored += translation.ignored
        changes: Table = {}
        if isinstance(spec, RequestSpec):
            changes |= _team(spec, origin, scenario, assumed)
            changes |= self._input(spec, origin, scenario)
            with blaming(origin.path):
                changes |= self._site_lists(origin, scenario)
        elif "queue" in origin.supplied and scenario.queues:
            queues = {queue.name.lower(): queue.name for queue in scenario.queues}
            changes["queue"] = queues.get(spec.queue.lower(), "default")
            if changes["queue"].lower() != spec.queue.lower():
                assumed.append(f"the default queue, as {spec.queue!r} is not declared")
        return spec.replace(**changes)

    def _input(self, spec: RequestSpec, origin: _Origin, scenario: Scenario) -> Table:
        assumed, translation = self._assumed[origin.path], origin.translation
        changes: Table = {
            key: None
            for key, rival in (("events", "input_dataset"), ("input_dataset", "events"))
            if key in origin.supplied and rival in origin.written
        }
        dataset = self._datasets.get(changes.get("input_dataset", spec.input_dataset))
        if dataset and dataset == self._stand_ins.get(dataset.name):
            assumed.append(
                f"{dataset.name} is not declared, so it has {dataset.files:,} files of "
                f"{dataset.events_per_file:,} events and {dataset.lumis_per_file:,} lumis "
                f"({translation.sized_by})"
            )
            used = translation.sized_by
            self._ignored[origin.path] += [
                key for key in translation.masks if key not in used and "recorded" not in used
            ]
        else:
            self._ignored[origin.path] += translation.masks
        campaigns = {each.name for each in scenario.campaigns}
        if "campaign" in origin.supplied and spec.campaign not in campaigns:
            changes["campaign"] = None
            assumed.append(f"all input is awaited, as campaign {spec.campaign!r} is not declared")
        return changes

    def _site_lists(self, origin: _Origin, scenario: Scenario) -> Table:
        """A real request lists far more sites than a scenario has."""
        known = {site.name.lower() for site in scenario.sites}
        changes = {}
        for key in sorted({"site_whitelist", "site_blacklist"} & origin.supplied.keys()):
            listed = origin.supplied[key]
            if not known:
                self.sites.update(listed)
                self._assumed[origin.path].append("the sites that it lists have default capacity")
                continue
            absent = [s for s in listed if s.lower().removesuffix(DISK.lower()) not in known]
            absent = [site for site in absent if site.lower() not in known]
            if key == "site_whitelist" and absent == listed:
                hint = suggest(listed[0], (site.name for site in scenario.sites))
                problem = f"none of its sites, such as {listed[0]!r}, is declared ({hint})"
                raise BadKey("SiteWhitelist", f"{problem}; override it with site_whitelist")
            changes[key] = tuple(site for site in listed if site not in absent)
            if absent:
                self._ignored[origin.path].append(f"undeclared sites ({' '.join(absent)})")
        return changes


def _by_name(path: Path, found: list[Translation]) -> dict[str, Translation]:
    by_name = {each.name: each for each in found}
    if len(by_name) < len(found):
        twice = next(each.name for each in found if by_name[each.name] is not each)
        raise BadInput(f"{path}: RequestName: two requests are called {twice!r}")
    return by_name


def _team(spec: RequestSpec, origin: _Origin, scenario: Scenario, assumed: list[str]) -> Table:
    """A file's team is taken at its word only where the scenario has chosen the agent's teams."""
    agent = scenario.settings_of("agent")
    assert isinstance(agent, AgentSettings)
    given = "team" in origin.supplied
    if "team" in origin.written or (given and spec.team in agent.teams):
        return {}
    if not agent.teams or (given and agent.teams != AgentSettings().teams):
        assumed.append(f"it waits in acquired, as no agent pulls for team {spec.team!r}")
        return {}
    why = f"no agent pulls for {spec.team!r}" if given else "Team is a placeholder or left out"
    assumed.append(f"team {agent.teams[0]}, as {why}")
    return {"team": agent.teams[0]}


def _listing(heading: str, items: list[str], separator: str) -> str:
    distinct = list(dict.fromkeys(items))
    if len(distinct) > 2 * _MOST_LISTED:
        distinct[_MOST_LISTED:] = [f"and {len(distinct) - _MOST_LISTED:,} more"]
    text = separator.join(distinct)
    return f" {heading}: {''.join(c if c.isprintable() else '?' for c in text)}." if text else ""
