"""Load compared with capacity. These are estimates from mean rates, and not bounds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, product
from statistics import fmean

from gridfleet.analysis.check.load import Demand, Flow, Load, backlogs, link_with_samples, quantiles
from gridfleet.analysis.check.results import CheckWarning, WarningCode
from gridfleet.common.formatting import all_of, number, plural
from gridfleet.common.units import (
    DAY,
    HORIZON,
    HOUR,
    MINUTE,
    NEVER,
    SECOND,
    show_duration,
    spell_size,
)
from gridfleet.daemons.fts_monitor import FtsMonitor
from gridfleet.daemons.reporter import Reporter
from gridfleet.scenario.schema import Scenario
from gridfleet.settings.calendars import Outages
from gridfleet.settings.grid import bottleneck, link_name
from gridfleet.settings.samples import Sampled, Samples

LONG_BACKLOG = DAY
"""Where no timeout is reached, streams that fall further behind than this get a warning."""

_RETRIES_FOLLOWED = 10
_LINKS_NAMED = 5


def overloads(
    in_force: Mapping[int, Scenario], samples: Iterable[Samples], *, of_links: bool
) -> Iterator[CheckWarning]:
    """`in_force` has the settings from each time on."""
    scenario, sampled = in_force[0], {each.service: each for each in samples}
    load = Load(scenario, sampled.get(Sampled.CONDOR))
    if of_links:
        links = _link_queues(in_force, load.files(), sampled.get(Sampled.FTS))
        longest_first = sorted(links, key=lambda link: -link.backlog)
        found = [warning for link in longest_first if (warning := link.overload())]
        yield from found[:_LINKS_NAMED]
        if rest := found[_LINKS_NAMED:]:
            yield CheckWarning(
                rest[0].code, f"Overloaded links with shorter queues: {len(rest):,}."
            )
    yield from _on_job_slots(scenario, list(load.jobs()))
    recalls, drives = list(load.streams_of_recalls()), scenario.grid.hpss.drives
    if warning := _falls_behind(scenario, recalls, drives, "Recalls", "tape drives"):
        yield warning


def _link_queues(
    in_force: Mapping[int, Scenario], files: Mapping[str, Sequence[Flow]], samples: Samples | None
) -> Iterator["_LinkQueue"]:
    """A queue for each link, and one for all the links that share a bandwidth."""
    scenario = in_force[0]
    own = (link.slots_per_link for link in scenario.links if link.slots_per_link)
    fewest_slots = min([scenario.grid.fts.slots_per_link, *own])
    shared: defaultdict[int | None, dict[str, Sequence[Flow]]] = defaultdict(dict)
    for name, flows in sorted(files.items()):
        shared[bottleneck(scenario.links, *name.split("->"))][name] = flows
    for place, links in shared.items():
        if place is not None and any(map(_count, links.values())):
            yield _LinkQueue(in_force, links, samples, place)
        for name, flows in links.items():
            if (place is None or len(links) > 1) and _count(flows) > fewest_slots:
                yield _LinkQueue(in_force, {name: flows}, samples)


def _count(flows: Iterable[Flow]) -> float:
    return sum(flow.items for flow in flows)


def _on_job_slots(scenario: Scenario, demands: Sequence[Demand]) -> Iterator[CheckWarning]:
    """Each set of sites is compared with the jobs that can run nowhere else."""
    timeout = scenario.grid.condor.idle_timeout
    for sites in dict.fromkeys(each.sites for each in demands):
        confined = [each for each in demands if each.sites <= sites]
        slots, (first, *others) = sum(scenario.farm[site] for site in sites), sorted(sites)
        where = f"slots at {first} and {len(others):,} more" if others else f"slots at {first}"
        streams = [each.flow for each in confined if each.flow.start < each.flow.end]
        if warning := _falls_behind(scenario, streams, slots, "Jobs", where):
            yield warning
        arrivals = [each.flow for each in confined if each.sites == sites and each.flow.items]
        if warning := _closed_too_long(scenario, sites, arrivals, where):
            yield warning
        # For `hold` after it arrives, a job will keep its slot for more than the timeout.
        holds = [(each.flow, hold) for each in confined if (hold := each.quickest - timeout) > 0]
        times = (min(flow.start + hold, flow.end) for flow, hold in holds)
        if any(sum(f.arrived(t - hold, t) for f, hold in holds) > slots for t in times):
            filled = all_of(slots, "slot") + where.removeprefix("slots")
            yield CheckWarning(
                WarningCode.OVERLOAD,
                f"Long jobs fill {filled}, so that the next ones are idle for longer "
                f"than grid.condor.idle_timeout ({show_duration(timeout)}), and are removed.",
            )


def _closed_too_long(
    scenario: Scenario, sites: frozenset[str], flows: Sequence[Flow], where: str
) -> CheckWarning | None:
    """Whether jobs arrive when all their sites are draining or hung, and stay so for too long."""
    closures = [scenario.closures(site) for site in sorted(sites)]
    timeout, end = scenario.grid.condor.idle_timeout, scenario.until or HORIZON
    times = {round(flow.start) for flow in flows} | {
        max(window.start, round(flow.start))
        for flow, calendar in product(flows, chain(*closures))
        for window in calendar.between(round(flow.start), round(min(flow.end, end)))
    }
    for time in sorted(times) if all(closures) else ():
        opens = min(Outages(each, all_hang=True).finish(time, 0) for each in closures)
        if opens >= NEVER or opens - time > timeout:
            lasts = "for good" if opens >= NEVER else f"until {show_duration(opens)}"
            fate = "They never start."
            if timeout < NEVER:
                fate = (
                    f"They are removed after grid.condor.idle_timeout ({show_duration(timeout)}), "
                    "which uses up an attempt."
                )
            message = f"Jobs that arrive at {show_duration(time)} find the {where} closed {lasts}."
            return CheckWarning(WarningCode.SITES_CLOSED, f"{message} {fate}")
    return None


def _falls_behind(
    scenario: Scenario, streams: Sequence[Flow], slots: int, what: str, where: str
) -> CheckWarning | None:
    if not (lag := _lag(scenario, streams, slots)):
        return None
    needed, wait = lag
    return CheckWarning(
        WarningCode.FALLS_BEHIND,
        f"{what} arrive fast enough to fill {math.ceil(round(needed, 6)):,} {where}, and there "
        f"are {slots:,}. {wait}",
    )


def _lag(scenario: Scenario, streams: Sequence[Flow], slots: int) -> tuple[float, str] | None:
    """If streams fall far behind: the slots that they need, and a sentence on the wait."""
    if not any(flow.items for flow in streams):
        return None
    backlog = backlogs(streams, slots)
    peak = max(backlog, key=backlog.__getitem__)
    mean = fmean([flow.size for flow in streams], [flow.items for flow in streams])
    to_the_end = scenario.until is not None and peak >= scenario.until
    if backlog[peak] <= mean + (0 if to_the_end else LONG_BACKLOG):
        return None
    feeding = [flow for flow in streams if flow.start < peak <= flow.end]
    needed = sum(flow.items * flow.size / (flow.end - flow.start) for flow in feeding)
    return needed, f"By {_about(peak)}, a new one waits about {_about(backlog[peak])}."


class _LinkQueue:
    """The queue of one link, or of all those that share a bandwidth, at its longest.

    Links that share one are taken to be like the busiest of them, with all their slots in use.
    """

    def __init__(
        self,
        in_force: Mapping[int, Scenario],
        links: Mapping[str, Sequence[Flow]],
        samples: Samples | None,
        shared: int | None = None,
    ) -> None:
        """`shared` is the place of their entry in `[[links]]`."""
        self._in_force = in_force
        self._scenario = scenario = in_force[0]
        self._name = name = max(links, key=lambda name: _count(links[name]))
        measured = samples.at(name) if samples else None
        link, duration = link_with_samples(scenario, name.split("->"), measured)
        durations, throughput = quantiles(duration), link.throughput
        self._slots, self._queue_timeout = link.slots_per_link, link.queue_timeout
        self._bandwidth = NEVER
        if shared is not None:
            entry = scenario.links[shared]
            self._name = link_name(entry.source, entry.destination)
            self._bandwidth = entry.bandwidth or NEVER
            self._slots = sum(
                min(scenario.link(*name.split("->")).slots_per_link, math.ceil(_count(flows)))
                for name, flows in links.items()
            )

        def moving(size: float) -> float:
            return max(size * SECOND // throughput, size * self._slots * SECOND // self._bandwidth)

        files = [flow for flows in links.values() for flow in flows]
        size = round(fmean([flow.size for flow in files], [flow.items for flow in files]))
        self._copies = [time + moving(size) for time in durations]
        self._mean, base = fmean(self._copies), fmean(durations)
        self._bandwidth_limits = size * self._slots * SECOND / self._bandwidth > self._mean / 2
        firsts = [flow._replace(size=base + moving(flow.size)) for flow in files]
        self._flows = self._with_retries(firsts, link.failure_rate, link.errors)
        backlog = backlogs(self._flows, self._slots)
        self._peak = max(backlog, key=backlog.__getitem__)
        self.backlog = backlog[self._peak]

    def overload(self) -> CheckWarning | None:
        if self.backlog <= self._mean:  # every file has a slot
            return None
        late, key, timeout = max(self._timeouts())
        limit = "its bandwidth" if self._bandwidth_limits else "slots_per_link"
        if late < 0.5:
            streams = [flow for flow in self._flows if flow.start < flow.end]
            if self._bandwidth_limits:
                return self._short_of_bandwidth(streams)
            where = f"slots of {self._name}"
            return _falls_behind(self._scenario, streams, self._slots, "Files", where)
        rate = self._slots * HOUR / self._mean
        capacity = f"{number(rate, 2, bounds=[1])} {plural('file', rate)}"
        return CheckWarning(
            WarningCode.OVERLOAD,
            f"{self._name} is overloaded: it copies {capacity} an hour, and at "
            f"{_about(self._peak)} its queue is {_about(self.backlog)} long. About {late:,.0f} "
            f"of the files in it cannot be served within {key} ({show_duration(timeout)}). "
            f"Raise {limit} or the timeout, or spread the files out.",
        )

    def _short_of_bandwidth(self, streams: Sequence[Flow]) -> CheckWarning | None:
        if not (lag := _lag(self._scenario, streams, self._slots)):
            return None
        needed, wait = lag
        times = number(needed / self._slots, bounds=[1])
        return CheckWarning(
            WarningCode.FALLS_BEHIND,
            f"Files arrive {times} times as fast as {self._name} copies "
            f"them, with its bandwidth of {spell_size(self._bandwidth)} a second. {wait}",
        )

    def _with_retries(
        self, firsts: list[Flow], failure_rate: float, errors: Mapping[str, float]
    ) -> list[Flow]:
        """A failed attempt has queued and held its slot, and comes back after a cooloff."""
        policy = self._scenario.retry.transfer
        reporter = self._scenario.table_of(Reporter)
        attempts = {e: policy.for_error(e).max_attempts for e in errors if reporter.recoverable(e)}
        flows, latest = list(firsts), firsts
        for attempt in range(1, _RETRIES_FOLLOWED + 1):
            retried = sum(errors[error] for error, most in attempts.items() if attempt < most)
            if not (share := failure_rate * retried / sum(errors.values())):
                break
            backlog, delay = backlogs(flows, self._slots), self._mean + policy.nominal_wait(attempt)
            latest = [
                flow._replace(
                    start=flow.start + delay,
                    end=flow.end + backlog[flow.end] + delay,
                    items=flow.items * share,
                )
                for flow in latest
            ]
            flows += latest
        return flows

    def _timeouts(self) -> Iterator[tuple[float, str, int]]:
        """For each timeout: the number of queued files that it would fail, its key and value."""
        yield self._late(self._queue_timeout - 1, [0]), "queue_timeout", self._queue_timeout
        monitor = self._scenario.table_of(FtsMonitor)
        # Each key, and whether a file must also have been copied by then, and not only started.
        timers = [("fts_monitor", "timeout", not monitor.timeout_restarts)]
        timers.append(("fts_monitor", "job_timeout", False))
        if any(flow.awaited and flow.start <= self._peak for flow in self._flows):
            timers.append(("post_job", "timeout", True))
        for daemon, key, copied in timers:
            timeout = self._timeout_of(daemon, key)
            # A copy that would be too long by itself has a warning of its own.
            copies = [copy for copy in self._copies if copied and copy <= timeout] or [0]
            yield self._late(timeout, copies), f"daemons.{daemon}.{key}", timeout

    def _late(self, timeout: int, copies: Sequence[float]) -> float:
        """How many files of the queue need longer than this to get a slot, and then so long."""
        mean = self._mean
        if self._copies[0] == self._copies[-1]:  # whole rounds, of one file a slot
            rounds = (timeout - copies[0]) // mean + 1
            return self._slots * (self.backlog / mean - rounds)
        # When the last file starts, the other slots still have part of a copy to do.
        wait = self.backlog - fmean(copy * copy for copy in self._copies) / (2 * mean)
        return self._slots / mean * fmean(max(0, wait + copy - timeout) for copy in copies)

    def _timeout_of(self, daemon: str, key: str) -> int:
        """The value that expires first, of those in force while the queue lasts."""
        starts = list(self._in_force)
        for start, end in zip(starts, [*starts[1:], math.inf], strict=True):
            timeout = dict(self._in_force[start].settings_of(daemon))[key]
            if self._peak + timeout < end:
                break
        return int(max(timeout, start - self._peak))


def _about(time: float) -> str:
    return show_duration(round(time / MINUTE) * MINUTE)
