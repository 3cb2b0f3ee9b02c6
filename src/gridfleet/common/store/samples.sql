-- Users' own measurements, which the services replay. Written once, when the run is made.

-- A place's samples have consecutive ids from `first`: its successes, then its failures.
CREATE TABLE sample_place (
    service   TEXT NOT NULL,     -- fts or condor
    place     TEXT NOT NULL,     -- a link or a site, in lower case
    first     INTEGER NOT NULL,
    successes INTEGER NOT NULL,
    failures  INTEGER NOT NULL,
    PRIMARY KEY (service, place)
) WITHOUT ROWID;

CREATE TABLE sample (
    id       INTEGER PRIMARY KEY,
    duration INTEGER NOT NULL,
    failure                      -- a transfer's error or a job's exit code; null for a success
);

-- The rows of traces, each numbered from 1 within the scenario's entry that names it.
CREATE TABLE trace_transfer (
    entry       TEXT NOT NULL,
    number      INTEGER NOT NULL,
    time        INTEGER NOT NULL,
    source      TEXT NOT NULL,
    destination TEXT NOT NULL,
    size        INTEGER NOT NULL,
    PRIMARY KEY (entry, number)
) WITHOUT ROWID;

CREATE TABLE trace_job (
    entry     TEXT NOT NULL,
    number    INTEGER NOT NULL,
    time      INTEGER NOT NULL,
    site      TEXT,
    cores     INTEGER NOT NULL,
    runtime   INTEGER,
    exit_code INTEGER,
    job       INTEGER,           -- once it has arrived
    PRIMARY KEY (entry, number)
) WITHOUT ROWID;
CREATE INDEX trace_job_job ON trace_job (job) WHERE job IS NOT NULL;
