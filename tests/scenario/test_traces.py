"""Work that comes from a trace."""

from pathlib import Path

import pytest
from support import HOUR, query, soak
from support.commands import ask, run, scenario_file

from gridfleet.common.errors import BadInput
from gridfleet.scenario.loader import load_scenario

FILES = "time,source,destination,size\n600,B,A,2000\n0,a,B,1000\n600,A,C,\n"
JOBS = "time,site,cores,runtime,exit_code\n0,A,4,3600,0\n0,A,1,1800,8021\n60,B,2,0,0\n"
FARM = {
    "sites": [{"name": "A", "slots": 1}, {"name": "B", "slots": 1}],
    "grid": {"wrapper": {"import_time": "0s", "export_time": "0s"}},
}


def traced(kind, text, **keys):
    Path("t.csv").write_text(text)
    return {kind: [{"name": "t", "trace": "t.csv", **keys}]}


def cells(kind, text, **keys):
    return load_scenario(traced(kind, text, **keys)).traces[0].cells


async def test_each_transfer_has_the_time_link_and_size_of_its_row():
    result = await soak(traced("transfers", FILES, at="1h", size="5kB"), db="t.db")
    rows = query("t.db", "SELECT name, created, source, destination, size FROM transfer")
    assert rows == [
        ("t/1", 3_600_000, "a", "B", 1000),
        ("t/2", 4_200_000, "B", "a", 2000),
        ("t/3", 4_200_000, "a", "C", 5000),
    ]
    assert result.summary.exit_status == 0
    assert "t.csv: Rows with no size take transfers.t.size: 1." in result.summary.notices


async def test_each_job_has_the_site_cores_runtime_and_exit_code_of_its_row():
    result = await soak(FARM | traced("jobs", JOBS), db="t.db")
    runs = "SELECT site, ends - started, exit_code FROM condor_run ORDER BY job"
    assert query("t.db", runs) == [("A", 3_600_000, 0), ("A", 1_800_000, 8021), ("B", 0, 0)]
    assert result.metrics["job.core_hours"] == 4.5
    assert result.summary.violations == []


async def test_the_entrys_site_lists_and_failure_rate_override_the_rows():
    await soak(FARM | traced("jobs", JOBS, site_blacklist=["A"], failure_rate=0), db="t.db")
    assert query("t.db", "SELECT DISTINCT site, exit_code FROM job") == [("B", 0)]


def test_a_run_resumes_to_the_same_history_without_the_file():
    name = scenario_file(FARM | traced("jobs", JOBS + f"{5 * HOUR},B,1,60,0\n"))
    whole = ask("soak", name, db="whole.db")
    run("soak", name, "--until", "2h", status=4)
    Path("t.csv").unlink()
    assert ask("soak", "--resume", "--until", "1d")["digest"] == whole["digest"]


@pytest.mark.parametrize(
    "times",
    [
        ("0", "90.5"),
        ("0:00:00", "0:01:30.5"),
        ("1700000000", "1700000090.5"),
        ("1700000000000", "1700000090500"),
        ("2024-03-01 00:00:00", "2024-03-01T01:01:30.5+01:00"),
    ],
)
def test_a_time_is_a_duration_or_counts_from_the_earliest_date(times):
    assert cells("jobs", "\n".join(["Time", *reversed(times)]))["time"] == [0, 90_500]


@pytest.mark.parametrize(
    "column", ["size\n2500000000", "size\n2.5GB", "Size (GB)\n2,5", "size (bytes)\n2.5e9"]
)
def test_a_size_is_in_bytes_unless_it_has_a_unit(column):
    heading, cell = column.split("\n")
    assert cells("transfers", f"time;{heading}\n0;{cell}")["size"] == [2_500_000_000]


def test_a_job_with_no_runtime_is_counted_and_not_read_as_zero():
    loaded = load_scenario(traced("jobs", "time,runtime\n0,60\n1,-1\n2,undefined\n"))
    assert loaded.scenario.jobs[0].count == 1
    assert "Rows with no runtime are left out: 2 (the first is row 3)." in loaded.notices[0]


async def test_a_job_that_never_ran_or_never_exited_is_counted_and_is_no_success():
    rows = "time,runtime,exit_code\n0,60,0\n1,0,undefined\n2,0,\n3,60,undefined\n4,0,8021\n"
    summary = (await soak(traced("jobs", rows))).summary
    assert summary.states["job"] == {"DONE": 1, "ERROR": 1}
    assert "Rows that never ran are left out: 2 (the first is row 3)." in summary.notices[0]
    assert "exit code is undefined are left out: 1 (the first is row 5)." in summary.notices[0]


def test_a_key_that_the_rows_replace_gets_a_notice():
    notices = load_scenario(FARM | traced("jobs", JOBS, runtime="2h")).notices
    assert notices == ["t.csv: Its rows have their own values, which replace jobs.t.runtime."]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (JOBS, {"rate": "1/h"}, "jobs.t.rate: a trace has its own times"),
        (JOBS, {"columns": {"cores": "cpus"}}, "t.csv: row 1: no column is called 'cpus'"),
        (JOBS, {"trace_summary": {"hash": "0"}}, "has other rows than it had"),
        ("time,site\n0,Z\n", {}, "jobs.t.trace: unknown site 'Z'"),
        ("time,cores\n0,0\n", {}, "row 2: cores: '0' is not a number of cores"),
        ("time\n45365.33\n45366.4\n", {}, "could be seconds or a spreadsheet's dates"),
        ("time\nsoon\n", {}, "row 2: time: 'soon' is not a duration"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(text, keys, message):
    with pytest.raises(BadInput, match=message):
        load_scenario(FARM | traced("jobs", text, **keys))


def test_check_sees_the_links_and_the_load_of_a_trace():
    def warnings(gap):
        rows = "".join(f"{n * gap},A,B\n" for n in range(300))
        table = traced("transfers", f"time,source,destination\n{rows}")
        name = scenario_file(table | {"grid": {"fts": {"slots_per_link": 1}}})
        return str(ask("check", name, db=None)["warnings"])

    assert "A->B" in warnings(gap=1)
    assert "A->B" not in warnings(gap=HOUR)
