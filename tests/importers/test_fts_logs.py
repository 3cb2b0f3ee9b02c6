"""What `gridfleet import` makes of FTS's completion messages."""

import gzip
import json
from pathlib import Path

import pytest
from support import quick_slice, soak
from support.fts_logs import HOUR, Model, message, write_log

from gridfleet.importers import import_files
from gridfleet.importers.fts_messages import error
from gridfleet.scenario.loader import load_scenario

FEW = [
    message(1, 0, 60, "timed out"),
    message(2, 30, 100),
    message(1, 660, 700),
    message(3, 40, 50, "timed out", ("DESY", "MIT")),
    message(3, 650, 660, "timed out", ("DESY", "MIT")),
    message(4, 5000, 5100),
]


def imported(messages, name="log.jsonl"):
    if not Path(name).exists():
        write_log(messages, name)
    report = import_files([Path(name)], Path("s.toml"), force=True)
    return load_scenario("s.toml").scenario, " ".join([*report.inferred, *report.left_out])


def test_attempts_at_one_file_are_one_arrival():
    scenario, _ = imported(FEW)
    assert Path("s.files.csv").read_text().splitlines()[1:] == [
        "0,CERN,MIT,1001",
        "30,CERN,MIT,1002",
        "40,DESY,MIT,1003",
        "5000,CERN,MIT,1004",
    ]
    figures = scenario.measured.figures
    assert (figures["file.lost"], figures["transfer.attempts.mean"]) == (1, 1.5)
    assert figures["file.latency.p50"] == 100
    assert (scenario.retry.transfer.cooloff, scenario.retry.transfer.max_attempts) == (600_000, 2)


def _old(each):
    numbers = {key: f"{value}.000000" for key, value in each.items() if isinstance(value, int)}
    return json.dumps(each | numbers) + "\x04\n"


FORMS = {
    "array": lambda log: json.dumps(log, indent=1),
    "wrapped": lambda log: "\r\n".join(json.dumps({"data": each, "metadata": {}}) for each in log),
    "twice wrapped": lambda log: json.dumps([{"_source": {"data": each}} for each in log]),
    "search": lambda log: json.dumps({"hits": {"hits": [{"_source": {"data": e}} for e in log]}}),
    "old": lambda log: "".join(map(_old, log)),
    "repeated and reversed": lambda log: json.dumps([*log, *reversed(log)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_log_gives_the_same_scenario(form):
    expected, _ = imported(FEW)
    Path("other").write_bytes(gzip.compress(FORMS[form](FEW).encode()))
    assert imported(FEW, "other")[0] == expected


def test_a_host_stands_for_its_site_unless_a_message_names_that():
    nameless = {"src_site_name": "", "dst_site_name": ""}
    log = [message(1, 0, 1), message(2, 0, 1, link=("DESY", "MIT"), **nameless)]
    assert [site.name for site in imported(log)[0].sites] == ["CERN", "MIT", "se.desy.org"]


def test_an_undefined_field_is_reported_and_not_read_as_zero():
    log = [*FEW, message(5, 0, 1, tr_timestamp_start=0), message(6, 9, 10, f_size=None)]
    scenario, said = imported(log)
    assert "messages that have no start or no end: 1 (the first is on line 7)" in said
    assert "Files of unknown size take the median, 1002B: 1." in said
    assert scenario.transfers[0].count == 5


def test_outages_become_faults_and_stay_out_of_the_background_rate():
    scenario, _ = imported(Model().log())
    found = [(f.target, f.at / 3.6e6, f.duration.fixed / 3.6e6) for f in scenario.faults]
    near = lambda hours: pytest.approx(hours, abs=0.3)  # noqa: E731
    assert found == [("*->MIT", near(5), near(5)), ("DESY->*", near(20), near(7))]
    attempts = Path("s.attempts.csv").read_text()
    assert "refused" not in attempts
    assert attempts.count("HTTP 500") / attempts.count("\n") == pytest.approx(0.05, abs=0.02)


def test_two_outages_with_a_short_recovery_between_them_stay_two():
    scenario, _ = imported(Model(outages=(("MIT", 5, 15), ("MIT", 16, 26))).log())
    assert [fault.target for fault in scenario.faults] == ["*->MIT", "*->MIT"]


@pytest.mark.parametrize("seed", quick_slice(range(20)))
@pytest.mark.parametrize("rate", [0.01, 0.3, 0.7])
def test_independent_failures_give_no_fault(rate, seed):
    model = Model(files=800, outages=(), failure_rate=rate, seed=seed)
    assert imported(model.log())[0].faults == ()


def test_files_that_always_fail_are_poison_and_no_outage():
    (fault,) = imported(Model(outages=(), bad_files=0.1).log())[0].faults
    assert (fault.kind, fault.rate) == ("poison", pytest.approx(0.1, abs=0.02))


@pytest.mark.parametrize(
    ("growth", "backoff", "hours"),
    [(1, "fixed", [1, 1, 1]), (2, "exponential", [1, 2, 4]), (3, "fixed", [1, 3, 9])],
)
def test_the_retry_policy_is_the_one_that_the_log_shows(growth, backoff, hours):
    model = Model(files=300, outages=(), failure_rate=0.5, growth=growth, attempts=4)
    policy = imported(model.log())[0].retry.transfer
    assert (policy.backoff, policy.max_attempts) == (backoff, 4)
    assert [policy.nominal_wait(k) / 1000 / HOUR for k in (1, 2, 3)] == hours


def test_a_file_that_awaits_its_retry_at_the_end_of_the_log_is_not_lost():
    scenario, said = imported([*FEW, message(5, 5000, 5050, "timed out")])
    assert scenario.measured.figures["file.lost"] == 1
    assert "1 file still awaiting a retry" in said


async def test_the_log_decides_which_errors_are_permanent():
    log = [
        *(
            message(1, 0, 10, "Permission denied", ("A", "B")),
            message(2, 0, 10, "gone", ("C", "B")),
        ),
        *(message(1, 610, 620, "Permission denied", ("A", "B")), message(3, 9000, 9010)),
    ]
    imported(log)
    assert (await soak("s.toml")).summary.attempts["transfer"] == {"1": 2, "2": 1}


@pytest.mark.parametrize(
    ("text", "group"),
    [
        ("HTTP 507 for davs://h.org:1094/a/b?x=1", "HTTP 507 for <url>"),
        ("open /store/user/jdoe/a.root: I/O error", "open <path> I/O error"),
        ("no route to se1.mit.edu:443 or 10.1.2.3", "no route to <name> or <name>"),
        ("[2001:db8::1]:443 timed out after 360 s", "<name> timed out after <n> s"),
        ("job 6f1c2a9e-aa1b-11ee-8c90-fa163e5a1b2c", "job <n>"),
        ("jdoe may not write", "<user> may not write"),
        ("denied to user=asmith", "denied to user <user>"),
        ("no mapping for /DC=ch/CN=Ann Smith: denied", "no mapping for <user> : denied"),
    ],
)
def test_errors_are_grouped_without_paths_hosts_ids_and_users(text, group):
    assert error(message(1, 0, 1, text)) == f"Error: {group}"


def test_no_path_or_user_reaches_any_file():
    imported([each | {"user_dn": "/CN=Jane Doe"} for each in Model(files=200).log()])
    written = "".join(path.read_text() for path in Path().glob("s.*"))
    assert [word for word in ("jdoe", "Doe", "/store", "out_", "10.0.0") if word in written] == []


async def test_a_copy_takes_the_outages_delay_to_fail():
    fault = {"target": "A->*", "duration": "1h", "delay": "20m"}
    table = {"faults": [fault], "transfers": [{"source": "A", "destination": "B"}]}
    result = await soak(
        table | {"daemons": {"fts_monitor": {"interval": "1s"}, "reporter": {"interval": "1s"}}}
    )
    (began, *_), (failed,) = (result.times("transfer", to=to) for to in ("ACQUIRED", "RETRY"))
    assert failed - began == 1200
