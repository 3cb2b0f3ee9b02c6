"""Runs commands in this process, on the database t.db."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from click.testing import CliRunner

from gridfleet.cli.main import main


def run(*arguments, status=0):
    result = CliRunner().invoke(
        main, [*map(str, arguments), "--db", "t.db"], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result


def ask(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status).stdout)


def refusal(*arguments):
    """The message of a command that must be refused, and leave the history as it was."""
    before = ask("history")
    message = run(*arguments, status=2).stderr
    assert ask("history") == before
    return message


def init(text=""):
    Path("s.toml").write_text(text)
    run("init", "s.toml")


def contents():
    with closing(sqlite3.connect("t.db")) as db:
        return list(db.iterdump())
