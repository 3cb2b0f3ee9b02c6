"""What a person does, whether typed at the command line or timed in a scenario."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from gridfleet.common.bus import Signal
from gridfleet.common.settings import Choice, Duration, Name, Names, Settings, Unit, setting
from gridfleet.common.states import Request
from gridfleet.common.store.transaction import Transaction
from gridfleet.core import jobs, requests, tasks
from gridfleet.settings.work import Priority, RequestStatus

SETTING_CHANGED = Signal("setting/changed")

_SET = """
    INSERT INTO setting_change (at, event, key, value, actor)
    SELECT :now, coalesce(max(id), 0), :key, :value, :actor FROM move
"""


def dotted(table: object) -> dict[str, Any]:
    """TOML reads `a.b = 1` as a table in a table, and `"a.b" = 1` as one key. Both mean a.b."""
    if not isinstance(table, Mapping) or not table:
        raise ValueError('expected a table such as { "retry.transfer.cooloff" = "30m" }')
    flat: dict[str, Any] = {}
    for written, value in table.items():
        key = str(written).strip().lower().replace("-", "_")
        if isinstance(value, Mapping):
            flat |= {f"{key}.{rest}": inner for rest, inner in dotted(value).items()}
        elif isinstance(value, list | tuple):
            flat[key] = [dotted(each) if isinstance(each, Mapping) else each for each in value]
        else:
            flat[key] = value
    return flat


NewValues = Annotated[dict[str, Any], BeforeValidator(dotted), Unit("table")]


class Command(Choice):
    KILL = "kill"
    RESET = "reset"
    SUBMIT = "submit"


class Action(Settings):
    """Something that a person does at a set time. The operator daemon carries it out."""

    name: Name | None = setting(None, "Names it in `extends` and in `--set`.")
    at: Duration = setting("0s", "When.")
    request: Name | None = setting(None, "The request to change.")
    status: RequestStatus | None = setting(None, "Its new status.")
    priority: Priority | None = setting(None, "Its new priority.")
    team: Name | None = setting(None, 'Its new team, with `status = "assigned"`.')
    site_whitelist: Names | None = setting(None, "Its new whitelist.")
    site_blacklist: Names | None = setting(None, "Its new blacklist.")
    task: Name | None = setting(None, "The CRAB task to kill.")
    job: Name | None = setting(None, "The job to kill, reset or submit.")
    command: Command | None = setting(None, "What to do with the task or job.")
    set: NewValues | None = setting(None, "[Settings to change](changing-settings.md), by key.")

    @property
    def edits(self) -> dict[str, Any]:
        keys = ("priority", "team", "site_whitelist", "site_blacklist")
        return {key: value for key, value in self if key in keys and value is not None}


_JOB_COMMANDS = {Command.KILL: jobs.kill, Command.RESET: jobs.reset, Command.SUBMIT: jobs.submit}


async def perform(tx: Transaction, action: Action) -> None:
    """Raises BadInput, having changed nothing, if the action is refused."""
    if action.set:
        for key, value in action.set.items():
            await tx.execute(_SET, key=key, value=json.dumps(value), actor=tx.actor)
        tx.announce(SETTING_CHANGED, len(action.set))
    elif action.request:
        status = Request.labelled(action.status) if action.status else None
        await requests.update(tx, action.request, status, action.edits)
    elif action.task:
        await tasks.kill(tx, action.task, "its task was killed")
    elif action.job and action.command:
        await _JOB_COMMANDS[action.command](tx, await jobs.find(tx, action.job))
