"""Runs scenarios on the daemons and on the fast engine, and finds where the two differ."""

import asyncio
import math
import shlex
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import tomli_w

from gridfleet.analysis import history
from gridfleet.analysis.history import Transition
from gridfleet.analysis.metrics import Metrics
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.summary import STANDARD_METRICS
from gridfleet.analysis.verdict import End, end_of
from gridfleet.chaos.covered_scenarios import draw_covered
from gridfleet.common.errors import BadInput
from gridfleet.common.states import JOB, NODE, TRANSFER
from gridfleet.common.store import schema
from gridfleet.common.units import DAY, SECOND, spell_duration
from gridfleet.daemons.fts_monitor import FtsMonitor
from gridfleet.daemons.post_job import PostJob
from gridfleet.fast.coverage import refusal, require_covered
from gridfleet.fast.draws import draws_of
from gridfleet.fast.run import FastRun, simulate
from gridfleet.run import database
from gridfleet.run.soak import Soak
from gridfleet.run.workers import WorkerPool
from gridfleet.scenario.expectations import FILTER_KEYS, Expectation, Metric
from gridfleet.scenario.loader import Loaded, load_scenario
from gridfleet.scenario.plugins import Plugin
from gridfleet.scenario.schema import Scenario

_SCENARIO_FILE = "scenario.toml"
_LEFT_OUT = """
    SELECT 1 FROM publication WHERE due IS NOT NULL UNION ALL SELECT 1 FROM diracx_inbox
    UNION ALL SELECT 1 FROM report WHERE due IS NOT NULL
"""


class EngineCase(NamedTuple):
    seed: int
    loaded: Loaded | None
    """If None, the seed draws a scenario."""
    changes: Sequence[tuple[str, object]] = ()
    plugins: tuple[Plugin, ...] = ()


class EngineComparison(NamedTuple):
    transitions: int
    metrics: int
    difference: str | None


@dataclass(frozen=True)
class EngineDifference:
    seed: int
    message: str
    file: str | None
    command: str


class EngineCampaign:
    """Its results can be read at any time, also after `run` was cancelled."""

    def __init__(self, first: EngineCase, seeds: int, arguments: Sequence[str]) -> None:
        """`arguments` are the command's, but for the seeds."""
        if first.loaded:
            require_covered(first.loaded.scenario)
        self._first = first
        self._arguments = arguments
        self.seeds = range(first.seed, first.seed + seeds)
        self.seeds_run = self.transitions = self.metrics = 0
        self.found: list[EngineDifference] = []

    async def run(self, pool: WorkerPool, on_progress: Callable[[], None]) -> None:
        cases = (self._first._replace(seed=seed) for seed in self.seeds)
        await pool.map(compare_case, cases, self._add, on_progress)

    def _add(self, case: EngineCase, comparison: EngineComparison) -> None:
        self.seeds_run += 1
        self.transitions += comparison.transitions
        self.metrics += comparison.metrics
        if comparison.difference:
            file = None if case.loaded else str(_keep(case.seed))
            words = ["gridfleet", "chaos", *([file] if file else []), *self._arguments, "--engines"]
            command = shlex.join([*words, "--seed", str(case.seed), "--seeds", "1"])
            self.found.append(EngineDifference(case.seed, comparison.difference, file, command))


def compare_case(case: EngineCase) -> EngineComparison:
    if not (loaded := case.loaded):
        with tempfile.TemporaryDirectory() as folder:
            path = _write(case.seed, Path(folder))
            loaded = load_scenario(path, case.changes, plugins=case.plugins)
        require_covered(loaded.scenario)
    return asyncio.run(compare(loaded._replace(scenario=loaded.scenario.replace(seed=case.seed))))


async def compare(loaded: Loaded) -> EngineComparison:
    """The fast engine runs twice, the second time on what another policy has left behind."""
    scenario = loaded.scenario
    with closing(schema.connect(None)) as db:
        await database.fill(db, loaded)
        run_db = RunDatabase(db, None, scenario.plugins)
        await Soak(run_db).run()
        rows = sorted(
            [*history.transitions(db, NODE.entity), *history.transitions(db, TRANSFER.entity)],
            key=_order,
        )
        stored = Metrics(db, run_db.clock_state.now(), run_db.scenario)
        values = {name: stored.value(Metric.parse(name)) for name in _metrics(scenario)}
        end = None if db.execute(_LEFT_OUT).fetchone() else end_of(run_db)
    try:
        first = simulate(loaded, values, record=True)
        draws_of(loaded).first_tries = None
        simulate(loaded._replace(scenario=_with_another_policy(scenario)), record=True)
        runs = first, simulate(loaded, values, record=True)
        differences = (each for run in runs for each in _differences(run, rows, values, end))
        difference = next(differences, None)
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1].name
        difference = f"the fast engine failed with {type(error).__name__}: {error} (in {where})"
    return EngineComparison(len(rows), len(values), difference)


def _differences(
    fast: FastRun, rows: list[Transition], values: dict[str, float | None], end: End | None
) -> Iterator[str]:
    """`end` is None if the daemons have work left that the fast engine leaves out."""
    ours = sorted(fast.history, key=_order)
    for theirs, own in zip_longest(rows, ours):
        if theirs != own:
            first = min(filter(None, (theirs, own)), key=_order)
            daemons, engine = (_spell(_next_of(first, each)) for each in (rows, ours))
            yield f"{first.entity} {first.id}: the daemons have {daemons}; the fast engine {engine}"
    for name, value in values.items():
        found = fast.metrics[name]
        if found != value and not (found and value and math.isclose(found, value, rel_tol=1e-12)):
            yield f"{name}: the daemons have {value}; the fast engine {found}"
    if end and (end is End.FINISHED) != (fast.end is End.FINISHED):
        yield f"the daemons' run is {end}; the fast engine's {fast.end}"


def _order(row: Transition) -> tuple[float, str, str]:
    """Sorting is stable, so one row's transitions within an instant keep their order."""
    return row.time, row.entity, row.id


def _next_of(first: Transition, rows: list[Transition]) -> list[Transition]:
    """What the same node or transfer does in the first instant from that transition's on."""
    own = [row for row in rows if row[1:3] == first[1:3] and row.time >= first.time]
    return [row for row in own if row.time == own[0].time]


def _spell(rows: list[Transition]) -> str:
    if not rows:
        return "no further transition"
    moves = [
        f"{row.from_state or 'created'} -> {row.to_state} on attempt {row.attempt} by {row.actor}"
        + (f" ({row.reason})" if row.reason else "")
        for row in rows
    ]
    return f"{', '.join(moves)} at {spell_duration(round(rows[0].time * SECOND))}"


def _metrics(scenario: Scenario) -> list[str]:
    """Those that are covered, of the standard ones and of each state. Some are also filtered."""
    names = [*STANDARD_METRICS, "file.unfinished", "fts.submissions.peak"]
    names += [f"{m.entity}.{state.label}" for m in (NODE, JOB, TRANSFER) for state in m.states]
    names += [
        "job.attempts.total",
        "job.wait.total",
        *("task.duration.total", "task.unfinished", "transfer.backlog.peak"),
        *(f"{e}.latency.total" for e in ("node", "job", "transfer", "file")),
    ]
    work, site = (*scenario.tasks, *scenario.transfers), scenario.sites[0].name
    filters = {"site": site, "source": site, "destination": site, "queue": "default"}
    filters |= {"task": work[0].name, "user": work[-1].user} if work else {}
    for name in (
        *("node.cooloff.total", "job.DONE", "job.wasted_core_hours", "transfer.FAILED.share"),
        *("transfer.bytes", "file.lost", "file.latency.mean", "fts.submissions"),
        *("task.duration.max", "transfer.backlog.peak"),
    ):
        entity, _, what = name.partition(".")
        keys = [key for key in filters if key in FILTER_KEYS[entity]]
        names += [
            f"{entity}[{key}={filters[key]}].{what}" for key in keys if "," not in filters[key]
        ]
    names += [Expectation.parse(text).name for text in scenario.expect]
    return [name for name in dict.fromkeys(names) if not refusal(scenario, [name])]


def _with_another_policy(scenario: Scenario) -> Scenario:
    retry = scenario.retry
    change = {"waits": (17 * 60 * SECOND,), "max_attempts": 2}
    policies = {"node": retry.node.replace(**change), "transfer": retry.transfer.replace(**change)}
    timed = {
        name: scenario.settings_of(name).replace(timeout=DAY)
        for name in (PostJob.name, FtsMonitor.name)
    }
    daemons = scenario.daemons.replace(**timed)
    return scenario.replace(retry=retry.replace(**policies), daemons=daemons)


def _write(seed: int, folder: Path) -> Path:
    table, files = draw_covered(seed)
    files[_SCENARIO_FILE] = tomli_w.dumps(table | {"seed": seed})
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder / _SCENARIO_FILE


def _keep(seed: int) -> Path:
    """Write a seed's scenario, with the files that it names, to a new folder under runs/."""
    try:
        database.RUNS.mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"engines-{seed}-", dir=database.RUNS))
        return _write(seed, database.RUNS / folder.name)
    except OSError as error:
        raise BadInput(f"{database.RUNS}: cannot keep seed {seed}: {error.strerror}") from None
