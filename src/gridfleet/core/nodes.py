"""Operations on the nodes of a DAG."""

from sqlite3 import Row

from gridfleet.common.errors import BadInput
from gridfleet.common.rng import child_key
from gridfleet.common.states import NODE, Job, Node
from gridfleet.common.store.transaction import IDS, Transaction, change, ids
from gridfleet.core import jobs, tasks, transfers
from gridfleet.settings.grid import ExitCodeFilter, includes
from gridfleet.settings.shared import SharedSettings

_FAILED = f"""
    SELECT id, attempt, pool FROM node
    WHERE task = :task AND state = {Node.FAILED} AND error IS NULL ORDER BY id
"""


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


async def resubmit(
    tx: Transaction,
    scenario: SharedSettings,
    name: str,
    whitelist: tuple[str, ...] | None,
    blacklist: tuple[str, ...] | None,
) -> None:
    """Start a new round of attempts for each failed node of a CRAB task.

    Attempt numbers run on, so that the new jobs have names and draws of their own. A whitelist
    replaces a node's sites, and a blacklist is taken from them.
    """
    task, refused = await tasks.find(tx, name), f"cannot resubmit task {name!r}"
    if task["killed"]:
        why = task["killed"].replace("its task", "it", 1)
        raise BadInput(f"{refused}: {why}, which is final")
    if not (failed := await tx.rows(_FAILED, task=task["id"])):
        raise BadInput(f"{refused}: none of its nodes is FAILED")
    sites = {}
    for pool in dict.fromkeys(ids(failed, "pool")):
        allowed = tuple(await tasks.sites_of(tx, pool)) if whitelist is None else whitelist
        sites[pool] = scenario.eligible(allowed, blacklist or ())
        if not sites[pool] or (whitelist is None and not allowed):
            raise BadInput(f"{refused}: the site lists leave no site that has slots")
    pools = {old: await tasks.pool(tx, new) for old, new in sites.items()}
    changes = [
        change(n, attempt=n["attempt"] + 1, earlier_attempts=n["attempt"], pool=pools[n["pool"]])
        for n in failed
    ]
    await tx.move_each(Node.FAILED, Node.UNSUBMITTED, changes, reason="resubmitted")
