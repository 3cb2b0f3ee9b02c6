"""Forwards the wrapper's status reports to another DiracX server, through diracx-client.

It runs beside a live job_wrapper and on the wall clock, so a slow server delays no cycle. A report
gets its time before it is first sent, which lets the server recognise a resend.
"""

import asyncio
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from sqlite3 import Row
from typing import Any

import structlog
from pydantic import AnyHttpUrl

from gridfleet.common.bus import Bus
from gridfleet.common.errors import BadInput
from gridfleet.common.session import Runtime, Session
from gridfleet.common.states import Report
from gridfleet.common.store.connection import is_busy
from gridfleet.daemons.job_wrapper import JobWrapper
from gridfleet.run.metadata import add_notice
from gridfleet.scenario.schema import Scenario

_KEY = "daemons.job_wrapper.diracx_url"
_CREDENTIALS = "DIRACX_CREDENTIALS_PATH"

# Wall seconds.
_POLL = 0.25
_LONGEST_PAUSE = 5.0
_LAST_TRY = 3.0
_TIMEOUT = 60

_PERMANENT_ERRORS = (400, 403, 413, 422)
_BEFORE_A_RUN = ("Received", "Checking", "Staging", "Waiting", "Matched")

_DUE = "SELECT * FROM diracx_outbox WHERE NOT sent AND due <= :now ORDER BY id LIMIT 1000"
_LAST_STAMP = "SELECT coalesce(max(stamp), 0) FROM diracx_outbox WHERE job = :job"
_ANY_REFUSAL = "SELECT 1 FROM diracx_outbox WHERE refusal IS NOT NULL LIMIT 1"

Batches = dict[int, list[Row]]
"""By job, its next reports in order."""
Refusals = dict[int, str]


def refuse_in_a_soak(scenario: Scenario) -> None:
    if _url(scenario):
        raise BadInput(
            f"{_KEY}: only a live fleet sends reports, and a soak would send none; "
            f"use `gridfleet up`, or --set {_KEY}="
        )


@asynccontextmanager
async def beside(
    scenario: Scenario, names: Collection[str], runtime: Runtime, stop: asyncio.Event
) -> AsyncIterator[None]:
    """Forward while these components run, if the wrapper is one. A crash sets `stop`."""
    url = _url(scenario)
    if not (url and "job_wrapper" in names):
        yield
        return
    session = await Runtime(runtime.connection, runtime.clock, Bus()).session("diracx_forwarder")
    forwarder = _Forwarder(session, _RemoteServer(url))
    task = asyncio.create_task(forwarder.run())
    task.add_done_callback(lambda _: stop.set())
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        await forwarder.finish()


def _url(scenario: Scenario) -> str:
    return scenario.table_of(JobWrapper).diracx_url


class _Unreachable(Exception):
    """The call may or may not have happened, and is worth making again."""


class _RemoteServer:
    def __init__(self, url: str) -> None:
        try:
            from diracx.client.aio import AsyncDiracClient
            from diracx.core.preferences import DiracxPreferences
        except ImportError:
            raise BadInput(f"{_KEY} needs diracx-client: install gridfleet[diracx]") from None
        self.url = url
        # A scenario may be untrusted, so the user's token is sent only if they name its file.
        credentials = Path(os.environ.get(_CREDENTIALS) or Path(os.devnull, "none"))
        self._connect = lambda: AsyncDiracClient(
            diracx_preferences=DiracxPreferences(url=AnyHttpUrl(url), credentials_path=credentials),
            retry_total=0,
            connection_timeout=_TIMEOUT,
            read_timeout=_TIMEOUT,
        )
        self._client: Any = None

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    async def send(self, batches: Batches) -> Refusals:
        if not self._client:
            with _classifying_errors():
                self._client = await asyncio.to_thread(self._connect)  # its discovery blocks
        refusals = await self._set_statuses(batches)
        again = [job for job, lines in batches.items() if lines[-1]["status"] == Report.RESCHEDULED]
        for job in (job for job in again if job not in refusals):
            refusals |= await self._reschedule(job)
        return refusals

    async def _set_statuses(self, batches: Batches) -> Refusals:
        body = {job: dict(map(_status_update, lines)) for job, lines in batches.items()}
        try:
            with _classifying_errors():
                return _details((await self._client.jobs.set_job_statuses(body)).failed)
        except _Refused as refused:
            if refused.by_job or len(batches) == 1:
                return refused.of(batches)
        refusals: Refusals = {}  # one job can spoil a request, and the server does not say which
        for job, lines in batches.items():
            refusals |= await self._set_statuses({job: lines})
        return refusals

    async def _reschedule(self, job: int) -> Refusals:
        """The server would count a resend, so it is first asked whether this is one."""
        wanted = [{"parameter": "JobID", "operator": "eq", "value": job}]
        try:
            with _classifying_errors():
                found = await self._client.jobs.search(parameters=["Status"], search=wanted)
                if not any(row["Status"] in _BEFORE_A_RUN for row in found):
                    await self._client.jobs.reschedule_jobs({"job_ids": [job]})
        except _Refused as refused:
            return refused.of([job])
        return {}


class _Refused(Exception):
    def __init__(self, why: str, by_job: Refusals) -> None:
        super().__init__(why)
        self.by_job = by_job

    def of(self, jobs: Collection[int]) -> Refusals:
        return {job: self.by_job.get(job, str(self)) for job in jobs}


@contextmanager
def _classifying_errors() -> Iterator[None]:
    """The client lets the errors of three HTTP libraries through, and has none of its own."""
    try:
        yield
    except Exception as error:
        response: Any = getattr(error, "response", None)
        why, by_job = f"{type(error).__name__}: {error}".splitlines()[0], {}
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            by_job = _details(response.json()["detail"]["failed"])
        if by_job or getattr(error, "status_code", None) in _PERMANENT_ERRORS:
            raise _Refused(why, by_job) from None
        raise _Unreachable(why) from None


def _details(failed: dict[str, dict[str, str]]) -> Refusals:
    return {int(job): failure["detail"] for job, failure in failed.items()}


def _status_update(line: Row) -> tuple[str, dict[str, str | None]]:
    stamp = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=line["stamp"])
    return str(stamp), {
        "Status": Report(line["status"]).label,
        "MinorStatus": line["minor"],
        "ApplicationStatus": line["application"],
        "Source": line["source"],
    }


class _Forwarder:
    def __init__(self, session: Session, server: _RemoteServer) -> None:
        self._session = session
        self._server = server
        self._log = structlog.get_logger().bind(diracx=server.url)
        self._failures = 0

    async def run(self) -> None:
        while True:
            await self._forward()
            await asyncio.sleep(min(_POLL * 2 ** min(self._failures, 10), _LONGEST_PAUSE))

    async def finish(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._forward(), _LAST_TRY)
        await self._server.close()
        ((left,),) = await self._session.read("SELECT count(*) FROM diracx_outbox WHERE NOT sent")
        if left:
            self._log.warning("reports are kept for the wrapper's next start", reports=left)

    async def _forward(self) -> None:
        try:
            while await self._session.read(_DUE) and (batches := await self._next_batches()):
                await self._record(batches, await self._server.send(batches))
                if self._failures:
                    self._log.warning("DiracX takes reports again")
                self._failures = 0
        except _Unreachable as failure:
            if not self._failures:
                self._log.warning("DiracX takes no reports; they are kept", error=str(failure))
            self._failures += 1
        except sqlite3.OperationalError as error:
            if not is_busy(error):
                raise

    async def _next_batches(self) -> Batches:
        """A job's next run is dated after its reschedule, or DiracX would take it as late."""
        async with self._session.transaction("pack") as tx:
            now, stamps = time.time_ns() // 1000, list[tuple[int, int]]()
            for job, lines in _up_to_a_reschedule(await tx.rows(_DUE)).items():
                if new := [line["id"] for line in lines if line["stamp"] is None]:
                    first = max(now, await tx.value(_LAST_STAMP, job=job) + 1)
                    stamps += enumerate(new, start=first)
            await tx.execute_many("UPDATE diracx_outbox SET stamp = ? WHERE id = ?", stamps)
            return _up_to_a_reschedule(await tx.rows(_DUE))

    async def _record(self, batches: Batches, refusals: Refusals) -> None:
        async with self._session.transaction("sent") as tx:
            if refusals and not await tx.value(_ANY_REFUSAL):
                job, why = next(iter(refusals.items()))
                text = (
                    f"{self._server.url} refused reports, first of job number {job} ({why}). "
                    "The table diracx_outbox has each refusal."
                )
                await add_notice(self._session.runtime.connection, text)
            await tx.execute_many(
                "UPDATE diracx_outbox SET sent = 1, refusal = ? WHERE id = ?",
                [(refusals.get(job), line["id"]) for job in batches for line in batches[job]],
            )
        for job, why in refusals.items():
            self._log.warning("DiracX refused reports", job=job, reason=why)


def _up_to_a_reschedule(lines: list[Row]) -> Batches:
    batches: Batches = defaultdict(list)
    for line in lines:
        batch = batches[line["job"]]
        if not batch or batch[-1]["status"] != Report.RESCHEDULED:
            batch.append(line)
    return batches
