"""Infers the retry policy that a log shows, from what followed each failure."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from gridfleet.common.retry import Backoff
from gridfleet.common.units import HOUR, MINUTE, SECOND, spell_duration
from gridfleet.importers.fts_messages import LoggedAttempt

File = Sequence[LoggedAttempt]
"""Its attempts in order. Only the last can be a success."""

_CURVES = (Backoff.FIXED, Backoff.LINEAR, Backoff.EXPONENTIAL, Backoff.SQUARED)
_ROUND_STEPS = (HOUR, 30 * MINUTE, 10 * MINUTE, 5 * MINUTE, MINUTE, 10 * SECOND, SECOND)
_HARDLY_EVER = 0.05


class Gaps(NamedTuple):
    """From the end of one failed attempt to the start of the next."""

    short: int
    """The 5th percentile."""
    usual: int
    """The median."""

    @property
    def wait(self) -> int:
        """The round figure that someone configured. Polls and queues only add to it."""
        slack = max(self.short // 20, self.usual - self.short)
        rounded = ((self.short + SECOND) // step * step for step in _ROUND_STEPS)
        return next((wait for wait in rounded if wait and self.short - wait <= slack), self.short)


@dataclass(frozen=True)
class Policy:
    gaps: list[Gaps]
    """After the first attempt, the second, and so on."""
    max_attempts: int | None
    """None if no file ran out of attempts."""
    permanent: list[str]
    """The errors that were not retried."""
    retried: list[str]
    log_end: int

    @property
    def lateness(self) -> int:
        """By how much a first retry usually followed the end of its wait."""
        return max(0, self.gaps[0].usual - self.gaps[0].wait) if self.gaps else 0

    def curves(self) -> list[Backoff]:
        """Those that explain every gap, the simplest first."""
        return [curve for curve in _CURVES if self._fits(curve, None)]

    def keys(self) -> dict[str, object]:
        """Of `retry.transfer`, but for `max_attempts`."""
        waits = [gaps.wait for gaps in self.gaps]
        for cap in (None, max(waits)):
            for curve in _CURVES:
                if self._fits(curve, cap):
                    keys = {"cooloff": spell_duration(waits[0]), "backoff": curve.value}
                    return {**keys, "cap": spell_duration(cap)} if cap else dict(keys)
        return {"waits": list(map(spell_duration, waits))}

    def _fits(self, curve: Backoff, cap: int | None) -> bool:
        for k, gaps in enumerate(self.gaps, start=1):
            wait = curve.wait(self.gaps[0].wait, k)
            wait = wait if cap is None else min(wait, cap)
            slack = wait / 10 + SECOND
            if not wait - slack <= gaps.usual <= wait + slack + 3 * self.lateness:
                return False
        return True

    def awaits_retry(self, file: File) -> bool:
        """Whether the log ends before the retry that the file was due."""
        last = file[-1]
        allowed = self.max_attempts is None or last.number < self.max_attempts
        retried = bool(last.error) and allowed and last.error not in self.permanent
        return retried and _too_late(last, self.gaps, self.log_end)


def infer_policy(files: Sequence[File], log_end: int) -> Policy:
    failed = [file for file in files if file[0].error]
    seen: defaultdict[int, list[int]] = defaultdict(list)
    retried: Counter[tuple[int, str]] = Counter()
    for file in failed:
        for attempt, following in pairwise(file):
            seen[attempt.number].append(max(0, following.start - attempt.end))
            retried[attempt.number, attempt.error] += 1
    gaps = [
        Gaps(sorted(each)[len(each) // 20], round(median(each))) for _, each in sorted(seen.items())
    ]
    # A failure just before the end of the log may have been retried after it.
    ends = (file[-1] for file in failed if file[-1].error)
    dropped = Counter((end.number, end.error) for end in ends if not _too_late(end, gaps, log_end))

    limit = _limit(retried, dropped)
    retries, chances = Counter[str](), Counter[str]()
    for (number, error), count in (retried + dropped).items():
        if limit is None or number < limit:
            chances[error] += count
            retries[error] += retried[number, error]
    permanent = sorted(
        error for error in chances if retries[error] <= _HARDLY_EVER * chances[error]
    )
    others = sorted(chances.keys() - set(permanent))
    return Policy(gaps[: limit and limit - 1], limit, permanent, others, log_end)


def _limit(retried: Counter[tuple[int, str]], dropped: Counter[tuple[int, str]]) -> int | None:
    """The first attempt after which most files were given up, with errors that can be retried."""
    if not retried:
        return 1 if dropped else None
    recoverable = {error for _, error in retried}
    last = max(number for number, _ in retried) + 1
    balance = Counter[int]()
    for (number, _), count in retried.items():
        balance[number] += count
    for (number, error), count in dropped.items():
        if error in recoverable or number == last:
            balance[number] -= count
    return min((number for number, excess in balance.items() if excess < 0), default=None)


def _too_late(failure: LoggedAttempt, gaps: Sequence[Gaps], log_end: int) -> bool:
    if not gaps:
        return False
    usual = gaps[min(failure.number, len(gaps)) - 1].usual
    return failure.end + usual * 5 // 4 > log_end
