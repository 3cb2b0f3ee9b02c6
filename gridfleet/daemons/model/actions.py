"""What a person does, whether typed at the command line or timed in a scenario."""

from typing import Any

from gridfleet.common.settings import Choice, Duration, Name, Names, Settings, setting
from gridfleet.common.states import Request
from gridfleet.common.store.transaction import Transaction
from gridfleet.daemons.model import jobs, requests, tasks
from gridfleet.daemons.model.work import Priority, RequestStatus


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

    @property
    def edits(self) -> dict[str, Any]:
        keys = ("priority", "team", "site_whitelist", "site_blacklist")
        return {key: value for key, value in self if key in keys and value is not None}


_JOB_COMMANDS = {Command.KILL: jobs.kill, Command.RESET: jobs.reset, Command.SUBMIT: jobs.submit}


async def perform(tx: Transaction, action: Action) -> None:
    """Raises BadInput, having changed nothing, if the action is refused."""
    if action.request:
        status = Request.labelled(action.status) if action.status else None
        await requests.update(tx, action.request, status, action.edits)
    elif action.task:
        await tasks.kill(tx, action.task, "its task was killed")
    elif action.job and action.command:
        await _JOB_COMMANDS[action.command](tx, await jobs.find(tx, action.job))
