"""What transfers wait for."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial

from gridfleet.analysis.why.context import (
    Blocker,
    Rule,
    Rules,
    WhyContext,
    always,
    fillers,
    listed,
    turn,
)
from gridfleet.analysis.why.outages import Outage, having, on_link
from gridfleet.analysis.why.results import Cause, CauseVerdict
from gridfleet.analysis.why.retries import cooloff, into_outage
from gridfleet.common.phases import Phase
from gridfleet.common.states import Node, Transfer
from gridfleet.common.units import MINUTE, NEVER, show_duration
from gridfleet.core.eligibility import HAS_A_WRITER
from gridfleet.daemons.asynch_transfer import AsynchTransfer
from gridfleet.daemons.fts_monitor import FtsMonitor
from gridfleet.daemons.post_job import PostJob
from gridfleet.daemons.reporter import Reporter
from gridfleet.daemons.retry_manager import RetryManager
from gridfleet.services.fts import ACTIVITY, Fts
from gridfleet.services.slot_queue import OPEN
from gridfleet.settings.faults import Effect, FaultKind

_NEW = f"""
    SELECT id, due, {HAS_A_WRITER} FROM transfer t WHERE state = {Transfer.NEW} AND due IS NOT NULL
"""
_ANSWERED = f"""
    SELECT t.id, 0 FROM dropbox_output o
    CROSS JOIN transfer t ON t.id = o.transfer AND t.attempt = o.attempt
    WHERE t.state = {Transfer.ACQUIRED} AND t.due IS NOT NULL
"""
_HANDED_OVER = f"""
    FROM transfer t CROSS JOIN dropbox_input d
    ON d.file = t.file AND d.transfer = t.id AND d.attempt = t.attempt AND NOT +d.reported
    {{}} WHERE t.state = {Transfer.ACQUIRED} AND t.due IS NOT NULL
"""
_UNSUBMITTED = f"SELECT t.id, 0 {_HANDED_OVER.format('')} AND +d.submitted IS NULL"
_IN_FTS = f"""
    SELECT t.id, f.lane, f.phase, f.started, coalesce(f.ends, {NEVER}) AS ends, d.submitted,
           d.id AS fts_id, d.fts_job,
           coalesce((SELECT n.deadline FROM job CROSS JOIN node n ON n.id = job.node
                     WHERE job.id = t.job AND n.state = {Node.TRANSFERRING}), {NEVER}) AS deadline,
           t.job IS NOT NULL AS awaited
    {_HANDED_OVER.format("CROSS JOIN fts_file f ON f.id = d.id")} AND +d.submitted IS NOT NULL
"""
_IN_FLIGHT = f"""
    SELECT task.name, count(*) FROM fts_file f
    CROSS JOIN transfer t ON t.id = f.transfer CROSS JOIN task ON task.id = t.task
    WHERE {OPEN} AND lane = :lane AND phase = {Phase.ACTIVE} GROUP BY task.name
"""
_COOLING_OFF = f"FROM transfer WHERE state = {Transfer.RETRY} AND due IS NOT NULL"


def rules(context: WhyContext) -> Rules:
    monitor = context.settings(FtsMonitor)
    fixed = monitor.least_patience == monitor.most_patience
    timeout = f"min(submitted + {monitor.least_patience}, {NEVER})"
    if not fixed:  # it is no sooner than this, and the files of its job may yet put it off
        since = "coalesce(last_change, submitted)" if monitor.timeout_restarts else "submitted"
        timeout = f"""(
            SELECT min({since} + {monitor.timeout}, {NEVER},
                       coalesce(first_start, submitted) + {monitor.job_timeout})
            FROM ({ACTIVITY.format(job="fts_job", file="fts_id")}))"""
    yield Rule("transfer", _NEW, _new)
    yield Rule("transfer", _ANSWERED, always(turn(Reporter.name, "read its result")))
    yield Rule("transfer", _UNSUBMITTED, always(turn(AsynchTransfer.name, "hand it to FTS")))
    yield Rule(
        "transfer",
        f"""SELECT id, iif(phase = {Phase.QUEUED}, {NEVER}, min(ends, {timeout}, deadline)), lane,
                   iif({timeout} <= :now, {Phase.ENDED}, phase), awaited,
                   CASE WHEN phase = {Phase.QUEUED} THEN NULL
                        WHEN deadline < min(ends, {timeout}) THEN '{PostJob.name}'
                        WHEN {fixed} AND {timeout} < ends THEN '{FtsMonitor.name}' END
            FROM ({_IN_FTS})""",
        partial(_in_fts, context),
    )
    if context.settings(AsynchTransfer).pick_up_retry:
        yield Rule("transfer", f"SELECT id, 0 {_COOLING_OFF}", _picked_up)
    else:
        outage = cache(partial(_failing, context))
        yield Rule(
            "transfer",
            f"""SELECT id, due, reason, source, destination, attempt,
                       {f"(due / {MINUTE} + 1) * {MINUTE}" if context.scenario.faults else 0}
                {_COOLING_OFF}""",
            lambda error, source, to, attempt, due: (
                into_outage(
                    context, "transfer", outage(source, to), attempt, due, RetryManager.name
                )
                if outage(source, to) and due < outage(source, to).end
                else cooloff(RetryManager.name, error)
            ),
        )


def _failing(context: WhyContext, source: str, destination: str) -> Outage:
    return Outage(having(Effect.FAIL, on_link(context, Fts.name, source, destination)), context.now)


def _new(has_a_writer: bool) -> Blocker:
    if not has_a_writer:
        return turn(AsynchTransfer.name, "acquire it")
    reason = "FTS still has an earlier copy to the same destination file, which has one writer"
    return Blocker(Cause(CauseVerdict.BLOCKED, "earlier-copy", reason, FtsMonitor.name), NEVER)


def _picked_up() -> Blocker:
    reason = "asynch_transfer takes RETRY transfers too, so it is tried again with no cooloff"
    remedy, settings = "let it cool off", ("daemons.asynch_transfer.pick_up_retry=false",)
    return Blocker(
        Cause(CauseVerdict.LOOPING, "no-cooloff", reason, AsynchTransfer.name, remedy, settings)
    )


def _in_fts(
    context: WhyContext, link: str, phase: int, awaited: bool, gives_up: str | None
) -> Blocker:
    if phase >= Phase.ENDED:
        return turn(FtsMonitor.name, "report how its copy ended, or time it out")
    ends = link.split("->")
    faults, settings = on_link(context, Fts.name, *ends), context.scenario.link(*ends)
    if outage := Outage(having(Effect.HANG, faults), context.now):
        timers = [context.settings(FtsMonitor).least_patience, settings.queue_timeout]
        timers += [context.settings(PostJob).timeout] if awaited else []
        cause = outage.cause("copies hang", FtsMonitor.name, escapes=min(timers) < NEVER)
    elif phase == Phase.QUEUED:
        taken = Counter(dict(context.tuples(_IN_FLIGHT, lane=link)))
        reason = f"all {settings.slots_per_link:,} slots of {link} are taken, by {fillers(taken)}"
        remedy = "raise slots_per_link, in grid.fts or for this link"
        cause = Cause(CauseVerdict.BLOCKED, "link-full", reason, FtsMonitor.name, remedy)
    else:
        slow = [
            fault.name
            for fault in context.scenario.faults_of(FaultKind.SLOW_LINK)
            if fault.on(*ends) and fault.at <= context.now < fault.end
        ]
        reason = f"FTS is copying it{f' over a slow link (fault {listed(slow)})' * bool(slow)}"
        cause = Cause(CauseVerdict.WAITING, "copying", reason, FtsMonitor.name)
    return Blocker(_given_up(context, cause, gives_up) if gives_up else cause, relayed=True)


def _given_up(context: WhyContext, cause: Cause, daemon: str) -> Cause:
    """A timer runs out before the copy ends."""
    timeout = show_duration(dict(context.scenario.settings_of(daemon))["timeout"])
    return replace(
        cause,
        daemon=daemon,
        reason=f"{cause.reason}; {daemon} gives up first, after {timeout}",
        remedy=cause.remedy or f"raise daemons.{daemon}.timeout",
    )
