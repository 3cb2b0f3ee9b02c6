"""`gridfleet job`: what an operator does through CRS's `crs_job`."""

from pathlib import Path

import click

from gridfleet.analysis import history, listings
from gridfleet.analysis.listings import Document
from gridfleet.cli import options, work
from gridfleet.cli.output import print_json
from gridfleet.common.states import JOB
from gridfleet.run.database import open_run
from gridfleet.run.submit import Changes, act, create_jobs
from gridfleet.settings.actions import Command

_COMMANDS = {
    Command.SUBMIT: "Queue a CREATED job.",
    Command.KILL: "Kill a job that has not ended.",
    Command.RESET: "Return a HELD, ERROR or KILLED job to CREATED, to be submitted again.",
}


@click.group()
def job() -> None:
    """Create, drive and show CRS jobs, on a live fleet or a stopped database.

    ID is a job's name or its number.
    """


def _print_state(line: Document) -> None:
    click.echo(f"job {line['id']} (number {line['number']}) is {line['state']}")


def _add_create_command(verb: str, about: str, *, submit: bool) -> None:
    @job.command(verb, help=about)
    @work.from_file
    @options.asynchronous
    async def create(
        file: Path, name: str | None, changes: Changes, db: Path, as_json: bool
    ) -> None:
        with open_run(db, write=True) as run_db:
            numbers, notices = await create_jobs(run_db, file, name, changes, submit=submit)
            made = listings.jobs_numbered(run_db.db, numbers)
        if as_json:
            print_json({"jobs": made, "notices": notices})
            return
        work.print_notices(notices)
        for line in made:
            _print_state(line)


def _add_command(command: Command, about: str) -> None:
    @job.command(command.value, help=about)
    @click.argument("id_", metavar="ID")
    @options.db_to_change
    @options.json_output
    @options.asynchronous
    async def change(id_: str, db: Path, as_json: bool) -> None:
        with open_run(db, write=True) as run_db:
            name = await act(run_db, {"job": id_, "command": command})
            line = listings.job_line(history.find(run_db.db, JOB, name))
        (print_json if as_json else _print_state)(line)


_add_create_command(
    "create", "Make a job from a description file. It stays in CREATED.", submit=False
)
_add_create_command("insert", "Make a job from a description file, and submit it.", submit=True)
for _command, _about in _COMMANDS.items():
    _add_command(_command, _about)


@job.command("list")
@click.option("--state", "-s", multiple=True, help="List only the jobs in this state.")
@click.option(
    "--all", "removed", is_flag=True, help="Include the jobs that `auto_remove` has removed."
)
@options.db_to_read
@options.json_output
def list_(state: tuple[str, ...], removed: bool, db: Path, as_json: bool) -> None:
    """List the current jobs, by number."""
    with open_run(db) as run_db, run_db.read_transaction():
        rows = listings.list_jobs(run_db.db, work.parse_states(JOB, state), removed)
    if as_json:
        print_json(rows)
    else:
        work.print_rows(rows, "number", "id", "state", "since", "queue", "site", "reason")


@job.command()
@click.argument("id_", metavar="ID")
@options.db_to_read
@options.json_output
def show(id_: str, db: Path, as_json: bool) -> None:
    """Show a job with its files, recorded commands, DIRAC log and transitions."""
    with open_run(db) as run_db, run_db.read_transaction():
        found = listings.show_job(run_db.db, id_)
    if as_json:
        print_json(found)
        return
    run = ("attempt", "queue", "priority", "site", "exit_code", "removed")
    work.print_fields(found, "id", "number", "state", "since", "reason", "error", *run)
    work.print_section("Inputs", found["inputs"], "id", "state", "tape", "path", "reason")
    work.print_section("Outputs", found["outputs"], "id", "state", "reason")
    commands = [{"key": key, "text": text} for key, text in found["commands"].items()]
    work.print_section("Commands (recorded, never run)", commands, "key", "text")
    statuses = ("status", "minor_status", "application_status")
    work.print_section("DIRAC log", found["log"], "time", "attempt", *statuses, "source", "ignored")
    work.print_transitions(found)
