"""`crabConfig.py` becomes a task, over the preset `crab-today`.

The defaults and rules are those of CRABClient's ClientMapping.py and submit.py, and of CRABServer's
Splitter.py and DagmanCreator.py (https://github.com/dmwm).
"""

import re
from fnmatch import fnmatchcase

from gridfleet.common.errors import suggest
from gridfleet.common.formatting import counted, listed
from gridfleet.common.units import HOUR, MINUTE, spell_duration
from gridfleet.importers.draft import Draft, plain_name
from gridfleet.importers.python_config import (
    AMOUNT,
    FLAG,
    NUMBER,
    TEXT,
    TEXTS,
    Config,
    ConfigReader,
)
from gridfleet.importers.source import Source
from gridfleet.scenario.files import free_names
from gridfleet.scenario.sites import DEFAULT_SITE
from gridfleet.settings.grid import DEFAULT_SLOTS, host_of
from gridfleet.settings.work import Dataset, TaskSpec

MAX_JOBS = 1_000_000

_CRAB_MAX_JOBS = 10_000
_DEFAULT_WALL_LIMIT = 1250 * MINUTE
_AUTOMATIC_MINUTES, _AUTOMATIC_RANGE, _AUTOMATIC_MARGIN = 480, (180, 2700), HOUR
_UNITS = {
    "Automatic": "minute",
    "FileBased": "file",
    "LumiBased": "lumi",
    "EventAwareLumiBased": "event",
    "EventBased": "event",
}


class CrabReader(ConfigReader):
    kind = "crabConfig.py"
    preset = "crab-today"
    setting = re.compile(r"^[^#\n]{0,200}\.(?:JobType|Data|Site)\.\w+ *=", re.MULTILINE)

    def read(self, source: Source) -> str:
        self._configs.append(Config(source))
        return "a CRAB task"

    def write(self, draft: Draft) -> None:
        tasks: list[_Task] = []
        for config in self._configs:
            tasks.append(_Task(config, draft, {task.name for task in tasks}))
            tasks[-1].write()
        limits = {task.wall_limit for task in tasks}
        longest = max(tasks, key=lambda task: task.wall_limit)
        draft.set("grid.wrapper.wall_limit", spell_duration(longest.wall_limit), longest.limited_by)
        if len(limits) > 1:
            draft.left_out.append(
                "The tasks have different wall limits. A scenario has one, which is the longest."
            )


class _Task:
    def __init__(self, config: Config, draft: Draft, taken: set[str]) -> None:
        self._config, self._draft = config, draft
        known = not config.is_unknown("General.requestName")
        written = config.value("General.requestName", TEXT, "") if known else None
        self.name = next(free_names(plain_name(written or "task"), taken))
        self.wall_limit, self.limited_by = _DEFAULT_WALL_LIMIT, "CRAB's default"
        self._keys: dict[str, object] = {"name": self.name}
        self._comments: dict[str, str] = {}

    def write(self) -> None:
        config = self._config
        self._splitting()
        if cores := config.value("JobType.numCores", AMOUNT, self._key("cores")):
            self._set("cores", cores, "JobType.numCores")
        limit = config.value("General.failureLimit", NUMBER, self._key("failure_limit"))
        if limit is not None and limit >= 0:
            self._set("failure_limit", limit, "General.failureLimit")
        self._sites()
        self._outputs()
        self._draft.add("tasks", self._keys, f"From {config.name}.", self._comments)
        config.report(self._draft)
        if unused := config.unused():
            self._draft.left_out.append(f"{config.name}: not modelled: {listed(unused, 50)}.")

    def _key(self, key: str) -> str:
        return f"tasks.{self.name}.{key}"

    def _set(self, key: str, value: object, comment: str) -> None:
        self._keys[key], self._comments[key] = value, comment

    def _assume(self, key: str, value: object, reason: str) -> None:
        self._set(key, value, f"Assumed: {reason}")
        self._draft.inferred.append(
            f"{self._config.name}: {key} = {value} is assumed: {reason}. "
            f"Supply it with --set {self._key(key)}=..."
        )

    def _splitting(self) -> None:
        config, jobs = self._config, self._key("jobs")
        splitting = config.value("Data.splitting", TEXT, jobs)
        if splitting is None and not config.is_unknown("Data.splitting"):
            self._automatic()
        elif splitting is not None and splitting not in _UNITS:
            raise config.error("Data.splitting", f"is not known; {suggest(splitting, _UNITS)}")
        elif splitting == "Automatic":
            self._automatic()
        else:
            self._jobs(splitting)
            self._runtime()

    def _automatic(self) -> None:
        config, (least, most) = self._config, _AUTOMATIC_RANGE
        minutes = config.value("Data.unitsPerJob", AMOUNT, self._key("runtime"))
        if minutes is not None and not least <= minutes <= most:
            problem = f"is minutes under Automatic splitting, and must be from {least} to {most:,}"
            raise config.error("Data.unitsPerJob", problem)
        if config.get("JobType.maxJobRuntimeMin"):
            self._draft.inferred.append(
                f"{config.name}: CRAB refuses JobType.maxJobRuntimeMin under Automatic splitting."
            )
        runtime = round((minutes or _AUTOMATIC_MINUTES) * MINUTE)
        self._assume("jobs", TaskSpec().jobs, "Automatic splitting decides it from probe jobs")
        origin = "Data.unitsPerJob" if minutes else "CRAB's default"
        self._set(
            "runtime", spell_duration(runtime), f"The target of Automatic splitting: {origin}"
        )
        self.wall_limit = runtime + _AUTOMATIC_MARGIN
        self.limited_by = "The target of Automatic splitting, and an hour"
        self._draft.left_out.append(f"{config.name}: probe jobs and tail jobs are not modelled.")

    def _jobs(self, splitting: str | None) -> None:
        config, key = self._config, self._key("jobs")
        per_job = config.value("Data.unitsPerJob", NUMBER, key)
        total = config.value("Data.totalUnits", NUMBER, key) or 0
        if not splitting or any(map(config.is_unknown, ("Data.unitsPerJob", "Data.totalUnits"))):
            self._assume("jobs", TaskSpec().jobs, "the splitting is not known")
            return
        if per_job is None or per_job < 1:
            raise config.error("Data.unitsPerJob", f"must be 1 or more for {splitting} splitting")
        if splitting == "EventBased" and total < 1:
            raise config.error("Data.totalUnits", "must be 1 or more for EventBased splitting")

        unit = _UNITS[splitting]
        files = self._input_files() if unit == "file" else None
        if total >= 1:
            units = min(int(total), len(files)) if files else int(total)
        else:  # a fraction of the input, or else all of it
            whole = len(files) if files else _assumed_input(unit)
            units = max(1, int(total * whole + 0.5)) if total > 0 else whole
        jobs = -(-units // int(per_job))
        if jobs > MAX_JOBS:
            problem = f"gives {jobs:,} jobs, past the limit of {MAX_JOBS:,}"
            raise config.error("Data.totalUnits", problem)
        arithmetic = f"{counted(units, unit)}, {int(per_job):,} to a job"
        if total >= 1 or files:
            self._set("jobs", jobs, f"{splitting}: {arithmetic}")
            self._draft.inferred.append(f"{config.name}: {counted(jobs, 'job')}: {arithmetic}.")
        else:
            self._assume("jobs", jobs, f"the file lacks the input's size; this is for {arithmetic}")
        if jobs > _CRAB_MAX_JOBS:
            self._draft.inferred.append(
                f"{config.name}: CRAB refuses a task of more than {_CRAB_MAX_JOBS:,} jobs."
            )

    def _input_files(self) -> list[str] | None:
        found = self._config.get("Data.userInputFiles")
        if found and isinstance(found.value, str):  # older clients took the name of a list
            return None
        return self._config.value("Data.userInputFiles", TEXTS, self._key("jobs"))

    def _runtime(self) -> None:
        name = "JobType.maxJobRuntimeMin"
        if minutes := self._config.value(name, AMOUNT, "grid.wrapper.wall_limit"):
            self.wall_limit, self.limited_by = round(minutes * MINUTE), name
        runtime = min(HOUR, self.wall_limit // 2)
        self._assume(
            "runtime", spell_duration(runtime), "the file does not say how long a job runs"
        )

    def _sites(self) -> None:
        config, draft = self._config, self._draft
        allowed = config.value("Site.whitelist", TEXTS, self._key("site_whitelist")) or []
        banned = config.value("Site.blacklist", TEXTS, self._key("site_blacklist")) or []
        known = draft.compute_sites()
        whitelist = _expand(allowed, known)
        for pattern in allowed:
            if "*" in pattern and not _expand([pattern], [*known, *whitelist]):
                whitelist.append(plain_name(pattern.replace("*", "Any")))
                draft.inferred.append(f"{config.name}: {whitelist[-1]} stands for {pattern}.")
        # In CRAB the whitelist wins.
        blacklist = [site for site in _expand(banned, known) if site not in whitelist]
        usable = whitelist or [site for site in known if site not in blacklist] or [DEFAULT_SITE]
        for site in usable:
            draft.site(site)
        for site in blacklist:
            draft.site(site, 0)
        if whitelist:
            self._set("site_whitelist", whitelist, "Site.whitelist")
        if blacklist:
            self._set("site_blacklist", blacklist, "Site.blacklist")
        if idle := [each for each in banned if not set(_expand([each], known)) & set(blacklist)]:
            draft.left_out.append(
                f"{config.name}: Site.blacklist has no effect for {listed(idle, 20)}, since the "
                "whitelist wins or no such site is in the scenario."
            )
        if new := [site for site in usable if site not in known]:
            draft.inferred.append(
                f"{config.name}: {DEFAULT_SLOTS} slots are assumed at {listed(new, 5)}. "
                f"Supply them with --set sites.{new[0]}.slots=..."
            )

    def _outputs(self) -> None:
        config, key = self._config, self._key("outputs_per_job")
        transfers = config.value("General.transferOutputs", FLAG, key) is not False
        has_log = bool(config.value("General.transferLogs", FLAG, key))
        files = config.value("JobType.outputFiles", TEXTS, key) or []
        outputs = max(1, len(files)) if transfers else 0
        parts = [counted(outputs, "output"), *(["the log"] if has_log else [])]
        self._set("outputs_per_job", outputs + has_log, listed(parts))
        publish = config.value("Data.publication", FLAG, self._key("publish"))
        destination = config.value("Site.storageSite", TEXT, self._key("destination"))
        if not outputs and not has_log:
            return
        self._assume("output_size", "1GB", "the file does not say how large an output is")
        self._set("publish", transfers and publish is not False, "Data.publication")
        if destination:
            self._draft.site(host_of(plain_name(destination)), 0)
            self._set("destination", plain_name(destination), "Site.storageSite")
        else:
            self._draft.site(DEFAULT_SITE, 0)
            self._assume("destination", DEFAULT_SITE, "Site.storageSite is not known")


def _assumed_input(unit: str) -> int:
    """The size of a scenario's default dataset."""
    dataset = Dataset()
    per_file = {"file": 1, "lumi": dataset.lumis_per_file, "event": dataset.events_per_file}
    return dataset.files * per_file[unit]


def _expand(patterns: list[str], sites: list[str]) -> list[str]:
    """Each name as it stands, and for each pattern the sites that match it."""
    names: list[str] = []
    for pattern in patterns:
        if "*" in pattern:
            names += [site for site in sites if fnmatchcase(site, pattern)]
        else:
            names.append(plain_name(pattern))
    return list(dict.fromkeys(names))
