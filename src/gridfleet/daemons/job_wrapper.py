"""The job wrapper: relays what happens in each slot to CRS and to the DiracX status service.

Condor fixed each run's timeline at the match, so this daemon's downtime delays only the telling.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import chain
from sqlite3 import Row
from typing import NamedTuple

from gridfleet.common.retry import Waits
from gridfleet.common.settings import Count, Share, setting
from gridfleet.common.states import InputFile, Job, OutputFile, Report, among
from gridfleet.common.store.transaction import IDS, Transaction, change
from gridfleet.common.units import NEVER
from gridfleet.core import diracx_outbox, jobs, tasks, transfers
from gridfleet.core.daemon import Daemon, DaemonSettings
from gridfleet.core.status_sequence import RunOutcome, StatusSequence, script_for
from gridfleet.core.tasks import Profile
from gridfleet.services import condor
from gridfleet.services.job_run import Ending, Milestone
from gridfleet.services.status_log import StatusBatch, lines_of

_IN_A_SLOT = (Job.IMPORTING, Job.RUNNING, Job.EXPORTING)
_IN_CONDOR = f"""
    FROM job WHERE id IN {IDS} AND +state IN {among((Job.SUBMITTED, *_IN_A_SLOT))}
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
    diracx_url: diracx_outbox.ServerUrl = setting(
        "", "A DiracX server to which a live fleet also sends the wrapper's reports."
    )


class Progress(NamedTuple):
    """A job, and one milestone that its run in Condor has passed."""

    job: Row
    run: Row
    profile: Profile
    script: StatusSequence


class JobWrapper(Daemon[JobWrapperSettings]):
    """Imports, runs and exports; reports every step to the status service."""

    name = "job_wrapper"
    owns = {
        **dict.fromkeys(_IN_A_SLOT, "report what it has done in its slot"),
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
            # The end of a run that was cut short is submitd's to tell.
            if not run["cut"] or run["milestone"] != Milestone.ENDS:
                runs[run[:2]].append(run)
        progress: dict[tuple[int, ...], list[Progress]] = {}

        async def read(tx: Transaction, current: list[Row]) -> None:
            task_of = await tasks.of(tx, current)
            for job in current:
                key, profile = job[:2], task_of[job["task"]].profile
                progress[key] = [self._progress(job, run, profile) for run in runs[key]]

        await self.batch("read", Job, _JOBS, read, ids=[job for job, _ in runs])
        # DIRAC first: should we die before CRS is told, the same reports are simply sent again.
        await self.grid.diracx.report_bursts(self._bursts(chain(*progress.values())))
        relay = partial(self._relay, progress)
        await self.batch("relay", Job, _RUNS, relay, ids=[job for job, _ in progress])
        await self.grid.condor.acknowledge_progress(passed)
        return NEVER

    def _progress(self, job: Row, run: Row, profile: Profile) -> Progress:
        ending, failover, detail = run[6:9]
        if detail and ending == Ending.CACHE_MISS:
            has_tries = job["restages"] < profile.max_tries
            detail, may_reschedule = None, self.settings.restage_after_miss and has_tries
        else:
            may_reschedule = job["reschedules"] < self.settings.max_reschedules
        script = script_for(
            ending,
            failover,
            detail,
            self.scenario.grid.wrapper.sandbox_lfns,
            profile.outputs > 0,
            self.settings.reschedule_after_watchdog,
            may_reschedule,
        )
        return Progress(job, run, profile, script)

    def _bursts(self, progress: Iterable[Progress]) -> list[StatusBatch]:
        alike: defaultdict[tuple[int, int, StatusSequence], dict[int, int]] = defaultdict(dict)
        done_at = {}
        for job, run, profile, script in progress:
            id_, attempt, _, milestone, at, _, _, failover = run[:8]
            if not profile.local:
                alike[milestone, attempt, script][id_] = at
            if failover and milestone == Milestone.ENDS:
                rng, wrapper = self.scenario.rng(job["key"], attempt), self.scenario.grid.wrapper
                done_at[id_] = at + wrapper.failover_time.draw(rng, "failover time")
        bursts = []
        for (milestone, attempt, script), times in sorted(alike.items(), key=lambda x: x[0][0]):
            step, notes = script.said_at[milestone]
            if any(note.status is Report.COMPLETED for note in notes):  # Done waits for failover
                bursts.append(StatusBatch(attempt, step, notes[:-1], times))
                step, notes = step + len(notes) - 1, notes[-1:]
                times = {job: done_at[job] for job in times}
            if notes:
                bursts.append(StatusBatch(attempt, step, notes, times))
        return bursts

    async def _relay(
        self, known: dict[tuple[int, ...], list[Progress]], tx: Transaction, current: list[Row]
    ) -> None:
        progress = [each for job in current for each in known.get(job[:], ())]
        if self.settings.diracx_url:
            await diracx_outbox.post(tx, lines_of(self._bursts(progress)))
        reached = defaultdict(list)
        for each in progress:
            reached[each.run["milestone"]].append(each)
        steps = (_start_import, _start_payload, _start_export, self._finish)
        for milestone, step in zip(Milestone, steps, strict=True):
            if milestone in reached:
                await step(tx, reached[milestone])

    async def _finish(self, tx: Transaction, ended: list[Progress]) -> None:
        done = [each for each in ended if each.script.fate is RunOutcome.DONE]
        uploaded = [each for each in ended if each.run["ending"] == Ending.SUCCESS]
        await tx.move(OutputFile.EXPORTING, OutputFile.DONE, _ids(uploaded), by="job")
        changes = [
            change(each.job, exit_code=0, due=tx.now if each.profile.auto_remove else None)
            for each in done
        ]
        await jobs.end(tx, (Job.EXPORTING,), Job.DONE, changes)
        await transfers.inject(tx, [each.job["id"] for each in done if self._injects(each.job)])

        again = [
            self._again(tx, each) for each in ended if each.script.fate is RunOutcome.RESCHEDULED
        ]
        await jobs.end(tx, _IN_A_SLOT, Job.RETRY, again)
        failed = [
            change(each.job, exit_code=each.run["exit_code"] or None, reason=_error(each))
            for each in ended
            if each.script.fate is RunOutcome.FAILED
        ]
        await jobs.end(tx, _IN_A_SLOT, Job.ERROR, failed)

    def _injects(self, job: Row) -> bool:
        rate = self.settings.injection_failure_rate
        return not (
            rate and self.scenario.rng(job["key"], job["attempt"]).happens("injection", rate)
        )

    def _again(self, tx: Transaction, ended: Progress) -> dict[str, object]:
        job, missed = ended.job, ended.run["ending"] == Ending.CACHE_MISS
        delays = self.settings.reschedule_delays
        delay = delays[min(job["reschedules"], len(delays) - 1)] if delays and not missed else 0
        return change(
            job,
            reason="input was evicted from the cache" if missed else ended.script.cause,
            due=tx.now + delay,
            restages=job["restages"] + missed,
            reschedules=job["reschedules"] + (not missed),
        )


def _ids(progress: list[Progress]) -> list[int]:
    return [each.job["id"] for each in progress]


def _error(ended: Progress) -> str:
    kind = _CRS_ERRORS.get(ended.run["ending"], "execution (50)")
    code = ended.run["exit_code"]
    return f"{kind}: {ended.script.cause}" + (f", exit code {code}" if code else "")


async def _start_import(tx: Transaction, started: list[Progress]) -> None:
    changes = [change(each.job, site=each.run["site"]) for each in started]
    await tx.move_each(Job.SUBMITTED, Job.IMPORTING, changes)
    missed = [each.run["detail"] for each in started if each.run["ending"] == Ending.CACHE_MISS]
    await tx.move(
        InputFile.READY, InputFile.MISS, [f for files in missed for f in json.loads(files)]
    )
    whole = [each for each in started if each.run["ending"] != Ending.CACHE_MISS]
    await tx.move((InputFile.NULL, InputFile.READY), InputFile.IMPORTING, _ids(whole), by="job")


async def _start_payload(tx: Transaction, imported: list[Progress]) -> None:
    await tx.move(InputFile.IMPORTING, InputFile.DONE, _ids(imported), by="job")
    await tx.move(Job.IMPORTING, Job.RUNNING, _ids(imported))


async def _start_export(tx: Transaction, executed: list[Progress]) -> None:
    await tx.move(Job.RUNNING, Job.EXPORTING, _ids(executed))
    missing = [each for each in executed if each.run["ending"] == Ending.MISSING_OUTPUT]
    await tx.move(OutputFile.NULL, OutputFile.NOT_FOUND, _ids(missing), by="job")
    await tx.move(OutputFile.NULL, OutputFile.FOUND, _ids(executed), by="job")
    await tx.move(OutputFile.FOUND, OutputFile.EXPORTING, _ids(executed), by="job")
