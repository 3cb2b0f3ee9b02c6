"""The `trace` key: reads work whose items have their own times, sizes and runtimes."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import Any, TypeVar

from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import counted, listed
from gridfleet.common.units import HORIZON, NEVER, SECOND, show_duration, spell_duration
from gridfleet.core.loading import starts_in_a_slot
from gridfleet.scenario.csv_dates import read_dates
from gridfleet.scenario.csv_reader import (
    BadCell,
    CsvColumn,
    Sheet,
    is_placeholder,
    read_durations,
    read_sheet,
    read_sizes,
    unit_of,
)
from gridfleet.scenario.files import absolute
from gridfleet.scenario.samples import NoFailure, read_exit_code, read_site
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import BadKey, Table
from gridfleet.settings.traces import Trace
from gridfleet.settings.work import MAX_CORES, JobSpec, TracePlace, TraceSummary, TransferSpec

E = TypeVar("E", TransferSpec, JobSpec)

Cells = dict[str, list[Any]]

_SITE_KEYS = ("source", "destination", "site")
_DATE = re.compile(
    r"\d([-/])\d\d?\1\d|\d\. ?\d\d?\. ?\d\d|\d{8}T\d"
    r"|jan|feb|mar|apr|may|ju[nl]|aug|sep|oct|nov|dec",
    re.IGNORECASE,
)
_SPREADSHEET_DAY = re.compile(r"(?:3[7-9]|[45]\d)\d{3}(?:[.,]\d+)?")
"""Days since 1900, for the years 2001 to 2064."""
_IF_UNKNOWN = {"site": "may run at any site", "exit_code": "fail at the scenario's rate"}


def with_absolute_traces(table: Table, folder: Path) -> Table:
    """One file's tables, with the paths of its traces made absolute."""
    return table | {
        kind: [
            entry | {"trace": absolute(entry["trace"], folder)} if "trace" in entry else entry
            for entry in table[kind]
        ]
        for kind in ("jobs", "transfers")
        if kind in table
    }


def load_traces(
    scenario: Scenario, notices: list[str], loaded: Sequence[Trace]
) -> tuple[Scenario, tuple[Trace, ...]]:
    """The scenario with the summaries of its traces. A file in `loaded` is not read again."""
    found: list[Trace] = []

    def with_summary(spec: E, where: str) -> E:
        if not spec.trace:
            if unused := spec.model_fields_set & {"columns", "trace_summary"}:
                raise BadKey(f"{where}.{min(unused)}", "has no effect without trace")
            return spec
        if spec.rate:
            raise BadKey(f"{where}.rate", "a trace has its own times; give either rate or trace")
        if starts_in_a_slot(spec):
            raise BadKey(f"{where}.state", "the jobs of a trace cannot start in a slot")
        key = absolute(spec.trace, Path()), dict(spec.columns)
        known = (each for each in (*found, *loaded) if (each.path, each.headings) == key)
        trace = next(known, None) or read_trace(*key, renamed=spec.columns.renamed)
        if spec.trace_summary and spec.trace_summary.hash not in ("", trace.summary.hash):
            problem = f"{trace.path} has other rows than it had; to use them, delete this key"
            raise BadKey(f"{where}.trace_summary", problem)
        found.append(trace)
        notices.extend(_notices(scenario, spec, where, trace))
        rows = trace.summary.rows
        count = rows if spec.count is None else min(spec.count, rows)
        return _with_ends(spec.replace(trace=trace.path, trace_summary=trace.summary, count=count))

    jobs = tuple(with_summary(spec, f"jobs.{spec.name}") for spec in scenario.jobs)
    transfers = tuple(with_summary(spec, f"transfers.{spec.name}") for spec in scenario.transfers)
    return (scenario.replace(jobs=jobs, transfers=transfers) if found else scenario), tuple(found)


def _with_ends(spec: E) -> E:
    """An end that every row has needs no default site, which would otherwise be created."""
    if isinstance(spec, TransferSpec) and spec.trace_summary:
        ends = zip(*(place.sites for place in spec.trace_summary.places), strict=True)
        for key, sites in zip(("source", "destination"), ends, strict=True):
            if all(sites):
                spec = spec.replace(**{key: getattr(spec, key) or sites[0]})
    return spec


def _notices(scenario: Scenario, spec: E, where: str, trace: Trace) -> Iterator[str]:
    """Nothing, for a trace that is complete and is used as it stands."""
    rows = trace.summary.rows
    says: list[str] = [*trace.remarks]
    unused = []
    if spec.count not in (None, rows):
        says.append(f"It has {counted(rows, 'row')}, and {where}.count asks for {spec.count:,}.")
    for key, cells in trace.cells.items():
        unknown = cells.count(None)
        if unknown and (unknown < rows or key not in spec.model_fields_set):
            fallback = _IF_UNKNOWN.get(key, f"take {where}.{key}")
            says.append(f"Rows with no {key.replace('_', ' ')} {fallback}: {unknown:,}.")
        if not unknown and key in spec.model_fields_set:
            unused.append(f"{where}.{key}")
    if isinstance(spec, JobSpec):
        if spec.failure_rate is None and None not in trace.cells["exit_code"]:
            unused += _failure_keys(scenario, spec, where)
        if scenario.grid.condor.samples and None not in trace.cells["runtime"]:
            unused.append("grid.condor.samples")
    if unused:
        says.append(f"Its rows have their own values, which replace {listed(unused)}.")
    if says:
        yield " ".join([f"{Path(trace.path).name}:", *says])


def _failure_keys(scenario: Scenario, spec: JobSpec, where: str) -> Iterator[str]:
    if spec.exit_codes:
        yield f"{where}.exit_codes"
    if scenario.grid.condor.failure_rate:
        yield "grid.condor.failure_rate"
    if any(site.failure_rate for site in scenario.sites):
        yield "the sites' failure_rate"


def read_trace(file: str, headings: Mapping[str, str], renamed: Sequence[str] = ()) -> Trace:
    """A column must be there if it is the time, or if the scenario has `renamed` it."""
    others = [key for key in headings if key != "time"]
    sheet = read_sheet(
        Path(file),
        headings,
        optional=others,
        may_lack=[key for key in others if key not in renamed],
        fractional=[key for key in ("time", "runtime", "size") if key in headings],
    )
    columns = dict(zip(sheet.keys, sheet.columns, strict=True))
    with sheet.locating_errors():
        cells: Cells = {key: [None] * len(sheet.rows) for key in headings}
        cells |= {key: _read_column(key, column, sheet) for key, column in columns.items()}
        remarks = list(_assumed_units(columns))
    kept_rows: Sequence[int] = range(len(sheet.rows))
    for reason, unusable in _unusable_rows(columns, cells):
        if left_out := [index for index in kept_rows if index in unusable]:
            kept_rows = [index for index in kept_rows if index not in unusable]
            first = f"the first is row {sheet.rows[left_out[0]]}"
            remarks.append(f"Rows {reason} are left out: {len(left_out):,} ({first}).")
    if not kept_rows:
        raise BadInput(f"{file}: has no row that can be used. {' '.join(remarks)}")
    order = sorted(kept_rows, key=cells["time"].__getitem__)
    cells = {key: list(map(values.__getitem__, order)) for key, values in cells.items()}
    if cells["time"][-1] > HORIZON:
        span = show_duration(cells["time"][-1])
        raise BadInput(f"{file}: its last row is at {span}, past the limit of 10 years")
    return Trace(file, headings, cells, _summarise(cells), tuple(remarks))


def _unusable_rows(
    columns: Mapping[str, CsvColumn], cells: Cells
) -> Iterator[tuple[str, set[int]]]:
    """Each reason to leave rows out, with their indexes."""
    for key in ("time", "runtime"):
        if key in columns:
            yield f"with no {key}", {i for i, value in enumerate(cells[key]) if value is None}
    codes = cells.get("exit_code", [])
    unknown = [i for i, code in enumerate(codes) if code is None]
    if len(unknown) < len(codes):
        yield "that never ran", {i for i in unknown if cells["runtime"][i] == 0}
        # Condor writes `undefined` for a job that it removed, or that a signal killed.
        yield "whose exit code is undefined", {i for i in unknown if columns["exit_code"].cells[i]}


def _read_column(key: str, column: CsvColumn, sheet: Sheet) -> list[Any]:
    if key in _SITE_KEYS:
        return column.read(lambda text: text if read_site(text) else None)
    if key == "time":
        return _read_times(column, sheet.delimiter)
    if key == "runtime":
        return read_durations(column, sheet.delimiter)
    if key == "size":
        return read_sizes(column, sheet.delimiter)
    return column.read(_cores if key == "cores" else _exit_code)


def _read_times(column: CsvColumn, delimiter: str) -> list[int | None]:
    """Durations are taken as they are. Dates and Unix times count from the earliest."""
    if _has_dates(column):
        known = [index for index, cell in enumerate(column.cells) if not is_placeholder(cell)]
        filled = [column.cells[known[0]] if is_placeholder(cell) else cell for cell in column.cells]
        (dates,) = read_dates([replace(column, cells=filled)])
        times: list[int | None] = [None] * len(dates)
        for index in known:
            times[index] = round(dates[index].timestamp() * SECOND)
    else:
        times = read_durations(column, delimiter, longest=NEVER)
        if not column.remark and all(map(_SPREADSHEET_DAY.fullmatch, column.cells)):
            fix = "end the heading in (s), or save the dates like 2024-03-01 14:00"
            raise BadCell(column, None, f"could be seconds or a spreadsheet's dates; {fix}")
    first = min((time for time in times if time is not None), default=0)
    if first <= HORIZON and not _has_dates(column):
        return times
    # Read as seconds, a Unix time in milliseconds is thousands of years away.
    scale = SECOND if first > SECOND * HORIZON else 1
    return [None if time is None else (time - first) // scale for time in times]


def _has_dates(column: CsvColumn) -> bool:
    return bool(_DATE.search(next((cell for cell in column.cells if not is_placeholder(cell)), "")))


def _assumed_units(columns: Mapping[str, CsvColumn]) -> Iterator[str]:
    for column in (columns[key] for key in ("time", "runtime") if key in columns):
        if not _has_dates(column) and (unit := unit_of(column)) != SECOND:
            yield f"The unit of {column.heading!r} is taken to be {spell_duration(unit)}."


def _exit_code(text: str) -> int | None:
    code = read_exit_code(text)
    if code is NoFailure.UNKNOWN:
        return None
    return code if isinstance(code, int) else 0


def _cores(text: str) -> int | None:
    if is_placeholder(text) or text == "-1":
        return None
    whole = re.fullmatch(r"(\d{1,4})(?:[.,]0{1,2})?", text)
    if not whole or not 1 <= int(whole[1]) <= MAX_CORES:
        raise ValueError(f"{text!r:.40} is not a number of cores, from 1 to {MAX_CORES:,}")
    return int(whole[1])


def _summarise(cells: Cells) -> TraceSummary:
    ends = zip(*(cells[key] for key in _SITE_KEYS if key in cells), strict=True)
    indexes: defaultdict[tuple[str | None, ...], list[int]] = defaultdict(list)
    for index, sites in enumerate(ends):
        indexes[sites].append(index)
    amounts = cells["size"] if "size" in cells else cells["runtime"]
    places = []
    for sites, rows in indexes.items():
        known = [amounts[index] for index in rows if amounts[index] is not None]
        place = TracePlace().replace(
            sites=tuple(site or "" for site in sites),
            rows=len(rows),
            first=cells["time"][rows[0]],
            last=cells["time"][rows[-1]],
            mean=sum(known) // len(known) if known else None,
            largest=max(known, default=None),
        )
        places.append(place)
    digest = blake2b(digest_size=16)
    for values in cells.values():
        digest.update(json.dumps(values).encode())
    return TraceSummary(hash=digest.hexdigest(), places=tuple(places))
