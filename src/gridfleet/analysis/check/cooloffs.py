"""A retry policy as ranges of waits, its flaws, and the bounds of nodes and publications."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from gridfleet.analysis.check.polls import Polls, Span
from gridfleet.analysis.check.results import (
    Attempt,
    CheckWarning,
    NodeBounds,
    PublicationBounds,
    Timeline,
    WarningCode,
    seconds,
)
from gridfleet.common.formatting import counted, long_duration
from gridfleet.common.retry import RetryPolicy
from gridfleet.common.units import DAY, NEVER
from gridfleet.daemons.post_job import PostJob
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.faults import Effect, Fault

MAX_FOLLOWED = 1000
"""Later attempts are not worked out."""
ATTEMPTS_LISTED = 10
ABSURD_WAIT = 7 * DAY

Starts = Callable[["Curve", int], Span]
"""The earliest and the latest start of an attempt."""


@dataclass(frozen=True, eq=False)
class Curve:
    """The waits of one policy, without and with the most jitter."""

    attempts: int
    shortest: tuple[int, ...] = ()
    longest: tuple[int, ...] = ()
    """The waits after the first attempt, the second, ..., up to MAX_FOLLOWED attempts."""

    @property
    def followed(self) -> int:
        return min(self.attempts, MAX_FOLLOWED)

    @property
    def followed_to_the_end(self) -> bool:
        return self.attempts <= MAX_FOLLOWED


NO_RETRY = Curve(1)


@dataclass(frozen=True)
class Branch:
    """The policy itself, or one of its overrides."""

    key: str
    error: str | None
    policy: RetryPolicy
    curve: Curve


class Curves:
    """The curves of an entity's policy and of its overrides."""

    def __init__(self, entity: str, policy: RetryPolicy, retried: Callable[[str], bool]) -> None:
        """`retried` says whether the entity's daemon takes an error as recoverable."""
        self._policy = policy
        self._retried = retried
        self.key = f"retry.{entity}"

    def of(self, error: str) -> Curve:
        if not self._retried(error):
            return NO_RETRY
        policy = self._policy.for_error(error)
        alike = (b.curve for b in self.branches if b.curve is not NO_RETRY and b.policy == policy)
        return next(alike, None) or _curve(policy)

    @cached_property
    def branches(self) -> list[Branch]:
        """The policy, and each override that no earlier one hides."""
        branches = [Branch(self.key, None, self._policy, _curve(self._policy))]
        for key, error, earlier in self._overrides():
            if earlier is None:
                policy = self._policy.for_error(error)
                curve = _curve(policy) if self._retried(error) else NO_RETRY
                branches.append(Branch(key, error, policy, curve))
        return branches

    @cached_property
    def worst(self) -> Curve:
        """The curve for any mix of errors: attempts count across them, so any wait can occur."""
        curves = [branch.curve for branch in self.branches]
        waits = range(max(curve.followed for curve in curves) - 1)
        return Curve(
            max(curve.attempts for curve in curves),
            tuple(min(c.shortest[k] for c in curves if k < len(c.shortest)) for k in waits),
            tuple(max(c.longest[k] for c in curves if k < len(c.longest)) for k in waits),
        )

    def timelines(self, starts: Starts) -> list[Timeline]:
        return [_timeline(branch, starts) for branch in self.branches]

    def flaws(self) -> Iterator[CheckWarning]:
        for key, error, earlier in self._overrides():
            if earlier is not None:
                yield _unused(f"{key} ({error!r}) never applies: {earlier!r} matches first")
        for branch in self.branches:
            if branch.error and branch.policy.max_attempts > 1 and branch.curve is NO_RETRY:
                yield _unused(f"{branch.key} never applies: {branch.error!r} is not recoverable")
            yield from _absurd(branch)
            yield from _cut_off(branch, self._policy)

    def unreachable(self, starts: Starts, limit: int, why: str) -> Iterator[CheckWarning]:
        """The attempts that start at `limit` or later, however quickly the others fail."""
        for branch in self.branches:
            curve = branch.curve
            first = _first_at(starts, curve, limit)
            if first > curve.followed:
                continue
            which = f"attempts from {first} on" if first < curve.attempts else f"attempt {first}"
            unless = ", unless other errors come in between" if len(self.branches) > 1 else ""
            yield CheckWarning(
                WarningCode.UNREACHABLE,
                f"{branch.key}: {which} can never happen{unless}. Attempt {first} starts after "
                f"{long_duration(starts(curve, first).least)} at the earliest, and {why}.",
            )

    def _overrides(self) -> Iterator[tuple[str, str, str | None]]:
        """Each override's key and error, and the error of an earlier one that hides it."""
        overrides = self._policy.overrides
        for place, override in enumerate(overrides):
            earlier = (each.error for each in overrides[:place] if each.matches(override.error))
            yield f"{self.key}.overrides.{place + 1}", override.error, next(earlier, None)


def _curve(policy: RetryPolicy) -> Curve:
    failures = range(1, min(policy.max_attempts, MAX_FOLLOWED))
    shortest = tuple(map(policy.nominal_wait, failures))
    longest = tuple(policy.jittered(wait, 1) for wait in shortest)
    return Curve(policy.max_attempts, shortest, longest)


def _timeline(branch: Branch, starts: Starts) -> Timeline:
    curve = branch.curve
    numbers = set(range(1, min(curve.attempts, ATTEMPTS_LISTED) + 1))
    if curve.followed_to_the_end:
        numbers.add(curve.attempts)
    waits = [(0, 0), *zip(curve.shortest, curve.longest, strict=True)]
    return Timeline(
        branch.error,
        None if curve.attempts >= NEVER else curve.attempts,
        [Attempt(n, *map(seconds, (*waits[n - 1], *starts(curve, n)))) for n in sorted(numbers)],
    )


def _first_at(starts: Starts, curve: Curve, limit: int) -> int:
    """The first attempt that cannot start before a time."""
    attempts = range(1, curve.followed + 1)
    return 1 + bisect_left(attempts, limit, key=lambda attempt: starts(curve, attempt).least)


def _absurd(branch: Branch) -> Iterator[CheckWarning]:
    waits = branch.curve.shortest
    if number := next((k for k, wait in enumerate(waits, start=1) if wait > ABSURD_WAIT), None):
        yield CheckWarning(
            WarningCode.ABSURD_WAIT,
            f"{branch.key}: wait {number} is {long_duration(waits[number - 1])}. "
            "Shorten it, set a cap, or allow fewer attempts.",
        )
    if not branch.policy.waits and len(waits) > 2 and waits[2] < waits[1]:
        message = f"{branch.key}: the waits shrink, as powers of a cooloff below 1s do."
        yield CheckWarning(WarningCode.ABSURD_WAIT, message)


def _cut_off(branch: Branch, base: RetryPolicy) -> Iterator[CheckWarning]:
    """Values that a branch sets itself, and that its cap or its limit of attempts hides."""
    policy, curve = branch.policy, branch.curve
    if curve is NO_RETRY or curve.attempts < 2:
        return
    own = {key for key, value in policy if branch.error is None or value != getattr(base, key)}
    if "waits" in own and len(policy.waits) >= curve.attempts:
        waits, attempts = counted(len(policy.waits), "wait"), counted(curve.attempts, "attempt")
        yield _unused(
            f"{branch.key} lists {waits}, and {attempts} can use only {curve.attempts - 1}"
        )
    first = min(policy.waits) if policy.waits else policy.replace(cap=NEVER).nominal_wait(1)
    if first > policy.cap and own & {"cap", "cooloff", "waits"}:
        yield _unused(f"{branch.key}: the cap ({long_duration(policy.cap)}) is below every wait")


def _unused(message: str) -> CheckWarning:
    return CheckWarning(WarningCode.UNUSED, f"{message}.")


class _Cooloffs:
    """For nodes and publications, cooloffs give only the earliest time of an attempt.

    There is no latest: a job can queue for a slot, and a file can wait for its block to fill.
    """

    entity: str
    daemons: tuple[str, str]
    """The daemon that begins a cooloff, and the daemon that ends it."""

    def __init__(self, scenario: Scenario, retried: Callable[[str], bool]) -> None:
        self.polls = Polls(scenario, self.daemons)
        self.curves = Curves(self.entity, getattr(scenario.retry, self.entity), retried)
        self._polled = cache(self._at_least)

    def starts(self, curve: Curve, attempt: int) -> Span:
        """From the start of the first attempt."""
        least = sum(map(self._polled, curve.shortest[: attempt - 1]))
        return Span(least, NEVER if attempt > 1 else 0)

    def follows(self, curve: Curve) -> bool:
        return curve.followed_to_the_end or curve.attempts >= NEVER

    def warnings(self) -> Iterator[CheckWarning]:
        return self.curves.flaws()

    def _at_least(self, wait: int) -> int:
        begins, ends = self.daemons
        return self.polls.span(
            lambda poll, failure: poll(ends, poll(begins, failure).later(wait)),
            self.polls.intervals[begins],
        ).least


class NodeTimers(_Cooloffs):
    entity = "node"
    daemons = ("post_job", "dagman")

    def __init__(self, scenario: Scenario) -> None:
        recoverable = scenario.table_of(PostJob).recoverable
        super().__init__(scenario, lambda error: not error.isdecimal() or recoverable(int(error)))

    def bounds(self) -> NodeBounds:
        return NodeBounds(self.curves.timelines(self.starts))


class PublicationTimers(_Cooloffs):
    entity = "publication"
    daemons = ("dbs_publisher", "dbs_publisher")

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario, lambda error: True)

    def bounds(self) -> PublicationBounds:
        survived = self.survives(Fault(target="dbs"))
        return PublicationBounds(self.curves.timelines(self.starts), seconds(survived))

    def survives(self, outage: Fault) -> int:
        """The longest such outage of DBS: it is over when the last attempt starts."""
        curve = self.curves.of(outage.error_text)
        if outage.effect is Effect.HANG or curve.attempts >= NEVER:
            return NEVER
        return self.starts(curve, curve.followed).least
