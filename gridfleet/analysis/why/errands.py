"""What keeps a run going besides its work: see `ERRANDS`. And the jobs' status in DIRAC."""

from functools import partial

from gridfleet.analysis.finish import ERRANDS
from gridfleet.analysis.why.answers import Cause, Verdict
from gridfleet.analysis.why.outages import Outage, having, of_service, on_link
from gridfleet.analysis.why.scene import Hold, Rule, Rules, Scene, always, listed, turn
from gridfleet.common.states import JOB, REPORT, Report, among
from gridfleet.common.units import NEVER
from gridfleet.daemons.arrivals import Arrivals
from gridfleet.daemons.aso.fts_monitor import FtsMonitor
from gridfleet.daemons.crs.submitd import Submitd
from gridfleet.daemons.dirac.job_wrapper import JobWrapper
from gridfleet.daemons.dirac.stalled_job_agent import StalledJobAgent
from gridfleet.daemons.grid.condor import Condor
from gridfleet.daemons.grid.diracx import Diracx
from gridfleet.daemons.grid.fts import Fts
from gridfleet.daemons.grid.lanes import ACTIVE, OPEN
from gridfleet.daemons.wmcore.operator import Operator
from gridfleet.daemons.world.faults import Effect, FaultKind

# While its job is live, a report only follows it.
_OUTLIVED = f"""
    SELECT r.id, r.state, job.since,
           EXISTS (SELECT 1 FROM withdrawal WHERE job = r.id) AS withdrawn,
           r.id IN (SELECT json_extract(line, '$[0]') FROM diracx_inbox) AS coming
    FROM report r CROSS JOIN job ON job.id = r.id
    WHERE r.id IN (
        SELECT id FROM report
        WHERE state IN {among((*REPORT.live, Report.FAILED))} AND due IS NOT NULL
        EXCEPT SELECT id FROM job WHERE state IN {among(JOB.live)} AND due IS NOT NULL)
      AND job.error IS NULL
"""
_ABANDONED = f"""
    SELECT d.id, iif(f.phase = {ACTIVE} AND NOT d.cancel, f.ends, 0), d.cancel, f.lane
    FROM (SELECT * FROM {ERRANDS["copy"]}) d LEFT JOIN fts_file f ON f.id = d.id AND f.{OPEN}
"""


def rules(scene: Scene) -> Rules:
    arriving = Cause(Verdict.WAITING, "arriving", "more work is still to arrive", Arrivals.name)
    acting = turn(Operator.name, "carry out the scenario's actions")
    withdrawing = _cancelling(scene, Condor.name, turn(Submitd.name, "take it out of Condor"))
    delivery = _delivery(scene)
    patience = scene.settings(StalledJobAgent).failed_after
    yield Rule("stream", f"SELECT id, due FROM {ERRANDS['stream']}", always(Hold(arriving)))
    yield Rule("action", f"SELECT id, due FROM {ERRANDS['action']}", always(acting))
    yield Rule("withdrawal", "SELECT job AS id, 0 FROM withdrawal", always(withdrawing))
    yield Rule("message", "SELECT id, due FROM diracx_inbox", always(delivery))
    yield Rule("outgoing", f"SELECT id, 0 FROM {ERRANDS['outgoing']}", partial(_outgoing, scene))
    yield Rule("copy", _ABANDONED, partial(_abandoned, scene))

    def outlived(state: int, withdrawn: bool, coming: bool) -> Hold:
        if coming:
            return delivery._replace(until=NEVER)
        if withdrawn or state == Report.FAILED:
            return turn(Submitd.name, "settle its end with DIRAC")
        return turn(StalledJobAgent.name, "close it, since its job's last report was lost")

    yield Rule(
        "report",
        f"""SELECT id, iif(withdrawn OR state = {Report.FAILED}, 0, since + {patience}),
                   state, withdrawn, coming FROM ({_OUTLIVED})""",
        outlived,
    )


def _delivery(scene: Scene) -> Hold:
    if outage := Outage(of_service(scene, Diracx.name), scene.now):
        return Hold(outage.cause("status reports wait", Diracx.name), outage.end)
    return Hold(Cause(Verdict.WAITING, "reporting", "a status report is on its way", Diracx.name))


def _outgoing(scene: Scene) -> Hold:
    reason = "the outside DiracX server has not taken these status reports"
    remedy = "see that daemons.job_wrapper.diracx_url answers; only a live fleet sends to it"
    return Hold(Cause(Verdict.WAITING, "outside-server", reason, JobWrapper.name, remedy), NEVER)


def _abandoned(scene: Scene, cancel: bool, link: str | None) -> Hold:
    if link is None:
        return turn(FtsMonitor.name, "learn that FTS has ended it")
    if cancel:
        return _cancelling(scene, Fts.name, turn(FtsMonitor.name, "cancel it in FTS"))
    effect = "copies that timed out and were not cancelled are still in FTS"
    if outage := Outage(
        having(Effect.HANG, on_link(scene, Fts.name, *link.split("->"))), scene.now
    ):
        return Hold(outage.cause(effect, Fts.name, escapes=True))
    remedy, settings = "cancel them", ("daemons.fts_monitor.cancel_on_timeout=true",)
    return Hold(Cause(Verdict.WAITING, "abandoned-copy", effect, Fts.name, remedy, settings))


def _cancelling(scene: Scene, service: str, otherwise: Hold) -> Hold:
    refusing = [
        fault.name
        for fault in scene.scenario.faults_of(FaultKind.FAILED_CANCEL)
        if fault.aims_at(service) and fault.at <= scene.now < fault.end
    ]
    if not refusing:
        return otherwise
    reason = f"{service} refuses to cancel (fault {listed(refusing)}), and is asked until it does"
    return Hold(Cause(Verdict.BLOCKED, "cancel-refused", reason, otherwise.cause.daemon), NEVER)
