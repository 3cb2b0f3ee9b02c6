"""Requests as ReqMgr2 writes them, and loading one from a file."""

import json
from pathlib import Path

from gridfleet.scenario.loader import load_scenario

CHAIN = {
    "RequestType": "TaskChain",
    "RequestPriority": 90000,
    "TaskChain": 2,
    "TimePerEvent": 1,
    "SizePerEvent": 250,
    "Task1": {
        "TaskName": "Gen",
        "RequestNumEvents": 10000,
        "EventsPerLumi": 100,
        "TimePerEvent": 110,
        "Multicore": 8,
    },
    "Task2": {"TaskName": "Digi", "InputTask": "Gen", "TimePerEvent": 50, "KeepOutput": False},
}
STEPS = {
    "RequestType": "StepChain",
    "StepChain": 2,
    "TimePerEvent": 144,
    "Step1": {"StepName": "Gen", "RequestNumEvents": 3000, "KeepOutput": False, "TimePerEvent": 1},
    "Step2": {"StepName": "Reco", "InputStep": "Gen", "Multicore": 4},
}
RERECO = {"RequestType": "ReReco", "InputDataset": "/Muon/Run-v1/RAW", "TimePerEvent": 2}
HARVEST = RERECO | {"RequestType": "DQMHarvest", "RunWhitelist": [7, 8, 9], "RunBlacklist": [9]}
ACDC = {"RequestType": "Resubmission", "OriginalRequestName": "first", "RequestName": "acdc"}


def save(document, name="r.json"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(document if isinstance(document, str) else json.dumps(document))
    return name


def load(document, entry=(), changes=(), **tables):
    return load_scenario(
        {"requests": [{"file": save(document), **dict(entry)}], **tables},
        list(dict(changes).items()),
    )
