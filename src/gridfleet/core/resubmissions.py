"""A Resubmission's plan: its original's tasks, from one of them on, at costs of its own."""

import re
from typing import TypeVar

from gridfleet.common.errors import BadInput, suggest
from gridfleet.core.plans import RequestPlan
from gridfleet.core.splitting import target_events
from gridfleet.settings.work import Cost, Processing, RequestSpec

INHERITED = frozenset({*Processing.model_fields, "events", "input_dataset", "task", "chain"})
"""The keys that a Resubmission takes from its original."""

RERECO_TASK = "DataProcessing"

_INHERITED_IF_LEFT_OUT = ("destination", "user", "publish", "queue")
_ADDED_BY_WMCORE = re.compile("Merge|CleanupUnmerged|LogCollect|DQMHarvest")

P = TypeVar("P", bound=Processing)


class UnknownTask(BadInput):
    """`key` is the Resubmission's key that names a task which its original lacks."""

    def __init__(self, key: str, name: str, own: RequestSpec, original: RequestPlan) -> None:
        hint = suggest(name, _tasks(original))
        super().__init__(f"request {own.resubmits!r} has no task {name!r}; {hint}")
        self.key = key


def looks_generated(task: str) -> bool:
    """Whether it is named as the merge, cleanup, log and harvesting tasks that WMCore adds are."""
    return bool(_ADDED_BY_WMCORE.search(task))


def complete(own: RequestPlan, original: RequestPlan) -> RequestPlan:
    """A Resubmission's plan, completed from its original's."""
    inherited = {key: value for key, value in original.spec if key in INHERITED}
    for key in _INHERITED_IF_LEFT_OUT:
        if getattr(own.spec, key) == RequestSpec.model_fields[key].default:
            inherited[key] = getattr(original.spec, key)
    if not own.spec.site_whitelist and not own.spec.site_blacklist:
        inherited |= {key: value for key, value in original.spec if key.startswith("site_")}
    spec = own.spec.replace(**inherited, initial_task=_initial_task(own.spec, original))
    costs = _costs(own.spec, original)
    chain = tuple(_at_cost(step, step.name, costs) for step in spec.chain)
    spec = _at_cost(spec, spec.task, costs).replace(chain=chain)
    return RequestPlan(spec=spec, dataset=original.dataset)


def _tasks(plan: RequestPlan) -> list[str]:
    return [step.name for step in plan.steps]


def _initial_task(own: RequestSpec, original: RequestPlan) -> str | None:
    """The last of the original's tasks in the path. Only WMCore's own tasks may follow it."""
    tasks = _tasks(original)
    if own.initial_task is None or own.initial_task in tasks:
        return own.initial_task
    path = own.initial_task.split("/")
    if tasks == [RERECO_TASK] and len(path) > 1 and looks_generated(path[1]):
        del path[2:]  # its skims, which users name
    for name in reversed(path):
        if name in tasks:
            return name
        if not looks_generated(name):
            raise UnknownTask("initial_task", name, own, original)
    # The path of a second recovery starts where the first began, which may be a merge.
    if original.spec.resubmits or len(tasks) == 1:
        return original.spec.initial_task
    raise UnknownTask("initial_task", path[0], own, original)


def _costs(own: RequestSpec, original: RequestPlan) -> list[Cost]:
    """Those for all tasks come first, so that those for one task override them."""
    tasks = _tasks(original)
    costs = [cost for cost in own.costs if cost.task is None]
    named = [c for c in own.costs if c.task in tasks or (c.task and not looks_generated(c.task))]
    # A StepChain is one task here, which has the cores of its widest step.
    has_steps = len(tasks) == 1 and any(cost.task in tasks for cost in named)
    for cost in named:
        if cost.task and cost.task not in tasks and (cost.time_per_event or not has_steps):
            key = "time_per_event" if cost.time_per_event else "cores"
            raise UnknownTask(f"costs.{key}", cost.task, own, original)
    costs += named
    if has_steps and (widest := max(cost.cores or 0 for cost in named)):
        costs.append(Cost(cores=widest))
    return costs


def _at_cost(step: P, name: str, costs: list[Cost]) -> P:
    for cost in costs:
        if cost.task in (None, name):
            step = step.replace(cores=cost.cores or step.cores)
            if time := cost.time_per_event:
                step = step.replace(time_per_event=time, events_per_job=target_events(step))
    return step
