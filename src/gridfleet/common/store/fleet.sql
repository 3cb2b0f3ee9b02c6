-- The fleet's tables. Times are simulated milliseconds, and a name in braces is a state's number.
--
-- ENTITY stands for the columns that every entity has:
--   state, attempt   where it is; attempts count from 1
--   created, since   when it was created, and when it entered this state
--   due              when a daemon must next look at it; NEVER while it waits for something else;
--                    null when no daemon has anything more to do
--   actor, reason    who made the last move, and why
--   error            why it was set aside
-- A `key` is the identity that its random draws depend on.

CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE clock (
    seen        INTEGER NOT NULL DEFAULT 0,  -- the latest time anyone committed
    changes     INTEGER NOT NULL DEFAULT 0,  -- commits that changed something
    anchor      INTEGER NOT NULL DEFAULT 0,  -- the time that was shown at anchor_wall
    anchor_wall REAL NOT NULL DEFAULT 0,
    speed       REAL NOT NULL DEFAULT 0,
    lease       REAL NOT NULL DEFAULT 0,     -- wall time at which the owner's lease expires
    pid         INTEGER,                     -- the owner, and its command
    mode        TEXT,
    broker      TEXT                         -- where the live fleet listens
);
INSERT INTO clock DEFAULT VALUES;

-- Heartbeats of live daemons and services.
CREATE TABLE component (
    name     TEXT PRIMARY KEY,
    pid      INTEGER,
    beat     REAL,                        -- wall time
    due      INTEGER,
    seen     INTEGER,                     -- clock.changes when its last cycle began
    cycles   INTEGER NOT NULL DEFAULT 0,
    late     INTEGER NOT NULL DEFAULT 0,
    lag      INTEGER NOT NULL DEFAULT 0,  -- the worst since the beat before
    restarts INTEGER NOT NULL DEFAULT 0,
    busy     REAL NOT NULL DEFAULT 0,     -- wall seconds that its cycles took
    errors   INTEGER NOT NULL DEFAULT 0   -- cycles that failed and were tried again
) WITHOUT ROWID;

-- Each time that a fault struck a daemon. After a crash it is down until `until`.
CREATE TABLE strike (
    id     INTEGER PRIMARY KEY,
    fault  TEXT NOT NULL,
    daemon TEXT NOT NULL,
    point  TEXT NOT NULL,
    at     INTEGER NOT NULL,
    until  INTEGER
);
CREATE INDEX strike_daemon ON strike (daemon, fault, until);

CREATE TABLE actor (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
CREATE TABLE state (id INTEGER PRIMARY KEY, entity TEXT NOT NULL, name TEXT NOT NULL);

-- History. A row stands for all the rows of one entity that made the same move together.
CREATE TABLE move (
    id       INTEGER PRIMARY KEY,  -- the number of its last event; those count up from 1
    time     INTEGER NOT NULL,
    attempt  INTEGER NOT NULL,
    source   INTEGER,
    target   INTEGER NOT NULL,
    actor    INTEGER NOT NULL,
    count    INTEGER NOT NULL,
    reason   TEXT,
    subjects TEXT NOT NULL         -- JSON: ids of the entity that `target` belongs to
);

-- The same, subject by subject. A condition on any other column than `id` and `subject` is quick.
CREATE VIEW event AS
SELECT move.id - count + each.key + 1 AS id, time, CAST(each.value AS INTEGER) AS subject, attempt,
       source, target, actor, reason, move.id AS move, subjects
FROM move CROSS JOIN json_each(subjects) each;

-- The scenario's work and actions that are still to come.
CREATE TABLE stream (
    id   INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    spec TEXT NOT NULL,
    made INTEGER NOT NULL DEFAULT 0,
    due  INTEGER
);
CREATE INDEX stream_due ON stream (due) WHERE due IS NOT NULL;

CREATE TABLE action (id INTEGER PRIMARY KEY, spec TEXT NOT NULL, due INTEGER, refusal TEXT);
CREATE INDEX action_due ON action (due) WHERE due IS NOT NULL;

-- The settings that were changed in mid-run. `meta` keeps the scenario as it began.
CREATE TABLE setting_change (
    id    INTEGER PRIMARY KEY,
    at    INTEGER NOT NULL,
    event INTEGER NOT NULL,  -- the last one before it, which orders it within an instant
    key   TEXT NOT NULL,
    value TEXT NOT NULL,     -- JSON, as a scenario would write it
    actor INTEGER NOT NULL REFERENCES actor
);

-- Each version of the user's code that has taken part in the run. The code is never stored.
-- A daemon or a backoff belongs to the last row that has it.
CREATE TABLE plugin (
    id           INTEGER PRIMARY KEY,
    name         TEXT NOT NULL,     -- of its file, class or function; empty for `--unplug`
    sha256       TEXT NOT NULL,
    daemons      TEXT NOT NULL,     -- JSON: the names of those that it adds or replaces
    backoffs     TEXT NOT NULL,     -- JSON: their names
    since        INTEGER NOT NULL,
    event        INTEGER NOT NULL,  -- the last one before it
    end_cooloffs TEXT NOT NULL      -- JSON: those of its daemons that may end cooloffs early
);

-- The keys of the stored scenario that hold a plugin's default, which its next version replaces.
CREATE TABLE plugin_default (
    daemon TEXT NOT NULL,
    key    TEXT NOT NULL,
    PRIMARY KEY (daemon, key)
) WITHOUT ROWID;

-- The rows that were set aside, each with the `due` that it had, and the line of code that failed.
CREATE TABLE set_aside (
    entity  TEXT NOT NULL,
    subject INTEGER NOT NULL,
    due     INTEGER,
    place   TEXT NOT NULL,
    PRIMARY KEY (entity, subject)
) WITHOUT ROWID;

-- How long each cooloff was to last when it began, since only a plugin can work out its backoff.
-- Filled by triggers, and only in a run whose plugins have one.
CREATE TABLE cooloff (
    state   INTEGER NOT NULL,
    subject INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    wait    INTEGER NOT NULL,
    PRIMARY KEY (state, subject, attempt)
) WITHOUT ROWID;

-- A set of sites at which some jobs may run, as a sorted JSON list.
CREATE TABLE pool (id INTEGER PRIMARY KEY, sites TEXT NOT NULL UNIQUE);

CREATE TABLE request (
    {ENTITY},
    name     TEXT NOT NULL UNIQUE,
    key      INTEGER NOT NULL,
    priority INTEGER NOT NULL,
    team     TEXT NOT NULL,
    dataset  TEXT,
    plan     TEXT NOT NULL  -- JSON: core.plans.RequestPlan
);
CREATE INDEX request_dataset ON request (dataset) WHERE dataset IS NOT NULL;

-- Work that is alike: a CRAB task, a task of a request, or one entry of bare jobs or transfers.
CREATE TABLE task (
    id          INTEGER PRIMARY KEY,
    kind        TEXT NOT NULL,
    name        TEXT NOT NULL,
    request     INTEGER REFERENCES request,
    step        INTEGER,           -- its place in the request's plan
    user        TEXT NOT NULL,
    destination TEXT,
    publish     INTEGER NOT NULL,
    priority    INTEGER NOT NULL,
    profile     TEXT NOT NULL,     -- JSON: core.tasks.Profile
    killed      TEXT,              -- why
    published   INTEGER,           -- when its last block went to DBS
    UNIQUE (kind, name)
);
CREATE INDEX task_request ON task (request) WHERE request IS NOT NULL;
CREATE INDEX task_killed ON task (id) WHERE killed IS NOT NULL;

-- An element's attempt is that of its request when it was split.
CREATE TABLE element (
    {ENTITY},
    name    TEXT NOT NULL,
    key     INTEGER NOT NULL,
    request INTEGER NOT NULL REFERENCES request,
    block   INTEGER,           -- the input block it needs; null for none, -1 for all
    slices  TEXT NOT NULL,     -- JSON: the input of each job of its first task
    jobs    INTEGER NOT NULL,
    step    INTEGER NOT NULL,  -- that first task's place in the plan
    stage   INTEGER,           -- how far below that task its nodes are; -1 for cleanup
    site    TEXT,              -- where the agent charged it
    missed  INTEGER NOT NULL DEFAULT 0,  -- see safeguards.repeat_cancellation
    pool    INTEGER REFERENCES pool
);
CREATE INDEX element_request ON element (request, attempt, state);

CREATE TABLE node (
    {ENTITY},
    name       TEXT NOT NULL,
    key        INTEGER NOT NULL,
    task       INTEGER NOT NULL REFERENCES task,
    element    INTEGER REFERENCES element,
    pool       INTEGER NOT NULL REFERENCES pool,
    events     INTEGER NOT NULL DEFAULT 1,  -- the task's runtime and output size are per event
    lumis      INTEGER NOT NULL DEFAULT 1,
    first_file INTEGER NOT NULL DEFAULT 0,
    files      INTEGER NOT NULL DEFAULT 0,
    job        INTEGER REFERENCES job,      -- of the current attempt
    deadline   INTEGER,                     -- when PostJob gives up; set at its first look
    deferrals  INTEGER NOT NULL DEFAULT 0,  -- of the current attempt
    earlier_attempts INTEGER NOT NULL DEFAULT 0  -- those before it was last resubmitted
);
CREATE INDEX node_task ON node (task, state);
CREATE INDEX node_element ON node (element, state) WHERE element IS NOT NULL;

-- Why PostJob retried a node. History's reason says the same for people, and is never parsed.
CREATE TABLE node_error (
    node      INTEGER NOT NULL REFERENCES node,
    attempt   INTEGER NOT NULL,
    error     TEXT NOT NULL,
    exit_code INTEGER,  -- of its job, if that is what failed
    PRIMARY KEY (node, attempt)
) WITHOUT ROWID;

-- Each event, with the error and exit code by which a retry policy judged it.
CREATE VIEW event_error AS
SELECT e.*, coalesce(n.error, e.reason) AS error, n.exit_code
FROM event e LEFT JOIN node_error n
    ON e.target = {Node.COOLOFF} AND n.node = e.subject AND n.attempt = e.attempt;

-- A job's attempt is its run: a reschedule, a restage or a reset starts the next.
CREATE TABLE job (
    {ENTITY},
    name        TEXT NOT NULL,
    key         INTEGER NOT NULL,
    task        INTEGER NOT NULL REFERENCES task,
    node        INTEGER REFERENCES node,
    pool        INTEGER NOT NULL REFERENCES pool,
    queue       TEXT NOT NULL,
    priority    INTEGER NOT NULL,
    events      INTEGER NOT NULL,
    avoid       TEXT,                        -- the site at which the node last failed
    site        TEXT,
    exit_code   INTEGER,
    reschedules INTEGER NOT NULL DEFAULT 0,
    restages    INTEGER NOT NULL DEFAULT 0,
    removed     INTEGER NOT NULL DEFAULT 0,
    stage       INTEGER GENERATED ALWAYS AS (
        CASE WHEN state = {Job.QUEUED} THEN 1
             WHEN state IN ({Job.STAGING}, {Job.SUBMITTED}) THEN 2
             WHEN state IN ({Job.IMPORTING}, {Job.RUNNING}, {Job.EXPORTING}) THEN 3 END
    )
);
CREATE INDEX job_queued ON job (pool, queue, priority DESC, id)
    WHERE state = {Job.QUEUED} AND due = {NEVER};

-- Jobs per stage (1 queued, 2 idle or staging, 3 running), so that submitd need not count them.
CREATE TABLE job_tally (
    stage INTEGER NOT NULL,
    pool  INTEGER NOT NULL,
    queue TEXT NOT NULL,
    site  TEXT NOT NULL,
    jobs  INTEGER NOT NULL,
    PRIMARY KEY (stage, pool, queue, site)
) WITHOUT ROWID;

CREATE TRIGGER job_tally_created AFTER INSERT ON job WHEN new.stage BEGIN
    INSERT INTO job_tally VALUES (new.stage, new.pool, new.queue, coalesce(new.site, ''), 1)
    ON CONFLICT (stage, pool, queue, site) DO UPDATE SET jobs = jobs + 1;
END;
CREATE TRIGGER job_tally_moved AFTER UPDATE OF state, site, error ON job
WHEN (new.stage, new.site, new.error) IS NOT (old.stage, old.site, old.error) BEGIN
    UPDATE job_tally SET jobs = jobs - 1
    WHERE old.error IS NULL
      AND (stage, pool, queue, site) = (old.stage, old.pool, old.queue, coalesce(old.site, ''));
    INSERT INTO job_tally SELECT new.stage, new.pool, new.queue, coalesce(new.site, ''), 1
    WHERE new.stage AND new.error IS NULL
    ON CONFLICT (stage, pool, queue, site) DO UPDATE SET jobs = jobs + 1;
END;

-- Runs that the fleet has given up on, and that submitd has yet to end in Condor and DIRAC.
CREATE TABLE withdrawal (
    job     INTEGER NOT NULL REFERENCES job,
    attempt INTEGER NOT NULL,
    at      INTEGER NOT NULL,
    status  INTEGER NOT NULL,
    reason  TEXT NOT NULL,
    PRIMARY KEY (job, attempt)
) WITHOUT ROWID;

-- An input file's attempt counts its requests to HPSS, over all runs of its job.
CREATE TABLE input_file (
    {ENTITY},
    job    INTEGER NOT NULL REFERENCES job,
    number INTEGER NOT NULL,
    key    INTEGER NOT NULL,  -- shared by the jobs that read the same file
    size   INTEGER NOT NULL,
    tape   INTEGER NOT NULL,
    losses INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX input_file_job ON input_file (job);

CREATE TABLE output_file (
    {ENTITY},
    job    INTEGER NOT NULL REFERENCES job,
    number INTEGER NOT NULL
);
CREATE INDEX output_file_job ON output_file (job);

CREATE TABLE transfer (
    {ENTITY},
    name        TEXT NOT NULL,
    key         INTEGER NOT NULL,
    task        INTEGER NOT NULL REFERENCES task,
    job         INTEGER REFERENCES job,
    file        INTEGER NOT NULL,  -- the destination file, shared by all attempts of a node
    source      TEXT NOT NULL,
    destination TEXT NOT NULL,
    size        INTEGER NOT NULL
);
CREATE INDEX transfer_job ON transfer (job) WHERE job IS NOT NULL;

-- One row per attempt handed to FTS, from the intent until FTS has ended it. The id is the key
-- by which FTS knows the file, so it is never reused.
CREATE TABLE dropbox_input (
    id        INTEGER PRIMARY KEY AUTOINCREMENT,
    transfer  INTEGER NOT NULL REFERENCES transfer,
    attempt   INTEGER NOT NULL,
    file      INTEGER NOT NULL,
    fts_job   TEXT NOT NULL,
    submitted INTEGER,
    reported  INTEGER NOT NULL DEFAULT 0,  -- its result is in the output dropbox, or not wanted
    cancel    INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX dropbox_input_file ON dropbox_input (file);
CREATE INDEX dropbox_input_open ON dropbox_input (submitted) WHERE reported = 0;
CREATE INDEX dropbox_input_cancel ON dropbox_input (id) WHERE cancel = 1;

CREATE TABLE dropbox_output (
    transfer INTEGER NOT NULL REFERENCES transfer,
    attempt  INTEGER NOT NULL,
    failure  TEXT,
    PRIMARY KEY (transfer, attempt)
) WITHOUT ROWID;

-- A publication has the id of its transfer.
CREATE TABLE publication (
    {ENTITY},
    task  INTEGER NOT NULL REFERENCES task,
    block TEXT
);
CREATE INDEX publication_task ON publication (task, state) WHERE due IS NOT NULL;

CREATE VIEW numbered_history
    (move, code, subject, subjects, time, entity, id, attempt, from_state, to_state, actor, reason) AS
SELECT e.move,
       e.target,
       e.subject,
       e.subjects,
       e.time / 1000.0,
       target.entity,
       CASE target.entity
           WHEN 'request' THEN (SELECT name FROM request WHERE id = e.subject)
           WHEN 'element' THEN (SELECT name FROM element WHERE id = e.subject)
           WHEN 'node' THEN (SELECT name FROM node WHERE id = e.subject)
           WHEN 'job' THEN (SELECT name FROM job WHERE id = e.subject)
           WHEN 'report' THEN (SELECT name FROM job WHERE id = e.subject)
           WHEN 'input_file' THEN (
               SELECT job.name || '/in' || f.number
               FROM input_file f JOIN job ON job.id = f.job WHERE f.id = e.subject)
           WHEN 'output_file' THEN (
               SELECT job.name || '/out' || f.number
               FROM output_file f JOIN job ON job.id = f.job WHERE f.id = e.subject)
           ELSE (SELECT name FROM transfer WHERE id = e.subject)
       END,
       e.attempt,
       source.name,
       target.name,
       actor.name,
       e.reason
FROM event e
CROSS JOIN state target ON target.id = e.target
LEFT JOIN state source ON source.id = e.source
LEFT JOIN actor ON actor.id = e.actor;

-- The view that users may query.
CREATE VIEW history AS
SELECT time, entity, id, attempt, from_state, to_state, actor, reason
FROM numbered_history ORDER BY move;
