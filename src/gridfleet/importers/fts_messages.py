"""FTS's completion messages, each of which records one attempt to copy a file.

The fields are those of `src/monitoring/msg-ifce.cpp` in https://github.com/cern-fts/fts3.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gridfleet.common.units import SECOND, YEAR

Message = Mapping[str, Any]

STATE = "t_final_transfer_state"

_WRAPPERS = ("_source", "data", "payload", "body")
_DEEPEST_WRAPPING = 4
_FAILED = {"error": "Error", "abort": "Aborted"}
_EARLIEST, _LATEST = 30 * YEAR, 130 * YEAR
_HOST = re.compile(r"\w+://(?:[^/@]*@)?(\[[^\]/]*\]|[^/:?]+)")

_LONGEST_ERROR = 160
_OWNER = re.compile(r"(?:/(?:users?|home|group)[/.]|CN=)(?:\w/)?([^/,.]+)", re.IGNORECASE)
_PARTICULARS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"\b[a-z][a-z0-9+]{1,15}://\S+", "<url>"),
        (r"(?:/|\b)(?:DC|C|O|OU|CN)=[^:;()\[\]]*", "<user> "),
        (r"(?<!\S)\S*@\S+", "<user>"),
        (r"\b(user(?:name)?|account|owner|login|uid)(?: ?[=:] ?| )\S+", r"\1 <user>"),
        (r"\bHTTP/[\d.]+", "HTTP"),
        (r"(?<!\S)(?!I/O|input/output)\S*[/\\]\S+", "<path>"),
        (
            r"(?<![\w-])[\w-]+(?:\.[\w-]+)+(?::\d+)?|\[?\b[\da-f]{1,4}(?::[\da-f]{0,4}){3,}\S*",
            "<name>",
        ),
    )
]
# A status code tells errors apart. Any other number, or word with a digit in it, does not.
_WORD = re.compile(r"(?P<kept><\w+>|(?:http|status|code|errno)[ :=(\[]{1,3}\d{1,3}\b)|[\w-]+", re.I)
_DIGIT = re.compile(r"\d")


class Endpoint(NamedTuple):
    site: str
    """Often empty."""
    host: str


@dataclass(slots=True)
class LoggedAttempt:
    start: int
    end: int
    """In milliseconds since 1970."""
    link: tuple[str, str]
    file: int
    """The same for all attempts at one file."""
    size: int | None
    error: str
    """Empty for a success."""
    number: int = 1
    """Among the attempts at its file."""


class Incomplete(Exception):
    """The message lacks something. Completes "messages that ..."."""


def unwrap(record: Message) -> Iterator[Message]:
    """The messages in a record, which a monitoring system may have wrapped."""
    hits = record.get("hits")
    if isinstance(hits, dict) and isinstance(hits.get("hits"), list):  # a search's whole answer
        yield from (_inner(hit) if isinstance(hit, dict) else {} for hit in hits["hits"])
    else:
        yield _inner(record)


def _inner(record: Message) -> Message:
    for _ in range(_DEEPEST_WRAPPING):
        if STATE in record:
            break
        record = next((record[k] for k in _WRAPPERS if isinstance(record.get(k), dict)), record)
    return record


def kind_of(message: Message) -> str:
    """What a record is, if it is no completion message."""
    if "file_state" in message:
        return "one of FTS's state messages"
    if "transfer_id" in message and "dst_url" in message:
        return "one of FTS's start messages"
    return f"a record with no {STATE}"


def endpoint(message: Message, end: str) -> Endpoint:
    """`end` is "src" or "dst"."""
    site, host = message.get(f"{end}_site_name") or "", message.get(f"{end}_hostname")
    if not host:
        found = _HOST.match(str(message.get(f"{end}_se") or message.get(f"{end}_url")))
        host = found[1] if found else ""
    if not site and not host:
        raise Incomplete("name no source" if end == "src" else "name no destination")
    return Endpoint(str(site), str(host))


def times(message: Message) -> tuple[int, int]:
    """Of the whole process if the message has them, and else of the copy itself."""
    start = _time(message, "tr_timestamp_start") or _time(message, "timestamp_tr_st")
    end = _time(message, "tr_timestamp_complete") or _time(message, "timestamp_tr_comp")
    if not start or not end:
        raise Incomplete("have no start or no end")
    if not 0 <= end - start <= YEAR:
        raise Incomplete("end before they start, or over a year later")
    return start, end


def _time(message: Message, field: str) -> int | None:
    if type(plain := message.get(field)) is int and _EARLIEST < plain < _LATEST:
        return plain
    time = _number(message, field)
    if not time or _EARLIEST < time < _LATEST:
        return time
    if _EARLIEST < time * SECOND < _LATEST:
        return round(float(message[field]) * SECOND)
    raise ValueError(f"{field}: {time} is not a time in milliseconds since 1970")


def size(message: Message) -> int | None:
    """An attempt that fails before it has seen the source reports a size of 0."""
    found = _number(message, "f_size" if "f_size" in message else "file_size")
    return None if found == 0 and _has_failed(message) else found


def _number(message: Message, field: str) -> int | None:
    """Old messages write numbers as text. None if it is empty or negative."""
    value = message.get(field)
    if value is None or value == "":
        return None
    try:
        number = value if type(value) is int else round(float(value))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{field}: {value!r:.40} is not a number") from None
    if number > 10**18:
        raise ValueError(f"{field}: {value!r:.40} is too large")
    return number if number >= 0 else None


def _has_failed(message: Message) -> bool:
    return str(message[STATE]).lower() != "ok"


def error(message: Message) -> str:
    """Its error without what is particular to this file, so that like errors are equal."""
    if not _has_failed(message):
        return ""
    state = _FAILED.get(str(message[STATE]).lower())
    if not state:
        raise Incomplete("have a final state other than Ok, Error and Abort")
    text = " ".join(str(message.get("t__error_message") or "")[:1024].split())
    for pattern, replacement in _PARTICULARS:
        text = pattern.sub(replacement, text)
    private = _private_words(message)

    def general(word: re.Match[str]) -> str:
        if word["kept"]:
            return word[0]
        return private.get(word[0].lower()) or ("<n>" if _DIGIT.search(word[0]) else word[0])

    text = _WORD.sub(general, text)
    text = text or str(message.get("tr_error_category") or "no reason given")
    printable = "".join(filter(str.isprintable, text)) if not text.isprintable() else text
    return f"{state}: {' '.join(printable.split())}"[:_LONGEST_ERROR].rstrip()


def _private_words(message: Message) -> dict[str, str]:
    """What to write for the message's own users and hosts, which an error may name bare."""
    where = " ,".join(str(message.get(key))[:1024] for key in ("src_url", "dst_url", "user_dn"))
    users = _OWNER.findall(where)
    for table in (message, message.get("job_metadata"), message.get("file_metadata")):
        if isinstance(table, Mapping):
            users += [str(table[key]) for key in ("user", "username", "account") if table.get(key)]
    words = {word: "<user>" for user in users for word in user.lower().split()}
    return words | {str(message.get(f"{end}_hostname")).lower(): "<name>" for end in ("src", "dst")}
