"""The versions of plugins that a run has had, and which of them are in force."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.units import show_duration
from gridfleet.daemons import DAEMONS
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import problem_of

_UNPLUGGED = ""
"""The name of a version that takes daemons from their plugins, and puts nothing in their place."""


class PluginVersion(NamedTuple):
    plugin: Plugin
    since: int
    event: int
    """The id of the last event in history before it."""
    end_cooloffs: list[str]
    """Those of its daemons that declare that they end cooloffs early."""


def recorded(db: sqlite3.Connection) -> list[PluginVersion]:
    """Oldest first. None of them has its code."""
    versions = []
    for row in db.execute("SELECT * FROM plugin ORDER BY id").fetchall():
        daemons, backoffs = (tuple(json.loads(row[key])) for key in ("daemons", "backoffs"))
        plugin = Plugin(row["name"], row["sha256"], daemons, backoffs)
        early = json.loads(row["end_cooloffs"])
        versions.append(PluginVersion(plugin, row["since"], row["event"], early))
    return versions


def in_force(versions: Sequence[Plugin]) -> tuple[Plugin, ...]:
    """Each daemon and backoff belongs to the last version that has it."""
    current: list[Plugin] = []
    for new in versions:
        current = [*(_without(old, new.daemons, new.backoffs) for old in current), new]
    kept = (each for each in current if each.name != _UNPLUGGED and (each.daemons or each.backoffs))
    turns = [name for each in versions for name in each.daemons]  # an edit keeps a daemon's turn
    return tuple(sorted(kept, key=lambda each: min(map(turns.index, each.daemons), default=-1)))


def _without(plugin: Plugin, daemons: Collection[str], backoffs: Collection[str] = ()) -> Plugin:
    return replace(
        plugin,
        daemons=tuple(name for name in plugin.daemons if name not in daemons),
        backoffs=tuple(name for name in plugin.backoffs if name not in backoffs),
    )


def joining(db: sqlite3.Connection, given: Iterable[Plugin], unplug: Sequence[str]) -> list[Plugin]:
    """The versions that the caller brings, and that are not those in force."""
    versions = [each.plugin for each in recorded(db)]
    current = in_force(versions)
    known = {*DAEMONS, *(name for each in versions for name in each.daemons)}
    for name in (each for each in unplug if each not in known):
        raise BadInput(f"--unplug: unknown daemon {name!r}; {suggest(name, sorted(known))}")
    brought = in_force([_without(each, unplug) for each in given])
    new = [each for each in brought if replace(each, code=None) not in current]
    if names := tuple(name for each in current for name in each.daemons if name in unplug):
        new.append(Plugin(_UNPLUGGED, "", names, ()))
    return new


def scenario_with(
    db: sqlite3.Connection, table: dict[str, Any], given: Sequence[Plugin], unplug: Sequence[str]
) -> Scenario:
    """The stored scenario, with the recorded plugins and those that the caller brings."""
    new = joining(db, given, unplug)
    versions = [*(each.plugin for each in recorded(db)), *given]
    plugins = in_force([*versions, Plugin(_UNPLUGGED, "", tuple(unplug), ())])
    if not new:
        return Scenario.stored(table, plugins)
    changed = {name for each in new for name in each.daemons}
    for daemon, key in db.execute("SELECT daemon, key FROM plugin_default").fetchall():
        if daemon in changed:
            del table["daemons"][daemon][key]
    try:
        return Scenario.written(table, plugins)
    except ValidationError as failure:
        error, names = failure.errors()[0], ", ".join(each.name or "--unplug" for each in new)
        key = ".".join(map(str, error["loc"]))
        problem = f"{names} cannot take this run's {key}: {problem_of(error)}"
        raise BadInput(f"{problem}; give that setting a new name, or start a new run") from None


def notices(db: sqlite3.Connection) -> Iterator[str]:
    """One for each version."""
    versions, hashes = recorded(db), dict[str, str]()
    for plugin, time, _, end_cooloffs in versions:
        since = f" from {show_duration(time)} on" if time else ""
        if plugin.name == _UNPLUGGED:
            for name in plugin.daemons:
                runs = "the built-in one runs" if name in DAEMONS else "it does not run"
                yield f"The daemon {name} was unplugged, and {runs}{since}."
            continue
        does = [f"{'replaces' if name in DAEMONS else 'adds'} {name}" for name in plugin.daemons]
        does += [f"adds the backoff {name}" for name in plugin.backoffs]
        which = f"{plugin.name} (sha256 {plugin.sha256[:12]})"
        if hashes.get(plugin.name, plugin.sha256) != plugin.sha256:
            which = f"{plugin.name} was edited. Its new version (sha256 {plugin.sha256[:12]})"
        hashes[plugin.name] = plugin.sha256
        early = "".join(f" It lets {name} end cooloffs early." for name in end_cooloffs)
        yield f"The plugin {which} {' and '.join(does)}{since}.{early}"
    if any(each.plugin.backoffs for each in versions):
        yield (
            "The checker does not run a plugin's backoff. It holds each such wait to the "
            "length that was stored when the wait began."
        )
