"""What `sweep` and `chaos` share: where their runs go, their progress bar, and Ctrl-C."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress

import click
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from gridfleet.cli.output import console
from gridfleet.run.subprocesses import stop_on_signal
from gridfleet.run.workers import WorkerPool

jobs = click.option(
    "--jobs",
    type=click.IntRange(1, 10_000),
    metavar="N",
    help="Runs at once; else one per core, or per Dask worker.",
)
scheduler = click.option(
    "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, as tcp://HOST:PORT."
)


async def unless_stopped(work: Coroutine[None, None, None]) -> bool:
    """Whether it came to its end before a signal did."""
    task = asyncio.create_task(work)

    def stop() -> None:
        task.cancel()

    with stop_on_signal(stop), suppress(asyncio.CancelledError):
        await task
    return not task.cancelled()


@contextmanager
def progress(title: str, pool: WorkerPool) -> Iterator[Callable[[int, int, str], None]]:
    """Gives a function of the runs done, their total, and a remark. It starts no thread."""
    out, deserted = console(stderr=True), False
    columns = (
        *(TextColumn(title), BarColumn(), MofNCompleteColumn()),
        *(TimeRemainingColumn(), TextColumn("{task.description}")),
    )
    with Progress(
        *columns, console=out, transient=True, auto_refresh=False, disable=not out.is_terminal
    ) as bar:

        def update(done: int, total: int, remark: str) -> None:
            nonlocal deserted
            if not pool.size and not deserted:
                out.print("The cluster has no workers; waiting for one.")
            deserted = not pool.size
            about = f"{pool.size} worker{'s' * (pool.size != 1)}  {remark}"
            task = bar.task_ids[0] if bar.task_ids else bar.add_task("", completed=done)
            bar.update(task, completed=done, total=total, description=about, refresh=True)

        yield update
