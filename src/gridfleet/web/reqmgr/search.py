"""A GET: which requests its parameters select, and the shape of the result."""

import re
import sqlite3
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.states import Request
from gridfleet.core import request_documents
from gridfleet.core.requests import ARCHIVED
from gridfleet.web.reqmgr import documents
from gridfleet.web.reqmgr.documents import Document

_KEYS = {
    "team": "Team",
    "requestor": "Requestor",
    "request_type": "RequestType",
    "campaign": "Campaign",
    "prep_id": "PrepID",
    "inputdataset": "InputDataset",
}
_STATUSES = {status.label: status for status in Request}
_TASK = re.compile(r"(task|step)\d+", re.IGNORECASE)


class RequestSearch(BaseModel):
    """A request must match every parameter, and any of a parameter's values."""

    model_config = ConfigDict(extra="forbid")

    name: list[str] = []
    status: list[str] = Field([], description="ACTIVE stands for all that are not archived.")
    team: list[str] = []
    requestor: list[str] = []
    request_type: list[str] = []
    campaign: list[str] = []
    prep_id: list[str] = []
    inputdataset: list[str] = []
    detail: bool = Field(True, description="If false, only the names.")
    mask: list[str] = Field([], description="Only these keys of each request.")
    common_dict: bool = Field(False, description="A list of requests, not a map by name.")
    nostale: bool = Field(False, alias="_nostale", description="No result is ever stale.")

    @property
    def notices(self) -> list[str]:
        return [
            f"No request is ever {status!r:.80}; {suggest(status[:80], _STATUSES)}"
            for status in dict.fromkeys(self.status)
            if status not in (*_STATUSES, "ACTIVE")
        ]

    def run(self, db: sqlite3.Connection) -> list[Any]:
        if self.detail and any(status.label in self.status for status in ARCHIVED):
            raise BadInput("archived requests are listed by status only with detail=false")
        if not any(getattr(self, key) for key in ("name", "status", *_KEYS)):
            return []
        rows = list(filter(self._selects, request_documents.all_requests(db)))
        names = [row["name"] for row in rows]
        if not (rows and self.detail):
            return names
        found = list(map(self._masked, documents.with_history(db, rows)))
        return found if self.common_dict else [dict(zip(names, found, strict=True))]

    def _selects(self, request: sqlite3.Row) -> bool:
        status = Request(request["state"])
        words = {status.label} if status in ARCHIVED else {status.label, "ACTIVE"}
        if self.status and words.isdisjoint(self.status):
            return False
        if self.name and request["name"] not in self.name:
            return False
        return all(
            any(value in wanted for value in _values(documents.without_history(request), key))
            for parameter, key in _KEYS.items()
            if (wanted := getattr(self, parameter))
        )

    def _masked(self, document: Document) -> Document:
        return {key: _masked_value(document, key) for key in self.mask} or document


def _tasks(document: Document) -> list[Document]:
    return [v for key, v in document.items() if _TASK.fullmatch(key) and isinstance(v, dict)]


def _values(document: Document, key: str) -> list[Any]:
    """Its own value and those of its tasks, under any spelling of the key."""
    tables = (document, *_tasks(document))
    return [value for each in tables for k, value in each.items() if k.lower() == key.lower()]


def _masked_value(document: Document, key: str) -> Any:
    """In a chain, a key that differs from task to task is masked to the list of its values."""
    tasks, shared = _tasks(document), document.get(key)
    by_task = isinstance(shared, dict) and key != "LumiList" and not _TASK.fullmatch(key)
    if not any(key in task for task in tasks):
        return list(document[key].values()) if tasks and by_task else shared
    distinct: list[Any] = []
    for task in tasks:
        value = task.get(key, None if by_task else shared)
        for each in value if isinstance(value, list) else [value]:
            if each not in (None, "", *distinct):
                distinct.append(each)
    return distinct
