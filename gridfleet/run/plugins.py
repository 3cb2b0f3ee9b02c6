"""Writes into a database which plugins take part in its run."""

import json
from collections.abc import Iterator

from gridfleet.common.session import Runtime
from gridfleet.common.states import NODE, PUBLICATION, TRANSFER
from gridfleet.daemons.base import DaemonSettings
from gridfleet.daemons.registry import DAEMONS
from gridfleet.daemons.scenario import Scenario

_PLUGIN = """
    INSERT INTO plugin (name, sha256, daemons, backoffs, since) VALUES (?, ?, ?, ?, ?)
    ON CONFLICT DO NOTHING
"""
_SCENARIO = "UPDATE meta SET value = ? WHERE name = 'scenario'"

# Work that starts in a cooloff is first backdated, which is not yet its deadline.
_NOTE_COOLOFFS = """
    CREATE TRIGGER IF NOT EXISTS {entity}_cools_off AFTER UPDATE OF due ON {entity}
    WHEN new.state = {cooloff} AND new.due IS NOT NULL
     AND (old.state != new.state OR old.since = new.since) BEGIN
        INSERT INTO cooloff VALUES (new.state, new.id, new.attempt, new.due - new.since)
        ON CONFLICT DO NOTHING;
    END
"""


async def record_plugins(runtime: Runtime, scenario: Scenario) -> None:
    """Those that are new to it, whose daemons' tables then join the stored scenario."""
    if not scenario.plugins:
        return
    connection = runtime.connection
    async with connection.transaction():
        now = await runtime.clock.read(connection)
        rows = [
            (each.name, each.sha256, json.dumps(each.daemons), json.dumps(each.backoffs), now)
            for each in scenario.plugins
        ]
        if not await connection.execute_many(_PLUGIN, rows):
            return
        await connection.execute(_SCENARIO, [scenario.model_dump_json()])
        if any(plugin.backoffs for plugin in scenario.plugins):
            for each in (NODE, TRANSFER, PUBLICATION):
                trigger = _NOTE_COOLOFFS.format(entity=each.entity, cooloff=each.cooloff)
                await connection.execute(trigger)


def unread_settings(scenario: Scenario) -> Iterator[str]:
    """A notice for each key that the scenario gives to an original, and its replacement lacks."""
    for name, original in DAEMONS.items():
        if plugin := scenario.plugin_of(name):
            read = {*DaemonSettings.model_fields, *plugin.daemon(name).settings_type.model_fields}
            for key, default in original.settings_type():
                if key not in read and getattr(scenario.settings_of(name), key) != default:
                    yield f"daemons.{name}.{key} has no effect: {plugin.name} has no such setting."
