-- The services' tables: the record of what really happened. No daemon reads them.
--
-- LANE stands for the columns of an item that queues for one of a lane's slots:
--   phase                  common.phases.Phase
--   queued, started, ends  `ends` and `failure` are fixed at the start; before, they are its expiry

CREATE TABLE rucio_rule (
    name     TEXT PRIMARY KEY,
    request  TEXT NOT NULL,
    dataset  TEXT,            -- null for the rule that holds a request's transient output
    created  INTEGER NOT NULL,
    released INTEGER
) WITHOUT ROWID;
CREATE INDEX rucio_rule_request ON rucio_rule (request);
CREATE INDEX rucio_rule_dataset ON rucio_rule (dataset) WHERE released IS NULL;

CREATE TABLE rucio_lock (
    rule  TEXT NOT NULL REFERENCES rucio_rule,
    block INTEGER NOT NULL,
    site  TEXT NOT NULL,
    PRIMARY KEY (rule, block, site)
) WITHOUT ROWID;

-- One file at one site, which is its lane.
CREATE TABLE rucio_replica (
    {LANE},
    dataset TEXT NOT NULL,
    block   INTEGER NOT NULL,
    key     INTEGER NOT NULL,
    number  INTEGER NOT NULL, -- of the file in its dataset, from 0
    lost    INTEGER,          -- from when a fault leaves nothing to copy
    source  TEXT,             -- null for an original, which is never deleted
    deleted INTEGER
);
CREATE INDEX rucio_replica_block ON rucio_replica (dataset, block, lane) WHERE deleted IS NULL;

-- One reading of a file from tape into the cache.
CREATE TABLE hpss_recall (
    {LANE},
    key     INTEGER NOT NULL,
    attempt INTEGER NOT NULL,  -- of this file
    size    INTEGER NOT NULL,
    evicted INTEGER
);
CREATE INDEX hpss_recall_key ON hpss_recall (key);
CREATE INDEX hpss_recall_cached ON hpss_recall (ends)
    WHERE phase = {Phase.ENDED} AND failure IS NULL AND evicted IS NULL;

CREATE TABLE hpss_cache (used INTEGER NOT NULL);
INSERT INTO hpss_cache VALUES (0);

CREATE TABLE hpss_request (
    file    INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    recall  INTEGER REFERENCES hpss_recall,  -- null if the request was lost
    unread  INTEGER NOT NULL,
    PRIMARY KEY (file, attempt)
) WITHOUT ROWID;
CREATE INDEX hpss_request_recall ON hpss_request (recall);
CREATE INDEX hpss_request_unread ON hpss_request (file) WHERE unread = 1;

-- Jobs that are alike, as JSON: services.job_run.Ad.
CREATE TABLE condor_cluster (
    id   INTEGER PRIMARY KEY,
    ad   TEXT NOT NULL UNIQUE,
    idle INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX condor_cluster_idle ON condor_cluster (id) WHERE idle > 0;

CREATE TABLE condor_site (
    name    TEXT PRIMARY KEY,
    busy    INTEGER NOT NULL,
    reopens INTEGER            -- the end of an outage that keeps it from idle jobs
) WITHOUT ROWID;

-- One job run. The columns from `site` to `silent_until` are fixed at the match.
CREATE TABLE condor_run (
    id           INTEGER PRIMARY KEY,
    job          INTEGER NOT NULL,
    attempt      INTEGER NOT NULL,
    phase        INTEGER NOT NULL,            -- common.phases.Phase
    cluster      INTEGER REFERENCES condor_cluster,
    key          INTEGER,
    events       INTEGER,
    staged       TEXT,                        -- JSON: the HPSS requests whose files it reads
    queued       INTEGER NOT NULL,
    site         TEXT,
    started      INTEGER,
    imported     INTEGER,
    executed     INTEGER,
    ends         INTEGER,
    ending       TEXT,                        -- services.job_run.Ending
    detail       TEXT,                        -- the watchdog's error, or the missed files
    exit_code    INTEGER,
    failover     TEXT,                        -- services.job_run.Failover
    cut          TEXT,                        -- services.job_run.Interruption
    silent_from  INTEGER,
    silent_until INTEGER,
    relayed      INTEGER NOT NULL DEFAULT 0,  -- the last milestone that the wrapper acknowledged
    news         INTEGER,                     -- when the next one is reached
    lost         INTEGER,                     -- when it was cut short, until submitd acknowledges
    UNIQUE (job, attempt)
);
CREATE INDEX condor_run_idle ON condor_run (cluster, id) WHERE phase = {Phase.QUEUED};
CREATE INDEX condor_run_ends ON condor_run (ends) WHERE phase = {Phase.ACTIVE};
CREATE INDEX condor_run_news ON condor_run (news) WHERE news IS NOT NULL;
CREATE INDEX condor_run_lost ON condor_run (lost) WHERE lost IS NOT NULL;

-- One attempt to copy a file. Its lane is its link.
CREATE TABLE fts_file (
    {LANE},
    job         TEXT,
    transfer    INTEGER,
    key         INTEGER,
    attempt     INTEGER,
    file        INTEGER,
    source      TEXT,
    destination TEXT,
    size        INTEGER,
    head_start  INTEGER NOT NULL DEFAULT 0, -- of a copy that was under way when the run began
    sampled     INTEGER,                    -- its duration, if it replays a user's measurement
    doom        TEXT,                       -- the error of a poisoned file, or of its measurement
    stray       INTEGER NOT NULL DEFAULT 0, -- it landed, though it is reported as failed
    through     INTEGER                     -- when its last byte passed its link's bottleneck
);
CREATE INDEX fts_file_unread ON fts_file (id) WHERE phase = {Phase.ENDED};

-- services.bandwidth.Bottleneck, for each entry of `[[links]]` whose bandwidth has been used.
CREATE TABLE fts_bottleneck (
    id     INTEGER PRIMARY KEY, -- the entry's place in `[[links]]`
    since  INTEGER NOT NULL,
    served INTEGER NOT NULL,
    copies INTEGER NOT NULL,
    due    INTEGER NOT NULL     -- when it reaches the lowest mark
);
CREATE INDEX fts_bottleneck_due ON fts_bottleneck (due);

-- services.bandwidth.Progress, for each active file that still has bytes to move through a
-- bottleneck. Meanwhile its `ends` and `failure` say when an outage would cut it off.
CREATE TABLE fts_progress (
    id         INTEGER PRIMARY KEY REFERENCES fts_file,
    bottleneck INTEGER NOT NULL,
    work       INTEGER NOT NULL,
    mark       INTEGER,
    wake       INTEGER NOT NULL
);
CREATE INDEX fts_progress_mark ON fts_progress (bottleneck, mark) WHERE mark IS NOT NULL;
CREATE INDEX fts_progress_wake ON fts_progress (wake);

CREATE TABLE dbs_file (
    id       INTEGER PRIMARY KEY,
    file     INTEGER NOT NULL UNIQUE,
    transfer INTEGER NOT NULL,
    block    TEXT NOT NULL,
    at       INTEGER NOT NULL
);
