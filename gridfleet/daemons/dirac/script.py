"""What DIRAC's JobWrapper reports, step by step, for each way that a run can go."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any, NamedTuple

from gridfleet.common.states import Report
from gridfleet.daemons.grid.status_log import Note
from gridfleet.daemons.grid.timeline import Ending, Failover, Milestone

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


class Fate(Enum):
    DONE = auto()
    FAILED = auto()
    RESCHEDULED = auto()


class Circumstances(NamedTuple):
    ending: Ending
    failover: Failover | None
    watchdog_error: str | None
    sandbox_lfns: bool
    has_output: bool
    reschedule_after_watchdog: bool
    may_reschedule: bool
    """It has reschedules left."""


class Entry(NamedTuple):
    milestone: Milestone
    status: Report
    minor: str
    application: str | None = None


@dataclass(frozen=True, eq=False)
class Script:
    entries: tuple[Entry, ...]
    fate: Fate
    cause: str

    @cached_property
    def said_at(self) -> dict[int, tuple[int, tuple[Note, ...]]]:
        """By milestone: the step of its first report, and all of its reports."""
        said, step = {}, _FIRST_STEP
        for milestone in Milestone:
            notes = [Note(*entry[1:], SOURCE) for entry in self.entries if entry[0] is milestone]
            said[milestone.value] = step, (*notes,)
            step += len(notes)
        return said


@cache
def script_for(ending: str, failover: str | None, *rest: Any) -> Script:
    """Takes the fields of Circumstances, as they are stored."""
    run = Circumstances(Ending(ending), Failover(failover) if failover else None, *rest)
    entries = list(_steps(run))
    minor = _RESCHEDULED_AS.get(run.ending)
    if minor and (minor != _EXCEPTION or run.reschedule_after_watchdog):
        status = Report.RESCHEDULED if run.may_reschedule else Report.FAILED
        entries.append(Entry(Milestone.ENDS, status, minor, f"Failed {minor}"))
        fate = Fate.RESCHEDULED if run.may_reschedule else Fate.FAILED
        return Script((*entries,), fate, minor)
    cause = entries[-1].minor
    entries += _finalize(run, entries[-1])
    if entries[-1].status is Report.DONE:
        return Script((*entries,), Fate.DONE, _COMPLETE)
    return Script(
        (*entries,), Fate.FAILED, entries[-1].minor if run.ending is Ending.SUCCESS else cause
    )


def _steps(run: Circumstances) -> Iterator[Entry]:
    """The reports up to the step that fails, or up to the last upload."""
    ending = run.ending
    started, imported, executed, ends = Milestone

    yield Entry(started, Report.MATCHED, "Assigned")
    if ending in (Ending.DIRECTORY_EXISTS, Ending.DIRECTORY, Ending.INITIALIZATION):
        return
    yield Entry(started, Report.RUNNING, "Job Initialization")
    yield Entry(started, Report.RUNNING, _SANDBOX)
    if ending is Ending.INPUT_SANDBOX:
        yield Entry(ends, Report.RUNNING, f"Failed {_SANDBOX}")
        return
    if run.sandbox_lfns or ending is Ending.INPUT_SANDBOX_LFN:
        yield Entry(started, Report.RUNNING, _SANDBOX_LFN)
    if ending is Ending.INPUT_SANDBOX_LFN:
        yield Entry(ends, Report.RUNNING, f"Failed {_SANDBOX_LFN}")
        return
    yield Entry(started, Report.RUNNING, _INPUT_DATA)
    if ending in (Ending.INPUT_DATA, Ending.CACHE_MISS):
        return
    if ending is Ending.MISSING_EXECUTABLE:
        yield Entry(ends, Report.FAILED, _FAILED_AS[ending])
        return

    yield Entry(imported, Report.RUNNING, "Application")
    if ending in (Ending.THREAD_INCOMPLETE, Ending.THREAD_ERROR, Ending.WATCHDOG):
        yield Entry(ends, Report.FAILED, run.watchdog_error or _FAILED_AS[ending])
        return
    if ending in (Ending.PAYLOAD_ERROR, Ending.RESCHEDULE_ASKED):
        yield Entry(ends, Report.COMPLETING, _WITH_ERRORS)
        if ending is Ending.RESCHEDULE_ASKED:
            yield Entry(ends, Report.COMPLETING, "Going to reschedule job")
        return

    yield Entry(executed, Report.COMPLETING, "Application Finished Successfully")
    yield Entry(executed, Report.COMPLETING, "Uploading Output Sandbox")
    if ending is Ending.OUTPUT_SANDBOX:
        return
    yield Entry(executed, Report.COMPLETING, "Output Sandbox Uploaded")
    if ending in (Ending.OUTPUT_DATA, Ending.MISSING_OUTPUT):
        yield Entry(executed, Report.COMPLETING, _OUTPUT_DATA)
        yield Entry(ends, Report.FAILED, _FAILED_AS[ending])
    elif run.has_output:
        yield Entry(executed, Report.COMPLETING, _OUTPUT_DATA)
        yield Entry(ends, Report.COMPLETING, "Output Data Uploaded")


def _finalize(run: Circumstances, last: Entry) -> Iterator[Entry]:
    ends, succeeded = Milestone.ENDS, run.ending is Ending.SUCCESS
    if run.failover is Failover.UNSENT:
        yield Entry(ends, Report.FAILED, "Failed sending requests")
    elif succeeded:
        if run.failover is Failover.PENDING:
            yield Entry(ends, Report.COMPLETED, _COMPLETE)
        yield Entry(ends, Report.DONE, _COMPLETE)
    elif run.failover is Failover.PENDING:
        yield Entry(ends, Report.FAILED, "Pending Requests")
    elif last.status is not Report.FAILED:
        yield Entry(ends, Report.FAILED, last.minor)
