"""What the fast engine covers. It refuses everything else, by the name of its key or metric.

Every key of a scenario is listed here. One that is added later is refused until someone has made
the engine follow it, or has made sure that it cannot affect a node, a job or a transfer.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, get_args

from gridfleet.common.distributions import Distribution
from gridfleet.common.errors import BadInput
from gridfleet.common.settings import Settings
from gridfleet.common.units import NEVER
from gridfleet.daemons.stalled_job_agent import StalledJobAgent
from gridfleet.fast.state import STAGES
from gridfleet.scenario.expectations import Expectation, Metric
from gridfleet.scenario.schema import Scenario
from gridfleet.services.diracx import Diracx
from gridfleet.settings.faults import Effect, FaultKind
from gridfleet.settings.work import StorageType


def _keys(tables: dict[str, str]) -> frozenset[str]:
    return frozenset(table + key for table, keys in tables.items() for key in keys.split())


_WORK = "name count at rate for arrivals user destination"
_POLICY = "cooloff backoff waits cap jitter max_attempts"

COVERED = _keys(
    {
        "": "seed until expect unfinished",
        "sites.": "name slots failure_rate",
        "queues.": "name priority",
        "links.": """name source destination duration throughput bandwidth failure_rate errors
            slots_per_link queue_timeout""",
        "faults.": """name kind target at duration every windows effect affects rate delay factor
            entity error""",
        "tasks.": f"""{_WORK} site_whitelist site_blacklist priority queue failure_rate exit_codes
            jobs runtime cores inputs outputs_per_job output_size release_every failure_limit""",
        "transfers.": f"{_WORK} source size trace trace_summary columns",
        "grid.condor.": """failure_rate exit_codes missing_output_rate hold_rate vanish_rate
            stall_rate stall_duration idle_timeout idle_exit_code running_timeout
            enforces_wall_limit samples columns samples_hash""",
        "grid.wrapper.": """import_time export_time heartbeat wall_limit watchdog_errors failures
            sandbox_lfns enters_existing_directory sandbox_as_output_data pending_requests_rate""",
        "grid.fts.": """duration throughput failure_rate errors slots_per_link queue_timeout samples
            columns samples_hash""",
        "retry.node.": _POLICY,
        "retry.node.overrides.": f"error {_POLICY}",
        "retry.transfer.": _POLICY,
        "retry.transfer.overrides.": f"error {_POLICY}",
        "safeguards.": "cancel_in_flight",
        "daemons.dagman.": "interval prejob_delay change_site_after",
        "daemons.post_job.": """interval timeout defer defer_while_waiting held_limit held_exit_code
            injection_failure_rate defer_failed_injection metadata_failure_rate
            recoverable_exit_codes fatal_exit_codes max_fail_time wall_time_budget
            retry_on_transfer_failure permanent_errors""",
        "daemons.submitd.": "interval q_empty q_full",
        "daemons.job_wrapper.": """interval max_reschedules reschedule_delays
            reschedule_after_watchdog injection_failure_rate""",
        "daemons.stalled_job_agent.": "interval enabled stalled_after failed_after",
        "daemons.asynch_transfer.": "interval files_per_job",
        "daemons.fts_monitor.": "interval timeout timeout_restarts job_timeout cancel_on_timeout",
        "daemons.reporter.": "interval permanent_errors retry_timeouts",
        "daemons.retry_manager.": "interval",
    }
)
"""`_refused_values` has the exceptions."""

NO_EFFECT = _keys(
    {
        "": "description speed bus datasets campaigns measured",
        "faults.": "calendar start columns point files",
        "tasks.": "publish max_tries",
        "transfers.": "publish",
        "grid.": "rucio hpss dbs",
        "grid.wrapper.": "failover_time",
        "retry.": "publication",
        "safeguards.": """accept_already_published drop_bad_rows repeat_cancellation
            check_report_run""",
        "daemons.": """ms_transferor ms_monitor global_workqueue agent reqmgr ms_rule_cleaner
            operator dbs_publisher""",
        "daemons.post_job.": "max_attempts_by_type",
        "daemons.submitd.": "max_stage_requests",
        "daemons.job_wrapper.": "restage_after_miss",
    }
)
"""They bear only on what is left out or refused. Every daemon's interval counts toward the tick."""

DEFAULT_ONLY = _keys(
    {
        "": "requests jobs actions",
        "tasks.": "state job_state transfer_state job_result transfer_result attempt age",
        "transfers.": "state publication result fts_result submitted attempt age",
        "safeguards.": "overwrite stable_fts_keys",
        "daemons.job_wrapper.": "diracx_url",
        "daemons.asynch_transfer.": "pick_up_retry",
        **{f"daemons.{name}": ".enabled" for name in STAGES[1:]},
    }
)
"""Any other value needs the daemons."""

_FAULTS = (
    *(FaultKind.OUTAGE, FaultKind.STORAGE_FULL, FaultKind.SLOW_LINK, FaultKind.FALSE_FAILURE),
    *(FaultKind.DRAIN, FaultKind.POISON, FaultKind.LOST_FILE),
)
_CORE_HOURS = ("core_hours", "wasted_core_hours")
_OF_ROWS = ("count", "measured", "unsuccessful", "latency", "attempts")
_METRICS = {
    "node": (*_OF_ROWS, "cooloff"),
    "job": (*_OF_ROWS, "wait", *_CORE_HOURS),
    "transfer": (*_OF_ROWS, "cooloff", "bytes", "backlog"),
    "task": ("count", "measured", "unfinished", "duration"),
    "file": ("count", "measured", "lost", "unfinished", "latency"),
    "fts": ("submissions",),
}
"""Besides the counts and shares of the states of those entities."""


def refusal(scenario: Scenario, metrics: Iterable[str] = ()) -> str | None:
    """The first thing that is not covered, in the scenario, its expectations or these metrics."""
    expected = [Expectation.parse(text).name for text in scenario.expect]
    found = (
        *_refused_keys(scenario, ""),
        *_refused_values(scenario),
        *_refused_metrics(scenario, (*metrics, *expected)),
    )
    return next(iter(found), None)


def require_covered(scenario: Scenario, metrics: Iterable[str] = ()) -> None:
    if refused := refusal(scenario, metrics):
        raise BadInput(f"the fast engine does not cover {refused}; that needs the daemons")


def unlisted_keys(model: type[Settings] = Scenario, prefix: str = "") -> Iterator[str]:
    for _, key, table in _fields(model, prefix):
        if table:
            yield from unlisted_keys(table, f"{key}.")
        elif key not in DEFAULT_ONLY:
            yield key


@cache
def _fields(model: type[Settings], prefix: str) -> list[tuple[str, str, type[Settings] | None]]:
    """The fields that can be a reason to refuse, each with its key and any table that it holds."""
    fields = []
    for name, field in model.model_fields.items():
        key = prefix + (field.alias or name)
        if key not in COVERED and key not in NO_EFFECT:
            fields.append((name, key, None if key in DEFAULT_ONLY else _table(field.annotation)))
    return fields


def _table(annotation: Any) -> type[Settings] | None:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return None if issubclass(annotation, Distribution) else annotation
    return next(filter(None, map(_table, get_args(annotation))), None)


def _refused_keys(settings: Settings, prefix: str) -> Iterator[str]:
    for name, key, table in _fields(type(settings), prefix):
        value = getattr(settings, name)
        if table:
            for each in filter(None, value if isinstance(value, tuple) else [value]):
                yield from _refused_keys(each, f"{key}.")
        elif key not in DEFAULT_ONLY or value != getattr(_defaults(type(settings)), name):
            yield f"the key {key}"


@cache
def _defaults(model: type[Settings]) -> Settings:
    return model.model_validate({})


def _refused_values(scenario: Scenario) -> Iterator[str]:
    for plugin in scenario.plugins:
        yield from (f"the daemon {name} of a plugin" for name in plugin.daemons)
    for name in STAGES[1:]:
        if not scenario.settings_of(name).interval:
            yield f'daemons.{name}.interval = "0s"'
    for fault in scenario.faults:
        if fault.kind not in _FAULTS:
            yield f'faults.{fault.name}.kind = "{fault.kind}"'
    if not scenario.tasks:
        return
    for fault in scenario.faults:
        if fault.target == Diracx.name:
            yield f'faults.{fault.name}.target = "{Diracx.name}"'
    for task in scenario.tasks:
        if any(file.type is StorageType.HPSS for file in task.inputs):
            yield f"tasks.{task.name}.inputs on tape"
    agent = scenario.table_of(StalledJobAgent)
    if agent.enabled and (silence := max(agent.stalled_after, agent.failed_after)) < NEVER:
        if scenario.grid.condor.stall_rate:
            yield "grid.condor.stall_rate, where the stalled job agent can fail a job"
        if scenario.grid.wrapper.heartbeat > silence:
            yield "a grid.wrapper.heartbeat so rare that the stalled job agent can fail a job"


def _refused_metrics(scenario: Scenario, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        metric = Metric.parse(name)
        known = _METRICS.get(metric.entity)
        if known is None or not (metric.what in known or metric.what.isupper()):
            yield f"the metric {name}"
        elif metric.what in _CORE_HOURS and _can_run_for_ever(scenario):
            yield f"the metric {name}, where a job can hold its slot for ever"


def _can_run_for_ever(scenario: Scenario) -> bool:
    """Such a job's time counts until the last change of the run, which may be a publication."""
    condor = scenario.grid.condor
    frozen = bool(condor.stall_rate) and condor.stall_duration >= NEVER
    hung = any(fault.endless and fault.effect is Effect.HANG for fault in scenario.faults)
    return bool(scenario.tasks) and (frozen or hung)
