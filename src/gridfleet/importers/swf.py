"""The Standard Workload Format of the Parallel Workloads Archive.

See https://www.cs.huji.ac.il/labs/parallel/workload/swf.html.
"""

import re
import sys
from collections.abc import Iterator, Sequence

from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import listed
from gridfleet.common.units import SECOND
from gridfleet.importers.draft import Draft
from gridfleet.importers.job_log import CANCELLED, JobLogReader, LoggedJob, peak_in_use
from gridfleet.importers.reader import Options
from gridfleet.importers.source import Source

_FIELDS = 18
_LARGEST = 1e15
_EXIT_CODES: dict[float, int] = {1: 0, 0: 1, 5: CANCELLED}
"""By status: done, failed and cancelled."""
_PARTIAL_RUNS = (2, 3, 4)
"""Statuses of the lines for the parts of a preempted job, which has a line of its own too."""
_WHOLE_MACHINE = "cluster"

_HEADER = re.compile(
    r"\s*;\s*(UnixStartTime|MaxProcs|MaxNodes)\s*:\s*(\d{1,12})\b\s*(?:\(([\d\s,]{1,999})\))?",
    re.IGNORECASE,
)
_SIGN = re.compile(
    r"^[ \t]*(?:;\s*(?:MaxJobs|MaxProcs|MaxNodes|UnixStartTime)\s*:|(?:-?[\d.]+[ \t]+){17}-?\d)",
    re.IGNORECASE | re.MULTILINE,
)


class SwfReader(JobLogReader):
    kind = "the Standard Workload Format"
    takes = ("partition", "begin", "length", "slots")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._starts: list[int | None] = []
        """Each file's UnixStartTime, in milliseconds."""
        self._sizes: dict[str, list[int]] = {}
        """MaxProcs and MaxNodes: the whole machine's, and then each partition's if given."""
        self._sites: set[str] = set()

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return bool(_SIGN.search(source.head))

    @property
    def start(self) -> int | None:
        wanted = self.options.partition
        if wanted is not None and _site(wanted) not in self._sites:
            there = listed(sorted(self._sites - {_WHOLE_MACHINE})) or "no partitions"
            raise BadInput(f"--partition {wanted}: the log has {there}")
        return None if None in self._starts else super().start

    def log_start(self) -> int:
        if None in self._starts and self.options.begins_at_a_date:
            raise BadInput("--from: the log has no UnixStartTime; give a duration, such as 24w")
        return min(start or 0 for start in self._starts)

    def why_not_chosen(self, job: LoggedJob) -> str:
        wanted = self.options.partition
        if wanted is not None and job.site != _site(wanted):
            return "in other partitions"
        return super().why_not_chosen(job)

    def jobs_in(self, source: Source) -> Iterator[tuple[int, LoggedJob]]:
        self._starts.append(None)
        for number, line in source.lines():
            if fields := line.partition(";")[0].split():
                job = _job(_numbers(source, number, fields), self._starts[-1] or 0)
                self._sites.add(job.site)
                yield number, job
            elif header := _HEADER.match(line):
                name, value = header[1].lower(), int(header[2])
                if name == "unixstarttime":
                    self._starts[-1] = value * SECOND
                elif value:
                    self._sizes[name] = [value, *map(int, re.findall(r"\d+", header[3] or ""))]
        if len({start is None for start in self._starts}) > 1:
            raise source.error(
                None, "cannot be joined with the others: only some have UnixStartTime"
            )

    def slots(self, site: str, jobs: Sequence[LoggedJob]) -> tuple[int | None, str]:
        name = "MaxProcs" if "maxprocs" in self._sizes else "MaxNodes"
        sizes = self._sizes.get(name.lower(), [])
        places = {_site(number): size for number, size in enumerate(sizes[1:], start=1)}
        processors = sizes[0] if sizes and len(self._sites) == 1 else places.get(site)
        if not processors:
            peak, origin = peak_in_use(j for j in self.logged if j.site == site and not j.left_out)
            return peak, f"{origin}, since the header does not give its size"
        # A job takes one slot whatever its cores, so fewer slots carry the same load.
        core_time = sum(job.runtime * (job.cores or 1) for job in jobs)
        cores = core_time / sum(job.runtime for job in jobs) if core_time else 1
        if cores == 1:
            return processors, f"the header's {name}"
        origin = f"the header's {name} of {processors:,}, over the {cores:.3g} cores of a mean job"
        return max(1, round(processors / cores)), origin

    def write(self, draft: Draft) -> None:
        super().write(draft)
        draft.inferred.append(
            f"The format has no exit codes: a failed job gets 1, and a cancelled one {CANCELLED}."
        )


def _site(partition: int) -> str:
    return sys.intern(f"partition-{partition}") if partition >= 0 else _WHOLE_MACHINE


def _numbers(source: Source, line: int, fields: list[str]) -> list[float]:
    if len(fields) != _FIELDS:
        cause = "is cut off, or is no job" if len(fields) < _FIELDS else "is no job"
        raise source.error(line, f"{cause}: it has {len(fields):,} fields, and not {_FIELDS}")
    try:
        numbers = list(map(float, fields))
    except ValueError as error:
        raise source.error(line, f"{str(error).partition(': ')[2]:.40} is not a number") from None
    if not sum(map(abs, numbers)) < _LARGEST:
        raise source.error(line, "has a number that is not finite, or is past the limit of 10^15")
    return numbers


def _job(fields: list[float], log_start: int) -> LoggedJob:
    """A negative field is not known."""
    _, submitted, wait, runtime, used, _, _, requested, _, _, status, *_, partition, _, _ = fields
    site = _site(int(partition))
    if submitted < 0:
        return LoggedJob(None, site, left_out="with no time of submission")
    at = log_start + round(submitted * SECOND)
    if status in _PARTIAL_RUNS:
        return LoggedJob(at, site, left_out="listed again for a part of a preempted run")
    if _EXIT_CODES.get(status) == CANCELLED and (runtime < 0 or (runtime == 0 and used <= 0)):
        return LoggedJob(at, site, left_out="that never ran")
    if runtime < 0:
        return LoggedJob(at, site, left_out="with no runtime")
    waited = round(wait * SECOND) if wait >= 0 else None
    return LoggedJob(
        submitted=at,
        site=site,
        wait=waited,
        started=None if waited is None else at + waited,
        runtime=round(runtime * SECOND),
        cores=next((int(each) for each in (used, requested) if each >= 1), None),
        exit_code=_EXIT_CODES.get(status),
    )
