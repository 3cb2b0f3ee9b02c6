"""Translates ReqMgr2 requests into the keys of `[[requests]]`."""

import re
from collections import defaultdict
from collections.abc import Callable
from enum import StrEnum
from fractions import Fraction

from gridfleet.common.formatting import counted
from gridfleet.common.units import SECOND, spell_duration, spell_size
from gridfleet.core.plans import RERECO_TASK, looks_generated
from gridfleet.core.splitting import TARGET_JOB_LENGTH
from gridfleet.scenario.files import Translation
from gridfleet.scenario.reqmgr_json import Fields
from gridfleet.scenario.tables import Table, join
from gridfleet.settings.work import MAX_FILES_PER_JOB, Algorithm, Dataset

MAX_TASKS = 100

MAX_INPUT_FILES = 5_000_000

_LISTS = ("RunWhitelist", "RunBlacklist", "BlockWhitelist", "BlockBlacklist")


class RequestType(StrEnum):
    TASK_CHAIN = "TaskChain"
    STEP_CHAIN = "StepChain"
    RERECO = "ReReco"
    DQM_HARVEST = "DQMHarvest"
    STORE_RESULTS = "StoreResults"
    RESUBMISSION = "Resubmission"


ONLY_TASK = {
    RequestType.RERECO: RERECO_TASK,
    RequestType.DQM_HARVEST: "EndOfRunDQMHarvest",
    RequestType.STORE_RESULTS: "StoreResults",
}
_RETIRED_TYPES = ("MonteCarlo", "MonteCarloFromGEN", "ReDigi")
WORDS = {
    "name": "RequestName",
    "priority": "RequestPriority",
    "team": "Team",
    "site_whitelist": "SiteWhitelist",
    "site_blacklist": "SiteBlacklist",
    "user": "Requestor",
    "campaign": "Campaign",
    "events": "RequestNumEvents",
    "input_dataset": "InputDataset",
    "resubmits": "OriginalRequestName",
    "initial_task": "InitialTaskPath",
    "costs": "TimePerEvent or Multicore",
    "costs.cores": "Multicore",
    "costs.time_per_event": "TimePerEvent",
}
"""ReqMgr2's word for each scenario key."""
_SPLITTING_WORDS = {
    "splitting": "SplittingAlgo",
    "events_per_job": "EventsPerJob",
    "events_per_lumi": "EventsPerLumi",
    "lumis_per_job": "LumisPerJob",
    "files_per_job": "FilesPerJob",
}
_BOOKKEEPING = re.compile(
    r"""_id|_rev|AcquisitionEra|Processing(String|Version)|PrimaryDataset|PrepID|Comments|Campaign
    |CMSSWVersion|ScramArch|GlobalTag\w*|Scenario|Seeding|First(Event|Lumi)|\w*ConfigCache\w*
    |Couch\w*|Dashboard\w*|ACDC\w*|\w*Url|\w*LFNBases?|Override|\w*Group|VoRole|Requestor\w*
    |Request(Date|Workflow)|\w*Transition|InitialPriority|ValidStatus|OutputDatasets
    |\w*ParentageMap|Total\w*|InputFromOutputModule|InputStep|StepName|Collection\w*""",
    re.VERBOSE | re.IGNORECASE,
)
"""Names, software and addresses. They decide nothing about when or where work runs."""


def _type(top: Fields) -> RequestType:
    choices = ", ".join(RequestType)
    for retired in _RETIRED_TYPES:
        if (top.text("RequestType") or "").lower() == retired.lower():
            problem = f"WMCore has retired {retired}, and gridfleet reads only {choices}"
            raise top.refuse("RequestType", problem)
    if not (word := top.word("RequestType", RequestType)):
        raise top.refuse("RequestType", f"is missing; choose from {choices}")
    return RequestType(word)


def translate(top: Fields, out: Translation) -> None:
    """Fill in `out` from a request's keys."""
    kind = _type(top)
    out.words = {key: join(top.path, word) for key, word in WORDS.items()}
    _assignment(top, out)
    if kind is RequestType.RESUBMISSION:
        _resubmission(top, out)
    else:
        first = _tasks(top, kind, out)
        _input(top, first, kind, out)
    if (status := top.text("RequestStatus")) and status.lower() != "new":
        out.assumed.append(("state", f"it starts as new, not as the recorded {status}"))
    unread = sorted(set(top.unread()))
    out.ignored += [key for key in unread if not _BOOKKEEPING.fullmatch(key)]
    if any(map(_BOOKKEEPING.fullmatch, unread)):
        out.ignored.append("bookkeeping keys")
    out.keys = _without_nones(out.keys)


def _without_nones(keys: Table) -> Table:
    return {key: value for key, value in keys.items() if value is not None}


def _assignment(top: Fields, out: Translation) -> None:
    out.keys |= {
        "priority": top.integer("RequestPriority", 0, 999_999),
        "team": top.text("Team") or next(iter(top.items("Teams")), None),
        "site_whitelist": top.items("SiteWhitelist") or None,
        "site_blacklist": top.items("SiteBlacklist") or None,
        "trust_sitelists": top.flag("TrustSitelists"),
        "user": top.text("Requestor"),
    }
    if out.keys["priority"] is None:
        out.assumed.append(("priority", "priority 8000"))
    if not out.keys["site_whitelist"]:
        why = "a placeholder" if top.is_placeholder("SiteWhitelist") else "empty"
        again = top.word("RequestType", RequestType) == RequestType.RESUBMISSION
        sites = "its original's sites" if again and not out.keys["site_blacklist"] else "any site"
        out.assumed.append(("site_whitelist", f"{sites}, as SiteWhitelist is {why}"))


def _resubmission(top: Fields, out: Translation) -> None:
    root, *path = (top.text("InitialTaskPath", 10_000) or "").strip("/").split("/")
    if not (original := top.text("OriginalRequestName") or root):
        raise top.refuse("OriginalRequestName", "a Resubmission needs the name of its original")
    in_rereco = len(path) > 1 and path[0] == RERECO_TASK
    if in_rereco or (len(path) > 1 and looks_generated(path[-1])):
        text = f"it reruns the last of its original's own tasks in {'/'.join(path)}"
        out.assumed.append(("initial_task", f"{text}, as merges and the like are not modelled"))
    # Only the original can tell which of the names that look generated are its own tasks.
    start = max((i for i, task in enumerate(path) if not looks_generated(task)), default=0)
    task = "/".join(path if in_rereco else path[start:])
    out.keys |= {"resubmits": original, "initial_task": task or None}
    costs: defaultdict[str | None, Table] = defaultdict(dict)
    for name, fields, key in _by_task(top, "TimePerEvent"):
        if seconds := fields.number(key):
            costs[name]["time_per_event"] = spell_duration(_milliseconds(seconds))
    for name, fields, key in _by_task(top, "Multicore"):
        if cores := fields.integer(key, most=4096):
            costs[name]["cores"] = cores
    out.keys["costs"] = [
        _without_nones({"task": name} | cost) for name, cost in costs.items()
    ] or None


def _by_task(top: Fields, key: str) -> list[tuple[str | None, Fields, str]]:
    """Where the key's values are: one for all tasks, or those of a map by task name."""
    if not isinstance(by_task := top.get(key), dict):
        return [(None, top, key)]
    named = Fields(by_task.items(), join(top.path, key))
    return [(name.strip(), named, name.strip()) for name in by_task]


def _milliseconds(seconds: Fraction) -> int:
    return max(1, round(seconds * SECOND))


def _tasks(top: Fields, kind: RequestType, out: Translation) -> Fields:
    """Returns the table that says what the first task reads."""
    if kind in ONLY_TASK:
        out.keys |= {"task": ONLY_TASK[kind], **_processing(top, top, ONLY_TASK[kind], out)}
        if out.keys.pop("events_per_lumi", None):  # WMCore rounds only the jobs of chains
            out.ignored.append("EventsPerLumi")
        return top
    part = kind.removesuffix("Chain")
    if not (length := top.integer(kind, 1, MAX_TASKS)):
        raise top.refuse(kind, f"is missing; it counts {part}1, {part}2, ...")
    if f"{part}{length + 1}" in top:
        raise top.refuse(kind, f"is {length}, but there is a {part}{length + 1}")
    tasks: dict[str, Fields] = {}
    for number in range(1, length + 1):
        task = top.table(f"{part}{number}")
        if (name := task.text(f"{part}Name") or f"{part}{number}") in tasks:
            raise task.refuse(f"{part}Name", f"{name!r} is taken by an earlier {part.lower()}")
        tasks[name] = task
    (name, first), *later = tasks.items()
    out.keys["task"] = name
    if kind is RequestType.STEP_CHAIN:
        out.keys |= _step_chain(top, tasks, out)
        return first
    out.keys |= _processing(top, first, name, out)
    chain, earlier = [], [name]
    for name, task in later:
        if not (parent := task.word("InputTask", earlier)):
            raise task.refuse("InputTask", f"is missing; choose from {', '.join(earlier)}")
        chain.append({"name": name, "input": parent, **_processing(top, task, name, out)})
        earlier.append(name)
    out.keys["chain"] = chain or None
    return first


def _source(key: str, top: Fields, task: Fields, name: str) -> tuple[Fields, str]:
    """Where a task's value is: in a map by task name, in the task, or else at the top."""
    own = task.get(key) is not None
    if not isinstance(by_task := top.get(key), dict):
        return task if own else top, key
    named = Fields(by_task.items(), join(top.path, key))
    return (task, key) if own and task is not top and name not in named else (named, name)


def _processing(top: Fields, task: Fields, name: str, out: Translation) -> Table:
    def number(key: str) -> Fraction | None:
        return Fields.number(*_source(key, top, task, name))

    keys = _splitting(top, task, name, out) | {"keep_output": task.flag("KeepOutput")}
    return _without_nones(
        keys | _costs(number("TimePerEvent"), number("SizePerEvent"), keys, name, out)
    )


def _step_chain(top: Fields, steps: dict[str, Fields], out: Translation) -> Table:
    """A StepChain is split by its first step, and its costs are those of all steps together."""

    def total(key: str) -> Fraction | None:
        if not isinstance(top.get(key), dict):
            return top.number(key)
        parts = (Fields.number(*_source(key, top, step, name)) for name, step in steps.items())
        return sum(filter(None, parts), Fraction()) or None

    name, first = next(iter(steps.items()))
    keys = _splitting(top, first, name, out)
    keys["cores"] = max(_cores(top, step, name) or 1 for name, step in steps.items())
    keys["keep_output"] = {step.flag("KeepOutput") for step in steps.values()} != {False}
    return keys | _costs(total("TimePerEvent"), total("SizePerEvent"), keys, name, out)


def _cores(top: Fields, task: Fields, name: str) -> int | None:
    return Fields.integer(*_source("Multicore", top, task, name), most=4096)


def _splitting(top: Fields, task: Fields, name: str, out: Translation) -> Table:
    keys: Table = {}
    prefix = "" if name == out.keys.get("task", name) else f"chain.{name}."
    for key, word in _SPLITTING_WORDS.items():
        fields, written = _source(word, top, task, name)
        if key == "splitting":
            keys[key] = fields.word(written, Algorithm)
        else:
            keys[key] = fields.integer(written)
        if keys[key]:
            out.words[prefix + key] = join(task.path, word)
    by_files = keys["splitting"] == Algorithm.FILE_BASED
    if not by_files and (keys["files_per_job"] or 0) > MAX_FILES_PER_JOB:
        keys["files_per_job"] = None
        out.ignored.append("FilesPerJob")
    for key, word in (("time_per_event", "TimePerEvent"), ("size_per_event", "SizePerEvent")):
        out.words[prefix + key] = join(task.path, word)
    efficiency = task.number("FilterEfficiency", 1)
    keys["filter_efficiency"] = efficiency and float(efficiency)
    return keys | {"cores": _cores(top, task, name)}


def _costs(
    seconds: Fraction | None, kilobytes: Fraction | None, keys: Table, name: str, out: Translation
) -> Table:
    # The scenario's own keys override only those of the first task.
    first = name == out.keys.get("task", name)
    costs: Table = {}
    if kilobytes:
        costs["size_per_event"] = spell_size(max(1, round(kilobytes * 1000)))
    else:
        out.assumed.append(("size_per_event" if first else "", f"512kB per event in {name}"))
    if not seconds:
        out.assumed.append(("time_per_event" if first else "", f"12s per event in {name}"))
        return costs
    time = _milliseconds(seconds)
    costs["time_per_event"] = spell_duration(time)
    per_job = max(1, int(TARGET_JOB_LENGTH / (seconds * SECOND)))
    if not keys["events_per_job"] and per_job != max(1, TARGET_JOB_LENGTH // time):
        costs["events_per_job"] = per_job
        rounded = (
            f"{spell_duration(time)} per event in {name}, with {counted(per_job, 'event')} a job"
        )
        out.assumed.append(
            ("events_per_job" if first else "", f"{rounded} from the unrounded time")
        )
    return costs


def _input(top: Fields, first: Fields, kind: RequestType, out: Translation) -> None:
    def source(key: str) -> Fields:
        top.get(key)  # so that it is not reported as ignored
        return first if first.get(key) else top

    dataset = source("InputDataset").text("InputDataset")
    if not dataset:
        if kind in ONLY_TASK:
            raise top.refuse("InputDataset", f"is missing; a {kind} request reads a dataset")
        out.keys["events"] = source("RequestNumEvents").integer("RequestNumEvents")
        if not out.keys["events"]:
            raise first.refuse("RequestNumEvents", "is missing; give it, or an InputDataset")
        return
    out.keys |= {"input_dataset": dataset, "campaign": source("Campaign").text("Campaign")}
    selection = _InputSelection(source)
    out.keys["runs"], least_files = selection.run_sizes, 1
    harvest = kind is RequestType.DQM_HARVEST
    if harvest and top.word("DQMHarvestUnit", ("byRun", "multiRun")) == "multiRun":
        out.keys["runs"] = None
    elif not selection.runs:
        out.assumed.append(("runs", "its input is one run"))
    elif harvest:
        least_files = len(selection.runs)
    if harvest:
        out.keys["splitting"] = Algorithm.HARVEST.value
    elif kind is RequestType.STORE_RESULTS:
        out.keys["splitting"] = Algorithm.FILE_BASED.value
        out.assumed.append(("splitting", "FileBased splitting stands in for merging by size"))
    elif kind not in ONLY_TASK and dataset.endswith("/MINIAODSIM"):
        out.keys |= {"whole_dataset": True, "copies": 2}
    relval = (top.text("SubRequestType") or "").lower() == "relval"
    if source("IncludeParents").flag("IncludeParents") or relval:
        out.keys["keep_together"] = True
    if source("IncludeParents").flag("IncludeParents"):
        out.ignored.append("the parent files")
    out.dataset, out.sized_by = selection.stand_in(dataset, top, least_files)
    out.masks = selection.masks


class _InputSelection:
    """A request's run, block and lumi lists. `source` gives the table that holds a key.

    Only DBS knows the size of a dataset, so it is estimated from these lists and from defaults.
    """

    def __init__(self, source: Callable[[str], Fields]) -> None:
        lists = {key: set(source(key).items(key)) for key in _LISTS}
        for key in ("RunWhitelist", "RunBlacklist"):
            lists[key] = {_run_number(source(key), key, run) for run in lists[key]}
        self._fields = source("LumiList")
        lumis = _count_lumis(self._fields)
        self.masks = [key for key, value in (lists | {"LumiList": lumis}).items() if value]
        runs = lists["RunWhitelist"] or set(lumis)
        self.runs = (runs.intersection(lumis) if lumis else runs) - lists["RunBlacklist"]
        self._blocks = len(lists["BlockWhitelist"] - lists["BlockBlacklist"])
        self._lumis_by_run = [lumis[run] for run in sorted(lumis, key=int) if run in self.runs]
        self._lumis = sum(self._lumis_by_run)
        if runs and not self.runs:
            raise source("RunWhitelist").refuse("RunWhitelist", "its run lists leave no run")
        if lists["BlockWhitelist"] and not self._blocks:
            raise source("BlockBlacklist").refuse("BlockBlacklist", "leaves no block")

    @property
    def run_sizes(self) -> int | list[int] | None:
        """The value of `runs`, if the lists name several."""
        if len(self.runs) < 2:
            return None
        return self._lumis_by_run or len(self.runs)

    def stand_in(self, name: str, top: Fields, least_files: int) -> tuple[Dataset, str]:
        """The dataset, and what its size comes from."""
        usual = Dataset()
        files, lumis, events = usual.files, usual.lumis_per_file, usual.events_per_file
        if recorded := top.integer("TotalInputFiles", 0, MAX_INPUT_FILES):
            files, basis = recorded, "the recorded totals"
            lumis = max(1, round((top.integer("TotalInputLumis", 0) or lumis * files) / files))
            total = top.integer("TotalInputEvents", 0)
            events = events if total is None else max(1, round(total / files))
        elif self._lumis:
            # Files are all alike, so only a divisor keeps the count exact.
            sizes = [*range(lumis, 100), *range(lumis - 1, 1, -1), self._lumis]
            fitting = (n for n in sizes if self._lumis % n == 0 and self._lumis >= n * least_files)
            size = next(fitting, 1)
            files, basis = self._lumis // size, f"the {counted(self._lumis, 'lumi')} of LumiList"
            lumis, events = size, events // lumis * size
            if files > MAX_INPUT_FILES:
                raise self._fields.refuse(
                    "LumiList", f"needs over {MAX_INPUT_FILES:,} files, the limit"
                )
        elif self._blocks:
            files, basis = self._blocks * usual.files_per_block, "BlockWhitelist"
        else:
            basis = "the default"
        sized = {"lumis_per_file": lumis, "events_per_file": events}
        return usual.replace(name=name, files=max(files, least_files), **sized), basis


def _run_number(fields: Fields, key: str, written: str) -> str:
    if not (written.strip().isdecimal() and len(written) < 20):
        raise fields.refuse(key, f"expected the numbers of runs, not {written!r:.80}")
    return str(int(written))


def _count_lumis(fields: Fields) -> dict[str, int]:
    """By run. Ranges include both ends, and may overlap."""
    runs = fields.get("LumiList") or {}
    bad = fields.refuse("LumiList", 'expected runs with ranges, like {"356164": [[1, 10]]}')
    if not isinstance(runs, dict):
        raise bad
    counts = {}
    for run, written in runs.items():
        try:
            ranges = sorted((int(first), int(last)) for first, last in written)
        except (TypeError, ValueError, OverflowError):
            raise bad from None
        count = reached = 0
        for first, last in ranges:
            if not 0 < first <= last < 2**32:
                raise bad
            count += max(0, last - max(first - 1, reached))
            reached = max(reached, last)
        if count:
            counts[_run_number(fields, "LumiList", run)] = count
    if runs and not counts:
        raise fields.refuse("LumiList", "selects no luminosity section")
    return counts
