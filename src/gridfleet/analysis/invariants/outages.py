"""Holds the services' records of copies and job runs against each window of an outage or drain."""

from collections.abc import Callable
from functools import cache

from gridfleet.analysis.invariants.context import CheckContext, Finding, Findings, drains_of
from gridfleet.common.phases import Phase
from gridfleet.common.states import JOB, TRANSFER, Category, StateMachine, among
from gridfleet.common.units import show_duration
from gridfleet.settings.calendars import Calendar
from gridfleet.settings.faults import Effect, FaultKind, SiteResource

# Work that a scenario starts part-way is backdated, so it counts only from when it was queued.
_GOOD_COPIES = f"""
    SELECT transfer, lane, max(started, queued), ends FROM fts_file
    WHERE phase >= {Phase.ENDED} AND failure IS NULL AND started IS NOT NULL ORDER BY id
"""
_GOOD_RUNS = f"""
    SELECT job, site, max(started, queued), ends FROM condor_run
    WHERE phase >= {Phase.ENDED} AND exit_code = 0 AND cut IS NULL AND started IS NOT NULL
    ORDER BY id
"""
_STARTS = f"""
    SELECT job, attempt, started FROM condor_run
    WHERE site = :site AND started IS NOT NULL AND (job, attempt) NOT IN (
        SELECT subject, attempt FROM event
        WHERE source IS NULL AND target IN {among(JOB.of(Category.ACTIVE))})
    ORDER BY id
"""
"""Leaves out the jobs that a scenario starts as running."""


def outages_hold(context: CheckContext) -> Findings:
    scenario = context.scenario

    def on_link(lane: str) -> list[Calendar]:
        return scenario.link_calendars("fts", *lane.split("->"))

    def at_site(site: str) -> list[Calendar]:
        compute = scenario.site_calendars(site, SiteResource.COMPUTE)
        return compute + scenario.service_calendars("condor")

    if scenario.faults_of(FaultKind.OUTAGE, FaultKind.STORAGE_FULL):
        yield from _unharmed(context, _GOOD_COPIES, TRANSFER, "a copy on", cache(on_link))
        yield from _unharmed(context, _GOOD_RUNS, JOB, "a job run at", cache(at_site))
    yield from _started_in_a_drain(context)


def _started_in_a_drain(context: CheckContext) -> Findings:
    for site in context.scenario.farm:
        drains = drains_of(context.scenario, site)
        for job, attempt, time in context.tuples(_STARTS, site=site) if drains else ():
            if any(drain.at(time) for drain in drains):
                when = f"at {show_duration(time)}, while {site} was draining"
                yield Finding(f"its run {attempt} started {when}", ((JOB, job),))


def _unharmed(
    context: CheckContext,
    query: str,
    machine: StateMachine,
    what: str,
    calendars: Callable[[str], list[Calendar]],
) -> Findings:
    """Work that succeeded though it met a window that fails work, or ended in one that hangs it."""
    for owner, place, start, end in context.tuples(query):
        for calendar in calendars(place):
            window = calendar.next(end if calendar.fault.effect is Effect.HANG else start)
            if window and window.start < end and start < end:
                yield Finding(
                    f"{what} {place} succeeded at {show_duration(end)}, in spite of the window of "
                    f"fault {calendar.fault.name} that began at {show_duration(window.start)}",
                    ((machine, owner),),
                )
