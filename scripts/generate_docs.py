"""Writes the pages of docs/reference/ that come from the code."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from gridfleet.cli.main import main
from gridfleet.common.distributions import Distribution, DistributionOrNever
from gridfleet.common.retry import RetryPolicy
from gridfleet.common.settings import Settings, Unit
from gridfleet.common.states import MACHINES, State, StateMachine
from gridfleet.scenario.schema import Scenario
from gridfleet.scenario.tables import join, shapes
from gridfleet.settings.shared import RetrySettings

DOCS = Path(__file__).resolve().parent.parent / "docs" / "reference"

_BANNER = "<!-- Written by scripts/generate_docs.py. Change the code, and run that. -->"
_OVERFLOW_BOUND = 10**15
"""An upper bound of this size only keeps arithmetic safe, and is not worth a reader's time."""
_LARGE_LIMIT = 10**6
"""The same, for an option of a command."""

_REFERENCE = """\
# Scenario reference

Every key of a scenario, with its type and default. A dash means that the key may be left out, and
has no value then. [Scenarios](../guides/scenarios.md) explains `extends`, `--set` and how each type
is written. [The model](../internals/model.md#defaults) says which defaults are assumptions."""

_COMMANDS = """\
# Commands

This page has the text of each command's `--help`. Durations are written as in
[scenarios](../guides/scenarios.md#units). A command's exit status does not change if the reader of
its output stops early, as `head` does."""

_STATES = """\
# States

Each entity's legal transitions; the fleet makes no others. A run has finished when nothing more
arrives and every entity is in a settled state. Success is the state that `latency` runs to. Work
begins in the first state shown, unless its scenario gives it a
[starting state](../guides/scenarios.md#starting-states)."""

_ABOUT = {
    "request": "A ReqMgr2 request. `failed` needs an operator to reassign or reject it.",
    "element": "A part of a request, which an agent pulls from the global work queue.",
    "node": "A DAG node: one piece of work, of which each attempt is a job.",
    "job": "A CRS job. `HELD` needs an operator; a reset leads back to `CREATED`.",
    "input_file": "It follows its job, so none of its states keeps a run from finishing.",
    "output_file": "It follows its job, so none of its states keeps a run from finishing.",
    "report": "A job's DIRAC status. Besides these moves, a report may repeat the status, and a "
    "new job run forces `Received`.",
    "transfer": "One output file on its way through ASO and FTS.",
    "publication": "A transferred file on its way into DBS.",
}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])


def _as_toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{json.dumps(key)} = {_as_toml(each)}" for key, each in value.items())
        return f"{{ {', '.join(pairs)} }}" if value else "{}"
    return json.dumps(value)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "-" if field.default is None else f"`{_as_toml(field.default)}`"


def _bounds(metadata: Iterable[Any]) -> str:
    limits = [limit for each in metadata for limit in getattr(each, "metadata", [each])]
    above = [f", above {limit.gt}" for limit in limits if hasattr(limit, "gt")]
    most = min((limit.le for limit in limits if hasattr(limit, "le")), default=_OVERFLOW_BOUND)
    return "".join(above[:1]) + (f", at most {most:,.0f}" if most < _OVERFLOW_BOUND else "")


def _type(annotation: Any, metadata: Sequence[Any] = ()) -> str:
    if units := [each for each in metadata if isinstance(each, Unit)]:
        return units[-1].name + _bounds(metadata)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(arguments[0], [*arguments[1:], *metadata])
    if origin in (Union, UnionType):
        return " or ".join(_type(each, metadata) for each in arguments if each is not NoneType)
    if origin is tuple:
        return f"list of {_type(arguments[0])}"
    if annotation is bool:
        return "boolean"
    if annotation is str:
        return "text"
    if annotation is DistributionOrNever:
        return '[distribution](#distributions) or "never"'
    if annotation is Distribution:
        return "[distribution](#distributions)"
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return ", ".join(f"`{choice.value}`" for choice in annotation)
    raise TypeError(f"the reference has no name for {annotation}; annotate it with a Unit")


def _row(key: str, field: FieldInfo) -> list[str]:
    kind = _type(field.annotation, field.metadata)
    return [f"`{key}`", kind, _default(field), field.description or ""]


def _fields(model: type[Settings]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in model.model_fields.items()}


def _inner_tables(model: type[Settings]) -> dict[str, tuple[type[Settings], bool]]:
    return {
        key: (table, many)
        for key, (table, many) in shapes(model).items()
        if table and not issubclass(table, Distribution)
    }


def _heading(path: str, many: bool) -> str:
    name = f"`[[{path}]]`" if many else f"`[{path}]`"
    return f"{'###' if '.' in path else '##'} {name}"


def _about(model: type[Settings], field: FieldInfo) -> str:
    own = inspect.cleandoc(model.__dict__.get("__doc__") or "")
    shorthand = f" Default: {_default(field)}." if isinstance(field.default, int) else ""
    return (field.description or own) + shorthand


def _sections(model: type[Settings], path: str) -> Iterator[str]:
    """A table's own keys, and then the tables inside it."""
    if model is RetrySettings:
        yield from _retry_sections(path)
        return
    fields, inner = _fields(model), _inner_tables(model)
    if rows := [_row(key, field) for key, field in fields.items() if key not in inner]:
        yield _table(("Key", "Type", "Default", "Meaning"), rows)
    for key, (table, many) in inner.items():
        yield _heading(join(path, key), many)
        yield _about(table, fields[key])
        yield from _sections(table, join(path, key))


def _retry_sections(path: str) -> Iterator[str]:
    """The policies share their keys, and each has defaults of its own."""
    policies, inner = _fields(RetrySettings), _inner_tables(RetryPolicy)
    yield "\n".join(f"- `[{path}.{name}]`: {each.description}" for name, each in policies.items())
    rows = []
    for key, field in _fields(RetryPolicy).items():
        if key not in inner:
            name, kind, _, meaning = _row(key, field)
            defaults = (each.default.get(key, field.default) for each in policies.values())
            rows.append([name, kind, *(f"`{_as_toml(each)}`" for each in defaults), meaning])
    yield _table(("Key", "Type", *(f"`{name}`" for name in policies), "Meaning"), rows)
    for key, (table, many) in inner.items():
        yield _heading(f"{path}.POLICY.{key}", many)
        yield _about(table, RetryPolicy.model_fields[key])
        yield from _sections(table, f"{path}.POLICY.{key}")


def _distributions() -> str:
    rows = [
        _row(f"{kind}.{key}", field)
        for kind, (table, _) in _inner_tables(Distribution).items()
        for key, field in _fields(table).items()
    ]
    rows += [_row(key, field) for key, field in _fields(Distribution).items() if field.description]
    return _table(("Key", "Type", "Default", "Meaning"), rows)


def _contents() -> str:
    keys = [*_inner_tables(Scenario), "distributions"]
    return ", ".join(f"[{key}](#{key})" for key in keys) + "."


def reference() -> str:
    return _page(
        _REFERENCE,
        _contents(),
        "## Top level",
        *_sections(Scenario, ""),
        "## Distributions",
        'A duration, or a table with one kind: `{ uniform = { min = "1h", max = "3h" } }`.',
        _distributions(),
    )


def _diagram(machine: StateMachine) -> str:
    def node(state: State) -> str:
        return re.sub(r"\W", "_", state.label)  # Mermaid takes no hyphen in an id

    lines = [f'state "{s.label}" as {node(s)}' for s in machine.states if node(s) != s.label]
    lines.append(f"[*] --> {node(next(iter(machine.states)))}")
    lines += [f"{node(s)} --> {node(t)}" for s in machine.states for t in machine.targets(s)]
    return "\n".join(["```mermaid", "stateDiagram-v2", *(f"    {line}" for line in lines), "```"])


def _machine_section(machine: StateMachine) -> Iterator[str]:
    facts = [_ABOUT[machine.entity], f"Success: `{machine.success.label}`."]
    if machine.live:
        facts.append(f"Settled: {', '.join(f'`{state.label}`' for state in machine.settled)}.")
    if machine.cooloff:
        facts.append(f"It cools off in `{machine.cooloff.label}`.")
    yield from (f"## {machine.entity}", "\n".join(facts), _diagram(machine))


def states() -> str:
    return _page(_STATES, *(part for each in MACHINES.values() for part in _machine_section(each)))


def _help(text: str | None) -> Iterator[str]:
    """Each paragraph of a help text. Those that click does not rewrap become code blocks."""
    for paragraph in inspect.cleandoc(text or "").split("\n\n"):
        if paragraph.startswith("\b\n"):
            yield f"```text{paragraph[1:]}\n```"
        else:
            yield re.sub(r"`.*?`|--[a-z-]+", lambda code: f"`{code[0].strip('`')}`", paragraph)


def _option(option: click.Option) -> tuple[str, str]:
    name, kind, notes = ", ".join(option.opts), option.type, [*_help(option.help)]
    if isinstance(kind, click.Choice):
        name += f" {'|'.join(kind.choices)}"
    elif not option.is_flag:
        name += f" {option.metavar or kind.name.upper()}"
    if isinstance(kind, click.IntRange) and kind.max and kind.max < _LARGE_LIMIT:
        notes.append(f"The range is {kind.min} to {kind.max:,}.")
    if option.multiple:
        notes.append("It may be repeated.")
    if option.required and not option.envvar:
        notes.append("It is required.")
    return f"`{name}`", " ".join(notes)


def _command_sections(command: click.Command, words: Sequence[str]) -> Iterator[str]:
    context = click.Context(command)
    usage = " ".join(["gridfleet", *words, *command.collect_usage_pieces(context)])
    if words:
        yield f"{'#' * (len(words) + 1)} {' '.join(words)}"
    yield f"`{usage}`"
    yield from _help(command.help)
    if rows := [_option(each) for each in command.params if isinstance(each, click.Option)]:
        yield _table(("Option", "Meaning"), rows)
    yield from _help(command.epilog)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            inner = command.get_command(context, name)
            assert inner
            yield from _command_sections(inner, [*words, name])


def commands() -> str:
    contents = ", ".join(f"[{name}](#{name})" for name in main.list_commands(click.Context(main)))
    return _page(_COMMANDS, f"{contents}.", *_command_sections(main, []))


def _page(*parts: str) -> str:
    return "\n\n".join(filter(None, (_BANNER, *parts))) + "\n"


PAGES = {"commands.md": commands, "scenario-keys.md": reference, "states.md": states}

if __name__ == "__main__":
    for name, write in PAGES.items():
        (DOCS / name).write_text(write(), encoding="utf-8")
