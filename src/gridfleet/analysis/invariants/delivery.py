"""What the fleet claims of files, against what Condor, FTS, DBS and Rucio really did.

Work that a scenario starts in a later state is exempt: its row has `since = created`.
"""

import json

from gridfleet.analysis.invariants.context import (
    CheckContext,
    Finding,
    Findings,
    PermanentFaults,
    fraction_of,
    input_of,
    placed_files,
)
from gridfleet.common.formatting import percent
from gridfleet.common.phases import Phase
from gridfleet.common.states import (
    JOB,
    NODE,
    PUBLICATION,
    REQUEST,
    TRANSFER,
    Job,
    Node,
    Publication,
    Report,
    Request,
    Transfer,
    among,
)
from gridfleet.common.store.connection import ONCE

_NOT_COPIED = f"""
    SELECT id, destination FROM transfer
    WHERE state = {Transfer.DONE} AND since > created AND id NOT IN (
        SELECT t.id FROM fts_file f CROSS JOIN transfer t ON t.id = f.transfer
        WHERE f.phase >= {Phase.ENDED} AND (f.failure IS NULL OR f.stray) AND f.ends <= t.since
          AND f.file = t.file AND f.destination = t.destination)
"""
_NOT_RUN = f"""
    SELECT id, attempt FROM job
    WHERE state = {Job.DONE} AND since > created AND NOT EXISTS (
        SELECT 1 FROM condor_run r
        WHERE r.job = job.id AND r.attempt = job.attempt AND r.phase = {Phase.ENDED}
          AND r.cut IS NULL AND r.exit_code = 0 AND r.ends <= job.since
    ) AND NOT EXISTS (
        SELECT 1 FROM external_report r
        WHERE r.job = job.id AND r.attempt = job.attempt AND r.status = {Report.DONE})
"""
_BAD_JOB = f"""
    SELECT n.id, job.id, job.state FROM node n CROSS JOIN job ON job.id = n.job
    WHERE n.state = {Node.DONE} AND job.state != {Job.DONE}
"""
_BAD_TRANSFER = f"""
    SELECT n.id, t.id, t.state FROM node n CROSS JOIN transfer t ON t.job = n.job
    WHERE n.state = {Node.DONE} AND t.state != {Transfer.DONE}
"""

# A refusal, unlike a failure on the way, will be the answer to every later attempt as well.
_REFUSED_AGAIN = f"""
    WITH refused AS (
        SELECT file, transfer, queued FROM fts_file
        WHERE phase >= {Phase.ENDED} AND failure = doom
          AND instr(failure, 'overwriting is off') {ONCE}
    ), landed AS (
        SELECT file, min(ends) AS time FROM fts_file
        WHERE phase >= {Phase.ENDED} AND (failure IS NULL OR stray)
          AND file IN (SELECT file FROM refused)
        GROUP BY file {ONCE})
    SELECT max(transfer) AS last, time, count(*) AS times FROM refused JOIN landed USING (file)
    WHERE queued >= time GROUP BY file HAVING times > 1 ORDER BY last
"""

_IN_DBS_TWICE = """
    SELECT min(transfer), max(transfer), count(*) AS times FROM (
        SELECT file, transfer FROM dbs_file
        UNION SELECT t.file, t.id FROM publication p CROSS JOIN transfer t ON t.id = p.id)
    GROUP BY file HAVING times > 1
"""
_NOT_ACCEPTED = f"""
    SELECT d.transfer, job.node, d.block FROM dbs_file d
    LEFT JOIN transfer t ON t.id = d.transfer LEFT JOIN task ON task.id = t.task
    LEFT JOIN job ON job.id = t.job LEFT JOIN node n ON n.id = job.node
    WHERE (t.state = {Transfer.DONE} AND t.file = d.file AND task.publish
           AND (t.job IS NULL OR (n.state = {Node.DONE} AND n.job = t.job))) IS NOT TRUE
"""
_NOT_IN_DBS = f"""
    SELECT p.id FROM publication p CROSS JOIN transfer t ON t.id = p.id
    WHERE p.state = {Publication.PUBLISHED} AND t.file NOT IN (SELECT file FROM dbs_file)
"""
_UNRECORDED = f"""
    SELECT p.id, p.state, d.at AS time FROM dbs_file d CROSS JOIN publication p ON p.id = d.transfer
    WHERE p.state = {Publication.FAILED}
       OR (:final AND p.state IN {among(PUBLICATION.live)} AND p.error IS NULL)
"""

# An operator may release a request with any share of its input.
_STAGED = f"""
    SELECT r.id, r.name, r.plan, e.time FROM event e CROSS JOIN request r ON r.id = e.subject
    WHERE e.target = {Request.STAGED} AND e.source IS NOT NULL AND r.dataset IS NOT NULL
      AND e.actor NOT IN (SELECT id FROM actor WHERE name IN ('person', 'operator'))
"""


def done_means_there(context: CheckContext) -> Findings:
    message = "it is DONE, but FTS had not copied its file to {destination}"
    yield from context.find(message, _NOT_COPIED, TRANSFER)
    message = "it is DONE, but its run {attempt} had not ended well in Condor"
    yield from context.find(message, _NOT_RUN, JOB)
    yield from context.find("the node is DONE, but its job is {state}", _BAD_JOB, NODE, JOB)
    message = "the node is DONE, but its transfer is {state}"
    yield from context.find(message, _BAD_TRANSFER, NODE, TRANSFER)


def no_futile_loop(context: CheckContext) -> Findings:
    message = "its file landed at {time}, and it was then refused {times:time} because it is there"
    yield from context.find(message, _REFUSED_AGAIN, TRANSFER)


def published_once(context: CheckContext) -> Findings:
    message = "one destination file is published, or is to be, from {times} transfers"
    yield from context.find(message, _IN_DBS_TWICE, TRANSFER, TRANSFER)
    message = "DBS has its file in block {block}, but it is no accepted output to publish"
    yield from context.find(message, _NOT_ACCEPTED, TRANSFER, NODE)
    yield from context.find("it is PUBLISHED, but DBS lacks its file", _NOT_IN_DBS, PUBLICATION)
    final = context.at_rest and not PermanentFaults(context).gone("dbs_publisher", "dbs")
    message = "DBS has had its file since {time}, but it is left {state}"
    yield from context.find(message, _UNRECORDED, PUBLICATION, final=final)


def staged_fraction(context: CheckContext) -> Findings:
    for id_, name, text, time in context.tuples(_STAGED):
        plan = json.loads(text)
        if (dataset := input_of(plan)) and (files := dataset["files"]):
            placed, fraction = placed_files(context, name, time), fraction_of(context, plan)
            if placed / files < fraction:
                yield Finding(
                    f"it was staged with {placed} of {files} input files in place, "
                    f"and its campaign needs {percent(fraction)}",
                    ((REQUEST, id_),),
                )
