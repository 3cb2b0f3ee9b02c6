"""A run's database as its readers see it: scenario, plugins, changed settings and notices."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gridfleet.analysis import plugin_versions
from gridfleet.common.clock import ClockState
from gridfleet.common.rng import key_of
from gridfleet.common.units import NEVER, show_duration
from gridfleet.scenario import outages
from gridfleet.scenario.changes import SPEED, SettingChange, with_setting
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.faults import AT_POINTS

_CHANGES = """
    SELECT at, event, key, value, actor.name FROM setting_change c JOIN actor ON actor.id = c.actor
    ORDER BY c.id
"""


@dataclass
class RunDatabase:
    db: sqlite3.Connection
    path: str | None
    plugins: tuple[Plugin, ...] = ()
    """The plugins that the caller has loaded. They are needed to run it, not to read it."""
    unplug: tuple[str, ...] = ()
    """The daemons that the caller takes from their plugins."""

    def __post_init__(self) -> None:
        self._inode = self._inode_now()

    @property
    def moved(self) -> bool:
        """Whether its file was moved, deleted or replaced since it was opened."""
        return self._inode_now() != self._inode

    def _inode_now(self) -> tuple[int, int] | None:
        try:
            status = Path(self.file).stat() if self.file else None
        except OSError:
            return None
        return (status.st_dev, status.st_ino) if status else None

    @contextmanager
    def read_transaction(self) -> Iterator[None]:
        """Within it, every query sees the same moment, though a live fleet writes on."""
        if outermost := not self.db.in_transaction:
            self.db.execute("BEGIN")
        try:
            yield
        finally:
            if outermost:
                self.db.rollback()

    @contextmanager
    def snapshot(self) -> Iterator["RunDatabase"]:
        """A temporary copy whose clock stands still, for reads that take long.

        A long transaction on the file itself would keep SQLite from emptying its write-ahead log.
        """
        with closing(sqlite3.connect("", isolation_level=None)) as db:  # a file that has no name
            db.row_factory = sqlite3.Row
            self.db.backup(db)
            copy = RunDatabase(db, self.path)
            db.execute("UPDATE clock SET seen = ?, speed = 0", [copy.clock_state.now()])
            yield copy

    def meta(self, name: str) -> str:
        return str(self.db.execute("SELECT value FROM meta WHERE name = ?", [name]).fetchone()[0])

    @cached_property
    def scenario(self) -> Scenario:
        """As it began, with the plugins that it has recorded and any that join it now."""
        with self.read_transaction():  # another process may be recording a plugin just now
            table = json.loads(self.meta("scenario"))
            return plugin_versions.scenario_with(self.db, table, self.plugins, self.unplug)

    @property
    def joining(self) -> list[Plugin]:
        """The caller's plugins, where they are not the versions that the run has recorded last."""
        return plugin_versions.joining(self.db, self.plugins, self.unplug)

    @property
    def has_run(self) -> bool:
        """Whether a soak or a live fleet has started on it, even if no time has passed."""
        return bool(self.db.execute("SELECT 1 FROM meta WHERE name = 'without'").fetchone())

    @property
    def left_out(self) -> list[str]:
        """The daemons that `--without` kept from its latest run."""
        return list(self.kept("without") or ())

    @property
    def speed(self) -> float:
        """The latest that `--speed` or `gridfleet set` gave, or else its scenario's."""
        return float(self.kept("speed") or self.scenario.speed)

    def kept(self, option: str) -> Any:
        """An option of its latest run. None if none has recorded it."""
        row = self.db.execute("SELECT value FROM meta WHERE name = ?", [option]).fetchone()
        return json.loads(row[0]) if row else None

    @property
    def open_outages(self) -> list[str]:
        """The names of the outages that were started by hand, and have no end yet."""
        return outages.open_ended(self.in_force(), self.clock_state.now())

    @property
    def changes(self) -> list[SettingChange]:
        """The settings and outages that were changed in mid-run, in order."""
        scenario, changes = self.scenario, []
        for at, event, key, text, actor in self.db.execute(_CHANGES).fetchall():
            value = json.loads(text)
            if key in (outages.START, outages.END):
                scenario = outages.with_outage(scenario, key, value, at)
            else:
                scenario = with_setting(scenario, key, value)
            changes.append(SettingChange(at, event, key, value, actor, scenario))
        return changes

    def in_force(self, time: int = NEVER) -> Scenario:
        """The scenario as it stood at the end of that instant, or else as it stands."""
        earlier = (each.scenario for each in reversed(self.changes) if each.at <= time)
        return next(earlier, self.scenario)

    @property
    def file(self) -> str:
        """The absolute path."""
        return str(self.db.execute("PRAGMA database_list").fetchall()[0]["file"])

    @cached_property
    def run_id(self) -> str:
        """The second level of its MQTT topics. A copy of the file gets another."""
        return f"{key_of(self.meta('identity') + self.file):016x}"[:12]

    @property
    def clock_state(self) -> ClockState:
        return ClockState.of(self.db.execute(ClockState.QUERY).fetchone())

    @property
    def notices(self) -> list[str]:
        refusals = self.db.execute("SELECT refusal FROM action WHERE refusal NOTNULL ORDER BY id")
        refused = [f"An action was refused: {why}." for (why,) in refusals]
        struck = {name for (name,) in self.db.execute("SELECT DISTINCT fault FROM strike")}
        idle = [
            f"The fault {fault.name!r} has not struck."
            for fault in self.scenario.faults_of(*AT_POINTS)
            if fault.name not in struck
        ]
        return [*json.loads(self.meta("notices")), *self.departures(), *refused, *idle]

    def departures(self) -> Iterator[str]:
        """A notice for each way in which the run is not that of its scenario alone."""
        yield from plugin_versions.notices(self.db)
        yield from self.change_notices()
        if any(each.actor != "operator" and each.key != SPEED for each in self.changes):
            yield "It was steered by hand, so its scenario and seed alone do not reproduce it."

    def change_notices(self) -> list[str]:
        """One for each change in mid-run."""
        rows, notices = self.db.execute(_CHANGES).fetchall(), []
        still_open = self.open_outages if any(row["key"] == outages.START for row in rows) else []
        for at, _, key, value, actor in rows:
            if key in (outages.START, outages.END):
                what = outages.describe(key, json.loads(value), still_open)
            else:
                how = "by an action" if actor == "operator" else "by hand"
                what = f"{key} was set to {value} {how}"
            notices.append(f"At {show_duration(at)}, {what}.")
        return notices
