"""A CSV file of outage windows becomes recurring faults that are fitted to it, or its replay."""

import re
from bisect import insort
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from math import ceil, floor, log
from statistics import fmean
from typing import NamedTuple

from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import counted, listed, percent
from gridfleet.common.units import DAY, HOUR, MINUTE, NEVER, show_duration, spell_duration
from gridfleet.importers.draft import Draft, plain_name
from gridfleet.importers.reader import EPOCH, Options, Reader, epoch_time
from gridfleet.importers.source import Source
from gridfleet.scenario.calendars import read_calendar
from gridfleet.settings.calendars import Window, Windows
from gridfleet.settings.faults import SiteResource
from gridfleet.settings.grid import host_of

_HEADINGS = {
    "site": ("site", "sitename", "resource", "resourcename"),
    "start": ("start", "starttime", "startdate", "begin", "from"),
    "end": ("end", "endtime", "enddate", "until", "to"),
}
_TITLE_LINES = 100
_MOST_VALUES = 12
"""More durations than this are written as quantiles."""
_PERCENTILES = (0, 10, 25, 50, 75, 90, 100)
_TOLERANCE = 0.02
"""Of the mean of a fitted distribution."""


class _Place(NamedTuple):
    site: str
    affects: SiteResource


class OutageCsvReader(Reader):
    kind = "a CSV file of outages (site, start, end)"
    takes = ("begin", "length", "outages")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._windows: defaultdict[_Place, list[Window]] = defaultdict(list)
        self._spellings: dict[str, str] = {}
        self._without_resource = self._without_length = 0

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return bool(_columns(source))

    def read(self, source: Source) -> str:
        rows = read_calendar(source.path, _columns(source))
        for row in rows:
            name = host_of(plain_name(row.site))
            site = self._spellings.setdefault(name.lower(), name)
            if row.start == row.end:
                self._without_length += 1
                continue
            if not row.affects:
                self._without_resource += 1
            for resource in row.affects or [SiteResource.STORAGE]:
                window = Window(epoch_time(row.start), epoch_time(row.end))
                self._windows[_Place(site, resource)].append(window)
        if not self._windows:
            raise source.error(None, "has no outage that ends after it starts")
        return f"{counted(len(rows), 'outage')} at {counted(len({r.site for r in rows}), 'site')}"

    def write(self, draft: Draft) -> None:
        beside_log = draft.origin is not None
        replays = self.options.outages == "replay" or (beside_log and not self.options.outages)
        starts = {window.start for each in self._windows.values() for window in each}
        earliest = min(starts)
        if draft.origin is None:
            first, last = self.options.period(earliest)
        else:  # --from and --for have chosen a part of the log
            first, last = draft.origin if replays else earliest, NEVER
        places = self._chosen(draft, first, last)
        if not places:
            problem = f"No outage is at the scenario's sites in the period from {_date(first)}"
            if not draft.has_work():
                raise BadInput(problem)
            draft.left_out.append(f"{problem}.")
            return

        if not draft.has_work():
            for site, affects in places:
                draft.site(site, None if affects is SiteResource.COMPUTE else 0)
            draft.inferred.append("Outages are no work. Add some, or extend this scenario.")
        if replays:
            _replay(draft, places, first)
        elif len(starts) == 1:
            draft.inferred.append("One start shows no recurrence, so the outage is replayed.")
            _replay(draft, places, first)
        else:
            # N starts that are spread over a period span (N - 1) / N of it.
            end = earliest + (max(starts) - earliest) * len(starts) // (len(starts) - 1)
            _fit(draft, places, min(last, end) - max(first, earliest))

    def _chosen(self, draft: Draft, first: int, last: int) -> dict[_Place, list[Window]]:
        """The windows that reach into a period, at sites that matter. Overlaps are merged."""
        places, elsewhere, outside, merged = {}, 0, 0, 0
        for place, windows in sorted(self._windows.items()):
            if draft.has_work() and not draft.has_site(place.site):
                elsewhere += len(windows)
                continue
            inside = [each for each in windows if each.end > first and each.start < last]
            outside += len(windows) - len(inside)
            if inside:
                places[place] = list(Windows(inside).between(first, last))
                merged += len(inside) - len(places[place])
        counts = {
            "Outages of no length": self._without_length,
            "Outages in other periods": outside,
            "Outages at sites that the work does not use": elsewhere,
        }
        draft.left_out += [f"{what}: {count:,}." for what, count in counts.items() if count]
        counts = {
            "Outages that do not say what they affect, taken as storage": self._without_resource,
            "Outages that overlap an earlier one, and are merged with it": merged,
        }
        draft.inferred += [f"{what}: {count:,}." for what, count in counts.items() if count]
        return places


def _columns(source: Source) -> dict[str, str]:
    """The file's heading for each column, or nothing if it has no such header."""
    for line in source.head.split("\n", _TITLE_LINES)[:_TITLE_LINES]:
        cells = {re.sub(r"\(.*|[\W_]", "", cell.lower()) for cell in re.split("[,;\t|]", line)}
        found = {
            key: next((name for name in names if name in cells), "")
            for key, names in _HEADINGS.items()
        }
        if all(found.values()):
            return found | {"affects": "affects"}
    return {}


def _replay(draft: Draft, places: dict[_Place, list[Window]], start: int) -> None:
    rows = sorted((window, place) for place, windows in places.items() for window in windows)
    calendar = draft.rows(
        "outages",
        ("site", "affects", "start", "end"),
        ((site, affects, *map(_date, window)) for window, (site, affects) in rows),
    )
    entry = {"name": "outages", "kind": "outage", "calendar": calendar, "start": _moment(start)}
    draft.add("faults", entry, "The recorded outages.", {"start": "The scenario's time 0."})
    draft.inferred.append(
        f"{counted(len(rows), 'outage')} from {_date(start)} on are replayed. "
        "--outages fit makes recurring faults of them."
    )


def _fit(draft: Draft, places: dict[_Place, list[Window]], period: int) -> None:
    for (site, affects), windows in places.items():
        starts, lengths = [each.start for each in windows], [end - start for start, end in windows]
        # The quiet time before a place's first outage and after its last is one more gap. Without
        # it, two outages in one week of ten years would recur every week.
        gaps = [later - earlier for earlier, later in pairwise(starts)]
        gaps.append(max(period - sum(gaps), lengths[-1]))
        entry = {
            "name": f"{site}-{affects}",
            "kind": "outage",
            "target": site,
            "affects": affects.value,
            "every": _distribution(gaps),
            "duration": _distribution(lengths),
        }
        down = percent(sum(lengths) / sum(gaps))
        draft.add("faults", entry, f"{counted(len(windows), 'outage')}: down {down} of the time.")
    draft.inferred.append(
        f"A recurring fault is fitted for each site and resource, {len(places):,} in all, over "
        f"{show_duration(period)}. Each site is taken to have been watched for all of that time, "
        "and to fail independently. --outages replay keeps the dates."
    )
    if few := [f"{site} ({affects})" for (site, affects), each in places.items() if len(each) < 5]:
        draft.inferred.append(f"Fewer than five outages make a rough fit at {listed(few, 5)}.")


def _distribution(durations: Sequence[int]) -> object:
    """As a scenario has it: one duration, the few that there are, or quantiles."""
    ordered = sorted(durations)
    if ordered[0] == ordered[-1]:
        return _spell(ordered[0])
    if len(ordered) <= _MOST_VALUES:
        return {"values": list(map(_spell, ordered))}
    names = {0: "min", 100: "max"}
    return {"quantiles": {names.get(p, f"p{p}"): _spell(v) for p, v in _quantiles(ordered)}}


def _quantiles(ordered: Sequence[int]) -> list[tuple[int, float]]:
    """The usual percentiles, and as many more as it takes to keep the mean of a long tail."""

    def value(percentile: int) -> float:
        rank = min(max(len(ordered) * percentile / 100 - 0.5, 0), len(ordered) - 1)
        low, high = ordered[floor(rank)], ordered[ceil(rank)]
        return low + (high - low) * (rank % 1)

    def error(low: int, high: int) -> float:
        """What the mean is off by, for draws that are log-uniform between two percentiles."""
        first, last = value(low), value(high)
        fitted = (last - first) / log(last / first) if last > first else first
        measured = fmean((value(p) + value(p + 1)) / 2 for p in range(low, high))
        return (fitted - measured) * (high - low) / 100

    percentiles = list(_PERCENTILES)
    while True:
        errors = {pair: error(*pair) for pair in pairwise(percentiles) if pair[1] - pair[0] > 1}
        if abs(sum(errors.values())) <= _TOLERANCE * fmean(ordered):
            return [(percentile, value(percentile)) for percentile in percentiles]
        insort(percentiles, sum(max(errors, key=lambda pair: abs(errors[pair]))) // 2)


def _spell(duration: float) -> str:
    """To the hour from ten days up, and to the minute from an hour up."""
    step = HOUR if duration >= 10 * DAY else MINUTE if duration >= HOUR else 1
    return spell_duration(round(duration / step) * step)


def _moment(time: int) -> datetime:
    return EPOCH + timedelta(milliseconds=time)


def _date(time: int) -> str:
    return _moment(time).isoformat(" ")
