"""Recorded calendars: reads the CSV file that a fault names into that fault's `windows`."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import counted, listed
from gridfleet.common.units import LONGEST_DURATION
from gridfleet.scenario.csv_dates import read_dates
from gridfleet.scenario.csv_reader import BadCell, is_placeholder, read_sheet
from gridfleet.scenario.files import absolute
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import BadKey, Table
from gridfleet.settings.faults import (
    MAX_LISTED,
    CalendarColumns,
    Fault,
    FaultKind,
    ListedWindow,
    SiteResource,
    matching,
)
from gridfleet.settings.grid import DISK

_MOST_NAMED = 5
_MILLISECOND = timedelta(milliseconds=1)
_RESOURCES = {
    **dict.fromkeys(("storage", "se"), (SiteResource.STORAGE,)),
    **dict.fromkeys(("compute", "ce"), (SiteResource.COMPUTE,)),
    **dict.fromkeys(("both", "all"), tuple(SiteResource)),
}
_FILE_KEYS = ("calendar", "start", "columns")


class Row(NamedTuple):
    site: str
    start: datetime
    end: datetime
    affects: frozenset[SiteResource]
    """Empty if the row does not say."""


def with_absolute_calendars(table: Table, folder: Path) -> Table:
    """One file's tables, with the paths of its calendars made absolute."""
    faults = [
        fault | {"calendar": absolute(fault["calendar"], folder)} if "calendar" in fault else fault
        for fault in table.get("faults", ())
    ]
    return table | {"faults": faults} if faults else table


def load_calendars(scenario: Scenario, notices: list[str]) -> Scenario:
    """The scenario with each `calendar` replaced by its windows, so that it needs no file."""
    sites = [site.name for site in scenario.sites]
    faults = (_load(f, sites, notices) if f.calendar else f for f in scenario.faults)
    return scenario.replace(faults=tuple(faults))


def read_calendar(
    path: Path, columns: Mapping[str, str], *, needs_affects: bool = False
) -> list[Row]:
    """`columns` has the headings of `site`, `start`, `end` and `affects`."""
    may_lack = [] if needs_affects else ["affects"]
    sheet = read_sheet(
        path, columns, optional=["affects"], may_lack=may_lack, most_lines=MAX_LISTED
    )
    site, start, end, *affects = sheet.columns
    with sheet.locating_errors():
        sites = site.read(_site)
        starts, ends = read_dates([start, end])
        resources = affects[0].read(_resources) if affects else [frozenset()] * len(sites)
        for index in range(len(sites)):
            if ends[index] < starts[index]:
                problem = f"{end.cells[index]!r} is before the start, {start.cells[index]!r}"
                raise BadCell(end, index, problem)
    return list(map(Row, sites, starts, ends, resources))


def _site(text: str) -> str:
    if is_placeholder(text):
        raise ValueError("is empty")
    if not text.isprintable():
        raise ValueError(f"{text!r:.40} has characters that a site's name cannot have")
    return text


def _resources(text: str) -> frozenset[SiteResource]:
    words = [] if is_placeholder(text) else re.findall(r"[^\s,;+&/|]+", text.lower())
    if not set(words) <= {*_RESOURCES, "and"}:
        raise ValueError(f"{text!r:.40} is not storage, compute or both")
    return frozenset(resource for word in words for resource in _RESOURCES.get(word, ()))


def _load(fault: Fault, sites: Sequence[str], notices: list[str]) -> Fault:
    assert fault.calendar and fault.start
    where, path = f"faults.{fault.name}", Path(absolute(fault.calendar, Path()))
    columns = fault.columns or CalendarColumns()
    try:
        rows = read_calendar(
            path, dict(columns), needs_affects="affects" in columns.model_fields_set
        )
    except BadInput as error:
        raise BadKey(f"{where}.calendar", str(error)) from None

    targets = {site.lower(): site for site in matching(fault.target, sites)}
    here = [row for row in rows if _host(row) in targets]
    if not here:
        named = listed(sorted({row.site for row in rows}), _MOST_NAMED)
        ours = listed(list(targets.values()), _MOST_NAMED)
        raise BadKey(f"{where}.calendar", f"{path}: has no row for {ours}, only for {named}")

    is_outage = fault.kind is FaultKind.OUTAGE
    wanted = fault.affects or (tuple(SiteResource) if is_outage else (SiteResource.STORAGE,))
    relevant = [row for row in here if not row.affects or row.affects.intersection(wanted)]
    if not relevant:
        problem = f"{path}: no row for these sites affects {' or '.join(wanted)}"
        raise BadKey(f"{where}.calendar", problem)

    windows = []
    for row in relevant:
        at, end = (_since(fault.start, moment) for moment in (row.start, row.end))
        if at < end:
            affects = tuple(each for each in wanted if is_outage and each in row.affects)
            keys = {"site": targets[_host(row)], "at": at, "duration": end - at}
            windows.append(ListedWindow().replace(**keys, affects=affects or None))
    if not windows:
        first, last = min(row.start for row in relevant), max(row.end for row in relevant)
        problem = (
            f"{path} has no window after it; its windows are from {first.date()} to {last.date()}"
        )
        raise BadKey(f"{where}.start", problem)
    windows.sort(key=lambda window: (window.at, window.site, window.duration, window.affects or ()))

    others = sorted({row.site for row in rows if _host(row) not in targets})
    left_out = {
        f"for other sites ({listed(others, _MOST_NAMED) if others else ''})": len(rows) - len(here),
        f"not for {wanted[0]}": len(here) - len(relevant),
        "over by then or of no length": len(relevant) - len(windows),
    }
    notices.append(_notice(fault, path, windows, left_out))
    if is_outage and not fault.affects and not any(row.affects for row in rows):
        notices[-1] += f" No row has {columns.affects!r}, so all are taken as outages of storage."
    loaded = fault.replace(windows=tuple(windows), **dict.fromkeys(_FILE_KEYS))
    loaded.model_fields_set.difference_update(_FILE_KEYS)
    return loaded


def _host(row: Row) -> str:
    return row.site.lower().removesuffix(DISK.lower())


def _since(start: datetime, moment: datetime) -> int:
    return min(max(0, (moment - start) // _MILLISECOND), LONGEST_DURATION)


def _notice(
    fault: Fault, path: Path, windows: Sequence[ListedWindow], left_out: Mapping[str, int]
) -> str:
    sites = listed(sorted({window.site for window in windows}), _MOST_NAMED)
    notice = (
        f"{path.name} gives fault {fault.name!r} {counted(len(windows), 'window')} from "
        f"{fault.start:%Y-%m-%d %H:%M %Z} on, at {sites}."
    )
    reasons = [f"{counted(rows, 'row')} {reason}" for reason, rows in left_out.items() if rows]
    return f"{notice} Left out: {', '.join(reasons)}." if reasons else notice
