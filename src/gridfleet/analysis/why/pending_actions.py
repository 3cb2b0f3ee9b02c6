"""What may yet lift a cause that would otherwise be final."""

from collections.abc import Iterator

from gridfleet.analysis.why.context import WhyContext
from gridfleet.common.states import Request
from gridfleet.common.store.transaction import IDS
from gridfleet.common.units import show_duration
from gridfleet.core.tasks import TaskKind
from gridfleet.daemons import DAEMONS
from gridfleet.settings.actions import Action

_OF_TASK = """
    SELECT x.id, r.name, iif(task.kind = '{crab}', task.name, NULL), {job},
           task.killed IS NOT NULL OR (task.kind = '{production}' AND r.state > {running})
    FROM {entity} x CROSS JOIN task ON task.id = x.task LEFT JOIN request r ON r.id = task.request
"""
_OWNERS = {
    "request": "SELECT id, name, NULL, NULL, FALSE FROM request x",
    "element": """SELECT x.id, r.name, NULL, NULL, FALSE
                  FROM element x CROSS JOIN request r ON r.id = x.request""",
    **{
        entity: _OF_TASK.format(
            entity=entity,
            job="x.name" if entity == "job" else "NULL",
            crab=TaskKind.CRAB,
            production=TaskKind.PRODUCTION,
            running=Request.RUNNING_CLOSED,
        )
        for entity in ("job", "transfer")
    },
}
"""Each row's request, CRAB task and job, and whether its work has been called off."""


class Reprieves:
    def __init__(self, context: WhyContext) -> None:
        self._context = context
        self._actions: dict[tuple[str, str | None], str] = {}
        """By what it acts on, the first action that is still to come."""
        pending = "SELECT spec FROM action WHERE due IS NOT NULL ORDER BY due DESC"
        for (spec,) in context.tuples(pending):
            action = Action.model_validate_json(spec)
            if action.status or action.command or action.set or action.edits.keys() - {"priority"}:
                for target in _targets(action):
                    self._actions[target] = (
                        f"an action at {show_duration(action.at)} may change that"
                    )
        added = [name for name in context.scenario.daemon_names if name not in DAEMONS]
        self._plugin = f"{added[0]}, which a plugin adds, may change that" if added else None

    def of(self, entity: str, rows: list[int]) -> Iterator[tuple[int, str]]:
        """The rows that have a way out, each with it in words."""
        general = self._plugin or self._actions.get(("set", entity))
        if general or entity not in _OWNERS:
            yield from ((id_, general) for id_ in rows if general)
            return
        owners = self._context.tuples(f"{_OWNERS[entity]} WHERE x.id IN {IDS}", ids=rows)
        for id_, request, task, job, called_off in owners:
            targets = (
                ("request", request),
                ("task", task),
                ("job", job),
                ("job", job and str(id_)),
            )
            if called_off:
                yield id_, "it is about to be killed"
            elif way_out := next(filter(None, map(self._actions.get, targets)), None):
                yield id_, way_out


def _targets(action: Action) -> Iterator[tuple[str, str]]:
    for kind in ("request", "task", "job"):
        if name := getattr(action, kind):
            yield kind, name
    if any(key.startswith("daemons.") for key in action.set or ()):
        yield from (("set", "transfer"), ("set", "publication"))  # their timers and limits
