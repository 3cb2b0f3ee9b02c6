"""The timers of a transfer, as ASO's daemons pass it on and PostJob waits for it."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from gridfleet.analysis.check.cooloffs import Curve, Curves, NodeTimers
from gridfleet.analysis.check.load import QUANTILE, Route
from gridfleet.analysis.check.polls import ANY_TIME, Instant, Path, Poll, Polls, Span
from gridfleet.analysis.check.reruns import NodeReruns, Reruns
from gridfleet.analysis.check.results import (
    CheckWarning,
    LinkBounds,
    PostJobBounds,
    TransferBounds,
    WarningCode,
    seconds,
)
from gridfleet.common import formatting
from gridfleet.common.units import (
    MINUTE,
    NEVER,
    SECOND,
    next_multiple,
    spell_duration,
)
from gridfleet.core.transfers import FILE_TIMEOUT
from gridfleet.daemons import DAEMONS
from gridfleet.daemons.asynch_transfer import AsynchTransfer
from gridfleet.daemons.fts_monitor import FtsMonitor
from gridfleet.daemons.post_job import PostJob
from gridfleet.daemons.reporter import Reporter
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.faults import Effect, Fault

MAX_GROUPS = 5
"""Measured links all differ. After the slowest few, the rest share the bounds of their slowest."""

_PHASES = 100
"""At how many times within a recurring window a first failure is tried."""
_AT_ONCE = 0


def transfer_daemons(scenario: Scenario) -> list[str]:
    """The daemons that a transfer passes through."""
    daemons = ["asynch_transfer", "fts_monitor", "reporter"]
    if not scenario.table_of(AsynchTransfer).pick_up_retry:
        daemons.append("retry_manager")
    return daemons


class StageOutTimes:
    """Times run from a transfer's creation. A `copy` is how long FTS takes over one attempt."""

    def __init__(self, scenario: Scenario, *, awaited: bool) -> None:
        """`awaited` is for the outputs of jobs, which PostJob gives up on."""
        self.polls = Polls(scenario, transfer_daemons(scenario))
        self.picked_up = "retry_manager" not in self.polls.intervals
        self.monitor = scenario.table_of(FtsMonitor)
        self.reporter = scenario.table_of(Reporter)
        self.post_job = post_job = scenario.table_of(PostJob)
        timeout = post_job.timeout if awaited else NEVER
        lag = post_job.interval + post_job.transfer_poll
        self.kill_after = Span(timeout, min(timeout + lag, NEVER))
        """The time until PostJob kills a transfer. A result in that very instant is too late."""
        self._overwrite = scenario.safeguards.overwrite
        self._submitted = self.polls.intervals["asynch_transfer"]
        # A transfer is created in a cycle of a daemon or a service, so at a multiple of this.
        intervals = [scenario.settings_of(name).interval for name in DAEMONS]
        self._created = math.gcd(MINUTE, *intervals) if all(intervals) else ANY_TIME

    def starts(self, curve: Curve, attempt: int, copy: int) -> Span:
        """The earliest is after failures at once, and the latest after failures at the end."""
        quick = partial(_Attempts(self, curve.shortest, _AT_ONCE).start, attempt)
        slow = partial(_Attempts(self, curve.longest, copy).start, attempt)
        return Span(self._from_creation(quick).least, self._from_creation(slow).most)

    def longest(self, curve: Curve, copy: int) -> int:
        """Until the last attempt is `DONE` or `FAILED`."""
        if not curve.followed_to_the_end:
            return NEVER
        attempts = _Attempts(self, curve.longest, copy)
        return self._from_creation(partial(attempts.result, curve.attempts, copy)).most

    def outage_survived(self, curve: Curve, copy: int) -> int:
        """The longest outage that fails copies and ends before the last useful attempt starts."""
        copy = min(copy, self.monitor.latest_timeout)
        in_time = self._attempts_in_time(
            curve, _Attempts(self, curve.longest, _AT_ONCE, copy), copy
        )
        if in_time >= NEVER or in_time < 2:
            return NEVER if in_time >= NEVER else 0
        # It can begin at any time, and ends the first attempt there and then.
        last_start = partial(_Attempts(self, curve.shortest, _AT_ONCE).start, in_time)
        return self.polls.span(last_start, ANY_TIME).least

    def hang_survived(self, curve: Curve, copy: int) -> int:
        """The longest outage that holds copies up. `curve` is the one for `file_timeout`."""
        if copy > self.monitor.earliest_timeout:
            return 0
        unnoticed = self.polls.span(self._timed_out, self._submitted).least
        held = self._longest_in_time(
            lambda hang, poll, start: self.result(poll, start, copy + hang),
            NEVER if unnoticed >= NEVER else unnoticed - copy,
        )
        if curve.attempts > 1 and self.monitor.cancel_on_timeout:
            if self.monitor.earliest_timeout < self.monitor.latest_timeout:
                return held  # when each attempt is given up depends on the other files
            return max(held, self._hang_retried(curve, copy))
        if curve.attempts > 1 and self._overwrite:
            # The second attempt waits for the first copy to land, and so for the outage's end.
            return max(held, self._longest_in_time(partial(self._after_hang, curve, copy), NEVER))
        return held

    def file_outage_survived(self, curve: Curve, copy: int, reruns: Reruns) -> int:
        """A node runs again only if its transfer has failed for good before PostJob gives up."""
        survived, copy = self.outage_survived(curve, copy), min(copy, self.monitor.latest_timeout)
        slowest = _Attempts(self, curve.longest, _AT_ONCE, copy)
        if not reruns.times or self._attempts_in_time(curve, slowest, copy) < curve.attempts:
            return survived
        if survived >= NEVER:
            return NEVER
        last_start = partial(_Attempts(self, curve.shortest, _AT_ONCE).start, curve.attempts)
        each = self.polls.span(last_start, self._submitted).least
        return min(survived + reruns.times * each + reruns.least_time, NEVER)

    def file_hang_survived(self, curve: Curve, copy: int, reruns: Reruns) -> int:
        survived, monitor = self.hang_survived(curve, copy), self.monitor
        given_up = monitor.cancel_on_timeout and monitor.earliest_timeout == monitor.latest_timeout
        if not (reruns.times and given_up and 0 < survived < NEVER):
            return survived
        slowest = _Attempts(self, curve.longest, NEVER)
        if self._attempts_in_time(curve, slowest, NEVER) < curve.attempts:
            return survived
        each = self._last_timeout(curve, curve.attempts)
        return max(survived, min((reruns.times + 1) * each + reruns.least_time - 2 * copy, NEVER))

    def result(self, poll: Poll, start: Instant, copy: int) -> Instant:
        ended = start.later(min(copy, self.monitor.latest_timeout))
        return poll("reporter", poll("fts_monitor", ended))

    def restart(self, poll: Poll, start: Instant, copy: int, wait: int) -> Instant:
        """The start of the attempt after one that fails."""
        ready = self.result(poll, start, copy)
        if not self.picked_up:
            ready = poll("retry_manager", ready.later(wait))
        if copy > self.monitor.earliest_timeout and self.reporter.retry_timeouts:
            # A file has one writer, so the monitor must first see the old copy end.
            cancelled = self.monitor.cancel_on_timeout
            given_up = start.later(self.monitor.latest_timeout)
            ended = poll("fts_monitor", given_up) if cancelled else start.later(copy)
            ready = max(ready, poll("fts_monitor", ended))
        return poll("asynch_transfer", ready)

    def _timed_out(self, poll: Poll, start: Instant) -> Instant:
        return poll("fts_monitor", start.later(self.monitor.earliest_timeout))

    def _from_creation(self, path: Path) -> Span:
        return self.polls.span(
            lambda poll, created: path(poll, poll("asynch_transfer", created)), self._created
        )

    def _is_late(self, result: Path) -> bool:
        return self._from_creation(result).most >= self.kill_after.least

    def _attempts_in_time(self, curve: Curve, attempts: "_Attempts", copy: int) -> int:
        """How many attempts surely have their result before PostJob gives up."""
        if self.kill_after.least >= NEVER:
            return NEVER if curve.attempts >= NEVER else curve.followed
        return bisect_left(
            range(1, curve.followed + 1),
            True,
            key=lambda attempt: self._is_late(partial(attempts.result, attempt, copy)),
        )

    def _longest_in_time(self, result: Callable[[int, Poll, Instant], Instant], limit: int) -> int:
        """The longest hang, up to a limit, after which the result still comes in time."""
        if self.kill_after.least >= NEVER or not self._is_late(partial(result, limit)):
            return limit
        hangs = range(min(limit, self.kill_after.least) + 1)
        late = bisect_left(hangs, True, key=lambda hang: self._is_late(partial(result, hang)))
        return max(late - 1, 0)

    def _hang_retried(self, curve: Curve, copy: int) -> int:
        in_time = self._attempts_in_time(curve, _Attempts(self, curve.longest, NEVER), NEVER)
        if in_time >= NEVER or in_time < 2:
            return NEVER if in_time >= NEVER else 0
        end = self._last_timeout(curve, in_time)
        # It may begin as the first copy is about to end, and must leave time for a whole one.
        return NEVER if end >= NEVER else end - 2 * copy

    def _last_timeout(self, curve: Curve, count: int) -> int:
        """The least time in which the monitor gives up on so many attempts in a row."""
        attempts = _Attempts(self, curve.shortest, NEVER)
        return self.polls.span(
            lambda poll, start: self._timed_out(poll, attempts.start(count, poll, start)),
            self._submitted,
        ).least

    def _after_hang(
        self, curve: Curve, copy: int, hang: int, poll: Poll, start: Instant
    ) -> Instant:
        return self.result(poll, self.restart(poll, start, copy + hang, curve.longest[0]), copy)


class _Attempts:
    """A series of failed attempts, timed from the start of the first."""

    def __init__(
        self,
        stage_out: StageOutTimes,
        waits: Sequence[int],
        copy: int,
        first_copy: int | None = None,
    ) -> None:
        self._stage_out = stage_out
        self._waits = waits
        self._copy = copy
        self._first_copy = copy if first_copy is None else first_copy
        self._starts: dict[tuple[Poll, Instant], list[Instant]] = {}
        """The starts from the second attempt on. Many first starts share a second."""

    def start(self, attempt: int, poll: Poll, first: Instant) -> Instant:
        if attempt == 1:
            return first
        restart = partial(self._stage_out.restart, poll)
        second = restart(first, self._first_copy, self._waits[0])
        starts = self._starts.setdefault((poll, second), [second])
        while len(starts) < attempt - 1:
            starts.append(restart(starts[-1], self._copy, self._waits[len(starts)]))
        return starts[attempt - 2]

    def result(self, attempt: int, copy: int, poll: Poll, first: Instant) -> Instant:
        return self._stage_out.result(poll, self.start(attempt, poll, first), copy)


class TransferTimers:
    """A longer copy only makes a bound worse, so a group of links has its slowest's bounds."""

    entity = "transfer"

    def __init__(
        self, scenario: Scenario, routes: Sequence[Route], nodes: NodeTimers | None
    ) -> None:
        """Without the timers of nodes, a file is taken to get one transfer only."""
        self._scenario = scenario
        self._routes = routes
        self._standalone = StageOutTimes(scenario, awaited=False)
        self._awaited = StageOutTimes(scenario, awaited=True)
        self.reruns = NodeReruns(scenario, nodes)
        self._survived: dict[tuple[bool, int, Curve, Reruns, Effect], int] = {}
        self.polls = self._standalone.polls
        self.curves = Curves(
            self.entity, scenario.retry.transfer, self._standalone.reporter.recoverable
        )

    def bounds(self) -> TransferBounds:
        links = [self._link_bounds(group) for group in _groups(self._routes)]
        post_job = PostJobBounds(*map(seconds, self._awaited.kill_after)) if self._of_jobs else None
        timelines = self.curves.timelines(self.starts)
        return TransferBounds(timelines, links, post_job, list(self._assumptions()))

    def starts(self, curve: Curve, attempt: int) -> Span:
        return self._standalone.starts(curve, attempt, _slowest(self._routes).copy)

    def survives(self, outage: Fault, routes: Sequence[Route], *, rerun: bool = True) -> int:
        """The longest such outage that the files on these routes survive."""
        error = FILE_TIMEOUT if outage.effect is Effect.HANG else outage.error_text
        curve = self.curves.of(error)
        reruns = self.reruns.after(outage, error, routes) if rerun else Reruns()
        return min(
            self._file_survives(each, curve, reruns if each.of_jobs else Reruns(), outage.effect)
            for each in _slowest_by_kind(routes)
        )

    def may_need_rerun(self, outage: Fault, routes: Sequence[Route], length: int) -> bool:
        return self.survives(outage, routes, rerun=False) < min(
            length, self.survives(outage, routes)
        )

    def can_fail_every_attempt(self, outage: Fault, copy: int) -> bool:
        """Whether each attempt of a transfer can meet a window, if these recur at fixed times."""
        period, length = outage.every and outage.every.fixed, outage.duration.fixed
        curve = self.curves.of(outage.error_text)
        if not (period and length and curve.followed_to_the_end) or outage.effect is Effect.HANG:
            return False
        starts = (self.starts(curve, attempt).least for attempt in range(1, curve.attempts + 1))
        waits = [later - earlier for earlier, later in pairwise(starts)]

        def all_fail(time: int) -> bool:
            """`time` is that of the first failure, from the start of a window."""
            for wait in waits:
                time = (time + wait) % period
                if time >= length:
                    if time + copy <= period:
                        return False
                    time = 0  # the next window ends the copy
            return True

        return any(all_fail(length * step // _PHASES) for step in range(_PHASES))

    def follows(self, curve: Curve) -> bool:
        """Whether every attempt that could matter to a bound is followed."""
        kill_after = self._awaited.kill_after.least if self._of_jobs else NEVER
        if kill_after >= NEVER:
            return curve.followed_to_the_end or curve.attempts >= NEVER
        return curve.followed_to_the_end or self.starts(curve, curve.followed).least >= kill_after

    def can_time_out(self, route: Route) -> bool:
        return not route.bounded or route.copy > self._standalone.monitor.earliest_timeout

    def warnings(self) -> Iterator[CheckWarning]:
        if self._standalone.picked_up and any(self.curves.worst.longest):
            yield CheckWarning(
                WarningCode.UNUSED,
                "daemons.asynch_transfer.pick_up_retry defeats every cooloff of retry.transfer: "
                "a transfer is tried again at the next poll.",
            )
        else:
            yield from self.curves.flaws()
        monitor = self._standalone.monitor
        timeout = monitor.earliest_timeout
        key = "timeout" if timeout == monitor.timeout else "job_timeout"
        if slow := [route for route in self._routes if timeout < route.copy < NEVER]:
            route = _slowest(slow)
            extent = "can take" if route.bounded else "in a thousand takes"
            among = f" while {route.sharers:,} share its bandwidth" if route.sharers > 1 else ""
            takes = _beside(route.copy, timeout)
            yield CheckWarning(
                WarningCode.COPY_TOO_LONG,
                f"A copy {extent} {takes} on {route.link}{among}, which is "
                f"longer than daemons.fts_monitor.{key} ({spell_duration(timeout)}).",
            )
        if self._of_jobs and self._awaited.kill_after.least < NEVER:
            yield from self._against_post_job()

    def _against_post_job(self) -> Iterator[CheckWarning]:
        post_job, kill_after = self._awaited.post_job, self._awaited.kill_after
        gives_up = f"PostJob gives up after {spell_duration(post_job.timeout)}"
        if notice := nesting_warning(self._scenario):
            yield CheckWarning(WarningCode.NOT_NESTED, notice)
        longest = self._awaited.longest(self.curves.worst, _slowest(self._of_jobs).copy)
        if longest >= kill_after.least:
            takes = (
                "has no limit"
                if longest >= NEVER
                else f"can take {_beside(longest, post_job.timeout)}"
            )
            yield CheckWarning(
                WarningCode.STAGE_OUT_TOO_LONG,
                f"Stage-out {takes} with all its retries, and {gives_up} "
                "(daemons.post_job.timeout), which fails the node for good.",
            )
        if self._scenario.safeguards.cancel_in_flight:
            why = f"{gives_up} on a job's output"
            yield from self.curves.unreachable(self.starts, kill_after.most, why)
        deferral = next_multiple(post_job.defer, post_job.interval)
        defers = post_job.injection_failure_rate and post_job.defer_failed_injection
        if defers and deferral >= post_job.timeout:
            yield CheckWarning(
                WarningCode.NO_SECOND_INJECTION,
                "A failed injection is never tried again: daemons.post_job.defer is "
                f"{spell_duration(post_job.defer)}, and {gives_up}.",
            )

    @property
    def _of_jobs(self) -> list[Route]:
        return [route for route in self._routes if route.of_jobs]

    def _stage_out_of(self, route: Route) -> StageOutTimes:
        return self._awaited if route.of_jobs else self._standalone

    def _survives_any(self, routes: Sequence[Route], effect: Effect) -> int:
        """For the outage of storage at either end, or of a link."""
        met, copy = defaultdict(list), _slowest(routes).copy
        for route in routes:
            for target in {route.source, route.destination, route.link}:
                met[target].append(route._replace(copy=copy))
        return min(self.survives(Fault(target=each, effect=effect), met[each]) for each in met)

    def _file_survives(self, route: Route, curve: Curve, reruns: Reruns, effect: Effect) -> int:
        """Worked out once for the many links that are alike."""
        key = route.of_jobs, route.copy, curve, reruns, effect
        if key not in self._survived:
            stage_out, hangs = self._stage_out_of(route), effect is Effect.HANG
            bound = stage_out.file_hang_survived if hangs else stage_out.file_outage_survived
            self._survived[key] = bound(curve, route.copy, reruns)
        return self._survived[key]

    def _link_bounds(self, routes: Sequence[Route]) -> LinkBounds:
        slowest, worst = _slowest(routes), self.curves.worst
        stage_out, copy = self._stage_out_of(slowest), slowest.copy
        # An outage's error names its target, and an override may match that.
        targets = {"fts", "*"}.union(*((r.source, r.destination, r.link) for r in routes))
        curves = {self.curves.of(Fault(target=target).error_text) for target in targets}
        return LinkBounds(
            links=sorted(route.link for route in routes),
            of_jobs=slowest.of_jobs,
            copy=seconds(copy),
            copy_is_bounded=all(route.bounded for route in routes),
            stage_out=seconds(stage_out.longest(worst, copy)),
            stage_out_stalled=seconds(stage_out.longest(worst, NEVER)),
            outage_survived=seconds(min(stage_out.outage_survived(c, copy) for c in curves)),
            hang_survived=seconds(stage_out.hang_survived(self.curves.of(FILE_TIMEOUT), copy)),
            file_outage_survived=seconds(self._survives_any(routes, Effect.FAIL)),
            file_hang_survived=seconds(self._survives_any(routes, Effect.HANG)),
        )

    def _assumptions(self) -> Iterator[str]:
        if any(route.crowded for route in self._routes):
            yield "No file queues for a slot on its link, except in the stalled stage-out."
        if not all(route.bounded for route in self._routes):
            quantile = formatting.percent(QUANTILE)
            yield f"A copy is within its {quantile} quantile, except in the stalled stage-out."
        if self._of_jobs:
            yield "FTS holds no copy of the file from an earlier attempt of its node."
        yield "A file that survives an outage meets no other failure, and nor do its jobs."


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


def _beside(duration: float, limit: int) -> str:
    """A duration that is compared with a limit, and so must not be rounded onto it."""
    return formatting.seconds(duration / SECOND, [limit / SECOND])


def nesting_warning(scenario: Scenario) -> str | None:
    """PostJob should wait at least as long as the monitor. The warning, if it does not."""
    outer, inner = scenario.table_of(PostJob).timeout, scenario.table_of(FtsMonitor).timeout
    if outer >= inner:
        return None
    limit = "never" if inner >= NEVER else spell_duration(inner)
    return (
        f"The timers do not nest: daemons.post_job.timeout ({spell_duration(outer)}) is shorter "
        f"than daemons.fts_monitor.timeout ({limit}), so PostJob can give up on files that "
        "FTS still holds."
    )
