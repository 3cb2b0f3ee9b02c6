"""The `file` key of requests and jobs. The scenario's own keys override those from the file."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.formatting import counted
from gridfleet.core.splitting import unused_keys
from gridfleet.daemons.agent import Agent, AgentSettings
from gridfleet.scenario import files, tables
from gridfleet.scenario.files import Translation
from gridfleet.scenario.jdf import read_job
from gridfleet.scenario.reqmgr import translate
from gridfleet.scenario.reqmgr_json import MAX_BYTES, RequestFile
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import BadKey, Table, errors_from
from gridfleet.settings.grid import DISK
from gridfleet.settings.work import KINDS, ChainStep, Dataset, JobSpec, Processing, RequestSpec

KIND_OF_SUFFIX = {".json": "requests", ".jdf": "jobs", ".job": "jobs", ".ini": "jobs"}

P = TypeVar("P", bound=Processing)

_KINDS_WITH_FILES = ("requests", "jobs")
_MOST_LISTED = 40


@dataclass
class _Origin:
    """The file that an entry came from."""

    path: Path
    translation: Translation
    supplied: Table
    """The entry's keys that came from the file."""
    written: Table = field(default_factory=dict)
    """The entry's other keys."""

    def follow(self, entry: Table) -> None:
        """Record what `--set` has changed."""
        self.supplied = {k: v for k, v in self.supplied.items() if entry.get(k) == v}
        self.written = {k: v for k, v in entry.items() if k not in self.supplied}

    def reword(self, message: str, entry: str) -> str | None:
        """The message in the file's words, if it is about a key that the file gave the entry."""
        if not message.startswith((f"{entry}.", f"{entry}: ")):
            return None
        key, _, problem = message.removeprefix(entry).removeprefix(".").partition(": ")
        if not key and self.written.keys() <= {"name"}:
            key = "events" if "events" in self.supplied else "input_dataset"
        if key.partition(".")[0] not in self.supplied:
            return None
        while key and key not in self.translation.words:
            key = key.rpartition(".")[0]
        return f"{self.translation.words[key]}: {problem}" if key else None


class WorkFiles:
    """Call `find` on each scenario file, `expand` after each change, and `adapt` last."""

    def __init__(self, stand_ins: Iterable[Dataset] = ()) -> None:
        self._requests: dict[Path, RequestFile] = {}
        self._jobs: dict[Path, Translation] = {}
        self._origins: dict[tuple[str, str], _Origin] = {}
        self._stand_ins = {dataset.name: dataset for dataset in stand_ins}
        self._datasets: dict[str | None, Dataset] = {}
        self._assumed: defaultdict[Path, list[str]] = defaultdict(list)
        self._ignored: defaultdict[Path, list[str]] = defaultdict(list)
        self.sites: set[str] = set()
        """The undeclared sites that a file's notice already mentions."""

    def supply(self, path: Path, text: str) -> None:
        """Let these requests stand for the file at `path`, which is then never opened."""
        with errors_from(path):
            self._requests[path] = RequestFile(text, path.stem, translate)

    def find(self, table: Table, folder: Path) -> Table:
        """Find each file, and make an entry of each request that one holds."""
        kinds = (kind for kind in _KINDS_WITH_FILES if kind in table)
        return table | {kind: list(self._named(kind, table[kind], folder)) for kind in kinds}

    def expand(self, table: Table) -> Table:
        """Put each file's keys in place of `file`, and declare the datasets that are missing."""
        table = self.find(table, Path())
        datasets = {entry.get("name"): entry for entry in table.get("datasets", ())}
        declared = len(datasets)
        for kind in filter(table.__contains__, _KINDS_WITH_FILES):
            table[kind] = [self._expanded(kind, entry, datasets) for entry in table[kind]]
        if added := list(datasets.values())[declared:]:
            table["datasets"] = [*table.get("datasets", ()), *added]
        return table

    def supplied(self, address: str) -> Collection[str]:
        """The keys that a file gave the entry at an address such as `jobs.reco`."""
        kind, _, name = address.partition(".")
        origin = self._origins.get((kind, name))
        return origin.supplied.keys() if origin else ()

    def is_named(self, kind: str, name: str) -> bool:
        """Whether the file or the user chose this name."""
        translation = self._origins[kind, name].translation
        return translation.named or name != translation.name

    def adapt(self, scenario: Scenario) -> Scenario:
        """Deal with teams, sites, campaigns and queues that files name and the scenario lacks."""
        self._datasets = {dataset.name: dataset for dataset in scenario.datasets}
        return scenario.replace(
            requests=tuple(self._adapt_request(each, scenario) for each in scenario.requests),
            jobs=tuple(self._adapt_job(each, scenario) for each in scenario.jobs),
        )

    @contextmanager
    def errors_from(self, source: object) -> Iterator[None]:
        """Report a BadKey as from the file that supplied the key, if any, or else from `source`."""
        try:
            yield
        except BadKey as error:
            for (kind, name), origin in self._origins.items():
                if problem := origin.reword(str(error), f"{kind}.{name}"):
                    raise BadInput(f"{origin.path}: {problem}") from None
            raise BadInput(f"{source}: {error}") from None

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

    def _translations(self, kind: str, path: Path, name: str | None) -> list[Translation]:
        """The one that the name picks, or else all that the file holds."""
        known = self._jobs if kind == "jobs" else self._requests
        if path not in known and not path.is_file():
            raise BadKey(f"{kind}.file", f"{path}: no such file")
        with errors_from(path):
            if kind == "jobs":
                if path not in self._jobs:
                    self._jobs[path] = read_job(path)
                return [self._jobs[path]]
            if path not in self._requests:
                self._requests[path] = RequestFile(
                    files.read_text(path, MAX_BYTES), path.stem, translate
                )
            requests = self._requests[path]
            return requests.all() if name is None else [requests.pick(name.strip())]

    def _named(self, kind: str, entries: list[Table], folder: Path) -> Iterator[Table]:
        taken = {entry.get("name") for entry in entries}
        for entry in entries:
            if not entry.get("file"):
                yield entry
                continue
            path = folder / Path(entry["file"].strip()).expanduser()
            entry = entry | {"file": str(path)}
            found = self._translations(kind, path, entry.get("name"))
            if "name" in entry:
                yield entry
                continue
            for translation in found:
                name = translation.name
                if name in taken and (translation.named or len(found) > 1):
                    raise BadKey(f"{kind}.{name}", "two entries have this name; give one another")
                taken.add(free := next(files.free_names(name, taken)))
                yield {"name": free, **entry}

    def _expanded(self, kind: str, entry: Table, datasets: dict[Any, Table]) -> Table:
        name = entry.get("name", "").strip()
        if origin := self._origins.get((kind, name)):
            origin.follow(entry)
            entry = origin.written if entry.get("file") else entry
        if not entry.get("file"):
            return entry
        path, own = Path(entry["file"]), {k: v for k, v in entry.items() if k != "file"}
        (translation,) = self._translations(kind, path, name)
        keys = dict(translation.keys)
        if own.get("chain"):
            own["chain"] = tables.merge_entries(ChainStep, keys.get("chain", []), own["chain"])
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

    def _add_to_notice(self, kind: str, name: str) -> _Origin | None:
        """Add what the reader assumed and ignored to the notice of the entry's file, if any."""
        if origin := self._origins.get((kind, name)):
            assumed = origin.translation.assumed
            self._assumed[origin.path] += [why for key, why in assumed if key not in origin.written]
            self._ignored[origin.path] += origin.translation.ignored
        return origin

    def _adapt_request(self, spec: RequestSpec, scenario: Scenario) -> RequestSpec:
        if not (origin := self._add_to_notice("requests", spec.name)):
            return spec
        changes = _team(spec, origin, scenario, self._assumed[origin.path])
        changes |= self._input(spec, origin, scenario)
        with errors_from(origin.path):
            changes |= self._site_lists(origin, scenario)
        spec = spec.replace(**changes)
        return _without_unused_keys(spec, origin.translation, self._ignored[origin.path])

    def _adapt_job(self, spec: JobSpec, scenario: Scenario) -> JobSpec:
        origin = self._add_to_notice("jobs", spec.name)
        if not (origin and "queue" in origin.supplied and scenario.queues):
            return spec
        queues = {queue.name.lower(): queue.name for queue in scenario.queues}
        queue = queues.get(spec.queue.lower(), "default")
        if queue.lower() != spec.queue.lower():
            why = f"the default queue, as {spec.queue!r} is not declared"
            self._assumed[origin.path].append(why)
        return spec.replace(queue=queue)

    def _input(self, spec: RequestSpec, origin: _Origin, scenario: Scenario) -> Table:
        assumed, translation = self._assumed[origin.path], origin.translation
        changes: Table = {
            key: None
            for key, alternative in (("events", "input_dataset"), ("input_dataset", "events"))
            if key in origin.supplied and alternative in origin.written
        }
        dataset = self._datasets.get(changes.get("input_dataset", spec.input_dataset))
        masks = translation.masks
        if dataset and dataset == self._stand_ins.get(dataset.name):
            assumed.append(
                f"{dataset.name} is not declared, so it has {counted(dataset.files, 'file')} of "
                f"{counted(dataset.events_per_file, 'event')} and "
                f"{counted(dataset.lumis_per_file, 'lumi')} "
                f"({translation.sized_by})"
            )
            basis = translation.sized_by
            masks = [key for key in masks if key not in basis and "recorded" not in basis]
        if dataset and "runs" in origin.supplied:
            masks = [key if "Block" in key else f"{key} (except for its runs)" for key in masks]
        self._ignored[origin.path] += masks
        campaigns = {each.name for each in scenario.campaigns}
        if "campaign" in origin.supplied and spec.campaign not in campaigns:
            changes["campaign"] = None
            assumed.append(f"all input is awaited, as campaign {spec.campaign!r} is not declared")
        return changes

    def _site_lists(self, origin: _Origin, scenario: Scenario) -> Table:
        """Drop the sites that are not declared: a real request lists far more than a scenario."""
        known, disk = {site.name.lower() for site in scenario.sites}, DISK.lower()
        changes = {}
        for key in sorted({"site_whitelist", "site_blacklist"} & origin.supplied.keys()):
            listed = origin.supplied[key]
            if not known:
                self.sites.update(listed)
                self._assumed[origin.path].append("the sites that it lists have default capacity")
                continue
            absent = [s for s in listed if not {s.lower(), s.lower().removesuffix(disk)} & known]
            if key == "site_whitelist" and absent == listed:
                hint = suggest(listed[0], (site.name for site in scenario.sites))
                problem = f"none of its sites, such as {listed[0]!r}, is declared ({hint})"
                raise BadKey("SiteWhitelist", f"{problem}; override it with site_whitelist")
            changes[key] = tuple(site for site in listed if site not in absent)
            if absent:
                self._ignored[origin.path].append(f"undeclared sites ({' '.join(absent)})")
        return changes


def _without_unused_keys(
    spec: RequestSpec, translation: Translation, ignored: list[str]
) -> RequestSpec:
    """WMCore ignores the splitting keys that a task's algorithm does not use.

    The scenario may change the algorithm, so the file's reader cannot leave them out.
    """

    def without(step: P, given: Table, prefix: str, *, has_input: bool) -> P:
        unused = sorted(unused_keys(step, has_input=has_input) & given.keys())
        written = step.model_dump(mode="json", include=set(unused))
        dropped = {key for key in unused if written[key] == given[key]}
        words = (translation.words.get(prefix + key) for key in unused if key in dropped)
        ignored.extend(word.rpartition(".")[2] for word in words if word)
        kept = {key: value for key, value in step if key not in dropped}
        defaults = {key: getattr(Processing(), key) for key in dropped}
        return step.model_construct(step.model_fields_set - dropped, **kept, **defaults)

    spec = without(spec, translation.keys, "", has_input=bool(spec.input_dataset))
    steps = {step["name"]: step for step in translation.keys.get("chain", ())}
    chain = tuple(
        without(step, steps.get(step.name, {}), f"chain.{step.name}.", has_input=True)
        for step in spec.chain
    )
    return spec.replace(chain=chain) if chain else spec


def _team(spec: RequestSpec, origin: _Origin, scenario: Scenario, assumed: list[str]) -> Table:
    """A team that no agent serves is replaced, unless the scenario sets the agent's teams."""
    agent = scenario.table_of(Agent)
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
