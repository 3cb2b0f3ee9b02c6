"""The types that settings are declared with. A setting is declared once: unit, default, meaning."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
)

from gridfleet.common.errors import suggest
from gridfleet.common.states import StateMachine
from gridfleet.common.units import NEVER, parse_duration, parse_size, spell_duration, spell_size

ENDLESS = ("never", "unlimited")


class Settings(BaseModel):
    """A table of a scenario. Its JSON form reads back unchanged, and is what a database keeps."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        validate_default=True,
        serialize_by_alias=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


def setting(default: Any, meaning: str, *, alias: str | None = None) -> Any:
    """Declare a setting, with its default written as it would be in a scenario."""
    return Field(default=default, description=meaning, alias=alias)


@dataclass(frozen=True)
class Unit:
    """What the scenario reference calls a type."""

    name: str


class Choice(StrEnum):
    """A word from a fixed set, read in any letter case."""

    @staticmethod
    def spelt(value: object) -> str:
        return str(value).strip().lower().replace("_", "-")

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        word = cls.spelt(value)
        return next((choice for choice in cls if choice.lower() == word), None)


def _unless_endless(parse: Callable[[Any], Any]) -> BeforeValidator:
    return BeforeValidator(lambda v: NEVER if str(v).strip().lower() in ENDLESS else parse(v))


def _or_word(word: str, spell: Callable[[int], object]) -> PlainSerializer:
    return PlainSerializer(lambda value: word if value == NEVER else spell(value))


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _share(value: object) -> object:
    percent = isinstance(value, str) and value.strip().endswith("%")
    try:
        share = float(str(value).strip().removesuffix("%")) / (100 if percent else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise ValueError(f'{value!r} is not between 0 and 1; write a share like 0.05 or "5%"')
    return share


def _name(value: object) -> object:
    if not isinstance(value, str):
        return value
    name = value.strip()
    if not 0 < len(name) <= 500 or not name.isprintable():
        raise ValueError("a name is 1 to 500 printable characters")
    return name


def _listed(value: object) -> object:
    if isinstance(value, str):
        return [part for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int) else value


def _mix(weights: dict[Any, float]) -> dict[Any, float]:
    if not any(weights.values()):
        raise ValueError("a mix needs at least one weight above zero")
    return weights


def state_of(machine: StateMachine) -> BeforeValidator:
    """Accept the label of one of a machine's states, in any letter case."""

    def read(value: object) -> str:
        if state := machine.find(str(value)):
            return state.label
        hint = suggest(str(value), (state.label for state in machine.states))
        raise ValueError(f"{value!r} is not a state of a {machine.entity}; {hint}")

    return BeforeValidator(read)


Listed = BeforeValidator(_listed)
"""Lets a list be written as one value, or as text with commas."""
Mix = AfterValidator(_mix)

Duration = Annotated[
    int, BeforeValidator(parse_duration), PlainSerializer(spell_duration), Unit("duration")
]
Timeout = Annotated[
    int,
    _unless_endless(parse_duration),
    _or_word("never", spell_duration),
    Unit('duration or "never"'),
]
Size = Annotated[int, BeforeValidator(parse_size), PlainSerializer(spell_size), Unit("size")]
SizeLimit = Annotated[
    int,
    Field(gt=0),
    _unless_endless(parse_size),
    _or_word("unlimited", spell_size),
    Unit('size or "unlimited"'),
]
Count = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_number), Unit("integer from 0")]
Positive = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_number), Unit("integer from 1")]
Limit = Annotated[
    int,
    Field(ge=1, le=NEVER),
    _unless_endless(_number),
    _or_word("unlimited", int),
    Unit('integer from 1 or "unlimited"'),
]
Weight = Annotated[float, Field(ge=0, le=1e15), BeforeValidator(_number), Unit("number")]
Share = Annotated[float, BeforeValidator(_share), Unit("share")]
Name = Annotated[str, BeforeValidator(_name), Unit("text")]
Names = Annotated[tuple[Name, ...], Listed, Unit("list of text")]
