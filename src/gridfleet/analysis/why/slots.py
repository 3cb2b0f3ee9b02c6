"""Why a job has no slot."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

from gridfleet.analysis.metrics import compute_outages
from gridfleet.analysis.why.context import Blocker, WhyContext, fillers, listed
from gridfleet.analysis.why.outages import Outage
from gridfleet.analysis.why.results import Cause, CauseVerdict
from gridfleet.common.phases import Phase
from gridfleet.common.units import NEVER, show_duration
from gridfleet.services.condor import Condor
from gridfleet.settings.faults import Effect
from gridfleet.settings.sites import host_of
from gridfleet.settings.work import JobWork

_IN_SLOTS = f"""
    SELECT site, (SELECT name FROM task WHERE id = task), jobs, ends FROM (
        SELECT r.site, job.task, count(*) AS jobs, min(r.ends) AS ends
        FROM condor_run r CROSS JOIN job ON job.id = r.job WHERE r.phase = {Phase.ACTIVE}
        GROUP BY r.site, job.task)
"""


def nowhere_to_run(context: WhyContext, kind: str, work: JobWork, daemon: str) -> Blocker:
    """Site lists that allow no site with slots."""
    whitelist, farm = work.site_whitelist, context.scenario.farm
    hosts = sorted(set(map(host_of, whitelist)).intersection(farm).difference(work.site_blacklist))
    lists: dict[str, list[str]]
    if hosts:
        code, reason = "disk-only", f"its whitelist has only {listed(whitelist)}, which runs no job"
        remedy = f"whitelist {listed(hosts)} as well as its _Disk"
        lists = {"site_whitelist": [*whitelist, *hosts]}
    else:
        code, reason = "no-site", "its site lists leave no site that has slots"
        remedy = f"allow a site that runs jobs: {listed(farm) or 'there is none'}"
        lists = {"site_whitelist": [], "site_blacklist": []} if farm else {}
    settings = context.entry_setting(kind, work.name, **lists)
    return Blocker(Cause(CauseVerdict.IMPOSSIBLE, code, reason, daemon, remedy, settings), NEVER)


class Slots:
    def __init__(self, context: WhyContext) -> None:
        self._context = context
        self._outages: dict[str, Outage] = {}

    def outage(self, site: str) -> Outage:
        """What hangs a site. An outage that fails jobs does not keep them from starting."""
        if site not in self._outages:
            context = self._context
            hangs = compute_outages(context.scenario, site, Effect.HANG)
            self._outages[site] = Outage(hangs, context.now)
        return self._outages[site]

    def shortage(self, sites: Sequence[str]) -> Blocker | None:
        """Why none of these sites starts a job, or None if one would."""
        farm, (taken, frees) = self._context.scenario.farm, self._use
        closed = [outage for site in sites if (outage := self.outage(site))]
        working = [site for site in sites if not self.outage(site)]
        if any(taken[site].total() < farm[site] for site in working):
            return None
        until = min([*(outage.end for outage in closed), *(frees[site] for site in working)])
        if not working:
            outage = Outage((fault for each in closed for fault in each.faults), self._context.now)
            effect, timeout = "no job runs there", self._context.scenario.grid.condor.idle_timeout
            if timeout < NEVER:
                effect += f", and one that is idle for {show_duration(timeout)} is removed"
            cause = outage.cause(effect, Condor.name, escapes=min(until, timeout) < NEVER)
            return Blocker(cause, until)
        holders = sum((taken[site] for site in working), Counter[str]())
        reason = f"every slot at {listed(working)} is taken, by {fillers(holders)}"
        if closed:
            reason += f", and {listed(dict.fromkeys(map(str, closed)), 1)}"
        remedy = "more slots or more sites; a higher priority or queue share only changes who waits"
        return Blocker(
            Cause(CauseVerdict.BLOCKED, "sites-full", reason, Condor.name, remedy), until
        )

    @cached_property
    def _use(self) -> tuple[dict[str, Counter[str]], dict[str, int]]:
        """By site: the slots that each task holds, and when the first comes free."""
        taken: defaultdict[str, Counter[str]] = defaultdict(Counter)
        frees: defaultdict[str, int] = defaultdict(lambda: NEVER)
        for site, task, jobs, ends in self._context.tuples(_IN_SLOTS):
            taken[site][task] += jobs
            frees[site] = min(frees[site], ends)
        return taken, frees
