"""StalledJobAgent: finds the jobs that went silent."""

from sqlite3 import Row

from gridfleet.common.settings import Duration, setting
from gridfleet.common.states import Report
from gridfleet.common.units import SECOND
from gridfleet.daemons.base import Daemon, DaemonSettings, every
from gridfleet.daemons.grid.diracx import VERDICT, Line


class StalledJobAgentSettings(DaemonSettings):
    interval: Duration = every("1h")
    stalled_after: Duration = setting("4500s", "Silence after which a job is `Stalled`.")
    failed_after: Duration = setting("11700s", "Silence after which a stalled job is `Failed`.")


class StalledJobAgent(Daemon[StalledJobAgentSettings]):
    """Marks silent jobs `Stalled` and then `Failed`, or `Running` if they are heard again."""

    name = "stalled_job_agent"
    listens = (Report.RUNNING, Report.COMPLETING)

    async def cycle(self) -> int:
        diracx, patience = self.grid.diracx, self.settings.stalled_after
        if suspects := await diracx.silent(patience):
            runs = [(job["id"], job["attempt"]) for job in suspects]
            beats = await self.grid.condor.heartbeats(runs)
            heard = {
                run: max(job["heard"], beats.get(run, job["heard"]))
                for run, job in zip(runs, suspects, strict=True)
            }
            verdicts = map(self._verdict, suspects, heard.values())
            await diracx.judge([line for line in verdicts if line], heard)
        # A stalled job stays due, since its heartbeats can come back at any time.
        return max(await diracx.next_silence(patience), self.session.now + SECOND)

    def _verdict(self, job: Row, heard: int) -> Line | None:
        now, settings = self.session.now, self.settings
        stalled = job["state"] == Report.STALLED
        step, minor, source = job["step"], job["minor"], "StalledJobAgent"
        if stalled and now - heard < settings.stalled_after:
            status, source = Report.RUNNING, "Heartbeat"
        elif stalled and now - heard >= settings.failed_after:
            status, step = Report.FAILED, VERDICT
            minor = f"Stalling for more than {settings.failed_after // SECOND} sec"
        elif not stalled and now - heard >= settings.stalled_after:
            status = Report.STALLED
        else:
            return None
        return Line(job["id"], job["attempt"], now, step, status, minor, None, source)
