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
