"""The progress of a live fleet: a display on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from shlex import quote

import click
import structlog
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from gridfleet.analysis import health
from gridfleet.cli.output import console, states_table
from gridfleet.common.logs import show_time
from gridfleet.common.units import MINUTE, show_duration
from gridfleet.daemons import SERVICES
from gridfleet.run.process import GRID
from gridfleet.run.supervisor import BROKER, WEB, Supervisor

_ENTITIES = ("request", "element", "node", "job", "transfer", "publication")
_WELL, _QUIET, _DEAD = ("●", "green"), ("○", "yellow"), ("✗", "red")
_LINE_EVERY = 5.0
_IDLE_REDRAW = 2.0
_COUNTING_SHARE = 0.1
"""Of wall time that may be spent counting rows, however many there are."""


@contextmanager
def watching(supervisor: Supervisor) -> Iterator[Callable[[], None]]:
    """Yields the function to call whenever there may be something new to show."""
    board, out = _Board(supervisor), console(stderr=True)
    if supervisor.launch.logging.json or not out.is_interactive:
        yield board.print_line
        return
    with Live(console=out, auto_refresh=False, transient=True) as live:
        yield lambda: board.draw(live)


class _Board:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._run_db = supervisor.run_db
        self._counts: dict[str, dict[str, int]] = {}
        self._changes = -1
        self._next_count = 0.0
        self._shown = 0.0
        self._greeted = self._announced = False

    def draw(self, live: Live) -> None:
        if not self._recount() and self._announced and time.time() - self._shown < _IDLE_REDRAW:
            return
        self._shown, self._announced = time.time(), self._supervisor.started is not None
        supervisor, now = self._supervisor, show_time(self._run_db.clock_state.now())
        title = Text.assemble(
            (self._run_db.meta("name"), "bold"),
            "  ",
            (now if self._announced else "starting", "bold cyan"),
            (f"  speed {supervisor.launch.speed:.10g}, Ctrl-C stops", "dim"),
        )
        cooling = Text.assemble(("cooling off  ", "bold"), "; ".join(self._cooling()) or "nothing")
        marks = list(self._marks())
        names = [Text.assemble(mark, " ", name) for name, mark, _ in marks]
        notes = "; ".join(f"{name} {note}" for name, _, note in marks if note)
        parts: list[RenderableType] = [title, Text(self._where(), "dim")]
        if listener := supervisor.launch.listener:
            parts.append(Text.assemble(("serving ", "dim"), (listener.url, "underline")))
        parts.append("")
        parts += [states_table(self._counts), cooling, ""]
        parts += [Columns(names, padding=(0, 2), column_first=True), Text(notes, "yellow")]
        live.update(Group(*parts), refresh=True)

    def print_line(self) -> None:
        supervisor = self._supervisor
        if not self._greeted:
            self._greeted = True
            self._say(f"starting {len(supervisor.daemons)} daemons: {self._where()}")
            if listener := supervisor.launch.listener:
                self._say(f"serving {listener.url}")
        if supervisor.started is None:
            return
        if not self._announced:
            self._announced = True
            self._say(f"fleet is up, at speed {supervisor.launch.speed:.10g}")
            for name in supervisor.outside:
                self._say(f"awaiting: gridfleet daemon {name} --db {quote(str(self._run_db.path))}")
        if time.time() - self._shown >= _LINE_EVERY and self._recount():
            self._shown = time.time()
            parts = [
                f"{entity}: {', '.join(f'{count} {state}' for state, count in counts.items())}"
                for entity, counts in self._counts.items()
                if counts
            ]
            self._say(" | ".join(parts + [f"cooling off: {each}" for each in self._cooling()]))

    def _say(self, line: str) -> None:
        if line and self._supervisor.launch.logging.json:
            log = structlog.wrap_logger(
                None, wrapper_class=structlog.make_filtering_bound_logger(0)
            )
            log.info(line)
        elif line:
            click.echo(f"{show_time(self._run_db.clock_state.now())} {line}", err=True)

    def _where(self) -> str:
        supervisor = self._supervisor
        topics = f"topics gridfleet/{self._run_db.run_id}/#"
        bus = f"broker {supervisor.broker}, {topics}" if supervisor.broker else "no broker"
        return f"database {self._run_db.path}, {bus}"

    def _recount(self) -> bool:
        changes, began = self._run_db.clock_state.changes, time.time()
        if changes == self._changes or began < self._next_count:
            return False
        self._changes = changes
        for entity in _ENTITIES:
            counts = health.state_counts(self._run_db.db, entity)
            self._counts[entity] = {state.label: count for state, count in counts.items()}
        self._next_count = began + (time.time() - began) / _COUNTING_SHARE
        return True

    def _cooling(self) -> list[str]:
        now = self._run_db.clock_state.now()
        return [
            f"{count} {state.machine.entity}{'s' * (count > 1)}, the next "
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
                yield (name, _WELL, "runs outside") if beating else (name, _QUIET, "is awaited")
            elif not child.alive:
                yield name, _DEAD, "died"
            elif has_heartbeat and not supervisor.heard(name, known):
                yield name, _QUIET, "is restarting" if supervisor.started else ""
            elif has_heartbeat and not beating:
                yield name, _QUIET, "is silent"
            else:
                restarts = known[name].restarts if name in known else 0
                yield name, _WELL, f"restarted {restarts}x" if restarts else ""
