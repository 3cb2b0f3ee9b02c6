"""Creating requests: as `gridfleet request submit` does, under names that the server makes."""

import json
import re
import time
from pathlib import Path

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.daemons.operator import OperatorSettings
from gridfleet.run.submit import admit_requests, as_person, read_requests
from gridfleet.scenario.reqmgr_json import Fields
from gridfleet.web.reqmgr import documents
from gridfleet.web.reqmgr.bodies import Document, overlaid

_SOURCE = Path("request")
_TICKS = 10_000
"""A name ends in the part of a second, in this many steps, at which it was made."""
_PART_OF_A_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,100}")
"""WMCore's client puts a name into URLs and file names as it is."""
_OPERATOR_ASSIGNS = (
    "The operator daemon approves and assigns new requests by itself. "
    "To leave that to a client, set daemons.operator.assign = false."
)


async def create(run_db: RunDatabase, bodies: list[Document]) -> tuple[list[str], list[str]]:
    """All or none. Returns their names, and the notices."""
    first = int(time.time() * _TICKS)
    names = [_name(keys, tick) for tick, keys in enumerate(bodies, first)]
    named = [overlaid(k, {"RequestName": name}) for k, name in zip(bodies, names, strict=True)]
    read = read_requests(run_db, _SOURCE, text=json.dumps(named))
    async with as_person(run_db, "submit") as (tx, loader):
        await admit_requests(tx, loader, read, _SOURCE)
        for name, keys in zip(names, bodies, strict=True):
            await documents.remember(tx, name, keys)
    operator = run_db.in_force().settings_of("operator")
    assert isinstance(operator, OperatorSettings)
    return names, read.notices + [_OPERATOR_ASSIGNS] * (operator.enabled and operator.assign)


def _name(keys: Document, tick: int) -> str:
    fields = Fields(keys.items())
    if "createRequest" in fields or "RequestType" not in fields:
        raise fields.refuse("RequestType", "is missing; of a template, send only createRequest")
    parts = []
    for key, default in (("Requestor", "user"), ("RequestString", "request")):
        parts.append(fields.text(key) or default)
        if not _PART_OF_A_NAME.fullmatch(parts[-1]):
            raise fields.refuse(key, "takes up to 100 letters, digits and any of _ . : -")
    seconds, rest = divmod(tick, _TICKS)
    return "_".join([*parts, time.strftime("%y%m%d_%H%M%S", time.gmtime(seconds)), str(rest)])
