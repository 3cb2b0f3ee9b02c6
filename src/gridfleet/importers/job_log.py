"""What the logs of batch systems share: their jobs become a trace, sites and measured waits."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from gridfleet.analysis.statistics import statistic
from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import counted, listed
from gridfleet.common.units import HOUR, SECOND, show_duration
from gridfleet.importers.draft import Draft
from gridfleet.importers.reader import MAX_RECORDS, Options, Reader
from gridfleet.importers.source import Source
from gridfleet.services.job_run import RESCHEDULE_CODES
from gridfleet.settings.work import MAX_CORES

CANCELLED = 143
"""The exit code of a job that was removed while it ran, as a shell reports SIGTERM."""

_STATISTICS = ("mean", "p50", "p95", "p99", "max")
_NO_OVERHEAD = {
    "grid.wrapper.import_time": "The log's runtimes are all of a job's time in its slot.",
    "grid.wrapper.export_time": "",
    "daemons.submitd.interval": "A job starts as soon as a slot is free.",
    "daemons.job_wrapper.interval": "",
}


class LoggedJob(NamedTuple):
    """Times are milliseconds. None is a value that the log does not have."""

    submitted: int | None
    site: str
    wait: int | None = None
    """Until its first start."""
    started: int | None = None
    """Of the run that `runtime` is of."""
    runtime: int = 0
    cores: int | None = None
    exit_code: int | None = None
    evicted: int = 0
    """The time of its earlier runs."""
    left_out: str = ""
    """Why it cannot be replayed, as in "that never ran"."""


class JobLogReader(Reader):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.logged: list[LoggedJob] = []
        self._paths: list[str] = []

    @abstractmethod
    def jobs_in(self, source: Source) -> Iterable[tuple[int, LoggedJob]]:
        """Each job, with its line."""

    @abstractmethod
    def slots(self, site: str, jobs: Sequence[LoggedJob]) -> tuple[int | None, str]:
        """A site's slots and where the number comes from. `jobs` are those chosen there."""

    def log_start(self) -> int:
        """What a duration in `--from` counts from."""
        return min((job.submitted for job in self.logged if job.submitted is not None), default=0)

    def read(self, source: Source) -> str:
        before = len(self.logged)
        self._paths.append(str(source.path))
        for line, job in self.jobs_in(source):
            if len(self.logged) == MAX_RECORDS:
                raise source.error(line, f"passes the limit of {MAX_RECORDS:,} jobs")
            self.logged.append(job)
        if len(self.logged) == before:
            raise source.error(None, "has no jobs")
        return f"{counted(len(self.logged) - before, 'job')} in {self.kind}"

    @property
    def start(self) -> int | None:
        return self._chosen[0][0].submitted

    def why_not_chosen(self, job: LoggedJob) -> str:
        first, last = self._period
        if job.submitted is not None and not first <= job.submitted < last:
            return "submitted outside the chosen period"
        return job.left_out

    @cached_property
    def _period(self) -> tuple[int, int]:
        return self.options.period(self.log_start())

    @cached_property
    def _chosen(self) -> tuple[list[LoggedJob], list[str]]:
        """The jobs to replay, in order of submission, and a phrase for each kind of the others."""
        jobs, reasons = [], Counter[str]()
        for job in self.logged:
            if reason := self.why_not_chosen(job):
                reasons[reason] += 1
            else:
                jobs.append(job)
        others = [f"{counted(count, 'job')} {reason}" for reason, count in reasons.items()]
        if not jobs:
            raise BadInput(f"{listed(self._paths)}: has no job to replay, only {listed(others)}")
        return sorted(jobs, key=lambda job: job.submitted or 0), others

    def write(self, draft: Draft) -> None:
        jobs, others = self._chosen
        first = jobs[0].submitted or 0
        origin = first if self.start is None or draft.origin is None else draft.origin
        rows = (
            (
                _seconds((job.submitted or 0) - origin),
                job.site,
                job.cores and min(job.cores, MAX_CORES),
                _seconds(job.runtime),
                job.exit_code,
            )
            for job in jobs
        )
        trace = draft.rows("jobs", ("time (s)", "site", "cores", "runtime", "exit_code"), rows)
        span = show_duration((jobs[-1].submitted or 0) - first)
        about = f"{counted(len(jobs), 'job')}, submitted over {span}."
        entry = {"name": "job", "trace": trace, "inputs": 0, "outputs": 0, "local": True}
        draft.add("jobs", entry, about, {"local": "They report nothing to DIRAC."})
        for key, comment in _NO_OVERHEAD.items():
            draft.set(key, "0s", comment)
        if any(job.exit_code in RESCHEDULE_CODES for job in jobs):
            draft.set("daemons.job_wrapper.max_reschedules", 0, "Each job of the log runs once.")
        draft.inferred.append(f"The trace has {about}")
        draft.left_out += [f"{phrase}." for phrase in others]
        self._write_sites(draft, jobs)
        self._write_gaps(draft, jobs)
        if waits := sorted(job.wait / SECOND for job in jobs if job.wait is not None):
            for name in _STATISTICS:
                draft.figures[f"job.wait.{name}"] = round(statistic(name, waits) or 0, 3)

    def _write_sites(self, draft: Draft, jobs: list[LoggedJob]) -> None:
        sites = defaultdict(list)
        for job in jobs:
            sites[job.site].append(job)
        if self.options.slots and len(sites) > 1:
            raise BadInput(f"--slots is for one site, but the log has {listed(sorted(sites), 5)}")
        described = []
        for site, there in sorted(sites.items()):
            given = self.options.slots
            slots, origin = (given, "from --slots") if given else self.slots(site, there)
            draft.site(site, slots, origin)
            described.append(f"{site} has {counted(slots, 'slot') if slots else 'slots'}: {origin}")
        draft.inferred += [f"{each}." for each in described[:20]]
        if described[20:]:
            draft.inferred.append(f"The scenario has {counted(len(described) - 20, 'more site')}.")

    def _write_gaps(self, draft: Draft, jobs: list[LoggedJob]) -> None:
        """Say what is missing from the jobs that are replayed."""
        sites, first = {job.site for job in jobs}, self._period[0]
        counts = {
            "Jobs with no known start, which the measured waits leave out": sum(
                job.wait is None for job in jobs
            ),
            "Jobs with no known exit code, which succeed unless a failure rate is set": sum(
                job.exit_code is None for job in jobs
            ),
            "Jobs with no known number of cores, which get one": sum(not job.cores for job in jobs),
            f"Jobs whose cores are cut to {MAX_CORES:,}": sum(
                (job.cores or 0) > MAX_CORES for job in jobs
            ),
            "Earlier jobs that still waited or ran when the period began, while the replay begins "
            "with empty sites": sum(
                (job.submitted or 0) < first < (job.started or 0) + job.runtime
                for job in self.logged
                if job.site in sites and not job.left_out
            ),
        }
        draft.left_out += [f"{what}: {count:,}." for what, count in counts.items() if count]
        if evicted := [job.evicted for job in jobs if job.evicted]:
            draft.left_out.append(
                f"Only the last run is replayed of {counted(len(evicted), 'job')} that started "
                f"more than once. The earlier runs held slots for {sum(evicted) / HOUR:,.1f} hours."
            )
        if len({job.cores for job in jobs if job.cores}) > 1:
            draft.inferred.append(
                "The jobs differ in cores, but each takes one slot here, so their waits are rough."
            )


def peak_in_use(jobs: Iterable[LoggedJob]) -> tuple[int | None, str]:
    """The most jobs that ran at once. One that ends frees its slot for one that starts then."""
    changes = Counter[int]()
    for job in jobs:
        if job.started is not None:
            changes[job.started] += 1
            changes[job.started + job.runtime] -= 1
    if not changes:
        return None, "the default, since no job has a known start"
    running, peak = 0, 1
    for time in sorted(changes):
        running += changes[time]
        peak = max(peak, running)
    return peak, "the most jobs that ran at once"


def _seconds(time: int) -> float:
    return time / SECOND if time % SECOND else time // SECOND
