"""Two runs side by side, and the reasons why their differences may not be a setting's doing."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from gridfleet.analysis.compare.outcomes import OutcomeChange, outcome_changes
from gridfleet.analysis.compare.settings import Difference, differences
from gridfleet.analysis.metrics import Metrics
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.summary import STANDARD_METRICS
from gridfleet.analysis.verdict import finished
from gridfleet.common.units import SECOND, show_duration, spell_duration
from gridfleet.scenario.expectations import Expectation, Metric

_WORKLOAD = ("datasets", "campaigns", "requests", "tasks", "jobs", "transfers")
_INERT = ("description", "expect", "unfinished", "speed")
"""The keys that cannot change what a soak does."""
_ARRIVED = """
    SELECT kind, name, made FROM stream
    UNION ALL SELECT 'request', name, NULL FROM request
    UNION ALL SELECT 'work', name, NULL FROM task WHERE request IS NULL
"""
_KEYS_NAMED = 3


class Code(StrEnum):
    SEEDS = "seeds-differ"
    WORKLOADS = "workloads-differ"
    SAMPLES = "samples-differ"
    VERSIONS = "versions-differ"
    UNFINISHED = "unfinished"
    LIVE = "live"
    UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Caution:
    code: Code
    message: str


@dataclass(frozen=True)
class Run:
    db: str | None
    scenario: str
    seed: int
    finished: bool
    simulated_seconds: float


@dataclass(frozen=True)
class MetricChange:
    metric: str
    a: float | None
    b: float | None
    change: float | None
    """`b` less `a`; None unless both have a value."""


@dataclass(frozen=True)
class Comparison:
    """Its fields are the keys of `--json`."""

    a: Run
    b: Run
    warnings: list[Caution]
    settings: list[Difference]
    metrics: list[MetricChange]
    outcomes: list[OutcomeChange]


def compare_runs(a: RunDatabase, b: RunDatabase) -> Comparison:
    expected = (Expectation.parse(text).name for run in (a, b) for text in run.scenario.expect)
    names = list(dict.fromkeys([*STANDARD_METRICS, *expected]))
    (run_a, values_a), (run_b, values_b) = _measure(a, names), _measure(b, names)
    metrics = [
        MetricChange(name, old, new, None if old is None or new is None else new - old)
        for name, old, new in zip(names, values_a, values_b, strict=True)
    ]
    settings = list(differences(_settings(a), _settings(b)))
    outcomes = outcome_changes(a.db, Path(b.file))
    warnings = [*_unequal_terms(a, b, settings), *_about("A", a, run_a), *_about("B", b, run_b)]
    causes = [each for each in settings if each.key not in _INERT]
    if (outcomes or values_a != values_b) and not causes and not warnings:
        message = (
            "The results differ though the settings do not: a run was changed by hand, or ran "
            "for a while without a daemon."
        )
        warnings.append(Caution(Code.UNEXPLAINED, message))
    return Comparison(run_a, run_b, warnings, settings, metrics, outcomes)


def _settings(run_db: RunDatabase) -> dict[str, object]:
    """Its scenario, its plugins, and what was set in mid-run, by action or by hand."""
    return {
        **json.loads(run_db.meta("scenario")),
        **{f"--plugin {each.name}": each.sha256[:12] for each in run_db.scenario.plugins},
        **{f"{each.key} from {spell_duration(each.at)}": each.value for each in run_db.changes},
    }


def _measure(run_db: RunDatabase, names: list[str]) -> tuple[Run, list[float | None]]:
    db, scenario = run_db.db, run_db.scenario
    db.execute("BEGIN")  # one snapshot, though a live fleet writes on
    try:
        now = run_db.clock_state.now()
        metrics = Metrics(db, now, scenario)
        run = Run(run_db.path, run_db.meta("name"), scenario.seed, finished(db), now / SECOND)
        return run, [metrics.value(Metric.parse(name)) for name in names]
    finally:
        db.rollback()


def _unequal_terms(a: RunDatabase, b: RunDatabase, settings: list[Difference]) -> Iterator[Caution]:
    keys = [each.key for each in settings]
    if "seed" in keys:
        yield Caution(
            Code.SEEDS,
            f"The seeds differ ({a.scenario.seed} and {b.scenario.seed}), so any difference may be "
            "luck. `gridfleet sweep` pairs runs by seed.",
        )
    if work := [key for key in keys if key.partition(".")[0] in _WORKLOAD] or _unshared_work(a, b):
        named = ", ".join(work[:_KEYS_NAMED]) + ", ..." * (len(work) > _KEYS_NAMED)
        yield Caution(
            Code.WORKLOADS, f"The workloads differ ({named}), so one id may not be the same work."
        )
    for table in [key.rpartition(".")[0] for key in keys if key.endswith(".samples_hash")]:
        yield Caution(Code.SAMPLES, f"The samples of {table} differ, so the grids are not alike.")
    if (versions := (a.meta("version"), b.meta("version")))[0] != versions[1]:
        yield Caution(
            Code.VERSIONS, "The versions of gridfleet differ ({} and {}).".format(*versions)
        )


def _unshared_work(a: RunDatabase, b: RunDatabase) -> list[str]:
    """Work that was submitted by hand, or of which more had arrived in one run."""
    work_a, work_b = (set(map(tuple, run.db.execute(_ARRIVED))) for run in (a, b))
    return sorted({name for _, name, _ in work_a ^ work_b})


def _about(label: str, run_db: RunDatabase, run: Run) -> Iterator[Caution]:
    if not run.finished:
        yield Caution(
            Code.UNFINISHED,
            f"{label} is unfinished at {show_duration(run.simulated_seconds * SECOND)}: its "
            "outcomes are not final, and its latencies leave out the work that is left.",
        )
    if run_db.db.execute("SELECT 1 FROM member WHERE beat IS NOT NULL").fetchone():
        yield Caution(Code.LIVE, f"{label} ran live, so its times depend on the machine's load.")
