"""Refuses a retry override that could never apply, because its error is not retried at all."""

from typing import cast

from gridfleet.core.transfers import FILE_TIMEOUT
from gridfleet.daemons.post_job import PostJobSettings
from gridfleet.daemons.reporter import ReporterSettings
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import BadKey
from gridfleet.services.fts import EXPIRED
from gridfleet.settings.faults import FaultKind


def check_overrides(scenario: Scenario) -> None:
    """What a plugin's daemon retries is known only to the plugin."""
    if not scenario.plugin_of("reporter"):
        _check_transfers(scenario)
    if not scenario.plugin_of("post_job"):
        _check_nodes(scenario)


def _check_transfers(scenario: Scenario) -> None:
    reporter = cast(ReporterSettings, scenario.settings_of("reporter"))
    errors = {FILE_TIMEOUT, EXPIRED, *scenario.grid.fts.errors}
    errors.update(error for link in scenario.links for error in link.errors or ())
    errors.update(f.complaint for f in scenario.faults_of(FaultKind.OUTAGE, FaultKind.STORAGE_FULL))
    for place, override in enumerate(scenario.retry.transfer.overrides, start=1):
        matched = sorted(filter(override.matches, errors))
        if matched and override.max_attempts != 1 and not any(map(reporter.recoverable, matched)):
            key = "retry_timeouts" if matched == [FILE_TIMEOUT] else "permanent_errors"
            raise BadKey(
                f"retry.transfer.overrides.{place}",
                f"{matched[0]!r} is never retried; change daemons.reporter.{key} first",
            )


def _check_nodes(scenario: Scenario) -> None:
    post_job = cast(PostJobSettings, scenario.settings_of("post_job"))
    for place, override in enumerate(scenario.retry.node.overrides, start=1):
        is_code = override.error.isdecimal() and override.max_attempts != 1
        if is_code and not post_job.recoverable(int(override.error)):
            raise BadKey(
                f"retry.node.overrides.{place}",
                f"exit code {override.error} is never retried; "
                "add it to daemons.post_job.recoverable_exit_codes first",
            )
