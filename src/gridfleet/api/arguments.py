"""Reading the arguments of the Python interface, and naming them in its errors."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.units import parse_duration
from gridfleet.scenario.tables import read_value

_SAME_NAME = "budget by confirm db engine jobs maximize minimize require scheduler seed seeds vary"
_ARGUMENTS = {
    **{f"--{name}": f"`{name}`" for name in _SAME_NAME.split()},
    "--force": "`force=True`",
    "--metric": "`metrics`",
    "--plugin": "`plugins`",
    "--resume": "`gridfleet.open`",
    "--set": "`overrides`",
    "--unplug": "`unplug`",
    "--until": "`until`",
    "-o": "`output`",
}
_COMMAND_OR_FLAG = re.compile(r"\bgridfleet [a-z]+ [^`\n]*|(?<![^\s(])--?[a-z]+(?![\w/-]|\.\w)")


def without_flags(text: str) -> str:
    """The layers below name the command line's flags. A whole command is left as it is."""
    return _COMMAND_OR_FLAG.sub(lambda found: _ARGUMENTS.get(found[0], found[0]), text)


@contextmanager
def naming_arguments() -> Iterator[None]:
    try:
        yield
    except (BadInput, RunFailed) as error:
        error.args = (without_flags(str(error)),)
        raise


def milliseconds(text: str) -> int:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise BadInput(str(error)) from None


def whole_number(name: str, value: object, least: int, most: int) -> int | None:
    if value is None:
        return None
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise BadInput(f"`{name}`: expected a whole number from {least} to {most:,}, not {value!r}")
    return int(value)


def texts(given: str | Iterable[str]) -> tuple[str, ...]:
    """One may be given without a list."""
    return tuple(map(str, given)) if _is_list(given) else (str(given),)


def items(name: str, given: Mapping[str, Any] | None) -> list[tuple[str, Any]]:
    if not isinstance(given, Mapping | None):
        example = '{"retry.transfer.cooloff": ...}'
        raise BadInput(f"`{name}`: expected a dict, such as {example}, not {given!r:.60}")
    return list((given or {}).items())


def as_typed(value: object) -> str:
    """A value as a command line has it. Results store it so, and the commands can resume them."""
    if isinstance(value, str | Path) and re.fullmatch(r"[\w./][^,]*", text := str(value)):
        return text if read_value(text) == text else _toml(text)
    return _toml(value)


def as_choices(values: Any) -> str:
    """The values of one key of `vary`. A string is as the command line has them already."""
    if isinstance(values, str):
        return values
    return ",".join(map(as_typed, values)) if _is_list(values) else as_typed(values)


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


def _toml(value: Any) -> str:
    """On one line, which tomli_w does not offer."""
    if isinstance(value, Mapping):
        pairs = (f"{_toml(str(key))} = {_toml(each)}" for key, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    if _is_list(value):
        return f"[{', '.join(map(_toml, value))}]"
    plain = value.item() if hasattr(value, "item") else value  # NumPy's numbers
    return json.dumps(plain, ensure_ascii=False, default=str)
