"""gridfleet simulates a grid production system.

    async with gridfleet.load("demo") as fleet:
        summary = await fleet.soak()

The names below, and those of `gridfleet.plugin`, are the public Python interface. Everything in the
other submodules is internal.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gridfleet.analysis.history import Entity, Transition
    from gridfleet.analysis.summary import Summary
    from gridfleet.common.errors import BadInput
    from gridfleet.run.fleet import Fleet, load

__all__ = ["BadInput", "Entity", "Fleet", "Summary", "Transition", "load"]

# Imported on first use, so that a daemon's process and `--help` load only what they need.
_HOMES = {
    "BadInput": "common.errors",
    "Entity": "analysis.history",
    "Fleet": "run.fleet",
    "Summary": "analysis.summary",
    "Transition": "analysis.history",
    "load": "run.fleet",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'gridfleet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gridfleet.{_HOMES[name]}"), name)
