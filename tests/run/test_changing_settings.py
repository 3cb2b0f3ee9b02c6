"""A setting that changes in mid-run holds from then on, and stored deadlines stand."""

import pytest
from support import HOUR, MINUTE, ROOT, Run, scenario
from support.commands import ask, contents, init, refusal, run

from gridfleet.analysis import history
from gridfleet.analysis.invariants import verify
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.summary import summarise
from gridfleet.common.errors import BadInput
from gridfleet.common.store import schema
from gridfleet.daemons import DAEMONS
from gridfleet.run.database import fill
from gridfleet.run.soak import Soak
from gridfleet.scenario.changes import CHANGEABLE
from gridfleet.scenario.loader import load_scenario

RETRIED = ("node", "transfer", "publication")
CHANGE_AT = 9 * MINUTE

# A node, a transfer and a publication that always fail, first within nine minutes.
HOPELESS = """
tasks = [{ name = "task", jobs = 1, runtime = "1m", failure_rate = 1, exit_codes = { 8021 = 1 } }]
transfers = [{ name = "file" }, { name = "block", state = "DONE" }]
grid.fts = { duration = "1m", failure_rate = 1, errors = { "error 8021" = 1 } }
grid.dbs = { failure_rate = 1, errors = { "error 8021" = 1 } }
daemons.dbs_publisher.max_wait = "0s"
""" + "".join(
    f'retry.{of} = {{ cooloff = "10m", backoff = "fixed", max_attempts = 4 }}\n' for of in RETRIED
)
STAGE_OUT_FAILS = """
tasks = [{ jobs = 1, runtime = "1m" }]
grid.fts = { duration = "1m", failure_rate = 1, errors = { "no route" = 1 } }
retry.transfer.max_attempts = 1
retry.node.cooloff = "10m"
"""
SLOW_COPY = 'transfers = [{ publish = false }]\ngrid.fts.duration = "30m"\n'
TIMES_OUT = SLOW_COPY + 'daemons.fts_monitor.timeout = "12m"\nretry.transfer.cooloff = "1m"'
THREE_READY = 'transfers = [{ count = 3, state = "DONE" }]\ndaemons.dbs_publisher.max_wait = "30m"'


def spans(result, entity, state, id=None):
    """The minutes of each stay in a state."""
    rows = result.rows(entity, id)
    entered = {}
    stays = []
    for row in rows:
        if row.from_state == state:
            stays.append((row.time - entered[row.id]) / MINUTE)
        entered[row.id] = row.time
    return stays


def waits(result):
    return [spans(result, of, "COOLOFF" if of == "node" else "RETRY") for of in RETRIED]


def last_attempt(entity):
    return lambda result: result.rows(entity)[-1].attempt


def minutes(entity, state):
    return lambda result: [time / MINUTE for time in result.times(entity, to=state)]


def test_the_summary_gives_each_wait_the_cooloff_that_was_then_configured():
    init("""transfers = [{}]
    grid.fts.failure_rate = 1
    actions = [{ at = "1h", set = { "retry.transfer.cooloff" = "30m" } }]""")
    configured = ask("soak", "--resume")["cooloffs"]["transfer"]["configured"]
    assert (configured["min"], configured["max"]) == (30 * MINUTE, 2 * HOUR)


def policies(key, value, expected):
    return HOPELESS, {f"retry.{of}.{key}": value for of in RETRIED}, waits, [expected] * 3


def jittered(result):
    return [first == 10 and 20 < sum(rest) <= 40 for first, *rest in waits(result)]


# Each is a scenario, what changes after nine minutes, what to look at, and what it must be.
CASES = [
    policies("cooloff", "3m", [10, 3, 3]),
    policies("backoff", "linear", [10, 20, 30]),
    policies("waits", ["1m", "2m"], [10, 2, 2]),
    policies("cap", "4m", [10, 4, 4]),
    policies("max_attempts", 1, [10]),
    policies("overrides", [{"Error": "8021", "cooloff": "2m"}], [10, 2, 2]),
    (*policies("jitter", 1, None)[:2], jittered, [True] * 3),
    (
        """jobs = [{ runtime = "1m", failure_rate = 1, exit_codes = { 222 = 1 } }]
        daemons.job_wrapper.reschedule_delays = ["10m"]""",
        {"daemons.job_wrapper.reschedule_delays": ["2m"]},
        lambda result: spans(result, "job", "RETRY"),
        [10, 2, 2],
    ),
    (
        """tasks = [{ jobs = 1, runtime = "1m" }, { jobs = 1, runtime = "1m", at = "30m" }]
        grid.fts.duration = "1h"
        daemons.post_job.timeout = '20m'""",
        {"daemons.post_job.timeout": "5m"},
        lambda result: [
            (killed - made) / MINUTE
            for made, killed in zip(
                *(result.times("transfer", to=state) for state in ("NEW", "KILLED")), strict=True
            )
        ],
        [20, 5],
    ),
    (
        STAGE_OUT_FAILS,
        {"daemons.post_job.retry_on_transfer_failure": False},
        last_attempt("node"),
        2,
    ),
    (STAGE_OUT_FAILS, {"daemons.post_job.permanent_errors": ["route"]}, last_attempt("node"), 2),
    (HOPELESS, {"daemons.reporter.permanent_errors": ["8021"]}, last_attempt("transfer"), 2),
    (TIMES_OUT, {"daemons.reporter.retry_timeouts": True}, last_attempt("transfer"), 3),
    (SLOW_COPY, {"daemons.fts_monitor.timeout": "15m"}, minutes("transfer", "FAILED"), [15]),
    (
        TIMES_OUT,
        {"daemons.fts_monitor.cancel_on_timeout": False},
        lambda result: result.summary.simulated_seconds / MINUTE,  # FTS is left to finish the copy
        30,
    ),
    (
        THREE_READY,
        {"daemons.dbs_publisher.files_per_block": 2},
        minutes("publication", "PUBLISHED"),
        [9, 9, 39],
    ),
    (
        THREE_READY,
        {"daemons.dbs_publisher.max_wait": "12m"},
        minutes("publication", "PUBLISHED"),
        [12, 12, 12],
    ),
    (
        """requests = [{ events = 1, state = "staged" }, { events = 1, at = "30m" }]
        daemons.ms_rule_cleaner.archive_delay = '1m'""",
        {"daemons.agent.failure_rate": 1},
        lambda result: [row.id for row in result.rows("element", to="Failed")],
        ["request-2/1"],
    ),
]


def timed(source, values):
    """Every daemon cycles each minute, so that no wait is rounded up."""
    table = scenario(source) | {"actions": [{"at": f"{CHANGE_AT}s", "set": values}]}
    daemons = table.get("daemons", {})
    return table | {"daemons": {n: daemons.get(n, {}) | {"interval": "1m"} for n in DAEMONS}}


async def started(table):
    db = schema.connect(None)
    await fill(db, load_scenario(table))
    return db


async def finish(db):
    run_db = RunDatabase(db, None)
    await Soak(run_db).run()
    summary = summarise(run_db)
    return Run(summary, list(history.transitions(db)))


@pytest.mark.parametrize(
    ("source", "values", "look", "expected"), CASES, ids=[next(iter(case[1])) for case in CASES]
)
@pytest.mark.mostly_campaign
async def test_a_change_holds_from_then_on_also_after_a_resume_and_without_the_bus(
    source, values, look, expected
):
    table = timed(source, values)
    result = await finish(await started(table))
    assert look(result) == expected
    assert (result.summary.finished, result.summary.violations) == (True, [])

    db = await started(table | {"bus": {"enabled": False}})
    await Soak(RunDatabase(db, None), until=(CHANGE_AT + MINUTE) * 1000).run()
    assert (await finish(db)).summary.digest == result.summary.digest


def test_every_key_that_may_change_has_a_case_and_is_in_the_guide():
    assert {key for case in CASES for key in case[1]} == set(CHANGEABLE)
    guide = (ROOT / "docs/reference/retries.md").read_text()
    assert [key for key in CHANGEABLE if "daemons" in key and f"`{key}`" not in guide] == []


@pytest.mark.parametrize(
    ("tampering", "message"),
    [
        ("UPDATE setting_change SET value = '\"4m\"'", "it waited 3m of a 4m cooloff"),
        ("UPDATE setting_change SET event = 1000000", "it waited 3m of a 10m cooloff"),
    ],
)
async def test_the_checker_judges_a_wait_by_the_setting_in_force_when_it_began(tampering, message):
    db = await started(timed(HOPELESS, {"retry.transfer.cooloff": "3m"}))
    await finish(db)
    db.execute(tampering)
    found = verify(RunDatabase(db, None), at_rest=True)
    assert [(each.message, each.count) for each in found] == [(message, 2)] * 2


async def test_a_node_that_was_promised_endless_patience_is_excused_when_the_timeout_is_set():
    source = """
    tasks = [{ jobs = 1, runtime = "1m" }]
    faults = [{ target = "fts", effect = "hang", duration = "never" }]
    daemons = { post_job.timeout = "never", fts_monitor.timeout = "never" }
    """
    result = await finish(await started(timed(source, {"daemons.post_job.timeout": "5m"})))
    assert (result.states["node"], result.summary.violations) == ({"TRANSFERRING": 1}, [])


def test_keys_may_be_nested_or_in_any_case_and_set_can_reach_them():
    table = scenario(
        '[[actions]]\nset = { Retry.transfer.Max-Attempts = 5, "retry.node.cap" = "1h" }'
    )
    (action,) = load_scenario(table, [("actions.1.set.retry.node.cap", "2h")]).scenario.actions
    assert action.set == {"retry.transfer.max_attempts": 5, "retry.node.cap": "2h"}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ('set = { "seed" = 2 }', "actions.1.set: seed: cannot change in mid-run"),
        ('set = { "grid.fts.failure_rate" = 1 }', "grid.fts.failure_rate: cannot change"),
        ('set = { "sites.T1.slots" = 1 }', "sites.t1.slots: cannot change"),
        ('set = { "daemons.agent.enabled" = false }', "daemons.agent.enabled: cannot change"),
        ('set = { "retry.transfer.coolof" = "1h" }', "did you mean 'cooloff'"),
        ('set = { "retry.transfer.cooloff" = "soon" }', "retry.transfer.cooloff: .*soon"),
        ('set = { "retry.transfer.backoff" = "mine" }', "not built in, nor in a --plugin"),
        ('set.retry.node = { waits = ["1m"], cooloff = "1m" }', "either waits, or cooloff"),
        ('set.retry.transfer.overrides = [{ error = "file_timeout" }]', "never retried"),
        ('set = { "retry.transfer.max_attempts" = 1 }', "still to arrive: transfers.late"),
        ("set = {}", "actions.1.set: expected a table"),
        ('set = { "retry.node.cap" = "1h" }\njob = "j"', "actions.1.job: needs an action of its"),
    ],
)
def test_a_change_that_cannot_work_is_refused_when_the_scenario_is_loaded(action, message):
    late = 'transfers = [{ name = "late", at = "1d", state = "RETRY" }]'
    with pytest.raises(BadInput, match=message):
        load_scenario(scenario(f"{late}\n[[actions]]\n{action}"))


def test_set_changes_a_stopped_run_after_all_that_happened_in_its_last_instant():
    init(
        'transfers = [{ name = "file" }]\ngrid.fts.failure_rate = 1\nretry.transfer.waits = ["1h"]'
    )
    run("soak", "--resume", "--until", "10m", status=4)  # the first failure is at 10m
    assert ask("set", "retry.transfer.cooloff=3 hours")["changes"] == [
        {"key": "retry.transfer.cooloff", "was": "2h", "value": "3h"}
    ]
    summary = ask("soak", "--resume")
    assert summary["violations"] == []
    assert 'At 10m, retry.transfer.cooloff was set to "3 hours" by hand.' in summary["notices"]
    rows = [row for row in ask("history") if "RETRY" in (row["from_state"], row["to_state"])]
    times = [row["time"] for row in rows]
    assert [times[1] - times[0], times[3] - times[2]] == [HOUR, 3 * HOUR]


@pytest.mark.parametrize("bad", ["until=1d", "retry.node.cap=-1", "retry.node.cap", "retry={}"])
def test_set_changes_nothing_unless_it_can_change_everything(bad):
    init()
    run("set", "retry.node.jitter=5%")
    before = contents()
    assert bad.partition("=")[0] in run("set", "retry.node.cooloff=1h", bad, status=2).stderr
    assert contents() == before


LATER = {
    "request": '[[requests]]\nat = "1d"',
    "stream of chains": '[[requests]]\nrate = "1/d"\ncount = 2\nchain = [{ name = "b" }]',
    "recovery": '[[requests]]\nname = "a"\n[[requests]]\nresubmits = "a"\nat = "1d"',
}


@pytest.mark.parametrize("work", LATER)
def test_a_setting_changes_while_a_request_is_still_to_arrive(work):
    init(LATER[work])
    assert ask("set", "retry.transfer.cooloff=30m")["changes"][0]["value"] == "30m"


def test_a_limit_below_the_attempt_that_later_work_starts_on_is_refused():
    init('[[tasks]]\nat = "1d"\nattempt = 3')
    assert "needs 3 attempts" in refusal("set", "retry.node.max_attempts=2")
