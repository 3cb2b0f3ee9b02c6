"""DAGMan and PreJob: start each attempt of a node, and kill the nodes that are not wanted."""

from sqlite3 import Row

from gridfleet.common.settings import Duration, setting
from gridfleet.common.states import Element, Node
from gridfleet.common.store.transaction import Transaction, change
from gridfleet.core import jobs, nodes
from gridfleet.core.daemon import Daemon, DaemonSettings
from gridfleet.core.eligibility import UNWANTED_NODES
from gridfleet.core.tasks import TASK_KILLED
from gridfleet.settings.grid import ExitCodeFilter

_CHUNK = 10_000

_DUE = f"""
    SELECT * FROM (
        SELECT id, state, attempt, due, name, key, task, pool, events, first_file, files, job
        FROM node WHERE state = {{}} AND due <= {{}} ORDER BY due, id LIMIT {_CHUNK})
"""
_READY = f"""
    SELECT * FROM (
        {_DUE.format(Node.COOLOFF, ":now")}
        UNION ALL
        {_DUE.format(Node.UNSUBMITTED, ":now - :delay")})
    ORDER BY state = {Node.UNSUBMITTED}, due, id LIMIT {_CHUNK}
"""


class DagmanSettings(DaemonSettings):
    prejob_delay: Duration = setting(
        "0s", "PreJob's wait before a node's first job. `retry.node` sets the later ones."
    )
    change_site_after: ExitCodeFilter = setting(
        "any", "A node's next job avoids the last one's site after these, or their low 8 bits."
    )


class Dagman(Daemon[DagmanSettings]):
    """PreJob: starts each node's next attempt as a job."""

    name = "dagman"
    owns = {Node.UNSUBMITTED: "start its job", Node.COOLOFF: "start its next job"}
    listens = (Node.UNSUBMITTED, Node.COOLOFF, Element.CANCEL_REQUESTED, TASK_KILLED)
    steps = ("kill", "start")

    async def cycle(self) -> int:
        delay = self.settings.prejob_delay
        await self.batch("kill", Node, UNWANTED_NODES, _kill)
        while await self.batch("start", Node, _READY, self._start, delay=delay) == _CHUNK:
            pass  # in chunks, so that a large task does not hold the write lock for long
        first = await self.next_due(Node.UNSUBMITTED) + delay
        return min(first, await self.next_due(Node.COOLOFF))

    async def _start(self, tx: Transaction, ready: list[Row]) -> None:
        planned = await nodes.next_jobs(tx, ready, self.settings.change_site_after)
        attempts, new_jobs = zip(*planned, strict=True)
        made = await jobs.create(tx, new_jobs)
        changes = [
            change(node, attempt=attempt, job=job)
            for node, attempt, job in zip(ready, attempts, made, strict=True)
        ]
        sources = Node.UNSUBMITTED, Node.COOLOFF
        await tx.move_each(sources, Node.RUNNING, changes, deadline=None, deferrals=0)


async def _kill(tx: Transaction, unwanted: list[Row]) -> None:
    for why in dict.fromkeys(node["why"] for node in unwanted):
        await nodes.kill(tx, [node for node in unwanted if node["why"] == why], why)
