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
    from gridfleet.api.batches import run_sweep, run_tuning
    from gridfleet.api.fleet import Fleet, load
    from gridfleet.api.fleet import open as open
    from gridfleet.api.importing import import_logs
    from gridfleet.api.results import Results, open_results
    from gridfleet.common.errors import BadInput, RunFailed

# Without `open`, which `from gridfleet import *` would put in place of Python's own.
__all__ = [
    "BadInput",
    "Entity",
    "Fleet",
    "Results",
    "RunFailed",
    "Summary",
    "Transition",
    "import_logs",
    "load",
    "open_results",
    "run_sweep",
    "run_tuning",
]

# Imported on first use, so that a daemon's process and `--help` load only what they need.
_HOMES = {
    "BadInput": "common.errors",
    "Entity": "analysis.history",
    "Fleet": "api.fleet",
    "Results": "api.results",
    "RunFailed": "common.errors",
    "Summary": "analysis.summary",
    "Transition": "analysis.history",
    "import_logs": "api.importing",
    "load": "api.fleet",
    "open": "api.fleet",
    "open_results": "api.results",
    "run_sweep": "api.batches",
    "run_tuning": "api.batches",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'gridfleet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gridfleet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    """For completion in a notebook."""
    return list(_HOMES)
