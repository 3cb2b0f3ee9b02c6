"""Creating and changing requests: which keys ReqMgr2 refuses, drops or acts on, in each status."""

import json
import re
import time
from collections.abc import Iterable
from pathlib import Path

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.errors import suggest
from gridfleet.common.states import REQUEST, Request
from gridfleet.common.store.transaction import Transaction
from gridfleet.core import request_documents, requests
from gridfleet.daemons.agent import AgentSettings
from gridfleet.daemons.operator import OperatorSettings
from gridfleet.run.submit import admit_requests, as_person, read_action, read_requests
from gridfleet.scenario.reqmgr_json import Fields
from gridfleet.scenario.tables import BadKey, Table
from gridfleet.web.reqmgr import documents
from gridfleet.web.reqmgr.documents import Document, overlaid

_SOURCE = Path("request")
_TICKS_PER_SECOND = 10_000
"""A request's name ends in the fraction of a second at which it was made, in ticks."""
_PART_OF_A_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,100}")
"""WMCore's client puts a name into URLs and file names as it is."""
_OPERATOR_ASSIGNS = (
    "The operator daemon approves and assigns new requests by itself. "
    "To leave that to a client, set daemons.operator.assign = false."
)

_MODELLED = {
    "RequestPriority": "priority",
    "Team": "team",
    "SiteWhitelist": "site_whitelist",
    "SiteBlacklist": "site_blacklist",
    "TrustSitelists": "trust_sitelists",
}
_WHILE_APPROVED = (
    *("AcquisitionEra", "ProcessingString", "ProcessingVersion", "Dashboard", "Override"),
    *("MergedLFNBase", "UnmergedLFNBase", "MinMergeSize", "MaxMergeSize", "MaxMergeEvents"),
    *("BlockCloseMaxWaitTime", "BlockCloseMaxFiles", "BlockCloseMaxEvents", "BlockCloseMaxSize"),
    *("SoftTimeout", "GracePeriod", "TrustPUSitelists"),
    *("CustodialSites", "NonCustodialSites", "SubscriptionPriority"),
)
_ONLY_WHEN_ASSIGNING = (
    *("Memory", "Multicore", "EventStreams", "MaxWaitTime", "HardTimeout"),
    *("DeleteFromSource", "AllowOpportunistic", "DatasetLifetime"),
)
_EDITABLE: dict[str, Iterable[Request]] = {
    **{key: requests.EDITABLE[ours] for key, ours in _MODELLED.items()},
    **dict.fromkeys(_WHILE_APPROVED, (Request.ASSIGNMENT_APPROVED,)),
    **dict.fromkeys(_ONLY_WHEN_ASSIGNING, ()),
}
_SPELLING = {key.lower(): key for key in (*_EDITABLE, "RequestName", "RequestStatus", "cascade")}
_CASCADING = (Request.REJECTED, Request.CLOSED_OUT, Request.ANNOUNCED)


async def create(run_db: RunDatabase, bodies: list[Document]) -> tuple[list[str], list[str]]:
    """A POST. Creates all requests or none, and returns the names it gave them and the notices."""
    first = int(time.time() * _TICKS_PER_SECOND)
    names = [_new_name(keys, tick) for tick, keys in enumerate(bodies, first)]
    named = [overlaid(k, {"RequestName": name}) for k, name in zip(bodies, names, strict=True)]
    read = read_requests(run_db, _SOURCE, text=json.dumps(named))
    async with as_person(run_db, "submit") as (tx, loader):
        await admit_requests(tx, loader, read, _SOURCE)
        for name, keys in zip(names, bodies, strict=True):
            await request_documents.store(tx, name, keys)
    operator = run_db.in_force().settings_of("operator")
    assert isinstance(operator, OperatorSettings)
    if operator.enabled and operator.assign:
        return names, [*read.notices, _OPERATOR_ASSIGNS]
    return names, read.notices


def _new_name(keys: Document, tick: int) -> str:
    fields = Fields(keys.items())
    if "createRequest" in fields or "RequestType" not in fields:
        raise fields.refuse("RequestType", "is missing; of a template, send only createRequest")
    parts = []
    for key, default in (("Requestor", "user"), ("RequestString", "request")):
        parts.append(fields.text(key) or default)
        if not _PART_OF_A_NAME.fullmatch(parts[-1]):
            raise fields.refuse(key, "takes up to 100 letters, digits and any of _ . : -")
    seconds, rest = divmod(tick, _TICKS_PER_SECOND)
    return "_".join([*parts, time.strftime("%y%m%d_%H%M%S", time.gmtime(seconds)), str(rest)])


async def change(run_db: RunDatabase, bodies: list[Document]) -> tuple[list[str], list[str]]:
    """A PUT. Makes all changes or none, and returns the names of the requests and the notices."""
    changes = [_RequestChange(run_db, keys) for keys in bodies]
    async with as_person(run_db, "act") as (tx, _):
        for each in changes:
            await each.make(tx)
    notices = [f"{each.name}: {notice}." for each in changes for notice in each.notices]
    return [each.name for each in changes], notices


class _RequestChange:
    def __init__(self, run_db: RunDatabase, body: Document) -> None:
        self._run_db = run_db
        self._fields = fields = Fields(body.items())
        if not (name := fields.text("RequestName")):
            raise BadKey("RequestName", "is missing; give it, or put the name in the path")
        self.name = name
        self.notices: list[str] = []
        for key in ("RequestStatus", "RequestPriority"):
            if key in fields and fields.get(key) is None:
                raise BadKey(key, "is empty or a placeholder")
        word = fields.word("RequestStatus", (status.label for status in Request))
        self._status = Request.labelled(word) if word else None
        self._cascade = fields.flag("cascade")
        spelled = {_SPELLING.get(key.strip().lower(), key): value for key, value in body.items()}
        for key in ("RequestName", "RequestStatus", "cascade"):
            spelled.pop(key, None)
        self._keys = spelled

    async def make(self, tx: Transaction) -> None:
        request = await requests.find(tx, self.name)
        accepted = self._accepted_keys(Request(request["state"]))
        await requests.update(tx, self.name, self._status, self._edits(accepted))
        if recorded := {key: self._keys[key] for key in accepted if key not in _MODELLED}:
            await documents.amend(tx, self.name, recorded)
            self.notices.append(f"recorded, without effect on the run: {', '.join(recorded)}")
        if self._cascade and self._status in _CASCADING:
            await self._move_resubmissions(tx, self._status)

    def _accepted_keys(self, current: Request) -> list[str]:
        """ReqMgr2 silently drops the others. We drop them with a notice."""
        if self._status in (None, Request.ASSIGNED):
            for key in self._keys.keys() - _EDITABLE.keys():
                raise BadKey(key, f"unknown key; {suggest(key, _SPELLING.values())}")
        match self._status:
            case Request.ASSIGNED:
                return list(self._keys)
            case Request.ASSIGNMENT_APPROVED:
                for key in self._keys.keys() - {"RequestPriority"}:
                    raise BadKey(key, "only RequestPriority can come with assignment-approved")
                return list(self._keys)
            case None:
                accepted = [key for key in self._keys if current in _EDITABLE[key]]
                when = f"while it is {current.label}"
            case status:
                accepted, when = [], f"with {status.label}"
        if dropped := [key for key in self._keys if key not in accepted]:
            self.notices.append(f"dropped, as they cannot be changed {when}: {dropped!a:.500}")
        return accepted

    def _edits(self, accepted: list[str]) -> Table:
        """An assignment replaces the site lists and the trust in them, also those it leaves out."""
        fields, assigning = self._fields, self._status is Request.ASSIGNED
        if not (accepted or assigning):
            return {}
        values = {
            "RequestPriority": fields.integer("RequestPriority", 0, 999_999),
            "Team": fields.text("Team"),
            "SiteWhitelist": fields.items("SiteWhitelist"),
            "SiteBlacklist": fields.items("SiteBlacklist"),
            "TrustSitelists": bool(fields.flag("TrustSitelists")),
        }
        given = {key: value for key, value in values.items() if assigning or key in accepted}
        for key in ("Team", "SiteWhitelist"):
            if key in given and not given[key]:
                raise BadKey(key, "is missing, empty or a placeholder")
        keys = {_MODELLED[key]: value for key, value in given.items() if value is not None}
        trust = {key: keys.pop(key) for key in keys.keys() & {"trust_sitelists"}}
        self._check_team(keys.get("team"))
        return read_action(self._run_db, keys).edits | trust

    def _check_team(self, team: object) -> None:
        agent = self._run_db.in_force().settings_of("agent")
        assert isinstance(agent, AgentSettings)
        if team and team not in agent.teams:
            self.notices.append(f"it will wait in acquired, as no agent pulls for team {team!r}")

    async def _move_resubmissions(self, tx: Transaction, status: Request) -> None:
        for name, current in await request_documents.resubmissions_of(tx, self.name):
            if status in REQUEST.targets(current):
                await requests.update(tx, name, status, {})
            else:
                self.notices.append(f"its Resubmission {name} stays {current.label}")
