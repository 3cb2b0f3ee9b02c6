"""What transfers wait for."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial

from gridfleet.analysis.why.context import (
    Blocker,
    Cause,
    CauseVerdict,
    Rule,
    Rules,
    WhyContext,
    blocked,
    first_few,
    largest_first,
    looping,
    next_cycle,
    owner_acts,
    rows_in,
)
from gridfleet.analysis.why.outages import Outage, having, on_link
from gridfleet.analysis.why.retries import cooloff, into_outage
from gridfleet.common.formatting import all_of
from gridfleet.common.phases import Phase
from gridfleet.common.states import TRANSFER, Node, Transfer
from gridfleet.common.units import MINUTE, NEVER, show_duration, spell_size
from gridfleet.core.eligibility import HAS_A_WRITER
from gridfleet.daemons.asynch_transfer import AsynchTransfer
from gridfleet.daemons.fts_monitor import FtsMonitor, FtsMonitorSettings
from gridfleet.daemons.post_job import PostJob
from gridfleet.daemons.retry_manager import RetryManager
from gridfleet.services.fts import ACTIVITY, Fts
from gridfleet.services.slot_queue import OPEN
from gridfleet.settings.faults import Effect, FaultKind
from gridfleet.settings.grid import bottleneck, link_name

_NEW = f"""
    SELECT id, due, {HAS_A_WRITER} FROM transfer t WHERE state = {Transfer.NEW} AND due IS NOT NULL
"""
_HAS_RESULT = f"""
    SELECT t.id, 0 FROM dropbox_output o
    CROSS JOIN transfer t ON t.id = o.transfer AND t.attempt = o.attempt
    WHERE t.state = {Transfer.ACQUIRED} AND t.due IS NOT NULL
"""
_IN_DROPBOX = f"""
    SELECT t.id, t.job, d.id AS fts_id, d.fts_job, +d.submitted AS submitted
    FROM transfer t CROSS JOIN dropbox_input d
      ON d.file = t.file AND d.transfer = t.id AND d.attempt = t.attempt AND NOT +d.reported
    WHERE t.state = {Transfer.ACQUIRED} AND t.due IS NOT NULL
"""
_UNSUBMITTED = f"SELECT id, 0 FROM ({_IN_DROPBOX}) WHERE submitted IS NULL"
_NODE_DEADLINE = f"""
    SELECT n.deadline FROM job CROSS JOIN node n ON n.id = job.node
    WHERE job.id = t.job AND n.state = {Node.TRANSFERRING}
"""
_IN_FLIGHT = f"""
    SELECT task.name, count(*) FROM fts_file f
    CROSS JOIN transfer t ON t.id = f.transfer CROSS JOIN task ON task.id = t.task
    WHERE {OPEN} AND lane = :lane AND phase = {Phase.ACTIVE} GROUP BY task.name
"""
_SHARERS = """
    SELECT task.name, count(*) FROM fts_progress p CROSS JOIN fts_file f USING (id)
    CROSS JOIN transfer t ON t.id = f.transfer CROSS JOIN task ON task.id = t.task
    WHERE bottleneck = :id AND mark IS NOT NULL GROUP BY task.name
"""
_MORE_BANDWIDTH = "raise that bandwidth in [[links]], or spread the files out"

SHARES = "f.id IN (SELECT id FROM fts_progress)"
"""The file `f` has bytes to move through a bottleneck, so its end depends on the other copies."""


def rules(context: WhyContext) -> Rules:
    failing = cache(partial(_failing, context))

    def retried(error: str | None, source: str, to: str, attempt: int, due: int) -> Blocker:
        if (outage := failing(source, to)) and due < outage.end:
            return into_outage(context, TRANSFER, outage, attempt, due)
        return cooloff(RetryManager.name, error)

    yield Rule("transfer", _NEW, _new)
    yield Rule("transfer", _HAS_RESULT, owner_acts(Transfer.ACQUIRED))
    yield Rule("transfer", _UNSUBMITTED, next_cycle(AsynchTransfer.name, "hand it to FTS"))
    yield Rule("transfer", _copies(context.settings(FtsMonitor)), partial(_in_fts, context))
    if context.settings(AsynchTransfer).pick_up_retry:
        yield Rule("transfer", rows_in(Transfer.RETRY, "0"), _picked_up)
    else:
        # Rounded up, so that many rows share their facts and are judged together.
        due = f"(due / {MINUTE} + 1) * {MINUTE}" if context.scenario.faults else "0"
        columns = f"due, reason, source, destination, attempt, {due}"
        yield Rule("transfer", rows_in(Transfer.RETRY, columns), retried)


def _copies(monitor: FtsMonitorSettings) -> str:
    """The query for transfers that FTS has. Its facts are the arguments of `_in_fts`."""
    if exact := monitor.earliest_timeout == monitor.latest_timeout:
        timeout = f"min(submitted + {monitor.earliest_timeout}, {NEVER})"
    else:  # a lower bound: the other files of its FTS job may yet put it off
        since = "coalesce(last_change, submitted)" if monitor.timeout_restarts else "submitted"
        timeout = f"""
            SELECT min({since} + {monitor.timeout}, {NEVER},
                       coalesce(first_start, submitted) + {monitor.job_timeout})
            FROM ({ACTIVITY.format(job="fts_job", file="fts_id")})"""
    return f"""
        WITH copy AS (
            SELECT t.id, t.job, f.lane, f.phase, coalesce(f.ends, {NEVER}) AS ends,
                   {SHARES} AS shares,
                   ({timeout}) AS timeout, coalesce(({_NODE_DEADLINE}), {NEVER}) AS deadline
            FROM ({_IN_DROPBOX}) t CROSS JOIN fts_file f ON f.id = t.fts_id
            WHERE t.submitted IS NOT NULL)
        SELECT id, iif(phase = {Phase.QUEUED} OR shares, {NEVER}, min(ends, timeout, deadline)),
               lane AS link,
               iif(timeout <= :now, {Phase.ENDED}, phase) AS phase,
               job IS NOT NULL AS awaited,
               shares,
               CASE WHEN phase = {Phase.QUEUED} OR shares THEN NULL
                    WHEN deadline < min(ends, timeout) THEN '{PostJob.name}'
                    WHEN {exact:d} AND timeout < ends THEN '{FtsMonitor.name}' END AS gives_up
        FROM copy"""


def _failing(context: WhyContext, source: str, destination: str) -> Outage:
    return Outage(having(Effect.FAIL, on_link(context, Fts.name, source, destination)), context.now)


def _new(has_a_writer: bool) -> Blocker:
    if not has_a_writer:
        return owner_acts(Transfer.NEW)
    reason = "FTS still has an earlier copy to the same destination file, which has one writer"
    return blocked("earlier-copy", reason, FtsMonitor.name, until=NEVER)


def _picked_up() -> Blocker:
    reason = "asynch_transfer takes RETRY transfers too, so it is tried again with no cooloff"
    remedy, settings = "let it cool off", ("daemons.asynch_transfer.pick_up_retry=false",)
    return looping("no-cooloff", reason, AsynchTransfer.name, remedy, settings)


def _in_fts(
    context: WhyContext, link: str, phase: int, awaited: bool, shares: bool, gives_up: str | None
) -> Blocker:
    if phase >= Phase.ENDED:
        return next_cycle(FtsMonitor.name, "report how its copy ended, or time it out")
    ends = link.split("->")
    faults, settings = on_link(context, Fts.name, *ends), context.scenario.link(*ends)
    sharing = _sharing(context, *ends)
    if outage := Outage(having(Effect.HANG, faults), context.now):
        timers = [context.settings(FtsMonitor).earliest_timeout, settings.queue_timeout]
        timers += [context.settings(PostJob).timeout] if awaited else []
        cause = outage.cause("copies hang", FtsMonitor.name, escapes=min(timers) < NEVER)
    elif phase == Phase.QUEUED:
        taken = Counter(dict(context.tuples(_IN_FLIGHT, lane=link)))
        slots = all_of(settings.slots_per_link, "slot")
        reason = f"copies of {largest_first(taken)} take {slots} of {link}"
        remedy = "raise slots_per_link, in grid.fts or for this link"
        if sharing:
            reason, remedy = f"{reason}, and {sharing}", _MORE_BANDWIDTH
        cause = Cause(CauseVerdict.BLOCKED, "link-full", reason, FtsMonitor.name, remedy)
    elif shares and sharing:
        reason = f"FTS is copying it, and {sharing}"
        cause = Cause(
            CauseVerdict.BLOCKED, "bandwidth-shared", reason, FtsMonitor.name, _MORE_BANDWIDTH
        )
    else:
        slow = dict.fromkeys(
            each.fault.name
            for each in context.scenario.calendars_of(FaultKind.SLOW_LINK)
            if each.fault.on(*ends) and each.at(context.now)
        )
        reason = "FTS is copying it"
        if slow:
            reason += f" over a slow link (fault {first_few(slow)})"
        cause = Cause(CauseVerdict.WAITING, "copying", reason, FtsMonitor.name)
    return Blocker(_given_up(context, cause, gives_up) if gives_up else cause, relayed=True)


def _sharing(context: WhyContext, source: str, destination: str) -> str | None:
    """Says who shares a link's bandwidth, if several copies do."""
    if (place := bottleneck(context.scenario.links, source, destination)) is None:
        return None
    sharers, entry = (
        Counter(dict(context.tuples(_SHARERS, id=place))),
        context.scenario.links[place],
    )
    if sharers.total() < 2:
        return None
    return (
        f"{sharers.total():,} copies share the {spell_size(entry.bandwidth or NEVER)} a second of "
        f"{link_name(entry.source, entry.destination)}: {largest_first(sharers)}"
    )


def _given_up(context: WhyContext, cause: Cause, daemon: str) -> Cause:
    """A timer runs out before the copy ends."""
    timeout = show_duration(dict(context.scenario.settings_of(daemon))["timeout"])
    return replace(
        cause,
        daemon=daemon,
        reason=f"{cause.reason}; {daemon} gives up first, after {timeout}",
        remedy=cause.remedy or f"raise daemons.{daemon}.timeout",
    )
