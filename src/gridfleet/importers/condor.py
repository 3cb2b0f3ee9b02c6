"""The job ads that `condor_history` prints with `-json` or `-long`.

The attributes are described in HTCondor's manual, under "Job ClassAd Attributes".
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from gridfleet.common.units import SECOND
from gridfleet.importers.draft import plain_name
from gridfleet.importers.job_log import CANCELLED, JobLogReader, LoggedJob, peak_in_use
from gridfleet.importers.reader import Options
from gridfleet.importers.source import Source

Ad = Mapping[str, object]
"""By attribute in lower case, since ClassAds ignore case."""

_POOL = "pool"
_REMOVED, _COMPLETED = 3, 4
_SCHEDULER_UNIVERSE, _LOCAL_UNIVERSE = 7, 12
_LARGEST = 10**11
"""Of a number, such as seconds since 1970."""

_SITES = (
    *("match_exp_jobglidein_cmssite", "machineattrglidein_cmssite0", "match_glidein_cmssite"),
    *("match_exp_jobglidein_resourcename", "machineattrglidein_resourcename0"),
    *("match_exp_job_glidein_site", "machineattrglidein_site0", "match_glidein_site"),
    "match_exp_job_site",
)
_EXIT_CODES = ("chirp_crab3_job_exitcode", "chirp_wmcore_cmsrun_exitcode", "exitcode")
"""CMS's full codes come before the 8 bits that a process exits with."""
_OF_ANY_JOB = {"qdate", "jobstatus", "clusterid", "globaljobid", "remotewallclocktime"}
_WANTED = {
    *(*_OF_ANY_JOB, *_SITES, *_EXIT_CODES),
    *("jobuniverse", "jobstartdate", "jobcurrentstartdate", "completiondate", "numjobstarts"),
    *("committedtime", "lastremotewallclocktime", "exitbysignal", "exitsignal"),
    *("cpusprovisioned", "requestcpus"),
}
_LONG = re.compile(
    r"^[ \t]*(?:QDate|JobStatus|ClusterId) *= *\d+\s*$", re.IGNORECASE | re.MULTILINE
)
_BANNERS = ("***", "-- ")
"""What follows an ad in the history file itself, and what names a schedd."""


class CondorReader(JobLogReader):
    kind = "condor_history's output"
    takes = ("begin", "length", "slots")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._seen: set[str] = set()

    @classmethod
    def recognises(cls, source: Source) -> bool:
        if source.first_record:
            return not _OF_ANY_JOB.isdisjoint(map(str.lower, source.first_record))
        return bool(_LONG.search(source.head))

    def jobs_in(self, source: Source) -> Iterator[tuple[int, LoggedJob]]:
        for line, ad in _json_ads(source) if source.first_record else _long_ads(source):
            if _OF_ANY_JOB.isdisjoint(ad):
                raise source.error(line, "is not a job's ad, as the first record is")
            try:
                job = _job(ad)
            except ValueError as error:
                raise source.error(line, str(error)) from None
            if isinstance(name := ad.get("globaljobid"), str):
                if name in self._seen:
                    job = job._replace(left_out="listed a second time")
                self._seen.add(name)
            yield line, job

    def slots(self, site: str, jobs: Sequence[LoggedJob]) -> tuple[int | None, str]:
        peak, origin = peak_in_use(jobs)
        return peak, f"{origin}, of those whose ads name no site" if site == _POOL else origin


def _json_ads(source: Source) -> Iterator[tuple[int, Ad]]:
    for line, record in source.records():
        yield line, dict(zip(map(str.lower, record), record.values(), strict=True))


def _long_ads(source: Source) -> Iterator[tuple[int, Ad]]:
    """Lines of `Name = value`, with an empty line after each ad."""
    ad: dict[str, object] = {}
    first = number = 0
    value = ""
    for number, line in source.lines():
        name, _, value = line.partition("=")
        name = name.strip().lower()
        if value and name.isidentifier():
            first = first or number
            if name in _WANTED:
                if name in ad:
                    raise source.error(number, f"repeats {name}; put an empty line between ads")
                ad[name] = _literal(value.strip())
        elif not line.strip() or line.startswith(_BANNERS):
            if first:
                yield first, ad
            ad, first = {}, 0
        else:
            raise source.error(number, f"{line!r:.40} is cut off, or is no `Name = value`")
    if first:
        is_open = not value.strip() or value.replace('\\"', "").count('"') % 2
        if is_open or not ad.keys() >= {"qdate", "jobstatus"}:
            raise source.error(number, f"the last ad, from line {first:,}, is cut off; delete it")
        yield first, ad


def _literal(text: str) -> object:
    """None for `undefined`, and for an expression."""
    if text.startswith('"') and text.endswith('"'):
        return text[1:-1]
    with suppress(ValueError):
        return float(text)
    return {"true": True, "false": False}.get(text.lower())


def _number(ad: Ad, name: str) -> float | None:
    value = ad.get(name)
    if isinstance(value, str):
        value = _literal(value)
    if not isinstance(value, int | float):
        return None
    if not abs(value) < _LARGEST:
        raise ValueError(f"{name} is past the limit of 10^11; dates are seconds since 1970")
    return value


def _time(ad: Ad, name: str) -> int | None:
    """A date or a duration, in milliseconds. HTCondor writes 0 for one that it does not have."""
    seconds = _number(ad, name)
    return round(seconds * SECOND) if seconds and seconds > 0 else None


def _job(ad: Ad) -> LoggedJob:
    submitted, site, status = _time(ad, "qdate"), _site(ad), _number(ad, "jobstatus")
    first_start, last_start = _time(ad, "jobstartdate"), _time(ad, "jobcurrentstartdate")
    in_slots, starts = _time(ad, "remotewallclocktime"), _number(ad, "numjobstarts")
    restarted = (starts or 0) > 1 or bool(first_start and last_start and first_start < last_start)
    if not restarted:
        first_start = last_start = first_start or last_start
    runtime = _runtime(ad, last_start, None if restarted else in_slots)

    if submitted is None:
        problem = "with no QDate"
    elif _number(ad, "jobuniverse") in (_SCHEDULER_UNIVERSE, _LOCAL_UNIVERSE):
        problem = "in the scheduler or local universe, such as DAGMan's own, which takes no slot"
    elif status not in (None, _REMOVED, _COMPLETED):
        problem = "that had not ended"
    elif not (first_start or last_start or in_slots or runtime or status == _COMPLETED):
        problem = "that never ran"
    elif runtime is None:
        problem = "with no runtime"
    else:
        cores = _number(ad, "cpusprovisioned") or _number(ad, "requestcpus") or 0
        return LoggedJob(
            submitted=submitted,
            site=site,
            wait=first_start - submitted if first_start and first_start >= submitted else None,
            started=last_start,
            runtime=runtime,
            cores=int(cores) if cores >= 1 else None,
            exit_code=_exit_code(ad, status),
            evicted=max(0, (in_slots or 0) - runtime),
        )
    return LoggedJob(submitted, site, left_out=problem)


def _runtime(ad: Ad, start: int | None, only_run: int | None) -> int | None:
    """Of its last run. RemoteWallClockTime adds up all runs, so it serves only if there was one."""
    if known := only_run or _time(ad, "lastremotewallclocktime") or _time(ad, "committedtime"):
        return known
    end = _time(ad, "completiondate")
    return end - start if start and end and end >= start else None


def _site(ad: Ad) -> str:
    for name in _SITES:
        if isinstance(text := ad.get(name), str) and (site := _site_name(text)):
            return site
    return _POOL


@lru_cache(maxsize=4096)
def _site_name(text: str) -> str | None:
    is_unset = text.lower() in ("", "unknown", "undefined") or text.startswith(("$$(", "/Expr("))
    return None if is_unset else plain_name(text)


def _exit_code(ad: Ad, status: float | None) -> int | None:
    codes = [int(code) for name in _EXIT_CODES if (code := _number(ad, name)) is not None]
    if failure := next(filter(None, codes), None):
        return failure if failure > 0 else failure % 256 or 255
    if ad.get("exitbysignal") is True:
        signal = _number(ad, "exitsignal")
        return 128 + int(signal) if signal and signal > 0 else CANCELLED
    if status == _REMOVED:
        return CANCELLED
    return 0 if codes else None
