"""The arithmetic of a transfer, as ASO's daemons pass it round and PostJob waits for it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from gridfleet.analysis.check.curves import Curve
from gridfleet.analysis.check.polls import ANY_TIME, Moment, Path, Poll, Polls, Span
from gridfleet.common.units import MINUTE, NEVER
from gridfleet.daemons import DAEMONS
from gridfleet.daemons.asynch_transfer import AsynchTransferSettings
from gridfleet.daemons.fts_monitor import FtsMonitorSettings
from gridfleet.daemons.post_job import PostJobSettings
from gridfleet.daemons.reporter import ReporterSettings
from gridfleet.scenario.schema import Scenario

_AT_ONCE = 0


def daemons(scenario: Scenario) -> tuple[str, ...]:
    """Those that a transfer passes through."""
    picked_up = cast(AsynchTransferSettings, scenario.settings_of("asynch_transfer")).pick_up_retry
    return ("asynch_transfer", "fts_monitor", "reporter", *("retry_manager",) * (not picked_up))


class StageOut:
    """Times run from a transfer's creation. A `copy` is how long FTS takes over one attempt."""

    def __init__(self, scenario: Scenario, *, awaited: bool) -> None:
        """`awaited` is for the outputs of jobs, which PostJob gives up on."""
        self.polls = Polls(scenario, daemons(scenario))
        self.picked_up = "retry_manager" not in self.polls.intervals
        self.monitor = cast(FtsMonitorSettings, scenario.settings_of("fts_monitor"))
        self.reporter = cast(ReporterSettings, scenario.settings_of("reporter"))
        self.post_job = post_job = cast(PostJobSettings, scenario.settings_of("post_job"))
        timeout = post_job.timeout if awaited else NEVER
        lag = post_job.interval + post_job.defer * post_job.defer_while_waiting
        self.patience = Span(timeout, min(timeout + lag, NEVER))
        """Until PostJob kills a transfer. A verdict in that very instant is too late."""
        self._overwrite = scenario.safeguards.overwrite
        self._submitted = self.polls.intervals["asynch_transfer"]
        # Whoever creates a transfer does so in a cycle, and the services' are the most frequent.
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
        return self._from_creation(partial(attempts.verdict, curve.attempts, copy)).most

    def outage_survived(self, curve: Curve, copy: int) -> int:
        """The longest outage that fails work, and is over when the last useful attempt starts."""
        copy = min(copy, self.monitor.most_patience)
        useful = self._in_time(curve, _Attempts(self, curve.longest, _AT_ONCE, copy), copy)
        if useful >= NEVER or useful < 2:
            return NEVER if useful >= NEVER else 0
        # It can begin at any time, and ends the first attempt there and then.
        last_start = partial(_Attempts(self, curve.shortest, _AT_ONCE).start, useful)
        return self.polls.span(last_start, ANY_TIME).least

    def hang_survived(self, curve: Curve, copy: int) -> int:
        """The longest outage that holds copies up. `curve` is the one for `file_timeout`."""
        if copy > self.monitor.least_patience:
            return 0
        unnoticed = self.polls.span(self._timed_out, self._submitted).least
        held = self._longest_in_time(
            lambda hang, poll, start: self.verdict(poll, start, copy + hang),
            NEVER if unnoticed >= NEVER else unnoticed - copy,
        )
        if curve.attempts > 1 and self.monitor.cancel_on_timeout:
            if self.monitor.least_patience < self.monitor.most_patience:
                return held  # when each attempt is given up depends on the other files
            return max(held, self._hang_retried(curve, copy))
        if curve.attempts > 1 and self._overwrite:
            # The second attempt waits for the first copy to land, and so for the outage's end.
            return max(held, self._longest_in_time(partial(self._after_hang, curve, copy), NEVER))
        return held

    def verdict(self, poll: Poll, start: Moment, copy: int) -> Moment:
        ended = start.later(min(copy, self.monitor.most_patience))
        return poll("reporter", poll("fts_monitor", ended))

    def restart(self, poll: Poll, start: Moment, copy: int, wait: int) -> Moment:
        """The start of the attempt after one that fails."""
        ready = self.verdict(poll, start, copy)
        if not self.picked_up:
            ready = poll("retry_manager", ready.later(wait))
        if copy > self.monitor.least_patience and self.reporter.retry_timeouts:
            # A file has one writer, so the monitor must first see the old copy end.
            cancelled = self.monitor.cancel_on_timeout
            given_up = start.later(self.monitor.most_patience)
            ended = poll("fts_monitor", given_up) if cancelled else start.later(copy)
            ready = max(ready, poll("fts_monitor", ended))
        return poll("asynch_transfer", ready)

    def _timed_out(self, poll: Poll, start: Moment) -> Moment:
        return poll("fts_monitor", start.later(self.monitor.least_patience))

    def _from_creation(self, path: Path) -> Span:
        return self.polls.span(
            lambda poll, created: path(poll, poll("asynch_transfer", created)), self._created
        )

    def _is_late(self, verdict: Path) -> bool:
        return self._from_creation(verdict).most >= self.patience.least

    def _in_time(self, curve: Curve, attempts: "_Attempts", copy: int) -> int:
        """How many attempts surely have their verdict before PostJob gives up."""
        if self.patience.least >= NEVER:
            return NEVER if curve.attempts >= NEVER else curve.followed
        return bisect_left(
            range(1, curve.followed + 1),
            True,
            key=lambda attempt: self._is_late(partial(attempts.verdict, attempt, copy)),
        )

    def _longest_in_time(self, verdict: Callable[[int, Poll, Moment], Moment], limit: int) -> int:
        """The longest hang, up to a limit, after which the verdict still comes in time."""
        if self.patience.least >= NEVER or not self._is_late(partial(verdict, limit)):
            return limit
        hangs = range(min(limit, self.patience.least) + 1)
        late = bisect_left(hangs, True, key=lambda hang: self._is_late(partial(verdict, hang)))
        return max(late - 1, 0)

    def _hang_retried(self, curve: Curve, copy: int) -> int:
        useful = self._in_time(curve, _Attempts(self, curve.longest, NEVER), NEVER)
        if useful >= NEVER or useful < 2:
            return NEVER if useful >= NEVER else 0
        attempts = _Attempts(self, curve.shortest, NEVER)
        end = self.polls.span(
            lambda poll, start: self._timed_out(poll, attempts.start(useful, poll, start)),
            self._submitted,
        ).least
        # It may begin as the first copy is about to end, and must leave time for a whole one.
        return NEVER if end >= NEVER else end - 2 * copy

    def _after_hang(self, curve: Curve, copy: int, hang: int, poll: Poll, start: Moment) -> Moment:
        return self.verdict(poll, self.restart(poll, start, copy + hang, curve.longest[0]), copy)


class _Attempts:
    """One run of failures, followed from the start of the first attempt."""

    def __init__(
        self, stage_out: StageOut, waits: Sequence[int], copy: int, first_copy: int | None = None
    ) -> None:
        self._stage_out = stage_out
        self._waits = waits
        self._copy = copy
        self._first_copy = copy if first_copy is None else first_copy
        self._starts: dict[tuple[Poll, Moment], list[Moment]] = {}
        """From the second on. Polling leaves few distinct ones, however many firsts are tried."""

    def start(self, attempt: int, poll: Poll, first: Moment) -> Moment:
        if attempt == 1:
            return first
        restart = partial(self._stage_out.restart, poll)
        second = restart(first, self._first_copy, self._waits[0])
        starts = self._starts.setdefault((poll, second), [second])
        while len(starts) < attempt - 1:
            starts.append(restart(starts[-1], self._copy, self._waits[len(starts)]))
        return starts[attempt - 2]

    def verdict(self, attempt: int, copy: int, poll: Poll, first: Moment) -> Moment:
        return self._stage_out.verdict(poll, self.start(attempt, poll, first), copy)
