-- The tables of the DiracX status service.

-- A job's status in DIRAC; it has the job's id, and `reason` is the minor status. While the job
-- runs, `due` is the last time that it was heard from.
CREATE TABLE report (
    {ENTITY},
    step        INTEGER NOT NULL,  -- of the latest report of this run that was not late
    application TEXT
);

CREATE TABLE diracx_log (
    job         INTEGER NOT NULL,
    attempt     INTEGER NOT NULL,
    at          INTEGER NOT NULL,
    step        INTEGER NOT NULL,
    status      INTEGER NOT NULL,
    minor       TEXT NOT NULL,
    application TEXT,
    source      TEXT NOT NULL,
    ignored     TEXT,              -- 'late' or 'illegal'
    PRIMARY KEY (job, attempt, at, step, status)
) WITHOUT ROWID;

-- Reports that are on their way.
CREATE TABLE diracx_inbox (id INTEGER PRIMARY KEY, due INTEGER NOT NULL, line TEXT NOT NULL);
CREATE INDEX diracx_inbox_due ON diracx_inbox (due);
