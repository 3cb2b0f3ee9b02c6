"""What a person does, whether typed at the command line or timed in a scenario."""

from gridfleet.common.states import Request
from gridfleet.common.store.transaction import Transaction
from gridfleet.daemons.model import jobs, requests, tasks
from gridfleet.daemons.model.work import Action, Command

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
