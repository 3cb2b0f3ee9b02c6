"""Turns a file of measured transfers or jobs into the samples of each link or site."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from gridfleet.common.errors import BadInput
from gridfleet.common.units import SECOND, spell_duration
from gridfleet.scenario.csv_reader import BadCell, Column, Sheet, is_placeholder, read_sheet
from gridfleet.scenario.samples.durations import read_durations, unit_of
from gridfleet.scenario.samples.outcomes import NoFailure, Outcome, read_errors, read_exit_codes
from gridfleet.settings.samples import LeftOut, Measured, Sampled, Samples
from gridfleet.settings.sites import DISK

_SUMMARIES = {"total", "totals", "grand total", "subtotal", "sum", "average", "mean"}


def read_samples(service: Sampled, file: str, columns: Mapping[str, str]) -> Samples:
    """`columns` names the sites, then the duration, then the outcome."""
    *_, time_key, outcome_key = columns
    # An exit code is digits, so digits after a runtime are no sign of a decimal comma.
    fractional = [time_key] if service is Sampled.FTS else []
    sheet = read_sheet(Path(file), columns, optional=[outcome_key], fractional=fractional)
    *_, times, outcomes = sheet.columns
    with sheet.blaming():
        places, left_out = _sort_rows(service, sheet)
    if not places:
        reasons = "; ".join(map(str, left_out))
        raise BadInput(f"{file}: none of its rows is a measurement: {reasons}")
    assumed = tuple(_assumed(service, times, outcomes, places))
    return Samples(service, file, columns, places, unit_of(times), left_out, assumed)


def _sort_rows(service: Sampled, sheet: Sheet) -> tuple[dict[str, Measured], tuple[LeftOut, ...]]:
    """Each row goes to its link or site, or to the reason for which it is left out."""
    *ends, times, results = sheet.columns
    sites = zip(*(end.read(_site) for end in ends), strict=True)
    durations = read_durations(times, sheet.delimiter)
    is_job = service is Sampled.CONDOR
    outcomes = (read_exit_codes if is_job else read_errors)(sheet, times, results)
    no_outcome = "ran and have no exit code" if is_job else "have no outcome"

    good: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    bad: defaultdict[tuple[str, ...], list[tuple[int, str | int]]] = defaultdict(list)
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
            bad[place].append((duration, outcome))
        elif outcome is NoFailure.SUCCESS:
            good[place].append(duration)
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
        "->".join(place): _measured(good[place], bad[place])
        for place in sorted(good.keys() | bad.keys())
    }
    left_out = (_left_out(reason, rows, sheet, outcomes) for reason, rows in skipped.items())
    return places, tuple(left_out)


def _measured(good: list[int], bad: list[tuple[int, str | int]]) -> Measured:
    bad.sort()
    durations = array("q", sorted(good) + [duration for duration, _ in bad])
    return Measured(durations, tuple(failure for _, failure in bad))


def _left_out(reason: str, indexes: list[int], sheet: Sheet, outcomes: list[Outcome]) -> LeftOut:
    failures = sum(not isinstance(outcomes[index], NoFailure) for index in indexes)
    return LeftOut(reason, len(indexes), failures, sheet.rows[indexes[0]])


def _assumed(
    service: Sampled, times: Column, outcomes: Column, places: Mapping[str, Measured]
) -> Iterator[str]:
    if (unit := unit_of(times)) != SECOND:
        yield f"The unit of {times.heading!r} is taken to be {spell_duration(unit)}."
    if service is Sampled.CONDOR:
        if not any(outcomes.cells):
            yield f"{outcomes.heading!r} is empty throughout, so no job is taken to have failed."
        return
    errors = {str(error) for each in places.values() for error in each.failures}
    if not any(each.successes for each in places.values()):
        yield f"No row is a success: even {min(errors, key=_length)!r:.60} is taken as an error."
    elif numbers := sorted(filter(str.isdecimal, errors)):
        yield f"Numbers under {outcomes.heading!r}, such as {numbers[0]:.20}, are taken as errors."


def _length(error: str) -> tuple[int, str]:
    return len(error), error


def _site(text: str) -> str:
    """Empty if the row names none."""
    if is_placeholder(text):
        return ""
    if not text.isprintable():
        raise ValueError(f"{text!r:.40} has characters that a site's name cannot have")
    if text.lower().rstrip(":") in _SUMMARIES:
        raise ValueError(f"{text!r} is no site; delete the row")
    return text.lower().removesuffix(DISK.lower())
