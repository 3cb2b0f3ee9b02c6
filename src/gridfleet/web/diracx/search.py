"""DiracX's table of jobs, as a query on ours. A client's text is only ever a bound value."""

import json
import re
import sqlite3
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import re2

from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.states import REPORT, Report, among
from gridfleet.web.diracx.logging_info import logging_info
from gridfleet.web.diracx.schemas import (
    MAX_TERMS,
    SearchParams,
    SearchSpec,
    SummaryParams,
    VectorSearchSpec,
    spelled,
)

Document = dict[str, Any]

_LOGGING_INFO = "LoggingInfo"

_JOBS = """
    FROM report r CROSS JOIN job ON job.id = r.id LEFT JOIN task ON task.id = job.task
    LEFT JOIN external_job e ON e.job = r.id
"""


def _time(outside: str, pick: str, lines: str) -> str:
    """An external job has the times that it was given, and any other those of its log."""
    logged = f"SELECT {pick}(at) * 1000 FROM diracx_log WHERE job = r.id AND {lines}"
    return f"iif(e.job IS NULL, ({logged}), e.{outside})"


_NUMBERS = {
    "JobID": "r.id",
    "UserPriority": "job.priority",
    "RescheduleCounter": "job.reschedules",
    "VerifiedFlag": "1",
    "AccountedFlag": "0",
}
_TEXTS = {
    "JobName": "job.name",
    "JobGroup": "task.name",
    "JobType": "iif(task.request IS NULL, 'User', 'Production')",
    "Site": "coalesce(job.site, 'ANY')",
    "Owner": "coalesce(nullif(task.user, ''), 'user')",
    "OwnerGroup": "job.queue",
    "VO": "'gridfleet'",
    "Status": "(SELECT name FROM state WHERE id = r.state)",
    "MinorStatus": "r.reason",
    "ApplicationStatus": "coalesce(r.application, 'Unknown')",
}
_TIMES = {
    "SubmissionTime": "r.created * 1000",
    "LastUpdateTime": "coalesce(e.updated, r.since * 1000)",
    "RescheduleTime": _time("rescheduled", "max", "attempt > 1 AND step = 0"),
    "StartExecTime": _time("started", "min", f"status = {Report.RUNNING}"),
    "HeartBeatTime": _time("heard", "max", "source IN ('JobWrapper', 'Heartbeat')"),
    "EndExecTime": _time("ended", "min", f"status IN {among((*REPORT.settled, Report.COMPLETED))}"),
}
_COLUMNS = _NUMBERS | _TEXTS | {name: f"spelled({time})" for name, time in _TIMES.items()}

_OPERATORS = {"eq": "=", "neq": "!=", "gt": ">", "lt": "<", "regex": "REGEXP"}
_PATTERNS = ("like", "not like", "regex")
_REGEX_MEMORY = 2**20
"""Bytes. It bounds the size of a compiled pattern, and so the work for each character."""
_MOMENT = re.compile(
    r"(\d{4}(?:-\d\d(?:-\d\d(?:[T ]\d\d(?::\d\d(?::\d\d(?:\.\d{1,6})?)?)?)?)?)?)(?:Z|\+00:00)?"
)


def search(
    db: sqlite3.Connection, params: SearchParams, offset: int, limit: int
) -> tuple[list[Document], int]:
    """One page of rows, and how many there are in all."""
    names = [name for name in params.parameters or () if name != _LOGGING_INFO] or [*_COLUMNS]
    if with_log := _LOGGING_INFO in (params.parameters or ()):
        names = ["JobID"] if set(params.parameters or ()) == {_LOGGING_INFO} else [*names, "JobID"]
    rows, values = _matching(db, params.search)
    distinct = f"SELECT DISTINCT {_selection(names)} {rows}"
    query = distinct if params.distinct else f"SELECT {_selection(names)} {rows}"
    order = [f"{_column(key.parameter)} {key.direction}" for key in params.sort]
    page = f"{query} ORDER BY {', '.join([*order, 'r.id'])} LIMIT {limit} OFFSET {offset}"
    found = list(map(_document, db.execute(page, values)))
    counted = f"FROM ({distinct})" if params.distinct else rows
    (total,) = db.execute(f"SELECT count(*) {counted}", values).fetchone()
    for job in found if with_log else ():
        job[_LOGGING_INFO] = logging_info(db, job["JobID"])
    return found, total


def summary(db: sqlite3.Connection, params: SummaryParams) -> list[Document]:
    rows, values = _matching(db, params.search)
    names = list(dict.fromkeys(params.grouping))
    places = ", ".join(str(place) for place, _ in enumerate(names, start=1))
    query = (
        f"SELECT {_selection(names)}, count(*) AS count {rows} GROUP BY {places}"
        if names
        else f"SELECT count(*) AS count {rows}"
    )
    return [_document(row) for row in db.execute(query, values) if row["count"]]


def _document(row: sqlite3.Row) -> Document:
    return {name: bool(x) if name.endswith("Flag") else x for name, x in dict(row).items()}


def _column(name: str) -> str:
    if name not in _COLUMNS:
        raise BadInput(f"Unrecognised parameter {name!r}; {suggest(name, _COLUMNS)}")
    return _COLUMNS[name]


def _selection(names: Sequence[str]) -> str:
    return ", ".join(f"{_column(name)} AS {name}" for name in dict.fromkeys(names))


def _matching(db: sqlite3.Connection, specs: Sequence[SearchSpec]) -> tuple[str, list[object]]:
    db.create_function("spelled", 1, spelled, deterministic=True)
    db.create_function("regexp", 2, _matches, deterministic=True)
    conditions = list(map(_condition, specs))
    where = " AND ".join(sql for sql, _ in conditions) or "TRUE"
    return f"{_JOBS} WHERE {where}", [value for _, value in conditions]


def _condition(spec: SearchSpec) -> tuple[str, object]:
    name, column = spec.parameter, _column(spec.parameter)
    operator = _OPERATORS.get(spec.operator, spec.operator)
    if spec.operator in _PATTERNS and not isinstance(spec, VectorSearchSpec):
        if spec.operator == "regex":
            _compile(str(spec.value))
        return f"{column} {operator} ?", str(spec.value)
    given = spec.values if isinstance(spec, VectorSearchSpec) else [spec.value]
    values = [_typed(name, value) for value in given]
    if name in _TIMES:  # as DiracX does, so that a job of any time that day equals a date
        widths = {len(str(value)) for value in values} or {0}
        if len(widths) > 1:
            raise BadInput(f"{name}: give all times to the same resolution")
        column = f"substr({column}, 1, {widths.pop()})"
    if isinstance(spec, VectorSearchSpec):
        return f"{column} {operator} (SELECT value FROM json_each(?))", json.dumps(values)
    return f"{column} {operator} ?", values[0]


def _typed(name: str, value: str | int) -> str | int:
    """Clients send numbers as text, and the reverse."""
    text = str(value)
    if name in _NUMBERS:
        if not re.fullmatch(r"-?[0-9]{1,18}", text):
            raise BadInput(f"{name}: {value!r} is not a whole number of up to 18 digits")
        return int(text)
    if name in _TIMES:
        if not (moment := _MOMENT.fullmatch(text)):
            raise BadInput(f"{name}: {value!r} is not a time in UTC, such as 2026-01-05 10:00")
        return moment[1].replace(" ", "T")
    return text


@lru_cache(MAX_TERMS)
def _compile(pattern: str) -> Any:
    """RE2 takes time in proportion to the text, where Python's `re` can take years over a name."""
    options = re2.Options()
    options.log_errors, options.never_capture, options.max_mem = False, True, _REGEX_MEMORY
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        problem = error.args[0].decode(errors="replace")
        raise BadInput(
            f"Invalid regex {pattern!r}: {problem}. The syntax is RE2's, "
            "which has no backreferences, lookahead or lookbehind"
        ) from None


def _matches(pattern: str, value: object) -> bool:
    return value is not None and _compile(pattern).search(str(value)) is not None
