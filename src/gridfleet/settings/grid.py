"""The grid: `[[sites]]` and `[[links]]`, and the `[grid.*]` tables of the services."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, PlainSerializer, WrapValidator

from gridfleet.common.distributions import Distribution
from gridfleet.common.settings import (
    Choice,
    Count,
    Duration,
    Listed,
    Mix,
    Name,
    Positive,
    Settings,
    Share,
    SizeLimit,
    Timeout,
    Unit,
    Weight,
    setting,
)
from gridfleet.common.units import NEVER

Errors = Annotated[dict[Name, Weight], Mix, Unit("table of text = weight")]
ExitCodes = Annotated[dict[Positive, Weight], Mix, Unit("table of exit code = weight")]
ExitCodeList = Annotated[tuple[Positive, ...], Listed, Unit("list of exit codes")]
_ANY = (0,)
ExitCodeFilter = Annotated[
    tuple[Positive, ...],
    Listed,
    WrapValidator(lambda value, read: _ANY if Choice.spelt(value) == "any" else read(value)),
    PlainSerializer(lambda codes: "any" if codes == _ANY else list(codes)),
    Unit('list of exit codes or "any"'),
]
SampleFile = Annotated[str, Field(max_length=4096), Unit("path")]
Hash = Annotated[str, Unit("text")]

_COLUMNS = "What the file of samples calls its columns, in any letter case."
_HASH = "Of the samples' content. A run records it; if it is given, other content is refused."


def includes(codes: ExitCodeFilter, exit_code: int | None) -> bool:
    """A shell keeps only the low 8 bits of an exit code, so those match too."""
    return codes == _ANY or any(exit_code in (code, code & 255) for code in codes)


DISK = "_Disk"
DEFAULT_SLOTS = 100


def host_of(endpoint: str) -> str:
    """The site that an endpoint stores for: T1_US_FNAL_Disk is T1_US_FNAL's, and runs no job."""
    return endpoint.removesuffix(DISK)


def link_name(source: str, destination: str) -> str:
    return f"{host_of(source)}->{host_of(destination)}"


def on_link(pattern: tuple[str, str], source: str, destination: str) -> bool:
    ends = zip(pattern, (source, destination), strict=True)
    return all(wanted == "*" or host_of(wanted) == host_of(end) for wanted, end in ends)


class Site(Settings):
    name: Name = setting("T2_XX_Default", "A name that ends in `_Disk` is storage only.")
    slots: Count | None = setting(None, f"Jobs that can run at once; {DEFAULT_SLOTS} if left out.")
    failure_rate: Share | None = setting(None, "Overrides `grid.condor.failure_rate` here.")


class FtsColumns(Settings):
    source: Name = setting("source", "The site that the file came from.")
    destination: Name = setting("destination", "The site that it went to.")
    duration: Name = setting("duration", "Of one attempt: seconds, unless a unit is given.")
    error: Name = setting("error", "Empty for a success.")


class CondorColumns(Settings):
    site: Name = setting("site", "Where the job ran.")
    runtime: Name = setting("runtime", "Of its payload: seconds, unless a unit is given.")
    exit_code: Name = setting("exit_code", "0 for a success.")


class RucioSettings(Settings):
    """Input placement. Rucio retries by itself, so under any outage its copies wait."""

    duration: Distribution = setting("10m", "To copy one file.")
    slots_per_site: Positive = setting(200, "Copies into one site at once.")


class HpssSettings(Settings):
    """The tape system."""

    drives: Positive = setting(20, "Files that can be recalled at once.")
    mount: Distribution = setting("3m", "Per recall: mount, seek and dismount.")
    read_rate: SizeLimit = setting("250MB", "Per second and drive.")
    cache: SizeLimit = setting("1PB", "When it is full, the files recalled first are evicted.")
    failure_rate: Share = setting(0, "Recalls that fail: the file and its job go to `ERROR`.")
    loss_rate: Share = setting(0, "Stage requests that are dropped: the file goes to `UNKNOWN`.")


class CondorSettings(Settings):
    """The batch system and its payloads. Rates are per run of a job."""

    failure_rate: Share = setting(0, "Payloads that run their full time and exit non-zero.")
    exit_codes: ExitCodes = setting(
        {"8021": 4, "8028": 3, "50115": 2, "60307": 1},
        "The mix that they exit with. These are all recoverable; 222 asks for a reschedule.",
    )
    missing_output_rate: Share = setting(0, "Payloads that exit 0 with no output: `NOT_FOUND`.")
    hold_rate: Share = setting(0, "Runs that Condor holds partway: `HELD`.")
    vanish_rate: Share = setting(0, "Runs that vanish from Condor partway: `ERROR`.")
    stall_rate: Share = setting(0, "Runs that freeze partway, silent and holding their slot.")
    stall_duration: Timeout = setting("never", "When a frozen run carries on.")
    idle_timeout: Annotated[Timeout, Field(gt=0)] = setting(
        "never", "A run that has waited this long in Condor for a slot is removed: `ERROR`."
    )
    idle_exit_code: Positive = setting(50665, "The exit code of a run that `idle_timeout` ends.")
    running_timeout: Timeout = setting(
        "never", "A run that holds its slot for longer, frozen or not, is removed with 71304."
    )
    enforces_wall_limit: bool = setting(
        False, "`grid.wrapper.wall_limit` counts from the match, and ends frozen runs too."
    )
    samples: SampleFile = setting("", "A CSV file of measured jobs, to replay site by site.")
    columns: CondorColumns = setting({}, _COLUMNS)
    samples_hash: Hash = setting("", _HASH)


class WrapperFailures(Settings):
    """The share of runs in which each step of the job wrapper fails."""

    directory_exists: Share = setting(0, "Rescheduled: `Working Directory already exists`.")
    directory: Share = setting(0, "Rescheduled: `Could Not Create Working Directory`.")
    initialization: Share = setting(0, "Rescheduled: `Job Wrapper Initialization`.")
    input_sandbox: Share = setting(0, "`Failed Downloading InputSandbox`, then rescheduled.")
    input_sandbox_lfn: Share = setting(
        0, "`Failed Downloading InputSandbox LFN(s)`, then rescheduled."
    )
    input_data: Share = setting(0, "Rescheduled: `Input Data Resolution`.")
    missing_executable: Share = setting(0, "Failed: `Application not found`.")
    thread_incomplete: Share = setting(0, "Failed: `Application thread did not complete`.")
    thread_error: Share = setting(0, "Failed: `Application thread failed`.")
    watchdog: Share = setting(0, "Failed, with one of `watchdog_errors`.")
    output_sandbox: Share = setting(0, "Rescheduled: `Uploading Outputs`.")
    output_data: Share = setting(0, "Failed: `Uploading Output Data`, then rescheduled.")
    sending_requests: Share = setting(0, "Failed: `Failed sending requests`.")


class WrapperSettings(Settings):
    """What happens around the payload on the worker node."""

    import_time: Distribution = setting("1m", "From the match to the payload's start.")
    export_time: Distribution = setting("1m", "From the payload's end to the slot's release.")
    heartbeat: Annotated[Duration, Field(gt=0)] = setting("30m", "Between heartbeats.")
    wall_limit: Timeout = setting("never", "A payload that runs longer is killed with 50664.")
    watchdog_errors: Errors = setting(
        {"Watchdog identified this job as stalled": 1}, "The mix of the watchdog's errors."
    )
    sandbox_lfns: bool = setting(False, "Input sandboxes name LFNs, which adds a report.")
    enters_existing_directory: bool = setting(
        False, "A run that meets `failures.directory_exists` carries on, as in DIRAC 9."
    )
    sandbox_as_output_data: bool = setting(
        False, "An output sandbox that fails is uploaded as output data instead, as in DIRAC 9."
    )
    pending_requests_rate: Share = setting(0, "Runs that end with failover requests pending.")
    failover_time: Distribution = setting("30m", "Until those are done: `Completed` to `Done`.")
    failures: WrapperFailures = setting({}, "")


class FtsSettings(Settings):
    """The File Transfer Service. Its own retries are off."""

    duration: Distribution = setting("10m", "Of one attempt, good or bad, once it has a slot.")
    throughput: SizeLimit = setting(
        "unlimited", "Per second and file: adds size / throughput to the duration."
    )
    failure_rate: Share = setting(0, "Attempts that fail.")
    errors: Errors = setting(
        {"HTTP 500 from the destination": 2, "connection reset by peer": 3},
        "The mix that they fail with. These are recoverable: see `daemons.reporter`.",
    )
    slots_per_link: Positive = setting(130, "Files in flight on one link.")
    queue_timeout: Timeout = setting("never", "A file that waits longer for a slot is cancelled.")
    samples: SampleFile = setting("", "A CSV file of measured transfers, to replay link by link.")
    columns: FtsColumns = setting({}, _COLUMNS)
    samples_hash: Hash = setting("", _HASH)


class Link(Settings):
    """Overrides `[grid.fts]` and its samples between two sites. The later wins, key by key."""

    name: Name | None = setting(None, "Names it in `extends` and in `--set`.")
    source: Name = setting("*", "A site, or `*` for any.")
    destination: Name = setting("*", "A site, or `*` for any.")
    duration: Distribution | None = setting(None, "As in `grid.fts`.")
    throughput: SizeLimit | None = setting(None, "As in `grid.fts`.")
    bandwidth: SizeLimit | None = setting(
        None, "Per second, shared equally among all the copies that move through this entry."
    )
    failure_rate: Share | None = setting(None, "As in `grid.fts`.")
    errors: Errors | None = setting(None, "As in `grid.fts`.")
    slots_per_link: Positive | None = setting(None, "As in `grid.fts`.")
    queue_timeout: Timeout | None = setting(None, "As in `grid.fts`.")

    @property
    def limits_bandwidth(self) -> bool:
        return self.bandwidth is not None and self.bandwidth < NEVER

    def matches(self, source: str, destination: str) -> bool:
        return on_link((self.source, self.destination), source, destination)


def bottleneck(links: Sequence[Link], source: str, destination: str) -> int | None:
    """The place of the entry whose bandwidth a link shares: the last that matches and gives one."""
    for place, link in reversed(list(enumerate(links))):
        if link.bandwidth is not None and link.matches(source, destination):
            return place if link.limits_bandwidth else None
    return None


class DbsSettings(Settings):
    """The dataset catalogue."""

    failure_rate: Share = setting(0, "Attempts to insert a block that fail.")
    errors: Errors = setting({"DBS is unavailable": 1}, "The mix that they fail with.")


class GridSettings(Settings):
    rucio: RucioSettings = setting({}, "")
    hpss: HpssSettings = setting({}, "")
    condor: CondorSettings = setting({}, "")
    wrapper: WrapperSettings = setting({}, "")
    fts: FtsSettings = setting({}, "")
    dbs: DbsSettings = setting({}, "")
