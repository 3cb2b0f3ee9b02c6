"""What a reader of any answer should know."""

from collections.abc import Iterator

from gridfleet.analysis.why.outages import Outage
from gridfleet.analysis.why.scene import Scene, listed
from gridfleet.common.states import Node
from gridfleet.daemons.registry import DAEMONS
from gridfleet.daemons.world.faults import FaultKind

_COMPUTING = f"""
    SELECT destination, name FROM task WHERE destination IS NOT NULL AND EXISTS (
        SELECT 1 FROM node WHERE task = task.id AND state IN ({Node.UNSUBMITTED}, {Node.RUNNING}))
"""


def notes(scene: Scene) -> tuple[str, ...]:
    return (*_futile_computing(scene), *_plugins(scene))


def _futile_computing(scene: Scene) -> Iterator[str]:
    for fault in scene.scenario.faults_of(FaultKind.STORAGE_FULL):
        tasks = [name for to, name in scene.tuples(_COMPUTING) if fault.on(to, to)]
        if tasks and (full := Outage([fault], scene.now)):
            yield (
                f"{full}, and jobs of {listed(tasks)} go on making output for it. "
                "A task's failure_limit, or killing it, saves their core-hours."
            )


def _plugins(scene: Scene) -> Iterator[str]:
    for plugin in scene.scenario.plugins:
        for name in plugin.daemons:
            yield (
                f"The plugin {plugin.name} {'replaces' if name in DAEMONS else 'adds'} {name}. "
                "These reasons follow the built-in rules, and cannot allow for its own."
            )
