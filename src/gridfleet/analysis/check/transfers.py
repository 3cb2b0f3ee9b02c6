"""What follows for transfers: the bounds on each link, and the timers that contradict another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gridfleet.analysis.check.curves import Curve, Curves
from gridfleet.analysis.check.nesting import unnested
from gridfleet.analysis.check.polls import Span
from gridfleet.analysis.check.results import (
    Code,
    Finding,
    LinkBounds,
    PostJobBounds,
    TransferBounds,
    seconds,
)
from gridfleet.analysis.check.routes import QUANTILE, Route
from gridfleet.analysis.check.stageout import StageOut
from gridfleet.common.units import NEVER, next_multiple, show_duration
from gridfleet.core.transfers import FILE_TIMEOUT
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.faults import Effect, Fault

MAX_GROUPS = 5
"""Measured links all differ. After the slowest few, the rest share the bounds of their slowest."""


class Transfers:
    """A longer copy only ever makes a bound worse, so the slowest of some links speaks for all."""

    entity = "transfer"

    def __init__(self, scenario: Scenario, routes: Sequence[Route]) -> None:
        self._scenario = scenario
        self._routes = routes
        self._bare = StageOut(scenario, awaited=False)
        self._awaited = StageOut(scenario, awaited=True)
        self.polls = self._bare.polls
        self.curves = Curves(self.entity, scenario.retry.transfer, self._bare.reporter.recoverable)

    def bounds(self) -> TransferBounds:
        links = [self._link_bounds(group) for group in _groups(self._routes)]
        post_job = PostJobBounds(*map(seconds, self._awaited.patience)) if self._of_jobs else None
        timelines = self.curves.timelines(self.starts)
        return TransferBounds(timelines, links, post_job, list(self._assumptions()))

    def starts(self, curve: Curve, attempt: int) -> Span:
        return self._bare.starts(curve, attempt, _slowest(self._routes).copy)

    def survives(self, outage: Fault, routes: Sequence[Route]) -> int:
        """The longest such outage that the transfers on these routes survive."""
        hangs = outage.effect is Effect.HANG
        bound = StageOut.hang_survived if hangs else StageOut.outage_survived
        curve = self.curves.of(FILE_TIMEOUT if hangs else outage.complaint)
        return min(bound(self._of(each), curve, each.copy) for each in _slowest_by_kind(routes))

    def follows(self, curve: Curve) -> bool:
        """Whether every attempt that could matter to a bound is followed."""
        patience = self._awaited.patience.least if self._of_jobs else NEVER
        if patience >= NEVER:
            return curve.followed_to_the_end or curve.attempts >= NEVER
        return curve.followed_to_the_end or self.starts(curve, curve.followed).least >= patience

    def can_time_out(self, route: Route) -> bool:
        return not route.bounded or route.copy > self._bare.monitor.least_patience

    def warnings(self) -> Iterator[Finding]:
        if self._bare.picked_up and any(self.curves.worst.longest):
            yield Finding(
                Code.UNUSED,
                "daemons.asynch_transfer.pick_up_retry defeats every cooloff of retry.transfer: "
                "a transfer is tried again at the next poll.",
            )
        else:
            yield from self.curves.flaws()
        monitor = self._bare.monitor
        timeout = monitor.least_patience
        key = "timeout" if timeout == monitor.timeout else "job_timeout"
        if slow := [route for route in self._routes if timeout < route.copy < NEVER]:
            route = _slowest(slow)
            extent = "can take" if route.bounded else "in a thousand takes"
            yield Finding(
                Code.COPY_TOO_LONG,
                f"A copy {extent} {show_duration(route.copy)} on {route.link}, which is longer "
                f"than daemons.fts_monitor.{key} ({show_duration(timeout)}).",
            )
        if self._of_jobs and self._awaited.patience.least < NEVER:
            yield from self._against_post_job()

    def _against_post_job(self) -> Iterator[Finding]:
        post_job, patience = self._awaited.post_job, self._awaited.patience
        gives_up = f"PostJob gives up after {show_duration(post_job.timeout)}"
        if notice := unnested(self._scenario):
            yield Finding(Code.NOT_NESTED, notice)
        longest = self._awaited.longest(self.curves.worst, _slowest(self._of_jobs).copy)
        if longest >= patience.least:
            takes = "has no limit" if longest >= NEVER else f"can take {show_duration(longest)}"
            yield Finding(
                Code.STAGE_OUT_TOO_LONG,
                f"Stage-out {takes} with all its retries, and {gives_up} "
                "(daemons.post_job.timeout), which fails the node for good.",
            )
        if self._scenario.safeguards.cancel_in_flight:
            why = f"{gives_up} on a job's output"
            yield from self.curves.unreachable(self.starts, patience.most, why)
        deferral = next_multiple(post_job.defer, post_job.interval)
        defers = post_job.injection_failure_rate and post_job.defer_failed_injection
        if defers and deferral >= post_job.timeout:
            yield Finding(
                Code.NO_SECOND_INJECTION,
                "A failed injection is never tried again: daemons.post_job.defer is "
                f"{show_duration(post_job.defer)}, and {gives_up}.",
            )

    @property
    def _of_jobs(self) -> list[Route]:
        return [route for route in self._routes if route.of_jobs]

    def _of(self, route: Route) -> StageOut:
        return self._awaited if route.of_jobs else self._bare

    def _link_bounds(self, routes: Sequence[Route]) -> LinkBounds:
        slowest, worst = _slowest(routes), self.curves.worst
        stage_out, copy = self._of(slowest), slowest.copy
        # An outage's error names its target, and an override may match that.
        targets = {"fts", "*"}.union(*((r.source, r.destination, r.link) for r in routes))
        curves = {self.curves.of(Fault(target=target).complaint) for target in targets}
        return LinkBounds(
            links=sorted(route.link for route in routes),
            of_jobs=slowest.of_jobs,
            copy=seconds(copy),
            copy_is_bounded=all(route.bounded for route in routes),
            stage_out=seconds(stage_out.longest(worst, copy)),
            stage_out_stalled=seconds(stage_out.longest(worst, NEVER)),
            outage_survived=seconds(min(stage_out.outage_survived(c, copy) for c in curves)),
            hang_survived=seconds(stage_out.hang_survived(self.curves.of(FILE_TIMEOUT), copy)),
        )

    def _assumptions(self) -> Iterator[str]:
        if any(route.crowded for route in self._routes):
            yield "No file queues for a slot on its link, except in the stalled stage-out."
        if not all(route.bounded for route in self._routes):
            yield f"A copy is within its {QUANTILE:.1%} quantile, except in the stalled stage-out."
        if self._of_jobs:
            yield "FTS holds no copy of the file from an earlier attempt of its node."
        yield "A transfer that survives an outage meets no other failure."


def _slowest(routes: Sequence[Route]) -> Route:
    return max(routes, key=lambda route: route.copy)


def _slowest_by_kind(routes: Sequence[Route]) -> list[Route]:
    ascending = sorted(routes, key=lambda route: route.copy)
    return list({route.of_jobs: route for route in ascending}.values())


def _groups(routes: Sequence[Route]) -> Iterator[list[Route]]:
    for of_jobs in (True, False):
        alike = defaultdict(list)
        for route in routes:
            if route.of_jobs == of_jobs:
                alike[route.copy, route.bounded].append(route)
        groups = [alike[key] for key in sorted(alike, reverse=True)]
        yield from groups[: MAX_GROUPS - 1]
        if rest := groups[MAX_GROUPS - 1 :]:
            yield [route for group in rest for route in group]
