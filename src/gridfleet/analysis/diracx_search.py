"""DiracX's search and summary of jobs, as queries on our tables.

The parameters have DiracX's own names. A client's text is only ever a bound value.
"""

import json
import re
import sqlite3
from bisect import bisect_right
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import accumulate
from typing import Annotated, Any, Literal

import re2
from pydantic import BaseModel, Field

from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.states import REPORT, Report, among
from gridfleet.core.diracx_api import FORCE, StatusUpdate

MAX_TERMS = 100
"""Columns, conditions or sort keys in one search."""
MAX_VALUES = 100_000

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

Integer = Annotated[int, Field(gt=-(2**63), lt=2**63)]
Text = Annotated[str, Field(max_length=10_000)]
Document = dict[str, Any]

_LOGGING_INFO = "LoggingInfo"

_JOBS = """
    FROM report r CROSS JOIN job ON job.id = r.id LEFT JOIN task ON task.id = job.task
    LEFT JOIN external_job e ON e.job = r.id
"""


def _time(external: str, aggregate: str, lines: str) -> str:
    """An external job has the times that it was given, and any other those of its log."""
    logged = f"SELECT {aggregate}(at) * 1000 FROM diracx_log WHERE job = r.id AND {lines}"
    return f"iif(e.job IS NULL, ({logged}), e.{external})"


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
_COLUMNS = _NUMBERS | _TEXTS | {name: f"iso_time({time})" for name, time in _TIMES.items()}

_OPERATORS = {"eq": "=", "neq": "!=", "gt": ">", "lt": "<", "regex": "REGEXP"}
_PATTERNS = ("like", "not like", "regex")
_REGEX_MEMORY = 2**20
"""Bytes. It bounds the size of a compiled pattern, and so the work for each character."""
_TIME_TEXT = re.compile(
    r"(\d{4}(?:-\d\d(?:-\d\d(?:[T ]\d\d(?::\d\d(?::\d\d(?:\.\d{1,6})?)?)?)?)?)?)(?:Z|\+00:00)?"
)

_LOG = """
    SELECT l.*, x.stamp, x.content
    FROM diracx_log l LEFT JOIN external_report x USING (job, attempt, step, status)
    WHERE l.job = :job AND (l.source != :force OR x.stamp IS NOT NULL)
    ORDER BY l.attempt, l.at, l.step, l.status
"""


def microseconds(time: datetime) -> int:
    return (time - EPOCH) // _MICROSECOND


def iso_time(time: int | None) -> str | None:
    """Writes microseconds since 1970 at a fixed width, so that the texts sort by time."""
    if time is None:
        return None
    return (EPOCH + time * _MICROSECOND).isoformat(timespec="microseconds").replace("+00:00", "Z")


class ScalarSearchSpec(BaseModel):
    parameter: Text
    operator: Literal["eq", "neq", "gt", "lt", "like", "not like", "regex"]
    value: Text | Integer


class VectorSearchSpec(BaseModel):
    parameter: Text
    operator: Literal["in", "not in"]
    values: list[Text | Integer] = Field(max_length=MAX_VALUES)


SearchSpec = ScalarSearchSpec | VectorSearchSpec


class SortSpec(BaseModel):
    parameter: Text
    direction: Literal["asc", "desc"]


class SearchParams(BaseModel):
    parameters: Annotated[list[Text], Field(max_length=MAX_TERMS)] | None = None
    search: list[SearchSpec] = Field(default=[], max_length=MAX_TERMS)
    sort: list[SortSpec] = Field(default=[], max_length=MAX_TERMS)
    distinct: bool = False


class SummaryParams(BaseModel):
    grouping: list[Text] = Field(max_length=MAX_TERMS)
    search: list[SearchSpec] = Field(default=[], max_length=MAX_TERMS)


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
    if with_log:
        for job in found:
            job[_LOGGING_INFO] = _logging_info(db, job["JobID"])
    return found, total


def summary(db: sqlite3.Connection, params: SummaryParams) -> list[Document]:
    rows, values = _matching(db, params.search)
    names = list(dict.fromkeys(params.grouping))
    places = ", ".join(str(place) for place, _ in enumerate(names, start=1))
    query = (
        f"SELECT {_selection(names)}, count(*) AS count {rows} GROUP BY {places} ORDER BY {places}"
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
    db.create_function("iso_time", 1, iso_time, deterministic=True)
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
        if not (match := _TIME_TEXT.fullmatch(text)):
            raise BadInput(f"{name}: {value!r} is not a time in UTC, such as 2026-01-05 10:00")
        return match[1].replace(" ", "T")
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


def _logging_info(db: sqlite3.Connection, job: int) -> list[dict[str, str | None]]:
    """A job's log, as DiracX shows it. What a report left out is taken from the line before."""
    status, minor, application, latest = "", "", "Unknown", 0
    entries = []
    for line in _in_order(db.execute(_LOG, {"job": job, "force": FORCE}).fetchall()):
        update = line["content"] and StatusUpdate(line["stamp"], *json.loads(line["content"]))
        illegal = line["ignored"] == "illegal"
        if update and line["ignored"]:
            status = update.status or status
        elif not illegal:
            status = Report(line["status"]).label
        minor = (update.minor if update else line["minor"]) or minor
        application = line["application"] or application
        # An outside wrapper's times are far ahead of the simulated clock. Ours must not go back.
        if (time := line["stamp"]) is None:
            time = max(line["at"] * 1000, latest)
        else:
            latest = max(latest, time)
        entries.append(
            {
                "Status": status,
                "MinorStatus": minor,
                "ApplicationStatus": application,
                "StatusTime": iso_time(time),
                "Source": line["source"] + ("(SM)" if illegal else ""),
            }
        )
    return entries


def _in_order(lines: list[sqlite3.Row]) -> list[sqlite3.Row]:
    """In the order that they took effect, but a late report from outside is placed by its time."""
    timely = [line for line in lines if line["step"] >= 0]
    stamps = (line["stamp"] if line["content"] else float("-inf") for line in timely)
    latest_so_far = list(accumulate(stamps, max))
    placed = [(place, True, 0, line) for place, line in enumerate(timely)] + [
        (bisect_right(latest_so_far, line["stamp"]), False, line["stamp"], line)
        for line in lines
        if line["step"] < 0
    ]
    return [line for *_, line in sorted(placed, key=lambda each: each[:3])]
