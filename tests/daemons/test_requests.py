"""A request's statuses, what a person may do to it, and the operator's review."""

import sqlite3
from contextlib import closing

import pytest
from support import HOUR, MINUTE, soak
from support.requests import (
    MAIN_LINE,
    act,
    assert_stuck,
    is_auxiliary,
    payloads,
    reason,
    request,
    soak_requests,
    when,
)

import gridfleet
from gridfleet.common.states import REQUEST, Element, Request
from gridfleet.daemons.reqmgr import path

pytestmark = pytest.mark.usefixtures("polled_in_campaign")

# WMCore's table, from src/python/WMCore/ReqMgr/DataStructs/RequestStatus.py.
LEGAL = {
    "new": "assignment-approved rejected",
    "assignment-approved": "assigned rejected",
    "assigned": "staging aborted",
    "staging": "staged aborted",
    "staged": "acquired aborted failed",
    "acquired": "running-open aborted failed",
    "running-open": "running-closed force-complete aborted",
    "running-closed": "completed force-complete aborted",
    "force-complete": "completed",
    "failed": "assigned rejected",
    "completed": "closed-out rejected",
    "closed-out": "announced rejected",
    "announced": "normal-archived rejected",
    "aborted": "aborted-completed",
    "aborted-completed": "aborted-archived",
    "rejected": "rejected-archived",
    "normal-archived": "rejected-archived",
    "rejected-archived": "",
    "aborted-archived": "",
}
BY_HAND = [
    *("assignment-approved", "assigned", "staged", "force-complete"),
    *("closed-out", "announced", "rejected", "aborted"),
]
ABORTED = ["aborted", "aborted-completed", "aborted-archived"]
HANDS_OFF = {"daemons.operator.assign": False, "daemons.operator.review": False}
FATAL = {"failure_rate": 1, "exit_codes": {"50660": 1}}


async def refusals(status, actions):
    """Try each action on a request of its own. None stands for one that was accepted."""
    scenario = {
        "requests": [request(f"r{n}", state=status) for n in range(len(actions))],
        "actions": [act("0s", name=f"r{n}", **action) for n, action in enumerate(actions)],
    }
    async with gridfleet.load(scenario, overrides=HANDS_OFF, db="x.db", force=True) as fleet:
        await fleet.cycle("operator")
        states = [(await fleet.get("request", f"r{n}")).state for n in range(len(actions))]
    with closing(sqlite3.connect("x.db")) as db:
        return states, [text for (text,) in db.execute("SELECT refusal FROM action ORDER BY id")]


def test_the_table_of_transitions_is_wmcores():
    ours = {s.label: {target.label for target in REQUEST.targets(s)} for s in Request}
    assert ours == {status: set(targets.split()) for status, targets in LEGAL.items()}


@pytest.mark.parametrize("status", LEGAL)
@pytest.mark.mostly_campaign
async def test_an_operator_can_make_only_legal_moves_and_edits(status):
    edits = [{"priority": 1}, {"site_whitelist": ["T2_XX_Default"]}, {"team": "hlt"}]
    states, refused = await refusals(status, [{"status": s} for s in BY_HAND] + edits)
    legal = [target for target in LEGAL[status].split() if target in BY_HAND]
    for target, state, refusal in zip(BY_HAND, states, refused, strict=False):
        assert (state, refusal is None) == ((target, True) if target in legal else (status, False))
        assert refusal is None or all(choice in refusal for choice in legal)
    assert [refusal is None for refusal in refused[-3:]] == [
        status in MAIN_LINE[:8],
        status in ("assignment-approved", "staging", "acquired", "running-open"),
        status == "assignment-approved",
    ]


async def test_a_request_walks_the_main_line_and_completes_after_its_cleanup():
    run = await soak_requests(request())
    assert run.path("request", "r") == MAIN_LINE
    assert run.path("element", "r/1") == ["Available", "Negotiating", "Acquired", "Running", "Done"]
    chores = [row for row in run.rows("node") if is_auxiliary(row.id)]
    assert {row.id for row in chores} == {"r/1/LogCollect", "r/1/Cleanup"}
    assert max(run.times("node", "r/1/2")) <= chores[0].time
    assert chores[-1].time <= when(run, "completed")


async def test_a_request_runs_on_from_each_of_the_19_statuses():
    ends = {status: MAIN_LINE[n:] for n, status in enumerate(MAIN_LINE)}
    ends |= {status: ABORTED[n:] for n, status in enumerate(ABORTED)}
    ends |= {
        "force-complete": ["force-complete", "completed", "rejected", "rejected-archived"],
        "rejected": ["rejected", "rejected-archived"],
        "rejected-archived": ["rejected-archived"],
        "failed": ["failed"],
    }
    run = await soak_requests(
        *(request(f"mc-{status}", state=status, jobs_per_element=1) for status in LEGAL),
        *(request(f"re-{status}", state=status, input_dataset=status) for status in LEGAL),
        datasets=[
            {"name": status, "files": 2, "files_per_block": 1, "events_per_file": 600}
            for status in LEGAL
        ],
    )
    for kind in ("mc", "re"):
        assert {status: run.path("request", f"{kind}-{status}") for status in LEGAL} == ends
    assert run.summary.exit_status == 0


@pytest.mark.parametrize(
    ("elements", "status"),
    [
        ("AVAILABLE NEGOTIATING", "acquired"),
        ("AVAILABLE ACQUIRED", "running-open"),
        ("ACQUIRED", "running-open"),
        ("NEGOTIATING RUNNING", "running-open"),
        ("AVAILABLE DONE", "running-open"),
        ("RUNNING", "running-closed"),
        ("RUNNING DONE", "running-closed"),
        ("DONE CANCELED", "completed"),
        ("FAILED AVAILABLE", "failed"),
    ],
)
def test_the_status_follows_from_the_elements(elements, status):
    walked = [each.label for each in path(Request.STAGED, {Element[e] for e in elements.split()})]
    on_the_way = ["acquired"] if status == "failed" else MAIN_LINE[5 : MAIN_LINE.index(status)]
    assert walked == [*on_the_way, status]


def test_a_failed_element_does_not_hold_up_a_request_that_has_run():
    assert path(Request.RUNNING_CLOSED, {Element.FAILED, Element.DONE}) == [Request.COMPLETED]


async def test_a_request_is_running_open_until_its_last_element_runs():
    run = await soak_requests(
        request(jobs=6, jobs_per_element=2), sites=[{"name": "T2_A", "slots": 1}]
    )
    started = run.times("element", to="Running")
    assert when(run, "running-open") < started[1] < started[2]
    assert 0 <= when(run, "running-closed") - started[2] < 10 * MINUTE


async def test_an_abort_at_any_moment_kills_the_payload_and_runs_only_the_cleanup():
    moments = range(3, 81, 3)
    intervals = {"operator": "1m", "reqmgr": "1m", "global_workqueue": "6m"}
    chain = [{"name": "Reco", "events_per_job": 600, "time_per_event": "1s"}]
    run = await soak_requests(
        *(request(f"r{m}", input_dataset=f"d{m}", chain=chain) for m in moments),
        datasets=[{"name": f"d{m}", "files": 1, "events_per_file": 600} for m in moments],
        actions=[act(f"{m}m", "aborted", f"r{m}") for m in moments],
        overrides={f"daemons.{name}.interval": every for name, every in intervals.items()}
        | {"grid.fts.duration": "7m"},
    )
    aborts = run.rows("request", to="aborted")
    assert {row.from_state for row in aborts} == set(MAIN_LINE[2:8])
    for abort in aborts:
        element = f"{abort.id}/1"
        assert run.path("request", abort.id)[-3:] == ABORTED
        nodes = [row for row in run.rows("node") if row.id.startswith(f"{element}/")]
        # The global queue acts within six minutes, and dagman at the same instant.
        late = [row for row in nodes if row.time > abort.time + 6 * MINUTE]
        assert all(is_auxiliary(row.id) for row in late)
        cleaned = [row for row in nodes if is_auxiliary(row.id) and row.to_state == "DONE"]
        ran = any(row.id == element for row in run.rows("element", to="Running"))
        assert len(cleaned) == (2 if ran else 0)
        assert all(row.time <= when(run, "aborted-completed", abort.id) for row in nodes)
    assert run.states["job"]["KILLED"] and run.states["transfer"]["KILLED"]
    assert run.summary.finished


async def test_an_abort_frees_the_slots_and_cancels_the_elements_that_wait():
    run = await soak_requests(
        request(jobs=4, jobs_per_element=2, time_per_event="1h"),
        sites=[{"name": "T2_A", "slots": 1}],
        actions=[act("1h", "aborted")],
    )
    assert run.path("request", "r")[-4:] == ["running-open", *ABORTED]
    assert run.path("element", "r/2") == ["Available", "CancelRequested", "Canceled"]
    assert run.states["node"] == {"DONE": 2, "KILLED": 2}
    assert when(run, "aborted-completed") < 2 * HOUR


async def test_force_complete_keeps_what_was_made_and_the_review_weighs_events():
    run = await soak_requests(
        request(events=6060, events_per_job=6000),  # jobs of 100 minutes and of one
        actions=[act("80m", "force-complete")],
    )
    assert run.path("request", "r")[8:] == [
        *("force-complete", "completed", "rejected", "rejected-archived")
    ]
    assert (payloads(run, to="KILLED"), payloads(run, to="DONE")) == (["r/1/1"], ["r/1/2"])
    assert run.states["publication"] == {"PUBLISHED": 1}
    assert reason(run, "rejected") == f"{60 / 6060:.1%} of its output was made"


async def test_an_element_cancelled_before_its_second_task_has_made_none_of_that_output():
    """One element has both tasks done. The other has 2 of 3 jobs of its first, and so no second."""
    run = await soak_requests(
        request(jobs=6, jobs_per_element=3, chain=[{"name": "Reco", "time_per_event": "0.01s"}]),
        actions=[
            {"at": "20m", "job": "r/2/Task1/1.1", "command": "kill"},
            act("2h", "force-complete"),
        ],
        retry={"node": {"cooloff": "1d"}},
    )
    assert len(payloads(run, to="DONE")) == 3 + 1 + 2
    assert reason(run, "rejected") == "50.0% of its output was made"


@pytest.mark.parametrize(("threshold", "verdict"), [(0.9, "closed-out"), (0.91, "rejected")])
async def test_the_review_rejects_output_below_the_threshold(threshold, verdict):
    run = await soak_requests(
        request(jobs=10),
        actions=[{"at": "20m", "job": "r/1/1.1", "command": "kill"}],
        retry={"node": {"max_attempts": 1}},
        overrides={"daemons.operator.success_threshold": threshold},
    )
    assert reason(run, verdict) == "90.0% of its output was made"


async def test_a_request_whose_jobs_all_fail_completes_and_is_rejected():
    run = await soak_requests(request(**FATAL))
    assert run.path("request", "r") == [*MAIN_LINE[:9], "rejected", "rejected-archived"]


async def test_output_that_dbs_refused_for_good_does_not_pass_the_review():
    run = await soak_requests(request(), grid={"dbs": {"failure_rate": 1}})
    assert run.states["publication"] == {"FAILED": 2}
    assert reason(run, "rejected") == "0.0% of its output was made"


async def test_close_out_waits_for_publication_and_completed_does_not():
    run = await soak_requests(
        request(),
        actions=[act("2h", "closed-out")],
        overrides={"daemons.dbs_publisher.max_wait": "2h"},
    )
    published = max(run.times("publication", to="PUBLISHED"))
    assert when(run, "completed") < 2 * HOUR < published
    assert 0 <= when(run, "closed-out") - published <= 10 * MINUTE


async def test_a_request_that_splits_into_nothing_fails_and_rests():
    run = await soak_requests(request(events=0))
    assert run.path("request", "r") == [*MAIN_LINE[:5], "failed"]
    assert run.summary.finished


async def test_a_failed_request_can_be_assigned_anew_and_then_rejected():
    run = await soak_requests(
        request(),
        actions=[act("1h", "assigned"), act("2h", "rejected")],
        overrides={"daemons.agent.failure_rate": 1},
    )
    twice = [*MAIN_LINE[2:6], "failed"] * 2
    assert run.path("request", "r") == [*MAIN_LINE[:2], *twice, "rejected", "rejected-archived"]
    assert [row.attempt for row in run.rows("request", to="failed")] == [1, 2]


async def test_a_reassigned_request_is_judged_by_its_new_attempt():
    run = await soak_requests(
        request(state="failed", team="nobody"), actions=[act("10m", "assigned", team="mc")]
    )
    assert run.path("request", "r") == ["failed", *MAIN_LINE[2:]]
    assert reason(run, "closed-out") == "100.0% of its output was made"


async def test_with_the_operator_switched_off_a_request_is_driven_by_hand():
    steps = {"assignment-approved": 1, "assigned": 2, "closed-out": 4, "announced": 5}
    actions = [act(f"{hour}h", status) for status, hour in steps.items()]
    run = await soak_requests(request(), actions=actions, overrides=HANDS_OFF)
    assert run.path("request", "r") == MAIN_LINE
    assert {status: when(run, status) / HOUR for status in steps} == steps


@pytest.mark.parametrize(("switch", "status"), [("assign", "new"), ("review", "completed")])
async def test_a_request_that_nobody_drives_is_left_unfinished(switch, status):
    assert_stuck(
        await soak_requests(request(), overrides={f"daemons.operator.{switch}": False}), status
    )


async def test_each_of_the_operators_steps_takes_its_delay():
    run = await soak_requests(request(), overrides={"daemons.operator.delay": "30m"})
    for status in ("assignment-approved", "assigned", "closed-out", "announced"):
        before = MAIN_LINE[MAIN_LINE.index(status) - 1]
        assert when(run, status) - when(run, before) == 30 * MINUTE


async def test_the_cleaner_archives_at_its_first_cycle_after_48_hours():
    starts = ("announced", "rejected", "aborted-completed")
    requests = [request(status, state=status, at="1h") for status in starts]
    run = await soak({"requests": [*requests, request("old", state="announced", age="41h")]})
    assert [run.times("request", status)[-1] for status in starts] == [56 * HOUR] * 3
    assert when(run, "normal-archived", "old") == 8 * HOUR


async def test_a_resubmission_waits_for_its_original_and_reruns_the_failed_nodes():
    run = await soak_requests(
        request(jobs=4, publish=False),
        {"name": "acdc", "resubmits": "r"},
        actions=[{"at": "20m", "job": f"r/1/{n}.1", "command": "kill"} for n in (1, 3)],
        retry={"node": {"max_attempts": 1}},
    )
    assert run.times("element", "acdc/1")[0] >= when(run, "completed")
    assert len(payloads(run, "acdc", "DONE")) == 2
    assert run.path("request", "acdc") == MAIN_LINE
    assert not run.rows("publication")


async def test_a_resubmission_reruns_from_the_failed_task_down():
    step = {"splitting": "FileBased", "time_per_event": "1s"}
    run = await soak_requests(
        request(chain=[{"name": "Digi", **step}, {"name": "Reco", **step}]),
        {"name": "acdc", "resubmits": "r", "initial_task": "Digi"},
        {"name": "idle", "resubmits": "r", "initial_task": "Task1"},
        actions=[{"at": "40m", "job": "r/1/Digi/1.1", "command": "kill"}],
        retry={"node": {"max_attempts": 1}},
    )
    assert reason(run, "rejected") == "50.0% of its output was made"
    assert payloads(run, "acdc", "DONE") == ["acdc/1/Digi/1", "acdc/1/Reco/1"]
    assert reason(run, "failed", "idle") == "r has no failed node to run again"


async def test_a_resubmission_leaves_out_the_nodes_of_an_earlier_assignment():
    """The original is marked as assigned anew, with no node failed since."""
    scenario = {"requests": [request(**FATAL), {"name": "acdc", "resubmits": "r", "at": "3h"}]}
    async with gridfleet.load(scenario, db="x.db") as fleet:
        await fleet.soak(until="2h")
        with closing(sqlite3.connect("x.db")) as db, db:
            db.execute("UPDATE request SET attempt = 2")
        await fleet.soak()
        assert (await fleet.get("request", "acdc")).state == "failed"


async def test_a_resubmission_of_an_absent_request_is_refused_by_name():
    with pytest.raises(gridfleet.BadInput, match="'gone'"):
        await soak({"requests": [{"name": "acdc", "resubmits": "gone"}]})


async def test_a_requests_cleanup_belongs_to_its_user():
    expect = ["job[user=ann].count > 0", "job[request=r].count > 0"]
    run = await soak({"requests": [{"name": "r", "user": "ann"}], "expect": expect})
    assert run.metrics["job[user=ann].count"] == run.metrics["job[request=r].count"]
