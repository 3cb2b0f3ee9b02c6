"""Parents and their children: none goes missing, and none outlives a parent that has finished."""

import json

from gridfleet.analysis.invariants.context import CheckContext, Finding, Findings
from gridfleet.common.phases import Phase
from gridfleet.common.states import (
    ELEMENT,
    INPUT_FILE,
    JOB,
    NODE,
    OUTPUT_FILE,
    REQUEST,
    TRANSFER,
    Category,
    Element,
    InputFile,
    Node,
    OutputFile,
    Request,
    StateMachine,
    Transfer,
    among,
)
from gridfleet.common.store.connection import ONCE

_STOPPED = (Request.ABORTED, Request.FORCE_COMPLETE, Request.FAILED, Request.REJECTED)
_OVER = (Request.COMPLETED, Request.ABORTED_COMPLETED)
_FULLY_SPLIT = (
    *(Request.RUNNING_CLOSED, Request.COMPLETED, Request.CLOSED_OUT),
    *(Request.ANNOUNCED, Request.NORMAL_ARCHIVED),
)
_AT_WORK = NODE.of(Category.ACTIVE, Category.FINISHING)
_IN_CONDOR = JOB.of(Category.PENDING, Category.ACTIVE)


def _outlives(machine: StateMachine, time: str) -> str:
    """Row `x` is live, or last moved after that time. A row that was set aside cannot be ended."""
    return f"x.error IS NULL AND (x.state IN {among(machine.live)} OR x.since > {time})"


# An abort reaches the nodes through two daemons, so those that exist may run on for a while.
_NEW_PAYLOAD = f"""
    SELECT stop.subject, e.id, n.id, stop.target AS state, stop.time FROM event stop
    CROSS JOIN element e ON e.request = stop.subject AND e.attempt = stop.attempt
    CROSS JOIN node n ON n.element = e.id CROSS JOIN task ON task.id = n.task
    WHERE stop.target IN {among(_STOPPED)} AND n.created > stop.time AND task.kind != 'auxiliary'
"""
_ELEMENTS = f"""
    SELECT over.subject, x.id, over.target AS state, over.time FROM event over
    CROSS JOIN element x ON x.request = over.subject AND x.attempt = over.attempt
    WHERE over.target IN {among(_OVER)} AND {_outlives(ELEMENT, "over.time")}
      AND x.state NOT IN ({Element.CANCEL_REQUESTED}, {Element.CANCELED})
"""
_NODES = f"""
    SELECT e.id, x.id, e.state, e.since AS time
    FROM element e CROSS JOIN node x ON x.element = e.id
    WHERE e.state IN {among(ELEMENT.settled)} AND {_outlives(NODE, "e.since")}
"""
# The job of a node's attempt is named after both.
_ATTEMPTS = f"""
    WITH ended AS (
        SELECT subject AS node, attempt, time FROM event
        WHERE source IN {among(_AT_WORK)} AND target NOT IN {among(_AT_WORK)} {ONCE}
    ), attempts AS (
        SELECT job.id AS job, ended.* FROM job CROSS JOIN node n ON n.id = job.node
        JOIN ended ON ended.node = n.id AND job.name = n.name || '.' || ended.attempt
    )
    SELECT a.node, x.id, a.attempt, a.time FROM attempts a CROSS JOIN
"""
_JOBS = f"{_ATTEMPTS} job x ON x.id = a.job WHERE {_outlives(JOB, 'a.time')}"
_TRANSFERS = f"{_ATTEMPTS} transfer x ON x.job = a.job WHERE {_outlives(TRANSFER, 'a.time')}"
_FILES = f"""
    SELECT job.id, x.id, job.state, x.state AS file_state
    FROM {{}} x CROSS JOIN job ON job.id = x.job
    WHERE x.state IN {{}} AND x.error IS NULL AND job.state IN {among(JOB.settled)}
"""
_INPUTS = _FILES.format(
    "input_file",
    among((InputFile.REQUESTED, InputFile.STAGING, InputFile.UNKNOWN, InputFile.IMPORTING)),
)
_OUTPUTS = _FILES.format("output_file", among((OutputFile.FOUND, OutputFile.EXPORTING)))
_RUNS = f"""
    SELECT job.id, r.attempt FROM condor_run r CROSS JOIN job ON job.id = r.job
    WHERE r.phase < {Phase.ENDED}
      AND (job.state NOT IN {among(_IN_CONDOR)} OR job.attempt != r.attempt)
      AND NOT EXISTS (SELECT 1 FROM withdrawal WHERE job = r.job AND attempt = r.attempt)
"""
_COPIES = f"""
    SELECT t.id, f.attempt FROM fts_file f CROSS JOIN transfer t ON t.id = f.transfer
    WHERE f.phase < {Phase.ENDED} AND (t.state != {Transfer.ACQUIRED} OR t.attempt != f.attempt)
      AND NOT EXISTS (SELECT 1 FROM dropbox_input WHERE id = f.id AND reported)
"""

_ARRIVED = "SELECT kind, name, sum(made), max(due) IS NULL FROM stream GROUP BY kind, name"
_STORED = """
    SELECT 'request', name, 1 FROM request
    UNION ALL SELECT 'task', name, (SELECT count(*) FROM node WHERE task = task.id)
              FROM task WHERE kind = 'crab'
    UNION ALL SELECT 'job', task.name, count(*) FROM job CROSS JOIN task ON task.id = job.task
              WHERE job.node IS NULL GROUP BY job.task
    UNION ALL SELECT 'transfer', task.name, count(*)
              FROM transfer t CROSS JOIN task ON task.id = t.task
              WHERE t.job IS NULL GROUP BY t.task
"""
_SPLIT = f"""
    SELECT r.id, r.plan, (
        SELECT json_group_array(block) FROM element WHERE request = r.id AND attempt = r.attempt
    ), (
        SELECT total(json_extract(slice.value, '$[0]')) FROM element e, json_each(e.slices) slice
        WHERE e.request = r.id AND e.attempt = r.attempt AND r.dataset IS NULL
    ) FROM request r WHERE r.state IN {among(_FULLY_SPLIT)}
"""
_NODES_MADE = f"""
    SELECT id, jobs, (
        SELECT count(*) FROM node n CROSS JOIN task ON task.id = n.task
        WHERE n.element = e.id AND task.kind = 'production' AND task.step = e.step) AS nodes
    FROM element e WHERE state IN ({Element.RUNNING}, {Element.DONE}) AND nodes != jobs
"""
_WITHOUT_JOB = f"""
    SELECT id, state FROM node n
    WHERE state IN {among(_AT_WORK)}
      AND NOT EXISTS (SELECT 1 FROM job WHERE id = n.job AND node = n.id)
"""
_TRANSFERS_MADE = f"""
    WITH kinds AS (
        SELECT id, json_extract(profile, '$.outputs') AS outputs FROM task
        WHERE profile != '' {ONCE})
    SELECT n.id, outputs, (SELECT count(*) FROM transfer WHERE job = n.job) AS transfers
    FROM kinds CROSS JOIN node n ON n.task = kinds.id
    WHERE n.state IN ({Node.TRANSFERRING}, {Node.DONE}) AND n.job IS NOT NULL
      AND transfers != outputs
"""
_NOT_HANDED_OVER = f"""
    SELECT id FROM transfer t WHERE state = {Transfer.ACQUIRED} AND error IS NULL
      AND NOT EXISTS (SELECT 1 FROM dropbox_output WHERE transfer = t.id AND attempt = t.attempt)
      AND NOT EXISTS (SELECT 1 FROM dropbox_input
                      WHERE file = t.file AND transfer = t.id AND NOT reported)
"""
_NOT_OFFERED = f"""
    SELECT t.id FROM transfer t CROSS JOIN task ON task.id = t.task
    WHERE t.state = {Transfer.DONE} AND task.publish AND t.id NOT IN (SELECT id FROM publication)
      AND (t.job IS NULL OR EXISTS (
          SELECT 1 FROM job CROSS JOIN node n ON n.id = job.node
          WHERE job.id = t.job AND n.job = t.job AND n.state = {Node.DONE}))
"""


def finished_parent(context: CheckContext) -> Findings:
    find = context.find
    message = "the node was made to run payload after its request became {state} at {time}"
    yield from find(message, _NEW_PAYLOAD, REQUEST, ELEMENT, NODE)
    message = "the element lived on after its request became {state} at {time}"
    yield from find(message, _ELEMENTS, REQUEST, ELEMENT)
    message = "the node lived on after its element became {state} at {time}"
    yield from find(message, _NODES, ELEMENT, NODE)
    after = "lived on after attempt {attempt} of its node ended at {time}"
    yield from find(f"the job {after}", _JOBS, NODE, JOB)
    yield from find(f"the transfer {after}", _TRANSFERS, NODE, TRANSFER)
    message = "the file is {file_state}, though its job is {state}"
    yield from find(message, _INPUTS, JOB, INPUT_FILE)
    yield from find(message, _OUTPUTS, JOB, OUTPUT_FILE)
    message = "Condor still has its ended run {attempt}, and no withdrawal is pending"
    yield from find(message, _RUNS, JOB)
    message = "FTS still has its ended attempt {attempt}, and the fleet has lost track of it"
    yield from find(message, _COPIES, TRANSFER)


def no_work_vanishes(context: CheckContext) -> Findings:
    find = context.find
    yield from _arrivals(context)
    yield from _splitting(context)
    yield from find("it stands for {jobs:job}, but has {nodes:node}", _NODES_MADE, ELEMENT)
    yield from find("it is {state}, but has no job", _WITHOUT_JOB, NODE)
    message = "its job has {outputs:output}, but {transfers:transfer}"
    yield from find(message, _TRANSFERS_MADE, NODE)
    yield from find("it is ACQUIRED, but is in neither dropbox", _NOT_HANDED_OVER, TRANSFER)
    yield from find("its file was accepted, but has no publication", _NOT_OFFERED, TRANSFER)


def _arrivals(context: CheckContext) -> Findings:
    scenario = context.scenario
    arrived = {(kind, name): (made, over) for kind, name, made, over in context.tuples(_ARRIVED)}
    stored = {(kind, name): count for kind, name, count in context.tuples(_STORED)}
    declared = (
        *(("request", spec, 1) for spec in scenario.requests),
        *(("task", spec, spec.jobs) for spec in scenario.tasks),
        *(("job", spec, 0) for spec in scenario.jobs),
        *(("transfer", spec, 0) for spec in scenario.transfers),
    )
    for kind, spec, each in declared:
        made, over = arrived.get((kind, spec.name), (0, True))
        if over and spec.rate is None:
            made = 1 if spec.count is None else spec.count
        if kind in ("job", "transfer"):
            due, found = made, stored.get((kind, spec.name), 0)
        else:
            names = map(spec.id_of, range(1, made + 1))
            due, found = made * each, sum(stored.get((kind, name), 0) for name in names)
        if found < due:
            what = "node" if kind == "task" else kind
            yield Finding(f"{kind} {spec.name!r} has {found} of its {due} {what}s")


def _splitting(context: CheckContext) -> Findings:
    for id_, text, listed, events in context.tuples(_SPLIT):
        plan, blocks, about = json.loads(text), json.loads(listed), ((REQUEST, id_),)
        dataset, wanted = plan["dataset"], plan["spec"]["events"]
        if plan["spec"]["resubmits"]:
            continue
        if dataset:
            count = -(-dataset["files"] // dataset["files_per_block"])
            if blocks != [-1] and sorted(blocks) != list(range(count)):
                yield Finding(f"its elements do not read each of its {count} blocks once", about)
        elif events < (wanted or 0):
            yield Finding(f"its elements make {events:.0f} of its {wanted} events", about)
