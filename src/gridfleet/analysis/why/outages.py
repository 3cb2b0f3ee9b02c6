"""Outages, as causes and as notes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from gridfleet.analysis.metrics import compute_outages
from gridfleet.analysis.why.context import Cause, CauseVerdict, WhyContext, first_few, largest_first
from gridfleet.common.states import JOB, NODE, Node, among
from gridfleet.common.units import NEVER, show_duration
from gridfleet.services.job_run import FILE_OPEN_ERROR, Ad, Interruption, read_ad
from gridfleet.services.negotiator import HOLDERS
from gridfleet.settings.calendars import Calendar, Outages, Window
from gridfleet.settings.faults import Effect, FaultKind, ManualOutage, SiteResource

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
"""The ad is given only for a job run that could not open its input."""


class Outage:
    """The faults, of those given, that are on now or follow without a break. False if none is."""

    def __init__(self, calendars: Iterable[Calendar], now: int) -> None:
        calendars = list(dict.fromkeys(calendars))
        self.end = Outages(calendars, all_hang=True).finish(now, 0)
        windows = {each: each.next(now) for each in calendars if now < self.end}
        # Once a window that never ends has begun, those that come and go add nothing.
        last = min((w.start for w in windows.values() if w and w.end >= NEVER), default=NEVER)
        starts = {
            each: w.start
            for each, w in windows.items()
            if w and w.start < self.end and (w.start <= max(last, now) or w.end >= NEVER)
        }
        self.start = min(starts.values(), default=now)
        self.calendars = list(starts)
        self.faults = [each.fault for each in starts]

    def __bool__(self) -> bool:
        return bool(self.faults)

    @property
    def endless(self) -> bool:
        return self.end >= NEVER

    @property
    def _to_end_by_hand(self) -> list[str]:
        """The faults that keep it from ending, if all of them were started by hand."""
        endless = [fault for fault in self.faults if fault.endless]
        if self.endless and all(isinstance(fault, ManualOutage) for fault in endless):
            return list(dict.fromkeys(fault.name for fault in endless))
        return []

    @property
    def _kind(self) -> FaultKind:
        """Faults of several kinds together count as an outage."""
        kinds = {fault.kind for fault in self.faults}
        return kinds.pop() if len(kinds) == 1 else FaultKind.OUTAGE

    def __str__(self) -> str:
        targets = dict.fromkeys("everything" if f.target == "*" else f.target for f in self.faults)
        state = {FaultKind.STORAGE_FULL: "full", FaultKind.DRAIN: "draining"}.get(self._kind, "out")
        verb = "are" if len(targets) > 1 else "is"
        lasts = "for good" if self.endless else f"until {show_duration(self.end)}"
        if self._to_end_by_hand:
            lasts = "until it is ended by hand"
        names = first_few(dict.fromkeys(fault.name for fault in self.faults))
        return f"{first_few(targets)} {verb} {state} {lasts} (fault {names})"

    def cause(self, effect: str, daemon: str, *, escapes: bool = False) -> Cause:
        """`escapes` says that the work can end, or go on, even if the outage does not."""
        if by_hand := self._to_end_by_hand:
            commands = "; ".join(f"gridfleet outage end {name}" for name in by_hand)
            reason = f"{self}, so {effect}"
            return Cause(CauseVerdict.BLOCKED, "outage", reason, daemon, f"end it: {commands}")
        verdict = CauseVerdict.IMPOSSIBLE if self.endless and not escapes else CauseVerdict.BLOCKED
        declared = (fault for fault in self.faults if not isinstance(fault, ManualOutage))
        endless = dict.fromkeys(fault.name for fault in declared if fault.endless)
        settings = tuple(f"faults.{name}.duration=1h" for name in endless)
        remedy = "give the fault an end" if settings else None
        code = "drain" if self._kind is FaultKind.DRAIN else "outage"
        return Cause(verdict, code, f"{self}, so {effect}", daemon, remedy, settings)


def of_service(context: WhyContext, name: str) -> list[Calendar]:
    return context.scenario.service_calendars(name)


def on_link(context: WhyContext, service: str, source: str, destination: str) -> list[Calendar]:
    return context.scenario.link_calendars(service, source, destination)


def having(effect: Effect, calendars: Iterable[Calendar]) -> list[Calendar]:
    return [each for each in calendars if each.fault.effect is effect]


def outage_notes(context: WhyContext) -> tuple[str, ...]:
    """The harm that outages do without holding any work."""
    return (*_failing_sites(context), *_output_for_full_storage(context))


def _failing_sites(context: WhyContext) -> Iterator[str]:
    """The outages that have failed jobs of unfinished tasks. Their retries show no sign of it."""
    outages = having(Effect.FAIL, context.scenario.calendars_of(FaultKind.OUTAGE))
    sites: defaultdict[str, dict[str, None]] = defaultdict(dict)
    failed: defaultdict[str, Counter[str]] = defaultdict(Counter)
    windows: defaultdict[str, set[Window]] = defaultdict(set)
    for site, start, end, ad, task, jobs in context.tuples(_FAILED_BY_OUTAGES) if outages else ():
        if ad:
            candidates = _storage_outages(context, outages, read_ad(ad), site, start)
        else:
            calendars = compute_outages(context.scenario, site, Effect.FAIL)
            candidates = [(each, f"compute at {site}") for each in calendars]
        for calendar, what in candidates:
            if window := next(calendar.between(start, end), None):
                sites[calendar.fault.name][what] = None
                failed[calendar.fault.name][task] += jobs
                windows[calendar.fault.name].add(window)
                break
    for name in (fault.name for fault in context.scenario.faults if fault.name in failed):
        end = max(window.end for window in windows[name])
        lasts = "never ends" if end >= NEVER else f"lasts until {show_duration(end)}"
        if name in context.run_db.open_outages:
            lasts = "has no end yet"
        elif end <= context.now:
            lasts = f"ended at {show_duration(end)}"
        which = "It" if len(windows[name]) == 1 else f"The last of {len(windows[name]):,} windows"
        yield (
            f"An outage of {first_few(sites[name])} (fault {name}) has failed "
            f"jobs of {largest_first(failed[name])}. {which} {lasts}."
        )


def _storage_outages(
    context: WhyContext, outages: list[Calendar], ad: Ad, site: str, time: int
) -> list[tuple[Calendar, str]]:
    """The outages of the sites that held a job's input at that time."""
    if (reads := ad.reads) is None:
        return []
    holders = [
        holder
        for block in reads.blocks
        for (holder,) in context.tuples(HOLDERS, dataset=reads.dataset, block=block, time=time)
    ]
    return [
        (each, f"storage at {holder}")
        for holder in holders or [reads.site or site]
        for each in outages
        if each.fault.hits_site(holder, SiteResource.STORAGE)
    ]


def _output_for_full_storage(context: WhyContext) -> Iterator[str]:
    for each in context.scenario.calendars_of(FaultKind.STORAGE_FULL):
        tasks = [name for to, name in context.tuples(_COMPUTING) if each.fault.on(to, to)]
        if tasks and (full := Outage([each], context.now)):
            yield (
                f"{full}, and jobs of {first_few(tasks)} go on making output for it. "
                "A task's failure_limit, or killing it, saves their core-hours."
            )
