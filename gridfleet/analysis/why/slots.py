"""Why a job has no slot."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

from gridfleet.analysis.stalls import compute_outages
from gridfleet.analysis.why.answers import Cause, Verdict
from gridfleet.analysis.why.outages import Outage
from gridfleet.analysis.why.scene import Hold, Scene, fillers, listed
from gridfleet.common.units import NEVER, show_duration
from gridfleet.daemons.grid.condor import Condor
from gridfleet.daemons.grid.negotiator import BUSY
from gridfleet.daemons.model.work import Computing
from gridfleet.daemons.world.faults import Effect
from gridfleet.daemons.world.sites import host_of

_IN_SLOTS = f"""
    SELECT site, (SELECT name FROM task WHERE id = task), jobs, ends FROM (
        SELECT r.site, job.task, count(*) AS jobs, min(r.ends) AS ends
        FROM condor_run r CROSS JOIN job ON job.id = r.job WHERE r.phase = {BUSY}
        GROUP BY r.site, job.task)
"""


def nowhere_to_run(scene: Scene, kind: str, work: Computing, daemon: str) -> Hold:
    """Site lists that allow no site with slots."""
    whitelist, farm = work.site_whitelist, scene.scenario.farm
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
    settings = scene.entry_setting(kind, work.name, **lists)
    return Hold(Cause(Verdict.IMPOSSIBLE, code, reason, daemon, remedy, settings), NEVER)


class Slots:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._outages: dict[str, Outage] = {}

    def outage(self, site: str) -> Outage:
        """What hangs a site. An outage that fails jobs does not keep them from starting."""
        if site not in self._outages:
            scene = self._scene
            hangs = compute_outages(scene.scenario, site, Effect.HANG)
            self._outages[site] = Outage(hangs, scene.now)
        return self._outages[site]

    def shortage(self, sites: Sequence[str]) -> Hold | None:
        """Why none of these sites starts a job, or None if one would."""
        farm, (taken, frees) = self._scene.scenario.farm, self._use
        closed = [outage for site in sites if (outage := self.outage(site))]
        working = [site for site in sites if not self.outage(site)]
        if any(taken[site].total() < farm[site] for site in working):
            return None
        until = min([*(outage.end for outage in closed), *(frees[site] for site in working)])
        if not working:
            outage = Outage((fault for each in closed for fault in each.faults), self._scene.now)
            effect, timeout = "no job runs there", self._scene.scenario.grid.condor.idle_timeout
            if timeout < NEVER:
                effect += f", and one that is idle for {show_duration(timeout)} is removed"
            cause = outage.cause(effect, Condor.name, escapes=min(until, timeout) < NEVER)
            return Hold(cause, until)
        holders = sum((taken[site] for site in working), Counter[str]())
        reason = f"every slot at {listed(working)} is taken, by {fillers(holders)}"
        if closed:
            reason += f", and {listed(dict.fromkeys(map(str, closed)), 1)}"
        remedy = "more slots or more sites; a higher priority or queue share only changes who waits"
        return Hold(Cause(Verdict.BLOCKED, "sites-full", reason, Condor.name, remedy), until)

    @cached_property
    def _use(self) -> tuple[dict[str, Counter[str]], dict[str, int]]:
        """By site: the slots that each task holds, and when the first comes free."""
        taken: defaultdict[str, Counter[str]] = defaultdict(Counter)
        frees: defaultdict[str, int] = defaultdict(lambda: NEVER)
        for site, task, jobs, ends in self._scene.tuples(_IN_SLOTS):
            taken[site][task] += jobs
            frees[site] = min(frees[site], ends)
        return taken, frees
