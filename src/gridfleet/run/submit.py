"""What a user does to a run from outside its fleet: submit work, and act on existing work."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path

import structlog

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.errors import BadInput, suggest
from gridfleet.common.logs import Logging
from gridfleet.common.store.transaction import Transaction
from gridfleet.core import actions, jobs
from gridfleet.core.loading import WorkLoader
from gridfleet.core.plans import UnknownTask, read_plan
from gridfleet.core.tasks import TaskKind
from gridfleet.run.step import PERSON, attach
from gridfleet.scenario.loader import validate
from gridfleet.scenario.reqmgr import WORDS
from gridfleet.scenario.sites import Sites
from gridfleet.scenario.submission import Submission, read_submission
from gridfleet.scenario.tables import BadKey, Table
from gridfleet.services import Grid
from gridfleet.settings.actions import Action
from gridfleet.settings.work import Work

Changes = Sequence[tuple[str, object]]

_NAMES = f"""
    SELECT kind, name FROM stream
    UNION SELECT 'request', name FROM request
    UNION SELECT 'job', name FROM task WHERE kind = '{TaskKind.JOBS}'
"""
_CURRENT_JOBS = f"""
    SELECT name FROM stream WHERE kind = 'job' AND due IS NOT NULL
    UNION SELECT name FROM task
    WHERE kind = '{TaskKind.JOBS}' AND id IN (SELECT task FROM job WHERE NOT removed)
"""


@asynccontextmanager
async def as_person(
    run_db: RunDatabase, step: str
) -> AsyncIterator[tuple[Transaction, WorkLoader]]:
    if not structlog.is_configured():  # else a warning about the broker would go to stdout
        Logging().install()
    async with attach(run_db) as runtime:
        session = await runtime.session(PERSON)
        async with session.transaction(step) as tx:
            scenario = run_db.in_force()
            yield tx, WorkLoader(tx, scenario, Grid(session, scenario))


async def submit_requests(
    run_db: RunDatabase, path: Path, name: str | None, changes: Changes
) -> tuple[list[str], list[str]]:
    """All of a file's requests, or none. Returns their ids, and the notices."""
    read = read_requests(run_db, path, name, changes)
    async with as_person(run_db, "submit") as (tx, loader):
        return await admit_requests(tx, loader, read, path), read.notices


def read_requests(
    run_db: RunDatabase,
    path: Path,
    name: str | None = None,
    changes: Changes = (),
    text: str | None = None,
) -> Submission:
    """The slow part of submitting, which needs no lock."""
    declared = {dataset.name for dataset in run_db.scenario.datasets}
    plans = run_db.db.execute("SELECT plan FROM request GROUP BY dataset").fetchall()
    datasets = (read_plan(plan).dataset for (plan,) in plans)
    earlier = [each for each in datasets if each and each.name not in declared]
    return read_submission(run_db.in_force(), "requests", path, name, changes, earlier, text)


async def admit_requests(
    tx: Transaction, loader: WorkLoader, read: Submission, path: Path
) -> list[str]:
    names = await _names(tx)
    ids: list[str] = []
    for spec in read.scenario.requests:
        taken = names["request"] | names["task"]
        if spec.name in taken and spec.name in read.named:
            raise BadInput(f"{path}: the name {spec.name!r} is taken; give another with --name")
        spec = spec.replace(name=_unused_name(spec.name, "-", taken, names))
        if spec.resubmits:
            await _require_original(tx, path, spec.resubmits)
        try:
            await loader.add_requests(read.scenario.plan(spec), _numbers(spec))
        except UnknownTask as error:
            raise BadInput(f"{path}: {WORDS[error.key]}: {error}") from None
        names["request"].add(spec.name)
        ids += map(spec.id_of, _numbers(spec))
    return ids


async def create_jobs(
    run_db: RunDatabase, path: Path, name: str | None, changes: Changes, *, submit: bool
) -> tuple[range, list[str]]:
    """Returns the jobs' numbers, and the notices.

    A name is free again once its job is removed. The new job's id then ends in ~2, ~3, ...
    """
    read = read_submission(run_db.in_force(), "jobs", path, name, changes)
    (spec,) = read.scenario.jobs
    named = spec.name in read.named
    async with as_person(run_db, "create") as (tx, loader):
        if named and await _current_job(tx, spec.name):
            raise BadInput(
                f"{path}: a current job is called {spec.name!r}; give another name with --name"
            )
        names = await _names(tx)
        free = _unused_name(spec.name, "~" if named else "-", names["job"], names)
        spec = spec.replace(name=free, submit=False)
        last = await tx.value("SELECT coalesce(max(id), 0) FROM job")
        await loader.add_jobs(spec, _numbers(spec))
        made = await tx.rows("SELECT * FROM job WHERE id > :last", last=last)
        for job in made if submit else ():
            await jobs.submit(tx, job)
    return range(last + 1, last + 1 + len(made)), read.notices


async def act(run_db: RunDatabase, keys: Table) -> str:
    """Do what the keys of an `[[actions]]` entry say, now. Returns the id that was acted on."""
    action = read_action(run_db, {key: value for key, value in keys.items() if value is not None})
    async with as_person(run_db, "act") as (tx, _):
        action = await _resolve_job(tx, action)
        await actions.perform(tx, run_db.in_force(), action)
    return action.request or action.task or action.job or ""


def read_action(run_db: RunDatabase, keys: Table) -> Action:
    try:
        (action,) = validate({"actions": [keys]}).actions
        return Sites(run_db.scenario.sites).respell(action, "actions.1")
    except BadKey as error:
        raise BadInput(str(error).removeprefix("actions.1.")) from None


async def _resolve_job(tx: Transaction, action: Action) -> Action:
    """A job's name means the current job of that name."""
    if not action.job:
        return action
    job = await jobs.find(tx, action.job)
    current = await _current_job(tx, action.job) if job["removed"] else None
    return action.replace(job=current or job["name"])


async def _current_job(tx: Transaction, name: str) -> str | None:
    pattern = re.compile(rf"{re.escape(name)}(~\d+)?")
    current: list[str] = [row["name"] for row in await tx.rows(_CURRENT_JOBS)]
    return next(filter(pattern.fullmatch, current), None)


async def _names(tx: Transaction) -> dict[str, set[str]]:
    """By kind, the names of all work, also of work that is still to arrive."""
    names: dict[str, set[str]] = {kind: set() for kind in ("request", "task", "job", "transfer")}
    for kind, name in await tx.rows(_NAMES):
        names[kind].add(name)
    return names


def _unused_name(name: str, separator: str, taken: set[str], names: dict[str, set[str]]) -> str:
    """Ids are made by adding to names, so no name may begin another's ids."""
    candidates = (name if n == 1 else f"{name}{separator}{n}" for n in count(1))
    free = next(each for each in candidates if each not in taken)
    for other in set().union(*names.values()):
        if free.startswith(f"{other}/") or other.startswith(f"{free}/"):
            raise BadInput(f"the ids of {free!r} and {other!r} could clash; use another --name")
    return free


async def _require_original(tx: Transaction, path: Path, original: str) -> None:
    known = [row["name"] for row in await tx.rows("SELECT name FROM request")]
    if original not in known:
        raise BadInput(
            f"{path}: OriginalRequestName: its original {original!r} is not in this database; "
            f"{suggest(original, known)}"
        )


def _numbers(spec: Work) -> range:
    return range(1, (1 if spec.count is None else spec.count) + 1)
