-- The tables of the DiracX status service.

-- A job's status in DIRAC; it has the job's id, and `reason` is the minor status. While the job
-- runs, `due` is the last time that it was heard from.
CREATE TABLE report (
    {ENTITY},
    step        INTEGER NOT NULL,  -- of the latest report of this run that was not late
    application TEXT
);

-- The reports that a job made at one moment. Their text is stored once, as notes.
CREATE TABLE diracx_burst (
    job     INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    at      INTEGER NOT NULL,
    step    INTEGER NOT NULL,  -- of its first note
    wording INTEGER NOT NULL,
    ignored TEXT,              -- 'late' or 'illegal'
    PRIMARY KEY (job, attempt, at, step, wording)
) WITHOUT ROWID;

CREATE TABLE diracx_note (
    wording     INTEGER NOT NULL,  -- a hash of all its notes
    place       INTEGER NOT NULL,  -- from 0
    status      INTEGER NOT NULL,
    minor       TEXT NOT NULL,
    application TEXT,
    source      TEXT NOT NULL,
    PRIMARY KEY (wording, place)
) WITHOUT ROWID;

CREATE VIEW diracx_log AS
SELECT job, attempt, at, step + place AS step, status, minor, application, source, ignored
FROM diracx_burst CROSS JOIN diracx_note USING (wording);

-- Reports that are on their way.
CREATE TABLE diracx_inbox (id INTEGER PRIMARY KEY, due INTEGER NOT NULL, line TEXT NOT NULL);
CREATE INDEX diracx_inbox_due ON diracx_inbox (due);

-- The jobs that an outside wrapper runs. Times are the wall clock's, in microseconds since 1970.
CREATE TABLE external_job (
    job         INTEGER PRIMARY KEY REFERENCES job,
    watched     INTEGER NOT NULL,  -- by the stall timers
    killed      INTEGER,           -- the last run that was told to stop
    watermark   INTEGER,           -- the latest time on a report; an earlier one is late
    heard       INTEGER,
    started     INTEGER,
    ended       INTEGER,
    updated     INTEGER,
    rescheduled INTEGER
);

-- The lines of the log that came from outside, with the wall-clock time that each bears.
CREATE TABLE external_report (
    job     INTEGER NOT NULL REFERENCES job,
    attempt INTEGER NOT NULL,
    step    INTEGER NOT NULL,  -- negative for a late one
    status  INTEGER NOT NULL,
    stamp   INTEGER NOT NULL,
    content TEXT,              -- JSON, as sent, to recognise a resend; null for the server's own
    UNIQUE (job, stamp, content)
);

-- The wrapper's reports for another DiracX server. Sent ones stay, so that none is queued twice.
CREATE TABLE diracx_outbox (
    id          INTEGER PRIMARY KEY,
    job         INTEGER NOT NULL,
    attempt     INTEGER NOT NULL,
    due         INTEGER NOT NULL,
    step        INTEGER NOT NULL,
    status      INTEGER NOT NULL,
    minor       TEXT NOT NULL,
    application TEXT,
    source      TEXT NOT NULL,
    stamp       INTEGER,  -- wall-clock microseconds since 1970; fixed before it is first sent
    sent        INTEGER NOT NULL DEFAULT 0,
    refusal     TEXT,
    UNIQUE (job, attempt, step)
);
CREATE INDEX diracx_outbox_unsent ON diracx_outbox (id) WHERE NOT sent;
