"""Work as a scenario declares it, at each of the four levels at which it may enter."""

import re
from typing import Annotated

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from gridfleet.common.distributions import Distribution
from gridfleet.common.rng import child_key, key_of
from gridfleet.common.settings import (
    Choice,
    Count,
    Duration,
    Name,
    Names,
    Positive,
    Settings,
    Share,
    Size,
    Unit,
    setting,
    state_of,
)
from gridfleet.common.states import JOB, NODE, PUBLICATION, REQUEST, TRANSFER
from gridfleet.common.units import parse_rate
from gridfleet.settings.grid import ExitCodes, Hash, SampleFile

MAX_FILES_PER_JOB = 1000
MAX_RUNS = 1_000_000
MAX_CORES = 4096

Rate = Annotated[str, BeforeValidator(lambda text: parse_rate(str(text)) and text), Unit("rate")]
Priority = Annotated[Count, Field(le=999_999)]
Files = Annotated[Count, Field(le=MAX_FILES_PER_JOB)]
Cores = Annotated[Positive, Field(le=MAX_CORES)]
RequestStatus = Annotated[str, state_of(REQUEST), Unit("request status")]
JobState = Annotated[str, state_of(JOB), Unit("job state")]
TransferState = Annotated[str, state_of(TRANSFER), Unit("transfer state")]

OK = "ok"
"""The result of work that has succeeded."""


def _result(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f'expected an error in quotes, or "{OK}"')
    successes = (OK, "success", "succeeded", "done", "finished", "0")
    return OK if str(value).strip().lower() in successes else str(value)


Result = Annotated[Name, BeforeValidator(_result)]
JobResult = Annotated[Result, AfterValidator(lambda text: re.sub(r"\b[ -]", "_", text.lower()))]


class Dataset(Settings):
    """Input of requests. Its files are all alike."""

    name: Name = setting("dataset", "Requests name it with `input_dataset`.")
    files: Annotated[Count, Field(le=5_000_000)] = setting(100, "How many files it has.")
    files_per_block: Positive = setting(25, "A block is placed, and made an element, as a whole.")
    events_per_file: Positive = setting(10_000, "Events in each file.")
    lumis_per_file: Positive = setting(10, "Luminosity sections in each file.")
    file_size: Size = setting("2GB", "What HPSS has to read and to cache.")
    sites: Names = setting([], "Where it is to begin with. If empty: somewhere off these sites.")
    tape: bool = setting(False, "Jobs must stage their input files from HPSS.")

    @property
    def blocks(self) -> int:
        return -(-self.files // self.files_per_block)

    def block(self, number: int) -> range:
        """The numbers of a block's files. Both count from 0."""
        first = number * self.files_per_block
        return range(first, min(first + self.files_per_block, self.files))

    def file_key(self, number: int) -> int:
        return child_key(key_of(f"dataset {self.name}"), number)


class CampaignSpec(Settings):
    name: Name = setting("campaign", "Requests name it with `campaign`.")
    partial_copy: Share = setting(1, "The share of input files in place at which `staging` ends.")


class Spacing(Choice):
    EVEN = "even"
    POISSON = "poisson"


class Work(Settings):
    name: Name = setting("work", "Ids are the name, or name/1, name/2, ... for several.")
    count: Count | None = setting(None, "How many: 1 if left out, or no limit for a stream.")
    at: Duration = setting("0s", "When it arrives, or when its stream begins.")
    rate: Rate | None = setting(None, 'Makes it a stream, such as `"200/h"`.')
    lasts: Duration | None = setting(
        None, "How long the stream lasts. If left out: until `count` or `until`.", alias="for"
    )
    arrivals: Spacing = setting("even", "How a stream's arrivals are spaced.")
    attempt: Annotated[Positive, Field(le=1_000_000)] = setting(1, "The attempt that it starts on.")
    age: Duration = setting("0s", "How long it has been in the state that it starts in.")

    def id_of(self, number: int) -> str:
        single = self.rate is None and self.count in (None, 1)
        return self.name if single else f"{self.name}/{number}"

    def makes(self, id_: str) -> bool:
        """Whether one of its arrivals has this id."""
        last = id_.rpartition("/")[2]
        number = int(last) if last.isdecimal() and len(last) < 18 else 1
        within = number >= 1 and (self.count is None or number <= self.count)
        return self.id_of(number) == id_ and (id_ == self.name or within)


class JobWork(Work):
    """Work that runs jobs."""

    site_whitelist: Names = setting([], "Where its jobs may run. Empty means anywhere.")
    site_blacklist: Names = setting([], "Where its jobs may not run.")
    priority: Priority = setting(8000, "Higher goes first.")
    queue: Name = setting("default", "Its CRS queue.")
    failure_rate: Share | None = setting(None, "Overrides that of the site and of `grid.condor`.")
    exit_codes: ExitCodes | None = setting(None, "Overrides `grid.condor.exit_codes`.")
    max_tries: Count = setting(2, "How often a job is staged again after a cache miss.")


class TransferWork(Work):
    """Work that makes transfers."""

    user: Name = setting("user", "FTS jobs are made per user and link.")
    destination: Name | None = setting(None, "Where its files go. If left out: the first site.")
    publish: bool = setting(True, "Publish its files in DBS.")


class StorageType(Choice):
    HPSS = "HPSS"
    DCACHE = "DCACHE"
    NFS = "NFS"
    LOCAL = "LOCAL"


class Input(Settings):
    type: StorageType = setting(
        "NFS", "Only `HPSS` is staged from tape before the job takes a slot."
    )
    path: Name | None = setting(None, "Jobs that name one path read one file; else each its own.")
    size: Size = setting("2GB", "What HPSS has to read and to cache.")


def _inputs_from_count(value: object) -> object:
    if isinstance(value, int) and not isinstance(value, bool):
        if not 0 <= value <= MAX_FILES_PER_JOB:
            raise ValueError(f"a job has 0 to {MAX_FILES_PER_JOB} inputs")
        return [{}] * value
    return value


Inputs = Annotated[
    tuple[Input, ...], Field(max_length=MAX_FILES_PER_JOB), BeforeValidator(_inputs_from_count)
]
_INPUTS = "Each job's input files: a number, or a list of tables."


class TraceColumns(Settings):
    time: Name = setting("time", "When it arrives: a date and time, or seconds after `at`.")

    @property
    def renamed(self) -> list[str]:
        return [key for key, heading in self if heading != key]


class TransferColumns(TraceColumns):
    source: Name = setting("source", "The site that the file comes from.")
    destination: Name = setting("destination", "The site that it goes to.")
    size: Name = setting("size", "Bytes, unless a unit is given.")


class JobColumns(TraceColumns):
    site: Name = setting("site", "Where the job runs, if the entry's site lists allow that.")
    cores: Name = setting("cores", "Weighs core-hours.")
    runtime: Name = setting("runtime", "Of its payload: seconds, unless a unit is given.")
    exit_code: Name = setting("exit_code", "0 for a success. `failure_rate` overrides it.")


class TracePlace(Settings):
    """The rows of a trace that are on one link, or at one site."""

    sites: Annotated[tuple[str, ...], Unit("list of text")] = setting(
        [], "The link's ends, or the site. Empty text stands for the entry's own."
    )
    rows: Count = setting(0, "How many.")
    first: Duration = setting("0s", "The time of the first, after the entry's `at`.")
    last: Duration = setting("0s", "The time of the last, after the entry's `at`.")
    mean: Count | None = setting(None, "Their mean size in bytes, or runtime in milliseconds.")
    largest: Count | None = setting(None, "Their largest size or runtime, in the same unit.")


class TraceSummary(Settings):
    """Filled in when a trace is read, so that a run's scenario says what its trace held."""

    hash: Hash = setting("", "Of the rows. If it is given, other rows are refused.")
    places: tuple[TracePlace, ...] = setting([], "")

    @property
    def rows(self) -> int:
        return sum(place.rows for place in self.places)


class TraceableWork(Work):
    """Work that may come from a trace."""

    trace: SampleFile = setting(
        "", "A [CSV file](../guides/import.md#traces) with a row for each item."
    )
    trace_summary: TraceSummary | None = setting(None, "")

    @property
    def traced_places(self) -> tuple[TracePlace, ...]:
        return self.trace_summary.places if self.trace_summary else ()


_COLUMNS = "What the trace calls its columns, in any letter case."


class TransferSpec(TraceableWork, TransferWork):
    """Bare transfers. They come with their metadata."""

    source: Name | None = setting(None, "If left out: the first other site.")
    size: Size = setting("1GB", "Of each file.")
    state: TransferState = setting("NEW", "The state that it starts in.")
    publication: Annotated[str, state_of(PUBLICATION), Unit("publication state")] | None = setting(
        None, "For one that starts `DONE`: its publication's state, if not `NEW`."
    )
    result: Result | None = setting(
        None,
        'For one that starts `ACQUIRED`: the error, or `"ok"`, that waits for the Reporter. '
        "For one that starts `RETRY` or `FAILED`, or whose publication does: its error.",
    )
    fts_result: Result | None = setting(
        None, 'For one that starts `ACQUIRED`: the error, or `"ok"`, that waits for fts_monitor.'
    )
    submitted: bool = setting(
        True, "If false, one that starts `ACQUIRED` has not reached FTS, as after a crash."
    )
    columns: TransferColumns = setting({}, _COLUMNS)

    def ends_of(self, place: TracePlace) -> tuple[str, str]:
        source, destination = place.sites
        return source or str(self.source), destination or str(self.destination)


class JobSpec(TraceableWork, JobWork):
    """Bare CRS jobs. They make no transfers."""

    file: Name | None = setting(None, "A CRS job description file. Other keys override it.")
    runtime: Distribution = setting("1h", "Of the payload.")
    cores: Cores = setting(1, "Weighs core-hours. A job takes one slot, whatever its cores.")
    inputs: Inputs = setting(1, _INPUTS)
    outputs: Files = setting(1, "Each job's output files.")
    submit: bool = setting(True, "If false, it stays `CREATED` until an operator submits it.")
    local: bool = setting(False, "A local job reports nothing to DIRAC.")
    external: bool = setting(False, "It waits in `Matched` for a wrapper outside gridfleet.")
    stall_timers: bool = setting(False, "An external job is `Stalled` and `Failed` for silence.")
    auto_remove: bool = setting(False, "Drop it from the list of jobs when `DONE`. History stays.")
    commands: Annotated[dict[str, str], Unit("table of text")] = setting(
        {}, "Recorded for `job show`, and never run."
    )
    state: JobState = setting("CREATED", "The state that it starts in.")
    result: JobResult | None = setting(
        None,
        'For one that starts in a slot: how its run has just ended. It is `"ok"`, an exit code, '
        '`"held"`, `"vanished"`, `"missing_output"` or a step of `grid.wrapper.failures`. '
        "For one that starts `ERROR`: its exit code.",
    )
    columns: JobColumns = setting({}, _COLUMNS)


class TaskSpec(JobWork, TransferWork):
    """A CRAB task: one node per job."""

    jobs: Count = setting(10, "Its nodes.")
    runtime: Distribution = setting("1h", "Of each payload.")
    cores: Cores = setting(1, "Weighs core-hours. A job takes one slot, whatever its cores.")
    inputs: Inputs = setting(0, _INPUTS)
    outputs_per_job: Files = setting(1, "Each is one transfer.")
    output_size: Size = setting("1GB", "Of each output.")
    release_every: Duration = setting("0s", "Holds node N until N times this after submission.")
    failure_limit: Count | None = setting(
        None, "Abort it (exit 3) once more nodes than this have ended, and most of them failed."
    )
    state: Annotated[str, state_of(NODE), Unit("node state")] = setting(
        "UNSUBMITTED", "The state that its nodes start in."
    )
    job_state: JobState | None = setting(
        None, "For nodes that start `RUNNING`: their jobs' state, if not `QUEUED`."
    )
    transfer_state: TransferState | None = setting(
        None, "For nodes that start `TRANSFERRING`: their transfers' state, if not `NEW`."
    )
    job_result: JobResult | None = setting(None, "With `job_state`: as `result` of bare jobs.")
    transfer_result: Result | None = setting(
        None, "With `transfer_state`: as `result` of bare transfers."
    )


class Algorithm(Choice):
    EVENT_BASED = "EventBased"
    EVENT_AWARE_LUMI_BASED = "EventAwareLumiBased"
    LUMI_BASED = "LumiBased"
    FILE_BASED = "FileBased"
    HARVEST = "Harvest"


def _runs(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """Gives one message, where pydantic gives one for each type of the union."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(
            f"expected 1 to {MAX_RUNS:,} runs: their number, or a list of each one's lumis"
        ) from None


Runs = Annotated[
    Annotated[Positive, Field(le=MAX_RUNS)]
    | Annotated[tuple[Positive, ...], Field(min_length=1, max_length=MAX_RUNS)],
    WrapValidator(_runs),
    Unit("integer from 1, or a list of them"),
]


class Processing(Settings):
    """How one task of a request is split into jobs, and what they cost."""

    splitting: Algorithm = setting(
        "EventAwareLumiBased", "How input is split. A task with no input is always `EventBased`."
    )
    events_per_job: Positive | None = setting(None, "If left out: twelve hours' worth.")
    events_per_lumi: Positive | None = setting(
        None, "`events_per_job` is rounded to whole luminosity sections of this size."
    )
    lumis_per_job: Positive = setting(8, "For `LumiBased`.")
    files_per_job: Annotated[Positive, Field(le=MAX_FILES_PER_JOB)] = setting(1, "For `FileBased`.")
    runs: Runs = setting(
        1,
        "The runs in its input: their number, or a list of each one's luminosity sections, which "
        "is scaled to the input. A later task that leaves it at 1 has the runs of what it reads.",
    )
    filter_efficiency: Annotated[Share, Field(gt=0)] = setting(1, "The share of events kept.")
    time_per_event: Distribution = setting("12s", "Drawn once per job.")
    size_per_event: Size = setting("512kB", "Of the output.")
    cores: Cores = setting(1, "Weighs core-hours. A job takes one slot, whatever its cores.")
    keep_output: bool = setting(True, "If false, its output is transferred but not published.")


class ChainStep(Processing):
    """A later task of a TaskChain. It reads the output of an earlier one."""

    name: Name = setting(..., "Unique within the request.")
    input: Name | None = setting(None, "The task that feeds it. If left out: the one before.")


class Cost(Settings):
    """What a Resubmission's jobs cost, where that differs from its original's."""

    task: Name | None = setting(None, "The original's task that it is for. If left out: all.")
    time_per_event: Distribution | None = setting(None, "Jobs keep their number of events.")
    cores: Cores | None = setting(None, "Weighs core-hours.")


class RequestSpec(Processing, JobWork, TransferWork):
    """A ReqMgr2 request. The splitting keys describe its first task."""

    file: Name | None = setting(None, "A ReqMgr2 JSON file. Other keys override it.")
    events: Count | None = setting(None, "To generate; 100000 if it has no other input.")
    input_dataset: Name | None = setting(None, "To read, declared under `[[datasets]]`.")
    resubmits: Name | None = setting(
        None, "Makes it a Resubmission of this request's failed nodes."
    )
    initial_task: Name | None = setting(
        None, "For a Resubmission: rerun only from this task. It may be a path of WMCore's tasks."
    )
    costs: Annotated[tuple[Cost, ...], Field(max_length=1000)] = setting([], "")
    task: Name = setting("Task1", "The name of its first task.")
    chain: Annotated[tuple[ChainStep, ...], Field(max_length=100)] = setting([], "")
    team: Name = setting("mc", "An agent pulls it only if it works for this team.")
    campaign: Name | None = setting(None, "Sets how much input must be in place; else all of it.")
    trust_sitelists: bool = setting(False, "Jobs may run where their input is not.")
    copies: Positive = setting(1, "Sites at which each input block is placed.")
    keep_together: bool = setting(False, "Place all input blocks at the same sites.")
    whole_dataset: bool = setting(False, "One element for all input, placed together.")
    jobs_per_element: Positive = setting(1000, "For a request with no input.")
    cleanup_time: Distribution = setting("10m", "Of each log collection and cleanup job.")
    state: RequestStatus = setting("new", "The status that it starts in.")
    placed: Share | None = setting(
        None, "For one that starts `staging`: the share of its input files that has arrived."
    )


AnyWork = RequestSpec | TaskSpec | JobSpec | TransferSpec

KINDS: dict[str, type[AnyWork]] = {
    "requests": RequestSpec,
    "tasks": TaskSpec,
    "jobs": JobSpec,
    "transfers": TransferSpec,
}
