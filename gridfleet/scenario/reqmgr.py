"""Translates ReqMgr2 requests into the keys of `[[requests]]`."""

import re
from enum import StrEnum
from fractions import Fraction
from pathlib import Path

from gridfleet.common.units import SECOND, spell_duration, spell_size
from gridfleet.daemons.model.splitting import TARGET_JOB_LENGTH
from gridfleet.daemons.model.work import MAX_FILES_PER_JOB, Algorithm
from gridfleet.scenario import files
from gridfleet.scenario.reqmgr_input import Selection
from gridfleet.scenario.reqmgr_json import Fields, read_documents
from gridfleet.scenario.tables import Table
from gridfleet.scenario.translation import Translation

MAX_TASKS = 100


class RequestType(StrEnum):
    TASK_CHAIN = "TaskChain"
    STEP_CHAIN = "StepChain"
    RERECO = "ReReco"
    DQM_HARVEST = "DQMHarvest"
    STORE_RESULTS = "StoreResults"
    RESUBMISSION = "Resubmission"


ONLY_TASK = {
    RequestType.RERECO: "DataProcessing",
    RequestType.DQM_HARVEST: "EndOfRunDQMHarvest",
    RequestType.STORE_RESULTS: "StoreResults",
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


def read_requests(path: Path) -> list[Translation]:
    return translate_requests(files.read_text(path), path.stem)


def translate_requests(text: str, stem: str) -> list[Translation]:
    """In the text's order, but with each Resubmission after its original."""
    found = [_translate(fields, name, stem) for name, fields in read_documents(text)]
    originals = {each.name: each.keys.get("resubmits") for each in found}

    def generation(request: Translation) -> int:
        line, name = set(), request.name
        while name in originals and name not in line:
            line.add(name)
            name = originals[name] or ""
        return len(line)

    return sorted(found, key=generation)


def _translate(top: Fields, filed_as: str | None, stem: str) -> Translation:
    if not (word := top.word("RequestType", RequestType)):
        raise top.refuse("RequestType", f"is missing; choose from {', '.join(RequestType)}")
    kind, name, label = RequestType(word), top.text("RequestName"), top.text("RequestString")
    out = Translation(name or filed_as or label or stem, named=bool(name or filed_as))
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
    out.keys = _given(out.keys)
    return out


def _given(keys: Table) -> Table:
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
    root, *path = (top.text("InitialTaskPath") or "").strip("/").split("/")
    if not (original := top.text("OriginalRequestName") or root):
        raise top.refuse("OriginalRequestName", "a Resubmission needs the name of its original")
    task = None
    for part in path:
        # WMCore names a task's merges after it, and their harvesting after them.
        task = task if task and part.startswith(f"{task}Merge") else part
    if path and task != path[-1]:
        out.assumed.append(("initial_task", f"it reruns {task}, as merges are not modelled"))
    out.keys |= {"resubmits": original, "initial_task": task}


def _tasks(top: Fields, kind: RequestType, out: Translation) -> Fields:
    """Returns the table that says what the first task reads."""
    if kind in ONLY_TASK:
        out.keys |= {"task": ONLY_TASK[kind], **_processing(top, top, ONLY_TASK[kind], out)}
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
        out.keys |= _one_job(top, tasks, out)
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
    named = Fields(by_task.items(), f"{top.path}.{key}".lstrip("."))
    return (task, key) if own and task is not top and name not in named else (named, name)


def _processing(top: Fields, task: Fields, name: str, out: Translation) -> Table:
    def number(key: str) -> Fraction | None:
        return Fields.number(*_source(key, top, task, name))

    keys = _splitting(top, task, name) | {"keep_output": task.flag("KeepOutput")}
    return _given(keys | _costs(number("TimePerEvent"), number("SizePerEvent"), keys, name, out))


def _one_job(top: Fields, steps: dict[str, Fields], out: Translation) -> Table:
    """A StepChain is split by its first step, and its costs are those of all steps together."""

    def total(key: str) -> Fraction | None:
        if not isinstance(top.get(key), dict):
            return top.number(key)
        parts = (Fields.number(*_source(key, top, step, name)) for name, step in steps.items())
        return sum(filter(None, parts), Fraction()) or None

    name, first = next(iter(steps.items()))
    keys = _splitting(top, first, name)
    keys["cores"] = max(_cores(top, step, name) or 1 for name, step in steps.items())
    keys["keep_output"] = {step.flag("KeepOutput") for step in steps.values()} != {False}
    return keys | _costs(total("TimePerEvent"), total("SizePerEvent"), keys, name, out)


def _cores(top: Fields, task: Fields, name: str) -> int | None:
    return Fields.integer(*_source("Multicore", top, task, name), most=4096)


def _splitting(top: Fields, task: Fields, name: str) -> Table:
    def count(key: str, most: int = 10**15) -> int | None:
        return Fields.integer(*_source(key, top, task, name), most=most)

    efficiency = task.number("FilterEfficiency", 1)
    return {
        "splitting": Fields.word(*_source("SplittingAlgo", top, task, name), Algorithm),
        "events_per_job": count("EventsPerJob"),
        "events_per_lumi": count("EventsPerLumi"),
        "lumis_per_job": count("LumisPerJob"),
        "files_per_job": count("FilesPerJob", MAX_FILES_PER_JOB),
        "filter_efficiency": efficiency and float(efficiency),
        "cores": _cores(top, task, name),
    }


def _costs(
    seconds: Fraction | None, kilobytes: Fraction | None, keys: Table, name: str, out: Translation
) -> Table:
    first = name == out.keys.get("task", name)
    costs: Table = {}
    if kilobytes:
        costs["size_per_event"] = spell_size(max(1, round(kilobytes * 1000)))
    else:
        out.assumed.append(("size_per_event" * first, f"512kB per event in {name}"))
    if not seconds:
        out.assumed.append(("time_per_event" * first, f"12s per event in {name}"))
        return costs
    time = max(1, round(seconds * SECOND))
    costs["time_per_event"] = spell_duration(time)
    per_job = max(1, int(TARGET_JOB_LENGTH / (seconds * SECOND)))
    if not keys["events_per_job"] and per_job != max(1, TARGET_JOB_LENGTH // time):
        costs["events_per_job"] = per_job
        rounded = f"{spell_duration(time)} per event in {name}, with events_per_job {per_job}"
        out.assumed.append(("events_per_job" * first, f"{rounded} from the unrounded time"))
    return costs


def _input(top: Fields, first: Fields, kind: RequestType, out: Translation) -> None:
    def source(key: str) -> Fields:
        top.get(key)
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
    selection = Selection(source)
    runs = 1
    if kind is RequestType.DQM_HARVEST:
        if top.word("DQMHarvestUnit", ("byRun", "multiRun")) != "multiRun":
            runs = max(1, len(selection.runs))
            if not selection.runs:
                out.assumed.append(("runs", "its input is one run"))
        out.keys |= {"splitting": Algorithm.HARVEST.value, "runs": runs}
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
    out.dataset, out.sized_by = selection.stand_in(dataset, top, runs)
    out.masks = selection.masks
