"""`gridfleet why`."""

from dataclasses import asdict
from pathlib import Path

import click
from rich.text import Text

from gridfleet.analysis.why import Diagnosis, Explanation, diagnose, explain
from gridfleet.cli import options
from gridfleet.cli.causes import causes
from gridfleet.cli.output import print_json, seconds, show
from gridfleet.run.database import open_run


@click.command()
@click.argument("entity", required=False)
@click.argument("id_", metavar="[ID]", required=False)
@options.db_to_read
@options.json_output
def why(entity: str | None, id_: str | None, db: Path, as_json: bool) -> None:
    """Say why work has not finished, and what would free it.

    With no argument, groups all unfinished work by root cause. With an ENTITY and its ID, such as
    `request mc-a` or `job 17`, follows that one down its chain. The database may be live.
    """
    if entity is not None and id_ is None:
        raise click.UsageError("give an entity and its id, such as `why request mc-a`, or neither")
    answer: Diagnosis | Explanation
    with open_run(db) as run_db:
        stopped = "" if run_db.clock_state.owned else ", and stopped"
        if entity is None or id_ is None:
            answer = diagnose(run_db)
            verdict = "Finished" if answer.finished else f"Unfinished{stopped}"
            heading = f"{verdict} at {seconds(answer.simulated_seconds)}"
            if answer.finished:
                heading += ": some work rests" if answer.groups else ": nothing is waiting"
        else:
            answer = explain(run_db, entity, id_)
            it = answer.subject
            heading = (
                f"{it.entity} {it.id} is {it.state} since {seconds(it.since)}, on attempt "
                f"{it.attempt}. The time is {seconds(answer.simulated_seconds)}"
            )
    document = asdict(answer)
    if as_json:
        print_json(document)
    else:
        notes = (Text.assemble(("\nNote: ", "yellow"), note) for note in answer.notes)
        show(Text(f"{heading}.", "bold"), *causes(document["groups"]), *notes)
