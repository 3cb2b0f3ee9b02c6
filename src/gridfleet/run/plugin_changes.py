"""Checks that a run has the plugins that it needs, and records each version that joins it."""

import json
from collections.abc import Collection, Iterator, Sequence

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.formatting import counted
from gridfleet.common.retry import PluginBackoff
from gridfleet.common.session import Runtime
from gridfleet.common.states import NODE, PUBLICATION, TRANSFER
from gridfleet.common.store.connection import Connection
from gridfleet.common.store.transaction import Transaction
from gridfleet.common.units import show_duration
from gridfleet.core import set_aside
from gridfleet.core.actions import SETTING_CHANGED
from gridfleet.core.daemon import DaemonSettings
from gridfleet.daemons import DAEMONS
from gridfleet.run.metadata import add_notice
from gridfleet.scenario.changes import with_setting
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.schema import Scenario

_POLICIES = {"post_job": "node", "reporter": "transfer", "dbs_publisher": "publication"}
"""The daemons that start cooloffs, each with its table under `retry`."""

_ADD_VERSION = """
    INSERT INTO plugin (name, sha256, daemons, backoffs, end_cooloffs, since, event)
    SELECT :name, :sha256, :daemons, :backoffs, :early, :now, coalesce(max(id), 0) FROM move
"""
_SET_SCENARIO = "UPDATE meta SET value = :scenario WHERE name = 'scenario'"

# Work that starts in a cooloff is first backdated. That update sets no deadline, and is skipped.
_RECORD_COOLOFFS = """
    CREATE TRIGGER IF NOT EXISTS {entity}_cools_off AFTER UPDATE OF due ON {entity}
    WHEN new.state = {cooloff} AND new.due IS NOT NULL
     AND (old.state != new.state OR old.since = new.since) BEGIN
        INSERT INTO cooloff VALUES (new.state, new.id, new.attempt, new.due - new.since)
        ON CONFLICT DO NOTHING;
    END
"""


def require_plugins(run_db: RunDatabase, daemons: Collection[str]) -> None:
    """Refuse to run these daemons without their plugins, or the backoffs that they would call."""
    scenario = run_db.scenario
    for name in daemons:
        if plugin := scenario.plugin_of(name):
            plugin.daemon(name)
    if missing := [each for each in scenario.plugins if each.backoffs and not each.code]:
        named = set(_backoffs(run_db, [_POLICIES[name] for name in daemons if name in _POLICIES]))
        for plugin in missing:
            for name in filter(named.__contains__, plugin.backoffs):
                plugin.backoff(name)


def _backoffs(run_db: RunDatabase, entities: Sequence[str]) -> Iterator[str]:
    """The plugins' backoffs that these policies name, now or after an action that is to come."""
    scenarios = [run_db.in_force()]
    for (spec,) in run_db.db.execute("SELECT spec FROM action WHERE due NOTNULL ORDER BY due, id"):
        for key, value in (json.loads(spec).get("set") or {}).items():
            if key.startswith("retry."):
                scenarios.append(with_setting(scenarios[-1], key, value))
    for policy in (getattr(each.retry, entity) for each in scenarios for entity in entities):
        for each in (policy, *policy.overrides):
            if isinstance(each.backoff, PluginBackoff) and not each.waits:
                yield each.backoff


async def record_joining(runtime: Runtime, run_db: RunDatabase) -> None:
    """Record the caller's plugins where they differ from the run's. Call it before any cycle."""
    if not run_db.joining:
        return
    connection = runtime.connection
    async with connection.transaction():
        now = await runtime.clock.read(connection)
        # Asked again, since another process may have recorded them meanwhile.
        await record_versions(connection, now, run_db.scenario, run_db.joining)
        await runtime.clock.note_change(connection)
    runtime.bus.publish({SETTING_CHANGED.topic: 1}, now)


async def record_versions(
    connection: Connection, now: int, scenario: Scenario, versions: Sequence[Plugin]
) -> None:
    """Store them and their daemons' settings, and let them try the rows that were set aside."""
    if not versions:
        return
    tx = Transaction(connection, now, actor=0, strict=True)
    for plugin in versions:
        defined = plugin.daemons if plugin.code else ()
        await tx.execute(
            _ADD_VERSION,
            name=plugin.name,
            sha256=plugin.sha256,
            daemons=list(plugin.daemons),
            backoffs=list(plugin.backoffs),
            early=[name for name in defined if plugin.daemon(name).ends_cooloffs_early],
        )
        for name in plugin.daemons:
            await tx.execute("DELETE FROM plugin_default WHERE daemon = :name", name=name)
        for name in defined:
            for notice in _unread_settings(scenario, plugin, name):
                await add_notice(connection, notice)
        for each in (NODE, TRANSFER, PUBLICATION) if plugin.backoffs else ():
            trigger = _RECORD_COOLOFFS.format(entity=each.entity, cooloff=each.cooloff)
            await connection.execute(trigger)
    await tx.execute(_SET_SCENARIO, scenario=scenario.model_dump_json())
    await tx.execute_many("REPLACE INTO plugin_default VALUES (?, ?)", scenario.defaulted)
    if rows := await set_aside.try_again(tx):
        again = f"{counted(rows, 'row')} that had been set aside went back to work"
        await add_notice(connection, f"At {show_duration(now)}, {again}.")


def _unread_settings(scenario: Scenario, plugin: Plugin, daemon: str) -> Iterator[str]:
    """A notice for each key that the scenario gives to a daemon, and its plugin lacks."""
    own = plugin.daemon(daemon).settings_type.model_fields
    read = {*DaemonSettings.model_fields, *own, *(field.alias for field in own.values())}
    defaults = dict(DAEMONS[daemon].settings_type()) if daemon in DAEMONS else {}
    for key, value in scenario.settings_of(daemon):
        if key not in read and value != defaults.get(key):
            version = f"{plugin.name} (sha256 {plugin.sha256[:12]})"
            yield f"daemons.{daemon}.{key} has no effect under {version}, which lacks that key."
