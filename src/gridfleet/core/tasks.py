"""Tasks, which hold what their jobs have in common, and site pools, where those may run."""

import json
from collections.abc import Iterable
from enum import StrEnum, auto
from functools import lru_cache
from sqlite3 import Row
from typing import Any, NamedTuple, Self

from gridfleet.common.bus import Signal
from gridfleet.common.distributions import Distribution
from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.settings import Choice, Settings
from gridfleet.common.store.transaction import IDS, Transaction
from gridfleet.services.job_run import Payload
from gridfleet.settings.work import Dataset, Input, JobWork

TASK_KILLED = Signal("task/killed")


class TaskKind(StrEnum):
    PRODUCTION = auto()
    AUXILIARY = auto()
    """A request's log collection or cleanup."""
    CRAB = auto()
    JOBS = auto()
    TRANSFERS = auto()


class JobType(Choice):
    """The types of job that WMAgent retries more or less often than others."""

    HARVESTING = "Harvesting"
    LOG_COLLECT = "LogCollect"
    CLEANUP = "Cleanup"


class Profile(Settings):
    """What each job of a task is like."""

    payload: Payload
    queue: str
    max_tries: int
    inputs: tuple[Input, ...] = ()
    dataset: Dataset | None = None
    """What a node's `first_file` and `files` refer to; else, to an earlier task's output."""
    outputs: int = 0
    output_size: float = 0
    """Per event."""
    local: bool = False
    external: bool = False
    auto_remove: bool = False
    failure_limit: int | None = None
    job_type: JobType | None = None
    commands: dict[str, str] = {}

    @classmethod
    def of(cls, work: JobWork, runtime: Distribution, cores: int, **others: Any) -> Self:
        """With the keys that all work which runs jobs has."""
        payload = Payload(
            runtime=runtime, cores=cores, failure_rate=work.failure_rate, exit_codes=work.exit_codes
        )
        return cls(payload=payload, queue=work.queue, max_tries=work.max_tries, **others)


class Task(NamedTuple):
    id: int
    destination: str | None
    priority: int
    profile: Profile


async def create(
    tx: Transaction, kind: TaskKind, name: str, profile: Profile | None, **columns: object
) -> int:
    """Returns the task's id, also if it exists already: a stream's arrivals share one task."""
    identity = {"kind": str(kind), "name": name}
    query = "SELECT id FROM task WHERE kind = :kind AND name = :name"
    if (found := await tx.value(query, **identity)) is not None:
        return int(found)
    row = {**identity, "profile": profile.model_dump_json() if profile else "", **columns}
    await tx.insert("task", [row], user="", publish=False, priority=0)
    return int(await tx.value(query, **identity))


async def of(tx: Transaction, rows: Iterable[Row]) -> dict[int, Task]:
    """The tasks that these rows belong to, by id."""
    found = await tx.rows(
        f"SELECT id, destination, priority, profile FROM task WHERE id IN {IDS}",
        ids=list({row["task"] for row in rows}),
    )
    return {id_: Task(id_, to, priority, read_profile(text)) for id_, to, priority, text in found}


async def find(tx: Transaction, name: str) -> Row:
    """A CRAB task by its name."""
    crab = f"FROM task WHERE kind = '{TaskKind.CRAB}'"
    for task in await tx.rows(f"SELECT * {crab} AND name = :name", name=name):
        return task
    names = [row["name"] for row in await tx.rows(f"SELECT name {crab} ORDER BY name")]
    raise BadInput(f"no task {name!r}; {suggest(name, names)}")


async def kill(tx: Transaction, name: str, reason: str) -> None:
    """Mark a CRAB task as killed. dagman then kills its nodes."""
    task = await find(tx, name)
    statement = "UPDATE task SET killed = :reason WHERE id = :id AND killed IS NULL"
    tx.announce(TASK_KILLED, await tx.execute(statement, id=task["id"], reason=reason))


async def pool(tx: Transaction, sites: list[str]) -> int:
    """The id of the site pool that has exactly these sites."""
    text = json.dumps(sites)
    await tx.insert("pool", [{"sites": text}], if_new=True)
    return int(await tx.value("SELECT id FROM pool WHERE sites = :sites", sites=text))


async def sites_of(tx: Transaction, pool: int) -> list[str]:
    return list(json.loads(await tx.value("SELECT sites FROM pool WHERE id = :id", id=pool)))


@lru_cache(maxsize=4096)
def read_profile(text: str) -> Profile:
    return Profile.model_validate_json(text)
