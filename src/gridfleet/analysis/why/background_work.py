"""What keeps a run going besides its work: `BACKGROUND_WORK`, and open statuses in DIRAC."""

from functools import partial

from gridfleet.analysis.verdict import BACKGROUND_WORK
from gridfleet.analysis.why.context import (
    Blocker,
    Cause,
    CauseVerdict,
    Rule,
    Rules,
    WhyContext,
    blocked,
    first_few,
    next_cycle,
    waiting,
)
from gridfleet.analysis.why.outages import Outage, having, of_service, on_link
from gridfleet.analysis.why.transfers import SHARES
from gridfleet.common.phases import Phase
from gridfleet.common.states import JOB, REPORT, Report, among
from gridfleet.common.units import NEVER
from gridfleet.core.arrivals import Arrivals
from gridfleet.daemons.fts_monitor import FtsMonitor
from gridfleet.daemons.job_wrapper import JobWrapper
from gridfleet.daemons.operator import Operator
from gridfleet.daemons.stalled_job_agent import StalledJobAgent
from gridfleet.daemons.submitd import Submitd
from gridfleet.services.condor import Condor
from gridfleet.services.diracx import Diracx
from gridfleet.services.fts import Fts
from gridfleet.services.slot_queue import OPEN
from gridfleet.settings.faults import Effect, FaultKind

# While its job is live, a report only follows it.
_REPORTS_OF_ENDED_JOBS = f"""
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
    SELECT d.id, iif(f.phase = {Phase.ACTIVE} AND NOT d.cancel, iif({SHARES}, {NEVER}, f.ends), 0),
           d.cancel, f.lane
    FROM (SELECT * FROM {BACKGROUND_WORK["copy"]}) d
    LEFT JOIN fts_file f ON f.id = d.id AND f.{OPEN}
"""


def rules(context: WhyContext) -> Rules:
    arriving = Cause(
        CauseVerdict.WAITING, "arriving", "more work is still to arrive", Arrivals.name
    )
    acting = next_cycle(Operator.name, "carry out the scenario's actions")
    withdrawing = _cancelling(
        context, Condor.name, next_cycle(Submitd.name, "take it out of Condor")
    )
    delivery = _delivery(context)
    patience = context.settings(StalledJobAgent).failed_after
    yield Rule("stream", f"SELECT id, due FROM {BACKGROUND_WORK['stream']}", Blocker(arriving))
    yield Rule("action", f"SELECT id, due FROM {BACKGROUND_WORK['action']}", acting)
    yield Rule("withdrawal", "SELECT job AS id, 0 FROM withdrawal", withdrawing)
    yield Rule("message", "SELECT id, due FROM diracx_inbox", delivery)
    yield Rule("outgoing", f"SELECT id, 0 FROM {BACKGROUND_WORK['outgoing']}", _outgoing)
    yield Rule("copy", _ABANDONED, partial(_abandoned, context))

    def left_open(state: int, withdrawn: bool, coming: bool) -> Blocker:
        if coming:
            return delivery._replace(until=NEVER)
        if withdrawn or state == Report.FAILED:
            return next_cycle(Submitd.name, "settle its end with DIRAC")
        return next_cycle(StalledJobAgent.name, "close it, since its job's last report was lost")

    yield Rule(
        "report",
        f"""SELECT id, iif(withdrawn OR state = {Report.FAILED}, 0, since + {patience}),
                   state, withdrawn, coming FROM ({_REPORTS_OF_ENDED_JOBS})""",
        left_open,
    )


def _delivery(context: WhyContext) -> Blocker:
    if outage := Outage(of_service(context, Diracx.name), context.now):
        return Blocker(outage.cause("status reports wait", Diracx.name), outage.end)
    return waiting("reporting", "a status report is on its way", Diracx.name)


def _outgoing() -> Blocker:
    reason = "the outside DiracX server has not taken these status reports"
    remedy = "see that daemons.job_wrapper.diracx_url answers; only a live fleet sends to it"
    return waiting("outside-server", reason, JobWrapper.name, remedy, until=NEVER)


def _abandoned(context: WhyContext, cancel: bool, link: str | None) -> Blocker:
    if link is None:
        return next_cycle(FtsMonitor.name, "learn that FTS has ended it")
    if cancel:
        return _cancelling(context, Fts.name, next_cycle(FtsMonitor.name, "cancel it in FTS"))
    effect = "copies that timed out and were not cancelled are still in FTS"
    if outage := Outage(
        having(Effect.HANG, on_link(context, Fts.name, *link.split("->"))), context.now
    ):
        return Blocker(outage.cause(effect, Fts.name, escapes=True))
    remedy, settings = "cancel them", ("daemons.fts_monitor.cancel_on_timeout=true",)
    return waiting("abandoned-copy", effect, Fts.name, remedy, settings)


def _cancelling(context: WhyContext, service: str, otherwise: Blocker) -> Blocker:
    refusing = [
        each.fault.name
        for each in context.scenario.calendars_of(FaultKind.FAILED_CANCEL)
        if each.fault.has_target(service) and each.at(context.now)
    ]
    if not refusing:
        return otherwise
    reason = (
        f"{service} refuses to cancel (fault {first_few(refusing)}), and is asked until it does"
    )
    return blocked("cancel-refused", reason, otherwise.cause.daemon, until=NEVER)
