"""What `sweep`, `tune` and `chaos` share: the worker pool's options, progress, and resuming."""

import asyncio
import shlex
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Protocol

import click
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn

from gridfleet.cli import options
from gridfleet.cli.output import progress_bar
from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.formatting import counted
from gridfleet.run.subprocesses import stop_on_signal
from gridfleet.run.workers import WorkerPool
from gridfleet.scenario.loader import Loaded
from gridfleet.sweep.aggregate import Engine
from gridfleet.sweep.plan import Setting
from gridfleet.sweep.results import StoredRuns
from gridfleet.sweep.runner import ProgressListener, fingerprint

jobs = click.option(
    "--jobs",
    type=click.IntRange(1, 10_000),
    metavar="N",
    help="How many runs to do at once. The default is one per core, or one per Dask worker.",
)
scheduler = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Run on the Dask cluster whose scheduler is at `tcp://HOST:PORT`.",
)
engine = click.option(
    "--engine",
    type=click.Choice([each.value for each in Engine]),
    callback=lambda _context, _option, name: name and Engine(name),
    help="Use this engine. By default the fast engine runs if it covers the scenario and the "
    "metrics.",
)
results_file = options.combined(
    click.option(
        "--db",
        type=options.PATH,
        metavar="FILE",
        help="The file of results. Runs that it already holds are not repeated. The default is a "
        "new file under runs/.",
    ),
    click.option(
        "--resume",
        is_flag=True,
        help="Continue from --db, which supplies the options that you leave out.",
    ),
    click.option("--force", is_flag=True, help="Discard the runs that --db holds."),
)


class Plan(Protocol):
    """Of a sweep or a tuning."""

    @property
    def directory(self) -> str | None: ...

    @property
    def plugins(self) -> Sequence[str]: ...


class Resumable(Protocol):
    """A sweep or a tuning."""

    @property
    def path(self) -> Path: ...

    @property
    def pool(self) -> WorkerPool: ...

    async def run(self, listener: ProgressListener) -> None: ...


async def run_resumably(
    command: str, work: Resumable, plugins: Sequence[str], **given: object
) -> None:
    """With a progress bar. If it stops early, say which command, with these options, carries on."""
    words = ["gridfleet", command, "--resume", "--db", str(work.path)]
    for option, value in (*(("plugin", path) for path in plugins), *given.items()):
        if value:
            words += [f"--{option}", str(value)]
    advice = f"What has run is kept. To carry on:\n  {shlex.join(words)}"
    try:
        with progress(command, work.pool) as update:
            ended = await unless_stopped(work.run(_OnStderr(update, work.path)))
    except RunFailed as error:
        raise RunFailed(f"{error}. {advice}") from None
    if not ended:
        click.echo(f"Stopped. {advice}", err=True)


class _OnStderr(ProgressListener):
    def __init__(self, update: Callable[[int, int, str], None], db: Path) -> None:
        self._update, self._db = update, db

    def stage(self, what: str) -> None:
        # While the progress bar is shown, it stands in for stderr, and prints this above itself.
        print(what, file=sys.stderr, flush=True)

    def progress(self, done: int, total: int) -> None:
        self._update(done, total, str(self._db))


def require_plugins(db: Path, stored: Sequence[str], given: Sequence[object]) -> None:
    if stored and not given:
        needs = " ".join(f"--plugin {shlex.quote(path)}" for path in stored)
        raise BadInput(f"{db}: only the command line can name code to run; add {needs}")


def change_since(
    results: StoredRuns, plan: Plan, load: Callable[[], Iterable[tuple[Setting, Loaded]]]
) -> str | None:
    """What has changed since the stored runs. They are shown without their files or plugins too."""
    if plan.directory and not plan.plugins:
        with suppress(BadInput, OSError), chdir(plan.directory):
            return results.change([(setting, fingerprint(loaded)) for setting, loaded in load()])
    click.echo("These are stored results, and their scenario was not read again.", err=True)
    return None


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
