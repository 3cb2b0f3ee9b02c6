"""A PUT: which of its keys ReqMgr2 refuses, drops or acts on, in each status."""

from collections.abc import Iterable

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.errors import suggest
from gridfleet.common.states import REQUEST, Request
from gridfleet.common.store.transaction import Transaction
from gridfleet.core import requests
from gridfleet.daemons.agent import AgentSettings
from gridfleet.run.submit import as_person, read_action
from gridfleet.scenario.reqmgr_json import Fields
from gridfleet.scenario.tables import BadKey, Table
from gridfleet.web.reqmgr import documents
from gridfleet.web.reqmgr.bodies import Document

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

_RESUBMISSIONS = """
    WITH RECURSIVE line (name) AS (
        SELECT :name
        UNION SELECT r.name FROM request r
        JOIN line ON json_extract(r.plan, '$.spec.resubmits') = line.name
    )
    SELECT name, state FROM request WHERE name IN line AND name != :name ORDER BY id
"""


async def apply(run_db: RunDatabase, bodies: list[Document]) -> tuple[list[str], list[str]]:
    """All or none. Returns the names of the requests, and the notices."""
    changes = [_Change(run_db, keys) for keys in bodies]
    async with as_person(run_db, "act") as (tx, _):
        for change in changes:
            await change.make(tx)
    notices = [f"{each.name}: {notice}." for each in changes for notice in each.notices]
    return [change.name for change in changes], notices


class _Change:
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
        taken = self._taken(Request(request["state"]))
        await requests.update(tx, self.name, self._status, self._edits(taken))
        if recorded := {key: self._keys[key] for key in taken if key not in _MODELLED}:
            await documents.amend(tx, self.name, recorded)
            self.notices.append(f"recorded, without effect on the run: {', '.join(recorded)}")
        if self._cascade and self._status in _CASCADING:
            await self._move_resubmissions(tx, self._status)

    def _taken(self, current: Request) -> list[str]:
        """The keys that count. Those that ReqMgr2 drops in silence get a notice."""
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
                taken = [key for key in self._keys if current in _EDITABLE[key]]
                when = f"while it is {current.label}"
            case status:
                taken, when = [], f"with {status.label}"
        if dropped := [key for key in self._keys if key not in taken]:
            self.notices.append(f"dropped, as they cannot be changed {when}: {dropped!a:.500}")
        return taken

    def _edits(self, taken: list[str]) -> Table:
        """An assignment replaces the site lists and the trust in them, also those it leaves out."""
        fields, assigning = self._fields, self._status is Request.ASSIGNED
        if not (taken or assigning):
            return {}
        values = {
            "RequestPriority": fields.integer("RequestPriority", 0, 999_999),
            "Team": fields.text("Team"),
            "SiteWhitelist": fields.items("SiteWhitelist"),
            "SiteBlacklist": fields.items("SiteBlacklist"),
            "TrustSitelists": bool(fields.flag("TrustSitelists")),
        }
        given = {key: value for key, value in values.items() if assigning or key in taken}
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
        for name, state in await tx.rows(_RESUBMISSIONS, name=self.name):
            if status in REQUEST.targets(Request(state)):
                await requests.update(tx, name, status, {})
            else:
                self.notices.append(f"its Resubmission {name} stays {Request(state).label}")
