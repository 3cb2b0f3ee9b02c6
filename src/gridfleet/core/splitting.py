"""WMCore's job splitting arithmetic."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

from gridfleet.common.units import HOUR
from gridfleet.settings.work import Algorithm, Processing

TARGET_JOB_LENGTH = 12 * HOUR
LONGEST_LUMI = 48 * HOUR

_BY_EVENTS = ("events_per_job", "events_per_lumi")
_SIZED_BY = {
    Algorithm.EVENT_BASED: _BY_EVENTS,
    Algorithm.EVENT_AWARE_LUMI_BASED: _BY_EVENTS,
    Algorithm.LUMI_BASED: ("lumis_per_job",),
    Algorithm.FILE_BASED: ("files_per_job",),
    Algorithm.HARVEST: (),
}

Runs = Sequence[tuple[int, int]]
"""Each run's number and its count of lumis, in order. Empty if the whole input is one run."""


class File(NamedTuple):
    events: int
    lumis: int
    runs: Runs = ()


class Slice(NamedTuple):
    """The input of one job."""

    events: int
    lumis: int
    first_file: int = 0
    files: int = 0
    runs: Runs = ()
    single_lumi_events: int = 0
    """The events of its first file, if that file has only one lumi."""


def unused_keys(step: Processing, *, has_input: bool) -> set[str]:
    """The splitting keys that have no effect on this task."""
    algorithm = step.splitting if has_input else Algorithm.EVENT_BASED
    unused = set[str]().union(*_SIZED_BY.values()).difference(_SIZED_BY[algorithm])
    if not has_input:
        unused.add("runs")
    if algorithm is not step.splitting:
        unused.add("splitting")
    return unused


def target_events(step: Processing) -> int:
    per_event = max(step.time_per_event.median, 1)
    return step.events_per_job or max(1, int(TARGET_JOB_LENGTH / per_event))


def _in_whole_lumis(step: Processing, per_job: int) -> int:
    per_lumi = step.events_per_lumi
    if per_lumi is None or per_lumi > per_job:
        return per_job
    return per_lumi * round(Fraction(per_job, per_lumi))


def events_per_job(step: Processing) -> int:
    return _in_whole_lumis(step, target_events(step))


def generator_shape(step: Processing, events: int) -> tuple[int, int, int]:
    """For a task with no input: the events to generate, per job, and per luminosity section."""
    total = int(events / Fraction(str(step.filter_efficiency)))
    per_job = _in_whole_lumis(step, max(1, min(target_events(step), total)))
    return total, per_job, min(step.events_per_lumi or per_job, per_job)


def generate(step: Processing, events: int) -> Iterator[Slice]:
    total, per_job, per_lumi = generator_shape(step, events)
    for first in range(0, total, per_job):
        size = min(per_job, total - first)
        yield Slice(size, -(-size // per_lumi))


def divide_into_runs(step: Processing, files: Sequence[File]) -> Sequence[File]:
    """A task's whole input, with the runs that its `runs` key gives it, if more than one."""
    if step.runs == 1 or not files:
        return files
    edges = list(accumulate((file.lumis for file in files), initial=0))
    ends = _run_ends(step.runs, edges)
    divided = []
    for file, (start, end) in zip(files, pairwise(edges), strict=True):
        runs, run = [], bisect_right(ends, start)
        while start < end:
            runs.append((run, min(ends[run], end) - start))
            start, run = ends[run], run + 1
        divided.append(file._replace(runs=tuple(runs)))
    return divided


def _run_ends(runs: int | Sequence[int], edges: Sequence[int]) -> list[int]:
    """How many lumis lie before each run's end, given how many lie before each edge of a file."""
    files, lumis = len(edges) - 1, edges[-1]
    if isinstance(runs, int):
        if runs <= files:
            return [edges[files * run // runs] for run in range(1, runs + 1)]
        runs = [1] * runs
    sizes = runs[:lumis]
    # Each run has one lumi, and the rest are shared out. Sizes that add up are kept exactly.
    if sum(sizes) > len(sizes):
        sizes = [size - 1 for size in sizes]
    spare, total = lumis - len(sizes), sum(sizes)
    return [run + spare * reached // total for run, reached in enumerate(accumulate(sizes), 1)]


def split(step: Processing, files: Sequence[File], first: int = 0) -> Iterator[Slice]:
    """Split input files, which are numbered from `first`."""
    match step.splitting:
        case Algorithm.EVENT_BASED:
            per_job = events_per_job(step)
            for number, file in enumerate(files, start=first):
                yield from _by_events(per_job, file, number)
        case Algorithm.FILE_BASED:
            for start in range(0, len(files), step.files_per_job):
                group = enumerate(files[start : start + step.files_per_job], start=first + start)
                yield _joined([Slice(f.events, f.lumis, n, 1, f.runs) for n, f in group])
        case _:
            yield from map(_joined, _by_lumis(step, files, first))


def has_too_long_a_lumi(step: Processing, job: Slice) -> bool:
    """Whether the job fails as it is created, and so never runs."""
    return _is_too_long(step, job.single_lumi_events)


def _is_too_long(step: Processing, single_lumi_events: int) -> bool:
    time = single_lumi_events * step.time_per_event.median
    return step.splitting is Algorithm.EVENT_AWARE_LUMI_BASED and time > LONGEST_LUMI


def _single_lumi_events(file: File) -> int:
    return file.events if file.lumis == 1 else 0


def _events_per_lumi(file: File) -> int:
    return round(file.events / file.lumis)


def _by_events(per_job: int, file: File, number: int) -> Iterator[Slice]:
    """A job has every lumi that it reads an event of. A file without events still gets a job."""
    if not file.events:
        yield Slice(0, file.lumis, number, 1, file.runs)
    for done in range(0, file.events, per_job):
        events = min(per_job, file.events - done)
        start = file.lumis * done // file.events
        end = -(-file.lumis * (done + events) // file.events)
        yield Slice(events, end - start, number, 1, tuple(_runs_between(file, start, end)))


def _runs_between(file: File, start: int, end: int) -> Iterator[tuple[int, int]]:
    before = 0
    for run, lumis in file.runs:
        if (shared := min(end, before + lumis) - max(start, before)) > 0:
            yield run, shared
        before += lumis


def _by_lumis(step: Processing, files: Sequence[File], first: int) -> Iterator[list[Slice]]:
    """Each job's part of each file. A job takes whole lumis, and may cross files but not runs."""
    parts: list[Slice] = []
    lumis = estimated_events = last_run = 0
    for number, file in enumerate(files, start=first):
        single, done = _single_lumi_events(file), 0
        room = 0 if _is_too_long(step, single) else _room(step, file, lumis, estimated_events)
        for run, left in file.runs or [(0, file.lumis)]:
            while left:
                if not parts or not room or run != last_run:
                    if parts:
                        yield parts
                    parts, lumis, estimated_events, last_run = [], 0, 0, run
                    room = max(1, _room(step, file, 0, 0))
                taken = min(room, left)
                end = done + taken
                events = file.events * end // file.lumis - file.events * done // file.lumis
                runs = ((run, taken),) if file.runs else ()
                parts.append(Slice(events, taken, number, 1, runs, single))
                lumis += taken
                estimated_events += taken * _events_per_lumi(file)
                done, left, room = end, left - taken, room - taken
    if parts:
        yield parts


def _room(step: Processing, file: File, lumis: int, estimated_events: int) -> int:
    """How many of this file's lumis fit into a job that holds that much already."""
    if step.splitting is Algorithm.LUMI_BASED:
        return step.lumis_per_job - lumis
    if step.splitting is Algorithm.HARVEST or not (per_lumi := _events_per_lumi(file)):
        return file.lumis
    return max(0, events_per_job(step) - estimated_events) // per_lumi


def _joined(parts: Sequence[Slice]) -> Slice:
    """One job, of parts of consecutive files."""
    return parts[0]._replace(
        events=sum(part.events for part in parts),
        lumis=sum(part.lumis for part in parts),
        files=len(parts),
        runs=_summed(each for part in parts for each in part.runs),
    )


def _summed(runs: Iterable[tuple[int, int]]) -> Runs:
    totals: dict[int, int] = {}
    for run, lumis in runs:
        totals[run] = totals.get(run, 0) + lumis
    return tuple(totals.items())


def count_jobs(step: Processing, file: File, files: int) -> int:
    """How many jobs `split` makes of that many equal files, without making them."""
    if step.splitting is Algorithm.EVENT_BASED:
        return files * max(1, -(-file.events // events_per_job(step)))
    if step.splitting is Algorithm.FILE_BASED:
        return -(-files // step.files_per_job)
    if not files or _is_too_long(step, _single_lumi_events(file)):
        return files
    ends = _run_ends(step.runs, range(0, files * file.lumis + 1, file.lumis))
    no_limit = step.splitting is Algorithm.EVENT_AWARE_LUMI_BASED and not _events_per_lumi(file)
    if step.splitting is Algorithm.HARVEST or no_limit:
        return len(ends)
    per_job = max(1, _room(step, file, 0, 0))
    return sum(-(-(end - start) // per_job) for start, end in pairwise([0, *ends]))
