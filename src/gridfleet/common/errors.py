"""Failures that are explained to the user in a sentence."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

_NOT_THE_USERS = (
    f"{Path(__file__).parents[1]}/",
    *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")),
    "<frozen ",
)


class BadInput(Exception):
    """A scenario, file, database or argument cannot be used. Nothing was changed."""


class MissingPlugin(BadInput):
    """The run needs code that the caller has not given."""


class RunFailed(Exception):
    """The run could not go on. Its database is consistent and can be resumed."""


def is_users(file: str) -> bool:
    """Whether a file of code is neither gridfleet's, nor Python's, nor an installed library's."""
    return not file.startswith(_NOT_THE_USERS)


def place_of(error: BaseException) -> str:
    """The last line of a plugin that the error passed through, or else where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([each for each in frames if is_users(each.filename)] or frames)[-1]
    return f"{Path(frame.filename).name}, line {frame.lineno}"


def describe(error: BaseException) -> str:
    """An unexpected error in one line, such as `KeyError: 2 (mine.py, line 7)`."""
    return f"{type(error).__name__}: {error} ({place_of(error)})"


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or the choices."""
    by_case = {name.lower(): name for name in known}
    if nearest := difflib.get_close_matches(word.lower(), by_case, n=1):
        return f"did you mean {by_case[nearest[0]]!r}?"
    names = list(by_case.values())
    if not names:
        return "there are none"
    return f"choose from {', '.join(names[:24])}{', ...' if len(names) > 24 else ''}"
