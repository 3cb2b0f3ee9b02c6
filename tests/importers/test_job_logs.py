"""Importing condor_history's output and the Standard Workload Format."""

import gzip
import json
import tomllib
from pathlib import Path

import pytest
from support.commands import ask, refusal

T0 = 1_700_000_000  # 2023-11-14 22:13:20 UTC
HEADER = f"; UnixStartTime: {T0}\n; MaxProcs: 2\n"


def swf(submitted, wait, runtime, *, status=1, cores=1, partition=-1):
    times = f"{submitted} {wait} {runtime}"
    return f"1 {times} {cores} -1 -1 -1 -1 -1 {status} 7 1 -1 1 {partition} -1 -1\n"


def ad(submitted, wait, runtime, **others):
    start = T0 + submitted + wait
    return {
        "Owner": "alice",
        "QDate": T0 + submitted,
        "JobStatus": 4,
        "JobStartDate": start,
        "JobCurrentStartDate": start,
        "RemoteWallClockTime": float(runtime),
        "RequestCpus": 1,
        "ExitCode": 0,
    } | others


def long(ads):
    def spell(value):
        return "undefined" if value is None else json.dumps(value)

    return "".join("".join(f"{k} = {spell(v)}\n" for k, v in ad.items()) + "\n" for ad in ads)


def imported(text, *options):
    """The report as one text, the trace's rows, and each site's slots."""
    Path("log").write_bytes(text if isinstance(text, bytes) else text.encode())
    report = ask("import", "log", "--force", *options, db=None)
    sites = tomllib.loads(Path("log.toml").read_text())["sites"]
    return (
        "\n".join(report["inferred"] + report["left_out"]),
        Path("log.jobs.csv").read_text().splitlines()[1:],
        {site["name"]: site.get("slots") for site in sites},
    )


QUEUE = [(0, 0, 100), (0, 0, 50), (10, 40, 100), (20, 80, 0)]
"""Submission, wait and runtime in a first-come queue with two slots."""


@pytest.mark.parametrize(
    "log",
    [
        gzip.compress((HEADER + "".join(swf(*job) for job in QUEUE)).encode()),
        json.dumps([ad(*job, CompletionDate=T0 + sum(job)) for job in QUEUE[::-1]], indent=1),
        long(ad(*job, CompletionDate=T0 + sum(job)) for job in QUEUE),
    ],
    ids=["swf", "json", "long"],
)
def test_a_first_come_queue_is_replayed_with_the_waits_that_it_had(log):
    imported(log)
    figures = {each.pop("metric"): each for each in ask("soak", "log.toml")["measured"]}
    assert figures["job.wait.mean"] == {"measured": 30, "simulated": 30}
    assert figures["job.wait.max"] == {"measured": 80, "simulated": 80}


@pytest.mark.parametrize("spell", [json.dumps, long])
def test_each_ad_is_replayed_or_counted_and_no_undefined_value_is_read_as_zero(spell):
    report, rows, slots = imported(
        spell(
            [
                ad(0, 5, 60, MATCH_EXP_JOBGLIDEIN_CMSSite="T2_A", RequestCpus=4, GlobalJobId="a"),
                ad(0, 5, 60, GlobalJobId="a"),
                ad(1, 5, 60, ExitCode=85, Chirp_CRAB3_Job_ExitCode=8021),
                ad(2, 5, 60, ExitCode=None, ExitBySignal=True, ExitSignal=9),
                ad(3, 5, 60, ExitCode=None, RequestCpus="/Expr(x)/"),
                ad(4, 5, 7260, JobCurrentStartDate=T0 + 9000, CommittedTime=60),
                ad(5, 5, 60, JobStatus=3, ExitCode=None, CompletionDate=0),
                ad(6, 5, 60, RemoteWallClockTime=None, CompletionDate=0),
                ad(7, 5, 60, JobUniverse=7),
                ad(8, 5, 60, JobStatus=2),
                {"QDate": T0, "JobStatus": 3, "RemoteWallClockTime": 0.0},
            ]
        )
    )
    assert rows == [
        *("0,T2_A,4,60,0", "1,pool,1,60,8021", "2,pool,1,60,137"),
        *("3,pool,,60,", "4,pool,1,60,0", "5,pool,1,60,143"),
    ]
    assert slots == {"T2_A": 1, "pool": 4}
    for words in (
        "listed a second",
        "with no runtime",
        "in the sched",
        "that had not",
        "that never",
    ):
        assert f"1 job {words}" in report
    for words in ("for 2.0 hours", "failure rate is set: 1.", "which get one: 1."):
        assert words in report
    assert "alice" not in Path("log.toml").read_text()


def test_a_replayed_job_runs_once_whatever_its_exit_code():
    imported(json.dumps([ad(0, 0, 60, ExitCode=code) for code in (0, 1, 222)]))
    ask("soak", "log.toml")
    starts = [row for row in ask("history") if row["to_state"] == "IMPORTING"]
    assert len(starts) == 3


def test_a_sites_name_stays_text():
    _, rows, _ = imported(json.dumps([ad(0, 0, 1, MATCH_EXP_JOB_Site="=cmd|{1-9}")]))
    assert rows == ["0,_cmd_1-9_,1,1,0"]


def test_an_swf_job_that_never_ran_is_counted_and_a_runtime_of_zero_is_kept():
    jobs = [swf(0, 1, 0), swf(1.5, -1, 2.25, status=0), swf(2, 1, 9, status=5)]
    jobs += [swf(3, 1, -1, status=5), swf(4, 1, -1), swf(5, 1, 9, status=2)]
    report, rows, _ = imported(HEADER + "".join(jobs))
    assert rows == ["0,cluster,1,0,0", "1.5,cluster,1,2.25,1", "2,cluster,1,9,143"]
    for words in ("1 job that never ran", "1 job with no runtime", "1 job listed", "leave out: 1"):
        assert words in report


def test_parallel_jobs_load_the_slots_as_they_loaded_the_processors():
    assert imported("; MaxProcs: 64\n" + swf(0, 0, 9, cores=8))[2] == {"cluster": 8}


PARTITIONS = "".join(swf(day * 86400, 0, 90_000, partition=p) for day in range(21) for p in (1, 2))


@pytest.mark.parametrize("begin", ["1w", "2023-11-21T22:13:20"])
def test_one_partition_and_one_week_can_be_taken(begin):
    options = "--partition", 2, "--from", begin, "--for", "1w"
    report, rows, slots = imported(HEADER.replace(": 2", ": 9") + PARTITIONS, *options)
    assert rows == [f"{day * 86400},partition-2,1,90000,0" for day in range(7)]
    assert slots == {"partition-2": 2}  # the header's 9 are those of both
    for words in ("21 jobs in other partitions", "14 jobs submitted outside", "empty sites: 1."):
        assert words in report


def test_a_partitions_slots_come_from_the_header_or_the_user():
    log = "; MaxProcs: 9 (4 5)\n" + PARTITIONS
    assert imported(log)[2] == {"partition-1": 4, "partition-2": 5}
    assert imported(log, "--partition", 1, "--slots", 3)[2] == {"partition-1": 3}


@pytest.mark.parametrize(
    ("log", "options", "words"),
    [
        (HEADER, [], "log: has no jobs"),
        (HEADER + swf(0, 0, 1) + "2 5 0", [], "log: line 4: is cut off"),
        (HEADER + swf(0, "x", 1), [], "log: line 3: 'x' is not a number"),
        (HEADER + swf(0, "nan", 1), [], "log: line 3: has a number that is not finite"),
        (HEADER + swf(0, 0, -1), [], "only 1 job with no runtime"),
        (HEADER + PARTITIONS, ["--partition", 3], "has partition-1 and partition-2"),
        (HEADER + PARTITIONS, ["--from", "9w"], "only 42 jobs submitted outside"),
        (HEADER + PARTITIONS, ["--slots", 3], "--slots is for one site"),
        (PARTITIONS, ["--from", "2023-11-21"], "no UnixStartTime"),
        (long([ad(0, 0, 1)]) + "JobStatus = 4\nOwn", [], "log: line 11: 'Own' is cut off"),
        (long([ad(0, 0, 1)]) + "JobStatus = 4\n", [], "from line 10, is cut off"),
        (long([ad(0, 0, 1)]), ["--partition", 1], "--partition is only for"),
        (json.dumps(ad(0, 0, 1)) + '\n{"f_size": 1}', [], "log: line 2: is not a job's ad"),
        (json.dumps(ad(0, 0, 1, QDate=T0 * 1000)), [], "log: line 1: qdate is past the limit"),
    ],
    ids=range(14),
)
def test_a_bad_log_is_refused_with_its_line_and_cause(log, options, words):
    Path("log").write_text(log)
    assert words in refusal("import", "log", *options, db=None)
    assert [path.name for path in Path().iterdir()] == ["log"]
