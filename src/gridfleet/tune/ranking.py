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


def front(standings: Iterable[Standing]) -> list[Standing]:
    """The best policy or, with several objectives, each that no other beats on all of them."""
    ranked = sorted(standings)
    found: list[Standing] = []
    for each in ranked:
        if each.miss > ranked[0].miss:
            break
        if not any(all(a <= b for a, b in zip(f.scores, each.scores, strict=True)) for f in found):
            found.append(each)
    return found


def contenders(standings: Sequence[Standing], count: int) -> list[Standing]:
    """The best, and some that have more room in the requirements.

    The best on a few seeds are often those that were lucky in their outages. The others are there
    for when more seeds show that.
    """
    ranked = sorted(standings)
    chosen = spread(front(ranked), count - count // 4)
    chosen += [each for each in ranked if each not in chosen][: max(count // 2 - len(chosen), 0)]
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
