"""Which links and sites users' samples cover, and how daemons would classify their errors."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil
from typing import TypeVar

from gridfleet.common.units import NEVER, SECOND, spell_duration
from gridfleet.core.daemon import Daemon, DaemonSettings
from gridfleet.daemons.job_wrapper import JobWrapper
from gridfleet.daemons.post_job import PostJob, transfer_failed
from gridfleet.daemons.reporter import Reporter
from gridfleet.scenario.samples import split_by_coverage
from gridfleet.scenario.schema import Scenario
from gridfleet.services.job_run import RESCHEDULE_CODES
from gridfleet.settings.samples import LeftOut, Measured, Sampled, Samples

S = TypeVar("S", bound=DaemonSettings)

_REPLAYED = ("duration", "throughput", "failure_rate", "errors")
"""The keys of a link that samples stand in for."""


@dataclass(frozen=True)
class SampledPlace:
    """A link or site, and what was measured there. Times are seconds."""

    name: str
    rows: int
    failure_share: float
    p50: float
    p95: float
    overridden: list[str]
    """The keys with which `[[links]]` or `[[sites]]` overrides its samples."""


@dataclass(frozen=True)
class ClassifiedError:
    error: str | int
    rows: int
    verdict: str
    """`recoverable`, `permanent` or `rescheduled`; `unknown` if a plugin decides."""
    attempts: int | None
    """Of the transfer, node or rescheduled job, if all fail so. None if unlimited or unknown."""
    node_retried: bool | None
    """For a transfer's error: whether PostJob runs the job again once the transfer has failed."""


@dataclass(frozen=True)
class Coverage:
    service: Sampled
    file: str
    rows: int
    unit: str
    """What a duration of 1 in the file stands for, such as `1m`."""
    left_out: list[LeftOut]
    sampled: list[SampledPlace]
    unsampled: list[str]
    """The links or sites that work can use, and that have no samples."""
    unused: list[str]
    """The links or sites in the file that no work uses."""
    errors: list[ClassifiedError]
    """All in the file, the commonest first."""


def coverage(scenario: Scenario, files: Iterable[Samples]) -> list[Coverage]:
    found = []
    for samples in files:
        sampled, unsampled = split_by_coverage(scenario, samples)
        counts = Counter(failure for each in samples.places.values() for failure in each.failures)
        found.append(
            Coverage(
                samples.service,
                samples.path,
                samples.rows,
                spell_duration(samples.unit),
                list(samples.left_out),
                [_place(scenario, samples.service, *each) for each in sampled.items()],
                unsampled,
                sorted(samples.places.keys() - map(str.lower, sampled)),
                [_classify(scenario, error, rows) for error, rows in counts.most_common()],
            )
        )
    return found


def _place(scenario: Scenario, service: Sampled, name: str, measured: Measured) -> SampledPlace:
    if service is Sampled.FTS:
        overridden = [key for key in scenario.overrides(*name.split("->")) if key in _REPLAYED]
    else:
        rates = (site.failure_rate for site in scenario.sites if site.name == name)
        overridden = [] if next(rates, None) is None else ["failure_rate"]
    times = sorted(measured.durations)
    p50, p95 = (times[ceil(len(times) * percent / 100) - 1] / SECOND for percent in (50, 95))
    return SampledPlace(name, len(times), measured.failure_share, p50, p95, overridden)


def _classify(scenario: Scenario, error: str | int, rows: int) -> ClassifiedError:
    if isinstance(error, str):
        verdict, attempts = _classify_error(scenario, error)
        node_retried = _retries_node(scenario, error)
    else:
        verdict, attempts = _classify_exit_code(scenario, error)
        node_retried = None
    return ClassifiedError(
        error, rows, verdict, None if attempts == NEVER else attempts, node_retried
    )


def _classify_error(scenario: Scenario, error: str) -> tuple[str, int | None]:
    if not (reporter := _unless_replaced(scenario, Reporter)):
        return "unknown", None
    if not reporter.recoverable(error):
        return "permanent", 1
    return "recoverable", scenario.retry.transfer.for_error(error).max_attempts


def _retries_node(scenario: Scenario, error: str) -> bool | None:
    if not (post_job := _unless_replaced(scenario, PostJob)):
        return None
    policy = scenario.retry.node.for_error(transfer_failed(error))
    return post_job.recoverable_transfer(error) and policy.max_attempts > 1


def _classify_exit_code(scenario: Scenario, code: int) -> tuple[str, int | None]:
    if code in RESCHEDULE_CODES:
        wrapper = _unless_replaced(scenario, JobWrapper)
        if not wrapper:
            return "unknown", None
        if wrapper.max_reschedules:
            return "rescheduled", wrapper.max_reschedules + 1
    if not (post_job := _unless_replaced(scenario, PostJob)):
        return "unknown", None
    if not post_job.recoverable(code):
        return "permanent", 1
    return "recoverable", scenario.retry.node.for_error(f"exit code {code}", code).max_attempts


def _unless_replaced(scenario: Scenario, daemon: type[Daemon[S]]) -> S | None:
    """The daemon's settings, or None if a plugin replaces it and may follow other rules."""
    return None if scenario.plugin_of(daemon.name) else scenario.table_of(daemon)
