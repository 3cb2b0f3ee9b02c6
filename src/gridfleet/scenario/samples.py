"""The `samples` keys: reads measured transfers and jobs, and says how much work they cover."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path

from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import counted, listed, percent
from gridfleet.common.units import SECOND, spell_duration
from gridfleet.scenario.csv_reader import (
    EMPTY,
    BadCell,
    CsvColumn,
    Sheet,
    is_placeholder,
    read_durations,
    read_sheet,
    unit_of,
)
from gridfleet.scenario.files import absolute
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import BadKey, Table
from gridfleet.scenario.workload import has_work, usable_links, usable_sites
from gridfleet.settings.grid import DISK, CondorSettings, FtsSettings
from gridfleet.settings.samples import LeftOut, Measured, Sampled, Samples

_MOST_LISTED = 5
_REPLACED = {
    Sampled.FTS: "grid.fts's duration, throughput and failures",
    Sampled.CONDOR: "the work's runtime and grid.condor's failures",
}
_SUMMARIES = {"total", "totals", "grand total", "subtotal", "sum", "average", "mean"}


class NoFailure(Enum):
    SUCCESS = auto()
    UNKNOWN = auto()


Outcome = NoFailure | str | int
"""A failure is a transfer's error, or a job's exit code."""


def with_absolute_paths(table: Table, folder: Path) -> Table:
    """One file's tables, with the paths of its samples made absolute."""
    grid = dict(table.get("grid", {}))
    for service in Sampled:
        if written := grid.get(service, {}).get("samples"):
            grid[service] = grid[service] | {"samples": absolute(written, folder)}
    return table | {"grid": grid} if grid else table


def load_samples(
    scenario: Scenario, notices: list[str], loaded: Sequence[Samples]
) -> tuple[Scenario, tuple[Samples, ...]]:
    """The scenario with the hashes of its samples. A file in `loaded` is not read again."""
    found = []
    for service in Sampled:
        settings: FtsSettings | CondorSettings = getattr(scenario.grid, service)
        given = settings.model_fields_set
        if "samples" not in given and (unused := given & {"columns", "samples_hash"}):
            raise BadKey(f"grid.{service}.{min(unused)}", "has no effect without samples")
        path, digest = absolute(settings.samples, Path()), ""
        if path:
            key = service, path, dict(settings.columns)
            known = (each for each in loaded if (each.service, each.path, each.columns) == key)
            samples = next(known, None) or read_samples(*key)
            digest = samples.digest
            if settings.samples_hash not in ("", digest):
                problem = f"{path} has other rows than it had; to use them, delete this key"
                raise BadKey(f"grid.{service}.samples_hash", problem)
            found.append(samples)
            notices.append(_notice(scenario, samples))
        if (path, digest) != (settings.samples, settings.samples_hash):
            updated = {service.value: settings.replace(samples=path, samples_hash=digest)}
            scenario = scenario.replace(grid=scenario.grid.replace(**updated))
    return scenario, tuple(found)


def _notice(scenario: Scenario, samples: Samples) -> str:
    """Printed by every run, so that nobody takes a default for a measurement."""
    sampled, unsampled = split_by_coverage(scenario, samples)
    kind = "link" if samples.service is Sampled.FTS else "site"
    rows = sum(len(each.durations) for each in sampled.values())
    failed = sum(len(each.failures) for each in sampled.values())
    if rows:
        in_file = samples.rows + sum(each.rows for each in samples.left_out)
        says = [
            f"{rows:,} of its {in_file:,} rows ({percent(failed / rows)} failures) replace "
            f"{_REPLACED[samples.service]} on {counted(len(sampled), kind)}."
        ]
    else:
        found = listed(samples.places, _MOST_LISTED)
        says = [f"No row is for a {kind} that the work uses; it has {found}."]
    if unsampled:
        says.append(f"No samples for {listed(unsampled, _MOST_LISTED)}.")
    if samples.left_out:
        says.append(f"Left out are {'; '.join(map(str, samples.left_out))}.")
    return " ".join([f"{Path(samples.path).name}:", *says, *samples.assumed])


def split_by_coverage(
    scenario: Scenario, samples: Samples
) -> tuple[dict[str, Measured], list[str]]:
    """The places that the work can use: those with samples, and those without."""
    if not has_work(scenario):  # it is a preset, or its work is submitted later
        used = list(samples.places)
    elif samples.service is Sampled.FTS:
        used = usable_links(scenario)
    else:
        used = usable_sites(scenario)
    found = {name: samples.at(name) for name in sorted(used)}
    return {n: each for n, each in found.items() if each}, [n for n in found if not found[n]]


def read_samples(service: Sampled, file: str, columns: Mapping[str, str]) -> Samples:
    """`columns` names the sites, then the duration, then the outcome."""
    *_, time_key, outcome_key = columns
    # An exit code is digits, so digits after a runtime are no sign of a decimal comma.
    fractional = [time_key] if service is Sampled.FTS else []
    sheet = read_sheet(Path(file), columns, optional=[outcome_key], fractional=fractional)
    *_, times, outcomes = sheet.columns
    with sheet.locating_errors():
        places, left_out = _group_rows(service, sheet)
    if not places:
        reasons = "; ".join(map(str, left_out))
        raise BadInput(f"{file}: none of its rows is a measurement: {reasons}")
    assumed = tuple(_assumed(service, times, outcomes, places))
    return Samples(service, file, columns, places, unit_of(times), left_out, assumed)


def _group_rows(service: Sampled, sheet: Sheet) -> tuple[dict[str, Measured], tuple[LeftOut, ...]]:
    """Each row goes to its link or site, or to the reason for which it is left out."""
    *ends, times, results = sheet.columns
    sites = zip(*(end.read(read_site) for end in ends), strict=True)
    durations = read_durations(times, sheet.delimiter)
    is_job = service is Sampled.CONDOR
    outcomes = (read_exit_codes if is_job else read_errors)(sheet, times, results)
    no_outcome = "ran and have no exit code" if is_job else "have no outcome"

    successes: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    failures: defaultdict[tuple[str, ...], list[tuple[int, str | int]]] = defaultdict(list)
    skipped: defaultdict[str, list[int]] = defaultdict(list)
    for index, (place, duration, outcome) in enumerate(
        zip(sites, durations, outcomes, strict=True)
    ):
        # Exports give a runtime of 0 to a job that was removed while idle, and some a status of 0.
        if is_job and not duration and isinstance(outcome, NoFailure):
            skipped["never ran"].append(index)
        elif duration is None:
            skipped["have no duration"].append(index)
        elif not all(place):
            skipped["have no site"].append(index)
        elif not isinstance(outcome, NoFailure):
            failures[place].append((duration, outcome))
        elif outcome is NoFailure.SUCCESS:
            successes[place].append(duration)
        else:
            skipped[no_outcome].append(index)
    if no_outcome in skipped and NoFailure.SUCCESS not in outcomes:
        index = skipped[no_outcome][0]
        cell = f"{results.cells[index]!r:.40}" if results.cells[index] else "an empty cell"
        raise BadCell(
            results,
            index,
            f"{cell} could be a success or an unknown outcome, as no row shows how a success is "
            "written; write 0 for a success, or delete the row",
        )
    places = {
        "->".join(place): _measured(successes[place], failures[place])
        for place in sorted(successes.keys() | failures.keys())
    }
    left_out = (_left_out(reason, rows, sheet, outcomes) for reason, rows in skipped.items())
    return places, tuple(left_out)


def _measured(successes: list[int], failures: list[tuple[int, str | int]]) -> Measured:
    failures.sort()
    durations = array("q", sorted(successes) + [duration for duration, _ in failures])
    return Measured(durations, tuple(failure for _, failure in failures))


def _left_out(reason: str, indexes: list[int], sheet: Sheet, outcomes: list[Outcome]) -> LeftOut:
    failures = sum(not isinstance(outcomes[index], NoFailure) for index in indexes)
    return LeftOut(reason, len(indexes), failures, sheet.rows[indexes[0]])


def _assumed(
    service: Sampled, times: CsvColumn, outcomes: CsvColumn, places: Mapping[str, Measured]
) -> Iterator[str]:
    if (unit := unit_of(times)) != SECOND:
        yield f"The unit of {times.heading!r} is taken to be {spell_duration(unit)}."
    if service is Sampled.CONDOR:
        if not any(outcomes.cells):
            yield f"{outcomes.heading!r} is empty throughout, so no job is taken to have failed."
        return
    errors = {str(error) for each in places.values() for error in each.failures}
    if not any(each.successes for each in places.values()):
        shortest = min(sorted(errors), key=len)
        yield f"No row is a success: even {shortest!r:.60} is taken as an error."
    elif numbers := sorted(filter(str.isdecimal, errors)):
        yield f"Numbers under {outcomes.heading!r}, such as {numbers[0]:.20}, are taken as errors."


def read_site(text: str) -> str:
    """Empty if the row names none."""
    if is_placeholder(text):
        return ""
    if not text.isprintable():
        raise ValueError(f"{text!r:.40} has characters that a site's name cannot have")
    if text.lower().rstrip(":") in _SUMMARIES:
        raise ValueError(f"{text!r} is no site; delete the row")
    return text.lower().removesuffix(DISK.lower())


_SUCCESS_WORDS = {
    *("ok", "okay", "success", "successful", "successfully", "succeeded", "passed"),
    *("done", "finished", "complete", "completed", "transferred"),
}
_NEUTRAL_WORDS = {"the", "transfer", "file", "copy", "is", "was", "has", "http", "0", "200", "201"}
_NO_ERROR = re.compile(r"0+(?:[.,]0+)?|false|no|no[ _-]?errors?\.?")
_UNFINISHED = {"new", "submitted", "queued", "pending", "ready", "staging", "active", "running"}
_TRUTH_VALUES = {"true", "false", "yes", "no", "1", "0"}


def read_errors(sheet: Sheet, times: CsvColumn, errors: CsvColumn) -> list[Outcome]:
    if _SUCCESS_WORDS.intersection(errors.words):
        for index, cell in enumerate(errors.cells):
            if cell.lower() in _TRUTH_VALUES:
                raise BadCell(
                    errors,
                    index,
                    f"{cell!r} could mean a success or a failure under this heading; "
                    "use a column that has the error, and is empty for a success",
                )
    # A program that leaves successes empty would have written 1,5 with one more comma after it.
    cells = errors.cells
    if sheet.has_short_rows or not ("" in cells or 2 * cells.count("0") >= len(cells)):
        _refuse_decimal_commas(sheet, times, errors)
    return errors.read(_error)


def read_exit_codes(sheet: Sheet, times: CsvColumn, codes: CsvColumn) -> list[Outcome]:
    """Condor gives no exit code to a job that was removed, or killed by a signal."""
    if not any(codes.cells):
        return [NoFailure.SUCCESS] * len(codes.cells)
    outcomes = codes.read(read_exit_code)
    if NoFailure.SUCCESS not in outcomes and all(len(cell) <= 2 for cell in codes.cells):
        _refuse_decimal_commas(sheet, times, codes)
    return outcomes


def _refuse_decimal_commas(sheet: Sheet, times: CsvColumn, outcomes: CsvColumn) -> None:
    """`1,5` is either one duration with no outcome after it, or a duration and a failure."""
    if sheet.delimiter != "," or outcomes.place != times.place + 1:
        return
    if not all(cell.isdecimal() or is_placeholder(cell) for cell in times.cells):
        return
    for index, (time, outcome) in enumerate(zip(times.cells, outcomes.cells, strict=True)):
        if time.isdecimal() and outcome.isdecimal() and outcome.strip("0"):
            raise BadCell(
                times,
                index,
                f"{time:.20},{outcome:.20} could be one number with a decimal comma, or a "
                f"duration and the {outcomes.heading} {outcome:.20}; write "
                f"{time:.20}.{outcome:.20} or {time:.20}.0,{outcome:.20}, "
                "or save the file with semicolons",
            )


def _error(text: str) -> Outcome:
    """On one line, and printable, since it goes into history and onto terminals."""
    if not text.isprintable():
        text = "".join(each if each.isprintable() else " " for each in text)
    text = " ".join(text.split())
    plain = text.lower()
    words = set(re.findall(r"[^\W_]+", plain)) - _NEUTRAL_WORDS
    if plain in EMPTY or _NO_ERROR.fullmatch(plain) or (words and words <= _SUCCESS_WORDS):
        return NoFailure.SUCCESS
    return NoFailure.UNKNOWN if is_placeholder(text) or plain in _UNFINISHED else text


def read_exit_code(text: str) -> Outcome:
    if is_placeholder(text):
        return NoFailure.UNKNOWN
    # A tool that took it for an amount writes 8,021 or 8021.0.
    code = re.fullmatch(r"([+-]?[1-9]\d{0,2}[.,'\s]\d{3}|[+-]?\d{1,9})(?:[.,]0+)?", text)
    if not code or re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]000", text):
        raise ValueError(f"{text!r:.40} is not an exit code; write a whole number, 0 for a success")
    return int(re.sub(r"[^\d-]", "", code[1])) or NoFailure.SUCCESS
