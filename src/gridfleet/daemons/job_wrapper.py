"""The job wrapper: relays what happens in each slot to CRS and to the DiracX status service.

Condor fixed each run's timeline at the match, so downtime here delays only the reports.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import chain
from sqlite3 import Row
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, AnyHttpUrl

from gridfleet.common.retry import Waits
from gridfleet.common.settings import Count, Share, Unit, setting
from gridfleet.common.states import InputFile, Job, OutputFile, Report, among
from gridfleet.common.store.transaction import IDS, Transaction, change
from gridfleet.common.units import NEVER
from gridfleet.core import jobs, tasks, transfers
from gridfleet.core.daemon import Daemon, DaemonSettings
from gridfleet.core.status_sequence import RunOutcome, StatusSequence, sequence_for
from gridfleet.core.tasks import Profile
from gridfleet.services import condor
from gridfleet.services.job_run import Ending, Milestone
from gridfleet.services.status_log import StatusBatch, entries_of
from gridfleet.settings.shared import SharedSettings

_IN_CONDOR = f"""
    FROM job WHERE id IN {IDS} AND +state IN {among(jobs.IN_CONDOR)}
      AND error IS NULL
    ORDER BY id
"""
_JOBS = f"SELECT id, attempt, task, key, restages, reschedules {_IN_CONDOR}"
_RUNS = f"SELECT id, attempt {_IN_CONDOR}"
_CRS_ERRORS = {
    Ending.CACHE_MISS: "HPSS retry (30)",
    Ending.INPUT_DATA: "import (40)",
    Ending.MISSING_OUTPUT: "export (60)",
    Ending.OUTPUT_DATA: "export (60)",
    Ending.INPUT_SANDBOX: "I/O (70)",
    Ending.INPUT_SANDBOX_LFN: "I/O (70)",
    Ending.OUTPUT_SANDBOX: "I/O (70)",
}

# `run.diracx_forwarder` takes these reports to the server at `diracx_url`.
_SEND_OUT = """
    INSERT OR IGNORE INTO diracx_outbox
        (job, attempt, due, step, status, minor, application, source)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?)
"""


def _check_url(text: str) -> str:
    if not text:
        return text
    try:
        url = AnyHttpUrl(text)
    except ValueError:
        raise ValueError("give the server's address, such as http://127.0.0.1:8000") from None
    if url.username or url.password or url.query or url.fragment:
        raise ValueError(
            "give the server's address alone; a token belongs in diracx-client's credentials file"
        )
    return str(url)


ServerUrl = Annotated[str, AfterValidator(_check_url), Unit("URL")]


class JobWrapperSettings(DaemonSettings):
    max_reschedules: Count = setting(3, "A job that would need one more is `Failed`.")
    reschedule_delays: Waits = setting([], "Before the 1st, 2nd, ... reschedule; the last repeats.")
    reschedule_after_watchdog: bool = setting(
        True, "Reschedule after a watchdog or thread error. DIRAC 9 does not."
    )
    restage_after_miss: bool = setting(
        True, "Stage evicted input again, up to the work's `max_tries`. If false, the job fails."
    )
    injection_failure_rate: Share = setting(0, "Jobs that leave their transfers to PostJob.")
    diracx_url: ServerUrl = setting(
        "", "A DiracX server to which a live fleet also sends the wrapper's reports."
    )

    def sequence(
        self,
        scenario: SharedSettings,
        end: tuple[str, str | None, str | None],
        has_output: bool,
        may_reschedule: bool,
    ) -> StatusSequence:
        """The reports and the outcome of a run. `end` is its ending, failover and detail."""
        lfns, after_watchdog = scenario.grid.wrapper.sandbox_lfns, self.reschedule_after_watchdog
        return sequence_for(*end, lfns, has_output, after_watchdog, may_reschedule)

    def delay(self, reschedules: int) -> int:
        """Before the next run of a job that has been rescheduled so often."""
        delays = self.reschedule_delays or (0,)
        return delays[min(reschedules, len(delays) - 1)]

    def injects(self, scenario: SharedSettings, key: int, attempt: int) -> bool:
        """Whether this run of a job makes its own transfers."""
        rate = self.injection_failure_rate
        return not rate or not scenario.rng(key, attempt).happens("injection", rate)


class PassedMilestone(NamedTuple):
    """A job, and one milestone that its run in Condor has passed."""

    job: Row
    run: Row
    profile: Profile
    sequence: StatusSequence


class JobWrapper(Daemon[JobWrapperSettings]):
    """Imports, runs and exports; reports every step to the status service."""

    name = "job_wrapper"
    owns = {
        **dict.fromkeys(jobs.IN_A_SLOT, "report what it has done in its slot"),
        **dict.fromkeys(
            (Report.WAITING, Report.MATCHED, Report.RUNNING, Report.COMPLETING, Report.COMPLETED),
            "report its next status",
        ),
    }
    listens = (condor.PROGRESS,)
    steps = ("condor.progress", "read", "diracx.report", "relay", "condor.acknowledge_progress")

    async def cycle(self) -> int:
        if not (passed := await self.grid.condor.progress()):
            return NEVER
        runs = defaultdict(list)
        for run in passed:
            # The end of a run that was cut short is reported by submitd.
            if not run["cut"] or run["milestone"] != Milestone.ENDS:
                runs[run[:2]].append(run)
        progress: dict[tuple[int, ...], list[PassedMilestone]] = {}

        async def read(tx: Transaction, current: list[Row]) -> None:
            task_of = await tasks.of(tx, current)
            for job in current:
                key, profile = job[:2], task_of[job["task"]].profile
                progress[key] = [self._describe(job, run, profile) for run in runs[key]]

        await self.batch("read", Job, _JOBS, read, ids=[job for job, _ in runs])
        # DIRAC first: after a crash before CRS is updated, the same reports are sent again.
        await self.grid.diracx.report_batches(self._batches(chain(*progress.values())))
        relay = partial(self._relay, progress)
        await self.batch("relay", Job, _RUNS, relay, ids=[job for job, _ in progress])
        await self.grid.condor.acknowledge_progress(passed)
        return NEVER

    def _describe(self, job: Row, run: Row, profile: Profile) -> PassedMilestone:
        ending, failover, detail = run[6:9]
        if detail and ending == Ending.CACHE_MISS:
            has_tries = job["restages"] < profile.max_tries
            detail, may_reschedule = None, self.settings.restage_after_miss and has_tries
        else:
            may_reschedule = job["reschedules"] < self.settings.max_reschedules
        end, has_output = (ending, failover, detail), profile.outputs > 0
        sequence = self.settings.sequence(self.scenario, end, has_output, may_reschedule)
        return PassedMilestone(job, run, profile, sequence)

    def _batches(self, progress: Iterable[PassedMilestone]) -> list[StatusBatch]:
        groups: defaultdict[tuple[int, int, StatusSequence], dict[int, int]] = defaultdict(dict)
        done_at = {}
        for job, run, profile, sequence in progress:
            id_, attempt, _, milestone, at, _, _, failover = run[:8]
            if not profile.local:
                groups[milestone, attempt, sequence][id_] = at
            if failover and milestone == Milestone.ENDS:
                rng, wrapper = self.scenario.rng(job["key"], attempt), self.scenario.grid.wrapper
                done_at[id_] = at + wrapper.failover_time.draw(rng, "failover time")
        batches = []
        for (milestone, attempt, sequence), times in sorted(groups.items(), key=lambda x: x[0][0]):
            step, reports = sequence.by_milestone[milestone]
            if any(
                report.status is Report.COMPLETED for report in reports
            ):  # Done waits for failover
                batches.append(StatusBatch(attempt, step, reports[:-1], times))
                step, reports = step + len(reports) - 1, reports[-1:]
                times = {job: done_at[job] for job in times}
            if reports:
                batches.append(StatusBatch(attempt, step, reports, times))
        return batches

    async def _relay(
        self,
        known: dict[tuple[int, ...], list[PassedMilestone]],
        tx: Transaction,
        current: list[Row],
    ) -> None:
        progress = [each for job in current for each in known.get(job[:], ())]
        if self.settings.diracx_url:
            await tx.execute_many(_SEND_OUT, entries_of(self._batches(progress)))
        reached = defaultdict(list)
        for each in progress:
            reached[each.run["milestone"]].append(each)
        steps = (_start_import, _start_payload, _start_export, self._finish)
        for milestone, step in zip(Milestone, steps, strict=True):
            if milestone in reached:
                await step(tx, reached[milestone])

    async def _finish(self, tx: Transaction, ended: list[PassedMilestone]) -> None:
        done = [each for each in ended if each.sequence.outcome is RunOutcome.DONE]
        uploaded = [each for each in ended if each.run["ending"] == Ending.SUCCESS]
        await tx.move(OutputFile.EXPORTING, OutputFile.DONE, _ids(uploaded), by="job")
        changes = [
            change(each.job, exit_code=0, due=tx.now if each.profile.auto_remove else None)
            for each in done
        ]
        await jobs.end(tx, (Job.EXPORTING,), Job.DONE, changes)
        await transfers.inject(tx, [each.job["id"] for each in done if self._injects(each.job)])

        again = [
            self._next_run(tx, each)
            for each in ended
            if each.sequence.outcome is RunOutcome.RESCHEDULED
        ]
        await jobs.end(tx, jobs.IN_A_SLOT, Job.RETRY, again)
        failed = [
            change(each.job, exit_code=each.run["exit_code"] or None, reason=_error(each))
            for each in ended
            if each.sequence.outcome is RunOutcome.FAILED
        ]
        await jobs.end(tx, jobs.IN_A_SLOT, Job.ERROR, failed)

    def _injects(self, job: Row) -> bool:
        return self.settings.injects(self.scenario, job["key"], job["attempt"])

    def _next_run(self, tx: Transaction, ended: PassedMilestone) -> dict[str, object]:
        job = ended.job
        restages, reschedules, due = job["restages"], job["reschedules"], tx.now
        if ended.run["ending"] == Ending.CACHE_MISS:
            reason, restages = "input was evicted from the cache", restages + 1
        else:
            due += self.settings.delay(reschedules)
            reason, reschedules = ended.sequence.cause, reschedules + 1
        return change(job, reason=reason, due=due, restages=restages, reschedules=reschedules)


def _ids(progress: list[PassedMilestone]) -> list[int]:
    return [each.job["id"] for each in progress]


def _error(ended: PassedMilestone) -> str:
    return crs_error(ended.run["ending"], ended.sequence, ended.run["exit_code"])


def crs_error(ending: Ending, sequence: StatusSequence, code: int | None) -> str:
    """The reason of a job that its wrapper has failed."""
    kind = _CRS_ERRORS.get(ending, "execution (50)")
    return f"{kind}: {sequence.cause}" + (f", exit code {code}" if code else "")


async def _start_import(tx: Transaction, started: list[PassedMilestone]) -> None:
    changes = [change(each.job, site=each.run["site"]) for each in started]
    await tx.move_each(Job.SUBMITTED, Job.IMPORTING, changes)
    missed = [each.run["detail"] for each in started if each.run["ending"] == Ending.CACHE_MISS]
    await tx.move(
        InputFile.READY, InputFile.MISS, [f for files in missed for f in json.loads(files)]
    )
    available = [each for each in started if each.run["ending"] != Ending.CACHE_MISS]
    await tx.move((InputFile.NULL, InputFile.READY), InputFile.IMPORTING, _ids(available), by="job")


async def _start_payload(tx: Transaction, imported: list[PassedMilestone]) -> None:
    await tx.move(InputFile.IMPORTING, InputFile.DONE, _ids(imported), by="job")
    await tx.move(Job.IMPORTING, Job.RUNNING, _ids(imported))


async def _start_export(tx: Transaction, executed: list[PassedMilestone]) -> None:
    await tx.move(Job.RUNNING, Job.EXPORTING, _ids(executed))
    missing = [each for each in executed if each.run["ending"] == Ending.MISSING_OUTPUT]
    await tx.move(OutputFile.NULL, OutputFile.NOT_FOUND, _ids(missing), by="job")
    await tx.move(OutputFile.NULL, OutputFile.FOUND, _ids(executed), by="job")
    await tx.move(OutputFile.FOUND, OutputFile.EXPORTING, _ids(executed), by="job")
