"""What clients send: how it is read, and how the OpenAPI schema describes it."""

import json
from typing import Any

from gridfleet.core.requests import BY_A_PERSON
from gridfleet.scenario import reqmgr_json
from gridfleet.scenario.reqmgr import RequestType
from gridfleet.scenario.reqmgr_json import MAX_REQUESTS
from gridfleet.scenario.tables import BadKey

Document = dict[str, Any]


def read(body: bytes) -> list[Document]:
    try:
        whole = reqmgr_json.parse(body.decode("utf-8-sig"))
        json.dumps(whole, allow_nan=False)  # it is stored, and given back
    except UnicodeDecodeError:
        raise BadKey("body", "is not UTF-8 text") from None
    except ValueError:
        raise BadKey("body", "has a number that is not finite") from None
    except TypeError:
        raise BadKey("body", "has a key twice, with different values") from None
    except BadKey as error:
        raise BadKey("body", str(error)) from None
    found: list[Any] = whole if isinstance(whole, list) else [whole]
    if not 0 < len(found) <= MAX_REQUESTS or not all(isinstance(each, dict) for each in found):
        raise BadKey("body", f"expected a JSON object, or a list of 1 to {MAX_REQUESTS:,}")
    return found


def overlaid(keys: Document, newer: Document) -> Document:
    """Keys are read in any letter case, so a newer one replaces all its spellings."""
    replaced = {key.lower() for key in newer}
    return {k: v for k, v in keys.items() if k.strip().lower() not in replaced} | newer


def _described(properties: Document, example: Document) -> Document:
    one = {"type": "object", "properties": properties}
    content = {"schema": {"anyOf": [one, {"type": "array", "items": one}]}, "example": example}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


_TEXT = {"type": "string"}
_NAMES = {"type": "array", "items": _TEXT}
_COUNT = {"type": "integer", "minimum": 1}
_PRIORITY = {"type": "integer", "minimum": 0, "maximum": 999_999}
_WORK = {
    "InputDataset": _TEXT,
    "RequestNumEvents": _COUNT,
    "EventsPerJob": _COUNT,
    "TimePerEvent": {"type": "number"},
    "SizePerEvent": {"type": "number"},
}

CREATION = _described(
    {
        "RequestType": {"enum": list(RequestType)},
        "RequestString": _TEXT,
        "RequestPriority": _PRIORITY,
        "OriginalRequestName": _TEXT,
        **_WORK,
        "TaskChain": _COUNT,
        "Task1": {"type": "object", "properties": _WORK},
        "StepChain": _COUNT,
        "Step1": {"type": "object", "properties": _WORK},
    },
    {"RequestType": "TaskChain", "TaskChain": 1, "Task1": {"RequestNumEvents": 1000}},
)
CHANGE = _described(
    {
        "RequestName": _TEXT,
        "RequestStatus": {"enum": [status.label for status in BY_A_PERSON]},
        "RequestPriority": _PRIORITY,
        "Team": _TEXT,
        "SiteWhitelist": _NAMES,
        "SiteBlacklist": _NAMES,
        "TrustSitelists": {"type": "boolean"},
        "cascade": {"type": "boolean"},
    },
    {"RequestName": "mc-a", "RequestPriority": 90_000},
)
