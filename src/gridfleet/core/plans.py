"""All that the daemons need to know about one request, and the rules that follow from it."""

from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

from gridfleet.common.settings import Settings
from gridfleet.core.splitting import File, Slice, divide_into_runs, generate, split
from gridfleet.services.rucio import ReplicationRule
from gridfleet.settings.grid import host_of
from gridfleet.settings.shared import SharedSettings
from gridfleet.settings.work import Algorithm, Dataset, Processing, RequestSpec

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
