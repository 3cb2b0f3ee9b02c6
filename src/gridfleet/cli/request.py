"""`gridfleet request`: what an operator does through ReqMgr2."""

from pathlib import Path

import click

from gridfleet.analysis import history, listings
from gridfleet.cli import options, work
from gridfleet.cli.output import print_json
from gridfleet.common.states import REQUEST, Request
from gridfleet.run.database import open_run
from gridfleet.run.submit import Changes, act, submit_requests

_STATUS_COMMANDS = {
    "approve": (Request.ASSIGNMENT_APPROVED, "Approve a new request for assignment."),
    "release": (Request.STAGED, "Let a staging request go on without the rest of its input."),
    "abort": (Request.ABORTED, "Abort a request: its jobs are killed, and only cleanup runs."),
    "force-complete": (Request.FORCE_COMPLETE, "End a running request with what it has made."),
    "reject": (Request.REJECTED, "Reject a request that is not running."),
    "close-out": (Request.CLOSED_OUT, "Accept the output of a completed request."),
    "announce": (Request.ANNOUNCED, "Announce a closed-out request."),
}


@click.group()
def request() -> None:
    """Submit, drive and show requests, on a live fleet or a stopped database."""


@request.command()
@work.from_file
@options.asynchronous
async def submit(file: Path, name: str | None, changes: Changes, db: Path, as_json: bool) -> None:
    """Submit the requests in a ReqMgr2 JSON file, all of them or none. They start as new.

    If the file has several requests, --name picks one.
    """
    with open_run(db, write=True) as run_db:
        ids, notices = await submit_requests(run_db, file, name, changes)
        made = [listings.request_line(history.find(run_db.db, REQUEST, id_)) for id_ in ids]
    if as_json:
        print_json({"requests": made, "notices": notices})
        return
    work.print_notices(notices)
    for line in made:
        click.echo(f"request {line['id']} is {line['status']}")


async def _change(db: Path, as_json: bool, **keys: object) -> None:
    with open_run(db, write=True) as run_db:
        name = await act(run_db, keys)
        line = listings.request_line(history.find(run_db.db, REQUEST, name))
    if as_json:
        print_json(line)
    else:
        click.echo(f"request {name} is {line['status']}, with priority {line['priority']}")


def _add_status_command(verb: str, status: Request, about: str) -> None:
    @request.command(verb, help=about)
    @click.argument("name")
    @options.db_to_change
    @options.json_output
    @options.asynchronous
    async def move(name: str, db: Path, as_json: bool) -> None:
        await _change(db, as_json, request=name, status=status.label)


for _verb, (_status, _about) in _STATUS_COMMANDS.items():
    _add_status_command(_verb, _status, _about)


@request.command()
@click.argument("name")
@click.option("--team", help="The team whose agent is to pull it.")
@work.site_lists
@click.option("--priority", type=int, metavar="N", help="The priority, from 0 to 999999.")
@options.db_to_change
@options.json_output
@options.asynchronous
async def assign(
    name: str,
    team: str | None,
    site_whitelist: str | None,
    site_blacklist: str | None,
    priority: int | None,
    db: Path,
    as_json: bool,
) -> None:
    """Assign an approved request, or reassign a failed one. Options left out keep their values."""
    await _change(
        db,
        as_json,
        request=name,
        status=Request.ASSIGNED.label,
        team=team,
        priority=priority,
        site_whitelist=site_whitelist,
        site_blacklist=site_blacklist,
    )


@request.command()
@click.argument("name")
@click.argument("value", type=int)
@options.db_to_change
@options.json_output
@options.asynchronous
async def priority(name: str, value: int, db: Path, as_json: bool) -> None:
    """Give an unfinished request a priority from 0 to 999999. Higher goes first."""
    await _change(db, as_json, request=name, priority=value)


@request.command("list")
@click.option(
    "--status", "--state", "-s", multiple=True, help="List only the requests in this status."
)
@options.db_to_read
@options.json_output
def list_(status: tuple[str, ...], db: Path, as_json: bool) -> None:
    """List requests, oldest first."""
    with open_run(db) as run_db, run_db.read_transaction():
        rows = listings.list_requests(run_db.db, work.parse_states(REQUEST, status))
    if as_json:
        print_json(rows)
    else:
        work.print_rows(rows, "id", "status", "since", "priority", "team")


@request.command()
@click.argument("name")
@options.db_to_read
@options.json_output
def show(name: str, db: Path, as_json: bool) -> None:
    """Show a request with its tasks, elements, Rucio rules and transitions."""
    with open_run(db) as run_db, run_db.read_transaction():
        found = listings.show_request(run_db.db, name)
    if as_json:
        print_json(found)
        return
    assignment = ("priority", "team", "site_whitelist", "site_blacklist", "dataset", "resubmits")
    work.print_fields(found, "id", "status", "since", "reason", "error", *assignment)
    work.print_section("Tasks", found["tasks"], "name", "nodes", "states")
    work.print_section("Elements", found["elements"], "id", "state", "jobs", "site", "reason")
    work.print_section("Rucio rules", found["rules"], "name", "sites", "created", "released")
    work.print_transitions(found)
