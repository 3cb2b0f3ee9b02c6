"""Keyed random numbers: a draw depends on what it is about, never on when it is made.

Two runs with one seed and different policies therefore share their draws, attempt by attempt
(common random numbers), and any difference between them is caused by the policy.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


def _mix(value: int) -> int:
    """SplitMix64's finaliser."""
    value &= _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


@lru_cache(maxsize=1024)
def key_of(name: str) -> int:
    """The identity key of a named thing. Keys fit SQLite's signed integers."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) >> 1


def child_key(parent: int, number: int) -> int:
    """The identity key of a thing's numbered part."""
    return _mix(parent + (number + 1) * _GOLDEN) >> 1


@dataclass(slots=True)  # not frozen, which would triple the cost of making one
class KeyedRng:
    """All the draws about one attempt of one thing; each purpose gets its own."""

    seed: int
    key: int
    attempt: int

    def uniform(self, purpose: str) -> float:
        """A number strictly between 0 and 1."""
        stream = _mix((self.key ^ _salt(self.seed, purpose)) + self.attempt * _GOLDEN)
        return ((stream >> 12) + 0.5) / 2**52

    def happens(self, purpose: str, probability: float) -> bool:
        return probability > 0 and self.uniform(purpose) < probability

    def pick(self, purpose: str, weights: Mapping[T, float]) -> T:
        point = self.uniform(purpose) * sum(weights.values())
        for choice, weight in weights.items():
            point -= weight
            if point < 0:
                return choice
        return [choice for choice, weight in weights.items() if weight][-1]  # after rounding


@lru_cache(maxsize=1024)
def _salt(seed: int, purpose: str) -> int:
    return key_of(f"{seed}/{purpose}")
