"""The command `gridfleet import`: its files, its refusals, and measured beside simulated."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from support import soak
from support.commands import ask, refusal, run
from support.fts_logs import Model, message, write_log

from gridfleet.common.retry import mentions
from gridfleet.daemons.reporter import Reporter
from gridfleet.importers import source
from gridfleet.scenario.loader import load_scenario

LINE = json.dumps(message(1, 0, 60)) + "\n"


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"[ ]\n", "is empty"),
        (b"\nDear colleagues\n", "line 2: 'Dear colleagues' is of an unknown kind; expected FTS"),
        ((LINE * 2 + LINE[:70]).encode(), "line 3: the last record is cut off"),
        ((LINE + LINE[:70] + "\n" + LINE * 2).encode(), "line 2: is not JSON"),
        ((LINE + '{"file_state": "ACTIVE"}').encode(), "line 2: is one of FTS's state messages"),
        ((LINE + '{"ClusterId": 1}').encode(), "line 2: is a record with no t_final"),
        ((LINE + "7\n").encode(), "line 2: '7' is not a JSON object"),
        (LINE.replace("1001", '"big"').encode(), "line 1: f_size: 'big' is not a number"),
        (LINE.replace("dst_url", "url").encode(), "line 1: no message can be used: they have no"),
        (
            gzip.compress(LINE.encode(), mtime=0)[:-12],
            "the gzip file is cut off, at or after line 1",
        ),
        (b"\xff\xfe{\x00", "is not UTF-8"),
        (b'{"a":' + b"[" * 200_000, "line 1: has a record that is nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_file_line_and_cause_and_writes_nothing(content, cause):
    Path("log").write_bytes(content)
    assert f"log: {cause}" in refusal("import", "log", "-o", "s.toml", db=None)
    assert list(files()) == ["log"]


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("importers.fts.MAX_RECORDS", 2, "line 3: passes the limit of 2 messages"),
        ("importers.source.MAX_CHARACTERS", 10, "line 1: passes the limit of"),
    ],
)
def test_input_past_a_limit_is_refused(limit, value, cause, monkeypatch):
    monkeypatch.setattr(f"gridfleet.{limit}", value)
    Path("log").write_text(LINE * 4)
    assert cause in refusal("import", "log", db=None)


def test_records_and_their_lines_do_not_depend_on_where_a_read_ends(monkeypatch):
    Path("log").write_text(json.dumps([message(n, 0, 1) for n in range(3)], indent=1))
    whole = list(source.Source(Path("log")).records())
    assert [line for line, _ in whole] == [2, 14, 26]
    monkeypatch.setattr(source, "_CHUNK", 7)
    assert list(source.Source(Path("log")).records()) == whole


@pytest.mark.parametrize("existing", ["s.toml", "s.files.csv"])
def test_only_force_replaces_a_file(existing):
    write_log([message(1, 0, 60)])
    Path(existing).write_text("mine")
    before = files()
    assert f"{existing}: exists" in refusal("import", "log.jsonl", "-o", "s.toml", db=None)
    assert files() == before
    run("import", "log.jsonl", "-o", "s.toml", "--force", db=None)
    assert Path(existing).read_text() != "mine"


@pytest.mark.parametrize("name", ["s.toml", "s.files.csv"])
def test_force_never_replaces_an_input(name):
    Path(name).write_text(LINE)
    assert "is an input" in refusal("import", name, "-o", "s.toml", "--force", db=None)
    assert files() == {name: LINE.encode()}


def test_force_never_replaces_a_database_with_a_scenario_or_a_report():
    write_log([message(1, 0, 60)])
    for name in ("a.db", "b.db"):
        run("init", "retry-soak", "--db", name)
    before = files()
    assert "is a database" in refusal("import", "log.jsonl", "-o", "a.db", "--force", db=None)
    assert "is the database" in refusal("report", "-o", "a.db", "--force", db="b.db")
    assert files() == before


def test_a_scenario_that_would_not_load_leaves_the_old_one_whole():
    run("import", write_log([message(1, 0, 60)]), "-o", "s.toml", db=None)
    write_log([message(1, 0, 60, link=("fts", "B"))])
    before = files()
    assert "no valid scenario" in refusal("import", "log.jsonl", "-o", "s.toml", "--force", db=None)
    assert files() == before


def test_attempts_are_joined_across_files():
    first = write_log([message(1, 0, 60, "timed out")], "monday")
    report = ask("import", write_log([message(1, 660, 700)], "tuesday"), first, db=None)
    assert report["inferred"][0].startswith("2 attempts are at 1 file")


def test_a_long_list_goes_into_a_file_beside_the_scenario():
    log = [message(n, 0, 60, link=(f"S{n}", "B")) for n in range(40)]
    run("import", write_log(log), "-o", "s.toml", db=None)
    assert "S39" not in Path("s.toml").read_text()
    assert ask("init", "s.toml")["states"]["transfer"] == {"NEW": 40}


def test_the_summary_and_the_report_show_measured_beside_simulated():
    model = Model(files=100, hours=12)
    run("import", write_log(model.log()), "-o", "a/s.toml", db=None)
    shutil.move("a", "b")
    text = run("soak", "b/s.toml", "--seed", 7).stdout
    summary = ask("status")
    lost = {"metric": "file.lost", "measured": model.lost()}
    assert lost | {"simulated": summary["metrics"]["file.lost"]} in summary["measured"]
    run("report", "-o", "r.html")
    for shown in (text, Path("r.html").read_text()):
        assert "Measured beside simulated" in shown
        assert "what-if" not in shown


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"retry.transfer.cooloff": "30m"}, "retry.transfer.cooloff is 30m (imported: 2h)"),
        ({"faults": [{"name": "mit", "target": "MIT"}]}, "faults.mit is new"),
    ],
)
async def test_a_setting_that_differs_from_the_imported_one_makes_a_what_if(change, said):
    run("import", write_log([message(1, 0, 60)]), "-o", "s.toml", db=None)
    assert (
        (await soak("s.toml", change)).summary.notices[0].startswith(f"This is a what-if: {said}.")
    )


@pytest.mark.parametrize(
    ("config", "error", "is_retried"),
    [
        ("config.Data.splitting = 'FileBased'", "checksum mismatch", True),  # not by crab-today
        ("config.RetryManager.pollInterval = 60", "permission denied", False),  # wmagent would
    ],
)
def test_the_log_and_not_a_preset_says_which_errors_are_retried(config, error, is_retried):
    log = [message(n, n * 600, n * 600 + 5, error if n % 3 else "timeout") for n in range(0, 60, 2)]
    log += [message(n, n * 600, n * 600 + 5) for n in range(1, 60, 2)]
    retried = [n for n in range(0, 60, 2) if is_retried or n % 3 == 0]
    log += [message(n, n * 600 + 3605, n * 600 + 3610) for n in retried]
    log += [message(99, 10**5, 10**5 + 5)]
    Path("config.py").write_text(config)
    run("import", write_log(log), "config.py", "-o", "s.toml", db=None)
    permanent = load_scenario("s.toml").scenario.table_of(Reporter).permanent_errors
    assert mentions(f"Error: {error}", permanent) != is_retried


def test_a_time_limit_makes_no_what_if():
    run("import", write_log([message(1, 0, 60)]), "-o", "s.toml", db=None)
    assert ask("soak", "s.toml", "--until", "1d")["what_if"] == []


@pytest.mark.parametrize("command", ["soak", "check", "sweep", "chaos", "tune --vary until=1h"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.jsonl.gz", gzip.compress(LINE.encode(), mtime=0)),
        ("history.json", b'[{"ClusterId": 1, "QDate": 1700000000}]'),
        ("crabConfig.py", b"import os\nconfig.Data.splitting = 'FileBased'\n"),
    ],
    ids=["fts", "condor", "crab"],
)
def test_a_log_or_configuration_given_as_a_scenario_is_sent_to_import(command, name, content):
    Path(name).write_bytes(content)
    assert f"gridfleet import {name}" in refusal(*command.split(), name, db=None)


def test_an_edit_of_the_scenario_makes_a_what_if_too():
    run("import", write_log([message(1, 0, 60)]), "-o", "s.toml", db=None)
    text = Path("s.toml").read_text()
    Path("s.toml").write_text(text.replace("max_attempts = 3", "max_attempts = 5"))
    changed = {"key": "retry.transfer.max_attempts", "imported": "3", "value": "5"}
    assert ask("soak", "s.toml")["what_if"] == [changed]


async def test_a_jobs_wait_runs_from_its_creation_to_its_first_start():
    wrapper = {"import_time": "0s", "export_time": "0s"}
    table = {"sites": [{"name": "A", "slots": 1}], "jobs": [{"count": 3, "runtime": "1h"}]}
    table |= {"grid": {"wrapper": wrapper}, "daemons": {"submitd": {"q_empty": 100, "q_full": 100}}}
    metrics = (await soak(table)).metrics
    assert (metrics["job.wait.p50"], metrics["job.wait.max"]) == (3600, 7200)
