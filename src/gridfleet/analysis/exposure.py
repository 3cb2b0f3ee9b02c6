"""The faults that bear on one piece of work: those that held where it was, while it was there."""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.timeline import TimelineEntity, WorkTimeline
from gridfleet.common.rng import key_of
from gridfleet.common.states import State
from gridfleet.core.plans import read_plan
from gridfleet.daemons import DAEMONS
from gridfleet.services.job_run import Ad, read_ad
from gridfleet.services.negotiator import HOLDERS
from gridfleet.settings.calendars import Calendar, Window
from gridfleet.settings.faults import AT_POINTS, REPORTS, FaultKind, SiteResource, TargetEntity

_JOBS_OF = {
    "job": "SELECT :id",
    "element": "SELECT job.id FROM job JOIN node ON node.id = job.node WHERE element = :id",
    "request": "SELECT job.id FROM job JOIN task ON task.id = job.task WHERE request = :id",
}
_RUNS = """
    SELECT ad, site, min(queued), min(started), max(started), max(min(coalesce(ends, :now), :now))
    FROM condor_run r JOIN condor_cluster c ON c.id = r.cluster WHERE job IN ({})
    GROUP BY 1, 2 ORDER BY 1, 2
"""
_TRANSFERS = """
    SELECT source, destination, min(created), max(iif(due IS NULL, since, :now))
    FROM transfer WHERE job IN ({}) GROUP BY 1, 2 ORDER BY 1, 2
"""
_PLACEMENTS = """
    SELECT source, lane, min(queued), max(min(coalesce(ends, :now), :now)) FROM rucio_replica
    WHERE dataset = :dataset AND source IS NOT NULL GROUP BY 1, 2 ORDER BY 1, 2
"""
_OF_DAEMONS = (
    FaultKind.DOWN,
    FaultKind.DUPLICATE,
    FaultKind.DROP,
    FaultKind.DELAY,
    FaultKind.REORDER,
)


class _Contact(NamedTuple):
    """The faults that could affect the work during a period."""

    calendars: list[Calendar]
    start: int
    end: int

    def meets_a_fault(self) -> bool:
        return any(next(each.between(self.start, self.end), None) for each in self.calendars)


class Exposure:
    def __init__(self, run_db: RunDatabase, timeline: WorkTimeline, now: int) -> None:
        self._db, self._scenario = run_db.db, run_db.in_force()
        self._timeline, self._now = timeline, now

    def windows(self) -> dict[Calendar, set[Window]]:
        """In the order of the scenario's faults. Those that strike at points are not among them."""
        found: dict[Calendar, set[Window]] = {each: set() for each in self._scenario.calendars}
        for calendars, start, end in self._contacts():
            for each in calendars:
                found[each].update(each.between(start, end))
        return {each: w for each, w in found.items() if w and each.fault.kind not in AT_POINTS}

    def depends_on(self, daemon: str) -> bool:
        """Whether it moved this work, watches work of this kind, or may be what it waits for."""
        parts = self._timeline.parts
        if daemon not in DAEMONS or any(part.state in part.state.machine.live for part in parts):
            return True
        watched = {e.machine.entity for e in DAEMONS[daemon].listens if isinstance(e, State)}
        moved = any(move.actor == daemon for move in self._timeline.moves)
        return moved or any(part.entity in watched for part in parts)

    def _contacts(self) -> Iterator[_Contact]:
        top = self._timeline.parts[0]
        for part in self._timeline.parts:
            yield _Contact(self._of_its_own(part), *self._lifetime(part))
            if part.entity == "job":
                yield from self._of_runs(part)
        if top.entity in ("element", "request"):
            yield from self._of_runs(top)
            for source, to, start, end in self._rows(_TRANSFERS, top):
                yield _Contact(self._of_transfers(source, to), start, end)
        if top.entity == "request":
            yield from self._of_input(top)
        lifetimes = [self._lifetime(part) for part in self._timeline.parts]
        of_daemons = [
            each
            for each in self._scenario.calendars_of(*_OF_DAEMONS)
            if each.fault.target != REPORTS and self.depends_on(each.fault.target)
        ]
        yield _Contact(of_daemons, lifetimes[0][0], max(end for _, end in lifetimes))

    def _lifetime(self, part: TimelineEntity) -> tuple[int, int]:
        is_live = part.state in part.state.machine.live
        return part.moves[0].time, self._now if is_live else part.moves[-1].time

    def _of_its_own(self, part: TimelineEntity) -> list[Calendar]:
        scenario, row = self._scenario, part.row
        match part.entity:
            case "request":
                return scenario.poisons(TargetEntity.REQUEST, part.id, row["key"])
            case "job":
                identity = key_of(part.id.rpartition(".")[0]) if row["node"] else row["key"]
                return scenario.poisons(TargetEntity.JOB, part.id, identity)
            case "input_file" if row["tape"]:
                return scenario.service_calendars("hpss")
            case "report":
                of_reports = [c for c in scenario.calendars if c.fault.target == REPORTS]
                return scenario.service_calendars("diracx") + of_reports
            case "transfer":
                poisons = scenario.poisons(TargetEntity.TRANSFER, part.id, row["file"])
                return self._of_transfers(row["source"], row["destination"]) + poisons
            case "publication":
                query = "SELECT file FROM transfer WHERE id = ?"
                (file,) = self._db.execute(query, [row["id"]]).fetchone()
                poisons = scenario.poisons(TargetEntity.PUBLICATION, part.id, file)
                return scenario.service_calendars("dbs") + poisons
        return []

    def _of_transfers(self, source: str, destination: str) -> list[Calendar]:
        slow = self._scenario.calendars_of(FaultKind.SLOW_LINK, FaultKind.FALSE_FAILURE)
        on_link = [each for each in slow if each.fault.on(source, destination)]
        return self._scenario.link_calendars("fts", source, destination) + on_link

    def _of_runs(self, part: TimelineEntity) -> Iterator[_Contact]:
        """A job that never started is affected by closures only if all of its sites had one."""
        scenario, condor = self._scenario, self._scenario.service_calendars("condor")
        for text, site, queued, first, last, end in self._rows(_RUNS, part):
            ad = read_ad(text)
            yield _Contact(condor, queued, end)
            if first is None:
                closures = [_Contact(scenario.closures(each), queued, end) for each in ad.sites]
                if all(each.meets_a_fault() for each in closures):
                    yield from closures
                continue
            yield _Contact(scenario.closures(site), queued, last)
            yield _Contact(scenario.site_calendars(site, SiteResource.COMPUTE), first, end)
            for host in self._storage_of(ad, site, last):
                yield _Contact(scenario.site_calendars(host, SiteResource.STORAGE), first, end)
            if ad.reads and ad.reads.dataset:
                yield _Contact(self._lost_files(ad.reads.dataset), queued, end)

    def _storage_of(self, ad: Ad, site: str, time: int) -> Iterator[str]:
        """The sites from which a job reads its input."""
        if reads := ad.reads:
            blocks = ({"dataset": reads.dataset, "block": n, "time": time} for n in reads.blocks)
            holders = [holder for each in blocks for (holder,) in self._db.execute(HOLDERS, each)]
            yield from holders or [reads.site or site]

    def _of_input(self, request: TimelineEntity) -> Iterator[_Contact]:
        if (dataset := read_plan(request.row["plan"]).dataset) is None:
            return
        born, ended = self._lifetime(request)
        yield _Contact(self._lost_files(dataset.name), born, ended)
        copies = self._db.execute(_PLACEMENTS, {"dataset": dataset.name, "now": self._now})
        for source, to, start, end in copies.fetchall():
            calendars = self._scenario.link_calendars("rucio", source, to)
            yield _Contact(calendars, max(start, born), min(end, ended))

    def _lost_files(self, dataset: str) -> list[Calendar]:
        calendars = self._scenario.calendars_of(FaultKind.LOST_FILE)
        return [each for each in calendars if each.fault.has_target(dataset)]

    def _rows(self, query: str, part: TimelineEntity) -> list[sqlite3.Row]:
        parameters = {"id": part.row["id"], "now": self._now}
        return self._db.execute(query.format(_JOBS_OF[part.entity]), parameters).fetchall()
