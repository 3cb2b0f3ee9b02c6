"""The retry policy of nodes, transfers and publications: a value, with no clock or database."""

from collections.abc import Callable, Iterable
from typing import Annotated, Self

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, ValidationInfo

from gridfleet.common.errors import suggest
from gridfleet.common.rng import KeyedRng
from gridfleet.common.settings import (
    Choice,
    Duration,
    Limit,
    Listed,
    Name,
    Settings,
    Share,
    Timeout,
    Unit,
    setting,
)
from gridfleet.common.units import LONGEST_WAIT, SECOND

Waits = Annotated[tuple[Duration, ...], Listed, Unit("list of durations")]
ErrorText = Annotated[Name, BeforeValidator(lambda v: str(v) if type(v) is int else v)]


class Backoff(Choice):
    FIXED = "fixed"
    LINEAR = "linear"
    SQUARED = "squared"
    EXPONENTIAL = "exponential"
    WMAGENT_LINEAR = "wmagent-linear"
    WMAGENT_SQUARED = "wmagent-squared"
    WMAGENT_EXPONENTIAL = "wmagent-exponential"

    def wait(self, cooloff: int, k: int) -> float:
        """The k-th wait, from 1. WMAgent's curves count from n = 0 instead."""
        n = k - 1
        match self:
            case Backoff.FIXED:
                return cooloff
            case Backoff.LINEAR:
                return cooloff * k
            case Backoff.SQUARED:
                return cooloff * k * k
            case Backoff.EXPONENTIAL:
                return cooloff << min(n, 64)
            case Backoff.WMAGENT_LINEAR:
                return cooloff * n
            case Backoff.WMAGENT_SQUARED:
                return cooloff * n * n
            case Backoff.WMAGENT_EXPONENTIAL:
                try:
                    return (cooloff / SECOND) ** n * SECOND
                except OverflowError:
                    return LONGEST_WAIT


Curve = Callable[[int, int, str, float], float]
"""A plugin's backoff: the wait, from the attempt, the cooloff, the reason and a draw."""


class PluginBackoff(str):
    """The name of a plugin's backoff, which is all that a scenario or a database holds of it."""

    curve: Curve

    def wait(self, cooloff: int, attempt: int, rng: KeyedRng, reason: str) -> float:
        wait = self.curve(attempt, cooloff, reason, rng.uniform("backoff"))
        if not isinstance(wait, int | float) or not wait >= 0:
            raise ValueError(f"the backoff {self} gave {wait!r}, and not a number from 0")
        return wait


def _backoff(value: object, info: ValidationInfo) -> Backoff | PluginBackoff:
    """The context of the validation holds the plugins' curves, by name."""
    curves, name = info.context or {}, Backoff.spelt(value)
    if name in list(Backoff):
        return Backoff(name)
    if name not in curves:
        hint = suggest(name, [*map(str, Backoff), *curves])
        raise ValueError(f"{value!r:.80} is not built in, nor in a --plugin; {hint}")
    backoff = PluginBackoff(name)
    backoff.curve = curves[name]
    return backoff


AnyBackoff = Annotated[
    Backoff | PluginBackoff,
    PlainValidator(_backoff),
    PlainSerializer(str, return_type=str),
    Unit(
        f"{', '.join(f'`{each}`' for each in Backoff)}, "
        "or a [plugin's](../guides/plugins.md#a-backoff)"
    ),
]


class Override(Settings):
    """Other timings for one kind of error. Keys left out keep the policy's value."""

    error: ErrorText = setting(
        ..., "Text that the reason contains, in any letter case. A number is a job's exit code."
    )
    cooloff: Duration | None = setting(None, "As in the policy; replaces its `waits` too.")
    backoff: AnyBackoff | None = setting(None, "As in the policy; replaces its `waits` too.")
    waits: Waits | None = setting(None, "As in the policy.")
    cap: Timeout | None = setting(None, "As in the policy.")
    jitter: Share | None = setting(None, "As in the policy.")
    max_attempts: Limit | None = setting(None, "As in the policy; 1 means no retry.")

    def matches(self, reason: str, exit_code: int | None = None) -> bool:
        if not self.error.isdigit():
            return mentions(reason, [self.error])
        if exit_code is not None:
            return self.error == str(exit_code)
        return self.error in reason.replace(":", " ").split()  # as in a server's "HTTP 507"


class RetryPolicy(Settings):
    cooloff: Duration = setting("2h", "The first wait, and the base of the backoff.")
    backoff: AnyBackoff = setting("fixed", "How the wait grows from one failure to the next.")
    waits: Waits = setting([], "The waits in order, in place of the curve. The last one repeats.")
    cap: Timeout = setting("never", "No wait is longer, jitter included.")
    jitter: Share = setting(0, "Each wait is lengthened by a keyed draw of up to this share of it.")
    max_attempts: Limit = setting(3, "The first attempt counts.")
    overrides: tuple[Override, ...] = setting([], "Per error; the first that matches applies.")

    def for_error(self, reason: str, exit_code: int | None = None) -> Self:
        """The policy for an error's text and, if a job failed with one, its exit code."""
        for override in self.overrides:
            if override.matches(reason, exit_code):
                changes = {key: value for key, value in override if value is not None}
                del changes["error"]
                if changes.keys() & {"cooloff", "backoff"}:
                    changes.setdefault("waits", ())
                return self.replace(overrides=(), **changes)
        return self

    @property
    def computable(self) -> bool:
        """Whether its waits can be known without running a plugin."""
        return bool(self.waits) or isinstance(self.backoff, Backoff)

    def nominal_wait(self, attempt: int) -> int:
        """The wait after the failure of `attempt`, before jitter, if it is computable."""
        if self.waits:
            wait: float = self.waits[min(attempt, len(self.waits)) - 1]
        else:
            assert isinstance(self.backoff, Backoff)
            wait = self.backoff.wait(self.cooloff, attempt)
        return round(min(wait, self.cap, LONGEST_WAIT))

    def wait(
        self, rng: KeyedRng, reason: str, exit_code: int | None = None, earlier: int = 0
    ) -> int | None:
        """How long to cool off after this attempt failed, or None if it was the last.

        The `earlier` attempts, from before a node was resubmitted, do not count.
        """
        policy, attempt = self.for_error(reason, exit_code), rng.attempt - earlier
        if attempt >= policy.max_attempts:
            return None
        if isinstance(policy.backoff, PluginBackoff) and not policy.waits:
            wait = round(
                min(policy.backoff.wait(policy.cooloff, attempt, rng, reason), LONGEST_WAIT)
            )
        else:
            wait = policy.nominal_wait(attempt)
        if policy.jitter:
            return policy.jittered(wait, rng.uniform("jitter"))
        return min(wait, policy.cap)

    def jittered(self, wait: int, draw: float) -> int:
        """A wait with its jitter, for a draw from 0 to 1."""
        return min(wait + round(wait * self.jitter * draw), self.cap)


def mentions(reason: str, phrases: Iterable[str]) -> bool:
    """Whether an error's text contains one of the phrases, in any letter case."""
    text = reason.lower()
    return any(phrase.lower() in text for phrase in phrases)
