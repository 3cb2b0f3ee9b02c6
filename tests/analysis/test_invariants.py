"""The invariant checker fires on each kind of damage, and on nothing that a sound fleet does."""

import asyncio
import json
import sqlite3
from contextlib import closing
from functools import cache

import pytest
from support import in_memory, scenario, soak
from support.commands import ask, run

from gridfleet.analysis.invariants import EXAMPLES, invariants, verify
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.summary import summarise
from gridfleet.analysis.verdict import finished
from gridfleet.cli.status import print_summary
from gridfleet.common import states
from gridfleet.common.store import schema
from gridfleet.common.units import HOUR, MINUTE
from gridfleet.run.soak import Soak
from gridfleet.scenario.loader import load_scenario
from gridfleet.services.fts import EXISTS

# Something of every kind, and two of each thing that has a capacity.
MIXED = """
sites = [{ name = "T1_A", slots = 8 }, { name = "T2_B", slots = 8 }]
datasets = [{ name = "/raw", files = 4, files_per_block = 2, sites = ["T2_B"], tape = true }]
campaigns = [{ name = "most", partial_copy = 0.75 }]
requests = [
    { name = "reco", input_dataset = "/raw", site_whitelist = ["T1_A"], campaign = "most", time_per_event = "0.1s", events_per_job = 10000 },
    { name = "mc", events = 200, events_per_job = 100, time_per_event = "1s" },
    { name = "doomed", events = 200, events_per_job = 100, time_per_event = "10m" },
]
tasks = [
    { name = "good", jobs = 2, runtime = "10m", destination = "T2_B" },
    { name = "bad", jobs = 1, runtime = "10m", failure_rate = 1, exit_codes = { 8021 = 1 } },
]
jobs = [{ name = "bare" }, { name = "again", failure_rate = 1, exit_codes = { 222 = 1 }, runtime = "1m" }]
transfers = [{ name = "file", count = 2, source = "T1_A", destination = "T2_B" }, { name = "late", at = "20h", source = "T1_A", destination = "T2_B" }]
actions = [{ at = "2h", request = "doomed", status = "aborted" }]
faults = [{ name = "storage", target = "T2_B", at = "20h" }, { name = "dbs", target = "dbs", at = "6h", duration = "25m" }]
daemons.job_wrapper.reschedule_delays = ["3m", "5m"]
"""  # noqa: E501

_CODES = {machine.states.__name__: machine.states for machine in states.MACHINES.values()}


async def started(source, changes=()):
    return await in_memory(load_scenario(scenario(source), list(changes)))


@cache
def _mixed():
    async def run():
        run_db = await started(MIXED)
        await Soak(run_db).run()
        return run_db

    return asyncio.run(run())


def copy_of(run_db):
    db = schema.connect(None)
    run_db.db.backup(db)
    return RunDatabase(db, None)


LEFT_OUT = "REPLACE INTO meta VALUES ('without', ?)"


def damaged(sql):
    """`[transfer file/1]` stands for the id of that row."""
    run_db = copy_of(_mixed())
    sql = sql.format(**_CODES, HOUR=HOUR)
    for entity in ("request", "element", "node", "job", "transfer"):
        for id_, name in run_db.db.execute(f"SELECT id, name FROM {entity}").fetchall():
            sql = sql.replace(f"[{entity} {name}]", str(id_))
    run_db.db.executescript(sql)
    return run_db


def judged_by(run_db, source, changes):
    """The database of one scenario, claiming to be that of a changed one."""
    run_db = copy_of(run_db)
    text = load_scenario(scenario(source), list(changes.items())).scenario.model_dump_json()
    run_db.db.execute("UPDATE meta SET value = ? WHERE name = 'scenario'", [text])
    return run_db


def said(run_db, invariant, at_rest=True):
    found = verify(run_db, at_rest=at_rest)
    return "\n".join(each.message for each in found if each.invariant == invariant)


def move(source, target, subject, attempt=1, time="1000 * {HOUR}"):
    row = f"NULL, {time}, {attempt}, {source}, {target}, 1, 1, NULL, json_array({subject})"
    return f"INSERT INTO move VALUES ({row});"


def put(entity, name, columns):
    """A new state goes into history too, as if a daemon had made the move."""
    row = f"WHERE id = [{_NAMED_BY.get(entity, entity)} {name}]"
    change = f"UPDATE {entity} SET {columns} {row};"
    if not columns.startswith("state"):
        return change
    return f"""
        CREATE TEMP TABLE was AS SELECT state FROM {entity} {row}; {change}
        INSERT INTO move SELECT NULL, since, attempt, (SELECT * FROM was), state, actor, 1, reason,
                                json_array(id) FROM {entity} {row};
        DROP TABLE was;"""


_NAMED_BY = {"publication": "transfer", "report": "job"}
FILE, BARE = "[transfer file/1]", "[job bare]"
OUT, AGAIN = "[transfer good/1.1/out1]", "[job again]"


def _refusals(count, error=EXISTS):
    copy = f"""INSERT INTO fts_file (lane, phase, queued, ends, transfer, file, failure, doom)
               SELECT 'x', 3, 9e9, 9e9, id, file, '{error}', '{error}' FROM transfer
               WHERE id = {FILE};"""
    return copy * count


DAMAGE = {
    "outages-hold": {
        "succeeded at 20h30m, in spite of the window of fault storage": f"""
            UPDATE fts_file SET ends = 41 * {{HOUR}} / 2 WHERE transfer = {FILE}""",
    },
    "legal-transitions": {
        "DONE -> NEW is not a legal": put("transfer", "file/1", "state = {Transfer.NEW}"),
        "led to attempt 1, not to 2": "UPDATE move SET attempt = 1",
        "run 2 began as Running": put("report", "bare", "state = {Report.RUNNING}, attempt = 2"),
        "the unknown state 999": move("NULL", 999, 1),
    },
    "history-replays": {
        "not with its creation": "DELETE FROM move WHERE target = {Job.CREATED}",
        "created twice": move("NULL", "{Transfer.DONE}", FILE),
        "while it was NEW": "DELETE FROM move WHERE target = {Transfer.ACQUIRED}",
        "dated before": "UPDATE move SET time = -1 WHERE target = {Transfer.DONE}",
        "history leaves it ACQUIRED": "DELETE FROM move WHERE target = {Transfer.DONE}",
        "stored as DONE on attempt 7": put("transfer", "file/1", "attempt = 7"),
        "it has no history": "DELETE FROM move WHERE target >= {Publication.NEW}",
        "no longer stored": f"DELETE FROM transfer WHERE id = {FILE}",
    },
    "current-run": {
        "a report of run 1 moved run 4": put(
            "report", "again", "state = {Report.RUNNING}, attempt = 1"
        ),
        "no report of run 4 gave": f"DELETE FROM diracx_burst WHERE job = {AGAIN} AND attempt = 4",
    },
    "no-work-vanishes": {
        "has 1 of its 2 transfers": f"DELETE FROM transfer WHERE id = {FILE}",
        "has 0 of its 1 jobs": f"DELETE FROM job WHERE id = {BARE}",
        "has 1 of its 2 nodes": "DELETE FROM node WHERE name = 'good/1'",
        "has 0 of its 1 requests": "DELETE FROM request WHERE name = 'mc'; DELETE FROM stream",
        "each of its 2 blocks once": "DELETE FROM element WHERE name = 'reco/2'",
        "make 100 of its 200 events": put("element", "mc/1", "slices = '[[100, 1, 0, 0]]'"),
        "2 jobs, but has 1 node": "DELETE FROM node WHERE name = 'mc/1/1'",
        "has no job": put("node", "good/1", "state = {Node.RUNNING}, job = NULL"),
        "1 output, but 0 transfers": f"DELETE FROM transfer WHERE id = {OUT}",
        "neither dropbox": put("transfer", "file/1", "state = {Transfer.ACQUIRED}"),
        "has no publication": f"DELETE FROM publication WHERE id = {OUT}",
        "accepted, but has no": f"DELETE FROM publication WHERE id = {FILE}",
    },
    "attempt-limit": {"HPSS lost 4 requests": "UPDATE input_file SET losses = 4"},
    "one-run": {
        "run 2 started": f"UPDATE condor_run SET ends = 9e9 WHERE job = {AGAIN} AND attempt = 1",
        "has 2 jobs": put("job", "bad/1.2", "name = 'bad/1.1'"),
    },
    "one-writer": {
        "while FTS still held it": "UPDATE fts_file SET file = 1 WHERE queued = 0",
        "given to FTS 2 times": "UPDATE fts_file SET attempt = 1",
    },
    "done-means-there": {
        "not copied its file to T2_B": f"UPDATE fts_file SET failure = 'x' WHERE transfer = {FILE}",
        "FTS had not copied": f"UPDATE fts_file SET ends = 9e9 WHERE transfer = {FILE}",
        "had not ended well": f"UPDATE condor_run SET exit_code = 1 WHERE job = {BARE}",
        "its job is ERROR": put("job", "good/1.1", "state = {Job.ERROR}"),
        "its transfer is FAILED": put("transfer", "good/1.1/out1", "state = {Transfer.FAILED}"),
    },
    "published-once": {
        "from 2 transfers": "UPDATE transfer SET file = 1 WHERE name LIKE 'file/%'",
        "no accepted output": put("node", "good/1", "state = {Node.FAILED}"),
        "DBS has its file in block": "UPDATE task SET publish = 0 WHERE name = 'file'",
        "DBS lacks its file": f"DELETE FROM dbs_file WHERE transfer = {FILE}",
        "left FAILED": put("publication", "file/1", "state = {Publication.FAILED}"),
        "left ACQUIRED": put("publication", "file/1", "state = {Publication.ACQUIRED}"),
    },
    "staged-fraction": {
        "2 of 4 input files": "UPDATE rucio_replica SET ends = 9e9 WHERE block = 0",
        "0 of 4 input files": "UPDATE rucio_replica SET failure = 'lost'",
    },
    "finished-parent": {
        "made to run payload after": put("node", "doomed/1/1", "created = 3 * {HOUR}"),
        "element lived on": put("element", "mc/1", "state = {Element.RUNNING}"),
        "node lived on": put("node", "mc/1/1", "since = 900 * {HOUR}"),
        "job lived on after attempt 1": put("job", "bad/1.1", "state = {Job.RUNNING}"),
        "transfer lived on": put("transfer", "good/1.1/out1", "since = 900 * {HOUR}"),
        "the transfer lived": put("transfer", "good/1.1/out1", "state = {Transfer.RETRY}"),
        "file is STAGING": "UPDATE input_file SET state = {InputFile.STAGING}",
        "file is EXPORTING": "UPDATE output_file SET state = {OutputFile.EXPORTING}",
        "no withdrawal is pending": f"UPDATE condor_run SET phase = 1 WHERE job = {BARE}",
        "lost track of it": f"UPDATE fts_file SET phase = 1 WHERE transfer = {FILE}",
    },
    "no-futile-loop": {"refused 2 times": _refusals(2)},
    "all-work-ends": {
        "never finished arriving": "UPDATE stream SET due = 1",
        "never carried out": "UPDATE action SET due = 1",
        "never withdrawn": f"INSERT INTO withdrawal VALUES ({BARE}, 1, 0, 0, '')",
        "never ended in FTS": f"INSERT INTO dropbox_input VALUES (999, {FILE}, 1, 1, '', 0, 1, 1)",
    },
}

STRICTER = [
    ("cooloff", "of a 3h cooloff", {"retry.transfer.cooloff": "3h"}),
    ("cooloff", "of a 1h cooloff", {"retry.publication.cooloff": "1h"}),
    ("cooloff", "2m of a 4m cooloff", {"retry.node.backoff": "squared"}),
    ("cooloff", "of a 9m cooloff", {"daemons.job_wrapper.reschedule_delays": ["3m", "9m"]}),
    ("attempt-limit", "attempt 2 was retried", {"retry.node.max_attempts": 2}),
    ("attempt-limit", "attempt 1 was retried", {"retry.transfer.max_attempts": 1}),
    ("attempt-limit", "attempt 1 was retried", {"retry.publication.max_attempts": 1}),
    ("attempt-limit", "is 1", {"retry.node.overrides": [{"error": "8021", "max_attempts": 1}]}),
    ("attempt-limit", "reschedule number 3", {"daemons.job_wrapper.max_reschedules": 2}),
    ("capacity", "Condor used more than the 1 slot of T1_A", {"sites.T1_A.slots": 1}),
    ("capacity", "FTS used more than the 1 slot", {"grid.fts.slots_per_link": 1}),
    ("capacity", "of T1_A->T2_B", {"links": [{"destination": "T2_B", "slots_per_link": 1}]}),
    ("capacity", "Rucio used more than the 3 slots", {"grid.rucio.slots_per_site": 3}),
    ("capacity", "HPSS used more than the 1 slot", {"grid.hpss.drives": 1}),
    ("capacity", "8,000,000,000 bytes cached", {"grid.hpss.cache": "7GB"}),
    ("capacity", "has 2 files", {"daemons.asynch_transfer.files_per_job": 1}),
]


def test_the_undamaged_run_is_clean():
    assert finished(_mixed().db)
    assert verify(_mixed(), at_rest=True) == []


def test_every_invariant_has_a_case_that_fires():
    assert {*DAMAGE, *(case[0] for case in STRICTER)} == set(invariants(at_rest=True))


@pytest.mark.parametrize(
    ("invariant", "words"), [(name, words) for name, cases in DAMAGE.items() for words in cases]
)
def test_damage_is_caught(invariant, words):
    assert words in said(damaged(DAMAGE[invariant][words]), invariant)


@pytest.mark.parametrize(("invariant", "words", "changes"), STRICTER)
def test_a_run_is_held_to_its_settings(invariant, words, changes):
    assert words in said(judged_by(_mixed(), MIXED, changes), invariant)


def test_restages_have_a_limit_of_their_own():
    run_db = damaged(f"UPDATE condor_run SET ending = 'cache_miss' WHERE job = {AGAIN}")
    assert said(run_db, "attempt-limit") == "it had restage number 3, but the limit is 2"


def test_a_futile_loop_needs_a_landed_file_and_more_than_one_refusal():
    never_landed = f"UPDATE fts_file SET failure = 'x' WHERE transfer = {FILE};"
    for sql in (_refusals(1), _refusals(5, "checksum mismatch"), never_landed + _refusals(5)):
        assert said(damaged(sql), "no-futile-loop") == ""


def test_a_full_capacity_and_an_exact_fraction_are_allowed():
    full = {"grid.rucio.slots_per_site": 4, "grid.hpss.cache": "8GB"}
    assert verify(judged_by(_mixed(), MIXED, full), at_rest=True) == []
    one_late = "UPDATE rucio_replica SET ends = 9e9 WHERE id = (SELECT max(id) FROM rucio_replica WHERE lane = 'T1_A')"  # noqa: E501
    assert said(damaged(one_late), "staged-fraction") == ""


LIVE = [state for machine in states.MACHINES.values() for state in machine.live]


@pytest.mark.parametrize("state", LIVE, ids=lambda state: state.topic)
def test_any_live_state_needs_an_excuse_at_rest_and_only_then(state):
    name = {"request": "mc", "element": "mc/1", "node": "good/1", "job": "bare", "report": "bare"}
    entity = state.machine.entity
    run_db = damaged(put(entity, name.get(entity, "file/1"), f"state = {state}, due = 0"))
    assert f"it is left {state.label}," in said(run_db, "all-work-ends")
    assert said(run_db, "all-work-ends", at_rest=False) == ""
    run_db.db.execute(f"UPDATE {entity} SET error = 'bad row' WHERE due = 0")
    assert said(run_db, "all-work-ends") == ""


def test_a_daemon_that_was_left_out_excuses_only_its_own_work():
    run_db = damaged(put("transfer", "file/1", "state = {Transfer.RETRY}"))
    run_db.db.execute(LEFT_OUT, ['["retry_manager"]'])
    assert said(run_db, "all-work-ends") == ""
    run_db.db.execute(LEFT_OUT, ['["reporter"]'])
    assert "left RETRY" in said(run_db, "all-work-ends")


FAILING = """
transfers = [{ name = "t" }]
grid.fts.failure_rate = 1
grid.fts.errors = { "HTTP 500" = 1 }
daemons.retry_manager.interval = "0s"
retry.transfer.max_attempts = 4
"""


@pytest.mark.parametrize(
    ("policy", "third"),
    [
        ({"backoff": "fixed"}, 4),
        ({"backoff": "linear"}, 12),
        ({"backoff": "squared"}, 36),
        ({"backoff": "exponential"}, 16),
        ({"backoff": "wmagent-linear"}, 8),
        ({"backoff": "wmagent-squared"}, 16),
        ({"backoff": "wmagent-exponential"}, 240 * 240 // 60),
        ({"waits": ["1m", "7m"]}, 7),
        ({"backoff": "squared", "cap": "20m", "jitter": 0.5}, 20),
        ({"waits": ["1h"], "overrides": [{"error": "http", "cooloff": "12m"}]}, 12),
        ({"overrides": [{"error": "50", "cap": "1m"}, {"error": "500", "cooloff": "9m"}]}, 9),
    ],
)
async def test_a_wait_may_be_exact_but_not_a_millisecond_short(policy, third):
    keys = {"cooloff": "4m"} | policy
    run_db = await started(FAILING, [(f"retry.transfer.{key}", v) for key, v in keys.items()])
    await Soak(run_db).run()
    assert verify(run_db, at_rest=True) == []
    retry = states.Transfer.RETRY
    wait_for = f"""UPDATE move SET time = ? + (
                       SELECT time FROM move WHERE target = {retry} AND attempt = 3)
                   WHERE source = {retry} AND attempt = 4"""
    run_db.db.execute(wait_for, [third * MINUTE])
    assert said(run_db, "cooloff") == ""
    run_db.db.execute(wait_for, [third * MINUTE - 1])
    assert "cooloff" in said(run_db, "cooloff")


async def test_picking_up_retries_fails_the_run_and_says_so_first(capsys):
    changes = {"daemons.asynch_transfer.pick_up_retry": True, "transfers.t.count": 2}
    summary = (await soak(FAILING, changes)).summary
    assert (summary.finished, summary.exit_status) == (True, 3)
    assert [(v["invariant"], v["count"]) for v in summary.violations] == [("cooloff", 6)] * EXAMPLES
    first = summary.violations[0]
    assert first["entities"] == [{"entity": "transfer", "id": "t/1"}]
    assert [row["to_state"] for row in first["history"]][:4] == ["NEW", "ACQUIRED", "RETRY", "NEW"]
    print_summary(summary, as_json=False)
    shown = capsys.readouterr().out
    assert shown.startswith("Violated cooloff.")
    for words in ("15 of 16 invariants held", "6 violations", "transfer t/1: ", "RETRY -> NEW"):
        assert words in shown


def test_an_open_transaction_is_read_and_left_open():
    run_db = copy_of(_mixed())
    verify(run_db, at_rest=True)
    assert not run_db.db.in_transaction
    run_db.db.execute("BEGIN")
    run_db.db.execute("DELETE FROM dbs_file")
    assert said(run_db, "published-once")
    assert run_db.db.in_transaction


def test_the_command_exits_3_on_a_violation_and_judges_the_end_only_at_the_end():
    with closing(sqlite3.connect("run.db", isolation_level=None)) as db:
        _mixed().db.backup(db)
        assert "All 16 invariants held" in run("verify", "--db", "run.db").stdout
        db.executescript("DELETE FROM dbs_file; UPDATE action SET due = 1")
    report = ask("verify", "--db", "run.db", status=3)
    assert not report["finished"]
    assert "all-work-ends" not in report["invariants"]
    assert {each["invariant"] for each in report["violations"]} == {"published-once"}


# No false alarms


@pytest.mark.parametrize("name", ["demo", "unhappy-paths"])
@pytest.mark.campaign
async def test_a_bundled_scenario_is_clean_midway_and_at_the_end(name):
    run_db = await started(name)
    for until in (HOUR, 2 * HOUR, 3 * HOUR, None):
        await Soak(run_db, until=until).run()
        summary = summarise(run_db)
        assert summary.violations == []
    assert summary.finished


def _late_starts():
    def each(machine, prefix, key="state", **keys):
        return [{"name": f"{prefix}-{s.label}", key: s.label, **keys} for s in machine.states]

    old, small = {"age": "90m"}, {"events": 20, "events_per_job": 10}
    return {
        "datasets": [{"name": "/raw", "files": 2, "files_per_block": 1, "events_per_file": 10}],
        "requests": [
            *each(states.REQUEST, "mc", **small, **old),
            *each(states.REQUEST, "reco", input_dataset="/raw", attempt=2),
        ],
        "tasks": [
            *each(states.NODE, "n", jobs=1, attempt=2, **old),
            *each(states.JOB, "j", "job_state", state="RUNNING", jobs=1, inputs=[{"type": "HPSS"}]),
            *each(states.TRANSFER, "t", "transfer_state", state="TRANSFERRING", jobs=1, **old),
        ],
        "jobs": each(states.JOB, "job", inputs=[{"type": "HPSS"}], attempt=2, **old),
        "transfers": [
            *each(states.TRANSFER, "file", attempt=2, **old),
            *each(
                states.PUBLICATION, "block", "publication", state="DONE", attempt=2, at="1h", **old
            ),
        ],
        "actions": [
            {"at": "1h", "request": "mc-failed", "status": "assigned"},
            {"at": "1h", "job": "job-ERROR", "command": "reset"},
            {"at": "2h", "job": "job-ERROR", "command": "submit"},
            {"at": "2h", "job": "job-HELD", "command": "reset"},
        ],
    }


async def test_work_may_start_in_any_state():
    run_db = await started(_late_starts())
    assert verify(run_db, at_rest=False) == []
    await Soak(run_db).run()
    assert verify(run_db, at_rest=True) == []


async def test_every_snapshot_between_two_transactions_is_clean():
    run_db, checked = await started(MIXED), set()

    async def look(*point):
        if (changes := run_db.db.total_changes) not in checked:
            checked.add(changes)
            assert verify(run_db, at_rest=False) == [], point

    await Soak(run_db, hook=look).run()
    assert len(checked) > 200


TASK = 'tasks = [{ name = "t", jobs = 3 }]\n'
SITES = 'sites = [{ name = "T2_A", slots = 1 }, { name = "T3_B" }, { name = "T2_C", slots = 0 }]\n'
INPUT = SITES + 'datasets = [{ name = "/raw", files = 2, tape = true }]\n'
PATIENT = 'daemons.post_job.timeout = "never"\ndaemons.fts_monitor.timeout = "never"\n'


def _request(**keys):
    return "[[requests]]\n" + "".join(f"{key} = {json.dumps(v)}\n" for key, v in keys.items())


def _hang(target, more=""):
    return f'faults = [{{ target = "{target}", effect = "hang", duration = "never"{more} }}]\n'


IMPOSSIBLE = {
    "no agent for the team": _request(team="nobody"),
    "no site": SITES + _request(site_whitelist=["T2_C"]),
    "no site for a task": SITES + 'tasks = [{ site_whitelist = ["T2_C"] }]',
    "no storage": INPUT + _request(input_dataset="/raw", site_whitelist=["T3_B"]),
    "no person assigns": "daemons.operator.assign = false\n" + _request(),
    "no person reviews": "daemons.operator.review = false\n" + _request(events=10),
    "rucio hangs": INPUT + _hang("rucio") + _request(input_dataset="/raw"),
    "hpss hangs": INPUT + _hang("hpss") + _request(input_dataset="/raw"),
    "condor hangs": TASK + _hang("condor"),
    "a site hangs": SITES
    + _hang("T2_A", ', affects = ["compute"]')
    + _request(site_whitelist=["T2_A"], jobs_per_element=5),
    "fts hangs": TASK + PATIENT + "grid.fts.slots_per_link = 1\n" + _hang("fts"),
    "dbs hangs": _hang("dbs") + _request(events=10),
    "diracx hangs": TASK + _hang("diracx", ', at = "30m"'),
    "held for ever": TASK + 'grid.condor.hold_rate = 1\ndaemons.post_job.held_limit = "never"',
    "frozen and unwatched": SITES
    + 'jobs = [{ local = true, count = 4, site_whitelist = ["T2_A"] }]\n'
    + "grid.condor.stall_rate = 1",
    "a disabled daemon": TASK + "daemons.submitd.enabled = false",
}


@pytest.mark.parametrize("case", IMPOSSIBLE)
@pytest.mark.mostly_campaign
async def test_work_that_cannot_end_is_no_violation(case):
    summary = (await soak(IMPOSSIBLE[case])).summary
    assert summary.end in ("stuck", "finished")
    assert summary.violations == []


@pytest.mark.parametrize(
    ("case", "cure", "words"),
    [
        ("no agent for the team", {"daemons.agent.teams": ["nobody"]}, "left Available"),
        ("no site", {"sites.T2_C.slots": 5}, "left Available"),
        ("no person assigns", {"daemons.operator.assign": True}, "left new"),
        ("condor hangs", {"faults": []}, "left SUBMITTED"),
        ("fts hangs", {"daemons.fts_monitor.timeout": "6h"}, "left ACQUIRED"),
        ("dbs hangs", {"faults": []}, "left ACQUIRED"),
        ("held for ever", {"daemons.post_job.held_limit": "7m"}, "left RUNNING"),
    ],
)
async def test_an_excuse_goes_with_its_cause(case, cure, words):
    run_db = await started(IMPOSSIBLE[case])
    await Soak(run_db).run()
    assert words in said(judged_by(run_db, IMPOSSIBLE[case], cure), "all-work-ends")


async def test_a_node_whose_stored_deadline_has_passed_has_no_excuse():
    run_db = await started(IMPOSSIBLE["fts hangs"])
    await Soak(run_db).run()
    run_db.db.execute("UPDATE node SET deadline = 0")
    assert "left TRANSFERRING" in said(run_db, "all-work-ends")


async def test_a_lost_input_file_excuses_only_a_request_that_needs_it():
    run_db = await started(IMPOSSIBLE["rucio hangs"])
    await Soak(run_db).run()
    run_db.db.execute("UPDATE rucio_replica SET phase = 2, ends = 1")
    assert "left staging" in said(run_db, "all-work-ends")
    run_db.db.execute("UPDATE rucio_replica SET failure = 'lost' WHERE id = 1")
    assert said(run_db, "all-work-ends") == ""


@pytest.mark.parametrize("daemon", [name for name, _ in load_scenario("demo", []).scenario.daemons])
@pytest.mark.mostly_campaign
async def test_any_daemon_may_be_left_out(daemon):
    run_db = await started(MIXED)
    await Soak(run_db, without=[daemon]).run()
    summary = summarise(run_db)
    assert summary.end in ("stuck", "finished")
    assert summary.violations == []
