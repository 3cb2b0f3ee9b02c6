"""A sweep as JSON and as CSV. Times are in seconds, and shares run from 0 to 1."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from gridfleet.sweep.aggregate import Sweep


def document(sweep: Sweep, path: Path) -> dict[str, object]:
    plan = sweep.plan
    return {
        "db": str(path),
        "scenario": plan.name,
        "vary": {axis.key: axis.values for axis in plan.axes},
        "by": plan.by,
        "first_seed": plan.seeds.start,
        "seeds": len(plan.seeds),
        "metrics": plan.metrics,
        "finished": sweep.finished,
        "settings": [
            {
                "setting": cell.setting,
                "verdict": cell.verdict,
                "missed": cell.missed,
                "metrics": {name: asdict(each) for name, each in cell.metrics.items()},
                "baseline": cell.baseline,
                "differences": {name: asdict(each) for name, each in cell.differences.items()},
            }
            for cell in sweep.cells
        ],
        "runs": [
            {
                "setting": cell.setting,
                **asdict(run),
                "command": plan.command(cell.setting, run.seed),
            }
            for cell in sweep.cells
            for run in cell.runs
        ],
        "exit_status": sweep.exit_status,
    }


def rows(sweep: Sweep) -> Iterator[list[object]]:
    """The header, then a row for each run."""
    plan = sweep.plan
    yield [
        *(axis.key for axis in plan.axes),
        "seed",
        *plan.metrics,
        *("verdict", "exit_status", "end", "missed", "violations", "error", "digest", "command"),
    ]
    for cell in sweep.cells:
        for run in cell.runs:
            missed = [text for text, met in run.expectations.items() if not met]
            yield [
                *cell.setting.values(),
                run.seed,
                *map(run.metrics.get, plan.metrics),
                *(cell.verdict, run.exit_status, run.end),
                *("; ".join(missed), "; ".join(run.violations), run.error, run.digest),
                plan.command(cell.setting, run.seed),
            ]
