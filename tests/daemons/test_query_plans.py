"""A cycle costs what is due: none of its statements scans a table that grows."""

import re

import pytest
from support import in_memory

from gridfleet.common.store.connection import InlineConnection
from gridfleet.run.soak import Soak
from gridfleet.scenario.loader import load_scenario

SIZED_BY_THE_SCENARIO = {"clock", "hpss_cache", "condor_site", "job_tally", "setting_change"}
EMPTIED_AS_THEY_ARE_READ = {"dropbox_output", "withdrawal", "diracx_inbox"}


def scans(db, query, parameters=()):
    """The growing tables that it reads from end to end. A partial index holds only open work."""
    objects = db.execute("SELECT type, name, sql FROM sqlite_schema").fetchall()
    tables = {name for kind, name, _ in objects if kind == "table"}
    partial = {name for kind, name, sql in objects if kind == "index" and "WHERE" in (sql or "")}
    aliases = re.findall(rf"\b(?=({'|'.join(tables)}) (?:AS )?(\w+))", query)
    found = set()
    for *_, step in db.execute(f"EXPLAIN QUERY PLAN {query}", parameters):
        words = step.split()
        whole = words[0] == "SCAN" and partial.isdisjoint(words)
        if whole or "AUTOMATIC" in words:
            found |= {words[1], *(table for table, alias in aliases if alias == words[1])} & tables
    return found - SIZED_BY_THE_SCENARIO - EMPTIED_AS_THEY_ARE_READ


async def test_a_scan_is_seen_also_behind_an_alias():
    db = (await in_memory(load_scenario({}))).db
    assert scans(db, "SELECT * FROM job j WHERE j.name = 'x'") == {"job"}
    assert scans(db, "SELECT * FROM node JOIN job ON job.name = node.name") == {"job", "node"}
    assert scans(db, "SELECT id FROM job WHERE error IS NOT NULL") == set()


async def test_no_cycle_scans_a_table_that_grows(monkeypatch):
    statements = {}

    def spy(method):
        original = getattr(InlineConnection, method)

        def call(self, query, parameters=()):
            statements[query] = parameters[0] if method == "execute_many" else parameters
            return original(self, query, parameters)

        monkeypatch.setattr(InlineConnection, method, call)

    names = "demo", "unhappy-paths", "tape-thrash", "late-report", "timers-do-not-nest"
    records = [await in_memory(load_scenario(name)) for name in names]
    for method in ("fetch", "execute", "execute_many"):
        spy(method)
    for run_db in records:
        await Soak(run_db).run()
    assert len(statements) > 200
    found = {query: scans(run_db.db, query, parameters) for query, parameters in statements.items()}
    assert {" ".join(query.split()): tables for query, tables in found.items() if tables} == {}


async def instructions(scenario):
    """Hundreds of SQLite's own, which unlike time are the same on every machine."""
    run_db, hundreds = await in_memory(load_scenario(scenario)), []
    run_db.db.set_progress_handler(lambda: hundreds.append(None), 100)
    await Soak(run_db).run()
    return len(hundreds)


@pytest.mark.parametrize(
    ("kind", "work", "count"), [("jobs", {"runtime": "12h"}, 100), ("transfers", {}, 400)]
)
@pytest.mark.campaign
async def test_a_backlog_costs_in_proportion_to_its_length(kind, work, count):
    narrow = {
        "sites": [{"slots": 25}],
        "grid": {"fts": {"slots_per_link": 10}},
        "daemons": {"fts_monitor": {"timeout": "never"}},
    }
    short, long = [
        await instructions(narrow | {kind: [work | {"count": n}]}) for n in (count, 5 * count)
    ]
    assert long < 1.15 * 5 * short
