"""`gridfleet why`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from rich.table import Table
from rich.text import Text

from gridfleet.analysis.why import CauseVerdict, Diagnosis, Explanation, diagnose, explain, wording
from gridfleet.cli import options
from gridfleet.cli.output import (
    STYLES,
    Parts,
    notes,
    print_json,
    show,
    state_style,
    table,
)
from gridfleet.common.formatting import moment, seconds
from gridfleet.run.database import open_run


@click.command()
@click.argument("entity", required=False)
@click.argument("id_", metavar="[ID]", required=False)
@options.db_to_read
@options.json_output
def why(entity: str | None, id_: str | None, db: Path, as_json: bool) -> None:
    """Say why work has not finished, and what would free it.

    With no argument, it groups all unfinished work by root cause. With an ENTITY and its ID, such
    as `request mc-a` or `job 17`, it shows what that one waits for. The database may be live.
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
                heading += (
                    ": some work needs an operator" if answer.groups else ": nothing is waiting"
                )
        else:
            answer = explain(run_db, entity, id_)
            subject = answer.subject
            heading = (
                f"{subject.entity} {subject.id} is {subject.state} since {moment(subject.since)}, "
                f"on attempt {subject.attempt}. The time is {seconds(answer.simulated_seconds)}"
            )
    document = asdict(answer)
    if as_json:
        print_json(document)
    else:
        show(Text(f"{heading}.", "bold"), *cause_parts(document["groups"]), *notes(answer.notes))


def cause_parts(groups: Sequence[Mapping[str, Any]], most: int = 30) -> Parts:
    """Takes the groups of a diagnosis in the form that `--json` prints."""
    for group in groups[:most]:
        yield from ("", _group(group))
    if (rest := len(groups) - most) > 0:
        yield from ("", Text(f"({rest:,} more, none more serious, are in --json)", "dim"))


def _group(group: Mapping[str, Any]) -> Table:
    cause, result = group["cause"], table("", "")
    result.columns[0].width = max(map(len, CauseVerdict))
    headline = Text.assemble((_counts(group["counts"]), "bold"), f": {cause['reason']}")
    result.add_row(Text(cause["verdict"], STYLES[wording.TONES[cause["verdict"]]]), headline)
    lines = {
        "holds up": _counts(group["holds_up"]),
        "next": wording.next_to_act(group),
        "such as" if sum(group["counts"].values()) > 1 else "chain": _chain(group["chain"]),
        "remedy": cause["remedy"],
        "": wording.options(cause),
    }
    for label, text in lines.items():
        if text:
            result.add_row(Text(f"  {label}", "dim"), text)
    return result


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(wording.rows(kind, count) for kind, count in counts.items())


def _chain(steps: Sequence[Mapping[str, Any]]) -> Text:
    return Text("\n").join(
        Text.assemble(
            f"{'  ' * depth}{step['entity']} {step['id']} ",
            (step["state"], state_style(step["entity"], step["state"])),
            wording.attempt_and_time(step),
        )
        for depth, step in enumerate(steps)
    )
