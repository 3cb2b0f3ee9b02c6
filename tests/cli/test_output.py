"""What is printed cannot control the terminal, and a closed pipe changes no exit status."""

import csv
import io
import os
import pty
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import structlog
from rich.console import Group
from rich.live import Live
from rich.text import Text
from support.commands import argv, ask, init, run

from gridfleet.cli import output
from gridfleet.common.logs import Logging
from gridfleet.common.terminal import escape, protect_streams

TEXT = "a\x1b[8mb\x1b]0;c\x9b2Jd"
SPELLED = r"a\x1b[8mb\x1b]0;c\x9b2Jd"
IN_TOML = r"a\u001b[8mb\u001b]0;c\u009b2Jd"
ONE_JOB = "jobs = [{ count = 1 }]"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (TEXT, SPELLED),
        ("\0\a\b\x7f", r"\x00\x07\x08\x7f"),
        ("failed\rdone", r"failed\rdone"),
        ("\u202egpj.exe", r"\u202egpj.exe"),
        (os.fsdecode(b"\x9b"), r"\udc9b"),
        ("Zürich ✓\t東京\r\n\n", "Zürich ✓\t東京\r\n\n"),
    ],
    ids=ascii,
)
def test_only_what_a_terminal_would_act_on_is_spelled_out(text, shown):
    assert escape(text) == shown


def test_errors_spell_out_a_key_a_files_name_and_an_argument():
    Path("s.toml").write_text(f'"{IN_TOML}" = 1')
    for arguments in (["init", "s.toml"], ["init", f"{TEXT}.toml"], ["verify", TEXT]):
        assert SPELLED in run(*arguments, status=2).stderr


def test_history_spells_out_a_reason_but_json_and_a_csv_file_keep_it():
    init(ONE_JOB)
    with closing(sqlite3.connect("t.db")) as db, db:
        db.execute("UPDATE move SET reason = ?", [f"{TEXT}\nforged"])
    lines = run("history").stdout.splitlines()
    assert all(rf"{SPELLED}\nforged" in line for line in lines)
    reasons = [row["reason"] for row in csv.DictReader(io.StringIO(run("history", "--csv").stdout))]
    assert reasons == [row["reason"] for row in ask("history")] == [f"{TEXT}\nforged"] * len(lines)


@contextmanager
def on_a_terminal(monkeypatch):
    """Yields a list, which afterwards holds all that the terminal received."""
    screen, device = pty.openpty()
    received = []
    with (
        os.fdopen(screen, "rb", 0) as reader,
        os.fdopen(device, "w") as stream,
        monkeypatch.context() as m,
    ):
        m.setenv("TERM", "xterm")
        m.delenv("NO_COLOR", raising=False)
        m.setattr(sys, "stdout", stream)
        m.setattr(sys, "stderr", stream)
        protect_streams()
        yield received
        print("END", flush=True)
        data = b""
        while b"END" not in data:
            data += reader.read(65536)
        received.append(data.decode())


def _table():
    table = output.table("heading", "state")
    table.add_row(TEXT, Text("FAILED", "red"))
    output.show(table)


def _live_display():
    with Live(console=output.console(stderr=True), auto_refresh=False) as live:
        live.update(Group(Text.assemble((TEXT, "bold"), " runs")), refresh=True)


def _log():
    Logging(colour=True).install()
    try:
        raise ValueError(TEXT)
    except ValueError:
        structlog.get_logger().error(TEXT, name=TEXT, exc_info=True)
    finally:
        Logging().install()


@pytest.mark.parametrize("display", [_table, _live_display, _log])
def test_a_terminal_gets_our_colours_and_none_of_a_users_sequences(monkeypatch, display):
    with on_a_terminal(monkeypatch) as received:
        display()
    assert SPELLED in received[0]
    assert "\x1b[1m" in received[0]
    assert not re.search("\x1b\\[8m|\x1b]|\x9b", received[0])


def test_csv_is_escaped_on_a_terminal(monkeypatch):
    with on_a_terminal(monkeypatch) as received:
        output.print_csv(["reason"], [[TEXT]])
    assert received[0].split() == ["reason", SPELLED, "END"]


@contextmanager
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as stream:
        yield stream


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["verify"], 3), (["history", "--json"], 0), (["history", "nonsense"], 2)],
    ids=str,
)
@pytest.mark.mostly_campaign
def test_a_closed_pipe_does_not_change_the_exit_status(arguments, status):
    init(ONE_JOB)
    with closing(sqlite3.connect("t.db")) as db, db:
        db.execute("UPDATE job SET state = state + 1")  # which its history does not explain
    with closed_pipe() as pipe:
        ended = subprocess.run(argv(*arguments, "--db", "t.db"), stdout=pipe, stderr=pipe)
    assert ended.returncode == status


def test_a_long_listing_stops_when_its_reader_has_gone(monkeypatch):
    rows = ([number] for number in range(1_000_000))
    with closed_pipe() as pipe, monkeypatch.context() as m:
        m.setattr(sys, "stdout", pipe)
        m.setattr(sys, "stderr", pipe)
        protect_streams()
        output.print_csv(["number"], rows)
    assert next(rows) < [100_000]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_that_does_not_fit_on_the_disk_is_a_failure():
    with Path("/dev/full").open("w") as full:
        ended = subprocess.run(argv("--version"), stdout=full, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 1
    assert ended.stderr == "gridfleet: cannot write the output: No space left on device\n"


def test_a_letter_that_the_terminal_lacks_is_spelled_out():
    Path("s.toml").write_text('jobs = [{ site_whitelist = "Z\\u00fcrich" }]')
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"Z\xfcrich" in subprocess.check_output(argv("check", "s.toml"), env=ascii_only)
