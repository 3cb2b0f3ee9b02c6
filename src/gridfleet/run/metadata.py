"""Writes what a database says about its run: notices, plugins, left-out daemons and its end."""

import json
from collections.abc import Iterator, Sequence

from gridfleet.analysis.invariants import Violation
from gridfleet.analysis.verdict import VERSION, End
from gridfleet.common.session import Runtime
from gridfleet.common.states import NODE, PUBLICATION, TRANSFER
from gridfleet.common.store.connection import Connection
from gridfleet.core.daemon import DaemonSettings
from gridfleet.daemons import DAEMONS
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.schema import Scenario

_ADD_PLUGIN = "INSERT INTO plugin (name, sha256, daemons, backoffs, since) VALUES (?, ?, ?, ?, ?)"
_SET_SCENARIO = "UPDATE meta SET value = ? WHERE name = 'scenario'"
_ADD_NOTICE = "UPDATE meta SET value = json_insert(value, '$[#]', ?) WHERE name = 'notices'"
_SET_END = f"""
    REPLACE INTO meta VALUES (
        'end', json_object('end', ?, 'violations', json(?), 'version', {VERSION}))
"""
_COUNT_RESTART = """
    INSERT INTO component (name, restarts) VALUES (?, 1)
    ON CONFLICT (name) DO UPDATE SET restarts = restarts + 1
"""

# Work that starts in a cooloff is first backdated. That update sets no deadline, and is skipped.
_RECORD_COOLOFFS = """
    CREATE TRIGGER IF NOT EXISTS {entity}_cools_off AFTER UPDATE OF due ON {entity}
    WHEN new.state = {cooloff} AND new.due IS NOT NULL
     AND (old.state != new.state OR old.since = new.since) BEGIN
        INSERT INTO cooloff VALUES (new.state, new.id, new.attempt, new.due - new.since)
        ON CONFLICT DO NOTHING;
    END
"""


async def record_start(connection: Connection, left_out: Sequence[str]) -> None:
    """`left_out` are the daemons that `--without` names."""
    await connection.execute("DELETE FROM meta WHERE name = 'end'")
    await keep(connection, without=left_out)


async def keep(connection: Connection, **options: object) -> None:
    """Store options for `RunDatabase.kept`. None may be a secret, an address or a path."""
    rows = [(name, json.dumps(value)) for name, value in options.items()]
    await connection.execute_many("REPLACE INTO meta VALUES (?, ?)", rows)


async def record_end(connection: Connection, end: End, violations: Sequence[Violation]) -> None:
    """It holds until the database is changed. The violations are those of `--fail-fast`."""
    found = json.dumps([each.as_dict() for each in violations])
    await connection.execute(_SET_END, [end.value, found])


async def add_notice(connection: Connection, text: str) -> None:
    await connection.execute(_ADD_NOTICE, [text])


async def count_restart(connection: Connection, component: str) -> None:
    await connection.execute(_COUNT_RESTART, [component])


async def record_plugins(runtime: Runtime, scenario: Scenario) -> None:
    """Record the plugins that are new to the run, and store their daemons' settings."""
    if not scenario.plugins:
        return
    connection = runtime.connection
    async with connection.transaction():
        now = await runtime.clock.read(connection)
        recorded = {sha256 for (sha256,) in await connection.fetch("SELECT sha256 FROM plugin")}
        for plugin in (each for each in scenario.plugins if each.sha256 not in recorded):
            supplies = json.dumps(plugin.daemons), json.dumps(plugin.backoffs)
            await connection.execute(_ADD_PLUGIN, [plugin.name, plugin.sha256, *supplies, now])
            await connection.execute(_SET_SCENARIO, [scenario.model_dump_json()])
            for notice in _unread_settings(scenario, plugin):
                await add_notice(connection, notice)
            for each in (NODE, TRANSFER, PUBLICATION) if plugin.backoffs else ():
                trigger = _RECORD_COOLOFFS.format(entity=each.entity, cooloff=each.cooloff)
                await connection.execute(trigger)


def _unread_settings(scenario: Scenario, plugin: Plugin) -> Iterator[str]:
    """A notice for each key that the scenario gives to a replaced daemon, and the plugin lacks."""
    for name in filter(DAEMONS.__contains__, plugin.daemons):
        read = {*DaemonSettings.model_fields, *plugin.daemon(name).settings_type.model_fields}
        for key, default in DAEMONS[name].settings_type():
            if key not in read and getattr(scenario.settings_of(name), key) != default:
                yield f"daemons.{name}.{key} has no effect: {plugin.name} has no such setting."
