"""Options that several commands share."""

import asyncio
import math
import os
import shlex
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import click

from gridfleet.common.errors import BadInput
from gridfleet.common.logs import Logging
from gridfleet.common.units import parse_duration, spell_duration
from gridfleet.run import components, database
from gridfleet.run.listener import TOKEN
from gridfleet.scenario.loader import Loaded, load_scenario
from gridfleet.scenario.plugins import Plugin, read_plugins
from gridfleet.scenario.tables import read_change

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)
LOOPBACK = "127.0.0.1"


def duration(text: str) -> int:
    """click shows the name of this function, and of the next, in --help."""
    return parse_duration(text)


def number(text: str) -> float:
    if not (math.isfinite(value := float(text)) and 0 < value <= 1e9):
        raise ValueError(f"{text} is not between 0 and 1e9")
    return value


def _left_out(names: tuple[str, ...]) -> tuple[str, ...] | None:
    """None if `--without` is not given."""
    if "none" not in (name.strip().lower() for name in names):
        return names or None
    if len(names) > 1:
        raise BadInput("--without none leaves no daemon out, so it cannot go with another name")
    return ()


def combined(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """One decorator that does what these would do, written one below the other."""

    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def asynchronous(function: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    @wraps(function)
    def run(**arguments: Any) -> None:
        asyncio.run(function(**arguments))

    return run


json_output = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
changes = click.option(
    "--set", "changes", multiple=True, metavar="KEY=VALUE", help="Override a key of the scenario."
)
scenario = combined(
    click.argument("scenario", required=False),
    click.option(
        "--seed",
        type=click.IntRange(0, 10**15),
        metavar="N",
        help="Use this seed in place of the scenario's.",
    ),
    click.option("--until", type=duration, help="Stop at this simulated time, such as 30d."),
    changes,
)
fail_fast = click.option(
    "--fail-fast",
    is_flag=True,
    help="Check the invariants during the run, and stop at the first violation.",
)
speed = click.option(
    "--speed",
    type=number,
    help="Simulated seconds per wall second. The default is the latest that the run was "
    "given, or else the scenario's `speed`.",
)
broker = click.option(
    "--broker",
    metavar="URL",
    help="Use the MQTT broker at `mqtt[s]://[USER@]HOST:PORT`. Its password is taken from "
    "GRIDFLEET_BROKER_PASSWORD.",
)
without = click.option(
    "--without",
    multiple=True,
    metavar="NAME",
    callback=lambda _, __, names: _left_out(names),
    help="Run without this daemon. `up --resume` keeps them out, unless it is given others or "
    "`--without none`.",
)
resume = click.option(
    "--resume",
    is_flag=True,
    help="Continue the run in the database that --db or GRIDFLEET_DB names.",
)
plugins = click.option(
    "--plugin",
    "plugins",
    multiple=True,
    metavar="FILE.py",
    callback=lambda context, _, paths: () if context.resilient_parsing else read_plugins(paths),
    help="Execute this Python file, and use the daemons and backoffs that it defines.",
)
unplug = click.option(
    "--unplug",
    multiple=True,
    metavar="DAEMON",
    callback=lambda _context, _, names: tuple(map(components.daemon_key, names)),
    help="Stop using a plugin for this daemon: go back to the built-in one, if there is one.",
)

db_to_read = click.option(
    "--db",
    type=PATH,
    envvar="GRIDFLEET_DB",
    metavar="FILE",
    callback=lambda context, _, path: path or context.resilient_parsing or database.latest(),
    help="The database to read. The default is GRIDFLEET_DB, or else the latest under runs/.",
)
db_to_change = click.option(
    "--db",
    type=PATH,
    envvar="GRIDFLEET_DB",
    required=True,
    metavar="FILE",
    help="The database to change. GRIDFLEET_DB can name it instead.",
)
listening = combined(
    click.option(
        "--port",
        type=click.IntRange(0, 65535),
        default=0,
        metavar="N",
        help="The web server's port. The default is any free one.",
    ),
    click.option(
        "--host",
        default=LOOPBACK,
        metavar="ADDRESS",
        help="The web server's address. The default is 127.0.0.1, and any address beyond "
        "loopback needs a token.",
    ),
    click.option(
        "--token-file",
        type=PATH,
        metavar="FILE",
        help="A file with the token that every caller must give: 16 to 1,000 ASCII characters "
        f"with no spaces. {TOKEN} can hold the token instead.",
    ),
)


def logging(default: str) -> Callable[[F], F]:
    """Adds the log options, installs them, and passes them on as `logs`."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def run(log_level: str, log_format: str, **arguments: Any) -> None:
            colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
            logs = Logging(log_level, log_format == "json", colour)
            logs.install()
            function(logs=logs, **arguments)

        return run

    levels = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)
    formats = click.Choice(["console", "json"], case_sensitive=False)
    return combined(
        click.option(
            "--log-level",
            type=levels,
            default=default,
            help=f"The default is {default}. At info, each cycle that did something is logged.",
        ),
        click.option(
            "--log-format",
            type=formats,
            default="console",
            help="The format of the log, which goes to stderr.",
        ),
        decorate,
    )


@contextmanager
def suggesting_import(scenario: str | None) -> Iterator[None]:
    """If what fails to load as a scenario is a log or a configuration, the error says so."""
    try:
        yield
    except BadInput:
        from gridfleet.importers import importable_kind  # slow to load, and seldom needed

        if not scenario or scenario.lower().endswith(".toml"):
            raise
        if not (kind := importable_kind(Path(scenario))):
            raise
        raise BadInput(
            f"{scenario}: is not a scenario, and looks like {kind}; "
            f"try: gridfleet import {shlex.quote(scenario)}"
        ) from None


@dataclass(frozen=True)
class NewRun:
    """What the command line says about a scenario and the database to make from it."""

    scenario: str | None
    seed: int | None
    until: int | None
    changes: tuple[str, ...]
    db: Path | None
    force: bool

    def load(
        self,
        plugins: tuple[Plugin, ...] = (),
        *,
        to_run: bool = False,
        unplug: tuple[str, ...] = (),
    ) -> Loaded:
        """With `to_run`, the caller stops the run at `--until`, so a later `until` is kept."""
        if unplug:
            raise BadInput("--unplug needs --resume; a new run has only the plugins that are given")
        changes = list(map(read_change, self.changes))
        if self.seed is not None:
            changes.append(("seed", self.seed))
        if self.until is not None and not to_run:
            changes.append(("until", spell_duration(self.until)))
        with suggesting_import(self.scenario):
            return load_scenario(self.scenario or "demo", changes, plugins=plugins, stop=self.until)

    async def create(self, loaded: Loaded) -> Path:
        return await database.create(loaded, self.db, force=self.force)

    def to_resume(self) -> Path:
        if self.scenario or self.changes or self.seed is not None or self.force:
            raise BadInput("--resume takes its scenario from the database; leave the others out")
        return db_to_resume(self.db)


def db_to_resume(db: Path | None) -> Path:
    if path := db or os.environ.get("GRIDFLEET_DB"):
        return Path(path)
    raise BadInput("--resume needs --db FILE, or GRIDFLEET_DB")


def new_run(function: F) -> F:
    """Adds SCENARIO and its options, and passes them on as `run`."""

    def decorate(inner: Any) -> Any:
        @wraps(inner)
        def run(**arguments: Any) -> None:
            fields = {name: arguments.pop(name) for name in NewRun.__dataclass_fields__}
            inner(run=NewRun(**fields), **arguments)

        return run

    return combined(
        scenario,
        click.option(
            "--db",
            type=PATH,
            metavar="FILE",
            help="The database to write. The default is a new file under runs/.",
        ),
        click.option(
            "--force",
            is_flag=True,
            help="Replace an existing gridfleet database, once the new one is complete. No other "
            "kind of file is ever replaced.",
        ),
        decorate,
    )(function)
