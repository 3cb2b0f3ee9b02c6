"""`gridfleet import`."""

import shlex
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

from gridfleet.cli import options
from gridfleet.cli.output import Parts, print_json, progress_bar, section, show
from gridfleet.common.units import parse_duration
from gridfleet.importers import ImportSummary, import_files
from gridfleet.importers.reader import Options


def _date_or_duration(text: str) -> datetime | int:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        try:
            return parse_duration(text)
        except ValueError:
            raise ValueError(f"{text!r} is no date like 2005-01-19, or duration like 24w") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _length(text: str) -> int:
    if length := parse_duration(text):
        return length
    raise ValueError("must be above zero")


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="The scenario to write. By default it is named after the first file, in this folder.",
)
@click.option("--force", is_flag=True, help="Replace the scenario and the files beside it.")
@click.option(
    "--from",
    "begin",
    type=_date_or_duration,
    metavar="WHEN",
    help="Read a log from this date (UTC), or from this long after its start, such as 24w.",
)
@click.option(
    "--for",
    "length",
    type=_length,
    metavar="DURATION",
    help="Read only this length of time from a log, such as 8w.",
)
@click.option(
    "--partition",
    type=click.IntRange(0),
    metavar="N",
    help="Read only this partition of an SWF log.",
)
@click.option(
    "--slots",
    type=click.IntRange(1),
    metavar="N",
    help="The number of slots, for a job log that has only one site.",
)
@click.option(
    "--outages",
    type=click.Choice(["fit", "replay"]),
    help="Fit recurring faults to a CSV file of outages, or replay its rows. By default they "
    "are replayed if a log is given too, and otherwise fitted.",
)
@options.json_output
def import_(
    files: tuple[Path, ...], output: Path | None, force: bool, as_json: bool, **chosen: Any
) -> None:
    """Write a scenario from your own logs and configuration. Nothing in them is executed.

    FILES are FTS completion messages, condor_history dumps, logs in the Standard Workload
    Format, CSV files of outages, crabConfig.py or WMAgentConfig.py. Logs may be gzipped.
    """
    target = output or Path(f"{files[0].name.lstrip('.').partition('.')[0]}.toml")
    doing = TextColumn("{task.description}", markup=False)
    with progress_bar(doing, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()) as progress:
        bar = progress.add_task("", total=None)

        def refresh(description: str, share: float | None) -> None:
            task, percent = progress.tasks[0], round(100 * (share or 0))
            if (description, percent) != (task.description, task.completed):
                task.total = None if share is None else 100
                progress.update(bar, description=description, completed=percent, refresh=True)

        report = import_files(
            files, target, force=force, options=Options(**chosen), on_progress=refresh
        )
    if as_json:
        print_json(report._asdict())
    else:
        show(*_parts(report))


def _parts(report: ImportSummary) -> Parts:
    yield f"Wrote {', '.join(report.written)}"
    sections = {"Read": report.read, "Inferred": report.inferred, "Left out": report.left_out}
    for title, lines in sections.items():
        if lines:
            yield from section(title, *(f"- {line}" for line in lines))
    command = "soak" if report.has_work else "check"
    yield from ("", f"Next: gridfleet {command} {shlex.quote(report.written[0])}")
