"""Operations on CRS jobs and their files."""

import json
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from sqlite3 import Row
from typing import NamedTuple

from gridfleet.common.distributions import Distribution
from gridfleet.common.errors import BadInput
from gridfleet.common.rng import child_key, key_of
from gridfleet.common.states import JOB, InputFile, Job, Node, OutputFile, Report, State
from gridfleet.common.store.transaction import IDS, Columns, Transaction, change, ids
from gridfleet.core import tasks
from gridfleet.core.tasks import Task
from gridfleet.services.condor import JobSubmission
from gridfleet.services.job_run import FILE_OPEN_ERROR, Ad, Payload, Reads
from gridfleet.services.status_log import RESCHEDULED, LogEntry
from gridfleet.settings.faults import FaultKind, TargetEntity
from gridfleet.settings.shared import SharedSettings
from gridfleet.settings.traces import TracedJob
from gridfleet.settings.work import Input, StorageType

IN_A_SLOT = (Job.IMPORTING, Job.RUNNING, Job.EXPORTING)
IN_CONDOR = (Job.SUBMITTED, *IN_A_SLOT)
KILLABLE = (*JOB.live, Job.HELD)
RESETTABLE = (Job.HELD, Job.ERROR, Job.KILLED)

BY_ID = f"SELECT * FROM job WHERE id IN {IDS} AND error IS NULL ORDER BY id"
"""Those of some jobs that have not been set aside."""

STAGE_REQUESTS = f"""
    SELECT f.id, f.attempt, f.key, f.size, job.key AS job_key
    FROM input_file f CROSS JOIN job ON job.id = f.job
    WHERE f.state = {InputFile.REQUESTED} AND f.due <= :now
    ORDER BY f.due, f.id
"""
"""The files that are meant for HPSS and may not have reached it, as HPSS takes them."""

_FILE_READ_ERROR = 8021
_MILLISECOND = Distribution.model_validate("1ms")
_UNDER_WAY = (InputFile.REQUESTED, InputFile.STAGING, InputFile.UNKNOWN, InputFile.IMPORTING)
_ON_SITE_STORAGE = (StorageType.DCACHE, StorageType.NFS)

_REPORTS = {
    Job.QUEUED: (Report.RECEIVED, "Job accepted"),
    Job.STAGING: (Report.RECEIVED, "Job accepted"),
    Job.SUBMITTED: (Report.WAITING, "Submitted to Condor"),
    Job.IMPORTING: (Report.RUNNING, "Input Data Resolution"),
    Job.RUNNING: (Report.RUNNING, "Application"),
    Job.EXPORTING: (Report.COMPLETING, "Uploading Output Sandbox"),
    Job.RETRY: (Report.RESCHEDULED, "JobWrapper execution"),
    Job.HELD: (Report.FAILED, "held by Condor"),
    Job.DONE: (Report.DONE, "Execution Complete"),
    Job.ERROR: (Report.FAILED, "Application Finished With Errors"),
    Job.KILLED: (Report.KILLED, "killed by a person"),
}
_WAKE_NODES = f"""
    UPDATE node SET due = min(due, :now)
    WHERE +state = {Node.RUNNING} AND id IN (SELECT node FROM job WHERE id IN {IDS})
"""
_TRACED = f"SELECT job, {', '.join(TracedJob._fields)} FROM trace_job WHERE job IN {IDS}"
_STAGED = f"SELECT job, id, attempt FROM input_file WHERE job IN {IDS} AND tape ORDER BY job, id"


class NewJob(NamedTuple):
    name: str
    key: int
    task: Task
    pool: int
    node: Row | None = None
    avoid: str | None = None
    trace_row: tuple[str, int] | None = None
    """Its entry's name, and its number in that entry's trace."""


async def create(
    tx: Transaction, new_jobs: Sequence[NewJob], state: Job = Job.CREATED, **columns: object
) -> list[int]:
    """Make jobs, with their files as they stand in that state."""
    rows = [
        {
            "name": new.name,
            "key": new.key,
            "task": new.task.id,
            "node": new.node and new.node["id"],
            "pool": new.pool,
            "queue": new.task.profile.queue,
            "priority": new.task.priority,
            "events": new.node["events"] if new.node else 1,
            "avoid": new.avoid,
            **columns,
        }
        for new in new_jobs
    ]
    jobs = await tx.create(state, rows)
    traced = [
        (job, *new.trace_row) for job, new in zip(jobs, new_jobs, strict=True) if new.trace_row
    ]
    if traced:
        await tx.execute_many("UPDATE trace_job SET job = ? WHERE entry = ? AND number = ?", traced)
    if state is Job.DONE:
        removable = [j for j, d in zip(jobs, new_jobs, strict=True) if d.task.profile.auto_remove]
        await tx.set_due(JOB, removable, tx.now)
    inputs: dict[InputFile, list[Columns]] = {}
    outputs = []
    for job, new in zip(jobs, new_jobs, strict=True):
        for number, (key, size, tape) in enumerate(_inputs(new), start=1):
            file = {"job": job, "number": number, "key": key, "size": size, "tape": tape}
            inputs.setdefault(_input_state(state, tape), []).append(file)
        outputs += [{"job": job, "number": n + 1} for n in range(new.task.profile.outputs)]
    for input_state, files in inputs.items():
        await tx.create(input_state, files)
    output_states = {Job.EXPORTING: OutputFile.EXPORTING, Job.DONE: OutputFile.DONE}
    await tx.create(output_states.get(state, OutputFile.NULL), outputs)
    return jobs


def _inputs(new: NewJob) -> list[tuple[int, int, bool]]:
    """The key and size of each input, and whether it is on tape."""
    profile, node = new.task.profile, new.node
    owner = node["key"] if node else new.key
    if node and node["files"]:
        numbers = range(node["first_file"], node["first_file"] + node["files"])
        if dataset := profile.dataset:
            return [(dataset.file_key(n), dataset.file_size, dataset.tape) for n in numbers]
        return [(child_key(owner, n), 0, False) for n in numbers]
    return [
        (key_of(f.path) if f.path else child_key(owner, n), f.size, f.type is StorageType.HPSS)
        for n, f in enumerate(profile.inputs)
    ]


def _input_state(job: Job, tape: bool) -> InputFile:
    if job in (Job.STAGING, Job.SUBMITTED) and tape:
        return InputFile.REQUESTED if job is Job.STAGING else InputFile.READY
    if job is Job.IMPORTING:
        return InputFile.IMPORTING
    return InputFile.DONE if job in (Job.RUNNING, Job.EXPORTING, Job.DONE) else InputFile.NULL


async def end(
    tx: Transaction, sources: tuple[State, ...], target: Job, changes: Sequence[Columns]
) -> None:
    """End these jobs' runs. Their unfinished files fail, and their nodes become due."""
    if not await tx.move_each(sources, target, changes):
        return
    jobs = [each["id"] for each in changes]
    if target is not Job.DONE:
        why = f"its job went to {target.label}"
        await tx.move(_UNDER_WAY, InputFile.ERROR, jobs, by="job", reason=why)
        await tx.move(OutputFile.EXPORTING, OutputFile.ERROR, jobs, by="job", reason=why)
    if target is not Job.RETRY:
        await tx.execute(_WAKE_NODES, ids=jobs)


async def abandon(
    tx: Transaction, target: Job, jobs: Sequence[tuple[Row, str]], exit_code: int | None = None
) -> None:
    """End jobs from outside their wrapper, each for its reason. submitd then withdraws the runs."""
    sources = tuple(state for state in KILLABLE if target in JOB.targets(state))
    jobs = [(job, reason) for job, reason in jobs if job["state"] in sources]
    changes = [change(job, reason=reason, exit_code=exit_code) for job, reason in jobs]
    await end(tx, sources, target, changes)
    status = Report.KILLED if target is Job.KILLED else Report.FAILED
    await tx.execute_many(
        "INSERT OR IGNORE INTO withdrawal VALUES (?, ?, ?, ?, ?)",
        [
            (job["id"], job["attempt"], tx.now, status, reason)
            for job, reason in jobs
            if job["state"] not in (Job.CREATED, Job.HELD)
        ],
    )


async def rewind_files(tx: Transaction, jobs: list[int]) -> None:
    """A new run starts with its files as they were at first."""
    inputs = (InputFile.READY, InputFile.MISS, InputFile.DONE, InputFile.ERROR)
    outputs = (OutputFile.DONE, OutputFile.NOT_FOUND, OutputFile.ERROR)
    await tx.move(inputs, InputFile.NULL, jobs, by="job", next_attempt=True, losses=0)
    await tx.move(outputs, OutputFile.NULL, jobs, by="job", next_attempt=True)


async def submissions(
    tx: Transaction, scenario: SharedSettings, jobs: list[Row]
) -> list[JobSubmission]:
    """Jobs as Condor takes them."""
    task_of = await tasks.of(tx, jobs)
    staged = {
        job: json.dumps([(file["id"], file["attempt"]) for file in files])
        for job, files in groupby(await tx.rows(_STAGED, ids=ids(jobs)), itemgetter("job"))
    }
    forced = await _forced_exit_codes(tx, scenario, jobs, task_of)
    reads = await reads_of(tx, jobs, task_of) if scenario.storage_outages else {}
    bare = [job["id"] for job in jobs if job["node"] is None]
    rows = await tx.rows(_TRACED, ids=bare) if bare else []
    traced = {job: TracedJob(*row) for job, *row in rows}
    ads: dict[tuple[object, ...], str] = {}
    result = []
    for job in jobs:
        kind: tuple[object, ...] = job["task"], job["pool"], job["avoid"]
        kind += (forced.get(job["id"]), reads.get(job["id"]))
        events = job["events"]
        if row := traced.get(job["id"]):
            kind += (row.cores, row.exit_code, row.runtime is None)
            events = events if row.runtime is None else row.runtime
        if kind not in ads:
            task = task_of[job["task"]]
            sites = await tasks.sites_of(tx, job["pool"])
            payload = traced_payload(task.profile.payload, row) if row else task.profile.payload
            if code := forced.get(job["id"]):
                payload = bound_to_fail(payload, code)
            ads[kind] = Ad(
                payload=payload,
                sites=scenario.sites_for(sites, job["avoid"], tx.now),
                priority=task.priority,
                has_output=task.profile.outputs > 0,
                reads=reads.get(job["id"]),
            ).model_dump_json()
        identity = job["id"], job["attempt"], ads[kind], job["key"]
        result.append(JobSubmission(*identity, events, staged.get(job["id"])))
    return result


def traced_payload(payload: Payload, row: TracedJob) -> Payload:
    """Its runtime is per millisecond of the row's, so that jobs of any length share a cluster."""
    payload = payload.replace(cores=row.cores)
    if row.runtime is not None:
        payload = payload.replace(runtime=_MILLISECOND, sampled=False)
    if row.exit_code:
        return bound_to_fail(payload, row.exit_code)
    return payload if row.exit_code is None else payload.replace(failure_rate=0.0)


def bound_to_fail(payload: Payload, exit_code: int) -> Payload:
    return payload.replace(failure_rate=1.0, exit_codes={exit_code: 1.0})


def poisoned_exit_code(scenario: SharedSettings, name: str, identity: int, now: int) -> int | None:
    """Of a job that is handed to Condor now, if a fault has poisoned it."""
    fault = scenario.poison(TargetEntity.JOB, name, identity, now)
    return int(fault.error or _FILE_READ_ERROR) if fault else None


def reads_site_storage(inputs: Sequence[Input]) -> bool:
    return any(file.type in _ON_SITE_STORAGE for file in inputs)


async def reads_of(tx: Transaction, jobs: list[Row], task_of: dict[int, Task]) -> dict[int, Reads]:
    """Where the jobs that read from a site's storage find their input. HPSS is not a site."""
    query = f"SELECT id, first_file, files FROM node WHERE id IN {IDS} AND files"
    files = {
        node: range(first, first + count)
        for node, first, count in await tx.rows(query, ids=ids(jobs, "node"))
    }
    reads = {}
    for job in jobs:
        task = task_of[job["task"]]
        if job["node"] not in files:
            if reads_site_storage(task.profile.inputs):
                reads[job["id"]] = Reads()
        elif (dataset := task.profile.dataset) is None:  # it reads an earlier task's output
            reads[job["id"]] = Reads(site=task.destination)
        elif not dataset.tape:
            blocks = sorted({number // dataset.files_per_block for number in files[job["node"]]})
            reads[job["id"]] = Reads(dataset=dataset.name, blocks=tuple(blocks))
    return reads


async def _forced_exit_codes(
    tx: Transaction, scenario: SharedSettings, jobs: list[Row], task_of: dict[int, Task]
) -> dict[int, int]:
    """The exit codes of the jobs that are bound to fail: poisoned, or reading a lost file."""
    codes = {}
    for job in jobs if scenario.faults_of(FaultKind.POISON) else ():
        identity = key_of(job["name"].rpartition(".")[0]) if job["node"] else job["key"]
        if code := poisoned_exit_code(scenario, job["name"], identity, tx.now):
            codes[job["id"]] = code
    lost = [
        dataset.file_key(number)
        for dataset in {task.profile.dataset for task in task_of.values()}
        if dataset
        for number in scenario.lost_files(dataset.name, dataset.files, tx.now)
    ]
    if lost:
        query = f"""SELECT job FROM input_file
                    WHERE job IN {IDS} AND key IN (SELECT value FROM json_each(:lost))"""
        readers = await tx.rows(query, ids=ids(jobs), lost=lost)
        codes |= dict.fromkeys(ids(readers, "job"), FILE_OPEN_ERROR)
    return codes


def first_report(job: Row, state: Job) -> LogEntry:
    """The report of a job that submitd has queued or submitted, or that starts in a later state."""
    status, minor = _REPORTS[state]
    received = status is Report.RECEIVED
    if received and job["attempt"] > 1:
        minor = RESCHEDULED
    step, application = (0, "Unknown") if received else (1, None)
    return LogEntry(
        job["id"], job["attempt"], job["since"], step, status, minor, application, "submitd"
    )


async def find(tx: Transaction, name: str) -> Row:
    """A job by its id, or by its number."""
    number = int(name) if name.isdecimal() and len(name) < 18 else 0
    query = "SELECT * FROM job WHERE name = :name OR id = :number ORDER BY name = :name DESC"
    for job in await tx.rows(query, name=name, number=number):
        return job
    raise BadInput(f"no job {name!r}; `gridfleet job list` shows them")


def _require(job: Row, verb: str, states: tuple[State, ...]) -> None:
    if job["error"]:
        raise BadInput(f"cannot {verb} job {job['name']!r}: it was set aside ({job['error']})")
    if job["state"] not in states:
        raise BadInput(
            f"cannot {verb} job {job['name']!r}: it is {Job(job['state']).label}, "
            f"and must be {' or '.join(state.label for state in states)}"
        )


async def submit(tx: Transaction, job: Row) -> None:
    _require(job, "submit", (Job.CREATED,))
    await tx.move(Job.CREATED, Job.QUEUED, [job["id"]])


async def kill(tx: Transaction, job: Row) -> None:
    _require(job, "kill", KILLABLE)
    await abandon(tx, Job.KILLED, [(job, "killed by a person")])


async def reset(tx: Transaction, job: Row) -> None:
    """Back to CREATED, on a new run, to stay there until it is submitted."""
    _require(job, "reset", RESETTABLE)
    current = f"SELECT job = :job AND state = {Node.RUNNING} FROM node WHERE id = :node"
    if job["node"] and not await tx.value(current, job=job["id"], node=job["node"]):
        raise BadInput(f"cannot reset job {job['name']!r}: its node has moved on without it")
    fresh = change(job, attempt=job["attempt"] + 1, reason="reset", due=None, site=None)
    await tx.move_each(
        RESETTABLE, Job.CREATED, [fresh | {"exit_code": None, "reschedules": 0, "restages": 0}]
    )
    await rewind_files(tx, [job["id"]])
