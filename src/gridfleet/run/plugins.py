"""Writes into a database which plugins take part in its run."""

import json
from collections.abc import Iterator

from gridfleet.analysis.run_db import ADD_NOTICE
from gridfleet.common.session import Runtime
from gridfleet.common.states import NODE, PUBLICATION, TRANSFER
from gridfleet.core.daemon import DaemonSettings
from gridfleet.daemons import DAEMONS
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.schema import Scenario

_PLUGIN = "INSERT INTO plugin (name, sha256, daemons, backoffs, since) VALUES (?, ?, ?, ?, ?)"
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
        recorded = {sha256 for (sha256,) in await connection.fetch("SELECT sha256 FROM plugin")}
        for plugin in (each for each in scenario.plugins if each.sha256 not in recorded):
            supplies = json.dumps(plugin.daemons), json.dumps(plugin.backoffs)
            await connection.execute(_PLUGIN, [plugin.name, plugin.sha256, *supplies, now])
            await connection.execute(_SCENARIO, [scenario.model_dump_json()])
            for notice in _unread_settings(scenario, plugin):
                await connection.execute(ADD_NOTICE, {"text": notice})
            for each in (NODE, TRANSFER, PUBLICATION) if plugin.backoffs else ():
                trigger = _NOTE_COOLOFFS.format(entity=each.entity, cooloff=each.cooloff)
                await connection.execute(trigger)


def _unread_settings(scenario: Scenario, plugin: Plugin) -> Iterator[str]:
    """A notice for each key that the scenario gives to an original, and its replacement lacks."""
    for name in filter(DAEMONS.__contains__, plugin.daemons):
        read = {*DaemonSettings.model_fields, *plugin.daemon(name).settings_type.model_fields}
        for key, default in DAEMONS[name].settings_type():
            if key not in read and getattr(scenario.settings_of(name), key) != default:
                yield f"daemons.{name}.{key} has no effect: {plugin.name} has no such setting."
