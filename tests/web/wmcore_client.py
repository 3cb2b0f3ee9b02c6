"""Drives a request with WMCore's own client, in WMCore's environment. Prints what it saw."""

import json
import sys
import time
from http.client import HTTPException

from WMCore.Services.ReqMgr.ReqMgr import ReqMgr

reqmgr, seen = ReqMgr(sys.argv[1]), {}
(made,) = reqmgr.insertRequests(json.loads(sys.argv[2]))
name = seen["name"] = made["request"]
seen["new"] = reqmgr.getRequestByStatus(["new", "assigned"], detail=False)
try:
    reqmgr.updateRequestStatus(name, "announced")
except HTTPException as refusal:
    seen["refusal"] = {"status": refusal.status, "headers": dict(refusal.headers)}
seen["approved"] = reqmgr.updateRequestStatus(name, "assignment-approved")
seen["assigned"] = reqmgr.updateRequestProperty(name, json.loads(sys.argv[3]))
while not reqmgr.getRequestByStatus("completed"):
    time.sleep(0.3)
(seen["completed"],) = reqmgr.getRequestByNames(name)
print(json.dumps(seen))
