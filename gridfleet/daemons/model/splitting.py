"""WMCore's job splitting arithmetic."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from gridfleet.common.units import HOUR
from gridfleet.daemons.model.work import Algorithm, Processing

TARGET_JOB_LENGTH = 12 * HOUR


class File(NamedTuple):
    events: int
    lumis: int


class Slice(NamedTuple):
    """The input of one job."""

    events: int
    lumis: int
    first_file: int = 0
    files: int = 0


def events_per_job(step: Processing) -> int:
    per_event = max(step.time_per_event.median, 1)
    return step.events_per_job or max(1, int(TARGET_JOB_LENGTH / per_event))


def generator_shape(step: Processing, events: int) -> tuple[int, int, int]:
    """For a task with no input: the events to generate, per job, and per luminosity section."""
    total = int(events / Fraction(str(step.filter_efficiency)))
    per_job = max(1, min(events_per_job(step), total))
    per_lumi = step.events_per_lumi
    if per_lumi is None or per_lumi > per_job:
        return total, per_job, per_job
    return total, per_lumi * max(1, round(Fraction(per_job, per_lumi))), per_lumi


def generate(step: Processing, events: int) -> Iterator[Slice]:
    total, per_job, per_lumi = generator_shape(step, events)
    for first in range(0, total, per_job):
        size = min(per_job, total - first)
        yield Slice(size, -(-size // per_lumi))


def split(step: Processing, files: Sequence[File], first: int = 0) -> Iterator[Slice]:
    """Split input files, which are numbered from `first`."""
    match step.splitting:
        case Algorithm.EVENT_BASED:
            per_job = events_per_job(step)
            for number, file in enumerate(files, start=first):
                for done in range(0, max(file.events, 1), per_job):
                    events = min(per_job, file.events - done)
                    yield Slice(
                        events, max(1, file.lumis * events // max(file.events, 1)), number, 1
                    )
        case Algorithm.FILE_BASED:
            for start in range(0, len(files), step.files_per_job):
                yield _whole(files[start : start + step.files_per_job], first + start)
        case Algorithm.HARVEST:
            runs = min(step.runs, len(files))
            for run in range(runs):
                start, end = (len(files) * edge // runs for edge in (run, run + 1))
                yield _whole(files[start:end], first + start)
        case Algorithm.LUMI_BASED | Algorithm.EVENT_AWARE_LUMI_BASED:
            yield from _by_lumis(step, files, first)


def _whole(files: Sequence[File], first: int) -> Slice:
    events, lumis = map(sum, zip(*files, strict=True))
    return Slice(events, lumis, first, len(files))


def _by_lumis(step: Processing, files: Sequence[File], first: int) -> Iterator[Slice]:
    """Jobs take whole luminosity sections, and run on from one file into the next."""
    job, room = None, 0
    for number, file in enumerate(files, start=first):
        done = 0
        while done < file.lumis:
            if job is None:
                job, room = Slice(0, 0, number), _lumis_per_job(step, file)
            lumis = min(room, file.lumis - done)
            events = file.events * (done + lumis) // file.lumis - file.events * done // file.lumis
            job = Slice(job.events + events, job.lumis + lumis, job.first_file, job.files + 1)
            done, room = done + lumis, room - lumis
            if not room:
                yield job
                job = None
    if job:
        yield job


def count_jobs(step: Processing, file: File, files: int) -> int:
    """How many jobs `split` makes of that many like files, without making them."""
    match step.splitting:
        case Algorithm.EVENT_BASED:
            return files * max(1, -(-file.events // events_per_job(step)))
        case Algorithm.FILE_BASED:
            return -(-files // step.files_per_job)
        case Algorithm.HARVEST:
            return min(step.runs, files)
        case Algorithm.LUMI_BASED | Algorithm.EVENT_AWARE_LUMI_BASED:
            return -(-files * file.lumis // _lumis_per_job(step, file))


def _lumis_per_job(step: Processing, file: File) -> int:
    if step.splitting is Algorithm.LUMI_BASED:
        return step.lumis_per_job
    return max(1, events_per_job(step) * file.lumis // max(file.events, 1))
