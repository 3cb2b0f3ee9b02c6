"""`gridfleet serve`."""

import asyncio
from pathlib import Path

import click

from gridfleet.cli import options
from gridfleet.common.logs import Logging
from gridfleet.run.database import open_run
from gridfleet.run.listener import TOKEN, listen
from gridfleet.run.subprocesses import stop_on_signal


def listening(function: options.F) -> options.F:
    """Adds the options that say where the web server listens."""
    for decorator in (
        click.option(
            "--token-file",
            type=click.Path(path_type=Path),
            metavar="FILE",
            help=f"Holds the token that callers must give; else {TOKEN}.",
        ),
        click.option(
            "--host",
            default="127.0.0.1",
            metavar="ADDRESS",
            help="The web server's; else 127.0.0.1. Beyond loopback it needs a token.",
        ),
        click.option(
            "--port",
            type=click.IntRange(0, 65535),
            default=0,
            metavar="N",
            help="The web server's; else a free one.",
        ),
    ):
        function = decorator(function)
    return function


@click.command()
@options.db_to_read
@listening
@options.logging("warning")
@options.asynchronous
async def serve(db: Path, host: str, port: int, token_file: Path | None, logs: Logging) -> None:
    """Serve a run's pages and metrics, and stand in for DiracX and ReqMgr2, until Ctrl-C.

    The database may be live or stopped. Serving does not run its clock.
    """
    from gridfleet.sweep.results import is_sweep  # not above, as `up` shares this module's options
    from gridfleet.web import server

    if not is_sweep(db):
        with open_run(db):
            pass
    stop = asyncio.Event()
    with listen(host, port, token_file) as listener, stop_on_signal(stop.set):
        click.echo(f"serving {listener.url} for {db}; Ctrl-C stops")
        await server.serve(db.absolute(), listener, stop)
