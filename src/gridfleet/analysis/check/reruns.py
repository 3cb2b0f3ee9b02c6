"""The further transfers that a file gets, because its node runs again after a failed one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gridfleet.analysis.check.cooloffs import NodeTimers
from gridfleet.analysis.check.load import Route
from gridfleet.common.units import NEVER
from gridfleet.core.tasks import JobType
from gridfleet.daemons.post_job import PostJob, transfer_failed
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.workload import transfer_ends
from gridfleet.settings.faults import Fault, SiteResource
from gridfleet.settings.work import Algorithm, RequestSpec, TaskSpec


class Reruns(NamedTuple):
    times: int = 0
    """How often a node surely runs again. NEVER is no limit."""
    least_time: int = 0
    """The sum, over those runs, of the least time from a failed transfer to the next one."""


class NodeReruns:
    def __init__(self, scenario: Scenario, nodes: NodeTimers | None) -> None:
        self._scenario = scenario
        self._post_job = scenario.table_of(PostJob)
        self._nodes = nodes
        self._work = [
            (work, set(ends))
            for work, ends in transfer_ends(scenario)
            if isinstance(work, TaskSpec | RequestSpec)
        ]
        self._sites = {id(work): {site for site, _ in ends} for work, ends in self._work}

    def after(self, outage: Fault, error: str, routes: Sequence[Route]) -> Reruns:
        """The fewest and quickest on these routes, if each transfer ends with this error."""
        work = self._work_on(routes)
        if self._nodes is None:
            return Reruns()
        # While FTS itself is out no result comes, and so PostJob's timeout ends the node.
        if outage.target == "fts" or not self._post_job.recoverable_transfer(error):
            return Reruns()
        if any(self._may_run_too_long(each) or self._stops(outage, each) for each in work):
            return Reruns()
        curve = self._nodes.curves.of(transfer_failed(error))
        attempts = min([curve.attempts, *self._limits_by_type(work)])
        if attempts >= NEVER:
            return Reruns(NEVER, NEVER)
        attempts = min(attempts, curve.followed)
        wrapper = self._scenario.grid.wrapper
        job = wrapper.import_time.shortest + wrapper.export_time.shortest
        job += min(map(self._shortest_payload, work), default=0)
        cooloffs = self._nodes.starts(curve, attempts).least
        return Reruns(attempts - 1, cooloffs + (attempts - 1) * job)

    def may_be_used_up(self, routes: Sequence[Route]) -> bool:
        """Whether random failures of jobs, or of PostJob itself, can cost a node an attempt."""
        scenario, post_job = self._scenario, self._post_job
        condor = scenario.grid.condor
        rates = [
            *(condor.failure_rate, condor.missing_output_rate, condor.hold_rate),
            *(condor.vanish_rate, condor.stall_rate, scenario.grid.hpss.failure_rate),
            *(post_job.metadata_failure_rate, post_job.injection_failure_rate),
            *(rate for _, rate in scenario.grid.wrapper.failures),
            *(each.failure_rate for each in (*scenario.sites, *self._work_on(routes))),
        ]
        return any(route.of_jobs for route in routes) and (any(rates) or bool(condor.samples))

    def _work_on(self, routes: Sequence[Route]) -> list[TaskSpec | RequestSpec]:
        links = {(route.source, route.destination) for route in routes if route.of_jobs}
        return [work for work, ends in self._work if ends & links]

    def _stops(self, outage: Fault, work: TaskSpec | RequestSpec) -> bool:
        """Whether the outage may fail the jobs too, which would use up their nodes' attempts."""
        reads_dataset = isinstance(work, RequestSpec) and (work.input_dataset or work.resubmits)
        parts = list(SiteResource) if reads_dataset else [SiteResource.COMPUTE]
        return any(outage.hits_site(site, part) for site in self._sites[id(work)] for part in parts)

    def _shortest_payload(self, work: TaskSpec | RequestSpec) -> int:
        """Nothing is assumed of a request's jobs, nor of those that replay samples."""
        sampled = self._scenario.grid.condor.samples
        return work.runtime.shortest if isinstance(work, TaskSpec) and not sampled else 0

    def _may_run_too_long(self, work: TaskSpec | RequestSpec) -> bool:
        """PostJob does not retry a node whose job ran for longer than `max_fail_time`."""
        longest = NEVER
        if isinstance(work, TaskSpec) and not self._scenario.grid.condor.samples:
            wrapper = self._scenario.grid.wrapper
            steps = wrapper.import_time, work.runtime, wrapper.export_time
            longest = sum(step.longest for step in steps)
        return min(longest, NEVER) > self._post_job.max_fail_time

    def _limits_by_type(self, work: Sequence[TaskSpec | RequestSpec]) -> Iterator[int]:
        limit = self._post_job.max_attempts_by_type.get(JobType.HARVESTING, NEVER)
        for each in work:
            steps = (each, *each.chain) if isinstance(each, RequestSpec) else ()
            if any(step.splitting is Algorithm.HARVEST for step in steps):
                yield limit
