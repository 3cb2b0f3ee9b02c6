"""What will become of one run of a job. It is drawn once, at the match."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum, auto
from functools import cached_property, lru_cache

from gridfleet.common.distributions import Distribution
from gridfleet.common.rng import KeyedRng
from gridfleet.common.settings import Settings
from gridfleet.common.units import NEVER
from gridfleet.settings.faults import Outages, WorkOutcome
from gridfleet.settings.grid import ExitCodes, GridSettings
from gridfleet.settings.samples import Sample

RESCHEDULE_CODES = (222, 1502)
"""DIRAC's EWMSRESC, as an exit code and in full."""

FILE_OPEN_ERROR = 8028
"""CMSSW's exit code when neither the local replica nor any other can be opened."""

_PAST_WALL_LIMIT, _PAST_RUNNING_TIMEOUT = 50664, 71304
_WALL_CLOCK = "Job has exceeded maximum wall clock time"


class Milestone(IntEnum):
    """Named after the columns that hold their times."""

    STARTED = 1
    IMPORTED = 2
    EXECUTED = 3
    ENDS = 4


class Ending(StrEnum):
    """How the wrapper's script ends. Most are named after the setting that makes a step fail."""

    DIRECTORY_EXISTS = auto()
    DIRECTORY = auto()
    INITIALIZATION = auto()
    INPUT_SANDBOX = auto()
    INPUT_SANDBOX_LFN = auto()
    INPUT_DATA = auto()
    CACHE_MISS = auto()
    MISSING_EXECUTABLE = auto()
    THREAD_INCOMPLETE = auto()
    THREAD_ERROR = auto()
    WATCHDOG = auto()
    PAYLOAD_ERROR = auto()
    RESCHEDULE_ASKED = auto()
    MISSING_OUTPUT = auto()
    OUTPUT_SANDBOX = auto()
    OUTPUT_DATA = auto()
    SUCCESS = auto()


_BEFORE_PAYLOAD = (
    *(Ending.DIRECTORY_EXISTS, Ending.DIRECTORY, Ending.INITIALIZATION),
    *(Ending.INPUT_SANDBOX, Ending.INPUT_SANDBOX_LFN, Ending.INPUT_DATA),
)
_IN_PAYLOAD = (Ending.THREAD_INCOMPLETE, Ending.THREAD_ERROR, Ending.WATCHDOG)
_IN_UPLOAD = (Ending.OUTPUT_SANDBOX, Ending.OUTPUT_DATA)


class Failover(StrEnum):
    PENDING = auto()
    UNSENT = auto()


class Interruption(StrEnum):
    """How a run is ended from outside its script."""

    HELD = auto()
    VANISHED = auto()
    OUTAGE = auto()
    REMOVED = auto()
    IDLE_TOO_LONG = auto()
    RAN_TOO_LONG = auto()


class Payload(Settings):
    runtime: Distribution
    """Per event."""
    cores: int = 1
    failure_rate: float | None = None
    exit_codes: ExitCodes | None = None
    sampled: bool = True
    """Whether a site's samples stand for it. They do not for a chore."""


class Reads(Settings):
    """Where a job's input is stored: in these blocks' replicas, or else at one site."""

    dataset: str | None = None
    blocks: tuple[int, ...] = ()
    site: str | None = None
    """If None, the site at which the job runs."""


class Ad(Settings):
    """What Condor knows of a cluster of like jobs."""

    payload: Payload
    sites: tuple[str, ...]
    priority: int
    has_output: bool
    reads: Reads | None = None
    """None if no outage of storage can matter to it."""

    @cached_property
    def site_set(self) -> frozenset[str]:
        return frozenset(self.sites)


@lru_cache(maxsize=4096)
def read_ad(text: str) -> Ad:
    return Ad.model_validate_json(text)


@dataclass(slots=True)
class RunTimeline:
    started: int
    ends: int = 0
    ending: Ending = Ending.SUCCESS
    imported: int | None = None
    executed: int | None = None
    detail: str | None = None
    exit_code: int | None = None
    failover: Failover | None = None
    cut: Interruption | None = None
    silent_from: int | None = None
    silent_until: int | None = None

    def cut_short(self, cut: Interruption, at: int, exit_code: int | None = None) -> None:
        self.cut, self.ends, self.exit_code = cut, at, exit_code
        if self.imported is not None and self.imported > at:
            self.imported = None
        if self.executed is not None and self.executed > at:
            self.executed = None


@dataclass(frozen=True)
class WorkerNode:
    """A slot at one site."""

    grid: GridSettings
    failure_rate: float
    outages: Outages
    sample: Sample[int] | None = None
    """A measured job: the payload takes its time, and exits as it did."""
    replicas: Sequence[Sequence[Outages]] = ()
    """For each part of the job's input, the outages of each storage that holds it."""

    def run(self, ad: Ad, events: int, rng: KeyedRng, start: int, missed: list[int]) -> RunTimeline:
        line = RunTimeline(start, failover=self._failover(rng))
        self._script(line, ad, events, rng, missed)
        return self._exposed(line, start)

    def resume(
        self, ad: Ad, events: int, rng: KeyedRng, now: int, reached: Milestone, age: int
    ) -> RunTimeline:
        """A run that has gone well up to a milestone, which it passed `age` ago."""
        line = self._continue(ad, events, rng, now - age, reached)
        ahead = (line.imported, line.executed, line.ends)[reached - Milestone.STARTED :]
        if (overdue := now - next(time for time in ahead if time is not None)) > 0:
            # It is still in its step, so the step ends now and the later ones take their time.
            line = self._continue(ad, events, rng, now - age + overdue, reached)
        return self._exposed(line, now)

    def _continue(
        self, ad: Ad, events: int, rng: KeyedRng, start: int, reached: Milestone
    ) -> RunTimeline:
        line = RunTimeline(start, failover=self._failover(rng))
        if reached is Milestone.STARTED:
            self._script(line, ad, events, rng, [])
            return line
        line.imported = line.ends = start
        if reached is Milestone.IMPORTED:
            self._execute(line, ad, events, rng)
            self._upload(line, ad, rng)
        else:
            line.exit_code = 0
            self._upload(line, ad, rng, found=True)
        return line

    def _exposed(self, line: RunTimeline, since: int) -> RunTimeline:
        condor = self.grid.condor
        limits = {_PAST_RUNNING_TIMEOUT: condor.running_timeout}
        if condor.enforces_wall_limit:
            limits[_PAST_WALL_LIMIT] = self.grid.wrapper.wall_limit
        for exit_code, limit in limits.items():
            if limit < NEVER and line.ends > line.started + limit:
                line.cut_short(
                    Interruption.RAN_TOO_LONG, max(since, line.started + limit), exit_code
                )
        if outage := self.outages.failure(since, line.ends):
            line.cut_short(Interruption.OUTAGE, outage.end)
        return line

    def _failover(self, rng: KeyedRng) -> Failover | None:
        wrapper = self.grid.wrapper
        if rng.happens("sending requests", wrapper.failures.sending_requests):
            return Failover.UNSENT
        if rng.happens("pending requests", wrapper.pending_requests_rate):
            return Failover.PENDING
        return None

    def _script(
        self, line: RunTimeline, ad: Ad, events: int, rng: KeyedRng, missed: list[int]
    ) -> None:
        import_time = self.grid.wrapper.import_time.draw(rng, "import time")
        line.ends = self.outages.finish(line.started, import_time)
        if failed := self._first_failure(rng, _BEFORE_PAYLOAD):
            line.ending = failed
            return
        if missed:
            line.ending, line.detail = Ending.CACHE_MISS, str(missed)
            return
        reads = [_read(replicas, line.started, import_time) for replicas in self.replicas]
        if any(read.failure for read in reads):
            line.imported = line.ends
            line.ending, line.exit_code = Ending.PAYLOAD_ERROR, FILE_OPEN_ERROR
            return
        for read in reads:
            line.ends = max(line.ends, read.end)
        line.imported = line.ends
        if self._first_failure(rng, (Ending.MISSING_EXECUTABLE,)):
            line.ending, line.exit_code = Ending.MISSING_EXECUTABLE, 127
            return
        self._execute(line, ad, events, rng)
        self._upload(line, ad, rng)

    def _upload(self, line: RunTimeline, ad: Ad, rng: KeyedRng, *, found: bool = False) -> None:
        if line.ending is not Ending.SUCCESS or line.cut:
            return
        line.executed = line.ends
        export_time = self.grid.wrapper.export_time.draw(rng, "export time")
        line.ends = self.outages.finish(line.ends, export_time)
        may_lack = ad.has_output and not found
        if may_lack and rng.happens("missing output", self.grid.condor.missing_output_rate):
            line.ending, line.exit_code = Ending.MISSING_OUTPUT, 60302
        elif failed := self._upload_failure(ad, rng):
            line.ending, line.exit_code = failed, None

    def _upload_failure(self, ad: Ad, rng: KeyedRng) -> Ending | None:
        failed = self._first_failure(rng, _IN_UPLOAD if ad.has_output else _IN_UPLOAD[:1])
        if failed is Ending.OUTPUT_SANDBOX and self.grid.wrapper.sandbox_as_output_data:
            return failed if self._first_failure(rng, (Ending.OUTPUT_DATA,)) else None
        return failed

    def _execute(self, line: RunTimeline, ad: Ad, events: int, rng: KeyedRng) -> None:
        condor, wrapper, payload = self.grid.condor, self.grid.wrapper, ad.payload
        begins = line.ends
        if self.sample:
            runtime = self.sample.duration
        else:
            runtime = min(payload.runtime.draw(rng, "runtime") * events, NEVER)

        if failed := self._first_failure(rng, _IN_PAYLOAD):
            line.ending, runtime = failed, round(runtime * rng.uniform("failure time"))
            if failed is Ending.WATCHDOG:
                line.detail = rng.pick("watchdog error", wrapper.watchdog_errors)
        if runtime > wrapper.wall_limit and not condor.enforces_wall_limit:
            line.ending, line.detail = Ending.WATCHDOG, _WALL_CLOCK
            line.exit_code = _PAST_WALL_LIMIT
            runtime = wrapper.wall_limit
        line.ends = self.outages.finish(begins, runtime)

        def partway(purpose: str) -> int:
            return self.outages.finish(begins, round(runtime * rng.uniform(purpose)))

        if line.ending is Ending.SUCCESS:
            line.exit_code = self._exit_code(payload, rng)
            if line.exit_code:
                asked = line.exit_code in RESCHEDULE_CODES
                line.ending = Ending.RESCHEDULE_ASKED if asked else Ending.PAYLOAD_ERROR
        if rng.happens("hold", condor.hold_rate):
            line.cut_short(Interruption.HELD, partway("hold time"))
        elif rng.happens("vanish", condor.vanish_rate):
            line.cut_short(Interruption.VANISHED, partway("vanish time"))
        elif rng.happens("stall", condor.stall_rate):
            line.silent_from = partway("stall time")
            line.silent_until = min(line.silent_from + condor.stall_duration, NEVER)
            line.ends = self.outages.finish(begins, runtime + condor.stall_duration)

    def _exit_code(self, payload: Payload, rng: KeyedRng) -> int:
        if self.sample:
            return self.sample.failure or 0
        rate = self.failure_rate if payload.failure_rate is None else payload.failure_rate
        if rng.happens("payload failure", rate):
            return rng.pick("exit code", payload.exit_codes or self.grid.condor.exit_codes)
        return 0

    def _first_failure(self, rng: KeyedRng, steps: tuple[Ending, ...]) -> Ending | None:
        for step in steps:
            if step in self._risks and rng.happens(step, self._risks[step]):
                return step
        return None

    @cached_property
    def _risks(self) -> dict[str, float]:
        risks = {step: share for step, share in self.grid.wrapper.failures if share}
        if self.grid.wrapper.enters_existing_directory:
            risks.pop(Ending.DIRECTORY_EXISTS, None)
        return risks


def _read(replicas: Sequence[Outages], start: int, work: int) -> WorkOutcome:
    """The replica that is first to deliver serves. The read fails only if all of them do."""
    passages = (outages.passage(start, work) for outages in replicas)
    return min(passages, key=lambda passage: (passage.failure is not None, passage.end))
