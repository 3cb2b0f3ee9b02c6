"""A request's plan: all that the daemons need to know about it, and the rules that follow.

A Resubmission's plan is its original's tasks, from one of them on, at costs of its own.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple, TypeVar

from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.settings import Settings
from gridfleet.core.splitting import File, Slice, divide_into_runs, generate, split, target_events
from gridfleet.services.rucio import ReplicationRule
from gridfleet.settings.grid import host_of
from gridfleet.settings.shared import SharedSettings
from gridfleet.settings.work import Algorithm, Cost, Dataset, Processing, RequestSpec

ALL_BLOCKS = -1
DEFAULT_EVENTS = 100_000


class PlannedStep(NamedTuple):
    name: str
    parent: int | None
    processing: Processing


class ElementWork(NamedTuple):
    """The work of one element."""

    step: int
    block: int | None
    slices: list[Slice]


class RequestPlan(Settings):
    spec: RequestSpec
    dataset: Dataset | None = None
    partial_copy: float = 1

    @cached_property
    def steps(self) -> list[PlannedStep]:
        steps = [PlannedStep(self.spec.task, None, self.spec)]
        for step in self.spec.chain:
            names = [earlier.name for earlier in steps]
            parent = names.index(step.input) if step.input else len(steps) - 1
            steps.append(PlannedStep(step.name, parent, step))
        return steps

    def below(self, root: int, depth: int) -> list[int]:
        """The steps that are `depth` levels below `root`."""
        level = [root]
        for _ in range(depth):
            level = [i for i, step in enumerate(self.steps) if step.parent in level]
        return level

    def element_work(self) -> Iterator[ElementWork]:
        """The elements that the first task makes."""
        spec, dataset = self.spec, self.dataset
        if dataset is None:
            jobs = generate(spec, DEFAULT_EVENTS if spec.events is None else spec.events)
            while slices := list(islice(jobs, spec.jobs_per_element)):
                yield ElementWork(0, None, slices)
            return
        file = File(dataset.events_per_file, dataset.lumis_per_file)
        files = divide_into_runs(spec, [file] * dataset.files)
        if self._whole and files:
            yield ElementWork(0, ALL_BLOCKS, list(split(spec, files)))
            return
        for block in range(dataset.blocks):
            part = dataset.block(block)
            slices = list(split(spec, files[part.start : part.stop], part.start))
            yield ElementWork(0, block, slices)

    @property
    def input(self) -> Dataset | None:
        """The data to be placed. A Resubmission places none."""
        return None if self.spec.resubmits else self.dataset

    def storage(self, scenario: SharedSettings) -> list[str]:
        """Where its input may be placed: its sites and `_Disk` endpoints, but no Tier-3.

        With no whitelist, only sites that run jobs: input placed elsewhere would never be read.
        """
        listed = self.spec.site_whitelist or scenario.farm
        allowed = set(map(host_of, listed)).difference(map(host_of, self.spec.site_blacklist))
        return sorted(site for site in allowed if not site.startswith("T3_"))

    def rule(self, scenario: SharedSettings, request: str, attempt: int) -> ReplicationRule | None:
        if self.input is None:
            return None
        together = self.spec.keep_together or self._whole
        name = f"{request} input {attempt}"
        return ReplicationRule(
            name, request, self.input, self.storage(scenario), self.spec.copies, together
        )

    def sites(
        self,
        scenario: SharedSettings,
        block: int | None,
        locations: Mapping[tuple[str, int], set[str]],
    ) -> list[str]:
        """Where an element may run: at an allowed site that holds its input."""
        sites = scenario.eligible(self.spec.site_whitelist, self.spec.site_blacklist)
        if block is None or self.input is None or self.spec.trust_sitelists:
            return sites
        blocks = range(self.input.blocks) if block == ALL_BLOCKS else [block]
        holders = [locations.get((self.input.name, each), set()) for each in blocks]
        return [site for site in sites if all(site in holder for holder in holders)]

    @property
    def _whole(self) -> bool:
        return self.spec.whole_dataset or self.spec.splitting is Algorithm.HARVEST


@lru_cache(maxsize=1024)
def read_plan(text: str) -> RequestPlan:
    return RequestPlan.model_validate_json(text)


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


def complete_resubmission(own: RequestPlan, original: RequestPlan) -> RequestPlan:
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
