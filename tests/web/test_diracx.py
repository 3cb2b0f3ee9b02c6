"""The DiracX routes, on a database that no fleet runs. Expected values are the real server's."""

import json
import math
import random
from pathlib import Path

import pytest
from DIRACCommon.WorkloadManagementSystem.Client.JobStatus import JobsStateMachine
from support import value
from support.commands import ask, contents, init, run
from support.servers import client

from gridfleet.common.states import Job

EXTERNAL = '[[jobs]]\nname = "ext"\ncount = 3\nexternal = true\n'
HANDED_OUT = ["Received", "Waiting", "Matched"]


def at(second):
    return f"2026-01-05 10:00:{second:02}+00:00"


def shown(second):
    return f"2026-01-05T10:00:{second:02}.000000Z"


def said(status=None, minor=None, **more):
    return {"Status": status, "MinorStatus": minor, "Source": "JobWrapper", **more}


class Server:
    def __init__(self, http):
        self.http = http

    def call(self, method, route, body, status, **query):
        reply = self.http.request(method, f"/api/jobs/{route}", json=body, params=query)
        assert reply.status_code == status, reply.text
        return reply.json()

    def report(self, reports, job=1, status=200, **query):
        """`reports` maps a second to a status, or to all of a report's fields."""
        timed = {at(s): said(x) if isinstance(x, str) else x for s, x in reports.items()}
        return self.call("PATCH", "status", {job: timed}, status, **query)

    def beat(self, job=1, status=200):
        return self.call("PATCH", "heartbeat", {job: {"LoadAverage": 1.5}}, status)

    def reschedule(self, job=1, status=200, **query):
        return self.call("POST", "reschedule", {"job_ids": [job]}, status, **query)

    def search(self, status=200, **body):
        return self.call("POST", "search", body, status)

    def job(self, job=1, columns=None):
        wanted = [{"parameter": "JobID", "operator": "eq", "value": str(job)}]
        (row,) = self.search(parameters=columns, search=wanted)
        return row

    def status(self, job=1):
        return self.job(job)["Status"]

    def log(self, *keys, job=1):
        entries = self.job(job, ["LoggingInfo"])["LoggingInfo"]
        return [tuple(map(entry.get, keys)) if keys else entry["Status"] for entry in entries]


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with client(tmp_path_factory.mktemp("diracx") / "t.db") as started:
        yield started


@pytest.fixture
def serve(http, tmp_path):
    """Makes the database, and holds it to the invariants afterwards."""

    def start(scenario=EXTERNAL):
        init(scenario)
        http.app.state.database = tmp_path / "t.db"
        return Server(http)

    yield start
    run("verify")


def crs(job=1):
    return Job(value("t.db", "SELECT state FROM job WHERE id = ?", job)).label


def resume(*arguments, status=4):
    return ask("soak", "--resume", *arguments, status=status)


def test_reports_drive_an_external_job_from_matched_to_its_end(serve):
    server = serve()
    assert server.log() == HANDED_OUT
    written = server.report({1: said("Running", "Application", ApplicationStatus="x")})
    assert written["success"]["1"].pop("LastUpdateTime")
    assert written == {
        "failed": {},
        "success": {
            "1": {
                "Status": "Running",
                "MinorStatus": "Application",
                "ApplicationStatus": "x",
                "HeartBeatTime": shown(1),
                "StartExecTime": shown(1),
                "EndExecTime": None,
            }
        },
    }
    assert crs() == "RUNNING"
    server.report({3: "Done", 2: "Completing"})
    server.report({1: "Running", 2: "Failed"}, job=2)
    server.report({1: "Killed"}, job=3)
    assert [crs(1), crs(2), crs(3)] == ["DONE", "ERROR", "KILLED"]
    times = server.job(1, ["StartExecTime", "EndExecTime"])
    assert times == {"StartExecTime": shown(1), "EndExecTime": shown(3)}
    assert ask("status")["finished"]


def test_a_resent_report_changes_nothing(serve):
    server = serve()
    batches = [{5: "Running", 6: "Matched"}, {2: "Completing"}, {7: "Done"}]
    for batch in batches:
        server.report(batch)
    before = contents()
    answers = [server.report(batch)["success"]["1"]["Status"] for batch in batches]
    assert contents() == before
    assert answers == [None, None, "Done"]


def test_a_late_report_is_logged_in_its_place_and_changes_no_status(serve):
    server = serve()
    server.report({1: said("Running", "a"), 5: said(None, "c")})
    assert server.report({3: said("Failed")})["success"]["1"]["Status"] is None
    assert server.job(1, ["Status", "MinorStatus"]) == {"Status": "Running", "MinorStatus": "c"}
    assert server.log("Status", "MinorStatus", "StatusTime")[3:] == [
        ("Running", "a", shown(1)),
        ("Failed", "a", shown(3)),
        ("Running", "c", shown(5)),
    ]
    server.report({5: "Done"})  # a report at the watermark is not late
    assert crs() == "DONE"


def test_an_illegal_report_keeps_the_status_and_sets_the_rest(serve):
    server = serve()
    server.report({1: said("Completing", "x"), 2: "Checking", 3: said("Done", "y")})
    assert server.log("Status", "MinorStatus", "Source")[3:] == [
        ("Matched", minor, "JobWrapper(SM)") for minor in "xxy"
    ]
    assert crs() == "SUBMITTED"


def test_force_skips_the_table_but_not_the_watermark(serve):
    server = serve()
    server.report({5: "Done"})
    server.report({4: "Done"}, force=True)
    assert server.status() == "Matched"
    server.report({5: "Done"}, force=True)
    assert (server.status(), crs(), len(server.log())) == ("Done", "DONE", 6)


@pytest.mark.parametrize(("status", "force"), [("Running", True), ("Deleted", False)])
def test_a_move_that_gridfleet_cannot_make_is_refused_whole(serve, status, force):
    server = serve()
    refusal = server.report({1: "Running", 2: "Done", 3: status}, status=404, force=force)
    assert status in refusal["detail"]["failed"]["1"]["detail"]
    assert server.log() == HANDED_OUT


def test_unknown_jobs_fail_one_by_one(serve):
    server, running = serve(), {at(1): said("Running")}
    unknown = {"8": {"detail": "Not found"}}
    mixed = server.call("PATCH", "status", {1: running, 8: running}, 200)
    assert (list(mixed["success"]), mixed["failed"]) == (["1"], unknown)
    assert server.report({1: "Running"}, 8, 404) == {"detail": {"success": {}, "failed": unknown}}
    assert server.reschedule(8, 400) == {"detail": {"success": {}, "failed": unknown}}
    server.beat(8, 404)


def test_a_heartbeat_starts_the_job_and_brings_a_kill_once(serve):
    server = serve()
    assert server.beat() == []
    assert server.log("Status", "Source")[-1] == ("Running", "Heartbeat")
    server.report({1: said(None, "dated long before the heartbeat")})
    assert server.job()["MinorStatus"] == "dated long before the heartbeat"
    run("job", "kill", 1)
    assert server.status() == "Killed"
    assert server.beat() == [{"job_id": 1, "command": "Kill", "arguments": ""}]
    assert server.beat() == server.beat(2) == []
    server.report({2: "Done"})
    assert (server.status(), crs()) == ("Killed", "KILLED")


def test_a_job_that_is_reset_and_submitted_waits_for_a_wrapper_again(serve):
    server = serve()
    run("job", "kill", 1)
    run("job", "reset", 1)
    server.report({1: "Running"})
    assert crs() == "CREATED"
    run("job", "submit", 1)
    assert server.status() == "Matched"
    server.report({2: "Running", 3: "Done"})
    assert crs() == "DONE"


def test_the_fourth_reschedule_fails_the_job_and_a_reset_starts_the_count_again(serve):
    server = serve(EXTERNAL + '[daemons.job_wrapper]\nreschedule_delays = ["1h"]')
    server.report({1: "Running", 2: "Failed"})
    server.report({3: "Rescheduled"})
    for count in (1, 2, 3):
        entry = server.reschedule()["success"]["1"]
        assert (entry["Status"], entry["RescheduleCounter"]) == ("Received", count)
        assert server.log("Status", "MinorStatus")[-3] == ("Received", "Job Rescheduled")
        assert (server.status(), crs()) == ("Matched", "SUBMITTED")
        server.report({10 * count: "Running", 10 * count + 1: "Rescheduled"})
    refusal = server.reschedule(status=400)["detail"]["failed"]["1"]
    assert refusal == {"detail": "Maximum number of reschedules exceeded (3)"}
    assert server.log("Status", "MinorStatus")[-1] == ("Failed", "Maximum of reschedulings reached")
    assert crs() == "ERROR"
    assert server.reschedule(reset_jobs=True)["success"]["1"]["RescheduleCounter"] == 0
    server.report({50: "Running", 51: "Done"})
    assert crs() == "DONE"
    server.reschedule(status=400)


def test_reports_alone_can_bring_a_failed_job_to_a_new_run(serve):
    server = serve()
    statuses = ["Failed", "Rescheduled", "Waiting", "Matched", "Running", "Done"]
    for second, status in enumerate(statuses):
        server.report({second: status})
    assert crs() == "DONE"


def test_stall_timers_spare_external_jobs_unless_asked(serve):
    timers = (
        "[daemons.stalled_job_agent]\ninterval = '1m'\nstalled_after = '1h'\nfailed_after = '3h'"
    )
    watched = '[[jobs]]\nname = "watched"\nexternal = true\nstall_timers = true\n'
    server = serve(EXTERNAL + watched + timers)
    for job in (1, 4):
        server.report({1: "Running"}, job)
    resume("--until", "90m")
    assert (server.status(1), server.status(4)) == ("Running", "Stalled")
    server.beat(4)
    assert server.status(4) == "Running"
    resume()
    assert (crs(1), crs(4), server.status(1)) == ("RUNNING", "ERROR", "Running")
    failed = [row for row in ask("history", "report", "watched") if row["to_state"] == "Failed"]
    assert failed[0]["time"] == (90 + 180) * 60


def test_an_outage_of_diracx_holds_for_clients(serve):
    server = serve(EXTERNAL + '[[faults]]\nkind = "outage"\ntarget = "diracx"\nduration = "1h"')
    assert server.http.post("/api/jobs/search").headers["Retry-After"] == "10"
    server.report({1: "Running"}, status=503)
    run("daemon", "submitd", "--once", "--advance", "1h")
    assert server.log() == HANDED_OUT


def test_a_client_kills_and_reschedules_the_fleets_own_jobs_but_does_not_speak_for_them(serve):
    server = serve('[[jobs]]\nstate = "RUNNING"\nruntime = "1h"')
    server.report({1: "Done"}, status=404)
    server.beat(status=403)
    server.reschedule(status=400)
    assert server.report({1: "Killed"})["success"]["1"]["Status"] == "Killed"
    assert (server.status(), crs()) == ("Killed", "KILLED")
    server.reschedule()
    assert server.status() == "Received"
    assert resume(status=0)["states"]["job"] == {"DONE": 1}
    assert server.job()["RescheduleCounter"] == 1
    assert server.log().count("Killed") == 1
    assert "1970-01-01T01" < server.job()["LastUpdateTime"] < "1970-01-01T02"


def test_keys_that_cannot_apply_to_an_external_job_are_named(serve):
    serve(EXTERNAL + 'runtime = "5m"')
    assert "jobs.ext is external, so these have no effect: runtime." in ask("status")["notices"]
    for keys in ("stall_timers = true", "external = true\nlocal = true"):
        Path("bad.toml").write_text(f"[[jobs]]\n{keys}")
        assert "bad.toml: jobs.job." in run("init", "bad.toml", "--force", status=2).stderr


def test_search_pages_as_diracx_does(serve):
    http = serve("[[jobs]]\ncount = 250\nexternal = true").http
    for query, status, span, first in [
        ({}, 206, "jobs 0-99/250", [1]),
        ({"page": 3}, 206, "jobs 200-249/250", [201]),
        ({"page": 4}, 416, "jobs */250", []),
        ({"per_page": 250}, 200, None, [1]),
    ]:
        reply = http.post("/api/jobs/search", params=query)
        assert (reply.status_code, reply.headers.get("Content-Range")) == (status, span)
        assert [row["JobID"] for row in reply.json()[:1]] == first


def test_no_pattern_makes_a_search_backtrack(serve):
    """An engine that backtracks would try 2**60 ways to match each name."""
    server = serve(f'[[jobs]]\nname = "{"a" * 60}"\ncount = 2\nexternal = true')
    for operator, pattern, count in [
        ("regex", r"^(\w+)+$", 0),
        ("regex", r"^(\w+)+/2$", 1),
        ("like", "%a" * 30 + "%b", 0),
    ]:
        spec = {"parameter": "JobName", "operator": operator, "value": pattern}
        assert len(server.search(search=[spec])) == count


def test_search_and_summary_filter_sort_and_group(serve):
    server = serve()
    server.report({1: "Running"}, job=2)
    for parameter, operator, given, found in [
        ("Status", "eq", "Matched", [1, 3]),
        ("Status", "neq", "Matched", [2]),
        ("Status", "eq", "' OR 1 --", []),
        ("JobID", "gt", "1", [2, 3]),
        ("JobID", "lt", 2, [1]),
        ("JobName", "like", "%/3", [3]),
        ("JobName", "not like", "%/3", [1, 2]),
        ("JobName", "regex", "[12]$", [1, 2]),
        ("JobID", "in", ["3", "1"], [1, 3]),
        ("JobID", "not in", [3], [1, 2]),
        ("StartExecTime", "eq", "2026-01-05", [2]),
        ("StartExecTime", "gt", "2026-01-05 10:00", []),
        ("StartExecTime", "gt", "2026-01-05 10:00:00+00:00", [2]),
    ]:
        key = "values" if isinstance(given, list) else "value"
        spec = {"parameter": parameter, "operator": operator, key: given}
        rows = server.search(parameters=["JobID"], search=[spec])
        assert rows == [{"JobID": job} for job in found], spec
    by_status = [{"parameter": "Status", "direction": "desc"}]
    assert [row["JobID"] for row in server.search(sort=by_status)] == [2, 1, 3]
    statuses = server.search(parameters=["Status"], sort=by_status, distinct=True)
    assert statuses == [{"Status": "Running"}, {"Status": "Matched"}]
    assert server.call("POST", "summary", {"grouping": ["Status"]}, 200) == [
        {"Status": "Matched", "count": 2},
        {"Status": "Running", "count": 1},
    ]


def test_a_malformed_body_gets_a_4xx_and_changes_nothing(serve):
    http, before, good = serve().http, contents(), {at(1): said("Running")}

    def where(parameter, operator, value):
        return {"search": [{"parameter": parameter, "operator": operator, "value": value}]}

    for route, body, status in [
        ("status", {1: good, 2: {"2026-01-05 10:00:00": {}}}, 400),
        ("status", {1: {"2026-01-05 10:00:00+01:00": {}}}, 400),
        ("status", {1: {"0001-01-01 00:00:00+23:59": {}}}, 400),
        ("status", {1: {"0000-01-01 00:00:00Z": {}}}, 422),
        ("status", {1: {"2026-02-30 10:00:00Z": {}}}, 422),
        ("status", {1: {at(1): said("RUNNING")}}, 422),
        ("status", {1: {at(1): said("Running", "\ud800")}}, 422),
        ("status", {2**63: good}, 422),
        ("status", {"\ud800": good}, 422),
        ("heartbeat", {1: {"Vsize": math.nan}}, 422),
        ("heartbeat", {1: {"Vsize": 10**400}}, 422),
        ("heartbeat", {1: {"Unknown": 1}}, 422),
        ("reschedule", {"job_ids": [10**30]}, 422),
        ("reschedule", {"job_ids": [math.inf]}, 422),
        ("search", {"parameters": ["job.key"]}, 400),
        ("search", {"sort": [{"parameter": "1; --", "direction": "asc"}]}, 400),
        ("search", where("JobID", "eq", "9" * 30), 400),
        ("search", where("JobName", "eq", "\udc00"), 422),
        ("search", where("JobName", "regex", "(" * 5000), 400),
        ("search", where("JobName", "regex", "a{1001}"), 400),
        ("search", where("JobName", "regex", r"(a)\1"), 400),
        ("search", where("JobName", "regex", "(.?){999}" * 1000), 400),
        ("search", where("EndExecTime", "gt", "yesterday"), 400),
        ("search?page=0", {}, 422),
        (f"search?page={10**30}", {}, 422),
        ("summary", {"grouping": ["LoggingInfo"]}, 400),
    ]:
        reply = http.request(
            "PATCH" if route in ("status", "heartbeat") else "POST",
            f"/api/jobs/{route}",
            content=json.dumps(body),
            headers={"Content-Type": "application/json"},
        )
        assert reply.status_code == status, (route, body, reply.text)
    assert contents() == before


def test_any_batches_of_reports_leave_the_status_that_diracs_own_code_gives(serve):
    jobs, draw = range(1, 21), random.Random(1)
    server = serve(f"[[jobs]]\ncount = {len(jobs)}\nexternal = true")
    words = [None, *["Running"] * 4, "Completing", "Completed", "Done", "Failed", "Failed"]
    words += ["Rescheduled", "Rescheduled", "Received", "Waiting", "Matched", "Stalled"]
    expected, watermarks = dict.fromkeys(jobs, "Matched"), dict.fromkeys(jobs, 0)
    unused = {job: sorted(range(60), key=lambda s: s + draw.gauss(0, 2)) for job in jobs}
    for _ in range(8):
        batches = {job: {unused[job].pop(0): draw.choice(words) for _ in "ab"} for job in jobs}
        body = {j: {at(s): said(word) for s, word in batch.items()} for j, batch in batches.items()}
        server.call("PATCH", "status", body, 200)
        for job, batch in batches.items():
            for second in sorted(second for second in batch if second >= watermarks[job]):
                current = expected[job].replace("Stalled", "Running")
                state = JobsStateMachine(current).getNextState(batch[second] or current)
                expected[job], watermarks[job] = state["Value"], second
        assert {row["JobID"]: row["Status"] for row in server.search()} == expected
