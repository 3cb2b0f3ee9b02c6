"""Carries out an operator's action, from the command line or from a scenario."""

import json
from collections.abc import Mapping

from gridfleet.common.bus import Signal
from gridfleet.common.states import Request
from gridfleet.common.store.transaction import Transaction
from gridfleet.core import jobs, nodes, requests, set_aside, tasks
from gridfleet.settings.actions import Action, Command
from gridfleet.settings.shared import SharedSettings

SETTING_CHANGED = Signal("setting/changed")

_SET = """
    INSERT INTO setting_change (at, event, key, value, actor)
    SELECT :now, coalesce(max(id), 0), :key, :value, :actor FROM move
"""


_JOB_COMMANDS = {Command.KILL: jobs.kill, Command.RESET: jobs.reset, Command.SUBMIT: jobs.submit}


async def perform(tx: Transaction, scenario: SharedSettings, action: Action) -> None:
    """Raises BadInput, having changed nothing, if the action is refused."""
    if action.set:
        await record_changes(tx, action.set)
    elif action.request:
        status = Request.labelled(action.status) if action.status else None
        await requests.update(tx, action.request, status, action.edits)
    elif action.task and action.command is Command.RESUBMIT:
        await nodes.resubmit(
            tx, scenario, action.task, action.site_whitelist, action.site_blacklist
        )
    elif action.task:
        await tasks.kill(tx, action.task, "its task was killed")
    elif action.job and action.command:
        await _JOB_COMMANDS[action.command](tx, await jobs.find(tx, action.job))


async def record_changes(tx: Transaction, values: Mapping[str, object]) -> None:
    """Every process takes them up before its next transaction."""
    for key, value in values.items():
        await tx.execute(_SET, key=key, value=json.dumps(value), actor=tx.actor)
    if any(key.startswith("retry.") for key in values):  # it may replace a backoff that failed
        await set_aside.try_again(tx)
    tx.announce(SETTING_CHANGED, len(values))
