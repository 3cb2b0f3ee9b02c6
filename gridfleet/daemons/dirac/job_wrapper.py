"""The job wrapper: relays what happens in each slot to CRS and to the DiracX status service.

Condor fixed each run's timeline at the match, so this daemon's downtime delays only the telling.
"""

import json
from functools import partial
from sqlite3 import Row
from typing import NamedTuple

from gridfleet.common.retry import Waits
from gridfleet.common.settings import Count, Share, setting
from gridfleet.common.states import JOB, InputFile, Job, OutputFile, Report, among
from gridfleet.common.store.transaction import IDS, Transaction, change, ids
from gridfleet.common.units import NEVER
from gridfleet.daemons.base import Daemon, DaemonSettings
from gridfleet.daemons.dirac import outbox
from gridfleet.daemons.dirac.script import Circumstances, Fate, Script, script
from gridfleet.daemons.grid import condor
from gridfleet.daemons.grid.diracx import Line
from gridfleet.daemons.grid.timeline import Ending, Failover, Milestone
from gridfleet.daemons.model import jobs, tasks, transfers
from gridfleet.daemons.model.tasks import Profile

SOURCE = "JobWrapper"

_FIRST_STEP = 10
_IN_A_SLOT = (Job.IMPORTING, Job.RUNNING, Job.EXPORTING)
_TIME_OF = {milestone: milestone.name.lower() for milestone in Milestone}
_IN_CONDOR = f"""
    SELECT * FROM job WHERE id IN {IDS} AND +state IN {among(jobs.IN_CONDOR)} AND error IS NULL
"""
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
    injection_failure_rate: Share = setting(0, "Jobs that leave their transfers to PostJob.")
    diracx_url: outbox.ServerUrl = setting(
        "", "A DiracX server to which a live fleet also sends the wrapper's reports."
    )


class Progress(NamedTuple):
    """A job, its run in Condor, and the milestones that are yet to be relayed."""

    job: Row
    run: Row
    profile: Profile
    script: Script
    passed: list[Milestone]


class JobWrapper(Daemon[JobWrapperSettings]):
    """Imports, runs and exports; reports every step to the status service."""

    name = "job_wrapper"
    listens = (condor.PROGRESS,)

    async def cycle(self) -> int:
        rows, now = await self.grid.condor.progress()
        if not rows:
            return NEVER
        runs = {(run["job"], run["attempt"]): (run, _passed(run, now)) for run in rows}
        progress: dict[int, Progress] = {}

        async def read(tx: Transaction, current: list[Row]) -> None:
            task_of = await tasks.of(tx, current)
            for job in current:
                if news := runs.get((job["id"], job["attempt"])):
                    profile = task_of[job["task"]].profile
                    progress[job["id"]] = self._progress(job, profile, *news)

        await self.session.batch("read", JOB, _IN_CONDOR, read, ids=ids(rows, "job"))
        # DIRAC first: should we die before CRS is told, the same reports are simply sent again.
        await self.grid.diracx.report([line for p in progress.values() for line in self._lines(p)])
        relay = partial(self._relay, progress)
        await self.session.batch("relay", JOB, _IN_CONDOR, relay, ids=list(progress))
        reached = [(*key, passed[-1]) for key, (_, passed) in runs.items()]
        await self.grid.condor.acknowledge_progress(reached)
        return NEVER

    def _progress(self, job: Row, profile: Profile, run: Row, passed: list[Milestone]) -> Progress:
        ending = Ending(run["ending"])
        if ending is Ending.CACHE_MISS:
            may_reschedule = job["restages"] < profile.max_tries
        else:
            may_reschedule = job["reschedules"] < self.settings.max_reschedules
        circumstances = Circumstances(
            ending,
            run["failover"] and Failover(run["failover"]),
            run["detail"] if ending is Ending.WATCHDOG else None,
            self.world.grid.wrapper.sandbox_lfns,
            profile.outputs > 0,
            self.settings.reschedule_after_watchdog,
            may_reschedule,
        )
        # The end of a run that was cut short is submitd's to tell.
        told = [each for each in passed if each is not Milestone.ENDS or not run["cut"]]
        return Progress(job, run, profile, script(circumstances), told)

    def _lines(self, progress: Progress) -> list[Line]:
        job, run, profile, (entries, _, _), passed = progress
        if profile.local:
            return []
        lines = []
        for step, (milestone, status, minor, application) in enumerate(entries, start=_FIRST_STEP):
            if milestone in passed:
                at = run[_TIME_OF[milestone]]
                if status is Report.DONE and run["failover"]:
                    luck = self.world.luck(job["key"], job["attempt"])
                    at += self.world.grid.wrapper.failover_time.draw(luck, "failover time")
                line = Line(job["id"], job["attempt"], at, step, status, minor, application, SOURCE)
                lines.append(line)
        return lines

    async def _relay(self, known: dict[int, Progress], tx: Transaction, current: list[Row]) -> None:
        progress = [
            p for job in current if (p := known[job["id"]]).job["attempt"] == job["attempt"]
        ]
        if self.settings.diracx_url:
            await outbox.post(tx, [line for each in progress for line in self._lines(each)])
        steps = (_start_import, _start_payload, _start_export, self._finish)
        for milestone, step in zip(Milestone, steps, strict=True):
            if concerned := [each for each in progress if milestone in each.passed]:
                await step(tx, concerned)

    async def _finish(self, tx: Transaction, ended: list[Progress]) -> None:
        done = [each for each in ended if each.script.fate is Fate.DONE]
        uploaded = [each for each in ended if each.run["ending"] == Ending.SUCCESS]
        await tx.move(OutputFile.EXPORTING, OutputFile.DONE, _ids(uploaded), by="job")
        changes = [
            change(each.job, exit_code=0, due=tx.now if each.profile.auto_remove else None)
            for each in done
        ]
        await jobs.end(tx, (Job.EXPORTING,), Job.DONE, changes)
        await transfers.inject(tx, [each.job["id"] for each in done if self._injects(each.job)])

        again = [self._again(tx, each) for each in ended if each.script.fate is Fate.RESCHEDULED]
        await jobs.end(tx, _IN_A_SLOT, Job.RETRY, again)
        failed = [
            change(each.job, exit_code=each.run["exit_code"] or None, reason=_error(each))
            for each in ended
            if each.script.fate is Fate.FAILED
        ]
        await jobs.end(tx, _IN_A_SLOT, Job.ERROR, failed)

    def _injects(self, job: Row) -> bool:
        luck = self.world.luck(job["key"], job["attempt"])
        fails = luck.happens("injection", self.settings.injection_failure_rate)
        return job["node"] is not None and not fails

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


def _passed(run: Row, now: int) -> list[Milestone]:
    return [
        milestone
        for milestone, column in _TIME_OF.items()
        if milestone > run["relayed"] and run[column] is not None and run[column] <= now
    ]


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
