"""The groups of a diagnosis, for people. They come as in `--json`."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from gridfleet.analysis.why import CauseVerdict
from gridfleet.cli.output import seconds, state_style, table

_STYLES = {
    **dict.fromkeys(
        (CauseVerdict.IMPOSSIBLE, CauseVerdict.SET_ASIDE, CauseVerdict.FAILED), "bold red"
    ),
    **dict.fromkeys(
        (CauseVerdict.ORPHANED, CauseVerdict.LOOPING, CauseVerdict.BLOCKED), "bold yellow"
    ),
    **dict.fromkeys((CauseVerdict.RESTING, CauseVerdict.WAITING), "bold cyan"),
    CauseVerdict.SUCCEEDED: "bold green",
}
_NOUNS = {
    "stream": "stream of work",
    "withdrawal": "abandoned run",
    "message": "status report",
    "outgoing": "outgoing report",
    "copy": "abandoned copy",
}
_PLURALS = {"stream": "streams of work", "copy": "abandoned copies"}


def causes(groups: Sequence[Mapping[str, Any]], most: int = 30) -> Iterator[Table | Text | str]:
    for group in groups[:most]:
        yield from ("", _group(group))
    if (rest := len(groups) - most) > 0:
        yield from ("", Text(f"({rest:,} more, none graver, are in --json)", "dim"))


def _group(group: Mapping[str, Any]) -> Table:
    cause, result = group["cause"], table("", "")
    result.columns[0].width = max(map(len, CauseVerdict))
    held = Text.assemble((_counted(group["counts"]), "bold"), f": {cause['reason']}")
    result.add_row(Text(cause["verdict"], _STYLES[cause["verdict"]]), held)
    acts = cause["daemon"] if cause["verdict"] != CauseVerdict.IMPOSSIBLE else None
    when = None if group["until"] is None else f"not before {seconds(group['until'])}"
    lines = {
        "holds up": _counted(group["holds_up"]),
        "next": ", ".join(filter(None, (acts, when))),
        "such as" if sum(group["counts"].values()) > 1 else "chain": _chain(group["chain"]),
        "remedy": cause["remedy"],
        "": " ".join(f"--set {shlex.quote(each)}" for each in cause["settings"]),
    }
    for label, text in lines.items():
        if text:
            result.add_row(Text(f"  {label}", "dim"), text)
    return result


def _counted(counts: Mapping[str, int]) -> str:
    def noun(kind: str, count: int) -> str:
        one = _NOUNS.get(kind, kind.replace("_", " "))
        return one if count == 1 else _PLURALS.get(kind, f"{one}s")

    return ", ".join(f"{count:,} {noun(kind, count)}" for kind, count in counts.items())


def _chain(steps: Sequence[Mapping[str, Any]]) -> Text:
    return Text("\n").join(
        Text.assemble(
            f"{'  ' * depth}{step['entity']} {step['id']} ",
            (step["state"], state_style(step["entity"], step["state"])),
            f", attempt {step['attempt']}" if step["attempt"] > 1 else "",
            f" since {seconds(step['since'])}",
        )
        for depth, step in enumerate(steps)
    )
