"""A job's log, as DiracX shows it."""

import json
import sqlite3
from bisect import bisect_right
from itertools import accumulate

from gridfleet.common.states import Report
from gridfleet.core.diracx_api import FORCE, StatusUpdate
from gridfleet.web.diracx.schemas import spelled

_LOG = """
    SELECT l.*, x.stamp, x.content
    FROM diracx_log l LEFT JOIN external_report x USING (job, attempt, step, status)
    WHERE l.job = :job AND (l.source != :force OR x.stamp IS NOT NULL)
    ORDER BY l.attempt, l.at, l.step, l.status
"""


def logging_info(db: sqlite3.Connection, job: int) -> list[dict[str, str | None]]:
    """What a report left out is filled from the line before it."""
    status, minor, application, latest = "", "", "Unknown", 0
    entries = []
    for line in _in_order(db.execute(_LOG, {"job": job, "force": FORCE}).fetchall()):
        said = line["content"] and StatusUpdate(line["stamp"], *json.loads(line["content"]))
        illegal = line["ignored"] == "illegal"
        if said and line["ignored"]:
            status = said.status or status
        elif not illegal:
            status = Report(line["status"]).label
        minor = (said.minor if said else line["minor"]) or minor
        application = line["application"] or application
        # The fleet's lines follow a wrapper's, whose times are far ahead of the simulated clock's.
        time = max(line["at"] * 1000, latest) if line["stamp"] is None else line["stamp"]
        latest = latest if line["stamp"] is None else max(latest, time)
        entries.append(
            {
                "Status": status,
                "MinorStatus": minor,
                "ApplicationStatus": application,
                "StatusTime": spelled(time),
                "Source": line["source"] + "(SM)" * illegal,
            }
        )
    return entries


def _in_order(lines: list[sqlite3.Row]) -> list[sqlite3.Row]:
    """As they took effect; a late report from outside goes where its time puts it."""
    timely = [line for line in lines if line["step"] >= 0]
    stamps = (line["stamp"] if line["content"] else float("-inf") for line in timely)
    watermarks = list(accumulate(stamps, max))
    placed = [(place, True, 0, line) for place, line in enumerate(timely)] + [
        (bisect_right(watermarks, line["stamp"]), False, line["stamp"], line)
        for line in lines
        if line["step"] < 0
    ]
    return [line for *_, line in sorted(placed, key=lambda each: each[:3])]
