"""Reads a column of errors or exit codes: which rows succeeded, failed, or do not say."""

import re
from enum import Enum, auto

from gridfleet.scenario.csv_reader import EMPTY, BadCell, Column, Sheet, is_placeholder


class NoFailure(Enum):
    SUCCESS = auto()
    UNKNOWN = auto()


Outcome = NoFailure | str | int
"""A failure is a transfer's error, or a job's exit code."""

_SUCCESS_WORDS = {
    *("ok", "okay", "success", "successful", "successfully", "succeeded", "passed"),
    *("done", "finished", "complete", "completed", "transferred"),
}
_NEUTRAL_WORDS = {"the", "transfer", "file", "copy", "is", "was", "has", "http", "0", "200", "201"}
_NO_ERROR = re.compile(r"0+(?:[.,]0+)?|false|no|no[ _-]?errors?\.?")
_UNFINISHED = {"new", "submitted", "queued", "pending", "ready", "staging", "active", "running"}
_TRUTH_VALUES = {"true", "false", "yes", "no", "1", "0"}


def read_errors(sheet: Sheet, times: Column, errors: Column) -> list[Outcome]:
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


def read_exit_codes(sheet: Sheet, times: Column, codes: Column) -> list[Outcome]:
    """Condor gives no exit code to a job that was removed, or killed by a signal."""
    if not any(codes.cells):
        return [NoFailure.SUCCESS] * len(codes.cells)
    outcomes = codes.read(_exit_code)
    if NoFailure.SUCCESS not in outcomes and all(len(cell) <= 2 for cell in codes.cells):
        _refuse_decimal_commas(sheet, times, codes)
    return outcomes


def _refuse_decimal_commas(sheet: Sheet, times: Column, outcomes: Column) -> None:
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


def _exit_code(text: str) -> Outcome:
    if is_placeholder(text):
        return NoFailure.UNKNOWN
    # A tool that took it for an amount writes 8,021 or 8021.0.
    code = re.fullmatch(r"([+-]?[1-9]\d{0,2}[.,'\s]\d{3}|[+-]?\d{1,9})(?:[.,]0+)?", text)
    if not code or re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]000", text):
        raise ValueError(f"{text!r:.40} is not an exit code; write a whole number, 0 for a success")
    return int(re.sub(r"[^\d-]", "", code[1])) or NoFailure.SUCCESS
