"""The timeline and outcome of one job run, which are drawn when it is matched to a slot."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum, auto
from functools import cached_property, lru_cache

from gridfleet.common.distributions import Distribution
from gridfleet.common.rng import KeyedRng
from gridfleet.common.settings import Settings
from gridfleet.common.units import NEVER
from gridfleet.settings.calendars import Outages
from gridfleet.settings.faults import WorkOutcome
from gridfleet.settings.grid import ExitCodes, GridSettings
from gridfleet.settings.samples import Sample
from gridfleet.settings.work import OK

RESCHEDULE_CODES = (222, 1502)
"""DIRAC's EWMSRESC, as an exit code and in full."""

FILE_OPEN_ERROR = 8028
"""CMSSW's exit code when neither the local replica nor any other can be opened."""

_PAST_WALL_LIMIT, _PAST_RUNNING_TIMEOUT = 50664, 71304
_NO_EXECUTABLE, _NO_OUTPUT = 127, 60302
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


_LOSSES = (Interruption.HELD, Interruption.VANISHED)
RESULTS_AFTER: dict[Milestone, tuple[str, ...]] = {
    Milestone.STARTED: (OK, *_LOSSES, *_BEFORE_PAYLOAD),
    Milestone.IMPORTED: (OK, *_LOSSES, Ending.MISSING_EXECUTABLE, *_IN_PAYLOAD),
    Milestone.EXECUTED: (OK, *_LOSSES, Ending.MISSING_OUTPUT, *_IN_UPLOAD),
}
"""The ends that a scenario can give a run after each milestone, besides a payload's exit code."""


class Payload(Settings):
    runtime: Distribution
    """Per event."""
    cores: int = 1
    failure_rate: float | None = None
    exit_codes: ExitCodes | None = None
    sampled: bool = True
    """Whether it replays a site's samples. Log collection and cleanup jobs do not."""


class Reads(Settings):
    """Where a job's input is stored: in these blocks' replicas, or else at one site."""

    dataset: str | None = None
    blocks: tuple[int, ...] = ()
    site: str | None = None
    """If None, the site at which the job runs."""


class Ad(Settings):
    """The ClassAd of a cluster: all that Condor knows of jobs that are alike."""

    payload: Payload
    sites: tuple[str, ...]
    priority: int
    has_output: bool
    reads: Reads | None = None
    """None if no storage outage can affect it."""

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

    def exit(self, code: int) -> None:
        """The payload ends by itself."""
        self.exit_code = code
        if code:
            asked = code in RESCHEDULE_CODES
            self.ending = Ending.RESCHEDULE_ASKED if asked else Ending.PAYLOAD_ERROR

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
    closures: Outages
    """While one of these holds, the site starts no job."""
    sample: Sample[int] | None = None
    """A measured job: the payload takes its time, and exits as it did."""
    replicas: Sequence[Sequence[Outages]] = ()
    """For each part of the job's input, the outages of each storage that holds it."""

    def next_start(self, time: int) -> int:
        """The first moment, from this one on, at which the site starts jobs."""
        return self.closures.finish(time, 0)

    def run(self, ad: Ad, events: int, rng: KeyedRng, start: int, missed: list[int]) -> RunTimeline:
        timeline = RunTimeline(start, failover=self._failover(rng))
        self._run_wrapper(timeline, ad, events, rng, missed)
        return self._interrupt(timeline, start)

    def resume(
        self, ad: Ad, events: int, rng: KeyedRng, now: int, reached: Milestone, age: int
    ) -> RunTimeline:
        """A run that has gone well up to a milestone, which it passed `age` ago."""
        timeline = self._continue(ad, events, rng, now - age, reached)
        ahead = (timeline.imported, timeline.executed, timeline.ends)[reached - Milestone.STARTED :]
        if (overdue := now - next(time for time in ahead if time is not None)) > 0:
            # It is still in its step, so the step ends now and the later ones take their time.
            timeline = self._continue(ad, events, rng, now - age + overdue, reached)
        return self._interrupt(timeline, now)

    def ended(
        self, rng: KeyedRng, now: int, reached: Milestone, age: int, result: str
    ) -> RunTimeline:
        """A run that passed a milestone `age` ago, and ends now with this result."""
        timeline = RunTimeline(now - age, ends=now)
        if reached >= Milestone.IMPORTED:
            timeline.imported = timeline.started
        if reached >= Milestone.EXECUTED:
            timeline.executed = timeline.started
        if result == OK:
            timeline.exit_code = 0
            timeline.imported = now if timeline.imported is None else timeline.imported
            timeline.executed = now if timeline.executed is None else timeline.executed
        elif result.isdecimal():
            timeline.exit(int(result))
        elif result in _LOSSES:
            timeline.cut_short(Interruption(result), now)
        else:
            timeline.ending = Ending(result)
            codes = {Ending.MISSING_EXECUTABLE: _NO_EXECUTABLE, Ending.MISSING_OUTPUT: _NO_OUTPUT}
            timeline.exit_code = codes.get(timeline.ending)
            if timeline.ending is Ending.WATCHDOG:
                timeline.detail = rng.pick("watchdog error", self.grid.wrapper.watchdog_errors)
        return timeline

    def _continue(
        self, ad: Ad, events: int, rng: KeyedRng, start: int, reached: Milestone
    ) -> RunTimeline:
        timeline = RunTimeline(start, failover=self._failover(rng))
        if reached is Milestone.STARTED:
            self._run_wrapper(timeline, ad, events, rng, [])
            return timeline
        timeline.imported = timeline.ends = start
        if reached is Milestone.IMPORTED:
            self._execute(timeline, ad, events, rng)
            self._upload(timeline, ad, rng)
        else:
            timeline.exit_code = 0
            self._upload(timeline, ad, rng, found=True)
        return timeline

    def _interrupt(self, timeline: RunTimeline, since: int) -> RunTimeline:
        """Cut the run short at a time limit of Condor's, or at an outage of its site."""
        condor = self.grid.condor
        limits = {_PAST_RUNNING_TIMEOUT: condor.running_timeout}
        if condor.enforces_wall_limit:
            limits[_PAST_WALL_LIMIT] = self.grid.wrapper.wall_limit
        for exit_code, limit in limits.items():
            if limit < NEVER and timeline.ends > timeline.started + limit:
                at = max(since, timeline.started + limit)
                timeline.cut_short(Interruption.RAN_TOO_LONG, at, exit_code)
        if outage := self.outages.failure(since, timeline.ends):
            timeline.cut_short(Interruption.OUTAGE, outage.end)
        return timeline

    def _failover(self, rng: KeyedRng) -> Failover | None:
        wrapper = self.grid.wrapper
        if rng.happens("sending requests", wrapper.failures.sending_requests):
            return Failover.UNSENT
        if rng.happens("pending requests", wrapper.pending_requests_rate):
            return Failover.PENDING
        return None

    def _run_wrapper(
        self, timeline: RunTimeline, ad: Ad, events: int, rng: KeyedRng, missed: list[int]
    ) -> None:
        import_time = self.grid.wrapper.import_time.draw(rng, "import time")
        timeline.ends = self.outages.finish(timeline.started, import_time)
        if failed := self._first_failure(rng, _BEFORE_PAYLOAD):
            timeline.ending = failed
            return
        if missed:
            timeline.ending, timeline.detail = Ending.CACHE_MISS, str(missed)
            return
        reads = [_read(replicas, timeline.started, import_time) for replicas in self.replicas]
        if any(read.failure for read in reads):
            timeline.imported = timeline.ends
            timeline.ending, timeline.exit_code = Ending.PAYLOAD_ERROR, FILE_OPEN_ERROR
            return
        for read in reads:
            timeline.ends = max(timeline.ends, read.end)
        timeline.imported = timeline.ends
        if self._first_failure(rng, (Ending.MISSING_EXECUTABLE,)):
            timeline.ending, timeline.exit_code = Ending.MISSING_EXECUTABLE, _NO_EXECUTABLE
            return
        self._execute(timeline, ad, events, rng)
        self._upload(timeline, ad, rng)

    def _upload(self, timeline: RunTimeline, ad: Ad, rng: KeyedRng, *, found: bool = False) -> None:
        if timeline.ending is not Ending.SUCCESS or timeline.cut:
            return
        timeline.executed = timeline.ends
        export_time = self.grid.wrapper.export_time.draw(rng, "export time")
        timeline.ends = self.outages.finish(timeline.ends, export_time)
        may_lack = ad.has_output and not found
        if may_lack and rng.happens("missing output", self.grid.condor.missing_output_rate):
            timeline.ending, timeline.exit_code = Ending.MISSING_OUTPUT, _NO_OUTPUT
        elif failed := self._upload_failure(ad, rng):
            timeline.ending, timeline.exit_code = failed, None

    def _upload_failure(self, ad: Ad, rng: KeyedRng) -> Ending | None:
        failed = self._first_failure(rng, _IN_UPLOAD if ad.has_output else _IN_UPLOAD[:1])
        if failed is Ending.OUTPUT_SANDBOX and self.grid.wrapper.sandbox_as_output_data:
            return failed if self._first_failure(rng, (Ending.OUTPUT_DATA,)) else None
        return failed

    def _execute(self, timeline: RunTimeline, ad: Ad, events: int, rng: KeyedRng) -> None:
        condor, wrapper, payload = self.grid.condor, self.grid.wrapper, ad.payload
        begins = timeline.ends
        if self.sample:
            runtime = self.sample.duration
        else:
            runtime = min(payload.runtime.draw(rng, "runtime") * events, NEVER)

        if failed := self._first_failure(rng, _IN_PAYLOAD):
            timeline.ending, runtime = failed, round(runtime * rng.uniform("failure time"))
            if failed is Ending.WATCHDOG:
                timeline.detail = rng.pick("watchdog error", wrapper.watchdog_errors)
        if runtime > wrapper.wall_limit and not condor.enforces_wall_limit:
            timeline.ending, timeline.detail = Ending.WATCHDOG, _WALL_CLOCK
            timeline.exit_code = _PAST_WALL_LIMIT
            runtime = wrapper.wall_limit
        timeline.ends = self.outages.finish(begins, runtime)

        def partway(purpose: str) -> int:
            return self.outages.finish(begins, round(runtime * rng.uniform(purpose)))

        if timeline.ending is Ending.SUCCESS:
            timeline.exit(self._exit_code(payload, rng))
        if rng.happens("hold", condor.hold_rate):
            timeline.cut_short(Interruption.HELD, partway("hold time"))
        elif rng.happens("vanish", condor.vanish_rate):
            timeline.cut_short(Interruption.VANISHED, partway("vanish time"))
        elif rng.happens("stall", condor.stall_rate):
            timeline.silent_from = partway("stall time")
            timeline.silent_until = min(timeline.silent_from + condor.stall_duration, NEVER)
            timeline.ends = self.outages.finish(begins, runtime + condor.stall_duration)

    def _exit_code(self, payload: Payload, rng: KeyedRng) -> int:
        if self.sample:
            return self.sample.failure or 0
        rate = self.failure_rate if payload.failure_rate is None else payload.failure_rate
        if rng.happens("payload failure", rate):
            return rng.pick("exit code", payload.exit_codes or self.grid.condor.exit_codes)
        return 0

    def _first_failure(self, rng: KeyedRng, steps: tuple[Ending, ...]) -> Ending | None:
        for step in steps:
            if step in self._failure_rates and rng.happens(step, self._failure_rates[step]):
                return step
        return None

    @cached_property
    def _failure_rates(self) -> dict[str, float]:
        rates = {step: share for step, share in self.grid.wrapper.failures if share}
        if self.grid.wrapper.enters_existing_directory:
            rates.pop(Ending.DIRECTORY_EXISTS, None)
        return rates


def _read(replicas: Sequence[Outages], start: int, work: int) -> WorkOutcome:
    """Read from the replica that delivers first. The read fails only if all of them do."""
    reads = (outages.outcome(start, work) for outages in replicas)
    return min(reads, key=lambda read: (read.failure is not None, read.end))
