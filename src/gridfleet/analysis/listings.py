"""Requests and jobs as `list` and `show` give them. Only reads; times are simulated seconds."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from gridfleet.analysis import history
from gridfleet.common.states import JOB, REQUEST, STATES, State, among
from gridfleet.common.units import SECOND
from gridfleet.core.plans import read_plan
from gridfleet.core.tasks import read_profile

Document = dict[str, Any]

_NODES = """
    SELECT task.name, node.state, count(node.id) FROM task LEFT JOIN node ON node.task = task.id
    WHERE task.request = ? GROUP BY task.id, node.state ORDER BY task.id, node.state
"""
_LOG = "SELECT * FROM diracx_log WHERE job = ? ORDER BY attempt, at, step"
_SUCCESSOR = """
    SELECT * FROM job WHERE NOT removed AND substr(name, 1, length(?1) + 1) = ?1 || '~'
"""


def request_line(row: sqlite3.Row) -> Document:
    return {
        "id": row["name"],
        "status": STATES[row["state"]].label,
        "since": row["since"] / SECOND,
        **_columns(row, "attempt", "priority", "team", "dataset", "reason", "error"),
    }


def job_line(row: sqlite3.Row) -> Document:
    return {
        "id": row["name"],
        "number": row["id"],
        "state": STATES[row["state"]].label,
        "since": row["since"] / SECOND,
        "removed": bool(row["removed"]),
        **_columns(row, "attempt", "queue", "priority", "site", "exit_code", "reason", "error"),
    }


def list_requests(db: sqlite3.Connection, statuses: Sequence[State]) -> list[Document]:
    rows = db.execute(f"SELECT * FROM request WHERE {_in(statuses)} ORDER BY id")
    return list(map(request_line, rows))


def list_jobs(db: sqlite3.Connection, states: Sequence[State], removed: bool) -> list[Document]:
    query = f"SELECT * FROM job WHERE {_in(states)} AND removed <= ? ORDER BY id"
    return list(map(job_line, db.execute(query, [removed])))


def jobs_numbered(db: sqlite3.Connection, numbers: range) -> list[Document]:
    query = "SELECT * FROM job WHERE id >= ? AND id < ? ORDER BY id"
    return list(map(job_line, db.execute(query, [numbers.start, numbers.stop])))


def show_request(db: sqlite3.Connection, name: str) -> Document:
    request = history.find(db, REQUEST, name)
    spec = read_plan(request["plan"]).spec
    tasks: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for task, state, nodes in db.execute(_NODES, [request["id"]]):
        tasks[task.removeprefix(f"{name}/")] |= {STATES[state].label: nodes} if nodes else {}
    elements = db.execute("SELECT * FROM element WHERE request = ? ORDER BY id", [request["id"]])
    rules = db.execute("SELECT * FROM rucio_rule WHERE request = ? ORDER BY created, name", [name])
    return request_line(request) | {
        "site_whitelist": list(spec.site_whitelist),
        "site_blacklist": list(spec.site_blacklist),
        "resubmits": spec.resubmits,
        "tasks": [
            {"name": task, "nodes": sum(states.values()), "states": states}
            for task, states in tasks.items()
        ],
        "elements": [
            {"id": row["name"], "state": STATES[row["state"]].label}
            | _columns(row, "jobs", "site", "reason")
            for row in elements
        ],
        "rules": [_rule(db, row) for row in rules.fetchall()],
        "transitions": [row._asdict() for row in history.transitions(db, "request", name)],
    }


def show_job(db: sqlite3.Connection, id_: str) -> Document:
    """By its id or number. The name of a removed job means the job that has it now, if any."""
    job = history.find(db, JOB, id_)
    job = (job["removed"] and db.execute(_SUCCESSOR, [id_]).fetchone()) or job
    (text,) = db.execute("SELECT profile FROM task WHERE id = ?", [job["task"]]).fetchone()
    profile = read_profile(text)
    paths = {number: file.path for number, file in enumerate(profile.inputs, start=1)}
    return job_line(job) | {
        "inputs": [
            _file(job, "in", row) | {"path": paths.get(row["number"]), "tape": bool(row["tape"])}
            for row in db.execute("SELECT * FROM input_file WHERE job = ? ORDER BY id", [job["id"]])
        ],
        "outputs": [
            _file(job, "out", row)
            for row in db.execute(
                "SELECT * FROM output_file WHERE job = ? ORDER BY id", [job["id"]]
            )
        ],
        "commands": profile.commands,
        "log": [
            {
                "time": row["at"] / SECOND,
                "status": STATES[row["status"]].label,
                "minor_status": row["minor"],
                "application_status": row["application"],
                **_columns(row, "source", "attempt", "ignored"),
            }
            for row in db.execute(_LOG, [job["id"]])
        ],
        "transitions": [row._asdict() for row in history.transitions(db, "job", job["name"])],
    }


def _rule(db: sqlite3.Connection, rule: sqlite3.Row) -> Document:
    query = "SELECT DISTINCT site FROM rucio_lock WHERE rule = ? ORDER BY site"
    return _columns(rule, "name", "dataset") | {
        "sites": [site for (site,) in db.execute(query, [rule["name"]])],
        "created": rule["created"] / SECOND,
        "released": None if rule["released"] is None else rule["released"] / SECOND,
    }


def _file(job: sqlite3.Row, side: str, file: sqlite3.Row) -> Document:
    id_ = f"{job['name']}/{side}{file['number']}"
    return {"id": id_, "state": STATES[file["state"]].label, "reason": file["reason"]}


def _columns(row: sqlite3.Row, *names: str) -> Document:
    return {name: row[name] for name in names}


def _in(states: Sequence[State]) -> str:
    return f"state IN {among(states)}" if states else "TRUE"
