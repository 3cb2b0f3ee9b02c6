"""Two runs side by side, and the reasons why their differences may not be a setting's doing."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from hashlib import blake2b
from itertools import groupby
from pathlib import Path
from typing import Any

from gridfleet.analysis.metrics import Metrics
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.summary import STANDARD_METRICS
from gridfleet.analysis.verdict import finished
from gridfleet.common.formatting import listed
from gridfleet.common.redaction import HIDDEN, is_private, redact
from gridfleet.common.states import PIPELINE, STATES
from gridfleet.common.store.formats import access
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


EXAMPLES = 5

# A row that was set aside counts as the negative of its state.
_ROWS = """
    SELECT {name}, x.id, iif(x.error IS NULL, x.state, -x.state) AS state
    FROM {schema}.{entity} x {join}
"""
_CHANGES = f"""
    WITH changed AS (
        SELECT name, min(id) AS id, max(a) AS a, max(b) AS b FROM (
            SELECT name, id, state AS a, NULL AS b FROM ({{main}})
            UNION ALL
            SELECT name, id, NULL, state FROM ({{other}}))
        GROUP BY name HAVING max(a) IS NOT max(b))
    SELECT a, b, total, name FROM (
        SELECT *, count(*) OVER (PARTITION BY a, b) AS total,
               row_number() OVER (PARTITION BY a, b ORDER BY id, name) AS place
        FROM changed)
    WHERE place <= {EXAMPLES} ORDER BY total DESC, a, b, place
"""


class CaveatCode(StrEnum):
    SEEDS = "seeds-differ"
    WORKLOADS = "workloads-differ"
    SAMPLES = "samples-differ"
    VERSIONS = "versions-differ"
    UNFINISHED = "unfinished"
    LIVE = "live"
    UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Caveat:
    code: CaveatCode
    message: str


@dataclass(frozen=True)
class ComparedRun:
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
class SettingDifference:
    key: str
    a: Any
    b: Any
    """As a scenario writes them; None where it has no such key or entry."""


@dataclass(frozen=True)
class OutcomeChange:
    entity: str
    a: str | None
    b: str | None
    """The state in each run; None where the run has no entity with that id."""
    count: int
    examples: list[str]


@dataclass(frozen=True)
class Comparison:
    """Its fields are the keys of `--json`."""

    a: ComparedRun
    b: ComparedRun
    warnings: list[Caveat]
    settings: list[SettingDifference]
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
        warnings.append(Caveat(CaveatCode.UNEXPLAINED, message))
    return Comparison(run_a, run_b, warnings, settings, metrics, outcomes)


def _settings(run_db: RunDatabase) -> dict[str, object]:
    """Its scenario, its plugins, and what was set in mid-run, by action or by hand."""
    scenario = run_db.scenario.model_dump(mode="json")
    for fault in scenario["faults"]:
        if windows := fault["windows"]:  # one line, where each window would take three
            digest = blake2b(json.dumps(windows).encode(), digest_size=4).hexdigest()
            fault["windows"] = f"{len(windows):,}, with the hash {digest}"
    changes = (each for each in run_db.changes if each.key not in _INERT)
    return {
        **scenario,
        **{f"--plugin {each.name}": each.sha256[:12] for each in run_db.scenario.plugins},
        **{f"{each.key} from {spell_duration(each.at)}": each.value for each in changes},
    }


def _measure(run_db: RunDatabase, names: list[str]) -> tuple[ComparedRun, list[float | None]]:
    db, scenario = run_db.db, run_db.scenario
    with run_db.read_transaction():
        now = run_db.clock_state.now()
        metrics = Metrics(db, now, run_db.in_force())
        run = ComparedRun(
            run_db.path, run_db.meta("name"), scenario.seed, finished(db), now / SECOND
        )
        return run, [metrics.value(Metric.parse(name)) for name in names]


def _unequal_terms(
    a: RunDatabase, b: RunDatabase, settings: list[SettingDifference]
) -> Iterator[Caveat]:
    keys = [each.key for each in settings]
    if "seed" in keys:
        yield Caveat(
            CaveatCode.SEEDS,
            f"The seeds differ ({a.scenario.seed} and {b.scenario.seed}), so any difference may be "
            "chance. `gridfleet sweep` pairs runs by seed.",
        )
    if work := [key for key in keys if key.partition(".")[0] in _WORKLOAD] or _unshared_work(a, b):
        named = listed(work, _KEYS_NAMED)
        yield Caveat(
            CaveatCode.WORKLOADS,
            f"The workloads differ ({named}), so one id may not be the same work.",
        )
    for table in [key.rpartition(".")[0] for key in keys if key.endswith(".samples_hash")]:
        yield Caveat(
            CaveatCode.SAMPLES, f"The samples of {table} differ, so the grids are not alike."
        )
    if (versions := (a.meta("version"), b.meta("version")))[0] != versions[1]:
        yield Caveat(
            CaveatCode.VERSIONS, "The versions of gridfleet differ ({} and {}).".format(*versions)
        )


def _unshared_work(a: RunDatabase, b: RunDatabase) -> list[str]:
    """Work that was submitted by hand, or of which more had arrived in one run."""
    work_a, work_b = (set(map(tuple, run.db.execute(_ARRIVED))) for run in (a, b))
    return sorted({name for _, name, _ in work_a ^ work_b})


def _about(label: str, run_db: RunDatabase, run: ComparedRun) -> Iterator[Caveat]:
    if not run.finished:
        yield Caveat(
            CaveatCode.UNFINISHED,
            f"{label} is unfinished at {show_duration(run.simulated_seconds * SECOND)}: its "
            "outcomes are not final, and its latencies leave out the work that is left.",
        )
    if run_db.db.execute("SELECT 1 FROM component WHERE beat IS NOT NULL").fetchone():
        yield Caveat(
            CaveatCode.LIVE, f"{label} ran live, so its times depend on the machine's load."
        )


def differences(a: Any, b: Any, key: str = "") -> Iterator[SettingDifference]:
    """`a` and `b` are scenarios in their JSON form, or the same part of each."""
    parts_a, parts_b = _parts(a), _parts(b)
    if parts_a is None or parts_b is None:
        if a != b:
            yield SettingDifference(key, _public(key, a), _public(key, b))
        return
    # Later links win, and a mix is drawn from in order.
    orders = [name for name in parts_a if name in parts_b], [n for n in parts_b if n in parts_a]
    if key and orders[0] != orders[1]:
        yield SettingDifference(key, *orders)
    for name in parts_a | parts_b:
        yield from differences(
            parts_a.get(name), parts_b.get(name), f"{key}.{name}" if key else name
        )


def _public(key: str, value: Any) -> Any:
    """The value without the credentials that it may hold."""
    if value and is_private(key):
        return HIDDEN
    if isinstance(value, dict):
        return {name: _public(name, each) for name, each in value.items()}
    if isinstance(value, list):
        return [_public(key, each) for each in value]
    return redact(value) if isinstance(value, str) else value


def _parts(value: Any) -> dict[str, Any] | None:
    """A table's keys, or a list's entries by their name, or else by their place from 1."""
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        return {entry.get("name") or str(n): entry for n, entry in enumerate(value, start=1)}
    return value if isinstance(value, dict) else None


def outcome_changes(a: sqlite3.Connection, b: Path) -> list[OutcomeChange]:
    with _attached(a, b):
        return [change for entity in PIPELINE for change in _changes(a, entity)]


def _changes(db: sqlite3.Connection, entity: str) -> Iterator[OutcomeChange]:
    query = _CHANGES.format(main=_rows("main", entity), other=_rows("other", entity))
    for (a, b, total), rows in groupby(db.execute(query), key=lambda row: row[:3]):
        yield OutcomeChange(entity, _label(a), _label(b), total, [row["name"] for row in rows])


def _rows(schema: str, entity: str) -> str:
    if entity == "publication":
        join = f"JOIN {schema}.transfer n ON n.id = x.id"
        return _ROWS.format(schema=schema, entity=entity, name="n.name", join=join)
    return _ROWS.format(schema=schema, entity=entity, name="x.name", join="")


def _label(state: int | None) -> str | None:
    if state is None:
        return None
    return f"{STATES[-state].label} (set aside)" if state < 0 else STATES[state].label


@contextmanager
def _attached(db: sqlite3.Connection, other: Path) -> Iterator[None]:
    db.execute("ATTACH ? AS other", [f"{other.as_uri()}?{access(other, write=False)}"])
    try:
        db.execute("BEGIN")  # one snapshot, though a live fleet writes on
        yield
    finally:
        db.rollback()
        db.execute("DETACH other")
