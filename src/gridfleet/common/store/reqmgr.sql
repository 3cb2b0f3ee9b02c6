-- What ReqMgr2 remembers of a request, beyond what the fleet needs to run it.

-- The keys that a client sent, as a JSON object. They are given back, and decide nothing.
CREATE TABLE request_document (
    request INTEGER PRIMARY KEY REFERENCES request,
    keys    TEXT NOT NULL
);

-- Each change of a request's priority, oldest first.
CREATE TABLE priority_change (
    id       INTEGER PRIMARY KEY,
    request  INTEGER NOT NULL REFERENCES request,
    at       INTEGER NOT NULL,
    actor    INTEGER NOT NULL REFERENCES actor,
    previous INTEGER NOT NULL,
    priority INTEGER NOT NULL
);
