-- Transfers and jobs, for users to query. Times are in seconds, as in `history`. Work that starts in
-- its final state has no time for that.

CREATE VIEW transfers (id, file, job, task, request, user, source, destination, bytes, attempts,
                       created, ended, state, outcome, reason) AS
SELECT t.name,
       coalesce(node.name || substr(t.name, length(job.name) + 1), t.name),
       job.name, task.name, request.name, task.user, t.source, t.destination, t.size, t.attempt,
       t.created / 1000.0,
       iif(t.state IN ({Transfer.DONE}, {Transfer.FAILED}, {Transfer.KILLED})
           AND actor.name != 'arrivals', t.since / 1000.0, NULL),
       state.name,
       CASE t.state WHEN {Transfer.DONE} THEN 'arrived' WHEN {Transfer.FAILED} THEN 'failed'
                    WHEN {Transfer.KILLED} THEN 'killed' ELSE 'unfinished' END,
       coalesce(t.error, t.reason)
FROM transfer t
CROSS JOIN task ON task.id = t.task
CROSS JOIN state ON state.id = t.state
CROSS JOIN actor ON actor.id = t.actor
LEFT JOIN request ON request.id = task.request
LEFT JOIN job ON job.id = t.job
LEFT JOIN resubmitted_node r ON r.node = job.node
LEFT JOIN node ON node.id = coalesce(r.original, job.node);

CREATE VIEW jobs (id, node, task, request, user, site, queue, attempts,
                  created, started, ended, state, outcome, exit_code, reason) AS
SELECT j.name, node.name, task.name, request.name, task.user, j.site, j.queue, j.attempt,
       j.created / 1000.0,
       (SELECT min(started) FROM condor_run WHERE job = j.id) / 1000.0,
       iif(j.state IN ({Job.DONE}, {Job.ERROR}, {Job.HELD}, {Job.KILLED})
           AND actor.name != 'arrivals', j.since / 1000.0, NULL),
       state.name,
       CASE WHEN j.state = {Job.DONE} THEN 'done'
            WHEN j.state IN ({Job.ERROR}, {Job.HELD}) THEN 'failed'
            WHEN j.state = {Job.KILLED} THEN 'killed' ELSE 'unfinished' END,
       j.exit_code, coalesce(j.error, j.reason)
FROM job j
CROSS JOIN task ON task.id = j.task
CROSS JOIN state ON state.id = j.state
CROSS JOIN actor ON actor.id = j.actor
LEFT JOIN request ON request.id = task.request
LEFT JOIN node ON node.id = j.node;
