"""The results of a sweep or a tuning."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gridfleet.analysis.verdict import Tone
from gridfleet.api import frames
from gridfleet.api.arguments import naming_arguments, without_flags
from gridfleet.api.fleet import refuse_database
from gridfleet.scenario.tables import read_change, read_value
from gridfleet.sweep import aggregate
from gridfleet.sweep import results as sweep_results
from gridfleet.sweep.aggregate import Sweep
from gridfleet.sweep.answer import answer
from gridfleet.sweep.intervals import Estimate
from gridfleet.sweep.plan import Setting
from gridfleet.tune import results as tune_results
from gridfleet.tune import wording
from gridfleet.tune.answer import Answer, Trial, as_json

if TYPE_CHECKING:
    from pandas import DataFrame

_Row = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Results:
    """Of a sweep or a tuning. Times are in seconds, and shares run from 0 to 1."""

    db: Path
    headline: str
    remarks: list[str]
    """What a reader must know before acting on the figures."""
    best: dict[str, object] | None
    """The `overrides` that give the recommended setting, or None if there is none."""
    exit_status: int
    _document: dict[str, object]
    _tables: dict[str, list[_Row]]

    def __repr__(self) -> str:
        return "\n".join([f"{self.headline}.", *self.remarks, f"The results are in {self.db}."])

    def as_dict(self) -> dict[str, object]:
        """What the command prints as JSON."""
        document: dict[str, object] = json.loads(json.dumps(self._document))
        return document

    def frame(self, table: str = "settings") -> "DataFrame":
        """`settings`, `differences`, and a sweep's `runs` or a tuning's `trials`."""
        frames.require_known(table, self._tables)
        rows = self._tables[table]
        columns = list(dict.fromkeys(name for row in rows for name in row))
        return frames.data_frame(columns, ([row.get(name) for name in columns] for row in rows), {})


def open_results(db: str | Path) -> Results:
    """Read a sweep or a tuning, as far as it has come."""
    with naming_arguments():
        if not sweep_results.is_sweep(path := Path(db)):
            refuse_database(path)
        if tune_results.is_tuning(path):
            return _of_tuning(tune_results.read(path), path)
        return _of_sweep(sweep_results.read(path), path)


def _of_sweep(sweep: Sweep, path: Path) -> Results:
    found, cells = answer(sweep), sweep.cells
    header, *runs = aggregate.as_csv_rows(sweep)
    tables = {
        "settings": [
            _values(cell.setting) | {"verdict": cell.verdict.value} | _intervals(cell.metrics)
            for cell in cells
        ],
        "differences": [
            _values(cell.setting) | _intervals(cell.differences) for cell in cells if cell.baseline
        ],
        "runs": [dict(zip(map(str, header), run, strict=True)) for run in runs],
    }
    for row in tables["runs"]:
        row |= _values({axis.key: row[axis.key] for axis in sweep.plan.axes})
    advised = found.best if found.tone is not Tone.BAD else None
    return Results(
        path,
        found.headline,
        list(map(without_flags, [*found.findings, *found.warnings, *found.remarks])),
        _overrides(sweep.plan.changes, advised) if advised else None,
        sweep.exit_status,
        aggregate.as_json(sweep, path) | {"answer": found.as_json()},
        tables,
    )


def _of_tuning(tuning: Answer, path: Path) -> Results:
    """Only the trials are figures of the search. The others are from the unseen seeds."""
    remarks, last = wording.remarks(tuning), tuning.confirmation
    tables = {"settings": [], "differences": [], "trials": list(map(_trial, tuning.trials))}
    best = None
    if last:
        own = {key: value for key, value in tuning.plan.present.items() if value is not None}
        tables["settings"].append({"policy": "present"} | _values(own) | _trial(last.present))
        if advised := tuning.recommended:
            best = _overrides(tuning.plan.arguments.changes, advised.setting)
        for each in last.front:
            policy = {"policy": wording.best_or_nearest(tuning) if each is last.best else "front"}
            tables["settings"].append(policy | _trial(each))
            steps = {_score(name, each): step for name, step in each.differences.items()}
            tables["differences"].append(policy | _values(each.setting) | _intervals(steps))
    return Results(
        path,
        wording.headline(tuning),
        list(map(without_flags, remarks)),
        best,
        tuning.exit_status,
        as_json(tuning, path, remarks),
        tables,
    )


def _trial(trial: Trial) -> _Row:
    scores = {_score(name, trial): found for name, found in trial.with_losses.items()}
    row = _values(trial.setting) | {"verdict": trial.outcome.value}
    return row | _intervals(trial.metrics) | _intervals(scores)


def _score(metric: str, trial: Trial) -> str:
    """The name of what a tuning judges a metric by."""
    return f"{metric} with losses" if metric in trial.with_losses else metric


def _values(setting: Setting) -> _Row:
    return {key: read_value(text) for key, text in setting.items()}


def _intervals(estimates: Mapping[str, Estimate]) -> _Row:
    return {
        f"{name}{end}": math.nan if value is None else value
        for name, found in estimates.items()
        for end, value in (("", found.mean), (" low", found.low), (" high", found.high))
    }


def _overrides(changes: Iterable[str], setting: Setting) -> dict[str, object]:
    """A setting was measured on top of the changes, and may be a bad one without them."""
    varied = _values(setting)
    return {key: value for key, value in map(read_change, changes) if key not in varied} | varied
