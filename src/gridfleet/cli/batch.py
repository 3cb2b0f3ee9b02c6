"""What `sweep` and `chaos` share: the options of the worker pool, the progress bar, and Ctrl-C."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress

import click
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn

from gridfleet.cli.output import progress_bar
from gridfleet.common.formatting import counted
from gridfleet.run.subprocesses import stop_on_signal
from gridfleet.run.workers import WorkerPool
from gridfleet.sweep.aggregate import Engine

jobs = click.option(
    "--jobs",
    type=click.IntRange(1, 10_000),
    metavar="N",
    help="Runs at once; else one per core, or per Dask worker.",
)
scheduler = click.option(
    "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, as tcp://HOST:PORT."
)
engine = click.option(
    "--engine",
    type=click.Choice([each.value for each in Engine]),
    callback=lambda _context, _option, name: name and Engine(name),
    help="Force one; else the fast one where it covers the question.",
)


async def unless_stopped(work: Coroutine[None, None, None]) -> bool:
    """Runs the work until it ends (True), or a signal stops it (False)."""
    task = asyncio.create_task(work)

    def stop() -> None:
        task.cancel()

    with stop_on_signal(stop), suppress(asyncio.CancelledError):
        await task
    return not task.cancelled()


@contextmanager
def progress(title: str, pool: WorkerPool) -> Iterator[Callable[[int, int, str], None]]:
    """Yields a function that takes the runs done, their total, and a remark."""
    warned = False
    columns = (
        *(TextColumn(title), BarColumn(), MofNCompleteColumn()),
        *(TimeRemainingColumn(), TextColumn("{task.description}")),
    )
    with progress_bar(*columns) as bar:

        def update(done: int, total: int, remark: str) -> None:
            nonlocal warned
            if not pool.size and not warned:
                bar.console.print("The cluster has no workers; waiting for one.")
            warned = not pool.size
            about = f"{counted(pool.size or 0, 'worker')}  {remark}"
            task = bar.task_ids[0] if bar.task_ids else bar.add_task("", completed=done)
            bar.update(task, completed=done, total=total, description=about, refresh=True)

        yield update
