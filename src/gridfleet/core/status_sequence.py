"""What DIRAC's JobWrapper reports, step by step, for each way that a run can go."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any, NamedTuple

from gridfleet.common.states import Report
from gridfleet.services.job_run import Ending, Failover, Milestone
from gridfleet.services.status_log import StatusFields

SOURCE = "JobWrapper"

_FIRST_STEP = 10
_SANDBOX = "Downloading InputSandbox"
_SANDBOX_LFN = "Downloading InputSandbox LFN(s)"
_INPUT_DATA = "Input Data Resolution"
_OUTPUT_DATA = "Uploading Output Data"
_WITH_ERRORS = "Application Finished With Errors"
_COMPLETE = "Execution Complete"
_EXCEPTION = "Exception During Execution"

_RESCHEDULED_AS = {
    Ending.DIRECTORY_EXISTS: "Working Directory already exists",
    Ending.DIRECTORY: "Could Not Create Working Directory",
    Ending.INITIALIZATION: "Job Wrapper Initialization",
    Ending.INPUT_SANDBOX: _SANDBOX,
    Ending.INPUT_SANDBOX_LFN: _SANDBOX,
    Ending.INPUT_DATA: _INPUT_DATA,
    Ending.CACHE_MISS: _INPUT_DATA,
    Ending.THREAD_INCOMPLETE: _EXCEPTION,
    Ending.THREAD_ERROR: _EXCEPTION,
    Ending.WATCHDOG: _EXCEPTION,
    Ending.RESCHEDULE_ASKED: "JobWrapper execution",
    Ending.OUTPUT_SANDBOX: "Uploading Outputs",
    Ending.OUTPUT_DATA: "Uploading Outputs",
}
_FAILED_AS = {
    Ending.MISSING_EXECUTABLE: "Application not found",
    Ending.THREAD_INCOMPLETE: "Application thread did not complete",
    Ending.THREAD_ERROR: "Application thread failed",
    Ending.MISSING_OUTPUT: _OUTPUT_DATA,
    Ending.OUTPUT_DATA: _OUTPUT_DATA,
}


class RunOutcome(Enum):
    DONE = auto()
    FAILED = auto()
    RESCHEDULED = auto()


class RunConditions(NamedTuple):
    ending: Ending
    failover: Failover | None
    watchdog_error: str | None
    sandbox_lfns: bool
    has_output: bool
    reschedule_after_watchdog: bool
    may_reschedule: bool
    """It has reschedules left."""


class TimedStatus(NamedTuple):
    milestone: Milestone
    status: Report
    minor: str
    application: str | None = None


@dataclass(frozen=True, eq=False)
class StatusSequence:
    entries: tuple[TimedStatus, ...]
    outcome: RunOutcome
    cause: str

    @cached_property
    def by_milestone(self) -> dict[int, tuple[int, tuple[StatusFields, ...]]]:
        """By milestone: the step of its first report, and all of its reports."""
        reports, step = {}, _FIRST_STEP
        for milestone in Milestone:
            fields = [
                StatusFields(*entry[1:], SOURCE) for entry in self.entries if entry[0] is milestone
            ]
            reports[milestone.value] = step, tuple(fields)
            step += len(fields)
        return reports


@cache
def sequence_for(ending: str, failover: str | None, *rest: Any) -> StatusSequence:
    """Takes the fields of RunConditions, as they are stored."""
    run = RunConditions(Ending(ending), Failover(failover) if failover else None, *rest)
    entries = list(_steps(run))
    minor = _RESCHEDULED_AS.get(run.ending)
    if minor and (minor != _EXCEPTION or run.reschedule_after_watchdog):
        status = Report.RESCHEDULED if run.may_reschedule else Report.FAILED
        entries.append(TimedStatus(Milestone.ENDS, status, minor, f"Failed {minor}"))
        outcome = RunOutcome.RESCHEDULED if run.may_reschedule else RunOutcome.FAILED
        return StatusSequence(tuple(entries), outcome, minor)
    cause = entries[-1].minor
    entries += _finalize(run, entries[-1])
    if entries[-1].status is Report.DONE:
        return StatusSequence(tuple(entries), RunOutcome.DONE, _COMPLETE)
    if run.ending is Ending.SUCCESS:
        cause = entries[-1].minor
    return StatusSequence(tuple(entries), RunOutcome.FAILED, cause)


def _steps(run: RunConditions) -> Iterator[TimedStatus]:
    """The reports up to the step that fails, or up to the last upload."""
    ending = run.ending
    started, imported, executed, ends = Milestone

    yield TimedStatus(started, Report.MATCHED, "Assigned")
    if ending in (Ending.DIRECTORY_EXISTS, Ending.DIRECTORY, Ending.INITIALIZATION):
        return
    yield TimedStatus(started, Report.RUNNING, "Job Initialization")
    yield TimedStatus(started, Report.RUNNING, _SANDBOX)
    if ending is Ending.INPUT_SANDBOX:
        yield TimedStatus(ends, Report.RUNNING, f"Failed {_SANDBOX}")
        return
    if run.sandbox_lfns or ending is Ending.INPUT_SANDBOX_LFN:
        yield TimedStatus(started, Report.RUNNING, _SANDBOX_LFN)
    if ending is Ending.INPUT_SANDBOX_LFN:
        yield TimedStatus(ends, Report.RUNNING, f"Failed {_SANDBOX_LFN}")
        return
    yield TimedStatus(started, Report.RUNNING, _INPUT_DATA)
    if ending in (Ending.INPUT_DATA, Ending.CACHE_MISS):
        return
    if ending is Ending.MISSING_EXECUTABLE:
        yield TimedStatus(ends, Report.FAILED, _FAILED_AS[ending])
        return

    yield TimedStatus(imported, Report.RUNNING, "Application")
    if ending in (Ending.THREAD_INCOMPLETE, Ending.THREAD_ERROR, Ending.WATCHDOG):
        yield TimedStatus(ends, Report.FAILED, run.watchdog_error or _FAILED_AS[ending])
        return
    if ending in (Ending.PAYLOAD_ERROR, Ending.RESCHEDULE_ASKED):
        yield TimedStatus(ends, Report.COMPLETING, _WITH_ERRORS)
        if ending is Ending.RESCHEDULE_ASKED:
            yield TimedStatus(ends, Report.COMPLETING, "Going to reschedule job")
        return

    yield TimedStatus(executed, Report.COMPLETING, "Application Finished Successfully")
    yield TimedStatus(executed, Report.COMPLETING, "Uploading Output Sandbox")
    if ending is Ending.OUTPUT_SANDBOX:
        return
    yield TimedStatus(executed, Report.COMPLETING, "Output Sandbox Uploaded")
    if ending in (Ending.OUTPUT_DATA, Ending.MISSING_OUTPUT):
        yield TimedStatus(executed, Report.COMPLETING, _OUTPUT_DATA)
        yield TimedStatus(ends, Report.FAILED, _FAILED_AS[ending])
    elif run.has_output:
        yield TimedStatus(executed, Report.COMPLETING, _OUTPUT_DATA)
        yield TimedStatus(ends, Report.COMPLETING, "Output Data Uploaded")


def _finalize(run: RunConditions, last: TimedStatus) -> Iterator[TimedStatus]:
    ends, succeeded = Milestone.ENDS, run.ending is Ending.SUCCESS
    if run.failover is Failover.UNSENT:
        yield TimedStatus(ends, Report.FAILED, "Failed sending requests")
    elif succeeded:
        if run.failover is Failover.PENDING:
            yield TimedStatus(ends, Report.COMPLETED, _COMPLETE)
        yield TimedStatus(ends, Report.DONE, _COMPLETE)
    elif run.failover is Failover.PENDING:
        yield TimedStatus(ends, Report.FAILED, "Pending Requests")
    elif last.status is not Report.FAILED:
        yield TimedStatus(ends, Report.FAILED, last.minor)
