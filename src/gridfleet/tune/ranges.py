"""The values that `--vary` offers to the search. A range stands for the round values within it."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from gridfleet.common.errors import BadInput
from gridfleet.common.units import YEAR, parse_duration, parse_size, spell_duration, spell_size
from gridfleet.sweep.plan import Axis

_RANGE = re.compile(r"([-+.]?\d[\w\s.%]*?)\s*\.\.\s*([^./\\].*|)")
_FEWEST = 10
"""A range that holds fewer round values than this is divided into even steps."""
_MOST_STEPS = 24
_ABOVE_ZERO = 200
"""A wide range from zero goes on from its upper end divided by this."""

_NUMBERS = [
    Decimal(figures).scaleb(power)
    for power in range(-9, 19)
    for figures in ("1", "1.5", "2", "3", "4", "5", "6", "8")
]
_NUMBER_STEPS = [Decimal(figure).scaleb(power) for power in range(-9, 19) for figure in (1, 2, 5)]
_TIMES = """
    1s 2s 3s 5s 10s 15s 20s 30s 45s 1m 2m 3m 4m 5m 7m 10m 15m 20m 30m 45m 1h 90m 2h 3h 4h 5h 6h 8h
    10h 12h 18h 1d 36h 2d 3d 4d 5d 6d 7d 10d 14d 21d 30d 45d 60d 90d 120d 180d 270d
"""
_TIME_STEPS = "1ms 10ms 100ms 1s 5s 10s 30s 1m 2m 5m 10m 15m 30m 1h 2h 3h 6h 12h 1d 2d 5d 10d 30d"


@dataclass(frozen=True)
class Varied(Axis):
    """A key, and every value that the search may give it."""

    written: tuple[str, ...]
    """The ranges and values as they were typed."""
    ends: tuple[str, ...]
    """The ends of its ranges beyond which there could be other values."""

    @property
    def ordered(self) -> bool:
        """Whether neighbouring values are alike, as in a range."""
        return self.values != self.written


class _Scale(NamedTuple):
    read: Callable[[str], Any]
    spell: Callable[[Any], str]
    rounds: Sequence[Any]
    steps: Sequence[Any]


def _decimal(text: str) -> Decimal:
    if not re.fullmatch(r"\d{1,18}(\.\d{1,9})?|\.\d{1,9}", text):
        raise ValueError(f"{text!r} is not a number from 0")
    return Decimal(text)


def _share(text: str) -> Decimal:
    return _decimal(text[:-1].strip()) / 100 if text.endswith("%") else _decimal(text)


def _integer(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"{text!r} is not a whole number from 0")
    return int(_decimal(text))


def _plain(number: Decimal) -> str:
    return f"{number.normalize():f}"


def _whole(numbers: Sequence[Decimal]) -> list[int]:
    return [int(number) for number in numbers if number == int(number)]


_INTEGER = _Scale(_integer, str, _whole(_NUMBERS), _whole(_NUMBER_STEPS))
_NUMBER = _Scale(_decimal, _plain, _NUMBERS, _NUMBER_STEPS)
_SHARE = _Scale(_share, lambda share: f"{_plain(share * 100)}%", _NUMBERS, _NUMBER_STEPS)
_SIZE = _Scale(parse_size, spell_size, _INTEGER.rounds, _INTEGER.steps)
_TIME = _Scale(
    parse_duration,
    spell_duration,
    [*map(parse_duration, _TIMES.split()), *(years * YEAR for years in _INTEGER.rounds)],
    [*map(parse_duration, _TIME_STEPS.split()), YEAR, 10 * YEAR],
)


def ends_of(written: str) -> tuple[str, ...]:
    """Both ends of a range, or a single value."""
    match = _RANGE.fullmatch(written)
    return match.groups() if match else (written,)


def expand(axis: Axis, *, fractional: bool) -> Varied:
    """`fractional` says that the key takes fractions, so that `0..1` is more than two values."""
    values: list[str] = []
    limits: list[str] = []
    for written in axis.values:
        match ends_of(written):
            case [low, high]:
                try:
                    within = round_values(low, high, fractional=fractional)
                except ValueError as error:
                    raise BadInput(f"--vary {axis.key}={written}: {error}") from None
                values += within
                limits += [within[0], within[-1]]
            case _:
                values.append(written)
    ends = [
        end
        for end in dict.fromkeys((values[0], values[-1]))
        if end in limits and end not in ("0", "0s", "0%", "0B", "100%")
    ]
    return Varied(axis.key, tuple(dict.fromkeys(values)), axis.values, tuple(ends))


def round_values(first: str, last: str, *, fractional: bool = False) -> list[str]:
    """Both ends, and the round values between them: about six to each factor of ten."""
    scale, low, high = _read(first, last, fractional)
    if low >= high:
        raise ValueError("a range goes from the lower value to the higher")
    least = low or high / _ABOVE_ZERO
    between = [value for value in scale.rounds if least <= value < high and value != low]
    step = next((s for s in scale.steps if (high - low) / s <= _MOST_STEPS), scale.steps[-1])
    is_count = scale is _INTEGER and step == 1
    if len(between) < _FEWEST or is_count or (scale in (_NUMBER, _SHARE) and not low):
        multiples = (step * n for n in range(int(low // step) + 1, int(high // step) + 1))
        even = [value for value in multiples if value < high]
        if high <= 4 * low or scale is not _TIME:
            between = even
    return [scale.spell(value) for value in (low, *between, high)]


def _read(first: str, last: str, fractional: bool) -> tuple[_Scale, Any, Any]:
    for scale in (*([] if fractional else [_INTEGER]), _NUMBER, _SHARE, _TIME, _SIZE):
        with suppress(ValueError):
            return scale, scale.read(first), scale.read(last)
    raise ValueError(
        "the ends of a range are two durations, sizes, numbers or percentages, as in 5m..12h; "
        "other values follow a comma, as in 1d..7d,never"
    )
