"""One run of a sweep, as a worker does it: in memory, and from nothing but its order."""

import asyncio
import hashlib
import traceback
from contextlib import closing
from typing import Any, NamedTuple

from gridfleet.analysis.metrics import Metrics
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.summary import summarise
from gridfleet.common.errors import BadInput
from gridfleet.common.store import schema
from gridfleet.run import database
from gridfleet.run.soak import Soak
from gridfleet.scenario.expectations import Metric
from gridfleet.scenario.loader import Loaded
from gridfleet.settings.samples import Sampled
from gridfleet.sweep.plan import Setting, spell
from gridfleet.sweep.runs import Run


class RunSpec(NamedTuple):
    setting: Setting
    loaded: Loaded
    seed: int
    metrics: list[str]
    """To measure, besides those of every summary."""


def fingerprint(loaded: Loaded) -> str:
    """Of all that decides a run, but for its seed and gridfleet itself."""
    paths = {service.value: {"samples"} for service in Sampled}  # their hashes stay in
    idle: dict[str, Any] = {"seed": True, "description": True, "speed": True, "grid": paths}
    parts = [loaded.scenario.model_dump_json(exclude=idle)]
    parts += [plugin.sha256 for plugin in loaded.scenario.plugins]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def attempt(order: RunSpec) -> Run:
    try:
        return asyncio.run(_soak(order))
    except BadInput as error:
        which = spell({**order.setting, "seed": str(order.seed)})
        raise BadInput(f"with {which}: {error}") from None
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1].name
        return Run(order.seed, exit_status=1, error=f"{type(error).__name__}: {error} (in {where})")


async def _soak(order: RunSpec) -> Run:
    scenario = order.loaded.scenario.replace(seed=order.seed)
    with closing(schema.connect(None)) as db:
        await database.fill(db, order.loaded._replace(scenario=scenario))
        run_db = RunDatabase(db, None, scenario.plugins)
        await Soak(run_db).run()
        summary = summarise(run_db)
        metrics = Metrics(db, run_db.clock_state.now(), run_db.scenario)
        missing = [name for name in order.metrics if name not in summary.metrics]
        return Run(
            seed=order.seed,
            exit_status=summary.exit_status,
            end=summary.end,
            digest=summary.digest,
            metrics=summary.metrics | {name: metrics.value(Metric.parse(name)) for name in missing},
            expectations={each["expect"]: each["ok"] for each in summary.expectations},
            violations=list(dict.fromkeys(each["invariant"] for each in summary.violations)),
            notices=summary.notices,
        )
