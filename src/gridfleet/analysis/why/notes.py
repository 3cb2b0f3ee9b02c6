"""What a reader of any answer should know."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from gridfleet.analysis.metrics import compute_outages
from gridfleet.analysis.why.context import WhyContext, fillers, listed
from gridfleet.analysis.why.outages import Outage, having
from gridfleet.common.states import JOB, NODE, Node, among
from gridfleet.common.units import NEVER, show_duration
from gridfleet.daemons import DAEMONS
from gridfleet.services.job_run import FILE_OPEN_ERROR, Ad, Interruption, read_ad
from gridfleet.services.negotiator import HOLDERS
from gridfleet.settings.faults import Effect, Fault, FaultKind, SiteResource

_COMPUTING = f"""
    SELECT destination, name FROM task WHERE destination IS NOT NULL AND EXISTS (
        SELECT 1 FROM node WHERE task = task.id AND state IN ({Node.UNSUBMITTED}, {Node.RUNNING}))
    ORDER BY id
"""
_FAILED_BY_OUTAGES = f"""
    SELECT r.site, r.started, r.ends, iif(r.cut IS NULL, c.ad, NULL), task.name, count(*)
    FROM condor_run r CROSS JOIN condor_cluster c ON c.id = r.cluster
    CROSS JOIN job ON job.id = r.job CROSS JOIN task ON task.id = job.task
    WHERE (r.cut = '{Interruption.OUTAGE}'
           OR r.exit_code = {FILE_OPEN_ERROR} AND r.ends = r.imported)
      AND r.ends <= :now AND task.id IN (
        SELECT task FROM node WHERE state IN {among(NODE.live)} AND due IS NOT NULL
        UNION SELECT task FROM job WHERE state IN {among(JOB.live)} AND due IS NOT NULL)
    GROUP BY 1, 2, 3, 4, 5 ORDER BY 1, 2, 3, 4, 5
"""
"""A run that could not open its input comes with its ad."""


def notes(context: WhyContext) -> tuple[str, ...]:
    return (*_failing_sites(context), *_futile_computing(context), *_plugins(context))


def _failing_sites(context: WhyContext) -> Iterator[str]:
    """The outages that have failed jobs of unfinished tasks. Their retries show no sign of it."""
    outages = having(Effect.FAIL, context.scenario.faults_of(FaultKind.OUTAGE))
    sites: defaultdict[str, dict[str, None]] = defaultdict(dict)
    failed: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for site, start, end, ad, task, jobs in context.tuples(_FAILED_BY_OUTAGES) if outages else ():
        if ad:
            suspects = _on_its_storage(context, outages, read_ad(ad), site, start)
        else:
            faults = compute_outages(context.scenario, site, Effect.FAIL)
            suspects = [(fault, f"compute at {site}") for fault in faults]
        for fault, what in suspects:
            if fault.at <= end and start < fault.end:
                sites[fault.name][what] = None
                failed[fault.name][task] += jobs
                break
    for fault in (each for each in outages if each.name in failed):
        lasts = "never ends" if fault.end >= NEVER else f"lasts until {show_duration(fault.end)}"
        if fault.end <= context.now:
            lasts = f"ended at {show_duration(fault.end)}"
        yield (
            f"An outage of {listed(sites[fault.name])} (fault {fault.name}) has failed "
            f"jobs of {fillers(failed[fault.name])}. It {lasts}."
        )


def _on_its_storage(
    context: WhyContext, outages: list[Fault], ad: Ad, site: str, time: int
) -> list[tuple[Fault, str]]:
    """The outages of the sites that held a run's input at that time."""
    if (reads := ad.reads) is None:
        return []
    holders = [
        holder
        for block in reads.blocks
        for (holder,) in context.tuples(HOLDERS, dataset=reads.dataset, block=block, time=time)
    ]
    return [
        (fault, f"storage at {holder}")
        for holder in holders or [reads.site or site]
        for fault in outages
        if fault.hits_site(holder, SiteResource.STORAGE)
    ]


def _futile_computing(context: WhyContext) -> Iterator[str]:
    for fault in context.scenario.faults_of(FaultKind.STORAGE_FULL):
        tasks = [name for to, name in context.tuples(_COMPUTING) if fault.on(to, to)]
        if tasks and (full := Outage([fault], context.now)):
            yield (
                f"{full}, and jobs of {listed(tasks)} go on making output for it. "
                "A task's failure_limit, or killing it, saves their core-hours."
            )


def _plugins(context: WhyContext) -> Iterator[str]:
    for plugin in context.scenario.plugins:
        for name in plugin.daemons:
            yield (
                f"The plugin {plugin.name} {'replaces' if name in DAEMONS else 'adds'} {name}. "
                "These reasons follow the built-in rules, and cannot allow for its own."
            )
