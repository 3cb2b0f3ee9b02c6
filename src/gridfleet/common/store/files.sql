-- The files that are owed to a destination. They have no table: each is put together from its
-- nodes, jobs and transfers. Users may query `files`, and the other views are its parts.

-- The outputs that each node of a task owes, numbered from 1.
CREATE VIEW task_output (task, number) AS
WITH RECURSIVE output (task, number) AS (
    SELECT id, json_extract(profile, '$.outputs') FROM task WHERE kind IN ('crab', 'production')
    UNION ALL
    SELECT task, number - 1 FROM output WHERE number > 1)
SELECT * FROM output WHERE number > 0;

-- Each node of a Resubmission that runs the input of a failed node, with the first node that had
-- that input. Within a task, a Resubmission has a slice for each failed node, in their order.
CREATE VIEW resubmitted_node (node, original) AS
WITH RECURSIVE
resubmission AS (
    SELECT r.id, o.id AS original, o.attempt AS original_attempt
    FROM request r CROSS JOIN request o ON o.name = json_extract(r.plan, '$.spec.resubmits')),
failed AS (
    SELECT r.id AS resubmission, task.step, n.id AS node,
           row_number() OVER (PARTITION BY r.id, task.step ORDER BY n.id) AS place
    FROM resubmission r
    CROSS JOIN element e ON e.request = r.original AND e.attempt = r.original_attempt
    CROSS JOIN node n ON n.element = e.id AND n.state = {Node.FAILED}
    CROSS JOIN task ON task.id = n.task AND task.kind = 'production'),
rerun AS (
    SELECT e.request AS resubmission, e.step, n.id AS node,
           e.earlier + row_number() OVER (PARTITION BY e.id ORDER BY n.id) AS place
    FROM (
        SELECT e.id, e.request, e.step, sum(e.jobs) OVER (
                   PARTITION BY e.request, e.attempt, e.step ORDER BY e.id) - e.jobs AS earlier
        FROM resubmission r CROSS JOIN element e ON e.request = r.id) e
    CROSS JOIN node n ON n.element = e.id
    CROSS JOIN task ON task.id = n.task AND task.kind = 'production' AND task.step = e.step),
pair (node, original) AS (
    SELECT rerun.node, failed.node FROM rerun JOIN failed USING (resubmission, step, place)),
ancestor (node, original) AS (
    SELECT * FROM pair
    UNION ALL
    SELECT ancestor.node, pair.original FROM ancestor JOIN pair ON pair.node = ancestor.original)
SELECT node, min(original) FROM ancestor GROUP BY node;

-- Each output of a node, over all its attempts and Resubmissions. Its `transfer` is the one that
-- delivered it, or else the last.
CREATE VIEW node_output AS
WITH trace (node, number, made, transfer, attempts, arrived, delivery) AS (
    SELECT n.id, o.number, NULL, NULL, 0, n.state = {Node.DONE}, NULL
    FROM task_output o CROSS JOIN node n ON n.task = o.task
    UNION ALL
    SELECT job.node, CAST(substr(t.name, length(job.name || '/out') + 1) AS INTEGER), job.since,
           t.id, t.attempt, t.state = {Transfer.DONE}, iif(t.state = {Transfer.DONE}, t.id, NULL)
    FROM transfer t CROSS JOIN job ON job.id = t.job
    UNION ALL
    -- An output exists even if PostJob has not injected its transfer.
    SELECT job.node, o.number, job.since, NULL, 0, 0, NULL
    FROM job JOIN task_output o ON o.task = job.task
    WHERE job.state = {Job.DONE} AND NOT EXISTS (SELECT 1 FROM transfer t WHERE t.job = job.id))
SELECT coalesce(r.original, trace.node) AS first_node, number, max(trace.node) AS last_node,
       min(made) AS made, coalesce(min(delivery), max(transfer)) AS transfer,
       sum(attempts) AS attempts, max(arrived) AS arrived
FROM trace LEFT JOIN resubmitted_node r ON r.node = trace.node
GROUP BY 1, 2;

-- Times are in seconds, as in `history`. Work that starts in its final state has no time for that.
-- `site` is known even of a file that has had no transfer, and so has no `source`.
CREATE VIEW files (id, task, request, user, site, source, destination, attempts,
                   made, arrived, ended, outcome, reason) AS
WITH arrivals AS (SELECT id FROM actor WHERE name = 'arrivals'),
file (name, task, site, source, destination, attempts, made, since, state, reason) AS (
    SELECT a.name || '/out' || o.number, a.task,
           iif(o.arrived, t.source, coalesce(job.site, t.source)),
           t.source, t.destination, o.attempts, o.made,
           CASE WHEN NOT o.arrived THEN iif(z.actor IN arrivals, NULL, z.since)
                WHEN t.state = {Transfer.DONE} AND t.actor NOT IN arrivals THEN t.since END,
           iif(o.arrived, {Node.DONE}, z.state),
           -- A node's reason begins with PostJob's exit status, and has a job's failure only as a
           -- code. The job's own reason also has it in words.
           iif(o.arrived, NULL, coalesce(z.error, t.error, CASE
               WHEN z.state = {Node.TRANSFERRING} THEN t.reason
               WHEN z.reason GLOB 'exit ?: exit code *' AND job.state = {Job.ERROR}
                   THEN coalesce(job.reason, substr(z.reason, 9))
               WHEN z.reason GLOB 'exit ?: *' THEN substr(z.reason, 9)
               ELSE z.reason END))
    FROM node_output o
    CROSS JOIN node a ON a.id = o.first_node
    CROSS JOIN node z ON z.id = o.last_node
    LEFT JOIN job ON job.id = z.job
    LEFT JOIN transfer t ON t.id = o.transfer
    UNION ALL
    SELECT name, task, source, source, destination, attempt, created,
           iif(actor IN arrivals, NULL, since), state, coalesce(error, reason)
    FROM transfer WHERE job IS NULL
    UNION ALL
    -- The jobs of an element that has made no node, since it still waits or was cancelled first.
    SELECT e.name || '/' || iif(chained, substr(task.name, length(r.name) + 2) || '/', '')
               || (slice.key + 1) || '/out1',
           task.id, NULL, NULL, NULL, 0, NULL, e.since, e.state,
           iif(e.state = {Element.CANCELED}, 'its request was cancelled', coalesce(e.error, e.reason))
    FROM (SELECT id, name, attempt, json_array_length(plan, '$.spec.chain') AS chained FROM request
          WHERE json_extract(plan, '$.spec.resubmits') IS NULL) r
    CROSS JOIN task ON task.request = r.id AND task.step = 0 AND +task.kind = 'production'
    CROSS JOIN element e ON e.request = r.id AND e.attempt = r.attempt
        AND NOT EXISTS (SELECT 1 FROM node WHERE element = e.id AND +node.task = task.id)
    CROSS JOIN json_each(e.slices) slice),
judged AS (
    SELECT *, CASE
        WHEN state IN ({Node.DONE}, {Transfer.DONE}) THEN 'arrived'
        WHEN state IN ({Node.FAILED}, {Transfer.FAILED}, {Element.FAILED}) THEN 'failed'
        WHEN state IN ({Node.KILLED}, {Transfer.KILLED}, {Element.CANCELED}) THEN 'killed'
        ELSE 'unfinished' END AS outcome
    FROM file)
SELECT f.name, task.name, request.name, task.user, f.site, f.source,
       coalesce(f.destination, task.destination), f.attempts, f.made / 1000.0,
       iif(f.outcome = 'arrived', f.since / 1000.0, NULL),
       iif(f.outcome = 'unfinished', NULL, f.since / 1000.0), f.outcome, f.reason
FROM judged f CROSS JOIN task ON task.id = f.task LEFT JOIN request ON request.id = task.request;
