"""Operations on the nodes of a DAG."""

from sqlite3 import Row

from gridfleet.common.rng import child_key
from gridfleet.common.states import NODE, Job, Node
from gridfleet.common.store.transaction import IDS, Transaction, ids
from gridfleet.core import jobs, tasks, transfers
from gridfleet.settings.grid import ExitCodeFilter, includes


async def next_jobs(
    tx: Transaction, nodes: list[Row], change_site_after: ExitCodeFilter = ()
) -> list[tuple[int, jobs.NewJob]]:
    """The number and the job of each node's next attempt."""
    task_of = await tasks.of(tx, nodes)
    last = [node["job"] for node in nodes if node["job"]]
    ended = await tx.rows(f"SELECT id, site, exit_code FROM job WHERE id IN {IDS}", ids=last)
    sites = {job: site for job, site, code in ended if includes(change_site_after, code)}
    planned = []
    for node in nodes:
        attempt = node["attempt"] + 1 if node["state"] == Node.COOLOFF else node["attempt"]
        name, key = f"{node['name']}.{attempt}", child_key(node["key"], attempt)
        task, avoid = task_of[node["task"]], sites.get(node["job"])
        planned.append((attempt, jobs.NewJob(name, key, task, node["pool"], node, avoid)))
    return planned


async def kill(tx: Transaction, nodes: list[Row], reason: str) -> None:
    """Kill nodes, with their jobs and their transfers."""
    await tx.move(NODE.live, Node.KILLED, ids(nodes), reason=reason)
    current = [node["job"] for node in nodes if node["job"]]
    rows = await tx.rows(jobs.BY_ID, ids=current)
    await jobs.abandon(tx, Job.KILLED, [(job, reason) for job in rows])
    await transfers.kill(tx, current, reason)
