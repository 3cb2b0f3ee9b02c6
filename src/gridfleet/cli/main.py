"""The `gridfleet` command."""

import gc
import importlib
import keyword
import sqlite3
import sys
from typing import Any

import click

from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.terminal import protect_streams

# Each command is in the module of its name, which is imported only when the command is run.
# That keeps `--help` quick.
_COMMANDS = {
    "up": "Launch the whole fleet, one process per daemon.",
    "soak": "Run the fleet on virtual time, and report on its timings.",
    "import": "Write a scenario from your own logs and configuration.",
    "init": "Make a test database, in which nothing has run yet.",
    "daemon": "Run one daemon against a database.",
    "status": "Summarise a database, live or stopped.",
    "history": "List the changes of state in a run.",
    "why": "Say why work has not finished, and what would free it.",
    "report": "Write one HTML file about a run, a sweep or a tuning.",
    "serve": "Serve a run's pages, and stand in for DiracX and ReqMgr2.",
    "set": "Change a setting, a failure rate or the speed in mid-run.",
    "outage": "Start or end an outage in mid-run.",
    "check": "Validate a scenario, and check its timers and its load.",
    "sweep": "Soak every combination of some settings, and compare them.",
    "tune": "Search for the best policy, and confirm it on unseen seeds.",
    "compare": "Show what differs between two runs.",
    "verify": "Check that nothing was lost or done twice.",
    "chaos": "Inject random faults, and check the invariants of every run.",
    "request": "Submit, drive and show requests.",
    "task": "Resubmit or kill a CRAB task.",
    "job": "Create, drive and show CRS jobs.",
    "migrate": "Bring an old database to the present format, for sqlite3.",
    "scenarios": "List the bundled scenarios and presets.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        name = f"{cmd_name}_" if keyword.iskeyword(cmd_name) else cmd_name
        command: click.Command = getattr(importlib.import_module(f"gridfleet.cli.{name}"), name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def main(self, *arguments: Any, **options: Any) -> Any:
        protect_streams()
        gc.set_threshold(20_000)  # at Python's 700, the collector takes 2% of a soak and of a start
        try:
            try:
                return super().main(*arguments, **options)
            finally:
                sys.stdout.flush()  # while a failure to write can still be reported
        except BadInput as error:
            _fail(2, str(error))
        except RunFailed as error:
            _fail(1, str(error))
        except sqlite3.DatabaseError as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                _fail(2, f"the database is damaged: {error}")
            if not name.startswith(("SQLITE_BUSY", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READ")):
                raise
            _fail(1, f"cannot write the database: {error}. What was committed is intact.")


def _fail(status: int, message: str) -> None:
    click.echo(f"gridfleet: {message}", err=True, color=True)
    sys.exit(status)


# `color` keeps click from cutting escape sequences out of text, so that they are spelled out.
@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "color": True}
)
@click.version_option(package_name="gridfleet")
def main() -> None:
    """Simulate a grid production system: WMCore, CRAB3 and ASO, CRS and DIRAC in one pipeline.

    \b
    The exit status is the first of these that applies:
      2  The input was bad, and nothing was changed.
      1  The program failed.
      3  An invariant or an expectation failed.
      4  Work was left stuck, set aside, stopped or cut off.
      0  None of these. A failed job or transfer is an outcome, not an error.
    """
