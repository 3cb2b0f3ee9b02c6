"""Puts policies in order, and chooses those that are worth more seeds."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Standing(NamedTuple):
    """How a policy did on some seeds. Of two that met the same seeds, the lesser is better."""

    miss: float
    """`excess`, or 0 for any policy that is expected to meet the requirements."""
    scores: tuple[float, ...]
    """For each objective, with the sign that makes lower better."""
    lost: float
    excess: float
    """How far its interval is expected to pass the bound that it fares worst on: see `Figure`."""
    changes: int
    """How many keys differ from the present policy's."""
    policy: tuple[str, ...]
    may_meet: bool = False
    """Whether more seeds could show it to meet the requirements."""


def front(standings: Iterable[Standing]) -> list[Standing]:
    """The best policy or, with several objectives, each that no other beats on all of them."""
    ranked = sorted(standings)
    return _unbeaten([each for each in ranked if each.miss == ranked[0].miss])


def _unbeaten(standings: Iterable[Standing]) -> list[Standing]:
    """Each that is better, in some objective, than every one before it."""
    found: list[Standing] = []
    for each in standings:
        if not any(all(a <= b for a, b in zip(f.scores, each.scores, strict=True)) for f in found):
            found.append(each)
    return found


def contenders(standings: Sequence[Standing], count: int) -> list[Standing]:
    """The best, some better ones that narrowly miss a bound, and some with more room.

    A few seeds may hold worse outages than most, or milder ones. The second and third groups are
    there for when more seeds show that.
    """
    ranked = sorted(standings)
    chosen = spread(front(ranked), count - count // 4)
    chosen += [each for each in ranked if each not in chosen][: max(count // 2 - len(chosen), 0)]
    near = [each for each in _unbeaten(ranked) if each.miss and each.may_meet]
    chosen += [each for each in near if each not in chosen][: (count - len(chosen)) // 2]
    others = [each for each in ranked if each not in chosen]
    if any(each.excess for each in ranked):
        most = max(0, chosen[0].excess)
        safer = sorted((each for each in others if each.excess <= most), key=lambda s: s.excess)
        chosen += spread(safer, count - len(chosen))
    return [*chosen, *(each for each in others if each not in chosen)][:count]


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of them, evenly spaced, from the first to the last."""
    if len(items) <= count or count < 2:
        return list(items[:count])
    return [items[round(n * (len(items) - 1) / (count - 1))] for n in range(count)]
