"""Settings that change in mid-run: which may, and what a change does to a scenario."""

from typing import Any, NamedTuple

from gridfleet.common.retry import RetryPolicy
from gridfleet.scenario.plugins import curves
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.shared import RetrySettings

# A key belongs here only if a daemon reads it in the transaction that acts on it, and the checker
# follows its changes. The grid works out its future ahead of time, so none of its keys does.
CHANGEABLE = (
    *(f"retry.{of}.{key}" for of in RetrySettings.model_fields for key in RetryPolicy.model_fields),
    "daemons.post_job.timeout",
    "daemons.post_job.retry_on_transfer_failure",
    "daemons.post_job.permanent_errors",
    "daemons.agent.failure_rate",
    "daemons.job_wrapper.reschedule_delays",
    "daemons.fts_monitor.timeout",
    "daemons.fts_monitor.cancel_on_timeout",
    "daemons.reporter.permanent_errors",
    "daemons.reporter.retry_timeouts",
    "daemons.dbs_publisher.files_per_block",
    "daemons.dbs_publisher.max_wait",
)


class Change(NamedTuple):
    at: int
    event: int
    """The id of the last event in history before it."""
    key: str
    value: Any
    """As a scenario would write it."""
    actor: str
    scenario: Scenario
    """The one in force after it."""


def changed(scenario: Scenario, key: str, value: object) -> Scenario:
    """The scenario with one of CHANGEABLE set. Raises ValidationError for a bad value."""
    group, name, field = key.split(".")
    tables = getattr(scenario, group)
    table = getattr(tables, name)
    written = table.model_dump() | {field: value}
    if group == "retry" and field in ("cooloff", "backoff"):
        written["waits"] = ()  # else the list would hide the new curve
    table = table.model_validate(written, context=curves(scenario.plugins))
    return scenario.replace(**{group: tables.replace(**{name: table})})
