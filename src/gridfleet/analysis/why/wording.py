"""How the terminal and the pages word a group of `why`, given in the form that `--json` prints."""

import shlex
from collections.abc import Mapping
from typing import Any

from gridfleet.analysis.verdict import Tone
from gridfleet.analysis.why.context import CauseVerdict
from gridfleet.common.formatting import counted, moment, seconds
from gridfleet.common.rng import key_of

TONES = {
    CauseVerdict.IMPOSSIBLE: Tone.BAD,
    CauseVerdict.SET_ASIDE: Tone.BAD,
    CauseVerdict.ORPHANED: Tone.BAD,
    CauseVerdict.LOOPING: Tone.WARN,
    CauseVerdict.BLOCKED: Tone.WARN,
    CauseVerdict.RESTING: Tone.WARN,
    CauseVerdict.WAITING: Tone.BUSY,
    CauseVerdict.FAILED: Tone.BAD,
    CauseVerdict.SUCCEEDED: Tone.GOOD,
}
_NOUNS = {
    "stream": "stream of work",
    "withdrawal": "abandoned run",
    "message": "status report",
    "outgoing": "outgoing report",
    "copy": "abandoned copy",
}
_FOR_A_PERSON = (CauseVerdict.IMPOSSIBLE, CauseVerdict.SET_ASIDE, CauseVerdict.RESTING)


def title(finished: bool) -> str:
    return "Needs an operator" if finished else "Why it has not finished"


def key(cause: Mapping[str, Any]) -> str:
    """Names a cause in a link: its code, and a hash of its words."""
    words = ascii([str(each) for each in cause.values()])
    return f"{cause['code']}.{key_of(words):016x}"


def rows(kind: str, count: int) -> str:
    return counted(count, _NOUNS.get(kind, kind))


def next_to_act(group: Mapping[str, Any]) -> str:
    """Who moves the work on, and when. A daemon that is gone for good cannot."""
    cause, until = group["cause"], group["until"]
    gone = cause["verdict"] == CauseVerdict.ORPHANED and until is None
    if gone or cause["verdict"] in _FOR_A_PERSON:
        return "a person"
    when = None if until is None else f"not before {seconds(until)}"
    return ", ".join(filter(None, (cause["daemon"], when)))


def options(cause: Mapping[str, Any]) -> str:
    """The remedy, to be added to a command."""
    return " ".join(f"--set {shlex.quote(each)}" for each in cause["settings"])


def attempt_and_time(step: Mapping[str, Any]) -> str:
    """What follows the state of a chain's step."""
    attempt = f", attempt {step['attempt']}" if step["attempt"] > 1 else ""
    return f"{attempt} since {moment(step['since'])}"
