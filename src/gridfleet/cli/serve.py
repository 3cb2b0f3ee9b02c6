"""`gridfleet serve`."""

import asyncio
from pathlib import Path

import click

from gridfleet.cli import options
from gridfleet.common.logs import Logging
from gridfleet.run.database import open_run
from gridfleet.run.listener import listen
from gridfleet.run.subprocesses import stop_on_signal


@click.command()
@options.db_to_read
@options.listening
@options.logging("warning")
@options.asynchronous
async def serve(db: Path, host: str, port: int, token_file: Path | None, logs: Logging) -> None:
    """Serve a run's pages and metrics, and stand in for DiracX and ReqMgr2, until Ctrl-C.

    The database may be live or stopped. Serving does not run its clock.
    """
    from gridfleet.sweep.results import is_sweep  # imported here, to keep --help quick
    from gridfleet.web import server

    if not is_sweep(db):
        with open_run(db):  # so that a bad file is refused before the server starts
            pass
    stop = asyncio.Event()
    with listen(host, port, token_file) as listener, stop_on_signal(stop.set):
        click.echo(f"serving {listener.url} for {db}; Ctrl-C stops")
        await server.serve(db.absolute(), listener, stop)
