"""What jobs wait for: a place in the queue, tape, a slot, their payload, or an operator."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, cached_property, partial

from gridfleet.analysis.metrics import compute_outages
from gridfleet.analysis.why.context import (
    Blocker,
    Cause,
    CauseVerdict,
    Dependency,
    Rule,
    Rules,
    WhyContext,
    blocked,
    first_few,
    impossible,
    largest_first,
    looping,
    next_cycle,
    owner_acts,
    resting,
    waiting,
)
from gridfleet.analysis.why.outages import Outage, having, of_service
from gridfleet.common.formatting import all_of, counted
from gridfleet.common.phases import Phase
from gridfleet.common.states import InputFile, Job, Node, Report, among
from gridfleet.common.units import NEVER, show_duration, spell_size
from gridfleet.core.jobs import IN_CONDOR
from gridfleet.core.queue_shares import HEAD_OF_QUEUE, JobTally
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
from gridfleet.settings.grid import host_of
from gridfleet.settings.work import JobSpec, JobWork

_THRASHING = 2
"""After this many evictions of a job's input, the cache is taken to be too small."""

_SUBMITD_IS_TO = {
    Job.QUEUED: "tell DIRAC of it",
    Job.SUBMITTED: Submitd.owns[Job.SUBMITTED],
    Job.DONE: "remove it",
}
_DUE = f"SELECT id, due, state FROM job WHERE state IN {among(_SUBMITD_IS_TO)} AND due < {NEVER}"
_FAILED_IN_DIRAC = f"""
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
_SET_ASIDE_FILES = f"""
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
_HAS_TIME_LIMIT = f"r.cut IS '{Interruption.RAN_TOO_LONG}'"
_MATCHED = f"""
    SELECT job.id, coalesce(r.news, r.lost, {NEVER}), r.site,
           CASE WHEN r.news <= :now THEN 'news' WHEN r.news IS NULL AND r.lost <= :now THEN 'lost'
                WHEN {_FROZEN} THEN 'frozen' END, {_HAS_TIME_LIMIT}
    {_RUNS} AND r.phase != {Phase.QUEUED} AND coalesce(r.site, r.lost) IS NOT NULL
"""
_IMPORTING = f"""
    SELECT job.id, coalesce(r.news, {NEVER}), r.site, r.cluster, r.started, {_HAS_TIME_LIMIT}
    {_RUNS} AND r.phase = {Phase.ACTIVE} AND coalesce(r.imported, r.ends) > :now AND r.news > :now
"""
_SILENT = f"""
    SELECT job.id, {NEVER}, r.silent_until >= {NEVER}, {_HAS_TIME_LIMIT},
           (SELECT json_extract(profile, '$.local') FROM task WHERE id = job.task)
    FROM condor_run r CROSS JOIN job ON r.job = job.id AND r.attempt = job.attempt
    WHERE {_FROZEN} AND +job.state IN {among(IN_CONDOR)} AND job.error IS NULL
"""
_EXTERNAL = f"""
    SELECT job.id, {NEVER}, job.state = {Job.SUBMITTED}, e.watched
    FROM external_job e CROSS JOIN job ON job.id = e.job
    WHERE +job.state IN {among(IN_CONDOR)} AND job.due IS NOT NULL
"""
_NEEDS_OPERATOR = f"""
    SELECT id, min(since + {{held_limit}}, {NEVER}), state, EXISTS (
        SELECT 1 FROM node WHERE id = job.node AND state = {Node.RUNNING} AND +job = job.id)
    FROM job WHERE state IN ({Job.CREATED}, {Job.HELD}) AND due IS NULL
"""
_AHEAD = f"""
    SELECT task.name, count(*) FROM job CROSS JOIN task ON task.id = job.task
    WHERE job.state IN ({Job.STAGING}, {Job.SUBMITTED}) AND job.due IS NOT NULL AND job.pool = :pool
    GROUP BY task.name
"""

_IN_SLOTS = f"""
    SELECT site, (SELECT name FROM task WHERE id = task), jobs, ends FROM (
        SELECT r.site, job.task, count(*) AS jobs, min(r.ends) AS ends
        FROM condor_run r CROSS JOIN job ON job.id = r.job WHERE r.phase = {Phase.ACTIVE}
        GROUP BY r.site, job.task)
"""


def rules(context: WhyContext) -> Rules:
    slots, submitd = _Slots(context), partial(next_cycle, Submitd.name)
    queues, limit = _Queues(context, slots), context.settings(PostJob).held_limit
    yield Rule("job", _DUE, lambda state: submitd(_SUBMITD_IS_TO[state]))
    yield Rule("job", _FAILED_IN_DIRAC, submitd("end it, now that DIRAC has failed it"))
    heads = ", ".join(map(str, queues.admissible()))
    yield Rule("job", f"SELECT id, 0 FROM job WHERE id IN ({heads})", owner_acts(Job.QUEUED))
    yield Rule("job", f"SELECT id, 0, pool {_QUEUED} AND +id NOT IN ({heads})", queues.judge)
    nowhere = "pool IN (SELECT id FROM pool WHERE sites = '[]')"
    yield Rule("job", f"SELECT id, 0, task {_QUEUED} AND {nowhere}", partial(_no_site, context))
    yield Rule("job", _RECALLS, partial(_on_tape, context))
    yield Rule("job", _RESTAGED, partial(_thrashing, context))
    yield Rule("job", _IDLE, partial(_idle, context, slots))
    yield Rule("job", _MATCHED, partial(_matched, slots))
    if any(each.can_hang for each in context.scenario.storage_outages.values()):
        yield Rule("job", _IMPORTING, partial(_storage_hangs, context))
    yield Rule("job", _SILENT, partial(_frozen, context))
    yield Rule("job", _EXTERNAL, partial(_external, context))
    yield Rule("job", _NEEDS_OPERATOR.format(held_limit=limit), partial(_needs_operator, limit))
    yield Dependency("job", "input_file", _SET_ASIDE_FILES)


class _Slots:
    def __init__(self, context: WhyContext) -> None:
        self._context = context
        self._outages: dict[str, Outage] = {}
        self._closure = cache(lambda site: Outage(context.scenario.closures(site), context.now))

    def outage(self, site: str) -> Outage:
        """What hangs the jobs that run at a site."""
        if site not in self._outages:
            context = self._context
            hangs = compute_outages(context.scenario, site, Effect.HANG)
            self._outages[site] = Outage(hangs, context.now)
        return self._outages[site]

    def shortage(self, sites: Sequence[str]) -> Blocker | None:
        """Why none of these sites starts a job, or None if one would."""
        farm, (taken, frees) = self._context.scenario.farm, self._use
        closed = [outage for site in sites if (outage := self._closure(site))]
        working = [site for site in sites if not self._closure(site)]
        if any(taken[site].total() < farm[site] for site in working):
            return None
        until = min([*(outage.end for outage in closed), *(frees[site] for site in working)])
        if not working:
            outage = Outage((c for each in closed for c in each.calendars), self._context.now)
            effect = "no job starts there"
            timeout = self._context.scenario.grid.condor.idle_timeout
            if timeout < NEVER:
                effect += f", and one that is idle for {show_duration(timeout)} is removed"
            cause = outage.cause(effect, Condor.name, escapes=min(until, timeout) < NEVER)
            return Blocker(cause, until)
        holders = sum((taken[site] for site in working), Counter[str]())
        reason = f"every slot at {first_few(working)} is taken, by {largest_first(holders)}"
        if closed:
            reason += f", and {first_few(dict.fromkeys(map(str, closed)), 1)}"
        remedy = "more slots or more sites; a higher priority or queue share only changes who waits"
        return blocked("sites-full", reason, Condor.name, remedy, until=until)

    @cached_property
    def _use(self) -> tuple[dict[str, Counter[str]], dict[str, int]]:
        """By site: the slots that each task holds, and when the first comes free."""
        taken: defaultdict[str, Counter[str]] = defaultdict(Counter)
        frees: defaultdict[str, int] = defaultdict(lambda: NEVER)
        for site, task, jobs, ends in self._context.tuples(_IN_SLOTS):
            taken[site][task] += jobs
            frees[site] = min(frees[site], ends)
        return taken, frees


class _Queues:
    def __init__(self, context: WhyContext, slots: _Slots) -> None:
        self._context = context
        self._slots = slots
        settings = context.settings(Submitd)
        rows = context.rows(JobTally.QUERY)
        self._tally = JobTally(rows, context.scenario, settings.q_empty, settings.q_full)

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
        places = f"are taken by {largest_first(ahead)}" if ahead else "go to others"
        reason = (
            f"submitd keeps {counted(self._tally.target(sites), 'job')} staging or idle for "
            f"{first_few(sites)}, and those places {places}"
        )
        remedy = "raise daemons.submitd.q_empty and q_full, or the priority of its queue"
        return blocked("queue-limit", reason, Submitd.name, remedy, until=NEVER)

    @cached_property
    def _sites(self) -> dict[int, list[str]]:
        return {pool: json.loads(text) for pool, text in self._context.tuples("SELECT * FROM pool")}


def _no_site(context: WhyContext, task: int) -> Blocker:
    ((kind, name),) = context.tuples("SELECT kind, name FROM task WHERE id = :id", id=task)
    key = "tasks" if kind == TaskKind.CRAB else "jobs"
    for entry in getattr(context.scenario, key):
        if entry.name == name or entry.makes(name):
            return nowhere_to_run(context, key, entry, Submitd.name)
    return nowhere_to_run(context, key, JobSpec(name=name), Submitd.name)


def _on_tape(context: WhyContext, phase: int | None) -> Blocker:
    if phase not in (Phase.QUEUED, Phase.ACTIVE):
        return owner_acts(Job.STAGING)
    if outage := Outage(having(Effect.HANG, of_service(context, Hpss.name)), context.now):
        return Blocker(outage.cause("no file comes from tape", Hpss.name), outage.end)
    if phase == Phase.ACTIVE:
        return waiting("recalling", "its input is read from tape", Submitd.name, relayed=True)
    drives = all_of(context.scenario.grid.hpss.drives, "drive")
    reason = f"its input is on tape, and other recalls keep {drives} busy"
    return blocked("drives-busy", reason, Hpss.name, "raise grid.hpss.drives", until=NEVER)


def _thrashing(context: WhyContext) -> Blocker:
    cache = context.scenario.grid.hpss.cache
    reason = f"its input keeps being evicted from the {spell_size(cache)} tape cache before it runs"
    remedy = "stage less far ahead, by daemons.submitd.q_empty and q_full, or enlarge the cache"
    settings = ("grid.hpss.cache=unlimited",)
    return looping("tape-thrash", reason, None, remedy, settings)


def _idle(context: WhyContext, slots: _Slots, cluster: int) -> Blocker:
    ((ad,),) = context.tuples("SELECT ad FROM condor_cluster WHERE id = :id", id=cluster)
    if not (shortage := slots.shortage(read_ad(ad).sites)):
        return next_cycle(Condor.name, "match it")
    query = f"SELECT min(queued) FROM condor_run WHERE phase = {Phase.QUEUED} AND cluster = :id"
    ((oldest,),) = context.tuples(query, id=cluster)
    expiry = oldest + context.scenario.grid.condor.idle_timeout
    return shortage._replace(until=min(shortage.until, expiry))


def _matched(slots: _Slots, site: str, event: str | None, limited: bool) -> Blocker | None:
    if event == "news":
        return owner_acts(Job.RUNNING)
    if event == "lost":
        return next_cycle(Submitd.name, "learn that Condor has lost it")
    if outage := slots.outage(site):
        return Blocker(outage.cause("no job runs there", Condor.name, escapes=limited))
    if event == "frozen":
        return None
    return waiting("running", "it is running", JobWrapper.name, relayed=True)


def _storage_hangs(
    context: WhyContext, site: str, cluster: int, started: int, limited: bool
) -> Blocker | None:
    """Every site that holds some block of its input is out: it waits for the first to be back."""
    ((ad,),) = context.tuples("SELECT ad FROM condor_cluster WHERE id = :id", id=cluster)
    if (reads := read_ad(ad).reads) is None:
        return None
    where = {"dataset": reads.dataset, "time": started}
    for block in reads.blocks or [None]:
        holders = [name for (name,) in context.tuples(HOLDERS, block=block, **where)]
        outages = [
            Outage(context.scenario.site_calendars(name, SiteResource.STORAGE), context.now)
            for name in holders or [reads.site or site]
        ]
        if all(outages) and (hung := [o for o in outages if having(Effect.HANG, o.calendars)]):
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
        return blocked("frozen", reason, daemon, "`gridfleet job kill`")
    if limited:
        reason += ", and Condor removes it once it has run for too long"
        return blocked("frozen", reason, Condor.name, "`gridfleet job kill`")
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


def _external(context: WhyContext, unstarted: bool, watched: bool) -> Blocker:
    reason = f"it is for a wrapper outside gridfleet to {'start' if unstarted else 'finish'} it"
    if watched and not unstarted and _has_stall_timers(context):
        reason += ", or for stalled_job_agent to fail it for its silence"
    remedy = "send its reports to the DiracX routes of `gridfleet serve` or `up`"
    return waiting("outside-wrapper", reason, None, remedy)


def _needs_operator(held_limit: int, state: int, has_node: bool) -> Blocker:
    if state == Job.CREATED:
        reason, remedy = "nobody has submitted it", "`gridfleet job submit`"
        return resting("unsubmitted", reason, None, remedy)
    if has_node and held_limit < NEVER:
        reason = f"Condor has held it, and PostJob kills it after {show_duration(held_limit)}"
        return waiting("held", reason, PostJob.name)
    remedy = "`gridfleet job reset` and then `job submit`, or `job kill`"
    settings = ("daemons.post_job.held_limit=7m",) if has_node else ()
    return resting("held", "Condor has held it", None, remedy, settings)


def nowhere_to_run(context: WhyContext, kind: str, work: JobWork, daemon: str) -> Blocker:
    """Site lists that allow no site with slots."""
    whitelist, farm = work.site_whitelist, context.scenario.farm
    hosts = sorted(set(map(host_of, whitelist)).intersection(farm).difference(work.site_blacklist))
    lists: dict[str, list[str]]
    if hosts:
        code, reason = (
            "disk-only",
            f"its whitelist has only {first_few(whitelist)}, which runs no job",
        )
        remedy = f"whitelist {first_few(hosts)} as well as its _Disk"
        lists = {"site_whitelist": [*whitelist, *hosts]}
    else:
        code, reason = "no-site", "its site lists leave no site that has slots"
        remedy = f"allow a site that runs jobs: {first_few(farm) or 'there is none'}"
        lists = {"site_whitelist": [], "site_blacklist": []} if farm else {}
    settings = context.entry_setting(kind, work.name, **lists)
    return impossible(code, reason, daemon, remedy, settings)
