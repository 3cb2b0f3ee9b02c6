"""What `gridfleet check` prints of users' samples."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.table import Table
from rich.text import Text

from gridfleet.analysis.sample_coverage import Coverage, listed
from gridfleet.cli.output import percent, seconds, table
from gridfleet.settings.samples import Sampled

_MOST_SHOWN = 40
_UNIT_NAMES = {"1ms": "milliseconds", "1s": "seconds", "1m": "minutes", "1h": "hours", "1d": "days"}


def coverage_parts(found: Iterable[Coverage]) -> Iterator[Table | Text | str]:
    for each in found:
        kind = "link" if each.service is Sampled.FTS else "site"
        title = f"Samples: {Path(each.file).name}, {each.rows:,} rows"
        yield from ("", Text(title, "bold underline"))
        unit = _UNIT_NAMES.get(each.unit, f"units of {each.unit}")
        yield Text(f"Durations with no unit of their own are read as {unit}.")
        for rows in each.left_out:
            yield Text.assemble(("Left out ", "yellow"), f"are {rows}.")
        if each.sampled:
            yield _places(each, kind)
        if each.unsampled:
            names = listed(each.unsampled, _MOST_SHOWN)
            yield Text.assemble((f"{kind.title()}s with no samples: ", "yellow"), names)
        if each.unused:
            yield Text(f"In the file, but no work uses them: {listed(each.unused)}", "dim")
        if each.errors:
            yield from ("", _errors(each))
        hidden = max(len(each.sampled), len(each.unsampled), len(each.errors)) > _MOST_SHOWN
        if hidden:
            yield Text("--json lists them all.", "dim")


def _places(coverage: Coverage, kind: str) -> Table:
    overridden = "overridden" if any(place.overridden for place in coverage.sampled) else ""
    result = table(kind, "rows", "failed", "p50", "p95", overridden, right=range(1, 5))
    for place in coverage.sampled[:_MOST_SHOWN]:
        figures = percent(place.failure_share), seconds(place.p50), seconds(place.p95)
        result.add_row(place.name, f"{place.rows:,}", *figures, ", ".join(place.overridden))
    if (more := len(coverage.sampled) - _MOST_SHOWN) > 0:
        result.add_row(f"and {more:,} more")
    return result


def _errors(coverage: Coverage) -> Table:
    """The commonest of each verdict, so that a rare permanent error is not lost among the rest."""
    fts = coverage.service is Sampled.FTS
    last = ("then its node", "error") if fts else ("", "exit code")
    result = table("rows", "verdict", "attempts", *last, right=[0, 2])
    seen, left_out = Counter[str](), Counter[str]()
    for each in coverage.errors:
        seen[each.verdict] += 1
        if seen[each.verdict] > _MOST_SHOWN:
            left_out[each.verdict] += each.rows
            continue
        result.add_row(
            f"{each.rows:,}",
            Text(each.verdict, "red" if each.verdict == "permanent" else ""),
            "" if each.verdict == "unknown" else str(each.attempts or "unlimited"),
            {True: "is retried", False: "fails", None: ""}[each.node_retried],
            str(each.error),
        )
    for verdict, rows in left_out.items():
        result.add_row(f"{rows:,}", verdict, "", "", f"and {seen[verdict] - _MOST_SHOWN:,} more")
    return result
