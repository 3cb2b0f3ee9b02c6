"""`gridfleet up`, and its display of the live fleet."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from shlex import join, quote

import click
import structlog
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from gridfleet.analysis import health
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.summary import summarise
from gridfleet.cli import options
from gridfleet.cli.options import NewRun
from gridfleet.cli.output import console, states_table
from gridfleet.cli.status import print_summary
from gridfleet.common.errors import BadInput
from gridfleet.common.formatting import counted, timestamp
from gridfleet.common.logs import Logging
from gridfleet.common.mqtt import Broker
from gridfleet.common.states import PIPELINE
from gridfleet.common.units import MINUTE, SECOND, show_duration, spell_duration
from gridfleet.daemons import SERVICES
from gridfleet.run import components
from gridfleet.run.database import open_to_continue, require_in_place
from gridfleet.run.listener import listen
from gridfleet.run.process import GRID
from gridfleet.run.subprocesses import stop_on_signal
from gridfleet.run.supervisor import BROKER, WEB, Launch, Supervisor
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.schema import Scenario

_HEALTHY, _QUIET, _DEAD = ("●", "green"), ("○", "yellow"), ("✗", "red")
_LOG_LEVEL = "warning"
_SECONDS_PER_LINE = 5.0
_SECONDS_PER_IDLE_REDRAW = 2.0
_CHANGES_SHOWN = 3
_COUNTING_SHARE = 0.1
"""The largest share of wall time that is spent on counting rows."""


@click.command()
@options.new_run
@options.plugins
@options.unplug
@options.speed
@options.broker
@options.listening
@options.without
@click.option(
    "--keep-running",
    is_flag=True,
    help="Keep running when the work is done, so that more can be submitted.",
)
@click.option(
    "--wall-limit",
    type=options.duration,
    help="Stop after this much wall time, counted from the start of the clock.",
)
@options.resume
@options.fail_fast
@options.json_output
@options.logging(_LOG_LEVEL)
@options.asynchronous
async def up(
    run: NewRun,
    plugins: tuple[Plugin, ...],
    unplug: tuple[str, ...],
    speed: float | None,
    broker: str | None,
    host: str,
    port: int,
    token_file: Path | None,
    without: tuple[str, ...] | None,
    keep_running: bool,
    wall_limit: int | None,
    resume: bool,
    fail_fast: bool,
    as_json: bool,
    logs: Logging,
) -> None:
    """Launch the whole fleet: a process per daemon, a web server, and a broker unless one is named.

    SCENARIO is a bundled name, a scenario file, a ReqMgr2 request or a CRS job description file.
    The default is `demo`. Ctrl-C stops the fleet, and --resume continues from there. It keeps
    --speed and --without, unless they are given anew.

    The exit status is 3 if an invariant or an expectation failed. It is 4 if work was left, unless
    the scenario says `unfinished = "ok"`.
    """
    address = Broker.parse(broker) if broker is not None else None
    listener = click.get_current_context().with_resource(listen(host, port, token_file))
    if resume:
        path = run.to_resume()
        with open_to_continue(path, plugins, unplug) as run_db:
            await _refuse_unusable(run_db.scenario, address, without or ())
    else:
        loaded = run.load(plugins, to_run=True, unplug=unplug)
        await _refuse_unusable(loaded.scenario, address, without or ())
        path = await run.create(loaded)
    with open_to_continue(path, plugins, unplug) as run_db:
        launch = Launch(
            speed=speed or run_db.speed,
            broker=address,
            listener=listener,
            without=run_db.left_out if without is None else without,
            keep_running=keep_running,
            until=run.until,
            wall_limit=None if wall_limit is None else wall_limit / SECOND,
            fail_fast=fail_fast,
            logging=logs,
        )
        supervisor = Supervisor(run_db, launch)
        if kept := list(_kept_options(run_db, launch)):
            _say(run_db, logs, f"keeping from before: {', '.join(kept)}")
        with stop_on_signal(supervisor.stop):
            with _showing_progress(supervisor) as refresh:
                await supervisor.run(refresh)
            summary = summarise(run_db)
        require_in_place(run_db)
        print_summary(summary, as_json)
        if launch.keep_running or not summary.finished:
            words = _resume_command(run_db, launch, host, port, token_file)
            _say(run_db, logs, f"to resume:\n{join(words)}")
    sys.exit(summary.exit_status)


def _kept_options(run_db: RunDatabase, launch: Launch) -> Iterator[str]:
    """Those that come from the run's database, and not from the command line."""
    given = click.get_current_context().params
    if given["speed"] is None and run_db.kept("speed"):
        yield f"--speed {launch.speed:.10g}"
    if given["without"] is None and launch.without:
        names = " ".join(f"--without {name}" for name in launch.without)
        yield f"{names} (--without none clears that)"


def _resume_command(
    run_db: RunDatabase, launch: Launch, host: str, port: int, token_file: Path | None
) -> Iterator[str]:
    """It has the options that no database keeps, and works from any folder.

    A database may come from someone else, so it must not choose the code that runs, the broker
    that gets a password, or the address that is served.
    """
    yield from ("gridfleet", "up", "--resume", "--db", run_db.file)
    for plugin in run_db.plugins:
        yield from ("--plugin", str(Path(plugin.path).absolute()))
    for name in run_db.unplug:
        yield from ("--unplug", name)
    if launch.until is not None and launch.until > run_db.clock_state.now():
        yield from ("--until", spell_duration(launch.until))
    if launch.keep_running:
        yield "--keep-running"
    if launch.fail_fast:
        yield "--fail-fast"
    if launch.broker:
        yield from ("--broker", str(launch.broker))  # without its password
    if host != options.LOOPBACK:
        yield from ("--host", host)
    if port:
        yield from ("--port", str(port))
    if token_file:
        yield from ("--token-file", str(token_file.absolute()))
    if launch.logging.level != _LOG_LEVEL:
        yield from ("--log-level", launch.logging.level)
    if launch.logging.json:
        yield from ("--log-format", "json")


def _say(run_db: RunDatabase, logs: Logging, line: str) -> None:
    """Whatever the log's level is."""
    if logs.json:
        structlog.wrap_logger(None, wrapper_class=structlog.make_filtering_bound_logger(0)).info(
            line
        )
    else:
        click.echo(f"{timestamp(run_db.clock_state.now())} {line}", err=True)


async def _refuse_unusable(
    scenario: Scenario, broker: Broker | None, without: tuple[str, ...]
) -> None:
    """Called before any database is made."""
    components.enabled(scenario, without)
    if broker and not scenario.bus.enabled:
        raise BadInput("--broker has no use when the scenario says bus.enabled = false")
    if broker:
        await broker.check()


@contextmanager
def _showing_progress(supervisor: Supervisor) -> Iterator[Callable[[], None]]:
    """A live display on a terminal, and plain lines anywhere else.

    Yields the function to call whenever there may be something new to show.
    """
    dashboard, out = _Dashboard(supervisor), console(stderr=True)
    if supervisor.launch.logging.json or not out.is_interactive:
        yield dashboard.print_line
        return
    with Live(console=out, auto_refresh=False, transient=True) as live:
        yield lambda: dashboard.draw(live)


class _Dashboard:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._run_db = supervisor.run_db
        self._counts: dict[str, dict[str, int]] = {}
        self._changes = -1
        self._changes_shown = len(self._run_db.change_notices())
        self._next_count = 0.0
        self._shown_at = 0.0
        self._said_starting = self._fleet_is_up = False

    def draw(self, live: Live) -> None:
        if (
            not self._recount()
            and self._fleet_is_up
            and time.time() - self._shown_at < _SECONDS_PER_IDLE_REDRAW
        ):
            return
        self._shown_at, self._fleet_is_up = time.time(), self._supervisor.started is not None
        supervisor, now = self._supervisor, timestamp(self._run_db.clock_state.now())
        title = Text.assemble(
            (self._run_db.meta("name"), "bold"),
            "  ",
            (now if self._fleet_is_up else "starting", "bold cyan"),
            (f"  speed {self._run_db.speed:.10g}, Ctrl-C stops", "dim"),
        )
        cooling = Text.assemble(("cooling off  ", "bold"), "; ".join(self._cooling()) or "nothing")
        marks = list(self._marks())
        names = [Text.assemble(mark, " ", name) for name, mark, _ in marks]
        notes = "; ".join(f"{name} {note}" for name, _, note in marks if note)
        parts: list[RenderableType] = [title, Text(self._addresses(), "dim")]
        if listener := supervisor.launch.listener:
            parts.append(Text.assemble(("serving ", "dim"), (listener.url, "underline")))
        parts.append("")
        parts += [states_table(self._counts), cooling, ""]
        parts += map(Text, self._run_db.change_notices()[-_CHANGES_SHOWN:])
        parts += [Columns(names, padding=(0, 2), column_first=True), Text(notes, "yellow")]
        live.update(Group(*parts), refresh=True)

    def print_line(self) -> None:
        supervisor = self._supervisor
        if not self._said_starting:
            self._said_starting = True
            self._print(f"starting {len(supervisor.daemons)} daemons: {self._addresses()}")
            if listener := supervisor.launch.listener:
                self._print(f"serving {listener.url}")
        if supervisor.started is None:
            return
        if not self._fleet_is_up:
            self._fleet_is_up = True
            self._print(f"fleet is up, at speed {supervisor.launch.speed:.10g}")
            for name in supervisor.outside:
                self._print(
                    f"awaiting: gridfleet daemon {name} --db {quote(str(self._run_db.path))}"
                )
        for change in self._new_changes():
            self._print(change)
        if time.time() - self._shown_at >= _SECONDS_PER_LINE and self._recount():
            self._shown_at = time.time()
            parts = [
                f"{entity}: {', '.join(f'{count} {state}' for state, count in counts.items())}"
                for entity, counts in self._counts.items()
                if counts
            ]
            self._print(" | ".join(parts + [f"cooling off: {each}" for each in self._cooling()]))

    def _new_changes(self) -> list[str]:
        notices = self._run_db.change_notices()
        new, self._changes_shown = notices[self._changes_shown :], len(notices)
        return new

    def _print(self, line: str) -> None:
        if line:
            _say(self._run_db, self._supervisor.launch.logging, line)

    def _addresses(self) -> str:
        supervisor = self._supervisor
        topics = f"topics gridfleet/{self._run_db.run_id}/#"
        bus = f"broker {supervisor.broker}, {topics}" if supervisor.broker else "no broker"
        return f"database {self._run_db.path}, {bus}"

    def _recount(self) -> bool:
        """Returns False if nothing has changed, or if it is too soon to count again."""
        changes, began = self._run_db.clock_state.changes, time.time()
        if changes == self._changes or began < self._next_count:
            return False
        self._changes = changes
        for entity in PIPELINE:
            counts = health.state_counts(self._run_db.db, entity)
            self._counts[entity] = {state.label: count for state, count in counts.items()}
        self._next_count = began + (time.time() - began) / _COUNTING_SHARE
        return True

    def _cooling(self) -> list[str]:
        now = self._run_db.clock_state.now()
        return [
            f"{counted(count, state.machine.entity)}, the next "
            + (f"in {show_duration(max(MINUTE, due - now))}" if due > now else "is due")
            for state, count, due in health.cooloff_counts(self._run_db.db)
        ]

    def _marks(self) -> Iterator[tuple[str, tuple[str, str], str]]:
        """Each process's name, its mark and the mark's style, and anything to say about it."""
        supervisor, known = self._supervisor, health.components(self._run_db.db)
        for name in (*supervisor.children, *supervisor.outside):
            child = supervisor.children.get(name)
            component = known.get(next(iter(SERVICES)) if name == GRID else name)
            beating = component is not None and component.beating
            has_heartbeat = name not in (BROKER, WEB)
            if child is None:
                yield (name, _HEALTHY, "runs outside") if beating else (name, _QUIET, "is awaited")
            elif not child.alive:
                yield name, _DEAD, "died"
            elif has_heartbeat and not supervisor.has_heartbeat(name, known):
                yield name, _QUIET, "is restarting" if supervisor.started else ""
            elif has_heartbeat and not beating:
                yield name, _QUIET, "is silent"
            else:
                restarts = known[name].restarts if name in known else 0
                yield name, _HEALTHY, f"restarted {restarts}x" if restarts else ""
