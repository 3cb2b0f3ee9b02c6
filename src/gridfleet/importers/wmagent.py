"""`WMAgentConfig.py` becomes polls, cooloffs and timeouts, over the preset `wmagent`.

The rules are those of WMCore's RetryManager, ErrorHandler and StatusPoller
(https://github.com/dmwm/WMCore).
"""

import re

from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.formatting import counted, listed
from gridfleet.common.retry import Backoff
from gridfleet.common.units import SECOND, spell_duration
from gridfleet.importers.draft import Draft
from gridfleet.importers.python_config import AMOUNT, FLAG, TEXT, Config, ConfigReader
from gridfleet.importers.source import Source

_POLLS = {
    "daemons.agent.interval": ("WorkQueueManager", "WorkQueueManagerWorkPoller"),
    "daemons.submitd.interval": ("JobSubmitter", "JobSubmitterPoller"),
    "daemons.post_job.interval": ("ErrorHandler", "ErrorHandlerPoller"),
    "daemons.dagman.interval": ("RetryManager", "RetryManagerPoller"),
}
"""A component and its thread. Older agents have the interval on the component itself."""
_TIMEOUTS = {
    "grid.condor.idle_timeout": "Pending",
    "grid.condor.running_timeout": "Running",
    "daemons.post_job.held_limit": "Error",
}
_QUEUE = {
    "daemons.agent.queue_depth": "QueueDepth",
    "daemons.agent.elements_per_cycle": "WorkPerCycle",
}
_BACKOFFS = {
    "DefaultRetryAlgo": Backoff.FIXED,
    "LinearAlgo": Backoff.WMAGENT_LINEAR,
    "SquaredAlgo": Backoff.WMAGENT_SQUARED,
    "ExponentialAlgo": Backoff.WMAGENT_EXPONENTIAL,
    "PauseAlgo": Backoff.WMAGENT_SQUARED,
    "ProcessingAlgo": Backoff.FIXED,
}
_NOT_MODELLED = {
    "PauseAlgo": "holds a job for an operator after pauseCount retries",
    "ProcessingAlgo": "cuts the retries of some jobs to one",
}
_JOB_TYPES = ("Processing", "Production")
"""Those whose policy a scenario's nodes get. The first that the file names is taken."""
_OTHER_JOB_TYPES = ("Merge", "Cleanup", "LogCollect", "Harvesting", "Skim", "Express", "Repack")
_FALLBACK_COOLOFF = 10
"""Seconds, where `coolOffTime` has no entry for jobs."""
_COMPONENTS = "WorkQueueManager|JobSubmitter|JobStatusLite|ErrorHandler|RetryManager|JobCreator"


class WmagentReader(ConfigReader):
    kind = "WMAgentConfig.py"
    preset = "wmagent"
    setting = re.compile(rf"^[^#\n]{{0,200}}\.(?:{_COMPONENTS})\.[\w.]+ *=", re.MULTILINE)

    def read(self, source: Source) -> str:
        if self._configs:
            raise source.error(None, "is a second agent's configuration; a scenario has one agent")
        self._configs.append(Config(source))
        return "a WMAgent's settings"

    def write(self, draft: Draft) -> None:
        if "crab-today" in draft.presets:
            raise BadInput(
                f"{self._configs[0].name}: a scenario has one retry policy for jobs, CRAB's or "
                "WMAgent's; import the two configurations apart"
            )
        _Agent(self._configs[0], draft).write()


class _Agent:
    def __init__(self, config: Config, draft: Draft) -> None:
        self._config, self._draft = config, draft
        self._from_preset: list[str] = []

    def write(self) -> None:
        config, draft = self._config, self._draft
        for key, (component, thread) in _POLLS.items():
            nested = f"{component}.{thread}.pollInterval"
            self._seconds(key, nested if config.get(nested) else f"{component}.pollInterval")
        for key, parameter in _QUEUE.items():
            name = f"WorkQueueManager.queueParams.{parameter}"
            self._set(key, config.value(name, AMOUNT, key), name)
        self._timeouts()
        self._cooloff()
        self._attempts()
        self._report()
        if not draft.has_work():
            draft.inferred.append(f"{config.name} holds no work. Add requests to the scenario.")

    def _set(self, key: str, value: object, origin: str) -> None:
        if value is None:
            self._from_preset.append(key)
        else:
            self._draft.set(key, value, origin)

    def _seconds(self, key: str, name: str) -> None:
        seconds = self._config.value(name, AMOUNT, key)
        self._set(key, None if seconds is None else _duration(seconds), name)

    def _timeouts(self) -> None:
        config, table = self._config, "JobStatusLite.stateTimeouts"
        for key, state in _TIMEOUTS.items():
            name = f"{table}.{state}"
            if seconds := config.value(name, AMOUNT, key):
                self._set(key, _duration(seconds), name)
            elif config.get(table) and not config.is_unknown(name):
                self._set(key, "never", f"{table} has none for {state}")
            else:
                self._from_preset.append(key)
        key = "daemons.post_job.max_fail_time"
        if config.value("ErrorHandler.readFWJR", FLAG, key) is False:
            reason = "ErrorHandler.readFWJR is False, so no job report is read"
            self._set(key, "never", reason)
            self._set("daemons.post_job.fatal_exit_codes", [], reason)
        else:
            self._seconds(key, "ErrorHandler.maxFailTime")

    def _cooloff(self) -> None:
        config, plugins = self._config, "RetryManager.plugins"
        name = f"{plugins}.{self._job_type(plugins)}"
        algorithm = config.value(name, TEXT, "retry.node.backoff")
        if algorithm is None and config.get(plugins) and not config.is_unknown(name):
            algorithm = "DefaultRetryAlgo"
        if algorithm is None:
            self._from_preset.append("retry.node.backoff")
            algorithm = "SquaredAlgo"
        elif algorithm in _BACKOFFS:
            self._set("retry.node.backoff", _BACKOFFS[algorithm].value, f"{name}: {algorithm}")
        else:
            raise config.error(name, f"is not one of WMCore's; {suggest(algorithm, _BACKOFFS)}")
        if algorithm in _NOT_MODELLED:
            self._draft.left_out.append(
                f"{config.name}: {algorithm} {_NOT_MODELLED[algorithm]}, which is not modelled."
            )

        key, section = "retry.node.cooloff", f"RetryManager.{algorithm}"
        times = f"{section}.{self._job_type(section)}.coolOffTime"
        if algorithm == "ProcessingAlgo":
            self._set(key, "0s", "ProcessingAlgo retries at once")
        elif config.get(f"{times}.job") or not config.get(times):
            self._seconds(key, f"{times}.job")
        elif algorithm == "DefaultRetryAlgo":
            raise config.error(times, 'has no entry "job", so no failed job would ever be retried')
        else:
            self._set(key, _duration(_FALLBACK_COOLOFF), f'{times} has no entry "job"')
        others = [
            f"{table}.{each}"
            for table in (plugins, section)
            for each in (*_JOB_TYPES, *_OTHER_JOB_TYPES)
            if each != self._job_type(table) and self._is_set(f"{table}.{each}")
        ]
        if others:
            self._draft.left_out.append(
                f"{config.name}: all jobs share one cooloff, which leaves out {listed(others)}."
            )

    def _is_set(self, name: str) -> bool:
        return bool(self._config.get(name)) and not self._config.is_unknown(name)

    def _job_type(self, table: str) -> str:
        return next((each for each in _JOB_TYPES if self._is_set(f"{table}.{each}")), "default")

    def _attempts(self) -> None:
        config, name, key = self._config, "ErrorHandler.maxRetries", "retry.node.max_attempts"
        if (found := config.get(name)) and isinstance(found.value, dict):
            for job_type in ("Harvesting", "LogCollect", "Cleanup"):
                own = f"{name}.{job_type if job_type in found.value else 'default'}"
                self._retries(f"daemons.post_job.max_attempts_by_type.{job_type}", own)
            name = f"{name}.{self._job_type(name)}"
        if self._retries(key, name):
            self._draft.inferred.append(
                f"{config.name}: {key} follows {name}, as in Tier-0 and older agents. Other "
                "agents ignore that, and take MaxRetries from ReqMgr2."
            )
        else:
            self._draft.left_out.append(
                f"{config.name}: ReqMgr2 serves MaxRetries and NoRetryExitCodes, so the preset's "
                f"apply. Supply yours with --set {key}=... (MaxRetries plus 1) and "
                "--set daemons.post_job.fatal_exit_codes=..."
            )

    def _retries(self, key: str, name: str) -> bool:
        if (retries := self._config.value(name, AMOUNT, key)) is not None:
            self._set(key, retries + 1, f"{name}, plus 1")
        return retries is not None

    def _report(self) -> None:
        config, draft = self._config, self._draft
        if self._from_preset:
            draft.inferred.append(
                f"{config.name}: the preset wmagent gives {listed(self._from_preset)}."
            )
        config.report(draft)
        unused = config.unused()
        polls = [name for name in unused if name.endswith(".pollInterval")]
        if polls:
            components = dict.fromkeys(name.rpartition(".")[0].rpartition(".")[2] for name in polls)
            draft.left_out.append(f"{config.name}: the polls of {listed(components, 50)}.")
        if rest := [name for name in unused if name not in polls]:
            sections = dict.fromkeys(name.partition(".")[0] for name in rest)
            draft.left_out.append(
                f"{config.name}: not modelled: {counted(len(rest), 'other setting')}, in "
                f"{listed(sections, 50)}."
            )


def _duration(seconds: float) -> str:
    return spell_duration(round(seconds * SECOND))
