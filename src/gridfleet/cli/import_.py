"""`gridfleet import`."""

import shlex
from pathlib import Path

import click
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

from gridfleet.cli import options
from gridfleet.cli.output import Parts, print_json, progress_bar, section, show
from gridfleet.importers import Report, import_files


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="The scenario to write. By default it is named after the first file, in this folder.",
)
@click.option("--force", is_flag=True, help="Replace the scenario and the files beside it.")
@options.json_output
def import_(files: tuple[Path, ...], output: Path | None, force: bool, as_json: bool) -> None:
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

        report = import_files(files, target, force=force, on_progress=refresh)
    if as_json:
        print_json(report._asdict())
    else:
        show(*_parts(report))


def _parts(report: Report) -> Parts:
    yield f"Wrote {', '.join(report.written)}"
    sections = {"Read": report.read, "Inferred": report.inferred, "Left out": report.left_out}
    for title, lines in sections.items():
        if lines:
            yield from section(title, *(f"- {line}" for line in lines))
    yield from ("", f"Next: gridfleet soak {shlex.quote(report.written[0])}")
