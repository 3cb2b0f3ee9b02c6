"""DiracX's job routes: status, heartbeat, reschedule, search and summary, with their bodies."""

import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from fastapi import APIRouter, Body, Depends, HTTPException, Query
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_pascal

from gridfleet.analysis import diracx_search
from gridfleet.analysis.diracx_search import (
    Document,
    Integer,
    SearchParams,
    SummaryParams,
    Text,
    iso_time,
    microseconds,
)
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.clock import Mode
from gridfleet.common.errors import BadInput, RunFailed
from gridfleet.common.states import Report
from gridfleet.core import external_jobs
from gridfleet.core.diracx_api import STATUSES, JobStatusApi, StatusUpdate, UpdatedFields
from gridfleet.daemons.job_wrapper import JobWrapper
from gridfleet.run.database import open_run
from gridfleet.run.step import attach
from gridfleet.services.diracx import Diracx
from gridfleet.services.status_log import RESCHEDULED
from gridfleet.settings.calendars import Outages
from gridfleet.web.database import Database

MAX_JOBS = 10_000
MAX_REPORTS = 1000
"""For one job, in one request."""

if TYPE_CHECKING:
    Status = str
else:
    Status = Literal[STATUSES]

ACTOR = "diracx client"
MAX_PER_PAGE = 10_000

_JOBS_AT_ONCE = 100

router = APIRouter(tags=["DiracX"])


class JobStatusUpdate(BaseModel):
    model_config = ConfigDict(alias_generator=to_pascal)

    status: Status | None = None
    minor_status: Text | None = None
    application_status: Text | None = None
    source: Text = "Unknown"


class HeartbeatData(BaseModel):
    model_config = ConfigDict(alias_generator=to_pascal, extra="forbid", allow_inf_nan=False)

    load_average: float | None = None
    memory_used: float | None = None
    vsize: float | None = None
    available_disk_space: float | None = None
    cpu_consumed: float | None = Field(None, alias="CPUConsumed")
    wall_clock_time: float | None = None
    standard_output: str | None = None


_Reports = Annotated[dict[datetime, JobStatusUpdate], Field(max_length=MAX_REPORTS)]
StatusUpdates = Annotated[dict[Integer, _Reports], Field(max_length=MAX_JOBS)]
Heartbeats = Annotated[dict[Integer, HeartbeatData], Field(max_length=MAX_JOBS)]


class Reschedule(BaseModel):
    job_ids: list[Integer] = Field(max_length=MAX_JOBS)


@router.get("/.well-known/openid-configuration")
def discovery() -> Document:
    """diracx-client reads this one key. No tokens are issued here."""
    return {"token_endpoint": ""}


@router.patch("/api/jobs/status")
async def set_job_statuses(
    database: Database, updates: Annotated[StatusUpdates, Body()], force: bool = False
) -> Document:
    reports = {
        number: [_status_update(number, time, update, force) for time, update in timed.items()]
        for number, timed in updates.items()
    }

    async def report(api: JobStatusApi, job: sqlite3.Row) -> Document:
        return _fields(await api.set_status(job, reports[job["id"]]))

    with _open_unless_in_outage(database) as run_db:
        return await _for_each(run_db, list(reports), report, if_none=404)


@router.patch("/api/jobs/heartbeat")
async def add_heartbeat(
    database: Database, heartbeats: Annotated[Heartbeats, Body()]
) -> list[Document]:
    numbers = list(heartbeats)
    with _open_unless_in_outage(database) as run_db:
        async with _service(run_db) as diracx:
            async with _status_api(diracx) as api:
                jobs = await api.find(numbers)
            if unknown := [number for number in numbers if number not in jobs]:
                raise HTTPException(404, f"Job {unknown[0]} not found")
            if own := [number for number in numbers if not jobs[number]["external"]]:
                raise HTTPException(403, f"the fleet's own wrapper runs job {own[0]}")
            for batch in _batches(numbers):
                async with _status_api(diracx) as api:
                    for job in (await api.find(batch)).values():
                        await api.heartbeat(job)
            async with _status_api(
                diracx
            ) as api:  # last, so that no failure can lose an order to kill
                to_kill = await api.kill_orders(numbers)
    return [{"job_id": number, "command": "Kill", "arguments": ""} for number in to_kill]


@router.post("/api/jobs/reschedule")
async def reschedule_jobs(
    database: Database, body: Reschedule, reset_jobs: bool = False
) -> Document:
    async def reschedule(api: JobStatusApi, job: sqlite3.Row) -> Document:
        if (count := await api.reschedule(job, limit, reset=reset_jobs)) is None:
            raise BadInput(f"Maximum number of reschedules exceeded ({limit})")
        written = UpdatedFields(Report.RECEIVED, RESCHEDULED, "Unknown", updated=api.wall)
        return _fields(written) | {
            "InputData": f"[JobID = {job['id']};]",
            "Site": "ANY",
            "UserPriority": job["priority"],
            "RescheduleTime": iso_time(api.wall),
            "RescheduleCounter": count,
        }

    with _open_unless_in_outage(database) as run_db:
        wrapper = run_db.in_force().table_of(JobWrapper)
        limit = wrapper.max_reschedules
        return await _for_each(run_db, list(dict.fromkeys(body.job_ids)), reschedule, if_none=400)


async def _caught_up(database: Database) -> Path:
    """Applies what `gridfleet job` has done, so that a search shows it though no fleet runs."""
    with _open_unless_in_outage(database) as run_db:
        soaking = (clock_state := run_db.clock_state).owned and clock_state.mode == Mode.SOAK
        if not soaking and external_jobs.need_catching_up(run_db.db):
            async with _service(run_db) as diracx, _status_api(diracx) as api:
                await api.find([])
    return database


@router.post("/api/jobs/search")
def search_jobs(
    database: Annotated[Path, Depends(_caught_up)],
    body: SearchParams | None = None,
    page: Annotated[int, Query(ge=1, le=10**12)] = 1,
    per_page: Annotated[int, Query(ge=1, le=MAX_PER_PAGE)] = 100,
) -> JSONResponse:
    first = (page - 1) * per_page
    with open_run(database) as run_db, run_db.read_transaction():
        jobs, total = diracx_search.search(run_db.db, body or SearchParams(), first, per_page)
    if len(jobs) == total:
        return JSONResponse(jobs)
    span = f"{first}-{first + len(jobs) - 1}" if jobs else "*"
    return JSONResponse(jobs, 206 if jobs else 416, {"Content-Range": f"jobs {span}/{total}"})


@router.post("/api/jobs/summary")
def summarise_jobs(
    database: Annotated[Path, Depends(_caught_up)], body: SummaryParams
) -> list[Document]:
    with open_run(database) as run_db:
        return diracx_search.summary(run_db.db, body)


def _status_update(job: int, time: datetime, update: JobStatusUpdate, force: bool) -> StatusUpdate:
    if time.utcoffset() != timedelta(0):
        raise BadInput(f"Timestamp {time} of job {job} is not in UTC; end it with +00:00")
    fields = update.status, update.minor_status, update.application_status, update.source
    return StatusUpdate(microseconds(time), *fields, force)


def _fields(written: UpdatedFields) -> Document:
    return {
        "Status": written.status.label if written.status else None,
        "MinorStatus": written.minor,
        "ApplicationStatus": written.application,
        "HeartBeatTime": iso_time(written.heard),
        "StartExecTime": iso_time(written.started),
        "EndExecTime": iso_time(written.ended),
        "LastUpdateTime": iso_time(written.updated),
    }


async def _for_each(
    run_db: RunDatabase,
    numbers: Sequence[int],
    act: Callable[[JobStatusApi, sqlite3.Row], Awaitable[Document]],
    *,
    if_none: int,
) -> Document:
    success, failed = {}, {}
    async with _service(run_db) as diracx:
        for batch in _batches(numbers):
            async with _status_api(diracx) as api:
                jobs = await api.find(batch)
                for number in batch:
                    try:
                        if number not in jobs:
                            raise BadInput("Not found")
                        success[number] = await act(api, jobs[number])
                    except BadInput as refusal:
                        failed[number] = {"detail": str(refusal)}
    result = {"success": success, "failed": failed}
    if not success:
        raise HTTPException(if_none, result)
    return result


def _batches(numbers: Sequence[int]) -> Iterator[Sequence[int]]:
    """Each gets a transaction of its own, so that a large request does not lock the fleet out."""
    return (numbers[at : at + _JOBS_AT_ONCE] for at in range(0, len(numbers), _JOBS_AT_ONCE))


@contextmanager
def _open_unless_in_outage(database: Path) -> Iterator[RunDatabase]:
    """The run's outages of DiracX hold for outside clients too."""
    with open_run(database, write=True) as run_db:
        outages = Outages(run_db.in_force().service_calendars(Diracx.name), all_hang=True)
        if outages.finish(now := run_db.clock_state.now(), 0) > now:
            raise RunFailed("DiracX is in an outage, as the run's faults say")
        yield run_db


@asynccontextmanager
async def _service(run_db: RunDatabase) -> AsyncIterator[Diracx]:
    async with attach(run_db) as runtime:
        yield Diracx(await runtime.session(ACTOR), run_db.in_force())


@asynccontextmanager
async def _status_api(diracx: Diracx) -> AsyncIterator[JobStatusApi]:
    async with diracx.call("outside") as tx:
        yield JobStatusApi(tx, diracx, microseconds(datetime.now(UTC)))
