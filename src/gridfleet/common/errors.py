"""Failures that are explained to the user in a sentence, without a traceback."""

import difflib
from collections.abc import Iterable


class BadInput(Exception):
    """A scenario, file, database or argument cannot be used. Nothing was changed."""


class RunFailed(Exception):
    """The run could not go on. Its database is consistent and can be resumed."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or the choices."""
    by_case = {name.lower(): name for name in known}
    if nearest := difflib.get_close_matches(word.lower(), by_case, n=1):
        return f"did you mean {by_case[nearest[0]]!r}?"
    names = list(by_case.values())
    if not names:
        return "there are none"
    return f"choose from {', '.join(names[:24])}{', ...' if len(names) > 24 else ''}"
