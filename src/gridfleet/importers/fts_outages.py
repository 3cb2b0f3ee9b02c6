"""Finds the outages in a log: stretches in which nearly every attempt on some links fails.

Each attempt is evidence for or against an outage: the logarithm of how much likelier its outcome
is in an outage than at its link's background rate. A stretch is an outage if its evidence is more
than independent failures would give anywhere in the log, but for once in a thousand logs.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from gridfleet.importers.fts_messages import LoggedAttempt

_FAILS_IN_AN_OUTAGE = 0.95
_HIGHEST_BACKGROUND = 0.9
_FALSE_ALARMS = 0.001
_ENDED_BY = 12.0
"""So much evidence against it ends an outage: four or five successes in a row."""
_ROUNDS = 3
"""The background rates include the outages at first, and then leave out those that were found."""
_RARE = 0.1
_NEIGHBOURS = 200

Link = tuple[str, str]
Kind = tuple[Link, int]
"""Retries have rates of their own, since a file that has failed may be one that always does."""


class LoggedOutage(NamedTuple):
    target: Link
    """Either end may be "*"."""
    start: int
    end: int
    attempts: list[LoggedAttempt]
    """Those that began in it."""

    @property
    def failures(self) -> list[LoggedAttempt]:
        return [attempt for attempt in self.attempts if attempt.error]


class _Stretch(NamedTuple):
    evidence: float
    target: Link
    first: int
    last: int
    """Places among the target's attempts."""


def find_outages(attempts: Sequence[LoggedAttempt]) -> list[LoggedOutage]:
    """`attempts` are in order of their start, and so are the outages."""
    by_target: defaultdict[Link, list[LoggedAttempt]] = defaultdict(list)
    for attempt in attempts:
        source, destination = attempt.link
        for target in (("*", destination), (source, "*"), attempt.link):
            by_target[target].append(attempt)
    needed = math.log(3 * len(attempts) / _FALSE_ALARMS)
    outages: list[LoggedOutage] = []
    for _ in range(_ROUNDS):
        evidence = _Evidence(outside(attempts, outages))
        stretches = [
            stretch
            for target, own in by_target.items()
            for stretch in _stretches(target, own, evidence)
            if stretch.evidence >= needed
        ]
        earlier, outages = outages, list(_best(stretches, by_target, evidence, needed))
        if {each[:3] for each in outages} == {each[:3] for each in earlier}:
            break
    return sorted(outages, key=lambda outage: (outage.start, outage.target))


def outside(
    attempts: Sequence[LoggedAttempt], outages: Sequence[LoggedOutage]
) -> list[LoggedAttempt]:
    inside = {id(attempt) for outage in outages for attempt in outage.attempts}
    return [attempt for attempt in attempts if id(attempt) not in inside]


class _Evidence:
    def __init__(self, background: Sequence[LoggedAttempt]) -> None:
        self._all = Counter(map(_kind, background))
        self._failed = Counter(_kind(attempt) for attempt in background if attempt.error)
        self._known: dict[Kind, tuple[float, float]] = {}

    def of(self, attempt: LoggedAttempt) -> float:
        kind = _kind(attempt)
        if kind not in self._known:
            rate = min((self._failed[kind] + 1) / (self._all[kind] + 2), _HIGHEST_BACKGROUND)
            self._known[kind] = (
                math.log(_FAILS_IN_AN_OUTAGE / rate),
                math.log((1 - _FAILS_IN_AN_OUTAGE) / (1 - rate)),
            )
        if_failed, if_succeeded = self._known[kind]
        return if_failed if attempt.error else if_succeeded


def _kind(attempt: LoggedAttempt) -> Kind:
    return attempt.link, min(attempt.number, 3)


def _stretches(
    target: Link, attempts: list[LoggedAttempt], evidence: _Evidence
) -> Iterator[_Stretch]:
    """Each runs from a failure to where its evidence peaks. A file's failures count once."""
    total = peak = 0.0
    first = last = 0
    failed: set[int] = set()
    for place, attempt in enumerate(attempts):
        if not failed:
            if not attempt.error:
                continue
            first, total, peak = place, 0.0, 0.0
        if not attempt.error or attempt.file not in failed:
            total += evidence.of(attempt)
        if attempt.error:
            failed.add(attempt.file)
            if total >= peak:
                peak, last = total, place
        elif total <= max(0, peak - _ENDED_BY):
            yield _Stretch(peak, target, first, last)
            failed = set()
    if failed:
        yield _Stretch(peak, target, first, last)


def _best(
    stretches: list[_Stretch],
    by_target: dict[Link, list[LoggedAttempt]],
    evidence: _Evidence,
    needed: float,
) -> Iterator[LoggedOutage]:
    """One outage shows at its destination, its sources and its links. The best evidence wins."""

    def preference(stretch: _Stretch) -> tuple[float, bool, bool]:
        source, destination = stretch.target
        return -round(stretch.evidence, 6), source != "*", destination != "*"

    explained: set[int] = set()
    for _, target, first, last in sorted(stretches, key=preference):
        own = by_target[target]
        rest = [attempt for attempt in own[first : last + 1] if id(attempt) not in explained]
        if any(stretch.evidence >= needed for stretch in _stretches(target, rest, evidence)):
            outage = _outage(target, own, *_trimmed(own, first, last))
            explained.update(map(id, outage.attempts))
            yield outage


def _trimmed(attempts: list[LoggedAttempt], first: int, last: int) -> tuple[int, int]:
    """Without the failures at its edges that are there by chance, as their errors show."""
    errors = Counter(attempt.error for attempt in attempts[first : last + 1] if attempt.error)
    usual = {error for error, count in errors.items() if count >= _RARE * max(errors.values())}
    places = [place for place in range(first, last + 1) if attempts[place].error in usual]
    return places[0], places[-1]


def _outage(target: Link, attempts: list[LoggedAttempt], first: int, last: int) -> LoggedOutage:
    inside, before = attempts[first : last + 1], attempts[max(0, first - _NEIGHBOURS) : first]
    start, latest = inside[0].start, inside[-1].start

    # It ended at some time between the last failure and the next attempt.
    spacing = (latest - start) // max(1, last - first)
    following = attempts[last + 1].start if last + 1 < len(attempts) else latest + 2 * spacing
    end = latest + max(1, min((following - latest) // 2, 5 * spacing))

    # A simulated outage also fails the copies in flight, so it begins once those that survived
    # have ended, but while the first that failed would still be in flight.
    if successes := [attempt for attempt in before if not attempt.error]:
        first_failed = min(attempt.end for attempt in inside if attempt.error)
        last_survived = max(attempt.end for attempt in successes)
        usual = round(median(attempt.end - attempt.start for attempt in successes))
        start = min(max(first_failed, last_survived), start + usual * 9 // 10, latest)
    return LoggedOutage(target, start, end, inside)
