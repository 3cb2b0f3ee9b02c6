"""The summary of a run: what `soak`, `up` and `status` print, and `Fleet.soak` returns."""

import sqlite3
from array import array
from collections import Counter
from dataclasses import asdict, dataclass
from hashlib import blake2b
from typing import Any

from pydantic_core import from_json

from gridfleet.analysis import history
from gridfleet.analysis.check.transfers import nesting_warning
from gridfleet.analysis.failures import failed_for_good, final_reasons
from gridfleet.analysis.invariants import ended_early
from gridfleet.analysis.measured import differences, what_if_notice
from gridfleet.analysis.metrics import Metrics, Population
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.statistics import statistic
from gridfleet.analysis.verdict import verdict
from gridfleet.analysis.why import diagnose
from gridfleet.common.states import MACHINES, STATES, StateMachine
from gridfleet.common.units import SECOND
from gridfleet.scenario.expectations import Expectation, Metric
from gridfleet.scenario.schema import Unfinished

TIMED = ("request", "node", "job", "transfer", "publication")
RETRIED = ("node", "transfer", "publication")
PERCENTILES = ("p50", "p95", "p99", "max")
SPREAD = ("min", "median", "max")

_FAILED_FAST = "--fail-fast stopped the run at the first check that found a violation."

STANDARD_METRICS = [
    *("file.count", "file.lost", "file.lost.share", "file.unfinished"),
    *(f"file.latency.{how}" for how in ("mean", *PERCENTILES)),
    *("fts.submissions", "fts.submissions.peak"),
    *(f"{entity}.{end}" for entity in TIMED for end in ("count", "unsuccessful.share")),
    *("node.measured", "job.measured"),
    *(f"{entity}.latency.{how}" for entity in TIMED for how in PERCENTILES),
    *(f"{entity}.attempts.{how}" for entity in RETRIED for how in ("mean", "max")),
    *(f"{entity}.cooloff.{how}" for entity in RETRIED for how in SPREAD),
    *(f"{entity}.FAILED.share" for entity in RETRIED),
    *("job.core_hours", "job.wasted_core_hours", "job.slot_use", "transfer.bytes"),
    *(f"job.wait.{how}" for how in ("mean", *PERCENTILES)),
    *("input_file.recalls.mean", "input_file.recalls.max"),
    *("daemon.restarts", "run.duration"),
]


_PRIME = 2**128 - 159

_MOVES = """
    SELECT subjects, target, source, time, attempt, actor.name, reason
    FROM move LEFT JOIN actor ON actor.id = move.actor
"""
_NAMED_AFTER = {"report": "job", "publication": "transfer"}


@dataclass(frozen=True)
class Summary:
    """Its fields are the keys of `--json`, and can also be read as `summary["digest"]`."""

    db: str | None
    scenario: str
    seed: int
    finished: bool
    end: str
    simulated_seconds: float
    transitions: int
    digest: str
    states: dict[str, dict[str, int]]
    metrics: dict[str, float | None]
    measured: list[dict[str, Any]]
    """For an imported log, each `metric` with its `measured` and its `simulated` value."""
    what_if: list[dict[str, Any]]
    """The settings that differ from the imported ones: a `key`, its `imported` and its `value`."""
    attempts: dict[str, dict[str, int]]
    """By entity: how many rows are on each attempt."""
    cooloffs: dict[str, dict[str, Any]]
    """By entity: the count of waits, and their `waited` and `configured` min, median and max."""
    ended_early: list[dict[str, Any]]
    """The cooloffs that a plugin cut short, as it declares: an `entity`, `daemon` and `count`."""
    failures: list[dict[str, Any]]
    """Why work ended without success: an `entity`, a `reason` and their `count`."""
    failed_for_good: dict[str, int]
    """By entity: how many of those no retry makes up for."""
    why: list[dict[str, Any]]
    """What has not finished, by root cause: the groups of `gridfleet why --json`."""
    invariants: list[str]
    """Those that were checked."""
    violations: list[dict[str, Any]]
    expectations: list[dict[str, Any]]
    notices: list[str]
    exit_status: int

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def summarise(run_db: RunDatabase) -> Summary:
    db, scenario = run_db.db, run_db.scenario
    with run_db.read_transaction():
        now, diagnosis = run_db.clock_state.now(), diagnose(run_db)
        done = diagnosis.finished
        # These two come before the metrics, which hold on to their memory.
        end, invariants, violations, failed_fast = verdict(run_db)
        history_digest = digest(db)
        metrics = Metrics(db, now, run_db.in_force())
        values = {name: metrics.value(Metric.parse(name)) for name in STANDARD_METRICS}
        expectations = []
        for text in scenario.expect:
            expectation = Expectation.parse(text)
            value = values[expectation.name] = metrics.value(expectation.metric)
            expectations.append({"expect": text, "value": value, "ok": expectation.met_by(value)})
        measured = []
        for name, figure in scenario.measured.figures.items():
            values[name] = metrics.value(Metric.parse(name))
            measured.append({"metric": name, "measured": figure, "simulated": values[name]})
        what_if = differences(scenario, run_db.changes)
        if violations or not all(each["ok"] for each in expectations):
            status = 3
        else:
            status = 0 if done or scenario.unfinished is Unfinished.OK else 4
        return Summary(
            db=run_db.path,
            scenario=run_db.meta("name"),
            seed=scenario.seed,
            finished=done,
            end=end.value,
            simulated_seconds=now / SECOND,
            transitions=history.length(db),
            digest=history_digest,
            states={
                entity: {state.label: n for state, n in metrics.of(entity).states.items()}
                for entity in MACHINES
            },
            metrics=values,
            measured=measured,
            what_if=[each._asdict() for each in what_if],
            attempts={
                entity: {str(k): n for k, n in Counter(metrics.of(entity).attempts).items()}
                for entity in RETRIED
            },
            cooloffs={entity: _cooloffs(metrics.of(entity), run_db) for entity in RETRIED},
            ended_early=ended_early(run_db),
            failures=[
                {"entity": entity, "reason": reason, "count": count}
                for entity, reason, count in final_reasons(db)
            ],
            failed_for_good=failed_for_good(db),
            why=[asdict(group) for group in diagnosis.groups],
            invariants=invariants,
            violations=violations,
            expectations=expectations,
            notices=[
                *([what_if_notice(what_if)] if what_if else []),
                *run_db.notices,
                *_nesting_warnings(run_db),
                *diagnosis.notes,
                *([_FAILED_FAST] if failed_fast else []),
            ],
            exit_status=status,
        )


def _nesting_warnings(run_db: RunDatabase) -> list[str]:
    scenarios = (run_db.scenario, *(change.scenario for change in run_db.changes))
    warnings = list(filter(None, dict.fromkeys(map(nesting_warning, scenarios))))
    awaited = "SELECT 1 FROM transfer WHERE job IS NOT NULL LIMIT 1"
    return warnings if warnings and run_db.db.execute(awaited).fetchone() else []


def _cooloffs(population: Population, run_db: RunDatabase) -> dict[str, Any]:
    """A wait that a plugin's backoff set has no configured length."""
    configured, changes = [], run_db.changes
    for each in population.cooloffs:
        earlier = (change.scenario for change in reversed(changes) if change.event < each.began)
        retry = next(earlier, run_db.scenario).retry
        policy = getattr(retry, population.machine.entity).for_error(each.error, each.exit_code)
        if policy.computable:
            configured.append(policy.nominal_wait(each.attempt) / SECOND)
    configured.sort()
    return {
        "count": len(population.cooloffs),
        "waited": {how: statistic(how, population.cooloff) for how in SPREAD},
        "configured": {how: statistic(how, configured) for how in SPREAD},
    }


def digest(db: sqlite3.Connection) -> str:
    """A hash of the history that depends neither on row ids nor on the order within an instant.

    It is the sum, over all transitions, of the hash of the move times the hash of its subject's
    name. A sum does not depend on which rows moved together, so a batch costs one hash.
    """
    cursor = db.cursor()
    cursor.row_factory = None
    size = history.length(db)
    names = {e: _name_hashes(cursor, MACHINES[e], size) for e in MACHINES if e not in _NAMED_AFTER}
    names |= {entity: names[other] for entity, other in _NAMED_AFTER.items()}
    by_state = {code: names[state.machine.entity] for code, state in STATES.items()}
    total = 0
    for subjects, *move in cursor.execute(_MOVES):
        hashes = by_state.get(move[0], ())
        known = len(hashes)  # a damaged database may have a history of rows that it lacks
        theirs = sum([hashes[id_] for id_ in from_json(subjects) if 0 <= id_ < known])
        total += _hash(ascii(move), 16) * theirs
    return f"{total % _PRIME:032x}"


def _name_hashes(cursor: sqlite3.Cursor, machine: StateMachine, most: int) -> "array[int]":
    """By id, the hash of each row's name."""
    rows = f"FROM ({history.named(machine)}) WHERE id BETWEEN 0 AND {most}"
    ((highest,),) = cursor.execute(f"SELECT coalesce(max(id), 0) {rows}")
    hashes = array("Q", bytes(8 * (highest + 1)))
    for id_, name in cursor.execute(f"SELECT id, public_id {rows}"):
        hashes[id_] = _hash(name, 8)
    return hashes


def _hash(text: str, size: int) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=size).digest())
