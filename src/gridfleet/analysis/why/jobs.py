"""What jobs wait for: a place in the queue, tape, a slot, their payload, or a person."""

import json
from collections import Counter
from functools import cached_property, partial

from gridfleet.analysis.why.context import (
    Blocker,
    Dependency,
    Rule,
    Rules,
    WhyContext,
    always,
    fillers,
    listed,
    turn,
)
from gridfleet.analysis.why.outages import Outage, having, of_service
from gridfleet.analysis.why.results import Cause, CauseVerdict
from gridfleet.analysis.why.slots import Slots, nowhere_to_run
from gridfleet.common.phases import Phase
from gridfleet.common.states import InputFile, Job, Node, Report, among
from gridfleet.common.units import NEVER, show_duration, spell_size
from gridfleet.core.jobs import IN_CONDOR
from gridfleet.core.queue_shares import HEAD_OF_QUEUE, Tally
from gridfleet.core.tasks import TaskKind
from gridfleet.daemons.job_wrapper import JobWrapper
from gridfleet.daemons.post_job import PostJob
from gridfleet.daemons.stalled_job_agent import StalledJobAgent
from gridfleet.daemons.submitd import Submitd
from gridfleet.services.condor import Condor
from gridfleet.services.hpss import Hpss
from gridfleet.services.job_run import Interruption, read_ad
from gridfleet.services.negotiator import HOLDERS
from gridfleet.settings.faults import Effect, SiteResource
from gridfleet.settings.work import JobSpec

_THRASHING = 2
"""Evictions of one job's input that are no longer bad luck."""

_SUBMITD_IS_TO = {
    Job.CREATED: "queue it",
    Job.QUEUED: "tell DIRAC of it",
    Job.SUBMITTED: "hand it to Condor",
    Job.RETRY: "queue it again",
    Job.DONE: "remove it",
}
_DUE = f"SELECT id, due, state FROM job WHERE state IN {among(_SUBMITD_IS_TO)} AND due < {NEVER}"
_GIVEN_UP = f"""
    SELECT job.id, 0 FROM report r CROSS JOIN job ON job.id = r.id AND job.attempt = r.attempt
    WHERE r.state = {Report.FAILED} AND r.due IS NOT NULL AND +job.state IN {among(IN_CONDOR)}
"""
_QUEUED = f"FROM job INDEXED BY job_queued WHERE state = {Job.QUEUED} AND due = {NEVER}"
_RECALLS = f"""
    SELECT job.id, iif(r.phase = {Phase.ACTIVE}, r.ends, 0), r.phase FROM job
    CROSS JOIN input_file f ON f.job = job.id
    LEFT JOIN hpss_request q ON q.file = f.id AND q.attempt = f.attempt
    LEFT JOIN hpss_recall r ON r.id = q.recall
    WHERE job.state = {Job.STAGING} AND job.due IS NOT NULL
      AND f.tape AND f.state != {InputFile.READY} AND f.error IS NULL
"""
_BAD_FILES = f"""
    SELECT f.id, f.job FROM input_file f CROSS JOIN job ON job.id = f.job
    WHERE f.error IS NOT NULL AND job.state = {Job.STAGING}
"""
_RESTAGED = f"""
    SELECT id, {NEVER} FROM job
    WHERE state IN ({Job.STAGING}, {Job.SUBMITTED}, {Job.RETRY}) AND due IS NOT NULL
      AND restages >= {_THRASHING}
"""
_RUNS = f"""
    FROM job CROSS JOIN condor_run r ON r.job = job.id AND r.attempt = job.attempt
    WHERE job.state IN {among(IN_CONDOR)} AND job.due = {NEVER}
"""
_FROZEN = f"r.phase = {Phase.ACTIVE} AND r.silent_from <= :now AND :now < r.silent_until"
_IDLE = f"""
    SELECT job.id, 0, r.cluster {_RUNS} AND job.state = {Job.SUBMITTED} AND r.phase = {Phase.QUEUED}
"""
_LIMITED = f"r.cut IS '{Interruption.RAN_TOO_LONG}'"
_MATCHED = f"""
    SELECT job.id, coalesce(r.news, r.lost, {NEVER}), r.site,
           CASE WHEN r.news <= :now THEN 'news' WHEN r.news IS NULL AND r.lost <= :now THEN 'lost'
                WHEN {_FROZEN} THEN 'frozen' END, {_LIMITED}
    {_RUNS} AND r.phase != {Phase.QUEUED} AND coalesce(r.site, r.lost) IS NOT NULL
"""
_IMPORTING = f"""
    SELECT job.id, coalesce(r.news, {NEVER}), r.site, r.cluster, r.started, {_LIMITED}
    {_RUNS} AND r.phase = {Phase.ACTIVE} AND coalesce(r.imported, r.ends) > :now AND r.news > :now
"""
_SILENT = f"""
    SELECT job.id, {NEVER}, r.silent_until >= {NEVER}, {_LIMITED},
           (SELECT json_extract(profile, '$.local') FROM task WHERE id = job.task)
    FROM condor_run r CROSS JOIN job ON r.job = job.id AND r.attempt = job.attempt
    WHERE {_FROZEN} AND +job.state IN {among(IN_CONDOR)} AND job.error IS NULL
"""
_OUTSIDE = f"""
    SELECT job.id, {NEVER}, job.state = {Job.SUBMITTED}, e.watched
    FROM external_job e CROSS JOIN job ON job.id = e.job
    WHERE +job.state IN {among(IN_CONDOR)} AND job.due IS NOT NULL
"""
_RESTING = f"""
    SELECT id, min(since + {{held_limit}}, {NEVER}), state, EXISTS (
        SELECT 1 FROM node WHERE id = job.node AND state = {Node.RUNNING} AND +job = job.id)
    FROM job WHERE state IN ({Job.CREATED}, {Job.HELD}) AND due IS NULL
"""
_AHEAD = f"""
    SELECT task.name, count(*) FROM job CROSS JOIN task ON task.id = job.task
    WHERE job.state IN ({Job.STAGING}, {Job.SUBMITTED}) AND job.due IS NOT NULL AND job.pool = :pool
    GROUP BY task.name
"""


def rules(context: WhyContext) -> Rules:
    slots, submitd = Slots(context), partial(turn, Submitd.name)
    queues, limit = _Queues(context, slots), context.settings(PostJob).held_limit
    yield Rule("job", _DUE, lambda state: submitd(_SUBMITD_IS_TO[state]))
    yield Rule("job", _GIVEN_UP, always(submitd("end it, now that DIRAC has failed it")))
    heads = ", ".join(map(str, queues.admissible()))
    yield Rule("job", f"SELECT id, 0 FROM job WHERE id IN ({heads})", always(submitd("admit it")))
    yield Rule("job", f"SELECT id, 0, pool {_QUEUED} AND +id NOT IN ({heads})", queues.judge)
    nowhere = "pool IN (SELECT id FROM pool WHERE sites = '[]')"
    yield Rule("job", f"SELECT id, 0, task {_QUEUED} AND {nowhere}", partial(_siteless, context))
    yield Rule("job", _RECALLS, partial(_on_tape, context))
    yield Rule("job", _RESTAGED, partial(_thrashing, context))
    yield Rule("job", _IDLE, partial(_idle, context, slots))
    yield Rule("job", _MATCHED, partial(_matched, slots))
    if having(Effect.HANG, context.scenario.storage_outages):
        yield Rule("job", _IMPORTING, partial(_storage_hangs, context))
    yield Rule("job", _SILENT, partial(_frozen, context))
    yield Rule("job", _OUTSIDE, partial(_outside, context))
    yield Rule("job", _RESTING.format(held_limit=limit), partial(_resting, limit))
    yield Dependency("job", "input_file", _BAD_FILES)


class _Queues:
    def __init__(self, context: WhyContext, slots: Slots) -> None:
        self._context = context
        self._slots = slots
        settings = context.settings(Submitd)
        rows = context.rows(Tally.QUERY)
        self._tally = Tally(rows, context.scenario, settings.q_empty, settings.q_full)

    def admissible(self) -> list[int]:
        return [
            job
            for pool in self._tally.backlog
            for queue, count in self._tally.places(pool, self._sites[pool]).items()
            for (job,) in self._context.tuples(HEAD_OF_QUEUE, pool=pool, queue=queue, count=count)
        ]

    def judge(self, pool: int) -> Blocker | None:
        """If the jobs ahead of these have no slot, that is the root cause."""
        if not (sites := self._sites[pool]):
            return None
        if shortage := self._slots.shortage(sites):
            return shortage._replace(until=NEVER)
        ahead = Counter(dict(self._context.tuples(_AHEAD, pool=pool)))
        reason = (
            f"submitd keeps {self._tally.target(sites):,} jobs staging or idle for {listed(sites)}"
            f", and those places {f'are taken by {fillers(ahead)}' if ahead else 'go to others'}"
        )
        remedy = "raise daemons.submitd.q_empty and q_full, or the priority of its queue"
        return Blocker(
            Cause(CauseVerdict.BLOCKED, "queue-limit", reason, Submitd.name, remedy), NEVER
        )

    @cached_property
    def _sites(self) -> dict[int, list[str]]:
        return {pool: json.loads(text) for pool, text in self._context.tuples("SELECT * FROM pool")}


def _siteless(context: WhyContext, task: int) -> Blocker:
    ((kind, name),) = context.tuples("SELECT kind, name FROM task WHERE id = :id", id=task)
    key = "tasks" if kind == TaskKind.CRAB else "jobs"
    for entry in getattr(context.scenario, key):
        if entry.name == name or entry.makes(name):
            return nowhere_to_run(context, key, entry, Submitd.name)
    return nowhere_to_run(context, key, JobSpec(name=name), Submitd.name)


def _on_tape(context: WhyContext, phase: int | None) -> Blocker:
    if phase not in (Phase.QUEUED, Phase.ACTIVE):
        return turn(Submitd.name, "ask HPSS for its input, or hear the answer")
    if outage := Outage(having(Effect.HANG, of_service(context, Hpss.name)), context.now):
        return Blocker(outage.cause("no file comes from tape", Hpss.name), outage.end)
    if phase == Phase.ACTIVE:
        cause = Cause(
            CauseVerdict.WAITING, "recalling", "its input is read from tape", Submitd.name
        )
        return Blocker(cause, relayed=True)
    reason = f"its input is on tape, and all {context.scenario.grid.hpss.drives:,} drives are busy"
    cause = Cause(CauseVerdict.BLOCKED, "drives-busy", reason, Hpss.name, "raise grid.hpss.drives")
    return Blocker(cause, NEVER)


def _thrashing(context: WhyContext) -> Blocker:
    cache = context.scenario.grid.hpss.cache
    reason = f"its input keeps being evicted from the {spell_size(cache)} tape cache before it runs"
    remedy = "stage less far ahead, by daemons.submitd.q_empty and q_full, or enlarge the cache"
    settings = ("grid.hpss.cache=unlimited",)
    return Blocker(Cause(CauseVerdict.LOOPING, "tape-thrash", reason, None, remedy, settings))


def _idle(context: WhyContext, slots: Slots, cluster: int) -> Blocker:
    ((ad,),) = context.tuples("SELECT ad FROM condor_cluster WHERE id = :id", id=cluster)
    if not (shortage := slots.shortage(read_ad(ad).sites)):
        return turn(Condor.name, "match it")
    query = f"SELECT min(queued) FROM condor_run WHERE phase = {Phase.QUEUED} AND cluster = :id"
    ((oldest,),) = context.tuples(query, id=cluster)
    expiry = oldest + context.scenario.grid.condor.idle_timeout
    return shortage._replace(until=min(shortage.until, expiry))


def _matched(slots: Slots, site: str, turning_point: str | None, limited: bool) -> Blocker | None:
    if turning_point == "news":
        return turn(JobWrapper.name, "report what it has done in its slot")
    if turning_point == "lost":
        return turn(Submitd.name, "learn that Condor has lost it")
    if outage := slots.outage(site):
        return Blocker(outage.cause("no job runs there", Condor.name, escapes=limited))
    if turning_point == "frozen":
        return None
    return Blocker(
        Cause(CauseVerdict.WAITING, "running", "it is running", JobWrapper.name), relayed=True
    )


def _storage_hangs(
    context: WhyContext, site: str, cluster: int, started: int, limited: bool
) -> Blocker | None:
    """Every replica of some part of its input is out, and it waits for the first to be back."""
    ((ad,),) = context.tuples("SELECT ad FROM condor_cluster WHERE id = :id", id=cluster)
    if (reads := read_ad(ad).reads) is None:
        return None
    faults, where = context.scenario.storage_outages, {"dataset": reads.dataset, "time": started}
    for block in reads.blocks or [None]:
        holders = [name for (name,) in context.tuples(HOLDERS, block=block, **where)]
        outages = [
            Outage((f for f in faults if f.hits_site(name, SiteResource.STORAGE)), context.now)
            for name in holders or [reads.site or site]
        ]
        if all(outages) and (hung := [o for o in outages if having(Effect.HANG, o.faults)]):
            first_back = min(hung, key=lambda outage: outage.end)
            return Blocker(
                first_back.cause("its input cannot be read", Condor.name, escapes=limited)
            )
    return None


def _frozen(context: WhyContext, for_good: bool, limited: bool, local: bool) -> Blocker:
    reason = "it has frozen in its slot"
    if not local and _has_stall_timers(context):
        patience = show_duration(context.settings(StalledJobAgent).failed_after)
        reason += f", and is failed once it has been silent for {patience}"
        daemon = StalledJobAgent.name if for_good else JobWrapper.name
        return Blocker(
            Cause(CauseVerdict.BLOCKED, "frozen", reason, daemon, "`gridfleet job kill`")
        )
    if limited:
        reason += ", and Condor removes it once it has run for too long"
        return Blocker(
            Cause(CauseVerdict.BLOCKED, "frozen", reason, Condor.name, "`gridfleet job kill`")
        )
    if for_good:
        reason += " for good"
    if local:
        reason += ", and a local job is not watched by DIRAC"
    else:
        reason += ", and daemons.stalled_job_agent.stalled_after is never"
    verdict = CauseVerdict.IMPOSSIBLE if for_good else CauseVerdict.BLOCKED
    settings = ("grid.condor.stall_duration=1h",) if for_good else ()
    remedy = "`gridfleet job kill`, or let frozen runs carry on"
    return Blocker(Cause(verdict, "frozen", reason, None, remedy, settings))


def _has_stall_timers(context: WhyContext) -> bool:
    return context.settings(StalledJobAgent).stalled_after < NEVER


def _outside(context: WhyContext, unstarted: bool, watched: bool) -> Blocker:
    reason = f"it is for a wrapper outside gridfleet to {'start' if unstarted else 'finish'} it"
    if watched and not unstarted and _has_stall_timers(context):
        reason += ", or for stalled_job_agent to fail it for its silence"
    remedy = "send its reports to the DiracX routes of `gridfleet serve` or `up`"
    return Blocker(Cause(CauseVerdict.WAITING, "outside-wrapper", reason, None, remedy))


def _resting(held_limit: int, state: int, has_node: bool) -> Blocker:
    if state == Job.CREATED:
        reason, remedy = "nobody has submitted it", "`gridfleet job submit`"
        return Blocker(Cause(CauseVerdict.RESTING, "unsubmitted", reason, None, remedy), NEVER)
    if has_node and held_limit < NEVER:
        reason = f"Condor has held it, and PostJob kills it after {show_duration(held_limit)}"
        return Blocker(Cause(CauseVerdict.WAITING, "held", reason, PostJob.name))
    remedy = "`gridfleet job reset` and then `job submit`, or `job kill`"
    settings = ("daemons.post_job.held_limit=7m",) if has_node else ()
    return Blocker(
        Cause(CauseVerdict.RESTING, "held", "Condor has held it", None, remedy, settings), NEVER
    )
