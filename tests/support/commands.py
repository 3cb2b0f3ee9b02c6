"""Running the `gridfleet` command. `run` does so in this process, which saves a second a call."""

import asyncio
import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import tomli_w
from click.testing import CliRunner

from gridfleet.cli.main import main
from support import PATIENCE, query

DB = "t.db"


def run(*arguments, status=0, db=DB):
    """Adds `--db t.db`, unless the arguments name a database or `db` is None.

    `status` is the exit status that it must have, or a tuple of those that it may have.
    """
    words = list(map(str, arguments))
    if db and "--db" not in words:
        words += ["--db", db]
    invoke = partial(CliRunner().invoke, main, words, catch_exceptions=False)
    if _in_async_test():  # the command starts an event loop of its own
        with ThreadPoolExecutor() as thread:
            result = thread.submit(invoke).result()
    else:
        result = invoke()
    assert result.exit_code in (status if isinstance(status, tuple) else [status]), result.output
    return result


def _in_async_test():
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def ask(*arguments, **options):
    """What a command prints with `--json`."""
    return json.loads(run(*arguments, "--json", **options).stdout)


def refusal(*arguments, status=2, **options):
    """The message of a command that must fail, print no result, and leave t.db's history alone."""
    before = _history()
    result = run(*arguments, status=status, **options)
    assert (result.stdout, _history()) == ("", before)
    return result.stderr


def _history():
    return query(DB, "SELECT * FROM history") if Path(DB).exists() else None


def argv(*arguments):
    return [sys.executable, "-m", "gridfleet", *map(str, arguments)]


def run_in_subprocess(*arguments, status=0, **options):
    """For what needs a process of its own: a traceback, a resource limit or a hash seed.

    So does a command that handles signals, if an async test runs it. See also `fleets.Live`.
    """
    done = subprocess.run(
        argv(*arguments), capture_output=True, text=True, timeout=PATIENCE, check=False, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert status == 1 or "Traceback" not in done.stderr, done.stderr
    return done


def scenario_file(source, name="s.toml"):
    """Saves TOML text or a dict, and gives the file's name."""
    Path(name).write_text(source if isinstance(source, str) else tomli_w.dumps(source))
    return name


def init(source="", *arguments):
    run("init", scenario_file(source), *arguments)


def contents():
    with closing(sqlite3.connect(DB)) as db:
        return list(db.iterdump())
