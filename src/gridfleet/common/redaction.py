"""Keeps credentials out of what people pass around: pages, reports and comparisons."""

import re

HIDDEN = "(hidden)"

_SECRET = r"(?:password|passwd|passphrase|secret|token|credentials?|(?:api|access|private)[_-]?key)"
_PRIVATE_KEY = re.compile(rf"(?:^|\.)commands(?:\.|$)|{_SECRET}s?$", re.IGNORECASE)
_VARIABLE = re.compile(rf"""({_SECRET}s?=)(?:"[^"]*"|'[^']*'|[^\s"'&]+)""", re.IGNORECASE)
_URL = re.compile(r"""(?<=://)[^\s"<>]+""")
_USER = re.compile(r"[^/@:]*:(?!\d+/).*@|[^/]*@")
"""A password may hold a slash or an @. Digits and a slash after the colon are a port."""


def is_private(key: str) -> bool:
    """Whether a setting's whole value stays hidden: a job's commands, or a plugin's password."""
    return bool(_PRIVATE_KEY.search(key))


def redact(text: str) -> str:
    """The text without the credentials in its URLs, and without values such as `DB_PASSWORD=x`."""
    return _VARIABLE.sub(rf"\1{HIDDEN}", _URL.sub(_without_user_and_query, text))


def _without_user_and_query(url: re.Match[str]) -> str:
    user = _USER.match(url[0])
    address = f"{HIDDEN}@{url[0][user.end() :]}" if user else url[0]
    path, _, query = address.partition("?")
    return f"{path}?{HIDDEN}" if query else address
